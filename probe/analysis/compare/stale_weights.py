"""Finds a weight that changed while its consumer went on with a copy of the old one, as in autocast's cache."""

from dataclasses import replace

import numpy as np
import xxhash

from probe.analysis.compare.distances import Distances
from probe.analysis.compare.state import WEIGHT_USE, Candidate
from probe.analysis.dataflow import Dataflow
from probe.analysis.result import Cause
from probe.records import Array
from probe.store.schema import NONE

_SURELY_SOME = 30  # where this many elements are likely to round otherwise, no chance leaves all as they were
_REMEMBERED = 1 << 14
_AUTOCAST = "autocast keeps its copy until its outermost block ends, so end that before the optimizer's step"


def stale_weights(d: Distances, before: Array) -> tuple[list[Candidate], Array]:
    """An op whose weight has changed and whose result has not, bit for bit, while the golden's has.

    Also returns what the next step must know.
    """
    target, golden = d.target, d.golden
    is_call = target.ops_with("core") & target.is_leaf_op & ~target.in_backward[:-1] & (d.golden_of[:-1] != NONE)
    records = np.flatnonzero(is_call & (target.records["first_output"] - target.records["first_input"] > 1))
    given, made = target.records["first_input"][records], target.records["first_output"][records]
    is_used = (target.origin[given + 1] == NONE) & (target.summary_index[given + 1] != NONE)
    is_used &= (d.relative[made] > 0) & (d.roundoff[made] > 0) & ~d.is_coarse[made] & (target.digests[made] != 0)
    records, given, made = records[is_used], given[is_used], made[is_used]
    uses = np.zeros(len(records), WEIGHT_USE)
    keys = zip(records.tolist(), target.digests[given].tolist(), target.digests[made].tolist(), strict=True)
    uses["key"] = [xxhash.xxh3_64_intdigest(repr((target.module(at), *digests)).encode()) for at, *digests in keys]
    uses["golden_result"] = golden.digests[d.partner[made]]
    uses["sketch"] = target.summaries["sketch"][target.summary_index[given + 1], : uses["sketch"].shape[1]]
    known = np.concatenate([before if len(before) < _REMEMBERED else before[:0], uses])
    _, firsts, of_key = np.unique(known["key"], return_index=True, return_inverse=True)
    first = known[firsts[of_key[len(known) - len(uses) :]]]

    moved = np.sqrt(np.mean(np.square(first["sketch"] - uses["sketch"], dtype=np.float64), axis=1))
    change = moved / np.maximum(target.statistic("sketched_norm")[given + 1], moved + 1e-300)
    elements = np.minimum(change / (2 * d.roundoff[made]), 1.0) * np.minimum(target.size[given + 1], target.size[made])
    found = []
    for at in np.flatnonzero((elements > _SURELY_SOME) & (first["golden_result"] != uses["golden_result"]))[:1]:
        reason = (
            f"it goes on with an old copy of its weight: that has changed by {change[at]:.0e}, yet the same input "
            "gives the same result as before, bit for bit"
        )
        hint = f"; {_AUTOCAST}" if _is_under_autocast(target, int(records[at])) else ""
        found.append(Candidate(int(records[at]), Cause.LOST_PRECISION, reason + hint, int(made[at])))
    return found, known[firsts]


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
