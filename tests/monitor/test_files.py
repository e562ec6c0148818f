"""Which steps are written, in what layout, and what a kill or a second run does to the files."""

import itertools
import json
import re
import resource
import shutil
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from torch import nn

from probe import ProbeError
from probe.monitor import TrainerMonitorV2
from probe.monitor.outputs import hdf5_file
from tests.monitor.models import mlp, run, train
from tests.monitor.outputs import ALERT, ALL, OPS, anomalies, monitor, rows, steps
from tests.support.forked import Child, run_forked

HERE = Path(__file__).parent
FORMATS = ["csv", "hdf5", "tensorboard"]


def hdf5_rows(path):
    with h5py.File(path, "r", swmr=True, locking=False) as file:
        state = file["state"][0]
        metrics = [json.loads(line) for line in file["metrics"][: state["metrics"]].tobytes().splitlines()]
        table = file["rows"][: state["rows"]]
    return [metrics[row["metric"]] | {name: row[name] for name in ("step", *OPS)} for row in table]


def norms(folder, kind):
    """The steps and norms of `0.weight` after its update."""
    if kind == "csv":
        found = rows(folder, "param", module_name="0.weight", scope="param_updated")
    elif kind == "hdf5":
        found = hdf5_rows(folder / "rank_0/monitor.h5")
        found = [row for row in found if (row["name"], row["scope"]) == ("0.weight", "param_updated")]
    else:
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        events = EventAccumulator(str(folder / "rank_0"), {"scalars": 0}).Reload()
        found = [{"step": e.step, "norm": e.value} for e in events.Scalars("param/0.weight/param_updated/norm")]
    return [(int(row["step"]), pytest.approx(float(row["norm"]), rel=1e-6)) for row in found]


