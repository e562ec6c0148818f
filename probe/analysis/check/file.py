"""Checks one step of one rank. This is a worker's part of `check`, so what goes in and out is small."""

from __future__ import annotations

import collections
import functools
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from probe import devices
from probe.analysis.check.live import NOTE_KIND, OpFilter, ReplayCounts, is_for_replay
from probe.analysis.check.parts import Part, parts_of
from probe.analysis.check.replicas import RankParameters, parameters_of
from probe.analysis.collectives import collectives_of
from probe.analysis.grades import FileGrades, Grade, _narrow
from probe.analysis.replay import Outcome, facts, forward_record, replay
from probe.analysis.replay.shards import replay_locally
from probe.analysis.result import Cause, Suspect, rerun_command, suspect_at
from probe.progress import track
from probe.store.reader import StepReader
from probe.store.trace import Trace

# One faulty kernel fails on every call. Beyond this many, its failures are only counted.
LISTED_PER_OP = 50


@dataclass(frozen=True)
class Options:
    path: Path
    device: str
    op_filter: OpFilter
    joins_ranks: bool
    with_grades: bool


@dataclass
class Checked:
    """What one file shows by itself."""

    reader: StepReader
    rerun: str
    counts: ReplayCounts = field(default_factory=ReplayCounts)
    failures: collections.Counter[tuple[str, str]] = field(default_factory=collections.Counter)  # by op and phase
    suspects: list[Suspect] = field(default_factory=list)
    replaced_notes: set[str] = field(default_factory=set)  # of the live task: the result says the same for all steps
    parts: list[Part] = field(default_factory=list)
    parameters: RankParameters | None = None
    graded: FileGrades | None = None


def check_file(options: Options, reader: StepReader) -> Checked:
    """Holds the tensors of one record at a time."""
    with reader.opened():
        trace = Trace(reader)
        file, outcomes = Checked(reader, rerun_command(trace, "tensors", "--task", "tensor")), {}
        is_live = options.device == "cpu" and _take_live_counts(trace, file)
        # Another device runs under this process's settings, whatever those of the recorded run were.
        settings = trace.header.get("settings", {}) if options.device == "cpu" else devices.settings()
        replay_here = functools.partial(replay, device=options.device, settings=settings)
        for row, record in enumerate(track(trace, "Replaying", "records")):
            if not is_for_replay(record) or not options.op_filter.admit(record):
                continue
            outcome = replay_locally(replay_here, record, forward_record(trace, row))
            if options.with_grades:
                outcomes[row] = outcome
            if not is_live:
                file.counts.count(record, outcome)
            if outcome.status == "failed":
                file.failures[record.op, record.phase] += 1
                if file.failures[record.op, record.phase] <= LISTED_PER_OP:
                    file.suspects.append(_suspect(options.path, trace, row, outcome))
        if options.joins_ranks and (
            trace.header.get("world_size", 1) > 1 or facts.COLLECTIVE in file.counts.not_checked
        ):
            _prepare_to_meet(trace, file, options.op_filter)
        file.graded = grade_replays(trace, outcomes) if options.with_grades else None
    return file


def _prepare_to_meet(trace: Trace, file: Checked, op_filter: OpFilter) -> None:
    collectives = collectives_of(trace)
    admitted = [(one, record) for one in collectives if op_filter.admit(record := trace.record(one.record))]
    file.counts.not_checked[facts.COLLECTIVE] -= sum(is_for_replay(record) for _, record in admitted)  # counted anew
    file.parts = parts_of(trace, [one for one, _ in admitted])
    file.parameters = None if op_filter.white else parameters_of(trace, collectives)


def _take_live_counts(trace: Trace, file: Checked) -> bool:
    """The live task keeps no tensors of the ops that passed, so only its own count knows of them."""
    note = next((note for note in trace.notes if note["kind"] == NOTE_KIND), None)
    if note is None:
        return False
    with trace.reader.explaining_damage():
        file.counts.add(dict(note["data"]))  # type: ignore[arg-type]
    file.replaced_notes = {note["message"] for note in trace.notes if note["kind"] in (NOTE_KIND, "kept")}
    return True


def _suspect(path: Path, trace: Trace, row: int, outcome: Outcome) -> Suspect:
    place = ["--step", str(trace.step), "--rank", str(trace.rank)]
    command = shlex.join(["msprobe", "export", str(path), trace.name(row), *place, "--repro", "repro"])
    evidence = {"method": "replay", "slot": outcome.slot, "error": outcome.error, "explained": outcome.explained}
    return suspect_at(trace, row, outcome.reason, Cause.COMPUTATION, command=command, evidence=evidence)


def grade_replays(trace: Trace, outcomes: Mapping[int, Outcome]) -> FileGrades:
    """`outcomes` is by record, for those that were put to a replay."""
    grades = {"passed": Grade.AGREES, "failed": Grade.SUSPECT, "not_checked": Grade.NOT_JUDGED}
    grade = np.full(len(trace), Grade.PASSED_OVER, np.uint8)
    measure, limit = np.full((2, len(trace)), np.nan)
    remarks = {}
    for record, outcome in outcomes.items():
        grade[record] = grades[outcome.status]
        if outcome.status != "not_checked":
            measure[record], limit[record] = outcome.error, outcome.explained
        if outcome.status == "passed":  # a pass allows some times the expected error
            limit[record] = max(outcome.error, outcome.explained)
        if remark := outcome.remark if outcome.status == "passed" else outcome.reason:
            remarks[record] = remark
    return FileGrades("check", trace.reader, grade, _narrow(measure), _narrow(limit), remarks=remarks)
