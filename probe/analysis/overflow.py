"""`overflow_check`: finds the op that first made a NaN or an Inf, and follows it to where it did harm."""

import shlex
from dataclasses import dataclass, field

import numpy as np

from probe.analysis import phrases
from probe.analysis.dataflow import MODULE, OP, PARAMETER_GRAD, Dataflow
from probe.analysis.findings import Cause, Coverage, Result, Suspect, rerun_command
from probe.analysis.nonfinite import HALF_LIMIT, what_it_makes
from probe.records import Array, Flag
from probe.store.dump import DumpSource, as_dump, located_notes
from probe.store.schema import NONE
from probe.store.trace import Trace

_MAX_ORIGINS = 50


@dataclass
class _Origin:
    record: int
    cause: Cause
    reason: str
    reached: list[int] = field(default_factory=list)  # later records whose outputs it spoils
    first_nan: int = NONE
    absorbers: list[int] = field(default_factory=list)  # records that took it in and gave out ordinary values


def check_overflow(source: DumpSource) -> Result:
    dump = as_dump(source)
    found: list[tuple[tuple[int, float], Suspect]] = []
    notes, judged, unjudged, is_whole = dump._mixed_runs(), 0, 0, True
    for trace in dump._traces():
        flow = Dataflow(trace)
        notes += located_notes(trace)
        is_whole &= not (trace.lost_its_end or trace.has_probe_errors)
        blind = np.unique(flow.owner[:-1][(flow.summary_index == NONE)[:-1] & (flow.size[:-1] > 0)])
        blind = np.union1d(blind, np.flatnonzero(flow.flagged(Flag.NO_OUTPUTS)))
        judged, unjudged = judged + len(trace) - len(blind), unjudged + len(blind)
        for origin in _Search(flow).origins():
            if origin.cause is not Cause.OVERFLOW and any(when[0] < trace.step for when, _ in found):
                continue  # weights that an earlier step has ruined
            if _is_handled(flow, origin):
                notes.append(f"{trace.name(origin.record)} makes NaN or Inf, which later ops remove")
            else:
                found.append(((trace.step, origin.record / len(trace)), _as_suspect(flow, origin)))
    suspects = [suspect for _, suspect in sorted(found, key=lambda entry: entry[0])]
    coverage, counted = Coverage(judged, unjudged), f"{judged:,} of {judged + unjudged:,} records examined."
    if suspects:
        return Result("diverged", suspects, coverage, counted, notes)
    if not is_whole or judged <= unjudged:
        why = "too few tensors have a summary" if is_whole else "the dump is incomplete"
        return Result("inconclusive", [], coverage, f"No NaN or Inf was found, but {why}; {counted}", notes)
    return Result("agrees", [], coverage, f"No op made a NaN or an Inf, or saturated; {counted}", notes)


