"""When a tensor's summary may be used again.

We summarise a tensor every time we see it, because `.data`, NumPy, fused optimizers and collectives write to it without
changing its version. A summary is reused only if none of the program's code can have run in between. That is so in
three cases: within one side of a record, or across a view op (`ReadCache`); between a layer of torch.nn and the op that
does its work (`LayerCaches`); and for a gradient on its way between two of torch's own nodes (`GradientCache`).
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from threading import get_ident
from typing import Any

import torch
from torch import nn

from probe import torch_internals

# One tensor as it was read: its layout as JSON, its summary and blob, its storage (or None) and its place in that.
# It is made several times for each call, so it is a plain tuple.
TensorRead = tuple[str, int, int, Any, Any]
# The summaries and blobs of memory that was read while nothing could change it or free it, by address and order.
ReadCache = dict[tuple[int, str, bool], tuple[int, int]]
# Given a tensor, whether to keep its values, and a cache.
CachedRead = Callable[[torch.Tensor, bool, ReadCache], TensorRead]
Readings = dict[str, TensorRead | None]  # by slot
# By a gradient's id: the tensor, its version, whether it was read with values, whether it goes to a leaf, the reading.
KnownGradients = dict[int, tuple[weakref.ref[torch.Tensor], int, bool, bool, TensorRead]]


def runs_only_torch(module: nn.Module) -> bool:
    """Whether its call runs no code of the program's. A replaced function shows only in the stack of its ops."""
    return type(module).__module__.startswith("torch.nn.modules.") and torch_internals.is_left_alone(module)


@dataclass(slots=True)
class CallCount:
    """While it stands still, the program has made no call."""

    seen: int = 0  # by the function mode, listed or not
    is_whole: bool = False  # whether that mode is on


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
    """Keeps the reading of a gradient while that is on its way from one node to the next."""

    def __init__(self, calls: CallCount) -> None:
        self._calls = calls
        self._known: KnownGradients = {}
        self._token: object = None  # changes whenever the program's code may have run
        self._place = 0.0  # the number of the latest node, and a half more if that has yet to run

    def at_node(self, backward_pass: int, node: int, is_early: bool, is_builtin: bool) -> KnownGradients:
        """Nodes run in falling order, so a gap in their numbers may hide one that ran the program's code."""
        token = (backward_pass, self._calls.seen, get_ident()) if is_builtin and self._calls.is_whole else None
        if token is None or token != self._token or not node <= self._place <= node + 1:
            self._known, self._token = {}, token
        self._place = node + 0.5 if is_early else node
        return self._known

    def at_leaf(self, backward_pass: int, gradient: torch.Tensor) -> KnownGradients:
        """For a tensor's own hook. A leaf gets its gradient as soon as that is whole."""
        entry = self._known.pop(id(gradient), None)
        token = (backward_pass, self._calls.seen, get_ident())
        if entry and entry[3] and self._calls.is_whole and token == self._token:
            return {id(gradient): entry}
        return {}
