"""Hands over all the gradients of one call together. It also works while a compiler traces the backward pass."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from probe import torch_internals
from probe.hooks.gradients import GradientPort, GradientPorts, Gradients, GradientSums, apply_cut

BySlot = dict[str, torch.Tensor]


@dataclass
class _Pass:
    """What has been collected in one backward pass."""

    arrivals_left: int
    exits_left: int
    sums: GradientSums
    arrived: BySlot = field(default_factory=dict)
    left: BySlot = field(default_factory=dict)


class WholeGradients:
    """The hooks of one call."""

    def __init__(
        self,
        ports: GradientPorts,
        on_end: Callable[[BySlot, BySlot], None],
        on_arrival: Callable[[BySlot], None] | None = None,
    ) -> None:
        """`on_end` is given the gradients of the outputs and of the inputs; `on_arrival` the former, once all exist."""
        self._on_end, self._on_arrival = on_end, on_arrival
        self._handed_back, self._term_counts = ports.handed_back, ports.term_counts
        self._counts = len(ports.arriving), len(ports.leaving)
        # To ask which of several a pass will come to. This makes a cycle through C++, which lasts until `remove`.
        self._nodes = list(ports.arriving) if on_arrival and len(ports.arriving) > 1 else []
        self._passes: dict[int, _Pass] = {}
        self._handles: list[Any] = [
            *(node.register_prehook(functools.partial(self._arrive, at)) for node, at in ports.arriving.items()),
            *(node.register_hook(functools.partial(self._leave, at)) for node, at in ports.leaving.items()),
        ]

    def remove(self) -> None:
        self._nodes = []
        while self._handles:
            self._handles.pop().remove()

    @torch_internals.hidden_from_dynamo
    def _arrive(self, ports: Sequence[GradientPort], received: Gradients) -> None:
        if torch.compiler.is_dynamo_compiling():  # under compiled autograd
            return
        state = self._this_pass()
        for position, slot, cut, _ in ports:
            if (gradient := received[position]) is not None:
                state.arrived[slot] = apply_cut(cut, gradient)
                if slot in self._handed_back:
                    state.left[self._handed_back[slot]] = state.arrived[slot]
        state.arrivals_left -= 1
        if not state.arrivals_left and self._on_arrival is not None:
            self._on_arrival(state.arrived)
        self._end_if_whole(state)

    @torch_internals.hidden_from_dynamo
    def _leave(self, ports: Sequence[GradientPort], computed: Gradients, _: Gradients) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        state = self._this_pass()
        for position, slot, cut, _is_leaf in ports:
            gradient = computed[position]
            if gradient is not None:
                gradient = gradient.to(cut) if isinstance(cut, torch.dtype) else apply_cut(cut, gradient)
            if slot in self._term_counts:
                gradient = state.sums.add(slot, gradient)
            if gradient is not None:
                state.left[slot] = gradient
        state.exits_left -= 1
        self._end_if_whole(state)

    def _this_pass(self) -> _Pass:
        if (key := torch_internals.backward_pass_id()) not in self._passes:
            arrivals, exits = self._counts
            if self._nodes:
                arrivals = sum(map(torch_internals.will_run, self._nodes))
            self._passes[key] = _Pass(arrivals, exits, GradientSums(self._term_counts))
            torch_internals.at_end_of_backward(functools.partial(self._end, key))  # a pass may skip some nodes
        return self._passes[key]

    def _end_if_whole(self, state: _Pass) -> None:
        if not state.arrivals_left and not state.exits_left:
            self._end(torch_internals.backward_pass_id())

    @torch_internals.hidden_from_dynamo
    def _end(self, key: int) -> None:
        if (state := self._passes.pop(key, None)) is not None:
            self._on_end(state.arrived, state.left | dict(state.sums.take_rest()))
