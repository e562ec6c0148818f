"""Brings sheets into line with the verdict: marks the suspects, and says how much error rounding explains.

Until something goes wrong, the judge has accepted every error, so an op is allowed what its inputs' errors and its
own rounding give. From then on the inputs are no measure of rounding, and the level reached before stands for them.
"""

import collections
import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from probe.analysis.findings import Result, Suspect, Verdict
from probe.analysis.sheets import Grade, Sheet
from probe.analysis.tolerances import MARGIN
from probe.records import Array
from probe.store.trace import Trace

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
