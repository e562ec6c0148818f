"""Adds taps to a copy of a traced graph: calls of an op that only reports the tensors at the boundary of a call.

A tap returns nothing, so the graph computes and aliases as before, but the compiler has to store what a tap reads.
When the backward pass is traced, hooks on its nodes add the taps for gradients.
"""

import collections
import contextlib
import functools
import inspect
import itertools
import operator
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, Protocol

import torch
from torch import fx

from probe import torch_internals
from probe.hooks import graphs
from probe.hooks.gradients import InputEdges
from probe.hooks.graphs import Frame, Mark, ModuleCall, ModuleFinder, TracedGraph, tensors_among
from probe.hooks.listeners import Args, Kwargs
from probe.hooks.patches import Function
from probe.hooks.whole_gradients import BySlot, WholeGradients

_BEGIN, _END, _GRADIENTS = range(3)
_PRINTED_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)')


@dataclass(frozen=True)
class _Place:
    """Stands for the tensor at one position among those of a tap."""

    position: int
    requires_grad: bool


@dataclass
class TappedCall:
    """A call of a module or an op in a tapped graph."""

    callee: ModuleFinder | Function
    frames: list[Frame]  # from the compiled one down to that which makes the call
    arguments: tuple[Args, Kwargs] = field(default_factory=lambda: ((), {}))
    result: Any = None


class TapListener(Protocol):
    """Is told what the taps of one run see. Calls are known by their number in the graph."""

    def began(self, number: int, tensors: list[torch.Tensor], autocast: str) -> None: ...

    def ended(self, number: int, tensors: list[torch.Tensor]) -> None: ...

    def differentiated(self, number: int, arrived: dict[int, torch.Tensor], left: dict[int, torch.Tensor]) -> None:
        """The gradients of the call's outputs and of its inputs, by their position among the tensors of its taps."""


def filled(template: Any, tensors: Sequence[torch.Tensor]) -> tuple[Any, dict[int, int]]:
    """The arguments or the result of a tapped call. Also the position of each tensor in them, by its id."""
    positions = {}

    def fill(place: Any) -> Any:
        if not isinstance(place, _Place):
            return place
        tensor = tensors[place.position].detach().requires_grad_(place.requires_grad)
        positions[id(tensor)] = place.position
        return tensor

    return _mapped(template, fill), positions


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(_mapped(item, change) for item in value)
    if isinstance(value, dict):
        return {key: _mapped(item, change) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*_mapped((value.start, value.stop, value.step), change))
    return change(value)


# ---- placing taps ----


def op_of(node: fx.Node) -> tuple[Function, Args] | None:
    """The function that a function mode would be handed for a node, and its arguments. None if it makes no tensor."""
    if node.op not in ("call_function", "call_method") or not tensors_among(node.meta.get("example_value")):
        return None
    args, name = node.args, getattr(node.target, "__name__", str(node.target))
    if node.op == "call_function" and getattr(operator, name, None) is not node.target:
        return (node.target, args) if callable(node.target) else None
    if node.op == "call_function":
        name = f"__{name.rstrip('_')}__"
        if len(args) == 2 and not _is_tensor(args[0]):
            name, args = f"__r{name[2:]}", args[::-1]
    method = getattr(torch.Tensor, name, None)
    return (method, args) if method is not None and _is_tensor(args[0]) else None


def _with_defaults(function: Function, args: Args, kwargs: Kwargs) -> Kwargs:
    """A Python function of torch hands a mode all its arguments, so an eager record has them."""
    if not isinstance(function, FunctionType):
        return kwargs
    later = list(inspect.signature(function).parameters.values())[len(args) :]
    return {one.name: one.default for one in later if one.default is not one.empty} | kwargs


def _is_tensor(value: Any) -> bool:
    return isinstance(value, fx.Node) and isinstance(value.meta.get("example_value"), torch.Tensor)


def marks_by_node(marks: Sequence[Mark]) -> dict[fx.Node | fx.Graph, list[Mark]]:
    """By the node that they follow, or by their graph if they come before all its ops."""
    following = collections.defaultdict(list)
    for mark in marks:
        following[torch_internals.surviving_node(mark.after) or mark.graph].append(mark)
    return following


