"""Replays one record: decides whether it can be, runs it in float64, and adds trials until the verdict is clear."""

import contextlib
import dataclasses
import functools
import math
import types
from collections.abc import Mapping
from typing import Any

import torch

from probe import fallbacks, op_facts
from probe.analysis.replay import dropout, facts, ties
from probe.analysis.replay.arithmetic import Float64, Noisy, Precision
from probe.analysis.replay.functions import Function, dtype_named, kernel_of, reference_of
from probe.analysis.replay.invocation import Invocation, Tensors, load
from probe.analysis.replay.isolation import isolated
from probe.analysis.replay.judging import TRIALS, Comparison
from probe.analysis.replay.outcome import NotReplayable, Outcome
from probe.analysis.replay.readings import precision_of, readings
from probe.errors import ProbeError
from probe.records import Flag, Record, tensors_of

_OBSTACLES = {
    Flag.RAISED | Flag.UNFINISHED: "it did not return",
    Flag.TRANSFORMED: "it ran under a torch.func transform",
    Flag.NO_INPUTS | Flag.NO_OUTPUTS: "data_mode left out its inputs or outputs",
}
# After this many trials the verdict is reviewed. More trials do not turn an error this many times too large.
_REVIEWS = {0: math.inf, 1: math.inf, 4: 100.0, TRIALS: 0.0}


def replay(
    record: Record,
    forward: Record | None = None,
    *,
    device: str = "cpu",
    settings: Mapping[str, Any] = types.MappingProxyType({}),
) -> Outcome:
    """Judge a record by float64. A backward record needs its `forward` one; `settings` are the dump header's.

    With a `device` other than "cpu", what is judged is that device's result for the recorded inputs.
    """
    try:
        forward = replayable(record, forward)
        return isolated(functools.partial(_replay, record, forward, device, settings))
    except NotReplayable as error:
        return Outcome("not_checked", str(error))
    except ProbeError as error:
        return Outcome("not_checked", str(error).rstrip("."))
    except Exception as error:  # any op may refuse float64, or arguments from another release of torch
        return Outcome(
            "not_checked", f"replaying it raised {type(error).__name__}: {str(error).partition(chr(10))[0]:.120}"
        )


def replayable(record: Record, forward: Record | None) -> Record:
    """The forward record of the call, if nothing speaks against a replay before a tensor is read."""
    if record.kind != "op":
        raise NotReplayable("it is not an op")
    if reason := facts.refusal(record.op):
        raise NotReplayable(reason)
    forward = record if record.phase == "forward" else forward
    if forward is None:
        raise NotReplayable("its forward call was not recorded")
    for flags, reason in _OBSTACLES.items():
        if (record._flags | forward._flags) & flags:
            raise NotReplayable(reason)
    if not judged_slots(record):
        raise NotReplayable("it returns no tensor")
    if record is not forward and not record.inputs:
        raise NotReplayable("no gradient was seen to arrive at its outputs")
    if not all(
        info.has_values for side in (forward.inputs, record.inputs, record.outputs) for _, info in tensors_of(side)
    ):
        raise NotReplayable("its tensors were not kept")
    return forward


def judged_slots(record: Record) -> list[str]:
    ignored = op_facts.ignored_outputs(record.op) if record.phase == "forward" else frozenset()
    return [slot for slot, _ in tensors_of(record.outputs) if slot not in ignored]


def float64_result(record: Record, forward: Record) -> Tensors:
    """By the likeliest reading of the call."""
    call = Invocation.of(record, forward, judged_slots(record))
    if _is_bit_level(forward.op, call):
        return call.run(kernel_of(forward.op))
    reading, _ = next(readings(call, record, forward, precision_of(forward, {}, "cpu")))
    with Float64():
        return reading.run(reference_of(forward))


def _replay(record: Record, forward: Record, device: str, settings: Mapping[str, Any]) -> Outcome:
    call = Invocation.of(record, forward, judged_slots(record))
    if device == "cpu" and dropout.draws_mask(forward):
        function, remark = dropout.reference_with_mask(record, forward), dropout.REMARK
        if record is forward and (outcome := dropout.wrong_rate(forward)):
            return outcome
    else:
        function, remark = reference_of(forward), ""
    place = device if device != "cpu" else record.outputs[call.wanted[0]].device
    precision = precision_of(forward, settings, place.partition(":")[0])
    if _is_bit_level(forward.op, call):
        candidates = iter([(call, precision)])
    else:
        candidates = readings(call, record, forward, precision)
    found: Tensors = {}
    failures = []
    for reading, precision in candidates:
        arithmetic = Float64()
        with contextlib.nullcontext() if reading is call else arithmetic:
            exact = reading.run(function)
        # Only now is it known that the op draws no random numbers.
        found = found or _results(record, forward, call, device)
        subject = _Subject(record, forward, reading, function, precision, arithmetic.rounds)
        outcome = subject.judge(_defined(forward.op, reading, found, exact), exact)
        if outcome.status == "failed" and (untied := ties.without_ties(forward.op, reading, found, exact)):
            again = dataclasses.replace(subject, rounds=subject.rounds or record is not forward).judge(untied, exact)
            outcome = outcome if again.status == "failed" else again
        if outcome.status != "failed":
            return dataclasses.replace(outcome, remark=outcome.remark or remark)
        failures.append(outcome)
    if record is not forward and not record.name.endswith("backward") and device == "cpu":
        raise NotReplayable("a repeated backward pass may bring it gradients of gradients, which are not recorded")
    return min(failures, key=lambda failure: failure.error)


