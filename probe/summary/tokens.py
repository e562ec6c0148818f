"""The sketch of one token, and which tensors get one. Recording computes it with torch, and analysis from kept values.

A token's features are dealt in turn into four sums, under fixed pseudo-random signs. The distance between the sums of
two tokens estimates the distance between their features. A fifth number is the norm. Five float32 numbers for each of
the 16 distinct tensors in a Llama layer are what lets 8,000 tokens through 32 layers stay under 100 MB.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from probe import op_facts
from probe.records import Array

SUMS = 4
COLUMNS = SUMS + 1  # the last is the norm

CHOICES = "tokens.choices"  # the attachment that holds `choice_codes`

Shape = tuple[int, ...]

_COEFFICIENTS = (0x6A09E667F3BCC909, 0x3C6EF372FE94F82B, 0x510E527FADE682D1, 0x1F83D9ABFB41BD6B)


def signs(indices: Any) -> Any:
    """+1 or -1 for each feature's index, in an int64 array of NumPy or torch: the sign of a polynomial that wraps."""
    value = indices
    for coefficient in _COEFFICIENTS:
        value = value * indices * coefficient + coefficient
    return (value > 0) * 2 - 1


def choice_codes(indices: Any) -> Any:
    """One number for the experts that a top-k chose for each token, whatever their order. For NumPy or torch."""
    return ((indices * indices + 7919) * (indices + 1)).sum(-1)


def sketch_tokens(values: Array, axes: Shape) -> Array:
    """The sketches of a tensor's tokens. The result has the token axes, and then one of `COLUMNS`."""
    leading = tuple(values.shape[axis] for axis in axes)
    rows = np.moveaxis(values, axes, range(len(axes))).reshape(math.prod(leading), -1)
    sketches, weights = np.zeros((len(rows), COLUMNS), np.float32), _weights(rows.shape[1])
    with np.errstate(all="ignore"):
        for start in range(0, len(rows), count := rows_at_once(rows.shape[1])):
            block = rows[start : start + count].astype(np.float64)
            sketches[start : start + count] = np.column_stack([block @ weights, np.linalg.norm(block, axis=1)])
    return sketches.reshape(*leading, COLUMNS)


@functools.lru_cache(maxsize=32)
def _weights(width: int) -> Array:
    indices = np.arange(width, dtype=np.int64)
    weights = np.zeros((width, SUMS))
    weights[indices, indices % SUMS] = signs(indices)
    return weights


def rows_at_once(width: int) -> int:
    """How many tokens to widen at a time. The logits of a long batch would take gigabytes."""
    return max(2**24 // width, 1)


def token_axes(shape: Shape, stride: Sequence[int] | None, grid: Shape) -> Shape | None:
    """The axes of a tensor that count tokens, or None. `grid` is the shape of the token ids that the model was given.

    The last axis holds features, and so may one more, of attention heads. A tensor with fewer rows than there are
    tokens is taken to hold some of them, as the logits of each sequence's last token do.
    """
    leading, tokens = shape[:-1], math.prod(grid)
    if not 2 <= len(shape) <= 4 or 0 in shape:
        return None
    if len(shape) < 4 and math.prod(leading) <= tokens:
        return tuple(range(len(leading)))
    fitting = []
    for heads in {3: (1, 0), 4: (1, 2)}.get(len(shape), ()):
        axes = tuple(axis for axis in range(len(leading)) if axis != heads)
        if sorted(leading[axis] for axis in axes if leading[axis] > 1) in (sorted(n for n in grid if n > 1), [tokens]):
            fitting.append(axes)
    # With as many heads as positions, only strides tell: a token's heads lie side by side where they were made.
    if len(shape) == 4 and len(fitting) == 2 and shape[1] > 1 and not (stride and stride[1] < stride[2]):
        return None
    return fitting[0] if fitting else None


@functools.cache
def is_sketched_op(op: str) -> bool:
    """Whether an op's first input and first output get sketches, as all those of a module do.

    Attention is where tokens meet, and `log_softmax` makes the log-probabilities, often outside any module.
    """
    name = op_facts.base_name(op).lower()
    return "attention" in name or "attn" in name or name == "log_softmax"


def may_hold_tokens(slot: str) -> bool:
    """False for the arguments whose names say that they only describe tokens."""
    return not any(word in slot for word in ("mask", "position", "past", "cache", "label", "seqlens"))


def attachment_name(slot: str, *, is_output: bool) -> str:
    """A floating-point tensor has its sketches under this name, and an integer one its values."""
    return f"tokens.{'output' if is_output else 'input'}.{slot}"
