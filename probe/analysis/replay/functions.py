"""Finds the function behind a recorded op. A name in a dump is only ever a key into the shipped lists."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from probe import fallbacks, op_facts
from probe.analysis.replay import facts, formulas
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
        return formulas.rms_norm_in(dtype_named(forward.inputs["0"].dtype))
    return formulas.FORMULAS.get(name) or kernel_of(op)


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
