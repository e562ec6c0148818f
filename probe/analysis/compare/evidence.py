"""Backs a candidate up: confirms it by a replay, and gives it its figures and the command to run next."""

from __future__ import annotations

import math
import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from probe.analysis.compare import compiled, kernels
from probe.analysis.compare.distances import Distances, comparable_blocks
from probe.analysis.compare.expected import Expectations
from probe.analysis.compare.shards.fits import Join
from probe.analysis.compare.state import Candidate, Flip
from probe.analysis.dataflow import MODULE, OP, Dataflow
from probe.analysis.elementwise import first_unlike_element
from probe.analysis.result import Cause, Suspect, rerun_command, suspect_at
from probe.dtypes import is_narrow
from probe.records import Flag
from probe.store.schema import NONE

if TYPE_CHECKING:
    from probe.analysis.replay.outcome import Outcome


def as_suspect(candidate: Candidate, expect: Expectations) -> Suspect:
    candidate, command = compiled.explained(kernels.at_its_kernel(candidate, expect), expect)
    target, d, partner = expect.target, expect.distances, int(expect.golden_of[candidate.record])
    evidence: dict[str, Any] = {"golden_name": None if partner == NONE else expect.golden.trace.name(partner)}
    reason = candidate.reason
    if candidate.row != NONE and expect.is_compared(candidate.row):
        side = "output" if target.is_output[candidate.row] else "input"
        evidence |= {
            "method": "tensors" if d.is_exact[candidate.row] else "sketch",
            "tensor": f"{target.trace.name(target.owner[candidate.row])}.{side}.{target.slot(candidate.row).name}",
            "error": float(d.relative[candidate.row]),
            **_elementwise(d, candidate.row),
        }
    if "worst_index" in evidence:
        reason += f"; {_worst_element_text(evidence)}"
    command = command or _next_command(candidate, expect)
    more = {"spoils": candidate.spoils, "command": command, "evidence": {**evidence, **candidate.evidence}}
    return suspect_at(target.trace, candidate.record, reason, candidate.cause, **more)


def _worst_element_text(evidence: Mapping[str, Any]) -> str:
    values, index = f"{evidence['target_value']:.6g} against {evidence['golden_value']:.6g}", evidence["worst_index"]
    if not index:
        return f"it is {values}"
    cosine = f"cosine {evidence['cosine']:.6f}, " if "cosine" in evidence else ""
    return f"{cosine}worst element {values} at {index}"


def _elementwise(distances: Distances, row: int) -> dict[str, Any]:
    """The cosine and the worst element, without masks. `elementwise.agreement` keeps them, as mindstudio-probe does."""
    values = distances.values(row)
    if values is None or not values[0].size or values[0].dtype.kind == "c":
        return {}
    if (at := first_unlike_element(*values)) is not None:  # beside which a cosine of the others would mislead
        return _element(values[0].shape, at, *(float(side.flat[at]) for side in values))
    if math.isinf(distances.error[row]):
        return {}
    products, start, worst = np.zeros(3), 0, (-1.0, 0, 0.0, 0.0)
    for block in comparable_blocks(*values):
        x, y = (side.astype(np.float64) for side in block)
        products += np.einsum("i,i->", x, y), np.einsum("i,i->", x, x), np.einsum("i,i->", y, y)
        at = int(np.abs(x - y).argmax())
        worst = max(worst, (abs(x[at] - y[at]), start + at, float(x[at]), float(y[at])), key=lambda entry: entry[0])
        start += len(x)
    lengths = math.sqrt(products[1]) * math.sqrt(products[2])
    return {"cosine": float(products[0] / lengths) if lengths else 0.0, **_element(values[0].shape, *worst[1:])}


def _element(shape: tuple[int, ...], at: int, ours: float, theirs: float) -> dict[str, Any]:
    index = [int(index) for index in np.unravel_index(at, shape)]
    return {"worst_index": index, "target_value": ours, "golden_value": theirs}


