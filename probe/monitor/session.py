"""A monitor from `start()` to `stop()`: it follows the optimizer, and hands each step's table on."""

import os
from collections.abc import Callable
from typing import Any

from probe import shutdown
from probe.errors import warn
from probe.monitor import outputs
from probe.monitor.alerts import Alerts
from probe.monitor.config import Settings
from probe.monitor.monitors import Monitor
from probe.monitor.outputs import Writer
from probe.monitor.step import Recording

_running: list["Session"] = []
_exit_hook_pid: int | None = None


class Session:
    """An `adapter.Progress`. `output` is None on a rank that is not monitored."""

    def __init__(
        self,
        settings: Settings,
        recording: Recording,
        monitors: list[Monitor],
        output: Writer | None,
        alerts: Alerts,
        first_step: int | None,
    ) -> None:
        self._settings, self._recording, self._adapter = settings, recording, recording.adapter
        self._monitors, self._output, self._alerts = monitors, output, alerts
        self._follows_optimizer = settings.patch_optimizer_step and bool(self._adapter.optimizers)
        self._steps_ended = self._steps_recorded = 0
        self._is_selected = False
        self._numbering_note: str | None = None  # held back for a step, in which the program may give the number
        if first_step is None:
            first_step = self._first_step()
        self._stop_listening = self._adapter.watch_progress(self)
        self._begin_step(first_step)
        _close_at_exit(self)

    # ---- what the adapter hears ----

    def scale_changed(self, read_scale: Callable[[], float]) -> None:
        self._recording.unscaled.clear()
        if self._is_selected:
            self._recording.scale = read_scale()

    def gradients_unscaled(self, optimizer: int) -> None:
        self._recording.unscaled.add(optimizer)

    def update_began(self, optimizer: int) -> None:
        self._tell("before_update", optimizer)

    def update_ended(self, optimizer: int, *, skipped: bool) -> None:
        self._recording.skipped |= skipped
        if not skipped:
            self._tell("after_update", optimizer)
        if self._follows_optimizer and optimizer == len(self._adapter.optimizers) - 1:
            self._next_step()

    # ---- what the program says ----

    def watches(self, model: Any, optimizer: Any) -> bool:
        return bool(self._adapter.model == model and self._adapter.optimizer == optimizer)

    def step(self, skipped: bool) -> None:
        if self._follows_optimizer and not skipped:
            self._recording.say(
                "the optimizer ends the monitor's steps, so step() does nothing. "
                "To end them yourself, set patch_optimizer_step to false."
            )
            return
        self._recording.skipped |= skipped
        if not self._adapter.optimizers:
            self._tell("before_update", None)
            if not self._recording.skipped:
                self._tell("after_update", None)
        self._next_step()

    def renumber(self, step: int) -> None:
        self._numbering_note = None
        if step != self._recording.step and self._recording.rows:
            self._write_step()
        self._begin_step(step)

    def pause(self) -> None:
        self._recording.is_open = False
        if self._alerts.tripwire is not None:
            self._alerts.tripwire.pause()

    def before_clipping(self, optimizer: Any) -> None:
        for index in self._adapter.indices_of(optimizer) if self._adapter.optimizers else [None]:
            self._tell("before_clipping", index)

    def set_loss_scale(self, scale: float) -> None:
        self._recording.scale = scale
        self._recording.unscaled.update(range(len(self._adapter.optimizers)))

    def close(self) -> int:
        """Returns the number of the next step."""
        if self not in _running:
            return self._recording.step
        _running.remove(self)
        in_flight = bool(self._recording.rows)  # collectives after the last step do not make another
        if in_flight:
            self._write_step()
        self._detach()
        self._alerts.close()
        if self._output is not None:
            with self._adapter.guard():
                self._output.close()
            if reason := self._why_empty():
                warn(f"the monitor recorded no whole step on rank {self._recording.rank}: {reason}.")
        return self._recording.step + in_flight

    def disown(self) -> None:
        """In a forked child, which inherits the hooks and the open files, but is not the run."""
        self._recording.is_open = False
        output, self._output = self._output, None
        if output is not None:
            output.disown()

    # ---- steps ----

    def _first_step(self) -> int:
        """A run that continues earlier files has resumed from a checkpoint, which may be older than their end."""
        settings = self._settings
        after_files = 0 if self._output is None else outputs.next_step(self._output, settings, self._recording.rank)
        if not after_files:
            return 0
        if self._follows_optimizer and (step := self._adapter.updates_made()):
            reason = "the optimizer's count of updates"
        elif settings.selects_any_from(after_files):
            step, reason = after_files, "where they end"
        else:
            step, reason = 0, "since they reach stop_step"
        self._numbering_note = (
            f"{settings.output_dir} holds an earlier run's files, and the monitor adds to them from step {step}, "
            f"{reason}. For another number, call set_init_step(); for a new run, change output_dir."
        )
        return step

    def _next_step(self) -> None:
        if self._numbering_note is not None:
            warn(self._numbering_note)
            self._numbering_note = None
        self._write_step()
        self._steps_ended += 1
        self._begin_step(self._recording.step + 1)

    def _write_step(self) -> None:
        recording, table = self._recording, None
        if self._is_selected:
            self._steps_recorded += 1
            recording.is_open = True
            self._tell("end_step")
            with self._adapter.guard():
                self._adapter.settle()
                table = recording.take_table()
        self._adapter.end_step()
        recording.skipped = False
        if table is None or self._output is None:
            return
        with self._adapter.guard():
            self._alerts.review(table)
        with self._adapter.guard():
            try:
                self._output.write(table)
            except OSError as error:
                recording.say(f"cannot write step {table.step} ({error}), and will keep trying.", key="write")

    def _begin_step(self, step: int) -> None:
        self._recording.step = step
        has_room = self._output is not None and self._steps_recorded < self._settings.collect_times
        self._select(has_room and self._settings.selects(step))
        if self._alerts.tripwire is not None and self._output is not None:
            self._alerts.tripwire.begin_step(step, self._recording)

    def _select(self, is_selected: bool) -> None:
        if is_selected != self._is_selected:
            self._recording.is_open = True
            self._tell("start" if is_selected else "stop")
        self._recording.is_open = self._is_selected = is_selected

    def _detach(self) -> None:
        self._select(False)
        self._stop_listening()
        self._adapter.close()

    def _tell(self, moment: str, *arguments: Any) -> None:
        for monitor in self._monitors if self._recording.is_open else ():
            with self._adapter.guard():
                getattr(monitor, moment)(*arguments)

    def _why_empty(self) -> str | None:
        if not self._steps_ended:
            return "the optimizer never stepped" if self._follows_optimizer else "step() was never called"
        if self._steps_recorded or not self._monitors:
            return None
        last = self._recording.step - 1
        return f"it ran for steps {last - self._steps_ended + 1} to {last}, which were not selected"


def _close_at_exit(session: Session) -> None:
    global _exit_hook_pid
    _running.append(session)
    if _exit_hook_pid != os.getpid():
        _exit_hook_pid = os.getpid()
        shutdown.at_exit(_close_all)


def _close_all() -> None:
    for session in list(_running):
        session.close()


def _disown_all() -> None:
    while _running:
        _running.pop().disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
