"""Grades each record of a comparison, for `rows()` and the report.

A file is graded when it is compared. Only the whole comparison tells which candidates hold, so `with_limits` then
brings the grades into line with the verdict.
"""

import collections
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from probe.analysis.compare.expected import Expectations
from probe.analysis.compare.shards.fits import Join
from probe.analysis.compare.state import Blame
from probe.analysis.dataflow import Dataflow
from probe.analysis.grades import FileGrades, Grade, Partners, as_float32
from probe.analysis.result import Findings
from probe.analysis.tolerances import MARGIN
from probe.records import Array
from probe.store.schema import NONE
from probe.store.trace import Trace

_TYPICAL = 0.9  # the quantile of accepted errors that counts as the level reached
_MOST_UNJUDGED = 1000  # without a verdict, an error of more roundings than this is not shown as explained


def grade_comparison(expect: Expectations, blame: Blame | None) -> FileGrades:
    """Without `blame`, no record is shown to inherit an error. For now, each limit is the record's own rounding."""
    target, d, count = expect.target, expect.distances, len(expect.target.records)
    is_known, is_paired = ~np.isnan(d.error), (d.partner != NONE) & ~d.is_ignored
    grade = np.full(count, Grade.IDENTICAL, np.uint8)
    grade[target.any_row(is_known & ~d.same_bits)] = Grade.AGREES
    grade[target.any_row(is_paired & ~is_known)] = Grade.NOT_JUDGED
    grade[target.any_row(~d.is_ignored) & ~target.any_row(is_known)] = Grade.NOT_JUDGED
    blamed = np.full(count, NONE) if blame is None else _blamed_for(target, blame)
    grade[(blamed != NONE) & (grade == Grade.AGREES)] = Grade.INHERITS
    if blame is not None and blame.context.history.has_diverged and not blame.context.history.flips.is_everywhere:
        grade[grade == Grade.AGREES] = Grade.INHERITS  # by the weights, from an earlier step's fault
    firsts = np.unique(blamed, return_index=True)[1]
    first_errors = {record: target.trace.name(record) for record in firsts[blamed[firsts] != NONE].tolist()}
    grade[d.golden_of[:count] == NONE] = Grade.TARGET_ONLY
    # A record without outputs, such as the backward of a model whose input needs no gradient, goes by its inputs.
    has_side = [target.any_row(is_known & (target.is_output == side)) for side in (True, False)]
    measure = np.select(has_side, [expect.output_error[:count], expect.input_error[:count]], np.nan)
    # But its inputs say nothing about an output that has no partner, or whose shards could not be put together.
    is_unknown = target.any_row(((d.join == Join.NONE) | (d.partner == NONE)) & target.is_output) & ~has_side[0]
    grade[is_unknown & (grade != Grade.TARGET_ONLY)], measure[is_unknown] = Grade.NOT_JUDGED, np.nan
    floors = np.where(is_known, expect.floor, 0.0)
    floor = np.select(has_side, [target.largest(floors, outputs=side)[:count] for side in (True, False)])
    shards = {row: fit for row, fit in (d.fits or {}).items() if not fit.is_whole_copy}
    partners = Partners(
        d.golden.trace.reader,
        d.golden_of[:count].astype(np.int32),
        as_float32(expect.input_error[:count]),
        as_float32(_allowed(expect, blame, has_outputs=has_side[0])),
        d.partner[:-1].astype(np.int32),
        as_float32(d.relative[:-1]),
        d.measurements()[:-1],
        (_scales(target), _scales(d.golden)),
        {row: fit.golden_part for row, fit in shards.items() if fit.join is Join.OWN},
    )
    figures = as_float32(measure), as_float32(floor)
    return FileGrades("compare", target.trace.reader, grade, *figures, first_errors, partners=partners)


