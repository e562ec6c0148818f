"""Tells whether two programs part at a discrete choice on a near tie, which is no fault."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from probe import op_facts
from probe.analysis.compare import choices
from probe.analysis.compare.ports.matches import Matches
from probe.analysis.compare.ports.stretches import Mismatch, Stretch
from probe.analysis.compare.ports.values import Values
from probe.analysis.tolerances import MARGIN
from probe.dtypes import is_narrow
from probe.store.schema import NONE


class FlippedChoice(NamedTuple):
    """A choice that the runs made differently, from scores that match."""

    record: int
    partner: int  # NONE if the golden chooses by other ops
    is_proven: bool  # its margin was within the noise; or else the noise is that of 16 bits, and the margin is unknown


def flip_before(matches: Matches, mismatch: Mismatch) -> FlippedChoice | None:
    """The first choice that noise may have turned, if a mismatch may follow from it."""
    values, golden = matches.values, matches.other
    is_lowered = is_narrow(max(values.coarsest.max(), golden.coarsest.max()))
    steps = Stretch.before(matches, mismatch.ours, mismatch.error).steps()
    is_ancestor = values.leading_to([mismatch.ours] if mismatch.ours != NONE else [])
    end = values.record[mismatch.ours]
    for record, partner, scores in _differing_choices(matches):
        # A token may reach the model through Python. What is chosen inside the model must reach the mismatch by ops.
        results = values.of_row[[slot.row for slot in values.flow.outputs(record)]]
        if record > end or not (values.flow.parent[record] == NONE or is_ancestor[results].any()):
            continue
        ours, theirs = choices.decisions(values.flow, record), choices.decisions(golden.flow, partner)
        changed = [(one, theirs[at]) for at, one in ours.items() if at in theirs and one.chosen != theirs[at].chosen]
        margins = [decision.margin for pair in changed for decision in pair]
        # Each of the two scores that have changed places is off by the noise, and a margin is their difference.
        noise = 2 * max(matches.noise[scores], values.roundoff[scores]) * values.rms(scores)
        if any(margin < 0 or margin > MARGIN * noise for margin in margins):
            return None
        is_proven = bool(margins) and all(margin >= 0 for margin in margins)  # those of a draw are NaN
        return FlippedChoice(record, partner, is_proven) if is_proven or is_lowered else None
    for value in steps:
        if values.is_choice(value) and is_lowered and matches.noise[value] > 0:
            return FlippedChoice(int(values.maker[value]), NONE, is_proven=False)
        if matches.is_off[value]:
            break
    return None


def _differing_choices(matches: Matches) -> Iterator[tuple[int, int, int]]:
    """The records of both runs, and the target's scores. A token is equal to many an index, so records are paired."""
    values, golden = matches.values, matches.other
    theirs = {_key(golden, record, golden.uncast(scores)): record for record, scores in _choices(golden)}
    for record, scores in _choices(values):
        if not matches.is_match[scores] or matches.is_reordered[scores]:
            continue
        partner = theirs.get(_key(values, record, golden.uncast(int(matches.partner[scores]))), NONE)
        if partner != NONE and not np.array_equal(_chosen(values, record), _chosen(golden, partner)):
            yield record, partner, scores


def _choices(values: Values) -> Iterator[tuple[int, int]]:
    flow = values.flow
    for record in np.flatnonzero(flow.ops_with("chooses") & ~flow.in_backward[:-1]).tolist():
        inputs, outputs = flow.inputs(record), flow.outputs(record)
        if inputs and outputs and not flow.roundoff[outputs[-1].row]:
            yield record, int(values.of_row[inputs[0].row])


def _key(values: Values, record: int, scores: int) -> Hashable:
    return op_facts.base_name(values.flow.op(record)), values.flow.outputs(record)[-1].layout.size, scores


def _chosen(values: Values, record: int) -> list[float]:
    return list(values.summaries["sketch"][values.of_row[values.flow.outputs(record)[-1].row]].tolist())
