"""Joins what the ranks hold of each tensor of the golden, and turns that into each rank's distances."""

import collections
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from probe.analysis.compare.align import TensorPairs
from probe.analysis.compare.distances import Distances, measure_distances
from probe.analysis.compare.renames import without_wrappers
from probe.analysis.compare.shards.fits import Fit, Fits, Join
from probe.analysis.compare.shards.pipelines import may_be_stage
from probe.analysis.compare.shards.placements import ShardMapping
from probe.analysis.compare.shards.search import Parts, SplitSearch, Whole
from probe.analysis.dataflow import MODULE, OP, Dataflow
from probe.analysis.estimates import SKETCH_RESOLUTION
from probe.analysis.tolerances import MARGIN
from probe.dtypes import roundoff
from probe.records import Array, Layout
from probe.store.schema import NONE


@dataclass
class Pieces:
    """What one rank holds of the golden's tensors: summaries only, for each of its rows that has a partner."""

    rank: int
    world_size: int
    rows: Array
    partners: Array
    summaries: Array
    layouts: list[Layout]
    patterns: list[str | None]  # of the shard mapping
    has_other_operands: Array  # an output of an op that has other operands in the golden, such as a bias
    golden_scale: Array  # the loss scale to divide out of the partner
    may_be_stage: bool  # of a pipeline


def list_pieces(pairs: TensorPairs, shard_mapping: ShardMapping) -> Pieces:
    distances = measure_distances(pairs, may_load=np.zeros(len(pairs.partner), bool))  # for what it leaves out
    target, golden, partner = distances.target, distances.golden, distances.partner
    is_known = (target.summary_index != NONE) & (golden.summary_index[partner] != NONE) & ~distances.is_ignored
    rows = np.flatnonzero(is_known)
    operands = [np.append(f.records["first_output"] - f.records["first_input"], [0]) for f in (target, golden)]
    is_op = target.of_kind(OP)
    has_other_operands = is_op & (operands[0] != operands[1][distances.golden_of])
    return Pieces(
        target.trace.rank,
        target.trace.header.world_size,
        rows,
        partner[rows],
        target.summaries[target.summary_index[rows]],
        [target.slot(row).layout for row in rows.tolist()],
        _patterns(distances, rows.tolist(), shard_mapping),
        (has_other_operands[target.owner] & target.is_output)[rows],
        golden.scale[partner[rows]],
        may_be_stage(distances),
    )


def _patterns(distances: Distances, rows: list[int], shard_mapping: ShardMapping) -> list[str | None]:
    """For each row, its pattern in the shard mapping. That of one name holds wherever the same bits show again."""
    if not shard_mapping.placements:
        return [None] * len(rows)
    target, golden, partners = distances.target, distances.golden, distances.partner[rows]
    columns = (target.digests[rows], target.size[rows], golden.digests[partners], golden.size[partners])
    contents = list(zip(*(column.tolist() for column in columns), strict=True))
    named = [shard_mapping.pattern_for(_names(target, row)) for row in rows]
    # Constants, such as fresh biases, are equal by chance.
    varies = (target.statistic("max") != target.statistic("min"))[rows].tolist()
    known = {content: name for content, name, ok in zip(contents, named, varies, strict=True) if name and ok}
    return [name or known.get(content) for content, name in zip(contents, named, strict=True)]


def _names(flow: Dataflow, row: int) -> Iterator[str]:
    """All the names by which a shard mapping may mean a row."""
    record, slot = int(flow.owner[row]), flow.slot(row).name
    side, kind = "output" if flow.is_output[row] else "input", flow.kind(record)
    if flow.optimizer_steps[record]:  # its state, such as a count of steps, need not lie as the parameter does
        if slot.startswith(("param.", "grad.")):
            yield without_wrappers(slot.partition(".")[2])
        return
    yield f"{flow.trace.name(record)}.{side}.{slot}"
    if kind == MODULE and not flow.is_backward[record]:
        tails = [f"{side}.{slot}"]
        if slot == "0":
            tails.append(side)
        elif side == "input":
            tails.append(slot)
        for path in dict.fromkeys((flow.module(record), without_wrappers(flow.module(record)))):
            yield from (f"{path}.{tail}".lstrip(".") for tail in tails)


