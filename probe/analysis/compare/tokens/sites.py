"""Collects the sketch of every token at every site. A site is one tensor of one module or op, through all passes."""

import collections
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import xxhash

from probe import op_facts
from probe.analysis.compare.align import squeezed
from probe.analysis.compare.tokens.passes import Pass, attached
from probe.analysis.dataflow import MODULE, OP, Dataflow, Slot
from probe.analysis.estimates import SKETCH_RESOLUTION
from probe.dtypes import looks_masked, roundoff
from probe.records import Array
from probe.store.schema import NONE
from probe.summary import tokens
from probe.summary.tokens import COLUMNS, SUMS, Shape

_RECENT = 8  # tensors in which the rows of a later one are looked for
_SAME_ROW = 1e-5  # between directions: the same features, summed in another order
_SCALED_ROW = 2e-2  # ... or divided by a temperature in 16 bits


class SiteName(NamedTuple):
    """What tells a site from the others of its run."""

    module: str
    callee: str  # a module's class, or an op
    is_op: bool
    is_output: bool
    slot: str
    width: int  # features of a token
    repeat: int = 0  # earlier calls in the same pass, on the same tokens


@dataclass(eq=False)
class Site:
    """`sketches` is over the run's tokens. A token that did not come by has NaN, and one that is not finite has Inf."""

    name: SiteName
    sketches: Array
    roundoff: float
    rows: dict[int, int] = field(default_factory=dict)  # by pass, its row of `tensors`


def collect_sites(passes: list[Pass], ops_in: str | None = None) -> list[Site]:
    """In the order of execution. Sites with equal values, such as an output and the next input, share their sketches.

    `ops_in` is a module's path. The outputs of the ops inside it are sites too, if their values were kept.
    """
    found: dict[SiteName, list[tuple[int, Slot, Array, Array]]] = {}
    order: list[SiteName] = []
    for number, one in enumerate(passes):
        previous = None
        with one.flow.trace.reader.opened():
            for name, slot, places, sketches in _sites_of(one, ops_in):
                if name not in found:  # a later pass may bring another expert
                    at_end = previous is None or previous == order[-1]
                    order.insert(len(order) if at_end or previous is None else order.index(previous) + 1, name)
                found.setdefault(name, []).append((number, slot, one.first + places, sketches))
                previous = name
    sites, shared = [], dict[tuple[int, bytes], Array]()
    for name in order:
        sketches = np.full((passes[-1].first + passes[-1].size, COLUMNS), np.nan, np.float32)
        parts = found.pop(name)
        for _, _, places, values in parts:
            sketches[places] = values
        sketches = shared.setdefault((name.width, xxhash.xxh3_128_digest(sketches.data)), sketches)
        unit = max(roundoff(slot.layout.dtype) for _, slot, _, _ in parts)
        sites.append(Site(name, sketches, unit, {number: slot.row for number, slot, _, _ in parts}))
    return sites


def _sites_of(one: Pass, ops_in: str | None) -> Iterator[tuple[SiteName, Slot, Array, Array]]:
    """Each tensor with its tokens' places in the grid, and their sketches."""
    flow, finder = one.flow, _RowFinder(one.grid)
    known: dict[tuple[int, Shape], Array | None] = {}
    seen: dict[SiteName, list[Array]] = collections.defaultdict(list)  # the places of each repeat
    traced: set[int] = set()  # the calls of `log_softmax` whose input was recognised
    for record, slot in _tensors_of(one, ops_in):
        content = (int(flow.summary_index[slot.row]), slot.layout.value_shape)
        if known.get(content) is None or content[0] == NONE:
            known[content] = read_sketches(flow, slot, one.grid)
        if (sketches := known[content]) is None:
            continue
        is_op, is_output = flow.kind(record) == OP, bool(flow.is_output[slot.row])
        callee = op_facts.base_name(flow.op(record)) if is_op else flow.op(record)
        width = slot.layout.size * COLUMNS // sketches.size
        if callee == "log_softmax" and not is_output:
            if finder.recognises(sketches, width, _SCALED_ROW) or finder.is_whole(sketches):
                traced.add(record)
            continue
        places = finder.places(sketches, width) if callee != "log_softmax" or record in traced else None
        if places is None:
            continue
        name = SiteName(flow.module(record), callee, is_op, is_output, slot.name, width)
        repeats = seen[name]
        repeat = next((n for n, taken in enumerate(repeats) if not np.isin(places, taken).any()), len(repeats))
        repeats[repeat : repeat + 1] = [np.concatenate([*repeats[repeat : repeat + 1], places])]
        yield name._replace(repeat=repeat), slot, places, sketches.reshape(-1, COLUMNS)


def _tensors_of(one: Pass, ops_in: str | None) -> Iterator[tuple[int, Slot]]:
    """Inputs as a call begins, and outputs as it ends."""
    flow, records = one.flow, one.records
    has_sketches = (flow.records["kind"][records] == MODULE) | flow.where_op(tokens.is_sketched_op)[records]
    calls = flow.records["call"][records]
    events = [(call, 0, record) for call, record in zip(calls[has_sketches], records[has_sketches], strict=True)]
    if ops_in is not None:
        has_sketches |= [is_within(flow.module(record), ops_in) for record in records]
    latest = np.maximum.accumulate(calls)
    events += [(call, 1, record) for call, record in zip(latest[has_sketches], records[has_sketches], strict=True)]
    for _, has_ended, record in sorted(events):
        slots = flow.outputs(record) if has_ended else flow.inputs(record)
        for slot in slots if flow.kind(record) == MODULE else slots[:1]:
            if slot.layout.dtype.startswith(("float", "bfloat")) and (has_ended or _is_activation(flow, slot)):
                yield int(record), slot


