"""The collectives of one trace, in a form that is small enough to gather from all ranks and pair."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from probe import op_facts
from probe.analysis.dataflow import Dataflow
from probe.rank_lists import unpacked
from probe.records import Array, Layout
from probe.store.schema import NONE, Status
from probe.store.trace import Trace

CallKey = tuple[tuple[Any, ...], int]

_PREFIX = "Distributed."
_BATCHED = ("Distributed.isend", "Distributed.irecv")


@dataclass(frozen=True, slots=True)
class CollectiveRecord:
    """One rank's part in one collective. The parts of a call have the same `key`, whatever step each falls in."""

    channel: tuple[Any, ...]  # a group, or a sender and a receiver: all its members make its calls in the same order
    sequence: int
    step: int
    rank: int
    record: int
    op: str  # without its prefix
    pattern: str  # see support_ops/distributed.yaml
    group: Sequence[int]  # in the group's order; for point-to-point, the sender and then the receiver
    root: int | None
    reduce: str | None
    sends: Sequence[int]  # rows of `tensors` that it contributes. Its other inputs are only destinations.
    receives: Sequence[int]  # rows that hold its result. Its other outputs mean nothing.
    is_bucket: bool = False  # one of DDP's; the `reduce_gradients` that follows shows the same by parameter
    is_finished: bool = True  # the program was seen to wait for it, or to go on
    has_raised: bool = False

    @property
    def key(self) -> CallKey:
        return self.channel, self.sequence

    @property
    def is_message(self) -> bool:
        return self.pattern in ("send", "recv")

    @property
    def senders(self) -> Sequence[int]:
        """The ranks whose data makes up the result."""
        if self.is_message:
            return self.group[:1]
        return (self.root,) if self.root is not None and self.pattern in ("broadcast", "scatter") else self.group


def collectives_of(trace: Trace) -> list[CollectiveRecord]:
    """A file's collectives as they were entered. A receive from any rank that never arrived is left out."""
    records = trace.records
    known = op_facts.table("distributed")
    ops = [op for op in np.unique(records["op"]).tolist() if trace.string(op).removeprefix(_PREFIX) in known]
    ops = [op for op in ops if trace.string(op).startswith(_PREFIX)]
    later: dict[int, dict[str, Any]] = {}
    for note in trace.notes:
        if note["kind"] in ("sender", "unfinished collective"):
            data: Any = note["data"]
            later[data["call"]] = data
    chosen = np.flatnonzero(np.isin(records["op"], ops) & (records["phase"] == 0) & (records["kind"] == 0))
    with trace.reader.explaining_damage():
        found = [_collective(trace, index, later.get(int(records["call"][index]), {})) for index in chosen.tolist()]
    return [collective for collective in found if collective is not None]


def _collective(trace: Trace, index: int, later: dict[str, Any]) -> CollectiveRecord | None:
    row = trace.records[index]
    detail, op = trace.detail(int(row["detail"])) | later, trace.string(int(row["op"])).removeprefix(_PREFIX)
    if detail.get("sequence") is None:
        return None
    facts, group, root = op_facts.table("distributed")[op], unpacked(detail["group"]), detail.get("root")
    pattern, channel = facts.get("pattern", op), (detail.get("channel", ""), group)
    if pattern in ("send", "recv"):
        group = (trace.rank, detail["peer"]) if pattern == "send" else (detail["peer"], trace.rank)
        channel = (*channel, *group, detail.get("tag", 0))  # type: ignore[assignment]
    slots = [slot for slot, value in trace.form(int(row["inputs"])).items() if isinstance(value, Layout)]
    sent = "0" if detail.get("functional") else facts.get("sends")
    sends = [at for at, slot in enumerate(slots, int(row["first_input"])) if slot.partition(".")[0] == sent]
    outputs, is_root = range(int(row["first_output"]), int(row["end"])), root == trace.rank
    return CollectiveRecord(
        channel,
        detail["sequence"],
        trace.step,
        trace.rank,
        index,
        op,
        pattern,
        group,
        root,
        detail.get("reduce"),
        range(sends[0], sends[-1] + 1) if sends and (pattern != "broadcast" or is_root) else range(0),
        outputs if pattern not in ("reduce", "gather") or is_root else range(0),
        bool(detail.get("bucket")),
        "raised" not in later and _has_ended(trace, index, outputs),
        bool(later.get("raised")),
    )


def _has_ended(trace: Trace, index: int, outputs: range) -> bool:
    """Whether a collective ended. A complete step notes those that did not; in others, the result is missing."""
    if trace.reader.status is Status.COMPLETE:
        return True
    if outputs:
        return bool((trace.tensors["summary"][outputs.start : outputs.stop] != NONE).any())
    # Without a result, it shows only by the program going on. The other messages of a batch start without waiting.
    ops = (trace.string(int(op)) for op in trace.records["op"][index + 1 :])
    is_batched = trace.string(int(trace.records["op"][index])) in _BATCHED
    return any(not is_batched or op not in _BATCHED for op in ops)


_DRY_RUN = re.compile(r"distributed[/\\]pipelining[/\\]\w+\.py:\d+ in _(initialize_\w*stages?|\w+_inference)$")


def rows_of_dry_runs(flow: Dataflow) -> Array:
    """The rows from `torch.distributed.pipelining` learning its shapes, which it does on uninitialised memory."""
    stacks = np.unique(flow.records["stack"]).tolist()
    dry = [stack for stack in stacks if any(map(_DRY_RUN.search, flow.trace.stack(stack).frames))]
    return np.asarray(np.append(np.isin(flow.records["stack"], dry), False)[flow.owner])
