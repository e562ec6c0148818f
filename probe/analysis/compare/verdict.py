"""Sums up what the comparisons of single files found, into one verdict."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from probe import op_facts
from probe.analysis import wording
from probe.analysis.compare.align import Pairing
from probe.analysis.compare.coverage import CoverageCounts, describe_settings
from probe.analysis.compare.shards import pipelines
from probe.analysis.compare.shards.assemble import Assembly
from probe.analysis.compare.shards.fits import Join
from probe.analysis.compare.step import FLIPS_KEPT, Extent, Judgement
from probe.analysis.grades import FileGrades
from probe.analysis.result import Cause, Result, Suspect, Verdict
from probe.store.dump import as_ranges
from probe.store.reader import StepReader

_PARTED = 0.05  # a typical error that float32 rounding reaches only through chaos


class Conclusion:
    def __init__(self, *, bitwise: bool) -> None:
        self._bitwise = bitwise
        self.notes: list[str] = []
        self.doubts: list[str] = []  # each rules out "agrees"
        self.suspects: list[Suspect] = []  # earliest cause first
        self.graded_files: list[FileGrades] = []
        self.counts = CoverageCounts()
        self._file_notes: dict[str, list[str]] = collections.defaultdict(list)  # each message, and where
        self._flips: list[dict[str, Any]] = []
        self._settings: dict[str, dict[str, Any]] = {}
        self._unknown_names: set[str] | None = None
        self._unused_patterns: set[str] | None = None
        self._joins: collections.Counter[Join] = collections.Counter()  # of the tensors of one rank
        self._was_cut_short = self._is_coarse = False
        self._typical_error = 0.0

    def add_extent(self, file: StepReader, extent: Extent, *, has_flipped: bool) -> None:
        self.counts.add(extent.counts)
        self._settings = extent.settings | self._settings
        known = self._unknown_names
        self._unknown_names = extent.unknown_names if known is None else known & extent.unknown_names
        self._was_cut_short |= extent.was_cut_short
        self._is_coarse |= extent.is_coarse
        self._typical_error = max(self._typical_error, extent.typical_error)
        self._note_file(file, extent.notes)
        self.doubts += extent.doubts
        if extent.is_precise and not has_flipped and self._typical_error > _PARTED:
            self.doubts.append(f"the runs have parted by step {file.step} (typical error {self._typical_error:.0e})")

    def add_remarks(self, file: StepReader, judgement: Judgement, reached: int | None) -> None:
        flips = [flip for record, flip in judgement.flips if reached is None or record < reached]
        self._flips += flips[: FLIPS_KEPT - len(self._flips)]
        self._note_file(file, judgement.notes)
        self.doubts += judgement.doubts
        if judgement.graded is not None:
            self.graded_files.append(judgement.graded)

    def add_assembly(self, assembly: Assembly) -> None:
        self._joins.update(fit.join for fit in next(iter(assembly.fits.values())).values())
        known, unused = self._unused_patterns, assembly.unused_patterns
        self._unused_patterns = unused if known is None else known & unused
        if assembly.is_pipeline and pipelines.DOUBT not in self.doubts:
            self.doubt(pipelines.DOUBT)
        if assembly.first_gap is not None:
            self.doubts.append(f"the totals of {assembly.first_gap} differ, and statistics of shards cannot tell why")

    def add_unpaired(self, pairing: Pairing) -> None:
        for side, (run, readers) in enumerate((("target", pairing.target_only), ("golden", pairing.golden_only))):
            paired_ranks = {pair[side].rank for pair in pairing.files}
            paired_steps = {pair[side].step for pair in pairing.files}
            for reader in readers:
                self.counts.add_unpaired_file(side, reader.length("records"))
            if ranks := sorted({reader.rank for reader in readers} - paired_ranks):
                self.doubt(f"only the {run} has rank {as_ranges(ranks)}")
            left = [reader for reader in readers if reader.rank in paired_ranks]
            if steps := sorted({reader.step for reader in left} - paired_steps):
                self.notes.append(f"only the {run} has step {as_ranges(steps)}, which was not compared")
            for step in sorted({reader.step for reader in left} & paired_steps):
                ranks = [reader.rank for reader in left if reader.step == step]
                self.doubt(f"only the {run} has rank {as_ranges(ranks)} of step {step}")
        if len(pairing.target_only) > len(pairing.files):
            self.doubts.append("most steps of the target have no partner")

    def doubt(self, message: str) -> None:
        """One that also limits a verdict of "diverged", and so is a note too."""
        self.doubts.append(message)
        self.notes.append(message)

    def result(self) -> Result:
        counts, suspects = self.counts, _without_repeats(self.suspects)
        if not counts.are_related and not self._bitwise:  # only an op that fails on equal inputs means anything then
            suspects = [s for s in suspects if s.cause is Cause.COMPUTATION and "input_error" in s.evidence]
        if counts.unreadable:
            self.doubts.insert(0, f"{counts.unreadable:,} paired records have a tensor without a summary")
        elif not counts.is_enough and not (counts.set_aside and self.doubts) and pipelines.DOUBT not in self.doubts:
            self.doubts.insert(0, "too little of the two runs could be paired")
        if self._was_cut_short and any(counts.unmatched_counts):
            self.doubts.append("a step was cut short")
        verdict, finding = self._verdict(suspects)
        total = counts.compared + counts.unmatched_counts[0]
        details = {
            "settings": self._settings,
            "flips": self._flips,
            "unmatched": dict(zip(("target", "golden"), counts.unmatched, strict=True)),
        }
        summary = f"{finding}{counts.compared:,} of {total:,} records compared."
        if verdict == "agrees":
            summary = " ".join([summary, *counts.warnings()])
        return Result(verdict, suspects, counts.coverage, summary, self._all_notes(), details)

    def _note_file(self, file: StepReader, messages: Iterable[str]) -> None:
        for message in messages:
            self._file_notes[message].append(f"step {file.step} of rank {file.rank}")

    def _verdict(self, suspects: list[Suspect]) -> tuple[Verdict, str]:
        counts = self.counts
        if suspects:
            return "diverged", ""
        if self.doubts:
            return "inconclusive", f"No fault was found, but {self.doubts[0]}; "
        if self._is_coarse and not counts.all_bits_equal:
            return "agrees", "Only max, min, mean and norm agree, which is too weak to rule out a small fault; "
        if counts.all_bits_equal and not any(counts.unmatched_counts) and not counts.with_lone_tensors:
            return "identical", "Every tensor is equal bit for bit; "
        if counts.all_bits_equal:
            return "agrees", "Every paired tensor is equal bit for bit; "
        typical = f" (typical error {self._typical_error:.0e})" * bool(self._typical_error)
        return "agrees", f"No op differs by more than rounding explains{typical}; "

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
            names = wording.listed([f"{flip['name']} (step {flip['step']})" for flip in self._flips], most=2)
            notes.append(f"a flip on a near tie in {names}: no fault, but what follows from it cannot agree")
        if self._settings:
            notes.append(describe_settings(self._settings))
        notes += self._assembly_notes()
        notes += self.counts.notes()
        if self._unknown_names:
            notes.append(f"the mapping names what no step has: {wording.listed(sorted(self._unknown_names))}")
        for message, places in self._file_notes.items():
            notes.append(f"{message} ({wording.listed(places, most=2)})")
        return self.notes + notes


def _without_repeats(suspects: list[Suspect]) -> list[Suspect]:
    """A fault that recurs in every step, or on several ranks, or in a loop of collectives, is one cause."""
    alike: dict[tuple[str, str], list[Suspect]] = collections.defaultdict(list)
    for suspect in suspects:
        is_collective = suspect.source and "collective" in op_facts.traits(suspect.op)
        call = f"{suspect.op} {suspect.source} {suspect.cause}" if is_collective else suspect.name
        alike[call, suspect.module].append(suspect)
    return [_as_one(repeats) for repeats in alike.values()]


def _as_one(repeats: list[Suspect]) -> Suspect:
    first = dataclasses.replace(repeats[0], spoils=sum(suspect.spoils or 0 for suspect in repeats))
    ranks = sorted({rank for suspect in repeats for rank in suspect.evidence.get("ranks", [suspect.rank])})
    if len(ranks) == 1 or "ranks" in first.evidence:
        return first
    reason = f"{first.reason}; likewise on rank {as_ranges(rank for rank in ranks if rank != first.rank)}"
    if first.evidence.get("pooled"):
        reason = f"{first.reason}; measured over rank {as_ranges(ranks)} together, so it may lie on any of them"
    return dataclasses.replace(first, reason=reason, evidence={**first.evidence, "ranks": ranks})
