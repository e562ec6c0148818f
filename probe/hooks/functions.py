"""Records what a function mode cannot see: the user's own functions, and their `autograd.Function`s."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from probe import torch_internals
from probe.capture import bound_applies
from probe.capture.calls import Subject
from probe.capture.ops import HOOKModule
from probe.hooks.listeners import board
from probe.hooks.patches import Patches
from probe.records import Flag

Function = Callable[..., Any]


def record_function(patches: Patches, owner: Any, attribute: str, op: str) -> None:
    """The ops that it calls are recorded as well."""
    stored = inspect.getattr_static(owner, attribute, None)
    if isinstance(owner, type) and isinstance(stored, classmethod):
        patches.wrap(owner, attribute, lambda _: classmethod(_recording(op, stored.__func__)))
    elif isinstance(owner, type) and isinstance(stored, staticmethod):
        patches.wrap(owner, attribute, lambda function: staticmethod(_recording(op, function)))
    else:
        patches.wrap(owner, attribute, functools.partial(_recording, op))


def record_autograd_functions(patches: Patches) -> None:
    base, name = torch_internals.FUNCTION_APPLY

    def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        run, capture, op = getattr(super(base, cls), name), board.capture, f"Function.{cls.__name__}"
        if (
            capture is None
            or cls.__module__.startswith(("torch.", "probe.analysis."))
            or not capture.catalog.admits(op)
        ):
            return run(*args, **kwargs)  # torch's own are plumbing: checkpoints, hooks, DDP; ours replay
        return capture.recorder.observe(Subject(op, Flag.CONTAINER), run, args, kwargs)

    patches.wrap(base, name, lambda _: classmethod(apply))
    patches.add(lambda: bound_applies.rebind(apply))


def _recording(op: str, function: Function) -> Function:
    template = HOOKModule(op, function, is_container=True)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or board.capture is None or not board.capture.records_ops:
            return function(*args, **kwargs)
        if torch_internals.is_own_call():
            return function(*args, **kwargs)
        return board.capture.recorder.observe(template, function, args, kwargs)

    return call
