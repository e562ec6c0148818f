"""Divides a run into passes: the calls of the model, each with the grid of token ids that it was given.

A pass begins where tokens are looked up, so the loop over them may be inside a module or outside.
The tokens of a run, padding included, are numbered through all its passes, in the order in which they lie in the grids.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from probe import op_facts
from probe.analysis.dataflow import MODULE, OP, Dataflow, Slot
from probe.dtypes import roundoff
from probe.records import Array
from probe.store.schema import NONE
from probe.summary.tokens import Shape, attachment_name, may_hold_tokens

_LOOKUPS_TRIED = 4  # tokens, positions, segments and perhaps one more kind


@dataclass(frozen=True, eq=False)
class Pass:
    """One call of the model."""

    flow: Dataflow
    records: Array  # its forward records, in the order in which they ended
    source: Slot  # the ids, or else the floating-point input
    grid: Shape
    first: int  # the number of its first token

    @property
    def size(self) -> int:
        return math.prod(self.grid)

    @property
    def has_ids(self) -> bool:
        return not roundoff(self.source.layout.dtype)

    @functools.cached_property
    def has_ops(self) -> bool:
        """Whether every op has a record, so that tensors can be followed from one module to the next."""
        return not self.flow.trace.header.leaves_out_ops and bool((self.flow.records["kind"][self.records] == OP).any())

    @functools.cached_property
    def modules(self) -> list[int]:
        """The records of its modules, in the order in which they began."""
        found = self.records[self.flow.records["kind"][self.records] == MODULE]
        return list(found[np.argsort(self.flow.records["call"][found])].tolist())

    @functools.cached_property
    def weights(self) -> int:
        """Differs between two models, and after an update. Experts take turns, so they are left out."""
        flow = self.flow
        steady = (record for record in self.modules if "expert" not in flow.module(record))
        rows = [slot.row for record in steady for slot in flow.inputs(record) if slot.name == "weight"]
        return hash(frozenset(flow.digests[rows].tolist()))

    @functools.cached_property
    def reads_earlier_pass(self) -> bool | None:
        """Whether an op reads what an earlier pass computed, as from a cache. None if the records cannot tell."""
        flow, records = self.flow, self.flow.records
        earlier = np.flatnonzero(records["kind"][: self.records[0]] == MODULE)
        if not earlier.size or not self.has_ops:
            return None
        rows = np.arange(records["first_input"][self.records[0]], records["end"][self.records[-1]])
        origins = flow.origin[rows[~flow.is_output[rows] & (flow.roundoff[rows] > 0)]]
        makers = flow.owner[origins[origins != NONE]]
        has_input = records["first_input"] < records["first_output"]
        is_view = np.append(flow.ops_with("view", "cast", "index") & has_input, False)
        while (views := is_view[makers]).any():  # one of a weight or a table ends at no record
            makers[views] = flow.owner[flow.origin[records["first_input"][makers[views]]]]
        return bool(((makers != NONE) & (makers <= earlier[-1]) & (flow.parent[makers] != NONE)).any())


def kept_integers(flow: Dataflow, slot: Slot) -> Array | None:
    """The elements of an integer input, if the dump has them."""
    if flow.has_values[slot.row]:
        return flow.values(slot.row).astype(np.int64)
    read = attached(flow, slot)
    return None if read is None else read().astype(np.int64)


def attached(flow: Dataflow, slot: Slot) -> Callable[[], Array] | None:
    name = attachment_name(slot.name, is_output=bool(flow.is_output[slot.row]))
    return flow.trace.attachments(int(flow.owner[slot.row])).get(name)


def is_integer(slot: Slot) -> bool:
    return slot.layout.dtype.startswith(("int", "uint", "bool"))


def counts_up(values: Array) -> bool:
    """Whether most of these rise by one along some axis, as positions do."""
    steps = (np.diff(values, axis=axis) for axis in range(values.ndim) if values.shape[axis] > 1)
    return any((step == 1).mean() >= 0.5 for step in steps)


def find_passes(flows: list[Dataflow]) -> list[Pass]:
    lookups = [_lookups(flow) for flow in flows]
    table = next((_token_table(flow, found) for flow, found in zip(flows, lookups, strict=True) if found), None)
    passes: list[Pass] = []
    for flow, found in zip(flows, lookups, strict=True):
        sources = list(_model_inputs(flow) if table is None else _token_lookups(flow, found, table))
        for source, records in zip(sources, _divide(flow, sources), strict=True):
            grid = source.layout.shape if is_integer(source) else source.layout.shape[:-1]
            passes.append(Pass(flow, records, source, grid, passes[-1].first + passes[-1].size if passes else 0))
    return passes


class _Lookup(NamedTuple):
    """A call that takes rows of a table."""

    indices: Slot
    table: Slot


def _lookups(flow: Dataflow) -> list[_Lookup]:
    """Those of ops and of modules. A module's stands for that of its op, which may see only this rank's share."""
    is_embedding = np.append(flow.where_op(lambda op: op_facts.base_name(op) == "embedding"), False)
    found: list[_Lookup] = []
    for record in np.flatnonzero((flow.of_kind(MODULE) | is_embedding) & ~flow.in_backward).tolist():
        slots = flow.inputs(record)
        if is_embedding[record]:
            slots.sort(key=lambda slot: not is_integer(slot))
        table = next((slot for slot in slots[1:] if is_embedding[record] or slot.name == "weight"), None)
        if table is None or len(table.layout.shape) != 2 or not is_integer(slots[0]) or not _is_grid(slots[0]):
            continue
        if found and flow.parent[flow.owner[found[-1].indices.row]] == record:
            found.pop()
        found.append(_Lookup(slots[0], table))
    return found


def _token_table(flow: Dataflow, lookups: list[_Lookup]) -> Shape | None:
    """The shape of the table in which tokens are looked up, and not positions or segments."""
    for indices, table in lookups[:_LOOKUPS_TRIED]:
        given = _first_input(flow, _outermost(flow, int(flow.owner[indices.row])))
        if given is not None and flow.digests[given.row] == flow.digests[indices.row]:
            return table.layout.shape
    for indices, table in lookups[:_LOOKUPS_TRIED]:
        values = kept_integers(flow, indices)
        if values is not None and not counts_up(values) and values.any():
            return table.layout.shape
    return None


def _token_lookups(flow: Dataflow, lookups: list[_Lookup], shape: Shape) -> Iterator[Slot]:
    digests: dict[int, int] = {}  # by call of the model, since another table may have the same shape
    for indices, table in lookups:
        model, digest = _outermost(flow, int(flow.owner[indices.row])), flow.digests[table.row]
        if table.layout.shape == shape and digests.setdefault(model, digest) == digest:
            yield indices


def _model_inputs(flow: Dataflow) -> Iterator[Slot]:
    """For a model that shows no look-up: it is compiled, or is given embeddings. Other modules follow it."""
    first = None
    for record in np.flatnonzero(flow.is_model_call & ~flow.in_backward).tolist():
        slot = _first_input(flow, record)
        if slot is not None and _is_grid(slot):
            first = first or (flow.op(record), is_integer(slot))
            if first == (flow.op(record), is_integer(slot)):
                yield slot


def _first_input(flow: Dataflow, record: int) -> Slot | None:
    return next((slot for slot in flow.inputs(record) if may_hold_tokens(slot.name)), None)


def _is_grid(slot: Slot) -> bool:
    axes = len(slot.layout.shape) if is_integer(slot) else len(slot.layout.shape) - 1
    return axes in (1, 2) and slot.layout.size > 0 and slot.layout.storage == "strided"


def _outermost(flow: Dataflow, record: int, after: int = NONE) -> int:
    """The outermost call around a record, of those that began after the call of that number."""
    while (parent := int(flow.parent[record])) != NONE and flow.records["call"][parent] > after:
        record = parent
    return record


def _divide(flow: Dataflow, sources: list[Slot]) -> list[Array]:
    """The forward records of each pass. It lasts until the next, and a call that encloses several is in none."""
    calls, starts, previous = flow.records["call"], [], NONE
    owners = [int(flow.owner[source.row]) for source in sources]
    for record in owners:
        starts.append(calls[_outermost(flow, record, previous)])
        previous = calls[record]
    forward = np.flatnonzero(~flow.in_backward[:-1] & (flow.records["kind"] <= MODULE))
    numbers = np.searchsorted(starts, calls[forward], side="right") - 1
    is_inside = forward < np.append(owners, [len(calls)])[numbers + 1]
    return [forward[(numbers == number) & is_inside] for number in range(len(sources))]
