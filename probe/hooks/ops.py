"""Notices calls of torch's functions, through a `TorchFunctionMode`.

A mode sees functions however they were imported and leaves their identity alone. The rest of this file deals with its
side effects: it is per thread, it is off inside whatever it handles, torch.nn can tell that it is on, and it is not
always handed the call that the program made.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from probe import torch_internals
from probe.hooks.listeners import listeners
from probe.hooks.patches import Function, Patches


class _OpMode(TorchFunctionMode):
    """Hands each call to the interceptor."""

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        interceptor, kwargs = listeners.interceptor, kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if type(func) not in torch_internals.NATIVE_TYPES:
            func, kwargs = original_call(func, args, kwargs, sys._getframe().f_back)
        return func(*args, **kwargs) if interceptor is None else interceptor.call_op(func, args, kwargs, types)


_MODE = _OpMode()
_rebuilt: dict[CodeType, FunctionType] = {}
_holders: set[int] = set()  # threads that have it, not counting the autograd engine's


def switch_on() -> bool:
    """For this thread. Returns whether it was off."""
    if not _holders:
        listeners.for_mode.wrap(
            torch.overrides, "has_torch_function", functools.partial(torch_internals.blind_to, _MODE)
        )
    _holders.add(threading.get_ident())
    return torch_internals.insert_mode(_MODE)


def switch_off() -> None:
    torch_internals.remove_mode(_MODE)
    if torch_internals.backward_pass_id() < 0:  # or else torch puts the mode back as `backward` returns
        _holders.discard(threading.get_ident())
    if not _holders:
        listeners.for_mode.clear()


def forget_other_threads() -> None:
    """After a fork."""
    _holders.intersection_update({threading.get_ident()})


@contextlib.contextmanager
def switched_on() -> Iterator[None]:
    was_holder, was_off = threading.get_ident() in _holders, switch_on()
    try:
        yield
    finally:
        if was_off:
            torch_internals.remove_mode(_MODE)
        if not was_holder:
            _holders.discard(threading.get_ident())
        if not _holders:
            listeners.for_mode.clear()


def suspend() -> Callable[[], object]:
    """Take the mode off this thread's stack. Returns the way back."""
    was_on = torch_internals.remove_mode(_MODE)
    return lambda: was_on and threading.get_ident() in _holders and torch_internals.insert_mode(_MODE)


def extend_reach(patches: Patches) -> None:
    """Carry the mode into backward passes, and into the threads that the program starts."""
    patches.wrap(*torch_internals.ENGINE_RUN, _with_the_mode)
    patches.wrap(threading.Thread, "start", _passing_the_mode_on)


def _with_the_mode(function: Function) -> Function:
    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with listeners.lifted() if torch_internals.compiles_autograd() else switched_on():
            return function(*args, **kwargs)

    return run


def _passing_the_mode_on(start: Function) -> Function:
    @functools.wraps(start)
    def start_thread(thread: threading.Thread) -> None:
        # Daemons do housekeeping, such as pinning memory, at times that differ from run to run.
        if not thread.daemon and listeners.interceptor is not None and "run" not in vars(thread):
            vars(thread)["run"] = functools.partial(_run_thread, thread)
        start(thread)

    return start_thread


def _run_thread(thread: threading.Thread) -> None:
    del vars(thread)["run"]
    with switched_on():
        thread.run()


def run_inside(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Run a Python function of torch with the mode on, through a copy that does not hand the call back to it."""
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    with switched_on():
        return copy(*args, **kwargs)


def original_call(
    function: Function, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType | None
) -> tuple[Function, dict[str, Any]]:
    """The call that the program made, for a function that is not native. `frame` is the one that called the mode.

    Torch looks a function up by name when it hands a call over. If the program has replaced that name with a wrapper,
    the mode is handed the wrapper, which is running already and would run twice. Some functions also forget an
    argument: `l1_loss` loses its `weight`. The frame that handed the call over still knows both.
    """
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
