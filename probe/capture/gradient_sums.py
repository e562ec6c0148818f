"""Adds up the gradient of an input that a call used several times, and that gets a term from each use."""

from collections.abc import Iterator, Mapping

import torch

from probe import devices, torch_internals
from probe.devices.errors import computed_on
from probe.summary.tensors import is_plain


class GradientSums:
    """Those of one call in one backward pass."""

    __slots__ = ("_terms_left", "_totals")

    def __init__(self, term_counts: Mapping[str, int]) -> None:
        self._terms_left = dict(term_counts)
        self._totals: dict[str, torch.Tensor] = {}

    def add(self, slot: str, term: torch.Tensor | None) -> torch.Tensor | None:
        """Returns the sum once it is whole."""
        if term is not None:
            self._totals[slot] = _added(self._totals[slot], term) if slot in self._totals else term
        self._terms_left[slot] -= 1
        return None if self._terms_left[slot] else self._totals.pop(slot, None)

    def take_rest(self) -> Iterator[tuple[str, torch.Tensor]]:
        """At the end of a pass, which may have left some terms out."""
        while self._totals:
            yield self._totals.popitem()


def _added(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    if not first.is_cpu and devices.is_capturing():
        return first  # it will not be read, and the sum would join the program's graph
    if not (is_plain(first) and is_plain(second)):
        with torch.no_grad():  # only its own class or transform can add it
            return computed_on(first, lambda: first + second)
    if first.is_sparse:  # only a dense tensor can take a sparse one
        first, second = second, first
    with torch_internals.unobserved_arithmetic(first.requires_grad or second.requires_grad):
        return computed_on(first, lambda: first.add(second))
