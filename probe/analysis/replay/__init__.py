"""Recomputes a recorded op in float64 from its own inputs, and judges its error against what rounding explains."""

import dataclasses
import functools
import math
import os
import queue
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np
import torch

from probe import fallbacks, op_facts, torch_internals
from probe.analysis.replay import allowances, facts
from probe.analysis.replay.allowances import Interpretation, interpretations, precision_of, reference_with_mask
from probe.analysis.replay.call import Invocation, Tensors, dtype_named, kernel_of, load, reference_of
from probe.analysis.replay.limits import OutputCheck, worst_outcome
from probe.analysis.replay.outcome import NotReplayable, Outcome
from probe.analysis.replay.rounding import Float64, Noisy
from probe.analysis.settings import States
from probe.errors import ProbeError
from probe.records import Array, Flag, Record, TensorInfo, tensors_of
from probe.store.trace import Trace

_OBSTACLES = {
    Flag.OPAQUE: "it was compiled or scripted",
    Flag.RAISED | Flag.UNFINISHED: "it did not return",
    Flag.TRANSFORMED: "it ran under a torch.func transform",
    Flag.NO_INPUTS | Flag.NO_OUTPUTS: "data_mode left out its inputs or outputs",
    Flag.UNRELIABLE: "mindstudio-probe does not record the gradients of such a call reliably",
}
_NO_SETTINGS: States = ({},)


def replay(
    record: Record, forward: Record | None = None, *, device: str = "cpu", settings: States = _NO_SETTINGS
) -> Outcome:
    """Judge a record by float64. A backward record needs its `forward` one; `settings` are its file's.

    With a `device` other than "cpu", what is judged is that device's result for the recorded inputs.
    """
    try:
        forward = forward_to_replay(record, forward)
        return isolated(lambda: Replay(record, forward, device, settings).outcome())
    except (NotReplayable, ProbeError) as error:
        return Outcome("not_checked", str(error).rstrip("."))
    except Exception as error:  # any op may refuse float64, or the arguments of another release of torch
        first_line = str(error).partition("\n")[0]
        return Outcome("not_checked", f"replaying it raised {type(error).__name__}: {first_line:.120}")


def forward_to_replay(record: Record, forward: Record | None) -> Record:
    """The forward record of a call. Raises NotReplayable if it is clear without reading a tensor that it is not."""
    forward = record if record.phase == "forward" else forward
    for flags, reason in _OBSTACLES.items():
        if (record._flags | (forward._flags if forward else 0)) & flags:
            raise NotReplayable(reason)
    if record.kind != "op":
        raise NotReplayable("it is not an op")
    if refusal := facts.refusal(record.op):
        raise NotReplayable(refusal)
    if forward is None:
        raise NotReplayable("its forward call was not recorded")
    if not _judged_slots(record):
        raise NotReplayable("it returns no tensor")
    if record is not forward and not record.inputs:
        raise NotReplayable("no gradient was seen to arrive at its outputs")
    if not all(info.has_values for info in _infos(forward.inputs, record.inputs, record.outputs)):
        raise NotReplayable(facts.NOT_KEPT)
    return forward


