"""Finds, among the autograd nodes that a call made, where its gradients come in and where they go out.

Nothing is added to the graph: an extra node changes the order in which gradients are summed, and so their bits.
"""

import bisect
import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from probe import devices, torch_internals
from probe.devices.errors import computed_on
from probe.hooks.arguments import Slots
from probe.hooks.guard import Guard
from probe.hooks.node_hooks import LastingHook
from probe.summary.tensors import is_plain
from probe.torch_internals import LEAF_SEQUENCE_NUMBER, Node, next_sequence_number, sequence_number, view_base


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

    def shows_all(self, gradient: torch.Tensor) -> bool:
        return self.shape.numel() == gradient.numel() and 0 not in self.stride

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
GradientCut = Window | torch.dtype | None
# A gradient that passes a node: its position there, the slot whose gradient it is, the cut, and whether it goes
# straight to a leaf. A plain tuple, since each call makes several.
GradientPort = tuple[int, str, GradientCut, bool]
Gradients = Sequence["torch.Tensor | None"]  # as a node's hook gets them


@dataclass(slots=True)
class GradientPorts:
    """Where the gradients of one call can be read."""

    arriving: dict[Node, list[GradientPort]]  # gradients of the call's outputs
    leaving: dict[Node, list[GradientPort]]  # gradients of its inputs, or parts of them
    handed_back: dict[str, str]  # output slot to input slot, for an untouched input
    shares_input: bool = False

    @property
    def term_counts(self) -> dict[str, int]:
        return count_terms(self.leaving.values())


def count_terms(leaving: Iterable[Sequence[GradientPort]]) -> dict[str, int]:
    """For each input whose gradient is a sum over several ports, how many they are."""
    slots = [slot for ports in leaving for _, slot, _, _ in ports]
    if len(set(slots)) == len(slots):
        return {}
    return {slot: count for slot, count in collections.Counter(slots).items() if count > 1}


# An input's edge or id; a node, and the position of its edge that leads there; the input's dtype, if a cast is between.
_Exit = tuple[Any, Node, int, torch.dtype | None]


