"""Runs an analysis over the files of a dump: in this process, in several local ones, or under torchrun.

Only the first process runs a command. The others are handed a function and its items, and hand back its results, so
all three must be picklable, and should be small. Results come in order, and only a few are in flight at a time.
"""

import collections
import contextlib
import datetime
import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple, TypeVar

from probe.analysis.result import Findings, Result
from probe.errors import ProbeError, as_ranges
from probe.progress import track
from probe.store.dump import Dump

_Item = TypeVar("_Item")
_Outcome = TypeVar("_Outcome")

_IN_FLIGHT = 4  # items for each process: enough to keep it busy while a slower one holds up the order
_RENDEZVOUS = datetime.timedelta(minutes=10)
_LONGEST_ITEM = datetime.timedelta(days=7)  # torchrun, not a timeout, ends the job when a worker dies


class Workers:
    """A pool of local processes, as a context manager. They start with the first `map` of more than one item."""

    def __init__(self, jobs: int = 1) -> None:
        if type(jobs) is not int or jobs < 0:
            raise ProbeError(f"jobs is {jobs!r}. Give a number of processes, or 0 for one on each core.")
        self._jobs = jobs or cores()
        self._pool: ProcessPoolExecutor | None = None

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
            self._pool = None

    def map(self, work: Callable[[_Item], _Outcome], items: Sequence[_Item], label: str) -> Iterator[_Outcome]:
        """`label` heads the line of progress, as in "Comparing 3/256 ranks"."""
        return track(self._outcomes(work, items), label, "ranks", len(items))

    def _outcomes(self, work: Callable[[_Item], _Outcome], items: Sequence[_Item]) -> Iterator[_Outcome]:
        if self._jobs == 1 or len(items) < 2:
            yield from map(work, items)
            return
        if self._pool is None:  # not forked: the parent may hold a device, or threads and their locks
            threads = max(cores() // self._jobs, 1)
            self._pool = ProcessPoolExecutor(self._jobs, multiprocessing.get_context("spawn"), _share_cores, (threads,))
        pending: collections.deque[Future[_Outcome]] = collections.deque()
        try:
            for item in items:
                pending.append(self._pool.submit(work, item))
                if len(pending) >= _IN_FLIGHT * self._jobs:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        except BrokenProcessPool as error:
            raise ProbeError(
                "A worker process died. If memory ran out, give fewer jobs. "
                'A script that passes `jobs` must make the call under `if __name__ == "__main__":`.'
            ) from error


def run_command(command: Callable[[Workers], int], jobs: int) -> int:
    """The exit status of a command. Under torchrun rank 0 alone runs it, and the other ranks work for it in silence."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or int(os.environ.get("WORLD_SIZE", "1")) < 2:
        with Workers(jobs) as workers:
            return command(workers)
    cluster = _Cluster(jobs)
    with cluster:
        return command(cluster) if cluster.rank == 0 else cluster.serve()


class _Cluster(Workers):
    """The processes that torchrun started. Rank 0 deals out the items in rounds, does its share, and gathers all."""

    def __init__(self, jobs: int) -> None:
        super().__init__(jobs)
        import torch.distributed

        self._torch = torch.distributed
        try:
            self._torch.init_process_group("gloo", timeout=_RENDEZVOUS)
            self._group = self._torch.new_group(timeout=_LONGEST_ITEM)
        except (RuntimeError, ValueError) as error:
            raise ProbeError(
                f"The workers of torchrun could not meet ({str(error).splitlines()[0]:.200}). Run the same command on "
                "every rank or, to work alone inside a training job, unset TORCHELASTIC_RUN_ID."
            ) from error
        self.rank, self._size = self._torch.get_rank(), self._torch.get_world_size()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        if self.rank == 0:
            with contextlib.suppress(RuntimeError):  # a worker that died has dismissed itself
                self._deal([None] * self._size)
        self._torch.destroy_process_group()

    def serve(self) -> int:
        while (share := self._deal(None)) is not None:
            self._gather(share)
        return 0

    def _outcomes(self, work: Callable[[_Item], _Outcome], items: Sequence[_Item]) -> Iterator[_Outcome]:
        length = _IN_FLIGHT * self._jobs * self._size
        for start in range(0, len(items), length):
            dealt = items[start : start + length]
            shares = self._gather(self._deal([(work, dealt[rank :: self._size]) for rank in range(self._size)]))
            for failure in (share for share in shares if isinstance(share, ProbeError)):
                raise failure
            yield from itertools.islice(itertools.chain(*itertools.zip_longest(*shares)), len(dealt))

    def _deal(self, shares: list[Any] | None) -> Any:
        mine: list[Any] = [None]
        self._torch.scatter_object_list(mine, shares, src=0, group=self._group)
        return mine[0]

    def _gather(self, share: tuple[Callable[[Any], Any], Sequence[Any]]) -> list[Any]:
        outcomes: list[Any] | ProbeError
        try:
            outcomes = list(super()._outcomes(*share))
        except ProbeError as error:  # for rank 0 to report, once
            outcomes = error
        shares: list[Any] = [None] * self._size
        self._torch.gather_object(outcomes, shares if self.rank == 0 else None, dst=0, group=self._group)
        return shares


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _share_cores(threads: int) -> None:
    """Before a replay imports torch, which would take every core in every process."""
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))


class MissingRanks(NamedTuple):
    """The ranks of a job that have no file. Every file says how many ranks there were."""

    notes: list[str]  # on all of them
    doubts: list[str]  # on those that should be there. The user chose to do without the others.


def run_analysis(
    analyse: Callable[[Workers, MissingRanks], Findings], dumps: Mapping[str, Dump], jobs: int | Workers
) -> Result:
    """The driver of all three commands. `dumps` are those that should hold every rank, each under its role."""
    missing = _missing_ranks(dumps)
    with contextlib.nullcontext(jobs) if isinstance(jobs, Workers) else Workers(jobs) as workers:
        return analyse(workers, missing).as_result()


def _missing_ranks(dumps: Mapping[str, Dump]) -> MissingRanks:
    """What all these dumps lack. What only some of them lack shows when they are paired."""
    missing = MissingRanks([], [])
    if not dumps:
        return missing
    first, *others = map(_lacking, dumps.values())
    steps_by_ranks: dict[tuple[bool, tuple[int, ...]], list[int]] = collections.defaultdict(list)
    for step, ranks in first.items():
        everywhere = ranks.intersection(*(other.get(step, ranks) for other in others))
        lost = set[int]().union(*(_wanted(dump, everywhere) for dump in dumps.values()))
        for is_lost, absent in ((True, lost), (False, everywhere - lost)):
            if absent:
                steps_by_ranks[is_lost, tuple(sorted(absent))].append(step)
    names = " and ".join(f"the {name}" for name in dumps)
    for (is_lost, numbers), steps in steps_by_ranks.items():
        what = f"rank {as_ranges(numbers)} of step {as_ranges(steps)}"
        if is_lost:
            missing.notes.append(f"{what} is missing from {names}")
            missing.doubts.append(missing.notes[-1])
        else:
            missing.notes.append(f"{what} was left out of {names}, so the verdict does not speak for it")
    return missing


def _lacking(dump: Dump) -> dict[int, set[int]]:
    """For each step, the ranks without a file."""
    present: dict[int, set[int]] = collections.defaultdict(set)
    sizes: dict[int, int] = collections.defaultdict(int)
    for file in dump.files():
        present[file.step].add(file.rank)
        sizes[file.step] = max(sizes[file.step], file.header.world_size)
    return {step: set(range(size)) - present[step] if size > 1 else set() for step, size in sizes.items()}


def _wanted(dump: Dump, ranks: set[int]) -> set[int]:
    """Those of these ranks that the run was told to record, unless the user has picked out one file."""
    return set() if dump.path.is_file() else dump.files()[0].header.chosen_ranks(ranks)