class _Search:
    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        self._has_nan = flow.statistic("nan_count") > 0
        is_half = flow.per_row(lambda _, layout: layout.dtype == "float16") > 0
        is_pinned = is_half & (np.maximum(flow.statistic("max"), -flow.statistic("min")) == HALF_LIMIT)
        self._is_odd: Array = (
            self._has_nan | (flow.statistic("inf_count") > 0) | is_pinned
        ) & ~flow.may_be_uninitialised
        self._origins: list[_Origin] = []
        self._blame: dict[int, _Origin] = {}  # by digest, which also follows a gradient into `.grad`
        self._masks: set[int] = set()

    def origins(self) -> list[_Origin]:
        for record in np.unique(self._flow.owner[self._is_odd]).tolist():
            if len(self._origins) < _MAX_ORIGINS:
                self._visit(record)
        return self._origins

    def _visit(self, record: int) -> None:
        flow, forward = self._flow, int(self._flow.forward[record])
        inputs = [slot.row for slot in flow.inputs(record) if self._is_odd[slot.row]]
        outputs = [slot.row for slot in flow.outputs(record) if self._is_odd[slot.row]]
        if forward not in (record, NONE):
            inputs += [s.row for s in (*flow.inputs(forward), *flow.outputs(forward)) if self._is_odd[s.row]]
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
        if origin.first_nan == NONE and self._has_nan[outputs].any():
            origin.first_nan = record
        spoiled = outputs + [row for row in inputs if flow.digests[row] not in self._masks]
        self._blame.update((digest, self._blame.get(digest, origin)) for digest in flow.digests[spoiled].tolist())

    def _inherited(self, row: int) -> _Origin | None:
        flow = self._flow
        rows = [row, *(source for source in flow.sources(row) if self._is_odd[source])]
        origin = next((self._blame[digest] for digest in flow.digests[rows].tolist() if digest in self._blame), None)
        is_untraced = len(rows) == 1 and flow.digests[row] not in self._masks
        # Unrecorded ops and sums of gradients hide the way, but an earlier origin is the likely one.
        return origin or (self._origins[-1] if self._origins and is_untraced and self._may_follow(row) else None)

    def _may_follow(self, row: int) -> bool:
        return bool(self._has_nan[row] or self._flow.is_backward[: self._flow.owner[row] + 1].any())

    def _start(self, record: int, inputs: list[int], outputs: list[int]) -> _Origin | None:
        flow, trace, forward = self._flow, self._flow.trace, int(self._flow.forward[record])
        strangers = [row for row in inputs if flow.owner[row] == record and flow.digests[row] not in self._masks]
        # An Inf that comes from outside is taken for a mask, unless this op is none that masks go into.
        takes_masks = bool(flow.traits(record) & {"view", "index", "cast", "takes_masks"}) or flow.kind(record) != OP
        for row in strangers:
            if self._has_nan[row] or flow.is_backward[record] or (outputs and not takes_masks):
                return self._add(record, *self._describe_stranger(row))
        made = what_it_makes(trace.record(record), trace.record(forward) if forward not in (record, NONE) else None)
        if made is None:
            return None
        largest = [
            max(s["max"], -s["min"]) for slot in flow.inputs(record) if (s := flow.summary(slot.row)) is not None
        ]
        given = (
            "its inputs hold only masks' infinities (a row may be wholly masked)" if inputs else "its inputs are finite"
        )
        reach = f", up to {np.nanmax(largest):.3g}" if not inputs and np.isfinite(largest).any() else ""
        return self._add(record, Cause.OVERFLOW, f"{made}; {given}{reach}")

    def _describe_stranger(self, row: int) -> tuple[Cause, str]:
        flow = self._flow
        what = f"{phrases.tensor_name(flow, row)} already has {'NaN' if self._has_nan[row] else 'Inf'}"
        if flow.is_backward[flow.owner[row]]:
            return Cause.OVERFLOW, f"{what}, from autograd's sum of finite gradients or an op that was not recorded"
        is_weight = flow.slot(row).layout.requires_grad and row != flow.records["first_input"][flow.owner[row]]
        return Cause.WEIGHTS if is_weight else Cause.INPUT_DATA, f"{what}, and no recorded op made it"

    def _add(self, record: int, cause: Cause, reason: str) -> _Origin:
        self._origins.append(_Origin(record, cause, reason))
        return self._origins[-1]


def _is_handled(flow: Dataflow, origin: _Origin) -> bool:
    """As in `where(x > 0, x.log(), 0)`, or a mask made as the logarithm of zeros and ones."""
    absorbers = [record for record in origin.absorbers if not flow.is_backward[record]]
    escapes = any(
        flow.is_backward[at] or (flow.kind(at) == MODULE and flow.parent[at] == NONE) for at in origin.reached
    )
    is_exact = "logarithm" in flow.traits(origin.record) and origin.first_nan == NONE  # log(0) is no overflow
    is_removed = bool(absorbers) and (is_exact or all("discards" in flow.traits(record) for record in absorbers))
    return is_removed and not escapes and origin.first_nan in (NONE, origin.record)


def _as_suspect(flow: Dataflow, origin: _Origin) -> Suspect:
    trace, reason = flow.trace, origin.reason
    gradients = [record for record in origin.reached if flow.kind(record) == PARAMETER_GRAD]
    forward = [record for record in origin.reached if not flow.is_backward[record] and flow.kind(record) == OP]
    harm = []
    if origin.first_nan not in (NONE, origin.record):
        harm.append(f"becomes NaN in {trace.name(origin.first_nan)}")
    if loss := next((at for at in forward if flow.size[flow.records["first_output"][at]] == 1), None):
        harm.append(f"reaches the scalar result of {trace.name(loss)}")
    if gradients:
        harm.append(f"spoils the gradients in {phrases.listed([trace.name(at) for at in gradients], most=1)}")
    if not harm and origin.absorbers:
        harm.append(f"is turned into ordinary but wrong values by {trace.name(origin.absorbers[0])}")
    reason += f"; it {', and '.join(harm)}" if harm else ""
    return Suspect.at(
        trace, origin.record, reason, origin.cause, spoils=len(origin.reached), command=_command(trace, origin)
    )


def _command(trace: Trace, origin: _Origin) -> str:
    if trace.tensors["blob"][trace.records["end"][origin.record] - 1] == NONE and origin.cause is Cause.OVERFLOW:
        return rerun_command(trace, "overflow", "--task", "overflow_check")
    verb = "export" if origin.cause is Cause.OVERFLOW else "show"
    return shlex.join(["msprobe", verb, str(trace.reader.path), trace.name(origin.record)])
