"""Activations, the masked softmax and the rotary embedding."""

import torch
import torch.nn.functional as F
from torch import Tensor

from probe.fallbacks.kernel import Invalid, Unsettled, kernel, rounded, widened

_HIDDEN_SCORE = -10000.0  # finite, so a wholly hidden row comes out uniform


def sigmoid_gelu(x: Tensor) -> Tensor:
    """Neither of torch's two GELUs."""
    return x * torch.sigmoid(1.702 * x)


@kernel
def fast_gelu(input: Tensor) -> Tensor:
    return rounded(sigmoid_gelu(widened(input)), input)


@kernel
def npu_fast_gelu(input: Tensor) -> Tensor:
    return rounded(sigmoid_gelu(widened(input)), input)


@kernel
def npu_swiglu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half is the one activated."""
    first, second = _halves(widened(input), dim)
    return rounded(F.silu(first) * second, input)


@kernel
def npu_geglu(input: Tensor, dim: int = -1, approximate: int = 1, activate_left: bool = False) -> tuple[Tensor, Tensor]:
    """The second half is the one activated, unless `activate_left`. Returns the product and its GELU factor."""
    if approximate not in (0, 1):
        raise Invalid(f"approximate must be 0 (erf) or 1 (tanh), not {approximate}")
    first, second = _halves(widened(input), dim)
    activated, other = (first, second) if activate_left else (second, first)
    gelu = F.gelu(activated, approximate="tanh" if approximate else "none")
    return rounded(gelu * other, input), rounded(gelu.detach(), input)


@kernel
def npu_scaled_masked_softmax(x: Tensor, mask: Tensor, scale: float = 1, fixed_triu_mask: bool = False) -> Tensor:
    if fixed_triu_mask:
        raise Unsettled("fixed_triu_mask=True")
    return rounded((widened(x) * scale).masked_fill(mask.bool(), _HIDDEN_SCORE).softmax(-1), x)


@kernel
def npu_rotary_mul(
    input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    """`r1` is the cosine and `r2` the sine."""
    x = widened(input)
    if rotate is not None:
        turned = x @ rotate.to(x.dtype)
    elif rotary_mode == "half":
        first, second = _halves(x, -1)
        turned = torch.cat((-second, first), -1)
    elif rotary_mode == "interleave":
        _require_even(x, -1)
        turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    else:
        raise Unsettled(f"rotary_mode {rotary_mode!r}")
    return rounded(x * r1 + turned * r2, input)


def _halves(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    _require_even(x, dim)
    return x.tensor_split(2, dim)


def _require_even(x: Tensor, dim: int) -> None:
    if x.shape[dim] % 2:
        raise Invalid(f"axis {dim} of the input must have an even size, not {x.shape[dim]}")
