"""`msprobe check`: replays every op of one dump, and holds its ranks against each other."""

import collections
import functools
import importlib.util
import itertools
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from probe import devices, op_facts
from probe.analysis.check.collectives import LISTED_PER_OP, CrossRankCheck
from probe.analysis.check.live import NOTE_KIND, OpFilter, ReplayCounts, is_for_replay
from probe.analysis.check.parts import Part, parts_of
from probe.analysis.check.regions import failed_regions
from probe.analysis.check.replicas import RankParameters, parameters_of
from probe.analysis.collectives import collectives_of
from probe.analysis.grades import FileGrades, Grade, as_float32
from probe.analysis.jobs import MissingRanks, Workers, run_analysis
from probe.analysis.nonfinite import nan_result
from probe.analysis.processes import for_each_process
from probe.analysis.replay import facts, replay
from probe.analysis.replay.outcome import Outcome
from probe.analysis.replay.shards import replay_locally
from probe.analysis.result import Cause, Coverage, Findings, Result, Suspect, Verdict, rerun_command, suspect_at
from probe.analysis.settings import States
from probe.errors import ProbeError, counted
from probe.progress import track
from probe.records import Array
from probe.store.dump import Dump, DumpSource, as_dump
from probe.store.reader import StepReader
from probe.store.trace import Trace

# With a smaller share of the computing ops checked, finding nothing says little.
_ENOUGH = 0.5
_INCOMPLETE = "Nothing was found, but some steps or ranks are missing or incomplete; the notes say which."


def check_dump(
    source: DumpSource,
    *,
    device: str | Sequence[str] = "cpu",
    white_list: Sequence[str] = (),
    black_list: Sequence[str] = (),
    step: int | None = None,
    rank: int | None = None,
    jobs: int | Workers = 1,
    with_grades: bool = False,
    splits: int = 1,
) -> Result:
    """Each file's records are dealt into `splits` shares, which the jobs and the devices take in turn."""
    chosen = tuple(map(_usable, [device] if isinstance(device, str) else device))

    def check(dump: Dump) -> Result:
        dump.require(step, rank)
        options = CheckOptions(dump.path, chosen, OpFilter(white_list, black_list), rank is None, with_grades, splits)
        return _check_process(dump, options, step, rank, jobs)

    return for_each_process(as_dump(source), check, lambda dump: dump.files(step, rank))


def _check_process(
    dump: Dump, options: "CheckOptions", step: int | None, rank: int | None, jobs: int | Workers
) -> Result:
    def analyse(workers: Workers, missing: MissingRanks) -> Findings:
        readers, totals = dump.files(step, rank), _Totals(dump, options, CrossRankCheck(dump, workers))
        shares = list(itertools.product(readers, range(options.splits)))
        checked = workers.map(functools.partial(check_share, options), shares, "Checking")
        files = map(_joined, zip(*[checked] * options.splits, strict=True))
        for number, of_step in itertools.groupby(files, lambda file: file.reader.step):
            for file in of_step:
                totals.add(file)
            totals.end_step(number, is_last=number == readers[-1].step)
        return totals.findings(missing)

    return run_analysis(analyse, {"dump": dump} if options.joins_ranks else {}, jobs)


# ---- one file ----


@dataclass(frozen=True)
class CheckOptions:
    """What the user asked for."""

    path: Path
    devices: tuple[str, ...]
    op_filter: OpFilter
    joins_ranks: bool  # false if the user picked one rank
    with_grades: bool
    splits: int

    @property
    def device(self) -> str:
        """For the verdict."""
        return ", ".join(self.devices)


@dataclass
class FileCheck:
    """What one file shows by itself. A worker sends it back, so it is small."""

    reader: StepReader
    rerun: str  # the command that records this step with its tensors
    counts: ReplayCounts = field(default_factory=ReplayCounts)
    failures: collections.Counter[tuple[str, str]] = field(default_factory=collections.Counter)  # by op and phase
    suspects: list[Suspect] = field(default_factory=list)
    replaced_notes: set[str] = field(default_factory=set)  # the live task's, which the summary replaces
    doubts: list[str] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    parameters: RankParameters | None = None
    graded: FileGrades | None = None


