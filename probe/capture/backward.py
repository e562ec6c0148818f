"""Collects a call's gradients from hooks on autograd nodes, and makes a record for each backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch.compiler import is_dynamo_compiling

from probe import torch_internals
from probe.capture.calls import Call, Reading, Side
from probe.capture.gradient_readings import GradientReadings, Gradients, apply_cut
from probe.capture.gradient_sums import GradientSums
from probe.capture.node_hooks import NodeHook
from probe.capture.relay import Moment
from probe.capture.selection import BACKWARD
from probe.hooks.arguments import Slots
from probe.hooks.gradients import Tap, Wiring
from probe.records import Flag
from probe.store.schema import NONE
from probe.torch_internals import BUILTIN_NODES, backward_pass_id, no_torch_function, sequence_number

if TYPE_CHECKING:
    from probe.capture.recorder import Recorder

Taps = Sequence[Tap]

_HANDLES_BETWEEN_PRUNINGS = 4096
_CONTAINER = Flag.CONTAINER.value


class BackwardHooks:
    """Owns every autograd hook of one step."""

    def __init__(self, recorder: Recorder, readings: GradientReadings) -> None:
        self.recorder, self.readings = recorder, readings
        self._handles: list[Any] = []
        self._prune_at = _HANDLES_BETWEEN_PRUNINGS
        self._unfinished: dict[int, dict[object, Callable[[], None]]] = {}

    def attach(self, call: Call, wiring: Wiring, input_order: list[str], outputs: Slots) -> None:
        if wiring.shares_input:
            call.flags |= Flag.SHARED_INPUT.value
        arriving, leaving = wiring.arriving, wiring.leaving
        early = call.flags & _CONTAINER or wiring.handed_back  # its pass begins before that of any call inside it
        if not early and not wiring.term_counts and len(arriving) == 1 and arriving.keys() == leaving.keys():
            ((node, taps),) = leaving.items()
            if len(taps) > 1:
                taps.sort(key=lambda tap: input_order.index(tap[1]))
            self.keep(node.register_hook(NodeHook(_OneNode(self, call, node, arriving[node], taps).after_node)))
            return
        collector = _Collector(self, call, wiring, input_order, [slot for slot, _ in outputs])
        if early:
            for node, taps in arriving.items():
                self.keep(node.register_prehook(NodeHook(collector.before_node, sequence_number(node), taps)))
        for node in leaving if early else arriving | leaving:
            both = (() if early else arriving.get(node, ()), leaving.get(node, ()))
            hook = NodeHook(collector.after_node, sequence_number(node), type(node) in BUILTIN_NODES, *both)
            self.keep(node.register_hook(hook))

    def keep(self, handle: Any) -> None:
        self._handles.append(handle)
        if len(self._handles) >= self._prune_at:
            self._handles = list(filter(torch_internals.hook_is_alive, self._handles))
            self._prune_at = max(_HANDLES_BETWEEN_PRUNINGS, 2 * len(self._handles))

    def finish_later(self, backward_pass: int, key: object, finish: Callable[[], None]) -> None:
        """A pass may skip some of a call's nodes. What has not been withdrawn by its end is finished then."""
        if backward_pass not in self._unfinished:
            self._unfinished[backward_pass] = {}
            torch_internals.at_end_of_backward(functools.partial(self._finish_pass, backward_pass))
        self._unfinished[backward_pass][key] = finish

    def withdraw(self, backward_pass: int, key: object) -> None:
        self._unfinished.get(backward_pass, {}).pop(key, None)

    def close(self) -> None:
        for backward_pass in list(self._unfinished):  # an exception cut these short
            self._finish_pass(backward_pass)
        while self._handles:
            self._handles.pop().remove()

    @torch_internals.hidden_from_dynamo
    def _finish_pass(self, backward_pass: int) -> None:
        finishers = list(self._unfinished.pop(backward_pass, {}).values())
        for finish in reversed(finishers):  # inner calls began later, and come first
            with self.recorder.guard():
                finish()


class _OneNode:
    """The hook of a call that made a single node, as most ops do: there is nothing to collect."""

    __slots__ = ("_arriving", "_begun", "_call", "_hooks", "_is_builtin", "_leaving", "_number")

    def __init__(
        self, hooks: BackwardHooks, call: Call, node: torch_internals.Node, arriving: Taps, leaving: Taps
    ) -> None:
        self._hooks, self._call, self._arriving, self._leaving = hooks, call, arriving, leaving
        self._number, self._is_builtin, self._begun = sequence_number(node), type(node) in BUILTIN_NODES, 0

    @torch_internals.hidden_from_dynamo
    def after_node(self, computed: Gradients, received: Gradients) -> None:
        if is_dynamo_compiling():  # as it is under compiled autograd
            return
        recorder, readings, call, repeat = self._hooks.recorder, self._hooks.readings, self._call, self._begun
        self._begun += 1
        try:
            with no_torch_function():
                readings.move_to(recorder.epoch() if self._is_builtin else None, self._number, has_run=True)
                if recorder.begin_backward(call, repeat):
                    moment: Moment = {}
                    with_values = call.choice.keeps_values & BACKWARD > 0
                    inputs = readings.side(self._arriving, received, with_values, moment, True)
                    outputs = readings.side(self._leaving, computed, with_values, moment, False)
                    recorder.finish_backward(call, repeat, inputs, outputs)
                else:
                    recorder.finish_backward(call, repeat, None, ((), ()))
        except Exception as error:
            recorder.note_error(error)


