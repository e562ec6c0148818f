"""Records one process of a job, which knows nothing of the probe: starts and ends its steps, and finishes its files."""

import atexit
import contextlib
import functools
import os
import random
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from probe import debugger, torch_internals
from probe.debugger import PrecisionDebugger
from probe.errors import ProbeError, counted, printable, say, warn
from probe.fallbacks import switch as fallbacks
from probe.hooks import loss_scalers
from probe.hooks.install import listen
from probe.hooks.iterations import Iterations, is_model
from probe.hooks.patches import Function, Patches
from probe.launch import Plan, launched_rank, node_name
from probe.launch.ledger import Membership, ProcessDestination
from probe.launch.startup.process import Process, rank_variables
from probe.launch.updates import AllUpdates
from probe.seeding import seed_all
from probe.store.schema import Status


def begin(process: Process) -> None:
    """Called once torch is imported. A DataLoader's worker must only compute as its parent does."""
    plan, finder = Plan.decoded(process.job.plan), None
    with _as_usage_error(process):
        if process.role == "loader":
            fallbacks.prepare(plan.config)
        else:
            finder = process.recording = StepFinder(plan, process)
        if plan.effective_seed is not None:
            seed_all(plan.effective_seed, rm_dropout=plan.rm_dropout)
        if finder is not None:
            finder.follow()


