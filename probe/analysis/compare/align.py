"""The pair stage: which record and tensor of the golden goes with which of the target."""

import bisect
import collections
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from probe import op_facts
from probe.analysis import estimates
from probe.analysis.compare.renames import NameMapping, whole_name, without_wrappers
from probe.analysis.compare.sequences import Aligner
from probe.analysis.dataflow import MODULE, OP, PARAMETER_GRAD, Dataflow, Slot, groups
from probe.analysis.tolerances import UNRELATED
from probe.dtypes import FORMATS
from probe.records import Array, Flag, Layout
from probe.store.header import Tool
from probe.store.schema import NONE
from probe.store.tensor_names import TensorName

# ---- records ----

_Named = dict[int, list[tuple[TensorName, TensorName]]]


class SetAside(NamedTuple):
    """The records that were unpaired because a loss scale overflowed, a step was skipped, or updates differ in kind."""

    records: int = 0
    first: int | None = None  # the target's first record that its own loss scale has spoilt
    notes: Sequence[str] = ()
    doubts: Sequence[str] = ()  # only one run overflowed or skipped the step
    updates: tuple[Array, Array] | None = None  # the records of each run that `update_engines` leaves out


@dataclass(frozen=True, eq=False)
class Alignment:
    """Which record of the golden goes with each of the target. Its arrays are read-only, as are its subclasses'."""

    target: Dataflow
    golden: Dataflow
    golden_of: Array  # for each target record, and a spare; NONE if it has no partner
    kinds: tuple[Array, Array]  # for each record of each run: equal numbers mean the same op in the same place
    named_tensors: Mapping[int, list[tuple[TensorName, TensorName]]]  # by record, those that the user's mapping pairs
    unknown_names: Sequence[str]  # what that mapping names, and this step lacks
    set_aside: SetAside

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False

    @property
    def golden_is_paired(self) -> Array:
        """For each record of the golden, and a spare."""
        return np.isin(np.arange(len(self.golden.records) + 1), self.golden_of)

    @property
    def pairs_modules(self) -> bool:
        """Whether the levels of both runs record them."""
        return self.target.trace.header.records_modules and self.golden.trace.header.records_modules

    @property
    def only_one_has_ops(self) -> bool:
        """Then ops lack partners because of the levels, and not because the runs call other ones."""
        return self.target.trace.header.records_ops != self.golden.trace.header.records_ops

    @property
    def tools(self) -> tuple[Tool, Tool]:
        """The programs that wrote the target and the golden."""
        return self.target.trace.header.tool, self.golden.trace.header.tool


def align_records(target: Dataflow, golden: Dataflow, mapping: NameMapping) -> Alignment:
    """Forward calls form a tree, whose levels are aligned from the top down.

    A module that only one run has is first dissolved into its parent. Each backward record then follows its forward
    one, and a recomputed call follows the call that it repeats.
    """
    numbers: dict[Hashable, int] = {}
    ours, theirs = _Tree(target, mapping.golden_path), _Tree(golden, without_wrappers)
    ours.number_calls(theirs, numbers)
    theirs.number_calls(ours, numbers)
    if not np.array_equal(ours.kinds, theirs.kinds) and _is_only_renamed(ours, theirs):
        ours.kinds = theirs.kinds
    golden_of = np.full(len(target.records) + 1, NONE)
    if np.array_equal(ours.kinds, theirs.kinds) and not mapping.tensors:
        golden_of[:-1] = np.arange(len(ours.kinds))
        named, unknown = _Named(), list[str]()
    else:
        _pair_calls(ours, theirs, golden_of)
        named, unknown = _pair_by_name(target, golden, mapping, golden_of)
        _pair_followers(ours, theirs, golden_of)
    return Alignment(target, golden, golden_of, (ours.kinds, theirs.kinds), named, unknown, SetAside())