def is_within(path: str, module: str) -> bool:
    return not module or f"{path}.".startswith(f"{module}.")


def _is_activation(flow: Dataflow, slot: Slot) -> bool:
    """A dump of tensors also has the values of masks and parameters."""
    if "mask" in slot.name or looks_masked(flow.summary(slot.row)):
        return False
    if attached(flow, slot) is not None or slot.name.partition(".")[0].isdigit():
        return True
    return flow.origin[slot.row] != NONE and "weight" not in slot.name and "bias" not in slot.name


def read_sketches(flow: Dataflow, slot: Slot, grid: Shape) -> Array | None:
    """As they were recorded, or from the tensor's values. None if it has none, or does not divide into tokens."""
    if (read := attached(flow, slot)) is not None:
        sketches = read()
    elif flow.has_values[slot.row] and (axes := tokens.token_axes(slot.layout.value_shape, slot.layout.stride, grid)):
        sketches = tokens.sketch_tokens(flow.values(slot.row), axes)
    else:
        return None
    return np.where(np.isfinite(sketches).all(-1, keepdims=True), sketches, np.float32(np.inf))


class _RowFinder:
    """Tells which tokens the rows of each tensor are, within one pass.

    Shape settles that for most. Otherwise the rows are looked for in the tensors just before: a model may drop its
    padding, go sequence-first, send some tokens to an expert or keep only the last ones' logits. What is learnt in
    this way holds for later tensors of the same shape.
    """

    def __init__(self, grid: Shape) -> None:
        self._grid, self._all = squeezed(grid), np.arange(math.prod(grid))
        self._transposed = self._all.reshape(self._grid).T.ravel()
        self._by_shape = {(len(self._all),): self._all, self._grid[::-1]: self._transposed, self._grid: self._all}
        self._recent: collections.deque[tuple[int, Array, Array]] = collections.deque(maxlen=_RECENT)

    def is_whole(self, sketches: Array) -> bool:
        return sketches.size == len(self._all) * COLUMNS

    def places(self, sketches: Array, width: int) -> Array | None:
        shape = squeezed(sketches.shape[:-1])
        is_plain = shape in (self._grid, self._grid[::-1]) and len(set(shape)) == len(shape)
        if not is_plain:
            self.recognises(sketches, width, _SAME_ROW)
        places = self._by_shape.get(shape)
        if places is not None and not (self._recent and self._recent[-1][2] is sketches):
            self._recent.append((width, places, sketches))
        return places

    def recognises(self, sketches: Array, width: int, tolerance: float) -> bool:
        shape, rows = squeezed(sketches.shape[:-1]), _directions(sketches)
        for _, places, earlier in (entry for entry in reversed(self._recent) if entry[0] == width):
            known = np.full((len(self._all), SUMS), np.nan)
            known[places] = _directions(earlier)
            if not (np.abs(known - rows[0]).max(1) <= tolerance).any():
                continue
            for guess in self._guesses(shape, rows, known):
                if len(guess) == len(rows) and np.abs(known[guess] - rows).max() <= tolerance:
                    self._by_shape[shape] = guess
                    return True
        return False

    def _guesses(self, shape: Shape, rows: Array, known: Array) -> Iterator[Array]:
        yield self._by_shape.get(shape, self._all)
        yield self._all
        yield self._transposed
        yield _nearest_rows(rows, known)


def _directions(sketches: Array) -> Array:
    rows = sketches.reshape(-1, COLUMNS).astype(np.float64)
    with np.errstate(invalid="ignore"):
        return np.asarray(rows[:, :SUMS] / np.maximum(rows[:, SUMS:], 1e-30))


def _nearest_rows(rows: Array, known: Array) -> Array:
    """For each row, the nearest of those known. Equal rows, as of a repeated token, are taken in order."""
    present = np.flatnonzero(np.isfinite(known[:, 0]))
    known, squares = known[present], np.square(known[present]).sum(1)
    blocks = np.array_split(rows, max(len(rows) * len(known) // 2**22, 1))
    nearest = np.concatenate([(squares - 2 * block @ known.T).argmin(1) for block in blocks])
    values, counts = np.unique(nearest, return_counts=True)
    for value in values[counts > 1]:
        equal = np.flatnonzero(np.abs(known - known[value]).max(1) <= _SAME_ROW)
        nearest[nearest == value] = np.resize(equal, np.count_nonzero(nearest == value))
    return np.asarray(present[nearest])


def relative_errors(ours: Array, theirs: Array, least_norm: float = 0.0) -> Array:
    """The distance between sketches, over the larger norm. NaN if one is missing or both are Inf; Inf if one is."""
    with np.errstate(invalid="ignore"):
        gaps = ours.astype(np.float64) - theirs
        distance = np.maximum(np.linalg.norm(gaps[..., :SUMS], axis=-1), np.abs(gaps[..., SUMS]))
        larger = np.maximum(ours[..., SUMS], theirs[..., SUMS])
        return np.where(np.isinf(distance), np.inf, distance / np.maximum(larger, max(least_norm, 1e-30)))


def geometric_mean(errors: Array) -> Array:
    """Along the last axis, so that a few small errors count even among many large ones. 1 if all are missing."""
    logarithms = np.log(np.clip(errors, SKETCH_RESOLUTION, 2.0))
    counts = np.count_nonzero(~np.isnan(logarithms), axis=-1)
    return np.asarray(np.exp(np.nansum(logarithms, axis=-1) / np.maximum(counts, 1)))


def median(errors: Array) -> float:
    """0 if all are missing."""
    known = errors[~np.isnan(errors)]
    return float(np.quantile(known, 0.5, method="lower")) if known.size else 0.0
