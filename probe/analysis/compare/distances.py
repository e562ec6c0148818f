"""The measure stage: how far each tensor of the target is from its partner. It knows nothing about tolerances."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from probe.analysis import estimates
from probe.analysis.compare.align import TensorPairs
from probe.analysis.compare.shards.fits import Fits, Join
from probe.analysis.dataflow import Dataflow, groups
from probe.analysis.grades import Measurement
from probe.dtypes import FORMATS
from probe.rank_lists import unpacked
from probe.records import Array
from probe.store.schema import NONE
from probe.summary.keys import extreme_limit

_BLOCK = 1 << 16


@dataclass(frozen=True, eq=False, kw_only=True)
class Distances(TensorPairs):
    """How far each tensor is from its partner. The arrays are over the target's rows."""

    # The norm of the difference. It is NaN where nothing was compared, and infinite where the two tensors differ in
    # shape or in their number of NaN, Inf or mask values.
    error: Array
    norm: Array  # the larger of the two
    relative: Array  # error over norm
    stretch: Array  # the target's norm less the golden's, over the larger
    roundoff: Array  # of the coarser of the two dtypes; 0 for integers
    same_bits: Array
    is_exact: Array  # measured from the elements, and not estimated from sketches
    is_coarse: Array  # one run has only max, min, mean and norm, so the error is only a lower bound
    shift: Array  # for coarse rows, the largest relative change in a statistic; for others, the relative error
    # Against a golden of one process: how each row was put together with the other ranks' (see shards/).
    fits: Fits | None = None
    join: Array  # a `Join`; OWN if there are no shards
    is_exempt: Array  # its error is shown elsewhere, so it is not judged, and only explains others
    doubts: Sequence[str] = ()  # each rules out "agrees"

    @property
    def is_sharded(self) -> bool:
        return self.fits is not None

    def measurements(self) -> Array:
        """For each row, the `Measurement` that its error comes from."""
        kinds = [Measurement.DIGEST, Measurement.STATISTICS, Measurement.TENSORS]
        measurement = np.select([self.same_bits, self.is_coarse, self.is_exact], kinds, Measurement.SKETCH)
        measurement[[row for row, fit in (self.fits or {}).items() if not fit.is_whole_copy]] = Measurement.SHARDS
        return np.asarray(measurement, np.uint8)

    def values(self, row: int) -> tuple[Array, Array] | None:
        """The elements of a tensor and its partner, if both were kept. A shard goes with its own part of the golden."""
        partner = int(self.partner[row])
        is_kept = self.target.has_values[row] and self.golden.has_values[partner]
        if not is_kept or not self.same_shape[row] or self.is_coarse[row] or self.join[row] != Join.OWN:
            return None
        theirs, fit = self.golden.values(partner), (self.fits or {}).get(row)
        return self.target.values(row), theirs if fit is None else fit.golden_part.of(theirs)

    def ignoring(self, rows: Array) -> "Distances":
        """The same, but with the marked rows not compared."""
        error, relative = np.where(rows, np.nan, self.error), np.where(rows, np.nan, self.relative)
        return replace(self, is_ignored=self.is_ignored | rows, error=error, relative=relative)


