"""The ways in which a correct kernel may read a call. An op passes if it agrees with any one of them."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from probe import devices, op_facts
from probe.analysis.precision import FORMATS, roundoff
from probe.analysis.replay import facts
from probe.analysis.replay.arithmetic import Precision
from probe.analysis.replay.functions import dtype_named, widened
from probe.analysis.replay.invocation import Invocation
from probe.analysis.replay.outcome import NotReplayable
from probe.records import Flag, Record, tensors_of


class Reading(NamedTuple):
    call: Invocation
    precision: Precision | None  # None: the call keeps its recorded dtypes, and must be exact


def precision_of(forward: Record, settings: Mapping[str, Any], device: str) -> Precision:
    """An op works in the coarsest dtype that it returns or, if it returns no floats, that it is given."""
    given, returned = (
        [info.dtype for _, info in tensors_of(side) if info.dtype in FORMATS]
        for side in (forward.inputs, forward.outputs)
    )
    dtype = max(returned or given or ["float32"], key=lambda name: FORMATS[name].roundoff)
    if roundoff(dtype) > roundoff("float32") and facts.is_among(forward.op, facts.section("imprecise_positions")):
        raise NotReplayable(f"it works out positions in {dtype}, which leaves its result open")
    if dtype != "float32":
        return Precision(dtype)
    formats = devices.named(device).operand_formats(settings)
    if op_facts.is_recurrent(forward.op) and "recurrent" in formats:  # its reference is made of matmuls
        formats["matmuls"] = max(formats["recurrent"], formats.get("matmuls", dtype), key=roundoff)
    return Precision(dtype, formats)


def readings(call: Invocation, record: Record, forward: Record, precision: Precision) -> Iterator[Reading]:
    """In float64, the likeliest first."""
    autocast = forward._detail.get("autocast")
    for shared in _sharings(call, record):
        as_given = [shared]
        if lowered := _rounded(shared, precision.dtype, tensors=True):
            # Autocast lowers the operands of some ops, and type promotion does it to 0-d tensors.
            as_given.insert(0 if autocast == precision.dtype else 1, lowered)
        if with_scalars := _rounded(shared, precision.dtype, tensors=False):
            as_given.append(with_scalars)
        yield from (Reading(_in_float64(variant), precision) for variant in as_given)
        # Autocast may run the first kernels of an op in its own dtype, and only the last in float32.
        if autocast in FORMATS and facts.is_among(forward.op, facts.section("partly_autocast")):
            yield Reading(_in_float64(_rounded(shared, autocast, tensors=True) or shared), Precision(autocast))


def _sharings(call: Invocation, record: Record) -> Iterator[Invocation]:
    """A tensor that filled several slots has its gradient recorded slot by slot, or as the total under each."""
    yield call
    if call.gradients is not None and record._flags & Flag.SHARED_INPUT:
        aliases = {}
        for slot in call.wanted:
            first = next(other for other in call.wanted if _same(call.values[other], call.values[slot]))
            if first != slot:
                aliases[slot] = first
        yield dataclasses.replace(call, aliases=aliases)


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first is second or (first.dtype == second.dtype and torch.equal(first, second))


def _rounded(call: Invocation, dtype_name: str, *, tensors: bool) -> Invocation | None:
    """With its tensors, or else its Python numbers, rounded to a dtype. None if that changes nothing."""
    dtype = dtype_named(dtype_name)

    def rounded(value: Any) -> Any:
        if not tensors:
            return torch.tensor(value, dtype=torch.float64).to(dtype).item() if isinstance(value, float) else value
        is_finer = isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize > dtype.itemsize
        return value.to(dtype) if is_finer and not dtype.is_complex else value

    values = {slot: rounded(value) for slot, value in call.values.items()}
    changed = any(
        new is not old and (tensors or new != old)
        for new, old in zip(values.values(), call.values.values(), strict=True)
    )
    return dataclasses.replace(call, values=values) if changed else None


def _in_float64(call: Invocation) -> Invocation:
    def widen(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(widened(value.dtype))
        return widened(value) if isinstance(value, torch.dtype) else value

    values = {slot: widen(value) for slot, value in call.values.items()}
    gradients = call.gradients and {slot: widen(value) for slot, value in call.gradients.items()}
    return dataclasses.replace(call, values=values, gradients=gradients)
