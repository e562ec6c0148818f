"""Turns a record back into a function and its arguments, and runs it forward or backward.

A name in a dump is only ever a key into the shipped lists of ops.
"""

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from probe import fallbacks, op_facts
from probe.analysis.replay import facts, formulas
from probe.analysis.replay.outcome import NotReplayable
from probe.forms import Symbol
from probe.records import Record, TensorInfo, tensors_of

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
    if prefix == "Tensor" and name in op_facts.table("operators")["properties"]:
        name += ".__get__"
    return _NAMESPACES[prefix] + name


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


# ---- its arguments ----

Tensors = dict[str, torch.Tensor]

_MAX_SPREAD = 16  # a slice of a far larger buffer is packed, rather than given all that memory again


@dataclass(frozen=True)
class Invocation:
    """One record's work. For a backward record, that is its forward call and then the gradients of `wanted`."""

    values: dict[str, Any]  # the forward call's arguments, by slot
    strides: Mapping[str, tuple[int, ...] | None]
    keywords: Mapping[str, str]  # for the numbered slots that were passed by name
    wanted: tuple[str, ...]
    gradients: Tensors | None = None  # of the forward outputs
    aliases: Mapping[str, str] = field(default_factory=dict)  # slots that hold the very tensor of another slot

    @classmethod
    def of(cls, record: Record, forward: Record, wanted: Iterable[str], device: str = "cpu") -> "Invocation":
        return cls(
            {slot: _argument(slot, value, device) for slot, value in forward.inputs.items()},
            {slot: info._layout.stride for slot, info in tensors_of(forward.inputs)},
            forward._detail.get("keywords", {}),
            tuple(wanted),
            None if record is forward else {slot: load(info) for slot, info in tensors_of(record.inputs)},
        )

    def run(self, function: Function, device: str = "cpu") -> Tensors:
        """Works on copies, so it can be run again."""
        if self.gradients is None:
            with torch.no_grad():
                return self._forward(function, {}, self.wanted, device)
        leaves = {slot: self.values[slot].detach().to(device).requires_grad_() for slot in self.wanted}
        outputs = self._forward(function, leaves, self.gradients, device)
        sources = [leaves[self.aliases.get(slot, slot)] for slot in self.wanted]
        slots = [slot for slot, output in outputs.items() if output.requires_grad]
        arriving = [self.gradients[slot].to(device) for slot in slots]
        found = torch.autograd.grad([outputs[slot] for slot in slots], sources, arriving, materialize_grads=True)
        return {slot: gradient.to_dense() for slot, gradient in zip(self.wanted, found, strict=True)}

    def as_cast_to(self, dtype: torch.dtype) -> "Invocation":
        """Any cast as a call of `Tensor.to` that stays on its device."""
        return replace(self, values={"0": self.values["0"], "1": dtype}, strides={"0": self.strides["0"]}, keywords={})

    def arrange(self, values: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Slots to positional and keyword arguments."""
        args, kwargs = [], {}
        for slot, value in _nested(values).items():
            if slot.isdecimal() and slot not in self.keywords:
                args.append(value)
            else:
                kwargs[self.keywords.get(slot, slot)] = value
        return args, kwargs

    def _forward(self, function: Function, leaves: Tensors, slots: Iterable[str], device: str) -> Tensors:
        values = {**self.values, **leaves}
        for slot, stride in self.strides.items():
            values[slot] = _laid_out(values[slot], stride, device)
        values |= {slot: values[other] for slot, other in self.aliases.items()}
        args, kwargs = self.arrange(values)
        result = function(*args, **kwargs)
        return {slot: _output(result, values, slot) for slot in slots}


def load(info: TensorInfo) -> torch.Tensor:
    if info._layout.storage == "slice":
        raise NotReplayable("only a slice of its tensors was recorded")
    if info._layout.storage != "strided":
        raise NotReplayable("it works on sparse, nested, packed or quantised tensors")
    if info._layout.sharding is not None:
        raise NotReplayable("it works on sharded tensors")
    if not info.has_values:
        raise NotReplayable(facts.NOT_KEPT)
    return info.load()


def _argument(slot: str, value: Any, device: str) -> Any:
    match value:
        case TensorInfo():
            return load(value)
        case Symbol(kind="device"):
            return torch.device(device)
        case Symbol():
            named = vars(torch).get(value.removeprefix("torch.")) if value.kind == "torch" else None
            if not isinstance(named, torch.dtype | torch.layout | torch.memory_format):
                raise NotReplayable("one of its arguments is an object that a dump cannot hold")
            return named
        case str() | int() if slot == "device":
            return torch.device(device)
        case list() | tuple():
            return type(value)(_argument("", item, device) for item in value)
        case slice():
            return slice(*(_argument("", bound, device) for bound in (value.start, value.stop, value.step)))
        case _:
            return False if slot in ("pin_memory", "requires_grad") else value


def _nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """Slots "1.0" and "1.1" become one tuple under "1"."""
    parts: dict[str, dict[str, Any]] = {}
    for slot, value in values.items():
        head, _, rest = slot.partition(".")
        parts.setdefault(head, {})[rest] = value
    return {head: inner[""] if "" in inner else tuple(_nested(inner).values()) for head, inner in parts.items()}


def _laid_out(tensor: torch.Tensor, stride: tuple[int, ...] | None, device: str) -> torch.Tensor:
    """A copy with the recorded strides, which decide the kernels that torch picks."""
    if stride is None or not tensor.numel():
        return tensor.to(device, copy=True)
    shape = tensor.shape
    if not tensor.requires_grad:  # otherwise each element needs a gradient of its own
        tensor = tensor[tuple(slice(None if step else 1) for step in stride)]
    axes = sorted((step, size) for step, size in zip(stride, tensor.shape, strict=True) if size > 1)
    span, overlaps = 1, False
    for step, size in axes:
        overlaps |= step < span
        span += step * (size - 1)
    if overlaps or span > _MAX_SPREAD * tensor.numel():
        copy = tensor.to(device, copy=True)
    else:
        copy = torch.empty_strided(tensor.shape, stride, dtype=tensor.dtype, device=device).copy_(tensor)
    return copy if copy.shape == shape else copy.expand(shape)


def _output(result: Any, values: Mapping[str, Any], slot: str) -> torch.Tensor:
    if slot.startswith("mutated."):
        result = values[slot.removeprefix("mutated.")]
    elif not isinstance(result, torch.Tensor):
        for index in slot.split("."):
            result = result[int(index)]
    if not isinstance(result, torch.Tensor):
        raise NotReplayable("its float64 form lacks one of the recorded outputs")
    return result
