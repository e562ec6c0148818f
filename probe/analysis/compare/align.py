"""Pairs the records of two traces. Knows nothing about tolerances.

Forward calls form a tree. Its levels are aligned from the top down, after dissolving the modules that only one
run has. Each backward record then follows its forward one, and a recomputed call follows the call that it repeats.
"""

import collections
import functools
import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from probe import op_facts
from probe.analysis import estimates
from probe.analysis.compare.mindstudio import is_peers, unpair_incomparable
from probe.analysis.compare.renames import NameMapping, without_wrappers
from probe.analysis.compare.sequences import Aligner
from probe.analysis.dataflow import MODULE, OP, PARAMETER_GRAD, Dataflow
from probe.records import Array, Flag
from probe.store.dump import Dump
from probe.store.reader import StepReader
from probe.store.schema import NONE
from probe.store.tensor_names import TensorName

_UNRELATED = 0.3  # a relative distance; independent tensors are 1.4 apart


@dataclass
class Alignment:
    golden_of: Array  # for each target record, and a spare; NONE if it has no partner
    kinds: tuple[Array, Array]  # for each record of each run: equal numbers mean the same op in the same place
    slot_pairs: dict[int, list[tuple[TensorName, TensorName]]] = field(default_factory=dict)  # from a mapping
    unknown_names: list[str] = field(default_factory=list)


def align(target: Dataflow, golden: Dataflow, mapping: NameMapping) -> Alignment:
    numbers: dict[Hashable, int] = {}
    ours, theirs = _Tree(target, mapping.golden_path), _Tree(golden, without_wrappers)
    ours.number_calls(theirs, numbers)
    theirs.number_calls(ours, numbers)
    alignment = Alignment(np.full(len(target.records) + 1, NONE), (ours.kinds, theirs.kinds))
    if np.array_equal(ours.kinds, theirs.kinds) and not mapping.tensors:
        alignment.golden_of[:-1] = np.arange(len(ours.kinds))
    else:
        _pair_calls(ours, theirs, alignment.golden_of)
        _pair_by_name(target, golden, mapping, alignment)
        _pair_followers(ours, theirs, alignment.golden_of)
    unpair_incomparable(target, golden, alignment.golden_of)
    return alignment


class _Tree:
    def __init__(self, flow: Dataflow, rename: Callable[[str], str]) -> None:
        self.flow, self.records = flow, flow.records
        self.paths = {index: rename(flow.trace.string(index)) for index in np.unique(self.records["module"]).tolist()}
        self.known_paths = {".".join(p.split(".")[:n]) for p in self.paths.values() for n in range(p.count(".") + 2)}
        self.classes = {flow.trace.string(op) for op in np.unique(self.records["op"]).tolist()}
        self.is_recomputed = flow.flagged(Flag.RECOMPUTED)
        self.is_call = (self.records["phase"] == 0) & ~self.is_recomputed
        self.has_backward = np.isin(self.records["call"], self.records["call"][self.records["phase"] == 1])
        self.kinds = np.zeros(0, np.int64)
        # Without its construct.json, a dump of mindstudio-probe's does not say which call made which.
        self.is_flat = is_peers(flow) and bool((self.records["parent"][self.records["phase"] == 0] == NONE).all())

    def number_calls(self, other: "_Tree", numbers: dict[Hashable, int]) -> None:
        records = self.records
        state = records["kind"] | records["phase"] << 2 | self.flow.flagged(Flag.DURING_BACKWARD).astype(np.uint8) << 3
        packed = records["op"].astype(np.int64) << 36 | records["module"].astype(np.int64) << 4 | state
        distinct, inverse = np.unique(packed, return_inverse=True)
        kinds = []
        for value in distinct.tolist():
            op, path = self.flow.trace.string(value >> 36), self.paths[value >> 4 & 0xFFFFFFFF]
            if value & 3 == OP:  # F.gelu in a block is nn.GELU under it
                path = "" if self.is_flat or other.is_flat else path
                while path not in other.known_paths and path:
                    path = path.rpartition(".")[0]
            name = "" if value & 3 in (MODULE, PARAMETER_GRAD) else (op_facts.base_name(op), op_facts.is_foreach(op))
            kinds.append(numbers.setdefault((value & 15, path, name), len(numbers)))
        self.kinds = np.array(kinds, np.int64)[inverse]

    def children(self, other: "_Tree") -> dict[int, list[int]]:
        """Under NONE stand the outermost calls."""
        parents, calls = self.flow.parent, np.flatnonzero(self.is_call)
        kept = np.append(np.isin(self.kinds, other.kinds[other.is_call]) & self.is_call, True)
        modules = calls[(self.records["kind"][calls] == MODULE) & (parents[calls] != NONE)]
        for wrapper in parents[modules[self.kinds[parents[modules]] == self.kinds[modules]]].tolist():
            kept[wrapper] &= self.flow.op(wrapper) in other.classes
        holder = np.full_like(parents, NONE) if other.is_flat else parents.copy()
        while (loose := np.flatnonzero(~kept[holder])).size:
            holder[loose] = parents[holder[loose]]
        calls = calls[kept[calls]]
        children = collections.defaultdict(list)
        for call, parent in zip(calls.tolist(), holder[calls].tolist(), strict=True):
            children[parent].append(call)
        return children

    def originals(self) -> dict[int, int]:
        """For each recomputed call, the one that it repeats: with the same inputs, or else the latest like it."""
        recomputed = np.flatnonzero(self.is_recomputed & (self.records["phase"] == 0)).tolist()
        if not recomputed:
            return {}
        digests = self.flow.digests
        known: dict[Hashable, list[int]] = collections.defaultdict(list)

        def descriptions(call: int) -> tuple[Hashable, ...]:
            op, bits = self.flow.op(call), tuple(digests[slot.row] for slot in self.flow.inputs(call))
            place = (op, self.flow.module(call), self.code(call))
            return (place, bits), (op, self.code(call), bits), (op, self.flow.module(call), bits), place

        for call in np.flatnonzero(self.is_call).tolist():
            for description in descriptions(call):
                known[description].append(call)
        originals, previous = {}, NONE
        for call in recomputed:
            if candidates := next((known[d] for d in descriptions(call) if d in known), None):
                previous = originals[call] = min(candidates, key=lambda c: (abs(c - previous - 1), -c))
        return originals

    @functools.cached_property
    def fingerprints(self) -> list[int]:
        """Some signs of the sketch of each record's first output, which rounding seldom turns."""
        signs = np.packbits(self.flow.trace.summaries["sketch"][:, :32] > 0, axis=1).view(np.uint32)
        made = self.flow.summary_index[self.records["first_output"]]
        return list((np.append(signs, 0)[made].astype(np.int64) * 2 + self.has_backward).tolist())

    def code(self, record: int) -> str:
        return self.flow.trace.stack(int(self.records["stack"][record])).code


