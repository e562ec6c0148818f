"""The figures of one tensor: `readings.STATISTICS`, then the number of elements.

A dump's summaries cover the finite elements and count the rest. A monitor's files have no column for Inf, so here
NaN and Inf spread to the statistics as they would in any framework.
"""

import math
from collections.abc import Sequence

import numpy as np

from probe.summary import host

Figures = Sequence[float]
WIDTH = 7
UNREAD: Figures = (math.nan,) * 6 + (0,)  # with no elements, it makes no row


def measure(address: int, geometry: host.Geometry, count: int, eps: float) -> Figures:
    low, high, mean, norm, nans, infs, small = host.measure(address, geometry, eps)
    if nans or infs:
        values = geometry.view(address)
        low, high = (math.nan, math.nan) if nans else (np.min(values), np.max(values))
        return not_finite(float(low), float(high), nans, small / count, count)
    return low, high, mean, norm, 0, small / count, count


def not_finite(low: float, high: float, nans: int, zeros: float, count: int) -> Figures:
    """`low` and `high` take infinite elements into account."""
    if nans:
        return math.nan, math.nan, math.nan, math.nan, nans, zeros, count
    return low, high, low + high, math.inf, 0, zeros, count


def combined(parts: Sequence[Figures]) -> Figures:
    """Those of all the tensors laid end to end."""
    rows = np.array([part for part in parts if part[-1]], np.float64)
    if not len(rows):
        return UNREAD
    low, high, mean, norm, nans, zeros, count = rows.T
    shares = count / count.sum()
    with np.errstate(all="ignore"):
        whole_norm = math.nan if nans.any() else np.hypot.reduce(norm)
        return low.min(), high.max(), (mean * shares).sum(), whole_norm, nans.sum(), (zeros * shares).sum(), count.sum()


def unscaled(figures: Figures, scale: float) -> Figures:
    low, high, mean, norm, *counts = figures
    return low / scale, high / scale, mean / scale, norm / scale, *counts
