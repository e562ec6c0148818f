"""Ops that only one run applies to a result, and after which nothing is compared.

A stretch of ops that one run lacks is judged where the runs meet again. After `model(x) * 2` they never do. It may be
the fault or a figure for a log, and the records cannot tell which, so the user is told.
"""

import numpy as np

from probe.analysis.dataflow import OP, Dataflow
from probe.records import Array
from probe.store.schema import NONE


def first_loose_end(flow: Dataflow, is_paired: Array) -> str | None:
    """Its name and place. `is_paired` has an element for each record, and a spare."""
    is_op = np.append(flow.records["kind"] == OP, False) & ~flow.in_backward
    is_lone = is_op & ~is_paired & ~np.append(flow.has_contents, False)
    is_lone[flow.forward[flow.is_backward]] = False  # the gradients show what it did
    if not is_lone.any():
        return None
    maker = flow.owner[flow.origin]
    is_result = _made_but_not_read(flow, is_paired, is_op)
    is_judged = _reach_a_paired_record(flow, is_paired, maker)
    for record in np.flatnonzero(is_lone & ~is_judged).tolist():
        given = [slot.row for slot in flow.inputs(record) if is_result[maker[slot.row]]]
        made = [slot.row for slot in flow.outputs(record)]
        if not given or not made or flow.in_optimizer(record):
            continue
        if not flow.traits(record) & {"view", "cast", "index"} and flow.digests[made[0]] not in flow.digests[given]:
            source = flow.trace.stack(int(flow.records["stack"][record])).source
            return flow.trace.name(record) + f" at {source}" * bool(source)
        is_result[record] = True  # it only hands the result on
    return None


def _made_but_not_read(flow: Dataflow, is_paired: Array, is_op: Array) -> Array:
    """The paired records whose outputs no paired op reads."""
    found = is_paired.copy()
    found[flow.owner[flow.origin[(is_paired & is_op)[flow.owner] & ~flow.is_output]]] = False
    found[NONE] = False
    return found


def _reach_a_paired_record(flow: Dataflow, is_paired: Array, maker: Array) -> Array:
    found = is_paired.copy()
    rows = np.flatnonzero(~is_paired[maker] & (maker != NONE))[::-1]
    for reader, source in zip(flow.owner[rows].tolist(), maker[rows].tolist(), strict=True):
        found[source] |= found[reader]
    return found
