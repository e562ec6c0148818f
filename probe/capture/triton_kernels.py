"""Records a launch of a Triton kernel as an op. Its slots are the names of the kernel's parameters."""

import functools
import inspect
import sys
from types import FunctionType
from typing import Any

import torch

from probe.capture.calls import Arguments, Binding, Callee
from probe.capture.recorder import Recorder
from probe.capture.triton_access import access_of
from probe.hooks.arguments import flatten
from probe.hooks.graphs import tensors_among
from probe.hooks.listeners import Args, Kwargs
from probe.hooks.patches import Function

_DESTINATIONS = "out"  # as for an op's `out=`, what they held before means nothing


class Kernel(Callee):
    """One kernel."""

    def __init__(self, function: FunctionType) -> None:
        super().__init__(f"Triton.{function.__name__}")
        self._function, self._parameters = function, inspect.signature(function).parameters
        self._constexprs = {name for name, p in self._parameters.items() if "constexpr" in str(p.annotation)}
        self._defaults = {name: p.default for name, p in self._parameters.items() if p.default is not p.empty}

    def arguments(self, args: Args, kwargs: Kwargs) -> Arguments:
        given = self._defaults | dict(zip(self._parameters, args, strict=False)) | kwargs
        values = {name: _unwrapped(given[name]) for name in self._parameters if name in given}
        access = access_of(self._function, tuple(item for item in values.items() if self._decides_branches(*item)))
        named, changed = [], {_DESTINATIONS}
        for name, value in values.items():
            slot = f"{name}_" if name in (_DESTINATIONS, "grid") else name
            if name in access.written and tensors_among(value):
                slot = slot if name in access.read else f"{_DESTINATIONS}.{name}"
                changed.add(slot)
            named.append((slot, value))
        return flatten(named), Binding(changed)

    def _decides_branches(self, name: str, value: Any) -> bool:
        return value is None or type(value) in (bool, str) or (type(value) is int and name in self._constexprs)


@functools.lru_cache(maxsize=4096)
def kernel_of(function: FunctionType) -> Kernel:
    return Kernel(function)


def launch(recorder: Recorder, kernel: Kernel, run: Function, args: Args, kwargs: Kwargs) -> Any:
    with torch.no_grad():  # autograd knows nothing of what a kernel does
        call = recorder.enter(kernel, args, kwargs, sys._getframe(1))
    if call is None:
        return run(*args, **kwargs)
    grid: Any = kwargs.get("grid")
    grids = [grid]

    def remembered(meta: Any) -> Any:
        grids.append(grid(meta))
        return grids[-1]

    error = None
    try:
        return recorder.run_unrecorded(run, *args, **(kwargs | {"grid": remembered} if callable(grid) else kwargs))
    except BaseException as raised:
        error = raised
        raise
    finally:
        with recorder.guard():
            recorder.add_inputs(call, flatten([("grid", _sizes(grids[-1]))]))  # an autotuner's last is its choice
        recorder.leave(call, None, error)


def _sizes(grid: Any) -> Any:
    """Triton's interpreter works a grid out from its own scalars."""
    if not isinstance(grid, tuple | list):
        return grid
    return tuple(size.handle.data.item() if hasattr(size, "handle") else size for size in grid)


def _unwrapped(value: Any) -> Any:
    """The tensor behind a descriptor or `triton.reinterpret`, and the value of a `constexpr`."""
    if isinstance(value, tuple):
        return tuple(map(_unwrapped, value))
    if not type(value).__module__.startswith("triton."):
        return value
    return value.value if type(value).__name__ == "constexpr" else getattr(value, "base", value)
