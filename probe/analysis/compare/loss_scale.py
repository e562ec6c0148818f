"""Divides the loss scale out of two runs, so that their gradients are compared in the same units.

The records of a scaled backward pass carry the scale once, and so do the gradients that go into unscaling. Other ops
meet scaled gradients too: those of a custom backward, a hook, a fused optimizer, or a program that logs a norm. What
they do with them is not known, so each of their tensors gets the power of the scale that fits its partner best.
"""

import functools
from dataclasses import replace

import numpy as np

from probe import op_facts
from probe.analysis.compare.align import Alignment, SetAside, TensorPairs
from probe.analysis.dataflow import MODULE, Dataflow, Slot
from probe.dtypes import FORMATS
from probe.records import Array, Flag
from probe.store.scaling import Stage, read_marks
from probe.store.schema import NONE

_POWERS = (0, 1, 2)  # anything else, a gradient, a sum of squared gradients


class Scaling:
    """What the scaler of one run did in one step. Arrays end in a spare element, as those of `Dataflow` do."""

    def __init__(self, flow: Dataflow) -> None:
        self.flow, self.marks = flow, read_marks(flow.trace.reader)
        self._mark_of = np.searchsorted([mark.record for mark in self.marks], np.arange(len(flow.parent)), "right") - 1
        self._mark_of[NONE] = NONE
        self._scale = np.array([*(mark.scale for mark in self.marks), 1.0])[self._mark_of]

    @property
    def scales(self) -> list[float]:
        return list(dict.fromkeys(mark.scale for mark in self.marks))

    @property
    def was_skipped(self) -> bool:
        return any(mark.stage is Stage.SKIPPED for mark in self.marks)

    @functools.cached_property
    def own_records(self) -> Array:
        """The ops of the scaler itself."""
        return self._during(Stage.UNSCALING, Stage.CHECKING)

    @functools.cached_property
    def own_gradients(self) -> Array:
        """The rows of the scaler's ops that hold gradients: the list that the unscaling kernel takes and changes."""
        flow = self.flow
        listed = flow.per_row(lambda slot, _: slot.removeprefix("mutated.").startswith("0.")) > 0
        found: Array = (np.append(flow.where_op(op_facts.is_foreach), False) & self.own_records)[flow.owner] & listed
        return found

    @functools.cached_property
    def known(self) -> Array:
        """For each row, the scale that it is sure to carry."""
        flow = self.flow
        in_pass = (self._during(Stage.BACKWARD) & flow.is_backward & ~self._may_be_scaled)[flow.owner]
        not_yet_divided = self.own_gradients & (~flow.is_output | self._during(Stage.CHECKING)[flow.owner])
        return np.where(in_pass | not_yet_divided, self._scale[flow.owner], 1.0)

    @functools.cached_property
    def possible(self) -> Array:
        """For each other row, the scale of which it may carry a power."""
        return np.asarray(np.where(self._may_be_scaled, self._scale, 1.0)[self.flow.owner])

    @functools.cached_property
    def _may_be_scaled(self) -> Array:
        flow = self.flow
        is_outermost = np.append((flow.records["parent"] == NONE) & (flow.records["kind"] != MODULE), False)
        is_outermost &= ~np.append(flow.optimizer_steps, False)
        is_recomputed = np.append(flow.flagged(Flag.RECOMPUTED), False)
        calls = self._during(Stage.BACKWARD, Stage.SCALED) & flow.in_backward & ~is_recomputed  # DDP ends late
        calls |= (self._during(Stage.SCALED) & is_outermost) | self._during(Stage.FUSED)
        return np.asarray(calls[flow.forward])  # with their backward records, as in a gradient penalty

    def _during(self, *stages: Stage) -> Array:
        return np.array([*(mark.stage in stages for mark in self.marks), False])[self._mark_of]


