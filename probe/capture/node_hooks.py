"""Puts the probe's hooks on autograd nodes at a fraction of torch's cost, which is mostly that of its handle."""

import collections
import functools
import weakref
from collections.abc import Callable
from typing import Any

from probe import torch_internals
from probe.capture.patches import Patches

Hooks = dict[int, Any]


class NodeHook(functools.partial[None]):
    """A hook of the probe's. Any other is registered by torch, as ever."""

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
        if type(hook) is not NodeHook:
            return register_any(hooks, hook)
        if hooks is None:
            hooks = collections.OrderedDict()
        handle = _Handle(hooks)
        handle.key = key = id(hook)
        hooks[key] = hook
        return hooks, handle

    return staticmethod(register)
