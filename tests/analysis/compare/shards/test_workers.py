"""Many ranks, spread over local processes or torchrun's workers, give the verdict that one process gives."""

import gc
import json
import os
import tracemalloc

import pytest

from benchmarks.ranks.generated import FAULT, record_templates, write_jobs
from probe import ProbeError, compare_dumps
from probe.analysis.compare import compare_file
from probe.cli import main
from tests.analysis.compare.shards.jobs import blamed
from tests.support.ranks import fork_ranks, torchrun


def as_torchruns_workers(*words):
    def work():
        os.environ["TORCHELASTIC_RUN_ID"] = "test"
        return main([str(word) for word in words])

    return fork_ranks(2, work, None)


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        return record_templates(tmp_path_factory.mktemp("templates"))


@pytest.fixture(scope="module")
def job(templates, tmp_path_factory):
    """More ranks than one round of two workers takes."""
    write_jobs(templates, folder := tmp_path_factory.mktemp("job"), 11)
    return folder / "target", folder / "golden"


def test_local_processes(job):
    alone = compare_dumps(*job)
    assert blamed(alone) == [(FAULT, 7)]
    assert compare_dumps(*job, jobs=2) == alone


def test_local_processes_assemble_shards(dump, single):
    runs = dump("dtensor", "gelu") / "step0", single()
    assert compare_dumps(*runs, jobs=2, replay=False) == compare_dumps(*runs, replay=False)


@pytest.mark.slow
def test_torchrun_prints_and_writes_one_result(job, tmp_path, capsys):
    ending = torchrun(2, "-m", "probe", "compare", *job, "--json", "-o", tmp_path)
    assert main(["compare", *map(str, job), "--json"]) == ending.returncode == 1
    assert json.loads(ending.stdout) == json.loads(capsys.readouterr().out)
    assert json.loads((tmp_path / "result.json").read_text()) == json.loads(ending.stdout)


def test_torchrun_reports_a_workers_error_once(templates, tmp_path):
    write_jobs(templates, tmp_path, 2)
    file = tmp_path / "target/step0/rank1.h5"
    file.write_bytes(file.read_bytes().replace(b"Functional.gelu", b"Functional.GELU"))
    first, second = as_torchruns_workers("compare", tmp_path / "target", tmp_path / "golden")
    assert (first.status, first.out, second.out) == (2, "", "") and "rank1.h5 is damaged" in first.err
    assert "msprobe: error:" not in second.err


@pytest.mark.parametrize("command", ["check", "overflow_check"])
def test_torchruns_workers_share_one_dump(dump, command, capsys):
    folder = dump("by_hand", "down")
    first, second = as_torchruns_workers(command, folder, "--json")
    assert main([command, str(folder), "--json"]) == first.status == (command == "check"), first.err
    assert json.loads(first.out) == json.loads(capsys.readouterr().out) and (second.status, second.out) == (0, "")


def test_a_rank_leaves_far_less_in_memory_than_its_file_holds(templates, tmp_path, monkeypatch, request):
    def from_a_clean_heap(task):
        gc.collect()  # it also empties Python's lists of freed tuples, which tracemalloc counts as memory in use
        return compare_file(task)

    monkeypatch.setattr("probe.analysis.compare.compare_file", from_a_clean_heap)
    gc.freeze()  # which makes those collections quick
    request.addfinalizer(gc.unfreeze)
    peaks = []
    for size in (2, 2, 8):  # the first warms the caches
        write_jobs(templates, folder := tmp_path / str(len(peaks)), size)
        tracemalloc.start()
        compare_dumps(folder / "target", folder / "golden")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (peaks[2] - peaks[1]) / 6 < (folder / "target/step0/rank0.h5").stat().st_size / 4


@pytest.mark.parametrize("jobs", [-1, 1.5, "2"])
def test_a_bad_number_of_jobs_is_refused(job, jobs):
    with pytest.raises(ProbeError, match="Give a number of processes"):
        compare_dumps(*job, jobs=jobs)
