"""A graded with its files opened: records by name, and their slots side by side."""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from probe.analysis.dataflow import Dataflow
from probe.analysis.grades import FileGrades, Grade, Measurement
from probe.analysis.result import Result, Suspect, Verdict
from probe.analysis.shard_cuts import take
from probe.analysis.tolerances import MARGIN
from probe.records import KINDS, PHASES, Array, Layout
from probe.store.schema import NONE
from probe.store.trace import Trace

_MEASUREMENTS = tuple(Measurement)


class SlotValue(NamedTuple):
    """What one run has in a slot."""

    slot: str
    value: Any  # a Layout for a tensor
    row: int  # NONE for a plain value


class SlotPair(NamedTuple):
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
    def __init__(self, graded: FileGrades) -> None:
        self.graded = graded
        self.target = Dataflow(Trace(graded.target))
        self.golden = Dataflow(Trace(graded.partners.golden)) if graded.partners else None
        for flow, scale in zip(
            (self.target, self.golden), graded.partners.scales if graded.partners else (), strict=False
        ):
            if flow is not None and scale is not None:
                flow.divide(scale)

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
        """In `order`, like the two below."""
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

    def home(self, entry: Entry) -> tuple[Trace, int]:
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
            theirs = {
                held.slot if held.row == NONE else held.row: held for held in _held(self.golden, entry.golden, side)
            }
            for ours in _held(self.target, entry.target, side):
                if partners is None or ours.row == NONE:
                    yield SlotPair(side, ours, theirs.pop(ours.slot, None), math.nan)
                else:
                    yield SlotPair(
                        side, ours, theirs.pop(int(partners.row[ours.row]), None), float(partners.row_error[ours.row])
                    )
            yield from (SlotPair(side, None, held, math.nan) for held in theirs.values())

    def values(self, pair: SlotPair) -> tuple[Array, Array] | None:
        """The elements of both tensors, if both were kept. A shard goes with its own part of the golden."""
        ours, theirs = elements(self.target, pair.target), elements(self.golden, pair.golden)
        if ours is None or theirs is None:
            return None
        if self.measurement(pair) is not Measurement.SHARDS:
            return ours, theirs
        fit = self.graded.partners.parts.get(pair.either.row) if self.graded.partners else None
        return (
            None if fit is None else (ours, take(theirs, fit.cuts).astype(np.result_type(theirs, float)) / fit.factor)
        )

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
            trace, record = self.home(entry)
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
        found: Array = np.append(column, np.array(for_golden, column.dtype))[self.order[:, 0]]
        return found


def elements(flow: Dataflow | None, held: SlotValue | None) -> Array | None:
    if flow is None or held is None or held.row == NONE or flow.trace.tensors["blob"][held.row] == NONE:
        return None
    return flow.values(held.row)


def _held(flow: Dataflow | None, record: int, side: str) -> Iterator[SlotValue]:
    if flow is None or record == NONE:
        return
    row = int(flow.records[f"first_{side}"][record])
    for slot, value in flow.trace.form(int(flow.records[f"{side}s"][record])).items():
        is_tensor = isinstance(value, Layout)
        yield SlotValue(slot, value, row if is_tensor else NONE)
        row += is_tensor


# ---- Brings graded_files into line with the verdict: marks the suspects, and says how much error rounding explains.
#
# Until something goes wrong, the judge has accepted every error, so an op is allowed what its inputs' errors and its
# own rounding give. From then on the inputs are no measure of rounding, and the level reached before stands for them.

_TYPICAL = 0.9  # the quantile of accepted errors that counts as the level reached
_UNVOUCHED = 1000  # without a verdict, an error of more roundings than this is not shown as explained

Moment = tuple[float, float]  # a step, and the share of it gone by


