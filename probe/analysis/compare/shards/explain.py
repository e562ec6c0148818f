"""Words a suspect for a sharded job: a sum that was never reduced, or what cannot be told of the rank."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from probe.analysis import wording
from probe.analysis.compare.distances import Distances, difference, scaling_hint
from probe.analysis.compare.shards.fits import Join
from probe.analysis.compare.shards.placements import locate
from probe.analysis.compare.state import Blame, Candidate
from probe.analysis.dataflow import MODULE, OP, Dataflow
from probe.analysis.result import Cause
from probe.analysis.tolerances import rule_for
from probe.records import Record, TensorInfo
from probe.store.schema import NONE

_FAR = 0.1  # a term is at least this far from its sum
_REACH = 256  # rows that a search upstream looks at


def in_terms_of_shards(blame: Blame, d: Distances, *, replay: bool) -> Blame:
    candidates = [_restated(candidate, d, replay) for candidate in blame.candidates]
    return replace(blame, candidates=candidates or list(_unreduced_result(d)))


def _restated(candidate: Candidate, d: Distances, replay: bool) -> Candidate:
    if candidate.row == NONE or candidate.evidence.get("method") == "replay":
        return candidate
    target, join = d.target, Join(d.join[candidate.row])
    if (term := _unreduced_term(d, candidate)) != NONE:
        consequence = f"{target.trace.name(target.owner[candidate.row])} then {difference(d, candidate.row)}"
        return replace(_missing_reduction(d, term, consequence, candidate.shown_by), spoils=candidate.spoils)
    may_replay = replay and join is Join.SUM and list(candidate.ops) == [candidate.record]
    if may_replay and (how := _failure_of_term(target, candidate.record)):
        reason = f"{candidate.reason}; replay finds it on this rank: {how}"
        return replace(candidate, reason=reason, evidence={**candidate.evidence, "method": "replay"})
    reason, evidence = candidate.reason + scaling_hint(d, candidate.record, candidate.row), dict(candidate.evidence)
    if join is not Join.OWN and candidate.cause is not Cause.ARGUMENT:
        evidence |= {"method": "sketch of the sum" if join is Join.SUM else "totals", "pooled": True}
    elif len(candidate.ops) > 1 and any("collective" in target.traits(op) for op in candidate.ops):
        evidence["pooled"] = True
    inputs = [slot.row for slot in target.all_inputs(candidate.record)]
    if candidate.cause is Cause.COMPUTATION and (d.join[inputs] == Join.TOTALS).any():
        reason += "; its inputs were compared only by their totals, so the fault may lie before it"
    return replace(candidate, reason=reason, evidence=evidence)


def _unreduced_result(d: Distances) -> Iterator[Candidate]:
    """A partial sum that the model returns as it is. No later op goes wrong with it, so nothing else finds it."""
    target, records = d.target, d.target.records
    if not (records["kind"] == OP).any() or target.trace.header.selects_by_name:
        return  # its all-reduce may just not have been recorded
    is_root = (records["kind"] <= MODULE) & (records["parent"] == NONE) & ~target.in_backward[:-1]
    is_root[: np.flatnonzero(target.ops_with("collective") & ~target.in_backward[:-1]).max(initial=0)] = False
    results = ((record, slot.row) for record in np.flatnonzero(is_root).tolist() for slot in target.outputs(record))
    for record, row in results:
        if _is_term(d, row):
            yield _missing_reduction(d, _first_term(d, row), "no collective follows", record)
            return


def _missing_reduction(d: Distances, term: int, consequence: str, shown_by: int) -> Candidate:
    what = f"{wording.tensor_name(d.target, term)} is only this rank's term of a sum over ranks"
    reason = f"a missing all-reduce: {what}, and is used unreduced; {consequence}"
    return Candidate(int(d.target.owner[term]), Cause.COMPUTATION, reason, NONE, shown_by=shown_by)


def _unreduced_term(d: Distances, candidate: Candidate) -> int:
    """The partial sum that went into a wrong row without passing through a collective."""
    target = d.target
    behind = list(_upstream(d, candidate.row))
    is_reduced = any("collective" in target.traits(target.owner[row]) for row in (*behind, *target.uses(candidate.row)))
    if is_reduced or not d.relative[candidate.row] > _FAR:
        return NONE
    if terms := [row for row in behind if _is_term(d, row)]:
        return _first_term(d, terms[0])
    # Where the golden's product adds its bias too, no term matches. But the product made a whole shape out of shards.
    products = [row for row in behind if d.join[row] == Join.NONE and target.is_output[row]]
    size = target.size[candidate.row]
    shaped = (row for row in products if target.size[row] == size and _has_two_shards(d, target.owner[row]))
    return next(shaped, NONE)


def _has_two_shards(d: Distances, record: int) -> bool:
    slots = d.target.inputs(record)
    return sum(d.target.size[slot.row] < d.golden.size[d.partner[slot.row]] for slot in slots) > 1


def _first_term(d: Distances, row: int) -> int:
    """Linear ops hand a term on, so go back to the one that made it."""
    while (earlier := next((at for at in _upstream(d, row) if at < row and _is_term(d, at)), NONE)) != NONE:
        row = earlier
    return row


def _upstream(d: Distances, row: int) -> Iterator[int]:
    """The rows behind one, as far as the nearest that were compared."""
    target, todo = d.target, [row]
    for at in todo:
        if at != row:
            yield at
        if (at == row or np.isnan(d.error[at])) and len(todo) < _REACH:
            record = int(target.owner[at])
            is_made_here = target.is_output[at] and not target.has_contents[record]
            before = [slot.row for slot in target.inputs(record)] if is_made_here else target.sources(at)
            todo += [source for source in before if source not in todo]


def _is_term(d: Distances, row: int) -> bool:
    fit = (d.fits or {}).get(row)
    return fit is not None and fit.is_unreduced and fit.relative < _FAR


def _failure_of_term(flow: Dataflow, record: int) -> str | None:
    """Replays a DTensor's matrix product on this rank's own shards. If this rank's term is wrong, says how."""
    forward, addend = int(flow.forward[record]), rule_for(flow.op(record)).addend_slot
    if forward == NONE or addend is None or flow.content_counts[forward]:  # the latter has moved its operands first
        return None
    slots = [*flow.inputs(forward), *flow.outputs(forward)]
    if not all(slot.layout.sharding and flow.has_values[slot.row] for slot in slots):
        return None
    from probe.analysis.replay import replay  # imports torch
    from probe.analysis.replay.shards import as_local

    # Each term gets an equal share of a replicated bias.
    bias, result = next((slot for slot in slots[:-1] if slot.name == addend), slots[-1]), slots[-1]
    ours, theirs = (locate(slot.layout.sharding or {}) for slot in (bias, result))
    if ours is None or theirs is None:
        return None
    share = ours.weight / theirs.weight if forward == record else 1.0
    with flow.trace.reader.opened():
        earlier = None if forward == record else as_local(flow.trace.record(forward))
        settings = flow.trace.reader.settings
        outcome = replay(_with_share(as_local(flow.trace.record(record)), addend, share), earlier, settings=settings)
    return outcome.reason if outcome.status == "failed" else None


def _with_share(record: Record, slot: str, share: float) -> Record:
    whole = record.inputs.get(slot)
    if share == 1 or not isinstance(whole, TensorInfo):
        return record
    part = TensorInfo(whole._layout, whole._summary, lambda: (whole.numpy() * share).astype(whole.numpy().dtype))
    return replace(record, inputs={**record.inputs, slot: part})