def ops_in(traced: TracedGraph) -> Iterator[tuple[fx.Node, Function, ModuleCall | None]]:
    """Each op that can be tapped, with the innermost traced call around it."""
    marks, open_calls = marks_by_node(traced.marks), list[ModuleCall]()

    def walk(module: Any) -> Iterator[tuple[fx.Node, Function, ModuleCall | None]]:
        for node in (module.graph, *module.graph.nodes):
            if isinstance(node, fx.Node) and torch_internals.is_checkpoint(node):
                yield from walk(module.get_submodule(node.all_input_nodes[0].target))
            elif isinstance(node, fx.Node) and (op := op_of(node)) is not None:
                yield node, op[0], open_calls[-1] if open_calls else None
            for mark in marks.get(node, ()):
                if mark.is_end:
                    open_calls.pop()
                else:
                    open_calls.append(mark.call)

    return walk(traced.module)


def with_taps(
    traced: TracedGraph, modules: set[ModuleCall], ops: set[fx.Node]
) -> tuple[fx.GraphModule, list[TappedCall]]:
    """A copy of the graph in which these calls are tapped, and the calls by their numbers."""
    _tap_op()
    marks = marks_by_node([mark for mark in traced.marks if mark.call in modules])
    calls: list[TappedCall] = []
    begun: dict[ModuleCall | fx.Node, tuple[int, fx.Node]] = {}
    latest: dict[fx.Graph, fx.Node] = {}

    def add(graph: fx.Graph, function: Function, *args: Any) -> fx.Node:
        """Each is given the one before it, so that no pass over the graph changes their order."""
        latest[graph] = graph.call_function(function, (*args, latest.get(graph)))
        return latest[graph]

    def begin(graph: fx.Graph, copies: dict[fx.Node, fx.Node], key: Any, call: TappedCall, arguments: Any) -> None:
        call.arguments, nodes = _template(arguments, copies)
        begun[key] = len(calls), add(graph, _call_begins, len(calls), nodes)
        calls.append(call)

    def end(graph: fx.Graph, copies: dict[fx.Node, fx.Node], key: Any, result: Any) -> None:
        number, beginning = begun.pop(key)
        calls[number].result, nodes = _template(result, copies)
        add(graph, _call_ends, number, nodes, beginning)

    def before(graph: fx.Graph, copies: dict[fx.Node, fx.Node], node: fx.Node) -> None:
        if node in ops and (op := op_of(node)) is not None:
            frames = [(file, int(line), name) for file, line, name in _PRINTED_FRAME.findall(node.stack_trace or "")]
            begin(graph, copies, node, TappedCall(op[0], frames), (op[1], _with_defaults(*op, dict(node.kwargs))))

    def after(graph: fx.Graph, copies: dict[fx.Node, fx.Node], node: fx.Node | fx.Graph) -> None:
        if node in begun:
            end(graph, copies, node, node)
        for mark in marks.get(node, ()):
            if mark.is_end:
                end(graph, copies, mark.call, mark.call.result)
            else:
                call = TappedCall(ModuleFinder(mark.call), mark.call.frames)
                begin(graph, copies, mark.call, call, (mark.call.args, mark.call.kwargs))

    return graphs.copy_of(traced.module, before, after), calls


def _template(value: Any, copies: dict[fx.Node, fx.Node]) -> tuple[Any, list[fx.Node]]:
    """The value with a place for each tensor, and the nodes that hold those tensors."""
    nodes: list[fx.Node] = []
    places: list[_Place] = []

    def place(example: Any) -> Any:
        if not isinstance(example, torch.Tensor):
            return torch_internals.Untraced()
        places.append(_Place(len(places), example.requires_grad))
        return places[-1]

    def replace(leaf: Any) -> Any:
        if not isinstance(leaf, fx.Node):
            return leaf
        if leaf not in copies or not tensors_among(leaf.meta.get("example_value")):
            return torch_internals.Untraced()
        nodes.append(copies[leaf])
        return _mapped(leaf.meta["example_value"], place)

    return _mapped(value, replace), nodes


# ---- what the graph calls: once, if the backend traces it, or else in each run ----


class _Thread(threading.local):
    """The graph that one thread is tracing or running."""

    turns: Iterator[int] = itertools.count()  # numbers its taps, forward and then backward
    reports: "Reports | None" = None  # None while a backend tries a graph out


_thread = _Thread()


