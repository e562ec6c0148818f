"""The config of `TrainerMon`, and what it means in terms of the monitor's own."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from probe.config import schema
from probe.config.files import read_config
from probe.config.schema import MAX_NUMBER, Numbers, as_block, as_flag, as_texts, setting, whole_from
from probe.errors import ProbeError, warn
from probe.monitor.config import AlertConfig, MonitorConfig
from probe.monitor.table import STATISTICS

_REFUSED = {
    "mg_distribution": "Use mg_direction for the direction of the momentum, or mv_distribution for its size.",
    "print_struct": "Record one step with `msprobe dump --level L0 --step 0`, and `msprobe show` prints the tree.",
    "stack_info": "Record one step with `msprobe dump --level L0 --step 0`, in which every module has its stack.",
}


def _ops(value: Any) -> tuple[str, ...]:
    """mindstudio-probe passes over a statistic that it does not know, so its users' files may have one."""
    names = as_texts(value)
    for name in sorted(set(names) - {*STATISTICS}):
        warn(f"the monitor has no statistic {name!r:.60}, and leaves it out. It has {', '.join(STATISTICS)}.")
    return tuple(name for name in dict.fromkeys(names) if name in STATISTICS) or ("norm",)


def _l2_targets(value: Any) -> dict[str, tuple[str, ...]]:
    return schema.parse_keys(dict.fromkeys(("attention_hook", "linear_hook"), as_texts), as_block(value), "l2_targets")


def _axes(value: Any) -> str:
    return str(schema.one_of("s,b,h,d", "b,s,h,d")(str(value).replace(" ", "")))


@dataclass(frozen=True)
class TrainerMonConfig:
    """The keys, which docs/migration.md explains."""

    origin: str  # no key: what errors call this config
    targets: tuple[str, ...] = setting((), lambda value: tuple(map(str, as_block(value))))
    xy_distribution: bool = setting(False, as_flag)
    all_xy: bool = setting(False, as_flag)
    forward_only: bool = setting(False, as_flag)
    backward_only: bool = setting(False, as_flag)
    wg_distribution: bool = setting(False, as_flag)
    monitor_mbs_grad: bool = setting(False, as_flag)
    mv_distribution: bool = setting(False, as_flag)
    param_distribution: bool = setting(False, as_flag)
    ur_distribution: bool = setting(False, as_flag)
    mg_direction: bool = setting(False, as_flag)
    cc_distribution: dict[Any, Any] = setting(dict, as_block)
    recording_l2_features: bool = setting(False, as_flag)
    l2_targets: dict[str, tuple[str, ...]] = setting(dict, _l2_targets)
    sa_order: str = setting("s,b,h,d", _axes)
    ops: tuple[str, ...] = setting(("norm",), _ops)
    eps: float = setting(1e-8, schema.as_non_negative)
    module_ranks: Numbers = setting(Numbers, schema.as_numbers)
    start_step: int = setting(0, whole_from(0))
    step_interval: int = setting(1, whole_from(1))
    collect_times: int = setting(MAX_NUMBER, whole_from(0))
    dynamic_on: bool = setting(False, as_flag)
    alert: dict[Any, Any] = setting(dict, as_block)
    format: str = setting("csv", schema.one_of("csv", "tensorboard", "api", "hdf5"))
    step_count_per_record: int = setting(1, whole_from(1))
    append_output: tuple[str, ...] = setting((), as_texts)
    ndigits: int = setting(6, whole_from(0))  # the files have every digit
    squash_name: bool = setting(False, as_flag)
    mg_distribution: bool = setting(False, as_flag)
    print_struct: bool = setting(False, as_flag)
    stack_info: bool = setting(False, as_flag)

    def monitors(self) -> dict[str, dict[str, Any]]:
        """Those that are switched on, with their options."""
        common, one_figure = {"ops": self.ops, "eps": self.eps}, {"ops": ("mean",)}
        features = self.l2_targets if self.recording_l2_features else {}
        collectives = {key: value for key, value in self.cc_distribution.items() if key != "enable"}
        if "cc_codeline" in collectives:  # written as patterns there, as in "train.py\[23\]"
            lines = schema.parse_value(f"In {self.origin}, 'cc_codeline'", as_texts, collectives["cc_codeline"])
            collectives["cc_codeline"] = [line.replace("\\", "") for line in lines]
        enable = schema.parse_value(f"In {self.origin}, 'enable'", as_flag, self.cc_distribution.get("enable", False))
        monitors: dict[str, tuple[Any, dict[str, Any]]] = {
            "module": (self.xy_distribution, common),
            "weight_grad": (self.wg_distribution, common | {"monitor_mbs_grad": self.monitor_mbs_grad}),
            "optimizer": (self.mv_distribution, common),
            "param": (self.param_distribution, common),
            "cc": (enable, common | collectives),
            "update_ratio": (self.ur_distribution, common),
            "mg_direction": (self.mg_direction, one_figure),
            "linear_hook": ("linear_hook" in features, one_figure),
            "attention_hook": (features.get("attention_hook"), one_figure),
        }
        return {name: options for name, (is_on, options) in monitors.items() if is_on}

    def for_run(self, folder: Path) -> MonitorConfig:
        return MonitorConfig(
            self.origin,
            output_dir=folder,
            format="csv" if self.format == "api" else self.format,
            rank=self.module_ranks,
            start_step=self.start_step,
            step_interval=self.step_interval,
            step_count_per_record=self.step_count_per_record,
            collect_times=self.collect_times,
            alert=schema.fill(AlertConfig, self.alert, f"the 'alert' block of {self.origin}"),
        )


def load_config(source: Any) -> TrainerMonConfig:
    origin, given = read_config(source, "the config of TrainerMon")
    if "monitors" in given:
        raise ProbeError(f"{origin} has 'monitors', so it is a config of TrainerMonitorV2. Give it to that class.")
    config = TrainerMonConfig(origin, **schema.parse_keys(schema.parsers_of(TrainerMonConfig), given, origin))
    for key, instead in _REFUSED.items():
        if getattr(config, key):
            raise ProbeError(f"In {origin}, {key!r} is not offered. {instead}")
    if config.xy_distribution and config.forward_only and config.backward_only:
        warn(f"{origin} has both forward_only and backward_only, so no activation is recorded. Remove one.")
    if config.squash_name:
        warn(f"'squash_name' in {origin} has no effect: names are written in full.")
    return config


def as_ops(value: Any) -> tuple[str, ...]:
    return tuple(schema.parse_value("ops", _ops, value))
