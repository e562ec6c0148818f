"""The schema of every config: a dataclass whose fields are made by `setting`, each with the parser of its value.

A parser raises a ValueError whose text goes on from the name of the key.
"""

import contextlib
import dataclasses
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

from probe.errors import ProbeError, suggest

Parser = Callable[[Any], Any]
_Config = TypeVar("_Config")

MAX_LIST_LENGTH = 10_000
MAX_NUMBER = 10**12
_BYTE_UNITS = {"": 1} | {
    prefix + suffix: base**power for power, prefix in enumerate("kmgt", 1) for suffix, base in (("", 1000), ("i", 1024))
}


@dataclass(frozen=True)
class Numbers:
    """Steps or ranks, as inclusive ranges that are never expanded. No range at all means every number."""

    ranges: tuple[tuple[int, int], ...] = ()

    def __contains__(self, number: int) -> bool:
        return not self.ranges or any(low <= number <= high for low, high in self.ranges)

    def first_from(self, number: int) -> int | None:
        if not self.ranges:
            return number
        return min((max(low, number) for low, high in self.ranges if high >= number), default=None)

    def __str__(self) -> str:
        return ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in self.ranges) or "all"


def setting(default: Any, parse: Parser) -> Any:
    """A field that is a key of a config. A default that is a function is called for each config."""
    if callable(default):
        return dataclasses.field(default_factory=default, metadata={"parse": parse})
    return dataclasses.field(default=default, metadata={"parse": parse})


def parsers_of(schema: Any) -> dict[str, Parser]:
    return {field.name: field.metadata["parse"] for field in dataclasses.fields(schema) if field.metadata}


def fill(schema: type[_Config], given: Mapping[Any, Any], where: str) -> _Config:
    """The dataclass with the given values. `where` names their source in an error."""
    return schema(**parse_keys(parsers_of(schema), given, where))


def parse_keys(
    parsers: Mapping[str, Parser], given: Mapping[Any, Any], where: str, also_suggest: Iterable[str] = ()
) -> dict[str, Any]:
    """The parsed values of the keys that are given, to lay over defaults or another source. None is "not given"."""
    values = {}
    for key, value in given.items():
        refuse_unknown(key, parsers, where, also_suggest)
        if value is not None:
            values[key] = parse_value(f"In {where}, {key!r}", parsers[key], value)
    return values


def refuse_unknown(key: Any, known: Collection[str], where: str, also_suggest: Iterable[str] = ()) -> None:
    if key not in known:
        raise ProbeError(f"Unknown key {key!r:.60} in {where}. {suggest(str(key), [*known, *also_suggest])}")


def parse_value(what: str, parse: Parser, value: Any) -> Any:
    """`what` begins the sentence of the error."""
    try:
        return parse(value)
    except ValueError as error:
        raise ProbeError(f"{what} {error}") from None


def wrong_value(expected: str, value: Any) -> ValueError:
    is_long = isinstance(value, list | tuple | Mapping) or (isinstance(value, int) and value.bit_length() > 128)
    shown = f"this {type(value).__name__}" if is_long else f"{value!r:.60}"
    return ValueError(f"must be {expected}, not {shown}.")


def is_blank(value: Any) -> bool:
    return isinstance(value, str) and not value.strip()


def as_items(value: Any) -> list[Any]:
    """A single value stands for a list of one."""
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's and torch's
    if not isinstance(value, list | tuple | set | frozenset | range):
        return [value]
    items = list(itertools.islice(value, MAX_LIST_LENGTH + 1))
    if len(items) > MAX_LIST_LENGTH:
        raise ValueError(f'has over {MAX_LIST_LENGTH:,} entries. Shorten it; numbers can be ranges such as "0-99".')
    return items


