"""The first bit that differs, for chasing nondeterminism."""

import numpy as np

from probe.analysis.cases import Cases
from probe.analysis.findings import Cause
from probe.analysis.leads import Lead
from probe.store.schema import NONE


def first_bit_difference(cases: Cases) -> Lead | None:
    target, d = cases.target, cases.distances
    differs = ~d.same_bits & ~np.isnan(d.error)
    rows = np.flatnonzero(differs & target.is_output)
    if not rows.size:
        return None
    row = int(rows[0])
    record, size = (
        int(target.owner[row]),
        f"differs by {d.relative[row]:.0e}" if d.relative[row] else "differs in its bits or dtype",
    )
    inputs = [s for s in (*cases.forward_inputs(record), *target.inputs(record)) if differs[s.row]]
    if inputs:
        origin = (
            "no recorded op produced it"
            if target.producer[inputs[0].row] == NONE
            else "its producer had no partner or it was changed since"
        )
        cause = Cause.INPUT_DATA if target.producer[inputs[0].row] == NONE else Cause.CHANGED_TENSOR
        if target.is_backward[record] or (inputs[0].layout.requires_grad and cause is Cause.INPUT_DATA):
            cause = Cause.COMPUTATION if target.is_backward[record] else Cause.WEIGHTS
        lead = Lead(record, cause, f"input {inputs[0].name} already differs, and {origin}; the output {size}", row)
    else:
        cause = Cause.ARGUMENT if cases.differing_arguments(record) else Cause.COMPUTATION
        cause = Cause.RANDOM_NUMBERS if "random" in target.traits(record) else cause
        lead = Lead(record, cause, f"inputs agree bit for bit; output {target.slot(row).name} {size}", row)
    lead.spoils = len(np.unique(target.owner[rows])) - 1
    return lead
