"""Starts the debugger when a rule fires, so that the next steps are dumped op by op."""

from probe import debugger
from probe.config.recording import load_config
from probe.debugger import PrecisionDebugger
from probe.errors import ProbeError, warn
from probe.monitor import config as monitor_settings
from probe.monitor.config import Keys, Settings, whole
from probe.monitor.step import Recording

_KEYS: Keys = {"steps": (whole(1), 1), "times": (whole(1), 1)}


class Tripwire:
    def __init__(self, settings: Settings) -> None:
        given = settings.debugger or {}
        where = f"the 'debugger' block of {settings.origin}"
        own = monitor_settings.parse({key: given[key] for key in _KEYS if key in given}, _KEYS, where)
        rest = {key: value for key, value in given.items() if key not in _KEYS}
        if "step" in rest:
            raise ProbeError(f"In {where}, the rules choose the step. Remove 'step'; 'steps' says how many to dump.")
        self._config = load_config({"dump_path": settings.output_dir / "dump", **rest}, auto_step=False)
        self._steps, self._times_left = own["steps"], own["times"]
        self._steps_left = 0
        self._debugger: PrecisionDebugger | None = None
        self._dumping: int | None = None  # the step

    def trip(self) -> None:
        if self._times_left and not self._steps_left and self._dumping is None:
            self._times_left -= 1
            self._steps_left = self._steps

    def begin_step(self, step: int, recording: Recording) -> None:
        """Safe to repeat, which ends a pause."""
        try:
            if step == self._dumping:
                self._record(step, recording)
                return
            self._end_step()
            if self._steps_left:
                self._start(step, recording)
        except ProbeError as error:
            self._steps_left = 0
            warn(f"the steps after the anomaly are not dumped: {error}")

    def pause(self) -> None:
        if self._debugger is not None and self._dumping is not None:
            self._debugger.stop()

    def close(self) -> None:
        self._steps_left = 0
        self._end_step()

    def _start(self, step: int, recording: Recording) -> None:
        if any(other._is_in_step for other in debugger._unfinished):
            raise ProbeError("the program's own debugger is running.")
        if self._steps_left == self._steps:
            warn(f"dumping from step {step} to {self._config.dump_path}, because of the anomaly.")
        self._record(step, recording)
        self._dumping, self._steps_left = step, self._steps_left - 1

    def _record(self, step: int, recording: Recording) -> None:
        programs_own = debugger._current  # what calls on the class must go on meaning
        try:
            self._debugger = self._debugger or PrecisionDebugger(config=self._config)
            self._debugger.set_init_step(step)
            self._debugger.start(recording.adapter.model)
        finally:
            debugger._current = programs_own

    def _end_step(self) -> None:
        if self._debugger is not None and self._dumping is not None:
            self._dumping = None
            self._debugger.step()
