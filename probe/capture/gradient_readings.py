"""Reads gradients in autograd's hooks, each only once on its way from one node to the next.

An op and the modules around it hook one node, and what a node computes the next one receives. A reading holds for
the same tensor at the same version, as long as the program makes no call and every node that runs is one of
torch's own and is seen.
"""

import weakref
from collections.abc import Sequence

import torch

from probe import devices, torch_internals
from probe.capture.calls import Reading, Side
from probe.capture.reading import TensorReader
from probe.capture.relay import Moment
from probe.devices.errors import computed_on
from probe.hooks.gradients import Cut, Tap, Window
from probe.store.schema import NONE
from probe.summary.tensors import is_plain

Gradients = Sequence["torch.Tensor | None"]


class GradientReadings:
    def __init__(self, reader: TensorReader) -> None:
        self._read = reader.fastest(for_gradients=True)
        # By id: the tensor, its version and whether with values, whether it goes to a leaf, and the reading.
        self._known: dict[int, tuple[weakref.ref[torch.Tensor], tuple[int, bool], bool, Reading]] = {}
        self._epoch: object = None
        self._place = 0  # twice the number of the latest node, and one more if that has yet to run

    def move_to(self, epoch: object, node: int, *, has_run: bool) -> None:
        """`epoch` changes whenever foreign code may have run; None means that it has. Nodes run in falling order."""
        if epoch is None or epoch != self._epoch or not 0 <= self._place - 2 * node <= 2:
            self._known, self._epoch = {}, epoch
        self._place = 2 * node + (not has_run)

    def read(self, tap: Tap, gradient: torch.Tensor, with_values: bool, moment: Moment, *, is_spent: bool) -> Reading:
        """`is_spent`: a kernel has had it, so whoever else gets it must read it again."""
        key, version, (_, _, cut, to_leaf) = id(gradient), torch_internals.version(gradient), tap
        entry = self._known.pop(key, None) if is_spent else self._known.get(key)
        if entry and entry[0]() is gradient and entry[1] == (version, with_values):
            _, summary, blob, _, place = reading = entry[3]
            if place is not None:  # views of it need no reading of their own
                moment[place] = summary, blob
            if cut is None:
                return reading
        if cut is not None:  # the part may be a copy, whose address will be used again
            return self._read(apply_cut(cut, gradient), with_values, dict(moment))
        reading = self._read(gradient, with_values, moment)
        if not is_spent:
            self._known[key] = (weakref.ref(gradient), (version, with_values), to_leaf, reading)
        return reading

    def side(self, taps: Sequence[Tap], gradients: Gradients, with_values: bool, moment: Moment, spent: bool) -> Side:
        form = []
        rows: list[int] = []
        for tap in taps:
            position, slot, _, _ = tap
            if (gradient := gradients[position]) is not None:
                layout, summary, blob, _, _ = self.read(tap, gradient, with_values, moment, is_spent=spent)
                form.append((slot, layout))
                rows += summary, blob, NONE, False
        return tuple(form), rows

    def read_delivered(self, epoch: object, gradient: torch.Tensor, with_values: bool) -> Reading:
        """From a tensor's own hook. A leaf gets its gradient as soon as that is whole."""
        if (entry := self._known.pop(id(gradient), None)) and epoch is not None and epoch == self._epoch:
            tensor, state, to_leaf, reading = entry
            if to_leaf and tensor() is gradient and state == (torch_internals.version(gradient), with_values):
                return reading
        return self.read_anew(gradient, with_values)

    def read_anew(self, gradient: torch.Tensor, with_values: bool) -> Reading:
        return self._read(gradient, with_values, {})


def apply_cut(cut: Cut, gradient: torch.Tensor) -> torch.Tensor:
    if cut is None or not is_plain(gradient) or (not gradient.is_cpu and devices.is_capturing()):
        return gradient
    with torch_internals.unobserved_arithmetic(gradient.requires_grad):
        gradient = gradient.detach() if gradient.requires_grad else gradient
        return computed_on(gradient, lambda: cut.cut(gradient) if isinstance(cut, Window) else gradient.to(cut))
