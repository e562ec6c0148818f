"""Collects a call's gradients from hooks on autograd nodes, and makes a record for each backward pass."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from probe import torch_internals
from probe.capture.calls import Call, RecordSide
from probe.capture.read_cache import GradientCache, ReadCache, TensorRead
from probe.capture.selection import BACKWARD, Selection
from probe.capture.tables import TableBuilder
from probe.hooks.arguments import Slots
from probe.hooks.gradients import GradientPort, GradientPorts, Gradients, GradientSums, apply_cut
from probe.hooks.guard import Guard
from probe.hooks.node_hooks import NodeHook
from probe.records import Flag
from probe.store.schema import NONE
from probe.torch_internals import BUILTIN_NODES, backward_pass_id, no_torch_function, sequence_number

Ports = Sequence[GradientPort]

_HANDLES_BETWEEN_PRUNINGS = 4096
_CONTAINER = Flag.CONTAINER.value


class BackwardHooks:
    """Makes the backward records of one step, and owns every autograd hook that this takes."""

    def __init__(
        self,
        selection: Selection,
        tables: TableBuilder,
        gradients: GradientCache,
        *,
        cache_token: Callable[[], object],
        resume: Callable[[Call], None],
        note_error: Callable[[Exception], None],
    ) -> None:
        """The functions are those of `Recorder`."""
        self._selection, self._tables, self.gradients = selection, tables, gradients
        self.cache_token, self.resume, self.note_error = cache_token, resume, note_error
        self._handles: list[Any] = []
        self._prune_at = _HANDLES_BETWEEN_PRUNINGS
        self._unfinished: dict[int, dict[object, Callable[[], None]]] = {}

    def attach(self, call: Call, call_ports: GradientPorts, input_order: list[str], outputs: Slots) -> None:
        if call_ports.shares_input:
            call.flags |= Flag.SHARED_INPUT.value
        arriving, leaving = call_ports.arriving, call_ports.leaving
        early = call.flags & _CONTAINER or call_ports.handed_back  # its pass begins before that of any call inside it
        if not early and not call_ports.term_counts and len(arriving) == 1 and arriving.keys() == leaving.keys():
            ((node, ports),) = leaving.items()
            if len(ports) > 1:
                ports.sort(key=lambda port: input_order.index(port[1]))
            self.keep(node.register_hook(NodeHook(_OneNode(self, call, node, arriving[node], ports).after_node)))
            return
        collector = _Collector(self, call, call_ports, input_order, [slot for slot, _ in outputs])
        if early:
            for node, ports in arriving.items():
                self.keep(node.register_prehook(NodeHook(collector.before_node, sequence_number(node), ports)))
        late_arriving = {} if early else arriving
        for node in late_arriving | leaving:
            both = (late_arriving.get(node, ()), leaving.get(node, ()))
            hook = NodeHook(collector.after_node, sequence_number(node), type(node) in BUILTIN_NODES, *both)
            self.keep(node.register_hook(hook))

    def begin(self, call: Call, repeat: int) -> bool:
        """Returns whether this pass of the call is to be recorded."""
        if self._selection.has_range:
            self._selection.scope.began |= call.choice.starts_range
            if not self._selection.scope.begin(call.name("backward", repeat)):
                return False
        return call.choice.wanted & BACKWARD > 0 and self._tables.writer.is_open

    def is_in_range(self, call: Call) -> bool:
        """Whether the scope has begun inside this call's backward pass."""
        return bool(call.choice.wanted & BACKWARD) and self._selection.scope.is_open and self._tables.writer.is_open

    def read_delivered(self, call: Call, gradient: torch.Tensor) -> TensorRead:
        """A gradient that is delivered to a tensor's own hook."""
        return self.gradients.read_delivered(self.cache_token(), gradient, call.choice.keeps_values & BACKWARD > 0)

    def finish(self, call: Call, repeat: int, inputs: RecordSide | None, outputs: RecordSide) -> None:
        """`inputs` is None if they went by before the scope began."""
        in_range = not self._selection.has_range or self._selection.scope.end(call.name("backward", repeat))
        if in_range and (outputs[1] or (inputs and inputs[1])):
            self._tables.write_backward(call, repeat, inputs, outputs)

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
            with Guard(self.note_error):
                finish()


class _OneNode:
    """The hook of a call that made a single node, as most ops do: there is nothing to collect."""

    __slots__ = ("_arriving", "_backward", "_begun", "_call", "_is_builtin", "_leaving", "_number")

    def __init__(
        self, backward: BackwardHooks, call: Call, node: torch_internals.Node, arriving: Ports, leaving: Ports
    ) -> None:
        self._backward, self._call, self._arriving, self._leaving = backward, call, arriving, leaving
        self._number, self._is_builtin, self._begun = sequence_number(node), type(node) in BUILTIN_NODES, 0

    @torch_internals.hidden_from_dynamo
    def after_node(self, computed: Gradients, received: Gradients) -> None:
        if is_dynamo_compiling():  # as it is under compiled autograd
            return
        backward, readings, call, repeat = self._backward, self._backward.gradients, self._call, self._begun
        self._begun += 1
        try:
            with no_torch_function():
                readings.move_to(backward.cache_token() if self._is_builtin else None, self._number, has_run=True)
                if backward.begin(call, repeat):
                    cache: ReadCache = {}
                    with_values = call.choice.keeps_values & BACKWARD > 0
                    inputs = self._side(self._arriving, received, with_values, cache, True)
                    outputs = self._side(self._leaving, computed, with_values, cache, False)
                    backward.finish(call, repeat, inputs, outputs)
                else:
                    backward.finish(call, repeat, None, ((), ()))
        except Exception as error:
            backward.note_error(error)

    def _side(
        self, ports: Ports, gradients: Gradients, with_values: bool, cache: ReadCache, is_spent: bool
    ) -> RecordSide:
        read, form = self._backward.gradients.read, []
        rows: list[int] = []
        for port in ports:
            position, slot, _, _ = port
            if (gradient := gradients[position]) is not None:
                layout, summary, blob, _, _ = read(port, gradient, with_values, cache, is_spent=is_spent)
                form.append((slot, layout))
                rows += summary, blob, NONE, False
        return tuple(form), rows


