"""Pairs what a compiled region shows with an eager run: its weights, their gradients, and a function's tensors.

The tree of calls cannot do that. The eager run has these inside modules and ops that the compiled run lacks.
"""

import collections
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from probe.analysis import estimates
from probe.analysis.compare.align import Alignment, TensorPairs, squeezed
from probe.analysis.compare.renames import without_wrappers
from probe.analysis.dataflow import MODULE, PARAMETER_GRAD, Dataflow, Slot
from probe.analysis.tolerances import FEW_ELEMENTS, UNRELATED
from probe.records import Array
from probe.store.schema import NONE

_CLOSE_ENOUGH = 1e-3  # no other gradient of the same parameters is as near


def with_gradients_paired(records: Alignment) -> Alignment:
    """A parameter's gradients follow its module's call, which a compiled run has not recorded."""
    target, golden = records.target, records.golden
    if not (target.is_compiled.any() or golden.is_compiled.any()):
        return records
    golden_of = records.golden_of.copy()
    is_taken = np.isin(np.arange(len(golden.records) + 1), golden_of)
    waiting = collections.defaultdict(list)
    for record in np.flatnonzero(golden.of_kind(PARAMETER_GRAD) & ~is_taken).tolist():
        waiting[_form(golden, record)].append(record)
    for record in np.flatnonzero(target.of_kind(PARAMETER_GRAD) & (golden_of == NONE)).tolist():
        alike = waiting[_form(target, record)]
        if (partner := _gradient_partner(records, record, alike)) != NONE:
            golden_of[record] = partner
            alike.remove(partner)
    return replace(records, golden_of=golden_of)


def _form(flow: Dataflow, record: int) -> frozenset[tuple[str, tuple[int, ...]]]:
    """A DTensor goes by its whole shape."""
    shapes = (
        (slot, (slot.layout.sharding or {}).get("global_shape", slot.layout.shape)) for slot in flow.outputs(record)
    )
    return frozenset((slot.name, tuple(shape)) for slot, shape in shapes)


def _gradient_partner(records: Alignment, record: int, alike: list[int]) -> int:
    """The nearest of the same path, since two models may share their paths. Or else any that is near."""
    target, golden = records.target, records.golden
    of_its_module = [other for other in alike if records.kinds[1][other] == records.kinds[0][record]]
    largest = max(target.outputs(record), key=lambda slot: slot.layout.size)
    best, least = next(iter(of_its_module), NONE), UNRELATED
    for other in of_its_module or alike:
        row = next(slot.row for slot in golden.outputs(other) if slot.name == largest.name)
        if (distance := _distances(target, largest.row, golden, np.array([row]))[0]) < least:
            best, least = other, distance
        if least < _CLOSE_ENOUGH:
            break
    return best


def _distances(target: Dataflow, row: int, golden: Dataflow, rows: Array) -> Array:
    """Infinite where a summary or a sketch is missing."""
    ours, distances = target.summary(row), np.full(len(rows), math.inf)
    is_known = golden.summary_index[rows] != NONE
    if ours is not None:
        theirs = golden.summaries[golden.summary_index[rows[is_known]]]
        norms = np.maximum(theirs["sketched_norm"], ours["sketched_norm"])
        distances[is_known] = estimates.sketch_norms(theirs["sketch"] - ours["sketch"]) / np.where(norms > 0, norms, 1)
    return np.where(np.isnan(distances), math.inf, distances)


def with_tensors_paired(pairs: TensorPairs) -> TensorPairs:
    """For the regions of the target. A compiled function's partner is the record that makes its last result."""
    if not pairs.target.is_compiled.any():
        return pairs
    pairing = _Pairing(pairs)
    for region in np.flatnonzero(pairs.target.is_compiled & ~pairs.target.is_backward).tolist():
        pairing.add(region)
    return pairing.result()


def stood_for(pairs: Alignment, records: Array) -> Array:
    """The golden's records that ran in place of the compiled functions among these of the target."""
    target, golden = pairs.target, pairs.golden
    found = np.zeros(len(golden.records) + 1, bool)
    for region in np.flatnonzero(target.is_compiled & ~target.is_backward & records).tolist():
        if target.kind(region) != MODULE and not golden.is_compiled[pairs.golden_of[region]]:
            found |= _eager_calls(target, golden, pairs.golden_of, region)
    return np.asarray(found | found[golden.forward])


