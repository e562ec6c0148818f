"""Blame in compiled code: wrong gradients of its weights, what a suspect there means, and how to narrow it down."""

import math
import shlex
from dataclasses import replace

import numpy as np

from probe.analysis import tolerances, wording
from probe.analysis.compare import settings
from probe.analysis.compare.compiled_pairs import stood_for
from probe.analysis.compare.distances import difference
from probe.analysis.compare.expected import OPAQUE_DEPTH, Expectations, may_have_kinks
from probe.analysis.compare.state import Candidate
from probe.analysis.dataflow import MODULE, OP, PARAMETER_GRAD, Dataflow
from probe.analysis.result import Cause, rerun_command
from probe.analysis.tolerances import MARGIN, UNSEEN_GAIN
from probe.dtypes import roundoff
from probe.records import TAPS_NOTE, Array
from probe.store.schema import NONE
from probe.store.trace import Trace

# ---- where a record lies ----


def region_of(flow: Dataflow, record: int) -> int:
    """The forward record of the compiled call that a record is, or lies in. NONE if there is none."""
    call = int(flow.parent[record] if flow.kind(record) == PARAMETER_GRAD else flow.forward[record])
    if call == NONE and flow.kind(record) == PARAMETER_GRAD:
        return _region_with_weights_of(flow, record)
    while call != NONE and not flow.is_compiled[call]:
        call = int(flow.parent[call])
    return call


def _region_with_weights_of(flow: Dataflow, gradient: int) -> int:
    """For a module whose calls were not seen: the latest region before its gradient whose path leads to it."""
    path = f".{flow.module(gradient)}."
    for region in np.flatnonzero((flow.is_compiled & ~flow.is_backward)[:gradient])[::-1].tolist():
        if flow.kind(region) != MODULE or path.startswith(f".{flow.module(region)}.".replace("..", ".")):
            return int(region)
    return NONE


def has_taps(flow: Dataflow) -> bool:
    return bool(flow.trace.header.config.get("inside_compiled"))


# ---- the gradients of weights ----


def gradients_from_regions(expect: Expectations) -> Array:
    """The rows of the parameters' gradients that compiled code has computed, in either run.

    They come all at once, and in no useful order. So they are judged apart, and only if nothing else is to blame.
    """
    target, golden, partners = expect.target, expect.golden, expect.golden_of
    found = np.zeros(len(partners), bool)
    if target.is_compiled.any() or golden.is_compiled.any():
        for record in np.flatnonzero(target.of_kind(PARAMETER_GRAD) & (partners != NONE)).tolist():
            found[record] = region_of(target, record) != NONE or region_of(golden, int(partners[record])) != NONE
    return np.asarray(found[target.owner])


def wrong_gradient(expect: Expectations, rows: Array, baseline: Array | None) -> Candidate | None:
    """Of the marked rows, the one nearest to the loss that is further off than the forward pass explains."""
    target, golden, d = expect.target, expect.golden, expect.distances
    differing = np.flatnonzero(rows & (d.relative > 0))
    if not len(differing):
        return None
    is_forward = ~target.in_backward[target.owner] & (d.roundoff > 0) & np.isfinite(d.relative)
    is_forward &= ~target.from_first_backward[target.owner] | target.is_compiled[target.owner]
    noise = float(d.relative[is_forward].max(initial=0.0))
    eager = min((target, golden), key=lambda flow: flow.is_compiled.any())
    has_kinks = may_have_kinks(eager, ~eager.is_backward)
    dtype = max(
        (expect.dtype(at) for at in np.flatnonzero(target.is_model_call | target.is_compiled).tolist()), key=roundoff
    )
    wrong = []
    for row in differing.tolist():
        given = noise + max(expect.floor[row], tolerances.rounding_noise(roundoff(dtype)))
        expected = UNSEEN_GAIN * given + math.sqrt(given)  # the gradient of a kink jumps
        if not has_kinks:
            expected = min(expected, UNSEEN_GAIN * math.sqrt(OPAQUE_DEPTH) * given)
        limit = MARGIN * expected * expect.bias_allowance(row)
        if baseline is not None and baseline[row] > 0:
            limit = max(limit, tolerances.BASELINE_MARGIN * baseline[row])
        if d.relative[row] > limit:
            wrong.append((row, expected))
    if not wrong:
        return None
    row, expected = min(wrong, key=lambda entry: entry[0] if eager is target else d.partner[entry[0]])
    reason = f"{wording.tensor_name(target, row)} {difference(d, row)}"
    if math.isfinite(d.relative[row]):
        reason += f", {wording.times(d.relative[row] / expected)} what the forward pass and {dtype} rounding explain"
    if (others := len(wrong) - 1) and not has_taps(target):
        reason += f", and is the nearest to the loss of {others + 1:,} that are off"
    return Candidate(int(target.owner[row]), Cause.COMPUTATION, reason, row)


# ---- what a suspect means ----


