"""What can still be judged of a pipeline against one process, though its stages are not put together.

A stage's modules may carry the names of other layers of the golden, and what it receives is not seen to be made. So
weights, data and unmatched ops prove nothing. What is left is an op that fails on the golden's own inputs.
"""

from dataclasses import replace

import numpy as np

from probe.analysis.collectives import collectives_of
from probe.analysis.compare.distances import Distances
from probe.analysis.compare.shards.fits import Join
from probe.analysis.compare.state import Blame, Candidate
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


def golden_is_stage(d: Distances) -> bool:
    """Whether the target is one process, and the golden a stage of a pipeline."""
    ours, theirs = d.target.trace.header.world_size, d.golden.trace.header.world_size
    return ours == 1 < theirs and any(call.is_message for call in collectives_of(d.golden.trace))


def limited_to_a_stage(blame: Blame, d: Distances) -> Blame:
    candidates = [candidate for candidate in blame.candidates if _holds_in_a_stage(candidate, d)]
    history = replace(blame.history, has_diverged=blame.context.history.has_diverged or bool(candidates))
    return replace(blame, candidates=candidates, history=history, doubts=[*blame.doubts, DOUBT])


def _holds_in_a_stage(candidate: Candidate, d: Distances) -> bool:
    target, forward = d.target, int(d.target.forward[candidate.record])
    is_own_work = candidate.cause in (Cause.COMPUTATION, Cause.ARGUMENT) and "input_error" in candidate.evidence
    if not is_own_work or target.kind(candidate.record) != OP or NONE in (forward, candidate.row):
        return False
    given = [slot.row for slot in target.all_inputs(candidate.record)]
    found = [] if d.fits is None else [d.fits.get(row) for row in (*given, candidate.row)]
    is_whole = all(fit is not None and fit.join is Join.OWN and not fit.cuts for fit in found)
    return bool(given and is_whole and (d.relative[given] < _SAME_INPUT).all())
