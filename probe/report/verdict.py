"""A result as text that fits one screen, or as strict JSON."""

import dataclasses
import json
import os
from collections.abc import Iterator
from typing import NamedTuple, TextIO

from probe.analysis.findings import Result, Suspect
from probe.text import counted, printable, strict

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
