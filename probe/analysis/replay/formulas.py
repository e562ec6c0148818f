"""Formulas for the ops of torch that cannot be their own float64 reference."""

import math
from collections.abc import Callable
from typing import Any

import torch

from probe.analysis.replay import facts
from probe.analysis.replay.outcome import NotReplayable


def rms_norm_in(dtype: torch.dtype) -> Callable[..., Any]:
    """Its default `eps` depends on the dtype in which it computes."""
    default = torch.finfo(torch.promote_types(dtype, torch.float32)).eps

    def rms_norm(input: torch.Tensor, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Any:
        return torch.rms_norm(input, normalized_shape, weight, default if eps is None else eps)

    return rms_norm


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """Spelt out, so that the scores and probabilities that a fused kernel may round are seen."""
    if dropout_p:
        raise NotReplayable(facts.RANDOM)
    if enable_gqa:
        key, value = (part.repeat_interleave(query.size(-3) // part.size(-3), -3) for part in (key, value))
    scores = query @ key.mT * (1 / math.sqrt(query.size(-1)) if scale is None else scale)
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype is torch.bool else scores + attn_mask
    sees_nothing = scores.isneginf().all(-1, keepdim=True)
    output: torch.Tensor = _WeightedValues.apply(scores, sees_nothing, value)  # type: ignore[no-untyped-call]
    return output


class _WeightedValues(torch.autograd.Function):
    """Its backward reads the forward output, as flash attention's does, and so inherits that output's rounding."""

    @staticmethod
    def forward(context: Any, scores: torch.Tensor, sees_nothing: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        weights = scores.softmax(-1).masked_fill(sees_nothing, 0)
        output = weights @ value
        context.save_for_backward(weights, value, output)
        return output

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, torch.Tensor]:
        weights, value, output = context.saved_tensors
        mean = (gradient[..., None, :] @ output[..., None]).squeeze(-1)
        return weights * (gradient @ value.mT - mean), None, weights.mT @ gradient


def _grouped_mm(
    input: torch.Tensor, mat2: torch.Tensor, offs: torch.Tensor | None = None, *_: Any, **__: Any
) -> torch.Tensor:
    """Torch's own refuses float64. `offs` holds the end of each group, along the axis that a 2-D operand lacks."""
    if offs is None:
        return input @ mat2
    ends, dims = offs.tolist(), (input.dim(), mat2.dim())
    if ends[-1] != {(2, 3): len(input), (3, 2): mat2.size(-1), (2, 2): len(mat2)}[dims]:
        raise NotReplayable(facts.UNINITIALISED)
    left = input.unbind() if input.dim() == 3 else input.tensor_split(ends[:-1], int(dims == (2, 2)))
    right = mat2.unbind() if mat2.dim() == 3 else mat2.tensor_split(ends[:-1], int(dims == (3, 2)))
    products = [first @ second for first, second in zip(left, right, strict=True)]
    return torch.stack(products) if dims == (2, 2) else torch.cat(products, int(dims == (3, 2)))


def _unscale(gradients: list[torch.Tensor], found_inf: torch.Tensor, inv_scale: torch.Tensor) -> None:
    """Torch's own refuses a scale in float64."""
    for gradient in gradients:
        found_inf.masked_fill_(~gradient.isfinite().all(), 1)
        gradient.mul_(inv_scale.reshape(()))


FORMULAS: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": _attention,
    "_grouped_mm": _grouped_mm,
    "_amp_foreach_non_finite_check_and_unscale": _unscale,
}
