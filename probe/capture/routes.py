"""At which autograd nodes a call's gradients are read, and which gradient of each belongs to which slot.

Finding that out takes a walk through the call's nodes. Two calls of one of torch's ops make the same nodes if their
arguments have the same form, so the walk is made once for each form, and later calls follow the paths that it found.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from probe.capture.calls import Call, Callee
from probe.capture.read_cache import Readings
from probe.capture.sides import RecordSide
from probe.hooks.arguments import Slots
from probe.hooks.gradients import GradientPort, InputEdges, count_terms, history_of
from probe.records import Flag
from probe.summary.tensors import PLAIN_TYPES, memory_layout_of
from probe.torch_internals import BUILTIN_NODES, Node, next_sequence_number, sequence_number, view_base

Ports = tuple[GradientPort, ...]

_CONTAINER = Flag.CONTAINER.value
_REMEMBERED = 4096
_MOST_ARGUMENTS = 16  # of a call whose route is remembered


@dataclass(slots=True)
class Route:
    """What the stops of a call have in common. It refers to no node, so calls can share it."""

    stop_count: int
    arriving_slots: Readings  # in the order of the record, and all None
    leaving_slots: Readings
    handed_back: Sequence[tuple[str, str]]  # an output's slot, and that of the untouched input which it is
    term_counts: Mapping[str, int]
    shares_input: bool


@dataclass(slots=True)
class Stop:
    """What a call has to do at one node."""

    route: Route
    is_early: bool  # it runs before its node, and not after
    is_builtin: bool  # nothing but torch's own derivative has run since the gradients reached the node
    resumes: bool  # calls that are made from here on, in the backward pass, lie inside this one
    arriving: Ports
    leaving: Ports
    is_whole: bool  # those ports are all that the record has, and are in its order
    has_more: bool  # it has some of the parts below, or hands a gradient back
    # The ports whose gradient has to be cut, or added to others, before it is that of a slot.
    arriving_parts: Ports
    leaving_parts: Ports


Stops = list[tuple[Node, Stop]]


_Path = tuple[int, ...]  # from the node of a call's result, the position of each edge to follow
_Key = tuple[object, ...]
_known: dict[_Key, list[tuple[_Path, Stop]]] = {}


def find(call: Call, inputs: Slots, outputs: Slots, made: RecordSide | None) -> Stops:
    """For a call that has just returned. `made` is the side of its outputs, if those were read."""
    if isinstance(call.edges, InputEdges):  # a container, or an op that changes an argument
        return _walk(call.edges, outputs, is_container=call.flags & _CONTAINER > 0)
    op, given, first_node = call.callee, call.inputs, call.edges
    assert first_node is not None
    if given is None or made is None or len(made[3]) != 1:
        return _walk_afterwards(op, first_node, inputs, outputs)
    (given_form, _, _, tensors), (made_form, _, _, (result,)) = given, made
    if not result.requires_grad:
        return []
    node_count, root, distinct = next_sequence_number() - first_node, history_of(result), len({*map(id, tensors)})
    key = (op, given_form, made_form, node_count, type(root), result.output_nr, distinct, *map(_is_leaf, tensors))
    if (known := _known.get(key)) is None:
        stops = _walk_afterwards(op, first_node, inputs, outputs)
        if distinct == len(tensors) and _is_settled_by_form(op, given, made):
            _remember(key, root, first_node, stops)
        return stops
    stops = []
    for path, stop in known:
        node: Node = root
        for position in path:
            node = node.next_functions[position][0]
        stops.append((node, stop))
    return stops


# ---- finding a route by walking ----


def _walk_afterwards(op: Callee, first_node: int, inputs: Slots, outputs: Slots) -> Stops:
    return _walk(InputEdges(op.differentiable(inputs), first_node=first_node), outputs, is_container=False)


def _walk(edges: InputEdges, outputs: Slots, *, is_container: bool) -> Stops:
    ports = edges.find_ports(outputs, by_position=not is_container)
    arriving, leaving = ports.arriving, ports.leaving
    if not arriving:
        return []
    early = {}
    if is_container or ports.handed_back:  # its pass begins before that of any call inside it
        early, arriving = arriving, {}
    late = arriving | leaving
    at_late = [(type(n) in BUILTIN_NODES, tuple(arriving.get(n, ())), tuple(leaving.get(n, ()))) for n in late]
    stops = _stops_for(
        tuple(map(tuple, early.values())),
        tuple(at_late),
        (tuple(dict(outputs)), tuple(edges.order)),
        tuple(ports.handed_back.items()),
        is_container,
        ports.shares_input,
    )
    return list(zip([*early, *late], stops, strict=True))


@functools.lru_cache(maxsize=_REMEMBERED)
def _stops_for(
    early: tuple[Ports, ...],
    late: tuple[tuple[bool, Ports, Ports], ...],
    slots: tuple[tuple[str, ...], tuple[str, ...]],
    handed_back: tuple[tuple[str, str], ...],
    is_container: bool,
    shares_input: bool,
) -> list[Stop]:
    """`early` has the arriving ports of each node; `late` whether it is torch's, and the ports of both ways."""
    term_counts = count_terms(leaving for _, _, leaving in late)
    # With no input gradient to wait for, only the end of the pass shows that the calls inside it are done.
    waits_for_the_end = is_container and not late and not handed_back
    stop_count = len(early) + len(late) + waits_for_the_end
    route = Route(stop_count, dict.fromkeys(slots[0]), dict.fromkeys(slots[1]), handed_back, term_counts, shares_input)

    def stop(arriving: Ports, leaving: Ports, *, is_early: bool, is_builtin: bool) -> Stop:
        (arriving, arriving_parts), (leaving, leaving_parts) = _split(arriving, {}), _split(leaving, term_counts)
        has_more = bool(arriving_parts or leaving_parts or (is_early and handed_back))
        resumes = is_early and is_container  # an op that hands its input back runs no code of its own
        is_whole = stop_count == 1 and not (has_more or resumes)
        ports = arriving, tuple(sorted(leaving, key=lambda port: slots[1].index(port[1])) if is_whole else leaving)
        return Stop(route, is_early, is_builtin, resumes, *ports, is_whole, has_more, arriving_parts, leaving_parts)

    return [
        *(stop(arriving, (), is_early=True, is_builtin=True) for arriving in early),
        *(stop(*ports, is_early=False, is_builtin=is_builtin) for is_builtin, *ports in late),
    ]


