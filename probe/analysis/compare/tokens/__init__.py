"""Compares two runs token by token, where they put the same tokens through a model in other calls.

    passes, sequences   each run's calls of the model, and what it says of its sequences   -> Tokens
    sites               every token's sketch at every module                               -> Site
    matching, site_pairs, alignment   which token and which site goes with which           -> TokenAlignment
    blame, suspects     the first site and token that differ, and why                      -> Suspect
    leftovers, gradients, findings    what else rules out agreement, and the verdict       -> Findings

This file decides whether a comparison goes by tokens or by records.
"""

import collections
from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np

from probe.analysis.compare.renames import NameMapping
from probe.analysis.compare.steps import Chosen
from probe.analysis.compare.tokens.alignment import align, match_by_ids, tokens_of
from probe.analysis.compare.tokens.findings import conclude
from probe.analysis.compare.tokens.gradients import trains
from probe.analysis.compare.tokens.matching import TokenPairs
from probe.analysis.compare.tokens.passes import Pass, find_passes, is_integer
from probe.analysis.compare.tokens.sequences import Tokens
from probe.analysis.compare.tokens.suspects import FOR_BOTH_RUNS
from probe.analysis.dataflow import Dataflow
from probe.analysis.jobs import MissingRanks
from probe.analysis.result import Findings, rerun_command
from probe.store.dump import Dump
from probe.store.reader import StepReader
from probe.store.trace import Trace

_ENOUGH = 0.6  # of the smaller run's tokens must align for two runs to be about the same tokens
_MOVED = 0.1  # of those must lie elsewhere; a few may by chance
_STEPS_TRIED = 3  # of a dump of statistics, to see whether tokens would help


def compare_tokens_or_records(
    target: Dump,
    golden: Dump,
    chosen: Chosen | None,
    names: NameMapping,
    missing: MissingRanks,
    by_records: Callable[[], Findings],
) -> Findings:
    """Runs that make the same calls go by records, which know each op, the backward pass and the optimizer."""
    files = (target.files() if chosen is None else chosen.files_of(target)), golden.files()
    headers = [file.header for of_run in files for file in of_run]
    if not all(files) or not all(header.tool.always_sketches for header in headers):
        return by_records()
    tasks = {header.task for header in headers}
    was_asked = "tokens" in tasks
    if not tasks <= {"tokens", "tensor"} or not (was_asked or target.world_size == golden.world_size == 1):
        return _with_advice(by_records(), *files)

    flows = _flows(files[0]), _flows(files[1])
    passes = find_passes(flows[0]), find_passes(flows[1])
    in_place = _make_the_same_calls(*passes, _with_arguments if was_asked else _content)
    if in_place and not was_asked:
        return by_records()
    if (runs := tokens_of(*passes)) is None:
        found = by_records()
        note = "the dumps do not show which tokens the model was given, so they were compared by records only"
        return replace(found, notes=[*found.notes, note]) if was_asked else found
    by_ids = match_by_ids(*runs)
    if not in_place and not _are_rearranged(*runs, by_ids):
        if not was_asked:
            return by_records()
        in_place = _make_the_same_calls(*passes, lambda one: one.grid)

    found = conclude(align(*runs, by_ids, names), flows, names, missing)
    if in_place:
        records = by_records()
        if not (runs[0].is_masked.any() and _may_be_in_padding(records, found) and not trains(flows[0])):
            return _combined(records, found, with_doubts=len(passes[0]) != len(passes[1]))
    return replace(found, notes=[*target.mixed_runs(), *golden.mixed_runs(), *found.notes])


def _flows(files: list[StepReader]) -> list[Dataflow]:
    """By rank, since a rank's sequences go on from one step to its next."""
    return [Dataflow(Trace(file)) for file in sorted(files, key=lambda file: file.rank)]


def _content(one: Pass) -> Hashable:
    return one.grid, one.flow.digests[one.source.row]


def _with_arguments(one: Pass) -> Hashable:
    """Its ids, and whether it is given masks and positions, and which."""
    given = one.flow.inputs(one.modules[0]) if one.modules else []
    return _content(one), frozenset(one.flow.digests[slot.row] for slot in given if is_integer(slot))


