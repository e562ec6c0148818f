"""Takes all the ranks of two runs through one step after another."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path

from probe.analysis.conclusion import Conclusion
from probe.analysis.dataflow import Dataflow
from probe.analysis.file_comparison import Assignment, Judgement, Options, compare_file, pieces_of
from probe.analysis.findings import Suspect
from probe.analysis.leads import History
from probe.analysis.ranks.contagion import Contagion
from probe.analysis.ranks.workers import Workers
from probe.analysis.shards.assembly import assemble
from probe.errors import ProbeError
from probe.store.reader import StepReader
from probe.store.trace import Trace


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
        if self._options.declarations is not None:
            lists = list(self._workers.map(pieces_of, assignments, f"Assembling step {step}:"))
            assembly = assemble(Dataflow(Trace(files[0][1])), lists, self._options.declarations)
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
                is_stale = self._options.itemise or any(at >= tidings.reached for at, _ in found.suspects)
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
    jolts = (p.used_at for p in found.passages if p.received and p.received.is_discontinuous)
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
