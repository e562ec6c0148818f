"""The one error type, and the log for what must not interrupt a run."""

import difflib
import logging
from collections.abc import Iterable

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
