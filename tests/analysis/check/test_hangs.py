"""Jobs that hang or abort, explained from the files that they leave."""

import contextlib
import datetime
import faulthandler
import json
import os
import time

import pytest
import torch
import torch.distributed as dist

from probe import PrecisionDebugger, ProbeError, open_dump
from probe.analysis.check import check_dump
from probe.cli import main
from tests.support import ranks
from tests.support.forked import Child, msprobe

SCRIPT = """
import pathlib, sys, time
import torch, torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(2):
    loss = model(torch.randn(2, 4) + rank).square().mean()
    loss.backward()
    if sys.argv[1:] == ["skip"] and (step, rank) == (1, 1):
        pathlib.Path("skipped").touch()
        time.sleep(600)
    dist.all_reduce(loss.detach())
    optimizer.step()
dist.destroy_process_group()
"""


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_entered(folder, rank, count, step=0):
    with contextlib.suppress(ProbeError):
        return sum(r.op.startswith("Distributed.") for r in open_dump(folder).records(step, rank)) >= count
    return False


@pytest.mark.slow
def test_an_unedited_program_under_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    ending = ranks.torchrun(2, "-m", "probe", "dump", "train.py", cwd=tmp_path)
    assert ending.returncode == 0, ending.stderr
    dump = open_dump(tmp_path / "dump")
    assert (dump.steps, dump.ranks, dump.notes) == ([0, 1], [0, 1], [])
    checked = msprobe("check", "dump", "--json", cwd=tmp_path)
    assert checked.status == 0 and json.loads(checked.out)["across_ranks"]["replicas"] == 2


def test_a_rank_that_skips_a_collective_is_named_after_kill_9(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    port = str(ranks.free_port())

    def live(rank):
        launcher = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "RANK": str(rank), "WORLD_SIZE": "2"}
        os.environ.update(ranks.environment() | launcher)
        return main(["dump", "train.py", "skip"])

    children = [Child(lambda _, rank=rank: live(rank), tmp_path) for rank in range(2)]
    try:
        wait_until(lambda: (tmp_path / "skipped").exists() and waits_for_the_loss(tmp_path / "dump"))
    finally:
        for child in children:
            child.kill()
    checked = msprobe("check", "dump", "--json", cwd=tmp_path)
    [suspect] = json.loads(checked.out)["suspects"]
    assert checked.status == 1 and (suspect["op"], suspect["step"], suspect["rank"]) == ("Distributed.all_reduce", 1, 1)
    assert "loss.detach()" in suspect["code"] and "rank 1 never entered" in suspect["reason"]


def waits_for_the_loss(folder):
    with contextlib.suppress(ProbeError):
        return any(
            r.op == "Distributed.all_reduce" and r.inputs["0"].shape == () for r in open_dump(folder).records(1, 0)
        )
    return False


def run_until_stuck(folder, program, entries):
    """`entries` says how many collectives each rank gets into. Gloo may abort a rank, or leave it waiting."""

    def live(rank):
        faulthandler.disable()
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store, patience = dist.FileStore(str(folder / "store"), len(entries)), datetime.timedelta(seconds=100)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=len(entries), timeout=patience)
        PrecisionDebugger(dump_path=folder / "dump").start()
        with contextlib.suppress(RuntimeError):
            program(rank)
        time.sleep(100)

    children = [Child(lambda _, rank=rank: live(rank), folder) for rank in range(len(entries))]
    try:
        wait_until(lambda: all(has_entered(folder / "dump", *entry) for entry in enumerate(entries)))
    finally:
        for child in children:
            child.kill()
    return check_dump(folder / "dump")


def another_shape(rank):
    dist.barrier()
    dist.all_reduce(torch.ones(9 if rank == 1 else 6))


def straight_to_the_barrier(rank):
    dist.barrier()
    if rank != 0:
        dist.all_reduce(torch.ones(6))
    dist.barrier()


def a_chain_of_waits(rank):
    dist.barrier()
    if rank < 2:
        dist.recv(torch.ones(2), rank + 1)


def a_batch_for_a_late_rank(rank):
    dist.barrier()
    if rank == 0:
        dist.isend(torch.ones(2), 1).wait()
    if rank == 1:
        batch = [dist.P2POp(dist.isend, torch.ones(2), 2), dist.P2POp(dist.irecv, torch.ones(2), 0)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()


def other_splits(rank):
    dist.barrier()
    dist.all_to_all_single(torch.ones(4), torch.ones(4), [2, 2] if rank else [1, 3], [2, 2] if rank else [1, 3])


@pytest.mark.parametrize(
    ("program", "entries", "op", "rank", "reason"),
    [
        (another_shape, [2, 2, 2], "all_reduce", 1, "as all_reduce(float32[9], sum), and rank 0, 2 as"),
        (straight_to_the_barrier, [2, 2], "all_reduce", 0, "rank 0 skipped this collective"),
        (a_chain_of_waits, [2, 2, 1], "recv", 2, "rank 2 never entered"),
        (a_batch_for_a_late_rank, [2, 3, 1], "isend", 2, "rank 2 never entered"),
        (other_splits, [2, 2], "all_to_all_single", 1, "expects 2 elements from rank 0, which sends it 3"),
    ],
    ids=["another shape", "straight to the barrier", "a chain of waits", "a batch", "other splits"],
)
def test_why_a_job_is_stuck(tmp_path, program, entries, op, rank, reason):
    [suspect] = run_until_stuck(tmp_path, program, entries).suspects
    assert (suspect.op, suspect.rank) == (f"Distributed.{op}", rank) and reason in suspect.reason


def test_a_healthy_job_that_was_killed_is_incomplete_but_not_blamed(tmp_path):
    result = run_until_stuck(tmp_path, lambda _: (dist.all_reduce(torch.ones(6)), dist.barrier()), [2, 2])
    assert result.verdict == "inconclusive" and any("rank 0-1: incomplete" in note for note in result.notes)


def test_a_batch_that_every_rank_entered_is_not_blamed(tmp_path):
    def ring(rank):
        ends = [(dist.isend, (rank + 1) % 3), (dist.irecv, (rank - 1) % 3)]
        for work in dist.batch_isend_irecv([dist.P2POp(op, torch.ones(2), peer) for op, peer in ends]):
            work.wait()

    assert run_until_stuck(tmp_path, ring, [2, 2, 2]).verdict == "inconclusive"
