"""Is an op's output further off than its inputs and its dtypes explain, and if so, why?"""

import math
from typing import Any

import numpy as np

from probe import op_facts
from probe.analysis import masks, tolerances
from probe.analysis.cases import Cases, running_maximum
from probe.analysis.dataflow import MODULE, Slot
from probe.analysis.findings import Cause
from probe.analysis.leads import History, Lead, times
from probe.records import Array, Flag
from probe.store.schema import NONE

_SCREEN = 1.2  # no rule expects less than the inputs' error, so whatever is under this needs no closer look
_MEASURED_SIZE = 256  # below this, the baseline's error in a tensor is too much a matter of luck


class Computations:
    def __init__(self, cases: Cases, history: History, baseline: Array | None) -> None:
        """`baseline` is, for each row, the relative error that a healthy run has there."""
        self._cases, self._history, self._baseline = cases, history, baseline
        self._target, self._distances = cases.target, cases.distances
        self.flips: list[int] = []
        scalars = np.where(self._target.size == 1, self._distances.relative, 0.0)
        self._scalar_error = running_maximum(scalars)  # what may have reached an argument through `.item()`

    def candidates(self) -> Array:
        """The output rows that are worth a closer look."""
        target, cases, d = self._target, self._cases, self._distances
        owner = target.owner
        judged = np.append(target.records["kind"] <= MODULE, False) & ~cases.is_transparent
        judged[:-1] &= ~target.flagged(Flag.NO_INPUTS)
        margin = _SCREEN if self._baseline is not None else tolerances.MARGIN * 0.6
        stepped = (d.roundoff == 0) | np.append(self._is_stepped(), False)[owner]
        limit = np.where(stepped, 0.0, margin * (cases.input_error[owner] + cases.floor))
        return np.flatnonzero(target.is_output & judged[owner] & (d.relative > limit))

    def examine(self, row: int, *, after_fault: bool) -> Lead | None:
        target, cases, d = self._target, self._cases, self._distances
        record, output = int(target.owner[row]), target.slot(row)
        inputs = cases.forward_inputs(record) + (target.inputs(record) if target.is_backward[record] else [])
        if any(math.isinf(d.error[s.row]) or (d.error[s.row] > 0 and not d.roundoff[s.row]) for s in inputs):
            return None  # other indices, shapes or NaNs came in, so anything may come out
        if self._has_unknown_inputs(record):
            return None
        arguments = cases.differing_arguments(record)
        if arguments and (self._history.flipped or self.flips):
            return None  # a flipped choice may have reached it through Python
        if math.isinf(d.error[row]):
            return self._examine_mismatch(record, output, inputs, arguments)
        is_stepped = not d.roundoff[row] or tolerances.rule_name(target.op(record)) == "stepped"
        if is_stepped and not self._is_random(record) and self._is_flip(record, output, inputs, arguments):
            self.flips += [] if after_fault else [record]
            return None
        expected = cases.expected_error(record, output) if d.roundoff[row] else 0.0
        expected += 2 * self._inherited_by_argument(row, arguments) * d.norm[row]
        excess = d.error[row] / expected if expected else math.inf
        if not self._exceeds(row, inputs, excess, after_fault) or self._fills_a_mask(record, arguments):
            return None
        cause, why = self._explain(record, d.relative[row], arguments)
        incoming = float(cases.input_error[record])
        agreement = (
            "inputs agree bit for bit"
            if not incoming
            else f"inputs {'agree' if incoming < 0.1 else 'differ'} ({incoming:.0e})"
        )
        allowance = f", {times(excess)} what {cases.dtype(record)} rounding explains" if math.isfinite(excess) else ""
        if incoming > 8 * cases.floor[row] and math.isfinite(excess):
            allowance = f", {times(excess)} what that and {cases.dtype(record)} rounding explain"
        reason = f"{why}{agreement if inputs else 'it has no tensor input'}; {self._name(output)} differs by {d.relative[row]:.0e}{allowance}"
        evidence = {"input_error": incoming, "expected_error": float(expected / d.norm[row])}
        return Lead(record, cause, reason, row, float(excess), [record] if cause is Cause.COMPUTATION else [], evidence)

    def _exceeds(self, row: int, inputs: list[Slot], excess: float, after_fault: bool) -> bool:
        margin = tolerances.MARGIN_AFTER_FAULT if after_fault else tolerances.MARGIN
        if self._baseline is None or after_fault or not self._baseline[row] > 0:
            return excess > margin
        relative, baseline = self._distances.relative, self._baseline
        inherited = max([1.0, *(relative[s.row] / baseline[s.row] for s in inputs if baseline[s.row] > 0)])
        beyond_baseline = relative[row] / baseline[row] > tolerances.BASELINE_MARGIN * inherited
        return bool(beyond_baseline and excess > (_SCREEN if self._target.size[row] >= _MEASURED_SIZE else margin))

    def _examine_mismatch(
        self, record: int, output: Slot, inputs: list[Slot], arguments: dict[str, Any]
    ) -> Lead | None:
        target, golden, partner = self._target, self._cases.golden, int(self._distances.partner[output.row])
        ours, theirs = target.summary(output.row), golden.summary(partner)
        assert ours is not None and theirs is not None
        cause, why = self._explain(record, math.inf, arguments)
        if not self._distances.same_shape[output.row]:
            if self._cases.input_error[record] and not arguments:
                self.flips.append(record)  # as `unique` and `nonzero` count values on either side of a tie
                return None
            shapes = f"{list(output.layout.shape)}, and in the golden {list(golden.slot(partner).layout.shape)}"
            return Lead(record, cause, f"{why}{self._name(output)} has the shape {shapes}", output.row)
        summaries = [
            flow.summary(at) for s in inputs for flow, at in ((target, s.row), (golden, self._distances.partner[s.row]))
        ]
        is_mask = any(map(masks.looks_masked, summaries)) or self._fills_a_mask(record, arguments)
        if is_mask and ours["nan_count"] == theirs["nan_count"]:
            return None  # a mask's fill is infinite in one dtype and finite in another
        counts = [
            f"{s['nan_count']:,} NaN, {s['inf_count']:,} Inf and {s['extreme_count']:,} values near the limit"
            for s in (ours, theirs)
        ]
        reason = f"{why}{self._name(output)} has {counts[0]}; the golden has {counts[1]}"
        return Lead(record, Cause.OVERFLOW if cause is Cause.COMPUTATION else cause, reason, output.row)

    def _explain(self, record: int, relative: float, arguments: dict[str, tuple[Any, Any]]) -> tuple[Cause, str]:
        if "data_source" in self._target.traits(record):
            return Cause.INPUT_DATA, "different input data: "
        if arguments:
            shown = [
                f"{name if not name.isdigit() else f'argument {name}'} is {_shown(a)}, and in the golden {_shown(b)}"
                for name, (a, b) in arguments.items()
            ]
            return Cause.ARGUMENT, f"a different argument: {'; '.join(shown[:3])}; "
        if self._is_random(record) and relative > 0.05 and not self._target.is_backward[record]:
            return (
                Cause.RANDOM_NUMBERS,
                "different random numbers (call seed_all in both runs, with rm_dropout=True across devices): ",
            )
        return Cause.COMPUTATION, ""

    def _is_random(self, record: int) -> bool:
        return any(
            op_facts.draws_random_numbers(flow.op(at), flow.arguments(at), flow.trace.header.get("settings", {}))
            for flow, at in ((self._target, record), (self._cases.golden, int(self._cases.golden_of[record])))
        )

    def _is_flip(self, record: int, output: Slot, inputs: list[Slot], arguments: dict[str, Any]) -> bool:
        """Whether near ties explain how many elements of a discrete result changed."""
        d, size = self._distances, output.layout.size
        floats = [s for s in inputs if d.roundoff[s.row]]
        if not floats or (arguments and not self._inherited_by_argument(output.row, arguments)):
            return False
        values = [s.row for s in self._target.outputs(record) if d.roundoff[s.row] and s.row != output.row]
        if values:  # `topk` and `sort` show by their values that they chose equal elements
            return bool(
                all(
                    d.relative[row] <= tolerances.MARGIN * (self._cases.input_error[record] + self._cases.floor[row])
                    for row in values
                )
            )
        moved = max(d.relative[s.row] + self._cases.floor[s.row] * (not d.same_bits[s.row]) for s in floats)
        changed = d.error[output.row] ** 2 / size if output.layout.dtype == "bool" else d.relative[output.row] ** 2 / 2
        rivals = (
            max(floats[0].layout.shape, default=1)
            if output.layout.dtype == "int64" and floats[0].layout.size == size
            else 1
        )
        return bool((moved or arguments) and changed <= 8 / size + 1000 * moved * rivals)

    def _is_stepped(self) -> Array:
        ops, inverse = np.unique(self._target.records["op"], return_inverse=True)
        stepped: Array = np.array(
            [tolerances.rule_name(self._target.trace.string(op)) == "stepped" for op in ops.tolist()], bool
        )[inverse]
        return stepped

    def _has_unknown_inputs(self, record: int) -> bool:
        """An input that either run failed to read may differ in any way."""
        d, target, forward = self._distances, self._target, int(self._target.forward[record])
        slots = [slot for at in {record, forward} - {NONE} for slot in target.inputs(at)]
        return any(
            not self._cases.is_compared(s.row) and d.partner[s.row] != NONE and not d.is_ignored[s.row] for s in slots
        )

    def _inherited_by_argument(self, row: int, arguments: dict[str, tuple[Any, Any]]) -> float:
        """The relative difference of the arguments, if it is no more than that of an earlier scalar result."""
        if not arguments or not all(type(value) is float for pair in arguments.values() for value in pair):
            return 0.0
        gap = max(abs(a - b) / max(abs(a), abs(b)) for a, b in arguments.values())
        return float(gap) if gap <= tolerances.MARGIN * self._scalar_error[row] else 0.0

    def _fills_a_mask(self, record: int, arguments: dict[str, Any]) -> bool:
        """Whatever the fill, the softmax after it shows whether that mattered."""
        return all(map(masks.has_mask_argument, (side.values() for side in self._cases.arguments(record)))) and (
            bool(arguments) or not self._distances.same_dtype[self._target.records["first_output"][record]]
        )

    def _name(self, output: Slot) -> str:
        record = int(self._target.owner[output.row])
        if self._target.is_backward[record]:
            return f"the gradient of input {output.name}"
        return "output" if len(self._target.outputs(record)) == 1 else f"output {output.name}"


def _shown(value: Any) -> str:
    return "not given" if value is None else f"{value!r:.60}"
