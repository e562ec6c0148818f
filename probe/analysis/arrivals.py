"""Is an input further off than the records that produced it explain, and if so, why?

This finds what no pair of ops shows: different data or weights, a tensor changed behind the probe's back, and
faults in ops that only one run has.
"""

import functools
import math
from dataclasses import dataclass, field

import numpy as np

from probe import op_facts
from probe.analysis import masks, tolerances
from probe.analysis.cases import Cases, running_maximum
from probe.analysis.dataflow import MODULE, OP, PARAMETER_GRAD, Dataflow, Slot
from probe.analysis.findings import Cause
from probe.analysis.leads import History, Lead, times
from probe.analysis.tolerances import MARGIN, MARGIN_AFTER_FAULT, UNSEEN_GAIN, rounding_noise
from probe.records import SKETCH_SIZE, Array
from probe.store.schema import NONE

_MAX_GAP = 512  # records
_UNRELATED = 0.3


@dataclass
class _Gap:
    """What lies between a tensor and the nearest compared tensors upstream, in one run."""

    records: list[int] = field(default_factory=list)
    reached: list[int] = field(default_factory=list)


class Arrivals:
    def __init__(self, cases: Cases, history: History, baseline: Array | None) -> None:
        self._cases, self._history, self._baseline = cases, history, baseline
        self._target, self._golden, self._distances = cases.target, cases.golden, cases.distances
        target, d = self._target, self._distances
        self._digests = target.digests
        self._is_compared = ~np.isnan(d.error)
        self._golden_is_compared = np.zeros(len(self._golden.owner), bool)
        self._golden_is_compared[d.partner[self._is_compared]] = True
        floats = np.where(d.roundoff > 0, d.relative, 0.0)
        self._noise_so_far = running_maximum(floats)
        self._forward_noise_so_far = running_maximum(np.where(target.is_backward[target.owner], 0.0, floats))
        self._judged_sources: set[int] = set()
        self.drift = 0.0  # the largest in a weight that had been trained before the first recorded step
        self.after_flip = history.flipped

    def candidates(self) -> Array:
        """The rows that are worth a closer look."""
        target, cases, d = self._target, self._cases, self._distances
        passes_on = (cases.is_transparent | np.append(target.records["kind"] > MODULE, False))[target.owner]
        is_forward_input = ~target.is_output & ~target.is_backward[target.owner]
        arrives = np.where(
            passes_on, target.is_output | (is_forward_input & (target.producer == NONE)), ~target.is_output
        )
        unexplained = ~(d.relative <= 3 * (d.relative[target.producer] + cases.floor * (target.producer != NONE)))
        changed = _was_changed(target) != _was_changed(self._golden)[d.partner]
        changed &= target.has_exact_origin & self._golden.has_exact_origin[d.partner]
        # An input that leaves its op's result as it was has done no harm.
        matters = passes_on | (cases.output_error[target.owner] > 0)
        return np.flatnonzero(arrives & matters & (d.relative > 0) & (unexplained | changed))

    def examine(self, row: int, *, after_fault: bool) -> Lead | None:
        target, d = self._target, self._distances
        if self._baseline is not None and d.relative[row] <= tolerances.BASELINE_MARGIN * self._baseline[row]:
            return None
        if self._only_masks_differ(row):
            return None
        if _was_changed(target, row) or _was_changed(self._golden, int(d.partner[row])):
            return self._examine_change(row)
        sources = target.sources(row)
        if (
            not sources
            or target.may_be_uninitialised[sources].any()
            or (target.origin[row] != NONE and not target.has_exact_origin[row])
        ):
            return self._examine_source(row, after_fault)
        if target.producer[row] == NONE and not self._adds_up(row, sources):
            return self._examine_source(row, after_fault)
        return self._examine_gap(row, sources, MARGIN_AFTER_FAULT if after_fault else MARGIN)

    # ---- changed behind the probe's back ----

    def _examine_change(self, row: int) -> Lead | None:
        target, d, origin = self._target, self._distances, int(self._target.origin[row])
        ours, theirs = _was_changed(target, row), _was_changed(self._golden, int(d.partner[row]))
        before = float(np.nan_to_num(d.relative[origin], nan=self._noise_so_far[row], posinf=np.inf))
        both_known = target.has_exact_origin[row] and self._golden.has_exact_origin[d.partner[row]]
        if (ours == theirs or not both_known) and not d.relative[row] > MARGIN * UNSEEN_GAIN * (
            before + self._cases.floor[row]
        ):
            return None  # an op that neither run can see, such as a C++ extension
        if not self._is_new_source(row):
            return None
        flow, at = (target, origin) if ours else (self._golden, int(self._golden.origin[d.partner[row]]))
        where = "in both runs" if ours and theirs else "in the target only" if ours else "in the golden only"
        reason = (
            f"{self._name(row)} was changed after {flow.trace.name(int(flow.owner[at]))} produced it, {where}, by a "
            f"write that no op shows (NumPy, an extension, a race or a kernel's overrun); it differs by {d.relative[row]:.0e}"
        )
        return Lead(int(target.owner[row]), Cause.CHANGED_TENSOR, reason, row)

    # ---- produced by ops that were not paired ----

    def _examine_gap(self, row: int, sources: list[int], margin: float) -> Lead | None:
        target, golden, d, cases = self._target, self._golden, self._distances, self._cases
        record, partner = int(target.owner[row]), int(d.partner[row])
        ours = _walk(target, sources, self._is_compared)
        theirs = _walk(golden, golden.sources(partner), self._golden_is_compared)
        gaps = ((target, ours), (golden, theirs))
        if any(math.isinf(d.error[r]) or (d.error[r] and not d.roundoff[r]) for r in ours.reached):
            return None
        computing = [[r for r in gap.records if _computes(flow, r)] for flow, gap in gaps]
        roundoffs = [
            flow.roundoff[s.row] for flow, gap in gaps for r in gap.records for s in (*flow.inputs(r), *flow.outputs(r))
        ]
        upstream = max([0.0, *d.relative[ours.reached]])
        container = self._paired_container(ours.records[0] if ours.records else record)
        if any(computing) and container != NONE:
            upstream = max(upstream, cases.input_error[container])
        relative = upstream + rounding_noise(max([d.roundoff[row], *roundoffs])) + cases.floor[row]
        expected = max(
            relative * d.norm[row],
            float(
                d.error[ours.reached].sum() + (cases.floor * d.norm)[ours.reached].sum()
                if len(sources) > 1 or not any(computing)
                else 0
            ),
        )
        rules = {tolerances.rule_name(flow.op(r)) for (flow, _), rs in zip(gaps, computing, strict=True) for r in rs}
        chooses = any(
            not flow.roundoff[s.row]
            for flow, gap in gaps
            for r in gap.records
            if any(flow.roundoff[i.row] for i in flow.inputs(r))
            for s in flow.outputs(r)
        )
        if upstream and (chooses or rules & {"stepped", "ill_conditioned"}):
            return None
        if rules - {"linear"}:
            expected *= UNSEEN_GAIN * self._cancellation(row, ours)
            expected += d.norm[row] * math.sqrt(upstream) * bool(target.is_backward[record] and "kinked" in rules)
        excess = float(d.error[row] / expected) if expected else math.inf
        harmless = (
            not target.is_output[row]
            and cases.output_error[record] <= MARGIN * (upstream + cases.floor[row]) < d.relative[row] / 100
        )
        if not excess > margin or harmless or (self.after_flip and not any(computing)):
            return None
        return self._blame_gap(row, container, computing, upstream, excess, len(sources) > 1)

    def _blame_gap(
        self, row: int, container: int, computing: list[list[int]], upstream: float, excess: float, summed: bool
    ) -> Lead:
        target, golden, record = self._target, self._golden, int(self._target.owner[row])
        ours, theirs = computing
        size = (
            f"{self._size(row)}, {times(excess)} what the inputs' error ({upstream:.0e}) and rounding explain"
            if 0 < excess < math.inf
            else self._size(row)
        )
        if not ours and not theirs:
            if summed:
                return Lead(
                    record,
                    Cause.COMPUTATION,
                    f"autograd summed {self._name(row)} from terms that agree, yet it {size}",
                    row,
                    excess,
                )
            return Lead(
                record,
                Cause.ARGUMENT,
                f"{self._name(row)} is another tensor than in the golden, or laid out differently: it {size}",
                row,
                excess,
            )
        cause = Cause.COMPUTATION
        if any(
            op_facts.draws_random_numbers(flow.op(r), flow.arguments(r), flow.trace.header.get("settings", {}))
            for flow, rs in ((target, ours), (golden, theirs))
            for r in rs
        ):
            cause = Cause.RANDOM_NUMBERS
        elif len(ours) == 1 and not theirs and target.op(ours[0]).endswith(("_", "__setitem__")):
            cause = Cause.CHANGED_TENSOR
        difference = f"the target runs {_op_list(target, ours)} where the golden runs {_op_list(golden, theirs)}"
        hint = " (it draws random numbers: call seed_all, with rm_dropout=True)" * (cause is Cause.RANDOM_NUMBERS)
        blamed = ours[0] if len(ours) == 1 else container if container != NONE else min(ours, default=record)
        return Lead(blamed, cause, f"{difference}{hint}; the result {size}", row, excess, sorted(ours))

    def _cancellation(self, row: int, gap: _Gap) -> float:
        """A gradient that is far smaller than the one it came from has probably lost digits."""
        target, d = self._target, self._distances
        if not target.is_backward[target.owner[row]] or not d.norm[row]:
            return 1.0
        sizes = [d.norm[r] / math.sqrt(target.size[r] or 1) for r in gap.reached if target.is_backward[target.owner[r]]]
        return float(np.clip(max(sizes, default=0.0) / (d.norm[row] / math.sqrt(target.size[row])), 2.0, 1e6))

    def _adds_up(self, row: int, terms: list[int]) -> bool:
        """Whether these are all the terms of a gradient. Sketches are linear, so either run can show that."""
        golden, partner = self._golden, int(self._distances.partner[row])
        tolerance = 8 * self._cases.floor[row] + 1e-6
        return _is_sum(self._target, row, terms, tolerance) or (
            len(terms) == len(theirs := golden.gradient_terms(partner)) and _is_sum(golden, partner, theirs, tolerance)
        )

    # ---- produced by nothing that was recorded ----

    def _examine_source(self, row: int, after_fault: bool) -> Lead | None:
        target, d, history = self._target, self._distances, self._history
        record, slot = int(target.owner[row]), target.slot(row)
        if not self._is_new_source(row) or self._digests[row] in self._differed_before:
            return None
        is_gradient = target.is_backward[record] or self._may_be_gradient(row)
        if not is_gradient and target.origin[row] == NONE and self._is_weight(row):
            return self._examine_weight(row, slot)
        if self.after_flip or history.diverged or (after_fault and is_gradient):
            return None
        noise = max(history.noise, (self._noise_so_far if is_gradient else self._forward_noise_so_far)[row])
        container = self._paired_container(record) if not target.is_output[row] else record
        is_data = (
            not is_gradient
            and target.origin[row] == NONE
            and (container == NONE or self._digests[row] in self._passed_in)
        )
        floor = self._cases.floor[row] * (16 if self._is_partial else 1)
        if is_data and not d.roundoff[row]:
            expected = 0.0
        elif is_data:
            expected = min(max(floor, noise), _UNRELATED / MARGIN)
        else:
            noise = max(noise, self._surrounding_error(record))
            expected = UNSEEN_GAIN * (noise + floor) * self._smallness(row) + math.sqrt(noise) * is_gradient
        excess = float(d.relative[row] / expected) if expected else math.inf
        if not excess > MARGIN or (not d.roundoff[row] and not is_data and noise):
            return None
        if is_data:
            origin = "it was made before the recorded part" if self._is_partial else "different input data"
            return Lead(
                record,
                Cause.INPUT_DATA,
                f"{origin}: {self._name(row)} {self._size(row)}, and no recorded op produced it",
                row,
                excess,
            )
        if target.origin[row] != NONE and not target.has_exact_origin[row] and self._records_ops:
            writer = int(target.owner[target.origin[row]])
            return Lead(
                writer,
                Cause.COMPUTATION,
                f"what it wrote {self._size(row)} when {target.trace.name(record)} reads it",
                row,
                excess,
                [writer],
            )
        reason = f"{self._name(row)} of {target.trace.name(record)} {self._size(row)}, {times(excess)} what came before explains; the ops that made it were not recorded"
        return Lead(
            record if container == NONE or target.kind(record) == PARAMETER_GRAD else container,
            Cause.COMPUTATION,
            reason,
            row,
            excess,
        )

    def _examine_weight(self, row: int, slot: Slot) -> Lead | None:
        """Weights must start equal, up to their dtypes. Training then lets them drift apart by rounding."""
        target, d, history = self._target, self._distances, self._history
        relative, typical = float(d.relative[row]), self._typical_drift
        if relative <= MARGIN * self._cases.floor[row] * (1 if slot.layout.requires_grad else 2) or history.diverged:
            return None
        was_trained = (
            min(target.trace.step, self._golden.trace.step) > 0 or history.steps or self._follows_backward(row)
        )
        if was_trained and (typical or history.noise) and typical < _UNRELATED:
            # Adam moves a vector whose gradient is all noise as far as any other, so only matrices can stand out.
            if len(slot.layout.shape) < 2 or not relative > max(100 * typical, 0.1):
                self.drift = max(self.drift, typical)
                return None
        what = (
            "different weights"
            if slot.layout.requires_grad or slot.name in ("weight", "bias")
            else "different weights or buffers"
        )
        reason = f"{what}: {self._name(row)}, {slot.layout.dtype}{list(slot.layout.shape)}, {self._size(row)} before any op has changed it"
        return Lead(int(target.owner[row]), Cause.WEIGHTS, reason, row)

    def _is_weight(self, row: int) -> bool:
        target, digest = self._target, self._digests[row]
        record = int(target.owner[row])
        if digest in self._parameters or self._in_optimizer(record):
            return True
        if (
            digest in self._passed_in
            or target.kind(record) != OP
            or self._misses_ops
            or target.records["parent"][record] == NONE
        ):
            return False
        return bool(
            target.parent[record] != NONE
            or (row != target.records["first_input"][record] and self._distances.roundoff[row])
        )

    def _in_optimizer(self, record: int) -> bool:
        return any(
            self._target.op(at).startswith("Optimizer.") for at in {record, int(self._target.parent[record])} - {NONE}
        )

    def _may_be_gradient(self, row: int) -> bool:
        """Accumulation and DDP change `.grad` without any op."""
        slot = self._target.slot(row)
        is_known = self._digests[row] in self._parameters or self._digests[row] in self._passed_in
        return (
            self._follows_backward(row)
            and not slot.layout.requires_grad
            and not is_known
            and slot.layout.shape in self._gradient_shapes
        )

    def _follows_backward(self, row: int) -> bool:
        return bool(self._target.is_backward[: self._target.owner[row]].any())

    def _surrounding_error(self, record: int) -> float:
        """A module's record follows its contents, so its inputs are not yet among the errors so far."""
        target = self._target
        around = {
            record
            if target.is_output[target.records["end"][record] - 1] and self._cases.is_transparent[record]
            else NONE,
            self._paired_container(record),
        }
        return float(max((self._cases.input_error[at] for at in around - {NONE}), default=0.0))

    def _smallness(self, row: int) -> float:
        """A bias gradient that is zero in theory is all noise, on the scale of the weight's beside it."""
        target, d = self._target, self._distances
        if target.kind(int(target.owner[row])) != PARAMETER_GRAD or not d.norm[row]:
            return 1.0
        return float(max(d.norm[s.row] for s in target.outputs(int(target.owner[row]))) / d.norm[row])

    # ---- shared ----

    def _only_masks_differ(self, row: int) -> bool:
        ours, theirs = self._target.summary(row), self._golden.summary(int(self._distances.partner[row]))
        assert ours is not None and theirs is not None
        comparable = self._distances.same_shape[row] and ours["nan_count"] == theirs["nan_count"]
        return bool(
            comparable
            and masks.looks_masked(ours)
            and masks.looks_masked(theirs)
            and (ours["min"], ours["inf_count"]) != (theirs["min"], theirs["inf_count"])
        )

    def _is_new_source(self, row: int) -> bool:
        digest = int(self._digests[row])
        is_new = digest not in self._judged_sources
        self._judged_sources.add(digest)
        return is_new

    def _paired_container(self, record: int) -> int:
        """The nearest call around a record that both runs have, in the record's phase."""
        target, outer = self._target, int(self._target.parent[record])
        while outer != NONE and self._cases.golden_of[outer] == NONE:
            outer = int(target.parent[outer])
        if outer != NONE and target.is_backward[record] and (backward := target.backward_of(outer)) != NONE:
            return backward
        return outer

    def _name(self, row: int) -> str:
        target = self._target
        side = "output" if target.is_output[row] else "input"
        if target.kind(int(target.owner[row])) == PARAMETER_GRAD:
            return f"the gradient of {target.slot(row).name}"
        if target.is_backward[target.owner[row]]:
            return f"the gradient of {'input' if target.is_output[row] else 'output'} {target.slot(row).name}"
        return f"{side} {target.slot(row).name}"

    def _size(self, row: int) -> str:
        if not self._distances.same_shape[row]:
            return f"has another shape, {list(self._golden.slot(int(self._distances.partner[row])).layout.shape)} in the golden"
        relative = self._distances.relative[row]
        return (
            f"differs by {relative:.0e}"
            if math.isfinite(relative)
            else "has another number of NaN, Inf or masked values"
        )

    @functools.cached_property
    def _module_inputs(self) -> list[tuple[int, Slot]]:
        """Those that no recorded op produced."""
        target = self._target
        is_module = np.append((target.records["kind"] == MODULE) & (target.records["phase"] == 0), False)
        rows = np.flatnonzero(is_module[target.owner] & ~target.is_output & (target.origin == NONE))
        return [(int(target.owner[row]), target.slot(row)) for row in rows.tolist()]

    @functools.cached_property
    def _parameters(self) -> set[int]:
        rows = [
            s.row
            for _, s in self._module_inputs
            if s.name in ("weight", "bias") or (s.layout.requires_grad and s.name.isidentifier() and self._records_ops)
        ]
        return set(self._digests[rows].tolist())

    @functools.cached_property
    def _passed_in(self) -> set[int]:
        rows = [slot.row for record, slot in self._module_inputs if self._target.parent[record] == NONE]
        return set(self._digests[rows].tolist()) - self._parameters

    @functools.cached_property
    def _gradient_shapes(self) -> set[tuple[int, ...]]:
        target = self._target
        forms = np.unique(target.records["outputs"][target.records["phase"] == 1]).tolist()
        return {layout.shape for form in forms for _, layout in target.layouts(form)}

    @functools.cached_property
    def _differed_before(self) -> set[int]:
        return set(self._history.differing.tolist())

    @functools.cached_property
    def _typical_drift(self) -> float:
        target = self._target
        is_trained_matrix = target.per_row(lambda _, layout: layout.requires_grad and len(layout.shape) > 1) > 0
        errors = self._distances.relative[
            is_trained_matrix & (target.origin == NONE) & ~target.is_output & self._is_compared
        ]
        return float(np.quantile(errors, 0.5, method="lower")) if errors.size else 0.0

    @functools.cached_property
    def _records_ops(self) -> bool:
        return bool((self._target.records["kind"] == OP).any())

    @functools.cached_property
    def _misses_ops(self) -> bool:
        config = self._target.trace.header.get("config", {})
        return self._is_partial or config.get("risk_level", "ALL") != "ALL" or bool(config.get("drop_ops"))

    @functools.cached_property
    def _is_partial(self) -> bool:
        config = self._target.trace.header.get("config", {})
        return bool(
            config.get("list")
            or config.get("scope")
            or config.get("level") == "debug"
            or "forward" not in config.get("data_mode", ["all"])
            and "backward" in config.get("data_mode", ())
        )