def check_share(options: CheckOptions, place: tuple[StepReader, int]) -> FileCheck:
    """Replays a share of the ops of one step of one rank. Holds the tensors of one record at a time.

    The first share also has all that is said of the file as a whole.
    """
    reader, share = place
    with reader.opened():
        trace = Trace(reader)
        file, outcomes = FileCheck(reader, rerun_command(trace, "tensors", "--task", "tensor")), {}
        is_live = options.device == "cpu" and _take_live_counts(trace, file)
        if share:
            file.counts = ReplayCounts()
        # Another device runs under this process's settings, whatever those of the recorded run were.
        settings: States = reader.settings
        if options.device != "cpu":
            settings = [devices.settings() | {"rm_dropout": state.get("rm_dropout")} for state in settings]
        replay_here = functools.partial(replay, device=options.devices[share % len(options.devices)], settings=settings)
        for row in track(np.flatnonzero(_shares(trace, options.splits) == share).tolist(), "Replaying", "records"):
            record = trace.record(row)
            if not is_for_replay(record) or not options.op_filter.admit(record):
                continue
            outcome = replay_locally(replay_here, record, trace.forward_record(row))
            if options.with_grades:
                outcomes[row] = outcome
            if not is_live:
                file.counts.count(record, outcome)
            if outcome.status == "failed":
                file.failures[record.op, record.phase] += 1
                if file.failures[record.op, record.phase] <= LISTED_PER_OP:
                    file.suspects.append(_suspect(options.path, trace, row, outcome))
        file.graded = grade_replays(trace, outcomes) if options.with_grades else None
        if share:
            return file
        for suspect in failed_regions(trace):
            if options.op_filter.admit(trace.record(suspect.index or 0)):
                file.failures[suspect.op, suspect.phase] += 1
                file.suspects.append(suspect)
        if options.joins_ranks and (trace.header.is_multi_rank or facts.COLLECTIVE in file.counts.not_checked):
            _add_rank_parts(trace, file, options.op_filter)
        if (nan := nan_result(trace)) is not None:
            file.doubts.append(f"No op failed, but {nan}.")
        if trace.lost_its_end:
            file.doubts.append(_INCOMPLETE)
    return file


def _shares(trace: Trace, splits: int) -> Array:
    """Of each record. Collectives are in the first, which holds them against the other ranks."""
    ops = [op for op in np.unique(trace.records["op"]).tolist() if "collective" in op_facts.traits(trace.string(op))]
    return np.where(np.isin(trace.records["op"], ops), 0, np.arange(len(trace)) % splits)


def _joined(shares: Sequence[FileCheck]) -> FileCheck:
    file = shares[0]
    for share in shares[1:]:
        file.counts.add(vars(share.counts))
        file.failures += share.failures
        file.suspects = sorted(file.suspects + share.suspects, key=lambda suspect: suspect.index or 0)
        if file.graded is not None and share.graded is not None:
            rows = share.graded.grade != Grade.PASSED_OVER
            for column in ("grade", "measure", "limit"):
                getattr(file.graded, column)[rows] = getattr(share.graded, column)[rows]
            file.graded = replace(file.graded, remarks={**file.graded.remarks, **share.graded.remarks})
    return file


def _add_rank_parts(trace: Trace, file: FileCheck, op_filter: OpFilter) -> None:
    """Adds what is needed to hold this rank against the others."""
    collectives = collectives_of(trace)
    admitted = [(one, record) for one in collectives if op_filter.admit(record := trace.record(one.record))]
    file.counts.not_checked[facts.COLLECTIVE] -= sum(is_for_replay(record) for _, record in admitted)  # counted anew
    file.parts = parts_of(trace, [one for one, _ in admitted])
    file.parameters = None if op_filter.white else parameters_of(trace, collectives)


def _take_live_counts(trace: Trace, file: FileCheck) -> bool:
    """Takes over the counts of task `acc_check`, if it ran. It keeps no tensors of the ops that passed."""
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
    return FileGrades("check", trace.reader, grade, as_float32(measure), as_float32(limit), remarks=remarks)


# ---- all files ----


