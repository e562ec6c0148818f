"""The result that `compare`, `check` and `overflow_check` share. Text and JSON are views of it."""

import dataclasses
import enum
import json
import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TextIO

from probe.analysis.grades import FileGrades
from probe.records import PHASES
from probe.store.trace import Trace
from probe.text import counted, printable, strict

Verdict = Literal["identical", "agrees", "diverged", "inconclusive"]


class Cause(str, enum.Enum):
    COMPUTATION = "computation"
    ARGUMENT = "argument"
    INPUT_DATA = "input data"
    WEIGHTS = "weights"
    RANDOM_NUMBERS = "random numbers"
    CHANGED_TENSOR = "changed tensor"
    OVERFLOW = "overflow"
    EXCEPTION = "exception"

    def __str__(self) -> str:
        return self.value


class _AlsoByKey:
    """So that code written against the JSON works on the objects."""

    def __getitem__(self, key: str) -> Any:
        if key not in vars(self):
            raise KeyError(key)
        return vars(self)[key]


@dataclass(frozen=True, repr=False)
class Suspect(_AlsoByKey):
    name: str
    op: str
    module: str
    phase: str
    step: int
    rank: int
    source: str
    reason: str
    cause: Cause
    code: str = ""  # the text of the source line
    spoils: int | None = None  # how many later records differ because of it
    command: str = ""  # confirms or narrows it
    evidence: Mapping[str, Any] = field(default_factory=dict)
    index: int | None = None  # of its record among those of its step and rank

    def __repr__(self) -> str:
        where = f" in {self.module}" if self.module else ""
        return printable(f"<Suspect {self.name}{where}, step {self.step}, rank {self.rank}: {self.reason}>")


@dataclass(frozen=True)
class Coverage(_AlsoByKey):
    """In records. For the commands that take one dump, `target_only` counts those that could not be judged."""

    compared: int = 0
    target_only: int = 0
    golden_only: int = 0


@dataclass(frozen=True, repr=False)
class Result:
    verdict: Verdict
    suspects: list[Suspect]  # earliest cause first; empty unless the verdict is "diverged"
    coverage: Coverage
    summary: str  # one sentence for a verdict that has no suspect
    notes: list[str] = field(default_factory=list)  # what limits the verdict
    details: Mapping[str, Any] = field(default_factory=dict)  # more keys for the JSON, particular to the command
    # How each record fared, if the analysis was asked to with_grades; else `_again` runs it once more, and asks.
    _graded_files: Sequence[FileGrades] | None = field(default=None, compare=False)
    _again: "Callable[[], Result] | None" = field(default=None, compare=False)

    def __repr__(self) -> str:
        finding = f"{self.suspects[0].name}: {self.suspects[0].reason}" if self.suspects else self.summary
        return printable(f"<{self.verdict}: {finding}>")

    def __str__(self) -> str:
        """The verdict as the command prints it."""

        return as_text(self)

    def rows(self) -> list[dict[str, Any]]:
        """A flat dict for each record, ready for `pandas.DataFrame`. The dumps must still be there."""
        from probe.analysis.rows import RecordTable, final_grades

        return [row for graded in final_grades(self) for row in RecordTable(graded).rows()]


def suspect_at(trace: Trace, index: int, reason: str, cause: Cause, **more: Any) -> Suspect:
    row = trace.records[index]
    stack = trace.stack(int(row["stack"]))
    op, module = trace.string(int(row["op"])), trace.string(int(row["module"]))
    place = (trace.name(index), op, module, PHASES[row["phase"]], trace.step, trace.rank, stack.source)
    return Suspect(*place, reason, cause, stack.code, index=int(index), **more)


def rerun_command(trace: Trace, folder: str, *options: str, then: str = "", remark: str = "") -> str:
    """The `msprobe dump` that records this step again, with other options, and the command that follows it."""
    remarks = [remark] * bool(remark)
    if not (program := trace.header.get("command")):
        script = trace.header.get("script") or "train.py"
        program = script.split() if script.startswith("-m ") else [script]
        remarks.append("set these in the script's debugger")  # or else `msprobe dump` steps aside
    size = trace.header.get("world_size", 1)
    launcher = ["torchrun", "--nproc-per-node", str(size), "-m", "probe"] if size > 1 else ["msprobe"]
    ranks = ["--rank", str(trace.rank)] * (size > 1)
    command = shlex.join([*launcher, "dump", "-o", folder, *options, "--step", str(trace.step), *ranks, *program])
    return command + f" && {then}" * bool(then) + f"  # {', '.join(remarks)}" * bool(remarks)


