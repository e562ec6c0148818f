"""Live checks for the tasks that keep only the tensors of the records that go wrong."""

import math
from pathlib import Path

from probe import op_facts
from probe.analysis.dataflow import Dataflow
from probe.analysis.nonfinite import what_it_makes
from probe.errors import ProbeError
from probe.records import Flag, Record, tensors_of
from probe.store.dump import as_dump
from probe.store.mindstudio.tables import matches_checksum
from probe.store.trace import Trace


class _Limited:
    """A live check that keeps up to `limit` records in the whole run; -1 means all."""

    def __init__(self, limit: int, kind: str) -> None:
        self._left, self._kind = math.inf if limit < 0 else limit, kind

    def begin_step(self, step: int, rank: int) -> bool:
        return self._left > 0

    def inspect(self, record: Record, forward: Record | None) -> str | None:
        has_contents = record.kind == "op" and record._flags & Flag.CONTAINER
        is_leaf = record.opaque or (record.kind == self._kind and not has_contents)
        reason = self._reason(record, forward) if self._left > 0 and is_leaf else None
        if reason is not None:
            self._left -= 1
        return reason

    def end_step(self) -> list[tuple[str, str]]:
        return []

    def _reason(self, record: Record, forward: Record | None) -> str | None:
        raise NotImplementedError


class OverflowCheck(_Limited):
    """Task `overflow_check`: keeps the records that make a NaN or an Inf."""

    needs_forward = True

    def _reason(self, record: Record, forward: Record | None) -> str | None:
        return what_it_makes(record, forward)


class DepartureCheck(_Limited):
    """`bench_path`: keeps the first outputs whose bits differ from those of the same record in an earlier dump."""

    needs_forward = False

    def __init__(self, golden: Path, limit: int, kind: str) -> None:
        super().__init__(limit, kind)
        try:
            self._golden = as_dump(golden)
        except ProbeError as error:
            raise ProbeError(f"bench_path must be an earlier dump: {error}") from None
        first = self._golden.files()[0]
        flow = None if first.header.tool.always_sketches else Dataflow(Trace(first))
        if flow and flow.lacks_sketch.any() and not flow.trace.has_checksums:
            raise ProbeError(f"bench_path {golden} holds no checksums. Record it with summary_mode md5.")
        self._flow: Dataflow | None = None
        self._indices: dict[str, int] = {}
        self._unknown = 0

    def begin_step(self, step: int, rank: int) -> bool:
        reader = self._golden.file(step, rank)
        self._flow, self._unknown = Dataflow(Trace(reader)) if reader else None, 0
        self._indices = self._flow.trace.rows_by_name() if self._flow else {}
        return super().begin_step(step, rank)

    def end_step(self) -> list[tuple[str, str]]:
        message = f"bench_path has no record of the same name for {self._unknown:,} records, so none of those was kept"
        return [("bench_path", message)] if self._unknown else []

    def _reason(self, record: Record, forward: Record | None) -> str | None:
        index = self._indices.get(op_facts.respell_operators(record.name))
        if self._flow is None or index is None or self._flow.records["flags"][index] & Flag.UNRELIABLE.value:
            self._unknown += 1
            return None
        flow = self._flow
        theirs = {slot.name: slot for slot in flow.outputs(index)}
        for name, info in tensors_of(record.outputs):
            slot, ours = theirs.get(name), info._summary
            if slot is None or ours is None or name in op_facts.ignored_outputs(record.op):
                continue
            summary = flow.summary(slot.row)
            if summary is not None and not flow.may_be_uninitialised[slot.row]:
                same_layout = (slot.layout.dtype, slot.layout.shape) == (info.dtype, info.shape)
                same_bits = bool(summary["digest"] == ours["digest"])
                if flow.lacks_sketch[slot.row]:
                    same_bits = matches_checksum(info, int(summary["digest"]), is_gradient=record.phase == "backward")
                if not same_layout or not same_bits:
                    return f"output {name} differs from bench_path's"
        return None
