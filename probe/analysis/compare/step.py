"""Compares one step of one rank. This is a worker's part of `compare`, so what goes in and out is small."""

import bisect
import dataclasses
import shlex
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from probe.analysis.collectives import Exchange, exchanges
from probe.analysis.compare import mindstudio
from probe.analysis.compare.align import Alignment, align
from probe.analysis.compare.blame import Judge, first_bit_difference
from probe.analysis.compare.blame_by_statistics import CoarseJudge
from probe.analysis.compare.collectives import Passage, as_lead, ignore_garbage, passages
from probe.analysis.compare.coverage import Overlap, differing_settings
from probe.analysis.compare.distances import Distances
from probe.analysis.compare.evidence import as_suspect
from probe.analysis.compare.expected import Cases
from probe.analysis.compare.grades import comparison_sheet
from probe.analysis.compare.loss_scale import Skips, set_aside_overflows
from probe.analysis.compare.renames import NameMapping
from probe.analysis.compare.shards import explain, pipelines
from probe.analysis.compare.shards.assemble import Fits, Pieces, ShardDistances, list_pieces
from probe.analysis.compare.shards.fits import Method
from probe.analysis.compare.shards.placements import Declarations
from probe.analysis.compare.state import Briefing, History, Lead, Tidings
from probe.analysis.dataflow import OP, Dataflow
from probe.analysis.grades import Sheet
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
    itemise: bool
    declarations: Declarations | None = None  # only where the golden holds whole what the ranks share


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

    overlap: Overlap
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
    sheet: Sheet | None = None
    passages: list[Passage] = field(default_factory=list)
    is_entangled: bool = False  # with other ranks, in ways that `passages` do not show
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
    assert assignment.options.declarations is not None
    return list_pieces(ShardDistances(target, golden, alignment, {}), assignment.options.declarations)


def compare_file(assignment: Assignment) -> tuple[Extent, Judgement]:
    target, golden, alignment, skips = _aligned(assignment)
    fits, calls = assignment.fits, exchanges(target.trace)
    paired = target, golden, alignment
    distances = Distances(*paired) if fits is None else ShardDistances(*paired, fits)
    ignore_garbage(distances, calls)
    cases = Cases(distances)
    extent, judgement = _extent(cases, alignment), _judge(cases, assignment, _brief(cases, calls, assignment.tidings))
    judgement.passages = passages(cases, calls)
    judgement.is_entangled = fits is not None or (not calls and assignment.target.header.get("world_size", 1) > 1)
    if fits is not None:
        judgement.clock = np.maximum.accumulate(alignment.golden_of).astype(np.int32)
    extent.overlap.set_aside = skips.set_aside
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


def _brief(cases: Cases, calls: list[Exchange], tidings: Tidings) -> Briefing:
    """A collective's result is judged with all its ranks. DDP fills its buckets unseen, and shows them again later."""
    target, d = cases.target, cases.distances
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
        shared |= d.method != Method.OWN
    return Briefing(exempt, shared, tidings.reached, tuple(as_lead(one, cases) for one in tidings.accusations))


