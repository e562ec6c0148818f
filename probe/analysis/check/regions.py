"""Holds a compiled graph against the same graph run eagerly in float64, while the program runs.

No formula gives the error of a whole model. So it is measured: the graph also runs eagerly in its own dtypes, and if
that is not enough, some more times on inputs that are off by a rounding. Those trials show what the model amplifies,
and how often a ReLU or a choice goes the other way.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from probe.analysis import wording
from probe.analysis.replay import facts
from probe.analysis.replay.call import widened
from probe.analysis.replay.outcome import NotReplayable, Outcome
from probe.analysis.replay.rounding import Float64, Kernel
from probe.analysis.result import Cause, Suspect, rerun_command, suspect_at
from probe.analysis.tolerances import MARGIN, UNRELATED
from probe.dtypes import MASK_FILL
from probe.store.schema import NONE
from probe.store.trace import Trace

NOTE_KIND = "acc_check_region"  # of the note in which a failure is left
TRIALS = 8

Results = Mapping[str, torch.Tensor]
Evaluate = Callable[[Callable[[torch.Tensor], torch.Tensor]], Results]


def judge_graph(found: Results, evaluate: Evaluate) -> Outcome:
    """`found` are the compiled graph's results. `evaluate` runs it eagerly, on inputs that it converts as told."""
    try:
        return _judge({name: tensor for name, tensor in found.items() if tensor.is_floating_point()}, evaluate)
    except NotReplayable as error:
        remedy = "; record with --rm-dropout" if str(error) == facts.RANDOM else ""
        return Outcome("not_checked", f"it was compiled, and {error}{remedy}")
    except Exception as error:  # any op may refuse float64 or the CPU
        first_line = str(error).partition("\n")[0]
        return Outcome("not_checked", f"running it eagerly raised {type(error).__name__}: {first_line:.120}")


def _judge(found: Results, evaluate: Evaluate) -> Outcome:
    with _Float64OnHost():
        exact = evaluate(lambda tensor: tensor.to("cpu", widened(tensor.dtype)))
    errors = _errors(found, exact)
    if not errors:
        raise NotReplayable("it has no floating-point result")
    explained = {name: torch.finfo(found[name].dtype).eps / 2 for name in errors}
    for convert in (lambda tensor: tensor, *map(_off_by_a_rounding, range(TRIALS))):
        for name, error in _errors(evaluate(convert), exact).items():
            explained[name] = max(explained.get(name, 0.0), error)
        worst = max(errors, key=lambda name: _excess(errors[name], explained[name]))
        if (excess := _excess(errors[worst], explained[worst])) <= MARGIN:
            if min(explained.values()) > UNRELATED:
                raise NotReplayable("rounding alone moves all its results too far")
            return Outcome("passed", "rounding explains it", worst, errors[worst], explained[worst])
    difference = "has NaN, Inf or a shape that the eager run lacks"
    if math.isfinite(excess):
        difference = f"differs from float64 by {errors[worst]:.1e}, {wording.times(excess)} as much as it does eagerly"
    reason = f"compiled, {worst} {difference}, so the compiler is to blame"
    return Outcome("failed", reason, worst, errors[worst], explained[worst])


def _excess(error: float, explained: float) -> float:
    return 0.0 if math.isinf(explained) else error / explained


def _errors(results: Results, exact: Results) -> dict[str, float]:
    return {name: _relative_error(results[name], exact[name]) for name in results if name in exact}


def _relative_error(found: torch.Tensor, exact: torch.Tensor) -> float:
    """Over the elements that are neither masks nor overflows in float64."""
    if found.shape != exact.shape:
        return math.inf
    exact = exact.to_dense()
    is_number = exact.isfinite() & (exact > MASK_FILL)
    exact, found = exact[is_number], found.to_dense().to("cpu", exact.dtype)[is_number]
    gap, norm = float((found - exact).double().norm()), float(exact.double().norm())
    if not math.isfinite(gap):
        return math.inf
    return gap / norm if norm else float(gap > 0)


def _off_by_a_rounding(seed: int) -> Callable[[torch.Tensor], torch.Tensor]:
    generator = np.random.default_rng(seed)  # `seed_all` can make any draw of torch's reseed the program

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point() or tensor.element_size() == 1:
            return tensor
        noise = torch.from_numpy(generator.uniform(-1, 1, tuple(tensor.shape))) * torch.finfo(tensor.dtype).eps
        moved = (tensor.detach().cpu().double() * (1 + noise)).to(tensor.dtype).to(tensor.device)
        return torch.empty_like(tensor).copy_(moved.where(moved.isfinite(), tensor))

    return convert


class _Float64OnHost(Float64):
    """Also for the tensors that a graph makes from nothing, or from integers."""

    def _compute(self, kernel: Kernel, call: Callable[..., Any], arguments: dict[str, Any], is_exact: bool) -> Any:
        if arguments.get("device") is not None:
            arguments["device"] = torch.device("cpu")
        result = call(arguments)
        return result.to(widened(result.dtype)) if isinstance(result, torch.Tensor) else result


# ---- reading the failures back ----


def failed_regions(trace: Trace) -> Iterator[Suspect]:
    """Those that task `acc_check` has found. They cannot be replayed from the dump."""
    with trace.reader.explaining_damage():
        failures = {(int(data["call"]), data["phase"]): data for data in reversed(trace.reader.note_data(NOTE_KIND))}
    for (call, phase), data in reversed(failures.items()):
        records = np.flatnonzero(trace.records["call"] == call)
        in_phase = records[trace.records["phase"][records] == (phase == "backward")]
        if (record := int(next(iter([*in_phase, *records]), NONE))) == NONE:
            continue
        evidence = {"method": "replay", **{key: data[key] for key in ("slot", "error", "explained")}}
        reason, command = data["reason"], ""
        if not trace.header.config.get("inside_compiled") or not trace.header.selects_by_name:
            command = _placing_command(trace, record)
        elif not any(note["kind"] == "kept" for note in trace.notes):
            reason += "; no tapped op fails, so the fault lies outside the list, or went away with the taps"
        yield suspect_at(trace, record, reason, Cause.COMPUTATION, command=command, evidence=evidence)


def _placing_command(trace: Trace, record: int) -> str:
    """Taps every op of the region, and replays each."""
    options = "--task", "acc_check", "--inside-compiled", "--list", trace.string(int(trace.records["stem"][record]))
    return rerun_command(trace, "replayed", *options, then="msprobe check replayed")
