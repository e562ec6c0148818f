"""Spares a layer of torch.nn, and the op that does its work, from reading the same tensors twice.

Readings pass from one to the other only if no call was made in between, and no code ran but torch's own.
"""

from torch import nn

from probe import torch_internals

# The summaries and blobs of memory that was read while nothing could change it or free it, by address and order.
Moment = dict[tuple[int, str, bool], tuple[int, int]]


def runs_only_torch(module: nn.Module) -> bool:
    """Whether its call runs no code of the program's. A replaced function shows only in the stack of its ops."""
    return type(module).__module__.startswith("torch.nn.modules.") and torch_internals.is_left_alone(module)


class Relay:
    """For one call of a layer. `calls_seen` is the function mode's count."""

    __slots__ = ("_began", "_inputs", "_op_ended", "_outputs")

    def __init__(self, calls_seen: int, inputs: Moment) -> None:
        self._began, self._inputs = calls_seen, inputs
        self._op_ended = -1
        self._outputs: Moment = {}

    def op_begins(self, calls_seen: int) -> Moment:
        return self._inputs if calls_seen == self._began + 1 else {}

    def op_ends(self, calls_seen: int, outputs: Moment) -> None:
        self._op_ended, self._outputs = calls_seen, outputs

    def layer_ends(self, calls_seen: int) -> Moment:
        return self._outputs if calls_seen == self._op_ended else {}