def measure_distances(pairs: TensorPairs, may_load: Array | None = None) -> Distances:
    """By sketches, and then exactly where both runs kept the elements. `may_load` limits the latter to some rows."""
    target, golden, partner = pairs.target, pairs.golden, pairs.partner
    our_norm, their_norm = target.statistic("sketched_norm"), pairs.golden_statistic("sketched_norm")
    norm, roundoff = np.maximum(our_norm, their_norm), np.maximum(target.roundoff, golden.roundoff[partner])
    is_coarse = (target.lacks_sketch | golden.lacks_sketch[partner]) & (partner != NONE)
    same_bits = (target.digests == golden.digests[partner]) & pairs.same_shape & pairs.same_dtype
    same_bits &= (target.scale == golden.scale[partner]) | (norm == 0)
    if not (target.trace.has_checksums and golden.trace.has_checksums):
        same_bits &= ~is_coarse
    is_ignored = pairs.is_ignored | _means_nothing(pairs, same_bits)

    is_known = (target.summary_index != NONE) & (golden.summary_index[partner] != NONE) & ~is_ignored
    masked = target.statistic("inf_count") + target.statistic("extreme_count")
    same_counts = target.statistic("nan_count") == pairs.golden_statistic("nan_count")
    same_counts &= masked == pairs.golden_statistic("inf_count") + pairs.golden_statistic("extreme_count")
    error = np.where(is_known, np.where(pairs.same_shape & (same_counts | is_coarse), 0.0, np.inf), np.nan)
    differs = (error == 0) & ~same_bits

    rows = np.flatnonzero(differs & ~is_coarse)
    error[rows] = _by_sketches(pairs, rows)
    # Bits that differ are never reported as no difference, even if it is too small for the sketch.
    unseen = rows[pairs.same_dtype[rows] | (roundoff[rows] > 0)]
    error[unseen] = np.maximum(error[unseen], norm[unseen] * estimates.LEAST_DIFFERENCE)
    is_exact = np.zeros(len(partner), bool)
    is_exact[rows] = target.has_values[rows] & golden.has_values[partner[rows]]
    if may_load is not None:
        is_exact &= may_load
    error[is_exact] = _by_elements(pairs, np.flatnonzero(is_exact))
    error[_with_other_extremes(pairs, rows[masked[rows] > 0], roundoff)] = np.inf

    with np.errstate(all="ignore"):
        shift = relative = np.where(error == 0, 0.0, error / norm)
        if (coarse := np.flatnonzero(differs & is_coarse)).size:
            shift = relative.copy()
            error[coarse], shift[coarse] = estimates.from_statistics(target, golden, coarse, partner[coarse])
            relative = np.where(error == 0, 0.0, error / norm)
        stretch = np.nan_to_num((our_norm - their_norm) / norm)
    return Distances(
        **vars(replace(pairs, is_ignored=is_ignored)),
        error=error,
        norm=norm,
        relative=relative,
        stretch=stretch,
        roundoff=roundoff,
        same_bits=same_bits,
        is_exact=is_exact,
        is_coarse=is_coarse,
        shift=shift,
        join=np.full(len(partner), Join.OWN, np.uint8),
        is_exempt=np.zeros(len(partner), bool),
    )


def baseline_errors(distances: Distances, baseline: Distances) -> Array:
    """For each row of the target, how far a known-good run is from the same tensor of the golden. NaN if unknown."""
    by_golden_row = np.full(len(baseline.golden.owner), np.nan)
    by_golden_row[baseline.partner] = baseline.relative
    by_golden_row[NONE] = np.nan
    return by_golden_row[distances.partner]


def _means_nothing(pairs: TensorPairs, same_bits: Array) -> Array:
    """The rows whose difference says nothing about the two runs."""
    target, golden = pairs.target, pairs.golden
    is_uninitialised = (target.may_be_uninitialised | golden.may_be_uninitialised[pairs.partner]) & ~same_bits
    # A call that hands its input back has no node, and shows the gradient of all uses rather than its own.
    hands_back_in_one = target.hands_back != golden.hands_back[pairs.golden_of]
    return np.asarray(is_uninitialised | (hands_back_in_one[target.owner] & (pairs.partner != NONE)))


def _by_sketches(pairs: TensorPairs, rows: Array) -> Array:
    target, golden, errors = pairs.target, pairs.golden, []
    for block in np.split(rows, range(_BLOCK, len(rows), _BLOCK)):
        ours = target.summaries["sketch"][target.summary_index[block]].astype(np.float64)
        ours -= golden.summaries["sketch"][golden.summary_index[pairs.partner[block]]]
        error = estimates.sketch_norms(ours)
        # Errors may have cancelled in one of two sketches, so the larger estimate counts.
        has_two = target.has_second_sketch[block] & golden.has_second_sketch[pairs.partner[block]]
        second = target.second_sketches(block[has_two]) - golden.second_sketches(pairs.partner[block[has_two]])
        error[has_two] = np.maximum(error[has_two], estimates.sketch_norms(second))
        errors.append(error)
    return np.concatenate(errors)


