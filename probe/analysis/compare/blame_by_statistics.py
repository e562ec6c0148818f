"""Judges a step of which one run has only max, min, mean and norm.

Those show a part of an output's error, and may hide nearly all of an input's. So each input is taken to be as far off
as the tensors around it suggest, and the usual rules say what that explains. Only the first cause is named: after it,
such statistics cannot tell a second one from its effects.
"""

import copy
import dataclasses
import math

import numpy as np

from probe.analysis import estimates, tolerances, wording
from probe.analysis.compare.distances import difference
from probe.analysis.compare.expected import Expectations
from probe.analysis.compare.state import Briefing, Candidate, History
from probe.analysis.dataflow import MODULE, OP, PARAMETER_GRAD, Slot
from probe.analysis.result import Cause
from probe.analysis.tolerances import MARGIN, UNSEEN_GAIN
from probe.dtypes import roundoff
from probe.records import Array, Flag
from probe.store.schema import NONE

_HIDDEN = 3.0  # how many times its shift a tensor's error is taken to be; four statistics are a small sample
_RECENT = 64  # rows whose shifts give the level of noise
_LATEST = 8
_LARGE = 1e-3  # a typical shift that is not float32 rounding any more
_UNRELATED = 0.3
_JUMPING_RULES = {"rectifier", "kinked", "ranking", "unknown"}  # their gradients may differ wholly in a few elements


