"""Sums up an alignment of tokens, for one verdict."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from probe.analysis import wording
from probe.analysis.compare.renames import NameMapping
from probe.analysis.compare.settings import differences
from probe.analysis.compare.tokens import gradients
from probe.analysis.compare.tokens.alignment import TokenAlignment
from probe.analysis.compare.tokens.blame import Fault, TokenBlame, blame_tokens, pass_of_site
from probe.analysis.compare.tokens.leftovers import Leftovers
from probe.analysis.compare.tokens.sequences import Tokens
from probe.analysis.compare.tokens.site_pairs import SitePair, distinct_sites, layer_outputs, pair_sites
from probe.analysis.compare.tokens.sites import Site, collect_sites, median
from probe.analysis.compare.tokens.suspects import suspect_of, suspect_of_parting
from probe.analysis.dataflow import Dataflow
from probe.analysis.jobs import MissingRanks
from probe.analysis.nonfinite import nan_result
from probe.analysis.result import Cause, Coverage, Findings, Suspect, Verdict, suspect_at
from probe.analysis.tolerances import PARTED, UNRELATED
from probe.dtypes import is_narrow
from probe.errors import counted
from probe.records import Flag
from probe.store.schema import NONE

_COLUMNS = 256  # of the table of errors; neighbouring positions share one in a longer sequence
_HEAD_SITES = 4  # that one run may have after the last that is compared, such as a head and its log-probabilities

Flows = tuple[list[Dataflow], list[Dataflow]]


def conclude(aligned: TokenAlignment, flows: Flows, names: NameMapping, missing: MissingRanks) -> Findings:
    leftovers, blame = Leftovers(aligned), blame_tokens(aligned)
    suspects = list(_suspects(aligned, blame, leftovers, names))
    doubts = [*missing.doubts, *_doubts_on_recording(flows), *leftovers.doubts(), *_doubts_on_depth(aligned)]
    notes = [*(note for note in missing.notes if note not in doubts), *leftovers.notes(), *_notes(blame, flows)]
    outcomes: dict[str, dict[str, Any]] = {}
    if aligned.site_pairs:
        errors = np.nan_to_num(aligned.errors(aligned.site_pairs[-1]), posinf=np.inf)
        errors = np.where(np.isinf(errors), errors, np.minimum(errors, 2.0))
        worst = aligned.target.passes[aligned.target.pass_of[aligned.pairs.target[errors.argmax()]]]
        outcomes["output"] = _outcome(float(errors.max()), worst.flow, "tokens")
    if all(map(gradients.trains, flows)) and not suspects:
        if leftovers.are_only_last_tokens:
            check = gradients.check_gradients(*flows, names, aligned.roundoff)
            suspects, doubts = check.suspects, doubts + check.doubts
            outcomes |= {} if check.worst is None else {"gradients": _outcome(*check.worst, "sketch")}
        else:
            doubts.append("both runs train, and on other tokens, so their gradients were not compared")

    tokens, lone = len(np.unique(aligned.pairs.target)), (leftovers.count("target"), leftovers.count("golden"))
    sequences = counted(len(np.unique(aligned.sequence)), "sequence")
    compared = (
        f"{tokens:,} of {tokens + lone[0]:,} tokens compared, in {sequences}, at {len(aligned.site_pairs):,} tensors."
    )
    summaries: dict[Verdict, str] = {
        "diverged": compared,
        "inconclusive": f"No fault was found, but {next(iter(doubts), '')}; {compared}",
        "agrees": f"No token differs by more than rounding explains; {compared}{_why_enough(leftovers)}",
    }
    counts = {"compared": tokens, "target_only": lone[0], "golden_only": lone[1]}
    details: dict[str, Any] = {"outcomes": outcomes, "tokens": counts | error_table(aligned, blame.fault)}
    settings = differences(flows[0][0], flows[1][0])
    details |= settings.details(suspects)
    notes += [*(doubts if suspects else doubts[1:]), *settings.notes(suspects)]
    return Findings(suspects, doubts, _coverage(aligned, flows), summaries, notes, details)


def _why_enough(leftovers: Leftovers) -> str:
    """For "agrees". Any other kind of token without a partner is a doubt."""
    kinds = {stretch.kind for stretch in leftovers.stretches["target"]}
    reasons = {
        "last token": "the last of a sequence, which a server samples and never reads",
        "sequence": "in a sequence that the golden does not have",
    }
    found = [reason for kind, reason in reasons.items() if kind in kinds]
    return f" That is enough: each of the others is {', or '.join(found)}." if found else ""


def _outcome(error: float, flow: Dataflow, measured_from: str) -> dict[str, Any]:
    return {"error": error, "step": flow.trace.step, "rank": flow.trace.rank, "measured_from": measured_from}


def _suspects(
    aligned: TokenAlignment, blame: TokenBlame, leftovers: Leftovers, names: NameMapping
) -> Iterator[Suspect]:
    if blame.fault is not None:
        yield _narrowed(aligned, suspect_of(aligned, blame.fault), names)
    elif aligned.site_pairs and (far_off := _amplified(aligned)) is not None:
        yield far_off
    both_sample = aligned.target.from_cache.any() and aligned.golden.from_cache.any()
    if not both_sample and (parting := leftovers.parting()) is not None:
        yield suspect_of_parting(aligned, parting)


def _narrowed(aligned: TokenAlignment, suspect: Suspect, names: NameMapping) -> Suspect:
    """If several ops may be to blame and both runs kept their values, their outputs become sites too."""
    runs = aligned.target, aligned.golden
    if len(suspect.evidence["ops"]) < 2 or not all(run.passes[0].flow.has_values.any() for run in runs):
        return suspect
    golden_module = names.golden_path(suspect.module)
    is_shared = any(site.name.module == golden_module for site in aligned.sites[1])
    sites = (
        collect_sites(runs[0].passes, suspect.module),
        collect_sites(runs[1].passes, golden_module if is_shared else ""),
    )
    closer = replace(aligned, sites=sites, site_pairs=pair_sites(*sites, aligned.pairs, names))
    fault = blame_tokens(closer).fault
    narrowed = None if fault is None else suspect_of(closer, fault)
    is_inside = narrowed is not None and set(narrowed.evidence["ops"]) <= set(suspect.evidence["ops"])
    return narrowed if narrowed is not None and narrowed.evidence["ops"] and is_inside else suspect


def _amplified(aligned: TokenAlignment) -> Suspect | None:
    """No site stands out, yet the typical token ends far off. The suspect is where its error grew most."""
    limit = UNRELATED if is_narrow(aligned.roundoff) else PARTED
    if (final := median(aligned.errors(aligned.site_pairs[-1]))) <= limit:
        return None
    reached = np.maximum.accumulate([median(aligned.errors(pair)) for pair in aligned.site_pairs])
    pair = aligned.site_pairs[int(np.diff(reached, prepend=0.0).argmax())]
    one, row = pass_of_site(aligned, pair.target, int(np.nanargmax(aligned.errors(pair))))
    reason = f"no module stands out, yet the typical token's output is off by {final:.0e}; its error grows most here"
    return suspect_at(one.flow.trace, int(one.flow.owner[row]), reason, Cause.AMPLIFICATION)


def _doubts_on_recording(flows: Flows) -> Iterator[str]:
    for run, of_run in zip(("target", "golden"), flows, strict=True):
        traces = [flow.trace for flow in of_run]
        if (cut := next((trace for trace in traces if trace.lost_its_end), None)) is not None:
            yield f"step {cut.step} of the {run} is incomplete"
        if any(trace.lacks_records for trace in traces):
            yield f"the probe failed to record part of the {run}"
        if any(flow.flagged(Flag.RAISED)[flow.is_model_call[:-1]].any() for flow in of_run):
            yield f"a call of the model raised an exception in the {run}"
        if not traces[0].header.records_modules:
            yield f"the {run} has no records of modules; record it at level mix or L0"
        if (nan := next(filter(None, map(nan_result, traces)), None)) is not None:
            yield f"in the {run}, {nan}"


def _doubts_on_depth(aligned: TokenAlignment) -> Iterator[str]:
    """An aligned token counts only if it was compared to the end of the model, or nearly so, in both runs."""
    if not aligned.site_pairs:
        yield (
            "no token could be aligned"
            if not aligned.sequence.size
            else "no tensor of the two programs could be paired"
        )
        return
    is_shallow = np.zeros(len(aligned.sequence), bool)
    for side, tokens in enumerate(aligned.pairs):
        partners = {id(pair[side].sketches): pair for pair in aligned.site_pairs}
        after, was_compared = np.zeros(len(tokens), int), np.zeros(len(tokens), bool)
        for site in distinct_sites(aligned.sites[side]):
            after += ~np.isnan(site.sketches[tokens, 0])
            if (pair := partners.get(id(site.sketches))) is not None:
                is_compared = ~np.isnan(aligned.errors(pair))
                after[is_compared], was_compared = 0, was_compared | is_compared
        is_shallow |= ~was_compared | (after > _HEAD_SITES)
    if is_shallow.any():
        yield f"{counted(int(is_shallow.sum()), 'aligned token')} could not be compared to the end of the model"


def _notes(blame: TokenBlame, flows: Flows) -> Iterator[str]:
    if blame.flipped:
        yield f"for {counted(blame.flipped, 'token')} a near tie may have chosen other experts, which is no fault"
    if places := list(dict.fromkeys(pair.target.name.module or pair.target.name.callee for pair in blame.rewritten)):
        yield f"tensors differ in {wording.listed(places, most=2)}, but what is made from them agrees"
    for run, of_run, other in zip(("target", "golden"), flows, flows[::-1], strict=True):
        if gradients.trains(of_run) and not gradients.trains(other):
            yield f"only the {run} has a backward pass, which was not compared"
        messages = (note["message"] for flow in of_run for note in flow.trace.notes)
        yield from (f"{run}: {message}" for message in dict.fromkeys(messages))


def _coverage(aligned: TokenAlignment, flows: Flows) -> Coverage:
    """A record counts as compared if one of its own tensors was."""
    counts = []
    for side, run in enumerate((aligned.target, aligned.golden)):
        paired = {id(pair[side].sketches) for pair in aligned.site_pairs}
        passes = set(run.pass_of[aligned.pairs[side]].tolist())
        counts.append(len(_records([site for site in aligned.sites[side] if id(site.sketches) in paired], run, passes)))
    totals = [sum(len(flow.records) for flow in of_run) for of_run in flows]
    return Coverage(counts[0], totals[0] - counts[0], totals[1] - counts[1])


def _records(sites: list[Site], run: Tokens, passes: set[int]) -> set[tuple[int, int]]:
    return {(n, int(run.passes[n].flow.owner[row])) for site in sites for n, row in site.rows.items() if n in passes}


def error_table(aligned: TokenAlignment, fault: Fault | None) -> dict[str, Any]:
    """The largest error over all sequences, by layer and position. It has the first, last and faulty site too."""
    if not aligned.site_pairs:
        return {"modules": [], "positions": [], "errors": []}
    labels = {id(site.sketches): site.name.module for site in layer_outputs(aligned.sites[0])}
    ends = {0, len(aligned.site_pairs) - 1, NONE if fault is None else fault.at}
    shown = [pair for at, pair in enumerate(aligned.site_pairs) if at in ends or id(pair.target.sketches) in labels]
    width = -(-(int(aligned.position.max()) + 1) // _COLUMNS)
    positions, columns = np.unique(aligned.position // width * width, return_inverse=True)

    def row(pair: SitePair) -> list[float | None]:
        largest = np.full(len(positions), np.nan)
        np.fmax.at(largest, columns, aligned.errors(pair))
        return [None if np.isnan(error) else float(f"{error:.2g}") for error in largest]

    modules = [labels.get(id(pair.target.sketches), pair.target.name.module) for pair in shown]
    table = {"modules": modules, "positions": positions.tolist(), "errors": [row(pair) for pair in shown]}
    first = next((n for n, pair in enumerate(shown) if fault and pair is aligned.site_pairs[fault.at]), None)
    return table | {"positions_per_column": width, "suspect_row": first}
