"""`overflow_check`: finds the op that first made a NaN or an Inf, and follows it to where it did harm."""

import functools
import shlex
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from probe.analysis import wording
from probe.analysis.collectives import CallKey, collectives_of
from probe.analysis.dataflow import OP, PARAMETER_GRAD, Dataflow
from probe.analysis.grades import FileGrades, Grade
from probe.analysis.jobs import MissingRanks, Workers, run_analysis
from probe.analysis.overflow.across_ranks import FileOnsets, Onset, OnsetChains
from probe.analysis.overflow.origins import Origin, OriginSearch, is_handled, saturates
from probe.analysis.processes import for_each_process
from probe.analysis.result import Cause, Coverage, Findings, Result, Suspect, Verdict, rerun_command, suspect_at
from probe.dtypes import FORMATS
from probe.records import Array, Flag
from probe.store.dump import Dump, DumpSource, as_dump
from probe.store.reader import StepReader
from probe.store.schema import NONE
from probe.store.trace import Trace


@dataclass
class _Examined:
    """What one file shows by itself."""

    found: FileOnsets
    judged: int
    unjudged: int
    is_whole: bool
    graded: FileGrades | None


def check_overflow(source: DumpSource, *, jobs: int | Workers = 1, with_grades: bool = False) -> Result:
    def check(dump: Dump) -> Result:
        return run_analysis(functools.partial(_analyse, dump, with_grades), {"dump": dump}, jobs)

    return for_each_process(as_dump(source), check)


def _analyse(dump: Dump, with_grades: bool, workers: Workers, missing: MissingRanks) -> Findings:
    def examine(readers: list[StepReader], masks: Collection[CallKey]) -> dict[tuple[int, int], _Examined]:
        examined = workers.map(functools.partial(_examine, masks, with_grades), readers, "Examining")
        return {(reader.step, reader.rank): file for reader, file in zip(readers, examined, strict=True)}

    files = examine(dump.files(), ())
    chains = OnsetChains([file.found for file in files.values()])
    if masks := chains.shared_masks():  # what their receivers made of them must be judged again
        files |= examine([r for r in dump.files() if files[r.step, r.rank].found.has_arrival_among(masks)], masks)
        chains = OnsetChains([file.found for file in files.values()])
    notes, suspects = list(dump.notes), list[Suspect]()
    for (first, *arrivals), suspect in chains.chains():
        if suspect.cause is not Cause.OVERFLOW and any(earlier.step < suspect.step for earlier in suspects):
            continue  # weights that an earlier step has ruined
        if all(onset.is_handled for onset in (first, *arrivals)):
            notes.append(f"{suspect.name} makes NaN or Inf, which later ops remove")
            continue
        suspects.append(suspect)
        for onset in (first, *arrivals):
            if (graded := files[onset.place].graded) is not None:
                graded.grade[onset.reached if onset is first else [onset.record, *onset.reached]] = Grade.INHERITS

    judged, unjudged = sum(file.judged for file in files.values()), sum(file.unjudged for file in files.values())
    doubts = []
    if missing.doubts or not all(file.is_whole for file in files.values()):
        doubts.append("the dump is incomplete")
    if judged <= unjudged:
        doubts.append("too few tensors have a summary")
    examined = f"{judged:,} of {judged + unjudged:,} records examined."
    summaries: dict[Verdict, str] = {
        "diverged": examined,
        "inconclusive": f"No NaN or Inf was found, but {next(iter(doubts), '')}; {examined}",
        "agrees": f"No op made a NaN or an Inf, or saturated; {examined}",
    }
    notes = [*missing.notes, *dict.fromkeys(notes)]
    graded_files = [file.graded for file in files.values() if file.graded is not None]
    return Findings(suspects, doubts, Coverage(judged, unjudged), summaries, notes, graded_files=graded_files)


def _examine(shared_masks: Collection[CallKey], with_grades: bool, reader: StepReader) -> _Examined:
    flow = Dataflow(trace := Trace(reader))
    unjudged = int(_unjudged(flow).sum())
    collectives = collectives_of(trace)
    search = OriginSearch(flow, collectives, shared_masks)
    onsets = {id(origin): _as_onset(flow, origin) for origin in search.origins()}
    sent = {key: onsets.get(id(origin)) for key, origin in search.sent.items()}
    found = FileOnsets(trace.rank, list(onsets.values()), sent, [call.key for call in collectives if call.sends])
    is_whole = not (trace.lost_its_end or trace.lacks_records)
    graded = _grade(flow) if with_grades else None
    return _Examined(found, len(trace) - unjudged, unjudged, is_whole, graded)


