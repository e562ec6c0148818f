"""Walks one step in execution order, and separates the records that make an error from those that inherit one."""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np

from probe.analysis import wording
from probe.analysis.compare.distances import difference
from probe.analysis.compare.evidence import ReplayReview
from probe.analysis.compare.expected import Expectations
from probe.analysis.compare.op_inputs import OpInputs
from probe.analysis.compare.op_outputs import OpOutputs, lossy_angles
from probe.analysis.compare.state import Briefing, Candidate, History
from probe.analysis.dataflow import Slot
from probe.analysis.result import Cause
from probe.analysis.tolerances import MARGIN, UNSEEN_GAIN
from probe.records import Array, Flag
from probe.store.schema import NONE

_MAX_CANDIDATES = 200


class Judge:
    def __init__(
        self, expectations: Expectations, history: History, baseline: Array | None, briefing: Briefing, *, replay: bool
    ) -> None:
        self._expectations, self._history, self._target, self._briefing = (
            expectations,
            history,
            expectations.target,
            briefing,
        )
        self._outputs, self._inputs = (
            OpOutputs(expectations, history, baseline),
            OpInputs(expectations, history, baseline),
        )
        self._review = ReplayReview(expectations) if replay else None
        self.candidates: list[Candidate] = []
        self.harmless_overflows: list[int] = []
        self._latest_blamed = NONE
        self.flips = self._outputs.flips
        self.blamed_for = [NONE] * (
            len(self._target.records) + 1
        )  # each record's candidate, or the one that it inherits

    @property
    def drift(self) -> float:
        return self._inputs.sources.drift

    def run(self) -> None:
        rows_by_record: dict[int, list[tuple[bool, int]]] = collections.defaultdict(list)
        for is_input, rows in ((True, self._inputs.rows_to_examine()), (False, self._outputs.rows_to_examine())):
            rows = rows[~self._briefing.exempt[rows]]
            for record, row in zip(self._target.owner[rows].tolist(), rows.tolist(), strict=True):
                rows_by_record[record].append((is_input, row))
        optimizers = list(self._differing_optimizers())
        plain = (
            *self._exceptions(),
            *lossy_angles(self._expectations),
            *self._inputs.sources.frozen_weights(),
            *optimizers,
        )
        known = {candidate.record: candidate for candidate in plain}
        for candidate in optimizers:  # the settings are the cause, and not each op that applies them
            for record in [candidate.record, *np.flatnonzero(self._target.parent == candidate.record).tolist()]:
                rows_by_record.pop(record, None)
        hidden = set(self._review.noisy_ops()) if self._review else set()
        told, reached, done = (
            {candidate.record: candidate for candidate in self._briefing.candidates},
            self._briefing.reached,
            0,
        )
        for record in sorted({*rows_by_record, *known, *hidden, *told}):
            self._spread(done, record + 1)
            done = record + 1
            self._history.diverged |= reached is not None and record >= reached
            if record in told:
                self._add(told[record], record)
            elif len(self.candidates) < _MAX_CANDIDATES:
                self._examine(record, rows_by_record.get(record, []), known.get(record), record in hidden)
        self._spread(done, len(self._target.records))
        self._finish()

    def _examine(self, record: int, rows: list[tuple[bool, int]], known: Candidate | None, may_hide: bool) -> None:
        forward = int(self._target.forward[record])
        if forward != record and any(candidate.record == forward for candidate in self.candidates):
            return  # the backward pass of an op that computes something else is no second cause
        after_fault = self.blamed_for[record] != NONE or self._history.diverged
        for is_input, row in rows:
            if self._briefing.shared[row] and self._history.diverged:
                continue
            candidate = (self._inputs if is_input else self._outputs).examine(row, after_fault=after_fault)
            if candidate is not None and candidate.cause is Cause.OVERFLOW and self._is_absorbed(row):
                self.harmless_overflows.append(record)
                return
            if candidate is not None and self._review is not None:
                candidate = self._review.review(candidate)
            if candidate is not None:
                self._add(candidate, record)
                return
        if known is not None and (not after_fault or known.cause is Cause.EXCEPTION):
            self._add(known, record)
        elif not after_fault and (may_hide or self.flips[-1:] == [record]):
            candidate = self._review.search(record) if self._review else None
            if candidate is not None:
                self._add(candidate, record)

    def _is_absorbed(self, row: int) -> bool:
        """Whether an overflow leaves no trace, as when the cube inside GELU overflows and tanh gives 1 all the same."""
        target, expectations, d = self._target, self._expectations, self._expectations.distances
        limit = MARGIN * UNSEEN_GAIN * (expectations.input_error[target.owner[row]] + expectations.floor[row])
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
        candidate.shown_by = shown_by
        if self.flips[-1:] == [candidate.record]:
            self.flips.pop()
        same = (
            n
            for n, old in enumerate(self.candidates)
            if old.record == candidate.record or self._encloses(old, candidate)
        )
        number = next(same, len(self.candidates))
        if number == len(self.candidates):
            self.candidates.append(candidate)
        self._latest_blamed = shown_by
        self.blamed_for[candidate.record] = self.blamed_for[shown_by] = number

    def _encloses(self, outer: Candidate, inner: Candidate) -> bool:
        """Or repeats it for the next parameter of an optimizer."""
        target, (a, b) = self._target, (outer.record, inner.record)
        if target.in_optimizer(b) and (target.parent[a], target.op(a)) == (target.parent[b], target.op(b)):
            return True
        return outer.cause is Cause.COMPUTATION and target.is_inside(b, a)

    def _spread(self, start: int, stop: int) -> None:
        """A record inherits the blame of the producer of its worst input."""
        if not self.candidates:
            return
        target, blamed, d = self._target, self.blamed_for, self._expectations.distances
        records = target.records[start:stop]
        if not len(records):
            return
        first_row, end_row = int(records["first_input"][0]), int(records["end"][-1])
        producers = target.owner[target.producer[first_row:end_row]].tolist()
        # An input that was not compared is a poor witness, and one within its own rounding is none.
        errors = np.nan_to_num(d.relative[first_row:end_row], nan=1e-30, posinf=np.inf).tolist()
        limits = (3 * self._expectations.floor[first_row:end_row]).tolist()
        spans = zip(
            (records["first_input"] - first_row).tolist(),
            (records["end"] - first_row).tolist(),
            target.forward[start:stop].tolist(),
            strict=True,
        )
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
        target, golden, partners = self._target, self._expectations.golden, self._expectations.golden_of
        ours, theirs = target.flagged(Flag.RAISED), np.append(golden.flagged(Flag.RAISED), False)[partners[:-1]]
        for record in np.flatnonzero((ours != theirs) & (partners[:-1] != NONE))[:1].tolist():
            flow, at, run = (target, record, "target") if ours[record] else (golden, int(partners[record]), "golden")
            yield Candidate(
                record, Cause.EXCEPTION, f"it raised in the {run} only: {flow.trace.record(at).error}", NONE
            )

    def _differing_optimizers(self) -> Iterator[Candidate]:
        """Noise can hide even a tenfold learning rate in Adam's first steps, but no setting is without effect."""
        for record in np.flatnonzero(
            self._target.optimizer_steps & (self._expectations.golden_of[:-1] != NONE)
        ).tolist():
            differences = self._expectations.differing_arguments(record)
            numeric = {name: pair for name, pair in differences.items() if _differ_in_value(*pair)}
            if numeric and self._expectations.output_error[record] > 0:
                yield Candidate(record, Cause.ARGUMENT, wording.differing_arguments(numeric), NONE)

    def _finish(self) -> None:
        target, d, history = self._target, self._expectations.distances, self._history
        blamed = np.array(self.blamed_for)
        counts = np.bincount(
            blamed[(blamed != NONE) & (self._expectations.output_error > 0)], minlength=len(self.candidates)
        )
        for candidate, count in zip(self.candidates, counts.tolist(), strict=True):
            candidate.spoils = max(count - int(self._expectations.output_error[candidate.record] > 0), 0)
        forward = d.relative[~target.is_backward[target.owner] & np.isfinite(d.relative) & (d.roundoff > 0)]
        self._inputs.sources.remember_weights()
        history.steps += 1
        history.noise = max(history.noise, float(np.quantile(forward, 0.9)) if forward.size else 0.0)
        history.diverged |= bool(self.candidates)
        history.differing = np.unique(target.digests[d.relative > 0])


