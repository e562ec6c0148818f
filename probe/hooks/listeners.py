"""The process-wide state of interception: who is listening, and what has been patched for them."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Protocol

from torch import nn, optim

from probe.capture.step import StepCapture
from probe.hooks.patches import Patches

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# Hears of a module's call, and may return a function to be given its result.
ModuleListener = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Callable[[Any], None] | None]


class OptimizerListener(Protocol):
    """`frame` is that of the optimizer's `step`."""

    def update_began(self, optimizer: optim.Optimizer, frame: FrameType, arguments: Arguments) -> Arguments: ...

    def update_ended(self, optimizer: optim.Optimizer, frame: FrameType) -> None: ...


class Watcher(Protocol):
    """Hears of a program's progress whether or not it is being recorded, in order to start and end steps."""

    def call_began(self, module: nn.Module | None) -> None:
        """None stands for a compiled function."""

    def call_ended(self) -> None: ...

    def optimizer_began(self) -> None: ...

    def optimizer_stepped(self) -> None: ...


@dataclass
class Switchboard:
    capture: StepCapture | None = None
    watcher: Watcher | None = None
    optimizer_listeners: tuple[OptimizerListener, ...] = ()  # one for each running monitor
    module_listeners: tuple[ModuleListener, ...] = ()  # come and go while those are there
    for_anyone: Patches = field(default_factory=Patches)  # unless idle
    for_modules: Patches = field(default_factory=Patches)  # while anyone follows their calls
    for_capture: Patches = field(default_factory=Patches)
    for_mode: Patches = field(default_factory=Patches)  # while any thread has the function mode on its stack

    @property
    def is_idle(self) -> bool:
        return self.capture is None and self.watcher is None and not self.optimizer_listeners

    @property
    def follows_modules(self) -> bool:
        return self.capture is not None or self.watcher is not None or bool(self.module_listeners)

    def lift(self) -> None:
        for patches in (self.for_mode, self.for_capture, self.for_modules, self.for_anyone):
            patches.lift()

    def lower(self) -> None:
        for patches in (self.for_anyone, self.for_modules, self.for_capture, self.for_mode):
            patches.lower()

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        self.lift()
        try:
            yield
        finally:
            self.lower()


board = Switchboard()
