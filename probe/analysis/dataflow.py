"""One trace as a graph: which row of `tensors` is which slot, and which earlier row each one came from."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from probe import op_facts
from probe.dtypes import roundoff
from probe.records import KINDS, SUMMARY, Array, Flag, Layout
from probe.store.schema import NONE
from probe.store.trace import Trace

OP, MODULE, PARAMETER_GRAD, SAVED = range(len(KINDS))
_MAX_TRAILING = 4  # records by which an op's backward record may trail that of the module around it


class Slot(NamedTuple):
    """One tensor of a record: its name there, its layout, and its row in the table `tensors`."""

    name: str
    layout: Layout
    row: int


def groups(keys: Array) -> Iterator[Array]:
    """The positions of each distinct key, in order."""
    order = np.argsort(keys, kind="stable")
    if len(order):
        yield from np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)


class Dataflow:
    """The records and tensors of one step, and the edges between them. It does not change once it is made.

    A *row* is one tensor in one slot of one record. Most arrays over records or rows have a spare element at the end,
    which is False, 0 or NONE. Since NONE is -1, indexing with "no record" or "no row" then needs no special case.
    """

    def __init__(self, trace: Trace) -> None:
        self.trace, self.records = trace, trace.records
        self.summaries = trace.summaries
        self.owner = np.append(trace.owners, [NONE])  # for each row, its record
        self.summary_index = np.append(trace.tensors["summary"], [NONE])
        self.is_output = np.append(np.arange(len(trace.owners)) >= self.records["first_output"][trace.owners], False)
        self.is_backward = np.append(self.records["phase"] == 1, False)
        self.in_backward = self.is_backward | np.append(self.flagged(Flag.DURING_BACKWARD), False)
        self.forward = np.append(trace.forward_of_call[self.records["call"]], [NONE])  # of a backward record
        self.parent = np.append(trace.forward_of_call[self.records["parent"]], [NONE])
        self.scale = np.ones(len(self.owner))  # the loss scale that has been divided out of each row
        self._layouts: dict[int, list[tuple[str, Layout]]] = {}

    # ---- records ----

    def op(self, record: int) -> str:
        return self.trace.string(int(self.records["op"][record]))

    def module(self, record: int) -> str:
        return self.trace.string(int(self.records["module"][record]))

    def kind(self, record: int) -> int:
        return int(self.records["kind"][record])

    def of_kind(self, kind: int) -> Array:
        return np.append(self.records["kind"] == kind, False)

    @functools.cached_property
    def is_model_call(self) -> Array:
        """The records of the outermost modules."""
        return np.asarray(self.of_kind(MODULE) & (self.parent == NONE))

    @functools.cached_property
    def from_first_backward(self) -> Array:
        """The first backward record, and all that follow it."""
        return np.asarray(np.logical_or.accumulate(self.is_backward))

    @functools.cached_property
    def is_compiled(self) -> Array:
        """The records of the calls that went through `torch.compile`. In format 1, scripted modules look alike."""
        is_opaque = self.flagged(Flag.OPAQUE)
        if self.trace.reader.version == 1:
            return np.append(is_opaque & ~self.where_op(lambda op: op.startswith("Script.")), False)
        details = [
            at for at in np.unique(self.records["detail"][is_opaque]).tolist() if "compiled" in self.trace.detail(at)
        ]
        return np.append(is_opaque & np.isin(self.records["detail"], details), False)

    def traits(self, record: int) -> frozenset[str]:
        return op_facts.traits(self.op(record)) if self.kind(record) == OP else frozenset()

    def flagged(self, flag: Flag) -> Array:
        return np.asarray(self.records["flags"] & flag.value != 0)

    def ops_with(self, *traits: str) -> Array:
        is_op: Array = self.records["kind"] == OP
        return self.where_op(lambda op: not op_facts.traits(op).isdisjoint(traits)) & is_op

    def where_op(self, holds: Callable[[str], bool]) -> Array:
        answers = np.zeros(self.records["op"].max(initial=0) + 1, bool)
        for op in np.flatnonzero(np.bincount(self.records["op"])).tolist():
            answers[op] = holds(self.trace.string(op))
        return np.asarray(answers[self.records["op"]])

    @functools.cached_property
    def optimizer_steps(self) -> Array:
        return self.where_op(lambda op: op.startswith("Optimizer."))

    def in_optimizer(self, record: int) -> bool:
        return any(self.optimizer_steps[at] for at in (record, self.parent[record]) if at != NONE)

    def is_inside(self, record: int, container: int) -> bool:
        outer = int(self.parent[record])
        while outer not in (NONE, self.forward[container]):
            outer = int(self.parent[outer])
        return outer != NONE and self.is_backward[record] == self.is_backward[container]

    def calls_within(self, record: int) -> Array:
        """The forward records of all the calls that one has made. They began after it, and ended before it."""
        is_within = ~self.is_backward & (np.append(self.records["call"], [NONE]) > self.records["call"][record])
        is_within[record:] = False
        return np.asarray(is_within)

    def arguments(self, record: int) -> dict[str, Any]:
        """The plain values among the inputs of a call's forward record."""
        forward = self.forward[record]
        form = self.trace.form(int(self.records["inputs"][forward])) if forward != NONE else {}
        return {slot: value for slot, value in form.items() if not isinstance(value, Layout)}

    def is_random(self, record: int) -> bool:
        if self.is_backward[record]:
            return False
        op, arguments = self.op(record), self.arguments(record)
        if all(state.get("rm_dropout") for state in self.trace.reader.settings):
            arguments |= op_facts.removed_rate(op, arguments)
        return op_facts.draws_random_numbers(op, arguments)

    @functools.cached_property
    def has_contents(self) -> Array:
        """Whether calls inside a record's call were recorded too, so that it only passes on what they did."""
        calls = np.unique(self.records["parent"][self.records["kind"] <= MODULE])
        has: Array = np.isin(self.records["call"], calls) & self.flagged(Flag.CONTAINER)
        custom_backward = (self.records["kind"] == OP) & (self.records["phase"] == 1)
        inner_backward = self.records["parent"][self.flagged(Flag.DURING_BACKWARD) | (self.records["phase"] == 1)]
        has &= ~custom_backward | np.isin(self.records["call"], inner_backward)
        return has

    @functools.cached_property
    def is_leaf_op(self) -> Array:
        return np.asarray((self.records["kind"] == OP) & ~self.has_contents)

    @functools.cached_property
    def is_in_place(self) -> Array:
        """The ops, such as `add_`, whose names say that they write to an argument."""
        return np.asarray(self.where_op(lambda op: op.endswith("_") and not op.endswith("__")) & self.is_leaf_op)

    @functools.cached_property
    def content_counts(self) -> Array:
        """For each forward record, how many calls it made directly."""
        return np.bincount(self.parent[:-1][self.records["phase"] == 0] % len(self.parent), minlength=len(self.parent))

    @functools.cached_property
    def hands_back(self) -> Array:
        """The backward records of calls that returned their first input as it was, as `x.to(x.dtype)` does."""
        records, last_row = self.records, len(self.owner) - 1
        given, made = (np.minimum(records[column], last_row) for column in ("first_input", "first_output"))
        same = self.has_exact_origin[made] & (self.origin[made] == self.origin[given])
        unchanged = (self.digests[made] == self.digests[given]) & (records["end"] > made) & (made > given)
        returned_input = np.append(same & unchanged, False)[self.forward]
        returned_input[:-1] |= (self.forward[:-1] == NONE) & self.ops_with("cast")  # with only backward recorded
        returned_input[:-1] &= ~self.where_op(lambda op: op.startswith("Function."))  # it has a node all the same
        return np.asarray(returned_input & self.is_backward & np.append(unchanged, False))

    # ---- rows ----

    def layouts(self, form: int) -> list[tuple[str, Layout]]:
        if form not in self._layouts:
            self._layouts[form] = [(slot, v) for slot, v in self.trace.form(form).items() if isinstance(v, Layout)]
        return self._layouts[form]

    def inputs(self, record: int) -> list[Slot]:
        return self._slots(record, "inputs", "first_input")

    def outputs(self, record: int) -> list[Slot]:
        return self._slots(record, "outputs", "first_output")

    def all_inputs(self, record: int) -> list[Slot]:
        """The inputs of a record and, for a backward record, those of its forward one too."""
        return [slot for at in {record, int(self.forward[record])} - {NONE} for slot in self.inputs(at)]

    def slot(self, row: int) -> Slot:
        slots, of_row = self._distinct_slots
        name, layout = slots[of_row.item(row)]
        return Slot(name, layout, int(row))

    @functools.cached_property
    def _distinct_slots(self) -> tuple[list[tuple[str, Layout]], Array]:
        """The tensors of all forms, and which of them each row is."""
        slots: list[tuple[str, Layout]] = []
        of_row = np.full(len(self.owner), NONE, np.int32)
        for forms, starts in (("inputs", "first_input"), ("outputs", "first_output")):
            for members in groups(self.records[forms]):
                layouts = self.layouts(int(self.records[forms][members[0]]))
                offsets = np.arange(len(layouts))
                of_row[self.records[starts][members, None] + offsets] = len(slots) + offsets
                slots += layouts
        return slots, of_row

    def summary(self, row: int) -> np.void | None:
        index = self.summary_index[row]
        return None if index == NONE else self.summaries[index]

    def values(self, row: int) -> Array:
        """The elements of a row that has kept them."""
        values = self.trace.values(int(self.trace.tensors["blob"][row]), self.slot(row).layout)
        if self.scale[row] == 1:
            return values
        return np.divide(values, float(self.scale[row]), dtype=values.dtype if values.itemsize >= 4 else np.float32)

    def divided_by(self, scale: Array) -> Dataflow:
        """The same step with each row divided by its loss scale. Digests and `Record`s stay as they were recorded."""
        flow = copy.copy(self)
        flow.scale = np.where(self.roundoff > 0, scale, 1.0)
        rows = np.flatnonzero((flow.scale != 1) & (self.summary_index != NONE))
        summaries = self.summaries[self.summary_index[rows]]
        for name in ("max", "min", "mean", "norm", "sketched_norm"):
            summaries[name] /= flow.scale[rows]
        summaries["sketch"] /= flow.scale[rows, None]
        flow.summaries, flow.summary_index = np.concatenate([self.summaries, summaries]), self.summary_index.copy()
        flow.summary_index[rows] = len(self.summaries) + np.arange(len(rows))
        return flow

    @functools.cached_property
    def has_second_sketch(self) -> Array:
        """See `keys.needs_second_sketch`. Format 1 has none."""
        return np.append(self.trace.transposed[self.trace.tensors["summary"]] != NONE, False)

    def second_sketches(self, rows: Array) -> Array:
        transposed = self.trace.transposed[self.trace.tensors["summary"][rows]]
        return np.asarray(self.summaries["sketch"][transposed] / self.scale[rows, None])

    def statistic(self, name: str) -> Array:
        """One field of the summary of each row; 0 where there is no summary."""
        return np.asarray(np.append(self.summaries[name], np.zeros(1, SUMMARY[name]))[self.summary_index])

    @functools.cached_property
    def digests(self) -> Array:
        return self.statistic("digest")

    @functools.cached_property
    def has_values(self) -> Array:
        return np.append(self.trace.tensors["blob"] != NONE, False)

    @functools.cached_property
    def lacks_sketch(self) -> Array:
        """The rows that are known only by max, min, mean and norm."""
        return np.asarray(np.append(np.isnan(self.summaries["sketch"][:, 0]), False)[self.summary_index])

    @functools.cached_property
    def roundoff(self) -> Array:
        return self.per_row(lambda _, layout: roundoff(layout.value_dtype))

    @functools.cached_property
    def uses_float16(self) -> bool:
        return bool((self.roundoff == roundoff("float16")).any())

    @functools.cached_property
    def size(self) -> Array:
        return self.per_row(lambda _, layout: layout.size)

    @functools.cached_property
    def requires_grad(self) -> Array:
        return self.per_row(lambda _, layout: layout.requires_grad) > 0

    @functools.cached_property
    def parameter_names(self) -> set[str]:
        """The names, within their modules, of the parameters that got a gradient."""
        forms = np.unique(self.records["outputs"][self.records["kind"] == PARAMETER_GRAD]).tolist()
        return {name for form in forms for name, _ in self.layouts(form)}

    def per_row(self, describe: Callable[[str, Layout], float]) -> Array:
        """A number for each row, from its slot's name and its layout."""
        slots, of_row = self._distinct_slots
        return np.array([*(describe(*slot) for slot in slots), 0.0], np.float64)[of_row]

    def any_row(self, rows: Array) -> Array:
        """For each record, without a spare, whether any of its rows is among those marked."""
        return np.bincount(self.owner[:-1][rows[:-1]], minlength=len(self.records)) > 0

    def largest(self, values: Array, *, outputs: bool) -> Array:
        """For each record, the largest of the values on one side. NaN is passed over."""
        result = np.zeros(len(self.records) + 1)
        rows = np.flatnonzero((self.is_output == outputs) & (values > 0))
        np.maximum.at(result, self.owner[rows], values[rows])
        return result

    def _slots(self, record: int, form: str, start: str) -> list[Slot]:
        layouts, first = self.layouts(self.records[form].item(record)), self.records[start].item(record)
        return [Slot(name, layout, row) for row, (name, layout) in enumerate(layouts, first)]

    def _row_named(self, name: str, record: int, *, is_output: bool) -> int:
        form, start = ("outputs", "first_output") if is_output else ("inputs", "first_input")
        for offset, (slot, _) in enumerate(self.layouts(self.records[form].item(record))):
            if slot == name:
                return int(self.records[start].item(record) + offset)
        return NONE

    # ---- edges ----

    @functools.cached_property
    def origin(self) -> Array:
        """For each row, the output that last wrote or showed its memory, as the run saw it."""
        return np.append(self.trace.tensors["origin"], [NONE])

    @functools.cached_property
    def has_exact_origin(self) -> Array:
        return np.append(self.trace.tensors["exact_origin"] != 0, False)

    @functools.cached_property
    def producer(self) -> Array:
        """For each row, its origin or else the latest earlier op output with its bits. Gradients have no origin."""
        digests, size, rows = self.digests, self.size, np.arange(len(self.owner))
        makers = np.append((self.records["kind"] <= MODULE) & ~self.has_contents, False) & ~self.hands_back
        makes, by_content = self.is_output & makers[self.owner], np.full(len(rows), NONE)
        # A module's input gradient is whole, and recorded, a moment before the op that made it is done with its weight.
        closes_early = self.is_output & self.is_backward[self.owner] & ~makes
        for direction, wanted in ((-1, closes_early), (1, digests != 0)):
            order = np.lexsort((direction * rows, size, digests))
            positions = np.maximum.accumulate(np.where(makes[order], rows, NONE))
            nearest = np.append(order, [NONE])[np.append([NONE], positions[:-1])]
            same = (digests[nearest] == digests[order]) & (size[nearest] == size[order]) & (nearest != NONE)
            by_content[order[same & wanted[order]]] = nearest[same & wanted[order]]
        return np.where(self.origin != NONE, self.origin, by_content)

    def bypassing(self, outputs: Array, inputs: Array) -> Dataflow:
        """The same step, in which what came from these outputs comes from where these inputs did."""
        instead = np.full(len(self.owner), NONE)
        instead[outputs] = inputs
        is_moved = instead[self.producer] != NONE
        flow = copy.copy(self)
        flow.producer = np.where(is_moved, self.producer[instead[self.producer]], self.producer)
        flow.origin, flow.has_exact_origin = np.where(is_moved, NONE, self.origin), self.has_exact_origin & ~is_moved
        for derived in ("_uses_by_origin", "may_be_uninitialised"):  # cached, and made from the old edges
            vars(flow).pop(derived, None)
        return flow

    def gradient_terms(self, row: int) -> list[int]:
        """The rows that autograd summed into this incoming gradient: one from each use of the forward output."""
        record, (slots, slot_of_row) = self.owner.item(row), self._distinct_slots
        forward, is_output = self.forward.item(record), self.is_output[row]
        if forward == NONE or not self.is_backward[record]:
            return []
        value = self._row_named(slots[slot_of_row.item(row)][0], forward, is_output=not is_output)
        if value == NONE:
            return []
        limit, terms = record + _MAX_TRAILING if is_output else record, []
        for use in self.uses(self.origin.item(value) if self.has_exact_origin[value] else value):
            user = self.owner.item(use)
            if self.has_contents[user] or (backward := self._latest_backward(user, limit)) == NONE:
                continue
            if not self.hands_back[backward]:
                terms.append(self._row_named(slots[slot_of_row.item(use)][0], backward, is_output=True))
        return [term for term in terms if term != NONE]

    def sources(self, row: int) -> list[int]:
        """The rows that a row's elements came from directly."""
        return [int(self.producer[row])] if self.producer[row] != NONE else self.gradient_terms(row)

    @functools.cached_property
    def may_be_uninitialised(self) -> Array:
        """The rows that only show, or partly fill, memory that came from `empty`."""
        return _uninitialised_rows(self)

    @functools.cached_property
    def _uses_by_origin(self) -> tuple[Array, Array]:
        rows = np.flatnonzero((self.origin != NONE) & ~self.is_output)
        rows = rows[np.argsort(self.origin[rows], kind="stable")]
        return self.origin[rows], rows

    @functools.cached_property
    def is_unread(self) -> Array:
        """The outputs of forward ops that no later op reads. The program itself goes on with them, or drops them."""
        is_leaf = np.append(self.is_leaf_op, False)[self.owner]
        unread = self.is_output & is_leaf & ~self.is_backward[self.owner]
        unread[self.producer[is_leaf & ~self.is_output]] = False
        return np.asarray(unread)

    def uses(self, row: int) -> list[int]:
        origins, rows = self._uses_by_origin
        return list(rows[origins.searchsorted(np.int32(row)) : origins.searchsorted(np.int32(row + 1))].tolist())

    @functools.cached_property
    def _backward_by_forward(self) -> Array:
        backward = np.flatnonzero(self.is_backward & (self.forward != NONE))
        return np.sort(self.forward[backward].astype(np.int64) << 32 | backward)

    def _latest_backward(self, forward: int, before: int) -> int:
        position = int(self._backward_by_forward.searchsorted(forward << 32 | before)) - 1
        key: int = self._backward_by_forward.item(position) if position >= 0 else NONE
        return key & 0xFFFFFFFF if key >> 32 == forward else NONE

    def backward_of(self, forward: int) -> int:
        return self._latest_backward(forward, len(self.records))


