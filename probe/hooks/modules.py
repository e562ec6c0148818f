"""Sees every call of a module, also a direct one of its `forward`.

Only classes are patched. A hook stored on a module would travel with its copies and break its pickles, and
torch's global hooks see no keywords before a call.
"""

import functools
import operator
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from probe import torch_internals
from probe.hooks import ops
from probe.hooks.listeners import board
from probe.hooks.patches import Patches

Function = Callable[..., Any]


def watch_calls(patches: Patches) -> None:
    patches.wrap(*torch_internals.MODULE_CALL, _observed)


def watch_direct_calls(patches: Patches, module_class: type) -> None:
    owner = next((cls for cls in module_class.__mro__ if "forward" in vars(cls)), nn.Module)
    if owner is not nn.Module and type(vars(owner)["forward"]) is FunctionType:
        patches.wrap(owner, "forward", _Forward)


def _observed(function: Function, announces: bool = True) -> Function:
    @functools.wraps(function)
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(module, *args, **kwargs)
        watcher = board.watcher
        if watcher is not None:
            watcher.call_began(module)
        try:
            waiting = []
            for listener in board.module_listeners if announces else ():
                if (take := listener(module, args, kwargs)) is not None:
                    waiting.append(take)
            if (capture := board.capture) is None:
                result = function(module, *args, **kwargs)
            elif capture.recorder.thread.open_calls or not capture.records_ops:
                result = capture.call_module(module, function, args, kwargs)
            else:
                with ops.switched_on():  # this may be a thread that has no mode yet
                    result = capture.call_module(module, function, args, kwargs)
            for take in waiting:
                take(result)
            return result
        finally:
            if watcher is not None:
                watcher.call_ended()

    return call


class _Forward:
    """Gives the program a `forward` that records, and gives torch the real one."""

    def __init__(self, function: FunctionType) -> None:
        observed = _observed(function, announces=False)  # a monitor's rows must not depend on a debugger

        @functools.wraps(function)
        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or board.capture is None or board.capture.is_running(module):
                return function(module, *args, **kwargs)  # as for `super().forward()`
            return observed(module, *args, **kwargs)

        self._function, self._recording = function, forward

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        if module is None:
            return self._function
        from_torch = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.")
        return MethodType(self._function if from_torch else self._recording, module)

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle and dill store a script's classes by value, and must store the real function."""
        return operator.getitem, ((self._function,), 0)
