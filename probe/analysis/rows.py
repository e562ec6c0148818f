"""A sheet with its files opened: records by name, and their slots side by side."""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from probe.analysis.dataflow import Dataflow
from probe.analysis.grades import Grade, Method, Sheet
from probe.analysis.result import Result, Suspect, Verdict
from probe.analysis.shard_cuts import take
from probe.analysis.tolerances import MARGIN
from probe.records import KINDS, PHASES, Array, Layout
from probe.store.schema import NONE
from probe.store.trace import Trace

_METHODS = tuple(Method)


class Held(NamedTuple):
    """What one run has in a slot."""

    slot: str
    value: Any  # a Layout for a tensor
    row: int  # NONE for a plain value


class SlotPair(NamedTuple):
    side: str  # "input" or "output"
    target: Held | None
    golden: Held | None
    error: float  # relative; NaN where no tensors were compared

    @property
    def either(self) -> Held:
        held = self.target or self.golden
        assert held is not None
        return held


class Entry(NamedTuple):
    """A record of the target, of the golden, or of both. The other is NONE."""

    target: int
    golden: int


class Entries:
    def __init__(self, sheet: Sheet) -> None:
        self.sheet = sheet
        self.target = Dataflow(Trace(sheet.target))
        self.golden = Dataflow(Trace(sheet.pairs.golden)) if sheet.pairs else None
        for flow, scale in zip((self.target, self.golden), sheet.pairs.scales if sheet.pairs else (), strict=False):
            if flow is not None and scale is not None:
                flow.divide(scale)

    @functools.cached_property
    def order(self) -> Array:
        """Rows of (target, golden) in execution order. What only the golden has follows the last record paired."""
        ours = np.arange(len(self.sheet.grade))
        if self.sheet.pairs is None or self.golden is None:
            return np.stack([ours, np.full_like(ours, NONE)], axis=1)
        partners = self.sheet.pairs.record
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
        return self._ordered(self.sheet.grade, Grade.GOLDEN_ONLY)

    @functools.cached_property
    def measures(self) -> Array:
        return self._ordered(self.sheet.measure, math.nan)

    @functools.cached_property
    def limits(self) -> Array:
        return self._ordered(self.sheet.limit, math.nan)

    def __iter__(self) -> Iterator[Entry]:
        return map(Entry._make, self.order.tolist())

    def entry(self, record: int) -> Entry:
        return Entry(record, int(self.sheet.pairs.record[record]) if self.sheet.pairs else NONE)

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
        pairs = self.sheet.pairs
        for side in ("input", "output"):
            theirs = {
                held.slot if held.row == NONE else held.row: held for held in _held(self.golden, entry.golden, side)
            }
            for ours in _held(self.target, entry.target, side):
                if pairs is None or ours.row == NONE:
                    yield SlotPair(side, ours, theirs.pop(ours.slot, None), math.nan)
                else:
                    yield SlotPair(
                        side, ours, theirs.pop(int(pairs.row[ours.row]), None), float(pairs.row_error[ours.row])
                    )
            yield from (SlotPair(side, None, held, math.nan) for held in theirs.values())

    def values(self, pair: SlotPair) -> tuple[Array, Array] | None:
        """The elements of both tensors, if both were kept. A shard goes with its own part of the golden."""
        ours, theirs = elements(self.target, pair.target), elements(self.golden, pair.golden)
        if ours is None or theirs is None:
            return None
        if self.method(pair) is not Method.SHARDS:
            return ours, theirs
        fit = self.sheet.pairs.parts.get(pair.either.row) if self.sheet.pairs else None
        return (
            None if fit is None else (ours, take(theirs, fit.cuts).astype(np.result_type(theirs, float)) / fit.factor)
        )

    def method(self, pair: SlotPair) -> Method | None:
        """How its error was measured, if it was."""
        if self.sheet.pairs is None or pair.target is None or math.isnan(pair.error):
            return None
        return _METHODS[int(self.sheet.pairs.row_method[pair.target.row])]

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Keeps the files open across many calls of `values`."""
        with self.target.trace.reader.opened(), (self.golden or self.target).trace.reader.opened():
            yield

    def rows(self) -> Iterator[dict[str, Any]]:
        sheet = self.sheet
        figures = ("largest", "dtype_limit") if sheet.command == "overflow_check" else ("error", "explained")
        columns = zip(self, self.grades.tolist(), self.measures.tolist(), self.limits.tolist(), strict=True)
        for entry, grade, measure, limit in columns:
            trace, record = self.home(entry)
            kind, phase, op, module, stack = trace.records[["kind", "phase", "op", "module", "stack"]][record].item()
            row = {
                "step": sheet.place[0],
                "rank": sheet.place[1],
                "name": trace.name(record),
                "kind": KINDS[kind],
                "op": trace.string(op),
                "module": trace.string(module),
                "phase": PHASES[phase],
                "source": trace.stack(stack).source,
                "status": str(Grade(grade)),
                **dict(zip(figures, (measure, limit), strict=True)),
            }
            if sheet.pairs is not None:
                row["input_error"] = math.nan if NONE in entry else float(sheet.pairs.input_error[entry.target])
                row["golden_name"] = self.names(entry)[1]
            yield row | {"reason": sheet.remarks.get(entry.target, "")}

    def _ordered(self, column: Array, for_golden: float) -> Array:
        found: Array = np.append(column, np.array(for_golden, column.dtype))[self.order[:, 0]]
        return found


def elements(flow: Dataflow | None, held: Held | None) -> Array | None:
    if flow is None or held is None or held.row == NONE or flow.trace.tensors["blob"][held.row] == NONE:
        return None
    return flow.values(held.row)


def _held(flow: Dataflow | None, record: int, side: str) -> Iterator[Held]:
    if flow is None or record == NONE:
        return
    row = int(flow.records[f"first_{side}"][record])
    for slot, value in flow.trace.form(int(flow.records[f"{side}s"][record])).items():
        is_tensor = isinstance(value, Layout)
        yield Held(slot, value, row if is_tensor else NONE)
        row += is_tensor


# ---- Brings sheets into line with the verdict: marks the suspects, and says how much error rounding explains.
#
# Until something goes wrong, the judge has accepted every error, so an op is allowed what its inputs' errors and its
# own rounding give. From then on the inputs are no measure of rounding, and the level reached before stands for them.

_TYPICAL = 0.9  # the quantile of accepted errors that counts as the level reached
_UNVOUCHED = 1000  # without a verdict, an error of more roundings than this is not shown as explained

Moment = tuple[float, float]  # a step, and the share of it gone by


def graded_sheets(result: Result) -> list[Sheet]:
    """By step, then rank."""
    found = result._again()._sheets if result._sheets is None and result._again else result._sheets
    sheets = sorted(found or (), key=lambda sheet: sheet.place)
    suspects: dict[tuple[int, int], dict[int, Suspect]] = collections.defaultdict(dict)
    for suspect in result.suspects:
        if suspect.index is not None:
            suspects[suspect.step, suspect.rank].setdefault(suspect.index, suspect)
    if sheets and sheets[0].pairs is not None:
        turn = min(_turning_points(result, sheets), default=(math.inf, 0.0))
        noise: dict[int, float] = collections.defaultdict(float)
        sheets = [_with_limits(sheet, turn, noise, result.verdict) for sheet in sheets]
    named = {(rank, s.name): s for s in reversed(result.suspects) for rank in s.evidence.get("ranks", [s.rank])}
    return [_with_suspects(sheet, suspects[sheet.place], named) for sheet in sheets]


def _turning_points(result: Result, sheets: list[Sheet]) -> Iterator[Moment]:
    """Where the runs cease to differ by rounding alone."""
    by_place = {sheet.place: sheet for sheet in sheets}
    for suspect in result.suspects:
        if suspect.index is not None and (sheet := by_place.get((suspect.step, suspect.rank))):
            yield suspect.step, suspect.index / len(sheet.grade)
    if flip := min(result.details.get("flips", ()), key=lambda flip: flip["step"], default=None):
        trace = Trace(by_place[flip["step"], flip["rank"]].target)
        yield trace.step, next((i for i in range(len(trace)) if trace.name(i) == flip["name"]), 0) / len(trace)


def _with_limits(sheet: Sheet, turn: Moment, noise: dict[int, float], verdict: Verdict) -> Sheet:
    """`noise` is the level that each rank has reached, and is updated."""
    assert sheet.pairs is not None
    (step, rank), error, floor, count = sheet.place, sheet.measure, sheet.limit, len(sheet.grade)
    accepted: Array = np.arange(count) < (round(turn[1] * count) if step == turn[0] else count * (step < turn[0]))
    grade = sheet.grade.copy()
    if verdict != "diverged":  # the leads did not hold
        grade[grade == Grade.INHERITS] = Grade.AGREES
    accepted &= grade != Grade.INHERITS
    if verdict == "inconclusive":
        accepted &= error <= _UNVOUCHED * floor
    grade[accepted & np.isinf(error)] = Grade.NOT_JUDGED  # such as a mask, whose fill is infinite in one dtype only
    accepted &= np.isfinite(error)
    if (rounded := error[accepted & (error > 0)]).size:
        noise[rank] = max(noise[rank], float(np.quantile(rounded, _TYPICAL)))
    # An op's rule may allow more than this, as for a long sum.
    allowed = np.maximum(MARGIN * (np.nan_to_num(sheet.pairs.input_error, posinf=0) + floor), error)
    limit = np.where(accepted, allowed, MARGIN * (noise[rank] + floor))
    limit[np.isnan(error)] = np.nan
    is_beyond = error > limit
    grade[(grade == Grade.INHERITS) & ~is_beyond] = Grade.AGREES
    grade[(grade == Grade.AGREES) & is_beyond] = Grade.DIFFERS
    return dataclasses.replace(sheet, grade=grade, limit=limit)


def _with_suspects(sheet: Sheet, suspects: dict[int, Suspect], named: dict[tuple[int, str], Suspect]) -> Sheet:
    grade, limit, remarks = sheet.grade.copy(), sheet.limit.copy(), dict(sheet.remarks)
    for record, name in sheet.leads.items():
        if (first := named.get((sheet.place[1], name))) is not None and first.step <= sheet.place[0]:
            grade[record] = Grade.SUSPECT
            remarks[record] = f"the same fault as in step {first.step} of rank {first.rank}"
    for record, suspect in suspects.items():
        grade[record], remarks[record] = Grade.SUSPECT, suspect.reason
        if 0 < (expected := suspect.evidence.get("expected_error", 0.0)) < math.inf:
            limit[record] = expected  # the figure that its reason gives
    return dataclasses.replace(sheet, grade=grade, limit=limit, remarks=remarks)
