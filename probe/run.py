"""The files of one run: which steps get one, and what happens when one cannot be written."""

import contextlib
import datetime
import functools
import os
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from probe import redaction, seeding
from probe.analysis.live import DepartureCheck, OverflowCheck
from probe.capture import environment
from probe.capture.catalog import Catalog
from probe.capture.live_checks import HeldTensors, LiveCheck
from probe.capture.loss_scale import LossScaleLog
from probe.capture.recorder import Recorder
from probe.capture.selection import Selection
from probe.capture.step import StepCapture
from probe.config.recording import Config
from probe.errors import ProbeError, warn
from probe.fallbacks import switch as fallbacks
from probe.hooks.collectives import ranks
from probe.hooks.collectives.starts import SequenceNumbers
from probe.release import VERSION
from probe.shutdown import TerminationGuard
from probe.store.append_file import SMALLEST_BUDGET
from probe.store.dump import death_notice
from probe.store.folders import process_folder, refuse_existing, step_path
from probe.store.schema import Status
from probe.store.writer import OVER_BUDGET, StepWriter

_STUCK_DEVICE_SECONDS = 3.0


class Destination:
    """Where a process writes its files. Under `msprobe dump` that depends on the job's other processes."""

    name = "main"  # of the process or its group, within the job

    def __init__(self, dump_path: Path) -> None:
        self.dump_path = dump_path

    def world_size(self) -> int:
        return ranks.world_size()

    def header(self) -> dict[str, Any]:
        return {}

    def folder(self) -> Path:
        return self.dump_path

    def is_taken(self, path: Path) -> bool:
        return os.path.lexists(path)

    @contextlib.contextmanager
    def creating(self, step: int, rank: int, run: str) -> Iterator[Path]:
        """Yields the path of a step's file, while it is made."""
        yield step_path(self.dump_path, step, rank)


