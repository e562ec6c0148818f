"""Finds the records that a user means by a pattern."""

import fnmatch
import re
from collections.abc import Iterator

from probe import op_facts
from probe.errors import ProbeError, suggest
from probe.store.dump import Dump, as_ranges
from probe.store.trace import Trace


def chosen_traces(dump: Dump, step: int | None, rank: int | None) -> Iterator[Trace]:
    """Refuses a step or a rank that the dump lacks."""
    for noun, wanted, present in (("step", step, dump.steps), ("rank", rank, dump.ranks)):
        if wanted is not None and wanted not in present:
            raise ProbeError(f"{dump.path} has no {noun} {wanted}. It has {noun} {as_ranges(present)}.")
    if step is not None and rank is not None and (step, rank) not in dump._readers:
        raise ProbeError(f"{dump.path} has no step {step} for rank {rank}. Leave out --step or --rank.")
    return dump._traces(step, rank)


def find(dump: Dump, pattern: str, step: int | None = None, rank: int | None = None) -> Iterator[tuple[Trace, int]]:
    """Each matching record's trace and row. Refuses a pattern that matches nothing.

    A record's whole name means that record. Any other text matches the names that contain it, and all that ran in
    the module of that path. With `*`, `?` or `[`, it must cover the whole name.
    """
    trace, found = None, False
    for trace in chosen_traces(dump, step, rank):
        for row in _matching_rows(trace, pattern) or _matching_rows(trace, pattern, respelt=True):
            found = True
            yield trace, row
    if not found:
        names = [trace.name(row) for row in range(min(len(trace), 20_000))] if trace else []
        hint = suggest(pattern, names)
        remedy = hint if hint.startswith("Did") else "`msprobe show DUMP '*'` lists them all."
        raise ProbeError(f"No record of {dump.path} matches {pattern!r}. {remedy}")


def _matching_rows(trace: Trace, pattern: str, *, respelt: bool = False) -> list[int]:
    names = [trace.name(row) for row in range(len(trace))]
    if respelt:  # either may say `Tensor.__add__` for `Tensor.add`
        pattern, *names = map(op_facts.respell_operators, (pattern, *names))
    if pattern in names:
        return [row for row, name in enumerate(names) if name == pattern]
    if any(wildcard in pattern for wildcard in "*?["):
        matches = re.compile(fnmatch.translate(pattern)).match
        return [row for row, name in enumerate(names) if matches(name)]
    modules = trace.records["module"].tolist()
    inside = {module for module in set(modules) if f"{trace.string(module)}.".startswith(f"{pattern}.")}
    return [row for row, name in enumerate(names) if pattern in name or modules[row] in inside]