def divided_out(pairs: TensorPairs) -> TensorPairs:
    """The same pairs with both runs rescaled, unless their scales are the same."""
    ours, theirs, partner = Scaling(pairs.target), Scaling(pairs.golden), pairs.partner
    if not ours.marks and not theirs.marks:
        return pairs
    paired = partner != NONE
    target = _bypassing_unscaling(ours, paired)
    golden = _bypassing_unscaling(theirs, np.isin(np.arange(len(pairs.golden.owner)), partner[paired]))
    if ours.scales == theirs.scales and len(ours.scales) == 1:
        return replace(pairs, target=target, golden=golden)
    our_powers, their_powers = np.zeros(len(target.owner)), np.zeros(len(golden.owner))
    rows = np.flatnonzero(paired & ((ours.possible != 1) | (theirs.possible[partner] != 1)))
    our_powers[rows] = their_powers[partner[rows]] = _best_powers(ours, theirs, rows, partner[rows])
    target = target.divided_by(ours.known * ours.possible**our_powers)
    golden = golden.divided_by(theirs.known * theirs.possible**their_powers)
    incomparable = paired & (_depends_on_scale(ours, target) | _depends_on_scale(theirs, golden)[partner])
    return replace(pairs, target=target, golden=golden, is_ignored=pairs.is_ignored | incomparable)


def against_underflow(target: Dataflow, golden: Dataflow, partner: Array) -> Array:
    """For each row of the target, how many times smaller a number may be before it underflows in either run."""
    runs = ((target, target.scale), (golden, golden.scale[partner]))
    in_float16 = [scale for flow, scale in runs if flow.uses_float16]
    return np.asarray(np.min(in_float16 or [scale for _, scale in runs], axis=0))


def _best_powers(ours: Scaling, theirs: Scaling, rows: Array, partners: Array) -> Array:
    def norms(run: Scaling, at: Array) -> Array:
        scales = run.known[at] * run.possible[at] ** np.array(_POWERS)[:, None]
        return np.asarray(np.log((run.flow.statistic("sketched_norm")[at] + 1e-300) / scales))

    misfit = np.abs(norms(ours, rows) - norms(theirs, partners))
    # Under equal scales all powers fit alike, and rounding must not choose among them.
    return np.asarray(np.array(_POWERS)[(misfit + 1e-9 * np.array(_POWERS)[:, None]).argmin(axis=0)])


def _depends_on_scale(run: Scaling, flow: Dataflow) -> Array:
    """The scaler's own numbers, and gradients that the scale made so large that their sketches leave them out."""
    is_bookkeeping = run.own_records[flow.owner] & ~run.own_gradients
    is_finite = flow.statistic("nan_count") + flow.statistic("inf_count") == 0
    return np.asarray(is_bookkeeping | ((flow.scale != 1) & (flow.statistic("extreme_count") > 0) & is_finite))


def _bypassing_unscaling(run: Scaling, paired: Array) -> Dataflow:
    """Takes unscaling ops that have no partner out of the graph, so that gradients have the same producers in both."""
    flow, made = run.flow, np.flatnonzero(run.own_gradients & run.flow.is_output & ~paired)
    given = []
    for record in np.unique(flow.owner[made]).tolist():
        inputs = {f"mutated.{slot.name}": slot.row for slot in flow.inputs(record)}
        given += [inputs.get(slot.name, NONE) for slot in flow.outputs(record) if run.own_gradients[slot.row]]
    return flow.bypassing(made, np.array(given)) if len(given) == len(made) > 0 else flow


# ---- overflows that the loss scale explains ----

_HIDDEN_GROWTH = 8  # how much larger than any of its gradients the partial results inside an op may be


