"""Notices compiled and scripted code at its boundary, and lets it run as it would.

While it runs, every patch and the function mode are lifted. Dynamo would otherwise trace them, and make other
graphs than in a run without the probe.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import nn

from probe import torch_internals
from probe.hooks import graphs, ops
from probe.hooks.guard import Guard
from probe.hooks.listeners import Listener, TakeResult, listeners
from probe.hooks.patches import Function, Patches, Undo


@dataclass
class _Region:
    """A compiled call that is running."""

    frame: FrameType
    following: tuple[Listener, ...]
    take_result: TakeResult | None
    restore_mode: Callable[[], object]
    stop_watching_graphs: Undo | None = None


class _ThreadState(threading.local):
    """The compiled call that one thread is inside."""

    region: _Region | None = None


_thread = _ThreadState()


def watch_compiled_calls(patches: Patches) -> None:
    """`patches` must not be among those that are lifted: this one also sees a region end."""
    patches.wrap(*torch_internals.SET_EVAL_FRAME, _noticing_regions)


def protect_compilers(patches: Patches) -> None:
    for owner, name in torch_internals.COMPILERS:
        if hasattr(owner, name):
            patches.wrap(owner, name, _unpatched)


def watch_script_functions(patches: Patches) -> None:
    patches.wrap(*torch_internals.SCRIPT_FUNCTION_CALL, _noticing_script)


def watch_script_methods(patches: Patches) -> None:
    patches.wrap(*torch_internals.SCRIPT_METHOD_CALL, _noticing_script)


def _unpatched(function: Function) -> Function:
    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        restore_mode = ops.suspend()
        try:
            with listeners.lifted():
                return function(*args, **kwargs)
        finally:
            restore_mode()

    return run


def _noticing_script(call: Function) -> Function:
    def run(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (interceptor := listeners.interceptor) is None:
            return call(script, *args, **kwargs)
        return interceptor.call_script(script, functools.partial(call, script), args, kwargs)

    return run


def _noticing_regions(set_eval_frame: Function) -> Function:
    def set_and_notice(callback: Any) -> Any:
        if _thread.region is None:
            if callback is not None:
                _enter(sys._getframe(1))
            return set_eval_frame(callback)
        previous = set_eval_frame(callback)
        if _thread.region.frame is sys._getframe(1):
            if _thread.region.stop_watching_graphs is not None:
                _thread.region.stop_watching_graphs()
            torch_internals.with_compiled_result(_thread.region.frame, functools.partial(_leave, _thread.region))
        return previous

    torch_internals.never_compile(set_and_notice)
    return set_and_notice


def _enter(frame: FrameType) -> None:
    found = torch_internals.compiled_call(frame)
    if found is None:
        return
    function, args, kwargs = found
    following = listeners.to_progress
    for listener in following:
        module = None
        with Guard(lambda _: None):
            module = module_behind(function)
        listener.call_began(module)  # which may begin a step
    interceptor = listeners.interceptor
    take_result = None if interceptor is None else interceptor.compiled_call_began(function, args, kwargs, frame)
    region = _thread.region = _Region(frame, following, take_result, ops.suspend())
    listeners.lift()
    if interceptor is not None and (watcher := interceptor.graph_watcher) is not None:
        with Guard(watcher.note_error):
            region.stop_watching_graphs = graphs.watch_region(watcher)


def _leave(region: _Region, result: Any) -> None:
    _thread.region = None
    listeners.lower()
    region.restore_mode()
    try:
        if region.take_result is not None:
            region.take_result(result)
    finally:
        for listener in region.following:
            listener.call_ended()


def module_behind(function: Any) -> nn.Module | None:
    """The module that a compiled function runs, if it is one of its ways in."""
    function = inspect.unwrap(function, stop=lambda inner: hasattr(inner, "__self__"))
    owner = getattr(function, "__self__", function)
    is_entry = owner is function or getattr(function, "__name__", "").endswith(("forward", "call_impl", "__call__"))
    return owner if isinstance(owner, nn.Module) and is_entry else None
