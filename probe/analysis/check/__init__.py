"""`msprobe check`: replays every op of one dump, and holds its ranks against each other."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator, Sequence

import torch

from probe import devices
from probe.analysis.check.collectives import Meetings
from probe.analysis.check.file import LISTED_PER_OP, Checked, Options, check_file
from probe.analysis.check.live import Lists, Tally
from probe.analysis.grades import Grade, Sheet
from probe.analysis.jobs import Workers, absences
from probe.analysis.replay import Outcome, facts
from probe.analysis.result import Coverage, Result, Suspect
from probe.errors import ProbeError
from probe.store.dump import Dump, as_dump, chosen_traces
from probe.store.schema import Status
from probe.text import counted

# With a smaller share of the computing ops checked, finding nothing says little.
_ENOUGH = 0.5
_WHOLE = (Status.COMPLETE, Status.STOPPED)


def check_dump(
    source: "Dump | str | os.PathLike[str]",
    *,
    device: str = "cpu",
    white_list: Sequence[str] = (),
    black_list: Sequence[str] = (),
    step: int | None = None,
    rank: int | None = None,
    jobs: int | Workers = 1,
    itemise: bool = False,
) -> Result:
    dump = as_dump(source)
    chosen_traces(dump, step, rank)  # refuses what the dump lacks
    readers = [
        reader for reader in dump._readers.values() if step in (None, reader.step) and rank in (None, reader.rank)
    ]
    options = Options(dump.path, _usable(device), Lists(white_list, black_list), rank is None, itemise)
    with contextlib.nullcontext(jobs) if isinstance(jobs, Workers) else Workers(jobs) as workers:
        survey = _Survey(dump, options, Meetings(dump, workers))
        files = workers.map(functools.partial(check_file, options), readers, "Checking")
        for number, of_step in itertools.groupby(files, lambda file: file.reader.step):
            for file in of_step:
                survey.add(file)
            survey.end_step(number, is_last=number == readers[-1].step)
    return dataclasses.replace(survey.result(), _sheets=list(survey.sheets.values()))


class _Survey:
    """Joins the files, which must come by step."""

    def __init__(self, dump: Dump, options: Options, meetings: Meetings) -> None:
        self.sheets: dict[tuple[int, int], Sheet] = {}
        self._dump, self._options, self._meetings = dump, options, meetings
        self._tally = Tally()
        self._verified = self._unverified = 0  # records of collectives, which count apart from those that are replayed
        self._suspects: list[tuple[int, Suspect]] = []  # each with its position in its step
        self._failures: collections.Counter[tuple[str, str]] = collections.Counter()
        self._replaced_notes: set[str] = set()
        self._rerun, self._is_cut_short = "", False
        self._absences = list(absences(dump=dump)) if options.joins_ranks else []

    def add(self, file: Checked) -> None:
        reader, self._rerun = file.reader, self._rerun or file.rerun
        self._tally.add(vars(file.tally))
        self._replaced_notes |= file.replaced_notes
        self._is_cut_short |= reader.header.get("world_size", 1) > 1 and reader.status not in _WHOLE
        listed = self._failures.copy()
        for suspect in file.suspects:
            listed[suspect.op, suspect.phase] += 1
            if listed[suspect.op, suspect.phase] <= LISTED_PER_OP:
                self._suspects.append((suspect.index or 0, suspect))
        self._failures += file.failures
        self._meetings.add(file.parts, file.holdings)
        if file.sheet is not None:
            self.sheets[reader.step, reader.rank] = file.sheet

    def end_step(self, step: int, *, is_last: bool) -> None:
        tally = self._tally
        for part, outcome in self._meetings.end_step(step, is_last=is_last):
            if outcome.status == "not_checked":
                tally.not_checked[outcome.reason] += 1
                self._unverified += 1
            self._verified += outcome.status != "not_checked"
            tally.remarks.update(filter(None, [outcome.remark]))
            if (sheet := self.sheets.get((part.exchange.step, part.rank))) is not None:
                _enter(sheet, part.exchange.record, outcome)
        tally.not_checked = +tally.not_checked

    def result(self) -> Result:
        tally, meetings = self._tally, self._meetings
        coverage = Coverage(tally.checked + self._verified, tally.not_checked.total())
        counts = (
            f"{tally.checked:,} of {counted(coverage.compared + coverage.target_only, 'op record')} replayed in float64"
        )
        counts += "" if self._options.device == "cpu" else f" and on {self._options.device}"
        failed = self._failures.total() + meetings.failed
        details = {
            "failed": failed,
            "not_checked": dict(tally.not_checked.most_common()),
            "computing_ops": {"checked": tally.computing_checked, "total": tally.computing},
            "across_ranks": {"collectives": meetings.paired, "replicas": len(meetings.replicas.compared)},
        }
        if compared := meetings.paired or meetings.replicas.compared:
            replicas = counted(len(meetings.replicas.compared), "replicated parameter")
            counts += f", {counted(meetings.paired, 'collective')} and {replicas} compared across ranks"
        found = sorted(self._suspects + meetings.suspects, key=lambda entry: (entry[1].step, entry[0], entry[1].rank))
        suspects, notes = [suspect for _, suspect in found], list(self._notes())
        if suspects:
            summary = f"{counts}; {failed:,} failed." if failed else f"{counts}."
            return Result("diverged", suspects, coverage, summary, notes, details)
        if self._is_cut_short or any(absence.is_doubt for absence in self._absences):
            summary = f"{counts}. Nothing was found, but some ranks are missing or incomplete; the notes say which."
            return Result("inconclusive", [], coverage, summary, notes, details)
        if (remedy := self._why_inconclusive()) is None:
            return Result("agrees", [], coverage, f"{counts}; rounding explains every difference.", notes, details)
        saw_numbers = self._verified or meetings.replicas.compared or not self._unverified
        if compared and saw_numbers and not tally.checked and not tally.failed:  # all that statistics can show
            return Result("agrees", [], coverage, f"{counts}; the ranks agree. {remedy}", notes, details)
        return Result("inconclusive", [], coverage, f"{counts}. {remedy}", notes, details)

    def _why_inconclusive(self) -> str | None:
        tally, is_filtered = self._tally, self._options.lists.white or self._options.lists.black
        if tally.failed and not is_filtered:
            return f"{counted(tally.failed, 'op')} failed as the program ran, but not from this dump: {self._rerun}"
        if tally.checked and tally.computing_checked >= _ENOUGH * tally.computing:
            return None
        if facts.NOT_KEPT in tally.not_checked:
            return f"Replay needs the values of tensors. Record them, or use --task acc_check: {self._rerun}"
        if tally.not_checked:
            return "Too few of the ops that compute could be checked; the notes say why."
        if is_filtered:
            return "The white and black lists leave no op. `msprobe show DUMP '*'` lists the names."
        return f"This dump holds no op. Record at level mix or L1, with white_list and list wide enough: {self._rerun}"

    def _notes(self) -> Iterator[str]:
        yield from (absence.message for absence in self._absences)
        for note in self._dump.notes:
            if note.partition(": ")[2] not in self._replaced_notes:
                yield note
        for (op, phase), count in self._failures.most_common():
            if count > 1:
                listed = f"; the first {LISTED_PER_OP} are listed" * (count > LISTED_PER_OP)
                yield f"{op} failed in {count:,} {phase} calls{listed}"
        for reason, count in self._tally.not_checked.most_common():
            yield f"{count:,} not checked: {reason}"
        for remark, count in self._tally.remarks.most_common():
            yield f"{count:,} {remark}"


def _enter(sheet: Sheet, record: int, outcome: Outcome) -> None:
    sheet.remarks[record] = outcome.remark or outcome.reason
    if outcome.status != "not_checked":
        sheet.grade[record] = Grade.AGREES if outcome.status == "passed" else Grade.SUSPECT
        sheet.measure[record], sheet.limit[record] = outcome.error, outcome.explained


def _usable(device: str) -> str:
    device = device.strip().lower()
    devices.named(device).load()
    try:
        torch.ones(1, device=device).cpu()
    except (AssertionError, ImportError, RuntimeError) as error:  # a build without CUDA asserts
        first_line = str(error).partition("\n")[0]
        raise ProbeError(
            f"Cannot use the device {device!r} ({first_line:.200}). Give one that this machine has, such as cuda:0, "
            "or leave out --device to judge the recorded outputs."
        ) from None
    return device
