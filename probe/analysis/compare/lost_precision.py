"""Where a narrow dtype destroys what matters. Every op there is right for its dtype, so no tolerance tells."""

import collections
import math
from collections.abc import Iterator

import numpy as np

from probe import dtypes
from probe.analysis import tolerances, wording
from probe.analysis.compare.distances import Distances
from probe.analysis.compare.expected import Expectations
from probe.analysis.compare.outcomes import changed_parameters, measure_updates
from probe.analysis.compare.state import Candidate
from probe.analysis.dataflow import Dataflow
from probe.analysis.result import Cause
from probe.records import Array
from probe.store.schema import NONE

_REACH = 12  # records between a rounding and the op that suffers from it
_HARMFUL = 10.0  # times the rounding error, in a run that is narrow throughout and so has that error anyway
_FEW_STEPS = 4.0  # values whose spread is this many steps of their dtype take little more than a dozen values
_LEAST_KEPT = 0.5  # of an update
_READS_DIFFERENCES = ("ranking", "normalisation", "channel_normalisation")  # names of error rules


def lost_precision(expect: Expectations) -> Iterator[Candidate]:
    yield from _lossy_angles(expect)
    if (expect.target.roundoff > expect.golden.roundoff[expect.distances.partner]).any():
        yield from _crowded_values(expect)
        yield from _lost_updates(expect)


def rounded_through(d: Distances, row: int) -> str | None:
    """The narrow dtype, if one run's tensor is the other's after a round trip through it."""
    ours, theirs = d.target.summary(row), d.golden.summary(int(d.partner[row]))
    if ours is None or theirs is None or not d.roundoff[row] or not d.relative[row] > 0:
        return None
    ends = np.array([[summary["max"], summary["min"]] for summary in (ours, theirs)], np.float32)
    for name, rounded in (("float16", ends.astype(np.float16)), ("bfloat16", _in_bfloat16(ends))):
        unit = dtypes.roundoff(name)
        is_rounding = (ends[0] == rounded[1]).all() or (ends[1] == rounded[0]).all()
        if is_rounding and d.roundoff[row] < unit and unit / 64 < d.relative[row] <= unit:
            return name
    return None


def _in_bfloat16(values: Array) -> Array:
    """Rounds float32 values to eight significant bits. Importing ml_dtypes would take longer than most comparisons."""
    fractions, exponents = np.frexp(values)
    return np.asarray(np.ldexp(np.round(fractions * 256), exponents - 8))


# ---- angles ----


def _lossy_angles(expect: Expectations) -> Iterator[Candidate]:
    """Rounding an angle of 500 to bfloat16 moves it by up to a radian, and so does rounding its frequency."""
    target, golden, d = expect.target, expect.golden, expect.distances
    periodic = target.ops_with("periodic") & ~target.is_backward[:-1] & (expect.output_error[:-1] > 0)
    if not periodic.any():
        return
    limit = _HARMFUL if dtypes.is_narrow(target.roundoff).sum() > (target.roundoff > 0).sum() / 10 else 1.0
    for record in np.flatnonzero(periodic).tolist():
        upstream, partner = _upstream(target, record), int(expect.golden_of[record])
        if partner == NONE or any(_narrow_result(golden, at) for at in _upstream(golden, partner)):
            continue
        culprits = [(at, "rounds angles to", _narrow_result(target, at)) for at in upstream]
        culprits += [(at, "makes angles from a tensor that was rounded to", _narrow_input(d, at)) for at in upstream]
        for culprit, deed, dtype in [entry for entry in culprits if entry[2]][:1]:
            row = int(target.records["first_output"][record])
            if (excess := float(d.relative[row] / dtypes.roundoff(str(dtype)))) > limit:
                reason = (
                    f"it {deed} {dtype}, which the golden does not; {target.trace.name(record)} "
                    f"then differs by {d.relative[row]:.0e}, {wording.times(excess)} that dtype's rounding"
                )
                yield Candidate(culprit, Cause.LOST_PRECISION, reason, row)


def _upstream(flow: Dataflow, record: int) -> list[int]:
    """The ops in the same module that lead to a record, earliest first."""
    found: set[int] = set()
    frontier = {record}
    for _ in range(_REACH):
        rows = (flow.origin[slot.row] for at in frontier for slot in flow.inputs(at))
        makers = {int(flow.owner[row]) for row in rows if row != NONE} - found
        frontier = {at for at in makers if flow.module(at) == flow.module(record)}
        found |= frontier
    return sorted(found)


def _narrow_result(flow: Dataflow, record: int) -> str | None:
    """The dtype, if the op rounds to a narrow one. Showing a tensor that is narrow already is no rounding."""
    made = max((slot.layout.value_dtype for slot in flow.outputs(record)), key=dtypes.roundoff, default="")
    given = max((flow.roundoff[slot.row] for slot in flow.inputs(record)), default=0.0)
    rounds = dtypes.roundoff(made) > given or not flow.traits(record) & {"view", "index", "cast"}
    return made if rounds and dtypes.is_narrow(dtypes.roundoff(made)) else None


