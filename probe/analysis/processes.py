"""Runs a command over every process of a job. Each has a dump of its own, and their results become one."""

import dataclasses
from collections.abc import Callable, Sequence

from probe.analysis import wording
from probe.analysis.result import Cause, Coverage, Result, Verdict
from probe.store.dump import Dump

_GRAVEST_FIRST: tuple[Verdict, ...] = ("diverged", "inconclusive", "agrees", "identical")
_INHERITED = (Cause.INPUT_DATA, Cause.WEIGHTS)  # a process may have been handed these by another


def for_each_process(dump: Dump, analyse: Callable[[Dump], Result], chosen: Callable[[Dump], object] = bool) -> Result:
    """Of the processes that are `chosen`, or if none is, of the first."""
    if not dump.others:
        return analyse(dump)
    parts = [part for part in _parts(dump) if chosen(part)] or [dump]
    return _merged([(part, analyse(part)) for part in parts], _left_over(dump))


def for_each_pair(
    target: Dump, golden: Dump, compare: Callable[[Dump, Dump], Result], chosen: Callable[[Dump], object] = bool
) -> Result:
    """Of the target's processes that are `chosen`. A process that only one run has rules out "agrees"."""
    if not target.others and not golden.others:
        return compare(target, golden)
    pairs, doubts = pair_processes(target, golden), _left_over(target) + _left_over(golden)
    for side, (run, dump) in enumerate((("target", target), ("golden", golden))):
        if alone := [part.process for part in _parts(dump) if all(part is not pair[side] for pair in pairs)]:
            doubts.append(f"only the {run} has the process {wording.listed(alone, most=3)}, which was not compared")
    pairs = [pair for pair in pairs if chosen(pair[0])] or pairs[:1]
    return _merged([(ours, compare(ours, theirs)) for ours, theirs in pairs], doubts)


def pair_processes(target: Dump, golden: Dump) -> list[tuple[Dump, Dump]]:
    """By name. Those that are left pair in order, if both runs have as many. There is always one pair."""
    ours, theirs = _parts(target), _parts(golden)
    pairs = []

    def pair(one: Dump, other: Dump) -> None:
        pairs.append((one, other))
        ours.remove(one)
        theirs.remove(other)

    if _is_group(target) != _is_group(golden):  # several ranks against one process
        pair(target, golden)
    for one in list(ours):
        if same := [other for other in theirs if (_origin(other), _is_group(other)) == (_origin(one), _is_group(one))]:
            pair(one, same[0])
    for is_group in (True, False):
        left = [[part for part in parts if _is_group(part) == is_group] for parts in (ours, theirs)]
        if len(left[0]) == len(left[1]):
            for one, other in zip(*left, strict=True):
                pair(one, other)
    return sorted(pairs, key=lambda both: _parts(target).index(both[0])) or [(target, golden)]


def _parts(dump: Dump) -> list[Dump]:
    return [dump, *dump.others.values()]


def _is_group(part: Dump) -> bool:
    return part.world_size > 1


def _origin(part: Dump) -> str:
    return part.files(rank=part.ranks[0])[0].header.origin


def _left_over(dump: Dump) -> list[str]:
    """`--overwrite` replaces only the files that the new job writes."""
    jobs = {file.header.job for file in dump.files()}
    stale = [name for name, part in dump.others.items() if not {f.header.job for f in part.files()} <= {None, *jobs}]
    return [f"in {dump.path}, the process {wording.listed(stale, most=3)} is left from another job"] if stale else []


def _merged(results: Sequence[tuple[Dump, Result]], doubts: list[str]) -> Result:
    """The gravest result leads, and gives the details and the grades."""

    def gravity(entry: tuple[Dump, Result]) -> tuple[int, bool]:
        result = entry[1]
        return _GRAVEST_FIRST.index(result.verdict), any(suspect.cause in _INHERITED for suspect in result.suspects[:1])

    named = [(part.process, result) for part, result in sorted(results, key=gravity)]
    name, first = named[0]
    verdict, summary = first.verdict, f"{first.summary} That is the process {name}."
    for outcome in _GRAVEST_FIRST:
        if others := [other for other, result in named[1:] if result.verdict == outcome]:
            summary += f" {wording.listed(others, most=3)}: {outcome}."
    if doubts and verdict in ("agrees", "identical"):
        verdict, summary = "inconclusive", f"{doubts[0][0].upper()}{doubts[0][1:]}."
    notes = list(doubts)
    notes += [f"{process}: {note}" for process, result in named for note in result.notes]
    if first.graded_files and len(named) > 1:
        notes.append(f"the page and the table show the records of {name}; for another process, give its folder")
    counts = (dataclasses.astuple(result.coverage) for _, result in named)
    return dataclasses.replace(
        first,
        verdict=verdict,
        summary=summary,
        suspects=[dataclasses.replace(s, process=process) for process, result in named for s in result.suspects],
        coverage=Coverage(*map(sum, zip(*counts, strict=True))),
        notes=notes,
        details={**first.details, "processes": {process: result.verdict for process, result in named}},
    )
