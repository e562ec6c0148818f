"""Messages for the user: the one error type, the log for what must not interrupt a run, and helpers for their text."""

import contextlib
import difflib
import itertools
import logging
import math
import sys
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

log = logging.getLogger("probe")


class ProbeError(Exception):
    """An expected failure. The message names the cause and the remedy."""


def warn(message: str) -> None:
    """Log rather than use `warnings`, which a program may have turned into exceptions."""
    with contextlib.suppress(Exception):  # logging passes on the error of a stream that the program has closed
        log.warning("precision-probe: %s", message)


def say(line: str) -> None:
    """To standard error, from inside a program that may have replaced, closed or removed that.

    The line is written in one piece, since other ranks write there too.
    """
    with contextlib.suppress(Exception):
        sys.stderr.write(f"{line}\n")


def describe_failure(error: BaseException) -> tuple[str, str]:
    """Where an error of the probe's own was raised, as "file.py:12", and its type and text.

    The place is the key by which such an error is said only once.
    """
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{Path(frame.filename).name}:{frame.lineno}", f"{type(error).__name__}: {error!s:.300}"


def suggest(word: str, choices: Iterable[str]) -> str:
    """The sentence that follows "unknown ...": the nearest choice, or else all of them."""
    known = sorted(choices)
    if nearest := difflib.get_close_matches(word, known, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Use one of: {', '.join(known)}." if len(known) <= 40 else "Check its spelling."


def printable(text: str) -> str:
    """With control characters escaped, so that a module's name or a path cannot move the cursor or forge a line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def inert(text: str) -> str:
    """Text for a CSV cell: printable, with an apostrophe before what a spreadsheet would compute."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def as_ranges(numbers: Iterable[int]) -> str:
    """Ascending numbers as "0, 4-6"."""
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = [[number for _, number in group] for _, group in groups]
    return ", ".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def strict(value: Any) -> Any:
    """JSON has no NaN or Infinity, so they become the strings "nan", "inf" and "-inf"."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, Mapping):
        return {key: strict(item) for key, item in value.items()}
    return [strict(item) for item in value] if isinstance(value, list | tuple) else value
