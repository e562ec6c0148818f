"""The fused ops of torch_npu in plain, differentiable torch, with the vendor's signatures and outputs.

Every function here keeps to the rules in `kernel.py`.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from probe.fallbacks import quantisation
from probe.fallbacks.activations import (
    fast_gelu,
    npu_fast_gelu,
    npu_geglu,
    npu_rotary_mul,
    npu_scaled_masked_softmax,
    npu_swiglu,
)
from probe.fallbacks.adam import npu_apply_adam_w
from probe.fallbacks.experts import (
    npu_grouped_matmul,
    npu_moe_gating_top_k_softmax,
    npu_moe_token_permute,
    npu_moe_token_unpermute,
)
from probe.fallbacks.fused_inference import npu_fused_infer_attention_score, npu_fused_infer_attention_score_v2
from probe.fallbacks.fusion_attention import (
    gpu_fusion_attention,
    gpu_fusion_attention_v2,
    gpu_fusion_attention_v3,
    npu_fusion_attention,
    npu_fusion_attention_v2,
    npu_fusion_attention_v3,
)
from probe.fallbacks.inference_attention import npu_incre_flash_attention, npu_prompt_flash_attention
from probe.fallbacks.linear import npu_confusion_transpose, npu_linear
from probe.fallbacks.norms import npu_add_rms_norm, npu_rms_norm
from probe.fallbacks.quantisation import npu_dynamic_quant, npu_quant_matmul, npu_trans_quant_param

__all__ = [
    "fast_gelu",
    "gpu_fusion_attention",
    "gpu_fusion_attention_v2",
    "gpu_fusion_attention_v3",
    "npu_add_rms_norm",
    "npu_apply_adam_w",
    "npu_confusion_transpose",
    "npu_dynamic_quant",
    "npu_fast_gelu",
    "npu_fused_infer_attention_score",
    "npu_fused_infer_attention_score_v2",
    "npu_fusion_attention",
    "npu_fusion_attention_v2",
    "npu_fusion_attention_v3",
    "npu_geglu",
    "npu_grouped_matmul",
    "npu_incre_flash_attention",
    "npu_linear",
    "npu_moe_gating_top_k_softmax",
    "npu_moe_token_permute",
    "npu_moe_token_unpermute",
    "npu_prompt_flash_attention",
    "npu_quant_matmul",
    "npu_rms_norm",
    "npu_rotary_mul",
    "npu_scaled_masked_softmax",
    "npu_swiglu",
    "npu_trans_quant_param",
]

_FUSED_INFERENCE = ("npu_fused_infer_attention_score", "npu_fused_infer_attention_score_v2")
_ATTENTION = (
    *_FUSED_INFERENCE,
    *("npu_fusion_attention", "npu_fusion_attention_v2", "npu_fusion_attention_v3"),
    *("npu_incre_flash_attention", "npu_prompt_flash_attention"),
)


def _with_open_lse(attention: Callable[..., Any]) -> Callable[..., Any]:
    """The log-sum-exp of a row without keys becomes NaN, against which replay holds nothing."""

    @functools.wraps(attention)
    def call(*args: Any, **kwargs: Any) -> Any:
        out, lse = attention(*args, **kwargs)
        return out, lse.masked_fill(lse == -math.inf, math.nan)

    return call


_REFERENCES: dict[str, Callable[..., Any]] = {name: globals()[name] for name in __all__ if not name.startswith("gpu_")}
_REFERENCES |= {name: _with_open_lse(_REFERENCES[name]) for name in _FUSED_INFERENCE}


def reference(name: str) -> Callable[..., Any] | None:
    """The explicit formula of an op such as "npu_rms_norm". Never a user's function: the name comes from a dump."""
    return _REFERENCES.get(name)


def undefined_elements(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.Tensor | None:
    """Where the formula does not decide a call's first output on an NPU. None if there is no such place.

    For attention these are the query rows that are padding or see no key, where the fallbacks put zeros. For an op
    that quantises they are the values half way between two integers, which the fallbacks round to the even one.
    """
    if name in _ATTENTION:
        undefined: torch.Tensor | None = _rows_without_keys(name, args, kwargs)
    else:
        undefined = quantisation.open_elements(name, args, kwargs)
    return undefined if undefined is not None and undefined.any() else None


def _rows_without_keys(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.Tensor:
    """With equal scores and values of one, only a row without any weight comes to zero."""
    given = dict(zip(("query", "key", "value"), args, strict=False)) | dict(kwargs)
    given.pop("out", None)
    for slot, fill in {"query": 0, "query_rope": 0, "key": 0, "value": 1, "value_shared_prefix": 1}.items():
        if given.get(slot) is not None:
            given[slot] = torch.full_like(given[slot], fill)
    result = _REFERENCES[name](given.pop("query"), given.pop("key"), given.pop("value"), *args[3:], **given)
    out: torch.Tensor = result if isinstance(result, torch.Tensor) else result[0]
    return out == 0
