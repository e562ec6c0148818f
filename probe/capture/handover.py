"""Repairs what torch hands to a function mode, so that passing it on makes the very call that the program made.

Torch looks a function up by name when it hands a call over. If the program has replaced that name with a wrapper,
the mode is handed the wrapper, which is running already and would run twice. Some functions also forget an
argument: `l1_loss` loses its `weight`. The frame that handed the call over still knows both.
"""

from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch

from probe import torch_internals

Function = Callable[..., Any]

_rebuilt: dict[CodeType, FunctionType] = {}


def original_call(
    function: Function, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType | None
) -> tuple[Function, dict[str, Any]]:
    """For a function that is not native. `frame` is the one that called the mode."""
    if frame is None or frame.f_code.co_name != "handle_torch_function":
        return torch_internals.native_function_behind(function) or function, kwargs
    while frame is not None and frame.f_code.co_name == "handle_torch_function":
        frame = frame.f_back
    if frame is None:
        return function, kwargs
    code = frame.f_code
    if code is not getattr(function, "__code__", None):
        if not _replaces(function, frame):
            return function, kwargs
        function = _rebuilt.get(code) or _rebuilt.setdefault(code, FunctionType(code, frame.f_globals))
    names = code.co_varnames[len(args) : code.co_argcount + code.co_kwonlyargcount]
    if len(names) > len(kwargs):
        kwargs = {name: frame.f_locals[name] for name in names if name in frame.f_locals} | kwargs
    return function, kwargs


def _replaces(function: Function, frame: FrameType) -> bool:
    """Whether the program put this function in the place of the one that runs in the frame."""
    if frame.f_code.co_freevars or torch_internals.is_torchs_own(function):
        return False
    name = frame.f_code.co_name
    places = (frame.f_globals.get(name), frame.f_globals.get(name.lstrip("_")), getattr(torch.Tensor, name, None))
    return any(function is found for found in places)
