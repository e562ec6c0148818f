"""`compare`: finds where the run under test (the target) parts from the trusted one (the golden).

Each pair of files, one step of one rank, goes through `compare_file`. Every stage returns new values, and changes none
of its inputs:

    pair      which record and which tensor goes with which        -> TensorPairs
    measure   how far each tensor is from its partner               -> Distances
    expect    how far rounding and its inputs allow it to be        -> Expectations
    blame     which records make an error, and which inherit one    -> Blame
    conclude  what is kept of the file, and then one verdict        -> FileResult, Findings

If the runs are two programs, `ports` pairs and blames by content instead.

Files can be compared in parallel. `_compare_step` then follows errors from rank to rank, and `_compare_steps` carries
what one step has shown into the next.
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from probe.analysis.collectives import CollectiveRecord, collectives_of
from probe.analysis.compare import across_ranks, collectives, compiled_pairs, kernels, loss_scale, mindstudio, ports
from probe.analysis.compare.align import TensorPairs, align_records, pair_tensors
from probe.analysis.compare.blame import blame_by_bits, blame_by_error
from probe.analysis.compare.blame_by_statistics import blame_from_statistics
from probe.analysis.compare.coverage import FileCoverage, coverage_of
from probe.analysis.compare.distances import Distances, baseline_errors, measure_distances
from probe.analysis.compare.expected import Expectations
from probe.analysis.compare.file_result import FileResult, result_of
from probe.analysis.compare.idle_calls import without_idle_calls
from probe.analysis.compare.outcomes import nonfinite_outcomes
from probe.analysis.compare.renames import MappingSource, NameMapping
from probe.analysis.compare.running_totals import without_running_totals
from probe.analysis.compare.shards import explain, pipelines
from probe.analysis.compare.shards.assemble import Pieces, assemble, list_pieces, measure_shards
from probe.analysis.compare.shards.fits import Fits
from probe.analysis.compare.shards.placements import ShardMapping
from probe.analysis.compare.state import UNTRACED_FLIP, Blame, Context, FromOtherRanks, History
from probe.analysis.compare.steps import Chosen, FilePairs, is_sharded, notes_on_same_recording, pair_files
from probe.analysis.compare.tokens import compare_tokens_or_records
from probe.analysis.compare.update_engines import OTHER_MEANS, UpdateCheck, without_other_updates
from probe.analysis.compare.verdict import StepResult, conclude
from probe.analysis.dataflow import Dataflow
from probe.analysis.jobs import MissingRanks, Workers, run_analysis
from probe.analysis.processes import for_each_pair, pair_processes
from probe.analysis.result import Findings, Result
from probe.errors import ProbeError, suggest
from probe.store.dump import Dump, DumpSource, as_dump
from probe.store.reader import StepReader
from probe.store.trace import Trace


@dataclass(frozen=True)
class CompareOptions:
    """What the user asked for."""

    names: NameMapping = field(default_factory=NameMapping)
    bitwise: bool = False
    replay: bool = True
    with_grades: bool = False
    shard_mapping: ShardMapping | None = None  # None unless a job of several ranks is compared with one process
    chosen: Chosen | None = None


@dataclass(frozen=True)
class FileTask:
    """One pair of files, and what is known from outside them. It is sent to a worker, so it is small."""

    options: CompareOptions
    target: StepReader
    golden: StepReader
    baseline: StepReader | None = None
    history: History = field(default_factory=History)
    from_other_ranks: FromOtherRanks = field(default_factory=FromOtherRanks)
    fits: Fits | None = None  # how far this rank's shards are from the golden's whole tensors
    is_stage: bool = False  # this rank is a stage of a pipeline, and the golden is one process
    begin_apart: bool = False  # the runs had done different things before their first compared step

    def after_a_flip(self) -> "FileTask":
        return replace(self, history=replace(self.history, flips=UNTRACED_FLIP))


# ---- one pair of files ----


def compare_file(task: FileTask) -> tuple[FileCoverage, FileResult]:
    options, target, golden = task.options, Trace(task.target), Trace(task.golden)
    calls = collectives_of(target)

    pairs = pair(target, golden, options.names, sets_overflows_aside=not options.bitwise)
    if task.begin_apart:
        pairs = without_running_totals(pairs)
    distances = measure(pairs, calls, task.fits)
    expect = Expectations(distances)
    context = collectives.context_for_blame(expect, calls, task.history, task.from_other_ranks)
    by_names = functools.partial(assign_blame, expect, context, task)
    if options.bitwise:
        found = ports.Comparison(expect, by_names())
    else:
        found = ports.compare_programs(expect, context, options.names, by_names)
    result = result_of(found.expect, calls, found.blame, bitwise=options.bitwise, with_grades=options.with_grades)
    coverage = found.amend(coverage_of(found.expect, calls, found.blame))
    nonfinite = nonfinite_outcomes(found.expect.distances, context.exempt)
    return replace(coverage, outcomes=[*coverage.outcomes, *nonfinite]), result


def pair(target: Trace, golden: Trace, names: NameMapping, *, sets_overflows_aside: bool) -> TensorPairs:
    records = align_records(Dataflow(target), Dataflow(golden), names)
    records = compiled_pairs.with_gradients_paired(records)
    records = without_idle_calls(mindstudio.without_incomparable_records(records))
    if sets_overflows_aside:
        records = loss_scale.without_overflows(records)
        records = without_other_updates(records)
    return loss_scale.divided_out(compiled_pairs.with_tensors_paired(pair_tensors(records)))


def measure(pairs: TensorPairs, calls: Sequence[CollectiveRecord] = (), fits: Fits | None = None) -> Distances:
    distances = measure_distances(pairs) if fits is None else measure_shards(pairs, fits)
    distances = mindstudio.without_accumulated_gradients(distances)
    return collectives.without_unwritten_buffers(kernels.without_unused_padding(distances), calls)


def assign_blame(expect: Expectations, context: Context, task: FileTask) -> Blame:
    """The way of blaming is chosen here, once: by bits, by four statistics, or by measured errors."""
    options, distances = task.options, expect.distances
    if options.bitwise:
        mindstudio.require_bits(distances)
        return blame_by_bits(expect, context)
    if distances.is_coarse.any():
        return blame_from_statistics(expect, context)
    baseline = None
    if task.baseline is not None:
        pairs = pair(Trace(task.baseline), distances.golden.trace, options.names, sets_overflows_aside=False)
        baseline = baseline_errors(distances, measure(pairs))
    found = blame_by_error(expect, context, baseline, replay=options.replay)
    if distances.is_sharded:
        found = explain.in_terms_of_shards(found, distances, replay=options.replay)
    if task.is_stage or pipelines.golden_is_stage(distances):
        found = pipelines.limited_to_a_stage(found, distances)
    return found


# ---- all ranks and steps ----


def _compare_step(tasks: dict[int, FileTask], workers: Workers, *, after_fault: bool) -> StepResult:
    """`tasks` is by rank. Each rank is judged alone, and again if what happened on another may change its findings."""
    first = next(iter(tasks.values()))
    options, step, assembly = first.options, first.target.step, None
    if options.shard_mapping is not None:
        pieces = list(workers.map(_list_pieces, list(tasks.values()), f"Assembling step {step}:"))
        assembly = assemble(Dataflow(Trace(first.golden)), pieces, options.shard_mapping)
        tasks = {rank: replace(t, fits=assembly.fits[rank], is_stage=assembly.is_pipeline) for rank, t in tasks.items()}
    alone = list(workers.map(compare_file, list(tasks.values()), f"Comparing step {step}:"))
    results = {result.file.rank: result for _, result in alone}

    def compared_again(changed: list[FileTask]) -> dict[int, FileResult]:
        return {result.file.rank: result for _, result in workers.map(compare_file, changed, "Following errors:")}

    flipped = {rank: tasks[rank].after_a_flip() for rank in across_ranks.reached_by_flips(results)}
    tasks, results = tasks | flipped, results | compared_again(list(flipped.values()))

    paths = across_ranks.ErrorPaths(results, bitwise=options.bitwise, after_fault=after_fault)
    informed = [replace(tasks[rank], from_other_ranks=news) for rank, news in paths.news().items()]
    results = results | compared_again(informed)
    coverages = [coverage for coverage, _ in alone]
    return StepResult(assembly, coverages, results, list(paths.suspects_in_order(results)), paths.reached)


def _list_pieces(task: FileTask) -> Pieces:
    assert task.options.shard_mapping is not None
    pairs = pair(Trace(task.target), Trace(task.golden), task.options.names, sets_overflows_aside=True)
    return list_pieces(pairs, task.options.shard_mapping)


def _compare_steps(
    files: FilePairs, golden: Dump, baseline: Dump | None, options: CompareOptions, workers: Workers
) -> Iterator[StepResult]:
    baselines = {} if baseline is None else {theirs.path: ours for ours, theirs in pair_files(baseline, golden).files}
    histories: dict[int, History] = collections.defaultdict(lambda: History(was_trained=files.order.may_have_drifted))
    after_fault, updates = False, UpdateCheck()
    for _, of_step in itertools.groupby(files.files, lambda both: both[0].step):
        tasks = {}
        for ours, theirs in of_step:
            if baseline is not None and theirs.path not in baselines:
                raise ProbeError(f"The baseline has no step to go with {theirs.path}. Record the same steps and ranks.")
            task = FileTask(options, ours, theirs, baselines.get(theirs.path), histories[ours.rank])
            tasks[ours.rank] = replace(task, begin_apart=files.begin_apart)
        step = _compare_step(tasks, workers, after_fault=after_fault)
        if not after_fault and OTHER_MEANS in step.coverages[0].notes:
            first = next(iter(tasks.values()))
            errors = {one.kind: one.error for one in step.coverages[0].outcomes if math.isfinite(one.error)}
            pairs = pair(Trace(first.target), Trace(first.golden), options.names, sets_overflows_aside=True)
            if (wrong := updates.next_step(pairs, errors.get("gradients", 0.0))) is not None:
                step.suspects.insert(0, wrong)
        after_fault |= bool(step.suspects)
        histories.update(across_ranks.next_histories(step.results, after_fault=after_fault))
        yield step


def _compare(
    target: Dump, golden: Dump, baseline: Dump | None, options: CompareOptions, workers: Workers, missing: MissingRanks
) -> Findings:
    def by_records() -> Findings:
        files = pair_files(target, golden, one_for_all=options.shard_mapping is not None, chosen=options.chosen)
        steps = _compare_steps(files, golden, baseline, options, workers)
        return conclude(target, golden, files, missing, steps, bitwise=options.bitwise)

    if options.bitwise or baseline is not None:
        found = by_records()
    else:
        found = compare_tokens_or_records(target, golden, options.chosen, options.names, missing, by_records)
    return replace(found, notes=[*notes_on_same_recording(target, golden), *found.notes])


# ---- the entry points ----


def compare_dumps(
    target: DumpSource,
    golden: DumpSource,
    *,
    bitwise: bool = False,
    baseline: DumpSource | None = None,
    module_mapping: MappingSource = None,
    tensor_mapping: MappingSource = None,
    shard_mapping: MappingSource = None,
    replay: bool = True,
    jobs: int = 1,
    step: Any = None,
    rank: Any = None,
    **unknown: Any,
) -> Result:
    """Find where the run under test parts from the trusted one.

    `bitwise` looks for the first differing bit instead. `baseline` is a known-good run in the target's precision,
    taken as the measure of noise. The mappings are YAML files or dicts of `target: golden` names;
    `shard_mapping` says how tensors are split over ranks, against a golden of one process. With `replay`,
    ops whose tensors were kept are recomputed in float64. `jobs` is the number of processes that share the ranks.
    `step` and `rank` choose some of the target's, as numbers, lists or text such as "0,4-6".
    """
    for name in unknown:
        raise ProbeError(f"compare_dumps has no option {name!r}. {suggest(name, compare_dumps.__kwdefaults__ or ())}")
    mappings = module_mapping, tensor_mapping, shard_mapping
    return compare_runs(target, golden, bitwise, baseline, *mappings, replay, jobs, step=step, rank=rank)


def compare_runs(
    target: DumpSource,
    golden: DumpSource,
    bitwise: bool = False,
    baseline: DumpSource | None = None,
    module_mapping: MappingSource = None,
    tensor_mapping: MappingSource = None,
    shard_mapping: MappingSource = None,
    replay: bool = True,
    jobs: int | Workers = 1,
    with_grades: bool = True,
    step: Any = None,
    rank: Any = None,
) -> Result:
    """`compare_dumps` for the command, which brings its workers, and needs no grades unless it writes a report."""
    if bitwise and baseline is not None:
        raise ProbeError("A bitwise comparison allows no noise, so it takes no baseline. Leave one of them out.")
    target, golden = as_dump(target), as_dump(golden)
    if shard_mapping is not None and (bitwise or not is_sharded(target, golden)):
        raise ProbeError(
            "A shard mapping is for a target of several ranks against a golden of one process, and not bit for bit. "
            "Leave it out."
        )
    chosen = Chosen.parse(step, rank, target)
    if chosen is not None and chosen.ranks.ranges and is_sharded(target, golden) and not bitwise:
        raise ProbeError("Against a golden of one process, all ranks are put together. Leave out the rank.")
    baselines = {} if baseline is None else {theirs: ours for ours, theirs in pair_processes(as_dump(baseline), golden)}

    def compare(ours: Dump, theirs: Dump) -> Result:
        splits = ShardMapping(shard_mapping) if is_sharded(ours, theirs) and not bitwise else None
        known_good = baselines.get(theirs)
        if known_good is not None and is_sharded(known_good, theirs):
            raise ProbeError(
                "Against a golden of one process, the baseline must be of one process too. Record such a run."
            )
        options = CompareOptions(
            NameMapping(module_mapping, tensor_mapping), bitwise, replay, with_grades, splits, chosen
        )
        with_all_ranks = {"target": ours} if splits else {"target": ours, "golden": theirs}
        return run_analysis(
            functools.partial(_compare, ours, theirs, known_good, options), {} if chosen else with_all_ranks, jobs
        )

    return for_each_pair(target, golden, compare, chosen.files_of if chosen else bool)
