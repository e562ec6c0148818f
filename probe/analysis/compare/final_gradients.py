"""Judges the `.grad` that a step leaves behind, where no optimizer's record shows it."""

import math
from typing import NamedTuple

import numpy as np

from probe.analysis import estimates, wording
from probe.analysis.compare.distances import Distances
from probe.analysis.compare.expected import Expectations
from probe.analysis.compare.state import Candidate
from probe.analysis.dataflow import PARAMETER_GRAD, Dataflow
from probe.analysis.result import Cause
from probe.analysis.tolerances import MARGIN, UNRELATED
from probe.store.schema import NONE


class FinalGradient(NamedTuple):
    """One parameter's, in both runs."""

    rows: list[int]  # the target's gradients that backward delivered to it
    error: float
    norm: float  # the larger


def final_gradients(d: Distances) -> list[FinalGradient]:
    """Those that both runs have left. A run that has cleared them all has left none."""
    ours, theirs = (_left_behind(flow) for flow in (d.target, d.golden))
    if not (ours and theirs) or d.is_sharded or any((flow.scale != 1).any() for flow in (d.target, d.golden)):
        return []
    delivered: dict[tuple[tuple[str, str], tuple[str, str]], list[int]] = {}
    for row in np.flatnonzero(d.target.of_kind(PARAMETER_GRAD)[d.target.owner] & np.isfinite(d.error)).tolist():
        delivered.setdefault((_key(d.target, row), _key(d.golden, int(d.partner[row]))), []).append(row)
    found = []
    for (our_key, their_key), rows in delivered.items():
        if our_key in ours and their_key in theirs and ours[our_key][0] == theirs[their_key][0]:
            mine, other = ours[our_key][1], theirs[their_key][1]
            norm = float(max(mine["sketched_norm"], other["sketched_norm"]))
            is_alike = all(mine[count] == other[count] for count in ("nan_count", "inf_count"))
            found.append(
                FinalGradient(rows, estimates.sketch_distance(mine, other) * norm if is_alike else math.inf, norm)
            )
    return found


def _left_behind(flow: Dataflow) -> dict[tuple[str, str], tuple[int, np.void]]:
    """The size and the summary of each, by the stem of its module and its name there."""
    found = {key: (size, flow.summaries[at]) for key, (size, at) in flow.trace.final_gradients.items() if at != NONE}
    return found if any(summary["norm"] for _, summary in found.values()) else {}


def _key(flow: Dataflow, row: int) -> tuple[str, str]:
    return flow.trace.string(int(flow.records["stem"][flow.owner[row]])), flow.slot(row).name


def changed_gradient(expect: Expectations, *, noise: float) -> Candidate | None:
    """The `.grad` that is furthest beyond what the errors of its terms explain. `noise` is a relative error."""
    target, d = expect.target, expect.distances
    if target.trace.header.is_multi_rank:  # it holds the other ranks' errors too
        noise = max(noise, UNRELATED / MARGIN)
    worst, most = None, MARGIN
    for rows, error, norm in final_gradients(d):
        relative = noise + d.relative[rows].max() + expect.floor[rows].max() * len(rows)
        if error > most * (expected := d.error[rows].sum() + relative * norm):
            worst, most = (rows[-1], np.divide(error, norm)), error / expected
    if worst is None:
        return None
    row, relative = worst
    record = int(target.owner[row])
    name = wording.parameter_name(target, row)
    how = f"differs by {relative:.0e}" if math.isfinite(relative) else "has NaN or Inf in one run only"
    reason = f"{wording.NOT_FROM_BACKWARD}: as the step ends, {name}.grad {how}"
    return Candidate(record, Cause.CHANGED_TENSOR, reason, NONE)