def test_the_layout_is_mindstudios(tmp_path):
    model = nn.Sequential()
    model.add_module("module", mlp())  # as under DDP
    optimizer = torch.optim.Adam(model.parameters())
    config = {"output_dir": str(tmp_path / "made/here"), "step_count_per_record": 2}
    config["monitors"] = {"module": {}, **{name: {"enabled": True} for name in ("weight_grad", "optimizer", "param")}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with TrainerMonitorV2(str(tmp_path / "config.json"), fr="pt").start(model=model, optimizer=optimizer):
        train(model, optimizer, 2)
    for name in config["monitors"]:
        ours, theirs = (
            (folder / f"rank_0/{name}_step0-1.csv").read_text().splitlines()
            for folder in (tmp_path / "made/here", HERE / "mindstudio/monitor_v2")
        )
        assert ours[0] == theirs[0]
        assert sorted(line.split(",")[:-5] for line in ours) == sorted(line.split(",")[:-5] for line in theirs)


@pytest.mark.parametrize(
    ("config", "files", "recorded"),
    [
        ({"start_step": 2, "stop_step": 4}, ["2-2", "3-3"], [2, 3]),
        ({"start_step": 1, "step_interval": 2, "step_count_per_record": 4}, ["1-4", "5-8"], [1, 3, 5, 7]),
        ({"step_interval": 3, "collect_times": 2}, ["0-0", "3-3"], [0, 3]),
    ],
)
def test_the_schedule(tmp_path, config, files, recorded):
    run(monitor(tmp_path, *ALL, **config), 8)
    assert sorted(path.name for path in tmp_path.glob("rank_0/param*")) == [f"param_step{span}.csv" for span in files]
    assert all(steps(tmp_path, name) == recorded for name in ALL[:4])
    assert len({len(rows(tmp_path, "weight_grad", step=step)) for step in recorded}) == 1


def test_a_run_that_records_nothing_says_why(tmp_path, caplog):
    run(monitor(tmp_path, "param", start_step=50), 2)
    run(monitor(tmp_path / "manual", "param", patch_optimizer_step=False), 2)
    run(monitor(tmp_path / "other rank", "param", rank=[1]), 2)
    assert "steps 0 to 1, which were not selected" in caplog.text and "step() was never called" in caplog.text
    assert not (tmp_path / "other rank").exists()


@pytest.mark.parametrize("patched", [True, False])
def test_a_step_is_counted_once(tmp_path, patched):
    class Twice(torch.optim.SGD):
        def step(self):
            super().step()

    model = mlp()
    torch.optim.SGD(model.parameters(), 0.1)  # which gives the base class's `step` its hooks
    optimizer = Twice(model.parameters(), 0.1)
    with monitor(tmp_path, "param", patch_optimizer_step=patched).start(model, optimizer) as watching:
        watching.set_init_step(40)
        for _ in range(3):
            train(model, optimizer, 1)
            watching.step()
    assert [step for step, _ in norms(tmp_path, "csv")] == [40, 41, 42]


def test_names_stay_text(tmp_path):
    model = nn.ModuleDict({'=1+1,"%d"': mlp()})
    with monitor(tmp_path, "param").start(model) as watching:
        watching.step()
    assert rows(tmp_path, "param")[0]["module_name"] == '\'=1+1,"%d".0.weight'


@pytest.mark.parametrize("kind", FORMATS)
def test_a_second_run_continues_the_files(tmp_path, kind, caplog):
    model, expected = mlp(), []
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    for spike_at in (12, 12):
        with monitor(tmp_path, "param", "module", format=kind, step_count_per_record=10, alert=ALERT).start(
            model, optimizer
        ):
            for step in range(13):
                train(model, optimizer, [step], spike_at)
                expected.append((len(expected), model[0].weight.norm().item()))
    assert expected == norms(tmp_path, kind)
    assert {entry["step"] for entry in anomalies(tmp_path)} == {12, 25}
    assert "from step 13" in caplog.text
    if kind == "hdf5":
        assert sorted(path.name for path in tmp_path.glob("rank_0/*")) == ["monitor.h5", "runs.jsonl"]
        h5py.File(tmp_path / "rank_0/monitor.h5").close()


def test_a_run_that_resumes_from_an_older_checkpoint_keeps_its_own_count(tmp_path):
    run(monitor(tmp_path, "param", format="hdf5"), 5)
    optimizer = torch.optim.Adam((model := mlp()).parameters())
    train(model, optimizer, 3)
    with monitor(tmp_path, "param", format="hdf5").start(model, optimizer):
        train(model, optimizer, 3)
    assert [step for step, _ in norms(tmp_path, "hdf5")] == [0, 1, 2, 3, 4, 3, 4, 5]


def test_a_rerun_whose_range_is_used_up_records_it_again(tmp_path):
    for _ in range(2):
        run(monitor(tmp_path, "param", format="hdf5", stop_step=4, step_interval=2), 5)
    assert [step for step, _ in norms(tmp_path, "hdf5")] == [0, 2, 0, 2]


def test_the_habits_that_mindstudio_allows(tmp_path, caplog):
    """It lets a loop call `start` in each pass, and `step` after `stop`."""
    optimizer = torch.optim.Adam((model := mlp()).parameters())
    watching = monitor(tmp_path, "weight_grad", async_write=True)
    for step in range(3):
        watching.start(model=[model], optimizer=optimizer, micro_batch_number=2)
        train(model, optimizer, [step])
        watching.step()
    watching.stop()
    watching.step()
    assert steps(tmp_path, "weight_grad") == [0, 1, 2] and "'async_write'" in caplog.text
    assert {row["micro_step"] for row in rows(tmp_path, "weight_grad")} == {"2"}


@pytest.mark.parametrize("kind", FORMATS)
def test_a_kill_loses_at_most_the_step_in_flight(tmp_path, kind):
    def program(tell):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        alert = {"rules": [{"rule_name": "AnomalyNan", "args": {"threshold": 0}}]}
        monitor(tmp_path, "param", format=kind, step_count_per_record=7, alert=alert).start(model, optimizer)
        for step in itertools.count():
            train(model, optimizer, [step])
            tell(step)

    done = 0
    for attempt in range(4):
        child = Child(program)
        child.wait_until_told()
        time.sleep(0.0037 * attempt)
        assert "failed" not in child.kill().err
        told, found = 1 + len(child.all_told()), [step for step, _ in norms(tmp_path, kind)]
        assert found == list(range(len(found))) and len(found) - done in (told, told + 1)
        assert done in {entry["step"] for entry in anomalies(tmp_path)}
        done = len(found)


def test_a_write_that_is_cut_short_leaves_the_anomalies_whole(tmp_path):
    def program():
        alert = {"rules": [{"rule_name": "AnomalyNan", "args": {"threshold": 0}}]}
        optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.01)
        monitor(tmp_path, "param", alert=alert).start(model, optimizer)
        train(model, optimizer, 2)
        limit = (tmp_path / "anomaly_detected/rank0/anomaly.json").stat().st_size + 100
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        train(model, optimizer, 1)

    run_forked(program)
    assert {entry["step"] for entry in anomalies(tmp_path)} == {0, 1}
    assert steps(tmp_path, "param") == [0, 1, 2]


