"""The records of one file as the page's scripts take them: in columns, with each text stored once."""

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from probe.analysis.dataflow import MODULE, Dataflow
from probe.analysis.grades import Grade, Measurement
from probe.analysis.paths import loss_record
from probe.analysis.rows import Entry, RecordTable, SlotPair, SlotValue
from probe.errors import printable
from probe.records import Array, Layout
from probe.report.html_paths import Links
from probe.report.stacks import shown_frames
from probe.store.schema import NONE
from probe.store.trace import Trace

_SLOTS = 40  # of one record; an optimizer's step has several for each parameter
_VALUE_CHARACTERS = 300
_SIGNS = {Measurement.SKETCH: "≈ ", Measurement.STATISTICS: "≥ "}
_NEIGHBOURS = 25  # records on each side of a suspect, which are never left out in favour of others


def file_data(
    table: RecordTable, links: Links, named: Collection[int], allowance: int, with_statistics: int
) -> dict[str, Any]:
    """About `allowance` records, of which `with_statistics` carry the figures of each tensor.

    The `named` records of the target are among them, since other parts of the page lead to those.
    """
    loss = loss_record(table.target)
    named_entries = np.flatnonzero(np.isin(table.order[:, 0], list({*named, loss} - {NONE})))
    kept = np.union1d(_most_telling(table, np.arange(len(table.order)), allowance), named_entries)
    place_of = dict(zip(table.order[named_entries, 0].tolist(), kept.searchsorted(named_entries).tolist(), strict=True))
    detailed = np.searchsorted(kept, _most_telling(table, kept, with_statistics))
    chosen = list(map(Entry._make, table.order[kept].tolist()))
    names = [table.names(entry) for entry in chosen]
    is_golden = table.order[kept, 0] == NONE
    flows = table.target, table.golden or table.target
    rows = np.where(is_golden, len(table.target.records) + table.order[kept, 1], table.order[kept, 0])
    records = np.concatenate([flow.records for flow in flows])[rows]

    def distinct(column: str, describe: Callable[[Trace, int], Any]) -> dict[str, Any]:
        keys, numbers = np.unique(records[column].astype(np.int64) << 1 | is_golden, return_inverse=True)
        return {"values": [describe(flows[key & 1].trace, key >> 1) for key in keys.tolist()], "of": numbers.tolist()}

    remarks = table.graded.remarks
    return {
        "total": len(table.order),
        "position": np.diff(kept, prepend=0).tolist(),  # as steps, which compress to nothing
        "name": [printable(ours or theirs or "") for ours, theirs in names],
        "goldenName": {n: printable(b) for n, (a, b) in enumerate(names) if a and b and a != b},
        "placeOf": place_of,
        "loss": place_of.get(loss),
        "links": links.among(table.order[kept]),
        "call": np.diff(records["call"].astype(np.int64) * 2 + is_golden, prepend=0).tolist(),
        "isOwn": (records["kind"] >= MODULE).astype(int).tolist(),  # of its module itself, and not of an op in it
        "grade": table.grades[kept].tolist(),
        "phase": np.concatenate([_phases(flow) for flow in flows])[rows].tolist(),
        "measure": figures(table.measures[kept]),
        "limit": figures(table.limits[kept]),
        "remark": {n: printable(remarks[entry.target]) for n, entry in enumerate(chosen) if entry.target in remarks},
        "module": distinct("module", lambda trace, index: printable(trace.string(index))),
        "stack": distinct("stack", _stack),
        "inputs": distinct("inputs", _form),
        "outputs": distinct("outputs", _form),
        "slots": {n: slot_rows(table, chosen[n]) for n in detailed.tolist()},
    }


def figures(values: Array) -> str:
    """Three digits of each, with "nan" and "inf", which JSON lacks."""
    return " ".join(map("{:.3g}".format, values.tolist()))