# ---- A result as text that fits one screen, or as strict JSON.

_SCREEN = os.terminal_size((80, 24))  # where the real one is unknown
_SPARE_ROWS = 2  # for the path of the report, and the prompt
_BOLD, _RED, _GREEN, _YELLOW, _CYAN = "1", "1;31", "1;32", "1;33", "36"
_COLOURS = {"identical": _GREEN, "agrees": _GREEN, "diverged": _RED, "inconclusive": _YELLOW}


class _Room(NamedTuple):
    described: int  # suspects
    named: int  # further suspects
    notes: int
    characters: int  # of a line


# The first that fits is used. Later suspects give way before notes, which say what limits the verdict.
_ROOMS = (
    *(_Room(described, 3, 6, 600) for described in (3, 2, 1)),
    *(_Room(1, 1, notes, 400) for notes in (6, 4)),
    *(_Room(1, 0, notes, 240) for notes in (4, 3, 2, 1, 0)),
    _Room(1, 0, 0, 160),
)


class _Line(NamedTuple):
    text: str
    lead: str = ""  # goes before the text, in colour
    colour: str = ""


def as_text(result: Result, stream: TextIO | None = None) -> str:
    """If the stream that it is meant for is a terminal, it is fitted to that, and coloured unless NO_COLOR is set."""
    is_terminal = stream is not None and stream.isatty()
    size = os.get_terminal_size(stream.fileno()) if stream is not None and is_terminal else _SCREEN
    columns, rows = size if all(size) else _SCREEN
    for room in _ROOMS:
        lines = [line._replace(text=_clipped(line.text, room.characters)) for line in _lines(result, room)]
        if sum(-(-len(line.lead + line.text) // columns) for line in lines) <= rows - _SPARE_ROWS:
            break
    in_colour = is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return "\n".join(
        f"\x1b[{colour}m{lead}\x1b[0m{text}" if in_colour and colour else lead + text for text, lead, colour in lines
    )


def as_json(result: Result) -> str:
    content = {
        "verdict": result.verdict,
        "suspects": [dataclasses.asdict(suspect) for suspect in result.suspects],
        "coverage": dataclasses.asdict(result.coverage),
        "summary": result.summary,
        "notes": result.notes,
        **result.details,
    }
    return json.dumps(strict(content), indent=2, allow_nan=False)


def _lines(result: Result, room: _Room) -> Iterator[_Line]:
    verdict = _Line(f" {result.summary}", f"{result.verdict.capitalize()}.", _COLOURS[result.verdict])
    for number, suspect in enumerate(result.suspects[: room.described + room.named]):
        title = f"{suspect.name}    step {suspect.step}, rank {suspect.rank}"
        yield _Line(f" {title}", "Also:", _BOLD) if number else verdict._replace(text=f" First suspect: {title}")
        if number < room.described:
            yield from _describe(suspect, room)
    if (more := len(result.suspects) - room.described - room.named) > 0:
        yield _Line(f"{counted(more, 'more suspect')}; --json or -o DIR lists all.")
    yield _Line(result.summary) if result.suspects else verdict
    yield from (_Line(f" {note}", "Note:", _YELLOW) for note in result.notes[: room.notes])
    if (more := len(result.notes) - room.notes) > 0:
        yield _Line(f"{counted(more, 'more note')}; --json or -o DIR lists all.")


def _describe(suspect: Suspect, room: _Room) -> Iterator[_Line]:
    if place := ", ".join(filter(None, (suspect.module, suspect.source))):
        yield _Line(f"  in {place}" + (f":  {suspect.code:.80}" if suspect.code else ""))
    yield _Line(f"  {suspect.reason}")
    if suspect.spoils:
        yield _Line(f"  it spoils {counted(suspect.spoils, 'later record')}")
    if suspect.command:
        is_whole = len(printable(suspect.command)) < room.characters  # part of a command is of no use
        yield _Line(f" {suspect.command if is_whole else 'the command is long; --json has it'}", "  Confirm it:", _CYAN)


def _clipped(text: str, length: int) -> str:
    text = printable(text)
    return text if len(text) <= length else f"{text[: length * 2 // 3]}...{text[3 - length // 3 :]}"
