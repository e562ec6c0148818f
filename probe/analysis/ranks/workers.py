"""One map over ranks: in this process, in several local ones, or over the workers that torchrun started.

Only the first process runs a command. The others are handed a function and its items, and hand back its results, so
all three must be picklable, and should be small. Results come in order, and only a few are in flight at a time.
"""

import collections
import contextlib
import datetime
import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from probe.errors import ProbeError
from probe.progress import track

_Item = TypeVar("_Item")
_Outcome = TypeVar("_Outcome")

_IN_FLIGHT = 4  # items for each process: enough to keep it busy while a slower one holds up the order
_MEETING = datetime.timedelta(minutes=10)
_LONGEST_ITEM = datetime.timedelta(days=7)  # torchrun, not a timeout, ends the job when a worker dies


class Workers:
    """A context manager. Processes start when there is first more than one item, and serve every `map`."""

    def __init__(self, jobs: int = 1) -> None:
        if type(jobs) is not int or jobs < 0:
            raise ProbeError(f"jobs is {jobs!r}. Give a number of processes, or 0 for one on each core.")
        self._jobs = jobs or _cores()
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
            threads = max(_cores() // self._jobs, 1)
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
    """Rank 0 deals out a round of items at a time, works on its own share, and gathers the rest."""

    def __init__(self, jobs: int) -> None:
        super().__init__(jobs)
        import torch.distributed

        self._torch = torch.distributed
        try:
            self._torch.init_process_group("gloo", timeout=_MEETING)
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


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _share_cores(threads: int) -> None:
    """Before a replay imports torch, which would take every core in every process."""
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
