"""A step's outcomes: what the program goes on with. Runs that end far apart do not agree, even if every op is right."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from probe import op_facts
from probe.analysis import estimates, wording
from probe.analysis.compare import choices
from probe.analysis.compare.distances import Distances
from probe.analysis.compare.expected import Expectations
from probe.analysis.compare.final_gradients import final_gradients
from probe.analysis.compare.state import Candidate
from probe.analysis.dataflow import MODULE, PARAMETER_GRAD, Dataflow
from probe.analysis.grades import Measurement
from probe.analysis.paths import loss_rows
from probe.analysis.result import Cause
from probe.analysis.tolerances import FEW_ELEMENTS, PARTED, UNRELATED
from probe.dtypes import FORMATS, is_narrow
from probe.records import Array
from probe.store.schema import NONE

_PICKS_TOKENS = ("argmax", "max", "multinomial")
_LEAST_SURE_FIRST = (Measurement.STATISTICS, Measurement.SHARDS, Measurement.SKETCH, Measurement.TENSORS)
_LOST_DIRECTION = 0.9  # from here on, a gradient has less in common with the golden's than not


@dataclass(frozen=True)
class Outcome:
    """The worst of one kind in one step."""

    kind: str  # "output", "loss", "gradients" or "update"
    error: float  # relative; infinite if only one run has NaN or Inf in it
    row: int  # the target's tensor that has the most of it
    values: tuple[float, float] | None = None  # of a loss, in the target and the golden
    measurement: Measurement = Measurement.SKETCH
    resolution: float = estimates.SKETCH_RESOLUTION  # the error that sketches may show by their own rounding


class Updates(NamedTuple):
    """What some tensors were changed by, all taken together. Sketches are linear, so it is after minus before."""

    error: float  # relative
    kept: float  # the share of the golden's update that the target's has too
    size: float  # of the golden's, relative to the tensors


def measure_outcomes(d: Distances, excused: Array) -> list[Outcome]:
    """`excused` marks the rows to leave out."""
    target = d.target
    is_measured = np.isfinite(d.relative) & (d.roundoff > 0) & ~excused
    results = _output_rows(target) & is_measured
    found = []
    if results.any():
        row = int(np.where(results, d.relative, -1).argmax())
        found.append(Outcome("output", float(d.relative[row]), row, None, _least_sure(d, results)))
    for row in np.flatnonzero(loss_rows(target) & is_measured)[-1:].tolist():
        values = float(target.statistic("max")[row]), float(d.golden_statistic("max")[row])
        found.append(Outcome("loss", float(d.relative[row]), row, values, Measurement.TENSORS))
    found += _gradient_outcome(d, is_measured)
    steps = [changed_parameters(target, record) for record in np.flatnonzero(target.optimizer_steps).tolist()]
    pairs = [pair for step in steps for pair in step if is_measured[pair[1]]]
    if (updates := measure_updates(d, pairs)) is not None:
        is_equal = _least_sure(d, np.ravel(pairs)) is Measurement.DIGEST
        measurement = Measurement.DIGEST if is_equal else Measurement.SKETCH
        resolution = estimates.SKETCH_RESOLUTION / updates.size  # the sketches are of the weights
        found.append(Outcome("update", updates.error, pairs[0][1], None, measurement, resolution))
    return found


def nonfinite_outcomes(d: Distances, excused: Array) -> Iterator[Outcome]:
    """Those that have no distance, since only one run has NaN or Inf in them."""
    target = d.target
    is_unlike = np.isinf(d.error) & d.same_shape & ~excused
    if not is_unlike.any():
        return
    by_nan, by_inf = (target.statistic(count) != d.golden_statistic(count) for count in ("nan_count", "inf_count"))
    is_loss = np.arange(len(is_unlike)) == np.flatnonzero(loss_rows(target)).max(initial=NONE)
    rows_of = {
        "output": _output_rows(target) & (by_nan | target.of_kind(MODULE)[target.owner]),  # an op's Inf may be a mask
        "loss": is_loss,
        "gradients": target.of_kind(PARAMETER_GRAD)[target.owner] | _optimizer_rows(target, "grad."),
        "update": _optimizer_rows(target, "param.") & target.is_output,
    }
    for kind, rows in rows_of.items():
        for row in np.flatnonzero(rows & is_unlike & (by_nan | by_inf))[:1].tolist():
            values = (_scalar(target, row), _scalar(d.golden, int(d.partner[row]))) if kind == "loss" else None
            yield Outcome(kind, math.inf, row, values, Measurement.TENSORS)


def _scalar(flow: Dataflow, row: int) -> float:
    """A summary does not keep the sign of an Inf."""
    summary = flow.summary(row)
    assert summary is not None
    if summary["nan_count"]:
        return math.nan
    return math.inf if summary["inf_count"] else float(summary["max"])


def _output_rows(flow: Dataflow) -> Array:
    """What the model returns, and what the script computes from that and no op reads."""
    is_outermost = flow.is_output & (~flow.in_backward & (flow.parent == NONE))[flow.owner]
    in_optimizer = np.append(flow.optimizer_steps, False)[flow.owner]
    is_result = flow.is_unread & (flow.size >= FEW_ELEMENTS) & ~in_optimizer & ~_after_backward(flow)
    return np.asarray(is_outermost & (is_result | (flow.of_kind(MODULE)[flow.owner] & (flow.size > 1))))


def _least_sure(d: Distances, rows: Array) -> Measurement:
    used = d.measurements()[rows]
    return next((kind for kind in _LEAST_SURE_FIRST if (used == kind).any()), Measurement.DIGEST)


def _gradient_outcome(d: Distances, is_measured: Array) -> list[Outcome]:
    """Of those that the optimizer is given, or else that the step leaves behind, or else that backward delivers."""
    target = d.target
    rows = np.flatnonzero(_optimizer_rows(target, "grad.") & ~target.is_output & is_measured)
    finals = (
        [] if rows.size else [one for one in final_gradients(d) if is_measured[one.rows].all() and one.error < math.inf]
    )
    if finals:
        rows, errors, norms = (
            np.array(column) for column in zip(*((f.rows[-1], f.error, f.norm) for f in finals), strict=True)
        )
    else:
        rows = rows if rows.size else np.flatnonzero(target.of_kind(PARAMETER_GRAD)[target.owner] & is_measured)
        errors, norms = d.error[rows], d.norm[rows]
    if not rows.size:
        return []
    error = float(np.linalg.norm(errors) / (np.linalg.norm(norms) or 1.0))
    measurement = Measurement.SKETCH if finals and error else _least_sure(d, rows)
    return [Outcome("gradients", error, int(rows[errors.argmax()]), None, measurement)]


def first_other_token(d: Distances) -> dict[str, Any] | None:
    """For a run that generates: the first token that is not the golden's, counted from the step's first new one."""
    target = d.target
    picks = target.where_op(lambda op: op_facts.base_name(op) in _PICKS_TOKENS) & target.is_leaf_op
    picks &= (target.parent == NONE)[:-1] & ~target.in_backward[:-1]
    model_calls, index = np.flatnonzero(target.is_model_call & ~target.in_backward), 0
    for record in np.flatnonzero(picks).tolist() if model_calls.size else ():
        model = int(model_calls[max(int(model_calls.searchsorted(record)) - 1, 0)])
        scores, result = target.inputs(record)[:1], target.outputs(record)[-1:]
        # One choice for each sequence, from as many scores as the model gives for each position.
        logits = {(s.layout.shape[0], s.layout.shape[2]) for s in target.outputs(model) if len(s.layout.shape) == 3}
        if not (scores and result and scores[0].layout.shape) or target.roundoff[result[0].row]:
            continue
        sequences, vocabulary = result[0].layout.size, scores[0].layout.shape[-1]
        if model > record or (sequences, vocabulary) not in logits or scores[0].layout.size != sequences * vocabulary:
            continue
        if d.error[result[0].row] > 0 and d.same_shape[result[0].row]:
            token = {"index": index, "name": target.trace.name(record)}
            for change in choices.changes(d, record)[:1]:
                token |= {"sequence": change.place, **choices.facts_of(change)}
            return token
        index += 1
    return None


def _after_backward(flow: Dataflow) -> Array:
    """The rows that may be gradients or weights, which are judged as such."""
    return np.asarray(flow.from_first_backward[flow.owner])


def _optimizer_rows(flow: Dataflow, prefix: str) -> Array:
    if not flow.optimizer_steps.any():
        return np.zeros(len(flow.owner), bool)
    is_named = flow.per_row(lambda slot, _: slot.startswith(prefix)) > 0
    return np.asarray(is_named & np.append(flow.optimizer_steps, False)[flow.owner])


def changed_parameters(flow: Dataflow, step: int) -> list[tuple[int, int]]:
    """The row of each parameter before and after an optimizer's step."""
    before = {slot.name: slot.row for slot in flow.inputs(step) if slot.name.startswith("param.")}
    return [(before[slot.name], slot.row) for slot in flow.outputs(step) if slot.name in before]