@fx.node.has_side_effect
def _call_begins(number: int, values: list[Any], _previous: object) -> InputEdges | None:
    if number == 0:
        _thread.turns = itertools.count()
    tensors, autocast = tensors_among(values), ""
    for kind in {tensor.device.type for tensor in tensors}:
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            autocast = str(torch.get_autocast_dtype(kind)).removeprefix("torch.")
    edges = InputEdges(_by_position(tensors)) if torch.is_grad_enabled() else None
    _tap(tensors, [next(_thread.turns), number, _BEGIN], autocast)
    return edges


@fx.node.has_side_effect
def _call_ends(number: int, values: list[Any], edges: InputEdges | None, _previous: object) -> None:
    tensors = tensors_among(values)
    if edges is not None and (ports := edges.find_ports(_by_position(tensors), by_position=False)).arriving:
        WholeGradients(ports, functools.partial(_tap_gradients, _thread.turns, number))
    _tap(tensors, [next(_thread.turns), number, _END])


def _tap_gradients(turns: Iterator[int], number: int, arrived: BySlot, left: BySlot) -> None:
    positions = [*map(int, arrived), *map(int, left)]
    _tap([*arrived.values(), *left.values()], [next(turns), number, _GRADIENTS, len(arrived), *positions])


def _by_position(tensors: list[torch.Tensor]) -> list[tuple[str, torch.Tensor | str]]:
    return [(str(position), tensor) for position, tensor in enumerate(tensors)]


def _tap(tensors: list[torch.Tensor], label: list[int], autocast: str = "") -> None:
    # A compiler takes an op's device from its tensors, so there must be one.
    _tap_op()([tensor.detach() for tensor in tensors] or [torch.zeros(1, device="cpu")], label, autocast)


# ---- the op ----

_libraries: list[torch.library.Library] = []  # an op lasts as long as its library


@functools.cache
def _tap_op() -> Any:
    library = torch.library.Library("probe", "FRAGMENT")
    _libraries.append(library)
    # It reads any layout, and a device's graph would not call it again.
    tags = [getattr(torch.Tag, name) for name in ("flexible_layout", "cudagraph_unsafe") if hasattr(torch.Tag, name)]
    library.define("tap(Tensor[] tensors, int[] label, str autocast) -> ()", tags=tuple(tags))
    library.impl("tap", _report, "CompositeExplicitAutograd")
    torch.library.register_fake("probe::tap", lambda *_: None, lib=library)
    torch_internals.keep_calls(torch.ops.probe.tap.default)
    return torch.ops.probe.tap.default


def _report(tensors: list[torch.Tensor], label: list[int], autocast: str) -> None:
    if _thread.reports is not None:
        _thread.reports.add(tensors, label, autocast)


class Reports:
    """Hands what the taps of one run see to a listener, in the order of the program. Inductor runs some early."""

    def __init__(self, listener: TapListener) -> None:
        self._listener = listener
        self._turn = self._forward_turns = 0
        self._early: dict[int, tuple[list[torch.Tensor], list[int], str]] = {}

    @contextlib.contextmanager
    def of_one_pass(self) -> Iterator[None]:
        """The first is the forward pass."""
        previous, _thread.reports, self._turn = _thread.reports, self, self._forward_turns
        try:
            yield
            for turn in sorted(self._early):  # a tap before them was dropped
                self._hand_over(*self._early[turn])
        finally:
            _thread.reports, self._early = previous, {}
            self._forward_turns = self._forward_turns or self._turn

    def add(self, tensors: list[torch.Tensor], label: list[int], autocast: str) -> None:
        if label[0] > self._turn:
            self._early[label[0]] = [tensor.clone() for tensor in tensors], label, autocast
            return
        self._hand_over(tensors, label, autocast)
        while self._turn in self._early:
            self._hand_over(*self._early.pop(self._turn))

    def _hand_over(self, tensors: list[torch.Tensor], label: list[int], autocast: str) -> None:
        turn, number, event, *rest = label
        self._turn = turn + 1
        if event == _BEGIN:
            self._listener.began(number, tensors, autocast)
        elif event == _END:
            self._listener.ended(number, tensors)
        else:
            arrivals, gradients = rest[0], list(zip(rest[1:], tensors, strict=False))
            self._listener.differentiated(number, dict(gradients[:arrivals]), dict(gradients[arrivals:]))
