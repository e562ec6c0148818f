"""The other answers that are also correct: under autocast, among tied elements, and with dropout's own mask."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from probe import op_facts
from probe.analysis.replay import facts
from probe.analysis.replay.call import Function, Invocation, Tensors, dtype_named, load, widened
from probe.analysis.replay.outcome import NotReplayable, Outcome
from probe.analysis.replay.rounding import Precision
from probe.analysis.settings import States, operand_formats
from probe.dtypes import FORMATS, roundoff
from probe.records import Flag, Record, tensors_of


class Interpretation(NamedTuple):
    """One way in which a correct kernel may read a call. An op passes if it agrees with any one of them."""

    call: Invocation
    precision: Precision | None  # None: the call keeps its recorded dtypes, and must be exact


def precision_of(forward: Record, settings: States, device: str) -> Precision:
    """An op works in the coarsest dtype that it returns or, if it returns no floats, that it is given."""
    given = [info.dtype for _, info in tensors_of(forward.inputs) if info.dtype in FORMATS]
    returned = [info.dtype for _, info in tensors_of(forward.outputs) if info.dtype in FORMATS]
    dtype = max(returned or given or ["float32"], key=lambda name: FORMATS[name].roundoff)
    if roundoff(dtype) > roundoff("float32") and facts.is_among(forward.op, facts.section("imprecise_positions")):
        raise NotReplayable(f"it works out positions in {dtype}, which leaves its result open")
    if dtype != "float32":
        return Precision(dtype)
    formats = operand_formats(device, settings)
    if op_facts.is_recurrent(forward.op) and "recurrent" in formats:  # its reference is made of matmuls
        formats["matmuls"] = max(formats["recurrent"], formats.get("matmuls", dtype), key=roundoff)
    return Precision(dtype, formats)


def interpretations(
    call: Invocation, record: Record, forward: Record, precision: Precision
) -> Iterator[Interpretation]:
    """The interpretations of a call, each in float64, the likeliest first."""
    autocast = forward._detail.get("autocast")
    for shared in _sharings(call, record):
        as_given = [shared]
        if lowered := _rounded(shared, precision.dtype, tensors=True):
            # Autocast lowers the operands of some ops, and type promotion does it to 0-d tensors.
            as_given.insert(0 if autocast == precision.dtype else 1, lowered)
        if with_scalars := _rounded(shared, precision.dtype, tensors=False):
            as_given.append(with_scalars)
        yield from (Interpretation(_in_float64(variant), precision) for variant in as_given)
        # Autocast may run the first kernels of an op in its own dtype, and only the last in float32.
        if autocast in FORMATS and facts.is_among(forward.op, facts.section("partly_autocast")):
            yield Interpretation(_in_float64(_rounded(shared, autocast, tensors=True) or shared), Precision(autocast))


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
    changed = any(values[slot] is not old and (tensors or values[slot] != old) for slot, old in call.values.items())
    return dataclasses.replace(call, values=values) if changed else None


def _in_float64(call: Invocation) -> Invocation:
    def widen(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(widened(value.dtype))
        return widened(value) if isinstance(value, torch.dtype) else value

    values = {slot: widen(value) for slot, value in call.values.items()}
    gradients = call.gradients and {slot: widen(value) for slot, value in call.gradients.items()}
    return dataclasses.replace(call, values=values, gradients=gradients)


# ---- ties: an op that picks elements may pick any of several equal ones ----


def without_ties(op: str, call: Invocation, found: Tensors, exact: Tensors) -> Tensors | None:
    """`found`, with every choice among equals changed to the one in `exact`. None if the op makes no such choice."""
    rule, source = facts.entry(op, facts.section("selections")), call.values.get("0")
    if rule is None or call.values.get("stable") is True or not isinstance(source, torch.Tensor) or not source.dim():
        return None
    if any(found[slot].shape != exact[slot].shape for slot in found):
        return None
    if call.gradients is not None:
        return found | {"0": _regrouped(source, found["0"], exact["0"])} if "0" in found else None
    source, dim = _candidates(rule, call.values, source)
    if call.values.get(rule.get("sorted_slot", ""), True) is False:
        found = _in_order_of(exact, found, dim)
    return found | {
        slot: exact[slot]
        for slot, indices in found.items()
        if indices.dtype is torch.int64
        and (slot != "0" or len(found) == 1)
        and _pick_equals(rule, source, dim, indices, exact[slot])
    }


def _candidates(rule: Mapping[str, Any], values: Mapping[str, Any], source: torch.Tensor) -> tuple[torch.Tensor, int]:
    """The tensor that the indices point into, and along which axis."""
    if "pooled" in rule:
        return source.flatten(-rule["pooled"]), -1
    dim = values.get("dim", values.get(rule["slot"], rule["default"]))
    return (source, dim) if isinstance(dim, int) else (source.flatten(), 0)


def _pick_equals(
    rule: Mapping[str, Any], source: torch.Tensor, dim: int, found: torch.Tensor, exact: torch.Tensor
) -> bool:
    shape = list(source.shape)
    shape[dim] = -1
    if not found.numel() or found.min() < 0 or found.max() >= source.size(dim):
        return False
    found, exact = found.reshape(shape), exact.reshape(shape)
    if rule.get("distinct") and (found.sort(dim).values.diff(dim=dim) == 0).any():
        return False
    picked, expected = source.gather(dim, found), source.gather(dim, exact)
    return bool(((picked == expected) | (picked.isnan() & expected.isnan())).all())


def _in_order_of(exact: Tensors, found: Tensors, dim: int) -> Tensors:
    """Puts the results of a top-k that was not asked to sort into the order of the exact ones."""
    rank = exact["0"].argsort(dim=dim, stable=True).argsort(dim)
    order = found["0"].argsort(dim=dim, stable=True).gather(dim, rank)
    return {slot: tensor.gather(dim, order) for slot, tensor in found.items()}


def _regrouped(source: torch.Tensor, found: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """Wherever a gradient went among equal elements, their total is the same. What remains is the totals' error."""
    distinct, group, counts = source.flatten().unique(return_inverse=True, return_counts=True)

    def totals(values: torch.Tensor) -> torch.Tensor:
        return torch.zeros(len(distinct), dtype=torch.float64).index_add_(0, group, values.flatten().double())

    # Shared out so that its norm is kept, over the elements that have a gradient and so an allowance for rounding.
    energy = totals(exact.square())
    share = (exact.flatten().abs() / energy[group].sqrt()).where(energy[group] > 0, counts[group].double().rsqrt())
    return (exact + (totals(found.double() - exact)[group] * share).view_as(exact)).to(found.dtype)