class _Pass:
    """What has been collected of one call in one backward pass."""

    __slots__ = ("hooks_left", "inputs", "outputs", "repeat", "sums", "wanted")

    def __init__(self, repeat: int, wanted: bool, hooks_left: int, sums: GradientSums | None) -> None:
        self.repeat, self.wanted, self.hooks_left, self.sums = repeat, wanted, hooks_left, sums
        self.inputs: dict[str, TensorRead] = {}
        self.outputs: dict[str, TensorRead] = {}


class _Collector:
    """The hooks of a call that made several nodes. It refers to no node, which would make a cycle through C++."""

    __slots__ = (
        "_backward",
        "_begun",
        "_call",
        "_handed_back",
        "_hook_count",
        "_orders",
        "_passes",
        "_term_counts",
        "_waits",
    )

    def __init__(
        self, backward: BackwardHooks, call: Call, call_ports: GradientPorts, inputs: list[str], outputs: list[str]
    ) -> None:
        self._backward, self._call, self._handed_back = backward, call, call_ports.handed_back
        self._orders = (outputs, inputs)
        self._hook_count = len(call_ports.arriving) + len(call_ports.leaving)
        self._term_counts = call_ports.term_counts
        # With no input gradient to wait for, only the end of the pass shows that the calls inside it are done.
        self._waits = bool(call.flags & _CONTAINER and not call_ports.leaving and not call_ports.handed_back)
        self._passes: dict[int, _Pass] = {}
        self._begun = 0

    @torch_internals.hidden_from_dynamo
    def before_node(self, node: int, arriving: Ports, received: Gradients) -> None:
        if not is_dynamo_compiling():
            if self._call.flags & _CONTAINER:  # an op that hands its input back runs no code of its own
                self._backward.resume(self._call)
            self._backward.gradients.move_to(self._backward.cache_token(), node, has_run=False)
            self._collect(arriving, (), (), received, has_run=False)

    @torch_internals.hidden_from_dynamo
    def after_node(
        self, node: int, is_builtin: bool, arriving: Ports, leaving: Ports, computed: Gradients, received: Gradients
    ) -> None:
        if not is_dynamo_compiling():
            self._backward.gradients.move_to(self._backward.cache_token() if is_builtin else None, node, has_run=True)
            self._collect(arriving, leaving, computed, received, has_run=True)

    def _collect(
        self, arriving: Ports, leaving: Ports, computed: Gradients, received: Gradients, has_run: bool
    ) -> None:
        backward, call, key = self._backward, self._call, backward_pass_id()
        try:
            with no_torch_function():
                state = known = self._passes.get(key)
                if state is None:
                    wanted = backward.begin(call, self._begun)
                    sums = GradientSums(self._term_counts) if self._term_counts else None
                    state = _Pass(self._begun, wanted, self._hook_count, sums)
                    self._begun += 1
                if arriving:
                    state.hooks_left -= 1
                if leaving:
                    state.hooks_left -= 1
                if state.wanted or (leaving and backward.is_in_range(call)):
                    self._read(state, arriving if state.wanted else (), leaving, computed, received, has_run)
                if not state.hooks_left and not self._waits:
                    self._backward.withdraw(key, self)
                    self._finish(key, state)
                elif known is None:
                    self._passes[key] = state
                    self._backward.finish_later(key, self, functools.partial(self._finish, key, state))
        except Exception as error:
            backward.note_error(error)

    def _read(
        self, state: _Pass, arriving: Ports, leaving: Ports, computed: Gradients, received: Gradients, has_run: bool
    ) -> None:
        cache: ReadCache = {}
        readings, with_values = self._backward.gradients, self._call.choice.keeps_values & BACKWARD > 0
        for port in arriving:
            position, slot, _, _ = port
            if (gradient := received[position]) is not None:
                state.inputs[slot] = readings.read(port, gradient, with_values, cache, is_spent=has_run)
                if slot in self._handed_back:
                    state.outputs[self._handed_back[slot]] = state.inputs[slot]
        for port in leaving:
            position, slot, cut, _ = port
            gradient = computed[position]
            if state.sums and slot in self._term_counts:
                term = None if gradient is None else apply_cut(cut, gradient)
                if (total := state.sums.add(slot, term)) is not None:
                    state.outputs[slot] = readings.read_anew(total, with_values)
            elif gradient is not None:
                state.outputs[slot] = readings.read(port, gradient, with_values, cache, is_spent=False)

    def _finish(self, key: int, state: _Pass) -> None:
        self._passes.pop(key, None)
        if state.sums:
            with_values = self._call.choice.keeps_values & BACKWARD > 0
            for slot, total in state.sums.take_rest():
                state.outputs[slot] = self._backward.gradients.read_anew(total, with_values)
        inputs = side_of(state.inputs, self._orders[0]) if state.wanted else None
        self._backward.finish(self._call, state.repeat, inputs, side_of(state.outputs, self._orders[1]))


def side_of(readings: Mapping[str, TensorRead], order: Iterable[str]) -> RecordSide:
    form = []
    rows: list[int] = []
    for slot in order:
        if slot in readings:
            layout, summary, blob, _, _ = readings[slot]
            form.append((slot, layout))
            rows += summary, blob, NONE, False
    return tuple(form), rows
