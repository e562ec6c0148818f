"""Finds the trainable parameters that backward passes do not reach."""

import functools

import torch
from torch import nn

from probe.hooks.patches import Patches, Undo


class IdleParameters:
    """It listens for gradients, since `.grad` may have been cleared, or zeroed in place, by the time it is asked."""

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
