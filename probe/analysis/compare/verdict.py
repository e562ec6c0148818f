"""The conclude stage: sums up what was found in all the files, for one verdict."""

import collections
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from probe import op_facts
from probe.analysis import wording
from probe.analysis.compare.coverage import CoverageCounts, FileCoverage
from probe.analysis.compare.file_result import FLIPS_KEPT, FileResult
from probe.analysis.compare.grades import inheriting_from, with_limits
from probe.analysis.compare.settings import Differences
from probe.analysis.compare.shards import pipelines
from probe.analysis.compare.shards.assemble import Assembly
from probe.analysis.compare.shards.fits import Join
from probe.analysis.compare.steps import FilePairs
from probe.analysis.grades import FileGrades, Measurement
from probe.analysis.jobs import MissingRanks
from probe.analysis.result import Cause, Findings, Suspect, Verdict
from probe.analysis.tolerances import PARTED
from probe.errors import as_ranges
from probe.store.dump import Dump
from probe.store.reader import StepReader
from probe.store.sources import without_folders

_MODULES_RANKED = 10
_NOTABLE_ERROR = 0.01  # added by one module; less is left to the JSON


class StepResult(NamedTuple):
    """All the ranks of one step."""

    assembly: Assembly | None  # against a golden of one process
    coverages: list[FileCoverage]
    results: Mapping[int, FileResult]  # by rank
    suspects: list[Suspect]  # earliest cause first
    reached: Mapping[int, int]  # for each rank that another's error arrives at, the record


def conclude(
    target: Dump, golden: Dump, files: FilePairs, missing: MissingRanks, steps: Iterable[StepResult], *, bitwise: bool
) -> Findings:
    """Takes the steps one at a time, so that only sums are held of those before."""
    totals = _Totals(bitwise=bitwise)
    totals.notes += [*target.mixed_runs(), *golden.mixed_runs()]
    totals.add_pairing(files)
    if golden.world_size not in (1, target.world_size):
        sizes = f"the target is a job of {target.world_size} and the golden of {golden.world_size} ranks"
        totals.notes.append(f"{sizes}; shards are put together only against a golden of one process")
    totals.notes += missing.notes
    totals.doubts += missing.doubts
    for step in steps:
        totals.add_step(step)
    if totals.suspects and totals.suspects[0].cause in (Cause.INPUT_DATA, Cause.RANDOM_NUMBERS):
        totals.notes += files.notes_on_batch(totals.suspects[0].step)
    return totals.findings()


