"""Tells which rank's term of a DTensor's partial sum is wrong, by replaying the product on that rank's own shards."""

from __future__ import annotations

import dataclasses
from typing import Any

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
    from probe.analysis.replay import replay  # imports torch

    # Each term gets an equal share of a replicated bias.
    bias, result = next((slot for slot in slots[:-1] if slot.name == addend), slots[-1]), slots[-1]
    ours, theirs = (locate(slot.layout.sharding or {}) for slot in (bias, result))
    if ours is None or theirs is None:
        return None
    shares = {addend: ours.weight / theirs.weight} if forward == record else {}
    with flow.trace.reader.opened():
        earlier = None if forward == record else _local(flow.trace.record(forward), {})
        settings = flow.trace.header.get("settings", {})
        outcome = replay(_local(flow.trace.record(record), shares), earlier, settings=settings)
    return outcome.reason if outcome.status == "failed" else None


def _local(record: Record, shares: dict[str, float]) -> Record:
    inputs = {slot: _plain(value, shares.get(slot, 1.0)) for slot, value in record.inputs.items()}
    return dataclasses.replace(record, inputs=inputs, outputs={k: _plain(v, 1.0) for k, v in record.outputs.items()})


def _plain(value: Any, share: float) -> Any:
    if not isinstance(value, TensorInfo):
        return value
    fetch = value._fetch if share == 1 else lambda: (value.numpy() * share).astype(value.numpy().dtype)
    return TensorInfo(dataclasses.replace(value._layout, sharding=None), value._summary, fetch)
