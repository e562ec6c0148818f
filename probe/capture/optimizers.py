"""Records an optimizer's step as one op."""

from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from probe.capture.calls import PLAIN, Arguments, Call, Callee
from probe.capture.catalog import Catalog
from probe.capture.modules import ModuleNames
from probe.capture.recorder import Recorder
from probe.hooks.arguments import Slots, flatten, tensors_in
from probe.hooks.optimizers import is_caller
from probe.records import Flag


class OptimizerCallee(Callee):
    """An optimizer. Slots are `param.<name>`, `grad.<name>`, `<state>.<name>` and `group<N>.<setting>`."""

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
        return flatten([*self.state().items(), *gradients, *settings]), PLAIN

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
    """Records the optimizers' steps. `frame` is that of the `step` which calls the hook."""

    def __init__(self, recorder: Recorder, catalog: Catalog, names: ModuleNames) -> None:
        self._recorder, self._catalog, self._names = recorder, catalog, names

    def enter(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> None:
        earlier = self._open_call(optimizer)
        if earlier is not None and earlier.frame and is_caller(earlier.frame, frame):
            return  # `super().step()`
        if earlier is not None:
            self._recorder.abandon(earlier)
        with self._recorder.guard():
            callee = OptimizerCallee(optimizer, self._names.parameter_names())
            if self._catalog.admits(callee.op):
                self._recorder.enter(callee, (), {}, frame)

    def leave(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> None:
        call = self._open_call(optimizer)
        if call is not None and call.frame is frame:
            assert isinstance(call.callee, OptimizerCallee)
            with self._recorder.guard():
                self._recorder.leave(call, call.callee.state())

    def _open_call(self, optimizer: torch.optim.Optimizer) -> Call | None:
        calls = self._recorder.thread.open_calls
        return next((call for call in calls if getattr(call.callee, "optimizer", None) is optimizer), None)
