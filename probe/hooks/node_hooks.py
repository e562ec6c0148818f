"""Puts the probe's hooks on autograd nodes at a fraction of torch's cost, which is mostly that of its handle."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from probe import torch_internals
from probe.hooks.patches import Patches


class Hooks(dict[int, Any]):
    """Lighter than torch's `OrderedDict`. Unlike a plain dict, a handle can refer to it weakly."""

    __slots__ = ("__weakref__",)


class NodeHook(functools.partial[None]):
    """A hook of the probe's, whose last argument is a list of its work. Any other is registered by torch, as ever.

    One that comes right after another with the same arguments only adds to that one's list, and gets no handle.
    """

    __slots__ = ()


class LastingHook(functools.partial[None]):
    """One that is never removed, and so gets no handle."""

    __slots__ = ()


class _Handle(weakref.ref[Hooks]):
    """Stands in for a `RemovableHandle`."""

    __slots__ = ("key",)
    key: int
    hooks_dict_ref = weakref.ref.__call__

    def remove(self) -> None:
        if (hooks := self()) is not None:
            hooks.pop(self.key, None)


def register_cheaply(patches: Patches) -> None:
    if hasattr(*torch_internals.REGISTER_NODE_HOOK):
        patches.wrap(*torch_internals.REGISTER_NODE_HOOK, _cheap_for_own_hooks)


def _cheap_for_own_hooks(register_any: Callable[[Hooks | None, Any], tuple[Hooks, Any]]) -> Any:
    def register(hooks: Hooks | None, hook: Any) -> tuple[Hooks, Any]:
        kind = type(hook)
        if kind is not NodeHook and kind is not LastingHook:
            return register_any(hooks, hook)
        if hooks is None:
            hooks = Hooks()
        elif kind is NodeHook:
            last = next(reversed(hooks.values()), None)
            if type(last) is NodeHook and last.args[:-1] == hook.args[:-1]:
                last.args[-1].extend(hook.args[-1])
                return hooks, None
        hooks[key := id(hook)] = hook
        if kind is LastingHook:
            return hooks, None
        handle = _Handle(hooks)
        handle.key = key
        return hooks, handle

    return staticmethod(register)
