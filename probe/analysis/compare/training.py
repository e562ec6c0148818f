"""Mistakes in a training loop that the records prove without any tolerance, so that no noise can hide them."""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np

from probe.analysis import estimates, wording
from probe.analysis.compare.expected import Expectations
from probe.analysis.compare.state import Candidate
from probe.analysis.dataflow import MODULE, OP, PARAMETER_GRAD, Dataflow, groups
from probe.analysis.result import Cause
from probe.analysis.tolerances import MARGIN, UNRELATED
from probe.records import Array
from probe.store.schema import NONE

_UPDATING_OPS = ("add_", "addcdiv_", "addcmul_", "copy_", "lerp_", "sub_")


def differing_optimizers(expect: Expectations) -> Iterator[Candidate]:
    """Steps with other settings, or without state. Noise can hide even a tenfold learning rate."""
    target, golden = expect.target, expect.golden
    for record in np.flatnonzero(target.optimizer_steps & (expect.golden_of[:-1] != NONE)).tolist():
        if not expect.output_error[record] > 0:
            continue
        differences = expect.differing_arguments(record)
        if numeric := {name: pair for name, pair in differences.items() if _differ_in_value(*pair)}:
            yield Candidate(record, Cause.ARGUMENT, wording.differing_arguments(numeric), NONE)
            continue
        sides = {"target": (target, record), "golden": (golden, int(expect.golden_of[record]))}
        given = {run: _kinds(flow, at, outputs=False) for run, (flow, at) in sides.items()}
        for run, other in (("target", "golden"), ("golden", "target")):
            if lost := sorted((given[other] & _kinds(*sides[run], outputs=True)) - given[run]):
                reason = (
                    f"the optimizer's state is empty in the {run} only, where it lacks {wording.listed(lost)}; "
                    "load it with the checkpoint, and do not make the optimizer anew"
                )
                yield Candidate(record, Cause.TRAINING_STATE, reason, NONE)


def _kinds(flow: Dataflow, step: int, *, outputs: bool) -> set[str]:
    """Of the tensors of an optimizer's step, such as "exp_avg"."""
    return {slot.name.partition(".")[0] for slot in (flow.outputs(step) if outputs else flow.inputs(step))}


def _differ_in_value(ours: Any, theirs: Any) -> bool:
    """Whether two settings are different numbers. Switches such as `foreach` only choose the ops."""
    numbers = [np.array(value) for value in (ours, theirs)]
    comparable = numbers[0].shape == numbers[1].shape and all(array.dtype.kind in "if" for array in numbers)
    return comparable and not np.allclose(numbers[0], numbers[1], rtol=1e-6, atol=0)


def lost_ties(expect: Expectations) -> Iterator[Candidate]:
    """Two matrices that get one gradient in one run, bit for bit, and quite different ones in the other."""
    target, golden, d = expect.target, expect.golden, expect.distances
    rows = np.flatnonzero(_gradients(target) & (d.relative > 0) & ~d.is_coarse)
    sides = {"target": (target, rows), "golden": (golden, d.partner[rows])}
    for run, other in (("target", "golden"), ("golden", "target")):
        (tied, tied_rows), (apart, apart_rows) = sides[run], sides[other]
        for members in (members[:2] for members in groups(tied.digests[tied_rows]) if len(members) > 1):
            first, second = (apart.summary(row) for row in apart_rows[members].tolist())
            records = target.owner[rows[members]].tolist()
            is_matrix = len(target.slot(rows[members[0]]).layout.shape) > 1 and tied.digests[tied_rows[members[0]]]
            if not is_matrix or first is None or second is None or len(set(map(target.module, records))) == 1:
                continue
            if estimates.sketch_distance(first, second) > UNRELATED:
                names = " and ".join(wording.parameter_name(target, row) for row in rows[members].tolist())
                reason = f"{names} are one parameter in the {run}, and two in the {other}"
                yield Candidate(records[0], Cause.TRAINING_STATE, reason, int(rows[members[0]]))


def training_mistakes(expect: Expectations) -> Iterator[Candidate]:
    d, flows = expect.distances, (expect.target, expect.golden)
    sees_all = all(
        not f.trace.header.is_partial and not f.trace.lost_its_end and f.trace.header.tool.records_every_op
        for f in flows
    )
    if not sees_all or d.is_sharded or d.set_aside.records or not all(_gradients(flow).any() for flow in flows):
        return
    yield from _uncleared_gradient(expect)
    yield from _missing_gradient(expect)
    yield from _missing_update(expect)


def _gradients(flow: Dataflow) -> Array:
    """The rows of the parameters' gradients."""
    return np.asarray(flow.of_kind(PARAMETER_GRAD)[flow.owner])


