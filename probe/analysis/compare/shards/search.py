"""Finds how one tensor of the golden is spread over the ranks.

A DTensor says so itself. Anything else is taken to be spread in the way that fits best, among those that its shapes,
the shard mapping and its role in the step allow. A fault fits no way, and so stays an error.
"""

import collections
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from probe.analysis.compare.align import squeezed
from probe.analysis.compare.shards.fits import Fit, Join, fit_own, fit_sum, fit_totals
from probe.analysis.compare.shards.placements import Placement, Split, divisors, locate, possible_splits
from probe.analysis.estimates import SKETCH_RESOLUTION
from probe.analysis.shard_cuts import Blocks, Cuts, shape_after, take
from probe.analysis.tolerances import UNRELATED
from probe.dtypes import roundoff
from probe.errors import ProbeError
from probe.records import SUMMARY, Array, Layout
from probe.summary import host

_MOST_LAYOUTS = 64  # tried for one tensor
_CLOSE = 16  # roundings, within which a layout is surely the right one


class Whole(NamedTuple):
    """A tensor of the golden."""

    name: str
    layout: Layout
    summary: np.void
    load: Callable[[], Array] | None
    is_backward: bool
    may_be_data: bool
    is_final: bool  # a parameter, or a gradient after the backward pass: no sum over ranks can be pending


class Parts(NamedTuple):
    """What the ranks hold of one tensor of the golden."""

    ranks: list[int]
    layouts: list[Layout]
    summaries: Array
    declared: Placement | None
    has_other_operands: bool  # it is the output of an op that has other operands in the golden, such as a bias


Splits = tuple[Split, ...]
_Fitter = Callable[[Splits], list[Fit]]


