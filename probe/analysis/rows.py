"""Graded records with their files opened: names, slots and values of both runs side by side."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from probe.analysis.dataflow import Dataflow
from probe.analysis.grades import FileGrades, Grade, Measurement
from probe.records import KINDS, PHASES, Array, Layout
from probe.store.reader import StepReader
from probe.store.schema import NONE
from probe.store.trace import Trace

_MEASUREMENTS = tuple(Measurement)


class SlotValue(NamedTuple):
    """What one run has in a slot."""

    slot: str
    value: Any  # a Layout for a tensor
    row: int  # NONE for a plain value


class SlotPair(NamedTuple):
    """One slot in both runs. Either may lack it."""

    side: str  # "input" or "output"
    target: SlotValue | None
    golden: SlotValue | None
    error: float  # relative; NaN where no tensors were compared

    @property
    def either(self) -> SlotValue:
        held = self.target or self.golden
        assert held is not None
        return held


class Entry(NamedTuple):
    """A record of the target, of the golden, or of both. The other is NONE."""

    target: int
    golden: int


class RecordTable:
    """The graded records of one file, each beside its partner, with both files read."""

    def __init__(self, graded: FileGrades) -> None:
        self.graded = graded
        partners = graded.partners
        self.target = _dataflow(graded.target, partners.scales[0] if partners else None)
        self.golden = _dataflow(partners.golden, partners.scales[1]) if partners else None

    @functools.cached_property
    def order(self) -> Array:
        """Rows of (target, golden) in execution order. What only the golden has follows the last record paired."""
        ours = np.arange(len(self.graded.grade))
        if self.graded.partners is None or self.golden is None:
            return np.stack([ours, np.full_like(ours, NONE)], axis=1)
        partners = self.graded.partners.record
        target_of = np.full(len(self.golden.records) + 1, NONE)
        target_of[partners[::-1]] = ours[::-1]
        is_lone = target_of[:-1] == NONE
        last_paired = np.maximum.accumulate(np.where(is_lone, NONE, np.arange(len(is_lone))))
        target_of[NONE], lone = NONE, np.flatnonzero(is_lone)
        both = np.stack([np.append(ours, np.full_like(lone, NONE)), np.append(partners, lone)], axis=1)
        return both[np.argsort(np.append(ours, target_of[last_paired[lone]] + 0.5), kind="stable")]

    @functools.cached_property
    def grades(self) -> Array:
        """The grade of each entry in `order`. `measures` and `limits` follow it too."""
        return self._ordered(self.graded.grade, Grade.GOLDEN_ONLY)

    @functools.cached_property
    def measures(self) -> Array:
        return self._ordered(self.graded.measure, math.nan)

    @functools.cached_property
    def limits(self) -> Array:
        return self._ordered(self.graded.limit, math.nan)

    def __iter__(self) -> Iterator[Entry]:
        return map(Entry._make, self.order.tolist())

    def entry(self, record: int) -> Entry:
        return Entry(record, int(self.graded.partners.record[record]) if self.graded.partners else NONE)

    def record_of(self, entry: Entry) -> tuple[Trace, int]:
        """The record that stands for an entry: the target's, if it has one."""
        if entry.target != NONE or self.golden is None:
            return self.target.trace, entry.target
        return self.golden.trace, entry.golden

    def names(self, entry: Entry) -> tuple[str | None, str | None]:
        return (
            None if entry.target == NONE else self.target.trace.name(entry.target),
            None if entry.golden == NONE or self.golden is None else self.golden.trace.name(entry.golden),
        )

    def slots(self, entry: Entry) -> Iterator[SlotPair]:
        """Inputs, then outputs. Tensors pair as they were compared, and plain values by name."""
        partners = self.graded.partners
        for side in ("input", "output"):
            values = _slot_values(self.golden, entry.golden, side)
            theirs = {held.slot if held.row == NONE else held.row: held for held in values}
            for ours in _slot_values(self.target, entry.target, side):
                if partners is None or ours.row == NONE:
                    yield SlotPair(side, ours, theirs.pop(ours.slot, None), math.nan)
                else:
                    partner = theirs.pop(int(partners.row[ours.row]), None)
                    yield SlotPair(side, ours, partner, float(partners.row_error[ours.row]))
            yield from (SlotPair(side, None, held, math.nan) for held in theirs.values())

    def values(self, pair: SlotPair) -> tuple[Array, Array] | None:
        """The elements of both tensors, if both were kept. A shard goes with its own part of the golden."""
        ours, theirs = elements(self.target, pair.target), elements(self.golden, pair.golden)
        if ours is None or theirs is None:
            return None
        if self.measurement(pair) is not Measurement.SHARDS:
            return ours, theirs
        part = self.graded.partners.parts.get(pair.either.row) if self.graded.partners else None
        return None if part is None else (ours, part.of(theirs).astype(np.result_type(theirs, float)))

    def measurement(self, pair: SlotPair) -> Measurement | None:
        """How its error was measured, if it was."""
        if self.graded.partners is None or pair.target is None or math.isnan(pair.error):
            return None
        return _MEASUREMENTS[int(self.graded.partners.row_measurement[pair.target.row])]

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Keeps the files open across many calls of `values`."""
        with self.target.trace.reader.opened(), (self.golden or self.target).trace.reader.opened():
            yield

    def rows(self) -> Iterator[dict[str, Any]]:
        graded = self.graded
        figures = ("largest", "dtype_limit") if graded.command == "overflow_check" else ("error", "explained")
        columns = zip(self, self.grades.tolist(), self.measures.tolist(), self.limits.tolist(), strict=True)
        for entry, grade, measure, limit in columns:
            trace, record = self.record_of(entry)
            kind, phase, op, module, stack = trace.records[["kind", "phase", "op", "module", "stack"]][record].item()
            row = {
                "step": graded.place[0],
                "rank": graded.place[1],
                "name": trace.name(record),
                "kind": KINDS[kind],
                "op": trace.string(op),
                "module": trace.string(module),
                "phase": PHASES[phase],
                "source": trace.stack(stack).source,
                "status": str(Grade(grade)),
                **dict(zip(figures, (measure, limit), strict=True)),
            }
            if graded.partners is not None:
                row["input_error"] = math.nan if NONE in entry else float(graded.partners.input_error[entry.target])
                row["golden_name"] = self.names(entry)[1]
            yield row | {"reason": graded.remarks.get(entry.target, "")}

    def _ordered(self, column: Array, for_golden: float) -> Array:
        return np.append(column, np.array(for_golden, column.dtype))[self.order[:, 0]]


def _dataflow(file: StepReader, scale: Array | None) -> Dataflow:
    flow = Dataflow(Trace(file))
    return flow if scale is None else flow.divided_by(scale)


def elements(flow: Dataflow | None, held: SlotValue | None) -> Array | None:
    if flow is None or held is None or not flow.has_values[held.row]:
        return None
    return flow.values(held.row)


def _slot_values(flow: Dataflow | None, record: int, side: str) -> Iterator[SlotValue]:
    if flow is None or record == NONE:
        return
    row = int(flow.records[f"first_{side}"][record])
    for slot, value in flow.trace.form(int(flow.records[f"{side}s"][record])).items():
        if isinstance(value, Layout):
            yield SlotValue(slot, value, row)
            row += 1
        else:
            yield SlotValue(slot, value, NONE)
