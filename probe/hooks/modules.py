"""Notices every call of a module, also a direct one of its `forward`.

Only classes are patched. A hook stored on a module would travel with its copies and break its pickles, and
torch's global hooks see no keywords before a call.
"""

import functools
import operator
import sys
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from probe import torch_internals
from probe.hooks import recursion
from probe.hooks.listeners import listeners
from probe.hooks.patches import Function, Patches


def watch_calls(patches: Patches) -> None:
    patches.wrap(*torch_internals.MODULE_CALL, _observed)


def watch_direct_calls(module_class: type) -> None:
    """Of `module.forward(x)`, for as long as the present interceptor stays."""
    owner = next((cls for cls in module_class.__mro__ if "forward" in vars(cls)), nn.Module)
    if listeners.interceptor is not None and owner is not nn.Module and type(vars(owner)["forward"]) is FunctionType:
        listeners.for_interceptor.wrap(owner, "forward", _Forward)


def _observed(function: Function, is_direct: bool = False) -> Function:
    @functools.wraps(function)
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(module, *args, **kwargs)
        following = listeners.to_progress
        for listener in following:
            listener.call_began(module)
        try:
            waiting = []
            if not is_direct:  # only an interceptor makes those visible, and a monitor's rows must not depend on one
                for listener in listeners.to_modules:
                    if (take := listener.module_began(module, args, kwargs)) is not None:
                        waiting.append(take)
            with recursion.NESTED:
                if (interceptor := listeners.interceptor) is None:
                    result = function(module, *args, **kwargs)
                else:
                    result = interceptor.call_module(module, function, args, kwargs)
            for take in waiting:
                take(result)
            return result
        finally:
            for listener in following:
                listener.call_ended()

    return call


class _Forward:
    """A descriptor that gives the program a `forward` which is noticed, and gives torch the real one."""

    def __init__(self, function: FunctionType) -> None:
        observed = _observed(function, is_direct=True)

        @functools.wraps(function)
        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            interceptor = listeners.interceptor
            if torch.compiler.is_dynamo_compiling() or interceptor is None:
                return function(module, *args, **kwargs)
            if interceptor.is_running(module):  # as for `super().forward()`
                with recursion.NESTED:
                    return function(module, *args, **kwargs)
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
