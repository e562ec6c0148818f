"""Collects a call's gradients from hooks on autograd nodes, and makes a record for each backward pass."""

from __future__ import annotations

import collections
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_dynamo_compiling

from probe import torch_internals
from probe.capture.calls import Call, Reading
from probe.capture.graph import Tap, Wiring
from probe.records import Flag
from probe.torch_internals import sequence_number

if TYPE_CHECKING:
    from probe.capture.recorder import Recorder

Gradients = Sequence["torch.Tensor | None"]
Taps = Iterable[Tap]

_HANDLES_BETWEEN_PRUNINGS = 4096


class _NodeReadings(threading.local):
    """An op and the modules around it hook one node, and share a reading unless a user's call came between."""

    def __init__(self) -> None:
        self.moment: tuple[int, int, int] | None = None  # the pass, the node's number, and the calls seen so far
        self.known: dict[Hashable, tuple[weakref.ref[torch.Tensor], Reading]] = {}


class BackwardHooks:
    """Owns every autograd hook of one step."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._handles: list[Any] = []
        self._prune_at = _HANDLES_BETWEEN_PRUNINGS
        self.at_node = _NodeReadings()
        self._unfinished: dict[int, dict[object, Callable[[], None]]] = {}

    def attach(self, call: Call, wiring: Wiring, input_order: list[str], output_order: list[str]) -> None:
        if wiring.shares_input:
            call.flags |= Flag.SHARED_INPUT.value
        collector = _Collector(self, call, wiring, input_order, output_order)
        early = call.flags & Flag.CONTAINER.value or wiring.handed_back
        for node, taps in wiring.arriving.items():
            if early:  # its backward pass begins before that of any call inside it
                hook = functools.partial(collector.before_node, sequence_number(node), taps)
                self.keep(node.register_prehook(hook))
            else:
                hook = functools.partial(
                    collector.after_node, sequence_number(node), taps, wiring.leaving.pop(node, ())
                )
                self.keep(node.register_hook(hook))
        for node, taps in wiring.leaving.items():
            self.keep(node.register_hook(functools.partial(collector.after_node, sequence_number(node), (), taps)))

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
        self.at_node = _NodeReadings()
        while self._handles:
            self._handles.pop().remove()

    @torch_internals.hidden_from_dynamo
    def _finish_pass(self, backward_pass: int) -> None:
        finishers = list(self._unfinished.pop(backward_pass, {}).values())
        for finish in reversed(finishers):  # inner calls began later, and come first
            with self.recorder.guard():
                finish()


class _Pass:
    __slots__ = ("hooks_left", "inputs", "outputs", "parts", "parts_left", "repeat", "wanted")

    def __init__(self, repeat: int, wanted: bool, hooks_left: int, parts_left: dict[str, int]) -> None:
        self.repeat, self.wanted, self.hooks_left, self.parts_left = repeat, wanted, hooks_left, parts_left
        self.inputs: dict[str, Reading] = {}
        self.outputs: dict[str, Reading] = {}
        self.parts: dict[str, torch.Tensor] = {}  # sums that await more terms


class _Collector:
    """Lives in the hooks of one call's nodes. It refers to no node, which would make a cycle through C++."""

    __slots__ = (
        "_begun",
        "_call",
        "_handed_back",
        "_hook_count",
        "_hooks",
        "_orders",
        "_part_counts",
        "_passes",
        "_waits",
    )

    def __init__(self, hooks: BackwardHooks, call: Call, wiring: Wiring, inputs: list[str], outputs: list[str]) -> None:
        self._hooks, self._call, self._handed_back, self._orders = hooks, call, wiring.handed_back, (outputs, inputs)
        self._hook_count = len(wiring.arriving) + len(wiring.leaving)
        slots = [tap.slot for taps in wiring.leaving.values() for tap in taps]
        self._part_counts = collections.Counter(slots) if len(slots) > len(set(slots)) else None
        # With no input gradient to wait for, only the end of the pass shows that the calls inside it are done.
        self._waits = bool(call.flags & Flag.CONTAINER.value and not wiring.leaving and not wiring.handed_back)
        self._passes: dict[int, _Pass] = {}
        self._begun = 0

    @torch_internals.hidden_from_dynamo
    def before_node(self, node: int, arriving: Taps, received: Gradients) -> None:
        if not is_dynamo_compiling():  # as it is under compiled autograd
            self._hooks.recorder.resume(self._call)
            self._collect(node, arriving, (), (), received)

    @torch_internals.hidden_from_dynamo
    def after_node(self, node: int, arriving: Taps, leaving: Taps, computed: Gradients, received: Gradients) -> None:
        if not is_dynamo_compiling():
            self._collect(node, arriving, leaving, computed, received)

    def _collect(self, node: int, arriving: Taps, leaving: Taps, computed: Gradients, received: Gradients) -> None:
        recorder, call, at_node = self._hooks.recorder, self._call, self._hooks.at_node
        with recorder.guard():
            key = torch_internals.backward_pass_id()
            if at_node.moment != (moment := (key, node, recorder.calls_seen)) or not recorder.shares_readings:
                at_node.moment, at_node.known = moment, {}
            state = self._passes.get(key)
            if is_new := state is None:
                wanted = recorder.begin_backward(call, self._begun)
                state = _Pass(self._begun, wanted, self._hook_count, dict(self._part_counts or ()))
                self._begun += 1
            assert state is not None
            state.hooks_left -= bool(arriving) + bool(leaving)
            if state.wanted:
                self._read(state, arriving, leaving, computed, received)
            elif leaving and recorder.is_in_range(call):
                self._read(state, (), leaving, computed, received)
            if not state.hooks_left and not self._waits:
                self._hooks.withdraw(key, self)
                self._finish(key, state)
            elif is_new:
                self._passes[key] = state
                self._hooks.finish_later(key, self, functools.partial(self._finish, key, state))

    def _read(self, state: _Pass, arriving: Taps, leaving: Taps, computed: Gradients, received: Gradients) -> None:
        for tap in arriving:
            if (gradient := received[tap.position]) is not None:
                state.inputs[tap.slot] = self._read_once(tap, gradient, "received")
                if tap.slot in self._handed_back:
                    state.outputs[self._handed_back[tap.slot]] = state.inputs[tap.slot]
        for tap in leaving:
            gradient = computed[tap.position]
            if self._part_counts is not None and self._part_counts[tap.slot] > 1:
                part = None if gradient is None else _as_tapped(tap, gradient)
                if (total := _add_part(state, tap.slot, part)) is not None:
                    state.outputs[tap.slot] = self._hooks.recorder.read_gradient(self._call, total)
            elif gradient is not None:
                state.outputs[tap.slot] = self._read_once(tap, gradient, "computed")

    def _read_once(self, tap: Tap, gradient: torch.Tensor, side: str) -> Reading:
        known, version = self._hooks.at_node.known, torch_internals.version(gradient)
        key = (side, tap.position, tap.window, tap.dtype, version, self._call.choice.keeps_values)
        entry = known.get(key)
        if entry is None or entry[0]() is not gradient:  # a hook may have replaced it
            layout, summary, blob, _, _ = self._hooks.recorder.read_gradient(self._call, _as_tapped(tap, gradient))
            entry = known[key] = weakref.ref(gradient), (layout, summary, blob, None, None)
        return entry[1]

    def _finish(self, key: int, state: _Pass) -> None:
        self._passes.pop(key, None)
        recorder = self._hooks.recorder
        while state.parts:
            slot, partial_sum = state.parts.popitem()
            state.outputs[slot] = recorder.read_gradient(self._call, partial_sum)
        inputs, outputs = _in_order(state.inputs, self._orders[0]), _in_order(state.outputs, self._orders[1])
        recorder.finish_backward(self._call, state.repeat, inputs if state.wanted else None, outputs)