def measure_updates(d: Distances, pairs: list[tuple[int, int]]) -> Updates | None:
    """For rows before and after a change. None if the sketches do not show the golden's."""
    rows = np.array(pairs, int).reshape(-1, 2)
    rows = rows[(np.isfinite(d.error[rows]) & ~d.is_coarse[rows]).all(axis=1)]
    if not len(rows) or d.is_sharded:
        return None
    ours, theirs = (
        np.diff(flow.summaries["sketch"][flow.summary_index[at]].astype(np.float64), axis=1)[:, 0]
        for flow, at in ((d.target, rows), (d.golden, d.partner[rows]))
    )
    our_norm, their_norm, error = (np.linalg.norm(estimates.sketch_norms(s)) for s in (ours, theirs, ours - theirs))
    norm = np.linalg.norm(d.norm[rows[:, 0]])
    if their_norm <= 8 * estimates.SKETCH_RESOLUTION * norm:
        return None
    kept = np.vdot(ours, theirs) / np.vdot(theirs, theirs)
    return Updates(float(error / max(our_norm, their_norm)), float(kept), float(their_norm / (norm or their_norm)))


# ---- too far apart ----


def unexplained_outcome(expect: Expectations, excused: Array, *, is_lowered: bool) -> Candidate | None:
    """For a step without a suspect. `is_lowered` tells whether a format coarser than float32 has had a part."""
    d = expect.distances
    for outcome in measure_outcomes(d, excused):
        if outcome.kind == "gradients":
            limit = gradient_limit(is_lowered=is_lowered)
        elif outcome.kind == "output":
            limit = UNRELATED if is_lowered else PARTED
        else:
            continue  # a loss follows from the output, and an update from the gradients
        if outcome.error > limit and (outcome.kind != "output" or _error_behind(d, outcome.row) > limit):
            return _where_it_grew(expect, outcome)
    return None


