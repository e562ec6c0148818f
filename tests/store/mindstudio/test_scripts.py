"""Its users' scripts and config files work unedited."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from probe import PrecisionDebugger, ProbeError, open_dump
from probe.config.recording import load_config

SCRIPT = """
import torch
from msprobe.core.monitor_v2.trainer import TrainerMonitorV2
from msprobe.pytorch import PrecisionDebugger, module_dump, module_dump_end, seed_all

seed_all()
model = torch.nn.Linear(2, 3)
debugger = PrecisionDebugger(task="statistics", dump_path="own", level="L0")
optimizer = torch.optim.SGD(model.parameters(), 0.1)
monitor = TrainerMonitorV2("monitor.json", fr="pytorch")
monitor.start(model=model, optimizer=optimizer)
PrecisionDebugger.start(model)
model(torch.ones(2)).sum().backward()
optimizer.step()
monitor.step()
PrecisionDebugger.stop()
PrecisionDebugger.step()
"""
PARENT = """
import multiprocessing, subprocess, sys

def work():
    import msprobe.core
    assert "probe.compat" in sys.modules

if __name__ == "__main__":
    import probe.compat
    child = multiprocessing.get_context("spawn").Process(target=work)
    child.start()
    child.join()
    assert child.exitcode == 0
    subprocess.run([sys.executable, "-c", "import sys, msprobe.core; sys.modules['probe.compat']"], check=True)
    assert "torch" not in sys.modules
    try:
        import msprobe.mindspore
    except ImportError as error:
        print(error)
"""


@pytest.fixture
def python(tmp_path):
    """Runs a program with a package named msprobe installed, as the real one may be."""
    (tmp_path / "site/msprobe").mkdir(parents=True)
    (tmp_path / "site/msprobe/__init__.py").write_text("raise SystemExit('the other package was imported')")
    environment = os.environ | {"PYTHONPATH": f"{Path(__file__).parents[3]}{os.pathsep}{tmp_path / 'site'}"}

    def run(text, *launcher):
        (tmp_path / "train.py").write_text(text)
        command = [sys.executable, *launcher, "train.py"]
        ending = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
        assert ending.returncode == 0, ending.stderr
        return ending.stdout

    return run


def test_a_script_runs_unedited_under_dump(python, tmp_path):
    monitors = {"weight_grad": {"enabled": True, "ops": ["max"]}}
    (tmp_path / "monitor.json").write_text(json.dumps({"output_dir": "./out", "rank": [0], "monitors": monitors}))
    python(SCRIPT, "-m", "probe", "dump")
    names = [record.name for record in open_dump(tmp_path / "own").records() if record.kind == "module"]
    assert names == ["Module.Linear.forward.0", "Module.Linear.backward.0"]
    assert (tmp_path / "out/rank_0/weight_grad_step0-0.csv").read_text().endswith("-1,0,bias,reduced,1,1\n")


def test_children_get_our_classes_and_other_modules_are_refused(python):
    assert "has no msprobe.mindspore" in python(PARENT)


def test_an_older_file_loads_and_each_idle_key_gets_a_message(caplog):
    idle = {"enable_dataloader": True, "seed": 1234, "is_deterministic": True, "overflow_nums": 2}
    blocks = {"tensor": {"file_format": "npy"}, "run_ut": {"white_list": []}, "grad_probe": {"grad_level": "L1"}}
    assert load_config({"task": "tensor", **idle, **blocks}).task == "tensor"
    assert all(repr(key) in caplog.text for key in (*idle, "file_format"))
    caplog.clear()
    load_config({"enable_dataloader": False, "is_deterministic": False, **blocks})
    assert not caplog.text
    with pytest.raises(ProbeError, match="Use acc_check"):
        load_config({"task": "run_ut"})


@pytest.fixture
def edited_run(tmp_path):
    """Takes a step after each edit of the config, and returns the task of each step that was recorded."""
    file = tmp_path / "config.json"

    def write(edit):
        if isinstance(edit, dict):
            edit = json.dumps({"dump_path": str(tmp_path / "dump"), **edit})
        file.unlink() if edit is None else file.write_text(edit)

    def run(first, *edits, **keywords):
        write(first)
        debugger = PrecisionDebugger(file, **keywords)
        for edit in (..., *edits):
            if edit is not ...:
                write(edit)
            with debugger.record():
                torch.ones(2).exp()
        readers = open_dump(tmp_path / "dump").files()
        return {reader.step: reader.header.task for reader in readers}

    return run


ON, OFF = {"dump_enable": True}, {"dump_enable": False}


def test_dump_enable_switches_recording_on_and_off(edited_run):
    assert list(edited_run(OFF, ON, ..., OFF, ..., ON)) == [1, 2, 5]


def test_what_to_record_follows_too_and_the_rest_gets_a_message(edited_run, caplog):
    tensors = ON | {"task": "tensor", "step": [2], "compress": True}
    assert edited_run(ON, tensors, ...) == {0: "statistics", 2: "tensor"}
    assert "compress cannot change" in caplog.text


@pytest.mark.parametrize("broken", ['{"dump_enable": fal', "", None, OFF | {"level": "L9"}, OFF | {"scope": "?"}, {}])
def test_a_broken_file_changes_nothing_and_is_reported_once(edited_run, caplog, broken):
    assert list(edited_run(ON, broken, ..., OFF)) == [0, 1, 2]
    assert caplog.text.count("last good settings") == 1


def test_an_unchanged_file_is_not_read_again(edited_run, monkeypatch):
    monkeypatch.setattr("probe.config.recording.load_config", None)
    assert list(edited_run(ON, ..., ...)) == [0, 1, 2]


@pytest.mark.parametrize(("first", "keywords"), [({}, {}), (ON, ON)])
def test_a_file_is_followed_only_if_its_own_dump_enable_counts(edited_run, first, keywords):
    assert list(edited_run(first, OFF, **keywords)) == [0, 1]


def test_a_clash_found_on_switching_on_does_not_end_the_job(edited_run, caplog):
    edited_run(ON, ...)
    assert list(edited_run(OFF, ON, ...)) == [0, 1]
    assert "exists already" in caplog.text
