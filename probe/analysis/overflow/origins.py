"""Finds where NaN and Inf begin in one trace, and what each beginning goes on to spoil."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from probe.analysis import wording
from probe.analysis.collectives import CallKey, CollectiveRecord
from probe.analysis.dataflow import MODULE, OP, Dataflow
from probe.analysis.nonfinite import HALF_LIMIT, what_it_makes
from probe.analysis.result import Cause
from probe.dtypes import FORMATS
from probe.records import Array
from probe.store.schema import NONE

_MAX_ORIGINS = 50
_FSDP_FOLDER = "/torch/distributed/fsdp/"


@dataclass
class Origin:
    """A record at which NaN or Inf begins, and what it has spoilt so far."""

    record: int
    cause: Cause
    reason: str
    reached: list[int] = field(default_factory=list)  # later records whose outputs it spoils
    first_nan: int = NONE
    absorbers: list[int] = field(default_factory=list)  # records that took it in and gave out ordinary values
    arrival: CollectiveRecord | None = None  # the collective that brought it; only the other ranks can say who made it


class OriginSearch:
    """One pass over the records that hold NaN, Inf or saturated values, in execution order."""

    def __init__(
        self, flow: Dataflow, collectives: Sequence[CollectiveRecord], shared_masks: Collection[CallKey]
    ) -> None:
        """`shared_masks` are the collectives known to bring only a mask's infinities."""
        self.sent: dict[CallKey, Origin | None] = {}  # for each collective that was given any; None for a mask's
        self._flow, self._shared_masks = flow, shared_masks
        self._collectives = {collective.record: collective for collective in collectives}
        self._last_bucket: Origin | None = None
        self._has_nan = flow.statistic("nan_count") > 0
        is_half = flow.per_row(lambda _, layout: layout.dtype == "float16") > 0
        is_pinned = is_half & (np.maximum(flow.statistic("max"), -flow.statistic("min")) == HALF_LIMIT)
        is_destination = (flow.per_row(lambda slot, _: slot.partition(".")[0] == "out") > 0) & ~flow.is_output
        is_nonfinite = self._has_nan | (flow.statistic("inf_count") > 0) | is_pinned
        self._is_nonfinite: Array = is_nonfinite & ~flow.may_be_uninitialised & ~is_destination
        for collective in collectives:  # the rest are destinations, which may hold anything
            rows, record = [*collective.sends, *collective.receives], flow.records[collective.record]
            self._is_nonfinite[record["first_input"] : record["end"]] = False
            self._is_nonfinite[rows] = is_nonfinite[rows]
        self._origins: list[Origin] = []
        self._blame: dict[int, Origin] = {}  # by digest, which also follows a gradient into `.grad`
        self._masks: set[int] = set()

    def origins(self) -> list[Origin]:
        for record in np.unique(self._flow.owner[self._is_nonfinite]).tolist():
            if record in self._collectives:
                self._visit_collective(self._collectives[record])
            elif len(self._origins) < _MAX_ORIGINS:
                self._visit(record)
        # A bucket can leave a moment before the op that filled it is recorded.
        made_here = next((origin for origin in self._origins if origin.arrival is None), None)
        for key, origin in self.sent.items():
            if origin is not None and origin.arrival is not None and origin.arrival.key == key:
                self.sent[key] = made_here
        return self._origins

    def _visit_collective(self, collective: CollectiveRecord) -> None:
        flow, record = self._flow, collective.record
        sends = [row for row in collective.sends if self._is_nonfinite[row]]
        receives = [row for row in collective.receives if self._is_nonfinite[row]]
        origin = next(filter(None, map(self._inherited, sends)), None)
        if origin is None and not collective.is_bucket:
            for row in sends:
                is_summed = flow.digests[row] not in self._masks and collective.reduce in ("sum", "avg")
                if self._has_nan[row] or is_summed:
                    origin = self._add(record, *self._describe_unproduced(row))
                    break
        if sends:
            self.sent[collective.key] = origin
        if origin is None and collective.op == "reduce_gradients":
            origin = self._last_bucket
        if origin is None and receives and collective.key not in self._shared_masks:
            row = max(receives, key=self._has_nan.__getitem__)
            origin = self._add(record, Cause.OVERFLOW, f"its result has {'NaN' if self._has_nan[row] else 'Inf'}")
            origin.arrival = collective
            if sends and collective.is_bucket:
                self.sent[collective.key] = origin
        if origin is None:
            self._masks.update(flow.digests[sends + receives].tolist())
            return
        if collective.is_bucket:
            self._last_bucket = origin
        if origin.record != record and receives:
            origin.reached.append(record)
        self._spoil(origin, record, sends, receives)

    def _visit(self, record: int) -> None:
        flow, forward = self._flow, int(self._flow.forward[record])
        inputs = [slot.row for slot in flow.inputs(record) if self._is_nonfinite[slot.row]]
        outputs = [slot.row for slot in flow.outputs(record) if self._is_nonfinite[slot.row]]
        if forward not in (record, NONE):
            inputs += [s.row for s in (*flow.inputs(forward), *flow.outputs(forward)) if self._is_nonfinite[s.row]]
        passes_on = flow.has_contents[record] or flow.kind(record) > MODULE
        origin = next(filter(None, map(self._inherited, outputs + inputs if passes_on else inputs)), None)
        if origin is None and passes_on and (flow.producer[outputs] != NONE).all():
            # The op that made it answers for it, and may be recorded only a moment later.
            origin = self._origins[-1] if self._origins and flow.is_backward[record] else None
            if origin is None:
                return
        if origin is None:
            origin = self._start(record, inputs, outputs)
            if origin is None:
                self._masks.update(flow.digests[inputs + outputs].tolist())
                return
        elif outputs:
            origin.reached.append(record)
        elif not passes_on:
            origin.absorbers.append(record)
        self._spoil(origin, record, inputs, outputs)

    def _spoil(self, origin: Origin, record: int, inputs: list[int], outputs: list[int]) -> None:
        flow = self._flow
        if origin.first_nan == NONE and self._has_nan[outputs].any():
            origin.first_nan = record
        spoiled = outputs + [row for row in inputs if flow.digests[row] not in self._masks]
        self._blame.update((digest, self._blame.get(digest, origin)) for digest in flow.digests[spoiled].tolist())

    def _inherited(self, row: int) -> Origin | None:
        flow = self._flow
        rows = [row, *(source for source in flow.sources(row) if self._is_nonfinite[source])]
        origin = next((self._blame[digest] for digest in flow.digests[rows].tolist() if digest in self._blame), None)
        is_untraced = len(rows) == 1 and flow.digests[row] not in self._masks
        # Unrecorded ops and sums of gradients hide the way, but an earlier origin is the likely one.
        return origin or (self._origins[-1] if self._origins and is_untraced and self._may_follow(row) else None)

    def _may_follow(self, row: int) -> bool:
        return bool(self._has_nan[row] or self._flow.is_backward[: self._flow.owner[row] + 1].any())

    def _start(self, record: int, inputs: list[int], outputs: list[int]) -> Origin | None:
        flow, trace, forward = self._flow, self._flow.trace, int(self._flow.forward[record])
        unproduced = [row for row in inputs if flow.owner[row] == record and flow.digests[row] not in self._masks]
        if unproduced and self._fills_buffers(record):
            return None
        # An Inf that comes from outside is taken for a mask, unless this op is none that masks go into.
        takes_masks = bool(flow.traits(record) & {"view", "index", "cast", "takes_masks"}) or flow.kind(record) != OP
        for row in unproduced:
            if self._has_nan[row] or flow.is_backward[record] or (outputs and not takes_masks):
                return self._add(record, *self._describe_unproduced(row))
        made = what_it_makes(trace.record(record), trace.record(forward) if forward not in (record, NONE) else None)
        if made is None:
            return None
        if inputs:
            reason = f"{made}; its inputs hold only masks' infinities (a row may be wholly masked)"
            return self._add(record, Cause.OVERFLOW, reason)
        summaries = (flow.summary(slot.row) for slot in flow.inputs(record))
        largest = [max(s["max"], -s["min"]) for s in summaries if s is not None]
        reach = f", up to {np.nanmax(largest):.3g}" if np.isfinite(largest).any() else ""
        return self._add(record, Cause.OVERFLOW, f"{made}; its inputs are finite{reach}")

    def _fills_buffers(self, record: int) -> bool:
        """Whether FSDP made the call. It views and fills memory that it has just taken back, and may hold anything."""
        frames = self._flow.trace.stack(int(self._flow.records["stack"][record])).frames
        return any(_FSDP_FOLDER in frame.replace("\\", "/") for frame in frames[-2:])  # the last may be torch.ops

    def _describe_unproduced(self, row: int) -> tuple[Cause, str]:
        flow = self._flow
        what = f"{wording.tensor_name(flow, row)} already has {'NaN' if self._has_nan[row] else 'Inf'}"
        if flow.is_backward[flow.owner[row]]:
            return Cause.OVERFLOW, f"{what}, from autograd's sum of finite gradients or an op that was not recorded"
        is_weight = flow.slot(row).layout.requires_grad and row != flow.records["first_input"][flow.owner[row]]
        return Cause.WEIGHTS if is_weight else Cause.INPUT_DATA, f"{what}, and no recorded op made it"

    def _add(self, record: int, cause: Cause, reason: str) -> Origin:
        self._origins.append(Origin(record, cause, reason))
        return self._origins[-1]


