"""What one rank holds of the golden's tensors. Summaries only, so its size does not depend on theirs."""

import collections
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from probe.analysis.compare.align import Alignment
from probe.analysis.compare.distances import Distances
from probe.analysis.compare.renames import without_wrappers
from probe.analysis.compare.shards.fits import Fit, Join
from probe.analysis.compare.shards.pipelines import may_be_stage
from probe.analysis.compare.shards.placements import ShardMapping
from probe.analysis.compare.shards.search import Parts, SplitSearch, Whole
from probe.analysis.dataflow import MODULE, OP, Dataflow
from probe.analysis.estimates import SKETCH_RESOLUTION
from probe.analysis.shard_cuts import take
from probe.analysis.tolerances import MARGIN
from probe.dtypes import roundoff
from probe.records import Array, Layout
from probe.store.schema import NONE


@dataclass
class Pieces:
    """Parallel over the rows of the target that have a partner."""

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


def list_pieces(distances: Distances, shard_mapping: ShardMapping) -> Pieces:
    target, golden, partner = distances.target, distances.golden, distances.partner
    is_known = (target.summary_index != NONE) & (golden.summary_index[partner] != NONE) & ~distances.is_ignored
    rows = np.flatnonzero(is_known)
    operands = [np.append(f.records["first_output"] - f.records["first_input"], 0) for f in (target, golden)]
    has_other_operands = (operands[0] != operands[1][distances.golden_of]) & np.append(
        target.records["kind"] == OP, False
    )
    return Pieces(
        target.trace.rank,
        target.trace.header.get("world_size", 1),
        rows,
        partner[rows],
        target.trace.summaries[target.summary_index[rows]],
        [target.slot(row).layout for row in rows.tolist()],
        _patterns(distances, rows.tolist(), shard_mapping),
        (has_other_operands[target.owner] & target.is_output)[rows],
        golden.scale[partner[rows]],
        may_be_stage(distances),
    )


def _patterns(distances: Distances, rows: list[int], shard_mapping: ShardMapping) -> list[str | None]:
    """A tensor that is declared under one name is declared wherever else both runs show the same bits."""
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
    record, slot = int(flow.owner[row]), flow.slot(row).name
    side, kind = "output" if flow.is_output[row] else "input", flow.kind(record)
    if flow.optimizer_steps[record]:  # its state, such as a count of steps, need not lie as the parameter does
        yield from [without_wrappers(slot.partition(".")[2])] * slot.startswith(("param.", "grad."))
        return
    yield f"{flow.trace.name(record)}.{side}.{slot}"
    if kind == MODULE and not flow.is_backward[record]:
        tails = [f"{side}.{slot}", *([side] if slot == "0" else [slot] * (side == "input"))]
        for path in dict.fromkeys((flow.module(record), without_wrappers(flow.module(record)))):
            yield from (f"{path}.{tail}".lstrip(".") for tail in tails)


# ---- Joins the ranks' lists of pieces, and tells each rank how far off its pieces are. Holds one tensor at a time.

Fits = dict[int, Fit]  # by row of one rank
_Holders = list[tuple[Pieces, int]]  # each rank's list, and the position in it

_TOTALS_RESOLUTION = 4 * SKETCH_RESOLUTION  # means and norms are summed in float32 too, on each rank
_NOTABLE = 8  # roundings; over many elements, noise moves a total by far less than one
_MANY = 256


def assemble(golden: Dataflow, lists: list[Pieces], shard_mapping: ShardMapping) -> "Assembly":
    scale = np.ones(len(golden.owner))
    for pieces in lists:
        scale[pieces.partners] = pieces.golden_scale
    golden.divide(scale)
    assembly = Assembly(golden, lists, shard_mapping)
    with golden.trace.reader.opened(), np.errstate(all="ignore"):
        for rows in _by_record(golden, lists):
            assembly.add_record(rows)
    return assembly


def _by_record(golden: Dataflow, lists: list[Pieces]) -> Iterator[dict[int, _Holders]]:
    """A recomputed call shares its partner with the call that it repeats, and comes as a record of its own."""
    records: dict[tuple[int, int], dict[int, _Holders]] = collections.defaultdict(dict)
    for pieces in lists:
        repeats: collections.Counter[int] = collections.Counter()
        owners = golden.owner[pieces.partners].tolist()
        for position, (partner, record) in enumerate(zip(pieces.partners.tolist(), owners, strict=True)):
            records[record, repeats[partner]].setdefault(partner, []).append((pieces, position))
            repeats[partner] += 1
    return (records[key] for key in sorted(records))