def _unjudged(flow: Dataflow) -> Array:
    """The records with a tensor that has no summary, or whose outputs were not recorded."""
    return flow.any_row((flow.summary_index == NONE) & (flow.size > 0)) | flow.flagged(Flag.NO_OUTPUTS)


def _as_onset(flow: Dataflow, origin: Origin) -> Onset:
    trace, record = flow.trace, origin.record
    suspect = suspect_at(trace, record, origin.reason, origin.cause, command=_command(trace, origin))
    may_be_mask = origin.first_nan != record and not flow.in_backward[record]
    harm, handled = _harm(flow, origin), is_handled(flow, origin)
    return Onset(suspect, record, record / len(trace), origin.reached, harm, handled, origin.arrival, may_be_mask)


def _harm(flow: Dataflow, origin: Origin) -> list[str]:
    """What becomes of it, as the ends of sentences."""
    trace = flow.trace
    gradients = [record for record in origin.reached if flow.kind(record) == PARAMETER_GRAD]
    forward = [record for record in origin.reached if not flow.is_backward[record] and flow.kind(record) == OP]
    harm = []
    if origin.first_nan not in (NONE, origin.record):
        harm.append(f"becomes NaN in {trace.name(origin.first_nan)}")
    if loss := next((at for at in forward if flow.size[flow.records["first_output"][at]] == 1), None):
        harm.append(f"reaches the scalar result of {trace.name(loss)}")
    if gradients:
        harm.append(f"spoils the gradients in {wording.listed([trace.name(at) for at in gradients], most=1)}")
    if clamp := next((at for at in (*origin.absorbers, *forward) if saturates(flow, at)), None):
        harm.append(f"is clamped to the end of its dtype's range by {trace.name(clamp)}")
    if not harm and origin.absorbers:
        harm.append(f"is turned into ordinary but wrong values by {trace.name(origin.absorbers[0])}")
    return harm


def _command(trace: Trace, origin: Origin) -> str:
    record, config = trace.records[origin.record], trace.header.config
    if trace.detail(int(record["detail"])).get("compiled") == "whole" and origin.cause is Cause.OVERFLOW:
        every_op = "--inside-compiled", "--list", trace.string(int(record["stem"]))
        return rerun_command(trace, "inside", *every_op, then="msprobe overflow_check inside")
    can_keep = trace.tensors["blob"][record["end"] - 1] == NONE and origin.cause is Cause.OVERFLOW
    if can_keep and not config.get("inside_compiled"):  # without its taps, the record would be gone
        return rerun_command(trace, "overflow", "--task", "overflow_check", then="msprobe overflow_check overflow")
    verb = "export" if origin.cause is Cause.OVERFLOW and not can_keep else "show"
    return shlex.join(["msprobe", verb, str(trace.reader.path), trace.name(origin.record)])


def _grade(flow: Dataflow) -> FileGrades:
    """Each record's largest magnitude, against what its dtype holds. Those that inherit are marked later."""
    count, is_known = len(flow.records), (flow.summary_index != NONE) & ~flow.may_be_uninitialised
    holds = flow.per_row(lambda _, layout: FORMATS[layout.dtype].largest if layout.dtype in FORMATS else 0.0)
    is_measured = is_known & (holds > 0)
    is_nonfinite = flow.statistic("nan_count") + flow.statistic("inf_count") > 0
    magnitude = np.where(is_nonfinite, np.inf, np.maximum(flow.statistic("max"), -flow.statistic("min")))
    measure = flow.largest(np.where(is_measured, magnitude, 0.0), outputs=True)[:count]
    measure[~flow.any_row(is_measured & flow.is_output)] = np.nan
    grade = np.where(np.isinf(measure), Grade.DIFFERS, Grade.AGREES).astype(np.uint8)
    grade[_unjudged(flow)] = Grade.NOT_JUDGED
    return FileGrades("overflow_check", flow.trace.reader, grade, measure, flow.largest(holds, outputs=True)[:count])