# ---- all ranks together ----

_Holders = list[tuple[Pieces, int]]  # each rank's list, and the position in it

_TOTALS_RESOLUTION = 4 * SKETCH_RESOLUTION  # means and norms are summed in float32 too, on each rank
_NOTABLE = 8  # roundings; over many elements, noise moves a total by far less than one
_MANY = 256


def assemble(golden: Dataflow, lists: list[Pieces], shard_mapping: ShardMapping) -> "Assembly":
    """Joins the ranks' lists of pieces, to tell each rank how far off its own are. Holds one tensor at a time."""
    scale = np.ones(len(golden.owner))
    for pieces in lists:
        scale[pieces.partners] = pieces.golden_scale
    golden = golden.divided_by(scale)
    assembly = Assembly(golden, lists, shard_mapping)
    with golden.trace.reader.opened(), np.errstate(all="ignore"):
        for rows in _by_record(golden, lists):
            assembly.add_record(rows)
    return assembly


def _by_record(golden: Dataflow, lists: list[Pieces]) -> Iterator[dict[int, _Holders]]:
    """For each record of the golden, who holds each of its rows. A recomputed call comes as a record of its own."""
    records: dict[tuple[int, int], dict[int, _Holders]] = collections.defaultdict(dict)
    for pieces in lists:
        repeats: collections.Counter[int] = collections.Counter()
        owners = golden.owner[pieces.partners].tolist()
        for position, (partner, record) in enumerate(zip(pieces.partners.tolist(), owners, strict=True)):
            records[record, repeats[partner]].setdefault(partner, []).append((pieces, position))
            repeats[partner] += 1
    return (records[key] for key in sorted(records))