def _differ_in_value(ours: Any, theirs: Any) -> bool:
    """Switches such as `foreach` only choose the ops."""
    numbers = [np.array(value) for value in (ours, theirs)]
    comparable = numbers[0].shape == numbers[1].shape and all(array.dtype.kind in "if" for array in numbers)
    return comparable and not np.allclose(numbers[0], numbers[1], rtol=1e-6, atol=0)


# ---- The first bit that differs, for chasing nondeterminism.


def first_bit_difference(expectations: Expectations, exempt: Array) -> Candidate | None:
    target, d = expectations.target, expectations.distances
    differs = ~d.same_bits & ~np.isnan(d.error)
    spoiled = differs & target.is_output
    # A module's gradient can be recorded a moment before that of the op that made it.
    rows = np.flatnonzero(spoiled & ~exempt & (target.producer <= np.arange(len(spoiled))))
    if not rows.size:
        return None
    row, record = int(rows[0]), int(target.owner[rows[0]])
    size = difference(d, row) if d.relative[row] else "differs in its bits or its dtype"
    inputs = [slot for slot in (*expectations.forward_inputs(record), *target.inputs(record)) if differs[slot.row]]
    cause, given = (
        _blame_input(expectations, inputs[0])
        if inputs
        else (_blame_op(expectations, record), "inputs agree bit for bit")
    )
    reason = f"{given}; {wording.tensor_name(target, row)} {size}"
    return Candidate(record, cause, reason, row, spoils=len(np.unique(target.owner[spoiled])) - 1)


def _blame_op(expectations: Expectations, record: int) -> Cause:
    if expectations.differing_arguments(record):
        return Cause.ARGUMENT
    return Cause.RANDOM_NUMBERS if expectations.target.is_random(record) else Cause.COMPUTATION


def _blame_input(expectations: Expectations, slot: Slot) -> tuple[Cause, str]:
    target, differs = expectations.target, f"{wording.tensor_name(expectations.target, slot.row)} already differs"
    if target.is_backward[target.owner[slot.row]]:
        return Cause.COMPUTATION, f"{differs}, from autograd's sum of gradients that do not"
    if target.producer[slot.row] != NONE:
        return Cause.CHANGED_TENSOR, f"{differs}: it was changed, or made by an op that only one run has"
    return Cause.WEIGHTS if slot.layout.requires_grad else Cause.INPUT_DATA, f"{differs}, and no recorded op made it"
