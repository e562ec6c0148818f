"""The vocabulary of monitoring: a metric is a tensor's place in the model, and a table holds a step's readings."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from probe.records import Array

STATISTICS = ("min", "max", "mean", "norm", "nans", "zeros")
MIN, MAX, MEAN, NORM, NANS, ZEROS = range(len(STATISTICS))

UNUSED, SKIPPED = "unused", "skipped"  # the scopes of rows that state a fact instead of describing a tensor
GRADIENT_SCOPES = frozenset({"backward", "unreduced", "comm", "unclipped", "reduced"})


class Metric(NamedTuple):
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
