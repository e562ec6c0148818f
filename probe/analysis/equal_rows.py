"""Which rows of a comparison are plainly equal, so that a table may leave them out."""

import functools
import math
from typing import Any

import numpy as np

from probe.analysis.grades import Grade, Measurement
from probe.analysis.rows import Entry, RecordTable, SlotPair
from probe.forms import Symbol
from probe.store.schema import NONE


class EqualRows:
    """A row is plainly equal only if it is known to be. Any doubt keeps it in the table.

    So it is not if only one run has it, if it could not be compared, if only its statistics agree, or if it holds NaN
    or Inf. Nor is any row of a suspect, since equal inputs are the evidence against it.
    """

    def __init__(self, table: RecordTable) -> None:
        self._table = table

    def has_slot(self, entry: Entry, pair: SlotPair) -> bool:
        ours, theirs = pair.target, pair.golden
        if ours is None or theirs is None or self._table.graded.grade[entry.target] == Grade.SUSPECT.value:
            return False
        if NONE in (ours.row, theirs.row):
            return _is_same_argument(ours.value, theirs.value)
        types = ((held.value.dtype, held.value.shape, held.value.requires_grad) for held in (ours, theirs))
        return self._has_same_elements[ours.row] and len(set(types)) == 1

    def has_record(self, entry: Entry) -> bool:
        if NONE in entry or self._table.graded.grade[entry.target] != Grade.IDENTICAL:
            return False
        return all(self.has_slot(entry, pair) for pair in self._table.slots(entry))

    @functools.cached_property
    def _has_same_elements(self) -> list[bool]:
        """For each tensor of the target."""
        partners, flow = self._table.graded.partners, self._table.target
        assert partners is not None
        nonfinite = (flow.statistic("nan_count") + flow.statistic("inf_count"))[: len(partners.row)]
        is_exact = np.isin(partners.row_measurement[: len(partners.row)], (Measurement.DIGEST, Measurement.TENSORS))
        return list((is_exact & (partners.row_error == 0) & (nonfinite == 0)).tolist())


def _is_same_argument(ours: Any, theirs: Any) -> bool:
    """1, 1.0 and True differ. An object is known only by its class, and what was redacted is not known at all."""
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, list | tuple):
        return len(ours) == len(theirs) and all(map(_is_same_argument, ours, theirs))
    if isinstance(ours, Symbol) and ours.kind == "secret":
        return False
    return bool(ours == theirs) and not (isinstance(ours, float) and math.isinf(ours))
