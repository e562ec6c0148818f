"""Rules say which readings are anomalies. They work alike on a live run and on its files."""

import importlib
import inspect
import math
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from probe.errors import ProbeError
from probe.monitor import settings
from probe.monitor.readings import (
    GRADIENT_SCOPES,
    MAX,
    MEAN,
    MIN,
    NANS,
    NORM,
    SKIPPED,
    STATISTICS,
    UNUSED,
    Metric,
    Reading,
    Table,
    occurrences,
)
from probe.records import Array

_R = TypeVar("_R", bound="type[Rule]")

_DECAY = 0.99
_MASK_FILL = -1e4  # the mildest value that is used to hide a position from a softmax
_LOWEST_HALF, _HUGE = -65504.0, 1e30  # `finfo.min` of float16, and a bound on that of every wider type
# The mean of a tensor centred on zero is noise. Its history counts as at least this share of the largest magnitude,
# which is about a fifth of the standard deviation of normally distributed elements.
_MEAN_FLOOR = 0.05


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
        self.threshold = math.inf if threshold is None else _argument("threshold", settings.not_negative, threshold)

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


class AnomalyTurbulence(Rule):
    """A norm or a mean above `1 + threshold` times the moving average of its magnitude."""

    def __init__(self, threshold: float, warmup: int = 10) -> None:
        self.threshold = _argument("threshold", settings.not_negative, threshold)
        self.warmup = _argument("warmup", settings.whole(0), warmup)
        self._series: dict[tuple[Metric, int], int] = {}
        self._counts = np.zeros(0)
        self._sums = np.zeros((0, 3))  # decayed, of the norm, the mean's magnitude and the largest magnitude
        self._metrics: list[Metric] | None = None

    def _scan(self, table: Table, judged: Array) -> Iterator[tuple[int, str]]:
        if table.metrics != self._metrics:
            self._lay_out(table.metrics)
        values, series = np.abs(table.values), self._rows
        sizes = np.stack([values[:, NORM], values[:, MEAN], np.maximum(values[:, MIN], values[:, MAX])], 1)
        if table.known is not None:
            known = table.known
            sizes[~np.stack([known[:, NORM], known[:, MEAN], known[:, MIN] & known[:, MAX]], 1)] = 0
            sizes[known[:, NORM] & ~(known[:, MIN] & known[:, MAX]), 1] = 0  # nothing says if this mean is noise
        counts, sums = self._counts[series], self._sums[series]
        # What is still all zeros, as behind a layer that starts at zero, has not begun its history.
        usable = judged & self._continuous & np.isfinite(sizes).all(1) & sizes.any(1)
        for row in np.flatnonzero(table.values[:, MIN] <= _MASK_FILL).tolist():
            usable[row] &= not is_mask(table, row)
        with np.errstate(all="ignore"):
            history = sums / (1 - _DECAY**counts)[:, None]
            history[:, 1] = np.maximum(history[:, 1], _MEAN_FLOOR * history[:, 2])
            above = sizes[:, :2] > history[:, :2] * self._factors
        self._sums[series[usable]] = (_DECAY * sums + (1 - _DECAY) * sizes)[usable]
        self._counts[series[usable]] += 1
        for row in np.flatnonzero(usable & (counts >= self.warmup) & above.any(1)).tolist():
            which = int(above[row].argmax())
            column, average = (NORM, MEAN)[which], history[row, which]
            ratio = f"{sizes[row, which] / average:.3g}x" if average else "above"
            yield row, f"{STATISTICS[column]} is {table.values[row, column]:.4g}, {ratio} its average {average:.4g}"

    def _lay_out(self, metrics: list[Metric]) -> None:
        """Most steps have the same rows as the one before."""
        self._metrics = metrics
        self._rows = np.array([self._series.setdefault(key, len(self._series)) for key in occurrences(metrics)], int)
        self._continuous = np.array([not metric.discrete for metric in metrics], bool)
        # A second moment grows with the square of the gradients.
        powers = [2 if metric.scope == "exp_avg_sq" else 1 for metric in metrics]
        self._factors = (1 + self.threshold) ** np.array(powers, float)[:, None]
        new = len(self._series) - len(self._counts)
        self._counts, self._sums = np.pad(self._counts, (0, new)), np.pad(self._sums, ((0, new), (0, 0)))


def is_mask(table: Table, row: int) -> bool:
    """Whether an activation is huge only where it hides positions from a softmax."""
    metric, low, high = table.metrics[row], table.values[row, MIN], table.values[row, MAX]
    if metric.scope != "forward" or not (low <= _MASK_FILL < high < -_MASK_FILL):
        return False
    if math.isinf(low):  # if it is no mask, it shows in the module's output
        return bool(high == 0 or ".input." in metric.name)
    return bool(high == 0 or low == _LOWEST_HALF or low < -_HUGE)


def judged_rows(table: Table) -> Array:
    """A loss scaler finds its scale by letting gradients overflow. At a scale of 1, it has run out of excuses."""
    excused = table.overflow_scale is not None and not table.overflow_scale <= 1
    ignored = {UNUSED, SKIPPED, *(GRADIENT_SCOPES if excused else ())}
    return np.array([metric.scope not in ignored for metric in table.metrics], bool)


def _argument(name: str, parse: Any, value: Any) -> Any:
    try:
        return parse(value)
    except ValueError as error:
        raise ValueError(f"{name!r} {error}") from None


_classes: dict[str, type[Rule]] = {"AnomalyNan": AnomalyNan, "AnomalyTurbulence": AnomalyTurbulence}


def register_rule(rule: _R) -> _R:
    """Let configs name a subclass of `Rule` by its class name. Works as a decorator."""
    if _classes.setdefault(_checked(rule).__name__, rule) is not rule:
        raise ProbeError(f"There is a rule named {rule.__name__} already. Rename the class.")
    return rule


def make_rule(entry: Any, where: str) -> Rule:
    if not isinstance(entry, Mapping) or not isinstance(entry.get("rule_name"), str):
        raise ProbeError(f'In {where}, each rule must be like {{"rule_name": "AnomalyNan", "args": {{}}}}.')
    parts = settings.parse(entry, {"rule_name": (str, None), "args": (settings.block, {})}, f"a rule of {where}")
    rule = _class_named(name := parts["rule_name"])
    try:
        return rule(**{key: settings.free(value) for key, value in parts["args"].items()})
    except TypeError as error:
        takes = ", ".join(inspect.signature(rule).parameters) or "none"
        raise ProbeError(f"In {where}, {name} has the wrong args: {error}. It takes: {takes}.") from None
    except ValueError as error:
        raise ProbeError(f"In {where}, the argument of {name} is wrong: {error}") from None


def _class_named(name: str) -> type[Rule]:
    module, _, attribute = name.rpartition(".")
    if name in _classes:
        return _classes[name]
    if not module:
        raise ProbeError(
            f"Unknown rule {name!r:.60}. Use one of: {', '.join(_classes)}; or the import path of a rule of your own."
        )
    try:
        return _checked(getattr(importlib.import_module(module), attribute))
    except (ImportError, AttributeError, TypeError) as error:
        raise ProbeError(f"Cannot import the rule {name!r:.60}: {error}. Check it, and PYTHONPATH.") from None


def _checked(rule: Any) -> type[Rule]:
    if not (isinstance(rule, type) and issubclass(rule, Rule)) or rule.check is Rule.check:
        raise ProbeError(f"A rule must be a subclass of probe.monitor.Rule with a check method, not {rule!r:.60}.")
    return rule