class Assembly:
    """The `fits` of all ranks in one step. The golden's records are added in order."""

    def __init__(self, golden: Dataflow, lists: list[Pieces], shard_mapping: ShardMapping) -> None:
        self._golden, self._shard_mapping = golden, shard_mapping
        fused = [placement.blocks for placement in shard_mapping.placements.values()]
        self._search = SplitSearch(max(pieces.world_size for pieces in lists), fused)
        self.fits: dict[int, Fits] = {pieces.rank: {} for pieces in lists}
        self.unused_patterns = shard_mapping.placements.keys() - {p for pieces in lists for p in pieces.patterns}
        self.is_pipeline = any(pieces.may_be_stage for pieces in lists)
        self.first_gap: str | None = None  # a tensor whose totals are off by more than rounding of exact weights
        self._known: dict[tuple[object, ...], list[Fit]] = {}  # about half of the tensors have been seen before
        self._sum_errors: dict[int, float] = {}  # by the golden's digest
        self._totals_seen: set[tuple[object, ...]] = set()
        self._first_backward = int(np.append(golden.in_backward[:-1], True).argmax())
        self._coarsest = 0.0
        self._norms = golden.statistic("sketched_norm")

    def add_record(self, rows: dict[int, _Holders]) -> None:
        golden = self._golden
        fits = {row: self._fit(row, holders) for row, holders in sorted(rows.items())}
        outputs = [row for row in fits if golden.is_output[row]]
        is_pooled = any(fits[row][0].join in (Join.SUM, Join.TOTALS) for row in outputs)
        incoming = 0.0
        for row, holders in sorted(rows.items()):
            found = self._adjust_totals(row, holders, fits[row], incoming)
            found = self._allow_reduced_sum(row, found)
            if golden.is_output[row]:
                found = self._allow_summing_order(row, found)
            else:
                worst = max((fit.relative for fit in found if fit.join is not Join.NONE), default=0.0)
                incoming = max(incoming, worst)
                if is_pooled:  # an error on any rank shows in an output that all ranks share
                    found = [_raised_to(worst, fit) for fit in found]
            for (pieces, position), fit in zip(holders, found, strict=True):
                self.fits[pieces.rank][int(pieces.rows[position])] = fit

    def _fit(self, row: int, holders: _Holders) -> list[Fit]:
        first, at = holders[0]
        pattern, whole = first.patterns[at], self._whole(row)
        parts = Parts(
            [pieces.rank for pieces, _ in holders],
            [pieces.layouts[position] for pieces, position in holders],
            np.array([pieces.summaries[position] for pieces, position in holders]),
            None if pattern is None else self._shard_mapping.placements[pattern],
            any(pieces.has_other_operands[position] for pieces, position in holders),
        )
        layouts = (whole.layout, *parts.layouts)
        key = (
            *self._contents(row, holders),
            *((layout.shape, layout.dtype, str(layout.sharding)) for layout in layouts),
            *(whole.is_backward, whole.is_final, pattern, parts.has_other_operands, self._golden.scale[row]),
        )
        if key not in self._known:
            self._known[key] = self._search.fit(whole, parts)
        return self._known[key]

    def _contents(self, row: int, holders: _Holders) -> tuple[int, ...]:
        return int(self._golden.digests[row]), *(int(pieces.summaries["digest"][at]) for pieces, at in holders)

    def _whole(self, row: int) -> Whole:
        golden, record, slot = self._golden, int(self._golden.owner[row]), self._golden.slot(row)
        summary, side = golden.summary(row), "output" if golden.is_output[row] else "input"
        assert summary is not None
        is_parameter = slot.layout.requires_grad and golden.origin[row] == NONE and not golden.is_output[row]
        is_vector_of_weights = slot.layout.requires_grad and len(slot.layout.shape) < 2
        is_gradient = golden.is_backward[golden.owner[golden.producer[row]]] and not golden.in_backward[record]
        return Whole(
            f"{golden.trace.name(record)}.{side}.{slot.name}",
            slot.layout,
            summary,
            functools.partial(golden.values, row) if golden.has_values[row] else None,
            is_backward=bool(golden.is_backward[record]),
            may_be_data=not golden.roundoff[row] or (slot.name == "0" and not is_vector_of_weights),
            is_final=bool(is_parameter or is_gradient or golden.in_optimizer(record)),
        )

    def _adjust_totals(self, row: int, holders: _Holders, fits: list[Fit], incoming: float) -> list[Fit]:
        """Max, min, mean and norm give only a lower bound on the error, so a tensor is flagged by that bound.

        One that is not flagged passes the larger, likely error on, so that later ops are not blamed for it.
        """
        fit, golden = fits[0], self._golden
        if fit.join is not Join.TOTALS:
            return fits
        unit = max(golden.roundoff[row], roundoff(holders[0][0].layouts[holders[0][1]].value_dtype))
        contents, floor = self._contents(row, holders), _TOTALS_RESOLUTION + unit
        self._coarsest = max(self._coarsest, floor)
        is_new = contents not in self._totals_seen
        self._totals_seen.add(contents)
        is_exact_so_far = not golden.trace.step and golden.owner[row] < self._first_backward
        is_notable = fit.relative > _NOTABLE * self._coarsest and golden.size[row] >= _MANY
        if self.first_gap is None and is_notable and is_exact_so_far:
            self.first_gap = self._whole(row).name
        if not unit:
            return [fit._replace(relative=0.0 if fit.relative <= floor else fit.relative)] * len(fits)
        limit = max(floor, incoming) if golden.is_output[row] else floor
        if (is_new or golden.is_output[row]) and fit.relative > limit:
            return fits
        return [fit._replace(relative=max(fit.likely, floor), stretch=0.0, is_exempt=True)] * len(fits)

    def _allow_summing_order(self, row: int, fits: list[Fit]) -> list[Fit]:
        """A bias's gradient is a long running sum of like terms, whose rounding depends on where it is broken up."""
        golden, record = self._golden, int(self._golden.owner[row])
        if fits[0].join is not Join.SUM or not golden.is_backward[record]:
            return fits
        terms = max((slot.layout.size for slot in golden.inputs(record)), default=0) / max(golden.size[row], 1)
        limit = roundoff("float32") * min(terms / 4, 16 * math.sqrt(terms))
        return [fit._replace(is_exempt=True) if fit.relative <= limit else fit for fit in fits]

    def _allow_reduced_sum(self, row: int, fits: list[Fit]) -> list[Fit]:
        """Where terms cancel, their sum is as far off after it has been reduced as before, but far smaller."""
        digest, norm = int(self._golden.digests[row]), self._norms[row]
        if fits[0].join is Join.SUM:
            self._sum_errors[digest] = max(fit.likely for fit in fits)
            return fits
        if digest not in self._sum_errors or self._golden.is_output[row]:
            return fits
        limit = MARGIN * self._sum_errors[digest]
        return [fit._replace(is_exempt=True) if fit.relative * norm <= limit else fit for fit in fits]