class _Tree:
    """The forward calls of one run, nested as they were made."""

    def __init__(self, flow: Dataflow, rename: Callable[[str], str]) -> None:
        self.flow, self.records = flow, flow.records
        self.paths = {index: rename(flow.trace.string(index)) for index in np.unique(self.records["module"]).tolist()}
        self.known_paths = {".".join(p.split(".")[:n]) for p in self.paths.values() for n in range(p.count(".") + 2)}
        self.classes = {flow.trace.string(op) for op in np.unique(self.records["op"]).tolist()}
        self.is_recomputed = flow.flagged(Flag.RECOMPUTED)
        self.is_call = (self.records["phase"] == 0) & ~self.is_recomputed
        self.has_backward = np.isin(self.records["call"], self.records["call"][self.records["phase"] == 1])
        self.kinds = np.zeros(0, np.int64)
        has_no_parents = bool((self.records["parent"][self.records["phase"] == 0] == NONE).all())
        self.is_flat = has_no_parents and not flow.trace.header.tool.always_nests  # it does not say what called what

    def number_calls(self, other: "_Tree", numbers: dict[Hashable, int]) -> None:
        """Fills in `kinds`. `numbers` is shared by both runs, and gives each op in each module its number."""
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
        """For each call, those that it made and that the other run also has. The outermost stand under NONE."""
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
        """For each recomputed call, the earlier one that it repeats: with the same inputs, or else one like it.

        Micro-batches may have the same inputs, so a call that has not been repeated yet comes first.
        """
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
        originals, repeated, previous = {}, set[int](), NONE
        for call in recomputed:
            if candidates := next((known[d] for d in descriptions(call) if d in known and known[d][0] < call), None):
                earlier = (c for c in candidates if c < call)
                previous = originals[call] = min(earlier, key=lambda c: (c in repeated, abs(c - previous - 1), -c))
                repeated.add(previous)
        return originals

    @functools.cached_property
    def fingerprints(self) -> list[int]:
        """Some signs of the sketch of each record's first output, which rounding seldom turns."""
        signs = np.packbits(self.flow.summaries["sketch"][:, :32] > 0, axis=1).view(np.uint32)
        made = self.flow.summary_index[self.records["first_output"]]
        return list((np.append(signs, [0])[made].astype(np.int64) << 1 | self.has_backward).tolist())

    def code(self, record: int) -> str:
        return self.flow.trace.stack(int(self.records["stack"][record])).code


def _is_only_renamed(ours: _Tree, theirs: _Tree) -> bool:
    """Whether the runs make the same calls, and each module that only the target has stands for one of the golden."""
    a, b = ours.records, theirs.records
    if not all(tree.flow.trace.header.tool.records_every_op for tree in (ours, theirs)):
        return False
    if len(a) != len(b) or not all(np.array_equal(a[column], b[column]) for column in ("kind", "phase", "parent")):
        return False
    ops = np.unique(np.stack([a["op"], b["op"]], axis=1)[a["kind"] == OP], axis=0).tolist()
    if not ops or any(ours.flow.trace.string(mine) != theirs.flow.trace.string(other) for mine, other in ops):
        return False
    modules = np.unique(np.stack([a["module"], b["module"]], axis=1), axis=0).tolist()
    paths = {(ours.paths[mine], theirs.paths[other]) for mine, other in modules}
    mine, others = map(set, zip(*paths, strict=True))
    return len(mine) == len(others) == len(paths) and all(path == other or path not in others for path, other in paths)


def _paired_modules(records: Alignment) -> list[tuple[int, int]]:
    """The first paired call of each of the target's modules, with its partner."""
    target, partners = records.target, records.golden_of
    is_call = target.of_kind(MODULE) & ~target.in_backward & records.golden.of_kind(MODULE)[partners]
    calls = np.flatnonzero(is_call)
    calls = np.sort(calls[np.unique(target.records["module"][calls], return_index=True)[1]])
    return list(zip(calls.tolist(), partners[calls].tolist(), strict=True))


def module_mapping(records: Alignment) -> dict[str, str]:
    """The paired modules, as `-cm` takes them. It is empty if their paths are the same."""
    target, golden = records.target, records.golden
    pairs = [
        (ours, theirs) for ours, theirs in _paired_modules(records) if target.module(ours) and golden.module(theirs)
    ]
    if all(without_wrappers(target.module(ours)) == without_wrappers(golden.module(theirs)) for ours, theirs in pairs):
        return {}
    return {
        whole_name(target.module(ours), target.op(ours)): whole_name(golden.module(theirs), golden.op(theirs))
        for ours, theirs in pairs
    }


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
    """Modules are paired first, and then the calls between them. An op that has moved must not cost a whole module."""
    if np.array_equal(ours.kinds[left], theirs.kinds[right]):
        return zip(left, right, strict=True)
    our_modules = [call for call in left if ours.flow.kind(call) == MODULE]
    their_modules = [call for call in right if theirs.flow.kind(call) == MODULE]
    pairs = list(_aligned(ours, theirs, our_modules, their_modules))
    ends = [(bisect.bisect_left(left, call), bisect.bisect_left(right, partner)) for call, partner in pairs]
    for (i, j), (k, m) in itertools.pairwise([(-1, -1), *ends, (len(left), len(right))]):
        pairs += _aligned(ours, theirs, left[i + 1 : k], right[j + 1 : m])
    return pairs


