"""Compares one step of one rank. This is a worker's part of `compare`, so what goes in and out is small."""

import bisect
import dataclasses
import shlex
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from probe.analysis.collectives import CollectiveRecord, collectives_of
from probe.analysis.compare import mindstudio
from probe.analysis.compare.align import Alignment, align
from probe.analysis.compare.blame import Judge, first_bit_difference
from probe.analysis.compare.blame_by_statistics import CoarseJudge
from probe.analysis.compare.collectives import CollectiveErrors, as_candidate, collective_errors, ignore_garbage
from probe.analysis.compare.coverage import CoverageCounts, differing_settings
from probe.analysis.compare.distances import Distances
from probe.analysis.compare.evidence import as_suspect
from probe.analysis.compare.expected import Expectations
from probe.analysis.compare.grades import grade_comparison
from probe.analysis.compare.loss_scale import Skips, set_aside_overflows
from probe.analysis.compare.renames import NameMapping
from probe.analysis.compare.shards import explain, pipelines
from probe.analysis.compare.shards.assemble import Fits, Pieces, ShardDistances, list_pieces
from probe.analysis.compare.shards.fits import Join
from probe.analysis.compare.shards.placements import ShardMapping
from probe.analysis.compare.state import Briefing, Candidate, History, Tidings
from probe.analysis.dataflow import OP, Dataflow
from probe.analysis.grades import FileGrades
from probe.analysis.result import Cause, Suspect
from probe.dtypes import roundoff
from probe.records import Array, Flag
from probe.store import scaling
from probe.store.reader import StepReader
from probe.store.schema import NONE, Status
from probe.store.trace import Trace

FLIPS_KEPT = 100
_SEPARATE_SOURCES = 3  # more differing weights or inputs than this have one cause, such as another seed
_NOTABLE_DRIFT = 1e-5


@dataclass(frozen=True)
class Options:
    mapping: NameMapping
    bitwise: bool
    replay: bool
    with_grades: bool
    shard_mapping: ShardMapping | None = None  # only where the golden holds whole what the ranks share


@dataclass(frozen=True)
class Assignment:
    options: Options
    target: StepReader
    golden: StepReader
    baseline: StepReader | None
    history: History
    tidings: Tidings = field(default_factory=Tidings)
    fits: Fits | None = None
    is_stage: bool = False  # of a pipeline, against one process


@dataclass
class Extent:
    """What was compared, and what limits that. Other ranks have no bearing on it."""

    counts: CoverageCounts
    settings: dict[str, dict[str, Any]]
    unknown_names: set[str]  # of the mappings
    typical_error: float
    is_precise: bool  # nothing is narrower than float32
    is_coarse: bool = False  # some tensors are known only by max, min, mean and norm
    was_cut_short: bool = False
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # each rules out "agrees"


