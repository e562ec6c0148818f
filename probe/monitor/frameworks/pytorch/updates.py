"""Follows optimizers through their steps, also those that a `GradScaler` skips."""

import functools
from collections.abc import Callable, Iterator, Mapping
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
from probe.monitor.frameworks import Named, Progress
from probe.monitor.frameworks.pytorch import sharded
from probe.monitor.frameworks.pytorch.sharded import ShardedOptimizer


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
        is_trained = [id(parameter) in model_parameters for parameter in parameters_of(optimizer)]
        wrapper = sharded.inside(optimizer)
        if wrapper is None and inner and not any(is_trained):  # as the program gave it to `deepspeed.initialize`
            wrapper = sharded.around(inner[0])
        if wrapper is None:
            followed += inner if inner and (all(is_trained) or isinstance(optimizer, Optimizer)) else [optimizer]
        elif wrapper not in followed:
            followed.append(wrapper)
    return followed


class Updates(Listener):
    """Tells `progress` of the updates of the monitored optimizers."""

    def __init__(
        self,
        optimizers: list[Any],
        sharded_ones: Mapping[int, ShardedOptimizer],
        parameters: Mapping[int, Named],
        progress: Progress,
        on_error: Callable[[Exception], None],
    ) -> None:
        """`sharded_ones` are keyed by their index in `optimizers`, and `parameters` by id."""
        self._optimizers, self._progress, self._on_error = optimizers, progress, on_error
        self._clipping = {index: own for index, own in sharded_ones.items() if own.clips_in_step}
        self._parameters = parameters
        self._delivering: int | None = None  # the one of those whose `step` is running
        self._delivered: set[int] = set()  # the copies that it has had updated so far
        self._indices = {id(optimizer): index for index, optimizer in enumerate(optimizers)}
        self._frames: dict[int, FrameType] = {}  # of each optimizer's outermost `step`
        self._was_skipped = False

    def install(self) -> Undo:
        patches = Patches()
        patches.add(lambda: listen(self))
        for index, optimizer in enumerate(self._optimizers):
            if index in self._clipping:
                patches.wrap(optimizer, "step", functools.partial(self._heard_with_clipping, index))
            elif not isinstance(optimizer, Optimizer):
                patches.wrap(optimizer, "step", functools.partial(self._heard, index))
        return patches.clear

    def update_began(self, optimizer: Optimizer, frame: FrameType) -> None:
        if self._delivering is not None and optimizer in self._clipping[self._delivering].inner:
            self._deliver(self._delivering, optimizer)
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

    def _heard_with_clipping(self, index: int, step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(step)
        def run(*args: Any, **kwargs: Any) -> Any:
            if getattr(self._optimizers[index], "clip_grad", 0):
                self._progress.clipping_began(index)
            self._progress.update_began(index)
            self._delivering, self._delivered = index, set()
            try:
                result = step(*args, **kwargs)
            finally:
                self._delivering = None
            self._progress.update_ended(index, skipped=not self._delivered)
            return result

        return run

    def _deliver(self, index: int, inner: Optimizer) -> None:
        """ZeRO steps the torch optimizer once for each copy, and shows it only that one."""
        shown = {id(copy) for group in inner.param_groups for copy in group["params"]} - self._delivered
        self._delivered |= shown

        def gradients() -> Iterator[tuple[Named, Any]]:
            for key, share in self._clipping[index].shares.items():
                if id(share.copy) in shown and key in self._parameters:
                    yield self._parameters[key], share.of(share.copy.grad)

        self._progress.gradients_delivered(index, gradients)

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
