"""Collectives inside a coalescing manager, whose results are ready only when the whole batch is."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist

from probe import PrecisionDebugger, open_dump
from probe.analysis.check import check_dump
from probe.records import tensors_of
from tests.ranks.programs import ALL, SIZE, TOTAL, own
from tests.support import coalescing
from tests.support.observing import listen_to_collectives
from tests.support.ranks import launch

CPU = torch.device("cpu")
WAYS = list(itertools.product([CPU, None], [True, False]))  # the manager's device, and whether it is asynchronous


def batches(device, is_async, folder):
    coalescing.install()
    rank, before = dist.get_rank(), dict(vars(dist.ProcessGroup))
    with PrecisionDebugger(dump_path=folder, task="tensor").record():
        for call in (
            lambda sign: dist.all_reduce(sign * own(rank)),
            lambda sign: dist.all_gather_into_tensor(torch.zeros(6 * SIZE), sign * own(rank)),
            lambda sign: dist.reduce_scatter_tensor(torch.zeros(2), sign * own(rank)),
        ):
            with dist._coalescing_manager(device=device, async_ops=is_async) as manager:
                call(1), call(-1)
            manager.wait()
    return dict(vars(dist.ProcessGroup)) == before


def listener_leaves_inside_a_batch(folder):
    coalescing.install()
    rank, heard, before = dist.get_rank(), [], dict(vars(dist.ProcessGroup))
    stop = listen_to_collectives(
        lambda call: lambda problem: heard.append((problem, [t.tolist() for t in call.received]))
    )
    with dist._coalescing_manager(device=CPU, async_ops=True) as manager:
        dist.isend(own(rank), (rank + 1) % SIZE)
        dist.irecv(torch.zeros(6), (rank - 1) % SIZE)
        stop()
    early = list(heard)
    manager.wait()
    return early, heard, dict(vars(dist.ProcessGroup)) == before


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    scenarios = {str(way): functools.partial(batches, *way) for way in WAYS}
    return launch(tmp_path_factory, SIZE, scenarios | {"leaves": listener_leaves_inside_a_batch}, forked=True)


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_each_batch_has_its_result(runs, way):
    run = runs[str(way)]
    dump = open_dump(run.folder)
    records = [record for record in dump.records(step=0, rank=1) if record.op.startswith("Distributed.")]
    results = [[info.load().tolist() for _, info in tensors_of(record.outputs)] for record in records]
    assert results == [[x.tolist(), (-x).tolist()] for x in (TOTAL, ALL, TOTAL.chunk(SIZE)[1])]
    assert dump.notes == [] and check_dump(run.folder).verdict == "agrees"
    assert run.results == [True] * SIZE, "torch is as it was"


def test_a_batch_is_followed_to_its_end_after_the_listener_has_left(runs):
    assert runs["leaves"].results[1] == ([], [(None, []), (None, [own(0).tolist()])], True)
