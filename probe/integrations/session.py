"""The four options of every integration, behind calls that know nothing of any framework."""

from __future__ import annotations

import atexit
import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from probe.config.recording import load_config
from probe.debugger import PrecisionDebugger
from probe.errors import ProbeError
from probe.hooks.patches import Patches
from probe.integrations.profiling import Profiler, ProfilingPlan
from probe.store.schema import Status

if TYPE_CHECKING:
    from probe.monitor import TrainerMonitorV2

Settings = str | os.PathLike[str] | Mapping[str, Any] | None


class Integration:
    """The base of each framework's hook or callback, which takes the four options."""

    def __init__(
        self,
        config: Settings = None,
        monitor: Settings = None,
        profiling: Settings = None,
        brake_step: int | None = None,
    ) -> None:
        self._session, self._patches = Session(config, monitor, profiling, brake_step), Patches()


class Session:
    """The debugger, monitor and profiler of one training, which an integration tells where each step begins and ends.

    Making one only checks the options, so that it can be copied or sent to another process until it begins.
    """

    def __init__(self, config: Settings, monitor: Settings, profiling: Settings, brake_step: int | None) -> None:
        if config is not None:
            load_config(config)
        if monitor is not None:
            _make_monitor(monitor)
        if brake_step is not None and (type(brake_step) is not int or brake_step < 1):
            raise ProbeError(f"brake_step must be a whole number from 1, or None, not {brake_step!r:.60}.")
        self._config, self._monitor_config, self._brake_step = config, monitor, brake_step
        self._profiling = None if profiling is None else ProfilingPlan.of(profiling)
        self._model: nn.Module | None = None
        self._step: int | None = None  # the one that has begun
        self._debugger: PrecisionDebugger | None = None
        self._monitor: TrainerMonitorV2 | None = None
        self._profiler: Profiler | None = None

    @property
    def is_monitoring(self) -> bool:
        return self._monitor is not None

    @property
    def has_brake(self) -> bool:
        return self._brake_step is not None

    def brakes_after(self, steps_done: int) -> bool:
        return self._brake_step is not None and steps_done >= self._brake_step

    def begin(self, model: nn.Module, optimizers: Sequence[Optimizer], micro_batches: int = 1) -> None:
        """`micro_batches` go into one update of the weights."""
        self.end(failed=True)  # what an exception left of an earlier training
        self._model = model
        if self._config is not None:
            self._debugger = PrecisionDebugger(self._config, auto_step=False)
        if self._monitor_config is not None:
            self._monitor = _make_monitor(self._monitor_config)
            self._monitor.start(model, list(optimizers) or None, grad_acc_steps=micro_batches)
            self._monitor.pause()
        if self._profiling is not None:
            self._profiler = Profiler(self._profiling, model)

    def begin_step(self, step: int) -> None:
        """Also to go on with a step after `pause`."""
        if self._step != step:
            self.end_step()
        self._step = step
        if self._monitor is not None:
            self._monitor.set_init_step(step)
        if self._debugger is not None:
            self._debugger.set_init_step(step)
            self._debugger.start(self._model)

    def before_clipping(self, optimizer: Optimizer | None = None) -> None:
        if self._monitor is not None:
            self._monitor.before_clipping(optimizer)

    def pause(self) -> None:
        """What the framework does next, such as validation, is no part of a step."""
        if self._debugger is not None:
            self._debugger.stop()
        if self._monitor is not None:
            self._monitor.pause()

    def end_step(self) -> None:
        if self._step is None:
            return
        self._step = None
        if self._debugger is not None:
            self._debugger.step()
        if self._monitor is not None:
            self._monitor.step()
            self._monitor.pause()
        if self._profiler is not None:
            self._profiler.step()

    def end(self, *, failed: bool = False) -> None:
        """Writes all that is still unwritten. Safe to repeat."""
        with contextlib.ExitStack() as ending:  # one that fails must not keep the others from ending
            ending.callback(self._forget)
            if self._profiler is not None:
                ending.callback(self._profiler.stop)
            if self._monitor is not None:
                ending.callback(self._monitor.stop)
            if self._debugger is not None:
                ending.callback(self._debugger._finish, Status.INTERRUPTED if failed else Status.COMPLETE)

    def _forget(self) -> None:
        self._model = self._step = self._debugger = self._monitor = self._profiler = None


def _make_monitor(config: str | os.PathLike[str] | Mapping[str, Any]) -> TrainerMonitorV2:
    from probe.monitor import TrainerMonitorV2

    return TrainerMonitorV2(config, patch_optimizer_step=False)


def exit_together() -> NoReturn:
    """End a training whose loop has no way out within an epoch: with status 0, once every rank has written."""
    if dist.is_available() and dist.is_initialized():
        dist.barrier()
        atexit.register(_leave_the_group)  # not now, since the program's own `finally` may do so
    raise SystemExit(0)


def _leave_the_group() -> None:
    """A group whose threads outlive the interpreter can abort the process."""
    if dist.is_initialized():
        dist.destroy_process_group()
