"""A result as text that fits one screen, or as strict JSON."""

import dataclasses
import json
from collections.abc import Iterator

from probe.analysis.findings import Result, Suspect
from probe.report.text import counted, printable, strict

_SUSPECTS_SHOWN = 3
_NOTES_SHOWN = 6


def as_text(result: Result) -> str:
    return "\n".join(map(printable, _lines(result)))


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


def _lines(result: Result) -> Iterator[str]:
    for number, suspect in enumerate(result.suspects[:_SUSPECTS_SHOWN]):
        yield from _describe(suspect, "Also" if number else "Diverged. First suspect")
    if (more := len(result.suspects) - _SUSPECTS_SHOWN) > 0:
        yield f"{counted(more, 'more suspect')}; --json lists all."
    yield result.summary if result.suspects else f"{result.verdict.capitalize()}. {result.summary}"
    yield from (f"Note: {note}" for note in result.notes[:_NOTES_SHOWN])
    if (more := len(result.notes) - _NOTES_SHOWN) > 0:
        yield f"{counted(more, 'more note')}; --json lists all."


def _describe(suspect: Suspect, heading: str) -> Iterator[str]:
    yield f"{heading}: {suspect.name}    step {suspect.step}, rank {suspect.rank}"
    if place := ", ".join(filter(None, (suspect.module, suspect.source))):
        yield f"  in {place}" + (f":  {suspect.code:.80}" if suspect.code else "")
    yield f"  {suspect.reason}"
    if suspect.spoils:
        yield f"  it spoils {counted(suspect.spoils, 'later record')}"
    if suspect.command:
        yield f"  Confirm it: {suspect.command}"