class _Pass:
    __slots__ = ("hooks_left", "inputs", "outputs", "repeat", "sums", "wanted")

    def __init__(self, repeat: int, wanted: bool, hooks_left: int, sums: GradientSums | None) -> None:
        self.repeat, self.wanted, self.hooks_left, self.sums = repeat, wanted, hooks_left, sums
        self.inputs: dict[str, Reading] = {}
        self.outputs: dict[str, Reading] = {}


class _Collector:
    """Lives in the hooks of one call's nodes. It refers to no node, which would make a cycle through C++."""

    __slots__ = (
        "_begun",
        "_call",
        "_handed_back",
        "_hook_count",
        "_hooks",
        "_orders",
        "_passes",
        "_term_counts",
        "_waits",
    )

    def __init__(self, hooks: BackwardHooks, call: Call, wiring: Wiring, inputs: list[str], outputs: list[str]) -> None:
        self._hooks, self._call, self._handed_back, self._orders = hooks, call, wiring.handed_back, (outputs, inputs)
        self._hook_count = len(wiring.arriving) + len(wiring.leaving)
        self._term_counts = wiring.term_counts
        # With no input gradient to wait for, only the end of the pass shows that the calls inside it are done.
        self._waits = bool(call.flags & _CONTAINER and not wiring.leaving and not wiring.handed_back)
        self._passes: dict[int, _Pass] = {}
        self._begun = 0

    @torch_internals.hidden_from_dynamo
    def before_node(self, node: int, arriving: Taps, received: Gradients) -> None:
        if not is_dynamo_compiling():
            if self._call.flags & _CONTAINER:  # an op that hands its input back runs no code of its own
                self._hooks.recorder.resume(self._call)
            self._hooks.readings.move_to(self._hooks.recorder.epoch(), node, has_run=False)
            self._collect(arriving, (), (), received, has_run=False)

    @torch_internals.hidden_from_dynamo
    def after_node(
        self, node: int, is_builtin: bool, arriving: Taps, leaving: Taps, computed: Gradients, received: Gradients
    ) -> None:
        if not is_dynamo_compiling():
            self._hooks.readings.move_to(self._hooks.recorder.epoch() if is_builtin else None, node, has_run=True)
            self._collect(arriving, leaving, computed, received, has_run=True)

    def _collect(self, arriving: Taps, leaving: Taps, computed: Gradients, received: Gradients, has_run: bool) -> None:
        recorder, call, key = self._hooks.recorder, self._call, backward_pass_id()
        try:
            with no_torch_function():
                state = known = self._passes.get(key)
                if state is None:
                    wanted = recorder.begin_backward(call, self._begun)
                    sums = GradientSums(self._term_counts) if self._term_counts else None
                    state = _Pass(self._begun, wanted, self._hook_count, sums)
                    self._begun += 1
                state.hooks_left -= bool(arriving) + bool(leaving)
                if state.wanted or (leaving and recorder.is_in_range(call)):
                    self._read(state, arriving if state.wanted else (), leaving, computed, received, has_run)
                if not state.hooks_left and not self._waits:
                    self._hooks.withdraw(key, self)
                    self._finish(key, state)
                elif known is None:
                    self._passes[key] = state
                    self._hooks.finish_later(key, self, functools.partial(self._finish, key, state))
        except Exception as error:
            recorder.note_error(error)

    def _read(
        self, state: _Pass, arriving: Taps, leaving: Taps, computed: Gradients, received: Gradients, has_run: bool
    ) -> None:
        moment: Moment = {}
        readings, with_values = self._hooks.readings, self._call.choice.keeps_values & BACKWARD > 0
        for tap in arriving:
            position, slot, _, _ = tap
            if (gradient := received[position]) is not None:
                state.inputs[slot] = readings.read(tap, gradient, with_values, moment, is_spent=has_run)
                if slot in self._handed_back:
                    state.outputs[self._handed_back[slot]] = state.inputs[slot]
        for tap in leaving:
            position, slot, cut, _ = tap
            gradient = computed[position]
            if state.sums and slot in self._term_counts:
                term = None if gradient is None else apply_cut(cut, gradient)
                if (total := state.sums.add(slot, term)) is not None:
                    state.outputs[slot] = readings.read_anew(total, with_values)
            elif gradient is not None:
                state.outputs[slot] = readings.read(tap, gradient, with_values, moment, is_spent=False)

    def _finish(self, key: int, state: _Pass) -> None:
        self._passes.pop(key, None)
        for slot, total in state.sums.take_rest() if state.sums else ():
            state.outputs[slot] = self._hooks.readings.read_anew(total, self._call.choice.keeps_values & BACKWARD > 0)
        inputs = side_of(state.inputs, self._orders[0]) if state.wanted else None
        self._hooks.recorder.finish_backward(self._call, state.repeat, inputs, side_of(state.outputs, self._orders[1]))


def side_of(readings: Mapping[str, Reading], order: Iterable[str]) -> Side:
    form = []
    rows: list[int] = []
    for slot in order if len(readings) > 1 else readings:
        if slot in readings:
            layout, summary, blob, _, _ = readings[slot]
            form.append((slot, layout))
            rows += summary, blob, NONE, False
    return tuple(form), rows