def _pair_calls(ours: _Tree, theirs: _Tree, golden_of: Array) -> None:
    our_children, their_children = ours.children(theirs), theirs.children(ours)
    todo = [(NONE, NONE)]
    while todo:
        our_parent, their_parent = todo.pop()
        for call, partner in _pair_siblings(ours, theirs, our_children[our_parent], their_children[their_parent]):
            golden_of[call] = partner
            if call in our_children:
                todo.append((call, partner))


def _pair_siblings(ours: _Tree, theirs: _Tree, left: list[int], right: list[int]) -> Iterable[tuple[int, int]]:
    keys = ours.kinds[left].tolist(), theirs.kinds[right].tolist()
    if keys[0] == keys[1]:
        return zip(left, right, strict=True)
    aligner = Aligner(
        keys,
        score=lambda i, j: _score(ours, theirs, left[i], right[j]),
        fingerprint=lambda side, at: theirs.fingerprints[right[at]] if side else ours.fingerprints[left[at]],
    )
    return ((left[i], right[j]) for i, j in aligner.pairs())


def _score(ours: _Tree, theirs: _Tree, a: int, b: int) -> float:
    """Alike in what they made, where they were written and whether they were differentiated."""
    same_code = ours.code(a) == theirs.code(b)
    is_op = ours.flow.kind(a) == OP and not ours.flow.has_contents[a]
    made = _distance(ours.flow, theirs.flow, a, b, outputs=True)
    if is_op and made > _UNRELATED and not same_code:
        return 0.0
    given = _distance(ours.flow, theirs.flow, a, b, outputs=False)
    likeness = sum(min(1.0, 0.7 - 0.1 * math.log10(d + 1e-9)) for d in (made, given) if d <= _UNRELATED)
    score = 0.5 + likeness + 0.5 * same_code + 0.5 * (ours.flow.op(a) == theirs.flow.op(b))
    score += 0.5 * (ours.has_backward[a] == theirs.has_backward[b])
    return float(score * (0.8 if ours.flow.traits(a) & {"view", "cast"} else 1.0))


def _distance(target: Dataflow, golden: Dataflow, a: int, b: int, *, outputs: bool) -> float:
    """Between the first tensors of one side."""
    ours, theirs = (target.outputs(a), golden.outputs(b)) if outputs else (target.inputs(a), golden.inputs(b))
    if not ours or not theirs:
        return 0.0 if len(ours) == len(theirs) else math.inf
    if ours[0].layout.shape != theirs[0].layout.shape:
        return math.inf
    x, y = target.summary(ours[0].row), golden.summary(theirs[0].row)
    if x is None or y is None or x["digest"] == y["digest"]:
        return 0.0
    if math.isnan(distance := estimates.sketch_distance(x, y)):  # one has only statistics
        gaps = [abs(x[name] - y[name]) / (max(abs(x[name]), abs(y[name])) or 1.0) for name in ("max", "min", "norm")]
        return float(np.fmax.reduce([0.0, *gaps]))
    return distance


