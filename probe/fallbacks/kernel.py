"""What makes a formula behave as one kernel does.

- It works in float32, or in float64 if given that, and rounds once. Autocast does not reach inside it.
- Its results are new and contiguous.
- No result is computed from another, and those kept only for a backward kernel are detached. The gradient that
  arrives at a result is then all from outside the op, as its backward record says.
- It refuses a form whose meaning the vendor's documents leave open, but not a size or dtype that a chip lacks.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from probe.errors import ProbeError

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Invalid(Exception):
    """The vendor's kernel does not take these arguments either."""


class Unsettled(Exception):
    """Names a form of a call that can only be guessed at."""


def kernel(formula: Callable[_P, _R]) -> Callable[_P, _R]:
    @functools.wraps(formula)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            with _without_autocast([*args, *kwargs.values()]):
                return formula(*args, **kwargs)
        except Invalid as error:
            raise ProbeError(f"{run.__name__}: {error}.") from None
        except Unsettled as error:
            raise ProbeError(
                f"{run.__name__} has no fallback for {error}: the vendor's documents do not settle its result. "
                "To run it, name a function of your own in npu_fallback_map."
            ) from None

    return run


def refuse_given(what: str, **arguments: Any) -> None:
    """For arguments that must be left out. An empty list counts as left out."""
    for name, value in arguments.items():
        if value is not None and not (isinstance(value, list | tuple) and not value):
            raise Unsettled(f"{what} ({name})")


def widened(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_floating_point() or tensor.dtype.itemsize < 2:
        raise Unsettled(f"quantised input ({tensor.dtype})")
    return tensor if tensor.dtype is torch.float64 else tensor.float()


def rounded(result: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return result.to(like.dtype).contiguous()


def _without_autocast(arguments: list[Any]) -> contextlib.AbstractContextManager[Any]:
    for argument in arguments:
        first = argument[0] if isinstance(argument, list | tuple) and argument else argument
        if isinstance(first, torch.Tensor):
            kind = first.device.type
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                return torch.autocast(kind, enabled=False)
    return contextlib.nullcontext()
