"""Turns matches of values into pairs of records and rows, which the report and the counts of coverage go by."""

import collections
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np

from probe.analysis.compare.align import Alignment, TensorPairs
from probe.analysis.compare.distances import Distances, measure_distances
from probe.analysis.compare.ports.flips import FlippedChoice
from probe.analysis.compare.ports.matches import Matches
from probe.analysis.dataflow import MODULE, PARAMETER_GRAD, Dataflow
from probe.store.schema import NONE


def distances_of(
    matches: Matches, modules: Mapping[str, str], flip: FlippedChoice | None, by_names: Alignment
) -> Distances:
    """`by_names` gives the runs, and what else is known about them."""
    target, golden = by_names.target, by_names.golden
    golden_of, is_taken = np.full(len(target.records) + 1, NONE), np.zeros(len(golden.records) + 1, bool)
    partner = np.full(len(target.owner), NONE)
    wanted = np.append(matches.partner, [NONE])[matches.values.of_row].tolist()
    their_value = matches.other.of_row.tolist()
    for record, other in itertools.chain(_makers(matches), _calls(target, golden, modules)):
        if golden_of[record] != NONE or is_taken[other]:
            continue
        golden_of[record], is_taken[other] = other, True
        for side in (Dataflow.inputs, Dataflow.outputs):
            rows = {their_value[slot.row]: slot.row for slot in side(golden, other)}
            for slot in side(target, record):
                partner[slot.row] = rows.pop(wanted[slot.row], NONE)
    if flip is not None and flip.partner != NONE:
        golden_of[flip.record] = flip.partner
        partner[target.outputs(flip.record)[-1].row] = golden.outputs(flip.partner)[-1].row
    known: dict[str, Any] = {field.name: getattr(by_names, field.name) for field in fields(Alignment)} | {
        "golden_of": golden_of
    }
    same_shape, same_dtype = np.ones(len(partner), bool), target.roundoff == golden.roundoff[partner]
    pairs = TensorPairs(
        **known, partner=partner, same_shape=same_shape, same_dtype=same_dtype, is_ignored=partner == NONE
    )
    is_reordered = np.append(matches.is_reordered, False)[matches.values.of_row] & (partner != NONE)
    d = measure_distances(pairs, may_load=~is_reordered)
    relative = np.where(is_reordered, np.append(matches.error, [np.nan])[matches.values.of_row], d.relative)
    error = np.where(is_reordered, relative * d.norm, d.error)
    return replace(d, error=error, relative=relative, shift=relative, is_coarse=d.is_coarse | is_reordered)


def _makers(matches: Matches) -> Iterator[tuple[int, int]]:
    """The ops that made a pair of values. Matches come first, since two values may have one partner."""
    ours, theirs = matches.values, matches.other
    has_makers = (matches.partner != NONE) & (ours.maker != NONE) & (theirs.maker[matches.partner] != NONE)
    for chosen in (matches.is_match, ~matches.is_match):
        values = np.flatnonzero(has_makers & chosen & ((ours.roundoff > 0) | ours.is_activation))
        yield from zip(ours.maker[values].tolist(), theirs.maker[matches.partner[values]].tolist(), strict=True)


def _calls(target: Dataflow, golden: Dataflow, modules: Mapping[str, str]) -> Iterator[tuple[int, int]]:
    """The records of paired modules and of the optimizers, each in their order."""
    waiting = collections.defaultdict[tuple[str | None, int, bool], collections.deque[int]](collections.deque)
    for flow in (golden, target):
        is_wanted = flow.of_kind(MODULE) | flow.of_kind(PARAMETER_GRAD) | np.append(flow.optimizer_steps, False)
        for record in np.flatnonzero(is_wanted).tolist():
            path: str | None = flow.module(record)
            if flow is target and not flow.optimizer_steps[record]:
                path = modules.get(flow.module(record))
            like = waiting[path, flow.kind(record), bool(flow.in_backward[record])]
            if flow is golden:
                like.append(record)
            elif like:
                yield record, like.popleft()
