"""The blame stage: separates the records that make an error from those that inherit one."""

import collections
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from probe.analysis import wording
from probe.analysis.compare import compiled
from probe.analysis.compare.data_and_weights import DataAndWeights
from probe.analysis.compare.distances import difference
from probe.analysis.compare.evidence import ReplayReview
from probe.analysis.compare.expected import Expectations
from probe.analysis.compare.final_gradients import changed_gradient
from probe.analysis.compare.final_weights import other_update
from probe.analysis.compare.flips import Flips
from probe.analysis.compare.last_ops import other_last_ops
from probe.analysis.compare.lost_precision import lost_precision
from probe.analysis.compare.op_inputs import OpInputs
from probe.analysis.compare.op_outputs import OpOutputs
from probe.analysis.compare.outcomes import gradient_limit, unexplained_outcome
from probe.analysis.compare.stale_weights import stale_weights, with_autocast_hint
from probe.analysis.compare.state import Blame, Candidate, Context, Flip, History, Upstream, first_cause_only
from probe.analysis.compare.training import differing_optimizers, lost_ties, training_mistakes
from probe.analysis.compare.unmatched_ops import UnmatchedOps
from probe.analysis.dataflow import Slot
from probe.analysis.result import Cause
from probe.analysis.tolerances import MARGIN, UNSEEN_GAIN
from probe.dtypes import is_narrow, roundoff
from probe.records import Array, Flag
from probe.store.schema import NONE

_MAX_CANDIDATES = 200
_SEPARATE_SOURCES = 3  # more differing weights or inputs than this have one cause, such as another seed
_NOTABLE_DRIFT = 1e-5  # of the weights in the first compared step; less is not worth a note

_Examine = Callable[[int, Upstream], Candidate | Flip | None]


def blame_by_error(expect: Expectations, context: Context, baseline: Array | None, *, replay: bool) -> Blame:
    """The usual way. `baseline` is, for each row, the relative error that a healthy run has there."""
    with np.errstate(all="ignore"):  # an infinite error or a norm of zero is an answer here
        return _Walk(expect, context, baseline, ReplayReview(expect) if replay else None).run()