def without_overflows(records: Alignment) -> Alignment:
    """Unpairs the records from an overflow of the scaled gradients to the end of the step.

    That is how a scaler finds its scale, so it is no fault, as long as the scale is large enough to explain it.
    """
    target, golden, golden_of = records.target, records.golden, records.golden_of.copy()
    ours, theirs = Scaling(target), Scaling(golden)
    if not ours.marks and not theirs.marks:
        return records
    paired, target_of, first = np.flatnonzero(golden_of != NONE), np.full(len(golden.parent), NONE), None
    target_of[golden_of[paired]] = paired
    our_row, their_row = _explained_overflow(ours, theirs, golden_of), _explained_overflow(theirs, ours, target_of)
    if NONE in (our_row, their_row) or target.digests[our_row] != golden.digests[their_row]:
        if our_row != NONE:
            first = int(target.owner[our_row])
            golden_of[first:] = NONE
        if their_row != NONE:
            golden_of[golden_of >= golden.owner[their_row]] = NONE
    count = int((golden_of[paired] == NONE).sum())

    skipped, overflowed, notes, doubts = [], [], [], []
    for name, run, row, other in (("target", ours, our_row, golden), ("golden", theirs, their_row, target)):
        if row != NONE:
            overflowed.append(name)
            where, scale = run.flow.trace.name(run.flow.owner[row]), run.known[row]
            notes.append(f"the {name}'s loss scale of {scale:.9g} is too large, so {where} overflows")
        if run.was_skipped:
            skipped.append(name)
            count += int(np.append(other.optimizer_steps, False)[other.parent].sum())
    if len(alone := skipped or overflowed) == 1:
        did = "skipped" if skipped else "overflowed in"
        doubts.append(f"only the {alone[0]} {did} step {target.trace.step}, so the runs part there")
        advice = "start both from a loss scale that is low enough" if overflowed else "try `msprobe overflow_check`"
        notes.append(f"only the {alone[0]} {did} this step, so the weights differ from here on; {advice}")
    return replace(records, golden_of=golden_of, set_aside=SetAside(count, first, notes, doubts))


def _explained_overflow(run: Scaling, other: Scaling, partners: Array) -> int:
    """The run's first scaled gradient that overflows, if its scale is reason enough."""
    flow = run.flow
    rows = np.flatnonzero((run.known > 1) & _overflows(flow))
    if not rows.size:
        return NONE
    row = int(rows[0])
    record = int(flow.owner[row])
    if run.own_records[record]:  # in a sum of gradients, in an earlier micro-batch or on another rank
        return row
    forward = [slot for at in {int(flow.forward[record])} - {NONE} for slot in (*flow.inputs(at), *flow.outputs(at))]
    if flow.statistic("nan_count")[[slot.row for slot in forward]].any():
        return NONE
    is_hidden = flow.kind(record) >= MODULE or not flow.is_output[row]  # the dtype that overflowed may be any
    slots = forward + flow.inputs(record) + flow.outputs(record)
    narrow = _has_float16(slots) or (is_hidden and flow.uses_float16)
    peak = max(_peak(run, record), _peak(other, int(partners[record])) if partners[record] != NONE else 0.0)
    limit = FORMATS["float16" if narrow else "float32"].largest
    return row if peak * run.known[row] * _HIDDEN_GROWTH >= limit else NONE


def _overflows(flow: Dataflow) -> Array:
    """The rows with NaN or Inf, or with float16's largest value, at which some NPUs saturate instead."""
    half, peaks = FORMATS["float16"], np.maximum(flow.statistic("max"), -flow.statistic("min"))
    saturates = (flow.roundoff == half.roundoff) & (peaks == half.largest)
    return np.asarray(saturates | (flow.statistic("nan_count") + flow.statistic("inf_count") > 0))


def _peak(run: Scaling, record: int) -> float:
    """The largest finite gradient of a record, unscaled."""
    flow = run.flow
    rows = [slot.row for slot in (*flow.inputs(record), *flow.outputs(record))]
    peaks = np.maximum(flow.statistic("max")[rows], -flow.statistic("min")[rows]) / run.known[rows]
    return float(np.nan_to_num(peaks).max(initial=0.0))


def _has_float16(slots: list[Slot]) -> bool:
    return any(slot.layout.value_dtype == "float16" for slot in slots)
