"""Lists of ranks as a file holds them. Written out, a group of 10,000 would outweigh the record that names it."""

from collections.abc import Sequence
from typing import Any

_LONGEST_WRITTEN_OUT = 64


def packed(ranks: Sequence[int]) -> list[int] | dict[str, list[int]]:
    regular = as_range(ranks) if len(ranks) > _LONGEST_WRITTEN_OUT else ranks
    return {"range": [regular.start, regular.stop, regular.step]} if isinstance(regular, range) else list(ranks)


def unpacked(stored: Any) -> Sequence[int]:
    """A `range` wherever one will do, so that equal lists are equal however they were stored."""
    return range(*stored["range"]) if isinstance(stored, dict) else as_range(stored)


def as_range(ranks: Sequence[int]) -> Sequence[int]:
    if not ranks:
        return range(0)
    step = (ranks[1] - ranks[0] if len(ranks) > 1 else 1) or 1
    regular = range(ranks[0], ranks[0] + step * len(ranks), step)
    return regular if list(regular) == list(ranks) else tuple(ranks)