def explained(candidate: Candidate, expect: Expectations) -> tuple[Candidate, str | None]:
    """The candidate in terms of the compiler, and its next command. That is None if the usual one serves.

    No command here runs the code without its backend, which would remove the compiler's faults.
    """
    target, golden, record = expect.target, expect.golden, candidate.record
    partner = int(expect.golden_of[record])
    ours, theirs = region_of(target, record), NONE if partner == NONE else region_of(golden, partner)
    if candidate.cause not in (Cause.COMPUTATION, Cause.AMPLIFICATION) or ours == theirs == NONE:
        return candidate, None

    def saying(sentence: str, cause: Cause = candidate.cause) -> Candidate:
        return replace(candidate, cause=cause, reason=f"{candidate.reason}; {sentence}")

    if _draws_random_numbers(expect, record, ours):
        remedy = "use --rm-dropout, or set torch._inductor.config.fallback_random"
        return saying(f"it draws random numbers, and a compiler draws its own: {remedy}", Cause.RANDOM_NUMBERS), None
    if ours == NONE:
        command = _look_inside(golden.trace, target.trace) if not has_taps(golden) else None
        return saying("it runs compiled in the golden only"), command
    if theirs != NONE and not has_taps(target):
        return candidate, _look_inside(target.trace, golden.trace, remark="first record the golden in the same way")
    verdict = "so the compiler is to blame" if _differs_only_in_compiling(expect) else "so suspect the compiler"
    blame = (
        f"it runs compiled in the target and eagerly in the golden, {verdict}" if theirs == NONE else "it is compiled"
    )
    if not has_taps(target):
        return saying(blame), _look_inside(target.trace, golden.trace)
    if _went_away(expect, candidate, ours):
        gone = (
            "with taps the fault went away, so it depends on how the compiler fuses ops, and may lie in another module"
        )
        return saying(f"{blame}; {gone}"), _check_in_float64(target.trace)
    return saying(blame), _narrowed(expect, candidate, ours)


def _differs_only_in_compiling(expect: Expectations) -> bool:
    """What a region casts to inside is not seen, so dtypes count only where tensors are paired."""
    d, differing = expect.distances, settings.differences(expect.target, expect.golden).settings
    return differing.keys() <= {"seed", "dtypes", "autocast"} and bool(d.same_dtype[d.roundoff > 0].all())


def _draws_random_numbers(expect: Expectations, record: int, region: int) -> bool:
    """Going by the ops that the eager run makes in its place. With taps, those of the modules inside do not count."""
    target, golden = expect.target, expect.golden
    call = int(target.forward[record])
    if target.kind(record) == PARAMETER_GRAD:
        call = int(target.parent[record]) if region == NONE or has_taps(target) else region
    partner = int(expect.golden_of[call])
    if call == NONE or partner == NONE:
        return False
    if region == NONE:
        flow, inside = target, target.calls_within(call)
    elif target.is_compiled[call] and target.kind(call) != MODULE:
        flow, inside = golden, stood_for(expect.distances, np.arange(len(target.forward)) == call)
    else:
        flow, inside = golden, golden.parent == partner if has_taps(target) else golden.calls_within(partner)
    return any(map(flow.is_random, np.flatnonzero(inside & flow.of_kind(OP) & ~flow.is_backward).tolist()))


def _went_away(expect: Expectations, candidate: Candidate, region: int) -> bool:
    """Whether the tensor is the program's own, and the copy with taps is about as far from it as the golden is."""
    target, d, row = expect.target, expect.distances, candidate.row
    if row == NONE:
        return False
    owner = int(target.owner[row])
    phase = "backward" if target.is_backward[owner] else "forward"
    with target.trace.reader.explaining_damage():
        notes = [note for note in target.trace.reader.note_data(TAPS_NOTE) if note["phase"] == phase]
        of_region = [note for note in notes if note["call"] == target.records["call"][region]]
        gaps = [(tuple(shape), float(gap)) for note in of_region for shape, gap in note["gaps"]]
    if not target.is_compiled[owner] and target.kind(owner) != PARAMETER_GRAD and len(of_region) == 1:
        return False  # a tap saw it. Between several graphs, a module may also be given the program's own tensors.
    alike = [gap for shape, gap in gaps if shape == target.slot(row).layout.shape]
    return max(alike or [gap for _, gap in gaps], default=0.0) > min(d.relative[row], 1.0) / 2


def _narrowed(expect: Expectations, candidate: Candidate, region: int) -> str | None:
    """From a module to its ops. A fault that this makes go away still shows in the region's own record."""
    target, record = expect.target, candidate.record
    if target.kind(record) == OP and not target.is_compiled[record]:
        return None
    if target.trace.header.selects_by_name or (not target.has_contents[region] and target.is_compiled[record]):
        return _check_in_float64(target.trace)
    stem = target.trace.string(int(target.records["stem"][record]))
    options = "--inside-compiled", "--task", "tensor", "--list", f"{stem}."
    return rerun_command(target.trace, "ops", *options, then=_compare("ops", expect.golden.trace))


def _look_inside(compiled: Trace, other: Trace, remark: str = "") -> str:
    return rerun_command(compiled, "inside", "--inside-compiled", then=_compare("inside", other), remark=remark)


def _check_in_float64(trace: Trace) -> str:
    return rerun_command(trace, "checked", "--task", "acc_check", then="msprobe check checked")


def _compare(folder: str, golden: Trace) -> str:
    path = golden.reader.path
    return shlex.join(["msprobe", "compare", folder, str(path.parents[1] if path.match("step*/rank*.h5") else path)])
