"""Finds a weight that changed while its consumer went on with a copy of the old one, as in autocast's cache."""

from dataclasses import replace

import numpy as np

from probe.analysis import estimates
from probe.analysis.compare.distances import Distances
from probe.analysis.compare.state import Candidate, WeightUse, WeightUses
from probe.analysis.dataflow import Dataflow
from probe.analysis.result import Cause
from probe.store.schema import NONE

_SURELY_SOME = 30  # where this many elements are likely to round otherwise, no chance leaves all as they were
_REMEMBERED = 1 << 14
_AUTOCAST = "autocast keeps its copy until its outermost block ends, so end that before the optimizer's step"


def stale_weights(d: Distances, before: WeightUses) -> tuple[list[Candidate], WeightUses]:
    """An op whose weight has changed and whose result has not, bit for bit, while the golden's has.

    Also returns what the next step must know.
    """
    target, golden = d.target, d.golden
    is_call = target.ops_with("core") & target.is_leaf_op & ~target.in_backward[:-1] & (d.golden_of[:-1] != NONE)
    records = np.flatnonzero(is_call & (target.records["first_output"] - target.records["first_input"] > 1))
    given, made = target.records["first_input"][records], target.records["first_output"][records]
    is_used = (target.origin[given + 1] == NONE) & (target.summary_index[given + 1] != NONE)
    is_used &= (d.relative[made] > 0) & (d.roundoff[made] > 0) & ~d.is_coarse[made] & (target.digests[made] != 0)
    uses, found = dict(before) if len(before) < _REMEMBERED else {}, []
    for record, data, result in zip(*(rows[is_used].tolist() for rows in (records, given, made)), strict=True):
        use = WeightUse(target.summaries[target.summary_index[data + 1]].copy(), int(golden.digests[d.partner[result]]))
        first = uses.setdefault((target.module(record), int(target.digests[data]), int(target.digests[result])), use)
        if first.golden_result == use.golden_result or first.weight["digest"] == use.weight["digest"]:
            continue
        change = estimates.sketch_distance(first.weight, use.weight)
        share = min(change / (2 * d.roundoff[result]), 1.0)
        if share * min(target.size[data + 1], target.size[result]) > _SURELY_SOME:
            reason = (
                f"it goes on with an old copy of its weight: that has changed by {change:.0e}, yet the same input "
                "gives the same result as before, bit for bit"
            )
            hint = f"; {_AUTOCAST}" if _is_under_autocast(target, record) else ""
            found.append(Candidate(record, Cause.LOST_PRECISION, reason + hint, result))
    return found[:1], uses


def with_autocast_hint(candidate: Candidate, target: Dataflow) -> Candidate:
    """For a suspect in a step that follows healthy ones. On other batches, an old copy shows only as an error."""
    record = candidate.record
    if candidate.cause is not Cause.COMPUTATION or target.is_backward[record] or "core" not in target.traits(record):
        return candidate
    has_weight = any(slot.layout.requires_grad and target.origin[slot.row] == NONE for slot in target.inputs(record))
    if not (has_weight and _is_under_autocast(target, record)):
        return candidate
    return replace(candidate, reason=f"{candidate.reason}; it may use an old copy of its weight: {_AUTOCAST}")


def _is_under_autocast(flow: Dataflow, record: int) -> bool:
    return "autocast" in flow.trace.detail(int(flow.records["detail"][record]))
