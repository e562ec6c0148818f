"""`TrainerMon`: mindstudio-probe's first monitor, with its calls and its config, on top of ours."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from probe.config.recording import stamp_of
from probe.config.schema import as_path, parse_value, whole_from
from probe.errors import ProbeError, warn
from probe.monitor.trainer_mon.config import TrainerMonConfig, as_ops, load_config

if TYPE_CHECKING:
    from probe.monitor.trainer_mon.run import ChangingRun, Metrics


class TrainerMon:
    """Takes statistics of a whole training run, from `set_monitor()` on.

    A `main_grad` is used wherever there is one, and the kind of optimizer is found, whatever `params_have_main_grad`
    and `opt_ty` say. `process_group` is this rank's pipeline, by which anomalies are put in order.
    """

    def __init__(
        self,
        config_file_path: "str | os.PathLike[str] | Mapping[str, Any]",
        process_group: Any = None,
        params_have_main_grad: bool = True,
        opt_ty: Any = None,
    ) -> None:
        self._followed: Path | None = None
        if os.environ.get("DYNAMIC_MONITOR", "").lower() == "true" and isinstance(config_file_path, str | os.PathLike):
            self._followed = as_path(config_file_path)
        self._stamp = None if self._followed is None else stamp_of(self._followed)
        self._config = load_config(config_file_path)
        self._root = as_path(os.environ.get("MONITOR_OUTPUT_DIR", "").strip() or "monitor_output")
        self._pipeline_group, self._optimizer = process_group, None
        self._run: ChangingRun | None = None
        self._has_changed = False
        if not self._config.monitors() and self._followed is None:
            warn(f'{self._config.origin} switches nothing on. Add, for example, "wg_distribution": true.')

    def set_monitor(
        self,
        model: Any,
        optimizer: Any,
        grad_acc_steps: int = 1,
        tp_group: Any = None,
        dp_group: Any = None,
        start_iteration: int = 0,
    ) -> None:
        """Begin to watch. Every rank writes its own gradients, also those that are the same across the two groups."""
        from probe.monitor.trainer_mon import run

        if self._run is not None:
            raise ProbeError("set_monitor() has been called already. Make a TrainerMon for each model.")
        if model is None or optimizer is None:
            raise ProbeError("set_monitor() needs the model and its optimizer, whose updates end the steps.")
        first_step = parse_value("start_iteration", whole_from(0), start_iteration)
        micro_batches = parse_value("grad_acc_steps", whole_from(1), grad_acc_steps)
        step_state = run.new_step_state(model, optimizer, micro_batches, self._pipeline_group)
        folder = run.folder_for(self._root, step_state.rank, append=bool(self._config.append_output))
        self._config, self._has_changed = self._starting_at(self._config, first_step), False
        self._run = run.ChangingRun(self._config, step_state, folder, first_step, self._next_config)

    def monitor_gnorm_with_ad(
        self,
        model: Any,
        optimizer: Any = None,
        grad_acc_steps: int = 1,
        tp_group: Any = None,
        dp_group: Any = None,
        start_iteration: int = 0,
    ) -> None:
        """The older name of `set_monitor`. The optimizer may have been given to `set_wrapped_optimizer`."""
        optimizer = self._optimizer if optimizer is None else optimizer
        self.set_monitor(model, optimizer, grad_acc_steps, tp_group, dp_group, start_iteration)

    def set_wrapped_optimizer(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    @property
    def ops(self) -> list[str]:
        """The statistics that are written. A change applies from the next step."""
        return list(self._config.ops)

    @ops.setter
    def ops(self, names: Any) -> None:
        self._change(ops=as_ops(names))

    def reload_xy(self, xy_distribution: bool = False) -> None:
        """Switch the statistics of activations on or off, from the next step."""
        self._change(xy_distribution=bool(xy_distribution))

    def generate_wgrad_metrics(self, post_grad_dict: Any = None) -> "tuple[Metrics, Metrics]":
        """The statistics of this step's gradients: as they are now, and as this rank's backward passes made them."""
        return self._metrics("reduced"), self._metrics("unreduced")

    def generate_xy_metrics(self) -> "tuple[Metrics, Metrics]":
        """The statistics of this step's activations so far, and of their gradients."""
        return self._metrics("forward"), self._metrics("backward")

    def stop(self) -> None:
        """Write the step in flight, and remove every hook. It also happens at exit."""
        if self._run is not None:
            self._run.close()
            self._run = None

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"precision-probe's TrainerMon has no {name}. To take statistics of a tensor of your own, use "
            "PrecisionDebugger.save() or a subclass of probe.monitor.Monitor; see docs/migration.md."
        )

    def _metrics(self, scope: str) -> "Metrics":
        return {} if self._run is None else self._run.metrics(scope, self._config.ops)

    def _change(self, **changes: Any) -> None:
        changed = dataclasses.replace(self._config, **changes)
        self._has_changed |= changed != self._config
        self._config = changed

    def _starting_at(self, config: TrainerMonConfig, step: int) -> TrainerMonConfig:
        """A file that is followed applies at once, and only while it has `dynamic_on`."""
        if self._followed is None:
            return config
        return dataclasses.replace(
            config, start_step=step, collect_times=config.collect_times if config.dynamic_on else 0
        )

    def _next_config(self, step: int) -> TrainerMonConfig | None:
        if self._run is None:
            return None
        if self._followed is not None and (stamp := stamp_of(self._followed)) != self._stamp:
            self._stamp = stamp
            self._config, self._has_changed = self._starting_at(load_config(self._followed), step), True
            self._run.restart_count()
        has_changed, self._has_changed = self._has_changed, False
        return self._config if has_changed else None
