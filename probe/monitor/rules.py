"""`Rule`, the two built-in rules, and the look-up of a rule by name.

A rule says which readings are anomalies. It works alike on a live run and on its files.
"""

import importlib
import inspect
import math
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from probe.config import schema
from probe.dtypes import FORMATS, MASK_FILL, NEARLY_INFINITE
from probe.errors import ProbeError
from probe.monitor.table import (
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
# A mean is a feature of its tensor, and no noise about zero, if it keeps its sign and is not tiny beside the elements.
_STEADY_SIGN, _STEADY_SIZE = 0.9, 0.1
# A gradient that is zero in theory, as that of a bias before a batch norm, is all rounding error. It is told by being
# this much smaller than the largest of its kind, even when it jumps.
_NEGLIGIBLE = 1e-4
_OF_GRADIENTS = ("unreduced", "unclipped", "reduced", "exp_avg", "exp_avg_sq")
_HISTORY = np.dtype([("count", "f8"), ("sums", "f8", 4)])  # of one series, with the decayed sums of `_sizes`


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
    """The rule that fires on NaN, Inf, or a magnitude above the threshold."""

    def __init__(self, threshold: float | None = None) -> None:
        self.threshold = math.inf if threshold is None else _argument("threshold", schema.as_non_negative, threshold)

    def _scan(self, table: Table, judged: Array) -> Iterator[tuple[int, str]]:
        sizes = np.abs(table.values[:, :NANS])
        wrong = ~np.isfinite(sizes) | (sizes > self.threshold)
        if table.known is not None:
            wrong &= table.known[:, :NANS]
        for row in np.flatnonzero((wrong.any(1) | (table.values[:, NANS] > 0)) & judged).tolist():
            values, column = table.values[row], int(np.where(wrong[row], np.nan_to_num(sizes[row]), -1).argmax())
            if values[NANS] > 0:
                yield row, f"{values[NANS]:,.0f} NaN element{'s' if values[NANS] > 1 else ''}"
            elif _is_mask(table, row):
                continue
            elif not math.isfinite(values[column]):
                yield row, f"{STATISTICS[column]} is {'NaN' if math.isnan(values[column]) else 'Inf'}"
            elif not table.metrics[row].discrete:
                yield row, f"{STATISTICS[column]} is {values[column]:.4g}, beyond the threshold {self.threshold:g}"


class AnomalyTurbulence(Rule):
    """The rule that fires on a norm or mean above `1 + threshold` times its moving average, after `warmup` steps."""

    def __init__(self, threshold: float, warmup: int = 10) -> None:
        self.threshold = _argument("threshold", schema.as_non_negative, threshold)
        self.warmup = _argument("warmup", schema.whole_from(0), warmup)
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
            usable[row] &= not _is_mask(table, row)
        with np.errstate(all="ignore"):
            averages = history["sums"] / (1 - _DECAY ** history["count"])[:, None]
            fires = self._is_above(sizes, averages) & (history["count"] >= self.warmup)[:, None]
            history["sums"] = _DECAY * history["sums"] + (1 - _DECAY) * sizes
            history["count"] += 1
        self._histories[self._rows[usable]] = history[usable]
        for row in np.flatnonzero(usable & fires.any(1)).tolist():
            which = int(fires[row].argmax())
            column, average = (NORM, MEAN)[which], averages[row, which]
            ratio = _times(sizes[row, which] / average) if average else "above"
            yield row, f"{STATISTICS[column]} is {table.values[row, column]:.4g}, {ratio} its average {average:.4g}"

    def _is_above(self, sizes: Array, averages: Array) -> Array:
        """A column for the norm, and one for the mean."""
        above: Array = sizes[:, :2] > averages[:, :2] * self._factors
        _, mean, signed_mean, peak = averages.T
        # Noise about zero never outgrows the elements. That of a tensor with few elements is a poor copy of its norm.
        keeps_sign, outgrows = np.abs(signed_mean) >= _STEADY_SIGN * mean, sizes[:, 1] > peak
        is_telling = np.where(mean >= _STEADY_SIZE * peak, keeps_sign, outgrows)
        above[:, 1] &= is_telling | (sizes[:, 1] > peak * self._factors[:, 0])
        if above.any():
            for rows, share in self._kinds:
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


def _times(ratio: float) -> str:
    return f"{ratio:,.0f}x" if 100 <= ratio < 1e7 else f"{ratio:.3g}x"


def _is_mask(table: Table, row: int) -> bool:
    """Whether an activation is huge only where it hides positions from a softmax."""
    metric, low, high = table.metrics[row], table.values[row, MIN], table.values[row, MAX]
    if metric.scope != "forward" or not (low <= MASK_FILL < high < -MASK_FILL):
        return False
    if math.isinf(low):  # if it is no mask, it shows in the module's output
        return bool(high == 0 or ".input." in metric.name)
    return bool(high == 0 or low == -FORMATS["float16"].largest or low < -NEARLY_INFINITE)  # `finfo.min`


def judged_rows(table: Table) -> Array:
    """Which rows the rules apply to."""
    ignored = {UNUSED, SKIPPED}
    # A loss scaler finds its scale by letting gradients overflow. At a scale of 1, that no longer explains them.
    if table.overflow_scale is not None and not table.overflow_scale <= 1:
        ignored |= GRADIENT_SCOPES
    return np.array([metric.scope not in ignored for metric in table.metrics], bool)


def _argument(name: str, parse: schema.Parser, value: Any) -> Any:
    try:
        return parse(value)
    except ValueError as error:
        raise ValueError(f"{name!r} {error}") from None


def _sizes(table: Table) -> Array:
    """The norm, the mean's magnitude, the mean, and the largest magnitude."""
    values = table.values if table.known is None else np.where(table.known, table.values, 0)
    peak = np.maximum(np.abs(values[:, MIN]), np.abs(values[:, MAX]))
    if table.known is not None:  # the norm is a bound on it
        peak = np.where(table.known[:, MIN] & table.known[:, MAX], peak, values[:, NORM])
    return np.stack([values[:, NORM], np.abs(values[:, MEAN]), values[:, MEAN], peak], 1)


_classes: dict[str, type[Rule]] = {"AnomalyNan": AnomalyNan, "AnomalyTurbulence": AnomalyTurbulence}


def register_rule(rule: _R) -> _R:
    """Let configs name a subclass of `Rule` by its class name. Works as a decorator."""
    if _classes.setdefault(_checked(rule).__name__, rule) is not rule:
        raise ProbeError(f"There is a rule named {rule.__name__} already. Rename the class.")
    return rule


def make_rule(entry: Any, where: str) -> Rule:
    if not isinstance(entry, Mapping) or not isinstance(entry.get("rule_name"), str):
        raise ProbeError(f'In {where}, each rule must be like {{"rule_name": "AnomalyNan", "args": {{}}}}.')
    parts = schema.parse_keys({"rule_name": str, "args": schema.as_block}, entry, f"a rule of {where}")
    rule = _class_named(name := parts["rule_name"])
    try:
        return rule(**{key: schema.as_any(value) for key, value in parts.get("args", {}).items()})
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
