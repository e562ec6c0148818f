"""`runs.jsonl`: where each later run begins, in a folder that holds several. The first run writes no line."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

FILE_NAME = "runs.jsonl"


@dataclass(frozen=True)
class RunStart:
    """A run that added to an earlier run's files."""

    first_step: int
    earlier_end: int  # the step after the last one that the files had
    offset: int  # what the monitor added to the program's own steps, to number them on from the earlier run's

    def append_to(self, folder: Path) -> None:
        with (folder / FILE_NAME).open("a", encoding="utf-8") as file:
            file.write(f"{json.dumps(dataclasses.asdict(self))}\n")


@dataclass(frozen=True)
class Run:
    """The steps of one run, as the files number them."""

    number: int  # from 1
    first_step: int
    end: int | None  # exclusive; None for the last run
    offset: int

    def has(self, step: int) -> bool:
        return self.first_step <= step and (self.end is None or step < self.end)


def read_runs(path: Path, on_damage: Callable[[Path, str], None]) -> list[Run]:
    try:
        lines = path.read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError as error:
        on_damage(path, f"cannot be read ({error.strerror})")
        lines = []
    starts = [start for start in map(_parsed, lines) if start is not None]
    if len(starts) < len(lines):
        on_damage(path, "has lines that cannot be read, so steps may be given to the wrong run")
    return _runs(starts)


def _parsed(line: str) -> RunStart | None:
    try:
        entry = json.loads(line)
        values = [entry[field.name] for field in dataclasses.fields(RunStart)]
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    return RunStart(*values) if all(type(value) is int and value >= 0 for value in values) else None


def _runs(later: Sequence[RunStart]) -> list[Run]:
    starts, ends = [RunStart(0, 0, 0), *later], [*(start.earlier_end for start in later), None]
    return [Run(at + 1, start.first_step, ends[at], start.offset) for at, start in enumerate(starts)]