def _in_order(readings: dict[str, Reading], order: list[str]) -> list[tuple[str, Reading]]:
    return [*readings.items()] if len(readings) < 2 else [(slot, readings[slot]) for slot in order if slot in readings]


def _as_tapped(tap: Tap, gradient: torch.Tensor) -> torch.Tensor:
    if (tap.window is None and tap.dtype is None) or not _is_plain(gradient):
        return gradient
    with torch_internals.unobserved_if_needed(gradient):
        gradient = gradient.detach() if gradient.requires_grad else gradient
        return tap.window.cut(gradient) if tap.window else gradient.to(tap.dtype)


def _add_part(state: _Pass, slot: str, part: torch.Tensor | None) -> torch.Tensor | None:
    """Returns the sum once it is whole."""
    if part is not None and slot in state.parts:
        state.parts[slot] = _sum(state.parts[slot], part)
    elif part is not None:
        state.parts[slot] = part
    state.parts_left[slot] -= 1
    return None if state.parts_left[slot] else state.parts.pop(slot, None)


def _sum(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    if not (_is_plain(first) and _is_plain(second)):
        with torch.no_grad():  # only its own class or transform can add it
            return first + second
    with torch_internals.unobserved_if_needed(first, second):
        return second + first if first.is_sparse else first + second


def _is_plain(tensor: torch.Tensor) -> bool:
    return not (
        torch_internals.is_transformed(tensor)
        or torch_internals.intercepts_dispatch(tensor)
        or torch_internals.is_legacy_batched(tensor)
    )
