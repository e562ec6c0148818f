"""The ranks of a job that its dumps lack. No file shows them, but every file says how many there were."""

import collections
import re
from collections.abc import Iterator
from typing import NamedTuple

from probe.store.dump import Dump, as_ranges


class Absence(NamedTuple):
    message: str
    is_doubt: bool  # the files should be there; otherwise the user chose to do without them


def absences(**dumps: Dump) -> Iterator[Absence]:
    """What all these dumps lack. What only some of them lack shows when they are paired."""
    lacking = [_lacking(dump) for dump in dumps.values()]
    steps_by_ranks: dict[tuple[bool, tuple[int, ...]], list[int]] = collections.defaultdict(list)
    for step, ranks in lacking[0].items():
        everywhere = ranks.intersection(*(other.get(step, ranks) for other in lacking[1:]))
        lost = everywhere & set().union(*(_wanted(dump, everywhere) for dump in dumps.values()))
        for is_doubt, absent in ((True, lost), (False, everywhere - lost)):
            if absent:
                steps_by_ranks[is_doubt, tuple(sorted(absent))].append(step)
    names = " and ".join(f"the {name}" for name in dumps)
    for (is_doubt, numbers), steps in steps_by_ranks.items():
        what = f"rank {as_ranges(numbers)} of step {as_ranges(steps)}"
        if is_doubt:
            yield Absence(f"{what} is missing from {names}", True)
        else:
            yield Absence(f"{what} was left out of {names}, so the verdict does not speak for it", False)


def _lacking(dump: Dump) -> dict[int, set[int]]:
    present: dict[int, set[int]] = collections.defaultdict(set)
    sizes: dict[int, int] = collections.defaultdict(int)
    for (step, rank), reader in dump._readers.items():
        present[step].add(rank)
        sizes[step] = max(sizes[step], reader.header.get("world_size", 1))
    return {step: set(range(size)) - present[step] if size > 1 else set() for step, size in sizes.items()}


def _wanted(dump: Dump, ranks: set[int]) -> set[int]:
    """Those that the run was told to record, unless the user has picked out one file."""
    if dump.path.is_file():
        return set()
    chosen = str(next(iter(dump._readers.values())).header.get("config", {}).get("rank"))  # "all", or "0, 4-6"
    spans = [range(int(low), int(high or low) + 1) for low, high in re.findall(r"(\d+)(?:-(\d+))?", chosen)]
    return {rank for rank in ranks if not spans or any(rank in span for span in spans)}
