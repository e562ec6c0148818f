"""Compiled and scripted code keeps running as it would, and is recorded at its boundary.

While it runs, every patch and the function mode are lifted. Dynamo would otherwise trace them, and make other
graphs than in a run without the probe.
"""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import nn

from probe import torch_internals
from probe.capture.calls import Boundary, Call
from probe.capture.step import StepCapture
from probe.hooks import ops
from probe.hooks.listeners import Watcher, board
from probe.hooks.patches import Patches
from probe.records import Flag

Function = Callable[..., Any]


@dataclass
class _Region:
    frame: FrameType
    watcher: Watcher | None
    capture: StepCapture | None
    call: Call | None
    module: nn.Module | None
    restore_mode: Callable[[], object]


class _ThreadState(threading.local):
    region: _Region | None = None


_thread = _ThreadState()


def watch_compiled_calls(patches: Patches) -> None:
    """`patches` must not be among those that are lifted: this one also sees a region end."""
    patches.wrap(*torch_internals.SET_EVAL_FRAME, _noticing_regions)


def protect_compilers(patches: Patches) -> None:
    for owner, name in torch_internals.COMPILERS:
        if hasattr(owner, name):
            patches.wrap(owner, name, _unpatched)


def record_script_functions(patches: Patches) -> None:
    patches.wrap(*torch_internals.SCRIPT_FUNCTION_CALL, _recording_script)


def record_script_methods(patches: Patches) -> None:
    patches.wrap(*torch_internals.SCRIPT_METHOD_CALL, _recording_script_method)


def _unpatched(function: Function) -> Function:
    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        restore_mode = ops.suspend()
        try:
            with board.lifted():
                return function(*args, **kwargs)
        finally:
            restore_mode()

    return run


def _recording_script(call: Function) -> Function:
    def run(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        if board.capture is None:
            return call(script, *args, **kwargs)
        return board.capture.recorder.observe(
            Boundary(f"Script.{script.name}"), functools.partial(call, script), args, kwargs
        )

    return run


def _recording_script_method(call: Function) -> Function:
    """For a direct call of a scripted module's `forward`, or of another of its methods."""
    as_function = _recording_script(call)

    def run(method: Any, /, *args: Any, **kwargs: Any) -> Any:
        capture = board.capture
        if capture is None or isinstance(capture.innermost_module(), torch.jit.ScriptModule):
            return call(method, *args, **kwargs)
        for module in capture.known_modules() if method.name == "forward" else ():
            if torch_internals.owns_script_method(module, method):
                return capture.call_module(module, lambda _, /, *a, **k: call(method, *a, **k), args, kwargs)
        return as_function(method, *args, **kwargs)

    return run


def _noticing_regions(set_eval_frame: Function) -> Function:
    def set_and_notice(callback: Any) -> Any:
        if _thread.region is None:
            if callback is not None:
                _enter(sys._getframe(1))
            return set_eval_frame(callback)
        previous = set_eval_frame(callback)
        if _thread.region.frame is sys._getframe(1):
            torch_internals.with_compiled_result(_thread.region.frame, functools.partial(_leave, _thread.region))
        return previous

    torch_internals.never_compile(set_and_notice)
    return set_and_notice


def _enter(frame: FrameType) -> None:
    found = torch_internals.compiled_call(frame)
    if found is None:
        return
    function, args, kwargs = found
    module, call, watcher = None, None, board.watcher
    with board.capture.recorder.guard() if board.capture else contextlib.suppress(Exception):
        module = _module_behind(function)
    if watcher is not None:
        watcher.call_began(module)  # which may begin a step
    if (capture := board.capture) is not None:
        running = capture.innermost_module()
        if running is not None and (running is module or torch_internals.compiled_module_inside(running) is not None):
            capture.recorder.thread.open_calls[-1].flags |= Flag.OPAQUE.value
        elif module is not None:
            call = capture.enter_module(module, args, kwargs, frame)
        else:
            name = getattr(function, "__name__", type(function).__name__)
            call = capture.recorder.enter(Boundary(f"Compiled.{name}"), args, kwargs, frame)
        if call is not None:
            call.flags |= Flag.OPAQUE.value
        capture.recorder.thread.blindness += 1
    _thread.region = _Region(frame, watcher, capture, call, module, ops.suspend())
    board.lift()


def _leave(region: _Region, result: Any) -> None:
    _thread.region = None
    board.lower()
    region.restore_mode()
    if region.capture is not None:
        region.capture.recorder.thread.blindness -= 1
        if region.call is not None:
            _record_end(region.capture, region.call, region.module, result)
    if region.watcher is not None:
        region.watcher.call_ended()


def _record_end(capture: StepCapture, call: Call, module: nn.Module | None, result: Any) -> None:
    if result is ...:
        capture.recorder.abandon(call)
    elif module is None:
        capture.recorder.leave(call, result)
    else:
        capture.leave_module(module, call, result)


def _module_behind(function: Any) -> nn.Module | None:
    """The module that a compiled function runs, if it is one of its ways in."""
    function = inspect.unwrap(function, stop=lambda inner: hasattr(inner, "__self__"))
    owner = getattr(function, "__self__", function)
    is_entry = owner is function or getattr(function, "__name__", "").endswith(("forward", "call_impl", "__call__"))
    return owner if isinstance(owner, nn.Module) and is_entry else None