def _raised_to(relative: float, fit: Fit) -> Fit:
    return fit._replace(relative=relative, is_exempt=True) if fit.relative < relative / 2 else fit


# ---- one rank again ----


def measure_shards(pairs: TensorPairs, fits: Fits) -> Distances:
    """One rank's distances from its fits. Errors and norms are on the rank's own scale, so the rules apply as ever."""
    target, golden = pairs.target, pairs.golden
    is_plain = np.zeros(len(target.owner), bool)  # a whole copy needs nothing from other ranks
    is_plain[[row for row, fit in fits.items() if fit.is_whole_copy and not fit.is_exempt]] = True
    d = measure_distances(pairs, may_load=is_plain)

    def updated(column: Array, at: Sequence[int], values: Any) -> Array:
        column = column.copy()
        column[at] = values
        return column

    rows = [row for row in fits if not is_plain[row]]
    relative, stretch = np.array([(fits[row].relative, fits[row].stretch) for row in rows]).reshape(-1, 2).T
    # The larger of the two norms. A piece of zeros has none of its own to go by, and gets its share of the golden's.
    ours = target.statistic("sketched_norm")[rows]
    share = d.norm[rows] * np.sqrt(target.size[rows] / np.maximum(golden.size[d.partner[rows]], 1))
    norm = np.where((ours > 0) & (stretch > -0.999), ours / np.clip(1 + stretch, 1e-3, 1), share)
    with np.errstate(invalid="ignore"):
        error = np.where(np.isinf(relative), np.inf, relative * norm)

    join = updated(d.join, list(fits), [fit.join for fit in fits.values()])
    is_left_out = join == Join.NONE
    lacks_an_input = np.append(target.any_row(is_left_out & ~target.is_output), False)  # so the op cannot be judged
    is_exempt = updated(d.is_exempt, list(fits), [fit.is_exempt for fit in fits.values()])
    is_exempt |= (lacks_an_input | lacks_an_input[target.forward])[target.owner] & target.is_output
    return replace(
        d,
        partner=np.where(is_left_out, NONE, d.partner),
        error=np.where(is_left_out, np.nan, updated(d.error, rows, error)),
        relative=np.where(is_left_out, np.nan, updated(d.relative, rows, relative)),
        norm=updated(d.norm, rows, norm),
        stretch=updated(d.stretch, rows, stretch),
        same_shape=updated(d.same_shape, rows, True),
        same_bits=updated(d.same_bits, rows, [fits[row].same_bits for row in rows]),
        fits=fits,
        join=join,
        is_exempt=is_exempt,
    )
