"""Starts and ends the steps of a program that knows nothing of the probe."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator

from torch import nn

from probe import debugger, shutdown, torch_internals
from probe.debugger import PrecisionDebugger
from probe.errors import ProbeError, counted, printable, warn
from probe.hooks import loss_scalers
from probe.hooks.collectives import ranks
from probe.hooks.install import listen
from probe.hooks.listeners import Listener
from probe.launch import Plan
from probe.run import refuse_existing
from probe.seeding import seed_all
from probe.store.dump import step_path


class _Depth(threading.local):
    """How many calls of modules one thread is inside."""

    calls = 0


class StepFinder(Listener):
    """Starts a debugger at the program's first call, and ends a step at each update or each call of the model."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._depth = _Depth()
        self._thread: int | None = None  # the one that made the first call
        self._model_calls = 0
        self._ended_a_step = False
        self._reporter: int | None = None  # the process that has yet to say what it wrote
        shutdown.at_exit(self._report)  # first, so that it runs after the debugger has finished
        with _as_usage_error():
            self._debugger = PrecisionDebugger(config=plan.config)
            self._run = self._debugger._run
            self._run.command = plan.command
            self._run.never_started = "the program called no module in this process (try --from-start)"
            config = self._run.config
            # Say so before a long start-up. The default folder can wait, since the program may name its own.
            if plan.names_folder and not config.overwrite and (rank := ranks.current_rank()) in config.rank:
                refuse_existing(step_path(config.dump_path, config.step.first_from(0) or 0, rank))
            if plan.seed is not None or plan.rm_dropout:
                seed_all(1234 if plan.seed is None else plan.seed, rm_dropout=plan.rm_dropout)
        self._reporter = os.getpid()
        PrecisionDebugger._on_creation = self._step_aside
        self._stop_listening = listen(self)
        os.register_at_fork(after_in_child=self._stop_listening)
        if plan.from_start:
            self._start()

    def call_began(self, module: nn.Module | None) -> None:
        if not self._depth.calls and torch_internals.backward_pass_id() < 0:
            if self._thread is None:
                self._start()
            if self._thread == threading.get_ident() and _is_model(module):
                # Only at the next call, so that the loss and the backward pass stay with theirs.
                if self._model_calls and self._plan.step_on == "forward":
                    self._next_step()
                self._model_calls += 1
        self._depth.calls += 1

    def call_ended(self) -> None:
        self._depth.calls -= 1

    def optimizer_began(self) -> None:
        if self._thread is None:
            self._start()

    def optimizer_stepped(self) -> None:
        is_ours = self._plan.step_on == "optimizer" and self._thread == threading.get_ident()
        if is_ours and torch_internals.backward_pass_id() < 0 and not torch_internals.in_nested_optimizer_step():
            self._next_step()

    def optimizer_skipped(self) -> None:
        """That ends a step too, or runs with different loss scales would number their steps differently."""
        self.optimizer_stepped()

    def cancel(self) -> None:
        PrecisionDebugger._on_creation = self._reporter = None
        self._debugger._end_step()
        self._debugger._skip_at_exit()
        self._stop_listening()

    def _start(self) -> None:
        self._thread = threading.get_ident()
        loss_scalers.patch_classes()  # for those that the program has imported since
        with _as_usage_error():
            self._debugger.start()

    def _next_step(self) -> None:
        self._ended_a_step = True
        self._debugger.step()
        if self._plan.exit_after and self._run.config.step.first_from(self._debugger._step) is None:
            raise SystemExit(0)
        self._debugger.start()

    def _step_aside(self, programs_own: PrecisionDebugger) -> None:
        finished = len(self._run.files)
        self.cancel()
        same_folder = programs_own._run.config.dump_path == self._run.config.dump_path
        for file in self._run.files[0 if same_folder else finished :]:  # a warm-up call must not block its steps
            file.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                file.parent.rmdir()
        warn(f"the program makes its own PrecisionDebugger, so its settings apply: {programs_own!r}.")

    def _report(self) -> None:
        if self._reporter != os.getpid():
            return
        self._reporter = None
        if self._run.files:
            where = printable(str(self._run.config.dump_path))
            print(f"precision-probe: wrote {counted(len(self._run.files), 'step')} to {where}", file=sys.stderr)
        if self._model_calls > 1 and not self._ended_a_step:
            warn(
                f"no optimizer stepped, so all {self._model_calls:,} calls of the model fell in step 0. "
                "With --step-on forward, each has a step of its own."
            )


@contextlib.contextmanager
def _as_usage_error() -> Iterator[None]:
    """This runs inside the program, whose handlers must not mistake the error for one of its own."""
    try:
        yield
    except ProbeError as error:
        debugger._unfinished.clear()
        print(f"msprobe: error: {printable(str(error))}", file=sys.stderr)
        raise SystemExit(2) from None


def _is_model(module: nn.Module | None) -> bool:
    """A loss or a metric is a module too, but has no parameters."""
    return module is None or next(module.parameters(), None) is not None
