"""If both runs train, tokens that agree are not enough: the gradients that they add up to must agree too.

Micro-batches make other backward calls than one batch does, so only the sums are compared. Sketches are linear, and so
the sketch of a sum is the sum of the sketches.
"""

import collections
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from probe.analysis import estimates, wording
from probe.analysis.compare.renames import NameMapping, without_wrappers
from probe.analysis.dataflow import PARAMETER_GRAD, Dataflow
from probe.analysis.result import Cause, Suspect, suspect_at
from probe.dtypes import is_narrow
from probe.records import Array

# With every token's values alike, gradients differ by a few times the forward noise, and by more at kinks.
_LIMIT_IN_FLOAT32, _LIMIT_IN_16_BITS = 5e-3, 0.3
_ENOUGH = 0.6  # of the parameters must have a partner


class _Update(NamedTuple):
    """What one step of the optimizer is given, or what the backward passes leave if none follows."""

    flow: Dataflow
    record: int
    sketches: dict[str, Array]
    settings: dict[str, Any]


class GradientCheck(NamedTuple):
    """What the gradients say."""

    suspects: list[Suspect]
    doubts: list[str]
    worst: tuple[float, Dataflow] | None  # the largest error, and the target's step


def trains(flows: list[Dataflow]) -> bool:
    return any(flow.is_backward.any() for flow in flows)


def check_gradients(target: list[Dataflow], golden: list[Dataflow], names: NameMapping, unit: float) -> GradientCheck:
    ours, theirs = list(_updates(target, names.golden_path)), list(_updates(golden, without_wrappers))
    if not ours or len(ours) != len(theirs):
        return GradientCheck([], ["both runs train, and their gradients could not be paired"], None)
    worst = (0.0, ours[0].flow)
    for a, b in zip(ours, theirs, strict=True):
        shared = [name for name in a.sketches if name in b.sketches]
        if len(shared) < _ENOUGH * max(len(a.sketches), len(b.sketches), 1):
            return GradientCheck(
                [], ["both runs train, and their parameters have other names; map them with -cm"], None
            )
        x, y = (np.stack([update.sketches[name] for name in shared]) for update in (a, b))
        gaps, norms = estimates.sketch_norms(x - y), [np.linalg.norm(estimates.sketch_norms(s)) for s in (x, y)]
        error = float(np.linalg.norm(gaps) / (max(norms) or 1.0))
        worst = max(worst, (error, a.flow), key=lambda found: found[0])
        if not error <= (_LIMIT_IN_16_BITS if is_narrow(unit) else _LIMIT_IN_FLOAT32):
            reason = (
                f"every token agrees, yet the gradients differ by {error:.0e}, most in {shared[gaps.argmax()]}, and "
                f"their norm is {norms[0] / (norms[1] or 1.0):.3g} times the golden's; check how the loss weighs "
                "tokens, padding and micro-batches"
            )
            return GradientCheck([suspect_at(a.flow.trace, a.record, reason, Cause.TRAINING_STATE)], [], worst)
        if differing := {k: (v, b.settings[k]) for k, v in a.settings.items() if b.settings.get(k, v) != v}:
            reason = wording.differing_arguments(differing)
            return GradientCheck([suspect_at(a.flow.trace, a.record, reason, Cause.ARGUMENT)], [], worst)
    return GradientCheck([], [], worst)


def _updates(flows: list[Dataflow], rename: Callable[[str], str]) -> Iterator[_Update]:
    """Those of the first rank."""
    sums: dict[str, Array] = collections.defaultdict(lambda: np.zeros(1))
    last = None
    for flow in (flow for flow in flows if flow.trace.rank == flows[0].trace.rank):
        is_wanted = flow.of_kind(PARAMETER_GRAD)[:-1] | (flow.optimizer_steps & ~flow.is_backward[:-1])
        for record in np.flatnonzero(is_wanted).tolist():
            if not flow.optimizer_steps[record]:
                for slot in flow.outputs(record):
                    name = f"{rename(flow.module(record))}.{slot.name}".lstrip(".")
                    sums[name] = sums[name] + _sketch(flow, slot.row)
                last = _Update(flow, record, sums, {})
                continue
            given = [slot for slot in flow.inputs(record) if slot.name.startswith("grad.")]
            sketches = {rename(slot.name.removeprefix("grad.")): _sketch(flow, slot.row) for slot in given}
            numbers = {
                name: value for name, value in flow.arguments(record).items() if isinstance(value, float | tuple)
            }
            yield _Update(flow, record, sketches, numbers)
            sums.clear()
            last = None
    if last is not None:
        yield last


def _sketch(flow: Dataflow, row: int) -> Array:
    """Zero if the tensor has no summary, which then shows as a difference."""
    summary = flow.summary(row)
    return np.zeros(flow.summaries["sketch"].shape[1]) if summary is None else summary["sketch"].astype(np.float64)
