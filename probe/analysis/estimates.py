"""Distances between tensors, estimated from their summaries: by their sketches, or by four statistics alone.

Sketches are linear, so the sum or difference of two sketches is the sketch of that of their tensors.
"""

from typing import NamedTuple

import numpy as np

from probe.analysis.dataflow import Dataflow
from probe.dtypes import FORMATS, MASK_FILL, has_finite_mask, roundoff
from probe.records import SKETCH_SIZE, Array

SKETCH_RESOLUTION = 1.5e-7  # relative: sketches are summed and stored in float32
LEAST_DIFFERENCE = SKETCH_RESOLUTION / 4  # what tensors whose bits differ are given, if their sketches do not differ
_LANES = 16  # a float32 sum of squares is off by up to one rounding for each term that a vector lane adds


def sketch_norms(sketches: Array) -> Array:
    """An estimate of the norm of each tensor, for sketches along the last axis."""
    wide = sketches.astype(np.float64, copy=False)
    return np.asarray(np.sqrt(np.einsum("...k,...k->...", wide, wide) / SKETCH_SIZE))


def sketch_norm(sketch: Array) -> float:
    return float(sketch_norms(sketch))


def sketch_distance(ours: np.void, theirs: np.void) -> float:
    """The distance between the tensors of two summaries, over the larger norm. NaN if one has no sketch."""
    larger = max(ours["sketched_norm"], theirs["sketched_norm"])
    return sketch_norm(ours["sketch"].astype(np.float64) - theirs["sketch"]) / float(larger or 1.0)


class Estimate(NamedTuple):
    """How far apart pairs of tensors are, going by max, min, mean and norm alone."""

    at_least: Array  # the norm of the difference; infinite if only one of the two has NaN or Inf
    shift: Array  # the largest relative change in a statistic: as a rule, about the relative distance or less


def from_statistics(target: Dataflow, golden: Dataflow, rows: Array, partners: Array) -> Estimate:
    """For tensors without a sketch. Two with equal statistics may still be far apart, so this is a lower bound.

    mindstudio-probe sums mean and norm on the device, and rounds them to the tensor's dtype. The difference that this
    explains is taken off first.
    """
    a, b = (flow.summaries[flow.summary_index[at]] for flow, at in ((target, rows), (golden, partners)))
    size = target.size[rows]
    unit = np.maximum(target.roundoff[rows], golden.roundoff[partners])
    tiny = np.maximum(_smallest(target)[rows], _smallest(golden)[partners])
    with np.errstate(all="ignore"):
        # A mask's fill differs by dtype, and drowns every statistic but the maximum.
        is_masked = _is_masked(a) & _is_masked(b)
        has_inf = (a["inf_count"] > 0) | (b["inf_count"] > 0)
        norm = np.fmax(a["sketched_norm"], b["sketched_norm"])
        highest, lowest = (np.fmax(np.abs(a[name]), np.abs(b[name])) for name in ("max", "min"))
        peak = np.where(is_masked, highest, np.fmax(highest, lowest))

        def gap(name: str, allowance: Array, unusable: Array) -> Array:
            return np.where(unusable, 0.0, np.fmax(np.abs(a[name] - b[name]) - allowance, 0.0))

        summing = np.where(unit > 0, roundoff("float32"), 0.0)
        extreme = np.maximum(gap("max", tiny, is_masked & (a["max"] <= MASK_FILL)), gap("min", tiny, is_masked))
        mean_allowance = 2 * unit * np.abs(a["mean"]) + 8 * summing * norm / np.sqrt(size) + tiny
        norm_allowance = (2 * unit + summing * (4 + size / _LANES)) * norm + tiny * np.sqrt(size)
        spoilt = is_masked | has_inf
        overall = np.maximum(gap("mean", mean_allowance, spoilt) * np.sqrt(size), gap("norm", norm_allowance, spoilt))
        shift = np.fmax(np.fmax(extreme / peak, overall / norm), 0.0)
    has_nan = a["nan_count"] > 0
    alike = (has_nan == (b["nan_count"] > 0)) & (has_nan | is_masked | ((a["inf_count"] > 0) == (b["inf_count"] > 0)))
    return Estimate(np.where(alike, np.maximum(extreme, overall), np.inf), np.where(alike, shift, np.inf))


def _is_masked(summaries: Array) -> Array:
    """Which hold a mask. Without a sketch, the extreme on the side of an infinity is NaN, which gives its sign."""
    return np.asarray(has_finite_mask(summaries) | ((summaries["inf_count"] > 0) & ~np.isnan(summaries["max"])))


def _smallest(flow: Dataflow) -> Array:
    return flow.per_row(lambda _, layout: FORMATS[layout.dtype].smallest if layout.dtype in FORMATS else 0.0)