class _Walk:
    """One pass over a step, in execution order. All that changes on the way is kept here.

    `OpInputs` and `OpOutputs` say whether one tensor is further off than expected. A record with such a tensor is a
    candidate. Every other record inherits the blame of the producer of its worst input.
    """

    def __init__(self, expect: Expectations, context: Context, baseline: Array | None, review: ReplayReview | None):
        self._expect, self._target, self._context, self._review = expect, expect.target, context, review
        self._baseline, self._from_regions = baseline, compiled.gradients_from_regions(expect)
        self._reach = Flips(expect, context.history.flips)
        self._unproduced = DataAndWeights(expect, context.history, self._reach)
        self._unmatched = UnmatchedOps(expect)
        self._inputs = OpInputs(expect, self._unmatched, self._unproduced, baseline)
        self._outputs = OpOutputs(expect, baseline, self._reach)
        self._stale_weights, self._weight_uses = stale_weights(expect.distances, context.history.weight_uses)
        self._has_diverged = context.history.has_diverged
        self._candidates: list[Candidate] = []
        self._flips: list[int] = []
        self._doubt: str | None = None
        self._harmless_overflows: list[int] = []
        self._blamed_for = [NONE] * (len(self._target.records) + 1)  # an index into the candidates, for each record
        self._latest_blamed = NONE

    def run(self) -> Blame:
        target, context = self._target, self._context
        rows_by_record: dict[int, list[tuple[_Examine, int]]] = collections.defaultdict(list)
        for side in (self._inputs, self._outputs):
            rows = side.rows_to_examine()
            rows = rows[~context.exempt[rows] & ~self._from_regions[rows]]
            for record, row in zip(target.owner[rows].tolist(), rows.tolist(), strict=True):
                rows_by_record[record].append((side.examine, row))
        set_ups = [*differing_optimizers(self._expect), *lost_ties(self._expect)]
        for set_up in (*set_ups, *self._stale_weights):  # that is the cause, and not each op or tensor that shows it
            for record in [set_up.record, *np.flatnonzero(target.parent == set_up.record).tolist()]:
                rows_by_record.pop(record, None)
        # These faults are found without a tolerance.
        evident: tuple[Candidate, ...] = (
            *self._exceptions(),
            *lost_precision(self._expect),
            *training_mistakes(self._expect),
        )
        evident += (*self._unproduced.frozen_weights(), *self._stale_weights, *set_ups)
        known = {candidate.record: candidate for candidate in evident}
        noisy = set(self._review.noisy_ops()) if self._review else set()
        from_other_ranks = {candidate.record: candidate for candidate in context.candidates}

        done = 0
        for record in sorted({*rows_by_record, *known, *noisy, *from_other_ranks}):
            self._inherit(done, record + 1)
            done = record + 1
            if context.reached is not None and record >= context.reached:
                self._has_diverged = True
            if record in from_other_ranks:
                self._add(from_other_ranks[record], record)
            elif len(self._candidates) < _MAX_CANDIDATES:
                self._examine(record, rows_by_record.get(record, []), known.get(record), record in noisy)
        self._inherit(done, len(target.records))
        self._judge_outcomes()
        return self._finish()

    def _judge_outcomes(self) -> None:
        """If no op is to blame, the runs must still end alike, unless a flip has given the model other inputs."""
        target, expect, context, reach = self._target, self._expect, self._context, self._reach
        if self._candidates or self._has_diverged or context.reached is not None:
            return
        after_flip = reach.reached[target.owner] | context.history.flips.is_everywhere
        last_ops = (one for one in other_last_ops(expect.distances) if not reach.reaches(one.record))
        excused = context.exempt | after_flip
        found = next(last_ops, None) or compiled.wrong_gradient(expect, self._from_regions & ~excused, self._baseline)
        if found is None and not after_flip.any():
            noise = max(context.history.noise, expect.noise_before(len(target.owner) - 1, with_gradients=True))
            found = changed_gradient(expect, noise=noise)
            found = found or other_update(expect.distances, limit=gradient_limit(is_lowered=self._is_lowered))
        found = found or unexplained_outcome(expect, excused, is_lowered=self._is_lowered)
        if found is not None:
            self._add(found, len(target.records) - 1)  # so that any error from another rank comes before it
            self._inherit(found.record, len(target.records))
        elif after_flip.any() and not reach.has_changed_inputs():
            excused = context.exempt | target.is_unread
            if unexplained_outcome(expect, excused, is_lowered=True) is not None:
                self._doubt = self._doubt or f"after a flip, step {target.trace.step} ends far from the golden's"

    @functools.cached_property
    def _is_lowered(self) -> bool:
        """Ask only after the walk, which finds the round trips."""
        expect, computing = self._expect, self._target.ops_with("core") | ~self._target.is_leaf_op
        if self._context.history.is_lowered or is_narrow(expect.roundoff.max()) or self._unproduced.round_trips:
            return True
        _, firsts = np.unique(np.where(computing, self._target.records["op"], NONE), return_index=True)
        return any(is_narrow(roundoff(expect.dtype(record))) for record in firsts.tolist())  # as TF32 is

    def _examine(self, record: int, rows: list[tuple[_Examine, int]], known: Candidate | None, is_noisy: bool) -> None:
        forward = int(self._target.forward[record])
        if forward != record and any(candidate.record == forward for candidate in self._candidates):
            return  # the backward pass of an op that computes something else is no second cause
        after_fault = self._blamed_for[record] != NONE or self._has_diverged
        for examine, row in rows:
            if self._context.shared[row] and self._has_diverged:
                continue
            found = examine(row, Upstream(after_fault, self._reach.reaches(record), self._has_diverged))
            if isinstance(found, Candidate) and found.cause is Cause.OVERFLOW and self._is_absorbed(row):
                self._harmless_overflows.append(record)
                return
            if isinstance(found, Candidate) and self._review is not None:
                found = self._review.review(found)
            if isinstance(found, Candidate):
                found = self._outputs.unless_ties(found)
            if isinstance(found, Flip):
                self._reach.add(record, is_choice=found.is_choice)
                self._doubt = self._doubt or found.doubt
                if found.is_reported and self._flips[-1:] != [record]:
                    self._flips.append(record)
            elif found is not None:
                self._add(found, record)
                return
        if known is not None and (not after_fault or known.cause is Cause.EXCEPTION):
            self._add(known, record)
        elif not after_fault and (is_noisy or self._flips[-1:] == [record]):
            hidden = self._review.search(record) if self._review else None
            if hidden is not None:
                self._add(hidden, record)

    def _is_absorbed(self, row: int) -> bool:
        """Whether an overflow leaves no trace, as when the cube inside GELU overflows and tanh gives 1 all the same."""
        target, expect, d = self._target, self._expect, self._expect.distances
        limit = MARGIN * UNSEEN_GAIN * (expect.input_error[target.owner[row]] + expect.floor[row])
        infinite, results = [row], []
        for current in infinite:
            users = {int(target.owner[use]) for use in target.uses(current)}
            outputs = [slot.row for user in users for slot in target.outputs(user)]
            if not outputs or len(infinite) > _MAX_CANDIDATES:
                return False
            infinite += [out for out in outputs if np.isinf(d.error[out]) and out not in infinite]
            results += [out for out in outputs if not np.isinf(d.error[out])]
        return bool(results) and bool((d.relative[results] <= limit).all())

    def _add(self, candidate: Candidate, shown_by: int) -> None:
        if self._flips[-1:] == [candidate.record]:
            self._flips.pop()
        same = (n for n, old in enumerate(self._candidates) if self._is_same_fault(old, candidate))
        number = next(same, len(self._candidates))
        if number == len(self._candidates):
            self._candidates.append(replace(candidate, shown_by=shown_by))
        self._latest_blamed = shown_by
        self._blamed_for[candidate.record] = self._blamed_for[shown_by] = number

    def _is_same_fault(self, earlier: Candidate, later: Candidate) -> bool:
        """Whether the later candidate lies inside the earlier, only passes it on, or repeats it for a parameter."""
        target, (a, b) = self._target, (earlier.record, later.record)
        if a == b or (target.in_optimizer(b) and (target.parent[a], target.op(a)) == (target.parent[b], target.op(b))):
            return True
        if later.may_follow_calls and target.is_inside(a, b):
            return True
        return earlier.cause is Cause.COMPUTATION and target.is_inside(b, a)

    def _inherit(self, start: int, stop: int) -> None:
        """Gives each of these records the blame of the producer of its worst input."""
        if not self._candidates:
            return
        target, blamed, d = self._target, self._blamed_for, self._expect.distances
        records = target.records[start:stop]
        if not len(records):
            return
        first_row, end_row = int(records["first_input"][0]), int(records["end"][-1])
        producers = target.owner[target.producer[first_row:end_row]].tolist()
        # An input that was not compared counts, but for less than any that differs.
        errors = np.nan_to_num(d.relative[first_row:end_row], nan=1e-30, posinf=np.inf).tolist()
        limits = (3 * self._expect.floor[first_row:end_row]).tolist()
        firsts, ends = (records["first_input"] - first_row).tolist(), (records["end"] - first_row).tolist()
        spans = zip(firsts, ends, target.forward[start:stop].tolist(), strict=True)
        for record, (first, end, forward) in enumerate(spans, start):
            if blamed[record] != NONE:
                self._latest_blamed = record
                continue
            is_backward, latest = forward != record, self._latest_blamed
            worst, blame = 0.0, blamed[forward]
            for row in range(first, end):
                producer = producers[row]
                if not NONE < producer < record and is_backward and errors[row] > limits[row]:
                    producer = latest  # a sum of gradients, or one whose producer is yet to be recorded
                if errors[row] > worst and blamed[producer] != NONE:
                    worst, blame = errors[row], blamed[producer]
            blamed[record] = blame
            self._latest_blamed = latest if blame == NONE else record

    def _exceptions(self) -> Iterator[Candidate]:
        target, golden, partners = self._target, self._expect.golden, self._expect.golden_of
        ours, theirs = target.flagged(Flag.RAISED), np.append(golden.flagged(Flag.RAISED), False)[partners[:-1]]
        for record in np.flatnonzero((ours != theirs) & (partners[:-1] != NONE))[:1].tolist():
            flow, at, run = (target, record, "target") if ours[record] else (golden, int(partners[record]), "golden")
            reason = f"it raised in the {run} only: {flow.trace.record(at).error}"
            yield Candidate(record, Cause.EXCEPTION, reason, NONE)

    def _finish(self) -> Blame:
        target, expect, d, before = self._target, self._expect, self._expect.distances, self._context.history
        blamed_for, differs = np.array(self._blamed_for), expect.output_error > 0
        counts = np.bincount(blamed_for[(blamed_for != NONE) & differs], minlength=len(self._candidates))
        candidates = [
            replace(candidate, spoils=max(count - 1, 0) if differs[candidate.record] else count)
            for candidate, count in zip(self._candidates, counts.tolist(), strict=True)
        ]
        forward = d.relative[~target.is_backward[target.owner] & np.isfinite(d.relative) & (d.roundoff > 0)]
        history = History(
            steps=before.steps + 1,
            noise=max(before.noise, float(np.quantile(forward, 0.9)) if forward.size else 0.0),
            flips=self._reach.history(),
            is_lowered=self._is_lowered,
            has_diverged=self._has_diverged or bool(candidates),
            differing=np.unique(target.digests[d.relative > 0]),
            weights=self._unproduced.weight_digests(),
            weight_uses=self._weight_uses,
            accumulated=self._unproduced.accumulated_errors(),
        )
        doubts = [self._doubt] if self._doubt else []
        candidates = _merge_common_causes(candidates)
        if before.steps and not before.has_diverged:
            candidates = [with_autocast_hint(candidate, target) for candidate in candidates]
        allowed = self._outputs.allowed
        return Blame(self._context, candidates, blamed_for, history, self._flips, self._notes(), doubts, allowed)

    def _notes(self) -> list[str]:
        target, is_first = self._target, not self._context.history.steps
        notes = [f"{target.trace.name(record)} overflows, but to no effect" for record in self._harmless_overflows[:1]]
        if (drift := self._unproduced.drift) > _NOTABLE_DRIFT and is_first and target.trace.step:
            notes.append(f"the weights had already drifted by {drift:.0e}; step 0 would show why")
        if round_trips := sorted(self._unproduced.round_trips):
            notes.append(f"a tensor is the other run's, rounded through {' or '.join(round_trips)}")
        if modules := list(dict.fromkeys(map(target.module, sorted(self._unmatched.rewritten_modules)))):
            notes.append(f"an equivalent rewrite in {wording.listed(modules, most=2)}: other ops give the same result")
        return notes + self._outputs.notes_on_arguments({candidate.record for candidate in self._candidates})


