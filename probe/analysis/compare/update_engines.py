"""Leaves out how gradients are reduced, clipped and applied, where the two runs do that by different means.

DeepSpeed works on flat shards of all parameters, so none of its ops has a partner under DDP, or under another stage of
ZeRO. What they do shows in the weights that the next step reads, and is judged there.
"""

import math
import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from probe.analysis import estimates
from probe.analysis.compare.align import Alignment, TensorPairs
from probe.analysis.dataflow import OP, Dataflow
from probe.analysis.result import Cause, Suspect, suspect_at
from probe.analysis.tolerances import MARGIN
from probe.records import Array
from probe.store.schema import NONE
from probe.store.trace import Trace

_FOLDER = "/deepspeed/"
_ENGINE = re.compile(r"/deepspeed/runtime/(zero/stage\w+|bf16_optimizer|fp16/\w+_optimizer)\.py:")
_TORCH = "/torch/"
_CLIPPING = "/torch/nn/utils/clip_grad.py:"
OTHER_MEANS = "the runs apply gradients by different means, so an update is judged only by the next step's weights"


def without_other_updates(records: Alignment) -> Alignment:
    """Unpairs those records in both runs, unless the same code of DeepSpeed's made them."""
    target, golden = records.target, records.golden
    if _engines(target) == _engines(golden):
        return records
    ours, theirs = _of_updates(target), _of_updates(golden)
    golden_of = np.where(ours | theirs[records.golden_of], NONE, records.golden_of)
    earlier = records.set_aside
    count, notes = earlier.records + int(ours.sum()), [*earlier.notes, OTHER_MEANS]
    set_aside = earlier._replace(records=count, notes=notes, updates=(ours, theirs))
    return replace(records, golden_of=golden_of, set_aside=set_aside)


def _stacks(flow: Dataflow) -> dict[int, tuple[str, ...]]:
    return {index: flow.trace.stack(index).frames for index in np.unique(flow.records["stack"]).tolist()}


def _engines(flow: Dataflow) -> set[str]:
    """The files of DeepSpeed's optimizers that ran."""
    frames = {frame for stack in _stacks(flow).values() for frame in stack if _FOLDER in frame}
    return {found[1] for frame in frames if (found := _ENGINE.search(frame))}


def _of_updates(flow: Dataflow) -> Array:
    """For each record, and a spare. An op that a gradient passes through belongs to the model, whoever wrote it."""
    is_own = [index for index, frames in _stacks(flow).items() if _is_update_code(frames)]
    found = np.append(np.isin(flow.records["stack"], is_own), False)
    found &= (flow.parent == NONE) | flow.in_backward
    is_collective = np.append(flow.ops_with("collective"), False) | np.append(flow.where_op(_is_distributed), False)
    found |= is_collective & flow.in_backward
    found &= flow.of_kind(OP) & ~flow.is_backward
    found[flow.forward[flow.is_backward]] = False
    steps = np.append(flow.optimizer_steps, False)
    return np.asarray(found | steps | steps[flow.parent])


def _is_distributed(op: str) -> bool:
    return op.startswith("Distributed.")


def _is_update_code(frames: tuple[str, ...]) -> bool:
    """By the innermost frame outside torch, since the whole backward pass runs beneath DeepSpeed's `backward`."""
    outside = [frame for frame in frames if _TORCH not in frame]
    in_engine = any(map(_ENGINE.search, frames)) or (bool(outside) and _FOLDER in outside[-1])
    return in_engine or any(_CLIPPING in frame for frame in frames)


# ---- judging an update by its effect ----


class _Weights(NamedTuple):
    """The trained matrices that one step first read, by record and slot."""

    trace: Trace  # the target's
    update: int  # its record of the optimizer's step
    sketches: dict[tuple[str, str], Array]  # the target's and the golden's
    roundoff: float
    gradient_error: float


class UpdateCheck:
    """Holds the change of the weights from one step to the next against the golden's. Sketches are linear."""

    def __init__(self) -> None:
        self._before: _Weights | None = None

    def next_step(self, pairs: TensorPairs, gradient_error: float) -> Suspect | None:
        """Given one rank of each step in turn. Returns the last step's update, if that was wrong."""
        before, after = self._before, _weights_of(pairs, gradient_error)
        self._before = after
        if before is None or before.update == NONE or after.trace.step != before.trace.step + 1:
            return None
        names = [name for name in before.sketches if name in after.sketches]
        if not names:
            return None
        weights = np.array([before.sketches[name] for name in names])
        ours, theirs = np.moveaxis(np.array([after.sketches[name] for name in names]) - weights, 1, 0)
        norm, our_size, their_size, error = (
            float(np.linalg.norm(estimates.sketch_norms(s))) for s in (weights[:, 1], ours, theirs, ours - theirs)
        )
        # Adam moves an element by the sign of its gradient, and an error of e turns about that share of the signs.
        expected = 2 * math.sqrt(max(before.gradient_error, before.roundoff)) * min(our_size, their_size)
        expected += (before.roundoff + estimates.SKETCH_RESOLUTION) * norm
        if not error > MARGIN * expected:
            return None
        reason = (
            f"the weights that step {after.trace.step} reads have moved by {our_size / norm:.1e} of their norm, and in "
            f"the golden by {their_size / norm:.1e}; the updates differ by {error / max(our_size, their_size):.0e}, "
            "so compare how the two runs average, clip and apply gradients"
        )
        return suspect_at(before.trace, before.update, reason, Cause.TRAINING_STATE)


def _weights_of(pairs: TensorPairs, gradient_error: float) -> _Weights:
    """Adam moves a vector whose gradient is all noise as far as any other, so only matrices count."""
    target, golden, partner = pairs.target, pairs.golden, pairs.partner
    is_matrix = target.per_row(lambda _, layout: layout.requires_grad and len(layout.shape) > 1) > 0
    is_weight = is_matrix & (target.origin == NONE) & ~target.is_output & ~target.from_first_backward[target.owner]
    rows = np.flatnonzero(is_weight & (partner != NONE) & (target.summary_index != NONE))
    rows = rows[(golden.summary_index[partner[rows]] != NONE) & (golden.size[partner[rows]] == target.size[rows])]
    rows = rows[np.unique(target.digests[rows], return_index=True)[1]]
    ours, theirs = (
        flow.summaries["sketch"][flow.summary_index[at]] for flow, at in ((target, rows), (golden, partner[rows]))
    )
    names = [(target.trace.name(int(target.owner[row])), target.slot(row).name) for row in rows.tolist()]
    sketches = dict(zip(names, np.stack([ours, theirs], axis=1).astype(np.float64), strict=True))
    roundoff = max(target.roundoff[rows].max(initial=0.0), golden.roundoff[partner[rows]].max(initial=0.0))
    update = next(iter(np.flatnonzero(target.optimizer_steps).tolist()), NONE)
    return _Weights(target.trace, update, sketches, float(roundoff), gradient_error)
