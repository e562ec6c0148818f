"""A monitored run whose config can change between two steps."""

import itertools
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch

from probe.errors import ProbeError, warn
from probe.monitor import outputs, table
from probe.monitor.alerts import Alerts
from probe.monitor.anomalies import tag_of
from probe.monitor.config import MonitorConfig
from probe.monitor.frameworks import adapter_class
from probe.monitor.monitors import Monitor
from probe.monitor.step import StepState
from probe.monitor.table import STATISTICS, Figures, Metric
from probe.monitor.trainer import MonitoredRun, open_output
from probe.monitor.trainer_mon.config import TrainerMonConfig
from probe.monitor.trainer_mon.monitors import make_monitors

Metrics = dict[str, dict[str, torch.Tensor]]  # by tag, and then by statistic
NextConfig = Callable[[int], TrainerMonConfig | None]  # for the step that begins; None if nothing has changed


def new_step_state(model: Any, optimizer: Any, micro_batches: int, pipeline_group: Any) -> StepState:
    step_state = StepState()
    step_state.micro_batches = micro_batches
    step_state.adapter = adapter_class("pytorch")(model, optimizer, step_state.note_error)
    step_state.rank = step_state.adapter.rank()
    if pipeline_group is not None:
        ranks = torch.distributed.get_process_group_ranks(pipeline_group)
        step_state.adapter.pipeline = lambda: (ranks.index(step_state.rank), ranks)  # type: ignore[method-assign]
    return step_state


def folder_for(root: Path, rank: int, *, append: bool) -> Path:
    """Each run has its own: `root`, and then `run2` and so on inside it. Ranks agree on it without talking."""
    folders = itertools.chain([root], (root / f"run{number}" for number in itertools.count(2)))
    latest = root
    for folder in folders:
        if not outputs.rank_folder(folder, rank).is_dir():
            break
        latest = folder
    if not append and folder != root:
        warn(f"{root} holds an earlier run's files, so the monitor writes to {folder}.")
    return latest if append else folder


class ChangingRun(MonitoredRun):
    """Asks `next_config` before each step."""

    def __init__(
        self, config: TrainerMonConfig, step_state: StepState, folder: Path, first_step: int, next_config: NextConfig
    ) -> None:
        self._step_state, self._folder, self._next_config = step_state, folder, next_config
        run_config, monitors, output, alerts = self._parts_for(config)
        super().__init__(run_config, step_state, monitors, output, alerts, first_step)

    def _parts_for(
        self, config: TrainerMonConfig
    ) -> tuple[MonitorConfig, list[Monitor], outputs.Writer | None, Alerts]:
        run_config = config.for_run(self._folder)
        monitors, alerts = make_monitors(config, self._step_state), Alerts(run_config)
        return run_config, monitors, open_output(run_config, self._step_state, monitors, alerts, None), alerts

    def _begin_step(self, step: int) -> None:
        with self._adapter.guard():
            try:
                self._change_for(step)
            except ProbeError as error:  # an editor may be half way through writing the file
                warn(f"the monitor's config has changed, but its last good settings stay in force. {error}")
        super()._begin_step(step)

    def _change_for(self, step: int) -> None:
        if (config := self._next_config(step)) is None:
            return
        parts = self._parts_for(config)
        self._select(False)
        self._alerts.close()
        if self._output is not None:
            self._output.close()
        self._config, self._monitors, self._output, self._alerts = parts

    def restart_count(self) -> None:
        """Of the steps towards `collect_times`."""
        self._steps_recorded = 0

    def metrics(self, scope: str, ops: Collection[str]) -> Metrics:
        """Of the step so far."""
        step_state = self._step_state
        rows = [row for row in step_state.rows if row[0].scope == scope]
        if scope == "reduced" and not rows and step_state.is_open:  # they are read only just before the update
            rows = self._gradients_now()
        self._adapter.settle()
        metrics = {}
        for metric, micro_step, figures, scale in rows:
            *values, count = table.unpack(table.unscaled(figures, scale))
            if count:
                by_name = zip(STATISTICS, torch.tensor(values, dtype=torch.float64, device="cpu"), strict=True)
                metrics[self._tag(metric, micro_step)] = {name: value for name, value in by_name if name in ops}
        return metrics

    def _gradients_now(self) -> list[tuple[Metric, int, Figures, float]]:
        rows = self._step_state.rows
        before = len(rows)
        for monitor in self._monitors:
            if monitor.name == "weight_grad":
                with self._adapter.guard():
                    for optimizer in range(len(self._adapter.optimizers)):
                        monitor.before_clipping(optimizer)
        taken, rows[before:] = rows[before:], []
        return [(metric._replace(scope="reduced"), *rest) for metric, *rest in taken]  # type: ignore[misc]

    def _tag(self, metric: Metric, micro_step: int) -> str:
        """As mindstudio-probe spells it: "0:fc.input:1/rank0/actv" is of micro-batch 1."""
        name = metric.name if (metric.vpp_stage or 0) >= 0 else f"0:{metric.name}"
        if metric.monitor == "module":
            name = name.replace(".grad_input.", ".input.").replace(".grad_output.", ".output.")
            name = f"{name.removesuffix('.0')}:{micro_step}"
        return tag_of(metric._replace(name=name), self._step_state.rank)
