"""Notices the launches of Triton kernels. It never imports Triton."""

import functools
import threading
from types import FunctionType, ModuleType
from typing import Any

import torch

from probe.hooks.listeners import listeners
from probe.hooks.patches import Function, Patches, Undo

# Heuristics only add arguments and pass the launch on. An autotuner's trials are part of its one launch.
_LAUNCHERS = {
    "triton.runtime.jit": "JITFunction",
    "triton.runtime.interpreter": "InterpretedFunction",
    "triton.runtime.autotuner": "Autotuner",
}


class _ThreadState(threading.local):
    """Whether one thread is inside a launch."""

    is_launching = False


_thread = _ThreadState()


def watch_launches(patches: Patches) -> None:
    patches.add(_patch_launchers)


def _patch_launchers() -> Undo:
    """Looks anew after compiled code has run, which may have imported Triton."""
    patches = Patches()

    def patch(class_name: str, module: ModuleType) -> None:
        if hasattr(getattr(module, class_name, None), "run"):  # the interpreter of Triton 3.2 has no such method
            patches.wrap(getattr(module, class_name), "run", _noticed)

    for module_name, class_name in _LAUNCHERS.items():
        patches.after_import(module_name, functools.partial(patch, class_name))
    return patches.clear


def _noticed(run: Function) -> Function:
    @functools.wraps(run)
    def launch(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        interceptor = listeners.interceptor
        if torch.compiler.is_dynamo_compiling() or interceptor is None or _thread.is_launching or kwargs.get("warmup"):
            return run(kernel, *args, **kwargs)
        source = source_function(kernel)
        if source is None or source.__module__.startswith("probe."):
            return run(kernel, *args, **kwargs)
        _thread.is_launching = True
        try:
            return interceptor.call_kernel(source, functools.partial(run, kernel), args, kwargs)
        finally:
            _thread.is_launching = False

    return launch


def source_function(kernel: Any) -> FunctionType | None:
    """The Python function under `triton.jit` and its decorators."""
    while kernel is not None and not isinstance(kernel, FunctionType):
        kernel = getattr(kernel, "fn", None)
    return kernel
