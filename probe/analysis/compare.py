"""`compare_dumps`: pairs two runs file by file, and sums up what the judge finds."""

import collections
import dataclasses
from typing import Any

import numpy as np

from probe.analysis import phrases
from probe.analysis.align import Alignment, align
from probe.analysis.bitwise import first_bit_difference
from probe.analysis.cases import Cases
from probe.analysis.dataflow import Dataflow
from probe.analysis.distances import Distances
from probe.analysis.evidence import as_suspect
from probe.analysis.findings import Cause, Result, Suspect, Verdict
from probe.analysis.judge import Judge
from probe.analysis.leads import History, Lead
from probe.analysis.mapping import MappingSource, NameMapping
from probe.analysis.overlap import Overlap
from probe.analysis.pairing import Pairing, pair_files
from probe.analysis.precision import roundoff
from probe.analysis.settings import describe_settings, differing_settings
from probe.errors import ProbeError, suggest
from probe.records import Array
from probe.store.dump import DumpSource, as_dump, as_ranges
from probe.store.reader import StepReader
from probe.store.schema import Status
from probe.store.trace import Trace

_SEPARATE_SOURCES = 3  # more differing weights or inputs than this have one cause, such as another seed
_FLIPS_KEPT = 100
_PARTED = 0.05  # a typical error that float32 rounding reaches only through chaos
_NOTABLE_DRIFT = 1e-5


def compare_dumps(
    target: DumpSource,
    golden: DumpSource,
    *,
    bitwise: bool = False,
    baseline: DumpSource | None = None,
    module_mapping: MappingSource = None,
    tensor_mapping: MappingSource = None,
    replay: bool = True,
    **unknown: Any,
) -> Result:
    """Find where the run under test parts from the trusted one.

    `bitwise` looks for the first differing bit instead. `baseline` is a known-good run in the target's precision,
    taken as the measure of noise. The mappings are YAML files or dicts of `target: golden` names. With `replay`,
    ops whose tensors were kept are recomputed in float64.
    """
    for name in unknown:
        raise ProbeError(f"compare_dumps has no option {name!r}. {suggest(name, compare_dumps.__kwdefaults__ or ())}")
    if bitwise and baseline is not None:
        raise ProbeError("A bitwise comparison allows no noise, so it takes no baseline. Leave one of them out.")
    ours, theirs = as_dump(target), as_dump(golden)
    comparison = _Comparison(NameMapping(module_mapping, tensor_mapping), bitwise, replay)
    comparison.notes += [*ours._mixed_runs(), *theirs._mixed_runs()]
    if baseline is not None:
        comparison.baselines = {g.path: b for b, g in pair_files(as_dump(baseline), theirs).files}
    pairing = pair_files(ours, theirs)
    for readers in pairing.files:
        comparison.add(*readers)
    return comparison.result(pairing)


