"""Joins the ranks' lists of pieces, and tells each rank how far off its pieces are. Holds one tensor at a time."""

import collections
import functools
import math
from collections.abc import Iterator

import numpy as np

from probe.analysis.dataflow import Dataflow
from probe.analysis.distances import SKETCH_RESOLUTION
from probe.analysis.precision import roundoff
from probe.analysis.shards.fits import Fit, Method
from probe.analysis.shards.pieces import Pieces
from probe.analysis.shards.placements import Declarations
from probe.analysis.shards.spread import Parts, Spread, Whole
from probe.analysis.tolerances import MARGIN
from probe.store.schema import NONE

Fits = dict[int, Fit]  # by row of one rank
_Holders = list[tuple[Pieces, int]]  # each rank's list, and the position in it

_TOTALS_RESOLUTION = 4 * SKETCH_RESOLUTION  # means and norms are summed in float32 too, on each rank
_NOTABLE = 8  # roundings; over many elements, noise moves a total by far less than one
_MANY = 256


def assemble(golden: Dataflow, lists: list[Pieces], declarations: Declarations) -> "Assembly":
    scale = np.ones(len(golden.owner))
    for pieces in lists:
        scale[pieces.partners] = pieces.golden_scale
    golden.divide(scale)
    assembly = Assembly(golden, lists, declarations)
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
    def __init__(self, golden: Dataflow, lists: list[Pieces], declarations: Declarations) -> None:
        self._golden, self._declarations = golden, declarations
        fused = [placement.blocks for placement in declarations.placements.values()]
        self._spread = Spread(max(pieces.world_size for pieces in lists), fused)
        self.fits: dict[int, Fits] = {pieces.rank: {} for pieces in lists}
        self.unused_patterns = declarations.placements.keys() - {p for pieces in lists for p in pieces.patterns}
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
        is_pooled = any(fits[row][0].method in (Method.SUM, Method.TOTALS) for row in outputs)
        incoming = 0.0
        for row, holders in sorted(rows.items()):
            found = self._weigh_totals(row, holders, fits[row], incoming)
            found = self._excuse_reduced(row, found)
            if golden.is_output[row]:
                found = self._excuse_order(row, found)
            else:
                worst = max((fit.relative for fit in found if fit.method is not Method.NONE), default=0.0)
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
            None if pattern is None else self._declarations.placements[pattern],
            any(pieces.is_lopsided[position] for pieces, position in holders),
        )
        layouts = (whole.layout, *parts.layouts)
        key = (
            *self._contents(row, holders),
            *((layout.shape, layout.dtype, str(layout.sharding)) for layout in layouts),
            *(whole.is_backward, whole.is_final, pattern, parts.is_lopsided, self._golden.scale[row]),
        )
        if key not in self._known:
            self._known[key] = self._spread.fit(whole, parts)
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

    def _weigh_totals(self, row: int, holders: _Holders, fits: list[Fit], incoming: float) -> list[Fit]:
        """Totals can accuse only by their lower bound, but must excuse what follows by the error that is likely."""
        fit, golden = fits[0], self._golden
        if fit.method is not Method.TOTALS:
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

    def _excuse_order(self, row: int, fits: list[Fit]) -> list[Fit]:
        """A bias's gradient is a long running sum of like terms, whose rounding depends on where it is broken up."""
        golden, record = self._golden, int(self._golden.owner[row])
        if fits[0].method is not Method.SUM or not golden.is_backward[record]:
            return fits
        terms = max((slot.layout.size for slot in golden.inputs(record)), default=0) / max(golden.size[row], 1)
        limit = roundoff("float32") * min(terms / 4, 16 * math.sqrt(terms))
        return [fit._replace(is_exempt=True) if fit.relative <= limit else fit for fit in fits]

    def _excuse_reduced(self, row: int, fits: list[Fit]) -> list[Fit]:
        """Where terms cancel, their sum is as far off after it has been reduced as before, but far smaller."""
        digest, norm = int(self._golden.digests[row]), self._norms[row]
        if fits[0].method is Method.SUM:
            self._sum_errors[digest] = max(fit.likely for fit in fits)
            return fits
        if digest not in self._sum_errors or self._golden.is_output[row]:
            return fits
        limit = MARGIN * self._sum_errors[digest]
        return [fit._replace(is_exempt=True) if fit.relative * norm <= limit else fit for fit in fits]


def _raised_to(relative: float, fit: Fit) -> Fit:
    return fit._replace(relative=relative, is_exempt=True) if fit.relative < relative / 2 else fit
