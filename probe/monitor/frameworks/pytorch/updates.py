"""Follows optimizers through their steps, also those that a `GradScaler` skips."""

import functools
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from torch.optim import Optimizer

from probe.errors import ProbeError
from probe.hooks import loss_scalers
from probe.hooks.guard import Guard
from probe.hooks.install import listen
from probe.hooks.listeners import Listener, ReadScale
from probe.hooks.optimizers import is_caller, torch_optimizers
from probe.hooks.patches import Patches, Undo
from probe.monitor.frameworks import Progress


def parameters_of(optimizer: Any) -> list[Any]:
    return [p for inner in torch_optimizers(optimizer) for group in inner.param_groups for p in group["params"]]


def states_of(optimizer: Any) -> dict[int, Any]:
    """By the `id` of each parameter."""
    states = [getattr(inner, "optim", inner).state for inner in torch_optimizers(optimizer)]  # ZeRO's is inside
    return {id(tensor): entry for state in states for tensor, entry in state.items() if isinstance(entry, Mapping)}


def to_follow(given: Any, model_parameters: set[int]) -> list[Any]:
    """A wrapper is followed itself where the optimizer inside it trains copies, which the wrapper writes back."""
    is_many = isinstance(given, list | tuple | Mapping)
    listed = [] if given is None else [given] if not is_many else given.values() if hasattr(given, "values") else given
    followed: list[Any] = []
    for optimizer in listed:
        if not callable(getattr(optimizer, "step", None)):
            raise ProbeError(f"optimizer must have a step() method, which this {type(optimizer).__name__} lacks.")
        inner = torch_optimizers(optimizer)
        is_direct = all(id(parameter) in model_parameters for parameter in parameters_of(optimizer))
        followed += inner if inner and (is_direct or isinstance(optimizer, Optimizer)) else [optimizer]
    return followed


class Updates(Listener):
    """Tells `progress` of the updates of the monitored optimizers."""

    def __init__(self, optimizers: list[Any], progress: Progress, on_error: Callable[[Exception], None]) -> None:
        self._optimizers, self._progress, self._on_error = optimizers, progress, on_error
        self._indices = {id(optimizer): index for index, optimizer in enumerate(optimizers)}
        self._frames: dict[int, FrameType] = {}  # of each optimizer's outermost `step`
        self._was_skipped = False

    def install(self) -> Undo:
        patches = Patches()
        patches.add(lambda: listen(self))
        for index, optimizer in enumerate(self._optimizers):
            if not isinstance(optimizer, Optimizer):
                patches.wrap(optimizer, "step", functools.partial(self._heard, index))
        return patches.clear

    def update_began(self, optimizer: Optimizer, frame: FrameType) -> None:
        index = self._indices.get(id(optimizer))
        if index is None or (index in self._frames and is_caller(self._frames[index], frame)):
            return  # as for `super().step()`
        self._frames[index] = frame
        self._progress.update_began(index)

    def update_ended(self, optimizer: Optimizer, frame: FrameType) -> None:
        index = self._indices.get(id(optimizer), -1)
        if self._frames.get(index) is frame:
            del self._frames[index]
            skipped = False
            with Guard(self._on_error):
                skipped = loss_scalers.found_overflow(optimizer)
            self._progress.update_ended(index, skipped=skipped)

    def _heard(self, index: int, step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(step)
        def run(*args: Any, **kwargs: Any) -> Any:
            self._progress.update_began(index)
            result = step(*args, **kwargs)
            has_failed = isinstance(result, tuple) and result[:1] == (False,)  # Megatron's way to report an overflow
            self._progress.update_ended(index, skipped=has_failed)
            return result

        return run

    # ---- what a GradScaler does ----

    def scaled(self, losses: Any, read_scale: ReadScale) -> None:
        with Guard(self._on_error):
            self._progress.scale_changed(read_scale)

    def unscaled(self, optimizer: Optimizer) -> None:
        for index in self._indices_in(optimizer):
            self._progress.gradients_unscaled(index)

    def optimizer_skipped(self) -> None:
        self._was_skipped = True

    def scaler_stepped(self, optimizer: Optimizer) -> None:
        was_skipped, self._was_skipped = self._was_skipped, False
        if not was_skipped:
            return
        if not self._optimizers:
            self._progress.update_ended(-1, skipped=True)
        for index in self._indices_in(optimizer):
            self._progress.update_began(index)
            self._progress.update_ended(index, skipped=True)

    def _indices_in(self, optimizer: Any) -> list[int]:
        known = dict.fromkeys(map(id, [optimizer, *torch_optimizers(optimizer)]))
        return [self._indices[key] for key in known if key in self._indices]