class InputEdges:
    """Where a call's inputs hung in the graph before it ran."""

    __slots__ = ("_bases", "_first_node", "_has_leaves", "_slots", "_stale", "order")

    def __init__(self, inputs: Slots, *, writes: bool = False, first_node: int | None = None) -> None:
        """`writes`: the call changes an argument, so it asks for the history of all of them at once.

        A call that changes none may be looked at after it has run, given the number that its `first_node` was to have.
        """
        self._slots: dict[Any, list[str]] = {}  # by edge, or by id for a leaf
        self._bases: dict[Any, tuple[str, torch.Tensor, torch.Tensor]] = {}
        self._stale: list[tuple[str, torch.Tensor, int]] = []  # views that get a new node when next used
        self._has_leaves = False
        self.order: list[str] = []
        for slot, tensor in inputs:
            if isinstance(tensor, str) or not tensor.requires_grad:
                continue
            base, node = view_base(tensor), tensor.grad_fn if writes else history_of(tensor)
            if node is None:
                self._has_leaves = True
                if base is not None and base.requires_grad:
                    self._stale.append((slot, tensor, torch_internals.version(tensor)))
            self._slots.setdefault(id(tensor) if node is None else (node, tensor.output_nr), []).append(slot)
            self.order.append(slot)
            if base is not None and (base_node := base.grad_fn) is not None:
                self._bases.setdefault((base_node, base.output_nr), (slot, tensor, base))
        self._first_node = next_sequence_number() if first_node is None else first_node

    def find_ports(self, outputs: Slots, *, by_position: bool) -> GradientPorts:
        """`by_position`: an op's edges to a tensor that it was given twice follow the order of its arguments."""
        call_ports, first, end = GradientPorts({}, {}, {}), self._first_node, next_sequence_number()
        for slot, view, version in self._stale:
            if torch_internals.version(view) == version and (node := torch_internals.settled_history(view)):
                self._slots.setdefault((node, view.output_nr), []).append(slot)
        for slot, tensor in outputs:
            if isinstance(tensor, str) or not tensor.requires_grad:
                continue
            base, node = view_base(tensor), history_of(tensor)
            port: GradientPort = (position := tensor.output_nr, slot, None, False)
            if input_slots := self._slots.get((node, position)):
                call_ports.handed_back[slot] = input_slots[0]
            elif base is not None:
                node, port = _through_base(node, port, tensor, base, range(first, end))
            if node is not None:
                call_ports.arriving.setdefault(node, []).append(port)
        if self._slots and call_ports.arriving:
            self._share_out(self._walk(call_ports, range(first, end)), call_ports, by_position)
        return call_ports

    def _walk(self, call_ports: GradientPorts, made: range) -> list[_Exit]:
        slots_at, autocast = self._slots, self._has_leaves and torch_internals.any_autocast()
        exits: list[_Exit] = []
        pending = [node for node in call_ports.arriving if sequence_number(node) in made]
        seen = {None, *pending}
        for node in pending:  # which grows
            for position, edge in enumerate(node.next_functions):
                following = edge[0]
                if edge in slots_at:
                    exits.append((edge, node, position, None))
                elif following in seen:
                    continue
                elif autocast and (leaf := _cast_leaf(following)) is not None and id(leaf) in slots_at:
                    # Autocast shares one cast of a weight among all its uses, so stop short of it.
                    exits.append((id(leaf), node, position, leaf.dtype))
                elif (number := sequence_number(following)) in made:
                    seen.add(following)
                    pending.append(following)
                elif number == LEAF_SEQUENCE_NUMBER:
                    if self._has_leaves and (key := id(getattr(following, "variable", None))) in slots_at:
                        exits.append((key, node, position, None))
                elif position == 0 and edge in self._bases and torch_internals.is_view_write(node):
                    slot, view, base = self._bases[edge]
                    call_ports.leaving.setdefault(node, []).append((0, slot, Window.of(view, base), False))
        return exits

    def _share_out(self, exits: list[_Exit], call_ports: GradientPorts, by_position: bool) -> None:
        """An exit may belong to several slots, or to none."""
        uses: dict[Any, list[tuple[int, int]]] = {}
        for key, node, position, _ in exits:
            if len(self._slots[key]) > 1:
                bisect.insort(uses.setdefault(key, []), (sequence_number(node), position))
        for key, node, position, dtype in exits:
            slots, is_leaf = self._slots[key], type(key) is int
            if call_ports.handed_back and slots[0] in call_ports.handed_back.values():
                continue  # what arrives for the output includes these
            if key in uses:
                call_ports.shares_input = True
                if by_position and len(slots) == len(uses[key]):  # one each
                    slots = [slots[bisect.bisect_left(uses[key], (sequence_number(node), position))]]
            for slot in slots:
                call_ports.leaving.setdefault(node, []).append((position, slot, dtype, is_leaf and dtype is None))


def history_of(tensor: torch.Tensor) -> Node | None:
    """Its `grad_fn`, asked for without changing the graph."""
    return tensor.grad_fn if view_base(tensor) is None else torch_internals.settled_history(tensor)


def _through_base(
    node: Node, port: GradientPort, view: torch.Tensor, base: torch.Tensor, made: range
) -> tuple[Node, GradientPort]:
    """A later in-place change of a view bypasses the view's own node, but never its base's."""
    base_node = base.grad_fn
    if base_node is None or sequence_number(base_node) not in made:
        return node, port
    is_whole = view.numel() == base.numel()
    if (is_whole or node is None or torch_internals.is_view_write(base_node)) and (window := Window.of(view, base)):
        return base_node, (base.output_nr, port[1], window, False)
    return node, port


def _cast_leaf(node: Node) -> torch.Tensor | None:
    return getattr(node.next_functions[0][0], "variable", None) if torch_internals.is_cast(node) else None


def apply_cut(cut: GradientCut, gradient: torch.Tensor) -> torch.Tensor:
    """The part of a node's gradient that belongs to a slot."""
    if cut is None or not is_plain(gradient) or (not gradient.is_cpu and devices.is_capturing()):
        return gradient
    with torch_internals.unobserved_arithmetic(gradient.requires_grad):
        gradient = gradient.detach() if gradient.requires_grad else gradient
        return computed_on(gradient, lambda: cut.cut(gradient) if isinstance(cut, Window) else gradient.to(cut))