def _eager_calls(target: Dataflow, golden: Dataflow, golden_of: Array, region: int) -> Array:
    """The golden's forward records between the partners of the calls before and after a compiled function."""
    is_paired_call = (golden_of != NONE) & ~target.is_backward & (target.in_backward == target.in_backward[region])
    siblings = np.flatnonzero(is_paired_call & (target.parent == target.parent[region]))
    outer = int(golden_of[target.parent[region]])
    is_between = ~golden.is_backward if outer == NONE else golden.calls_within(outer)
    is_between[NONE] = False
    for before in siblings[siblings < region][-1:].tolist():
        is_between[: golden_of[before] + 1] = False
    for after in siblings[siblings > region][:1].tolist():
        last_call = golden.records["call"][golden_of[after]]
        is_between[:-1] &= golden.records["call"] < last_call
    return np.asarray(is_between)


class _Pairing:
    """The pairs of one file, as they grow."""

    def __init__(self, pairs: TensorPairs) -> None:
        self._pairs, self._target, self._golden = pairs, pairs.target, pairs.golden
        self._golden_of, self._partner = pairs.golden_of.copy(), pairs.partner.copy()
        self._same_shape, self._same_dtype = pairs.same_shape.copy(), pairs.same_dtype.copy()
        self._shapes: dict[tuple[int, ...], int] = {}
        self._shape_of = self._golden.per_row(lambda _, layout: self._shape_number(layout.shape))

    def result(self) -> TensorPairs:
        arrays: dict[str, Any] = {
            "partner": self._partner,
            "same_shape": self._same_shape,
            "same_dtype": self._same_dtype,
        }
        return replace(self._pairs, golden_of=self._golden_of, **arrays)

    def add(self, region: int) -> None:
        target, golden, partner = self._target, self._golden, int(self._golden_of[region])
        if partner != NONE:
            self._pair_weights(region, golden.calls_within(partner), golden.module(partner))
        elif target.kind(region) != MODULE:
            calls = _eager_calls(target, golden, self._golden_of, region)
            # A few ops inside a module are judged where their result is used, as any ops that only one run has.
            if target.parent[region] == NONE or (calls & golden.of_kind(MODULE)).any():
                self._pair_function(region, calls)

    def _shape_number(self, shape: tuple[int, ...]) -> int:
        return self._shapes.setdefault(shape, len(self._shapes) + 1)

    def _join(self, ours: Slot, row: int) -> None:
        theirs = self._golden.slot(row).layout
        self._partner[ours.row] = row
        self._same_shape[ours.row] = squeezed(ours.layout.value_shape) == squeezed(theirs.value_shape)
        self._same_dtype[ours.row] = ours.layout.value_dtype == theirs.value_dtype

    def _pair_weights(self, region: int, calls: Array, prefix: str) -> None:
        golden, rows = self._golden, collections.defaultdict(list)
        for module in np.flatnonzero(calls & golden.of_kind(MODULE)).tolist():
            path = without_wrappers(golden.module(module).removeprefix(prefix).lstrip("."))
            for slot in golden.inputs(module):
                if not slot.name[0].isdigit():
                    rows[f"{path}.{slot.name}".lstrip("."), slot.layout.shape].append(slot.row)
        for slot in self._target.inputs(region):
            candidates = rows.get((without_wrappers(slot.name), slot.layout.shape))
            if candidates and not slot.name.isdigit() and self._partner[slot.row] == NONE:
                self._join(slot, self._nearest(slot, np.array(candidates))[0])

    def _nearest(self, slot: Slot, rows: Array) -> tuple[int, float]:
        """The first of the nearest."""
        distances = _distances(self._target, slot.row, self._golden, rows)
        return (int(rows[distances.argmin()]), float(distances.min())) if len(rows) else (NONE, math.inf)

    def _shaped_like(self, slot: Slot, rows: Array) -> Array:
        is_alike = (self._shape_of == self._shape_number(slot.layout.shape)) & rows
        return np.flatnonzero(is_alike & ((self._golden.roundoff > 0) == (self._target.roundoff[slot.row] > 0)))

    def _pair_function(self, region: int, calls: Array) -> None:
        target, golden = self._target, self._golden
        is_inside = calls[golden.owner]
        results = dict(self._results(region, is_inside))
        if not results:
            return
        for slot, row in results.items():
            self._join(slot, row)
        self._golden_of[region] = partner = int(golden.owner[max(results.values())])
        self._pair_weights(region, calls, "")
        self._pair_arguments(region, is_inside & ~golden.is_output & ~is_inside[golden.origin])
        backward, their_backward = target.backward_of(region), golden.backward_of(partner)
        if backward != NONE and their_backward != NONE:
            self._golden_of[backward] = their_backward
            for slot in (*target.inputs(backward), *target.outputs(backward)):
                row, distance = self._nearest(slot, self._shaped_like(slot, golden.is_backward[golden.owner]))
                if distance < UNRELATED:  # or else it is a sum that the golden shows nowhere, and is judged where used
                    self._join(slot, row)

    def _pair_arguments(self, region: int, is_given: Array) -> None:
        """Each goes with the partner of what produced it, or else with the nearest that the eager calls are given."""
        target, claims = self._target, []
        is_given = is_given & ~np.isin(self._golden.digests, self._golden.digests[self._weights(region)])
        for slot in target.inputs(region):
            if self._partner[slot.row] != NONE:
                continue
            if target.has_exact_origin[slot.row] and (made := int(self._partner[target.origin[slot.row]])) != NONE:
                self._join(slot, made)
            elif not slot.layout.requires_grad or slot.name[0].isdigit():
                claims.append((*self._nearest(slot, self._shaped_like(slot, is_given)), slot))
        taken = set()
        for row, distance, slot in sorted(claims, key=lambda claim: claim[1]):
            if row != NONE and (distance < UNRELATED or self._golden.digests[row] not in taken):
                self._join(slot, row)
                taken.add(self._golden.digests[row])

    def _weights(self, region: int) -> list[int]:
        """The golden's rows that the region's inputs have been paired with so far."""
        return [row for slot in self._target.inputs(region) if (row := int(self._partner[slot.row])) != NONE]

    def _results(self, region: int, is_inside: Array) -> Iterator[tuple[Slot, int]]:
        """Each goes with the nearest tensor that was made in the function's place, or else with the first to leave."""
        golden = self._golden
        is_made = is_inside & golden.is_output
        is_leaf_input = is_inside & ~golden.is_output & ~np.append(golden.has_contents, False)[golden.owner]
        leaves = is_made & ~np.append(golden.has_contents, False)[golden.owner] & ~is_inside[golden.origin]
        leaves[golden.origin[is_leaf_input]] = False
        nearest = {slot: self._nearest(slot, self._shaped_like(slot, is_made)) for slot in self._target.outputs(region)}
        for row, distance in nearest.values():
            if distance < UNRELATED:
                leaves &= golden.digests != golden.digests[row]
        for slot, (row, distance) in nearest.items():
            unclaimed = self._shaped_like(slot, leaves).tolist()
            if distance < UNRELATED and slot.layout.size >= FEW_ELEMENTS:
                # It may be right but for the last ops, and then equals a tensor that the golden goes on from.
                row = next((later for later in unclaimed if self._comes_from(later, row)), row)
            elif distance >= UNRELATED:
                row = next(iter(unclaimed), row)
            if row != NONE:
                yield slot, row

    def _comes_from(self, later: int, row: int) -> bool:
        """By ops that keep its shape."""
        golden, todo, seen = self._golden, [later], set[int]()
        while todo and (current := todo.pop()) != row:
            sources = {int(golden.producer[slot.row]) for slot in golden.inputs(int(golden.owner[current]))} - seen
            todo += [source for source in sources if source >= row and self._shape_of[source] == self._shape_of[row]]
            seen |= sources
        return current == row