def _allowed(expect: Expectations, blame: Blame | None, *, has_outputs: Array) -> Array:
    """For each record, the limit that its worst tensor was held to. One that it only passes on has its maker's."""
    target, relative = expect.target, expect.distances.relative
    by_rule = np.full(len(relative), np.nan) if blame is None or blame.allowed is None else blame.allowed
    allowed = np.full(len(relative), np.nan)
    own = np.where(np.isnan(by_rule), expect.passing_errors(), by_rule)
    is_passed_on = ~target.is_output | ~np.append(target.is_leaf_op, False)[target.owner]
    for limit in (own, np.where(is_passed_on & np.isnan(by_rule), own[target.producer], np.nan)):
        allowed = np.where((relative <= limit) & np.isfinite(limit), limit, allowed)
    rows = np.flatnonzero(~np.isnan(relative) & (target.is_output == np.append(has_outputs, False)[target.owner]))
    rows = rows[np.lexsort((allowed[rows], relative[rows]))]
    by_record = np.full(len(target.records), np.nan)
    by_record[target.owner[rows]] = allowed[rows]  # the last is kept
    return by_record


def _blamed_for(target: Dataflow, blame: Blame) -> Array:
    """In a job, all that follows another rank's error or an earlier step's fault inherits it."""
    blamed, context = blame.blamed_for[:-1].copy(), blame.context
    start = 0 if context.history.has_diverged and target.trace.header.is_multi_rank else context.reached
    if start is not None:
        blamed[start:] = np.maximum(blamed[start:], 0)
    return blamed


def _scales(flow: Dataflow) -> Array | None:
    return flow.scale if (flow.scale != 1).any() else None


def inheriting_from(graded: FileGrades, start: int) -> FileGrades:
    """The grades of a rank that was compared before it was known that another's error reaches it at this record."""
    if start >= len(graded.grade):
        return graded
    grade = graded.grade.copy()
    grade[start:][grade[start:] == Grade.AGREES] = Grade.INHERITS
    return replace(graded, grade=grade, first_errors=graded.first_errors or {start: Trace(graded.target).name(start)})


def with_limits(graded_files: Sequence[FileGrades], findings: Findings) -> list[FileGrades]:
    """Says how much error rounding explains in each record. The files must come by step.

    Until something goes wrong every error has been accepted, so a record has the limit that the comparison held it
    to. From then on the inputs are no measure of rounding, and the level reached before stands for them.
    """
    if not graded_files:
        return []
    last_step, last_share = min(_ends_of_rounding(graded_files, findings), default=(math.inf, 0.0))
    noise: dict[int, float] = collections.defaultdict(float)  # the level that each rank has reached
    first_fault = min((suspect.step for suspect in findings.suspects), default=math.inf)
    finished = []
    for graded in graded_files:
        assert graded.partners is not None
        (step, rank), error, floor, grade = graded.place, graded.measure, graded.limit, graded.grade.copy()
        accepted = np.full(len(grade), step <= last_step)
        if step == last_step:
            accepted[round(last_share * len(grade)) :] = False
        if step < first_fault:  # the candidates did not hold
            grade[grade == Grade.INHERITS] = Grade.AGREES
        accepted &= grade != Grade.INHERITS
        if findings.verdict == "inconclusive":
            accepted &= error <= _MOST_UNJUDGED * floor
        grade[accepted & np.isinf(error)] = Grade.NOT_JUDGED  # such as a mask whose fill is infinite in one dtype only
        accepted &= np.isfinite(error)
        if (rounded := error[accepted & (error > 0)]).size:
            noise[rank] = max(noise[rank], float(np.quantile(rounded, _TYPICAL)))
        limit = np.where(accepted, graded.partners.allowed, MARGIN * (noise[rank] + floor))
        limit[np.isnan(error)] = np.nan
        is_beyond = error > limit
        grade[(grade == Grade.INHERITS) & ~is_beyond] = Grade.AGREES
        grade[(grade == Grade.AGREES) & is_beyond] = Grade.DIFFERS
        finished.append(replace(graded, grade=grade, limit=limit))
    return finished


def _ends_of_rounding(graded_files: Sequence[FileGrades], findings: Findings) -> Iterator[tuple[float, float]]:
    """Where the runs cease to differ by rounding alone: each as a step, and the share of it gone by."""
    by_place = {graded.place: graded for graded in graded_files}
    for suspect in findings.suspects:
        if suspect.index is not None and (graded := by_place.get((suspect.step, suspect.rank))):
            yield suspect.step, suspect.index / len(graded.grade)
    if flip := min(findings.details["flips"], key=lambda flip: flip["step"], default=None):
        trace = Trace(by_place[flip["step"], flip["rank"]].target)
        yield trace.step, next((i for i in range(len(trace)) if trace.name(i) == flip["name"]), 0) / len(trace)
