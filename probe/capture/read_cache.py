"""When a tensor's summary may be used again.

We summarise a tensor every time we see it, because `.data`, NumPy, fused optimizers and collectives write to it without
changing its version. A summary is reused only if none of the program's code can have run in between. That is so in
three cases: within one side of a record, or across a view op (`ReadCache`); between a layer of torch.nn and the op that
does its work (`LayerCaches`); and for a gradient on its way between two of torch's own nodes (`GradientCache`).
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from probe import torch_internals
from probe.hooks.gradients import GradientPort, apply_cut

# One tensor as it was read: its layout as JSON, its summary and blob, its storage (or None) and its place in that.
# It is made several times for each call, so it is a plain tuple.
TensorRead = tuple[str, int, int, Any, Any]
# The summaries and blobs of memory that was read while nothing could change it or free it, by address and order.
ReadCache = dict[tuple[int, str, bool], tuple[int, int]]
CachedRead = Callable[
    [torch.Tensor, bool, ReadCache], TensorRead
]  # given a tensor, whether to keep its values, a cache


def runs_only_torch(module: nn.Module) -> bool:
    """Whether its call runs no code of the program's. A replaced function shows only in the stack of its ops."""
    return type(module).__module__.startswith("torch.nn.modules.") and torch_internals.is_left_alone(module)


class LayerCaches:
    """Passes caches between one call of a layer and its op, if no other call came between. `calls_seen` counts ops."""

    __slots__ = ("_began", "_inputs", "_op_ended", "_outputs")

    def __init__(self, calls_seen: int, inputs: ReadCache) -> None:
        self._began, self._inputs = calls_seen, inputs
        self._op_ended = -1
        self._outputs: ReadCache = {}

    def op_begins(self, calls_seen: int) -> ReadCache:
        return self._inputs if calls_seen == self._began + 1 else {}

    def op_ends(self, calls_seen: int, outputs: ReadCache) -> None:
        self._op_ended, self._outputs = calls_seen, outputs

    def layer_ends(self, calls_seen: int) -> ReadCache:
        return self._outputs if calls_seen == self._op_ended else {}


class GradientCache:
    """Reads each gradient only once on its way from one node to the next, although several calls hook those nodes."""

    def __init__(self, read: CachedRead) -> None:
        self._read = read
        # By id: the tensor, its version and whether with values, whether it goes to a leaf, and the reading.
        self._known: dict[int, tuple[weakref.ref[torch.Tensor], tuple[int, bool], bool, TensorRead]] = {}
        self._token: object = None
        self._place = 0  # twice the number of the latest node, and one more if that has yet to run

    def move_to(self, token: object, node: int, *, has_run: bool) -> None:
        """`token` changes whenever foreign code may have run; None means that it has. Nodes run in falling order."""
        if token is None or token != self._token or not 0 <= self._place - 2 * node <= 2:
            self._known, self._token = {}, token
        self._place = 2 * node if has_run else 2 * node + 1

    def read(
        self, port: GradientPort, gradient: torch.Tensor, with_values: bool, cache: ReadCache, *, is_spent: bool
    ) -> TensorRead:
        """`is_spent`: a kernel has had it, so whoever else gets it must read it again."""
        key, version, (_, _, cut, to_leaf) = id(gradient), torch_internals.version(gradient), port
        entry = self._known.pop(key, None) if is_spent else self._known.get(key)
        if entry and entry[0]() is gradient and entry[1] == (version, with_values):
            _, summary, blob, _, place = reading = entry[3]
            if place is not None:  # views of it need no reading of their own
                cache[place] = summary, blob
            if cut is None:
                return reading
        if cut is not None:  # the part may be a copy, whose address will be used again
            return self._read(apply_cut(cut, gradient), with_values, dict(cache))
        reading = self._read(gradient, with_values, cache)
        if not is_spent:
            self._known[key] = (weakref.ref(gradient), (version, with_values), to_leaf, reading)
        return reading

    def read_delivered(self, token: object, gradient: torch.Tensor, with_values: bool) -> TensorRead:
        """From a tensor's own hook. A leaf gets its gradient as soon as that is whole."""
        if (entry := self._known.pop(id(gradient), None)) and token is not None and token == self._token:
            tensor, state, to_leaf, reading = entry
            if to_leaf and tensor() is gradient and state == (torch_internals.version(gradient), with_values):
                return reading
        return self.read_anew(gradient, with_values)

    def read_anew(self, gradient: torch.Tensor, with_values: bool) -> TensorRead:
        return self._read(gradient, with_values, {})