def final_grades(result: Result) -> list[FileGrades]:
    """By step, then rank."""
    found = result._again()._graded_files if result._graded_files is None and result._again else result._graded_files
    graded_files = sorted(found or (), key=lambda graded: graded.place)
    suspects: dict[tuple[int, int], dict[int, Suspect]] = collections.defaultdict(dict)
    for suspect in result.suspects:
        if suspect.index is not None:
            suspects[suspect.step, suspect.rank].setdefault(suspect.index, suspect)
    if graded_files and graded_files[0].partners is not None:
        turn = min(_turning_points(result, graded_files), default=(math.inf, 0.0))
        noise: dict[int, float] = collections.defaultdict(float)
        graded_files = [_with_limits(graded, turn, noise, result.verdict) for graded in graded_files]
    named = {(rank, s.name): s for s in reversed(result.suspects) for rank in s.evidence.get("ranks", [s.rank])}
    return [_with_suspects(graded, suspects[graded.place], named) for graded in graded_files]


def _turning_points(result: Result, graded_files: list[FileGrades]) -> Iterator[Moment]:
    """Where the runs cease to differ by rounding alone."""
    by_place = {graded.place: graded for graded in graded_files}
    for suspect in result.suspects:
        if suspect.index is not None and (graded := by_place.get((suspect.step, suspect.rank))):
            yield suspect.step, suspect.index / len(graded.grade)
    if flip := min(result.details.get("flips", ()), key=lambda flip: flip["step"], default=None):
        trace = Trace(by_place[flip["step"], flip["rank"]].target)
        yield trace.step, next((i for i in range(len(trace)) if trace.name(i) == flip["name"]), 0) / len(trace)


def _with_limits(graded: FileGrades, turn: Moment, noise: dict[int, float], verdict: Verdict) -> FileGrades:
    """`noise` is the level that each rank has reached, and is updated."""
    assert graded.partners is not None
    (step, rank), error, floor, count = graded.place, graded.measure, graded.limit, len(graded.grade)
    accepted: Array = np.arange(count) < (round(turn[1] * count) if step == turn[0] else count * (step < turn[0]))
    grade = graded.grade.copy()
    if verdict != "diverged":  # the candidates did not hold
        grade[grade == Grade.INHERITS] = Grade.AGREES
    accepted &= grade != Grade.INHERITS
    if verdict == "inconclusive":
        accepted &= error <= _UNVOUCHED * floor
    grade[accepted & np.isinf(error)] = Grade.NOT_JUDGED  # such as a mask, whose fill is infinite in one dtype only
    accepted &= np.isfinite(error)
    if (rounded := error[accepted & (error > 0)]).size:
        noise[rank] = max(noise[rank], float(np.quantile(rounded, _TYPICAL)))
    # An op's rule may allow more than this, as for a long sum.
    allowed = np.maximum(MARGIN * (np.nan_to_num(graded.partners.input_error, posinf=0) + floor), error)
    limit = np.where(accepted, allowed, MARGIN * (noise[rank] + floor))
    limit[np.isnan(error)] = np.nan
    is_beyond = error > limit
    grade[(grade == Grade.INHERITS) & ~is_beyond] = Grade.AGREES
    grade[(grade == Grade.AGREES) & is_beyond] = Grade.DIFFERS
    return dataclasses.replace(graded, grade=grade, limit=limit)


def _with_suspects(
    graded: FileGrades, suspects: dict[int, Suspect], named: dict[tuple[int, str], Suspect]
) -> FileGrades:
    grade, limit, remarks = graded.grade.copy(), graded.limit.copy(), dict(graded.remarks)
    for record, name in graded.candidates.items():
        if (first := named.get((graded.place[1], name))) is not None and first.step <= graded.place[0]:
            grade[record] = Grade.SUSPECT
            remarks[record] = f"the same fault as in step {first.step} of rank {first.rank}"
    for record, suspect in suspects.items():
        grade[record], remarks[record] = Grade.SUSPECT, suspect.reason
        if 0 < (expected := suspect.evidence.get("expected_error", 0.0)) < math.inf:
            limit[record] = expected  # the figure that its reason gives
    return dataclasses.replace(graded, grade=grade, limit=limit, remarks=remarks)