class StepFinder:
    """Starts a debugger at the process's first call, and ends a step with each iteration or each call of the model."""

    def __init__(self, plan: Plan, process: Process) -> None:
        self._plan, self._process = plan, process
        self._debugger = PrecisionDebugger(config=plan.config)
        self._debugger._finishes_at_exit = False
        self._run = self._debugger._run
        self._run.command, self._run.starts_ranks = plan.command, plan.kind == "command" or plan.rank is None
        self._run.is_idle = self._waits_for_work
        self._patches, self._for_iterations = Patches(), Patches()
        self._updates = AllUpdates(self._start)
        self._group: tuple[int, int] | None = None  # its rank and size in the latest group that it has joined itself
        self._destination: ProcessDestination | None = None  # None until it has started
        self._model_calls = 0
        self._ended_a_step = self._is_resting = False

    def follow(self) -> None:
        PrecisionDebugger._on_creation = self._step_aside
        self._patches.add(self._updates.install)
        if torch.distributed.is_available():
            self._patches.wrap(*torch_internals.SET_DEFAULT_GROUP, self._noticing_groups)
            if torch.distributed.is_initialized():
                self._group = torch.distributed.get_rank(), torch.distributed.get_world_size()
        atexit.register(self._finish_at_exit)
        if self._process.is_forked:
            self._patches.wrap(os, "_exit", self._finishing_first)
        os.register_at_fork(after_in_child=self._after_fork)
        self._begin_anew()

    # ---- steps ----

    def _begin_anew(self) -> None:
        self._destination, self._model_calls, self._ended_a_step = None, 0, False
        self._iterations = Iterations(self._updates.optimizers, self._next_step, self._on_call)
        if self._plan.step_on == "optimizer":
            self._updates.iterations = self._iterations
        self._for_iterations.clear()
        self._for_iterations.add(lambda: listen(self._iterations))
        if self._plan.from_start:
            self._start()

    def _on_call(self, module: nn.Module | None) -> None:
        self._start()
        if self._destination is not None and is_model(module):
            # Only at the next call, so that the loss and the backward pass stay with theirs.
            if self._model_calls and self._plan.step_on == "forward":
                self._next_step()
            self._model_calls += 1

    def _start(self) -> None:
        """What a child of multiprocessing runs as it imports the main module, its parent has run already."""
        if self._is_resting and self._run.capture is not None:
            self._run.capture.recorder.writer.mark_stopped(False)
        self._is_resting = False
        if self._destination is not None or self._process.is_preparing:
            return
        config, process, group = self._run.config, self._process, self._membership()
        try:
            self._destination = ProcessDestination(
                process.job, config.dump_path, process.lineage, group, host=self._host(), overwrite=config.overwrite
            )
        except OSError as error:
            warn(f"this process is not recorded: cannot write {process.job.ledger} ({error.strerror}). Set TMPDIR.")
            self.cancel()
            return
        process.hand_on()
        loss_scalers.patch_classes()  # for those that the program has imported since
        with _as_usage_error(process):
            self._debugger._restart(self._destination, group.rank if group else 0)
            self._debugger.start()

    def _next_step(self) -> None:
        if self._destination is None:
            return
        self._ended_a_step = True
        self._debugger.step()
        if self._plan.exit_after and self._run.config.step.first_from(self._debugger._step) is None:
            self._exit()
        else:
            self._debugger.start()

    def rest(self) -> None:
        """The process has done a piece of work, and may be killed before the next."""
        if self._destination is not None and not self._iterations.is_in_call:
            self._run.pause()
            self._is_resting = True

    # ---- ranks and children ----

    def _membership(self) -> Membership | None:
        """From the process group, or before there is one, from the launcher. None for a process on its own."""
        launched = None if rank_variables() == self._process.parents_rank else launched_rank()
        place = self._group or launched
        if place is None or place == (0, 1):
            return None
        address = os.environ.get("MASTER_PORT", "") if place == launched else ""
        return Membership(*place, address or torch_internals.default_store_address())

    def _host(self) -> str:
        return node_name() if self._plan.rank is None else f"rank{self._plan.rank}"

    def _noticing_groups(self, set_default_group: Function) -> Function:
        @functools.wraps(set_default_group)
        def set_and_notice(group: Any) -> None:
            set_default_group(group)
            if isinstance(group, torch.distributed.ProcessGroup):
                self._joined(group.rank(), group.size())

        return set_and_notice

    def _joined(self, rank: int, size: int) -> None:
        """What the process ran before it had this rank stays apart, and the steps of all ranks begin together."""
        self._group = rank, size
        if self._destination is not None and self._group != (self._debugger._rank, self._destination.world_size()):
            self._debugger._end_step()
            self._report()
            self._begin_anew()

    def _after_fork(self) -> None:
        """The debugger has let go of the parent's step by now."""
        if self._patches.is_empty:
            return
        if self._process.role == "worker":
            self._patches.wrap(os, "_exit", self._finishing_first)
            if self._plan.effective_seed is not None:
                random.seed(self._plan.effective_seed)  # Python has just seeded it by chance
        self._group = None
        self.become_child()

    def become_child(self) -> None:
        if self._process.role == "worker" and not self._patches.is_empty:
            self._begin_anew()
        else:
            self.cancel()

    # ---- the end ----

    def cancel(self) -> None:
        PrecisionDebugger._on_creation = self._destination = self._updates.iterations = None
        self._debugger._end_step()
        self._debugger._skip_at_exit()
        self._for_iterations.clear()
        self._patches.clear()

    def _finish(self, status: Status) -> None:
        if self._destination is None:
            return
        if self._run.files or not self._process.job.entries("top"):
            self._debugger._finish(status)
        else:  # another process has written, so this one must not warn that nothing was
            self._debugger._end_step(status)
        self._report()
        self.cancel()

    def _finish_at_exit(self) -> None:
        self._finish(Status.INTERRUPTED if self._process.has_failed else debugger.status_at_exit())

    def _finishing_first(self, exit_now: Function) -> Function:
        """A forked process ends by `os._exit`, which runs no exit handlers."""

        @functools.wraps(exit_now)
        def finish_and_exit(status: int) -> None:
            try:
                self._finish(Status.INTERRUPTED if status else Status.COMPLETE)
            finally:
                exit_now(status)

        return finish_and_exit

    def _waits_for_work(self) -> bool:
        """A pool ends its workers by SIGTERM once they have done all their work."""
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        if self._process.role != "worker" or frame is None or self._iterations.is_in_call:
            return False
        is_working = False  # whether, beneath the frames so far, the program's own code runs
        for caller, _ in traceback.walk_stack(frame):
            package = str(caller.f_globals.get("__name__")).partition(".")[0]
            if package == "multiprocessing":
                return not is_working
            if package not in sys.stdlib_module_names:
                is_working = package != "probe"
        return False

    def _exit(self) -> None:
        if not _may_exit(self._process):
            self._finish(Status.COMPLETE)
            warn("--exit-after does not end this worker, since its parent may wait for a result. It is written whole.")
        elif threading.current_thread() is threading.main_thread():
            raise SystemExit(0)
        else:
            self._finish(Status.COMPLETE)
            _exit_from_thread(0)

    def _step_aside(self, programs_own: PrecisionDebugger) -> None:
        finished = len(self._run.files)
        self._process.job.try_to_add("recorded", "")
        self._process.leave_job()
        same_folder = programs_own._run.config.dump_path == self._run.config.dump_path
        for made in self._run.files[0 if same_folder else finished :]:  # a warm-up call must not block its steps
            file = self._run.present_path(made)
            file.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                file.parent.rmdir()
        warn(f"the program makes its own PrecisionDebugger, so its settings apply: {programs_own!r}.")

    def _report(self) -> None:
        if self._run.files and (destination := self._destination) is not None:
            whose = ""
            if destination.group is not None:
                whose = f" of rank {destination.group.rank}"
            elif not self._process.is_root or destination.folder() != destination.dump_path:
                whose = f" of process {destination.name}"
            steps, where = counted(len(self._run.files), "step"), printable(str(destination.dump_path))
            say(f"precision-probe: wrote {steps}{whose} to {where}")
        if self._model_calls > 1 and not self._ended_a_step:
            warn(
                f"no optimizer stepped, so all {self._model_calls:,} calls of the model fell in step 0. "
                "With --step-on forward, each has a step of its own."
            )


@contextlib.contextmanager
def _as_usage_error(process: Process) -> Iterator[None]:
    """This runs inside the program, whose handlers must not mistake the error for one of its own."""
    try:
        yield
    except ProbeError as error:
        process.job.try_to_add("warned", "")
        process.leave_job()
        if not _may_exit(process):
            warn(f"this worker is not recorded: {error}")
            return
        say(f"msprobe: error: {printable(str(error))}")
        if threading.current_thread() is not threading.main_thread():
            _exit_from_thread(2)
        raise SystemExit(2) from None


def _may_exit(process: Process) -> bool:
    """Whether its parent waits for its exit, as a shell or `torch.multiprocessing.spawn` does, and not for a result."""
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    return process.role == "program" or "torch.multiprocessing.spawn" in callers


def _exit_from_thread(status: int) -> NoReturn:
    """SystemExit would end only this thread."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(status)