@dataclass
class Judgement:
    history: History  # for the next step
    length: int  # in records
    suspects: list[tuple[int, Suspect]] = field(default_factory=list)  # each with the record that brought it to light
    flips: list[tuple[int, dict[str, Any]]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    unblamed: Array = field(default_factory=lambda: np.zeros(0, np.uint8))  # a bit for each record that merely differs
    graded: FileGrades | None = None
    collective_errors: list[CollectiveErrors] = field(default_factory=list)
    is_entangled: bool = False  # with other ranks, in ways that `collective_errors` do not show
    clock: Array | None = None  # for each record, how far the golden had come, where all ranks have the same golden

    def time(self, record: int) -> float:
        """Comparable between ranks. The share of the step gone by stands in for a clock."""
        return record / max(self.length, 1) if self.clock is None else float(self.clock[min(record, self.length)])

    def record_after(self, time: float) -> int:
        return bisect.bisect_right(range(self.length), time, key=self.time)

    def count_unblamed(self, start: int) -> int:
        return int(np.unpackbits(self.unblamed)[start:].sum())


def pieces_of(assignment: Assignment) -> Pieces:
    target, golden, alignment, _ = _aligned(assignment)
    assert assignment.options.shard_mapping is not None
    return list_pieces(ShardDistances(target, golden, alignment, {}), assignment.options.shard_mapping)


def compare_file(assignment: Assignment) -> tuple[Extent, Judgement]:
    target, golden, alignment, skips = _aligned(assignment)
    fits, calls = assignment.fits, collectives_of(target.trace)
    paired = target, golden, alignment
    distances = Distances(*paired) if fits is None else ShardDistances(*paired, fits)
    ignore_garbage(distances, calls)
    expectations = Expectations(distances)
    extent, judgement = (
        _extent(expectations, alignment),
        _judge(expectations, assignment, _brief(expectations, calls, assignment.tidings)),
    )
    judgement.collective_errors = collective_errors(expectations, calls)
    judgement.is_entangled = fits is not None or (not calls and assignment.target.header.get("world_size", 1) > 1)
    if fits is not None:
        judgement.clock = np.maximum.accumulate(alignment.golden_of).astype(np.int32)
    extent.counts.set_aside = skips.set_aside
    extent.notes += skips.notes
    extent.doubts += skips.doubts
    if any(call.has_raised or (target.trace.lost_its_end and not call.is_finished) for call in calls):
        extent.notes.insert(0, "a collective of the target never ended; `msprobe check` on the target tells why")
    judgement.history.diverged |= bool(skips.doubts)  # the weights differ from now on, which is no new cause
    return extent, judgement


def _aligned(assignment: Assignment) -> tuple[Dataflow, Dataflow, Alignment, Skips]:
    target, golden = Dataflow(Trace(assignment.target)), Dataflow(Trace(assignment.golden))
    alignment = align(target, golden, assignment.options.mapping)
    skips = Skips() if assignment.options.bitwise else set_aside_overflows(target, golden, alignment)
    return target, golden, alignment, skips


def _brief(expectations: Expectations, calls: list[CollectiveRecord], tidings: Tidings) -> Briefing:
    """A collective's result is judged with all its ranks. DDP fills its buckets unseen, and shows them again later."""
    target, d = expectations.target, expectations.distances
    is_collective = np.zeros(len(target.parent), bool)
    is_collective[[call.record for call in calls]] = True
    exempt = is_collective[target.forward[target.owner]] & target.is_output
    exempt[[row for call in calls if call.is_bucket for row in call.sends]] = True
    # An op of this rank alone can be judged whatever reached it. A DTensor's op may call collectives itself.
    is_local = np.append((target.records["kind"] == OP) & ~target.has_contents & ~target.flagged(Flag.OPAQUE), False)
    is_local[target.parent[is_collective]] = False
    shared = ~(is_local[target.owner] & target.is_output) & (target.trace.header.get("world_size", 1) > 1)
    if isinstance(d, ShardDistances):
        exempt |= d.is_exempt
        shared |= d.join != Join.OWN
    return Briefing(
        exempt, shared, tidings.reached, tuple(as_candidate(one, expectations) for one in tidings.accusations)
    )


def _extent(expectations: Expectations, alignment: Alignment) -> Extent:
    target, golden, d, errors = (
        expectations.target,
        expectations.golden,
        expectations.distances,
        expectations.output_error,
    )
    errors = errors[~target.is_backward & (errors > 0) & np.isfinite(errors)]
    extent = Extent(
        CoverageCounts.of(expectations, alignment, d.join == Join.NONE if isinstance(d, ShardDistances) else None),
        differing_settings(target, golden),
        set(alignment.unknown_names),
        typical_error=float(np.median(errors)) if errors.size else 0.0,
        is_precise=bool(expectations.roundoff.max() <= roundoff("float32")),
        is_coarse=bool(expectations.distances.is_coarse.any()),
        doubts=mindstudio.doubts(target, golden, expectations.distances.accumulated),
    )
    for run, trace in (("target", target.trace), ("golden", golden.trace)):
        extent.notes += [f"{run}: {note['message']}" for note in trace.notes if note["kind"] != scaling.NOTE]
        extent.was_cut_short |= trace.reader.status is not Status.COMPLETE
        if trace.lost_its_end:
            where = f" on rank {trace.rank}" * (trace.header.get("world_size", 1) > 1)
            extent.doubts.append(f"step {trace.step} of the {run} is incomplete{where}")
        if trace.has_probe_errors:
            extent.doubts.append(f"the probe failed to record part of the {run}")
    return extent


def _judge(expectations: Expectations, assignment: Assignment, briefing: Briefing) -> Judgement:
    target, options = expectations.target, assignment.options
    judgement = Judgement(dataclasses.replace(assignment.history), len(target.records))
    if options.bitwise:
        mindstudio.require_bits(target, expectations.golden)
        candidates, blamed = _first_bit(expectations, judgement.history, briefing), np.full(judgement.length + 1, NONE)
        blamed[candidates[0].record if candidates else len(blamed) :] = 0
    elif expectations.distances.is_coarse.any():
        coarse_judge = CoarseJudge(expectations, judgement.history)
        candidates, blamed = coarse_judge.candidates(briefing), np.full(judgement.length + 1, NONE)
        blamed[candidates[0].record if candidates else len(blamed) :] = 0
        judgement.doubts = coarse_judge.doubts()
    else:
        judge = Judge(
            expectations, judgement.history, _baseline_errors(expectations, assignment), briefing, replay=options.replay
        )
        with np.errstate(all="ignore"):  # an infinite error or a norm of zero is an answer here
            judge.run()
        _take_remarks(judge, target, judgement)
        candidates, blamed = _merge_sources(judge.candidates), np.array(judge.blamed_for)
        if isinstance(expectations.distances, ShardDistances):
            candidates = explain.restated(candidates, expectations.distances, replay=options.replay)
        if assignment.is_stage or pipelines.has_a_stage_for_golden(expectations):
            candidates = [
                candidate
                for candidate in candidates
                if pipelines.holds_in_a_stage(candidate, expectations, assignment.fits)
            ]
            judgement.history.diverged = assignment.history.diverged or bool(candidates)
            judgement.doubts.append(pipelines.DOUBT)
    judgement.suspects = [(candidate.shown_by, as_suspect(candidate, expectations)) for candidate in candidates]
    if options.bitwise:  # a replay would pass a last bit, so what is left to ask is whether it is more than rounding
        command = shlex.join(["msprobe", "compare", str(assignment.target.path), str(assignment.golden.path)])
        judgement.suspects = [(at, dataclasses.replace(one, command=command)) for at, one in judgement.suspects]
    judgement.unblamed = np.packbits((blamed == NONE) & (expectations.output_error > 0))
    if options.with_grades:
        start = 0 if assignment.history.diverged and target.trace.header.get("world_size", 1) > 1 else briefing.reached
        if start is not None:
            blamed[start:] = np.maximum(blamed[start:], 0)
        judgement.graded = grade_comparison(expectations, () if options.bitwise else blamed.tolist())
    return judgement


def _first_bit(expectations: Expectations, history: History, briefing: Briefing) -> list[Candidate]:
    own = None if history.diverged else first_bit_difference(expectations, briefing.exempt)
    candidates = [] if own is None or (briefing.reached is not None and own.record >= briefing.reached) else [own]
    candidates = sorted([*candidates, *briefing.candidates], key=lambda candidate: candidate.record)[:1]
    history.diverged |= bool(candidates)
    return [dataclasses.replace(candidate, shown_by=candidate.record) for candidate in candidates]


def _take_remarks(judge: Judge, target: Dataflow, judgement: Judgement) -> None:
    trace = target.trace
    for record in judge.flips[:FLIPS_KEPT]:
        flip = {"name": trace.name(record), "module": target.module(record), "step": trace.step, "rank": trace.rank}
        judgement.flips.append((record, flip))
    judgement.notes += [f"{trace.name(record)} overflows, but to no effect" for record in judge.harmless_overflows[:1]]
    if judge.drift > _NOTABLE_DRIFT and judgement.history.steps == 1 and trace.step:
        judgement.notes.append(f"the weights had already drifted by {judge.drift:.0e}; step 0 would show why")


def _baseline_errors(expectations: Expectations, assignment: Assignment) -> Array | None:
    """For each row of the target, how far the baseline is from the same tensor of the golden."""
    if assignment.baseline is None:
        return None
    flow, golden = Dataflow(Trace(assignment.baseline)), Dataflow(expectations.golden.trace)
    distances = Distances(flow, golden, align(flow, golden, assignment.options.mapping))
    by_golden_row = np.full(len(golden.owner), np.nan)
    by_golden_row[distances.partner] = distances.relative
    by_golden_row[-1] = np.nan
    errors: Array = by_golden_row[expectations.distances.partner]
    return errors


def _merge_sources(candidates: list[Candidate]) -> list[Candidate]:
    for cause in (Cause.WEIGHTS, Cause.INPUT_DATA, Cause.RANDOM_NUMBERS):
        alike = [candidate for candidate in candidates if candidate.cause is cause]
        if len(alike) > (1 if cause is Cause.RANDOM_NUMBERS else _SEPARATE_SOURCES):
            first, *rest = alike
            first.reason += f"; so do at least {len(rest):,} more"
            first.spoils += sum(candidate.spoils + 1 for candidate in rest)
            candidates = [candidate for candidate in candidates if candidate.cause is not cause or candidate is first]
    return candidates
