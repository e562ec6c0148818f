"""The module trees of two programs side by side, with each pair of modules in one row."""

from typing import NamedTuple

import numpy as np

from probe.analysis.dataflow import MODULE, Dataflow
from probe.analysis.grades import Measurement
from probe.analysis.rows import RecordTable
from probe.store.schema import NONE


class ModuleCall(NamedTuple):
    """The first call of a module."""

    record: int
    path: str
    class_name: str
    depth: int  # how many modules are around it


class ModuleRow(NamedTuple):
    """A module of the target, of the golden, or a pair."""

    target: ModuleCall | None
    golden: ModuleCall | None
    is_lower_bound: bool = False  # the error of the pair's outputs, if their elements lie in another order


def paired_modules(table: RecordTable) -> list[ModuleRow]:
    """In the target's order. A module that only the golden has comes just before the golden's next paired one."""
    assert table.golden is not None and table.graded.partners is not None
    ours, theirs = _first_calls(table.target), _first_calls(table.golden)
    partners: dict[str, str] = {}
    for path, call in ours.items():
        partner = int(table.graded.partners.record[call.record])
        if partner != NONE and table.golden.kind(partner) == MODULE:
            partners[path] = table.golden.module(partner)
    paired, lone_before, waiting = set(partners.values()), {}, list[ModuleRow]()
    for path, call in theirs.items():
        if path in paired:
            lone_before[path], waiting = waiting, []
        else:
            waiting.append(ModuleRow(None, call))
    rows = []
    for path, call in ours.items():
        if path in partners:
            rows += lone_before.pop(partners[path], [])
            used = table.graded.partners.row_measurement[[slot.row for slot in table.target.outputs(call.record)]]
            rows.append(ModuleRow(call, theirs.get(partners[path]), Measurement.STATISTICS in used))
        else:
            rows.append(ModuleRow(call, None))
    return rows + waiting


def _first_calls(flow: Dataflow) -> dict[str, ModuleCall]:
    """By path, in the order in which they began."""
    records = np.flatnonzero(flow.of_kind(MODULE) & ~flow.in_backward)
    records = records[np.unique(flow.records["module"][records], return_index=True)[1]]
    calls: dict[str, ModuleCall] = {}
    for record in records[np.argsort(flow.records["call"][records])].tolist():
        outer = int(flow.parent[record])
        around = None if outer == NONE else calls.get(flow.module(outer))
        depth = 0 if around is None else around.depth + 1
        calls[flow.module(record)] = ModuleCall(record, flow.module(record), flow.op(record), depth)
    return calls
