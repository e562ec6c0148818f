"""Finds the modules that a compiled function may call. Their calls are not seen, but their gradients can be."""

import contextlib
import functools
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from probe import torch_internals
from probe.hooks.listeners import Args, Kwargs

_MAX_DEPTH = 4
_MAX_ITEMS = 256  # of a list or a dict; a longer one holds data


def modules_used_by(function: Any, args: Args, kwargs: Kwargs) -> list[nn.Module]:
    """Among its arguments and the variables that its code names. Runs none of the program's code."""
    found: dict[int, nn.Module] = {}
    function = inspect.unwrap(function, stop=lambda inner: isinstance(inner, MethodType))
    level, names = [function, *args, *kwargs.values()], set[str]()
    seen = set(map(id, level))
    for _ in range(_MAX_DEPTH):
        following: list[Any] = []
        for value in level:
            if issubclass(type(value), nn.Module) and type(value).forward is not nn.Module.forward:
                found[id(value)] = value
            else:
                following += _held_by(value, names)
        level = [value for value in following if id(value) not in seen]
        seen.update(map(id, level))
    inner = {id(part) for module in found.values() for part in module.modules() if part is not module}
    return [module for key, module in found.items() if key not in inner]


def _held_by(value: Any, names: set[str]) -> Iterable[Any]:
    """`names` are those that the functions so far use, and a function adds its own."""
    kind = type(value)
    if kind is MethodType:
        return [*_held_by(value.__func__, names), *_attributes(value.__self__, names)]
    if kind is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    if kind is FunctionType:
        return [] if torch_internals.is_torchs_own(value) else list(_variables(value, names))
    if kind in (list, tuple, dict):
        return [] if len(value) > _MAX_ITEMS else list(value.values() if kind is dict else value)
    if issubclass(kind, nn.ModuleList | nn.ModuleDict):
        return list(value.children())
    return [] if issubclass(kind, ModuleType | type) else _attributes(value, names)


def _variables(function: FunctionType, names: set[str]) -> Iterator[Any]:
    own = set(_names_in(function.__code__))
    names |= own
    yield from (function.__globals__[name] for name in sorted(own & function.__globals__.keys()))
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not yet assigned
            yield cell.cell_contents


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _attributes(owner: Any, names: set[str]) -> list[Any]:
    try:
        held = object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return []
    children = dict(owner.named_children()) if issubclass(type(owner), nn.Module) else {}
    return [value for name, value in (held | children).items() if name in names]