def _narrow_input(d: Distances, record: int) -> str | None:
    """The dtype, if the op reads a tensor that only the target has rounded."""
    for slot in d.target.inputs(record):
        if _is_narrower(d, slot.row) and d.relative[slot.row] > 0:
            return slot.layout.value_dtype
        if dtype := rounded_through(d, slot.row):
            return dtype
    return None


def _is_narrower(d: Distances, row: int) -> bool:
    ours = d.target.roundoff[row]
    return bool(d.partner[row] != NONE and dtypes.is_narrow(ours) and ours > d.golden.roundoff[d.partner[row]])


# ---- values that lie too close together ----


def _crowded_values(expect: Expectations) -> Iterator[Candidate]:
    """A ranking or a normalisation reads only how values differ, and a large offset leaves no bits for that."""
    target, d = expect.target, expect.distances
    reads_differences = target.where_op(lambda op: tolerances.rule_name(op) in _READS_DIFFERENCES) & target.is_leaf_op
    for record in np.flatnonzero(
        reads_differences & ~target.is_backward[:-1] & (expect.output_error[:-1] > 0)
    ).tolist():
        first = target.inputs(record)[0]
        if not (d.roundoff[first.row] and 0 < d.error[first.row] < math.inf) or d.is_coarse[first.row]:
            continue
        theirs, count = expect.golden.summary(int(d.partner[first.row])), first.layout.size
        assert theirs is not None
        spread = math.sqrt(max(theirs["sketched_norm"] ** 2 / count - theirs["mean"] ** 2, 0.0))
        if not spread or d.error[first.row] / math.sqrt(count) < spread / _FEW_STEPS / 5:  # a rounding is 0.29 steps
            continue
        found, todo = None, [first.row]
        for row in todo:
            size = d.norm[row] / math.sqrt(target.size[row] or 1)
            step = 2 * target.roundoff[row] * 2.0 ** math.floor(math.log2(size)) if size > 0 else 0.0
            if _is_narrower(d, row) and d.relative[row] > 0 and spread < _FEW_STEPS * step:
                found = row, step
            maker = int(target.owner[target.origin[row]])
            if maker != NONE and len(todo) < _REACH and tolerances.rule_name(target.op(maker)) == "linear":
                todo += [slot.row for slot in target.inputs(maker) if target.module(maker) == target.module(record)]
        if found is not None:
            row, step = found
            reason = (
                f"{wording.tensor_name(target, row)} is {target.slot(row).layout.dtype}, whose steps are {step:.2g} "
                f"there, but {target.trace.name(record)} must tell apart values whose spread is {spread:.2g}"
            )
            yield Candidate(int(target.owner[row]), Cause.LOST_PRECISION, reason, row)


# ---- updates ----


def _lost_updates(expect: Expectations) -> Iterator[Candidate]:
    """A change of less than half a step of its dtype leaves a value as it was, however often it is made."""
    target, d = expect.target, expect.distances
    steps = np.flatnonzero(target.optimizer_steps).tolist()
    # A model's weights are judged together, however many optimizers share them.
    weights = {steps[0]: [pair for step in steps for pair in changed_parameters(target, step)]} if steps else {}
    for record, pairs in (weights | _changes_in_place(target)).items():
        narrow = [pair for pair in pairs if _is_narrower(d, pair[1])]
        updates = measure_updates(d, narrow)
        if updates is None or updates.kept >= _LEAST_KEPT:
            continue
        calls = np.count_nonzero(target.records["stack"] == target.records["stack"][record])
        size = updates.size if record in weights else updates.size / max(calls / len(pairs), 1)  # of a single one
        if size < target.roundoff[narrow[0][1]]:
            reason = (
                f"its updates round away: they are {size:.0e} of the values, which are kept in "
                f"{target.slot(narrow[0][1]).layout.dtype}, and only {max(updates.kept, 0):.0%} of them arrives"
            )
            yield Candidate(record, Cause.LOST_PRECISION, reason, NONE)


def _changes_in_place(flow: Dataflow) -> dict[int, list[tuple[int, int]]]:
    """The first and last rows of the tensors that outlive the step and are changed outside any module or optimizer.

    Those that one line of the program finishes are taken together, under the first of its records.
    """
    in_place = flow.is_in_place
    is_outside = (flow.parent == NONE)[:-1] & ~flow.in_backward[:-1]
    first_rows: dict[int, int] = {}  # for each output that shows such a tensor
    last_rows: dict[int, int] = {}  # by first row
    for record in np.flatnonzero((in_place & is_outside) | (flow.ops_with("view") & ~flow.is_backward[:-1])).tolist():
        given = {slot.name: slot.row for slot in flow.inputs(record)}
        for slot in flow.outputs(record):
            row = given.get(slot.name.removeprefix("mutated."), NONE)
            if row != NONE and flow.size[row] == flow.size[slot.row]:
                first = row if flow.origin[row] == NONE else first_rows.get(int(flow.origin[row]), NONE)
                first_rows[slot.row] = first
                if in_place[record] and first != NONE:
                    last_rows[first] = slot.row
    by_line = collections.defaultdict(list)
    for first, last in last_rows.items():
        by_line[flow.records["stack"][flow.owner[last]]].append((first, last))
    return {int(flow.owner[pairs[0][1]]): pairs for pairs in by_line.values()}