def test_a_torn_line_is_dropped_and_other_columns_are_refused(tmp_path):
    run(monitor(tmp_path, "param", step_count_per_record=10), 2)
    with (tmp_path / "rank_0/param_step0-9.csv").open("a") as file:
        file.write("-1,2,0.weight,param_or")
    run(monitor(tmp_path, "param", step_count_per_record=10), 2)
    assert [step for step, _ in norms(tmp_path, "csv")] == [0, 1, 2, 3]
    assert len(rows(tmp_path, "param")) == 4 * 8
    with pytest.raises(ProbeError, match="other columns"):
        run(monitor(tmp_path, "param", step_count_per_record=10, options={"ops": ["norm"]}), 1)


def test_a_forked_child_and_a_missing_stop_leave_a_finished_file(tmp_path):
    def program():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        monitor(tmp_path, "param", format="hdf5").start(model, optimizer)
        train(model, optimizer, 2)
        assert run_forked(lambda: train(model, optimizer, 5)).status == 0
        train(model, optimizer, 1)

    assert run_forked(program).status == 0
    h5py.File(tmp_path / "rank_0/monitor.h5").close()
    assert [step for step, _ in norms(tmp_path, "hdf5")] == [0, 1, 2]


def test_version_1_is_read_and_continued(tmp_path, monkeypatch, capsys):
    """The sample holds 13 steps of `run`, with a spike in the last."""
    shutil.copytree(HERE / "version1", tmp_path / "out")
    run(monitor(tmp_path / "csv", "weight_grad"), 13, spike_at=12)
    tables = list(hdf5_file.read_tables(tmp_path / "out/rank_0", 0, pytest.fail))
    expected = rows(tmp_path / "csv", "weight_grad")
    assert [(m.name, m.scope) for t in tables for m in t.metrics] == [(r["module_name"], r["scope"]) for r in expected]
    numbers = np.array([[float(row[op]) for op in OPS] for row in expected])
    assert np.concatenate([table.values for table in tables]) == pytest.approx(numbers, rel=1e-3, abs=1e-6)

    run(monitor(tmp_path / "out", "weight_grad", format="hdf5"), 1)
    monkeypatch.chdir(tmp_path)
    manual = (HERE.parents[1] / "docs/monitor-files.md").read_text()
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], {})
    assert capsys.readouterr().out.splitlines()[-1].startswith("13 2.bias reduced")


def test_foreign_newer_and_unwritable_files_are_refused(tmp_path):
    shutil.copytree(HERE / "version1", tmp_path / "newer")
    with h5py.File(tmp_path / "newer/rank_0/monitor.h5", "r+") as file:
        file.attrs["version"] = 2
    (tmp_path / "foreign/rank_0").mkdir(parents=True)
    (tmp_path / "foreign/rank_0/monitor.h5").write_text("mine")
    (tmp_path / "file").write_text("")
    for name, message in {"newer": "Upgrade", "foreign": "Move it away", "file": "Change output_dir"}.items():
        with pytest.raises(ProbeError, match=message):
            run(monitor(tmp_path / name, "param", format="hdf5"), 1)
    assert (tmp_path / "foreign/rank_0/monitor.h5").read_text() == "mine"


def test_tensorboard_is_an_extra(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "probe.monitor.outputs.event_files", raising=False)
    monkeypatch.setitem(sys.modules, "tensorboard.backend.event_processing.event_file_loader", None)
    with pytest.raises(ProbeError, match=r"precision-probe\[tensorboard\]"):
        monitor(tmp_path, "param", format="tensorboard")