class Assembly:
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
            functools.partial(golden.values, row) if golden.trace.tensors["blob"][row] != NONE else None,
            is_backward=bool(golden.is_backward[record]),
            may_be_data=not golden.roundoff[row] or (slot.name == "0" and not is_vector_of_weights),
            is_final=bool(is_parameter or is_gradient or golden.in_optimizer(record)),
        )

    def _adjust_totals(self, row: int, holders: _Holders, fits: list[Fit], incoming: float) -> list[Fit]:
        """Totals can accuse only by their lower bound, but must excuse what follows by the error that is likely."""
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
            return [fit._replace(relative=fit.relative * (fit.relative > floor))] * len(fits)
        if (is_new or golden.is_output[row]) and fit.relative > max(floor, incoming * golden.is_output[row]):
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


# ---- The distances of one rank from a golden that holds every tensor whole.


class ShardDistances(Distances):
    """Errors and norms are in the rank's own terms, so that the tolerance rules apply as they are."""

    def __init__(self, target: Dataflow, golden: Dataflow, alignment: Alignment, fits: Fits) -> None:
        """Without `fits` it only pairs the rows."""
        self.fits = fits
        # Whole copies need nothing from other ranks, and are measured as ever.
        self._is_plain = np.zeros(len(target.owner), bool)
        self._is_plain[[row for row, fit in fits.items() if _is_plain(fit)]] = True
        super().__init__(target, golden, alignment)
        self.join = np.full(len(target.owner), Join.OWN, np.uint8)
        self.is_exempt = np.zeros(len(target.owner), bool)
        self.join[list(fits)] = [fit.join for fit in fits.values()]
        self.is_exempt[list(fits)] = [fit.is_exempt for fit in fits.values()]
        self.is_term = self.join == Join.SUM
        self._take({row: fit for row, fit in fits.items() if not _is_plain(fit)})
        self._leave_out(self.join == Join.NONE)

    def values(self, row: int) -> tuple[Array, Array] | None:
        fit, partner = self.fits.get(row), int(self.partner[row])
        if fit is None or fit.join is not Join.OWN:
            return None
        if NONE in (self.target.trace.tensors["blob"][row], self.golden.trace.tensors["blob"][partner]):
            return None
        theirs = take(self.golden.values(partner), fit.cuts)
        return self.target.values(row), theirs if fit.factor == 1 else theirs.astype(np.float64) / fit.factor

    def _measure_exactly(self, rows: Array, error: Array) -> None:
        super()._measure_exactly(rows[self._is_plain[rows]], error)

    def _take(self, fits: Fits) -> None:
        rows = np.array(list(fits), int)
        relative, stretch = np.array([(fit.relative, fit.stretch) for fit in fits.values()]).reshape(-1, 2).T
        ours = self.target.statistic("sketched_norm")[rows]
        # The larger of the two norms. A piece of zeros has none of its own to go by.
        share = self.norm[rows] * np.sqrt(self.target.size[rows] / np.maximum(self.golden.size[self.partner[rows]], 1))
        self.norm[rows] = np.where((ours > 0) & (stretch > -0.999), ours / np.clip(1 + stretch, 1e-3, 1), share)
        self.relative[rows], self.stretch[rows], self.same_shape[rows] = relative, stretch, True
        with np.errstate(invalid="ignore"):
            self.error[rows] = np.where(np.isinf(relative), np.inf, relative * self.norm[rows])
        self.same_bits[rows] = [fit.same_bits for fit in fits.values()]

    def _leave_out(self, rows: Array) -> None:
        """An op cannot be judged without its inputs."""
        target = self.target
        self.partner[rows], self.error[rows], self.relative[rows] = NONE, np.nan, np.nan
        is_blind = np.zeros(len(target.records) + 1, bool)
        is_blind[target.owner[rows & ~target.is_output]] = True
        is_blind[NONE] = False
        self.is_exempt |= (is_blind | is_blind[target.forward])[target.owner] & target.is_output


def _is_plain(fit: Fit) -> bool:
    return fit.join is Join.OWN and not fit.cuts and fit.factor == 1 and not fit.is_exempt
