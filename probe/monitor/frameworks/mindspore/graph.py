"""The gradients of a cell's call, from hooks on the autograd nodes that it made.

A cell's own backward hooks add nodes, which changes the order in which gradients are summed, and so their bits.
This file holds every use of MindSpore's private autograd API.
"""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np

from probe.monitor.frameworks import Tensor
from probe.records import Array

Slots = list[tuple[str, Tensor]]
Hook = Callable[..., Callable[..., None]]  # binds arguments to a function, and guards it


def widened(tensor: Tensor) -> Array:
    """A copy on the host, in which terms can be summed."""
    values: Array = tensor.asnumpy()
    return values.astype(np.float64 if values.dtype == np.float64 else np.float32)


class CallGradients:
    """Gives `report` the side, slot and value of each gradient of one call. Made before the call changes its inputs."""

    def __init__(self, inputs: Slots, report: Callable[[str, str, Tensor], None]) -> None:
        self._report = report
        edges = [(slot, node, tensor._output_index) for slot, tensor in inputs if (node := tensor._grad_node)]
        self._slots = {(node._unique_id(), index): slot for slot, node, index in reversed(edges)}
        self._last_earlier = max((node._sequence_nr() for _, node, _ in edges if not node.is_leaf()), default=-1)
        self._terms_left: collections.Counter[str] = collections.Counter()
        self._sums: dict[str, Array] = {}

    def attach(self, outputs: Slots, hook: Hook) -> None:
        pending, handed_back = [], set()
        for slot, tensor in outputs:
            if (node := tensor._grad_node) is not None and not node.is_leaf():
                same_input = self._slots.get((node._unique_id(), tensor._output_index))
                node.register_prehook(hook(self._arrive, slot, same_input, tensor._output_index))
                handed_back.add(same_input)
                if same_input is None:
                    pending.append(node)
        seen = set()
        while pending and self._slots:
            if (node := pending.pop())._unique_id() in seen:
                continue
            seen.add(node._unique_id())
            for position, (following, index) in enumerate(node.next_functions):
                if following is None:
                    continue
                if (slot := self._slots.get((following._unique_id(), index), "")) and slot not in handed_back:
                    self._terms_left[slot] += 1
                    node.register_hook(hook(self._leave, slot, position))
                elif not following.is_leaf() and following._sequence_nr() > self._last_earlier:
                    pending.append(following)

    def finish(self) -> None:
        """Report the sums that wait for the terms of an output that no loss used."""
        while self._sums:
            self._report("grad_input", *self._sums.popitem())

    def _arrive(self, slot: str, same_input: str | None, position: int, received: Any) -> None:
        if received[position] is not None:
            self._report("grad_output", slot, received[position])
            if same_input is not None:
                self._report("grad_input", same_input, received[position])

    def _leave(self, slot: str, position: int, computed: Any, _: Any) -> None:
        if computed[position] is not None:
            with np.errstate(all="ignore"):
                self._sums[slot] = widened(computed[position]) + self._sums.get(slot, 0)
        self._terms_left[slot] -= 1
        if self._terms_left[slot] <= 0 and slot in self._sums:
            self._report("grad_input", slot, self._sums.pop(slot))