def _next_command(candidate: Candidate, expect: Expectations) -> str:
    target, record = expect.target, candidate.record
    trace, name = target.trace, target.trace.name(record)
    file = str(trace.reader.path)
    if candidate.cause is Cause.RANDOM_NUMBERS:
        return rerun_command(trace, "seeded", "--seed", "1234", "--rm-dropout", remark="and the same for the golden")
    if candidate.cause is Cause.OVERFLOW:
        return shlex.join(["msprobe", "overflow_check", file])
    if candidate.cause is not Cause.COMPUTATION or (candidate.row == NONE and not candidate.evidence):
        return shlex.join(["msprobe", "show", file, name])
    if "collective" in target.traits(record):  # it takes the files of all its ranks
        return shlex.join(["msprobe", "check", str(trace.reader.path.parent)])
    # A module that runs other ops than the golden's has no single wrong one to replay.
    if target.has_contents[record] and expect.is_transparent[record] and candidate.ops:
        return shlex.join(["msprobe", "show", file, target.module(record) or name])
    if kernels.is_kernel(target.op(record)) or target.flagged(Flag.OPAQUE)[record]:  # nothing can replay these
        return shlex.join(["msprobe", "show", file, name])
    if "golden_lines" in candidate.evidence and len(candidate.ops) > 1:  # nor has a stretch of a port
        return shlex.join(["msprobe", "show", file, target.module(record) or name])
    if target.has_values[candidate.row] and target.is_leaf_op[record]:
        return shlex.join(["msprobe", "export", file, name, "--repro", "repro"])
    # A backward record needs its forward one, and a module brings the ops inside it.
    stem = trace.string(int(target.records["stem"][record]))
    wanted = stem if target.kind(record) >= MODULE else f"{stem}.{target.records['count'][record]}."
    return rerun_command(trace, "confirm", "--task", "tensor", "--list", wanted, then="msprobe check confirm")


# ---- replay ----

_CONCEALING_ERROR = 1e-5  # inherited error under which the tolerances are already as sharp as a replay


class ReplayReview:
    """Puts candidates to the test of a float64 replay, where the dumps hold tensors."""

    def __init__(self, expect: Expectations) -> None:
        self._expect, self._target, self._golden = expect, expect.target, expect.golden

    def noisy_ops(self) -> list[int]:
        """The ops whose low-precision noise, or lack of a partner, could hide a fault from the tolerances."""
        expect, target = self._expect, self._target
        if not target.has_values.any() or not is_narrow(expect.roundoff.max()):
            return []
        noisy = (expect.input_error > _CONCEALING_ERROR) | is_narrow(expect.roundoff)
        differs = (expect.output_error > 0) | (expect.golden_of == NONE)
        computes = target.is_leaf_op & ~target.ops_with("view")
        return list(np.flatnonzero(((noisy & differs)[:-1] & computes)[: expect.distances.set_aside.first]).tolist())

    def search(self, record: int) -> Candidate | None:
        """Replays an op that its tolerance has passed, in case noise has hidden a fault."""
        outcome = _replay(self._target, record)
        if outcome is None or outcome.status != "failed":
            return None
        theirs = _replay(self._golden, int(self._expect.golden_of[record]))
        if theirs is not None and theirs.status == "failed" and outcome.error <= 2 * theirs.error:
            return None  # both runs have it, so it is not why they differ
        row = next((slot.row for slot in self._target.outputs(record) if slot.name == outcome.slot), NONE)
        reason = f"inherited noise hides it, but {outcome.reason}"
        return Candidate(record, Cause.COMPUTATION, reason, row, evidence={"method": "replay"})

    def review(self, candidate: Candidate) -> Candidate | Flip | None:
        """The candidate, confirmed or narrowed down, or None if both runs computed the op correctly."""
        outcomes = [_replay(self._target, record) for record in candidate.ops]
        for record, outcome in zip(candidate.ops, outcomes, strict=True):
            if outcome is not None and outcome.status == "failed":
                return _confirmed(replace(candidate, record=record), f"replay confirms it: {outcome.reason}")
        partner = int(self._expect.golden_of[candidate.record])
        if list(candidate.ops) != [candidate.record] or self._target.owner[candidate.row] != candidate.record:
            return candidate
        join = self._expect.distances.join
        inputs = [slot.row for slot in self._target.inputs(candidate.record)]
        if join[candidate.row] != Join.SUM and (join[inputs] == Join.SUM).any():
            return candidate  # the op may be right, but it was given a term where the golden's was given the sum
        theirs = _replay(self._golden, partner)
        if theirs is not None and theirs.status == "failed":
            return _confirmed(candidate, f"replay finds the fault in the golden: {theirs.reason}")
        both_right = all(outcome is not None and outcome.status == "passed" for outcome in (*outcomes, theirs))
        is_integer = not self._target.roundoff[candidate.row]
        if both_right and is_integer and "quantises" in self._target.traits(candidate.record):
            return Flip(is_reported=True)
        # Two right answers to inputs that agree bit for bit differ only where the op leaves a choice open.
        return None if both_right and self._expect.input_error[candidate.record] else candidate


def _confirmed(candidate: Candidate, sentence: str) -> Candidate:
    evidence = {**candidate.evidence, "method": "replay", "confirmed": True}
    return replace(candidate, reason=f"{candidate.reason}; {sentence}", evidence=evidence)


def _replay(flow: Dataflow, record: int) -> Outcome | None:
    if record == NONE or flow.kind(record) != OP:
        return None
    rows = slice(flow.records["first_input"][record], flow.records["end"][record])
    if not flow.has_values[rows].any():
        return None
    from probe.analysis.replay import replay  # imports torch

    trace = flow.trace
    with trace.reader.opened():
        return replay(trace.record(record), trace.forward_record(record), settings=trace.reader.settings)