class _Totals:
    """What the steps so far add up to."""

    def __init__(self, *, bitwise: bool) -> None:
        self._bitwise = bitwise
        self.notes: list[str] = []
        self.doubts: list[str] = []  # each rules out "agrees"
        self.suspects: list[Suspect] = []  # earliest cause first
        self.graded_files: list[FileGrades] = []
        self.counts = CoverageCounts()
        self._file_notes: dict[str, list[str]] = collections.defaultdict(list)  # each message, and where
        self._paired_steps: list[dict[str, int]] = []
        self._flips: list[dict[str, Any]] = []
        self._outcomes: dict[str, dict[str, Any]] = {}  # the worst of each kind
        self._added_errors: collections.Counter[str] = collections.Counter()  # the most, by module
        self._settings = Differences()
        self._mapping: dict[str, str] = {}
        self._unknown_names: set[str] | None = None
        self._unused_patterns: set[str] | None = None
        self._joins: collections.Counter[Join] = collections.Counter()  # of the tensors of one rank
        self._was_cut_short = self._is_coarse = False
        self._typical_error = 0.0
        self._in_lone_golden_files = 0  # records

    def add_step(self, step: StepResult) -> None:
        if step.assembly is not None:
            self._add_assembly(step.assembly)
        for coverage in step.coverages:
            self._add_coverage(coverage)
        for rank, result in step.results.items():
            self._add_result(result, step.reached.get(rank))
        if not self._bitwise:
            self.suspects += step.suspects
        elif not self.suspects:  # after the first differing bit, all others follow
            self.suspects = step.suspects[:1]

    def _add_coverage(self, coverage: FileCoverage) -> None:
        file = coverage.file
        self.counts.add(coverage.counts)
        self._settings = self._settings.then(coverage.settings)
        self._mapping = coverage.mapping | self._mapping
        known = self._unknown_names
        self._unknown_names = coverage.unknown_names if known is None else known & coverage.unknown_names
        self._was_cut_short |= coverage.was_cut_short
        self._is_coarse |= coverage.is_coarse
        self._typical_error = max(self._typical_error, coverage.typical_error)
        self._note_file(file, coverage.notes)
        self.doubts += coverage.doubts
        if coverage.should_stay_close and self._typical_error > PARTED:  # this also serves dumps that show no outcome
            self.doubts.append(f"the runs have parted by step {file.step} (typical error {self._typical_error:.0e})")
        for outcome in coverage.outcomes:
            worst = self._outcomes.get(outcome.kind, {}).get("error", 0.0)
            if outcome.error >= worst and math.isfinite(worst):  # of those with NaN or Inf, the first is kept
                facts = {"step": file.step, "rank": file.rank, "measured_from": outcome.measurement.name.lower()}
                if outcome.measurement is Measurement.SKETCH:
                    facts["resolution"] = outcome.resolution
                values = dict(zip(("target", "golden"), outcome.values or (), strict=False))
                self._outcomes[outcome.kind] = {"error": outcome.error, **facts, **values}
        if coverage.other_token is not None:
            self._outcomes.setdefault("token", {**coverage.other_token, "step": file.step, "rank": file.rank})
        self._added_errors |= collections.Counter(coverage.added_errors)

    def _add_result(self, result: FileResult, reached: int | None) -> None:
        flips = [flip for record, flip in result.flips if reached is None or record < reached]
        self._flips += flips[: FLIPS_KEPT - len(self._flips)]
        self._note_file(result.file, result.notes)
        self.doubts += result.doubts
        if result.graded is not None:
            inherits = reached is not None and not self._bitwise
            self.graded_files.append(inheriting_from(result.graded, reached or 0) if inherits else result.graded)

    def _add_assembly(self, assembly: Assembly) -> None:
        self._joins.update(fit.join for fit in next(iter(assembly.fits.values())).values())
        known, unused = self._unused_patterns, assembly.unused_patterns
        self._unused_patterns = unused if known is None else known & unused
        if assembly.is_pipeline and pipelines.DOUBT not in self.doubts:
            self._add_doubt(pipelines.DOUBT)
        if assembly.first_gap is not None:
            self.doubts.append(f"the totals of {assembly.first_gap} differ, and statistics of shards cannot tell why")

    def add_pairing(self, pairing: FilePairs) -> None:
        for side, files in enumerate(pairing.left):
            self.counts.count_unpaired_files(side, files)
        self._in_lone_golden_files = sum(file.length("records") for file in pairing.left[1])
        self.notes += pairing.notes
        self.doubts += pairing.doubts
        self._paired_steps = pairing.steps

    def _add_doubt(self, message: str) -> None:
        """Adds a doubt that also limits a verdict of "diverged", and so is a note too."""
        self.doubts.append(message)
        self.notes.append(message)

    def findings(self) -> Findings:
        counts, doubts, suspects = self.counts, list(self.doubts), _without_repeats(self.suspects)
        if not counts.are_related and not self._bitwise:  # only an op that fails on equal inputs means anything then
            suspects = [s for s in suspects if s.cause is Cause.COMPUTATION and "input_error" in s.evidence]
        if counts.unreadable:
            doubts.insert(0, f"{counts.unreadable:,} paired records have a tensor without a summary")
        elif not counts.is_enough and not (counts.set_aside and self.doubts) and pipelines.DOUBT not in self.doubts:
            doubts.insert(0, "too little of the two runs could be paired")
        if self._was_cut_short and any(counts.unmatched_counts):
            doubts.append("a step was cut short")
        unmatched = dict(zip(("target", "golden"), counts.unmatched, strict=True))
        modules = [{"module": m, "added_error": error} for m, error in self._added_errors.most_common(_MODULES_RANKED)]
        details = {"steps": self._paired_steps, "outcomes": self._outcomes, "modules": modules}
        details |= self._settings.details(suspects) | {"flips": self._flips, "unmatched": unmatched}
        details["mapping"] = self._mapping
        compared = self._count_compared()
        summaries: dict[Verdict, str] = {
            "diverged": compared,
            "inconclusive": f"No fault was found, but {next(iter(doubts), '')}; {compared}",
            "identical": f"Every tensor is equal bit for bit; {compared}",
            "agrees": f"{self._agreement()}; {compared} {counts.why_enough()}".rstrip(),
        }
        is_identical = counts.all_bits_equal and not any(counts.unmatched_counts) and not counts.with_lone_tensors
        found = Findings(suspects, doubts, counts.coverage, summaries, self._all_notes(), details, (), is_identical)
        return replace(found, graded_files=with_limits(self.graded_files, found))

    def _count_compared(self) -> str:
        """A step that one run lacks counts, whichever run that is."""
        compared, left, lone = self.counts.compared, self.counts.unmatched_counts[0], self._in_lone_golden_files
        apart = f", apart from {lone:,} in files that only the golden has" if left and lone else ""
        return f"{compared:,} of {compared + (left or lone):,} records compared{apart}."

    def _note_file(self, file: StepReader, messages: Iterable[str]) -> None:
        for message in messages:
            self._file_notes[message].append(f"step {file.step} of rank {file.rank}")

    def _agreement(self) -> str:
        if self.counts.all_bits_equal:
            return "Every paired tensor is equal bit for bit"
        if self._is_coarse:
            return "Only max, min, mean and norm agree, which is too weak to rule out a small fault"
        typical = f" (typical error {self._typical_error:.0e})" if self._typical_error else ""
        return f"No op differs by more than rounding explains{typical}"

    def _assembly_notes(self) -> Iterator[str]:
        of_all = f"of {self._joins.total():,} tensors"
        if totals := self._joins[Join.TOTALS]:
            yield (
                f"{totals:,} {of_all} are cut over ranks, and from statistics only their max, min, mean and norm can "
                "be put together, which hides small faults and the rank; record the golden with --task tensor"
            )
        if left := self._joins[Join.NONE]:
            yield f"{left:,} {of_all} could not be put together from the ranks' parts, and were not compared"
        if self._unused_patterns:
            yield f"the shard mapping names what no step has: {wording.listed(sorted(self._unused_patterns))}"

    def _all_notes(self) -> list[str]:
        notes = []
        if self._flips:
            names = wording.listed([_describe_flip(flip) for flip in self._flips], most=2)
            notes.append(f"a flip on a near tie in {names}: no fault, but what follows from it cannot agree")
        notes += self._settings.notes(self.suspects)
        if self.suspects and len(ranked := self._added_errors.most_common(3)) > 1 and ranked[0][1] > _NOTABLE_ERROR:
            notes.append(
                f"the modules that add the most error: {', '.join(f'{m} ({error:.0e})' for m, error in ranked)}"
            )
        notes += self._assembly_notes()
        notes += self.counts.notes()
        if self._unknown_names:
            notes.append(f"the mapping names what no step has: {wording.listed(sorted(self._unknown_names))}")
        for message, places in self._file_notes.items():
            notes.append(f"{message} ({wording.listed(places, most=2)})")
        return [*self.notes, *notes, *self._settings.notes_on_lone_packages(self.suspects)]