def _extent(cases: Cases, alignment: Alignment) -> Extent:
    target, golden, d, errors = cases.target, cases.golden, cases.distances, cases.output_error
    errors = errors[~target.is_backward & (errors > 0) & np.isfinite(errors)]
    extent = Extent(
        Overlap.of(cases, alignment, d.method == Method.NONE if isinstance(d, ShardDistances) else None),
        differing_settings(target, golden),
        set(alignment.unknown_names),
        typical_error=float(np.median(errors)) if errors.size else 0.0,
        is_precise=bool(cases.roundoff.max() <= roundoff("float32")),
        is_coarse=bool(cases.distances.is_coarse.any()),
        doubts=mindstudio.doubts(target, golden, cases.distances.accumulated),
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


def _judge(cases: Cases, assignment: Assignment, briefing: Briefing) -> Judgement:
    target, options = cases.target, assignment.options
    judgement = Judgement(dataclasses.replace(assignment.history), len(target.records))
    if options.bitwise:
        mindstudio.require_bits(target, cases.golden)
        leads, blamed = _first_bit(cases, judgement.history, briefing), np.full(judgement.length + 1, NONE)
        blamed[leads[0].record if leads else len(blamed) :] = 0
    elif cases.distances.is_coarse.any():
        coarse_judge = CoarseJudge(cases, judgement.history)
        leads, blamed = coarse_judge.leads(briefing), np.full(judgement.length + 1, NONE)
        blamed[leads[0].record if leads else len(blamed) :] = 0
        judgement.doubts = coarse_judge.doubts()
    else:
        judge = Judge(cases, judgement.history, _baseline_errors(cases, assignment), briefing, replay=options.replay)
        with np.errstate(all="ignore"):  # an infinite error or a norm of zero is an answer here
            judge.run()
        _take_remarks(judge, target, judgement)
        leads, blamed = _merge_sources(judge.leads), np.array(judge.blamed_for)
        if isinstance(cases.distances, ShardDistances):
            leads = explain.restated(leads, cases.distances, replay=options.replay)
        if assignment.is_stage or pipelines.has_a_stage_for_golden(cases):
            leads = [lead for lead in leads if pipelines.holds_in_a_stage(lead, cases, assignment.fits)]
            judgement.history.diverged = assignment.history.diverged or bool(leads)
            judgement.doubts.append(pipelines.DOUBT)
    judgement.suspects = [(lead.shown_by, as_suspect(lead, cases)) for lead in leads]
    if options.bitwise:  # a replay would pass a last bit, so what is left to ask is whether it is more than rounding
        command = shlex.join(["msprobe", "compare", str(assignment.target.path), str(assignment.golden.path)])
        judgement.suspects = [(at, dataclasses.replace(one, command=command)) for at, one in judgement.suspects]
    judgement.unblamed = np.packbits((blamed == NONE) & (cases.output_error > 0))
    if options.itemise:
        start = 0 if assignment.history.diverged and target.trace.header.get("world_size", 1) > 1 else briefing.reached
        if start is not None:
            blamed[start:] = np.maximum(blamed[start:], 0)
        judgement.sheet = comparison_sheet(cases, () if options.bitwise else blamed.tolist())
    return judgement


def _first_bit(cases: Cases, history: History, briefing: Briefing) -> list[Lead]:
    own = None if history.diverged else first_bit_difference(cases, briefing.exempt)
    leads = [] if own is None or (briefing.reached is not None and own.record >= briefing.reached) else [own]
    leads = sorted([*leads, *briefing.leads], key=lambda lead: lead.record)[:1]
    history.diverged |= bool(leads)
    return [dataclasses.replace(lead, shown_by=lead.record) for lead in leads]


def _take_remarks(judge: Judge, target: Dataflow, judgement: Judgement) -> None:
    trace = target.trace
    for record in judge.flips[:FLIPS_KEPT]:
        flip = {"name": trace.name(record), "module": target.module(record), "step": trace.step, "rank": trace.rank}
        judgement.flips.append((record, flip))
    judgement.notes += [f"{trace.name(record)} overflows, but to no effect" for record in judge.harmless_overflows[:1]]
    if judge.drift > _NOTABLE_DRIFT and judgement.history.steps == 1 and trace.step:
        judgement.notes.append(f"the weights had already drifted by {judge.drift:.0e}; step 0 would show why")


def _baseline_errors(cases: Cases, assignment: Assignment) -> Array | None:
    """For each row of the target, how far the baseline is from the same tensor of the golden."""
    if assignment.baseline is None:
        return None
    flow, golden = Dataflow(Trace(assignment.baseline)), Dataflow(cases.golden.trace)
    distances = Distances(flow, golden, align(flow, golden, assignment.options.mapping))
    by_golden_row = np.full(len(golden.owner), np.nan)
    by_golden_row[distances.partner] = distances.relative
    by_golden_row[-1] = np.nan
    errors: Array = by_golden_row[cases.distances.partner]
    return errors


def _merge_sources(leads: list[Lead]) -> list[Lead]:
    for cause in (Cause.WEIGHTS, Cause.INPUT_DATA, Cause.RANDOM_NUMBERS):
        alike = [lead for lead in leads if lead.cause is cause]
        if len(alike) > (1 if cause is Cause.RANDOM_NUMBERS else _SEPARATE_SOURCES):
            first, *rest = alike
            first.reason += f"; so do at least {len(rest):,} more"
            first.spoils += sum(lead.spoils + 1 for lead in rest)
            leads = [lead for lead in leads if lead.cause is not cause or lead is first]
    return leads
