"""Judges a differing tensor that no recorded op produced: data, a weight, or the work of ops that went unseen."""

import bisect
import collections
import functools
import math
from collections.abc import Iterator

import numpy as np

from probe.analysis import wording
from probe.analysis.compare import compiled
from probe.analysis.compare.distances import difference
from probe.analysis.compare.expected import Expectations
from probe.analysis.compare.flips import Flips
from probe.analysis.compare.lost_precision import rounded_through
from probe.analysis.compare.state import Candidate, Flip, History, Upstream
from probe.analysis.dataflow import MODULE, OP, PARAMETER_GRAD
from probe.analysis.result import Cause
from probe.analysis.tolerances import MARGIN, UNRELATED, UNSEEN_GAIN
from probe.records import Array
from probe.store.schema import NONE

_UNRECORDED_DEPTH = 16  # how many roundings may have gone into an input of a dump that begins mid-model


class DataAndWeights:
    """Examines a tensor that no recorded op produced. Each distinct tensor is examined once."""

    def __init__(self, expect: Expectations, history: History, flips: Flips) -> None:
        self._expect, self._history, self._distances, self._flips = expect, history, expect.distances, flips
        self._target = target = expect.target
        self._first_backward = int(target.is_backward.argmax()) if target.is_backward.any() else len(target.records)
        self._records_ops = all((flow.records["kind"] == OP).any() for flow in (target, expect.golden))
        self._is_partial, self._misses_ops = target.trace.header.is_partial, target.trace.header.leaves_out_ops
        self._judged = set(history.differing.tolist())  # digests; those of the last step were judged there
        self.drift = 0.0  # of the weights, if they had been trained before they were first recorded
        self.round_trips: set[str] = set()  # the dtypes that a weight or data has been through in one run

    def examine(self, row: int, upstream: Upstream) -> Candidate | Flip | None:
        target, history = self._target, self._history
        digest, record = int(target.digests[row]), int(target.owner[row])
        if digest in self._judged or upstream.has_diverged:
            return None
        self._judged.add(digest)
        may_be_gradient = not target.in_backward[record] and self._may_be_gradient(row)
        is_gradient = bool(target.in_backward[record] or may_be_gradient)
        is_untouched = not is_gradient and target.origin[row] == NONE
        if self.is_gathered[row] or (is_untouched and self._is_weight(row)):
            return self._examine_weight(row)
        if upstream.after_fault and is_gradient:
            return None
        is_own_work = target.is_output[row] and target.kind(record) != PARAMETER_GRAD
        container = record if is_own_work else self._expect.paired_container(record)
        noise = max(history.noise, self._expect.noise_before(row, with_gradients=is_gradient))
        if is_untouched and (container == NONE or digest in self._passed_in):
            found = self._examine_data(row, noise)
            return found and (self._flips.explain_data(row) or found)
        if upstream.has_flipped:
            return None
        if may_be_gradient:
            return self._examine_accumulation(row, noise)
        return self._examine_unseen_work(row, container, noise)

    def _examine_accumulation(self, row: int, noise: float) -> Candidate | None:
        """`.grad` is a sum of gradients of its shape, so it may be as far off as they are together."""
        target, d = self._target, self._distances
        expected = self._summed_error(target.slot(row).layout.shape, row) + (noise + self._floor(row)) * d.norm[row]
        if d.error[row] <= MARGIN * expected or self._misses_ops:
            return None
        what = f"{wording.tensor_name(target, row)} {difference(d, row)}"
        return Candidate(int(target.owner[row]), Cause.CHANGED_TENSOR, f"{wording.NOT_FROM_BACKWARD}: {what}", row)

    def _summed_error(self, shape: tuple[int, ...], before: int) -> float:
        terms = bisect.bisect_left(self._gradients_by_shape[shape], before)
        return float(self._running_errors[shape][terms] + self._history.accumulated.get(shape, 0.0))

    @functools.cached_property
    def _running_errors(self) -> dict[tuple[int, ...], Array]:
        """By shape, for the first 0, 1, 2... gradients: the largest error in them, once for each backward pass."""
        target, running = self._target, {}
        for shape, rows in self._gradients_by_shape.items():
            passes = 1 + np.maximum.accumulate(target.records["count"][target.owner[rows]])
            largest = np.maximum.accumulate(np.nan_to_num(self._distances.error[rows]))
            running[shape] = np.append([0.0], passes * largest)
        return running

    def _examine_data(self, row: int, noise: float) -> Candidate | None:
        """Input data. It may have been made from earlier results through NumPy or Python, and then has their noise."""
        target, d = self._target, self._distances
        expected = min(max(self._floor(row), noise), UNRELATED / MARGIN) if d.roundoff[row] else 0.0
        if d.relative[row] <= MARGIN * expected or self._is_rounded(row):
            return None
        heading = "it went wrong before the recorded part" if self._is_partial else "different input data"
        what = f"{wording.tensor_name(target, row)} {difference(d, row)}"
        reason = f"{heading}: {what}, and no recorded op produced it"
        return Candidate(int(target.owner[row]), Cause.INPUT_DATA, reason, row)

    def _examine_unseen_work(self, row: int, container: int, noise: float) -> Candidate | Flip | None:
        """The result of ops that were not recorded. It may be some times further off than what came before."""
        target, d, record = self._target, self._distances, int(self._target.owner[row])
        if container != NONE:
            noise = max(noise, self._expect.error_entering(container, row))
            if compiled.has_taps(target):
                noise = max(noise, self._expect.error_of_calls_before(container, record))
        if noise and not (d.roundoff[row] and d.same_shape[row]):
            return Flip(is_reported=False)  # indices or counts, which an unseen near tie may have changed
        expected = UNSEEN_GAIN * (noise + self._floor(row))
        if target.in_backward[record]:  # the gradient of an unseen kink jumps
            expected += math.sqrt(noise)
        expected *= self._expect.bias_allowance(row)
        if d.relative[row] <= MARGIN * expected:
            return None
        what = f"{wording.tensor_name(target, row)} of {target.trace.name(record)} {difference(d, row)}"
        if target.origin[row] != NONE and self._records_ops:
            writer = int(target.owner[target.origin[row]])
            return Candidate(writer, Cause.COMPUTATION, f"it last wrote to the memory from which {what}", row, [writer])
        blamed = record if container == NONE or target.kind(record) == PARAMETER_GRAD else container
        before = f"far more than what came before ({noise:.0e})" if noise else "and nothing before it differs"
        reason = f"{what}, {before}; the ops that made it were not recorded"
        handed_on = self._expect.error_of_calls_before(container, record) if blamed == container else 0.0
        may_follow_calls = bool(d.relative[row] <= MARGIN * UNSEEN_GAIN * handed_on)
        return Candidate(blamed, Cause.COMPUTATION, reason, row, may_follow_calls=may_follow_calls)

    def _examine_weight(self, row: int) -> Candidate | None:
        """Weights must start equal, up to their dtypes. Training then lets them drift apart by rounding."""
        target, expect = self._target, self._expect
        relative, layout, typical = self._distances.relative[row], target.slot(row).layout, self._typical_drift
        is_parameter = layout.requires_grad or target.digests[row] in self._parameters
        # A buffer may have been computed on the device, or be no buffer but the result of an op that went unseen.
        expected = expect.floor[row]
        if not is_parameter:
            expected = 2 * expected + UNSEEN_GAIN * expect.noise_before(row)
        if relative <= MARGIN * expected or self._is_rounded(row):
            return None
        # Adam moves a vector whose gradient is all noise as far as any other, so only a matrix can stand out.
        is_matrix = is_parameter and len(layout.shape) > 1
        changer = self._only_run_that_changed(row) if is_matrix and not self._may_be_cut(row) else None
        stands_out = changer is not None or (is_matrix and relative > max(100 * typical, 0.1))
        if self._may_have_drifted(row) and not stands_out:
            self.drift = typical
            return None
        when = f"as only the {changer} has changed it since the last step" if changer else "before any op changed it"
        reason = (
            f"different {'weights' if is_parameter else 'weights or buffers'}: {wording.tensor_name(target, row)}, "
            f"{layout.dtype}{list(layout.shape)}, {difference(self._distances, row)}, {when}"
        )
        return Candidate(int(target.owner[row]), Cause.WEIGHTS, reason, row)

    def _is_rounded(self, row: int) -> bool:
        if dtype := rounded_through(self._distances, row):
            self.round_trips.add(dtype)
        return dtype is not None

    def _may_have_drifted(self, row: int) -> bool:
        target, history, typical = self._target, self._history, self._typical_drift
        is_later_step = history.steps or min(target.trace.step, self._expect.golden.trace.step) > 0
        was_trained = is_later_step or history.was_trained or target.owner[row] > self._first_backward
        return bool(was_trained and (typical or history.noise) and typical < UNRELATED)

    def _may_be_cut(self, row: int) -> bool:
        """Whether the last step's optimizer may have seen another part of it, so that digests say nothing."""
        partner, golden = self._distances.partner[row], self._expect.golden
        return bool(self.is_gathered[row] or golden.origin[partner] != NONE)

    def _only_run_that_changed(self, row: int) -> str | None:
        """The run, if just one, whose weight is no longer what the last compared step read or left."""
        digests = self._target.digests[row], self._expect.golden.digests[self._distances.partner[row]]
        for known in self._history.weights:
            ours, theirs = (digest in run for digest, run in zip(digests, known, strict=True))
            if ours != theirs and all(run.size for run in known):
                return "golden" if ours else "target"
        return None

    def frozen_weights(self) -> Iterator[Candidate]:
        """The first parameter that only one run trains."""
        target, golden, partner = self._target, self._expect.golden, self._distances.partner
        if not (target.is_backward.any() and golden.is_backward.any()):
            return
        rows = self._module_inputs[partner[self._module_inputs] != NONE]
        for row in rows[target.requires_grad[rows] != golden.requires_grad[partner[rows]]].tolist():
            flow, at = (target, row) if target.requires_grad[row] else (golden, int(partner[row]))
            if flow.slot(at).name in flow.parameter_names:
                run = "target" if flow is target else "golden"
                reason = f"{target.slot(row).name} requires a gradient only in the {run}; the other run has frozen it"
                yield Candidate(int(target.owner[row]), Cause.WEIGHTS, reason, NONE)
                return

    def weight_digests(self) -> list[list[Array]]:
        """For `History`: each run's weights as they were read, and as they were updated."""
        flows = self._target, self._expect.golden
        read = [flow.digests[flow.requires_grad & (flow.origin == NONE) & ~flow.is_output] for flow in flows]
        updated = [flow.digests[flow.is_output & np.append(flow.optimizer_steps, False)[flow.owner]] for flow in flows]
        return [read, updated]

    def accumulated_errors(self) -> dict[tuple[int, ...], float]:
        """For `History`: by shape, the error that `.grad` carries into the next step if this one made no update."""
        if self._target.optimizer_steps.any():
            return {}
        return {shape: self._summed_error(shape, len(self._target.owner)) for shape in self._gradients_by_shape}

    def _floor(self, row: int) -> float:
        return float(self._expect.floor[row] * (_UNRECORDED_DEPTH if self._is_partial else 1))

    def _is_weight(self, row: int) -> bool:
        target = self._target
        digest, record = target.digests[row], int(target.owner[row])
        if digest in self._parameters or target.in_optimizer(record):
            return True
        if digest in self._passed_in or target.kind(record) != OP or target.records["parent"][record] == NONE:
            return False
        is_second_operand = row != target.records["first_input"][record] and self._distances.roundoff[row]
        # Where modules have no records, only the operand's position tells.
        is_inside_module = target.parent[record] != NONE or is_second_operand
        return bool(is_inside_module and not self._misses_ops)

    def _may_be_gradient(self, row: int) -> bool:
        """Whether it may be a parameter's `.grad`, which accumulation and DDP change without any op."""
        target, layout = self._target, self._target.slot(row).layout
        is_known = target.digests[row] in self._parameters or target.digests[row] in self._passed_in
        looks_like_one = not layout.requires_grad and layout.shape in self._gradients_by_shape
        return bool(target.owner[row] > self._first_backward and looks_like_one and not is_known)

    @functools.cached_property
    def is_gathered(self) -> Array:
        """The rows of parameters that FSDP has put together. They are weights, though a recorded op wrote them."""
        target = self._target
        gathers, views = (np.append(target.ops_with(trait), False) for trait in ("gathers_parameters", "view"))
        is_direct = gathers[target.owner[target.origin]] & ~target.is_output
        viewed = np.append(target.records["first_input"], [NONE])[target.owner[target.origin]]
        return np.asarray((is_direct | (views[target.owner[target.origin]] & is_direct[viewed])) & ~target.is_output)

    @functools.cached_property
    def _module_inputs(self) -> Array:
        """The inputs of modules that no recorded op produced."""
        target = self._target
        is_call = (target.of_kind(MODULE) | target.is_compiled) & ~target.is_backward
        return np.flatnonzero(is_call[target.owner] & ~target.is_output & (target.origin == NONE))

    @functools.cached_property
    def _parameters(self) -> set[int]:
        """The digests of the parameters. A frozen one has no gradient to show its name, so the usual names count."""
        names = self._target.parameter_names | {"weight", "bias"}
        is_parameter = self._target.per_row(lambda slot, _: slot.rpartition(".")[2] in names)
        return set(self._target.digests[self._module_inputs[is_parameter[self._module_inputs] > 0]].tolist())

    @functools.cached_property
    def _passed_in(self) -> set[int]:
        """The digests of what the program gave to its outermost modules."""
        target, rows = self._target, self._module_inputs
        return set(target.digests[rows[target.parent[target.owner[rows]] == NONE]].tolist()) - self._parameters

    @functools.cached_property
    def _gradients_by_shape(self) -> dict[tuple[int, ...], list[int]]:
        """The rows of the parameters' gradients; where those have no records, of all gradients that ops made."""
        target, rows = self._target, collections.defaultdict(list)
        is_own = target.records["kind"] == PARAMETER_GRAD
        for record in np.flatnonzero(is_own if is_own.any() else target.is_backward).tolist():
            for slot in target.outputs(record):
                rows[slot.layout.shape].append(slot.row)
        return dict(rows)

    @functools.cached_property
    def _typical_drift(self) -> float:
        target = self._target
        is_trained_matrix = target.per_row(lambda _, layout: layout.requires_grad and len(layout.shape) > 1) > 0
        errors = self._distances.relative[is_trained_matrix & (target.origin == NONE) & ~target.is_output]
        errors = errors[~np.isnan(errors)]
        return float(np.quantile(errors, 0.5, method="lower")) if errors.size else 0.0
