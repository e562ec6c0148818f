"""What a dump of mindstudio-probe holds under the same name as ours, but with another meaning."""

from dataclasses import replace

import numpy as np

from probe.analysis.compare.align import Alignment
from probe.analysis.compare.distances import Distances
from probe.analysis.dataflow import MODULE, OP, PARAMETER_GRAD, Dataflow
from probe.errors import ProbeError
from probe.records import Array, Flag
from probe.store.header import MINDSTUDIO
from probe.store.schema import NONE

_APART = 0.1  # gradients of parameters that are typically further apart than this are not the same quantity


def without_incomparable_records(records: Alignment) -> Alignment:
    """Unpairs the records that mean something else in its dumps. Their errors show in the next that can be compared."""
    target, golden, golden_of = records.target, records.golden, records.golden_of
    if MINDSTUDIO not in records.tools:
        return records

    def in_either(ours: Array, theirs: Array) -> Array:
        return np.asarray(np.append(ours, False) | np.append(theirs, False)[golden_of])

    incomparable = in_either(target.flagged(Flag.UNRELIABLE), golden.flagged(Flag.UNRELIABLE))
    if records.tools == (MINDSTUDIO, MINDSTUDIO):  # wrong in the same way is still the same
        incomparable &= _contents(target) != _contents(golden)[golden_of]
    else:
        incomparable |= in_either(*map(_differs_in_meaning, (target, golden)))
    return replace(records, golden_of=np.where(incomparable, NONE, golden_of))


def without_accumulated_gradients(d: Distances) -> Distances:
    """Leaves out the parameters' gradients if they seem to include those of earlier steps.

    mindstudio-probe records `.grad`, and we record each pass's share of it. Without a `zero_grad`, all of them differ.
    """
    target = d.target
    if d.tools.count(MINDSTUDIO) != 1 or not max(target.trace.step, d.golden.trace.step):
        return d
    rows = target.of_kind(PARAMETER_GRAD)[target.owner] & (d.shift >= 0)
    others = d.shift[target.is_backward[target.owner] & ~target.is_output & (d.shift >= 0)]
    if not (rows.any() and others.size and np.median(d.shift[rows]) > max(_APART, 4 * np.median(others))):
        return d
    doubt = f"{MINDSTUDIO.name}'s parameter gradients seem to include earlier steps', and were not compared"
    return replace(d.ignoring(rows), shift=np.where(rows, np.nan, d.shift), doubts=(*d.doubts, doubt))


def empty_dumps(records: Alignment) -> list[str]:
    """A doubt for each of its dumps that holds only names, as its task `structure` writes them."""
    runs = {"target": records.target.trace, "golden": records.golden.trace}
    return [
        f"the {run} holds no tensor" for run, t in runs.items() if t.header.tool == MINDSTUDIO and not t.tensors.size
    ]


def require_bits(records: Alignment) -> None:
    flows = records.target, records.golden
    if any(flow.lacks_sketch.any() for flow in flows) and not all(flow.trace.has_checksums for flow in flows):
        raise ProbeError(
            f"{MINDSTUDIO.name}'s statistics are too weak for a bitwise comparison. Record its runs with task tensor, "
            "or both with summary_mode md5."
        )


def _differs_in_meaning(flow: Dataflow) -> Array:
    """The backward records in which mindstudio-probe splits a gradient by slot or by module, and we do not."""
    kinds = flow.records["kind"]
    is_shared = np.append(flow.flagged(Flag.SHARED_INPUT), False)
    splits = flow.is_backward & (is_shared | is_shared[flow.forward])
    is_running_sum = (kinds == PARAMETER_GRAD) & (flow.records["count"] > 0)
    for record in np.flatnonzero(flow.is_backward[:-1] & (kinds == MODULE) & (flow.forward[:-1] != NONE)).tolist():
        splits[record] |= _also_uses_its_result(flow, int(flow.forward[record]))
    return np.asarray(splits[:-1] | is_running_sum)


def _also_uses_its_result(flow: Dataflow, module: int) -> bool:
    """Whether a module both returns a tensor and uses it, as T5's attention does with its position bias."""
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
