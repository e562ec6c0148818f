"""What happens when a rule fires in a live run: a line in the log, an entry on disk, and maybe a dump."""

from typing import TYPE_CHECKING, Any

from probe.config.recording import load_config
from probe.config.schema import parse_keys, whole_from
from probe.errors import ProbeError, printable, warn
from probe.monitor.anomalies import AnomalyFile, Detector
from probe.monitor.config import MonitorConfig
from probe.monitor.labels import meaning, shown_name
from probe.monitor.rules import make_rule
from probe.monitor.step import StepState
from probe.monitor.table import Table

if TYPE_CHECKING:
    from probe.debugger import PrecisionDebugger

_MAX_LOGGED_STEPS = 20
_DUMP_LIMITS = {"steps": whole_from(1), "times": whole_from(1)}  # the keys of `debugger` that are not the debugger's


class Alerts:
    """The `alert` block at work: applies its rules to each step's table, and acts on what they find."""

    def __init__(self, config: MonitorConfig) -> None:
        self._config = config
        self._rules = [make_rule(entry, config.origin) for entry in config.alert.rules]
        self._file: AnomalyFile | None = None
        self._detector: Detector | None = None
        self._logged_steps = 0
        self.dumper = AnomalyDumper(config)

    def open(self, step_state: StepState, pp_stage: int | None) -> None:
        stage, mates = step_state.adapter.pipeline()
        if not self._rules:
            return
        self._detector = Detector(self._rules, step_state.note_error, stage if pp_stage is None else pp_stage, mates)
        if self._config.alert.dump:
            self._file = AnomalyFile(self._config.output_dir, step_state.rank)

    def close(self) -> None:
        self._detector = None  # which would keep the model alive
        self.dumper.close()

    def review(self, table: Table) -> None:
        if self._detector is None or not (anomalies := self._detector.detect(table)):
            return
        self._logged_steps += 1
        if self._logged_steps <= _MAX_LOGGED_STEPS or self._file is None:
            name, kind = shown_name(anomalies[0].name), meaning(anomalies[0].kind)
            first = printable(f"on rank {table.rank} in {name} ({kind}): {anomalies[0].message}")
            more = f" (and {len(anomalies) - 1:,} more)" if len(anomalies) > 1 else ""
            message = f"anomaly at step {table.step} {first}{more}."
            if self._logged_steps == _MAX_LOGGED_STEPS and self._file is not None:
                message += " Later ones go to the file only."
            warn(message)
        self.dumper.request()
        if self._file is not None:
            self._file.append(anomalies)


class AnomalyDumper:
    """Runs the debugger for the steps after an anomaly. Without a `debugger` block it is idle, and needs no torch."""

    def __init__(self, config: MonitorConfig) -> None:
        self._times_left = self._steps_left = 0
        self._debugger: PrecisionDebugger | None = None
        self._dumping: int | None = None  # the step
        if config.alert.debugger is None:
            return
        if config.framework != "pytorch":
            raise ProbeError(f"In {config.origin}, 'debugger' needs PyTorch, since only its ops are dumped. Remove it.")
        given, where = dict(config.alert.debugger), f"the 'debugger' block of {config.origin}"
        limits = parse_keys(_DUMP_LIMITS, {key: given.pop(key, None) for key in _DUMP_LIMITS}, where)
        if "step" in given:
            raise ProbeError(f"In {where}, the rules choose the step. Remove 'step'; 'steps' says how many to dump.")
        self._config = load_config({"dump_path": config.output_dir / "dump", **given}, auto_step=False)
        self._steps, self._times_left = limits.get("steps", 1), limits.get("times", 1)

    def request(self) -> None:
        """Dump the next steps, unless a dump is under way or there have been enough."""
        if self._times_left and not self._steps_left and self._dumping is None:
            self._times_left -= 1
            self._steps_left = self._steps

    def begin_step(self, step: int, model: Any) -> None:
        """Safe to repeat, which ends a pause."""
        try:
            if step == self._dumping:
                self._record(step, model)
                return
            self._end_step()
            if self._steps_left:
                self._start(step, model)
        except ProbeError as error:
            self._steps_left = 0
            warn(f"the steps after the anomaly are not dumped: {error}")

    def pause(self) -> None:
        if self._debugger is not None and self._dumping is not None:
            self._debugger.stop()

    def close(self) -> None:
        self._steps_left = 0
        self._end_step()

    def _start(self, step: int, model: Any) -> None:
        from probe import debugger

        if debugger.any_is_in_step():
            raise ProbeError("the program's own debugger is running.")
        if self._steps_left == self._steps:
            warn(f"dumping from step {step} to {self._config.dump_path}, because of the anomaly.")
        self._record(step, model)
        self._dumping, self._steps_left = step, self._steps_left - 1

    def _record(self, step: int, model: Any) -> None:
        from probe import debugger

        with debugger.keeping_current():
            self._debugger = self._debugger or debugger.PrecisionDebugger(config=self._config)
            self._debugger.set_init_step(step)
            self._debugger.start(model)

    def _end_step(self) -> None:
        if self._debugger is not None and self._dumping is not None:
            self._dumping = None
            self._debugger.step()
