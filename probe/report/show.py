"""`msprobe show`: what a dump holds, as an overview with its module tree, or as single records."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from probe.errors import as_ranges, counted
from probe.records import KINDS, Flag, TensorInfo
from probe.store.dump import Dump
from probe.store.schema import NONE
from probe.store.trace import Trace

_CIRCUMSTANCES = {
    Flag.DURING_BACKWARD: "during backward",
    Flag.RECOMPUTED: "recomputed",
    Flag.OPAQUE: "opaque",
    Flag.UNFINISHED: "unfinished",
    Flag.TRANSFORMED: "under torch.func",
}


@dataclass
class _Node:
    """A module path. Its counts include the modules beneath it, except for `calls`."""

    classes: list[str] = field(default_factory=list)
    children: "dict[str, _Node]" = field(default_factory=dict)
    calls: int = 0
    ops: int = 0
    with_nan: int = 0

    def lineage(self, path: str) -> "list[_Node]":
        nodes = [self]
        if not path:
            return nodes
        for part in path.split("."):
            nodes.append(nodes[-1].children.setdefault(part, _Node()))
        return nodes


def overview(dump: Dump, trace: Trace) -> Iterator[str]:
    recorded = f"task {trace.header.task}, level {trace.header.level}"
    yield f"{dump.path}: {recorded}, step {as_ranges(dump.steps)}, rank {as_ranges(dump.ranks)}"
    backward = int(np.count_nonzero(trace.records["phase"]))
    yield f"Step {trace.step}, rank {trace.rank}: {counted(len(trace), 'record')}, {backward:,} of them backward"
    if not len(trace):
        return
    rows = list(_tree_rows("", _module_tree(trace), 0))
    width = max(len(label) for label, _ in rows)
    yield f"{'module':{width}}  {'calls':>6}  {'ops':>7}"
    for label, node in rows:
        alarm = f"  NaN in {counted(node.with_nan, 'record')}" if node.with_nan else ""
        yield f"{label:{width}}  {f'{node.calls:,}' if node.calls else '':>6}  {node.ops:>7,}{alarm}"


def listing(matches: Iterable[tuple[Trace, int]]) -> Iterator[str]:
    for trace, row in matches:
        record = trace.record(row)
        circumstances = [text for flag, text in _CIRCUMSTANCES.items() if record._flags & flag]
        yield f"{record.name}    " + ", ".join([f"step {record.step}", f"rank {record.rank}", *circumstances])
        if place := ", ".join(filter(None, (record.module, record.source))):
            yield f"  in {place}"
        sides = (("input", record.inputs), ("output", record.outputs))
        slots = [(f"{side}.{slot}", value) for side, values in sides for slot, value in values.items()]
        width = min(max((len(label) for label, _ in slots), default=0), 48)
        for label, value in slots:
            text = repr(value) if isinstance(value, TensorInfo) else f"{value!r:.200}"
            yield f"  {label:{width}}  {text}"
        if record.error:
            yield f"  raised {record.error}"


def _module_tree(trace: Trace) -> _Node:
    root, with_nan = _Node(), _records_with_nan(trace)
    columns = trace.records[["kind", "phase", "op", "module"]].tolist()
    for row in np.argsort(trace.records["call"], kind="stable").tolist():  # as they began, not as they ended
        kind, is_backward, op, module = columns[row]
        lineage = root.lineage(trace.string(module))
        for node in lineage:
            if KINDS[kind] == "op" and not is_backward:
                node.ops += 1
            if row in with_nan:
                node.with_nan += 1
        if KINDS[kind] == "module":
            if not is_backward:
                lineage[-1].calls += 1
            if trace.string(op) not in lineage[-1].classes:
                lineage[-1].classes.append(trace.string(op))
    return root


def _records_with_nan(trace: Trace) -> set[int]:
    """The records that hold a NaN. An Inf is no alarm, since attention masks are full of them."""
    summaries = trace.tensors["summary"]
    known = summaries != NONE
    return set(trace.owners[known][trace.summaries["nan_count"][summaries[known]] > 0].tolist())


def _tree_rows(name: str, node: _Node, depth: int) -> Iterator[tuple[str, _Node]]:
    classes = ", ".join(node.classes)
    yield "  " * depth + (f"{name} ({classes})" if name and classes else name or classes or "(root)"), node
    for part, child in node.children.items():
        yield from _tree_rows(part, child, depth + 1)
