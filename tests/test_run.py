"""Which files a run writes, and what it says when it cannot."""

import errno
import os
import resource

import h5py
import pytest
import torch

from probe import PrecisionDebugger, ProbeError, open_dump
from tests.support.forked import run_forked
from tests.support.step_files import read_whole


def train(folder, steps=1, first_step=0, calls=2, size=8, **settings):
    """Returns a number that depends on every call."""
    debugger, total = PrecisionDebugger(dump_path=folder, **settings), 0.0
    debugger.set_init_step(first_step)
    for step in range(steps):
        with debugger.record():
            for count in range(calls):
                total += float(torch.full((size,), float(step * calls + count)).sum())
    return total


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.mark.parametrize(("task", "compress"), [("statistics", False), ("tensor", False), ("tensor", True)])
@pytest.mark.parametrize("budget", [50_000, 300_000])
def test_files_stay_within_max_bytes(tmp_path, caplog, task, compress, budget):
    work = {"steps": 4, "calls": 150, "size": 200, "task": task, "compress": compress}
    assert train(tmp_path, max_bytes=budget, **work) == 200 * sum(range(600))
    assert budget * 0.4 < size_of(tmp_path) <= budget
    assert caplog.text.count("reached max_bytes") == 1
    assert len(read_whole(open_dump(tmp_path))) > 10


def test_a_large_budget_is_kept_too_and_an_ample_one_changes_nothing(tmp_path, caplog):
    train(tmp_path / "ample", calls=60, size=50_000, task="tensor", max_bytes="20 MB")
    assert not caplog.text and open_dump(tmp_path / "ample").complete
    train(tmp_path / "tight", calls=60, size=50_000, task="tensor", max_bytes="5 MB")
    assert 4_000_000 < size_of(tmp_path / "tight") <= 5_000_000
    assert open_dump(tmp_path / "tight").notes == ["step 0, rank 0: incomplete: recording reached max_bytes"]


def test_one_record_with_many_tensors_cannot_break_the_budget(tmp_path):
    with PrecisionDebugger(dump_path=tmp_path, max_bytes=60_000).record():
        torch.arange(2000.0).unbind()
    assert size_of(tmp_path) <= 60_000 and not open_dump(tmp_path).complete


def test_a_budget_too_small_for_any_record_leaves_a_file_that_says_so(tmp_path):
    train(tmp_path, steps=2, max_bytes=1)
    assert read_whole(open_dump(tmp_path)) == [["step 0, rank 0: incomplete: recording reached max_bytes"]]


@pytest.mark.parametrize(("task", "limit"), [("statistics", 100_000), ("tensor", 100_000), ("tensor", 5_000_000)])
def test_a_full_disk_ends_recording_and_keeps_what_fitted(tmp_path, task, limit):
    def program():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        print(train(tmp_path, steps=2, calls=400, size=limit // 1000, task=task))

    ending = run_forked(program)
    assert ending.status == 0 and float(ending.out) == pytest.approx(limit // 1000 * sum(range(800)))
    assert ending.err.count("\n") == 1 and "the program goes on" in ending.err and "disk space" in ending.err
    dump = open_dump(tmp_path)
    assert dump.steps == [0] and "disk was full" in dump.notes[0] and len(read_whole(dump)) > 100
    h5py.File(tmp_path / "step0/rank0.h5").close()


def test_a_disk_that_is_full_before_the_first_record(tmp_path):
    def program():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
        print(train(tmp_path, steps=2))

    ending = run_forked(program)
    assert (ending.status, ending.out, ending.err.count("\n")) == (0, "48.0\n", 1) and "disk space" in ending.err
    assert list(tmp_path.iterdir()) == []


def test_a_file_system_without_hard_links_or_preallocation(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EOPNOTSUPP, "not supported")

    monkeypatch.setattr(os, "link", unsupported)
    monkeypatch.setattr(os, "posix_fallocate", unsupported, raising=False)
    train(tmp_path)
    assert open_dump(tmp_path).complete and [file.name for file in (tmp_path / "step0").iterdir()] == ["rank0.h5"]


def test_the_first_start_refuses_to_overwrite(tmp_path):
    train(tmp_path, steps=3, step=2)
    before = (tmp_path / "step2/rank0.h5").read_bytes()
    with pytest.raises(ProbeError, match=r"step2.*overwrite"):
        PrecisionDebugger(dump_path=tmp_path, step=[2, 5]).start()
    assert (tmp_path / "step2/rank0.h5").read_bytes() == before
    PrecisionDebugger(dump_path=tmp_path, step=2).start(rank_id=1).step()  # another rank is welcome
    train(tmp_path, steps=3, step=2, calls=5, overwrite=True)
    assert sum(record.op == "Torch.full" for record in open_dump(tmp_path).records()) == 5


def test_a_later_clash_ends_recording_with_a_warning(tmp_path, caplog):
    train(tmp_path, first_step=1)
    before = (tmp_path / "step1/rank0.h5").read_bytes()
    assert train(tmp_path, steps=3) == 120
    assert "step1/rank0.h5 exists already; set overwrite" in caplog.text
    assert (tmp_path / "step1/rank0.h5").read_bytes() == before and open_dump(tmp_path).steps == [0, 1]


def test_a_file_that_appears_after_start_is_not_replaced(tmp_path, caplog):
    with PrecisionDebugger(dump_path=tmp_path).record():
        (tmp_path / "step0").mkdir()
        (tmp_path / "step0/rank0.h5").write_text("another process's")
        torch.ones(1)
    assert (tmp_path / "step0/rank0.h5").read_text() == "another process's" and "exists already" in caplog.text


def test_a_resumed_run_is_welcome_and_readers_are_told(tmp_path, caplog):
    train(tmp_path, steps=2)
    assert open_dump(tmp_path).notes == []
    train(tmp_path, steps=2, first_step=2)
    assert not caplog.text
    dump = open_dump(tmp_path)
    assert dump.steps == [0, 1, 2, 3] and dump.complete
    assert "several runs (2 for rank 0: step 0-1; step 2-3)" in dump.notes[0] and "several runs" in caplog.text


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"steps": 0}, "start() was never called"),
        ({"rank": 3}, "rank is 3, but this is rank 0 of 1"),
        ({"step": "5-6", "steps": 2}, "step is 5-6, but the run ended at step 1"),
        ({"scope": ["Torch.sin.0.forward"]}, "no record is named Torch.sin.0.forward"),
        ({"list": ["conv"]}, "no record's name contains 'conv'"),
        ({"level": "debug"}, "save() was never called"),
        ({"level": "L0"}, "nothing that level L0 records"),
        ({"dump_enable": False}, "dump_enable is false"),
        ({}, None),
    ],
)
def test_a_run_that_recorded_nothing_says_why_at_exit(tmp_path, settings, reason):
    def program():
        train(tmp_path, **settings)

    said = run_forked(program).err
    assert (said.count("nothing was recorded") == 1 and reason in said) if reason else not said


def test_overwrite_replaces_only_the_steps_that_get_a_record(tmp_path):
    def run(steps):
        debugger = PrecisionDebugger(dump_path=tmp_path, overwrite=True)
        for step in range(5):
            with debugger.record():
                if step in steps:
                    torch.full((1,), len(steps)).neg()

    run(range(5))
    run([0, 2])
    kept = [r.inputs["0"].max for r in open_dump(tmp_path).records() if r.op == "Tensor.neg"]
    assert kept == [2, 5, 2, 5, 5]
    assert sorted(path.name for path in tmp_path.glob("*/*")) == ["rank0.h5"] * 5