@dataclass
class SplitSearch:
    """Fits the tensors of one step, in order. It remembers which splits have fitted, and tries those first."""

    world_size: int
    fused: list[Blocks]  # from the shard mapping
    batch_parts: int | None = None  # 1 without data parallelism; not known before the first tensor that is cut
    _gradient_factor: float | None = None
    # By the shapes of whole and part: the layouts that they allow, and the one that last fitted, with its error.
    _possible: dict[Hashable, list[Splits]] = field(default_factory=dict)
    _last_fitting: dict[Hashable, tuple[Splits, float]] = field(default_factory=dict)

    def fit(self, whole: Whole, parts: Parts) -> list[Fit]:
        unknown, shape = [Fit(Join.NONE)] * len(parts.ranks), whole.layout.value_shape
        shardings = [layout.sharding for layout in parts.layouts]
        locations = [locate(sharding) for sharding in shardings if sharding]
        if locations and (None in locations or len(locations) < len(shardings)):
            return unknown
        shapes = [tuple(x.sharding["global_shape"]) if x.sharding else x.value_shape for x in parts.layouts]
        if (key := (shape, *shapes, *parts.ranks, parts.declared)) not in self._possible:
            self._possible[key] = list(itertools.islice(self._layouts(whole, parts, shapes), _MOST_LAYOUTS))
        if not (layouts := self._possible[key]):
            return unknown
        if layouts[0] and self.batch_parts is None:
            features = max(len(shape) - 1, 1) if roundoff(whole.layout.value_dtype) else None
            self.batch_parts = math.prod(s.parts for s in layouts[0] if whole.may_be_data and s.dim != features)
        own_cuts = [location.cuts for location in locations if location] or [()] * len(shapes)
        if not layouts[0] and any(own_cuts):
            shape = shapes[0]  # which may have other dimensions of size 1

        def cuts_under(splits: Splits) -> list[Cuts]:
            return [(*(s.cut(rank) for s in splits), *own) for rank, own in zip(parts.ranks, own_cuts, strict=True)]

        cuts = cuts_under(layouts[0])
        if any(c and shape_after(shape, c) != x.value_shape for c, x in zip(cuts, parts.layouts, strict=True)):
            return unknown
        factor = self._own_factor(whole, parts) if layouts[0] else 1.0
        if any(cuts) and whole.load is None:
            return [self._fit_totals(whole, parts, cuts, factor)] * len(cuts)
        values = whole.load().reshape(shape) if any(cuts) and whole.load else None
        fits = self._search(whole, parts, layouts, lambda s: self._fit_cut(whole, parts, cuts_under(s), values, factor))
        is_other_op = parts.has_other_operands and _worst(fits) > _close(whole, parts)
        return unknown if is_other_op else fits

    def _layouts(self, whole: Whole, parts: Parts, shapes: list[tuple[int, ...]]) -> Iterator[Splits]:
        shape, declared = whole.layout.value_shape, parts.declared
        options = []
        if any(squeezed(held) != squeezed(shape) for held in shapes):
            if any(len(held) != len(shape) for held in shapes):
                return
            for dim, length in enumerate(shape):
                held = {rank: sizes[dim] for rank, sizes in zip(parts.ranks, shapes, strict=True)}
                if set(held.values()) != {length}:
                    options.append(list(possible_splits(dim, length, held, self.world_size, self.fused)))
        layouts: Iterator[Splits] = filter(_are_independent, itertools.product(*options))
        if declared is not None and declared.kind == "shard" and not parts.layouts[0].sharding:
            wanted = (declared.dim + len(shape) if declared.dim < 0 else declared.dim, declared.blocks)
            allowed = [splits for splits in layouts if wanted in ((split.dim, split.blocks) for split in splits)]
            if not allowed:
                raise ProbeError(
                    f"The shard mapping splits {whole.name} along dimension {declared.dim}, but {list(shapes[0])} on "
                    f"rank {parts.ranks[0]} is no such part of the golden's {list(shape)}. Correct the mapping."
                )
            layouts = iter(allowed)
        yield from layouts

    def _search(self, whole: Whole, parts: Parts, layouts: list[Splits], fit: _Fitter) -> list[Fit]:
        """Each try costs a pass over the tensor, so stop at the usual layout if it does as well as it used to."""
        key = (whole.layout.value_shape, parts.layouts[0].value_shape)
        usual, usual_error = self._last_fitting.get(key, (layouts[0], 0.0))
        tried = []
        for splits in sorted(layouts, key=lambda splits: splits != usual):
            tried.append((splits, fit(splits)))
            limit = _close(whole, parts)
            if splits == usual:
                limit = max(limit, min(4 * usual_error, UNRELATED))
            if _worst(tried[-1][1]) <= limit:
                self._last_fitting[key] = (splits, usual_error)
                return tried[-1][1]
        # A layout that is right for some ranks beats one that is slightly less wrong for all.
        splits, fits = min(tried, key=lambda one: sum(min(f.relative, UNRELATED) for f in one[1]))
        if _worst(fits) < UNRELATED:
            self._last_fitting[key] = (splits, _worst(fits))
        return fits

    def _fit_cut(self, whole: Whole, parts: Parts, cuts: list[Cuts], values: Array | None, factor: float) -> list[Fit]:
        holders = collections.defaultdict(list)
        for position, cut in enumerate(cuts):
            holders[cut].append(position)
        fits: dict[int, Fit] = {}
        for cut, positions in holders.items():
            reference = whole.summary if values is None else _summarise(take(values, cut))
            found = self._fit_holders(whole, parts, positions, reference, factor, is_cut=bool(cut))
            fits |= {position: fit._replace(cuts=cut) for position, fit in zip(positions, found, strict=True)}
        return [fits[position] for position in range(len(cuts))]

    def _fit_holders(
        self, whole: Whole, parts: Parts, positions: list[int], reference: np.void, factor: float, *, is_cut: bool
    ) -> list[Fit]:
        """Ranks that hold the same elements hold either copies of them or terms of a sum."""
        layout, summaries = parts.layouts[0], parts.summaries[positions]
        same_dtype = layout.value_dtype == whole.layout.value_dtype
        own = [fit_own(summary, reference, factor, same_dtype=same_dtype) for summary in summaries]
        location, declared = locate(layout.sharding) if layout.sharding else None, parts.declared
        is_partial = location.is_partial if location else declared is not None and declared.kind in ("sum", "avg")
        count, distinct, batch_parts = len(positions), len(set(summaries["digest"].tolist())), self.batch_parts or 1
        # One number, such as each rank's loss, is too often near the golden's by chance.
        is_partial |= layout.size == 1 and batch_parts > 1 and distinct > 1 and not whole.is_final and not is_cut
        if not is_partial:
            is_whole = whole.is_final or (declared is not None and declared.kind == "replicate")
            is_whole |= location is not None and batch_parts == 1
            is_whole |= distinct == 1 and layout.size > 1 and not (whole.is_backward and batch_parts > 1)
            if is_whole or _worst(own) <= _close(whole, parts):
                return own
        if len(parts.ranks) < self.world_size:
            may_be_term = is_partial or _worst(own) > UNRELATED / 10
            return [Fit(Join.NONE)] * count if may_be_term else own
        weights = {location.weight} if location else {1.0, distinct / count}
        if whole.is_backward and self._gradient_factor:
            factors = {weight * self._gradient_factor for weight in weights}
        else:
            factors = {weight / parts for weight in weights for parts in (1, batch_parts)}
        if (layout.size == 1 and not location) or (declared is not None and declared.kind == "avg"):
            factors.add(1 / count)
        unit = max(roundoff(layout.value_dtype), roundoff(whole.layout.value_dtype))
        best = min((fit_sum(summaries, reference, f, unit) for f in sorted(factors)), key=lambda fit: fit.relative)
        # Copies of which some are wrong have a mean that is less wrong. Terms are all far from their sum.
        gain = 2 if layout.size > 1 else 1
        if not is_partial and not best.relative < min(*(fit.relative for fit in own), 1.0) / gain:
            return own
        is_unreduced = location is None and layout.size > 1 and (batch_parts == 1 or is_cut)
        return [best._replace(is_unreduced=is_unreduced)] * count

    def _fit_totals(self, whole: Whole, parts: Parts, cuts: list[Cuts], factor: float) -> Fit:
        """A sketch depends on the position of each element, so those of parts do not add up to that of the whole."""
        sizes, sharding = [layout.size for layout in parts.layouts], parts.layouts[0].sharding
        location = locate(sharding) if sharding else None
        has_terms = len(set(parts.summaries["digest"].tolist())) > len(set(cuts))
        is_covered = len(parts.ranks) == self.world_size and whole.layout.size
        if has_terms or not is_covered or parts.has_other_operands or (location is not None and location.is_partial):
            return Fit(Join.NONE)
        return fit_totals(parts.summaries, sizes, whole.summary, whole.layout.size, factor)

    def _own_factor(self, whole: Whole, parts: Parts) -> float:
        """A mean over a rank's own samples gives them gradients that are larger, all by one factor, until reduced."""
        if not whole.is_backward or (self.batch_parts or 1) == 1:
            return 1.0
        if self._gradient_factor is None and whole.summary["sketched_norm"]:
            ours = np.linalg.norm(parts.summaries["sketched_norm"]) / math.sqrt(sum(x.size for x in parts.layouts))
            ratio = ours / whole.summary["sketched_norm"] * math.sqrt(whole.layout.size)
            self._gradient_factor = 1 / min(divisors(self.world_size), key=lambda n: abs(math.log((ratio or 1) / n)))
        return self._gradient_factor or 1.0


def _are_independent(splits: Splits) -> bool:
    """Whether each dimension is dealt along its own axis of a mesh of ranks."""
    ordered = sorted(splits, key=lambda split: split.stride)
    return all(outer.stride % (inner.stride * inner.parts) == 0 for inner, outer in itertools.pairwise(ordered))


def _summarise(values: Array) -> np.void:
    values = np.ascontiguousarray(values).reshape(-1)
    geometry = host.Geometry.of(values.dtype.name, values.itemsize, values.shape, (1,))
    summary: np.void = np.frombuffer(host.summarise(values.ctypes.data, geometry), SUMMARY)[0]
    return summary


def _close(whole: Whole, parts: Parts) -> float:
    unit = max(roundoff(whole.layout.value_dtype), roundoff(parts.layouts[0].value_dtype))
    return min(_CLOSE * (unit + SKETCH_RESOLUTION), UNRELATED / 10)


def _worst(fits: list[Fit]) -> float:
    return max(0.0 if fit.join is Join.NONE else fit.relative for fit in fits)