def slot_rows(table: RecordTable, entry: Entry) -> list[list[str]]:
    """A row for each slot: its label, its value or type and its statistics in each run, and its error."""
    pairs = list(table.slots(entry))
    shown = list(range(len(pairs)))
    if len(pairs) > _SLOTS:  # those with the largest errors
        shown = sorted(sorted(shown, key=lambda n: -np.nan_to_num(pairs[n].error))[:_SLOTS])
    rows = [_slot_row(table, entry, pairs[n]) for n in shown]
    if len(pairs) > _SLOTS:
        rows.append([f"{len(pairs) - _SLOTS:,} more", "", "", "", "", ""])
    return rows


def _slot_row(table: RecordTable, entry: Entry, pair: SlotPair) -> list[str]:
    trace, record = table.record_of(entry)
    keywords = trace.detail(int(trace.records["detail"][record])).get("keywords", {}) if pair.side == "input" else {}
    label = f"{pair.side} {keywords.get(pair.either.slot, pair.either.slot)}"
    if math.isnan(pair.error):
        ours, theirs = pair.target, pair.golden
        error = "differs" if ours and theirs and ours.row == NONE and _value(ours.value) != _value(theirs.value) else ""
    else:
        error = f"{pair.error:.1e}" if 0 < pair.error < math.inf else "unlike" if pair.error else "0"
        measurement = table.measurement(pair)
        if pair.error < math.inf and measurement in _SIGNS and (pair.error or measurement is Measurement.STATISTICS):
            error = f"{_SIGNS[measurement]}{error}"
    return [printable(label), *_held(table.target, pair.target), *_held(table.golden, pair.golden), error]


def _held(flow: Dataflow | None, held: SlotValue | None) -> tuple[str, str]:
    if flow is None or held is None:
        return "", ""
    if held.row == NONE:
        return _value(held.value), ""
    if (summary := flow.summary(held.row)) is None:
        return _value(held.value), "no statistics"
    high, low, mean, norm, _, nans, infs, *_ = summary.item()
    nonfinite = "".join(f"{count:,} {kind}, " for count, kind in ((nans, "NaN"), (infs, "Inf")) if count > 0)
    return _value(held.value), f"{nonfinite}min {low:.6g}, max {high:.6g}, mean {mean:.6g}, norm {norm:.6g}"


def _value(value: Any) -> str:
    text = f"{value.dtype}{list(value.shape)} {value.device}" if isinstance(value, Layout) else repr(value)
    return printable(text if len(text) <= _VALUE_CHARACTERS else f"{text[:_VALUE_CHARACTERS]}...")


def _phases(flow: Dataflow) -> Array:
    """As a reader sees them: 0 is forward, 1 backward with the calls that it makes, and 2 the optimizer."""
    in_optimizer = flow.optimizer_steps | np.append(flow.optimizer_steps, False)[flow.parent[:-1]]
    return np.where(in_optimizer, 2, flow.in_backward[:-1])


def _form(trace: Trace, index: int) -> list[list[str]]:
    return [[printable(slot), _value(value)] for slot, value in list(trace.form(index).items())[:_SLOTS]]


def _stack(trace: Trace, index: int) -> list[str]:
    stack = trace.stack(index)
    return [printable(text) for text in (stack.source, stack.code, *shown_frames(stack.frames))]


def _most_telling(table: RecordTable, among: Array, allowance: int) -> Array:
    """The suspects and their neighbours, then the gravest record of each stretch, which keeps a chart's outline."""
    if len(among) <= allowance:
        return among
    grades = table.grades[among]
    suspects = np.flatnonzero(grades == Grade.SUSPECT)
    near = (suspects[:, None] + np.arange(-_NEIGHBOURS, _NEIGHBOURS + 1)).clip(0, len(among) - 1).reshape(-1)
    close = np.union1d(suspects, near[: allowance // 2])
    stretch = np.arange(len(among)) * max(allowance - len(close), 1) // len(among)
    order = np.lexsort((np.nan_to_num(table.measures[among]), grades, stretch))
    gravest = order[np.append(np.diff(stretch) > 0, True)]
    return np.asarray(among[np.union1d(close, gravest)])