def _aligned(ours: _Tree, theirs: _Tree, left: list[int], right: list[int]) -> Iterable[tuple[int, int]]:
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
    """How alike two calls are: in their tensors, their line of source, and whether they were differentiated."""
    same_code = ours.code(a) == theirs.code(b)
    is_op = ours.flow.kind(a) == OP and not ours.flow.has_contents[a]
    made = _distance(ours.flow, theirs.flow, a, b, outputs=True)
    if is_op and made > UNRELATED and not same_code:
        return 0.0
    given = _distance(ours.flow, theirs.flow, a, b, outputs=False)
    likeness = sum(min(1.0, 0.7 - 0.1 * math.log10(d + 1e-9)) for d in (made, given) if d <= UNRELATED)
    score = 0.5 + likeness
    for is_same in (same_code, ours.flow.op(a) == theirs.flow.op(b), ours.has_backward[a] == theirs.has_backward[b]):
        if is_same:
            score += 0.5
    return float(score * (0.8 if ours.flow.traits(a) & {"view", "cast"} else 1.0))


def _distance(target: Dataflow, golden: Dataflow, a: int, b: int, *, outputs: bool) -> float:
    """The distance between the first inputs, or the first outputs, of two records."""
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
    """Pairs recomputed calls, backward records and parameter gradients, by the calls that they belong to."""
    our_originals, their_originals = ours.originals(), theirs.originals()
    their_repeats = {original: repeat for repeat, original in their_originals.items()}
    for repeat, original in our_originals.items():
        partner = int(golden_of[original])
        golden_of[repeat] = their_repeats.get(partner, partner)
    our_own, their_own = _repeating_nothing(ours, our_originals), _repeating_nothing(theirs, their_originals)
    for call, partner in _pair_siblings(ours, theirs, our_own, their_own):
        golden_of[call] = partner

    waiting: dict[Hashable, int] = {}  # for each key, the golden's first record that has no partner yet
    following = [NONE] * len(theirs.records)  # for each of its records, the next with the same key
    for record, key in reversed(list(_backward_keys(theirs, lambda call: their_originals.get(call, call)))):
        following[record], waiting[key] = waiting.get(key, NONE), record
    partners = golden_of.tolist()
    for record, key in _backward_keys(ours, lambda call: partners[our_originals.get(call, call)]):
        if partners[record] == NONE and (partner := waiting.get(key, NONE)) != NONE:
            golden_of[record], waiting[key] = partner, following[partner]


def _repeating_nothing(tree: _Tree, originals: Mapping[int, int]) -> list[int]:
    """The calls that a checkpoint makes for itself as it recomputes, such as the `detach` of its inputs."""
    calls = np.flatnonzero(tree.is_recomputed & (tree.records["phase"] == 0)).tolist()
    return [call for call in calls if call not in originals]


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


def _pair_by_name(
    target: Dataflow, golden: Dataflow, mapping: NameMapping, golden_of: Array
) -> tuple[_Named, list[str]]:
    """Pairs the records that the mapping names. Returns the tensors that it names, and the names that are unknown."""
    named, unknown = _Named(), list[str]()
    if not mapping.tensors:
        return named, unknown
    ours, theirs = target.trace.rows_by_name(), golden.trace.rows_by_name()
    for our_name, their_name in mapping.tensors:
        if our_name.record not in ours or their_name.record not in theirs:
            unknown.append(their_name.record if our_name.record in ours else our_name.record)
            continue
        record, partner = ours[our_name.record], theirs[their_name.record]
        golden_of[golden_of == partner] = NONE
        golden_of[record] = partner
        if our_name.slot is not None and their_name.slot is not None:
            named.setdefault(record, []).append((our_name, their_name))
    return named, unknown


# ---- tensors ----