@dataclasses.dataclass(frozen=True)
class _Subject:
    """One reading of one record."""

    record: Record
    forward: Record
    call: Invocation
    function: Function
    precision: Precision
    rounds: bool

    def judge(self, found: Tensors, exact: Tensors) -> Outcome:
        """Trials can only explain more, so an output that passes needs no further ones."""
        label = "output {}" if self.record is self.forward else "the gradient of input {}"
        via, spoiled = None if self.record is self.forward else self.precision.dtype, self._is_spoiled()
        undecided = {
            slot: Comparison(slot, label.format(slot), found[slot], exact[slot], via=via, spoiled=spoiled)
            for slot in found
        }
        outcomes: dict[str, Outcome] = {}
        for trial in range(TRIALS + 1):
            if trial:
                with Noisy(self.precision, seed=trial):
                    results = self.call.run(self.function)
                for slot, comparison in undecided.items():
                    comparison.add_trial(results[slot])
            if trial in _REVIEWS:
                outcomes |= {slot: comparison.judge(rounds=self.rounds) for slot, comparison in undecided.items()}
                undecided = {slot: item for slot, item in undecided.items() if outcomes[slot].status == "failed"}
                if (
                    not undecided
                    or not self.rounds
                    or any(_REVIEWS[trial] < _excess(outcomes[slot]) < math.inf for slot in undecided)
                ):
                    break
        order = {"not_checked": 0, "passed": 1, "failed": 2}
        worst = max(outcomes.values(), key=lambda outcome: (order[outcome.status], _excess(outcome)))
        return dataclasses.replace(worst, remark=max(outcome.remark for outcome in outcomes.values()))

    def _is_spoiled(self) -> bool:
        """-Inf alone, in a forward call, is a mask."""
        forward, traits = self.forward, op_facts.traits(self.forward.op)
        unread = {slot for slot, trait in (("0", "ignores_first"), ("1", "ignores_second")) if trait in traits} | {
            "out"
        }
        given = [value for slot, value in self.call.values.items() if slot not in unread]
        masks_only = all(not (t.isnan() | (t == math.inf)).any() for t in given if isinstance(t, torch.Tensor))
        if self.record is forward or not masks_only:
            return not masks_only
        saved = [
            info
            for _, info in tensors_of(forward.outputs)
            if info.nan_count or (info.inf_count and info.has_values and (load(info) == math.inf).any())
        ]
        return bool(saved) or any(info.nan_count or info.inf_count for _, info in tensors_of(self.record.inputs))


def _excess(outcome: Outcome) -> float:
    return outcome.error / outcome.explained if outcome.explained else math.inf if outcome.error else 0.0


def _is_bit_level(op: str, call: Invocation) -> bool:
    takes_dtype = any(isinstance(value, torch.dtype) for value in call.values.values())
    return facts.is_among(op, facts.section("bit_level")) or (takes_dtype and "view" in op_facts.traits(op))


def _results(record: Record, forward: Record, call: Invocation, device: str) -> Tensors:
    if device == "cpu":
        return {slot: load(record.outputs[slot]) for slot in call.wanted}
    function, autocast = kernel_of(forward.op), forward._detail.get("autocast")
    if "cast" in op_facts.traits(forward.op):
        function = lambda tensor, *_, **__: tensor.to(dtype_named(forward.outputs["0"].dtype))  # noqa: E731
    elif autocast:
        function = torch.autocast(torch.device(device).type, dtype_named(autocast))(function)
    results = Invocation.of(record, forward, call.wanted, device).run(function, device)
    return {slot: tensor.detach().cpu() for slot, tensor in results.items()}


def _defined(op: str, call: Invocation, found: Tensors, exact: Tensors) -> Tensors:
    """`found`, with the float64 values in the places that the vendor leaves undefined."""
    if not op.startswith("NPU."):
        return found
    undefined = fallbacks.undefined_elements(op.removeprefix("NPU."), *call.arrange(call.values))
    if undefined is None:
        return found
    if call.gradients is not None:
        if call.gradients["0"][undefined].any():
            raise NotReplayable("a gradient arrives at query rows that see no key, whose values an NPU leaves open")
        return found
    if found["0"].shape != exact["0"].shape:
        return found
    return found | {"0": exact["0"].to(found["0"].dtype).where(undefined, found["0"])}
