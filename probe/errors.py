"""Messages for the user: the one error type, the log for what must not interrupt a run, and helpers for their text."""

import difflib
import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any

log = logging.getLogger("probe")


class ProbeError(Exception):
    """An expected failure. The message names the cause and the remedy."""


def warn(message: str) -> None:
    """Log rather than use `warnings`, which a program may have turned into exceptions."""
    log.warning("precision-probe: %s", message)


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


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def strict(value: Any) -> Any:
    """JSON has no NaN or Infinity, so they become the strings "nan", "inf" and "-inf"."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, Mapping):
        return {key: strict(item) for key, item in value.items()}
    return [strict(item) for item in value] if isinstance(value, list | tuple) else value