def _pair_followers(ours: _Tree, theirs: _Tree, golden_of: Array) -> None:
    """Recomputed calls, backward records and parameter gradients."""
    our_originals, their_originals = ours.originals(), theirs.originals()
    their_repeats = {original: repeat for repeat, original in their_originals.items()}
    for repeat, original in our_originals.items():
        partner = int(golden_of[original])
        golden_of[repeat] = their_repeats.get(partner, partner)

    waiting: dict[Hashable, collections.deque[int]] = collections.defaultdict(collections.deque)
    for record, key in _backward_keys(theirs, lambda call: their_originals.get(call, call)):
        waiting[key].append(record)
    partners = golden_of.tolist()
    for record, key in _backward_keys(ours, lambda call: partners[our_originals.get(call, call)]):
        if partners[record] == NONE and waiting.get(key):
            golden_of[record] = waiting[key].popleft()


def _backward_keys(tree: _Tree, golden_call: Callable[[int], int]) -> Iterable[tuple[int, Hashable]]:
    flow, records = tree.flow, np.flatnonzero(tree.records["phase"] == 1)
    is_gradient = tree.records["kind"][records] == PARAMETER_GRAD
    calls = np.where(is_gradient, flow.parent[records], flow.forward[records])
    columns = (records.tolist(), calls.tolist(), is_gradient.tolist(), tree.kinds[records].tolist())
    for record, call, of_parameters, kind in zip(*columns, strict=True):
        if call == NONE:  # its forward call was not recorded, so order alone must do
            yield record, kind
        elif (partner := golden_call(call)) != NONE:
            yield record, (partner, of_parameters)


def _pair_by_name(target: Dataflow, golden: Dataflow, mapping: NameMapping, alignment: Alignment) -> None:
    if not mapping.tensors:
        return
    ours, theirs = (
        {op_facts.respell_operators(flow.trace.name(i)): i for i in range(len(flow.records))}
        for flow in (target, golden)
    )
    for our_name, their_name in mapping.tensors:
        if our_name.record not in ours or their_name.record not in theirs:
            alignment.unknown_names.append(their_name.record if our_name.record in ours else our_name.record)
            continue
        record, partner = ours[our_name.record], theirs[their_name.record]
        alignment.golden_of[alignment.golden_of == partner] = NONE
        alignment.golden_of[record] = partner
        if our_name.slot is not None and their_name.slot is not None:
            alignment.slot_pairs.setdefault(record, []).append((our_name, their_name))


# ---- Which step and rank of the golden goes with which of the target.

_FINGERPRINT_ROWS = 8


class Pairing(NamedTuple):
    files: list[tuple[StepReader, StepReader]]
    target_only: list[StepReader]
    golden_only: list[StepReader]


def world_size(dump: Dump) -> int:
    return max(int(reader.header.get("world_size", 1)) for reader in dump._readers.values())


def is_sharded(job: Dump, whole: Dump) -> bool:
    """Whether one run had several ranks and the other was a single process."""
    has_sketches = not any(reader.header.get("tool") for dump in (job, whole) for reader in dump._readers.values())
    return has_sketches and world_size(job) > 1 and world_size(whole) == len(whole.ranks) == 1


def pair_files(target: Dump, golden: Dump, *, one_for_all: bool = False) -> Pairing:
    ranks = {rank: rank for rank in target.ranks}
    if one_for_all or len(target.ranks) == len(golden.ranks) == 1:
        ranks = dict.fromkeys(ranks, golden.ranks[0])
    steps = _pair_steps(target, golden)
    pairing = Pairing([], [], [])
    for (step, rank), reader in target._readers.items():
        if (partner := golden._readers.get((steps.get(step, -1), ranks[rank]))) is None:
            pairing.target_only.append(reader)
        else:
            pairing.files.append((reader, partner))
    paired = {id(partner) for _, partner in pairing.files}
    pairing.golden_only.extend(reader for reader in golden._readers.values() if id(reader) not in paired)
    return pairing


def _pair_steps(target: Dump, golden: Dump) -> dict[int, int]:
    """By number, unless the numbers differ and the steps begin more alike when taken in order."""
    in_order, shared = dict(zip(target.steps, golden.steps, strict=False)), sorted({*target.steps} & {*golden.steps})
    if not shared:
        return in_order
    by_number = {step: step for step in shared}
    if target.steps[0] == golden.steps[0]:
        return by_number
    shifted = _step_distance(_first(target, target.steps[0]), _first(golden, golden.steps[0]))
    return (
        in_order if shifted < _step_distance(_first(target, shared[0]), _first(golden, shared[0])) / 10 else by_number
    )


def _first(dump: Dump, step: int) -> StepReader:
    return next(reader for (number, _), reader in dump._readers.items() if number == step)


def _step_distance(ours: StepReader, theirs: StepReader) -> float:
    """Between the first tensors that two steps read, which are their data and weights."""
    a, b = (reader.table("summaries")[:_FINGERPRINT_ROWS] for reader in (ours, theirs))
    if len(a) != len(b):
        return math.inf
    return sum(map(estimates.sketch_distance, a, b))