class GradientSums:
    """Adds up the gradients of the inputs that one call used several times, in one backward pass."""

    __slots__ = ("_terms_left", "_totals")

    def __init__(self, term_counts: Mapping[str, int]) -> None:
        self._terms_left = dict(term_counts)
        self._totals: dict[str, torch.Tensor] = {}

    def add(self, slot: str, term: torch.Tensor | None) -> torch.Tensor | None:
        """Returns the sum once it is whole."""
        if term is not None:
            self._totals[slot] = _added(self._totals[slot], term) if slot in self._totals else term
        self._terms_left[slot] -= 1
        return None if self._terms_left[slot] else self._totals.pop(slot, None)

    def take_rest(self) -> Iterator[tuple[str, torch.Tensor]]:
        """At the end of a pass, which may have left some terms out."""
        while self._totals:
            yield self._totals.popitem()


def _added(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    if not first.is_cpu and devices.is_capturing():
        return first  # it will not be read, and the sum would join the program's graph
    if not (is_plain(first) and is_plain(second)):
        with torch.no_grad():  # only its own class or transform can add it
            return computed_on(first, lambda: first + second)
    if first.is_sparse:  # only a dense tensor can take a sparse one
        first, second = second, first
    with torch_internals.unobserved_arithmetic(first.requires_grad or second.requires_grad):
        return computed_on(first, lambda: first.add(second))


Receive = Callable[[bool, str, torch.Tensor], None]  # whether it is an output's gradient, the slot, and the gradient


class GradientWatch:
    """Gives each whole gradient of one call to a callback, in every backward pass for as long as the graph lives.

    A gradient that covers all of its base is given as it is, so its elements may be in another order or dtype.
    """

    __slots__ = ("_on_error", "_receive", "_sums", "_term_counts")

    def __init__(self, call_ports: GradientPorts, receive: Receive, on_error: Callable[[Exception], None]) -> None:
        self._receive, self._on_error, self._term_counts = receive, on_error, call_ports.term_counts
        self._sums: dict[int, GradientSums] = {}  # by backward pass
        # No hook refers to a node, which would make a cycle through C++.
        for node, ports in call_ports.arriving.items():
            for position, slot, cut, _ in ports:
                node.register_prehook(LastingHook(self._take, True, position, slot, cut))
                if slot in call_ports.handed_back:
                    node.register_prehook(LastingHook(self._take, False, position, call_ports.handed_back[slot], cut))
        for node, ports in call_ports.leaving.items():
            for position, slot, cut, _ in ports:
                node.register_hook(LastingHook(self._take, False, position, slot, cut))

    @torch_internals.hidden_from_dynamo
    def _take(
        self, of_output: bool, position: int, slot: str, cut: GradientCut, gradients: Gradients, _: Gradients = ()
    ) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        try:  # as `Guard` would, in less time
            with torch_internals.no_torch_function():
                gradient, is_term = gradients[position], not of_output and slot in self._term_counts
                if gradient is not None and type(cut) is Window and (is_term or not cut.shows_all(gradient)):
                    gradient = apply_cut(cut, gradient)
                if is_term:
                    gradient = self._sums_of_pass().add(slot, gradient)
                if gradient is not None:
                    self._receive(of_output, slot, gradient)
        except Exception as error:
            self._on_error(error)

    def _sums_of_pass(self) -> GradientSums:
        if (backward_pass := torch_internals.backward_pass_id()) not in self._sums:
            self._sums[backward_pass] = GradientSums(self._term_counts)
            torch_internals.at_end_of_backward(functools.partial(self._finish, backward_pass))
        return self._sums[backward_pass]

    @torch_internals.hidden_from_dynamo
    def _finish(self, backward_pass: int) -> None:
        for slot, total in self._sums.pop(backward_pass).take_rest():
            with Guard(self._on_error):
                self._receive(False, slot, total)