@dataclass(frozen=True, eq=False)
class TensorPairs(Alignment):
    """Which tensor of the golden goes with each of the target. The new arrays are over the target's rows."""

    partner: Array  # the golden's row, or NONE
    same_shape: Array
    same_dtype: Array
    is_ignored: Array  # its elements mean nothing, as in a buffer that is only written to

    def golden_statistic(self, name: str) -> Array:
        """For each row of the target, one field of its partner's summary."""
        return self.golden.statistic(name)[self.partner]


def pair_tensors(records: Alignment) -> TensorPairs:
    """Pairs the slots of paired records, and then the tensors that the user's mapping names."""
    target, golden, unknown_names = records.target, records.golden, list(records.unknown_names)
    partner, is_ignored = np.full(len(target.owner), NONE), np.zeros(len(target.owner), bool)
    same_shape, same_dtype = np.ones((2, len(partner)), bool)

    paths = {target.module(ours): golden.module(theirs) for ours, theirs in _paired_modules(records)}

    def join(rows: Any, partners: Any, ours: Layout, theirs: Layout) -> None:
        partner[rows] = partners
        same_shape[rows] = squeezed(ours.value_shape) == squeezed(theirs.value_shape) or not ours.size + theirs.size
        same_dtype[rows] = ours.value_dtype == theirs.value_dtype
        dtypes = {ours.value_dtype, theirs.value_dtype}
        if "bool" in dtypes and dtypes & FORMATS.keys():  # one mask, spelt in two ways
            is_ignored[rows] = True

    paired = np.flatnonzero(records.golden_of != NONE)
    a, b = target.records[paired], golden.records[records.golden_of[paired]]
    for form, start in (("inputs", "first_input"), ("outputs", "first_output")):
        _, forms = np.unique(a[form].astype(np.int64) << 32 | b[form], return_inverse=True)
        for members in groups((forms << 32 | a["op"]) * 2 + a["phase"]):  # records whose slots pair in the same way
            first = members[0]
            left, right = target.layouts(int(a[form][first])), golden.layouts(int(b[form][first]))
            is_forward_op = a["kind"][first] == OP and not a["phase"][first]
            ignored = op_facts.ignored_slots(target.op(paired[first]), form == "outputs") if is_forward_op else set()
            for offset, (name, _) in enumerate(left):
                if name in ignored or name.partition(".")[0] in ignored:
                    is_ignored[a[start][members] + offset] = True
            if target.optimizer_steps[paired[first]]:
                left = [(_in_goldens_terms(name, paths), layout) for name, layout in left]
            for i, j in _pair_slots(left, right):
                join(a[start][members] + i, b[start][members] + j, left[i][1], right[j][1])
    for record, names in records.named_tensors.items():
        for our_name, their_name in names:
            ours = _find_slot(target, record, our_name)
            theirs = _find_slot(golden, int(records.golden_of[record]), their_name)
            if ours and theirs:
                join(ours.row, theirs.row, ours.layout, theirs.layout)
            else:
                missing = their_name if ours else our_name
                unknown_names.append(f"slot {missing.slot} of {missing.record}")
    known: dict[str, Any] = vars(records) | {"unknown_names": unknown_names}
    return TensorPairs(**known, partner=partner, same_shape=same_shape, same_dtype=same_dtype, is_ignored=is_ignored)


def _in_goldens_terms(slot: str, paths: Mapping[str, str]) -> str:
    """An optimizer's slot has the path of a module in it, as "grad.fc1.weight" has."""
    kind, _, parameter = slot.partition(".")
    path, _, name = parameter.rpartition(".")
    return f"{kind}.{paths[path]}.{name}" if path and paths.get(path) else slot


def _find_slot(flow: Dataflow, record: int, name: TensorName) -> Slot | None:
    slots = flow.outputs(record) if name.is_output else flow.inputs(record)
    wanted = name.slot_in(flow.trace, record)
    return next((slot for slot in slots if slot.name == wanted), None)


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _pair_slots(left: list[tuple[str, Layout]], right: list[tuple[str, Layout]]) -> list[tuple[int, int]]:
    """Pairs slots by name. What is left pairs by shape, in order: a module's argument may be "0" here and "x" there."""
    free = {without_wrappers(name): j for j, (name, _) in enumerate(right)}
    pairs = {i: free.pop(key) for i, (name, _) in enumerate(left) if (key := without_wrappers(name)) in free}
    for i, (_, layout) in enumerate(left):
        if i not in pairs and (key := next((k for k, j in free.items() if right[j][1].shape == layout.shape), "")):
            pairs[i] = free.pop(key)
    return list(pairs.items())
