"""Starts and ends the steps of a program that knows nothing of the probe."""

import contextlib
import sys
import threading
from collections.abc import Iterator

from torch import nn

from probe import debugger, shutdown, torch_internals
from probe.capture import environment, interception
from probe.debugger import PrecisionDebugger
from probe.errors import ProbeError, warn
from probe.run import refuse_existing
from probe.runner import Plan
from probe.seeding import seed_all
from probe.store.dump import step_path


class _Depth(threading.local):
    calls = 0


class Autopilot:
    """A `switchboard.Watcher`."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._depth = _Depth()
        self._thread: int | None = None  # the one that made the first call
        self._model_was_called = False
        shutdown.at_exit(self._report)  # first, so that it runs after the debugger has finished
        self._reported = False
        with _as_usage_error():
            self._debugger = PrecisionDebugger(plan.config_path, **{**plan.settings, "auto_step": False})
            self._run = self._debugger._run
            self._run.command = plan.command
            self._run.never_started = "the program called no module in this process (try --from-start)"
            config = self._run.config
            # Say so before a long start-up. The default folder can wait, since the program may name its own.
            if plan.settings.get("dump_path") and not config.overwrite and environment.current_rank() in config.rank:
                refuse_existing(step_path(config.dump_path, config.step.first_from(0) or 0, environment.current_rank()))
            if plan.seed is not None or plan.rm_dropout:
                seed_all(1234 if plan.seed is None else plan.seed, rm_dropout=plan.rm_dropout)
        PrecisionDebugger._on_creation = self._step_aside
        interception.set_watcher(self)
        if plan.from_start:
            self._start()

    def call_began(self, module: nn.Module | None) -> None:
        if not self._depth.calls and torch_internals.backward_pass_id() < 0:
            if self._thread is None:
                self._start()
            if self._plan.step_on == "forward" and self._thread == threading.get_ident() and _is_model(module):
                if self._model_was_called:  # only now, so that the loss and backward pass stay with their call
                    self._next_step()
                self._model_was_called = True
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

    def _start(self) -> None:
        self._thread = threading.get_ident()
        with _as_usage_error():
            self._debugger.start()

    def _next_step(self) -> None:
        self._debugger.step()
        if self._plan.exit_after and self._run.config.step.first_from(self._debugger._step) is None:
            raise SystemExit(0)
        self._debugger.start()

    def _step_aside(self, programs_own: PrecisionDebugger) -> None:
        PrecisionDebugger._on_creation = None
        self._reported = True
        finished = len(self._run.files)
        self._debugger._end_step()
        if self._debugger in debugger._unfinished:
            debugger._unfinished.remove(self._debugger)
        interception.set_watcher(None)
        same_folder = programs_own._run.config.dump_path == self._run.config.dump_path
        for file in self._run.files[0 if same_folder else finished :]:  # a warm-up call must not block its steps
            file.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                file.parent.rmdir()
        warn(f"the program makes its own PrecisionDebugger, so its settings apply: {programs_own!r}.")

    def _report(self) -> None:
        if not self._reported and hasattr(self, "_run") and self._run.files:
            self._reported = True
            count = len(self._run.files)
            print(
                f"precision-probe: wrote {count} step{'s' * (count > 1)} to {self._run.config.dump_path}",
                file=sys.stderr,
            )


@contextlib.contextmanager
def _as_usage_error() -> Iterator[None]:
    """This runs inside the program, whose handlers must not mistake the error for one of its own."""
    try:
        yield
    except ProbeError as error:
        debugger._unfinished.clear()
        print(f"msprobe: error: {error}", file=sys.stderr)
        raise SystemExit(2) from None


def _is_model(module: nn.Module | None) -> bool:
    """A loss or a metric is a module too, but has no parameters."""
    return module is None or next(module.parameters(), None) is not None
