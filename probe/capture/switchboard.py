"""The process-wide state of interception: who is listening, and what has been patched for them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

from torch import nn

from probe.capture.patches import Patches
from probe.capture.step import StepCapture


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
    for_anyone: Patches = field(default_factory=Patches)  # while there is a capture or a watcher
    for_capture: Patches = field(default_factory=Patches)
    for_mode: Patches = field(default_factory=Patches)  # while any thread has the function mode on its stack

    def lift(self) -> None:
        for patches in (self.for_mode, self.for_capture, self.for_anyone):
            patches.lift()

    def lower(self) -> None:
        for patches in (self.for_anyone, self.for_capture, self.for_mode):
            patches.lower()

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        self.lift()
        try:
            yield
        finally:
            self.lower()


board = Switchboard()