class Run:
    """All the steps of one debugger."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.capture: StepCapture | None = None
        self.command: list[str] | None = None  # what `msprobe dump` ran
        self.starts_ranks = False  # whether that needs no launcher around it
        self.is_idle: Callable[[], bool] = lambda: False  # whether a SIGTERM now would cut no work short
        fallbacks.prepare(config)
        self._catalog = Catalog(config)
        self._sequence_numbers = SequenceNumbers()  # of collectives
        self._settings: dict[str, Any] = {}  # as far as the step's file knows them
        self._scope = Selection(config).scope  # of the latest step; making it now also checks its names
        self._scale_log: LossScaleLog | None = None
        self._guard: TerminationGuard | None = None
        self.begin(Destination(config.dump_path))

    def begin(self, destination: Destination) -> None:
        """Again in a forked worker, or in a process that has become a rank: their files are those of another run."""
        self._destination = destination
        self.files: list[Path] = []
        self.halted = False
        self._live_check = _live_check_for(self.config, destination.name)
        self._identity = uuid.uuid4().hex
        self._last_writer: int | None = None  # the process that wrote the last file, which a forked child is not
        self._bytes_written = 0
        self._checked_folder = self._opened_a_step = False
        self._rank: int | None = None

    def open_step(self, step: int, rank: int) -> StepCapture | None:
        """The step's capture, or None if it is not to be recorded."""
        if self.capture is not None:
            return None if self.halted else self.capture
        self._rank, config = rank, self.config
        fallbacks.apply(config)
        if self.halted or rank not in config.rank:
            return None
        if not self._checked_folder:
            self._check_folder(step, rank)
        if step not in config.step or not self._may_write(path := step_path(self._destination.folder(), step, rank)):
            return None
        budget = None if config.max_bytes is None else config.max_bytes - self._bytes_written
        if budget is not None and budget < SMALLEST_BUDGET and self.files:
            self._halt(OVER_BUDGET)
            return None
        redaction.learn_from_process()
        header = redaction.value("", self._header(step, rank))
        writer = StepWriter(
            path,
            header,
            on_halt=self._halt,
            max_bytes=budget,
            compress=config.compress,
            overwrite=config.overwrite,
            placing=functools.partial(self._destination.creating, step, rank, self._identity),
        )
        live_check = self._live_check
        held_tensors = (
            HeldTensors(live_check, writer, step, rank) if live_check and live_check.begin_step(step, rank) else None
        )
        self.capture = StepCapture(config, self._catalog, self._sequence_numbers, writer, held_tensors)
        self._scale_log = LossScaleLog(self.capture.recorder)
        self._scope, self._opened_a_step = self.capture.recorder.selection.scope, True
        self._guard = TerminationGuard(self._save_before_dying)
        return self.capture

    def pause(self) -> None:
        """Make all that was recorded readable."""
        if self.capture is None:
            return
        recorder = self.capture.recorder
        try:
            self._note_changed_settings(recorder)
            self.capture.final_gradients.read()
            if recorder.summariser is not None:
                with recorder.guard():
                    recorder.summariser.drain()
        finally:
            recorder.writer.mark_stopped(True)

    def end_step(self, status: Status = Status.COMPLETE) -> None:
        """Raises only a device's error that belongs to the program, and finishes the file even then."""
        if self.capture is None:
            return
        recorder = self.capture.recorder
        try:
            with recorder.guard():
                if self._scale_log is not None:
                    self._scale_log.close()
                self._note_changed_settings(recorder)
                recorder.close(None if status is Status.COMPLETE else _STUCK_DEVICE_SECONDS)
                if recorder.writer.record_count and self._scope.last and not self._scope.ended:
                    recorder.note(
                        "scope", f"the scope's last record, {self._scope.last}, never came, so it ran to the step's end"
                    )
        except BaseException:
            status = Status.INTERRUPTED
            raise
        finally:
            self._close_file(recorder.writer, status)
            self.capture = None
            if self._guard is not None:
                self._guard.release()

    def note_death(self, next_step: int) -> None:
        """The program has failed after its last file was finished. That matters unless no further step was wanted."""
        if self._last_writer == os.getpid() and not self.halted and self.config.step.first_from(next_step) is not None:
            with contextlib.suppress(OSError):
                death_notice(self.present_path(self.files[-1])).write_text(self._identity)

    def present_path(self, file: Path) -> Path:
        """Of one of `files`, which another process of the job may have moved."""
        return self._destination.folder() / file.parent.name / file.name

    def disown(self) -> None:
        """In a forked child, which must leave the parent's step alone."""
        if self.capture is not None:
            self.capture.recorder.writer.disown()
            self.capture, self.halted = None, True
        if self._guard is not None:
            self._guard.release()

    def why_empty(self, last_step: int) -> str | None:
        config = self.config
        if self.files or self.halted:
            return None
        if self._rank is None:
            return "start() was never called"
        if self._rank not in config.rank:
            first_wanted, size = config.rank.first_from(0) or 0, self._destination.world_size()
            absent = first_wanted >= size and (self._rank == 0 or size == 1)
            return f"rank is {config.rank}, but this is rank {self._rank} of {size}" if absent else None
        if not self._opened_a_step:
            return f"step is {config.step}, but the run ended at step {last_step} without starting any of them"
        if config.request_id:
            return f"no chosen step had the request {config.request_id!r} in scheduled_tokens, or nothing matched"
        if not self._scope.began:
            return f"the scope never matched: no record is named {self._scope.first}"
        if config.list:
            return f"list never matched: no record's name contains {' or '.join(map(repr, config.list))}"
        if config.level == "debug":
            return 'the level is "debug", and save() was never called'
        return f"nothing that level {config.level} records ran between start() and stop(), within any token_range"

    def _check_folder(self, step: int, rank: int) -> None:
        folder, first = self._destination.folder(), self.config.step.first_from(step)
        if (
            first is not None
            and not self.config.overwrite
            and self._destination.is_taken(path := step_path(folder, first, rank))
        ):
            refuse_existing(path)
        existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise ProbeError(f"Cannot write to {folder}: {existing} is not a writable folder. Change dump_path.")
        self._checked_folder = True

    def _may_write(self, path: Path) -> bool:
        """An older file is replaced only with the step's first record, since the step may turn out to have none."""
        try:
            if not self.config.overwrite and self._destination.is_taken(path):
                self._halt(f"{path} exists already; set overwrite to replace it, or use another dump_path")
        except OSError as error:
            self._halt(f"cannot write {path} ({error.strerror}); change dump_path")
        return not self.halted

    def _header(self, step: int, rank: int) -> dict[str, Any]:
        self._settings = _numerics_settings() | environment.program_settings()
        return {
            "step": step,
            "rank": rank,
            "world_size": self._destination.world_size(),
            **self._destination.header(),
            "run": self._identity,
            "created": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
            "writer": VERSION,
            "command": self.command,
            "starts_ranks": self.starts_ranks,
            "script": _script(),
            "fallbacks": fallbacks.description(),
            "config": self.config.as_json(),
            "settings": self._settings | environment.arguments() | fallbacks.settings(),
        }

    def _note_changed_settings(self, recorder: Recorder) -> None:
        """A program may first use a device, or set a switch such as TF32, after `start()`."""
        with recorder.guard():
            now = environment.device_settings() | environment.program_settings() | seeding.settings()
            changed = {name: value for name, value in now.items() if value != self._settings.get(name)}
            if changed and recorder.writer.record_count:  # a note alone would make an empty step's file
                self._settings |= changed
                recorder.writer.note("settings", "", changed)

    def _halt(self, reason: str) -> None:
        self.halted = True
        warn(f"recording has ended, and the program goes on: {reason}.")

    def _close_file(self, writer: StepWriter, status: Status) -> None:
        if (size := writer.close(status)) and writer.path not in self.files[-1:]:
            self._bytes_written += size
            self.files.append(writer.path)
            self._last_writer = os.getpid()

    def _save_before_dying(self) -> None:
        self.halted = True
        if (capture := self.capture) is not None:
            if capture.recorder.summariser is not None:
                capture.recorder.summariser.drain_before_dying(_STUCK_DEVICE_SECONDS)
            self._close_file(capture.recorder.writer, Status.COMPLETE if self.is_idle() else Status.INTERRUPTED)


def _numerics_settings() -> dict[str, Any]:
    return environment.numerics_settings() | seeding.settings()


def _script() -> str:
    """The program as `msprobe dump` would be given it: a file's name, or "-m" and a module's."""
    if (spec := getattr(sys.modules.get("__main__"), "__spec__", None)) is not None and spec.name != "__main__":
        return f"-m {spec.name.removesuffix('.__main__')}"
    return Path(sys.argv[0]).name if sys.argv and sys.argv[0] not in ("-", "-c") else ""


def _live_check_for(config: Config, process: str) -> LiveCheck | None:
    """The analysis that judges records as they are made. None if the task knows beforehand which tensors it keeps."""
    if config.task == "acc_check":
        from probe.analysis.check.live import AccuracyCheck, OpFilter

        return AccuracyCheck(OpFilter(config.white_list, config.black_list), _numerics_settings)
    kind = "module" if config.level == "L0" else "op"
    if config.task == "overflow_check":
        return OverflowCheck(config.overflow_nums, kind)
    if config.bench_path is not None:
        own = process_folder(config.bench_path, process)
        return DepartureCheck(own if own.is_dir() else config.bench_path, config.diff_nums, kind)
    return None