def one_of(*choices: str, refused: Mapping[str, str] | None = None) -> Parser:
    def parse(value: Any) -> str:
        if not isinstance(value, str):
            raise wrong_value(f"one of {', '.join(choices)}", value)
        word = value.strip().lower()
        if refused and word in refused:
            raise ValueError(refused[word])
        for choice in choices:
            if word == choice.lower():
                return choice
        raise ValueError(f"cannot be {value!r:.60}. {suggest(word, choices)}")

    return parse


def as_flag(value: Any) -> bool:
    word = str(value).strip().lower() if isinstance(value, str | int) else None
    if word not in ("true", "false", "yes", "no", "on", "off", "1", "0"):
        raise wrong_value("true or false", value)
    return word in ("true", "yes", "on", "1")


def as_path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or "\0" in str(value):
        raise wrong_value("a path", value)
    try:
        return Path(value).expanduser().absolute()  # the program may change its directory later
    except RuntimeError:
        raise ValueError(f"starts with a home folder that is unknown: {value!s:.60}. Write the path in full.") from None


def as_texts(value: Any) -> tuple[str, ...]:
    if is_blank(value):
        return ()
    items = as_items(value)
    for item in items:
        if not isinstance(item, str) or not item.strip():
            raise wrong_value("a list of names in quotes", item)
    return tuple(item.strip() for item in items)


def is_whole(value: Any) -> bool:
    """Also 3.0, which is how some tools write 3."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return is_number and 0 <= value <= MAX_NUMBER and not value % 1


def as_numbers(value: Any) -> Numbers:
    if is_blank(value):
        return Numbers()
    if isinstance(value, range) and not value:
        raise ValueError("is an empty range. Give the numbers to record, or leave it out for all.")
    if isinstance(value, range) and value.step == 1:
        value = f"{value[0]}-{value[-1]}"
    expected = f'numbers from 0 to {MAX_NUMBER:,} or ranges such as "4-6"'
    ranges = []
    for item in as_items(value):
        if not isinstance(item, str) and not is_whole(item):
            raise wrong_value(expected, item)
        text = item if isinstance(item, str) else str(int(item))
        for part in as_items(text.split(",")):
            match = re.fullmatch(r"\s*([0-9]{1,13})\s*(?:-\s*([0-9]{1,13})\s*)?", part)
            if not match or int(match[2] or match[1]) > MAX_NUMBER:
                raise wrong_value(expected, item)
            low, high = int(match[1]), int(match[2] or match[1])
            if low > high:
                raise ValueError(f'has the range {low}-{high}, which runs backward. Write "{high}-{low}".')
            ranges.append((low, high))
    return Numbers(tuple(sorted(set(ranges))))


def whole_from(lowest: int) -> Parser:
    def parse(value: Any) -> int:
        number = int(value) if isinstance(value, str) and value.strip().isdecimal() else value
        if not is_whole(number) or number < lowest:
            raise wrong_value(f"a whole number from {lowest}", value)
        return int(number)

    return parse


def as_non_negative(value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and 0 <= float(value) < math.inf:
            return float(value)
    raise wrong_value("a number from 0", value)


def as_any(value: Any) -> Any:
    """For the options of users' own monitors and rules. YAML's scalars arrive as text."""
    with contextlib.suppress(ValueError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def as_block(value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise wrong_value("a block of keys and values", value)
    return dict(value)


def as_limit(value: Any) -> int:
    if not isinstance(value, int | str) or not re.fullmatch(r"-1|[1-9][0-9]{0,11}", str(value).strip()):
        raise wrong_value("a positive whole number, or -1 for no limit", value)
    return int(value)


def as_byte_count(value: Any) -> int:
    text = str(value).strip().lower() if isinstance(value, int | float | str) else ""
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?(?:e\+?[0-9]{1,2})?)\s*([kmgt]i?|)b?", text)
    if not match or (count := int(float(match[1]) * _BYTE_UNITS[match[2]])) < 1:
        raise wrong_value('a positive number of bytes, such as 500000000 or "500 MB"', value)
    return count
