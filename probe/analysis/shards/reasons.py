"""Puts leads into the terms of a sharded job: a sum that was never reduced, and what totals cannot show."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from probe.analysis import phrases
from probe.analysis.dataflow import MODULE
from probe.analysis.findings import Cause
from probe.analysis.leads import Lead
from probe.analysis.shards.distances import ShardDistances
from probe.analysis.shards.fits import Method
from probe.store.schema import NONE

_UNRELATED = 0.1  # a term is at least this far from its sum
_PENDING = "is only this rank's term of a sum over ranks"


def restated(leads: list[Lead], d: ShardDistances) -> list[Lead]:
    return [_restated(lead, d) for lead in leads] or list(_unreduced_results(d))


def _restated(lead: Lead, d: ShardDistances) -> Lead:
    if lead.row == NONE:
        return lead
    target, method = d.target, Method(d.method[lead.row])
    goes_to_collective = any("collective" in target.traits(target.owner[use]) for use in target.uses(lead.row))
    if d.relative[lead.row] > _UNRELATED and not goes_to_collective and (term := _term_behind(d, lead.row)) != NONE:
        return _unreduced(
            d,
            term,
            f"{target.trace.name(target.owner[lead.row])} then {phrases.difference(d, lead.row)}",
            lead.shown_by,
        )
    reason, evidence = lead.reason, dict(lead.evidence)
    if method is not Method.OWN and evidence.get("method") != "replay":
        evidence |= {"method": "sketch of the sum" if method is Method.SUM else "totals", "pooled": True}
    inputs = [slot.row for at in {lead.record, int(target.forward[lead.record])} - {NONE} for slot in target.inputs(at)]
    if lead.cause is Cause.COMPUTATION and (d.method[inputs] == Method.TOTALS).any():
        reason += "; its inputs were compared only by their totals, so the fault may lie before it"
    return dataclasses.replace(lead, reason=reason, evidence=evidence)


def _unreduced_results(d: ShardDistances) -> Iterator[Lead]:
    """A model whose last op leaves a partial sum has no later op to go wrong."""
    target, records = d.target, d.target.records
    last_collective = np.flatnonzero(target.ops_with("collective")).max(initial=NONE)
    is_root = (records["kind"] == MODULE) & (records["parent"] == NONE) & (records["phase"] == 0)
    for record in np.flatnonzero(is_root & target.has_contents).tolist() if (records["kind"] < MODULE).any() else ():
        for slot in target.outputs(record):
            if record > last_collective and _is_term(d, slot.row):
                yield _unreduced(d, _first_term(d, slot.row), "the model returns it", record)
                return


def _unreduced(d: ShardDistances, term: int, consequence: str, shown_by: int) -> Lead:
    reason = (
        f"a missing all-reduce: {phrases.tensor_name(d.target, term)} {_PENDING}, and is used unreduced; {consequence}"
    )
    return Lead(int(d.target.owner[term]), Cause.COMPUTATION, reason, NONE, shown_by=shown_by)


def _term_behind(d: ShardDistances, row: int) -> int:
    """The partial sum that went into a wrong row without passing through a collective."""
    target, todo, seen = d.target, [row], {row}
    for at in todo:
        if at != row and _is_term(d, at):
            return _first_term(d, at)
        record = int(target.owner[at])
        if "collective" in target.traits(record):
            return NONE
        if at == row or np.isnan(d.error[at]):
            is_made_here = target.is_output[at] and not target.has_contents[record]
            before = [slot.row for slot in target.inputs(record)] if is_made_here else target.sources(at)
            todo += [source for source in before if source not in seen]
            seen.update(before)
    return NONE


def _first_term(d: ShardDistances, row: int) -> int:
    """Linear ops hand a term on, so go back to the one that made it."""
    target = d.target
    while True:
        record = int(target.owner[row])
        is_made_here = target.is_output[row] and not target.has_contents[record]
        before = [slot.row for slot in target.inputs(record)] if is_made_here else target.sources(row)
        earlier = next((at for at in before if at < row and _is_term(d, at)), NONE)
        if earlier == NONE:
            return row
        row = earlier


def _is_term(d: ShardDistances, row: int) -> bool:
    return row in d.fits and d.fits[row].is_unreduced and d.fits[row].relative < _UNRELATED
