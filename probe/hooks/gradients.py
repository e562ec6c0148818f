"""Finds, among the autograd nodes that a call made, where its gradients come in and where they go out.

Nothing is added to the graph: an extra node changes the order in which gradients are summed, and so their bits.
"""

import bisect
import collections
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from probe import devices, extensions, torch_internals
from probe.hooks.arguments import Slots
from probe.torch_internals import LEAF_SEQUENCE_NUMBER, Node, next_sequence_number, sequence_number, view_base

if _HAS_WALK := extensions.is_usable("probe.hooks._walk"):
    from probe.hooks._walk import find_taps


class Window(NamedTuple):
    """Where a view lies in its base, to cut the view's gradient out of the base's."""

    base_shape: torch.Size
    base_stride: tuple[int, ...]
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, view: torch.Tensor, base: torch.Tensor) -> "Window | None":
        if view.dtype != base.dtype or view.is_nested or base.is_nested or torch_internals.intercepts_dispatch(view):
            return None
        if view.is_conj() != base.is_conj() or view.is_neg() != base.is_neg():  # it shows other values than its base
            return None
        offset = int(view.storage_offset() - base.storage_offset())
        return cls(base.shape, base.stride(), view.shape, view.stride(), offset)

    def cut(self, gradient: torch.Tensor) -> torch.Tensor:
        if gradient.shape != self.base_shape or gradient.layout is not torch.strided:
            return gradient
        if not gradient.is_cpu:
            with torch_internals.unobserved():
                if devices.named(gradient.device.type).has_private_format(gradient):
                    gradient = gradient.cpu().to(gradient.device)
        if gradient.stride() != self.base_stride:
            gradient = gradient.new_empty_strided(self.base_shape, self.base_stride).copy_(gradient)
        return gradient.as_strided(self.shape, self.stride, gradient.storage_offset() + self.offset)


# What makes a node's gradient that of a slot: a window, or the input's dtype where autocast gave the op a cast of it.
Cut = Window | torch.dtype | None
# A gradient that passes a node: its position there, the slot whose gradient it is, the cut, and whether it goes
# straight to a leaf. A plain tuple, since each call makes several.
Tap = tuple[int, str, Cut, bool]


@dataclass(slots=True)
class Wiring:
    arriving: dict[Node, list[Tap]]  # gradients of the call's outputs
    leaving: dict[Node, list[Tap]]  # gradients of its inputs, or parts of them
    handed_back: dict[str, str]  # output slot to input slot, for an untouched input
    term_counts: dict[str, int]  # of the inputs whose gradient is a sum over several taps
    shares_input: bool = False


# An input's edge or id; a node, and the position of its edge that leads there; the input's dtype, if a cast is between.
_Exit = tuple[Any, Node, int, torch.dtype | None]


