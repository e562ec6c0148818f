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
from probe.analysis.check.live import NOTE_KIND, Lists, Tally, is_candidate
from probe.analysis.check.parts import Part, parts_of
from probe.analysis.check.replicas import Holdings, holdings_of
from probe.analysis.collectives import exchanges
from probe.analysis.grades import Grade, Sheet, _narrow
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
    lists: Lists
    joins_ranks: bool
    itemise: bool


@dataclass
class Checked:
    """What one file shows by itself."""

    reader: StepReader
    rerun: str
    tally: Tally = field(default_factory=Tally)
    failures: collections.Counter[tuple[str, str]] = field(default_factory=collections.Counter)  # by op and phase
    suspects: list[Suspect] = field(default_factory=list)
    replaced_notes: set[str] = field(default_factory=set)  # of the live task: the result says the same for all steps
    parts: list[Part] = field(default_factory=list)
    holdings: Holdings | None = None
    sheet: Sheet | None = None


def check_file(options: Options, reader: StepReader) -> Checked:
    """Holds the tensors of one record at a time."""
    with reader.opened():
        trace = Trace(reader)
        file, outcomes = Checked(reader, rerun_command(trace, "tensors", "--task", "tensor")), {}
        is_live = options.device == "cpu" and _take_live_tally(trace, file)
        # Another device runs under this process's settings, whatever those of the recorded run were.
        settings = trace.header.get("settings", {}) if options.device == "cpu" else devices.settings()
        replay_here = functools.partial(replay, device=options.device, settings=settings)
        for row, record in enumerate(track(trace, "Replaying", "records")):
            if not is_candidate(record) or not options.lists.admit(record):
                continue
            outcome = replay_locally(replay_here, record, forward_record(trace, row))
            if options.itemise:
                outcomes[row] = outcome
            if not is_live:
                file.tally.count(record, outcome)
            if outcome.status == "failed":
                file.failures[record.op, record.phase] += 1
                if file.failures[record.op, record.phase] <= LISTED_PER_OP:
                    file.suspects.append(_suspect(options.path, trace, row, outcome))
        if options.joins_ranks and (
            trace.header.get("world_size", 1) > 1 or facts.COLLECTIVE in file.tally.not_checked
        ):
            _prepare_to_meet(trace, file, options.lists)
        file.sheet = replay_sheet(trace, outcomes) if options.itemise else None
    return file


def _prepare_to_meet(trace: Trace, file: Checked, lists: Lists) -> None:
    collectives = exchanges(trace)
    admitted = [(one, record) for one in collectives if lists.admit(record := trace.record(one.record))]
    file.tally.not_checked[facts.COLLECTIVE] -= sum(is_candidate(record) for _, record in admitted)  # counted anew
    file.parts = parts_of(trace, [one for one, _ in admitted])
    file.holdings = None if lists.white else holdings_of(trace, collectives)


def _take_live_tally(trace: Trace, file: Checked) -> bool:
    """The live task keeps no tensors of the ops that passed, so only its own count knows of them."""
    note = next((note for note in trace.notes if note["kind"] == NOTE_KIND), None)
    if note is None:
        return False
    with trace.reader.explaining_damage():
        file.tally.add(dict(note["data"]))  # type: ignore[arg-type]
    file.replaced_notes = {note["message"] for note in trace.notes if note["kind"] in (NOTE_KIND, "kept")}
    return True


def _suspect(path: Path, trace: Trace, row: int, outcome: Outcome) -> Suspect:
    place = ["--step", str(trace.step), "--rank", str(trace.rank)]
    command = shlex.join(["msprobe", "export", str(path), trace.name(row), *place, "--repro", "repro"])
    evidence = {"method": "replay", "slot": outcome.slot, "error": outcome.error, "explained": outcome.explained}
    return suspect_at(trace, row, outcome.reason, Cause.COMPUTATION, command=command, evidence=evidence)


def replay_sheet(trace: Trace, outcomes: Mapping[int, Outcome]) -> Sheet:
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
    return Sheet("check", trace.reader, grade, _narrow(measure), _narrow(limit), remarks=remarks)
