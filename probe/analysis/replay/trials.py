"""Adds trials with rounding noise to a float64 result, until each output's verdict is clear."""

import dataclasses
import math
from collections.abc import Callable, Mapping

from probe.analysis.replay.invocation import Tensors
from probe.analysis.replay.judging import TRIALS, Comparison
from probe.analysis.replay.outcome import Outcome

# After so many trials the outputs are judged, and one that is this many times off fails without further trials.
_REVIEWS = {0: math.inf, 1: math.inf, 4: 100.0, TRIALS: 0.0}
_SEVERITY = ("not_checked", "passed", "failed")


def worst_outcome(comparisons: Mapping[str, Comparison], trial: Callable[[int], Tensors] | None) -> Outcome:
    """`trial` runs the op with the noise of one seed. It is None for an op that must be exact.

    Trials can only explain more, so most outputs of a healthy op pass before the first.
    """
    outcomes: dict[str, Outcome] = {}
    undecided = dict(comparisons)
    for done in range(TRIALS + 1 if trial else 1):
        if trial and done:
            results = trial(done)
            for slot, comparison in undecided.items():
                comparison.add_trial(results[slot])
        if done in _REVIEWS:
            outcomes |= {slot: comparison.judge(rounds=trial is not None) for slot, comparison in undecided.items()}
            undecided = {slot: undecided[slot] for slot in undecided if outcomes[slot].status == "failed"}
            if not undecided or any(_REVIEWS[done] < _excess(outcomes[slot]) < math.inf for slot in undecided):
                break
    worst = max(outcomes.values(), key=lambda outcome: (_SEVERITY.index(outcome.status), _excess(outcome)))
    return dataclasses.replace(worst, remark=max(outcome.remark for outcome in outcomes.values()))


def _excess(outcome: Outcome) -> float:
    if not outcome.explained:
        return math.inf if outcome.error else 0.0
    return outcome.error / outcome.explained
