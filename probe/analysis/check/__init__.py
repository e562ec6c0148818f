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
from probe.analysis.check.collectives import CrossRankCheck
from probe.analysis.check.file import LISTED_PER_OP, Checked, Options, check_file
from probe.analysis.check.live import OpFilter, ReplayCounts
from probe.analysis.grades import FileGrades, Grade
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
    with_grades: bool = False,
) -> Result:
    dump = as_dump(source)
    chosen_traces(dump, step, rank)  # refuses what the dump lacks
    readers = [
        reader for reader in dump._readers.values() if step in (None, reader.step) and rank in (None, reader.rank)
    ]
    options = Options(dump.path, _usable(device), OpFilter(white_list, black_list), rank is None, with_grades)
    with contextlib.nullcontext(jobs) if isinstance(jobs, Workers) else Workers(jobs) as workers:
        survey = _Survey(dump, options, CrossRankCheck(dump, workers))
        files = workers.map(functools.partial(check_file, options), readers, "Checking")
        for number, of_step in itertools.groupby(files, lambda file: file.reader.step):
            for file in of_step:
                survey.add(file)
            survey.end_step(number, is_last=number == readers[-1].step)
    return dataclasses.replace(survey.result(), _graded_files=list(survey.graded_files.values()))


class _Survey:
    """Joins the files, which must come by step."""

    def __init__(self, dump: Dump, options: Options, across_ranks: CrossRankCheck) -> None:
        self.graded_files: dict[tuple[int, int], FileGrades] = {}
        self._dump, self._options, self._across_ranks = dump, options, across_ranks
        self._counts = ReplayCounts()
        self._verified = self._unverified = 0  # records of collectives, which count apart from those that are replayed
        self._suspects: list[tuple[int, Suspect]] = []  # each with its position in its step
        self._failures: collections.Counter[tuple[str, str]] = collections.Counter()
        self._replaced_notes: set[str] = set()
        self._rerun, self._is_cut_short = "", False
        self._absences = list(absences(dump=dump)) if options.joins_ranks else []

    def add(self, file: Checked) -> None:
        reader, self._rerun = file.reader, self._rerun or file.rerun
        self._counts.add(vars(file.counts))
        self._replaced_notes |= file.replaced_notes
        self._is_cut_short |= reader.header.get("world_size", 1) > 1 and reader.status not in _WHOLE
        listed = self._failures.copy()
        for suspect in file.suspects:
            listed[suspect.op, suspect.phase] += 1
            if listed[suspect.op, suspect.phase] <= LISTED_PER_OP:
                self._suspects.append((suspect.index or 0, suspect))
        self._failures += file.failures
        self._across_ranks.add(file.parts, file.parameters)
        if file.graded is not None:
            self.graded_files[reader.step, reader.rank] = file.graded

    def end_step(self, step: int, *, is_last: bool) -> None:
        counts = self._counts
        for part, outcome in self._across_ranks.end_step(step, is_last=is_last):
            if outcome.status == "not_checked":
                counts.not_checked[outcome.reason] += 1
                self._unverified += 1
            self._verified += outcome.status != "not_checked"
            counts.remarks.update(filter(None, [outcome.remark]))
            if (graded := self.graded_files.get((part.collective.step, part.rank))) is not None:
                _enter(graded, part.collective.record, outcome)
        counts.not_checked = +counts.not_checked

    def result(self) -> Result:
        counts, across_ranks = self._counts, self._across_ranks
        coverage = Coverage(counts.checked + self._verified, counts.not_checked.total())
        done = f"{counts.checked:,} of {counted(coverage.compared + coverage.target_only, 'op record')} replayed in float64"
        done += "" if self._options.device == "cpu" else f" and on {self._options.device}"
        failed = self._failures.total() + across_ranks.failed
        details = {
            "failed": failed,
            "not_checked": dict(counts.not_checked.most_common()),
            "computing_ops": {"checked": counts.computing_checked, "total": counts.computing},
            "across_ranks": {"collectives": across_ranks.paired, "replicas": len(across_ranks.replicas.compared)},
        }
        if compared := across_ranks.paired or across_ranks.replicas.compared:
            replicas = counted(len(across_ranks.replicas.compared), "replicated parameter")
            done += f", {counted(across_ranks.paired, 'collective')} and {replicas} compared across ranks"
        found = sorted(
            self._suspects + across_ranks.suspects, key=lambda entry: (entry[1].step, entry[0], entry[1].rank)
        )
        suspects, notes = [suspect for _, suspect in found], list(self._notes())
        if suspects:
            summary = f"{done}; {failed:,} failed." if failed else f"{done}."
            return Result("diverged", suspects, coverage, summary, notes, details)
        if self._is_cut_short or any(absence.is_doubt for absence in self._absences):
            summary = f"{done}. Nothing was found, but some ranks are missing or incomplete; the notes say which."
            return Result("inconclusive", [], coverage, summary, notes, details)
        if (remedy := self._why_inconclusive()) is None:
            return Result("agrees", [], coverage, f"{done}; rounding explains every difference.", notes, details)
        saw_numbers = self._verified or across_ranks.replicas.compared or not self._unverified
        if compared and saw_numbers and not counts.checked and not counts.failed:  # all that statistics can show
            return Result("agrees", [], coverage, f"{done}; the ranks agree. {remedy}", notes, details)
        return Result("inconclusive", [], coverage, f"{done}. {remedy}", notes, details)

    def _why_inconclusive(self) -> str | None:
        counts, is_filtered = self._counts, self._options.op_filter.white or self._options.op_filter.black
        if counts.failed and not is_filtered:
            return f"{counted(counts.failed, 'op')} failed as the program ran, but not from this dump: {self._rerun}"
        if counts.checked and counts.computing_checked >= _ENOUGH * counts.computing:
            return None
        if facts.NOT_KEPT in counts.not_checked:
            return f"Replay needs the values of tensors. Record them, or use --task acc_check: {self._rerun}"
        if counts.not_checked:
            return "Too few of the ops that compute could be checked; the notes say why."
        if is_filtered:
            return "The white and black op_filter leave no op. `msprobe show DUMP '*'` op_filter the names."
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
        for reason, count in self._counts.not_checked.most_common():
            yield f"{count:,} not checked: {reason}"
        for remark, count in self._counts.remarks.most_common():
            yield f"{count:,} {remark}"


def _enter(graded: FileGrades, record: int, outcome: Outcome) -> None:
    graded.remarks[record] = outcome.remark or outcome.reason
    if outcome.status != "not_checked":
        graded.grade[record] = Grade.AGREES if outcome.status == "passed" else Grade.SUSPECT
        graded.measure[record], graded.limit[record] = outcome.error, outcome.explained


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
