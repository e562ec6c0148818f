"""How far pieces are from a whole, from their summaries: one alone, a sum of several, or many side by side."""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from probe.analysis import estimates
from probe.analysis.estimates import LEAST_DIFFERENCE, SKETCH_RESOLUTION
from probe.analysis.shard_cuts import Cuts, GoldenPart
from probe.records import Array


class Join(enum.IntEnum):
    """How a rank's piece is compared with the golden's whole tensor."""

    OWN = 0  # this rank's elements against the same elements of the golden
    SUM = 1  # the sum over the ranks that hold these elements: sketches are linear
    TOTALS = 2  # max, min, mean and norm over all ranks, which bound the error from below
    NONE = 3  # it could not be put together, and is not compared


class Fit(NamedTuple):
    """How far one rank's piece is from the golden, and how that was measured."""

    join: Join
    relative: float = math.nan  # the error
    stretch: float = 0.0  # the part of it that is a change of norm
    same_bits: bool = False
    cuts: Cuts = ()
    factor: float = 1.0  # turns the piece, or the sum, into the golden's values
    likely: float = 0.0  # for TOTALS, the error if it is noise; for SUM, its norm with the rounding of the terms
    is_unreduced: bool = False  # a partial sum that no DTensor keeps track of, so the program must reduce it
    is_exempt: bool = False  # its error is shown elsewhere, so it only serves to explain others

    @property
    def golden_part(self) -> GoldenPart:
        return GoldenPart(self.cuts, self.factor)

    @property
    def is_whole_copy(self) -> bool:
        return self.join is Join.OWN and not self.cuts and self.factor == 1


Fits = dict[int, Fit]  # by row of one rank


def fit_own(piece: np.void, whole: np.void, factor: float, *, same_dtype: bool) -> Fit:
    if piece["digest"] == whole["digest"] and factor == 1 and same_dtype:
        return Fit(Join.OWN, 0.0, same_bits=True)
    if _special_values(piece) != _special_values(whole):
        return Fit(Join.OWN, math.inf, factor=factor)
    ours, theirs = factor * float(piece["sketched_norm"]), float(whole["sketched_norm"])
    norm = max(ours, theirs, 1e-300)
    relative = estimates.sketch_norm(factor * piece["sketch"].astype(np.float64) - whole["sketch"]) / norm
    floor = LEAST_DIFFERENCE if ours or theirs else 0.0  # bits that differ are never no difference
    return Fit(Join.OWN, max(relative, floor), (ours - theirs) / norm, factor=factor)


def fit_sum(pieces: Array, whole: np.void, factor: float, roundoff: float) -> Fit:
    """The sum of the pieces against the whole. Where they cancel, the error is relative to the terms."""
    if any(map(any, map(_special_values, pieces))) != any(_special_values(whole)):
        return Fit(Join.SUM, math.inf, factor=factor)
    error = estimates.sketch_norm(factor * pieces["sketch"].sum(axis=0, dtype=np.float64) - whole["sketch"])
    terms = factor * float(np.linalg.norm(pieces["sketched_norm"]))
    relative = error / max(terms, float(whole["sketched_norm"]), 1e-300)
    if not roundoff and relative < 8 * SKETCH_RESOLUTION:  # integers add up exactly
        relative = 0.0
    return Fit(Join.SUM, relative, factor=factor, likely=error + terms * max(roundoff, SKETCH_RESOLUTION))


def fit_totals(pieces: Array, sizes: Sequence[int], whole: np.void, size: int, factor: float) -> Fit:
    """Max, min, mean and norm of all pieces against the whole's. The pieces may cover it several times over."""
    copies = sum(sizes) / size
    if [sum(counts) / copies for counts in zip(*map(_special_values, pieces), strict=True)] != list(
        _special_values(whole)
    ):
        return Fit(Join.TOTALS, math.inf, factor=factor, likely=math.inf)
    ours, theirs = factor * float(np.linalg.norm(pieces["sketched_norm"])) / math.sqrt(copies), whole["sketched_norm"]
    root = math.sqrt(size)
    # Each is the error seen from one direction: at most its norm, and for noise about 1 / root of it.
    views = [abs(ours - theirs)]
    if not any(_special_values(whole)):
        held = pieces[np.array(sizes) > 0]
        views.append(abs(factor * float(np.nan_to_num(pieces["mean"]) @ sizes) / sum(sizes) - whole["mean"]) * root)
        views += [abs(factor * held["max"].max() - whole["max"]), abs(factor * held["min"].min() - whole["min"])]
    norm = float(max(ours, theirs, 1e-300))
    bound, likely = float(max(views)) / norm, root * math.hypot(*views) / math.sqrt(len(views)) / norm
    return Fit(Join.TOTALS, bound, float(ours - theirs) / norm, factor=factor, likely=min(max(likely, bound), 2.0))


def _special_values(summary: np.void) -> tuple[int, int]:
    return int(summary["nan_count"]), int(summary["inf_count"] + summary["extreme_count"])
