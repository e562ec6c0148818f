"""`Adapter`, which is all that the monitors know of a tensor framework, and the look-up of one by name.

To add a framework, add a package here whose `adapter.py` sets `ADAPTER`, and name it in `FRAMEWORKS`.
"""

import abc
import contextlib
import importlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from probe.errors import ProbeError
from probe.hooks.patches import Undo
from probe.monitor.table import Figures

FRAMEWORKS = ("pytorch", "mindspore")  # each is a package here
_ALIASES = {"pt": "pytorch", "torch": "pytorch", "ms": "mindspore"}

Tensor = Any


class Named(NamedTuple):
    """A module or a parameter of the monitored models."""

    vpp_stage: int
    name: str
    value: Any


Delivered = Callable[[], Iterable[tuple[Named, Tensor | None]]]  # parameters and gradients, found only if asked for


class Progress(Protocol):
    """A listener to the loss scale and the optimizers' updates. An optimizer is known by its index."""

    def scale_changed(self, read_scale: Callable[[], float]) -> None: ...

    def gradients_unscaled(self, optimizer: int) -> None: ...

    def clipping_began(self, optimizer: int) -> None:
        """For an optimizer that `clips_in_step`, before `update_began`."""

    def update_began(self, optimizer: int) -> None: ...

    def gradients_delivered(self, optimizer: int, gradients: Delivered) -> None:
        """Such an optimizer is about to apply these, which are unscaled and clipped. There may be several batches."""

    def update_ended(self, optimizer: int, *, skipped: bool) -> None: ...


class ModuleEvents(Protocol):
    """A listener to the calls of modules."""

    def module_began(self, module: Named) -> int | None:
        """Returns the micro-batch of the call, or None if the call is of no interest."""

    def module_recomputed(self, module: Named) -> int | None:
        """The same for a call that is repeated in backward, of which only the gradients are new."""

    def module_tensor(self, module: Named, side: str, slot: str, tensor: Tensor, micro_step: int) -> None:
        """`side` is input, output, grad_input or grad_output."""


class Collective(NamedTuple):
    """One call of a collective."""

    op: str
    arguments: Sequence[tuple[str, Tensor]]  # by position
    sums_gradients: bool = False


# Hears of a collective before it runs, and may return a function to be given it again once it is complete.
CollectiveListener = Callable[[Collective], Callable[[Collective], None] | None]


class Adapter(abc.ABC):
    """Finds and reads one framework's tensors.

    Whatever a `watch_` method is given runs guarded: its errors go to `on_error`, never to the program.
    """

    library_folder: str  # of the framework, whose frames say nothing about where a call came from
    sums_micro_batches = True  # whether a rank's own gradient adds up over a step, or is reduced after each pass

    def __init__(self, model: Any, optimizer: Any, on_error: Callable[[Exception], None]) -> None:
        self.model, self.optimizer, self.on_error = model, optimizer, on_error
        self.optimizers: list[Any] = []
        self.modules: list[Named] = []
        self.parameters: list[Named] = []

    def adopt(self, base: type, modules_of: Callable[[Any], Any], parameters_of: Callable[[Any], Any]) -> None:
        """Check the model, or the list of them, and name its modules and parameters."""
        if self.model is None:
            return
        is_list = isinstance(self.model, list | tuple)
        stages = enumerate(self.model) if is_list else [(-1, self.model)]
        for stage, model in stages:
            if not isinstance(model, base):
                raise ProbeError(
                    f"model must be a {base.__module__.partition('.')[0]} {base.__name__}, or a list of them, not this "
                    f"{type(model).__name__}. Check the config's 'framework' too."
                )
            prefix = f"{stage}:" if is_list else ""
            self.modules += [Named(stage, prefix + name, value) for name, value in modules_of(model)]
            self.parameters += [Named(stage, prefix + name, value) for name, value in parameters_of(model)]

    def rank(self) -> int:
        value = os.environ.get("RANK", "")
        return int(value) if value.isdecimal() else 0

    def pipeline(self) -> tuple[int, list[int]]:
        """This rank's position in its pipeline, and the ranks of that pipeline."""
        return 0, [self.rank()]

    def indices_of(self, optimizer: Any) -> list[int]:
        """For None, those of all optimizers."""
        return [index for index, own in enumerate(self.optimizers) if optimizer is None or own is optimizer]

    def updates_made(self) -> int:
        """By the last optimizer's own count, which a checkpoint restores. 0 if it keeps none."""
        return 0

    def watch_iterations(self, on_end: Callable[[], None]) -> tuple[Callable[[int], None], Undo]:
        """Returns a function to be told of each optimizer's update. Here, that of the last ends an iteration."""

        def updated(optimizer: int) -> None:
            if optimizer == len(self.optimizers) - 1:
                on_end()

        return updated, lambda: None

    def clips_in_step(self, optimizer: int) -> bool:
        """Whether it clips inside its own `step`, and tells `Progress` of that and of the gradients that it applies."""
        return False

    def loss_scale(self) -> float | None:
        """That of the next backward pass, where an optimizer keeps it and divides it out inside its own `step`."""
        return None

    def weight(self, parameter: Named) -> Tensor | None:
        """The part of it that this rank holds."""
        return parameter.value

    def guard(self) -> Any:
        """A context for the monitor's own work."""
        return _reporting_errors(self.on_error)

    def settle(self) -> None:  # noqa: B027
        """Wait for the figures that are still on a device."""

    def end_step(self) -> None: ...  # noqa: B027

    def close(self) -> None: ...  # noqa: B027

    @abc.abstractmethod
    def measure(self, tensor: Tensor, eps: float, count_zeros: bool) -> Figures:
        """On a device, `settle` fills the result in. Zeros may be counted unasked."""

    @abc.abstractmethod
    def is_discrete(self, tensor: Tensor) -> bool: ...

    @abc.abstractmethod
    def trained_by(self, optimizer: int | None) -> list[Named]:
        """The parameters that are not frozen; for None, those of all optimizers."""

    @abc.abstractmethod
    def gradient(self, parameter: Named) -> Tensor | None:
        """Where it is sharded, this rank's part, which may be empty."""

    @abc.abstractmethod
    def moments(self, optimizer: int) -> Iterator[tuple[Named, str, Tensor]]:
        """Each parameter's `exp_avg` and `exp_avg_sq`."""

    @abc.abstractmethod
    def watch_progress(self, progress: Progress) -> Undo: ...

    @abc.abstractmethod
    def watch_modules(self, modules: list[Named], events: ModuleEvents) -> Undo: ...

    @abc.abstractmethod
    def watch_gradient(self, parameter: Named, take: Callable[[Tensor], None]) -> Undo:
        """In each backward pass, `take` gets this rank's own gradient, summed over the step if the job sums it."""

    @abc.abstractmethod
    def watch_collectives(self, listener: CollectiveListener) -> Undo: ...


def framework_named(name: Any) -> str:
    word = str(name).strip().lower()
    if (framework := _ALIASES.get(word, word)) not in FRAMEWORKS:
        raise ProbeError(f"Unknown framework {name!r:.60}. Use pytorch (pt, torch) or mindspore (ms).")
    return framework


def adapter_class(framework: str) -> type[Adapter]:
    """Imports that framework, and no other."""
    try:
        return importlib.import_module(f"probe.monitor.frameworks.{framework}.adapter").ADAPTER  # type: ignore[no-any-return]
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "mindspore"):
            raise
        raise ProbeError(f"The framework is {framework}, but {error.name} is not installed. Install it.") from None


@contextlib.contextmanager
def _reporting_errors(on_error: Callable[[Exception], None]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        on_error(error)