def _uninitialised_rows(flow: Dataflow) -> Array:
    """Follows memory that came from `empty`, whose contents differ from run to run and mean nothing."""
    # `fresh` rows lie in memory that is not yet wholly written. Of those, `unsure` rows show the unwritten part.
    fresh, unsure = np.zeros(len(flow.owner), bool), np.zeros(len(flow.owner), bool)
    makers = flow.ops_with("uninitialised") & ~flow.is_backward[:-1]
    made = flow.is_output & np.append(makers, False)[flow.owner] | _unexplained_destinations(flow)
    if (leaves_rest := flow.ops_with("fills_a_part")).any():  # in older releases of torch, of a buffer of its own
        is_whole = flow.is_output & (flow.per_row(lambda slot, _: slot == "1") > 0)
        made |= is_whole & np.append(leaves_rest, False)[flow.owner]
    if not made.any():
        return unsure
    fresh[made] = unsure[made] = True
    shows, overwrites = flow.ops_with("view", "index", "cast"), flow.ops_with("ignores_first", "random")
    receives = flow.ops_with("collective")
    is_out = flow.per_row(lambda slot, _: slot.startswith("mutated.out")) > 0
    extent = flow.size.copy()  # of the memory
    rows = np.flatnonzero((flow.origin != NONE) & ~made)
    for row, origin in zip(rows.tolist(), flow.origin[rows].tolist(), strict=True):
        if not fresh[origin]:
            continue
        record = flow.owner[row]
        extent[row] = extent[origin]
        is_all = flow.size[row] == extent[row]
        if flow.is_output[row] and (receives[record] or is_out[row]) and is_all:
            continue
        fresh[row] = True
        is_destination = overwrites[record] and not flow.is_output[row] and not receives[record]
        unsure[row] |= is_destination or (leaves_rest[record] and is_all)
        is_container = flow.kind(record) != OP or flow.has_contents[record]
        unsure[row] |= is_container or shows[record]
        if shows[record] and row == flow.records["first_input"][record]:
            copies = slice(flow.records["first_output"][record], flow.records["end"][record])
            fresh[copies] = unsure[copies] = True
    # Memory that was freed and taken back is no better, but shows as such only by being filled through a view.
    first_shown = np.where(flow.has_exact_origin, flow.origin, np.arange(len(fresh)))
    destinations = first_shown[flow.per_row(lambda slot, _: slot.startswith("out.")) > 0]
    is_view = np.append(flow.ops_with("view"), False)[flow.owner] & flow.is_output
    views = np.flatnonzero(is_view & np.isin(first_shown, destinations))
    unsure[views] = unsure[flow.records["first_input"][flow.owner[views]]] = True
    return unsure


def _unexplained_destinations(flow: Dataflow) -> Array:
    """In a dump without records of `empty`, the rows that an op fills, since they may have come from one."""
    rows = np.zeros(len(flow.owner), bool)
    if not flow.trace.header.tool.records_every_op:
        writes = flow.where_op(lambda op: op.endswith("_")) & flow.ops_with("index")
        fills = (writes | flow.ops_with("ignores_first")) & ~flow.is_backward[:-1]
        for record in np.flatnonzero(fills).tolist():
            given = [slot.row for slot in flow.inputs(record) if slot.name.partition(".")[0] == "0"]
            rows[given] = True
            rows[[slot.row for slot in flow.outputs(record)]] = writes[record]
    return rows
