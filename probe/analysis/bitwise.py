"""The first bit that differs, for chasing nondeterminism."""

import numpy as np

from probe.analysis import phrases
from probe.analysis.cases import Cases
from probe.analysis.dataflow import Slot
from probe.analysis.findings import Cause
from probe.analysis.leads import Lead
from probe.records import Array
from probe.store.schema import NONE


def first_bit_difference(cases: Cases, exempt: Array) -> Lead | None:
    target, d = cases.target, cases.distances
    differs = ~d.same_bits & ~np.isnan(d.error)
    spoiled = differs & target.is_output
    # A module's gradient can be recorded a moment before that of the op that made it.
    rows = np.flatnonzero(spoiled & ~exempt & (target.producer <= np.arange(len(spoiled))))
    if not rows.size:
        return None
    row, record = int(rows[0]), int(target.owner[rows[0]])
    size = phrases.difference(d, row) if d.relative[row] else "differs in its bits or its dtype"
    inputs = [slot for slot in (*cases.forward_inputs(record), *target.inputs(record)) if differs[slot.row]]
    cause, given = _blame_input(cases, inputs[0]) if inputs else (_blame_op(cases, record), "inputs agree bit for bit")
    reason = f"{given}; {phrases.tensor_name(target, row)} {size}"
    return Lead(record, cause, reason, row, spoils=len(np.unique(target.owner[spoiled])) - 1)


def _blame_op(cases: Cases, record: int) -> Cause:
    if cases.differing_arguments(record):
        return Cause.ARGUMENT
    return Cause.RANDOM_NUMBERS if cases.target.is_random(record) else Cause.COMPUTATION


def _blame_input(cases: Cases, slot: Slot) -> tuple[Cause, str]:
    target, differs = cases.target, f"{phrases.tensor_name(cases.target, slot.row)} already differs"
    if target.is_backward[target.owner[slot.row]]:
        return Cause.COMPUTATION, f"{differs}, from autograd's sum of gradients that do not"
    if target.producer[slot.row] != NONE:
        return Cause.CHANGED_TENSOR, f"{differs}: it was changed, or made by an op that only one run has"
    return Cause.WEIGHTS if slot.layout.requires_grad else Cause.INPUT_DATA, f"{differs}, and no recorded op made it"
