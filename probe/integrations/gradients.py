"""Gradient clipping: fused where the optimizer can do that, and announced to the monitor."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from probe.hooks.patches import Patches


def clip_by_norm(
    optimizer: Optimizer, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2.0, **options: Any
) -> Any:
    """`clip_grad_norm_` for all the parameters of an optimizer. Returns the norm from before."""
    fused = getattr(optimizer, "clip_grad_norm_fused_", None)
    if fused is None or options.get("error_if_nonfinite"):  # which the fused one cannot do
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type, **options)
    return fused(max_norm, norm_type)


def announce(patches: Patches, owner: Any, name: str, before: Callable[[], None]) -> None:
    """Call `before` ahead of each call of a function that clips."""

    def announcing(clip: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(clip)
        def call(*args: Any, **kwargs: Any) -> Any:
            before()
            return clip(*args, **kwargs)

        return call

    patches.wrap(owner, name, announcing)
