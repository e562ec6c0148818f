"""Makes the graded of one file from what each command found in it. Runs only when a report or rows are wanted."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from probe.analysis.compare.expected import Expectations
from probe.analysis.compare.shards.assemble import ShardDistances
from probe.analysis.compare.shards.fits import Fit, Join
from probe.analysis.dataflow import Dataflow
from probe.analysis.grades import FileGrades, Grade, Measurement, Partners, _any_row, _narrow
from probe.records import Array
from probe.store.schema import NONE


def grade_comparison(expectations: Expectations, blamed_for: Sequence[int] = ()) -> FileGrades:
    """`blamed_for` is the judge's: for each record, the candidate whose error it carries, or NONE.

    The grades and limits are provisional, since only the whole result tells which candidates hold. See `grading`.
    """
    target, d, count = expectations.target, expectations.distances, len(expectations.target.records)
    is_known, is_paired = ~np.isnan(d.error), (d.partner != NONE) & ~d.is_ignored
    grade = np.full(count, Grade.IDENTICAL, np.uint8)
    grade[_any_row(target, is_known & ~d.same_bits)] = Grade.AGREES
    grade[_any_row(target, is_paired & ~is_known)] = Grade.NOT_JUDGED
    grade[_any_row(target, ~d.is_ignored) & ~_any_row(target, is_known)] = Grade.NOT_JUDGED
    blamed = np.array(blamed_for[:count] if len(blamed_for) else np.full(count, NONE), np.int64)
    grade[(blamed != NONE) & (grade == Grade.AGREES)] = Grade.INHERITS
    firsts = np.unique(blamed, return_index=True)[1]
    candidates = {record: target.trace.name(record) for record in firsts[blamed[firsts] != NONE].tolist()}
    grade[expectations.golden_of[:count] == NONE] = Grade.TARGET_ONLY
    # A record without outputs, such as the backward of a model whose input needs no gradient, goes by its inputs.
    has_side = [_any_row(target, is_known & (target.is_output == side)) for side in (True, False)]
    measure = np.select(has_side, [expectations.output_error[:count], expectations.input_error[:count]], np.nan)
    if isinstance(d, ShardDistances):  # its inputs do not vouch for an output that could not be put together
        is_unassembled = _any_row(target, (d.join == Join.NONE) & target.is_output) & ~has_side[0]
        grade[is_unassembled & (grade != Grade.TARGET_ONLY)], measure[is_unassembled] = Grade.NOT_JUDGED, np.nan
    floors = np.where(is_known, expectations.floor, 0.0)
    floor = np.select(has_side, [target.largest(floors, outputs=side)[:count] for side in (True, False)])
    shards = {row: fit for row, fit in d.fits.items() if _is_shard(fit)} if isinstance(d, ShardDistances) else {}
    measurement = np.select(
        [d.same_bits, d.is_coarse, d.is_exact],
        [Measurement.DIGEST, Measurement.STATISTICS, Measurement.TENSORS],
        Measurement.SKETCH,
    )
    measurement[list(shards)] = Measurement.SHARDS
    partners = Partners(
        expectations.golden.trace.reader,
        expectations.golden_of[:count].astype(np.int32),
        _narrow(expectations.input_error[:count]),
        d.partner[:-1].astype(np.int32),
        _narrow(d.relative[:-1]),
        measurement[:-1].astype(np.uint8),
        (_scales(target), _scales(expectations.golden)),
        {row: fit for row, fit in shards.items() if fit.join is Join.OWN},
    )
    return FileGrades(
        "compare", target.trace.reader, grade, _narrow(measure), _narrow(floor), candidates, partners=partners
    )


def _is_shard(fit: Fit) -> bool:
    return fit.join is not Join.OWN or bool(fit.cuts) or fit.factor != 1


def _scales(flow: Dataflow) -> Array | None:
    return flow.scale if (flow.scale != 1).any() else None
