"""Puts the judge's leads to the test of a float64 replay, where the dumps hold tensors."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from probe.analysis.cases import Cases
from probe.analysis.dataflow import OP, Dataflow
from probe.analysis.findings import Cause
from probe.analysis.leads import Lead
from probe.analysis.precision import roundoff
from probe.store.schema import NONE

if TYPE_CHECKING:
    from probe.analysis.replay import Outcome

_CONCEALING_ERROR = 1e-5  # inherited error under which the tolerances are already as sharp as a replay


class Confirmation:
    def __init__(self, cases: Cases) -> None:
        self._cases, self._target, self._golden = cases, cases.target, cases.golden

    def noisy_ops(self) -> list[int]:
        """The ops whose low-precision noise, or lack of a partner, could hide a fault from the tolerances."""
        cases, target = self._cases, self._target
        if not (target.trace.tensors["blob"] != NONE).any() or cases.roundoff.max() <= roundoff("float32"):
            return []
        noisy = (cases.input_error > _CONCEALING_ERROR) | (cases.roundoff > roundoff("float32"))
        differs = (cases.output_error > 0) | (cases.golden_of == NONE)
        computes = (target.records["kind"] == OP) & ~target.has_contents & ~target.ops_with("view")
        return list(np.flatnonzero(((noisy & differs)[:-1] & computes)[: target.overflows_from]).tolist())

    def search(self, record: int) -> Lead | None:
        outcome = _replay(self._target, record)
        if outcome is None or outcome.status != "failed":
            return None
        theirs = _replay(self._golden, int(self._cases.golden_of[record]))
        if theirs is not None and theirs.status == "failed" and outcome.error <= 2 * theirs.error:
            return None  # both runs have it, so it is not why they differ
        row = next((slot.row for slot in self._target.outputs(record) if slot.name == outcome.slot), NONE)
        return Lead(
            record,
            Cause.COMPUTATION,
            f"inherited noise hides it, but {outcome.reason}",
            row,
            evidence={"method": "replay"},
        )

    def review(self, lead: Lead) -> Lead | None:
        """The lead, confirmed or narrowed down, or None if both runs computed the op correctly."""
        outcomes = [_replay(self._target, record) for record in lead.ops]
        for record, outcome in zip(lead.ops, outcomes, strict=True):
            if outcome is not None and outcome.status == "failed":
                return _confirmed(dataclasses.replace(lead, record=record), f"replay confirms it: {outcome.reason}")
        partner = int(self._cases.golden_of[lead.record])
        if lead.ops != [lead.record] or self._target.owner[lead.row] != lead.record:
            return lead
        is_term = self._cases.distances.is_term
        if not is_term[lead.row] and any(is_term[slot.row] for slot in self._target.inputs(lead.record)):
            return lead  # the op may be right, but it was given a term where the golden's was given the sum
        theirs = _replay(self._golden, partner)
        if theirs is not None and theirs.status == "failed":
            return _confirmed(lead, f"replay finds the fault in the golden: {theirs.reason}")
        both_right = all(outcome is not None and outcome.status == "passed" for outcome in (*outcomes, theirs))
        # Two right answers to inputs that agree bit for bit differ only where the op leaves a choice open.
        return None if both_right and self._cases.input_error[lead.record] else lead


def _confirmed(lead: Lead, sentence: str) -> Lead:
    return dataclasses.replace(lead, reason=f"{lead.reason}; {sentence}", evidence=lead.evidence | {"method": "replay"})


def _replay(flow: Dataflow, record: int) -> Outcome | None:
    if record == NONE or flow.kind(record) != OP:
        return None
    rows = slice(flow.records["first_input"][record], flow.records["end"][record])
    if not (flow.trace.tensors["blob"][rows] != NONE).any():
        return None
    from probe.analysis.replay import replay  # imports torch

    trace, forward = flow.trace, int(flow.forward[record])
    with trace.reader.opened():
        earlier = trace.record(forward) if forward not in (record, NONE) else None
        return replay(trace.record(record), earlier, settings=trace.header.get("settings", {}))
