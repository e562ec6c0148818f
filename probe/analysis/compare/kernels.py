"""Blame for Triton kernels, which often have no partner in the golden, and may fill only a part of a buffer."""

from dataclasses import replace

import numpy as np

from probe.analysis import wording
from probe.analysis.compare.distances import Distances
from probe.analysis.compare.expected import Expectations
from probe.analysis.compare.state import Candidate
from probe.analysis.estimates import SKETCH_RESOLUTION
from probe.analysis.result import Cause
from probe.analysis.tolerances import MARGIN, UNRELATED, UNSEEN_GAIN
from probe.store.schema import NONE


def is_kernel(op: str) -> bool:
    return op.startswith("Triton.")


def without_unused_padding(d: Distances) -> Distances:
    """A buffer from `empty` is left out if it differs wildly after a kernel, and all that is made from it agrees."""
    target = d.target
    is_result = np.append(target.where_op(is_kernel), False)[target.owner] & target.is_output & (d.relative > UNRELATED)
    if not is_result.any():
        return d
    is_padded, given = np.zeros(len(target.owner), bool), target.largest(d.relative, outputs=False)
    for row in np.flatnonzero(is_result & target.may_be_uninitialised[target.origin]).tolist():
        readers = {record for record in target.owner[target.uses(row)].tolist() if not target.has_contents[record]}
        results = d.relative[[slot.row for record in readers for slot in target.outputs(record)]]
        limit = MARGIN * UNSEEN_GAIN * (given[target.owner[row]] + d.roundoff[row] + SKETCH_RESOLUTION)
        if len(results) and (results <= min(limit, UNRELATED)).all():
            is_padded[[row, *target.uses(row)]] = True
    return d.ignoring(is_padded)


def at_its_kernel(candidate: Candidate, expect: Expectations) -> Candidate:
    """For a module or a stretch of ops. With several kernels, the records cannot tell which one it is."""
    target, record = expect.target, candidate.record
    if candidate.cause not in (Cause.COMPUTATION, Cause.OVERFLOW) or candidate.evidence.get("method") == "replay":
        return candidate
    lone = np.flatnonzero(target.where_op(is_kernel) & (expect.golden_of[:-1] == NONE)).tolist()
    lone = [at for at in lone if target.in_backward[at] == target.in_backward[record]]
    if list(candidate.ops) not in ([], [record]):
        kernels = [at for at in lone if at in candidate.ops]
    else:
        kernels = [at for at in lone if _is_within(expect, at, int(target.forward[record]))]
    names = list(dict.fromkeys(map(target.op, kernels)))
    if not names:
        return candidate
    if len(names) > 1:
        return replace(candidate, reason=f"{candidate.reason}; it launches {wording.listed(names)}")
    return replace(candidate, record=kernels[0], reason=f"in {target.trace.name(record)}, {candidate.reason}")


def _is_within(expect: Expectations, kernel: int, call: int) -> bool:
    """Whether that is the nearest call around it that both runs have."""
    return call != NONE and int(expect.target.forward[expect.paired_container(kernel)]) == call
