"""Replays an op on DTensors from this rank's shards alone.

DTensor may move data between ranks inside an op, and then the local result does not follow from the local inputs.
So a pass always counts, and a failure only where the placements leave it nothing to move.
"""

import copy
import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

from probe import op_facts
from probe.analysis.replay.outcome import Outcome
from probe.records import Record, tensors_of

_MAY_COMMUNICATE = Outcome("not_checked", "it works on sharded tensors, and may have used other ranks' shards")


def replay_locally(
    replay: Callable[[Record, Record | None], Outcome], record: Record, forward: Record | None
) -> Outcome:
    shardings = _shardings(record, forward)
    if not any(shardings.values()):
        return replay(record, forward)
    outcome = replay(as_local(record), forward and as_local(forward))
    is_open = outcome.status == "failed" and not _is_local(record.op, shardings)
    return _MAY_COMMUNICATE if is_open or outcome.reason.startswith("replaying it raised") else outcome


def _shardings(record: Record, forward: Record | None) -> dict[str, Any]:
    """By slot: "0" is an input, "out.0" an output, and "grad.0" and "grad.out.0" are their gradients."""
    sides = {"": (forward or record).inputs, "out.": (forward or record).outputs}
    sides |= {"grad.out.": record.inputs, "grad.": record.outputs} if forward else {}
    return {role + slot: info._layout.sharding for role, side in sides.items() for slot, info in tensors_of(side)}


def as_local(record: Record) -> Record:
    """The same record, with its shards as plain tensors."""

    def local(side: Mapping[str, Any]) -> dict[str, Any]:
        infos = {slot: copy.copy(info) for slot, info in tensors_of(side)}
        for info in infos.values():
            info._layout = dataclasses.replace(info._layout, sharding=None)
        return {**side, **infos}

    return dataclasses.replace(record, inputs=local(record.inputs), outputs=local(record.outputs))


def _is_local(op: str, shardings: Mapping[str, Any]) -> bool:
    facts, name = op_facts.table("sharded"), op_facts.base_name(op)
    if not all(shardings.values()) or len({str(sharding.get("mesh")) for sharding in shardings.values()}) > 1:
        return False
    placements = {slot: [_short(how, s["global_shape"]) for how in s["placements"]] for slot, s in shardings.items()}
    alike = {(*places, *shardings[slot]["global_shape"]) for slot, places in placements.items()}
    if name in facts["elementwise"] and len(alike) == 1 and "partial" not in next(iter(alike)):
        return True
    for axis in zip(*placements.values(), strict=False):  # of the mesh
        found = dict(zip(placements, axis, strict=True)).items()
        if set(axis) != {"whole"} and not any(found <= plan.items() for plan in facts["plans"].get(name, ())):
            return False
    return True


def _short(placement: str, shape: list[int]) -> str | int:
    """A shard's axis counts from the end, so that it does not depend on the number of batch axes."""
    if axis := re.fullmatch(r"Shard\(dim=(\d+)\)", placement):
        return int(axis[1]) - len(shape)
    return "whole" if "Replicate" in placement else "partial" if "Partial" in placement else placement
