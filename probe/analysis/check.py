"""`msprobe check`: replays every op of one dump, and names those that rounding does not explain."""

import collections
import contextlib
import importlib
import os
import shlex
from collections.abc import Iterator, Sequence

import torch

from probe.analysis.findings import Cause, Coverage, Result, Suspect, rerun_command
from probe.analysis.replay import Outcome, facts, replay
from probe.analysis.replay.replaying import forward_record
from probe.analysis.replay.tally import NOTE_KIND, Lists, Tally, is_candidate
from probe.errors import ProbeError
from probe.report.text import counted
from probe.store.dump import Dump, as_dump
from probe.store.search import chosen_traces
from probe.store.trace import Trace

# With a smaller share of the computing ops checked, finding nothing says little.
_ENOUGH = 0.5
# One faulty kernel fails on every call. Beyond this many, its failures are only counted.
_LISTED_PER_OP = 50


def check_dump(
    source: "Dump | str | os.PathLike[str]",
    *,
    device: str = "cpu",
    white_list: Sequence[str] = (),
    black_list: Sequence[str] = (),
    step: int | None = None,
    rank: int | None = None,
) -> Result:
    dump = as_dump(source)
    survey = _Survey(dump, _usable(device), Lists(white_list, black_list))
    for trace in chosen_traces(dump, step, rank):
        with trace.reader.opened():
            survey.add(trace)
    return survey.result()


class _Survey:
    """Holds one step file at a time, and the tensors of one record."""

    def __init__(self, dump: Dump, device: str, lists: Lists) -> None:
        self._dump, self._device, self._lists = dump, device, lists
        self._tally = Tally()
        self._suspects: list[tuple[tuple[int, int, int], Suspect]] = []
        self._failures: collections.Counter[tuple[str, str]] = collections.Counter()  # by op and phase
        self._replaced_notes: set[str] = set()  # of the live task: the result says the same, for all steps at once
        self._rerun = ""

    def add(self, trace: Trace) -> None:
        self._rerun = self._rerun or rerun_command(trace, "tensors", "--task", "tensor")
        live = self._take_live_tally(trace)
        settings = trace.header.get("settings", {}) if self._device == "cpu" else _settings_here()
        for row, record in enumerate(trace):
            if not is_candidate(record) or not self._lists.admit(record):
                continue
            outcome = replay(record, forward_record(trace, row), device=self._device, settings=settings)
            if not live:
                self._tally.count(record, outcome)
            if outcome.status == "failed":
                self._failures[record.op, record.phase] += 1
                if self._failures[record.op, record.phase] <= _LISTED_PER_OP:
                    self._suspects.append(((trace.step, row, trace.rank), self._suspect(trace, row, outcome)))

    def result(self) -> Result:
        tally = self._tally
        coverage = Coverage(tally.checked, tally.not_checked.total())
        counts = (
            f"{tally.checked:,} of {counted(tally.checked + coverage.target_only, 'op record')} replayed in float64"
        )
        counts += "" if self._device == "cpu" else f" and on {self._device}"
        details = {
            "failed": self._failures.total(),
            "not_checked": dict(tally.not_checked.most_common()),
            "computing_ops": {"checked": tally.computing_checked, "total": tally.computing},
        }
        suspects = [suspect for _, suspect in sorted(self._suspects, key=lambda entry: entry[0])]
        notes = list(self._notes())
        if suspects:
            return Result(
                "diverged", suspects, coverage, f"{counts}; {self._failures.total():,} failed.", notes, details
            )
        if (remedy := self._why_inconclusive()) is not None:
            return Result("inconclusive", [], coverage, f"{counts}. {remedy}", notes, details)
        return Result("agrees", [], coverage, f"{counts}; rounding explains every difference.", notes, details)

    def _take_live_tally(self, trace: Trace) -> bool:
        """The live task keeps no tensors of the ops that passed, so only its own count knows of them."""
        note = next((note for note in trace.notes if note["kind"] == NOTE_KIND), None)
        if note is None or self._device != "cpu":
            return False
        with trace.reader.explaining_damage():
            self._tally.add(dict(note["data"]))  # type: ignore[arg-type]
        self._replaced_notes |= {note["message"] for note in trace.notes if note["kind"] in (NOTE_KIND, "kept")}
        return True

    def _suspect(self, trace: Trace, row: int, outcome: Outcome) -> Suspect:
        place = ["--step", str(trace.step), "--rank", str(trace.rank)]
        command = shlex.join(["msprobe", "export", str(self._dump.path), trace.name(row), *place, "--repro", "repro"])
        evidence = {"method": "replay", "slot": outcome.slot, "error": outcome.error, "explained": outcome.explained}
        return Suspect.at(trace, row, outcome.reason, Cause.COMPUTATION, command=command, evidence=evidence)

    def _why_inconclusive(self) -> str | None:
        tally, is_filtered = self._tally, self._lists.white or self._lists.black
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
        for note in self._dump.notes:
            if note.partition(": ")[2] not in self._replaced_notes:
                yield note
        for (op, phase), count in self._failures.most_common():
            if count > 1:
                listed = f"; the first {_LISTED_PER_OP} are listed" * (count > _LISTED_PER_OP)
                yield f"{op} failed in {count:,} {phase} calls{listed}"
        for reason, count in self._tally.not_checked.most_common():
            yield f"{count:,} not checked: {reason}"
        for remark, count in self._tally.remarks.most_common():
            yield f"{count:,} {remark}"


def _settings_here() -> dict[str, object]:
    """Another device runs under this process's settings, whatever those of the recorded run were."""
    return {"matmul_precision": torch.get_float32_matmul_precision(), "tf32_cudnn": torch.backends.cudnn.allow_tf32}


def _usable(device: str) -> str:
    device = device.strip().lower()
    if device.startswith("npu") and not hasattr(torch, "npu"):
        with contextlib.suppress(ImportError):
            importlib.import_module("torch_npu")
    try:
        torch.ones(1, device=device).cpu()
    except (AssertionError, ImportError, RuntimeError) as error:  # a build without CUDA asserts
        first_line = str(error).partition("\n")[0]
        raise ProbeError(
            f"Cannot use the device {device!r} ({first_line:.200}). Give one that this machine has, such as cuda:0, "
            "or leave out --device to judge the recorded outputs."
        ) from None
    return device
