"""The expect stage: how far off each tensor may be. It feeds measured errors to the rules of `tolerances.py`."""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from probe import op_facts
from probe.analysis import settings, tolerances
from probe.analysis.compare import loss_scale
from probe.analysis.compare.distances import Distances
from probe.analysis.dataflow import MODULE, PARAMETER_GRAD, Dataflow, Slot
from probe.analysis.estimates import SKETCH_RESOLUTION
from probe.analysis.tolerances import Case, Operand, Rule, rounding_noise
from probe.dtypes import FORMATS, is_narrow, roundoff
from probe.forms import Symbol
from probe.records import Array, Flag, Layout
from probe.store.schema import NONE

_RECENT_ROWS = 128
SCREEN = 1.2  # no rule expects less than the inputs' error, so whatever is under this needs no closer look
OPAQUE_DEPTH = 64  # a guess at the ops in a region that neither run could see into


class _Call(NamedTuple):
    """What the outputs of one record have in common. An optimizer's step has thousands, so it is worked out once."""

    record: int
    op: str
    dtype: str
    operands: dict[str, dict[str, Operand]]  # by the list position or parameter that they serve; "" if they serve all
    arguments: dict[str, Any]
    results: dict[str, Operand]
    gradient: Operand | None
    depth: int
    has_kinks: bool


