"""Asks whether a tensor is further off where it is used than where it was produced.

That finds what no pair of ops shows. A tensor that was changed on the way is explained here. Ops that only one run has
are judged in unmatched_ops.py, and different data or weights in data_and_weights.py.
"""

import numpy as np

from probe import dtypes
from probe.analysis import wording
from probe.analysis.compare.data_and_weights import DataAndWeights
from probe.analysis.compare.distances import difference
from probe.analysis.compare.expected import Expectations
from probe.analysis.compare.state import Candidate, Flip, Upstream
from probe.analysis.compare.unmatched_ops import UnmatchedOps
from probe.analysis.dataflow import MODULE, Dataflow
from probe.analysis.result import Cause
from probe.analysis.tolerances import BASELINE_MARGIN, MARGIN, UNSEEN_GAIN
from probe.records import Array
from probe.store.schema import NONE


class OpInputs:
    """Examines the tensors that records read, and hands each to the part that can explain it."""

    def __init__(
        self, expect: Expectations, unmatched: UnmatchedOps, unproduced: DataAndWeights, baseline: Array | None
    ) -> None:
        self._expect, self._baseline = expect, baseline
        self._target, self._golden, self._distances = expect.target, expect.golden, expect.distances
        self._unmatched, self._unproduced = unmatched, unproduced
        partner = self._distances.partner
        self._changed = _was_changed(self._target), _was_changed(self._golden)[partner]
        self._both_traced = self._target.has_exact_origin & self._golden.has_exact_origin[partner]
        self._reported_changes: set[int] = set()

    def rows_to_examine(self) -> Array:
        """The rows that are worth a closer look."""
        target, expect, d = self._target, self._expect, self._distances
        passes_on = (expect.is_transparent | np.append(target.records["kind"] > MODULE, False))[target.owner]
        is_unproduced = ~target.is_backward[target.owner] & (target.producer == NONE)
        arrives = np.where(passes_on, target.is_output | is_unproduced, ~target.is_output)
        arrives &= ~target.hands_back[target.owner]  # the real producer's record has the same gradient
        explained = d.relative <= 3 * (d.relative[target.producer] + expect.floor)
        changed_in_one_run = (self._changed[0] != self._changed[1]) & self._both_traced
        # An input that leaves its op's result as it was has done no harm.
        matters = passes_on | (expect.output_error[target.owner] > 0)
        return np.flatnonzero(arrives & matters & (d.relative > 0) & (~explained | changed_in_one_run))

    def examine(self, row: int, upstream: Upstream) -> Candidate | Flip | None:
        target = self._target
        if self._baseline is not None and self._distances.relative[row] <= BASELINE_MARGIN * self._baseline[row]:
            return None
        if self._only_masks_differ(row):
            return None
        if self._unproduced.is_gathered[row] and not self._expect.is_compared(target.producer[row]):
            return self._unproduced.examine(row, upstream)
        if self._changed[0][row] or self._changed[1][row]:
            return self._examine_change(row)
        sources = target.sources(row)
        is_partly_written = target.origin[row] != NONE and not target.has_exact_origin[row]
        is_traced = sources and not is_partly_written and not target.may_be_uninitialised[sources].any()
        if self._distances.only_one_has_ops and target.trace.header.records_ops:
            is_traced = is_traced and self._distances.partner[sources].min() != NONE
        if is_traced and (target.producer[row] != NONE or self._unmatched.adds_up(row, sources)):
            return self._unmatched.examine(row, sources, upstream)
        return self._unproduced.examine(row, upstream)

    def _examine_change(self, row: int) -> Candidate | None:
        target, golden, d = self._target, self._golden, self._distances
        ours, theirs, origin = self._changed[0][row], self._changed[1][row], int(target.origin[row])
        before = d.relative[origin] if self._expect.is_compared(origin) else self._expect.noise_before(row)
        is_proven = ours != theirs and self._both_traced[row]
        if not is_proven and not d.relative[row] > MARGIN * UNSEEN_GAIN * (before + self._expect.floor[row]):
            return None  # an op that neither run can see, such as a C++ extension
        if origin in self._reported_changes:
            return None
        self._reported_changes.add(origin)
        flow, made = (target, origin) if ours else (golden, int(golden.origin[d.partner[row]]))
        runs = "both runs" if ours and theirs else "the target" if ours else "the golden"
        reason = (
            f"in {runs}, {wording.tensor_name(target, row)} was changed after {flow.trace.name(flow.owner[made])} "
            f"produced it, by a write that no op shows (NumPy, an extension, a race, a kernel's overrun); "
            f"it {difference(d, row)}"
        )
        if ours and "collective" in target.traits(int(target.owner[made])):
            reason = (
                f"its result was changed before {target.trace.name(target.owner[row])} read it, by a write that no op "
                f"shows (a late or second delivery, a race, an extension); it {difference(d, row)}"
            )
            return Candidate(int(target.owner[made]), Cause.CHANGED_TENSOR, reason, row)
        return Candidate(int(target.owner[row]), Cause.CHANGED_TENSOR, reason, row)

    def _only_masks_differ(self, row: int) -> bool:
        ours, theirs = self._target.summary(row), self._golden.summary(int(self._distances.partner[row]))
        assert ours is not None and theirs is not None
        comparable = self._distances.same_shape[row] and dtypes.may_differ_only_in_fill(ours, theirs)
        fills_differ = (ours["min"], ours["inf_count"] > 0) != (theirs["min"], theirs["inf_count"] > 0)
        return bool(comparable and fills_differ and dtypes.looks_masked(ours) and dtypes.looks_masked(theirs))


def _was_changed(flow: Dataflow) -> Array:
    """The rows whose bits are not those that the last writer of their memory left."""
    known = (flow.summary_index != NONE) & (flow.summary_index[flow.origin] != NONE)
    # An op's output has an origin when it was changed in place, which is no secret.
    is_op_result = flow.is_output & ~np.append(flow.has_contents, False)[flow.owner]
    return np.asarray(flow.has_exact_origin & known & ~is_op_result & (flow.digests != flow.digests[flow.origin]))
