"""Makes the sheet of one file from what each command found in it. Runs only when a report or rows are wanted."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from probe.analysis.cases import Cases
from probe.analysis.dataflow import Dataflow
from probe.analysis.precision import FORMATS
from probe.analysis.shards import fits
from probe.analysis.shards.distances import ShardDistances
from probe.analysis.sheets import Grade, Method, Pairs, Sheet
from probe.records import Array, Flag
from probe.store.schema import NONE
from probe.store.trace import Trace

if TYPE_CHECKING:
    from probe.analysis.replay import Outcome


def comparison_sheet(cases: Cases, blamed_for: Sequence[int] = ()) -> Sheet:
    """`blamed_for` is the judge's: for each record, the lead whose error it carries, or NONE.

    The grades and limits are provisional, since only the whole result tells which leads hold. See `grading`.
    """
    target, d, count = cases.target, cases.distances, len(cases.target.records)
    is_known, is_paired = ~np.isnan(d.error), (d.partner != NONE) & ~d.is_ignored
    grade = np.full(count, Grade.IDENTICAL, np.uint8)
    grade[_any_row(target, is_known & ~d.same_bits)] = Grade.AGREES
    grade[_any_row(target, is_paired & ~is_known)] = Grade.NOT_JUDGED
    grade[_any_row(target, ~d.is_ignored) & ~_any_row(target, is_known)] = Grade.NOT_JUDGED
    blamed = np.array(blamed_for[:count] if len(blamed_for) else np.full(count, NONE), np.int64)
    grade[(blamed != NONE) & (grade == Grade.AGREES)] = Grade.INHERITS
    firsts = np.unique(blamed, return_index=True)[1]
    leads = {record: target.trace.name(record) for record in firsts[blamed[firsts] != NONE].tolist()}
    grade[cases.golden_of[:count] == NONE] = Grade.TARGET_ONLY
    # A record without outputs, such as the backward of a model whose input needs no gradient, goes by its inputs.
    has_side = [_any_row(target, is_known & (target.is_output == side)) for side in (True, False)]
    measure = np.select(has_side, [cases.output_error[:count], cases.input_error[:count]], np.nan)
    if isinstance(d, ShardDistances):  # its inputs do not vouch for an output that could not be put together
        is_unassembled = _any_row(target, (d.method == fits.Method.NONE) & target.is_output) & ~has_side[0]
        grade[is_unassembled & (grade != Grade.TARGET_ONLY)], measure[is_unassembled] = Grade.NOT_JUDGED, np.nan
    floors = np.where(is_known, cases.floor, 0.0)
    floor = np.select(has_side, [target.largest(floors, outputs=side)[:count] for side in (True, False)])
    shards = {row: fit for row, fit in d.fits.items() if _is_shard(fit)} if isinstance(d, ShardDistances) else {}
    method = np.select(
        [d.same_bits, d.is_coarse, d.is_exact], [Method.DIGEST, Method.STATISTICS, Method.TENSORS], Method.SKETCH
    )
    method[list(shards)] = Method.SHARDS
    pairs = Pairs(
        cases.golden.trace.reader,
        cases.golden_of[:count].astype(np.int32),
        _narrow(cases.input_error[:count]),
        d.partner[:-1].astype(np.int32),
        _narrow(d.relative[:-1]),
        method[:-1].astype(np.uint8),
        (_scales(target), _scales(cases.golden)),
        {row: fit for row, fit in shards.items() if fit.method is fits.Method.OWN},
    )
    return Sheet("compare", target.trace.reader, grade, _narrow(measure), _narrow(floor), leads, pairs=pairs)


def replay_sheet(trace: Trace, outcomes: Mapping[int, Outcome]) -> Sheet:
    """`outcomes` is by record, for those that were put to a replay."""
    grades = {"passed": Grade.AGREES, "failed": Grade.SUSPECT, "not_checked": Grade.NOT_JUDGED}
    grade = np.full(len(trace), Grade.PASSED_OVER, np.uint8)
    measure, limit = np.full((2, len(trace)), np.nan)
    remarks = {}
    for record, outcome in outcomes.items():
        grade[record] = grades[outcome.status]
        if outcome.status != "not_checked":
            measure[record], limit[record] = outcome.error, outcome.explained
        if outcome.status == "passed":  # a pass allows some times the expected error
            limit[record] = max(outcome.error, outcome.explained)
        if remark := outcome.remark if outcome.status == "passed" else outcome.reason:
            remarks[record] = remark
    return Sheet("check", trace.reader, grade, _narrow(measure), _narrow(limit), remarks=remarks)


def overflow_sheet(flow: Dataflow, reached: Iterable[int]) -> Sheet:
    """`reached` are the records whose outputs a suspect's NaN or Inf has spoilt."""
    count, is_known = len(flow.records), (flow.summary_index != NONE) & ~flow.may_be_uninitialised
    holds = flow.per_row(lambda _, layout: FORMATS[layout.dtype].largest if layout.dtype in FORMATS else 0.0)
    is_measured = is_known & (holds > 0)
    is_odd = flow.statistic("nan_count") + flow.statistic("inf_count") > 0
    magnitude = np.where(is_odd, np.inf, np.maximum(flow.statistic("max"), -flow.statistic("min")))
    measure = flow.largest(np.where(is_measured, magnitude, 0.0), outputs=True)[:count]
    measure[~_any_row(flow, is_measured & flow.is_output)] = np.nan
    grade = np.where(np.isinf(measure), Grade.DIFFERS, Grade.AGREES).astype(np.uint8)
    grade[_any_row(flow, (flow.summary_index == NONE) & (flow.size > 0)) | flow.flagged(Flag.NO_OUTPUTS)] = (
        Grade.NOT_JUDGED
    )
    grade[list(reached)] = Grade.INHERITS
    return Sheet("overflow_check", flow.trace.reader, grade, measure, flow.largest(holds, outputs=True)[:count])


def _any_row(flow: Dataflow, rows: Array) -> Array:
    """For each record, whether any of its tensors is among those marked."""
    found: Array = np.bincount(flow.owner[:-1][rows[:-1]], minlength=len(flow.records)) > 0
    return found


def _is_shard(fit: fits.Fit) -> bool:
    return fit.method is not fits.Method.OWN or bool(fit.cuts) or fit.factor != 1


def _scales(flow: Dataflow) -> Array | None:
    return flow.scale if (flow.scale != 1).any() else None


def _narrow(values: Array) -> Array:
    with np.errstate(over="ignore"):
        return values.astype(np.float32)
