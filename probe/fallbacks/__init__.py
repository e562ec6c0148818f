"""The fused ops of torch_npu in plain, differentiable torch, with the vendor's signatures and outputs.

Every function here keeps to the rules in `kernel.py`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from probe.fallbacks.activations import (
    fast_gelu,
    npu_fast_gelu,
    npu_geglu,
    npu_rotary_mul,
    npu_scaled_masked_softmax,
    npu_swiglu,
)
from probe.fallbacks.adam import npu_apply_adam_w
from probe.fallbacks.experts import npu_grouped_matmul, npu_moe_gating_top_k_softmax
from probe.fallbacks.fusion_attention import gpu_fusion_attention, npu_fusion_attention
from probe.fallbacks.inference_attention import npu_incre_flash_attention, npu_prompt_flash_attention
from probe.fallbacks.linear import npu_confusion_transpose, npu_linear
from probe.fallbacks.norms import npu_add_rms_norm, npu_rms_norm

__all__ = [
    "fast_gelu",
    "gpu_fusion_attention",
    "npu_add_rms_norm",
    "npu_apply_adam_w",
    "npu_confusion_transpose",
    "npu_fast_gelu",
    "npu_fusion_attention",
    "npu_geglu",
    "npu_grouped_matmul",
    "npu_incre_flash_attention",
    "npu_linear",
    "npu_moe_gating_top_k_softmax",
    "npu_prompt_flash_attention",
    "npu_rms_norm",
    "npu_rotary_mul",
    "npu_scaled_masked_softmax",
    "npu_swiglu",
]

_ATTENTION: dict[str, Callable[..., Any]] = {
    "npu_fusion_attention": npu_fusion_attention,
    "npu_incre_flash_attention": npu_incre_flash_attention,
    "npu_prompt_flash_attention": npu_prompt_flash_attention,
}
_REFERENCES: dict[str, Callable[..., Any]] = {
    **_ATTENTION,
    "fast_gelu": fast_gelu,
    "npu_add_rms_norm": npu_add_rms_norm,
    "npu_apply_adam_w": npu_apply_adam_w,
    "npu_confusion_transpose": npu_confusion_transpose,
    "npu_fast_gelu": npu_fast_gelu,
    "npu_geglu": npu_geglu,
    "npu_grouped_matmul": npu_grouped_matmul,
    "npu_linear": npu_linear,
    "npu_moe_gating_top_k_softmax": npu_moe_gating_top_k_softmax,
    "npu_rms_norm": npu_rms_norm,
    "npu_rotary_mul": npu_rotary_mul,
    "npu_scaled_masked_softmax": npu_scaled_masked_softmax,
    "npu_swiglu": npu_swiglu,
}


def reference(name: str) -> Callable[..., Any] | None:
    """The explicit formula of an op such as "npu_rms_norm". Never a user's function: the name comes from a dump."""
    return _REFERENCES.get(name)


def undefined_elements(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.Tensor | None:
    """Where a call's first output may hold anything on an NPU: query rows that are padding, or that see no key.

    None if there is no such place. The fallbacks put zeros there.
    """
    if name not in _ATTENTION:
        return None
    given = dict(zip(("query", "key", "value"), args, strict=False)) | dict(kwargs)
    # With equal scores and values of one, only a row without any weight comes to zero.
    query, key = torch.zeros_like(given.pop("query")), torch.zeros_like(given.pop("key"))
    result = _ATTENTION[name](query, key, torch.ones_like(given.pop("value")), *args[3:], **given)
    undefined: torch.Tensor = (result if isinstance(result, torch.Tensor) else result[0]) == 0
    return undefined if undefined.any() else None
