"""examples/npu_faulty_kernel, as a user runs it, and its healthy twin."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from probe import open_dump
from tests.support.forked import msprobe

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/npu_faulty_kernel"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    ending = subprocess.run([sys.executable, EXAMPLE / "run.py", "-o", folder], capture_output=True, text=True)
    assert ending.returncode == 0, ending.stderr
    return folder, ending.stdout


def test_compare_and_check_name_the_faulty_kernel(example):
    _, printed = example
    for command in ("compare", "check"):
        report = printed.partition(f"$ msprobe {command}")[2].partition("$ msprobe")[0]
        assert "First suspect: NPU.npu_swiglu.0.forward" in report


def test_the_golden_run_has_the_same_records_and_slots(example):
    folder, _ = example

    def outline(name):
        records = open_dump(folder / name).records()
        return {(r.step, r.name): (r.module, r.source, {*r.inputs}, {*r.outputs}) for r in records}

    assert outline("golden") == outline("target")
    assert sum(name.startswith("NPU.") for _, name in outline("golden")) == 2 * 2 * 6 * 2  # steps, blocks, ops, phases


def test_the_healthy_twin_raises_no_alarm(example):
    folder, _ = example
    subprocess.run(
        [sys.executable, "-m", "probe", "dump", "--task", "tensor", "-o", "healthy", EXAMPLE / "train.py"],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(EXAMPLE / "simulated"), str(ROOT)])},
        check=True,
    )
    for command in (("compare", "healthy", "golden"), ("check", "healthy")):
        ending = msprobe(*command, "--json", cwd=folder)
        assert (ending.status, json.loads(ending.out)["verdict"]) == (0, "agrees"), ending.out
