"""Unmatched ops are judged where the runs meet again. After `model(x) * 2` they never do, so those are judged here."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from probe.analysis import estimates
from probe.analysis.compare.distances import Distances
from probe.analysis.compare.state import Candidate
from probe.analysis.dataflow import OP, Dataflow
from probe.analysis.result import Cause
from probe.analysis.tolerances import MARGIN, UNSEEN_GAIN
from probe.records import Array
from probe.store.schema import NONE


def other_last_ops(d: Distances) -> Iterator[Candidate]:
    """The first op that only one run applies to a result, if that run is then left with other values."""
    target, golden = d.target, d.golden
    if any(flow.trace.header.is_partial or not flow.trace.header.tool.records_every_op for flow in (target, golden)):
        return
    if d.is_sharded or d.set_aside.records or any(flow.trace.lost_its_end for flow in (target, golden)):
        return
    golden_is_paired = d.golden_is_paired
    ours, theirs = _last_ops(target, d.golden_of != NONE), _last_ops(golden, golden_is_paired)
    if ours is None and theirs is None:  # a smaller result counts only against another, as a sum against a mean
        ours = _last_ops(target, d.golden_of != NONE, may_shrink=True)
        theirs = _last_ops(golden, golden_is_paired, may_shrink=True)
        if ours is None or theirs is None or d.partner[ours.start] != theirs.start:
            return
    if ours is not None and theirs is not None:
        if error := _difference_beyond_noise(d, ours, theirs):
            reason = f"the golden ends with {golden.trace.name(theirs.record)} instead, which differs by {error:.0e}"
            yield Candidate(ours.record, Cause.COMPUTATION, reason, NONE)
    elif ours is not None:
        reason = "only the target applies it to a result, and is left with other values"
        yield Candidate(ours.record, Cause.COMPUTATION, reason, NONE)
    elif theirs is not None:
        source = golden.trace.stack(int(golden.records["stack"][theirs.record])).source
        where = f"{golden.trace.name(theirs.record)} at {source}"
        reason = f"only the golden goes on from this result to {where}, and is left with other values"
        maker = int(np.argmax(d.golden_of == golden.owner[theirs.start]))
        yield Candidate(maker, Cause.COMPUTATION, reason, NONE)


def _difference_beyond_noise(d: Distances, ours: "_LastOps", theirs: "_LastOps") -> float:
    """Between the two runs' last tensors. 0 if noise explains it, or if they cannot be compared."""
    mine, other = d.target.summary(ours.end), d.golden.summary(theirs.end)
    if mine is None or other is None or d.target.size[ours.end] != d.golden.size[theirs.end]:
        return 0.0
    rounding = max(d.target.roundoff[ours.end], d.golden.roundoff[theirs.end]) + estimates.SKETCH_RESOLUTION
    error = estimates.sketch_distance(mine, other)
    noise = np.nan_to_num(d.relative[ours.start]) + rounding
    if d.target.size[ours.end] < d.target.size[ours.start]:  # its terms may cancel
        noise *= max(1.0, d.norm[ours.start] / (max(mine["norm"], other["norm"]) or 1.0))
    return error if error > MARGIN * UNSEEN_GAIN * noise else 0.0


class _LastOps(NamedTuple):
    """Ops of one run alone, that lead from a compared result to a tensor of its size that nothing reads."""

    record: int  # the first that changes a value
    start: int  # the row of the result
    end: int


def _last_ops(flow: Dataflow, is_paired: Array, *, may_shrink: bool = False) -> _LastOps | None:
    """What a module does inside shows in its outputs, and a smaller result is a figure for a log. So neither counts."""
    is_op = flow.of_kind(OP) & ~flow.in_backward
    is_lone = is_op & ~is_paired & ~np.append(flow.has_contents, False) & (flow.parent == NONE)
    is_lone &= ~flow.from_first_backward  # an update by hand shows in the next step's weights
    is_lone[flow.forward[flow.is_backward]] = False  # the gradients show what it did
    if not is_lone.any():
        return None
    maker = flow.owner[flow.origin]
    is_result = _made_but_not_read(flow, is_paired, is_op)
    is_judged = _reach_a_paired_record(flow, is_paired, maker)
    chains: dict[int, _LastOps] = {}  # by their latest record
    for record in np.flatnonzero(is_lone & ~is_judged).tolist():
        given = [slot.row for slot in flow.inputs(record) if is_result[maker[slot.row]] or maker[slot.row] in chains]
        made = [slot.row for slot in flow.outputs(record)]
        if not given or not made or not flow.roundoff[made[0]]:
            continue
        if not (may_shrink or flow.size[made[0]] == flow.size[given[0]] > 1):
            continue
        chain = chains.get(maker[given[0]], _LastOps(NONE, int(flow.origin[given[0]]), NONE))
        only_shows = flow.traits(record) & {"view", "cast", "index"}
        changes = not only_shows and flow.digests[made[0]] != flow.digests[given[0]]
        chains[record] = _LastOps(record if changes and chain.record == NONE else chain.record, chain.start, made[0])
    return next((chain for chain in chains.values() if chain.record != NONE and flow.is_unread[chain.end]), None)


def _made_but_not_read(flow: Dataflow, is_paired: Array, is_op: Array) -> Array:
    """The paired records whose outputs no paired op reads."""
    found = is_paired.copy()
    found[flow.owner[flow.origin[(is_paired & is_op)[flow.owner] & ~flow.is_output]]] = False
    found[NONE] = False
    return found


def _reach_a_paired_record(flow: Dataflow, is_paired: Array, maker: Array) -> Array:
    found = is_paired.copy()
    rows = np.flatnonzero(~is_paired[maker] & (maker != NONE))[::-1]
    for reader, source in zip(flow.owner[rows].tolist(), maker[rows].tolist(), strict=True):
        found[source] |= found[reader]
    return found
