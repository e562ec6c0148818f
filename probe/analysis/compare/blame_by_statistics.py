"""Blames a step of which one run has only max, min, mean and norm.

Those show a part of an output's error, and may hide nearly all of an input's. So each input is taken to be as far off
as the tensors around it suggest, and the usual rules say what that explains. Only the first cause is named: after it,
such statistics cannot tell a second one from its effects.
"""

import math
from dataclasses import replace

import numpy as np

from probe.analysis import tolerances, wording
from probe.analysis.compare.distances import difference
from probe.analysis.compare.expected import Expectations
from probe.analysis.compare.state import UNTRACED_FLIP, Blame, Candidate, Context, History, first_cause_only
from probe.analysis.dataflow import MODULE, OP, Slot
from probe.analysis.result import Cause
from probe.analysis.tolerances import MARGIN, UNRELATED, UNSEEN_GAIN
from probe.dtypes import is_narrow, roundoff
from probe.records import Array, Flag
from probe.store.schema import NONE

_HIDDEN = 3.0  # how many times its shift a tensor's error is taken to be; four statistics are a small sample
_RECENT = 64  # rows whose shifts give the level of noise
_LATEST = 8  # rows of which an input may be a part
_LARGE = 1e-3  # a typical shift that is not float32 rounding any more


def blame_from_statistics(expect: Expectations, context: Context) -> Blame:
    before, records, walk = context.history, len(expect.target.records), _StatisticsWalk(expect, context.history)
    with np.errstate(all="ignore"):  # once another rank's error has reached this one, nothing is its own fault
        own = walk.first_candidate(records if context.reached is None else context.reached)
    history = replace(before, steps=before.steps + 1, noise=max(before.noise, walk.typical_shift))
    has_diverged = before.has_diverged or context.reached is not None
    history = replace(history, flips=UNTRACED_FLIP if walk.has_flipped else history.flips, has_diverged=has_diverged)
    return replace(first_cause_only(context, own, history, records), doubts=walk.doubts(), allowed=walk.allowed)


