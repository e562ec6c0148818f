"""What the hooks can tell, and who is listening. The recorder, the monitor and `msprobe dump` are all listeners."""

import abc
import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FrameType, FunctionType
from typing import Any

from torch import nn
from torch.optim import Optimizer

from probe.hooks.collectives.call import Collective, Ending
from probe.hooks.patches import Function, Patches

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
TakeResult = Callable[[Any], None]
ReadScale = Callable[[], float]  # it waits for the device, once for each `update` of the scaler

_SCALER_EVENTS = (
    "scaled",
    "unscaling",
    "unscaled",
    "scaler_stepping",
    "scaler_stepped",
    "optimizer_called",
    "optimizer_skipped",
)


class Listener:
    """Override the methods that are wanted. Only the patches that those need are installed."""

    # ---- progress: told before the other events of a call, so that a step can begin here ----

    def call_began(self, module: nn.Module | None) -> None:
        """None stands for a compiled function."""

    def call_ended(self) -> None: ...

    def optimizer_began(self) -> None: ...

    # ---- modules and optimizers ----

    def module_began(self, module: nn.Module, args: Args, kwargs: Kwargs) -> TakeResult | None:
        """May return a function, which is given the call's result."""

    def update_began(self, optimizer: Optimizer, frame: FrameType) -> None:
        """Once the gradients are there, so after the step's closure if it has one. `frame` is that of `step`."""

    def update_ended(self, optimizer: Optimizer, frame: FrameType) -> None: ...

    # ---- loss scalers that are enabled. The latest listener is told first. ----

    def scaled(self, losses: Any, read_scale: ReadScale) -> None:
        """`losses` is what `scale` returns: a tensor, or several."""

    def unscaling(self, read_scale: ReadScale) -> None: ...

    def unscaled(self, optimizer: Optimizer) -> None: ...

    def scaler_stepping(self, read_scale: ReadScale) -> None:
        """`step` may go on to unscale, and then calls the optimizer or not."""

    def optimizer_called(self, optimizer: Optimizer) -> None: ...

    def optimizer_skipped(self) -> None: ...

    def scaler_stepped(self, optimizer: Optimizer) -> None: ...

    # ---- collectives and device graphs ----

    def collective_began(self, collective: Collective) -> Ending | None:
        """Just before it starts. What this returns is called even if the listener has left by then."""

    def capture_begins(self) -> None:
        """The last moment at which one may wait for a device, until the graph's capture ends."""

    def graph_replayed(self) -> None: ...


class GraphWatcher(abc.ABC):
    """Is shown the graphs of compiled code, and makes their calls. See graphs.py."""

    purpose: Hashable  # what one watcher has prepared serves all those of the same purpose
    sees_modules: bool
    note_error: Callable[[Exception], None]

    @abc.abstractmethod
    def prepare(self, traced: Any) -> Callable[[Any], Any]:
        """Before the backend is given the graph. What this returns is called afterwards, with the way to compile."""

    @abc.abstractmethod
    def call_graph(self, prepared: Any, compiled: Function, inputs: Args) -> Any: ...

    @abc.abstractmethod
    def module_began(self, module: nn.Module, args: Args, kwargs: Kwargs, frame: FrameType) -> TakeResult | None:
        """For a module that is called in a compiled region, but in none of its graphs."""


class Interceptor(Listener, abc.ABC):
    """The one listener through which calls are made, while a step is recorded. A `call_*` returns the call's result."""

    sees_ops = False  # or else only modules
    forces_eager = False
    graph_watcher: GraphWatcher | None = None
    user_functions: Sequence[tuple[Any, str, str]] = ()  # to be wrapped: an owner, its attribute, and the op's name

    @abc.abstractmethod
    def call_op(self, function: Function, args: Args, kwargs: Kwargs, types: Sequence[type]) -> Any:
        """`types` are the classes among the arguments that have a `__torch_function__`."""

    @abc.abstractmethod
    def call_module(self, module: nn.Module, function: Function, args: Args, kwargs: Kwargs) -> Any: ...

    @abc.abstractmethod
    def call_user_function(self, op: str, function: Function, args: Args, kwargs: Kwargs) -> Any: ...

    @abc.abstractmethod
    def call_autograd_function(self, op: str, function: Function, args: Args, kwargs: Kwargs) -> Any: ...

    @abc.abstractmethod
    def call_rebound_op(self, op: str, original: Function, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """`function` has taken the name of the op `original`, and may or may not go on to call it."""

    @abc.abstractmethod
    def call_kernel(self, source: FunctionType, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """`function` launches the Triton kernel that was made from `source`."""

    @abc.abstractmethod
    def call_script(self, script: Any, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """`script` is a function or a method of TorchScript's."""

    @abc.abstractmethod
    def compiled_call_began(self, function: Function, args: Args, kwargs: Kwargs, frame: FrameType) -> TakeResult:
        """What this returns is given the result, or `...` if the call has none that can be seen."""

    @abc.abstractmethod
    def is_running(self, module: nn.Module) -> bool:
        """Whether the innermost open call is this module's."""


class Listeners:
    """Who is listening to what, and the patches that must be lifted while a compiler looks at torch."""

    def __init__(self) -> None:
        self.for_optimizers, self.for_modules = Patches(), Patches()
        self.for_interceptor, self.for_mode = Patches(), Patches()  # the latter while any thread has the function mode
        self.replace(())

    def replace(self, everyone: tuple[Listener, ...]) -> None:
        def overriding(*methods: str) -> tuple[Listener, ...]:
            return tuple(
                one for one in everyone if any(getattr(type(one), m) is not getattr(Listener, m) for m in methods)
            )

        self.everyone = everyone
        self.interceptor = next((one for one in everyone if isinstance(one, Interceptor)), None)
        self.to_progress = overriding("call_began", "call_ended", "optimizer_began")
        self.to_modules = overriding("module_began")
        self.to_updates = overriding("update_began", "update_ended")
        self.to_scalers = overriding(*_SCALER_EVENTS)[::-1]
        self.to_collectives = overriding("collective_began")
        self.to_graphs = overriding("capture_begins", "graph_replayed")

    def lift(self) -> None:
        for patches in (self.for_mode, self.for_interceptor, self.for_modules, self.for_optimizers):
            patches.lift()

    def lower(self) -> None:
        for patches in (self.for_optimizers, self.for_modules, self.for_interceptor, self.for_mode):
            patches.lower()

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        self.lift()
        try:
            yield
        finally:
            self.lower()


listeners = Listeners()
