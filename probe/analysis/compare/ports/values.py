"""One run as a graph of distinct tensors. Rows with the same bits are one value, so a reshape or a copy adds none."""

import enum
import functools
import math

import numpy as np

from probe import op_facts
from probe.analysis import settings, tolerances, wording
from probe.analysis.dataflow import MODULE, OP, PARAMETER_GRAD, Dataflow
from probe.dtypes import roundoff
from probe.records import SUMMARY, Array
from probe.store.schema import NONE

_UNSEEN_SOURCES = 4  # how many of the latest activations may have gone into the result of ops that were not recorded
_MOVERS = {"cat", "stack", "repeat", "repeat_interleave", "tile", "flip", "roll", "pad", "copy", "embedding"}


class Source(enum.IntFlag):
    """What a value was computed from."""

    WEIGHTS = 1
    DATA = 2
    FLOAT_DATA = 4  # such as an image, which is an activation before it meets any weight


class Result(enum.Enum):
    """The kinds of tensor that a forward pass leaves."""

    REQUIRED = enum.auto()  # a model's first output, or the loss; the other run must have it too
    OPTIONAL = enum.auto()  # a further output, such as a cache, or a choice; compared if both runs have one
    UNREAD = enum.auto()  # made outside the model, and read by no op


class Values:
    """The arrays are over the values, in the order in which they first appear, and have no spare."""

    def __init__(self, flow: Dataflow) -> None:
        self.flow = flow
        self._in_step = np.append(flow.optimizer_steps, False)[flow.parent]
        has_contents = np.append(flow.has_contents & ~flow.optimizer_steps, True)
        self.is_leaf = (flow.of_kind(OP) | flow.of_kind(MODULE)) & ~has_contents & ~self._in_step
        self.row, self.of_row = self._distinct()
        self.record = flow.owner[self.row]
        self.maker = np.where(flow.is_output[self.row] & self.is_leaf[self.record], self.record, NONE)
        self.size, self.roundoff = flow.size[self.row].astype(np.int64), flow.roundoff[self.row]
        self.summaries = np.append(flow.summaries, np.zeros(1, SUMMARY))[flow.summary_index[self.row]]
        self.norm: Array = self.summaries["sketched_norm"]
        self.is_gradient = flow.is_backward[self.record]
        self.is_after_backward = flow.from_first_backward[self.record]
        self.is_given, self.is_weight = self._given_and_weights()
        self.upstream = self._edges()
        self.source, self.coarsest = self._inherited()
        # The values that the model passes along, as opposed to weights, masks and tables of positions.
        from_both = self.source & (Source.WEIGHTS | Source.DATA) == Source.WEIGHTS | Source.DATA
        self.is_activation = (from_both | (self.source & Source.FLOAT_DATA != 0)) & ~self.is_after_backward

    def __len__(self) -> int:
        return len(self.row)

    def shape(self, value: int) -> tuple[int, ...]:
        return self.flow.slot(int(self.row[value])).layout.value_shape

    def rms(self, value: int) -> float:
        return float(self.norm[value]) / math.sqrt(self.size[value] or 1)

    def op(self, value: int) -> str:
        """The op that made it, or nothing."""
        return "" if self.maker[value] == NONE else self.flow.op(int(self.maker[value]))

    def name(self, value: int) -> str:
        """Such as "layers.0.up.weight", or "the output of Functional.gelu.1.forward"."""
        flow, row = self.flow, int(self.row[value])
        if self.is_weight[value] and (at := self._declared_at.get(value)) is not None:
            return ".".join(filter(None, (flow.module(int(flow.owner[at])), flow.slot(at).name)))
        what = wording.tensor_name(flow, row)
        return f"{'the ' if what == 'output' else ''}{what} of {flow.trace.name(int(flow.owner[row]))}"

    @functools.cached_property
    def _declared_at(self) -> dict[int, int]:
        """For each weight, its first row in a module's record."""
        rows = np.flatnonzero(
            np.append(self.is_weight, False)[self.of_row] & self.flow.of_kind(MODULE)[self.flow.owner]
        )
        return dict(zip(self.of_row[rows[::-1]].tolist(), rows[::-1].tolist(), strict=True))

    def uncast(self, value: int) -> int:
        """The value as it was before any change of dtype."""
        while len(self.upstream[value]) == 1 and self.op(value) and "cast" in op_facts.traits(self.op(value)):
            value = self.upstream[value][0]
        return value

    def leading_to(self, ends: list[int], is_closed: Array | None = None) -> Array:
        """The values from which one of these was computed, by a way that passes no closed value."""
        leads = np.zeros(len(self), bool)
        leads[ends] = True
        for value in reversed(range(len(self))):
            if leads[value] and (is_closed is None or not is_closed[value]):
                leads[self.upstream[value]] = True
        return leads

    @functools.cached_property
    def is_moved(self) -> Array:
        """The values that hold nothing but elements of their inputs."""
        flow = self.flow
        moves = flow.ops_with("view", "index", "cast") | flow.where_op(lambda op: op_facts.base_name(op) in _MOVERS)
        return np.asarray(np.append(moves, False)[self.maker])

    @functools.cached_property
    def is_telling(self) -> Array:
        """The values that are not equal to another by chance. A constant or a mask has at most two distinct numbers."""
        s = self.summaries
        with np.errstate(all="ignore"):
            two_valued = self.size * (s["mean"] * (s["max"] + s["min"]) - s["max"] * s["min"])
            is_plain = np.abs(two_valued - s["norm"] ** 2) <= 1e-6 * s["norm"] ** 2
        is_known = (self.norm > 0) & np.isfinite(s["sketch"]).all(axis=1) & ~self.flow.may_be_uninitialised[self.row]
        is_enough = self.is_weight | ((self.size >= tolerances.FEW_ELEMENTS) & ~self._in_step[self.record])
        return np.asarray(is_known & is_enough & ~is_plain & (self.roundoff > 0))

    @functools.cached_property
    def results(self) -> dict[int, Result]:
        """What the program is left with after its forward passes."""
        flow, found = self.flow, dict[int, Result]()
        is_passed_on = self.is_activation & (self.size > 0)
        is_read = np.zeros(len(self), bool)
        is_read[[source for value in np.flatnonzero(is_passed_on).tolist() for source in self.upstream[value]]] = True
        is_outside = is_passed_on & (flow.parent[self.maker] == NONE) & (self.maker != NONE)
        for value in np.flatnonzero(is_outside).tolist():
            if self.is_choice(value) or tolerances.rule_name(self.op(value)) == "loss":
                found[value] = Result.OPTIONAL
            elif self.roundoff[value] and not is_read[value] and self.size[value] >= tolerances.FEW_ELEMENTS:
                found[value] = Result.UNREAD
        for call in np.flatnonzero(flow.is_model_call & ~flow.in_backward).tolist():
            outputs = [int(self.of_row[slot.row]) for slot in flow.outputs(call)]
            outputs = [value for value in outputs if is_passed_on[value] and self.roundoff[value]]
            for value in outputs:
                found.setdefault(value, Result.OPTIONAL)
            for value in sorted(outputs, key=lambda value: self.size[value] == 1)[:1]:
                found[value] = Result.REQUIRED
        if self.loss != NONE:
            found[self.loss] = Result.REQUIRED
        return dict(sorted(found.items()))

    def final_shape(self, result: int) -> tuple[int, ...]:
        """The shape in which a model hands it back, which a reshape may have changed since it was made."""
        return self._returned_shapes.get(result) or self.shape(result)

    @functools.cached_property
    def _returned_shapes(self) -> dict[int, tuple[int, ...]]:
        calls = np.flatnonzero(self.flow.is_model_call & ~self.flow.in_backward).tolist()
        return {int(self.of_row[slot.row]): slot.layout.value_shape for at in calls for slot in self.flow.outputs(at)}

    def is_choice(self, value: int) -> bool:
        """Whether it is a discrete function of activations, as an argmax is."""
        jumps = not self.roundoff[value] or tolerances.rule_for(self.op(value)).jumps
        return bool(jumps and any(self.is_activation[at] and self.roundoff[at] for at in self.upstream[value]))

    @functools.cached_property
    def loss(self) -> int:
        """The last scalar that a backward pass goes through, or NONE."""
        has_backward = np.zeros(len(self.flow.forward), bool)
        has_backward[self.flow.forward[self.flow.is_backward]] = True
        scalars = np.flatnonzero(
            (self.size == 1) & self.is_activation & has_backward[self.maker] & (self.maker != NONE)
        )
        return int(scalars[-1]) if scalars.size else NONE

    def _distinct(self) -> tuple[Array, Array]:
        """The row that stands for each value, which is in an op if there is one; and the value of each row."""
        flow = self.flow
        digests, size, unit = flow.digests[:-1], flow.size[:-1], flow.roundoff[:-1]
        order = np.lexsort((~self.is_leaf[flow.owner[:-1]], unit, size, digests))
        is_first = np.ones(len(order), bool)
        is_first[1:] = np.any([column[order[1:]] != column[order[:-1]] for column in (digests, size, unit)], axis=0)
        rows, of_row = np.sort(order[is_first]), np.full(len(flow.owner), NONE)
        of_row[order] = rows.searchsorted(order[is_first])[np.cumsum(is_first) - 1]
        return rows, of_row

    def _given_and_weights(self) -> tuple[Array, Array]:
        """The values that the outermost modules are called with, and those that are parameters."""
        flow = self.flow
        is_read = ~flow.is_output & ~flow.in_backward[flow.owner] & (flow.owner != NONE)
        names = flow.parameter_names | {"weight", "bias"}
        is_step = np.append(flow.optimizer_steps, False)
        is_named = flow.per_row(lambda slot, _: slot.rpartition(".")[2] in names) > 0
        is_optimized = flow.per_row(lambda slot, _: slot.startswith("param.")) > 0
        is_parameter = (is_named & flow.of_kind(MODULE)[flow.owner]) | (is_optimized & is_step[flow.owner])
        is_given, is_weight = np.zeros((2, len(self)), bool)
        is_weight[self.of_row[is_read & is_parameter]] = True
        is_keyword = flow.per_row(lambda slot, layout: not slot[0].isdigit() and layout.requires_grad) > 0
        is_given[self.of_row[is_read & flow.is_model_call[flow.owner] & ~is_keyword]] = True
        is_given &= ~is_weight
        is_unproduced = (self.maker == NONE) & ~self.is_after_backward & ~is_given & (self.roundoff > 0)
        is_unproduced &= flow.producer[self.row] == NONE
        if self.sees_all_ops:  # a weight that no module declares shows by how it is used
            is_operand = np.zeros(len(self), bool)
            is_operand[self.of_row[is_read & np.append(flow.ops_with("core"), False)[flow.owner]]] = True
            is_weight |= is_unproduced & (is_operand | flow.requires_grad[self.row])
        if not flow.is_model_call.any():  # nothing tells data from weights
            is_given = (self.maker == NONE) | np.append(flow.ops_with("random", "data_source"), False)[self.maker]
        return is_given & ~self.is_after_backward, is_weight

    @functools.cached_property
    def sees_all_ops(self) -> bool:
        return bool(self.flow.is_leaf_op.any()) and not self.flow.trace.header.leaves_out_ops

    def _edges(self) -> list[list[int]]:
        """For each value, the earlier ones that it was made from."""
        flow, of_row = self.flow, self.of_row.tolist()
        edges: list[list[int]] = []
        latest: list[int] = []
        for value, (row, maker) in enumerate(zip(self.row.tolist(), self.maker.tolist(), strict=True)):
            if self.is_weight[value] or self._in_step[self.record[value]]:
                rows = []
            elif maker != NONE:
                rows = self._operands(maker, row)
            else:
                rows = flow.sources(row)
            sources = [of_row[at] for at in rows if of_row[at] < value]
            if not self.sees_all_ops and not self.is_weight[value] and self.roundoff[value]:
                if maker == NONE and not sources and not self.is_given[value]:
                    sources = [at for at in latest if self.is_gradient[at] == self.is_gradient[value]]
                latest = [*latest, value][-_UNSEEN_SOURCES:]
            edges.append(list(dict.fromkeys(sources)))
        return edges

    def _operands(self, record: int, output: int) -> list[int]:
        flow, op = self.flow, self.flow.op(record)
        if flow.optimizer_steps[record]:
            return []
        slots = flow.inputs(record)
        if op_facts.is_foreach(op):
            position = flow.slot(output).name.rpartition(".")[2]
            length = len(flow.outputs(record)) if position.isdigit() else 0
            slots = [slot for slot in slots if slot.name.partition(".")[2] in ("", position) or not length]
        ignored = _ignored_inputs(op) if flow.kind(record) == OP and not flow.is_backward[record] else frozenset()
        return [slot.row for slot in slots if slot.name not in ignored]

    def _inherited(self) -> tuple[Array, Array]:
        """For each value, its `Source`s, and the roundoff of the coarsest format that has had a part in it."""
        flow = self.flow
        is_data = self.is_given & (self.roundoff > 0) & self.is_telling
        own = np.select([is_data, self.is_given], [Source.DATA | Source.FLOAT_DATA, Source.DATA], 0)
        source = (own | np.where(self.is_weight, Source.WEIGHTS, 0)).tolist()
        coarsest = np.maximum(self.roundoff, self._inner_roundoff()[self.maker]).tolist()
        for value, upstream in enumerate(self.upstream):
            for at in upstream:
                source[value] |= source[at]
                coarsest[value] = max(coarsest[value], coarsest[at])
        forward = np.array(coarsest)[~self.is_after_backward].max(initial=0.0)
        is_late = self.is_after_backward | flow.of_kind(PARAMETER_GRAD)[self.record]
        return np.array(source, int), np.where(is_late, np.maximum(coarsest, forward), coarsest)

    def _inner_roundoff(self) -> Array:
        """For each record, what autocast, TF32 or HF32 may have rounded its operands to."""
        flow, unit = self.flow, np.zeros(len(self.flow.records) + 1)
        forms = np.unique(flow.records["outputs"]).tolist()
        for device in {layout.device for form in forms for _, layout in flow.layouts(form)}:
            for kind, dtype in settings.operand_formats(device, flow.trace.reader.settings).items():
                launches = flow.where_op(functools.partial(_launches, kind))
                unit[:-1][launches] = np.maximum(unit[:-1][launches], roundoff(dtype))
        is_opaque = flow.where_op(lambda op: tolerances.rule_for(op).is_unknown)
        for detail in np.unique(flow.records["detail"][is_opaque]).tolist():
            if autocast := flow.trace.detail(detail).get("autocast"):
                unit[:-1][is_opaque & (flow.records["detail"] == detail)] = roundoff(autocast)
        return unit


def _launches(kind: str, op: str) -> bool:
    rule = tolerances.rule_for(op)
    return rule.kernels == kind or (kind == "recurrent" and op_facts.is_recurrent(op))


@functools.cache
def _ignored_inputs(op: str) -> frozenset[str]:
    return frozenset(op_facts.ignored_slots(op, False))