class _StatisticsWalk:
    """One pass over a step, up to its first fault. A tensor's *shift* is the largest relative change in a statistic."""

    def __init__(self, expect: Expectations, history: History) -> None:
        self._expect, self._history, self._target, d = expect, history, expect.target, expect.distances
        self.has_flipped = history.flips.is_everywhere
        self._shift, is_float = d.shift, d.roundoff > 0
        self._floor = np.where(is_float, np.maximum(expect.floor, roundoff("float32")), expect.floor)
        self._level = self._noise_levels()
        relative = np.where(is_float, np.maximum(_HIDDEN * self._shift, self._level + self._floor), 0.0)
        error = np.where(np.isfinite(self._shift), relative * d.norm, d.error)
        self._assumed = Expectations(replace(d, relative=relative, error=error))  # with the errors that may be hidden
        self._is_narrow = bool(is_narrow(expect.roundoff.max()))
        self._first_backward = int(np.append(self._target.is_backward[:-1], True).argmax())
        self.allowed = np.full(len(self._shift), np.nan)  # for the outputs that were examined, the limit on the shift
        self._has_chosen = False  # indices or a mask were made from floats, and may differ unseen

    def first_candidate(self, end: int) -> Candidate | None:
        target = self._target
        differing = set(target.owner[self._shift > self._floor].tolist())
        # The ops that make indices or a mask out of floats.
        choices = np.append(target.is_leaf_op, False)
        choices[:-1] &= target.any_row((target.roundoff > 0) & ~target.is_output)
        choices[:-1] &= target.any_row((target.roundoff == 0) & target.is_output)
        choices[:-1] &= target.any_row((target.size > 1) & target.is_output)
        for record in sorted({*differing, *np.flatnonzero(choices).tolist()}):
            self._has_chosen |= bool(choices[record])
            if self._history.has_diverged or self.has_flipped or record >= end:
                break
            if record in differing and (found := self._examine(record)):
                reason, spoils = found.reason + self._earlier_checksum(record), sum(at > record for at in differing)
                return replace(found, reason=reason, evidence={**found.evidence, "method": "statistics"}, spoils=spoils)
            if self._has_chosen and self._is_narrow and differing:
                self.has_flipped = True
        return None

    def doubts(self) -> list[str]:
        """Why finding nothing is not enough for "agrees"."""
        if self._is_narrow and (self._shift > 0).any():
            return ["max, min, mean and norm are too weak to tell a fault from low-precision rounding"]
        if self.has_flipped or self.typical_shift > _LARGE or np.isinf(self._shift).any():
            return ["the runs differ, and max, min, mean and norm are too weak to tell why"]
        return []

    @property
    def typical_shift(self) -> float:
        shifts = self._shift[np.isfinite(self._shift) & (self._target.roundoff > 0)]
        return float(np.quantile(shifts, 0.9)) if shifts.size else 0.0

    def _noise_levels(self) -> Array:
        """For each row, the level of noise in the rows before its record, leaving out the three worst of them."""
        target = self._target
        rows = np.flatnonzero(np.isfinite(self._shift) & (target.roundoff > 0))
        padded = np.concatenate([np.zeros(_RECENT), self._shift[rows]])
        windows = np.lib.stride_tricks.sliding_window_view(padded, _RECENT)
        recent = np.partition(windows[rows.searchsorted(target.records["first_input"])], -4)[:, -4]
        levels = np.append(_HIDDEN * np.maximum(recent, self._history.noise), [0.0])[target.owner]
        # Casts go unrecorded, so once a narrow dtype is about, any tensor may have been rounded to it.
        roundoffs = self._expect.distances.roundoff
        rounded = np.where(roundoffs > 0, np.maximum.accumulate(roundoffs), 0.0)
        return np.asarray(np.maximum(levels, np.where(is_narrow(rounded), rounded / 2, 0.0)))

    def _examine(self, record: int) -> Candidate | None:
        target = self._target
        inputs, outputs = target.inputs(record), target.outputs(record)
        is_call = target.kind(record) <= MODULE and not target.records["flags"][record] & Flag.NO_INPUTS.value
        arriving = inputs if is_call else outputs  # a parameter's gradient or a saved tensor is only shown
        found = map(self._examine_input, arriving)
        if candidate := next(filter(None, found), None):
            return candidate
        given = [*inputs, *self._expect.forward_inputs(record)]
        if not is_call or self.has_flipped or any(math.isinf(self._shift[slot.row]) for slot in given):
            return None
        return next(filter(None, (self._examine_output(slot) for slot in outputs)), None)

    def _examine_output(self, slot: Slot) -> Candidate | None:
        target, d, row = self._target, self._expect.distances, slot.row
        record = int(target.owner[row])
        if not self._shift[row] > self._floor[row] or self._excuse_mismatch(row):
            return None
        expected, shift = 0.0, self._shift[row]
        if math.isfinite(shift) and d.roundoff[row]:
            expected = self._assumed.expected_error(record, slot) / d.norm[row]
            if target.kind(record) == MODULE:  # it may have computed in any dtype
                expected = max(expected, UNSEEN_GAIN * self._level[row])
            rule = tolerances.rule_for(target.op(record))
            if rule.jumps:
                self.has_flipped = True
                return None
            if target.is_backward[record] and (rule.has_kink or rule.is_unknown):
                shift = d.relative[row]  # a few elements of such a gradient may differ wholly, and move its extremes
            self.allowed[row] = MARGIN * expected
            if not shift > MARGIN * expected:
                return None
        cause, reason = Cause.COMPUTATION, f"the inputs' statistics agree; {self._describe(row, expected)}"
        if arguments := self._expect.differing_arguments(record):
            cause, reason = Cause.ARGUMENT, f"{wording.differing_arguments(arguments)}; {reason}"
        elif math.isinf(shift) and d.same_shape[row]:
            cause = Cause.OVERFLOW
        elif target.is_random(record) or (target.kind(record) == MODULE and "Dropout" in target.op(record)):
            cause, reason = Cause.RANDOM_NUMBERS, wording.different_random_numbers(reason)
        evidence = {"input_error": float(self._expect.input_error[record]), "expected_error": float(expected)}
        return Candidate(record, cause, reason, row, [record] if target.kind(record) == OP else [], evidence)

    def _examine_input(self, slot: Slot) -> Candidate | None:
        """A tensor that is far further off than all before it, though no recorded op made it so."""
        target, d, row = self._target, self._expect.distances, slot.row
        record, producer = int(target.owner[row]), int(target.producer[row])
        if not self._shift[row] > self._floor[row] or self._shift[row] <= _HIDDEN * self._shift[producer]:
            return None
        noise = self._level[row] + self._floor[row]
        if not target.in_backward[record]:  # it may be a part of one of the last results, and that one all noise
            first = int(target.records["first_input"][record])
            latest = self._shift[max(first - _LATEST, 0) : first]
            noise = max(noise, latest[np.isfinite(latest)].max(initial=0.0))
        expected = UNSEEN_GAIN * noise
        if record >= self._first_backward:  # the gradient of an unseen kink jumps
            expected += math.sqrt(noise)
        expected *= self._expect.bias_allowance(row)
        is_unproduced = producer == NONE and not target.in_backward[record]
        is_first = row == target.records["first_input"][record]
        was_trained = min(target.trace.step, self._expect.golden.trace.step) > 0 or record > self._first_backward
        if is_unproduced and was_trained and d.roundoff[row] and math.isfinite(self._shift[row]):
            if not is_first or slot.layout.requires_grad or record > self._first_backward:
                return None  # weights, buffers and an optimizer's state drift apart
            expected = max(expected, UNRELATED / MARGIN)
        if not self._shift[row] > MARGIN * (expected if d.roundoff[row] else 0.0) or self._excuse_mismatch(row):
            return None
        what = self._describe(row, 0.0)
        if is_unproduced and slot.layout.requires_grad and not is_first:
            return Candidate(record, Cause.WEIGHTS, f"different weights: {what}", row)
        if is_unproduced and not (target.producer[: row + 1] != NONE).any():
            reason = f"different input data: {what}, and no recorded op produced it"
            return Candidate(record, Cause.INPUT_DATA, reason, row)
        return Candidate(record, Cause.COMPUTATION, f"{what}; the op that made it has no usable record", row)

    def _excuse_mismatch(self, row: int) -> bool:
        """Whether other shapes, indices or NaNs are no fault. Those that follow a near tie are noted as a flip.

        An overflow is excused if it leaves no trace in the rows after it.
        """
        d = self._expect.distances
        if not d.same_shape[row] or not d.roundoff[row]:
            if self._has_chosen or self._level[row]:
                self.has_flipped = True
            return self.has_flipped
        if math.isfinite(self._shift[row]):
            return False
        after = self._shift[row : row + _RECENT]
        limit = MARGIN * UNSEEN_GAIN * (self._level[row] + self._floor[row])
        is_over = len(after) == _RECENT and not np.isinf(after[_RECENT // 2 :]).any()
        return bool(is_over and not (after[np.isfinite(after)] > limit).any())

    def _describe(self, row: int, expected: float) -> str:
        target, d = self._target, self._expect.distances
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
        target, d = self._target, self._expect.distances
        if not (target.trace.has_checksums and d.golden.trace.has_checksums):
            return ""
        first = int(target.owner[(~d.same_bits & ~np.isnan(d.error)).argmax()])
        return f"; checksums first differ in {target.trace.name(first)}" if first < record else ""