def _merge_common_causes(candidates: list[Candidate]) -> list[Candidate]:
    """Many differing weights, inputs or random draws are reported as the first of them."""
    for cause in (Cause.WEIGHTS, Cause.INPUT_DATA, Cause.RANDOM_NUMBERS):
        alike = [candidate for candidate in candidates if candidate.cause is cause]
        if len(alike) > (1 if cause is Cause.RANDOM_NUMBERS else _SEPARATE_SOURCES):
            first, *rest = alike
            spoils = first.spoils + sum(candidate.spoils + 1 for candidate in rest)
            merged = replace(first, reason=f"{first.reason}; so do at least {len(rest):,} more", spoils=spoils)
            candidates = [merged if c is first else c for c in candidates if c is first or c.cause is not cause]
    return candidates


# ---- bit for bit ----


def blame_by_bits(expect: Expectations, context: Context) -> Blame:
    """The first output with a bit that differs, for chasing nondeterminism."""
    own = None if context.history.has_diverged else _first_bit_difference(expect, context.exempt)
    if own is not None and context.reached is not None and own.record >= context.reached:
        own = None
    return first_cause_only(context, own, context.history, len(expect.target.records))


def _first_bit_difference(expect: Expectations, exempt: Array) -> Candidate | None:
    target, d = expect.target, expect.distances
    differs = ~d.same_bits & ~np.isnan(d.error)
    spoiled = differs & target.is_output
    # A module's gradient can be recorded a moment before that of the op that made it.
    rows = np.flatnonzero(spoiled & ~exempt & (target.producer <= np.arange(len(spoiled))))
    if not rows.size:
        return None
    row, record = int(rows[0]), int(target.owner[rows[0]])
    size = difference(d, row) if d.relative[row] else "differs in its bits or its dtype"
    inputs = [slot for slot in (*expect.forward_inputs(record), *target.inputs(record)) if differs[slot.row]]
    if inputs:
        cause, given = _blame_input(expect, inputs[0])
    else:
        cause, given = _blame_op(expect, record), "inputs agree bit for bit"
    reason = f"{given}; {wording.tensor_name(target, row)} {size}"
    return Candidate(record, cause, reason, row, spoils=len(np.unique(target.owner[spoiled])) - 1)


def _blame_op(expect: Expectations, record: int) -> Cause:
    if expect.differing_arguments(record):
        return Cause.ARGUMENT
    return Cause.RANDOM_NUMBERS if expect.target.is_random(record) else Cause.COMPUTATION


def _blame_input(expect: Expectations, slot: Slot) -> tuple[Cause, str]:
    target, differs = expect.target, f"{wording.tensor_name(expect.target, slot.row)} already differs"
    if target.is_backward[target.owner[slot.row]]:
        return Cause.COMPUTATION, f"{differs}, from autograd's sum of gradients that do not"
    if target.producer[slot.row] != NONE:
        return Cause.CHANGED_TENSOR, f"{differs}: it was changed, or made by an op that only one run has"
    return Cause.WEIGHTS if slot.layout.requires_grad else Cause.INPUT_DATA, f"{differs}, and no recorded op made it"
