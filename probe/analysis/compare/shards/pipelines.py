"""A pipeline's stages and micro-batches are not put together, so against one process little of it can be judged.

A stage's modules may carry the names of other layers of the golden, and what it receives is not seen to be made. So
weights, data and gaps prove nothing there. What is left is an op that fails on the golden's own inputs.
"""

import numpy as np

from probe.analysis.collectives import collectives_of
from probe.analysis.compare.distances import Distances
from probe.analysis.compare.expected import Expectations
from probe.analysis.compare.shards.fits import Fit, Join
from probe.analysis.compare.state import Candidate
from probe.analysis.dataflow import MODULE, OP
from probe.analysis.result import Cause
from probe.store.schema import NONE

DOUBT = (
    "one run's ranks pass messages or hold different modules, as in a pipeline, and stages are not put together "
    "against one process (compare two jobs of the same ranks, or run `msprobe check`)"
)
_MOST_MODULES = 0.6  # of two stages or more, one has at most about half
_SAME_INPUT = 0.03  # a relative error that rounding may reach, and another layer's or batch's tensor never does


def may_be_stage(distances: Distances) -> bool:
    if calls := collectives_of(distances.target.trace):
        return any(call.is_message for call in calls)
    golden = distances.golden  # without records of collectives, as at level L0, only its modules can tell
    modules = np.flatnonzero((golden.records["kind"] == MODULE) & ~golden.in_backward[:-1])
    return bool(np.isin(modules, distances.golden_of).sum() < _MOST_MODULES * len(modules))


def has_a_stage_for_golden(expectations: Expectations) -> bool:
    """The other way round: the target is one process."""
    ours, theirs = (flow.trace.header.get("world_size", 1) for flow in (expectations.target, expectations.golden))
    return bool(ours == 1 < theirs and any(call.is_message for call in collectives_of(expectations.golden.trace)))


def holds_in_a_stage(candidate: Candidate, expectations: Expectations, fits: dict[int, Fit] | None) -> bool:
    target, forward = expectations.target, int(expectations.target.forward[candidate.record])
    is_own_work = candidate.cause in (Cause.COMPUTATION, Cause.ARGUMENT) and "input_error" in candidate.evidence
    if not is_own_work or target.kind(candidate.record) != OP or NONE in (forward, candidate.row):
        return False
    given = [slot.row for record in {candidate.record, forward} for slot in target.inputs(record)]
    found = [] if fits is None else [fits.get(row) for row in (*given, candidate.row)]
    is_whole = all(fit is not None and fit.join is Join.OWN and not fit.cuts for fit in found)
    return bool(given and is_whole and (expectations.distances.relative[given] < _SAME_INPUT).all())
