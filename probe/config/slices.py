"""The key `slice`: which part of each tensor is recorded."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from probe.config import schema
from probe.errors import suggest


class Slice(NamedTuple):
    """`[begin:end]` along one axis, for the tensors that have it."""

    dim: int = 0
    size: int | None = None  # if given, only an axis of this length is cut
    begin: int = 0
    end: int | None = None


def as_slices(value: Any) -> tuple[Slice, ...]:
    return tuple(map(_slice, schema.as_items(value)))


def _slice(given: Any) -> Slice:
    if not isinstance(given, Mapping):
        raise schema.wrong_value('a list of blocks such as {"dim": 0, "begin": 0, "end": 16}', given)
    numbers = {}
    for key, value in given.items():
        if key not in Slice._fields:
            raise ValueError(f"has the unknown key {key!r:.60}. {suggest(str(key), Slice._fields)}")
        if value is None:
            continue
        may_be_negative = key in ("begin", "end")
        if not re.fullmatch(r"-?[0-9]{1,12}" if may_be_negative else r"[0-9]{1,12}", str(value).strip()):
            raise ValueError(f"needs a whole number{'' if may_be_negative else ' from 0'} as {key}, not {value!r:.60}.")
        numbers[key] = int(value)
    rule = Slice(**numbers)
    if rule.end is not None and (rule.begin < 0) == (rule.end < 0) and rule.end <= rule.begin:
        raise ValueError(f"keeps nothing from {rule.begin} to {rule.end}. The end is exclusive, and must come later.")
    return rule
