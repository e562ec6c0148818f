"""Tells an overflow that the loss scale explains, which is how a scaler finds its scale, from one that is a fault."""

from dataclasses import dataclass, field

import numpy as np

from probe.analysis.align import Alignment
from probe.analysis.dataflow import MODULE, Dataflow, Slot
from probe.analysis.loss_scale import Scaling
from probe.analysis.precision import FORMATS
from probe.records import Array
from probe.store.schema import NONE

_HIDDEN_GROWTH = 8  # how much larger than any of its gradients the partial results inside an op may be


@dataclass
class Skips:
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # only one run overflowed or skipped the step
    set_aside: int = 0  # records that would have had a partner otherwise


def set_aside_overflows(target: Dataflow, golden: Dataflow, alignment: Alignment) -> Skips:
    """Unpairs the records from such an overflow to the end of the step."""
    ours, theirs, golden_of, skips = Scaling(target), Scaling(golden), alignment.golden_of, Skips()
    if not ours.marks and not theirs.marks:
        return skips
    paired, target_of = np.flatnonzero(golden_of != NONE), np.full(len(golden.parent), NONE)
    target_of[golden_of[paired]] = paired
    our_row, their_row = _explained_overflow(ours, theirs, golden_of), _explained_overflow(theirs, ours, target_of)
    if NONE in (our_row, their_row) or target.digests[our_row] != golden.digests[their_row]:
        if our_row != NONE:
            target.overflows_from = int(target.owner[our_row])
            golden_of[target.overflows_from :] = NONE
        if their_row != NONE:
            golden_of[golden_of >= golden.owner[their_row]] = NONE
    skips.set_aside = int((golden_of[paired] == NONE).sum())

    skipped, overflowed = [], []
    for name, run, row, other in (("target", ours, our_row, golden), ("golden", theirs, their_row, target)):
        if row != NONE:
            overflowed.append(name)
            where, scale = run.flow.trace.name(run.flow.owner[row]), run.known[row]
            skips.notes.append(f"the {name}'s loss scale of {scale:.9g} is too large, so {where} overflows")
        if run.was_skipped:
            skipped.append(name)
            skips.set_aside += int(np.append(other.optimizer_steps, False)[other.parent].sum())
    if len(alone := skipped or overflowed) == 1:
        did = "skipped" if skipped else "overflowed in"
        skips.doubts.append(f"only the {alone[0]} {did} step {target.trace.step}, so the runs part there")
        advice = "start both from a loss scale that is low enough" if overflowed else "try `msprobe overflow_check`"
        skips.notes.append(f"only the {alone[0]} {did} this step, so the weights differ from here on; {advice}")
    return skips


def _explained_overflow(run: Scaling, other: Scaling, partners: Array) -> int:
    """The run's first scaled gradient that overflows, if its scale is reason enough."""
    flow = run.flow
    rows = np.flatnonzero((run.known > 1) & _overflows(flow))
    if not rows.size:
        return NONE
    row = int(rows[0])
    record = int(flow.owner[row])
    if run.own_records[record]:  # in a sum of gradients, in an earlier micro-batch or on another rank
        return row
    forward = [slot for at in {int(flow.forward[record])} - {NONE} for slot in (*flow.inputs(at), *flow.outputs(at))]
    if flow.statistic("nan_count")[[slot.row for slot in forward]].any():
        return NONE
    is_hidden = flow.kind(record) >= MODULE or not flow.is_output[row]  # the dtype that overflowed may be any
    slots = forward + flow.inputs(record) + flow.outputs(record)
    narrow = _has_float16(slots) or (is_hidden and flow.uses_float16)
    peak = max(_peak(run, record), _peak(other, int(partners[record])) if partners[record] != NONE else 0.0)
    limit = FORMATS["float16" if narrow else "float32"].largest
    return row if peak * run.known[row] * _HIDDEN_GROWTH >= limit else NONE


def _overflows(flow: Dataflow) -> Array:
    """Some NPUs saturate instead."""
    half, peaks = FORMATS["float16"], np.maximum(flow.statistic("max"), -flow.statistic("min"))
    saturates = (flow.roundoff == half.roundoff) & (peaks == half.largest)
    found: Array = saturates | (flow.statistic("nan_count") + flow.statistic("inf_count") > 0)
    return found


def _peak(run: Scaling, record: int) -> float:
    """The largest finite gradient of a record, unscaled."""
    flow = run.flow
    rows = [slot.row for slot in (*flow.inputs(record), *flow.outputs(record))]
    peaks = np.maximum(flow.statistic("max")[rows], -flow.statistic("min")[rows]) / run.known[rows]
    return float(np.nan_to_num(peaks).max(initial=0.0))


def _has_float16(slots: list[Slot]) -> bool:
    return any(slot.layout.value_dtype == "float16" for slot in slots)