def gradient_limit(*, is_lowered: bool) -> float:
    """Gradients jump at every kink, and cancel as training goes on. So do the updates that are made from them."""
    return _LOST_DIRECTION if is_lowered else UNRELATED


def _error_behind(d: Distances, row: int) -> float:
    """An output of a few elements, such as two logits near a tie, is judged by the last large tensor before it."""
    large = (at for at, _ in _path_to(d, row) if d.target.size[at] >= FEW_ELEMENTS)
    return float(d.relative[next(large, row)])


def _where_it_grew(expect: Expectations, outcome: Outcome) -> Candidate:
    target, d = expect.target, expect.distances
    what = "the gradients are" if outcome.kind == "gradients" else f"{target.trace.name(target.owner[outcome.row])} is"
    heading = f"no op is wrong, yet {what} off by {outcome.error:.0e}"
    steps = [(row, given) for row, given in _path_to(d, outcome.row) if d.relative[row] > outcome.error / 10]
    row, given = max(steps, key=lambda s: d.relative[s[0]] / (s[1] + d.roundoff[s[0]]), default=(outcome.row, None))
    growth = f"from {given:.0e} to {d.relative[row]:.0e}" if given is not None else f"to {d.relative[row]:.0e}"
    reason = f"{heading}; the error grows most here, {growth} in {wording.tensor_name(target, row)}"
    dtype = expect.dtype(int(target.owner[row]))
    if is_narrow(FORMATS[dtype].roundoff) and d.norm[row] < 4 * FORMATS[dtype].smallest * math.sqrt(target.size[row]):
        reason += f", whose values underflow in {dtype}"
        return Candidate(int(target.owner[row]), Cause.LOST_PRECISION, reason, row)
    return Candidate(int(target.owner[row]), Cause.AMPLIFICATION, reason, row)


