"""Makes the sheet of one file from what each command found in it. Runs only when a report or rows are wanted."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from probe.analysis.compare.expected import Cases
from probe.analysis.compare.shards import fits
from probe.analysis.compare.shards.assemble import ShardDistances
from probe.analysis.dataflow import Dataflow
from probe.analysis.grades import Grade, Method, Pairs, Sheet, _any_row, _narrow
from probe.records import Array
from probe.store.schema import NONE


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


def _is_shard(fit: fits.Fit) -> bool:
    return fit.method is not fits.Method.OWN or bool(fit.cuts) or fit.factor != 1


def _scales(flow: Dataflow) -> Array | None:
    return flow.scale if (flow.scale != 1).any() else None