def _uncleared_gradient(expect: Expectations) -> Iterator[Candidate]:
    """In one run `.grad` is, bit for bit, what this step's backward pass gave. In the other it holds more."""
    target, golden, d = expect.target, expect.golden, expect.distances
    if target.trace.header.is_multi_rank or golden.trace.header.is_multi_rank:
        return  # an all-reduce changes it too
    made = np.flatnonzero(_gradients(target) & (d.partner != NONE))
    if len(made) != max(_gradients(flow).sum() for flow in (target, golden)) or not len(made):
        return  # one run accumulates more passes
    is_first_read = ~target.is_output & ~target.in_backward[target.owner] & (target.origin == NONE) & (d.error > 0)
    reads = np.flatnonzero(is_first_read & (golden.origin[d.partner] == NONE))
    reads = reads[reads > made[0]]
    sides = {"target": (target, made, reads), "golden": (golden, d.partner[made], d.partner[reads])}
    for run, other in (("target", "golden"), ("golden", "target")):
        (flow, fresh, read), (clean, clean_fresh, clean_read) = sides[run], sides[other]
        position = {digest: n for n, digest in enumerate(clean.digests[clean_fresh].tolist()) if digest}
        is_fresh_in_other = np.isin(clean.digests[clean_read], list(position))
        is_stale = is_fresh_in_other & ~np.isin(flow.digests[read], flow.digests[fresh])
        for n in np.flatnonzero(is_stale).tolist():
            gradient = int(fresh[position[int(clean.digests[clean_read[n]])]])
            found, computed = flow.summary(int(read[n])), flow.summary(gradient)
            if found is None or computed is None or flow.size[gradient] != flow.size[read[n]]:
                continue
            if (gap := estimates.sketch_distance(found, computed)) > MARGIN * flow.roundoff[read[n]] + 1e-6:
                name = wording.parameter_name(flow, gradient)
                reason = f"{wording.NOT_FROM_BACKWARD}: in the {run} only, {name}.grad is off from it by {gap:.0e}"
                yield Candidate(int(target.owner[reads[n]]), Cause.CHANGED_TENSOR, reason, int(reads[n]))
                return


def _missing_gradient(expect: Expectations) -> Iterator[Candidate]:
    """A module that both runs call with the same trainable parameters, and that gets a gradient in only one."""
    target, golden, partners = expect.target, expect.golden, expect.golden_of
    trained = [set(map(flow.module, np.unique(flow.owner[_gradients(flow)]).tolist())) for flow in (target, golden)]
    is_call = (target.records["kind"] == MODULE) & ~target.in_backward[:-1] & (partners[:-1] != NONE)
    for record in np.flatnonzero(is_call)[::-1].tolist():  # the last one is nearest to where the gradient stops
        has = target.module(record) in trained[0], golden.module(int(partners[record])) in trained[1]
        if has[0] == has[1]:
            continue
        weights = [slot.row for slot in target.inputs(record) if slot.name in ("weight", "bias")]
        if (target.requires_grad[weights] & golden.requires_grad[expect.distances.partner[weights]]).any():
            run = "target" if has[0] else "golden"
            reason = f"its parameters get a gradient only in the {run}; look for a detach after it"
            yield Candidate(record, Cause.TRAINING_STATE, reason, NONE)
            return


def _missing_update(expect: Expectations) -> Iterator[Candidate]:
    """Parameters that only one run's optimizer is given, or a step that only one run takes."""
    target, golden = expect.target, expect.golden
    sizes, last = [], len(target.records) - 1
    for flow in (target, golden):
        slots = [slot for step in np.flatnonzero(flow.optimizer_steps).tolist() for slot in flow.inputs(step)]
        sizes.append(collections.Counter({slot.name: slot.layout.size for slot in slots if slot.name[:5] == "grad."}))
    if sizes[0].total() == sizes[1].total() or any(flow.trace.header.is_multi_rank for flow in (target, golden)):
        return
    fewer = int(sizes[1].total() < sizes[0].total())
    run, other = ("target", "golden") if fewer else ("golden", "target")
    if not sizes[fewer] and updates_by_hand((target, golden)[fewer]):
        return
    if any(flow.trace.header.leaves_out_ops or not flow.is_leaf_op.any() for flow in (target, golden)):
        return
    lone = [name.removeprefix("grad.") for name in sizes[1 - fewer] - sizes[fewer]]
    reason = f"only the {run}'s optimizer updates {wording.listed(lone, most=2)}"
    if not sizes[fewer]:
        reason = f"the optimizer takes a step in the {run}, and none in the {other} while it is recorded"
    record = next(iter(np.flatnonzero(target.optimizer_steps).tolist()), last)
    yield Candidate(record, Cause.TRAINING_STATE, reason, NONE)


def updates_by_hand(flow: Dataflow) -> bool:
    """Whether the program itself changes a tensor in place after its backward pass. Compiled code may."""
    if (flow.is_compiled & flow.of_kind(OP)).any():
        return True
    is_after = flow.from_first_backward[:-1] & ~flow.in_backward[:-1] & (flow.parent == NONE)[:-1]
    writes = flow.where_op(lambda op: op.rpartition(".")[2].removeprefix("_foreach_") in _UPDATING_OPS)
    return bool((is_after & writes).any())
