"""`AnomalyTurbulence`: a norm or a mean far above its own history."""

from collections.abc import Iterator

import numpy as np

from probe.monitor import config
from probe.monitor.rules import MASK_FILL, Rule, argument, is_mask
from probe.monitor.table import MAX, MEAN, MIN, NORM, STATISTICS, Metric, Table, occurrences
from probe.records import Array

_DECAY = 0.99
# A mean is a feature of its tensor, and no noise about zero, if it keeps its sign and is not tiny beside the elements.
_STEADY_SIGN, _STEADY_SIZE = 0.9, 0.1
# A gradient that is zero in theory, as that of a bias before a batch norm, is all rounding error. It is told by being
# this much smaller than the largest of its kind, even when it jumps.
_NEGLIGIBLE = 1e-4
_OF_GRADIENTS = ("unreduced", "unclipped", "reduced", "exp_avg", "exp_avg_sq")

_HISTORY = np.dtype([("count", "f8"), ("sums", "f8", 4)])  # of one series, with the decayed sums of `_sizes`


class AnomalyTurbulence(Rule):
    """Fires above `1 + threshold` times the moving average of the magnitude, once `warmup` steps are in it."""

    def __init__(self, threshold: float, warmup: int = 10) -> None:
        self.threshold = argument("threshold", config.not_negative, threshold)
        self.warmup = argument("warmup", config.whole(0), warmup)
        self._series: dict[tuple[Metric, int], int] = {}
        self._histories = np.zeros(0, _HISTORY)
        self._metrics: list[Metric] | None = None

    def _scan(self, table: Table, judged: Array) -> Iterator[tuple[int, str]]:
        if table.metrics != self._metrics:  # most steps have the rows of the one before
            self._lay_out(table.metrics)
        sizes, history = _sizes(table), self._histories[self._rows]
        # What is still all zeros, as behind a layer that starts at zero, has not begun its history.
        usable = judged & self._continuous & np.isfinite(sizes).all(1) & sizes.any(1)
        for row in np.flatnonzero(table.values[:, MIN] <= MASK_FILL).tolist():
            usable[row] &= not is_mask(table, row)
        with np.errstate(all="ignore"):
            averages = history["sums"] / (1 - _DECAY ** history["count"])[:, None]
            fires = self._is_above(sizes, averages) & (history["count"] >= self.warmup)[:, None]
            history["sums"] = _DECAY * history["sums"] + (1 - _DECAY) * sizes
            history["count"] += 1
        self._histories[self._rows[usable]] = history[usable]
        for row in np.flatnonzero(usable & fires.any(1)).tolist():
            which = int(fires[row].argmax())
            column, average = (NORM, MEAN)[which], averages[row, which]
            ratio = f"{sizes[row, which] / average:.3g}x" if average else "above"
            yield row, f"{STATISTICS[column]} is {table.values[row, column]:.4g}, {ratio} its average {average:.4g}"

    def _is_above(self, sizes: Array, averages: Array) -> Array:
        """A column for the norm, and one for the mean."""
        above: Array = sizes[:, :2] > averages[:, :2] * self._factors
        _, mean, signed_mean, peak = averages.T
        # Noise about zero never outgrows the elements. That of a tensor with few elements is a poor copy of its norm.
        keeps_sign, outgrows = np.abs(signed_mean) >= _STEADY_SIGN * mean, sizes[:, 1] > peak
        is_telling = np.where(mean >= _STEADY_SIZE * peak, keeps_sign, outgrows)
        above[:, 1] &= is_telling | (sizes[:, 1] > peak * self._factors[:, 0])
        for rows, share in self._kinds if above.any() else ():
            above[rows[sizes[rows, 0] < share * np.fmax.reduce(averages[rows, 0])]] = False
        return above

    def _lay_out(self, metrics: list[Metric]) -> None:
        self._metrics = metrics
        self._rows = np.array([self._series.setdefault(key, len(self._series)) for key in occurrences(metrics)], int)
        self._continuous = np.array([not metric.discrete for metric in metrics], bool)
        scopes = np.array([metric.scope for metric in metrics])
        powers = np.where(scopes == "exp_avg_sq", 2.0, 1.0)  # a second moment grows with the square of the gradients
        self._factors = (1 + self.threshold) ** powers[:, None]
        kinds = (np.flatnonzero(scopes == scope) for scope in _OF_GRADIENTS)
        self._kinds = [(rows, _NEGLIGIBLE ** powers[rows[0]]) for rows in kinds if len(rows)]
        new = np.zeros(len(self._series) - len(self._histories), _HISTORY)
        self._histories = np.concatenate([self._histories, new])


def _sizes(table: Table) -> Array:
    """The norm, the mean's magnitude, the mean, and the largest magnitude."""
    values = table.values if table.known is None else np.where(table.known, table.values, 0)
    peak = np.maximum(np.abs(values[:, MIN]), np.abs(values[:, MAX]))
    if table.known is not None:  # the norm is a bound on it
        peak = np.where(table.known[:, MIN] & table.known[:, MAX], peak, values[:, NORM])
    return np.stack([values[:, NORM], np.abs(values[:, MEAN]), values[:, MEAN], peak], 1)