def _by_elements(pairs: TensorPairs, rows: Array) -> Array:
    """Rows that hold the same two tensors are measured once."""
    target, golden, partners, errors = pairs.target, pairs.golden, pairs.partner[rows], np.zeros(len(rows))
    keys = target.trace.tensors["blob"][rows].astype(np.int64) << 32 | golden.trace.tensors["blob"][partners]
    with target.trace.reader.opened(), golden.trace.reader.opened():
        for members in groups(keys):
            ours, theirs = target.values(int(rows[members[0]])), golden.values(int(partners[members[0]]))
            errors[members] = math.sqrt(sum(_squared_norm(x - y) for x, y in comparable_blocks(ours, theirs)))
    return errors


def _with_other_extremes(pairs: TensorPairs, rows: Array, roundoff: Array) -> Array:
    """Those of these rows whose huge maxima differ. A sketch leaves huge values out, but positive ones are no masks."""
    ours, theirs = pairs.target.statistic("max")[rows], pairs.golden_statistic("max")[rows]
    huge = (np.minimum(ours, theirs) >= 2.0**56) & (np.maximum(ours, theirs) < FORMATS["bfloat16"].largest)
    gap = np.abs(ours - theirs) / np.maximum(np.maximum(ours, theirs), 1.0)
    return np.asarray(rows[huge & (gap > 8 * roundoff[rows] + 1e-4)])


def comparable_blocks(ours: Array, theirs: Array) -> Iterator[tuple[Array, Array]]:
    """Both tensors as floats, a block at a time, with zeros where either holds NaN, Inf or a mask value."""
    limits = [extreme_limit(values.dtype.name) for values in (ours, theirs)]
    narrow = all(values.dtype.name in ("float32", "float16", "bfloat16") for values in (ours, theirs))
    flat = [v.reshape(-1).view(v.real.dtype) if v.dtype.kind == "c" else v.reshape(-1) for v in (ours, theirs)]
    for start in range(0, min(map(len, flat)), _BLOCK):
        x, y = (v[start : start + _BLOCK].astype(np.float32 if narrow else np.float64, copy=False) for v in flat)
        if not all(-limit < v.min() and v.max() < limit for v, limit in zip((x, y), limits, strict=True)):
            usable = (np.abs(x) < limits[0]) & (np.abs(y) < limits[1])
            x, y = np.where(usable, x, 0), np.where(usable, y, 0)
        yield x, y


def _squared_norm(values: Array) -> float:
    squares = float(np.einsum("i,i->", values, values))
    return squares if 1e-24 < squares < math.inf else float(np.square(values, dtype=np.float64).sum())


# ---- in words ----


def difference(distances: Distances, row: int) -> str:
    """How a row differs, as the end of a sentence, such as "differs by 4e-04"."""
    target, golden, partner = distances.target, distances.golden, int(distances.partner[row])
    if not distances.same_shape[row]:
        ours, theirs = list(target.slot(row).layout.shape), list(golden.slot(partner).layout.shape)
        return f"has the shape {ours}, and in the golden {theirs}"
    if math.isfinite(distances.relative[row]):
        return f"differs by {distances.relative[row]:.0e}"
    return f"has {_special_values(target, row)}, and in the golden {_special_values(golden, partner)}"


def _special_values(flow: Dataflow, row: int) -> str:
    summary = flow.summary(row)
    assert summary is not None
    kinds = {"nan_count": "NaN", "inf_count": "Inf", "extreme_count": f"near the limit (max {summary['max']:.3g})"}
    counts = [f"{summary[key]:,} {kind}" for key, kind in kinds.items() if summary[key]]
    return ", ".join(counts) or "only ordinary values"


def scaling_hint(d: Distances, collective: int, row: int) -> str:
    """A remark if a collective's result is off by just the number of its ranks, or else nothing."""
    size = len(unpacked(d.target.trace.detail(int(d.target.records["detail"][collective])).get("group", [])))
    is_scaled = math.isclose(abs(d.stretch[row]), d.relative[row], rel_tol=0.3)
    if size < 2 or not is_scaled or not math.isclose(abs(d.stretch[row]), 1 - 1 / size, rel_tol=0.01):
        return ""
    meant = "a sum where a mean" if d.stretch[row] > 0 else "a mean where a sum"
    return f"; it is off by the number of ranks, like {meant} was meant"
