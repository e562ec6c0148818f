"""`TrainerMonitorV2`: which steps are recorded, and where one ends."""

import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from probe import shutdown
from probe.config.schema import as_non_negative, parse_value, whole_from
from probe.errors import ProbeError, warn
from probe.monitor import outputs
from probe.monitor.alerts import Alerts
from probe.monitor.config import MonitorConfig, load_monitor_config
from probe.monitor.frameworks import Delivered, adapter_class
from probe.monitor.monitors import Monitor, MonitorFactory
from probe.monitor.outputs import Writer
from probe.monitor.runs import RunStart
from probe.monitor.step import StepState

_running: list["MonitoredRun"] = []
_offsets: dict[Path, int] = {}  # `RunStart.offset`, for each rank's folder that this process has written to


class TrainerMonitorV2:
    """Takes statistics of a whole training run, between `start()` and `stop()`.

    `config_path` is a JSON or YAML file, or a dict. `fr` is the framework. Any top-level key of the config may also
    be given as a keyword, and then beats the file.
    """

    def __init__(
        self, config_path: "str | os.PathLike[str] | Mapping[str, Any]", fr: str | None = None, **keys: Any
    ) -> None:
        self._config = load_monitor_config(config_path, **{"framework": fr} | keys)
        self._options = _enabled_monitors(self._config)
        self._adapter_class = adapter_class(self._config.framework)
        outputs.writer_class(self._config.format)  # refuses now a format whose package is missing
        self._alerts = Alerts(self._config)
        self._run: MonitoredRun | None = None
        self._step: int | None = None  # None: 0, unless the folder holds an earlier run
        self._has_stopped = False

    def start(
        self,
        model: Any = None,
        optimizer: Any = None,
        grad_acc_steps: int | None = None,
        *,
        micro_batch_number: int | None = None,
        pp_stage: int | None = None,
    ) -> "TrainerMonitorV2":
        """Begin to watch. A list of models is a rank's virtual pipeline stages; `optimizer` may be a list too."""
        if self._run is not None:
            if self._run.watches(model, optimizer):  # as from inside the loop
                return self
            raise ProbeError("The monitor is running already, on another model or optimizer. Call stop() first.")
        step_state = StepState()
        for name, count in {"grad_acc_steps": grad_acc_steps, "micro_batch_number": micro_batch_number}.items():
            if count is not None:
                step_state.micro_batches = parse_value(name, whole_from(1), count)
        pp_stage = None if pp_stage is None else parse_value("pp_stage", whole_from(0), pp_stage)
        step_state.adapter = self._adapter_class(model, optimizer, step_state.note_error)
        step_state.rank = step_state.adapter.rank()
        framework = self._config.framework
        monitors = [MonitorFactory.get(framework, name)(name, own, step_state) for name, own in self._options.items()]
        output = open_output(self._config, step_state, monitors, self._alerts, pp_stage)
        self._run = MonitoredRun(
            self._config, step_state, monitors, output, self._alerts, self._step, is_restart=self._has_stopped
        )
        return self

    def step(self, from_optimizer: bool = False, *, skipped: bool = False) -> None:
        """End a step, unless the optimizer does. `skipped` marks an update that a loss scaler of your own left out.

        `from_optimizer` is mindstudio-probe's. The monitor knows by itself whether the optimizer ends its steps.
        """
        if self._run is not None:
            self._run.step(skipped)
        elif not self._has_stopped:  # a loop may well outlast its monitor
            raise ProbeError("The monitor is not running. Call start() before step().")

    def stop(self) -> None:
        """Write the step in flight, close the files, and remove every hook. Safe to repeat."""
        run, self._run = self._run, None
        if run is not None:
            self._step, self._has_stopped = run.close(), True

    def set_init_step(self, step: int) -> None:
        """Number the current step, as a resumed run needs to. It also ends a `pause()`."""
        self._step = parse_value("The step", whole_from(0), step)
        if self._run is not None:
            self._run.renumber(self._step)

    def pause(self) -> None:
        """Take no readings until `set_init_step()` or the end of this step."""
        if self._run is not None:
            self._run.pause()

    def before_clipping(self, optimizer: Any = None) -> None:
        """Call it just before clipping, to record the gradients of one optimizer, or of all, as `unclipped`."""
        if self._run is not None:
            self._run.before_clipping(optimizer)

    def set_loss_scale(self, scale: float) -> None:
        """Declare a scale that no `GradScaler` applies, and that is divided out again before the optimizer steps."""
        if self._run is None and not self._has_stopped:
            raise ProbeError("The monitor is not running. Call start() before set_loss_scale().")
        if not 0 < (scale := parse_value("The loss scale", as_non_negative, scale)) < math.inf:
            raise ProbeError("The loss scale must be greater than 0.")
        if self._run is not None:
            self._run.set_loss_scale(scale)

    def __enter__(self) -> "TrainerMonitorV2":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class MonitoredRun:
    """A monitor from `start()` to `stop()`: follows the optimizer as a `Progress`, and hands each step's table on.

    `output` is None on a rank that is not monitored. A monitor that is started again goes on with its run.
    """

    def __init__(
        self,
        config: MonitorConfig,
        step_state: StepState,
        monitors: list[Monitor],
        output: Writer | None,
        alerts: Alerts,
        first_step: int | None,
        *,
        is_restart: bool = False,
    ) -> None:
        self._config, self._step_state, self._adapter = config, step_state, step_state.adapter
        self._monitors, self._output, self._alerts = monitors, output, alerts
        self._follows_optimizer = config.patch_optimizer_step and bool(self._adapter.optimizers)
        self._steps_ended = self._steps_recorded = 0
        self._is_selected = self._optimizer_has_scale = False
        self._numbering_note: str | None = None  # held back for a step, in which the program may give the number
        self._is_start_noted = is_restart
        self._earlier_end = 0 if output is None or is_restart else outputs.next_step(output)
        self._counts_on_from_files = False
        if first_step is None:
            first_step = self._first_step()
        self._stop_listening = self._adapter.watch_progress(self)
        if self._follows_optimizer:
            self._count_update, self._stop_counting = self._adapter.watch_iterations(self._next_step)
        self._begin_step(first_step)
        _running.append(self)
        shutdown.at_exit(_close_all)

    # ---- what the adapter hears ----

    def scale_changed(self, read_scale: Callable[[], float]) -> None:
        self._step_state.unscaled.clear()
        if self._is_selected:
            self._step_state.scale = read_scale()

    def gradients_unscaled(self, optimizer: int) -> None:
        self._step_state.unscaled.add(optimizer)

    def clipping_began(self, optimizer: int) -> None:
        self._notify("before_clipping", optimizer)

    def update_began(self, optimizer: int) -> None:
        self._notify("before_update", optimizer)

    def gradients_delivered(self, optimizer: int, gradients: Delivered) -> None:
        self._notify("_gradients_delivered", gradients)

    def update_ended(self, optimizer: int, *, skipped: bool) -> None:
        self._step_state.skipped |= skipped
        if not skipped:
            self._notify("after_update", optimizer)
        if self._follows_optimizer:
            self._count_update(optimizer)

    # ---- what the program says ----

    def watches(self, model: Any, optimizer: Any) -> bool:
        return bool(self._adapter.model == model and self._adapter.optimizer == optimizer)

    def step(self, skipped: bool) -> None:
        if self._follows_optimizer and not skipped:
            self._step_state.say(
                "the optimizer ends the monitor's steps, so step() does nothing. "
                "To end them yourself, set patch_optimizer_step to false."
            )
            return
        self._step_state.skipped |= skipped
        if not self._adapter.optimizers:
            self._notify("before_update", None)
            if not self._step_state.skipped:
                self._notify("after_update", None)
        self._next_step()

    def renumber(self, step: int) -> None:
        self._numbering_note, self._counts_on_from_files = None, False
        if step != self._step_state.step and self._step_state.rows:
            self._write_step()
        self._begin_step(step)

    def pause(self) -> None:
        self._step_state.is_open = False
        self._alerts.dumper.pause()

    def before_clipping(self, optimizer: Any) -> None:
        if not self._adapter.optimizers:
            self._notify("before_clipping", None)
        for index in self._adapter.indices_of(optimizer):
            if not self._adapter.clips_in_step(index):  # Accelerate says so only after DeepSpeed's step
                self.clipping_began(index)

    def set_loss_scale(self, scale: float) -> None:
        if self._optimizer_has_scale:
            return
        self._step_state.scale = scale
        self._step_state.unscaled.update(range(len(self._adapter.optimizers)))

    def close(self) -> int:
        """Returns the number of the next step."""
        if self not in _running:
            return self._step_state.step
        _running.remove(self)
        in_flight = bool(self._step_state.rows)  # collectives after the last step do not make another
        if in_flight:
            self._write_step()
        self._select(False)
        self._stop_listening()
        if self._follows_optimizer:
            self._stop_counting()
        self._adapter.close()
        self._alerts.close()
        if self._output is not None:
            with self._adapter.guard():
                self._output.close()
            if reason := self._why_empty():
                warn(f"the monitor recorded no whole step on rank {self._step_state.rank}: {reason}.")
        return self._step_state.step + 1 if in_flight else self._step_state.step

    def disown(self) -> None:
        """In a forked child, which inherits the hooks and the open files, but is not the run."""
        self._step_state.is_open = False
        output, self._output = self._output, None
        if output is not None:
            output.disown()

    # ---- steps ----

    def _first_step(self) -> int:
        """A run that continues earlier files has resumed from a checkpoint, which may be older than their end."""
        config, after_files = self._config, self._earlier_end
        if not after_files:
            return 0
        if self._follows_optimizer and (step := self._adapter.updates_made()):
            reason = "the optimizer's count of updates"
        elif config.selects_any_from(after_files):
            step, reason = after_files, "where they end"
            self._counts_on_from_files = True
        else:
            step, reason = 0, "since they reach stop_step"
        self._numbering_note = (
            f"{config.output_dir} holds an earlier run's files, and the monitor adds to them from step {step}, "
            f"{reason}. For another number, call set_init_step(); for a new run, change output_dir."
        )
        return step

    def _next_step(self) -> None:
        if self._numbering_note is not None:
            warn(self._numbering_note)
            self._numbering_note = None
        self._write_step()
        self._steps_ended += 1
        self._begin_step(self._step_state.step + 1)

    def _note_start(self, folder: Path) -> None:
        """Called as the first step ends, since until then the program may give it another number."""
        first_step, key = self._step_state.step, folder.absolute()
        if not self._earlier_end or not self._counts_on_from_files:
            _offsets[key] = 0
        offset = _offsets.setdefault(key, first_step)  # after its own earlier monitor, a program counts on too
        if self._earlier_end:
            try:
                RunStart(first_step, self._earlier_end, offset).append_to(folder)
            except OSError as error:
                self._step_state.say(f"cannot note in {folder} where this run begins ({error}).")

    def _write_step(self) -> None:
        step_state, table = self._step_state, None
        if not self._is_start_noted and self._output is not None:
            self._is_start_noted = True
            with self._adapter.guard():
                self._note_start(self._output.folder)
        if self._is_selected:
            self._steps_recorded += 1
            step_state.is_open = True
            self._notify("end_step")
            with self._adapter.guard():
                self._adapter.settle()
                table = step_state.take_table()
        self._adapter.end_step()
        step_state.skipped = False
        if table is None or self._output is None:
            return
        with self._adapter.guard():
            self._alerts.review(table)
        with self._adapter.guard():
            try:
                self._output.write(table)
            except OSError as error:
                step_state.say(f"cannot write step {table.step} ({error}), and will keep trying.", key="write")

    def _begin_step(self, step: int) -> None:
        self._step_state.step = step
        has_room = self._output is not None and self._steps_recorded < self._config.collect_times
        self._select(has_room and self._config.selects(step))
        if self._is_selected:
            with self._adapter.guard():
                if (scale := self._adapter.loss_scale()) is not None:
                    self._step_state.unscaled.clear()
                    self._step_state.scale, self._optimizer_has_scale = scale, True
        if self._output is not None:
            self._alerts.dumper.begin_step(step, self._adapter.model)

    def _select(self, is_selected: bool) -> None:
        if is_selected != self._is_selected:
            self._step_state.is_open = True
            self._notify("start" if is_selected else "stop")
        self._step_state.is_open = self._is_selected = is_selected

    def _notify(self, event: str, *arguments: Any) -> None:
        if not self._step_state.is_open:
            return
        for monitor in self._monitors:
            with self._adapter.guard():
                getattr(monitor, event)(*arguments)

    def _why_empty(self) -> str | None:
        if not self._steps_ended:
            return "the optimizer never stepped" if self._follows_optimizer else "step() was never called"
        if self._steps_recorded or not self._monitors:
            return None
        last = self._step_state.step - 1
        return f"it ran for steps {last - self._steps_ended + 1} to {last}, which were not selected"


