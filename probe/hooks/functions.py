"""Notices what a function mode cannot see: the user's own functions, `autograd.Function`s, and rebound NPU ops."""

import functools
import inspect
import sys
import types
from typing import Any

import torch

from probe import op_facts, torch_internals
from probe.hooks import recursion
from probe.hooks.listeners import Interceptor, listeners
from probe.hooks.patches import Function, Patches, Undo


def watch_function(patches: Patches, owner: Any, attribute: str, op: str) -> None:
    """One of the user's, under the name `op`."""
    stored = inspect.getattr_static(owner, attribute, None)
    if isinstance(owner, type) and isinstance(stored, classmethod):
        patches.wrap(owner, attribute, lambda _: classmethod(_user_function(op, stored.__func__)))
    elif isinstance(owner, type) and isinstance(stored, staticmethod):
        patches.wrap(owner, attribute, lambda function: staticmethod(_user_function(op, function)))
    else:
        patches.wrap(owner, attribute, functools.partial(_user_function, op))


def watch_rebound_ops(patches: Patches) -> None:
    """The ops of torch_npu whose names were bound to plain functions, as `import torch_npu.onnx` does to many."""
    for owner in (sys.modules.get("torch_npu"), vars(torch.ops).get("npu")):
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            # A wrapper that says which op it wraps, as `seed_all`'s do, is noticed as that op.
            if not isinstance(value, types.FunctionType) or isinstance(inspect.unwrap(value), torch_internals.OP_TYPES):
                continue
            op = torch_internals.op_named(f"npu::{name}")
            if op is not None or name in op_facts.table("npu"):
                patches.wrap(owner, name, functools.partial(_rebound_op, f"NPU.{name}", op or value))


def watch_autograd_functions(patches: Patches) -> None:
    base, name = torch_internals.FUNCTION_APPLY

    def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        run, interceptor = getattr(super(base, cls), name), listeners.interceptor
        if interceptor is None or cls.__module__.startswith(("torch.", "probe.analysis.")):
            return run(*args, **kwargs)  # torch's own are plumbing: checkpoints, hooks, DDP; ours replay
        with recursion.NESTED:
            return interceptor.call_autograd_function(f"Function.{cls.__name__}", run, args, kwargs)

    patches.wrap(base, name, lambda _: classmethod(apply))
    if torch_internals.APPLY_IS_NATIVE:
        patches.add(lambda: _rebind_applies(apply))


def _user_function(op: str, function: Function) -> Function:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or (interceptor := _interceptor_of_ops()) is None:
            return function(*args, **kwargs)
        with recursion.NESTED:
            return interceptor.call_user_function(op, function, args, kwargs)

    return call


def _rebound_op(op: str, original: Function, function: Function) -> Function:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or (interceptor := _interceptor_of_ops()) is None:
            return function(*args, **kwargs)
        return interceptor.call_rebound_op(op, original, function, args, kwargs)

    return call


def _interceptor_of_ops() -> Interceptor | None:
    """None also for the probe's own questions, such as `get_npu_format`, which it asks about every tensor."""
    interceptor = listeners.interceptor
    return interceptor if interceptor and interceptor.sees_ops and not torch_internals.is_own_call() else None


def _rebind_applies(apply: Function) -> Undo:
    """Where `swish = Swish.apply` binds native code, no patch lies beneath it. So such globals are replaced."""
    swaps = [
        (names, name, native, types.MethodType(apply, native.__self__))
        for names, name in _holders(len(sys.modules))
        if _is_bound_apply(native := names.get(name, ...))
    ]
    for names, name, _, replacement in swaps:
        names[name] = replacement

    def undo() -> None:
        for names, name, native, replacement in swaps:
            if names.get(name) is replacement:
                names[name] = native

    return undo


@functools.lru_cache(maxsize=1)
def _holders(module_count: int) -> list[tuple[dict[str, Any], str]]:
    """Searched again only after an import."""
    return [
        (vars(module), name)
        for home, module in list(sys.modules.items())
        if type(module) is types.ModuleType and not home.startswith("torch.")
        for name, value in list(vars(module).items())
        if _is_bound_apply(value)
    ]


def _is_bound_apply(value: Any) -> bool:
    if type(value) is not types.BuiltinMethodType or value.__name__ != "apply":
        return False
    return isinstance(value.__self__, type) and issubclass(value.__self__, torch_internals.FUNCTION_APPLY[0])
