"""`assert_runs_match`, as a port's test would use it."""

import contextlib
import random
import tempfile

import numpy as np
import pytest
import torch
from torch import nn

from probe import PrecisionDebugger, ProbeError, open_dump
from probe.testing import assert_runs_match


def run(approximate="none", dtype=torch.float32):
    """Draws its weights, data and dropout mask, from each of the three generators."""
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(approximate), nn.Dropout(0.1), nn.Linear(64, 4)).to(dtype)
    x = torch.tensor(np.random.rand(8, 16) + random.random()).float().to(dtype)
    model(x).square().mean().backward()


def test_equal_runs_pass_and_a_fault_fails_with_the_verdict():
    assert assert_runs_match(run, run).verdict == "identical"
    with pytest.raises(
        AssertionError,
        match=r"(?s)Diverged. Outcomes: output off by .*\nFirst suspect: Functional.gelu.0.forward.*'tanh'",
    ):
        assert_runs_match(lambda: run("tanh"), run)


def test_rounding_passes_unless_bits_are_asked_for():
    x = torch.randn(64, 64)
    runs = (lambda: x.bfloat16().exp().sum(0)), (lambda: x.double().exp().sum(0))
    assert assert_runs_match(*runs).verdict == "agrees"
    with pytest.raises(AssertionError, match="Diverged"):
        assert_runs_match(*runs, bitwise=True)


def test_a_last_op_that_only_one_run_has_is_judged_by_what_is_returned():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(4, 8)
    assert assert_runs_match(lambda: {"y": model(x).clone()}, lambda: {"y": model(x)}).verdict == "agrees"
    with pytest.raises(AssertionError, match=r"First suspect: Tensor\.mul\.0\.forward"):
        assert_runs_match(lambda: {"y": model(x) * 2}, lambda: {"y": model(x)})


@pytest.mark.parametrize("target", [lambda: 3, lambda: torch.ones(3)], ids=["nothing", "unrelated"])
def test_inconclusive_does_not_pass(target):
    with pytest.raises(AssertionError, match="Inconclusive"):
        assert_runs_match(target, run)


@pytest.mark.parametrize(
    "target", [run, lambda: run("tanh"), lambda: torch.ones(1).item() / 0], ids=["passes", "fails", "raises"]
)
def test_it_leaves_nothing_behind(target, tmp_path, monkeypatch):
    def state():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist(), nn.Module.__call__

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    PrecisionDebugger(dump_path=tmp_path / "mine")
    before = state()
    with contextlib.suppress(AssertionError, ZeroDivisionError):
        assert_runs_match(target, run)
    assert state() == before and not list(tmp_path.iterdir())
    with torch.no_grad():
        PrecisionDebugger.start()
        torch.ones(1)
        PrecisionDebugger.step()
    assert [record.op for record in open_dump(tmp_path / "mine").records()] == ["Torch.ones"]


def test_dump_path_keeps_the_evidence_and_can_be_used_again(tmp_path):
    with pytest.raises(AssertionError, match=r"Report: .*report\.html"):
        assert_runs_match(lambda: run("tanh"), run, dump_path=tmp_path, config={"task": "tensor"})
    assert "Functional.gelu.0.forward" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert assert_runs_match(run, run, dump_path=tmp_path).verdict == "identical"


def test_misuse_is_explained(tmp_path):
    with pytest.raises(ProbeError, match="target_fn must be callable"):
        assert_runs_match(torch.ones(1), run)
    with pytest.raises(ProbeError, match="Did you mean 'bitwise'"):
        assert_runs_match(run, run, bitwize=True)
    with PrecisionDebugger(dump_path=tmp_path).record(), pytest.raises(ProbeError, match="middle of a step"):
        assert_runs_match(run, run)