class _Comparison:
    def __init__(self, mapping: NameMapping, bitwise: bool, replay: bool) -> None:
        self._mapping, self._bitwise, self._replay = mapping, bitwise, replay
        self.baselines: dict[Any, StepReader] | None = None
        self.notes: list[str] = []
        self._histories: dict[int, History] = collections.defaultdict(History)
        self._overlap = Overlap()
        self._file_notes: dict[str, list[str]] = collections.defaultdict(list)  # each message, and where
        self._suspects: list[tuple[tuple[int, float], Suspect]] = []  # with step and share of the step gone by
        self._flips: list[dict[str, Any]] = []
        self._settings: dict[str, dict[str, Any]] = {}
        self._unknown_names: set[str] | None = None
        self._doubts: list[str] = []  # each rules out "agrees"
        self._was_cut_short = False
        self._typical_error = 0.0

    def add(self, ours: StepReader, theirs: StepReader) -> None:
        target, golden = Dataflow(Trace(ours)), Dataflow(Trace(theirs))
        alignment = align(target, golden, self._mapping)
        cases = Cases(Distances(target, golden, alignment))
        self._overlap.add(cases, alignment)
        self._note_limits(target, golden, alignment)
        self._settings = differing_settings(target, golden) | self._settings
        errors = cases.output_error[~target.is_backward & (cases.output_error > 0) & np.isfinite(cases.output_error)]
        self._typical_error = max(self._typical_error, float(np.median(errors)) if errors.size else 0.0)
        for lead in self._leads(cases):
            self._suspects.append(((ours.step, lead.record / len(target.records)), as_suspect(lead, cases)))
        is_precise = cases.roundoff.max() <= roundoff("float32") and not self._histories[ours.rank].flipped
        if is_precise and self._typical_error > _PARTED:
            self._doubts.append(f"the runs have parted by step {ours.step} (typical error {self._typical_error:.0e})")

    def _leads(self, cases: Cases) -> list[Lead]:
        trace = cases.target.trace
        history = self._histories[trace.rank]
        if self._bitwise:
            lead = None if history.diverged else first_bit_difference(cases)
            history.diverged |= lead is not None
            return [lead] if lead else []
        judge = Judge(cases, history, self._baseline_errors(cases), replay=self._replay)
        with np.errstate(all="ignore"):  # an infinite error or a norm of zero is an answer here
            judge.run()
        for record in judge.flips[: _FLIPS_KEPT - len(self._flips)]:
            self._flips.append(
                {
                    "name": trace.name(record),
                    "module": cases.target.module(record),
                    "step": trace.step,
                    "rank": trace.rank,
                }
            )
        for record in judge.harmless_overflows[:1]:
            self._note_file(trace, f"{trace.name(record)} overflows, but to no effect")
        if judge.drift > _NOTABLE_DRIFT and history.steps == 1:
            self._note_file(trace, f"the weights had already drifted by {judge.drift:.0e}; step 0 would show why")
        return _merge_sources(judge.leads)

    def _baseline_errors(self, cases: Cases) -> Array | None:
        """For each row of the target, how far the baseline is from the same tensor of the golden."""
        if self.baselines is None:
            return None
        golden = cases.golden
        if (reader := self.baselines.get(golden.trace.reader.path)) is None:
            raise ProbeError(
                f"The baseline has no step to go with {golden.trace.reader.path}. Record the same steps and ranks."
            )
        flow = Dataflow(Trace(reader))
        distances = Distances(flow, golden, align(flow, golden, self._mapping))
        by_golden_row = np.full(len(golden.owner), np.nan)
        by_golden_row[distances.partner] = distances.relative
        by_golden_row[-1] = np.nan
        errors: Array = by_golden_row[cases.distances.partner]
        return errors

    def _note_file(self, trace: Trace, message: str) -> None:
        self._file_notes[message].append(f"step {trace.step} of rank {trace.rank}")

    def _note_limits(self, target: Dataflow, golden: Dataflow, alignment: Alignment) -> None:
        unknown = set(alignment.unknown_names)
        self._unknown_names = unknown if self._unknown_names is None else self._unknown_names & unknown
        for run, trace in (("target", target.trace), ("golden", golden.trace)):
            for note in trace.notes:
                self._note_file(trace, f"{run}: {note['message']}")
            self._was_cut_short |= trace.reader.status is not Status.COMPLETE
            if trace.lost_its_end:
                self._doubts.append(f"step {trace.step} of the {run} is incomplete")
            if trace.has_probe_errors:
                self._doubts.append(f"the probe failed to record part of the {run}")

    def result(self, pairing: Pairing) -> Result:
        overlap = self._overlap
        self._note_unpaired(pairing)
        # Within a rank, leads are in order already. Across ranks, the share of the step gone by stands for time.
        timed = sorted(self._suspects, key=lambda entry: entry[0] if len(self._histories) > 1 else entry[0][:1])
        suspects = _without_repeats([suspect for _, suspect in timed])
        if not overlap.are_related and not self._bitwise:  # only an op that fails on equal inputs means anything then
            suspects = [s for s in suspects if s.cause is Cause.COMPUTATION and "input_error" in s.evidence]
        if overlap.unreadable:
            self._doubts.insert(0, f"{overlap.unreadable:,} paired records have a tensor without a summary")
        elif not overlap.is_enough:
            self._doubts.insert(0, "too little of the two runs could be paired")
        if self._was_cut_short and any(overlap.unmatched_counts):
            self._doubts.append("a step was cut short")
        verdict, finding = self._verdict(suspects)
        total = overlap.compared + overlap.unmatched_counts[0]
        details = {
            "settings": self._settings,
            "flips": self._flips,
            "unmatched": dict(zip(("target", "golden"), overlap.unmatched, strict=True)),
        }
        summary = f"{finding}{overlap.compared:,} of {total:,} records compared."
        return Result(verdict, suspects, overlap.coverage, summary, self._all_notes(), details)

    def _verdict(self, suspects: list[Suspect]) -> tuple[Verdict, str]:
        if suspects:
            return "diverged", ""
        if self._doubts:
            return "inconclusive", f"No fault was found, but {self._doubts[0]}; "
        if (
            self._overlap.all_bits_equal
            and not any(self._overlap.unmatched_counts)
            and not self._overlap.with_lone_tensors
        ):
            return "identical", "Every tensor is equal bit for bit; "
        if self._overlap.all_bits_equal:
            return "agrees", "Every paired tensor is equal bit for bit; "
        return "agrees", f"No op differs by more than rounding explains (typical error {self._typical_error:.0e}); "

    def _note_unpaired(self, pairing: Pairing) -> None:
        for side, (run, readers) in enumerate((("target", pairing.target_only), ("golden", pairing.golden_only))):
            paired_ranks = {pair[side].rank for pair in pairing.files}
            for reader in readers:
                self._overlap.add_unpaired_file(side, reader.length("records"))
            if ranks := sorted({reader.rank for reader in readers} - paired_ranks):
                self._doubts.append(f"only the {run} has rank {as_ranges(ranks)}")
                self.notes.append(self._doubts[-1])
            if steps := sorted({reader.step for reader in readers if reader.rank in paired_ranks}):
                self.notes.append(f"only the {run} has step {as_ranges(steps)}, which was not compared")
        if len(pairing.target_only) > len(pairing.files):
            self._doubts.append("most steps of the target have no partner")

    def _all_notes(self) -> list[str]:
        notes = []
        if self._flips:
            names = phrases.listed([f"{flip['name']} (step {flip['step']})" for flip in self._flips], most=2)
            notes.append(f"a flip on a near tie in {names}: no fault, but what follows from it cannot agree")
        if self._settings:
            notes.append(describe_settings(self._settings))
        notes += self._overlap.notes()
        if self._unknown_names:
            notes.append(f"the mapping names what no step has: {phrases.listed(sorted(self._unknown_names))}")
        for message, places in self._file_notes.items():
            notes.append(f"{message} ({phrases.listed(places, most=2)})")
        return notes + self.notes


def _merge_sources(leads: list[Lead]) -> list[Lead]:
    for cause in (Cause.WEIGHTS, Cause.INPUT_DATA, Cause.RANDOM_NUMBERS):
        alike = [lead for lead in leads if lead.cause is cause]
        if len(alike) > (1 if cause is Cause.RANDOM_NUMBERS else _SEPARATE_SOURCES):
            first, *rest = alike
            first.reason += f"; so do at least {len(rest):,} more"
            first.spoils += sum(lead.spoils + 1 for lead in rest)
            leads = [lead for lead in leads if lead.cause is not cause or lead is first]
    return leads


def _without_repeats(suspects: list[Suspect]) -> list[Suspect]:
    """A fault that recurs in every step is one cause."""
    first: dict[tuple[Any, ...], Suspect] = {}
    for suspect in suspects:
        key = (suspect.rank, suspect.name, suspect.module)
        if key in first:
            first[key] = dataclasses.replace(first[key], spoils=(first[key].spoils or 0) + (suspect.spoils or 0))
        else:
            first[key] = suspect
    return list(first.values())