class CoarseJudge:
    def __init__(self, expectations: Expectations, history: History) -> None:
        self._expectations, self._history, self._target, d = (
            expectations,
            history,
            expectations.target,
            expectations.distances,
        )
        self._shift = d.shift
        self._floor = np.maximum(expectations.floor, roundoff("float32") * (d.roundoff > 0))
        self._level = self._noise_levels()
        assumed = copy.copy(d)
        assumed.relative = np.maximum(_HIDDEN * self._shift, self._level + self._floor) * (d.roundoff > 0)
        assumed.error = np.where(np.isfinite(self._shift), assumed.relative * d.norm, d.error)
        self._assumed = Expectations(assumed)
        self._is_narrow = bool(expectations.roundoff.max() > roundoff("float32"))
        self._first_backward = int(np.append(self._target.is_backward[:-1], True).argmax())
        self._has_chosen = False  # indices or a mask were made from floats, and may differ unseen

    def candidates(self, briefing: Briefing) -> list[Candidate]:
        """At most one. From where another rank's error has reached this one, nothing is its own fault."""
        with np.errstate(all="ignore"):
            own = self._first_candidate(len(self._target.records) if briefing.reached is None else briefing.reached)
        found = sorted([*filter(None, [own]), *briefing.candidates], key=lambda candidate: candidate.record)[:1]
        self._history.diverged |= bool(found) or briefing.reached is not None
        self._history.noise = max(self._history.noise, self._typical_shift)
        self._history.steps += 1
        return [dataclasses.replace(candidate, shown_by=candidate.record) for candidate in found]

    def _first_candidate(self, end: int) -> Candidate | None:
        target, history = self._target, self._history
        differing = set(target.owner[self._shift > self._floor].tolist())
        choices = target.largest(target.roundoff, outputs=False) > 0
        choices &= (target.largest((target.roundoff == 0) * 1.0, outputs=True) > 0) & np.append(
            ~target.has_contents, False
        )
        choices &= np.append(target.records["kind"] == OP, False) & (target.largest(target.size, outputs=True) > 1)
        for record in sorted({*differing, *np.flatnonzero(choices).tolist()}):
            self._has_chosen |= bool(choices[record])
            if history.diverged or history.flipped or record >= end:
                break
            if record in differing and (candidate := self._examine(record)):
                candidate.spoils = sum(later > record for later in differing)
                candidate.evidence["method"] = "statistics"
                candidate.reason += self._earlier_checksum(record)
                return candidate
            history.flipped |= self._has_chosen and self._is_narrow and bool(differing)
        return None

    def doubts(self) -> list[str]:
        """Why finding nothing is not enough for "agrees"."""
        if self._is_narrow and (self._shift > 0).any():
            return ["max, min, mean and norm are too weak to tell a fault from low-precision rounding"]
        if self._history.flipped or self._typical_shift > _LARGE or np.isinf(self._shift).any():
            return ["the runs differ, and max, min, mean and norm are too weak to tell why"]
        return []

    @property
    def _typical_shift(self) -> float:
        shifts = self._shift[np.isfinite(self._shift) & (self._target.roundoff > 0)]
        return float(np.quantile(shifts, 0.9)) if shifts.size else 0.0

    def _noise_levels(self) -> Array:
        """For each row, from those before its record, passing over the odd tensor that is all noise."""
        target = self._target
        rows = np.flatnonzero(np.isfinite(self._shift) & (target.roundoff > 0))
        padded = np.concatenate([np.zeros(_RECENT), self._shift[rows]])
        windows = np.lib.stride_tricks.sliding_window_view(padded, _RECENT)
        recent = np.partition(windows[rows.searchsorted(target.records["first_input"])], -4)[:, -4]
        levels = np.append(_HIDDEN * np.maximum(recent, self._history.noise), 0.0)[target.owner]
        # Casts go unrecorded, so once a narrow dtype is about, any tensor may have been rounded to it.
        rounded = np.maximum.accumulate(self._expectations.distances.roundoff) * (
            self._expectations.distances.roundoff > 0
        )
        return np.asarray(np.maximum(levels, np.where(rounded > roundoff("float32"), rounded / 2, 0.0)))

    def _examine(self, record: int) -> Candidate | None:
        target = self._target
        inputs, outputs = target.inputs(record), target.outputs(record)
        is_call = target.kind(record) <= MODULE and not target.records["flags"][record] & Flag.NO_INPUTS.value
        arrivals = (self._examine_input(slot) for slot in (inputs if is_call else outputs))
        if candidate := next(filter(None, arrivals), None):
            return candidate
        given = [*inputs, *self._expectations.forward_inputs(record)]
        if not is_call or self._history.flipped or any(math.isinf(self._shift[slot.row]) for slot in given):
            return None
        return next(filter(None, (self._examine_output(slot) for slot in outputs)), None)

    def _examine_output(self, slot: Slot) -> Candidate | None:
        target, d, row = self._target, self._expectations.distances, slot.row
        record = int(target.owner[row])
        if not self._shift[row] > self._floor[row] or self._is_passing(row):
            return None
        expected, shift = 0.0, self._shift[row]
        if math.isfinite(shift) and d.roundoff[row]:
            expected = self._assumed.expected_error(record, slot) / d.norm[row]
            if target.kind(record) == MODULE:  # it may have computed in any dtype
                expected = max(expected, UNSEEN_GAIN * self._level[row])
            rule = tolerances.rule_name(target.op(record))
            shift = d.relative[row] if target.is_backward[record] and rule in _JUMPING_RULES else shift
            if rule == "stepped" or not shift > MARGIN * expected:
                self._history.flipped |= rule == "stepped"
                return None
        reason = f"the inputs' statistics agree; {self._describe(row, expected)}"
        arguments = self._expectations.differing_arguments(record)
        candidate = Candidate(record, Cause.COMPUTATION, reason, row, [record] * (target.kind(record) == OP))
        candidate.evidence = {
            "input_error": float(self._expectations.input_error[record]),
            "expected_error": float(expected),
        }
        if arguments:
            candidate.cause, candidate.reason = Cause.ARGUMENT, f"{wording.differing_arguments(arguments)}; {reason}"
        elif math.isinf(shift) and d.same_shape[row]:
            candidate.cause = Cause.OVERFLOW
        elif target.is_random(record) or (target.kind(record) == MODULE and "Dropout" in target.op(record)):
            advice = "call seed_all in both runs, with rm_dropout=True across devices"
            candidate.cause, candidate.reason = Cause.RANDOM_NUMBERS, f"different random numbers ({advice}): {reason}"
        return candidate

    def _examine_input(self, slot: Slot) -> Candidate | None:
        """A tensor that is far further off than all before it, though no recorded op made it so."""
        target, d, row = self._target, self._expectations.distances, slot.row
        record, producer = int(target.owner[row]), int(target.producer[row])
        if not self._shift[row] > self._floor[row] or self._shift[row] <= _HIDDEN * self._shift[producer]:
            return None
        noise = self._level[row] + self._floor[row]
        if not target.in_backward[record]:  # it may be a part of one of the last results, and that one all noise
            first = int(target.records["first_input"][record])
            latest = self._shift[max(first - _LATEST, 0) : first]
            noise = max(noise, latest[np.isfinite(latest)].max(initial=0.0))
        expected = UNSEEN_GAIN * noise + math.sqrt(noise) * (record >= self._first_backward)
        if target.kind(record) == PARAMETER_GRAD and d.norm[row]:  # a gradient that is zero in theory is all noise
            expected *= max(d.norm[other.row] for other in target.outputs(record)) / d.norm[row]
        is_unproduced = producer == NONE and not target.in_backward[record]
        is_first = row == target.records["first_input"][record]
        was_trained = min(target.trace.step, self._expectations.golden.trace.step) > 0 or record > self._first_backward
        if is_unproduced and was_trained and d.roundoff[row] and math.isfinite(self._shift[row]):
            if not is_first or slot.layout.requires_grad or record > self._first_backward:
                return None  # weights, buffers and an optimizer's state drift apart
            expected = max(expected, _UNRELATED / MARGIN)
        if not self._shift[row] > MARGIN * (expected if d.roundoff[row] else 0.0) or self._is_passing(row):
            return None
        what = self._describe(row, 0.0)
        if is_unproduced and slot.layout.requires_grad and not is_first:
            return Candidate(record, Cause.WEIGHTS, f"different weights: {what}", row)
        if is_unproduced and not (target.producer[: row + 1] != NONE).any():
            return Candidate(
                record, Cause.INPUT_DATA, f"different input data: {what}, and no recorded op produced it", row
            )
        return Candidate(record, Cause.COMPUTATION, f"{what}; the op that made it has no usable record", row)

    def _is_passing(self, row: int) -> bool:
        """Whether a difference in kind is no fault: it follows a near tie, or is an overflow that leaves no trace."""
        d = self._expectations.distances
        if not d.same_shape[row] or not d.roundoff[row]:
            self._history.flipped |= self._has_chosen or bool(self._level[row])
            return self._history.flipped
        if math.isfinite(self._shift[row]):
            return False
        after = self._shift[row : row + _RECENT]
        limit = MARGIN * UNSEEN_GAIN * (self._level[row] + self._floor[row])
        is_over = len(after) == _RECENT and not np.isinf(after[_RECENT // 2 :]).any()
        return bool(is_over and not (after[np.isfinite(after)] > limit).any())

    def _describe(self, row: int, expected: float) -> str:
        target, d = self._target, self._expectations.distances
        name, shift = wording.tensor_name(target, row), self._shift[row]
        if not d.same_shape[row]:
            return f"{name} {difference(d, row)}"
        if math.isinf(shift):
            ours = target.summary(row)
            assert ours is not None
            is_ours = ours["nan_count"] or (ours["inf_count"] and not d.golden.statistic("nan_count")[d.partner[row]])
            return f"{name} has NaN or Inf that the {'golden' if is_ours else 'target'} lacks"
        excess = f", {wording.times(shift / expected)} what rounding explains" if expected else ""
        return f"the statistics of {name} differ by {shift:.0e}{excess}"

    def _earlier_checksum(self, record: int) -> str:
        """Statistics do not see elements change places, so the fault may lie where the bits first differ."""
        target, d = self._target, self._expectations.distances
        if not (estimates.has_checksums(target) and estimates.has_checksums(d.golden)):
            return ""
        first = int(target.owner[(~d.same_bits & ~np.isnan(d.error)).argmax()])
        return f"; checksums first differ in {target.trace.name(first)}" if first < record else ""
