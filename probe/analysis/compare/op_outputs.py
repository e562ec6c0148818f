"""Asks whether an op's output is further off than its inputs and its dtypes explain, and if so, why."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from probe import dtypes
from probe.analysis import tolerances, wording
from probe.analysis.compare import choices
from probe.analysis.compare.distances import difference
from probe.analysis.compare.expected import SCREEN, Expectations
from probe.analysis.compare.flips import Flips
from probe.analysis.compare.state import Candidate, Flip, Upstream
from probe.analysis.dataflow import MODULE, Slot
from probe.analysis.result import Cause
from probe.records import Array, Flag
from probe.store.schema import NONE

_MEASURED_SIZE = 256  # below this, the baseline's error in a tensor is too much a matter of luck
_ARGUMENT_MARGIN = 2.0  # an argument that is known to differ needs room only for the two sketch estimates
_MOST_TIES = 0.4  # a scale of 1/2 makes a tie of every second integer, and half of those differ; plus a sketch's error
_OTHER_DRAW = 0.05  # a relative error below this is not another dropout mask

_CHANGE_NO_VALUE = ("inplace", "non_blocking", "copy", "requires_grad", "foreach", "_stacklevel")

Differences = dict[str, tuple[Any, Any]]  # arguments, with their values in the target and the golden


class OpOutputs:
    """Examines the outputs of the ops that both runs have."""

    def __init__(self, expect: Expectations, baseline: Array | None, flips: Flips) -> None:
        self._expect, self._baseline, self._flips = expect, baseline, flips
        self._target, self._distances = expect.target, expect.distances
        self._given: dict[int, tuple[list[Slot], Differences] | None] = {}  # for the latest record
        self.allowed = np.full(len(self._target.owner), np.nan)  # for the rows put to a rule, the relative limit
        is_scalar = (self._target.size == 1) & np.isfinite(self._distances.relative)
        # What may have reached an argument through `.item()`, up to each row.
        self._scalar_error = np.append([0.0], np.maximum.accumulate(np.where(is_scalar, self._distances.relative, 0.0)))

    def rows_to_examine(self) -> Array:
        """The output rows that are worth a closer look."""
        target, expect, d = self._target, self._expect, self._distances
        owner = target.owner
        judged = np.append(target.records["kind"] <= MODULE, False) & ~expect.is_transparent
        judged[:-1] &= ~target.flagged(Flag.NO_INPUTS)
        stepped = (d.roundoff == 0) | np.append(target.where_op(_is_stepped), False)[owner]
        limit = np.where(stepped, 0.0, expect.passing_errors())
        return np.flatnonzero(target.is_output & judged[owner] & (d.relative > limit))

    def examine(self, row: int, upstream: Upstream) -> Candidate | Flip | None:
        target, expect, d = self._target, self._expect, self._distances
        record, output = int(target.owner[row]), target.slot(row)
        if not (d.roundoff[row] or upstream.after_fault) and (wrong := choices.wrong_choice(expect, row)):
            return wrong
        if record not in self._given:
            self._given = {record: self._given_to(record)}
        if (given := self._given[record]) is None:
            return None
        inputs, arguments = given
        if (effect := self._effect_of_flip(row, inputs, arguments)) is not None:
            return effect
        if math.isinf(d.error[row]):
            return self._examine_mismatch(row, inputs, arguments)
        is_stepped = not d.roundoff[row] or _is_stepped(target.op(record))
        if is_stepped and (found := self._examine_choice(output, inputs, arguments, upstream)):
            return found
        expected = expect.expected_error(record, output) if d.roundoff[row] else 0.0
        expected += 2 * self._inherited_from_python(row, arguments) * d.norm[row]
        excess = d.error[row] / expected if expected else math.inf
        margin = self._margin(row, inputs, expected / d.norm[row], upstream.after_fault)
        is_beyond, self.allowed[row] = excess > margin, margin * expected / d.norm[row]
        if not is_beyond and not upstream.after_fault and self._shows_other_arguments(row, arguments, excess):
            is_beyond, excess = True, math.inf
        if not is_beyond or self._fills_a_mask(row, arguments):
            return None
        candidate = self._candidate(row, arguments, self._measurement(row, excess, has_inputs=bool(inputs)))
        evidence = {"input_error": float(expect.input_error[record]), "expected_error": float(expected / d.norm[row])}
        return replace(candidate, evidence=evidence)

    def _effect_of_flip(self, row: int, inputs: list[Slot], arguments: Differences) -> Flip | None:
        """If a flip has reached the op through Python, or has moved a mask, which no norm shows."""
        target, flips, record = self._target, self._flips, int(self._target.owner[row])
        is_data = "data_source" in target.traits(record)
        if is_data and not flips.is_in_flipped_call(record):
            return flips.explain_data(row)
        rows = [slot.row for slot in inputs if self._distances.error[slot.row] > 0] if flips.reached[record] else []
        has_moved_mask = target.summaries["inf_count"][target.summary_index[rows]].any()
        if is_data or has_moved_mask or (arguments and flips.explains_arguments(row, arguments)):
            return Flip(is_reported=False, is_choice=False)
        return None

    def _shows_other_arguments(self, row: int, arguments: Differences, excess: float) -> bool:
        """Whether the op is given other values, and its output is further off than its inputs and its rounding."""
        expect, record = self._expect, int(self._target.owner[row])
        if not _other_values(arguments) or self._inherited_from_python(row, arguments):
            return False
        if all(_may_mean_the_same(*pair) for pair in _other_values(arguments).values()) and excess < SCREEN:
            return False
        return bool(self._distances.relative[row] > _ARGUMENT_MARGIN * (expect.input_error[record] + expect.floor[row]))

    def notes_on_arguments(self, suspects: set[int]) -> list[str]:
        """Notes on the ops that are given other arguments, and are no suspects."""
        target, golden, partners = self._target, self._expect.golden, self._expect.golden_of[:-1]
        is_call = target.is_leaf_op & ~target.is_backward[:-1] & (partners != NONE) & ~self._flips.reached[:-1]
        is_call &= ~np.append(target.optimizer_steps, False)[target.parent[:-1]]
        is_call &= ~target.ops_with("data_source", "view")
        records = np.flatnonzero(is_call)
        forms = target.records["inputs"][records].astype(np.int64) << 32 | golden.records["inputs"][partners[records]]
        notes: dict[str, str] = {}
        for record in np.sort(records[np.unique(forms, return_index=True)[1]]).tolist():
            differing = self._expect.differing_arguments(record)
            values = _other_values(differing)
            if self._expect.output_error[record] and not target.traits(record) & {"cast", "index"}:
                values |= {name: pair for name, pair in differing.items() if None in pair}  # it may be a default
            is_inherited = self._inherited_from_python(int(target.records["first_output"][record]), values)
            fills_a_mask = any(map(dtypes.has_mask_argument, values.values()))
            if values and not (is_inherited or fills_a_mask or record in suspects):
                note = f"{target.trace.name(record)} has {wording.differing_arguments(values)}"
                notes.setdefault(target.op(record), note)
        return list(notes.values())

    def _given_to(self, record: int) -> tuple[list[Slot], Differences] | None:
        """A record's inputs and differing arguments. None if anything may follow from them."""
        target, expect = self._target, self._expect
        inputs = expect.forward_inputs(record) + (target.inputs(record) if target.is_backward[record] else [])
        if any(expect.is_discontinuous(slot.row) for slot in inputs) or self._has_unknown_inputs(record):
            return None
        return inputs, expect.differing_arguments(record)

    def unless_ties(self, candidate: Candidate) -> Candidate | Flip:
        """Without a replay, a quantising op's exact ties cannot be told from a fault that is as small."""
        target, d, record, row = self._target, self._distances, candidate.record, candidate.row
        if "quantises" not in target.traits(record) or candidate.evidence.get("method") == "replay":
            return candidate
        if list(candidate.ops) != [record] or target.owner[row] != record or target.slot(row).layout.dtype != "int8":
            return candidate
        if d.error[row] ** 2 > _MOST_TIES * target.size[row]:  # each tie moves one element by 1
            return candidate
        doubt = f"only a replay (--task tensor) can tell whether {target.trace.name(record)} differs just in its ties"
        return Flip(is_reported=False, doubt=doubt)

    def _measurement(self, row: int, excess: float, *, has_inputs: bool) -> str:
        record = int(self._target.owner[row])
        incoming, dtype = self._expect.input_error[record], self._expect.dtype(record)
        text = f"{wording.tensor_name(self._target, row)} {difference(self._distances, row)}"
        if math.isfinite(excess):
            is_noisy = incoming > 8 * self._expect.floor[row]
            causes = f"that and {dtype} rounding explain" if is_noisy else f"{dtype} rounding explains"
            text += f", {wording.times(excess)} what {causes}"
        if not incoming:
            return f"inputs agree bit for bit; {text}" if has_inputs else text
        return f"inputs {'agree' if incoming < 0.05 else 'differ'} ({incoming:.0e}); {text}"

    def _margin(self, row: int, inputs: list[Slot], expected: float, after_fault: bool) -> float:
        """How many times the `expected` relative error a row may have."""
        margin = tolerances.MARGIN_AFTER_FAULT if after_fault else tolerances.MARGIN
        is_far_off = self._distances.relative[row] > tolerances.SCALING_MARGIN * expected
        if not after_fault and is_far_off and self._is_scaled(row, inputs):
            margin = tolerances.SCALING_MARGIN
        if self._baseline is None or after_fault or not self._baseline[row] > 0:
            return margin
        relative, baseline = self._distances.relative, self._baseline
        inherited = max([1.0, *(relative[s.row] / baseline[s.row] for s in inputs if baseline[s.row] > 0)])
        by_baseline = tolerances.BASELINE_MARGIN * inherited * baseline[row]
        if not expected:  # the excess is infinite then
            return margin if relative[row] > by_baseline else math.inf
        return float(max(by_baseline / expected, SCREEN if self._target.size[row] >= _MEASURED_SIZE else margin))

    def _is_scaled(self, row: int, inputs: list[Slot]) -> bool:
        """Whether the error is nearly all a change of size that the inputs lack. Rounding points every which way,
        so over many elements it leaves the norm alone."""
        d, summary = self._distances, self._target.summary(row)
        assert summary is not None
        elements_that_count = (d.norm[row] / max(summary["max"], -summary["min"])) ** 2
        stretch = abs(d.stretch[row])
        is_new = sum(abs(d.stretch[slot.row]) for slot in inputs if self._expect.is_compared(slot.row)) < stretch / 8
        is_narrow = dtypes.is_narrow(d.roundoff[row])  # in float32, a reduction's rounding scales all alike
        return bool(is_narrow and elements_that_count >= 64 and stretch > 0.75 * d.relative[row] and is_new)

    def _examine_mismatch(self, row: int, inputs: list[Slot], arguments: Differences) -> Candidate | Flip | None:
        """The output has another shape, or another number of NaN, Inf or mask values."""
        target, golden, d = self._target, self._expect.golden, self._distances
        record = int(target.owner[row])
        measurement = self._measurement(row, math.inf, has_inputs=bool(inputs))
        if not d.same_shape[row]:
            if self._expect.input_error[record] and not arguments and "counts_values" in target.traits(record):
                return Flip(is_reported=True)
            return self._candidate(row, arguments, measurement)
        ours, theirs = target.summary(row), golden.summary(int(d.partner[row]))
        assert ours is not None and theirs is not None
        given = [s for slot in inputs for s in (target.summary(slot.row), golden.summary(int(d.partner[slot.row])))]
        is_mask = any(map(dtypes.looks_masked, given)) or self._fills_a_mask(row, arguments)
        if is_mask and dtypes.may_differ_only_in_fill(ours, theirs):
            return None  # a mask's fill is infinite in one dtype and finite in another
        candidate = self._candidate(row, arguments, measurement)
        if candidate.cause is Cause.COMPUTATION and (not is_mask or ours["nan_count"] != theirs["nan_count"]):
            return replace(candidate, cause=Cause.OVERFLOW)
        return candidate

    def _candidate(self, row: int, arguments: Differences, measurement: str) -> Candidate:
        record = int(self._target.owner[row])
        if "data_source" in self._target.traits(record):
            return Candidate(record, Cause.INPUT_DATA, f"different input data: {measurement}", row)
        if arguments:
            return Candidate(record, Cause.ARGUMENT, f"{wording.differing_arguments(arguments)}; {measurement}", row)
        if self._is_random(record) and self._distances.relative[row] > _OTHER_DRAW:
            return Candidate(record, Cause.RANDOM_NUMBERS, wording.different_random_numbers(measurement), row)
        return Candidate(record, Cause.COMPUTATION, measurement, row, [record])

    def _is_random(self, record: int) -> bool:
        return self._target.is_random(record) or self._expect.golden.is_random(int(self._expect.golden_of[record]))

    def _draws_alike(self, record: int) -> bool:
        """Whether an op draws no random numbers, or the same in both runs, so that only its inputs move its choice."""
        if not self._is_random(record):
            return True
        ours, theirs = (flow.trace.reader.settings[0].get("seed") for flow in (self._target, self._expect.golden))
        calls = (self._target, record), (self._expect.golden, int(self._expect.golden_of[record]))
        devices = {flow.outputs(at)[0].layout.device.partition(":")[0] for flow, at in calls}
        return ours is not None and ours == theirs and len(devices) == 1

    def _examine_choice(
        self, output: Slot, inputs: list[Slot], arguments: Differences, upstream: Upstream
    ) -> Candidate | Flip | None:
        """For a result that jumps. None if near ties do not explain it."""
        floats = [slot for slot in inputs if self._distances.roundoff[slot.row]]
        inherited = self._inherited_from_python(output.row, arguments)
        if not floats or (arguments and not inherited) or not self._draws_alike(int(self._target.owner[output.row])):
            return None
        is_noisy = upstream.has_flipped or upstream.after_fault
        found = choices.as_flip(self._expect, output, floats, inherited, has_flipped=is_noisy)
        return found._replace(is_reported=not upstream.after_fault) if isinstance(found, Flip) else found

    def _has_unknown_inputs(self, record: int) -> bool:
        """Whether either run failed to read an input, which may then differ in any way."""
        d, rows = self._distances, [slot.row for slot in self._target.all_inputs(record)]
        return bool((np.isnan(d.error[rows]) & (d.partner[rows] != NONE) & ~d.is_ignored[rows]).any())

    def _inherited_from_python(self, row: int, arguments: Differences) -> float:
        """The relative error that an earlier scalar result may have passed on through `.item()`."""
        if not arguments or not all(type(value) is float for pair in arguments.values() for value in pair):
            return 0.0
        gap = max(abs(a - b) / max(abs(a), abs(b)) for a, b in arguments.values())
        return float(gap) if gap <= tolerances.MARGIN * self._scalar_error[row] else 0.0

    def _fills_a_mask(self, row: int, arguments: Differences) -> bool:
        """Whether both runs fill a mask, with other values or dtypes. The softmax after it shows if that mattered."""
        sides = self._expect.arguments(int(self._target.owner[row]))
        both_fill = all(dtypes.has_mask_argument(side.values()) for side in sides)
        return both_fill and (bool(arguments) or not self._distances.same_dtype[row])


def _other_values(arguments: Differences) -> Differences:
    """Those that can change a result. Floats must differ by more than a rounding."""
    return {
        name: pair
        for name, pair in arguments.items()
        if name not in _CHANGE_NO_VALUE and None not in pair and not _are_close(*pair)
    }


def _may_mean_the_same(ours: Any, theirs: Any) -> bool:
    """As an axis that is counted from the other end, a switch in place of a mask, or 1 in place of (1, 1) do."""
    kinds = {type(ours), type(theirs)}
    if kinds == {int}:
        return bool((ours < 0) != (theirs < 0))
    return kinds not in ({float}, {float, int}, {str})


def _are_close(ours: Any, theirs: Any) -> bool:
    return {type(ours), type(theirs)} in ({float}, {float, int}) and math.isclose(ours, theirs, rel_tol=1e-6)


def _is_stepped(op: str) -> bool:
    return tolerances.rule_for(op).jumps