def _describe_flip(flip: Mapping[str, Any]) -> str:
    choices = f", {flip['target']} against {flip['golden']}" if "target" in flip else ""
    margin = "" if flip.get("margin") is None else f", margin {flip['margin']:.2g}"
    return f"{flip['name']} (step {flip['step']}{choices}{margin})"


def _without_repeats(suspects: list[Suspect]) -> list[Suspect]:
    """Merges the suspects of a fault that recurs in every step, on several ranks, or in a loop of collectives."""
    alike: dict[tuple[str, str], list[Suspect]] = collections.defaultdict(list)
    for suspect in suspects:
        is_collective = suspect.source and "collective" in op_facts.traits(suspect.op)
        call = f"{suspect.op} {without_folders(suspect.source)} {suspect.cause}" if is_collective else suspect.name
        alike[call, suspect.module].append(suspect)
    return [_as_one(repeats) for repeats in alike.values()]


def _as_one(repeats: list[Suspect]) -> Suspect:
    first = replace(repeats[0], spoils=sum(suspect.spoils or 0 for suspect in repeats))
    ranks = sorted({rank for suspect in repeats for rank in suspect.evidence.get("ranks", [suspect.rank])})
    if len(ranks) == 1 or "ranks" in first.evidence:
        return first
    reason = f"{first.reason}; likewise on rank {as_ranges(rank for rank in ranks if rank != first.rank)}"
    if first.evidence.get("pooled"):
        reason = f"{first.reason}; measured over rank {as_ranges(ranks)} together, so it may lie on any of them"
    return replace(first, reason=reason, evidence={**first.evidence, "ranks": ranks})