class Expectations:
    """The errors around each record as arrays, and the error to expect in any one output, worked out on demand."""

    def __init__(self, distances: Distances) -> None:
        self.distances = d = distances
        self.target, self.golden, self.golden_of = distances.target, distances.golden, distances.golden_of
        target = self.target
        self._latest_call: _Call | None = None
        # For each record: the largest relative error on each side, and the roundoff of its coarsest dtype.
        self.output_error = target.largest(d.relative, outputs=True)
        self.input_error = target.largest(d.relative, outputs=False)
        self.roundoff = np.maximum(target.largest(d.roundoff, outputs=True), target.largest(d.roundoff, outputs=False))
        backward = np.flatnonzero(target.is_backward)
        for mine in (self.input_error, self.roundoff):  # a gradient also depends on the forward inputs
            mine[backward] = np.maximum(mine[backward], mine[target.forward[backward]])
        # For each row, the relative error that storing it and summarising it give.
        self.floor = np.where(is_narrow(d.roundoff), 0.5, 2.0) * d.roundoff
        self.floor += np.where(~d.is_exact & (d.roundoff > 0), SKETCH_RESOLUTION, 0.0)
        self._scale = loss_scale.against_underflow(target, self.golden, d.partner)
        underflow = np.maximum(target.per_row(_underflow), self.golden.per_row(_underflow)[d.partner]) / self._scale
        self.floor += np.divide(underflow, d.norm, out=np.zeros_like(underflow), where=d.norm > 0)

        paired = (self.golden_of[:-1] != NONE) & (target.records["kind"] <= MODULE)
        enclosing = np.zeros(len(self.golden_of), bool)
        enclosing[target.parent[:-1][paired]] = True
        while (outer := target.parent[enclosing & ~enclosing[target.parent]]).size:
            enclosing[outer] = True
        enclosing[NONE] = False
        # An optimizer's step has a rule of its own, for when the two runs take it with different ops.
        unpaired = (self.golden_of == NONE) & np.append(target.optimizer_steps, False)[target.parent]
        enclosing[target.parent[unpaired]] = False
        # The records that only pass on what the calls inside them did, since those are compared one by one.
        self.is_transparent = np.append(target.has_contents, False) & enclosing[target.forward]

    def passing_errors(self) -> Array:
        """For each row, the relative error up to which an output passes without being put to its op's rule."""
        return np.asarray(SCREEN * (self.input_error[self.target.owner] + self.floor))

    def is_compared(self, row: int) -> bool:
        return not math.isnan(self.distances.error[row])

    def is_discontinuous(self, row: int) -> bool:
        """Whether it differs in indices, shape or NaNs, so that anything may follow from it."""
        error = self.distances.error[row]
        return bool(math.isinf(error) or (error > 0 and not self.distances.roundoff[row]))

    def noise_before(self, row: int, *, with_gradients: bool = False) -> float:
        """The relative error that the run has reached, passing over the odd tensor that is all noise."""
        rows = self._measured_rows[with_gradients]
        end = int(rows.searchsorted(row))
        recent = rows[max(end - _RECENT_ROWS, 0) : end]
        errors = np.sort(self.distances.relative[recent[self.target.digests[recent] != self.target.digests[row]]])
        return float(errors[len(errors) * 7 // 8]) if errors.size else 0.0

    @functools.cached_property
    def _measured_rows(self) -> tuple[Array, Array]:
        target, measured = self.target, (self.distances.roundoff > 0) & np.isfinite(self.distances.relative)
        return np.flatnonzero(measured & ~target.is_backward[target.owner]), np.flatnonzero(measured)

    def error_entering(self, container: int, row: int) -> float:
        """The largest relative error in the inputs of an enclosing call, leaving out the tensor of `row` itself."""
        target, d = self.target, self.distances
        rows = [slot.row for slot in (*target.inputs(container), *self.forward_inputs(container))]
        others = (r for r in rows if d.roundoff[r] and target.digests[r] != target.digests[row])
        return float(max((d.relative[r] for r in others if d.relative[r] < math.inf), default=0.0))

    def error_of_calls_before(self, container: int, record: int) -> float:
        """The largest error that the calls in a container have handed to the ops between them, up to a record."""
        target = self.target
        is_inner = (target.parent == target.forward[container]) & ~target.of_kind(PARAMETER_GRAD)
        errors = self.output_error[:record][(is_inner & (target.is_backward <= target.is_backward[record]))[:record]]
        return float(errors[np.isfinite(errors)].max(initial=0.0))

    def is_rewrite(self, module: int, row: int) -> bool:
        """Whether a tensor inside a module is unlike its partner, while the module's own results agree."""
        target, d = self.target, self.distances
        if module == NONE or target.kind(module) != MODULE or not d.relative[row] > tolerances.UNRELATED:
            return False
        results = [slot.row for slot in target.outputs(module)]
        limit = tolerances.MARGIN * (self.input_error[module] + self.floor[results])
        return bool(results) and bool((d.relative[results] <= np.minimum(limit, tolerances.UNRELATED)).all())

    def paired_container(self, record: int) -> int:
        """The nearest call around a record that both runs have, in the record's phase."""
        target, outer = self.target, int(self.target.parent[record])
        while outer != NONE and self.golden_of[outer] == NONE:
            outer = int(target.parent[outer])
        backward = target.backward_of(outer) if outer != NONE and target.in_backward[record] else NONE
        return outer if backward == NONE else backward

    def arguments(self, record: int) -> tuple[dict[str, Any], dict[str, Any]]:
        return self.target.arguments(record), self.golden.arguments(int(self.golden_of[record]))

    def differing_arguments(self, record: int) -> dict[str, tuple[Any, Any]]:
        """The plain arguments that differ, by keyword if one was used. Devices, dtypes and objects do not count."""
        if self.target.is_compiled[record] and self.target.op(record) != self.golden.op(self.golden_of[record]):
            return {}  # a compiled function, whose partner is only the last of the calls that it stands for
        ours, theirs = self.arguments(record)
        keywords: dict[str, str] = {}
        for flow, at in ((self.target, record), (self.golden, self.golden_of[record])):
            keywords |= flow.trace.detail(int(flow.records["detail"][at])).get("keywords", {})
        pairs = {slot: (ours.get(slot), theirs.get(slot)) for slot in ours | theirs}
        if len({tool.records_defaults for tool in self.distances.tools}) > 1:
            pairs = {slot: pair for slot, pair in pairs.items() if slot in ours and slot in theirs}
        return {
            keywords.get(slot, slot): pair
            for slot, pair in pairs.items()
            if _as_list(pair[0]) != _as_list(pair[1]) and not any(isinstance(value, Symbol) for value in pair)
        }

    def forward_inputs(self, record: int) -> list[Slot]:
        forward = int(self.target.forward[record])
        return [] if forward == NONE else [s for s in self.target.inputs(forward) if self.is_compared(s.row)]

    def dtype(self, record: int) -> str:
        """The coarsest format that either run may have computed this record in."""
        formats = ["float64"]
        for flow, at in ((self.target, record), (self.golden, int(self.golden_of[record]))):
            if at != NONE:
                formats += [slot.layout.value_dtype for slot in (*flow.inputs(at), *flow.outputs(at))]
                formats += _inner_formats(flow, at)
        return max(formats, key=roundoff)

    def expected_error(self, record: int, output: Slot) -> float:
        """The norm that the difference in one output would have if the op were right in both runs."""
        if self._latest_call is None or self._latest_call.record != record:
            self._latest_call = self._call(record)
        call = self._latest_call
        if self.target.is_backward[record] and call.gradient is None:
            return math.inf
        own = output.name.rpartition(".")[2] if op_facts.is_foreach(call.op) else output.name.partition(".")[2]
        operands = call.operands.get(own, {}) | call.operands.get("", {})
        result = self.operand(output, call.dtype)
        case = Case(
            output.name, result, operands, call.arguments, call.results, call.gradient, call.depth, call.has_kinks
        )
        resolution = 0.0 if self.distances.is_exact[output.row] else SKETCH_RESOLUTION * result.norm
        return math.hypot(tolerances.expected_error(call.op, case), resolution)

    def _call(self, record: int) -> _Call:
        target, dtype, forward = self.target, self.dtype(record), int(self.target.forward[record])
        op, gradient, results = target.op(record) if forward != NONE else "", None, {}
        if target.is_backward[record]:
            arriving = self._operands(target.inputs(record), dtype)
            gradient = max(arriving.values(), key=lambda operand: operand.error, default=None)
            results = self._operands(target.outputs(forward), dtype) if forward != NONE else {}
        is_split = op_facts.is_foreach(op) or op.startswith("Optimizer.")
        operands: dict[str, dict[str, Operand]] = {}
        for slot, operand in self._operands(self.forward_inputs(record), dtype).items():
            operands.setdefault(slot.partition(".")[2] if is_split else "", {})[slot] = operand
        has_kinks = gradient is None or self._has_kinks(record)
        arguments, depth = target.arguments(record), self._depth(record)
        return _Call(record, op, dtype, operands, arguments, results, gradient, depth, has_kinks)

    def _has_kinks(self, record: int) -> bool:
        """For a call whose ops the target has not recorded, going by those of the golden."""
        golden, partner = self.golden, int(self.golden.forward[self.golden_of[record]])
        if self.target.kind(record) == MODULE and partner != NONE:
            return may_have_kinks(golden, golden.calls_within(partner))
        return not self.target.is_compiled[record] or may_have_kinks(golden, ~golden.is_backward)

    def operand(self, slot: Slot, dtype: str) -> Operand:
        d, summary, size = self.distances, self.golden.summary(int(self.distances.partner[slot.row])), slot.layout.size
        assert summary is not None
        norm = float(d.norm[slot.row])
        underflow = FORMATS[dtype].smallest / self._scale[slot.row] * math.sqrt(size) / 2 if norm > 0 else 0.0
        noise = math.hypot(rounding_noise(roundoff(dtype)) * norm, underflow)
        high, low, mean = (float(summary[name]) for name in ("max", "min", "mean"))
        mean = mean if abs(mean) * math.sqrt(size) <= norm else 0.0  # a mask pulled it away
        is_rounded = bool(d.same_dtype[slot.row] and slot.layout.value_dtype == dtype and is_narrow(roundoff(dtype)))
        errors, masked = (float(d.error[slot.row]), noise, underflow), summary["inf_count"] + summary["extreme_count"]
        return Operand(slot.layout.value_shape, size, norm, high, low, mean, *errors, is_rounded, int(masked))

    def bias_allowance(self, row: int) -> float:
        """A factor on the expected error of a parameter's gradient; 1 for other rows.

        A bias's gradient may be zero in theory. It is then all noise, on the scale of the weight's gradient beside it.
        """
        record, norm = int(self.target.owner[row]), self.distances.norm
        if self.target.kind(record) != PARAMETER_GRAD or not norm[row]:
            return 1.0
        return float(max(norm[slot.row] for slot in self.target.outputs(record)) / norm[row])

    def _operands(self, slots: Iterable[Slot], dtype: str) -> dict[str, Operand]:
        usable = (s for s in slots if self.distances.roundoff[s.row] and s.layout.size and self.is_compared(s.row))
        return {slot.name: self.operand(slot, dtype) for slot in usable}

    def _depth(self, record: int) -> int:
        """How many ops a record may stand for."""
        depth = 1
        for flow, at in ((self.target, record), (self.golden, int(self.golden_of[record]))):
            forward = flow.forward[at]
            inner = flow.content_counts[forward] if forward != NONE else 0
            has_depth = inner and flow.has_contents[max(forward - inner, 0) : forward].any()
            is_opaque = flow.records["flags"][at] & Flag.OPAQUE.value or forward == NONE
            depth = max(depth, OPAQUE_DEPTH if has_depth or is_opaque else int(inner))
        return depth


def may_have_kinks(flow: Dataflow, calls: Array) -> bool:
    """Whether a gradient may jump in one of these forward calls, as a ReLU's does. True if their ops are not known."""
    is_differentiated = np.zeros(len(calls), bool)
    is_differentiated[flow.forward[flow.is_backward]] = True
    ops = (calls & is_differentiated)[:-1] & flow.is_leaf_op
    if not ops.any() or flow.trace.header.leaves_out_ops or (calls[:-1] & flow.flagged(Flag.OPAQUE)).any():
        return True
    rules = (tolerances.rule_for(flow.trace.string(op)) for op in np.unique(flow.records["op"][ops]).tolist())
    return any(rule.has_kink or rule.jumps or rule.is_unknown or rule.is_ill_conditioned for rule in rules)


def _underflow(_: str, layout: Layout) -> float:
    """The norm of the error that subnormal numbers may have."""
    return FORMATS[layout.value_dtype].smallest * math.sqrt(layout.size) / 2 if layout.value_dtype in FORMATS else 0.0


def _inner_formats(flow: Dataflow, record: int) -> list[str]:
    """What autocast, TF32 and HF32 may have used inside a call whose tensors are all float32."""
    rule, slots = tolerances.rule_for(flow.op(record)), flow.inputs(record)
    if rule.kernels is None:
        return []
    formats = [flow.trace.detail(int(flow.records["detail"][record])).get("autocast")] if rule.is_unknown else []
    layout = next((slot.layout for slot in slots if slot.layout.value_dtype in FORMATS), None)
    if layout is not None and layout.value_dtype == "float32":
        lowered = settings.operand_formats(layout.device, flow.trace.reader.settings)
        formats += [lowered.get(kind) for kind in _kernel_kinds(flow, record, rule)]
    return list(filter(None, formats))


def _kernel_kinds(flow: Dataflow, record: int, rule: Rule) -> tuple[str, ...]:
    """The kinds of kernel that a call may launch. Convolutions use TF32 by default, so few ops get that allowance."""
    op = flow.op(record)
    if rule.kernels is not None and not rule.is_unknown:
        return (rule.kernels,)
    if op_facts.is_recurrent(op):
        return ("matmuls", "recurrent")
    if flow.kind(record) == MODULE or op_facts.is_custom(op) or "conv" in op:
        return ("matmuls", "convolutions", "recurrent")
    return ("matmuls",)


def _as_list(value: Any) -> Any:
    """A form of an argument in which a tuple equals a list, and NaN equals NaN."""
    if isinstance(value, list | tuple):
        return [_as_list(item) for item in value]
    return "nan" if isinstance(value, float) and math.isnan(value) else value
