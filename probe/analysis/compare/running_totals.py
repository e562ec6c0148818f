"""Leaves out the totals that a program keeps for its log, where only one run has been through the earlier steps."""

from dataclasses import replace

import numpy as np

from probe import op_facts
from probe.analysis.compare.align import TensorPairs
from probe.analysis.dataflow import Dataflow
from probe.store.schema import NONE

_ADDS_UP = ("add", "lerp", "max", "maximum", "min", "minimum", "mul")  # sums, moving averages, the best so far
_LOGGED_ELEMENTS = 16  # or one for each rank


def without_running_totals(pairs: TensorPairs) -> TensorPairs:
    """Such a total is a single number that comes from before the step, and that nothing trains on."""
    target, golden, partner = pairs.target, pairs.golden, pairs.partner
    adds_up = np.append(target.where_op(lambda op: op_facts.base_name(op) in _ADDS_UP), False)
    is_given = adds_up[target.owner] & ~target.is_output & (target.size == 1) & (partner != NONE)
    is_older = (target.origin == NONE) | (golden.origin[partner] == NONE)
    is_ignored, names = pairs.is_ignored.copy(), []
    for row in np.flatnonzero(is_given & is_older & (target.digests != golden.digests[partner])).tolist():
        if not is_ignored[row] and (rows := _only_logged(target, row)):
            is_ignored[rows] = True
            names.append(target.trace.name(int(target.owner[row])))
    if not names:
        return pairs
    note = f"the runs began at other steps, so the running total in {names[0]} was not compared"
    return replace(
        pairs, is_ignored=is_ignored, set_aside=pairs.set_aside._replace(notes=[*pairs.set_aside.notes, note])
    )


def _only_logged(flow: Dataflow, first: int) -> list[int]:
    """The row and all that is made from it. Empty if any of that has a part in the model or its training."""
    rows, todo = {first}, [first]
    most = max(_LOGGED_ELEMENTS, flow.trace.header.world_size)
    while todo:
        record = int(flow.owner[todo.pop()])
        if flow.records["parent"][record] != NONE or flow.in_backward[record] or not flow.is_leaf_op[record]:
            return []
        for output in flow.outputs(record):
            if output.layout.requires_grad or output.layout.size > most:
                return []
            new = set(flow.uses(output.row)) - rows
            rows |= {output.row, *new}
            todo += new
    return sorted(rows)
