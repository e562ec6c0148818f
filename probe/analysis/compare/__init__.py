"""`compare_dumps`: pairs two runs file by file, and takes their ranks through one step after another."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from probe.analysis.compare.across_ranks import Contagion
from probe.analysis.compare.align import is_sharded, pair_files, world_size
from probe.analysis.compare.renames import MappingSource, NameMapping
from probe.analysis.compare.shards.assemble import assemble
from probe.analysis.compare.shards.placements import ShardMapping
from probe.analysis.compare.state import History
from probe.analysis.compare.step import Assignment, Judgement, Options, compare_file, pieces_of
from probe.analysis.compare.verdict import Conclusion
from probe.analysis.dataflow import Dataflow
from probe.analysis.jobs import Workers, absences
from probe.analysis.result import Result, Suspect
from probe.errors import ProbeError, suggest
from probe.store.dump import Dump, DumpSource, as_dump
from probe.store.reader import StepReader
from probe.store.trace import Trace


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
    **unknown: Any,
) -> Result:
    """Find where the run under test parts from the trusted one.

    `bitwise` looks for the first differing bit instead. `baseline` is a known-good run in the target's precision,
    taken as the measure of noise. The mappings are YAML files or dicts of `target: golden` names;
    `shard_mapping` says how tensors are split over ranks, against a golden of one process. With `replay`,
    ops whose tensors were kept are recomputed in float64. `jobs` is the number of processes that share the ranks.
    """
    for name in unknown:
        raise ProbeError(f"compare_dumps has no option {name!r}. {suggest(name, compare_dumps.__kwdefaults__ or ())}")
    return compare_runs(target, golden, bitwise, baseline, module_mapping, tensor_mapping, shard_mapping, replay, jobs)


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
    with_grades: bool = False,
) -> Result:
    """`compare_dumps` for the command, which brings its workers and may want each record's fate for a report."""
    if bitwise and baseline is not None:
        raise ProbeError("A bitwise comparison allows no noise, so it takes no baseline. Leave one of them out.")
    ours, theirs, known_good = as_dump(target), as_dump(golden), None if baseline is None else as_dump(baseline)
    splits = ShardMapping(shard_mapping) if is_sharded(ours, theirs) and not bitwise else None
    if splits is None and shard_mapping is not None:
        raise ProbeError(
            "A shard mapping is for a target of several ranks against a golden of one process, and not bit for bit. "
            "Leave it out."
        )
    if known_good is not None and is_sharded(known_good, theirs):
        raise ProbeError("Against a golden of one process, the baseline must be of one process too. Record such a run.")
    options = Options(NameMapping(module_mapping, tensor_mapping), bitwise, replay, with_grades, splits)
    return _compare(ours, theirs, known_good, options, jobs)


def _compare(target: Dump, golden: Dump, baseline: Dump | None, options: Options, jobs: int | Workers) -> Result:
    conclusion = Conclusion(bitwise=options.bitwise)
    pairing = pair_files(target, golden, one_for_all=options.shard_mapping is not None)
    conclusion.notes += [*target._mixed_runs(), *golden._mixed_runs()]
    conclusion.add_unpaired(pairing)
    jobs_compared = {"target": target} if options.shard_mapping else {"target": target, "golden": golden}
    sizes = world_size(target), world_size(golden)
    if sizes[1] not in (1, sizes[0]):
        remedy = "shards are put together only against a golden of one process"
        conclusion.notes.append(f"the target is a job of {sizes[0]} and the golden of {sizes[1]} ranks; {remedy}")
    for absence in absences(**jobs_compared):
        (conclusion.doubt if absence.is_doubt else conclusion.notes.append)(absence.message)
    baselines = None if baseline is None else {g.path: b for b, g in pair_files(baseline, golden).files}
    with contextlib.nullcontext(jobs) if isinstance(jobs, Workers) else Workers(jobs) as workers:
        comparison = JobComparison(options, baselines, workers, conclusion)
        for _, files in itertools.groupby(pairing.files, lambda pair: pair[0].step):
            comparison.add_step(list(files))
    again = functools.partial(_compare, target, golden, baseline, dataclasses.replace(options, with_grades=True), jobs)
    return dataclasses.replace(
        conclusion.result(), _graded_files=conclusion.graded_files if options.with_grades else None, _again=again
    )


# ---- Takes all the ranks of two runs through one step after another.


