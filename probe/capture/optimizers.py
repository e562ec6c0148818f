"""Records an optimizer's step as one op, from the hooks that torch calls before and after it."""

import functools
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from probe.capture.calls import Arguments, Call, Subject
from probe.capture.catalog import Catalog
from probe.capture.modules import ModuleNames
from probe.capture.recorder import Recorder
from probe.hooks.arguments import Slots, flatten, tensors_in
from probe.records import Flag

StepArguments = tuple[tuple[Any, ...], dict[str, Any]]  # of `step`, with the optimizer first


class OptimizerSubject(Subject):
    """Slots are `param.<name>`, `grad.<name>`, `<state>.<name>` and `group<N>.<setting>`."""

    def __init__(self, optimizer: torch.optim.Optimizer, names: dict[int, str]) -> None:
        super().__init__(f"Optimizer.{type(optimizer).__name__}.step", Flag.CONTAINER)
        self.optimizer, self._names = optimizer, names

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        settings = [
            (f"group{index}.{key}", value)
            for index, group in enumerate(self.optimizer.param_groups)
            for key, value in group.items()
            if key not in ("params", "param_names")
        ]
        gradients = [(f"grad.{name}", p.grad) for name, p in self._parameters() if p.grad is not None]
        return Arguments(flatten([*self.state().items(), *gradients, *settings]))

    def differentiable(self, slots: Slots) -> Slots:
        return []

    def state(self) -> dict[str, torch.Tensor]:
        """All that a step changes."""
        slots = []
        for name, parameter in self._parameters():
            state = self.optimizer.state.get(parameter, {})
            slots += [(f"param.{name}", parameter), *((f"{key}.{name}", value) for key, value in state.items())]
        return dict(tensors_in(flatten(slots)))

    def _parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        parameters = (p for group in self.optimizer.param_groups for p in group["params"])
        for index, parameter in enumerate(parameters):
            if parameter.requires_grad or parameter.grad is not None:
                yield self._names.get(id(parameter), str(index)), parameter


class OptimizerSteps:
    """`frame` is that of the `step` which calls the hook."""

    def __init__(self, recorder: Recorder, catalog: Catalog, names: ModuleNames) -> None:
        self._recorder, self._catalog, self._names = recorder, catalog, names

    def enter(self, optimizer: torch.optim.Optimizer, frame: FrameType, arguments: StepArguments) -> StepArguments:
        """Returns the arguments to go on with."""
        return before_update(arguments, functools.partial(self._begin, optimizer, frame))

    def _begin(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> None:
        earlier = self._open_call(optimizer)
        if earlier is not None and earlier.running and is_caller(earlier.running.frame, frame):
            return  # `super().step()`
        if earlier is not None:
            self._recorder.abandon(earlier)
        with self._recorder.guard():
            subject = OptimizerSubject(optimizer, self._names.parameter_names())
            if self._catalog.admits(subject.op):
                self._recorder.enter(subject, (), {}, frame)

    def leave(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> None:
        call = self._open_call(optimizer)
        if call is not None and call.running and call.running.frame is frame:
            assert isinstance(call.subject, OptimizerSubject)
            with self._recorder.guard():
                self._recorder.leave(call, call.subject.state())

    def _open_call(self, optimizer: torch.optim.Optimizer) -> Call | None:
        calls = self._recorder.thread.open_calls
        return next((call for call in calls if getattr(call.subject, "optimizer", None) is optimizer), None)


def before_update(arguments: StepArguments, begin: Callable[[], None]) -> StepArguments:
    """Calls `begin` once the gradients are there: now, or when the step's closure first returns.

    Lightning runs forward and backward in a closure, but under a loss scale outside it. Both must look alike.
    """
    args, kwargs = arguments
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        begin()
        return arguments
    pending = [begin]

    @functools.wraps(closure, updated=())
    def run(*closure_args: Any, **closure_kwargs: Any) -> Any:
        loss = closure(*closure_args, **closure_kwargs)
        while pending:
            pending.pop()()
        return loss

    return ((args[0], run, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": run})


def is_caller(outer: FrameType, frame: FrameType | None) -> bool:
    while frame is not None and frame is not outer:
        frame = frame.f_back
    return frame is not None
