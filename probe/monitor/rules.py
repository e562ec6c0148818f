"""Rules say which readings are anomalies. They work alike on a live run and on its files."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from probe.monitor import config
from probe.monitor.table import (
    GRADIENT_SCOPES,
    MAX,
    MIN,
    NANS,
    SKIPPED,
    STATISTICS,
    UNUSED,
    Reading,
    Table,
)
from probe.records import Array

MASK_FILL = -1e4  # the mildest value that is used to hide a position from a softmax
_LOWEST_HALF, _HUGE = -65504.0, 1e30  # `finfo.min` of float16, and a bound on that of every wider type


class Rule:
    """The base of all rules. The `args` of a rule in the config are the keywords of its `__init__`."""

    def check(self, reading: Reading) -> str | None:
        """Say what is wrong with a reading, or return None."""
        raise NotImplementedError

    def _scan(self, table: Table, judged: Array) -> Iterator[tuple[int, str]]:
        """Yields rows and what is wrong with them."""
        for row in np.flatnonzero(judged).tolist():
            if message := self.check(table.reading(row)):
                yield row, str(message)


class AnomalyNan(Rule):
    """NaN, Inf, or a magnitude above the threshold."""

    def __init__(self, threshold: float | None = None) -> None:
        self.threshold = math.inf if threshold is None else argument("threshold", config.not_negative, threshold)

    def _scan(self, table: Table, judged: Array) -> Iterator[tuple[int, str]]:
        sizes = np.abs(table.values[:, :NANS])
        wrong = ~np.isfinite(sizes) | (sizes > self.threshold)
        if table.known is not None:
            wrong &= table.known[:, :NANS]
        for row in np.flatnonzero((wrong.any(1) | (table.values[:, NANS] > 0)) & judged).tolist():
            values, column = table.values[row], int(np.where(wrong[row], np.nan_to_num(sizes[row]), -1).argmax())
            if values[NANS] > 0:
                yield row, f"{values[NANS]:,.0f} NaN element{'s' * int(values[NANS] > 1)}"
            elif is_mask(table, row):
                continue
            elif not math.isfinite(values[column]):
                yield row, f"{STATISTICS[column]} is {'NaN' if math.isnan(values[column]) else 'Inf'}"
            elif not table.metrics[row].discrete:
                yield row, f"{STATISTICS[column]} is {values[column]:.4g}, beyond the threshold {self.threshold:g}"


def is_mask(table: Table, row: int) -> bool:
    """Whether an activation is huge only where it hides positions from a softmax."""
    metric, low, high = table.metrics[row], table.values[row, MIN], table.values[row, MAX]
    if metric.scope != "forward" or not (low <= MASK_FILL < high < -MASK_FILL):
        return False
    if math.isinf(low):  # if it is no mask, it shows in the module's output
        return bool(high == 0 or ".input." in metric.name)
    return bool(high == 0 or low == _LOWEST_HALF or low < -_HUGE)


def judged_rows(table: Table) -> Array:
    """A loss scaler finds its scale by letting gradients overflow. At a scale of 1, it has run out of excuses."""
    excused = table.overflow_scale is not None and not table.overflow_scale <= 1
    ignored = {UNUSED, SKIPPED, *(GRADIENT_SCOPES if excused else ())}
    return np.array([metric.scope not in ignored for metric in table.metrics], bool)


def argument(name: str, parse: Any, value: Any) -> Any:
    try:
        return parse(value)
    except ValueError as error:
        raise ValueError(f"{name!r} {error}") from None
