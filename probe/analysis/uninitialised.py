"""Follows memory that came from `empty`, whose contents differ from run to run and mean nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from probe.records import KINDS, Array
from probe.store.schema import NONE

if TYPE_CHECKING:
    from probe.analysis.dataflow import Dataflow


def uninitialised_rows(flow: Dataflow) -> Array:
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
        is_container = KINDS[flow.kind(record)] != "op" or flow.has_contents[record]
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
    """mindstudio-probe has no record of `empty`, so what an op fills may have come from one."""
    rows = np.zeros(len(flow.owner), bool)
    if "tool" in flow.trace.header:
        writes = flow.where_op(lambda op: op.endswith("_")) & flow.ops_with("index")
        fills = (writes | flow.ops_with("ignores_first")) & ~flow.is_backward[:-1]
        for record in np.flatnonzero(fills).tolist():
            given = [slot.row for slot in flow.inputs(record) if slot.name.partition(".")[0] == "0"]
            rows[given] = True
            rows[[slot.row for slot in flow.outputs(record)]] = writes[record]
    return rows
