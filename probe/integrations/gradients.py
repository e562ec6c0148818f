"""What integrations do with gradients: fused clipping, announcing it to the monitor, and finding idle parameters."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from probe.hooks.patches import Patches, Undo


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


class IdleParameters:
    """Finds the trainable parameters that backward passes do not reach.

    It listens for gradients, since `.grad` may have been cleared, or zeroed in place, by the time it is asked.
    """

    def __init__(self, model: nn.Module, patches: Patches) -> None:
        self._unreported = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._reached: set[int] = set()
        for parameter in self._unreported.values():
            patches.add(functools.partial(self._listen, parameter))

    def newly_idle(self) -> list[tuple[str, list[int]]]:
        """The names and shapes of those that got no gradient since the last call. Each is given once."""
        idle = [name for name, p in self._unreported.items() if p.requires_grad and id(p) not in self._reached]
        had_backward_pass, self._reached = bool(self._reached), set()
        return [(name, list(self._unreported.pop(name).shape)) for name in idle if had_backward_pass]

    def _listen(self, parameter: torch.Tensor) -> Undo:
        undo: Undo = parameter.register_post_accumulate_grad_hook(lambda p: self._reached.add(id(p))).remove
        return undo