def _path_to(d: Distances, row: int) -> Iterator[tuple[int, float]]:
    """Follows the largest error upstream. Gives the output of each op on the way, and the error that it was given."""
    target, seen, ours_of = d.target, set(), np.full(len(d.golden.owner), NONE)
    ours_of[d.partner[d.partner != NONE]] = np.flatnonzero(d.partner != NONE)
    while row not in seen:
        seen.add(row)
        record = int(target.owner[row])
        is_made_here = target.is_output[row] and target.kind(record) <= MODULE and not target.has_contents[record]
        upstream = [slot.row for slot in target.all_inputs(record)] if is_made_here else target.sources(row)
        if not upstream and d.partner[row] != NONE:  # a gradient of zeros cannot be traced by its bits
            upstream = ours_of[d.golden.sources(int(d.partner[row]))].tolist()
        measured = [at for at in upstream if d.roundoff[at] and math.isfinite(d.relative[at])]
        worst = max(measured, key=lambda at: d.relative[at], default=None)
        if is_made_here:
            yield row, 0.0 if worst is None else float(d.relative[worst])
        if worst is None:
            return
        row = worst


def added_errors(expect: Expectations) -> dict[str, float]:
    """For each innermost module, the relative error that its forward pass adds to that of its inputs.

    For a module around others, it is the most that one of its own ops adds.
    """
    target, d = expect.target, expect.distances
    is_module = target.of_kind(MODULE) & ~target.in_backward
    is_innermost = is_module.copy()
    is_innermost[target.parent[is_module]] = False
    errors = np.where(np.isfinite(d.relative) & (d.roundoff > 0), d.relative, 0.0)
    is_argument = target.per_row(lambda slot, _: slot[0].isdigit()) > 0  # and not a parameter
    given, made = target.largest(errors * is_argument, outputs=False), target.largest(errors, outputs=True)
    growth = np.sqrt(np.maximum(made**2 - given**2, 0.0))
    is_rewritten = np.zeros_like(is_module)
    is_rewritten[target.parent[:-1][(d.golden_of[:-1] == NONE) & ~target.ops_with("view", "cast")]] = True
    for record in np.flatnonzero(is_innermost & is_rewritten).tolist():
        growth[record] = max(growth[record], _error_in_stream(d, record))
    is_own_op = np.append(target.is_leaf_op & ~target.ops_with("view", "index"), False) & ~target.in_backward
    is_own_op &= (is_module & ~is_innermost & (target.parent != NONE))[target.parent]
    is_own_op[:-1] &= ~target.any_row(np.isnan(d.error) & ~target.is_output)
    own_growth = np.sqrt(np.maximum(made**2 - expect.input_error**2, 0.0))
    growth = np.select([is_innermost, is_own_op], [growth, own_growth])
    added: dict[str, float] = {}
    for record in np.flatnonzero(growth > 0).tolist():
        module = target.module(record)
        added[module] = max(added.get(module, 0.0), float(growth[record]))
    return added


def _error_in_stream(d: Distances, module: int) -> float:
    """If a module's result is added to a residual stream: its error, relative to that stream. Else 0.

    A quantised layer with one huge output has a small relative error, and still drowns all that the stream held.
    """
    target = d.target
    for made in target.outputs(module)[:1]:
        for use in target.uses(int(target.origin[made.row])):
            user = int(target.owner[use])
            others = [
                slot.row for slot in target.inputs(user) if slot.row != use and slot.layout.size == made.layout.size
            ]
            if (
                op_facts.base_name(target.op(user)) == "add"
                and others
                and d.norm[others[0]]
                and math.isfinite(d.error[use])
            ):
                return float(d.error[use] / d.norm[others[0]])
    return 0.0
