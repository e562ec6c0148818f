"""The figures of one tensor: `readings.STATISTICS`, then the number of elements.

A dump's summaries cover the finite elements and count the rest. A monitor's files have no column for Inf, so here
NaN and Inf spread to the statistics as they would in any framework.
"""

import math
import struct
from collections.abc import Iterable

import numpy as np

from probe.monitor.table import STATISTICS
from probe.records import Array
from probe.summary import host

Figures = bytes | bytearray  # packed, since a step keeps thousands. A device's are filled in later.
_WIDTH = len(STATISTICS) + 1

_PACKING = struct.Struct(f"{_WIDTH}d")
pack, unpack = _PACKING.pack, _PACKING.unpack
UNREAD = pack(*[math.nan] * len(STATISTICS), 0)  # with no elements, it makes no row


def stacked(many: Iterable[Figures]) -> Array:
    return np.frombuffer(bytearray().join(many)).reshape(-1, _WIDTH)


def measure(address: int, geometry: host.Geometry, count: int, eps: float) -> Figures:
    low, high, mean, norm, nans, infs, small = host.measure(address, geometry, eps)
    if nans or infs:
        values = geometry.view(address)
        low, high = (math.nan, math.nan) if nans else (np.min(values), np.max(values))
        return not_finite(float(low), float(high), nans, small / count, count)
    return pack(low, high, mean, norm, 0, small / count, count)


def not_finite(low: float, high: float, nans: int, zeros: float, count: float) -> Figures:
    """`low` and `high` take infinite elements into account."""
    if nans:
        return pack(math.nan, math.nan, math.nan, math.nan, nans, zeros, count)
    return pack(low, high, low + high, math.inf, 0, zeros, count)


def combined(parts: Iterable[Figures]) -> Figures:
    """Those of all the tensors laid end to end."""
    rows = stacked(parts)
    low, high, mean, norm, nans, zeros, count = rows[rows[:, -1] > 0].T
    if not len(count):
        return UNREAD
    shares = count / count.sum()
    with np.errstate(all="ignore"):
        whole_norm = math.nan if nans.any() else np.hypot.reduce(norm)
        whole_mean, whole_zeros = (mean * shares).sum(), (zeros * shares).sum()
        return pack(low.min(), high.max(), whole_mean, whole_norm, nans.sum(), whole_zeros, count.sum())


def unscaled(figures: Figures, scale: float) -> Figures:
    low, high, mean, norm, *counts = unpack(figures)
    return pack(low / scale, high / scale, mean / scale, norm / scale, *counts)