# ---- dropout: it cannot be drawn again, but its output shows its mask, and the rest is arithmetic ----

DROPOUT_REMARK = "drew random numbers, which are not checked: dropout is held only to its own mask, scale and rate"
_RATE_LIMIT = 7.0  # standard deviations


def with_rate_that_ran(forward: Record, settings: States) -> Record:
    """The record with a rate of zero, if `rm_dropout` reached it. If that was set during the step, the output tells."""
    removed, off = [state.get("rm_dropout") for state in settings], op_facts.removed_rate(forward.op, forward.inputs)
    if off and any(removed) and (all(removed) or _same(load(forward.inputs["0"]), load(forward.outputs["0"]))):
        return dataclasses.replace(forward, inputs={**forward.inputs, **off})
    return forward


def draws_mask(forward: Record) -> bool:
    is_dropout = op_facts.base_name(forward.op) in facts.section("dropouts") and len(forward.outputs) == 1
    return is_dropout and 0 < forward.inputs.get("1", 0.5) < 1 and bool(forward.inputs.get("2", True))


def reference_with_mask(record: Record, forward: Record) -> Function:
    kept = load(forward.outputs["0"]) != 0
    if record is not forward:  # an input of zero hides its part of the mask, which then only the gradient shows
        kept |= (load(forward.inputs["0"]) == 0) & (load(record.outputs["0"]) != 0)
    rate = forward.inputs.get("1", 0.5)
    return lambda tensor, *_, **__: tensor * (kept.double() / (1 - rate))


def wrong_dropout_rate(forward: Record) -> Outcome | None:
    if not facts.section("dropouts")[op_facts.base_name(forward.op)]:
        return None
    visible, rate = load(forward.inputs["0"]) != 0, forward.inputs.get("1", 0.5)
    count, dropped = int(visible.sum()), int(torch.sum(visible & (load(forward.outputs["0"]) == 0)))
    # The second term covers small counts, whose tails are heavier than a normal distribution's. The third covers
    # kernels that compare 8 random bits with the rate.
    allowed = _RATE_LIMIT * math.sqrt(count * rate * (1 - rate)) + _RATE_LIMIT + count / 256
    if abs(dropped - count * rate) <= allowed:
        return None
    reason = f"output 0 drops {dropped / count:.1%} of {count:,} elements, where the rate is {rate:.1%}"
    return Outcome("failed", reason, "0", abs(dropped / count - rate) / rate, allowed / count / rate)