def _split(ports: Ports, term_counts: Mapping[str, int]) -> tuple[Ports, Ports]:
    whole: list[GradientPort] = []
    parts: list[GradientPort] = []
    for port in ports:
        _, slot, cut, _ = port
        (whole if cut is None and slot not in term_counts else parts).append(port)
    return tuple(whole), tuple(parts)


# ---- remembering it ----


def _is_leaf(tensor: torch.Tensor) -> bool:
    """A view is not asked, since that could give it a new node before its time."""
    return view_base(tensor) is None and tensor.is_leaf


def _is_settled_by_form(op: Callee, given: RecordSide, made: RecordSide) -> bool:
    """Whether the op is torch's own, and the forms say all that it could see of its arguments but their elements."""
    values = given[0][1::2]
    if not op.is_torchs_own or len(values) > _MOST_ARGUMENTS or any('{"object"' in text for text in values):
        return False
    tensors, readings = given[3] + made[3], given[2] + made[2]
    return all(
        _is_ordinary(tensor) and layout == memory_layout_of(tensor).text
        for tensor, (layout, *_) in zip(tensors, readings, strict=True)
    )


def _is_ordinary(tensor: torch.Tensor) -> bool:
    is_dense = type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and (not tensor.requires_grad or _is_leaf(tensor) == (history_of(tensor) is None))


def _remember(key: _Key, root: Node, first_node: int, stops: Stops) -> None:
    if root is None or any(stop.route.shares_input for _, stop in stops):
        return
    made = range(first_node, next_sequence_number())
    paths: dict[Node, _Path] = {root: ()}
    pending = [root] if sequence_number(root) in made else []
    for node in pending:  # which grows
        for position, (following, _) in enumerate(node.next_functions):
            if following is not None and following not in paths and sequence_number(following) in made:
                paths[following] = (*paths[node], position)
                pending.append(following)
    if all(node in paths for node, _ in stops):
        if len(_known) >= _REMEMBERED:
            _known.clear()
        _known[key] = [(paths[node], stop) for node, stop in stops]