def _make_the_same_calls(ours: list[Pass], theirs: list[Pass], describe: Callable[[Pass], Hashable]) -> bool:
    """Whether all passes of one run are among the other's, in the same order and divided alike into files."""
    fewer, more = sorted((ours, theirs), key=len)
    remaining, files = iter(more), set()
    for one in fewer:
        partner = next((other for other in remaining if describe(other) == describe(one)), None)
        if partner is None:
            return False
        files.add((id(one.flow), id(partner.flow)))
    return all(len({pair[side] for pair in files}) == len(files) for side in (0, 1))


def _are_rearranged(target: Tokens, golden: Tokens, pairs: TokenPairs) -> bool:
    """Whether the runs are about the same tokens, and lay them out differently."""
    counts = [np.count_nonzero(~run.is_masked & ~run.may_be_padding) for run in (target, golden)]
    if len(pairs.target) < max(_ENOUGH * min(counts), 1):
        return False
    calls = [collections.Counter(map(_content, run.passes)) for run in (target, golden)]
    if calls[0] <= calls[1] or calls[1] <= calls[0]:  # in another order, or in other steps
        return True
    places = []
    for run, tokens in zip((target, golden), pairs, strict=True):
        grids = np.array([(hash(one.grid), one.first) for one in run.passes])[run.pass_of[tokens]]
        places.append((grids[:, 0], tokens - grids[:, 1]))
    return bool(((places[0][0] != places[1][0]) | (places[0][1] != places[1][1])).mean() > _MOVED)


def _may_be_in_padding(by_records: Findings, by_tokens: Findings) -> bool:
    """Whether whole tensors differ only inside the model, where no real token does. Padding may hold anything."""
    return by_tokens.verdict == "agrees" and bool(by_records.suspects) and all(s.module for s in by_records.suspects)


def _combined(by_records: Findings, by_tokens: Findings, *, with_doubts: bool) -> Findings:
    """Tokens tell where in a sequence a fault lies, and find one that drowns in a whole tensor."""
    found = replace(by_records, details={**by_records.details, "tokens": by_tokens.details["tokens"]})
    located = [suspect for suspect in by_tokens.suspects if "sequence" in suspect.evidence]
    if located and by_records.suspects:
        return replace(found, notes=[f"in {located[0].module or 'the model'}, {located[0].reason}", *found.notes])
    if located:
        return replace(found, suspects=located)
    if with_doubts and by_tokens.doubts and not by_records.doubts:
        summaries = {**found.summaries, "inconclusive": by_tokens.summaries["inconclusive"]}
        return replace(found, doubts=by_tokens.doubts, summaries=summaries)
    return found


def _with_advice(found: Findings, target: list[StepReader], golden: list[StepReader]) -> Findings:
    """Offers the task `tokens` where statistics have failed, and the model was given its ids in another layout."""
    if not found.suspects and not found.doubts:
        return found
    first_files = ([file for file in files if file.rank == files[0].rank][:_STEPS_TRIED] for files in (target, golden))
    ours, theirs = (find_passes(_flows(files)) for files in first_files)
    if not ours or not theirs or not all(one.has_ids for one in (*ours, *theirs)) or not _seem_rearranged(ours, theirs):
        return found
    trace = ours[0].flow.trace
    command = rerun_command(trace, "tokens", "--task", "tokens", remark=FOR_BOTH_RUNS, every_step=True)
    note = f"the runs lay their tokens out differently, which statistics cannot follow; next: {command}"
    suspects = [replace(suspect, command=command) for suspect in found.suspects[:1]] + found.suspects[1:]
    return replace(found, suspects=suspects, notes=[note, *found.notes])


def _seem_rearranged(ours: list[Pass], theirs: list[Pass]) -> bool:
    """From the ids' shapes, or from ids that differ although their mean and norm do not."""
    first = ours[0], theirs[0]
    is_split_over_ranks = len({one.flow.trace.header.world_size for one in first}) > 1
    if is_split_over_ranks and first[0].grid[1:] == first[1].grid[1:]:
        return False
    if not _make_the_same_calls(ours, theirs, lambda one: one.grid):
        return True
    a, b = (one.flow.summary(one.source.row) for one in first)
    if a is None or b is None or a["digest"] == b["digest"]:
        return False
    return all(np.isclose(a[name], b[name], rtol=1e-6) for name in ("mean", "norm"))
