"""Judges the update of each weight, where ops that only one run has write to it: a step by hand, a clamp, a merge."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from probe.analysis import estimates, wording
from probe.analysis.compare.distances import Distances
from probe.analysis.compare.state import Candidate
from probe.analysis.dataflow import MODULE, Dataflow
from probe.analysis.result import Cause
from probe.records import Array
from probe.store.schema import NONE


class _Writes(NamedTuple):
    """What a step does to one weight."""

    last: int  # the row that holds it afterwards
    lone: int  # the last record outside an optimizer that wrote to it and has no partner, or NONE


def other_update(d: Distances, *, limit: float) -> Candidate | None:
    """The first weight whose updates are further apart than the relative error `limit`."""
    target, golden = d.target, d.golden
    if d.is_sharded or any(flow.trace.header.leaves_out_ops or flow.trace.lost_its_end for flow in (target, golden)):
        return None
    is_lone = ~d.golden_is_paired[:-1], d.golden_of[:-1] == NONE
    if not any((_writers(flow) & lone).any() for flow, lone in zip((golden, target), is_lone, strict=True)):
        return None
    rows = _weights(d)
    ours, theirs = _follow(target, rows, is_lone[1]), _follow(golden, d.partner[rows], is_lone[0])
    if _may_update_unseen(target, rows, ours) or _may_update_unseen(golden, d.partner[rows], theirs):
        return None
    for row, mine, other in zip(rows.tolist(), ours, theirs, strict=True):
        if mine.lone == other.lone == NONE:
            continue
        updates = _update(target, row, mine.last), _update(golden, int(d.partner[row]), other.last)
        gap, size = estimates.sketch_norm(updates[0] - updates[1]), max(map(estimates.sketch_norm, updates))
        if gap > limit * size + 4 * (d.roundoff[row] + estimates.SKETCH_RESOLUTION) * d.norm[row]:
            run, flow, record = ("golden", golden, other.lone) if mine.lone == NONE else ("target", target, mine.lone)
            name = wording.parameter_name(target, row)
            reason = (
                f"{name} gets another update, off by {gap / size:.0e}: "
                f"only the {run} writes to it with {flow.trace.name(record)}"
            )
            return Candidate(
                int(target.owner[row]) if mine.lone == NONE else record, Cause.TRAINING_STATE, reason, NONE
            )
    return None


def _writers(flow: Dataflow) -> Array:
    """The ops that change a tensor in place, outside any module, optimizer or backward pass."""
    return np.asarray(flow.is_in_place & (flow.parent == NONE)[:-1] & ~flow.in_backward[:-1])


def _weights(d: Distances) -> Array:
    """The first row of each trained matrix. Digests tell those apart, unlike vectors of ones or zeros."""
    target = d.target
    is_matrix = target.per_row(lambda slot, layout: slot in target.parameter_names and len(layout.shape) > 1) > 0
    is_given = target.of_kind(MODULE)[target.owner] & ~target.is_output & ~target.in_backward[target.owner]
    rows = np.flatnonzero(is_matrix & is_given & np.isfinite(d.error) & ~d.is_coarse & (target.digests != 0))
    rows = np.sort(rows[np.unique(target.records["stem"][target.owner[rows]], return_index=True)[1]])
    _, firsts, counts = np.unique(target.digests[rows], return_index=True, return_counts=True)
    return np.sort(rows[firsts[counts == 1]])


def _follow(flow: Dataflow, rows: Array, is_lone: Array) -> list[_Writes]:
    found = [_Writes(row, NONE) for row in rows.tolist()]
    by_digest = {digest: number for number, digest in enumerate(flow.digests[rows].tolist())}
    for record, before, after in _changes(flow):
        if flow.summary_index[after] == NONE or flow.digests[before] == flow.digests[after]:
            continue
        if (number := by_digest.pop(int(flow.digests[before]), None)) is not None:
            is_by_hand = is_lone[record] and not flow.optimizer_steps[record]
            found[number] = _Writes(after, record if is_by_hand else found[number].lone)
            by_digest[int(flow.digests[after])] = number
    return found


def _changes(flow: Dataflow) -> Iterator[tuple[int, int, int]]:
    """Each record that writes, with the rows of one tensor before and after."""
    for record in np.flatnonzero(_writers(flow) | flow.optimizer_steps).tolist():
        given = {slot.name: slot for slot in flow.inputs(record)}
        for slot in flow.outputs(record):
            if (before := given.get(slot.name.removeprefix("mutated."))) and before.layout.size == slot.layout.size:
                yield record, before.row, slot.row


def _may_update_unseen(flow: Dataflow, rows: Array, writes: list[_Writes]) -> bool:
    """As `p.data = p - rate * p.grad` does: it writes to no weight, and yet computes after its backward pass."""
    computes = flow.from_first_backward[:-1] & ~flow.in_backward[:-1] & flow.is_leaf_op
    return rows.tolist() == [one.last for one in writes] and bool(computes.any())


def _update(flow: Dataflow, before: int, after: int) -> Array:
    sketches = flow.summaries["sketch"][flow.summary_index[[before, after]]].astype(np.float64)
    return np.asarray(sketches[1] - sketches[0])