class InputEdges:
    """Where a call's inputs hung in the graph before it ran."""

    __slots__ = ("_bases", "_first_node", "_has_leaves", "_slots", "_stale", "order")

    def __init__(self, inputs: Slots, writes: bool = False) -> None:
        """`writes`: the call changes an argument, so it asks for the history of all of them at once."""
        self._slots: dict[Any, list[str]] = {}  # by edge, or by id for a leaf
        self._bases: dict[Any, tuple[str, torch.Tensor, torch.Tensor]] = {}
        self._stale: list[tuple[str, torch.Tensor, int]] = []  # views that get a new node when next used
        self._has_leaves = False
        self.order: list[str] = []
        for slot, tensor in inputs:
            if isinstance(tensor, str) or not tensor.requires_grad:
                continue
            base = view_base(tensor)
            node = tensor.grad_fn if base is None or writes else torch_internals.settled_history(tensor)
            if node is None:
                self._has_leaves = True
                if base is not None and base.requires_grad:
                    self._stale.append((slot, tensor, torch_internals.version(tensor)))
            self._slots.setdefault(id(tensor) if node is None else (node, tensor.output_nr), []).append(slot)
            self.order.append(slot)
            if base is not None and (base_node := base.grad_fn) is not None:
                self._bases.setdefault((base_node, base.output_nr), (slot, tensor, base))
        self._first_node = next_sequence_number()

    def wire(self, outputs: Slots, *, by_position: bool) -> Wiring:
        """`by_position`: an op's edges to a tensor that it was given twice follow the order of its arguments."""
        wiring, first, end = Wiring({}, {}, {}, {}), self._first_node, next_sequence_number()
        for slot, view, version in self._stale:
            if torch_internals.version(view) == version and (node := torch_internals.settled_history(view)):
                self._slots.setdefault((node, view.output_nr), []).append(slot)
        for slot, tensor in outputs:
            if isinstance(tensor, str) or not tensor.requires_grad:
                continue
            base = view_base(tensor)
            node = tensor.grad_fn if base is None else torch_internals.settled_history(tensor)
            tap: Tap = (position := tensor.output_nr, slot, None, False)
            if input_slots := self._slots.get((node, position)):
                wiring.handed_back[slot] = input_slots[0]
            elif base is not None:
                node, tap = _through_base(node, tap, tensor, base, range(first, end))
            if node is not None:
                wiring.arriving.setdefault(node, []).append(tap)
        if self._slots and wiring.arriving:
            self._tap_exits(wiring, first, end, by_position)
        return wiring

    def _tap_exits(self, wiring: Wiring, first: int, end: int, by_position: bool) -> None:
        slots_at, has_leaves = self._slots, self._has_leaves
        autocast = has_leaves and torch_internals.any_autocast()
        if _HAS_WALK and not (autocast or wiring.handed_back or self._stale or len(slots_at) < len(self.order)):
            method = torch_internals.SEQUENCE_NUMBER_METHOD
            if found := find_taps(method, wiring.arriving, first, end, slots_at, self._bases, has_leaves):
                wiring.leaving, wiring.term_counts = found
                return
        self._share_out(self._walk(wiring, range(first, end), autocast), wiring, by_position)

    def _walk(self, wiring: Wiring, made: range, autocast: bool) -> list[_Exit]:
        slots_at = self._slots
        exits: list[_Exit] = []
        pending = [node for node in wiring.arriving if sequence_number(node) in made]
        seen = set(pending)
        for node in pending:  # which grows
            for position, edge in enumerate(node.next_functions):
                following = edge[0]
                if edge in slots_at:
                    exits.append((edge, node, position, None))
                elif following is None or following in seen:
                    continue
                elif (number := sequence_number(following)) == LEAF_SEQUENCE_NUMBER:
                    if self._has_leaves and (key := id(getattr(following, "variable", None))) in slots_at:
                        exits.append((key, node, position, None))
                elif autocast and (leaf := _cast_leaf(following)) is not None and id(leaf) in slots_at:
                    # Autocast shares one cast of a weight among all its uses, so stop short of it.
                    exits.append((id(leaf), node, position, leaf.dtype))
                elif number in made:
                    seen.add(following)
                    pending.append(following)
                elif position == 0 and edge in self._bases and torch_internals.is_view_write(node):
                    slot, view, base = self._bases[edge]
                    wiring.leaving.setdefault(node, []).append((0, slot, Window.of(view, base), False))
        return exits

    def _share_out(self, exits: list[_Exit], wiring: Wiring, by_position: bool) -> None:
        """An exit may belong to several slots, or to none."""
        uses: dict[Any, list[tuple[int, int]]] = {key: [] for key, slots in self._slots.items() if len(slots) > 1}
        for key, node, position, _ in exits if uses else ():
            if key in uses:
                bisect.insort(uses[key], (sequence_number(node), position))
        for key, node, position, dtype in exits:
            slots, is_leaf = self._slots[key], type(key) is int
            if slots[0] in wiring.handed_back.values():
                continue  # what arrives for the output includes these
            wiring.shares_input |= len(slots) > 1
            if by_position and key in uses and len(slots) == len(uses[key]):  # one each
                slots = [slots[bisect.bisect_left(uses[key], (sequence_number(node), position))]]
            for slot in slots:
                wiring.leaving.setdefault(node, []).append((position, slot, dtype, is_leaf and dtype is None))
        tapped = [slot for taps in wiring.leaving.values() for _, slot, _, _ in taps]
        if len(set(tapped)) < len(tapped):
            wiring.term_counts = {slot: count for slot, count in collections.Counter(tapped).items() if count > 1}


def _through_base(node: Node, tap: Tap, view: torch.Tensor, base: torch.Tensor, made: range) -> tuple[Node, Tap]:
    """A later in-place change of a view bypasses the view's own node, but never its base's."""
    base_node = base.grad_fn
    if base_node is None or sequence_number(base_node) not in made:
        return node, tap
    is_whole = view.numel() == base.numel()
    if (is_whole or node is None or torch_internals.is_view_write(base_node)) and (window := Window.of(view, base)):
        return base_node, (base.output_nr, tap[1], window, False)
    return node, tap


def _cast_leaf(node: Node) -> torch.Tensor | None:
    return getattr(node.next_functions[0][0], "variable", None) if torch_internals.is_cast(node) else None
