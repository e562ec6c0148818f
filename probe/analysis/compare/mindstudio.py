"""What a dump of mindstudio-probe's holds under the same name as ours, but with another meaning."""

import numpy as np

from probe.analysis import estimates
from probe.analysis.dataflow import MODULE, OP, PARAMETER_GRAD, Dataflow
from probe.errors import ProbeError
from probe.records import Array, Flag
from probe.store.mindstudio.reader import TOOL
from probe.store.schema import NONE

_APART = 0.1  # a relative distance


def is_peers(flow: Dataflow) -> bool:
    return bool(flow.trace.header.get("tool") == TOOL)


def doubts(target: Dataflow, golden: Dataflow, accumulated: Array) -> list[str]:
    """Each rules out "agrees"."""
    found = [f"{TOOL}'s parameter gradients seem to include earlier steps', and were not compared"] * bool(
        accumulated.size
    )
    for run, flow in (("target", target), ("golden", golden)):
        if is_peers(flow) and not len(flow.trace.tensors):
            found.append(f"the {run} holds no tensor")
    return found


def require_bits(target: Dataflow, golden: Dataflow) -> None:
    flows = target, golden
    if any(estimates.rows_without_sketch(flow).any() for flow in flows) and not all(
        map(estimates.has_checksums, flows)
    ):
        raise ProbeError(
            f"{TOOL}'s statistics are too weak for a bitwise comparison. Record its runs with task tensor, "
            "or both with summary_mode md5."
        )


def unpair_incomparable(target: Dataflow, golden: Dataflow, golden_of: Array) -> None:
    """What they would have shown comes to light in the next record that can be compared."""
    if not is_peers(target) and not is_peers(golden):
        return

    def in_either(ours: Array, theirs: Array) -> Array:
        found: Array = np.append(ours, False) | np.append(theirs, False)[golden_of]
        return found

    incomparable = in_either(target.flagged(Flag.UNRELIABLE), golden.flagged(Flag.UNRELIABLE))
    if is_peers(target) and is_peers(golden):  # wrong in the same way is still the same
        incomparable &= _contents(target) != _contents(golden)[golden_of]
    else:
        incomparable |= in_either(*map(_differs_in_meaning, (target, golden)))
    golden_of[incomparable] = NONE


def accumulated_gradients(target: Dataflow, golden: Dataflow, relative: Array) -> Array:
    """It records `.grad`, and we each pass's share. Without a `zero_grad` in between, all of them differ."""
    if is_peers(target) == is_peers(golden) or not max(target.trace.step, golden.trace.step):
        return np.zeros(0, np.int64)
    rows = np.flatnonzero(np.append(target.records["kind"] == PARAMETER_GRAD, False)[target.owner] & (relative >= 0))
    others = relative[target.is_backward[target.owner] & ~target.is_output & (relative >= 0)]
    is_likely = rows.size and others.size and np.median(relative[rows]) > max(_APART, 4 * np.median(others))
    return rows if is_likely else rows[:0]


def _differs_in_meaning(flow: Dataflow) -> Array:
    """It tells apart the gradients of one tensor in several slots, and of one inside and outside a module."""
    kinds = flow.records["kind"]
    is_shared = np.append(flow.flagged(Flag.SHARED_INPUT), False)
    splits = flow.is_backward & (is_shared | is_shared[flow.forward])
    is_running_sum = (kinds == PARAMETER_GRAD) & (flow.records["count"] > 0)
    for record in np.flatnonzero(flow.is_backward[:-1] & (kinds == MODULE) & (flow.forward[:-1] != NONE)).tolist():
        splits[record] |= _also_uses_its_result(flow, int(flow.forward[record]))
    found: Array = splits[:-1] | is_running_sum
    return found


def _also_uses_its_result(flow: Dataflow, module: int) -> bool:
    """As T5's attention does with its position bias, which it either is given or makes."""
    given = {flow.digests[slot.row] for slot in flow.inputs(module) if slot.layout.requires_grad}
    for slot in flow.outputs(module):
        digest, origin = flow.digests[slot.row], int(flow.origin[slot.row])
        users = [int(flow.owner[use]) for use in flow.uses(origin)] if origin != NONE else []
        results = [made for user in users if user < module and flow.kind(user) == OP for made in flow.outputs(user)]
        if digest in given or any(flow.digests[made.row] != digest and made.layout.requires_grad for made in results):
            return True
    return False


def _contents(flow: Dataflow) -> Array:
    """For each record, a digest of its tensors."""
    sums = np.zeros(len(flow.records) + 1, np.uint64)
    np.add.at(sums, flow.owner, flow.digests)
    return sums
