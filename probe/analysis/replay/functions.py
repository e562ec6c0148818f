"""Finds the function behind a recorded op. A name in a dump is only ever a key into the shipped lists."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from probe import fallbacks, op_facts
from probe.analysis.replay import facts
from probe.analysis.replay.outcome import NotReplayable
from probe.records import Record

Function = Callable[..., Any]

_NAMESPACES = {
    "Functional": "nn.functional.",
    "VF": "",
    "Torch": "",
    "Tensor": "Tensor.",
    "Aten": "ops.aten.",
    "NPU": "ops.npu.",
}


def path_of(op: str) -> str:
    """Where an op lies under `torch`, such as "nn.functional.gelu"."""
    if reason := facts.refusal(op):
        raise NotReplayable(reason)
    prefix, _, name = op.partition(".")
    is_property = prefix == "Tensor" and name in op_facts.table("operators")["properties"]
    return _NAMESPACES[prefix] + name + ".__get__" * is_property


def kernel_of(op: str) -> Function:
    """The op itself, as this machine has it."""
    try:
        function: Function = operator.attrgetter(path_of(op))(torch)
    except AttributeError:
        raise NotReplayable("the torch that is installed here lacks it") from None
    return function


def reference_of(forward: Record) -> Function:
    """What the op is meant to compute. Most ops are their own reference, given float64."""
    op, name = forward.op, op_facts.base_name(forward.op)
    if reason := facts.refusal(op):
        raise NotReplayable(reason)
    if op.startswith("NPU."):
        if (function := fallbacks.reference(op.removeprefix("NPU."))) is None:
            raise NotReplayable("it has no float64 reference")
        return function
    if "cast" in op_facts.traits(op):
        return _cast_to(getattr(forward.outputs.get("0"), "dtype", None))
    if name == "rms_norm":
        return _rms_norm_for(forward.inputs["0"].dtype)
    return _FORMULAS.get(name) or kernel_of(op)


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise NotReplayable("the torch that is installed here lacks its dtype")
    return dtype


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def _cast_to(dtype: str | None) -> Function:
    """A cast's arguments name devices and Python types, and neither is to be looked up."""
    if dtype is None:
        raise NotReplayable("it returns no tensor")
    return lambda tensor, *_, **__: tensor.to(widened(dtype_named(dtype)))


def _rms_norm_for(dtype: str) -> Function:
    """Its default `eps` depends on the dtype in which it computes."""
    default = torch.finfo(torch.promote_types(dtype_named(dtype), torch.float32)).eps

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
    return scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0) @ value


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


_FORMULAS: dict[str, Function] = {"scaled_dot_product_attention": _attention, "_grouped_mm": _grouped_mm}
