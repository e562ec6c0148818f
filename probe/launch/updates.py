"""Finds the optimizers of a program that names none, and their updates."""

import functools
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import torch
from torch.optim import Optimizer

from probe import torch_internals
from probe.hooks.install import listen
from probe.hooks.iterations import Iterations
from probe.hooks.listeners import Listener
from probe.hooks.patches import Function, Patches, Undo

# The methods in which a framework makes one update. Each may call torch's optimizers many times, or after an overflow
# not at all, and goes on to write the weights back.
_FRAMEWORK_UPDATES = {
    "deepspeed.runtime.engine": [("DeepSpeedEngine", "_take_model_step")],
    "megatron.core.optimizer.optimizer": [
        ("ChainedOptimizer", "step"),
        ("FP32Optimizer", "step"),
        ("MixedPrecisionOptimizer", "step"),
    ],
}
# These functions of DeepSpeed and of torch's checkpoints step an optimizer only to make it allocate its state.
_STATE_INITIALISERS = ("initialize_optimizer_states", "_init_optim_state")


class _Depth(threading.local):
    """How many of a framework's updates one thread is inside."""

    updates = 0


class AllUpdates(Listener):
    """Tells `iterations` of every update in the process. `on_update` is called before each."""

    def __init__(self, on_update: Callable[[], None]) -> None:
        self.iterations: Iterations | None = None
        self._on_update = on_update
        self._optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()  # by id
        self._have_updated: set[int] = set()
        self._depth = _Depth()
        self._was_skipped = False

    def install(self) -> Undo:
        patches = Patches()
        patches.add(lambda: listen(self))
        for method in ("__init__", "__setstate__"):
            patches.wrap(Optimizer, method, self._registering)
        for name in _FRAMEWORK_UPDATES:
            patches.after_import(name, functools.partial(self._watch_framework, patches))
        return patches.clear

    def optimizers(self) -> list[Optimizer]:
        return list(self._optimizers.values())

    def optimizer_began(self) -> None:
        if not _is_initialising_state():
            self._on_update()

    def update_ended(self, optimizer: Optimizer, frame: FrameType) -> None:
        if not _is_initialising_state():
            self._optimizers[id(optimizer)] = optimizer
            self._have_updated.add(id(optimizer))
            self._updated(optimizer, is_nested=torch_internals.in_nested_optimizer_step())

    def optimizer_skipped(self) -> None:
        self._was_skipped = True

    def scaler_stepped(self, optimizer: Optimizer) -> None:
        """A skipped update counts, or runs with different loss scales would number their steps differently."""
        was_skipped, self._was_skipped = self._was_skipped, False
        if was_skipped:
            self._updated(optimizer)

    def _updated(self, optimizer: Any, *, is_nested: bool = False) -> None:
        if self.iterations is not None:
            self.iterations.updated(optimizer, is_nested=is_nested or self._depth.updates > 0)

    def _registering(self, method: Function) -> Function:
        @functools.wraps(method)
        def register(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
            method(optimizer, *args, **kwargs)
            if not torch.compiler.is_dynamo_compiling() and id(optimizer) not in self._optimizers:
                self._add(optimizer)

        return register

    def _add(self, optimizer: Optimizer) -> None:
        """A new optimizer begins a new phase. Those of the last are not waited for, unless they update again."""
        while self._have_updated:
            self._optimizers.pop(self._have_updated.pop(), None)
        self._optimizers[id(optimizer)] = optimizer
        if self.iterations is not None:
            self.iterations.optimizers_changed()

    def _watch_framework(self, patches: Patches, module: ModuleType) -> None:
        for class_name, method in _FRAMEWORK_UPDATES[module.__name__]:
            if hasattr(owner := getattr(module, class_name, None), method):
                patches.wrap(owner, method, self._as_one_update)

    def _as_one_update(self, method: Function) -> Function:
        @functools.wraps(method)
        def update(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return method(owner, *args, **kwargs)
            self._depth.updates += 1
            try:
                result = method(owner, *args, **kwargs)
            finally:
                self._depth.updates -= 1
            self._updated(owner)
            return result

        return update


def _is_initialising_state() -> bool:
    return any(frame.f_code.co_name in _STATE_INITIALISERS for frame, _ in traceback.walk_stack(sys._getframe()))