class JobComparison:
    def __init__(
        self, options: Options, baselines: dict[Path, StepReader] | None, workers: Workers, conclusion: Conclusion
    ) -> None:
        self._options, self._baselines, self._workers, self._conclusion = options, baselines, workers, conclusion
        self._histories: dict[int, History] = collections.defaultdict(History)
        self._has_diverged = False

    def add_step(self, files: list[tuple[StepReader, StepReader]]) -> None:
        step, conclusion = files[0][0].step, self._conclusion
        assignments = [self._assignment(ours, theirs) for ours, theirs in files]
        if self._options.shard_mapping is not None:
            lists = list(self._workers.map(pieces_of, assignments, f"Assembling step {step}:"))
            assembly = assemble(Dataflow(Trace(files[0][1])), lists, self._options.shard_mapping)
            conclusion.add_assembly(assembly)
            assignments = [
                dataclasses.replace(one, fits=assembly.fits[one.target.rank], is_stage=assembly.is_pipeline)
                for one in assignments
            ]

        judgements: dict[int, Judgement] = {}
        outcomes = self._workers.map(compare_file, assignments, f"Comparing step {step}:")
        for (extent, judgement), (ours, _) in zip(outcomes, files, strict=True):
            conclusion.add_extent(ours, extent, has_flipped=judgement.history.flipped)
            judgements[ours.rank] = judgement
        if any(judgement.flips for judgement in judgements.values()):
            assignments = [_after_flip(one, judgements[one.target.rank]) for one in assignments]
            self._revise(
                [one for one in assignments if one.history is not self._histories[one.target.rank]], judgements
            )
        contagion = Contagion(judgements, bitwise=self._options.bitwise, after_fault=self._has_diverged)
        self._revise(self._with_tidings(assignments, judgements, contagion), judgements)

        suspects = list(_in_order(judgements, contagion))
        conclusion.suspects += suspects[: not self._has_diverged] if self._options.bitwise else suspects
        self._has_diverged |= bool(suspects)
        for ours, _ in files:
            conclusion.add_remarks(ours, judgements[ours.rank], contagion.reached.get(ours.rank))
        self._remember(judgements, is_one_job=files[0][0].header.get("world_size", 1) > 1)

    def _assignment(self, ours: StepReader, theirs: StepReader) -> Assignment:
        baseline = None if self._baselines is None else self._baselines.get(theirs.path)
        if self._baselines is not None and baseline is None:
            raise ProbeError(f"The baseline has no step to go with {theirs.path}. Record the same steps and ranks.")
        return Assignment(self._options, ours, theirs, baseline, self._histories[ours.rank])

    def _with_tidings(
        self, assignments: list[Assignment], judgements: dict[int, Judgement], contagion: Contagion
    ) -> list[Assignment]:
        """Only the ranks whose findings the news may change, which in a healthy job is none."""
        again = []
        for assignment in assignments:
            tidings, found = contagion.tidings(assignment.target.rank), judgements[assignment.target.rank]
            is_stale = False
            if tidings.reached is not None and not assignment.history.diverged:
                is_stale = self._options.with_grades or any(at >= tidings.reached for at, _ in found.suspects)
            if tidings.accusations or is_stale:
                again.append(dataclasses.replace(assignment, tidings=tidings))
        return again

    def _revise(self, again: list[Assignment], judgements: dict[int, Judgement]) -> None:
        outcomes = self._workers.map(compare_file, again, "Following errors:")
        for (_, judgement), assignment in zip(outcomes, again, strict=True):
            judgements[assignment.target.rank] = judgement

    def _remember(self, judgements: dict[int, Judgement], *, is_one_job: bool) -> None:
        """By the next step, the weights have carried to every rank whatever happened on one."""
        histories = [judgement.history for judgement in judgements.values()]
        noise, flipped = max(history.noise for history in histories), any(history.flipped for history in histories)
        diverged = self._has_diverged or any(history.diverged for history in histories)
        for rank, judgement in judgements.items():
            together = dataclasses.replace(judgement.history, noise=noise, flipped=flipped, diverged=diverged)
            self._histories[rank] = together if is_one_job else judgement.history


def _after_flip(assignment: Assignment, found: Judgement) -> Assignment:
    """A near tie on one rank may change what another is sent, as when tokens are routed to experts."""
    jolts = (p.used_at for p in found.collective_errors if p.received and p.received.is_discontinuous)
    if found.flips or not found.suspects or min(at for at, _ in found.suspects) < min(jolts, default=found.length):
        return assignment
    return dataclasses.replace(assignment, history=dataclasses.replace(assignment.history, flipped=True))


def _in_order(judgements: dict[int, Judgement], contagion: Contagion) -> Iterator[Suspect]:
    """First those that no error from another rank came before. The first of a rank answers for all that it reached."""
    spoils: collections.Counter[int] = collections.Counter()
    for rank, record in contagion.followed.items():
        spoils[contagion.source(rank)] += judgements[rank].count_unblamed(record)
    timed = [
        ((at >= contagion.reached.get(rank, found.length), found.time(at)), suspect)
        for rank, found in judgements.items()
        for at, suspect in found.suspects
    ]
    for _, alike in itertools.groupby(sorted(timed, key=lambda entry: entry[0]), lambda entry: entry[0]):
        suspects = [suspect for _, suspect in alike]
        # An error in what the ranks were measured by together shows on all, unless a replay tells them apart.
        kept = [suspect for suspect in suspects if not suspect.evidence.get("pooled")] or suspects
        spoiled = sum(spoils.pop(s.rank, 0) + (s.spoils or 0) for s in suspects) - sum(s.spoils or 0 for s in kept[1:])
        yield dataclasses.replace(kept[0], spoils=spoiled)
        yield from kept[1:]
