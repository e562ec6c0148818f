"""The settings of a monitor, from a file, a dict or keywords. mindstudio-probe's files load as they are."""

import contextlib
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from probe.config.files import read_mapping
from probe.config.schema import (
    MAX_NUMBER,
    Numbers,
    Parser,
    as_flag,
    as_items,
    as_numbers,
    as_path,
    is_whole,
    one_of,
    wrong_value,
)
from probe.errors import ProbeError, suggest, warn
from probe.monitor.frameworks import framework_named
from probe.monitor.table import STATISTICS

Keys = Mapping[str, tuple[Parser, Any]]  # how each key is parsed, and its default


def whole(lowest: int) -> Parser:
    def parse(value: Any) -> int:
        number = int(value) if isinstance(value, str) and value.strip().isdecimal() else value
        if not is_whole(number) or number < lowest:
            raise wrong_value(f"a whole number from {lowest}", value)
        return int(number)

    return parse


def not_negative(value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and 0 <= float(value) < math.inf:
            return float(value)
    raise wrong_value("a number from 0", value)


def free(value: Any) -> Any:
    """For the options of users' own monitors and rules. YAML's scalars arrive as text."""
    with contextlib.suppress(ValueError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def block(value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise wrong_value("a block of keys and values", value)
    return dict(value)


def _ops(value: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(one_of(*STATISTICS), as_items(value)))) or _DEFAULT_OPS


def _format(value: Any) -> str:
    word = one_of("csv", "hdf5", "h5", "tensorboard")(value)
    return "hdf5" if word == "h5" else str(word)


def _debugger(value: Any) -> dict[Any, Any] | None:
    return dict(value) if isinstance(value, Mapping) else {} if as_flag(value) else None


_DEFAULT_OPS = STATISTICS[:5]
MONITOR_KEYS: Keys = {"enabled": (as_flag, False), "ops": (_ops, _DEFAULT_OPS), "eps": (not_negative, 1e-8)}
_ALERT_KEYS: Keys = {"rules": (as_items, []), "dump": (as_flag, True), "debugger": (_debugger, None)}
_KEYS: Keys = {
    "framework": (framework_named, "pytorch"),
    "output_dir": (as_path, None),
    "format": (_format, "csv"),
    "rank": (as_numbers, Numbers()),
    "start_step": (whole(0), 0),
    "stop_step": (whole(0), MAX_NUMBER),
    "step_interval": (whole(1), 1),
    "step_count_per_record": (whole(1), 1),
    "collect_times": (whole(0), MAX_NUMBER),
    "patch_optimizer_step": (as_flag, True),
    "async_write": (as_flag, False),
    "monitors": (block, {}),
    "alert": (block, {}),
}


@dataclass(frozen=True)
class Settings:
    """docs/monitor.md explains each key."""

    origin: str
    framework: str
    output_dir: Path
    format: str
    rank: Numbers
    start_step: int
    stop_step: int
    step_interval: int
    step_count_per_record: int
    collect_times: int
    patch_optimizer_step: bool
    monitors: dict[Any, Any]
    rules: list[Any]
    dump: bool
    debugger: dict[Any, Any] | None

    def selects(self, step: int) -> bool:
        return self.start_step <= step < self.stop_step and not (step - self.start_step) % self.step_interval

    def selects_any_from(self, step: int) -> bool:
        step = max(step, self.start_step)
        return self.selects(step + (self.start_step - step) % self.step_interval)


def load_settings(source: Any, **keywords: Any) -> Settings:
    """Keywords beat the source. None stands for "not given"."""
    if isinstance(source, Mapping):
        origin, given = "the monitor's config", dict(source)
    elif isinstance(source, str | os.PathLike):
        origin, given = str(source), read_mapping(Path(os.path.expanduser(source)))  # noqa: PTH111 - never raises
    else:
        raise ProbeError(f"The config must be the path of a JSON or YAML file, or a dict, not {type(source).__name__}.")
    values = parse(given | {key: value for key, value in keywords.items() if value is not None}, _KEYS, origin)
    values |= parse(values.pop("alert"), _ALERT_KEYS, f"the 'alert' block of {origin}")
    values["output_dir"] = values["output_dir"] or Path.cwd()
    if values.pop("async_write"):
        warn(f"'async_write' in {origin} has no effect: each step is on disk before the next begins.")
    if values["stop_step"] <= values["start_step"]:
        raise ProbeError(f"In {origin}, 'stop_step' must be greater than 'start_step': it is exclusive.")
    if values["debugger"] is not None and not values["rules"]:
        raise ProbeError(f"In {origin}, 'debugger' waits for a rule to fire, but there are no 'rules'. Add one.")
    return Settings(origin, **values)


def parse(given: Mapping[Any, Any], keys: Keys, where: str) -> dict[str, Any]:
    values = {key: default for key, (_, default) in keys.items()}
    for key, value in given.items():
        if key not in keys:
            raise ProbeError(f"Unknown key {key!r:.60} in {where}. {suggest(str(key), keys)}")
        try:
            values[key] = values[key] if value is None else keys[key][0](value)
        except ValueError as error:
            raise ProbeError(f"In {where}, {key!r} {error}") from None
    return values
