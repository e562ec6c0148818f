"""Reaches `swish = Swish.apply` in the releases of torch where that binds native code, which no patch lies beneath."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from probe import torch_internals
from probe.hooks.patches import Undo


def rebind(apply: Callable[..., Any]) -> Undo:
    """Make the global names of modules that hold such a method call `apply` instead, with the class first."""
    swaps = [
        (names, name, native, types.MethodType(apply, native.__self__))
        for names, name in (_holders(len(sys.modules)) if torch_internals.APPLY_IS_NATIVE else ())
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
