"""Tells which rank's term of a DTensor's partial sum is wrong, by replaying the product on that rank's own shards."""

from __future__ import annotations

import dataclasses

from probe.analysis.dataflow import Dataflow
from probe.analysis.shards.placements import locate
from probe.analysis.tolerances import rule_name
from probe.records import Record, TensorInfo
from probe.store.schema import NONE

_ADDEND_SLOTS = {"matrix_product": "2", "matrix_product_added": "0"}


def failure_of_term(flow: Dataflow, record: int) -> str | None:
    """How the replay fails, if it can be made and does."""
    forward, addend = int(flow.forward[record]), _ADDEND_SLOTS.get(rule_name(flow.op(record)))
    if forward == NONE or addend is None or flow.content_counts[forward]:  # the latter has moved its operands first
        return None
    slots = [*flow.inputs(forward), *flow.outputs(forward)]
    if not all(slot.layout.sharding and flow.trace.tensors["blob"][slot.row] != NONE for slot in slots):
        return None
    from probe.analysis.ranks.local_replay import as_local  # these import torch
    from probe.analysis.replay import replay

    # Each term gets an equal share of a replicated bias.
    bias, result = next((slot for slot in slots[:-1] if slot.name == addend), slots[-1]), slots[-1]
    ours, theirs = (locate(slot.layout.sharding or {}) for slot in (bias, result))
    if ours is None or theirs is None:
        return None
    share = ours.weight / theirs.weight if forward == record else 1.0
    with flow.trace.reader.opened():
        earlier = None if forward == record else as_local(flow.trace.record(forward))
        settings = flow.trace.header.get("settings", {})
        outcome = replay(_with_share(as_local(flow.trace.record(record)), addend, share), earlier, settings=settings)
    return outcome.reason if outcome.status == "failed" else None


def _with_share(record: Record, slot: str, share: float) -> Record:
    whole = record.inputs.get(slot)
    if share == 1 or not isinstance(whole, TensorInfo):
        return record
    part = TensorInfo(whole._layout, whole._summary, lambda: (whole.numpy() * share).astype(whole.numpy().dtype))
    return dataclasses.replace(record, inputs={**record.inputs, slot: part})
