"""Sketches are linear, so sums and differences of them stand for those of their tensors."""

import numpy as np

from probe.records import SKETCH_SIZE, Array


def norms(sketches: Array) -> Array:
    """An estimate of the norm of each tensor, for sketches along the last axis."""
    wide = sketches.astype(np.float64, copy=False)
    estimates: Array = np.sqrt(np.einsum("...k,...k->...", wide, wide) / SKETCH_SIZE)
    return estimates


def norm(sketch: Array) -> float:
    return float(norms(sketch))


def distance(ours: np.void, theirs: np.void) -> float:
    """Between the tensors of two summaries, over the larger norm. NaN if one has no sketch."""
    larger = max(ours["sketched_norm"], theirs["sketched_norm"])
    return norm(ours["sketch"].astype(np.float64) - theirs["sketch"]) / float(larger or 1.0)
