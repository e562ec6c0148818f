"""Looks ops and kernels up in support_ops/replay.yaml."""

import fnmatch
import functools
from collections.abc import Iterable, Mapping
from typing import Any

from probe import op_facts

NOT_KEPT = "its tensors were not kept"
COLLECTIVE = "it is a collective"
RANDOM = "it draws random numbers"
UNINITIALISED = "it returns uninitialised memory"
NOTHING_TO_RECOMPUTE = (COLLECTIVE, RANDOM, UNINITIALISED)  # their results do not follow from their inputs


def section(name: str) -> Any:
    return op_facts.table("replay")[name]


def is_among(op: str, patterns: Iterable[str]) -> bool:
    name = op_facts.base_name(op)
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def entry(op: str, entries: Mapping[str, Any]) -> Any:
    return next((value for pattern, value in entries.items() if is_among(op, [pattern])), None)


@functools.cache
def refusal(op: str) -> str | None:
    """Why an op is never called, whatever its arguments."""
    traits = op_facts.traits(op)
    if "collective" in traits:
        return COLLECTIVE
    if op not in op_facts.listed_ops():
        return "it is unknown: not on the shipped lists of ops"
    if "random" in traits:
        return RANDOM
    if "uninitialised" in traits:
        return UNINITIALISED
    return next((f"it {reason}" for reason, patterns in section("refused").items() if is_among(op, patterns)), None)


@functools.cache
def only_moves_data(op: str) -> bool:
    return bool(op_facts.traits(op) & {"view", "index", "cast"})