class Replay:
    """The replay of one record. Use it under `isolated`."""

    def __init__(self, record: Record, forward: Record, device: str = "cpu", settings: States = _NO_SETTINGS) -> None:
        self._is_backward = record is not forward
        forward = allowances.with_rate_that_ran(forward, settings)
        record = record if self._is_backward else forward
        self._record, self._forward, self._device = record, forward, device
        self.call = Invocation.of(record, forward, _judged_slots(record))
        self.follows_mask = device == "cpu" and allowances.draws_mask(forward)
        self._function = reference_with_mask(record, forward) if self.follows_mask else reference_of(forward)
        place = record.outputs[self.call.wanted[0]].device if device == "cpu" else device
        self._precision = precision_of(forward, settings, place.partition(":")[0])

    def outcome(self) -> Outcome:
        if self.follows_mask and not self._is_backward and (failure := allowances.wrong_dropout_rate(self._forward)):
            return failure
        failures = []
        for interpretation in self.interpretations():
            outcome = self._judge(interpretation)
            if outcome.status != "failed":
                return dataclasses.replace(outcome, remark=allowances.DROPOUT_REMARK) if self.follows_mask else outcome
            failures.append(outcome)
        if self._is_backward and self._device == "cpu" and not self._record.name.endswith("backward"):
            raise NotReplayable("a repeated backward pass may bring it gradients of gradients, which are not recorded")
        return min(failures, key=lambda failure: failure.error)

    def interpretations(self) -> Iterable[Interpretation]:
        takes_dtype = any(isinstance(value, torch.dtype) for value in self.call.values.values())
        op = self._forward.op
        if facts.is_among(op, facts.section("bit_level")) or (takes_dtype and "view" in op_facts.traits(op)):
            return [Interpretation(self.call, None)]
        return interpretations(self.call, self._record, self._forward, self._precision)

    def exact(self, interpretation: Interpretation) -> tuple[Tensors, bool]:
        """The results without rounding, and whether the op does more than move elements."""
        if interpretation.precision is None:
            return interpretation.call.run(self._function), False
        with Float64() as arithmetic:
            return interpretation.call.run(self._function), arithmetic.rounds

    def _judge(self, interpretation: Interpretation) -> Outcome:
        exact, rounds = self.exact(interpretation)  # first, as it refuses an op that would draw random numbers
        found = self._without_undefined(interpretation, exact)
        outcome = self._compare(interpretation, found, exact, rounds)
        if outcome.status == "failed" and (
            untied := allowances.without_ties(self._forward.op, interpretation.call, found, exact)
        ):
            again = self._compare(interpretation, untied, exact, rounds or self._is_backward)
            return outcome if again.status == "failed" else again
        return outcome

    def _compare(self, interpretation: Interpretation, found: Tensors, exact: Tensors, rounds: bool) -> Outcome:
        call, precision = interpretation

        def trial(seed: int) -> Tensors:
            assert precision is not None
            with Noisy(precision, seed):
                return call.run(self._function)

        label = "the gradient of input" if self._is_backward else "output"
        via = precision.dtype if precision and self._is_backward else None
        check = functools.partial(OutputCheck, via=via, spoiled=self._is_spoiled)
        checks = {slot: check(slot, f"{label} {slot}", found[slot], exact[slot]) for slot in found}
        return worst_outcome(checks, trial if rounds and precision else None)

    @functools.cached_property
    def _found(self) -> Tensors:
        """The results on trial: the recorded ones, or those of the device."""
        forward, device = self._forward, self._device
        if device == "cpu":
            return {slot: load(self._record.outputs[slot]) for slot in self.call.wanted}
        call, function = Invocation.of(self._record, forward, self.call.wanted, device), kernel_of(forward.op)
        if "cast" in op_facts.traits(forward.op):
            call, function = call.as_cast_to(dtype_named(forward.outputs["0"].dtype)), torch.Tensor.to
        if autocast := forward._detail.get("autocast"):
            function = torch.autocast(torch.device(device).type, dtype_named(autocast))(function)
        return {slot: tensor.detach().cpu() for slot, tensor in call.run(function, device).items()}

    def _without_undefined(self, interpretation: Interpretation, exact: Tensors) -> Tensors:
        """The results on trial, with the float64 values in the places that a vendor leaves undefined."""
        found, (prefix, _, name) = self._found, self._forward.op.partition(".")
        call = interpretation.call
        if prefix != "NPU" or (undefined := fallbacks.undefined_elements(name, *call.arrange(call.values))) is None:
            return found
        if call.gradients is not None and call.gradients["0"][undefined].any():
            raise NotReplayable("a gradient arrives at query rows that see no key, whose values an NPU leaves open")
        if self._is_backward or found["0"].shape != exact["0"].shape:
            return found
        return found | {"0": exact["0"].to(found["0"].dtype).where(undefined, found["0"])}

    @functools.cached_property
    def _is_spoiled(self) -> bool:
        """Whether the op was given NaN or Inf. Among forward values, -Inf is a mask and does not count."""
        unread = op_facts.ignored_slots(self._forward.op, outputs=False)
        given = {slot: value for slot, value in self._forward.inputs.items() if slot not in unread}
        if not self._is_backward:
            return any(map(_holds_more_than_masks, _infos(given)))
        return any(map(_holds_more_than_masks, _infos(given, self._forward.outputs))) or any(
            info.nan_count or info.inf_count for info in _infos(self._record.inputs)
        )


def _judged_slots(record: Record) -> list[str]:
    ignored = op_facts.ignored_outputs(record.op) if record.phase == "forward" else frozenset()
    return [slot for slot, _ in tensors_of(record.outputs) if slot not in ignored]


def _infos(*sides: Mapping[str, Any]) -> list[TensorInfo]:
    return [info for side in sides for _, info in tensors_of(side)]


def _holds_more_than_masks(info: TensorInfo) -> bool:
    if info.nan_count or not info.inf_count:
        return bool(info.nan_count)
    return not info.has_values or int((info.load() == -math.inf).sum()) < info.inf_count


def float64_result(trace: Trace, row: int, slot: str) -> Array | None:
    """What one output should have been, by the interpretation nearest to it. None if it cannot be replayed."""
    record = trace.record(row)

    def results() -> list[Array]:
        work = Replay(record, forward_to_replay(record, trace.forward_record(row)), settings=trace.reader.settings)
        return [work.exact(interpretation)[0][slot].numpy(force=True) for interpretation in work.interpretations()]

    def distance(exact: Array) -> float:
        return float(np.nansum(np.abs(recorded - exact))) if exact.shape == recorded.shape else np.inf

    try:
        candidates = isolated(results)
    except (NotReplayable, KeyError, TypeError):  # the slot is not replayed, or NumPy lacks its dtype
        return None
    recorded = record.outputs[slot].numpy()
    with np.errstate(all="ignore"):
        return min(candidates, key=distance)


# ---- isolation ----
#
# Modes, autocast, inference mode, checkpoint hooks and a running backward pass all belong to a thread. A thread of
# our own has none of them, including a dispatch mode that stands for a faulty kernel.

T = TypeVar("T")
_Jobs = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]]


def isolated(work: Callable[[], T]) -> T:
    """Runs a replay on a thread that nothing of the caller's can reach."""
    future: Future[T] = Future()
    _jobs_of(os.getpid()).put((work, future))
    return future.result()


@functools.cache
def _jobs_of(process: int) -> _Jobs:
    """One lasting thread, as each new one would start a pool of its own. A forked child needs another."""
    jobs: _Jobs = queue.SimpleQueue()
    threading.Thread(target=_serve, args=(jobs,), name=f"probe-replay-{process}", daemon=True).start()
    return jobs


def _serve(jobs: _Jobs) -> None:
    while True:
        _run(*jobs.get())


def _run(work: Callable[[], Any], future: Future[Any]) -> None:
    try:
        with torch_internals.no_torch_function():
            result = work()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)