def is_handled(flow: Dataflow, origin: Origin) -> bool:
    """Whether the program removes it itself, as `where(x > 0, x.log(), 0)` does, or makes a mask of it."""
    absorbers = [record for record in origin.absorbers if not flow.is_backward[record]]
    is_root = flow.is_model_call
    escapes = bool((flow.is_backward | is_root)[origin.reached].any())
    is_exact = "logarithm" in flow.traits(origin.record) and origin.first_nan == NONE  # log(0) is no overflow
    is_discarded = all("discards" in flow.traits(record) and not saturates(flow, record) for record in absorbers)
    is_removed = bool(absorbers) and (is_exact or is_discarded)
    is_removed |= is_exact and not flow.trace.header.tool.records_every_op  # the op that did it may have no record
    return is_removed and not escapes and origin.first_nan in (NONE, origin.record)


def saturates(flow: Dataflow, record: int) -> bool:
    """Whether it clamps to the end of its dtype's range. A bound there serves only to hide an overflow."""
    if "saturates" not in flow.traits(record):
        return False
    outputs = ((flow.summary(slot.row), FORMATS.get(slot.layout.dtype)) for slot in flow.outputs(record))
    return any(s is not None and kind and max(s["max"], -s["min"]) > kind.largest / 2 for s, kind in outputs)
