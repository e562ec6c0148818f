"""Notices the steps of optimizers, through the hooks that torch calls before and after each."""

import functools
import sys
from types import FrameType
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from probe.hooks.listeners import Args, Interceptor, Kwargs, Listener, listeners
from probe.hooks.patches import Patches


def watch_steps(patches: Patches) -> None:
    patches.add(lambda: register_optimizer_step_pre_hook(_before_step).remove)
    patches.add(lambda: register_optimizer_step_post_hook(_after_step).remove)


def torch_optimizers(optimizer: Any) -> list[Optimizer]:
    """Those inside the wrappers of Megatron, DeepSpeed, MMEngine, Accelerate and Lightning."""
    if parts := getattr(optimizer, "chained_optimizers", None):
        return [inner for part in parts for inner in torch_optimizers(part)]
    if (inner := getattr(optimizer, "optimizer", optimizer)) is not optimizer and (found := torch_optimizers(inner)):
        return found
    return [optimizer] if isinstance(optimizer, Optimizer) else []


def is_caller(outer: FrameType, frame: FrameType | None) -> bool:
    """Whether the step in `outer` led to that in `frame`, as `super().step()` does."""
    while frame is not None and frame is not outer:
        frame = frame.f_back
    return frame is not None


def _before_step(optimizer: Optimizer, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Lightning runs forward and backward in a closure, but under a loss scale outside it. Both must look alike."""
    for listener in listeners.to_progress:
        listener.optimizer_began()
    frame, untold = sys._getframe(1), _interceptor_first()

    def begin_update() -> None:
        while untold:
            untold.pop(0).update_began(optimizer, frame)

    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not (untold and callable(closure)):
        begin_update()
        return args, kwargs

    @functools.wraps(closure, updated=())
    def run(*closure_args: Any, **closure_kwargs: Any) -> Any:
        loss = closure(*closure_args, **closure_kwargs)
        begin_update()
        return loss

    return ((args[0], run, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": run})


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    """The interceptor must be told before any of the others ends its step."""
    frame, interceptor = sys._getframe(1), listeners.interceptor
    if interceptor is not None:
        interceptor.update_ended(optimizer, frame)
    for listener in listeners.to_updates:
        if not isinstance(listener, Interceptor):
            listener.update_ended(optimizer, frame)


def _interceptor_first() -> list[Listener]:
    return sorted(listeners.to_updates, key=lambda listener: listener is not listeners.interceptor)
