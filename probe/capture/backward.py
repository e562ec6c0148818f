"""Collects a call's gradients from hooks on autograd nodes, and makes a record for each backward pass."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from probe import torch_internals
from probe.capture import sides
from probe.capture.calls import Call
from probe.capture.read_cache import CallCount, GradientCache, KnownGradients, Readings, TensorRead
from probe.capture.reading import TensorReader
from probe.capture.record_log import RecordLog
from probe.capture.routes import Ports, Stop, Stops
from probe.capture.selection import Selection
from probe.hooks.gradients import Gradients, GradientSums, apply_cut
from probe.hooks.guard import Guard
from probe.hooks.node_hooks import NodeHook
from probe.records import Flag
from probe.store.schema import NONE
from probe.torch_internals import backward_pass_id, no_torch_function, sequence_number

_HANDLES_BETWEEN_PRUNINGS = 4096
_ONE_PORT: Ports = ((0, "", None, False),)
_NO_RECORDS: dict[object, "BackwardRecord"] = {}


@dataclass(slots=True)
class BackwardRecord:
    """One call in one backward pass, while its gradients come in."""

    call: Call
    repeat: int
    is_wanted: bool
    inputs: Readings
    outputs: Readings
    stops_left: int
    sums: GradientSums | None = None


class BackwardHooks:
    """Makes the backward records of one step, and owns every autograd hook that this takes."""

    def __init__(
        self,
        selection: Selection,
        log: RecordLog,
        reader: TensorReader,
        *,
        calls: CallCount,
        resume: Callable[[Call], None],
        note_error: Callable[[Exception], None],
    ) -> None:
        """The functions are those of `Recorder`."""
        self._selection, self._log, self._resume, self._note_error = selection, log, resume, note_error
        self._read_gradients, self._make_side = sides.gradient_reader(reader), sides.side_reader(reader, {})
        self._cache = GradientCache(calls)
        self._handles: list[Any] = []
        self._prune_at = _HANDLES_BETWEEN_PRUNINGS
        self._unfinished: dict[int, dict[object, BackwardRecord]] = {}  # by pass, and by whoever will finish them

    # ---- hooks on nodes ----

    def attach(self, call: Call, stops: Stops) -> None:
        """A node that has a hook already, from a call inside this one, does this call's work in that hook too."""
        handles = self._handles
        for node, stop in stops:
            hook = NodeHook(BackwardHooks._at_node, self, sequence_number(node), [(call, stop)])
            if (handle := node.register_prehook(hook) if stop.is_early else node.register_hook(hook)) is not None:
                handles.append(handle)
        if stop.route.shares_input:
            call.flags |= Flag.SHARED_INPUT.value
        if len(handles) >= self._prune_at:
            self._prune()

    def keep(self, handle: Any) -> None:
        """Its hook is removed when the step ends."""
        self._handles.append(handle)
        if len(self._handles) >= self._prune_at:
            self._prune()

    def _prune(self) -> None:
        self._handles = list(filter(torch_internals.hooks_beside, self._handles))
        self._prune_at = max(_HANDLES_BETWEEN_PRUNINGS, 2 * len(self._handles))

    @torch_internals.hidden_from_dynamo
    def _at_node(self, node: int, work: list[tuple[Call, Stop]], first: Gradients, second: Gradients = ()) -> None:
        """An early hook is given what its node will receive. Any other, what that has computed, and has received."""
        if is_dynamo_compiling():  # as it is under compiled autograd
            return
        try:
            with no_torch_function():
                backward_pass, received = backward_pass_id(), second or first
                for call, stop in work:
                    known = self._cache.at_node(backward_pass, node, stop.is_early, stop.is_builtin)
                    if stop.is_whole and self._selection.takes_whole_records:
                        self._record_at_once(call, stop, known, first, received)
                    else:
                        self._collect(call, stop, backward_pass, known, first, received)
        except Exception as error:
            self._note_error(error)

    def _record_at_once(
        self, call: Call, stop: Stop, known: KnownGradients, computed: Gradients, received: Gradients
    ) -> None:
        """Most ops make one node, and so have nothing to wait for."""
        repeat = call.backward_passes
        call.backward_passes = repeat + 1
        if self._log.writer.is_open:
            arrived, left = self._read_gradients(
                call.choice.backward_values, known, not stop.is_early, stop.arriving, received, stop.leaving, computed
            )
            if arrived or left:
                make_side = self._make_side
                inputs, outputs = make_side(arrived, False, {}, NONE, ()), make_side(left, False, {}, NONE, ())
                self._log.add(call, 1, repeat, inputs, outputs)

    def _collect(
        self,
        call: Call,
        stop: Stop,
        backward_pass: int,
        known: KnownGradients,
        computed: Gradients,
        received: Gradients,
    ) -> None:
        record = self._unfinished.get(backward_pass, _NO_RECORDS).get(call)
        if record is None:
            route = stop.route
            record = self.begin(call, route.arriving_slots.copy(), route.leaving_slots.copy(), route.stop_count)
            if route.stop_count > 1:
                self.finish_later(backward_pass, call, record)
        if stop.resumes:
            self._resume(call)
        if record.is_wanted or self._has_come_into_range(call):
            arriving = stop.arriving if record.is_wanted else ()
            arrived, left = self._read_gradients(
                call.choice.backward_values, known, not stop.is_early, arriving, received, stop.leaving, computed
            )
            record.inputs.update(arrived)
            record.outputs.update(left)
            if stop.has_more:
                self._read_the_rest(record, stop, computed, received)
        record.stops_left -= 1
        if not record.stops_left:
            self.finish(record, backward_pass, call)

    def _read_the_rest(self, record: BackwardRecord, stop: Stop, computed: Gradients, received: Gradients) -> None:
        """The gradients that have to be cut, added up, or handed back."""
        route, call = stop.route, record.call
        for position, slot, cut, _ in stop.arriving_parts:
            if record.is_wanted and (gradient := received[position]) is not None:
                record.inputs[slot] = self.read_anew(call, apply_cut(cut, gradient))
        for output_slot, input_slot in route.handed_back:
            record.outputs[input_slot] = record.inputs[output_slot] or record.outputs[input_slot]
        for position, slot, cut, _ in stop.leaving_parts:
            if (gradient := computed[position]) is not None and cut is not None:
                gradient = apply_cut(cut, gradient)
            if slot in route.term_counts:
                record.sums = record.sums or GradientSums(route.term_counts)
                gradient = record.sums.add(slot, gradient)
            if gradient is not None:
                record.outputs[slot] = self.read_anew(call, gradient)

    def _has_come_into_range(self, call: Call) -> bool:
        """Whether the scope has begun inside this call's backward pass."""
        return call.choice.backward and self._selection.scope.is_open and self._log.writer.is_open

    # ---- gradients that come in other ways ----

    def read_anew(self, call: Call, gradient: torch.Tensor) -> TensorRead | None:
        return self._read_one(call, gradient, {})

    def read_delivered(self, call: Call, backward_pass: int, gradient: torch.Tensor) -> TensorRead | None:
        """From a tensor's own hook."""
        return self._read_one(call, gradient, self._cache.at_leaf(backward_pass, gradient))

    def _read_one(self, call: Call, gradient: torch.Tensor, known: KnownGradients) -> TensorRead | None:
        [(_, found)], _ = self._read_gradients(call.choice.backward_values, known, True, _ONE_PORT, (gradient,), (), ())
        return found

    # ---- the beginning and the end of a record ----

    def begin(self, call: Call, inputs: Readings, outputs: Readings, stop_count: int = 0) -> BackwardRecord:
        """The call's next backward record. `inputs` and `outputs` have its slots, in order, and are to be filled."""
        repeat, is_wanted = call.backward_passes, call.choice.backward and self._log.writer.is_open
        call.backward_passes = repeat + 1
        if self._selection.has_range:
            self._selection.scope.began |= call.choice.starts_range
            is_wanted &= self._selection.scope.begin(call.name("backward", repeat))
        return BackwardRecord(call, repeat, is_wanted, inputs, outputs, stop_count)

    def finish_later(self, backward_pass: int, owner: object, record: BackwardRecord) -> None:
        """A pass may skip some of a call's nodes. What its owner has not finished by the end is finished then."""
        if backward_pass not in self._unfinished:
            self._unfinished[backward_pass] = {}
            torch_internals.at_end_of_backward(functools.partial(self._finish_pass, backward_pass))
        self._unfinished[backward_pass][owner] = record

    def unfinished(self, backward_pass: int, owner: object) -> BackwardRecord | None:
        return self._unfinished.get(backward_pass, _NO_RECORDS).get(owner)

    def finish(self, record: BackwardRecord, backward_pass: int = NONE, owner: object = None) -> None:
        self._unfinished.get(backward_pass, _NO_RECORDS).pop(owner, None)
        selection = self._selection
        if record.sums is not None:
            for slot, total in record.sums.take_rest():
                record.outputs[slot] = self.read_anew(record.call, total)
        if selection.has_range and not selection.scope.end(record.call.name("backward", record.repeat)):
            return
        inputs = self._make_side(record.inputs.items(), False, {}, NONE, ())
        outputs = self._make_side(record.outputs.items(), False, {}, NONE, ())
        if inputs[1] or outputs[1]:
            # Without `is_wanted`, the inputs went by before the scope began.
            given = inputs if record.is_wanted and selection.wants_inputs else None
            self._log.add(record.call, 1, record.repeat, given, outputs if selection.wants_outputs else None)

    def close(self) -> None:
        for backward_pass in list(self._unfinished):  # an exception cut these short
            self._finish_pass(backward_pass)
        self._prune()
        while self._handles:
            self._handles.pop().remove()

    @torch_internals.hidden_from_dynamo
    def _finish_pass(self, backward_pass: int) -> None:
        records = list(self._unfinished.pop(backward_pass, {}).values())
        for record in reversed(records):  # inner calls began later, and come first
            with Guard(self._note_error):
                self.finish(record)