class _Totals:
    """What the files so far add up to. They must come by step."""

    def __init__(self, dump: Dump, options: CheckOptions, across_ranks: CrossRankCheck) -> None:
        self.graded_files: dict[tuple[int, int], FileGrades] = {}
        self._dump, self._options, self._across_ranks = dump, options, across_ranks
        self._counts = ReplayCounts()
        self._verified = self._unverified = 0  # records of collectives, which count apart from those that are replayed
        self._suspects: list[tuple[int, Suspect]] = []  # each with its position in its step
        self._failures: collections.Counter[tuple[str, str]] = collections.Counter()
        self._replaced_notes: set[str] = set()
        self._rerun = ""
        self._doubts: list[str] = []

    def add(self, file: FileCheck) -> None:
        reader, self._rerun = file.reader, self._rerun or file.rerun
        self._counts.add(vars(file.counts))
        self._replaced_notes |= file.replaced_notes
        self._doubts += file.doubts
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
            else:
                self._verified += 1
            if outcome.remark:
                counts.remarks[outcome.remark] += 1
            if (graded := self.graded_files.get((part.collective.step, part.rank))) is not None:
                _grade_collective(graded, part.collective.record, outcome)
        counts.not_checked = +counts.not_checked  # drops the reasons whose count has fallen to zero

    def findings(self, missing: MissingRanks) -> Findings:
        counts, across_ranks = self._counts, self._across_ranks
        coverage = Coverage(counts.checked + self._verified, counts.not_checked.total())
        total = counted(coverage.compared + coverage.target_only, "op record")
        done = f"{counts.checked:,} of {total} replayed in float64"
        if self._options.device != "cpu":
            done += f" and on {self._options.device}"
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
        found = sorted(self._suspects + across_ranks.suspects, key=lambda at: (at[1].step, at[0], at[1].rank))
        doubts, agreement = list(self._doubts), "rounding explains every difference."
        if missing.doubts:
            doubts.append(_INCOMPLETE)
        if (unjoined := across_ranks.replicas.doubt) is not None:
            doubts.append(unjoined)
        if (remedy := self._why_too_little_was_replayed()) is not None:
            saw_numbers = self._verified or across_ranks.replicas.compared or not self._unverified
            if compared and saw_numbers and not counts.checked and not counts.failed:  # all that statistics can show
                verified = "the ranks agree" if across_ranks.replicas.compared else "the collectives are right"
                agreement = f"{verified}. {remedy}"
            else:
                doubts.append(remedy)
        summaries: dict[Verdict, str] = {
            "diverged": f"{done}; {failed:,} failed." if failed else f"{done}.",
            "inconclusive": f"{done}. {next(iter(doubts), '')}",
            "agrees": f"{done}; {agreement}",
        }
        suspects, notes = [suspect for _, suspect in found], [*missing.notes, *self._notes()]
        return Findings(suspects, doubts, coverage, summaries, notes, details, list(self.graded_files.values()))

    def _why_too_little_was_replayed(self) -> str | None:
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
            return "The white and black lists leave no op. `msprobe show DUMP '*'` lists the names."
        return f"This dump holds no op. Record at level mix or L1, with white_list and list wide enough: {self._rerun}"

    def _notes(self) -> Iterator[str]:
        for note in self._dump.notes:
            if note.partition(": ")[2] not in self._replaced_notes:
                yield note
        for (op, phase), count in self._failures.most_common():
            if count > 1:
                listed = f"; the first {LISTED_PER_OP} are listed" if count > LISTED_PER_OP else ""
                yield f"{op} failed in {count:,} {phase} calls{listed}"
        for reason, count in self._counts.not_checked.most_common():
            yield f"{count:,} not checked: {reason}"
        for remark, count in self._counts.remarks.most_common():
            yield f"{count:,} {remark}"


def _grade_collective(graded: FileGrades, record: int, outcome: Outcome) -> None:
    graded.remarks[record] = outcome.remark or outcome.reason
    if outcome.status != "not_checked":
        graded.grade[record] = Grade.AGREES if outcome.status == "passed" else Grade.SUSPECT
        graded.measure[record], graded.limit[record] = outcome.error, outcome.explained


def _usable(device: str) -> str:
    device = device.strip().lower()
    if device.isdecimal():  # as mindstudio-probe takes it
        device = f"{'npu' if importlib.util.find_spec('torch_npu') else 'cuda'}:{device}"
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
