"""A step's statistics: the figures of one tensor, the metric that says where it came from, and the table of them all.

A dump's summaries cover the finite elements and count the rest. A monitor's files have no column for Inf, so here
NaN and Inf spread to the statistics as they would in any framework.
"""

import functools
import math
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from probe.records import Array
from probe.summary import host

STATISTICS = ("min", "max", "mean", "norm", "nans", "zeros")
MIN, MAX, MEAN, NORM, NANS, ZEROS = range(len(STATISTICS))

UNUSED, SKIPPED = "unused", "skipped"  # the scopes of rows that state a fact instead of describing a tensor
GRADIENT_SCOPES = frozenset({"backward", "unreduced", "comm", "unclipped", "reduced"})


class Metric(NamedTuple):
    """A tensor's place in the model, the same in each step."""

    monitor: str
    name: str
    scope: str
    vpp_stage: int | None = -1  # None where it belongs to no model
    discrete: bool = False  # integers or booleans, such as tokens, whose size means nothing


class Reading(NamedTuple):
    """One tensor's statistics, as a rule sees them. One that a file lacks is None."""

    monitor: str
    name: str
    scope: str
    rank: int
    step: int
    min: float | None
    max: float | None
    mean: float | None
    norm: float | None
    nans: float | None
    zeros: float | None


@dataclass
class Table:
    """One rank's readings of one step, in the order in which they were taken."""

    rank: int
    step: int
    metrics: list[Metric]
    micro_steps: list[int]  # from 0; what describes a whole step has that of its last micro-batch
    values: Array  # a row for each reading, a column for each statistic
    known: Array | None = None  # which of the values were recorded, where not all were

    @functools.cached_property
    def overflow_scale(self) -> float | None:
        """The loss scale, if the step was skipped for an overflow. NaN if a file does not tell."""
        if not self.metrics or self.metrics[-1].scope != SKIPPED:
            return None
        return float(np.fmax.reduce(self.values[-1, :NANS]))

    def reading(self, row: int) -> Reading:
        metric, values = self.metrics[row], self.values[row].tolist()
        if self.known is not None:
            values = [value if known else None for value, known in zip(values, self.known[row], strict=True)]
        return Reading(metric.monitor, metric.name, metric.scope, self.rank, self.step, *values)


def occurrences(metrics: list[Metric]) -> Iterator[tuple[Metric, int]]:
    """Numbers each metric's readings from 0. A module that is called twice in a step gives two series."""
    counts: dict[Metric, int] = {}
    for metric in metrics:
        count = counts[metric] = counts.get(metric, -1) + 1
        yield metric, count


# One tensor's STATISTICS, then its number of elements. Packed, since a step keeps thousands.
Figures = bytes | bytearray  # a device's are filled in later
_WIDTH = len(STATISTICS) + 1

_PACKING = struct.Struct(f"{_WIDTH}d")
pack, unpack = _PACKING.pack, _PACKING.unpack
UNREAD = pack(*[math.nan] * len(STATISTICS), 0)  # with no elements, it makes no row


def stacked(many: Iterable[Figures]) -> Array:
    return np.frombuffer(bytearray().join(many)).reshape(-1, _WIDTH)


def measure(address: int, geometry: host.Geometry, count: int, eps: float) -> Figures:
    """The figures of a tensor in the host's memory."""
    low, high, mean, norm, nans, infs, small = host.measure(address, geometry, eps)
    if nans or infs:
        values = geometry.view(address)
        low, high = (math.nan, math.nan) if nans else (np.min(values), np.max(values))
        return not_finite(float(low), float(high), nans, small / count, count)
    return pack(low, high, mean, norm, 0, small / count, count)


def not_finite(low: float, high: float, nans: int, zeros: float, count: float) -> Figures:
    """The figures of a tensor with NaN or Inf. `low` and `high` take infinite elements into account."""
    if nans:
        return pack(math.nan, math.nan, math.nan, math.nan, nans, zeros, count)
    return pack(low, high, low + high, math.inf, 0, zeros, count)


def combined(parts: Iterable[Figures]) -> Figures:
    """The figures of all the tensors laid end to end."""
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
