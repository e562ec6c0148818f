"""The config of a monitor, from a file, a dict or keywords. mindstudio-probe's files load as they are."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from probe.config import schema
from probe.config.files import read_config
from probe.config.schema import MAX_NUMBER, Numbers, as_flag, setting, whole_from
from probe.errors import ProbeError, warn
from probe.monitor.frameworks import framework_named


def _format(value: Any) -> str:
    word = schema.one_of("csv", "hdf5", "h5", "tensorboard")(value)
    return "hdf5" if word == "h5" else str(word)


def _debugger(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return dict(value)
    return {} if as_flag(value) else None


@dataclass(frozen=True)
class AlertConfig:
    """The keys of the `alert` block."""

    rules: list[Any] = setting(list, schema.as_items)
    dump: bool = setting(True, as_flag)
    debugger: dict[Any, Any] | None = setting(None, _debugger)


@dataclass(frozen=True)
class MonitorConfig:
    """The keys of a monitor, which docs/monitor.md explains."""

    origin: str  # no key: what errors call this config
    framework: str = setting("pytorch", framework_named)
    output_dir: Path = setting(Path.cwd, schema.as_path)
    format: str = setting("csv", _format)
    rank: Numbers = setting(Numbers, schema.as_numbers)
    start_step: int = setting(0, whole_from(0))
    stop_step: int = setting(MAX_NUMBER, whole_from(0))
    step_interval: int = setting(1, whole_from(1))
    step_count_per_record: int = setting(1, whole_from(1))
    collect_times: int = setting(MAX_NUMBER, whole_from(0))
    patch_optimizer_step: bool = setting(True, as_flag)
    async_write: bool = setting(False, as_flag)
    monitors: dict[Any, Any] = setting(dict, schema.as_block)
    alert: AlertConfig = setting(AlertConfig, schema.as_block)

    def selects(self, step: int) -> bool:
        return self.start_step <= step < self.stop_step and not (step - self.start_step) % self.step_interval

    def selects_any_from(self, step: int) -> bool:
        step = max(step, self.start_step)
        return self.selects(step + (self.start_step - step) % self.step_interval)


def load_monitor_config(source: Any, **keywords: Any) -> MonitorConfig:
    """Keywords beat the source. None stands for "not given"."""
    origin, given = read_config(source, "the monitor's config")
    overrides = {key: value for key, value in keywords.items() if value is not None}
    values = schema.parse_keys(schema.parsers_of(MonitorConfig), {**given, **overrides}, origin)
    values["alert"] = schema.fill(AlertConfig, values.get("alert", {}), f"the 'alert' block of {origin}")
    config = MonitorConfig(origin, **values)
    if config.async_write:
        warn(f"'async_write' in {origin} has no effect: each step is on disk before the next begins.")
    if config.stop_step <= config.start_step:
        raise ProbeError(f"In {origin}, 'stop_step' must be greater than 'start_step': it is exclusive.")
    if config.alert.debugger is not None and not config.alert.rules:
        raise ProbeError(f"In {origin}, 'debugger' waits for a rule to fire, but there are no 'rules'. Add one.")
    return config