def _was_changed(flow: Dataflow, rows: int | slice = slice(None)) -> Array:
    digests, origin = flow.digests, flow.origin[rows]
    known = (flow.summary_index[rows] != NONE) & (flow.summary_index[origin] != NONE)
    changed: Array = flow.has_exact_origin[rows] & known & (digests[rows] != digests[origin])
    return changed


def _walk(flow: Dataflow, sources: list[int], is_compared: Array) -> _Gap:
    gap, todo, seen = _Gap(), list(sources), set(sources)
    while todo and len(gap.records) < _MAX_GAP:
        row = todo.pop()
        record = int(flow.owner[row])
        if is_compared[row]:
            gap.reached.append(row)
            continue
        if not flow.is_output[row]:
            following = flow.sources(row)
        elif record not in gap.records:
            gap.records.append(record)
            following = [slot.row for at in {record, int(flow.forward[record])} - {NONE} for slot in flow.inputs(at)]
        else:
            continue
        todo += [source for source in following if source not in seen]
        seen.update(following)
    return gap


def _computes(flow: Dataflow, record: int) -> bool:
    return not flow.traits(record) & {"view", "cast"} and op_facts.base_name(flow.op(record)) != "__getitem__"


def _is_sum(flow: Dataflow, row: int, terms: list[int], tolerance: float) -> bool:
    total, parts = flow.summary(row), [flow.summary(term) for term in terms]
    if (
        total is None
        or not parts
        or any(part is None or flow.size[t] != flow.size[row] for part, t in zip(parts, terms, strict=True))
    ):
        return False
    known = [part for part in parts if part is not None]
    rest = total["sketch"].astype(np.float64) - sum(part["sketch"].astype(np.float64) for part in known)
    return bool(math.sqrt(rest @ rest / SKETCH_SIZE) <= tolerance * sum(part["sketched_norm"] for part in known))


def _op_list(flow: Dataflow, records: list[int]) -> str:
    names = list(dict.fromkeys(flow.op(record) for record in sorted(records)))
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "") or "nothing"
