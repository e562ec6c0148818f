"""The one place where a narrower dtype is a fault in itself: the angles of rotary and sinusoidal embeddings.

Rounding an angle of 500 to bfloat16 moves it by up to a radian. Every op on the way is right for its dtype, so
no tolerance catches it.
"""

from collections.abc import Iterator

import numpy as np

from probe.analysis.cases import Cases
from probe.analysis.dataflow import Dataflow
from probe.analysis.findings import Cause
from probe.analysis.leads import Lead
from probe.analysis.phrases import times
from probe.analysis.precision import roundoff
from probe.store.schema import NONE

_REACH = 8  # records between the rounding and the sine
_HARMFUL = 10.0  # times the rounding error, in a run that is narrow throughout and so has that error anyway


def lossy_angles(cases: Cases) -> Iterator[Lead]:
    target, golden, d = cases.target, cases.golden, cases.distances
    periodic = target.ops_with("periodic") & ~target.is_backward[:-1] & (cases.golden_of[:-1] != NONE)
    is_narrow = target.roundoff > roundoff("float32")
    if not periodic.any() or not is_narrow.any():
        return
    limit = _HARMFUL if is_narrow.sum() > (target.roundoff > 0).sum() / 10 else 1.0
    for record in np.flatnonzero(periodic).tolist():
        culprit = _first_narrowing(target, record)
        if culprit == NONE or _first_narrowing(golden, int(cases.golden_of[record])) != NONE:
            continue
        narrow, row = target.outputs(culprit)[0], int(target.records["first_output"][record])
        excess = float(d.relative[row] / target.roundoff[narrow.row])
        if excess > limit:
            reason = (
                f"it rounds angles to {narrow.layout.dtype}, which the golden does not; {target.trace.name(record)} "
                f"then differs by {d.relative[row]:.0e}, {times(excess)} that dtype's rounding"
            )
            yield Lead(culprit, Cause.COMPUTATION, reason, row)


def _first_narrowing(flow: Dataflow, record: int) -> int:
    """The earliest op upstream in the same module that rounds to a narrow dtype. A stored narrow table is not one."""
    found, frontier = [], {record}
    for _ in range(_REACH):
        rows = (flow.origin[slot.row] for at in frontier for slot in flow.inputs(at))
        frontier = {
            int(flow.owner[row])
            for row in rows
            if row != NONE and flow.module(int(flow.owner[row])) == flow.module(record)
        }
        for at in frontier:
            made = max((flow.roundoff[slot.row] for slot in flow.outputs(at)), default=0.0)
            given = max((flow.roundoff[slot.row] for slot in flow.inputs(at)), default=0.0)
            if made > roundoff("float32") and (made > given or not flow.traits(at) & {"view", "index", "cast"}):
                found.append(at)
    return min(found, default=NONE)