def open_output(
    config: MonitorConfig, step_state: StepState, monitors: list[Monitor], alerts: Alerts, pp_stage: int | None
) -> Writer | None:
    """Opens this rank's files, those of its alerts too. None on a rank that is not monitored."""
    output = None
    if step_state.rank in config.rank:
        ops = {monitor.name: monitor.options["ops"] for monitor in monitors}
        try:
            output = outputs.writer_class(config.format)(config, step_state.rank, ops)
            alerts.open(step_state, pp_stage)
        except OSError as error:
            if output is not None:
                output.close()
            raise ProbeError(
                f"Cannot write to {config.output_dir}: {error.strerror or error}. Change output_dir."
            ) from None
    return output


def _enabled_monitors(config: MonitorConfig) -> dict[str, dict[str, Any]]:
    enabled = {}
    for name, given in config.monitors.items():
        monitor, where = MonitorFactory.get(config.framework, name), f"the {name!r} monitor of {config.origin}"
        if given is not None and not isinstance(given, Mapping):
            raise ProbeError(f'Write {where} as a block of keys and values, such as {{"enabled": true}}.')
        if (options := monitor._parse(given or {}, where))["enabled"]:
            enabled[name] = options
    if not enabled:
        example = '"monitors": {"weight_grad": {"enabled": true}}'
        warn(f"{config.origin} enables no monitor, so nothing will be recorded. Add, for example, {example}.")
    return enabled


def _close_all() -> None:
    for run in list(_running):
        run.close()


def _disown_all() -> None:
    while _running:
        _running.pop().disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
