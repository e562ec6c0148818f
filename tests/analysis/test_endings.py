"""A run that died, or that ends in NaN, never gets exit status 0. One that was told to stop may."""

import functools

import pytest
import torch

from probe import PrecisionDebugger, compare_dumps
from probe.analysis.check import check_dump
from probe.analysis.overflow import check_overflow
from tests.analysis.conftest import Call, train
from tests.support.forked import msprobe, run_forked

LOOP = """
import os, sys, torch
torch.manual_seed(0)
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(3):
    loss = model(torch.randn(4, 8)).square().mean()
    exec(sys.argv[2])
    loss.backward()
    optimizer.step()
    exec(sys.argv[1])
"""


@pytest.fixture
def dump(tmp_path):
    (tmp_path / "loop.py").write_text(LOOP)

    def dump(name, *options, between="pass", within="pass"):
        msprobe("dump", "-o", name, *options, "loop.py", between, within, cwd=tmp_path)
        return tmp_path / name

    return dump


@pytest.mark.parametrize("ending", ["raise RuntimeError", "os.kill(os.getpid(), 9)", "os._exit(0)"])
def test_a_run_that_dies_between_two_steps(dump, ending):
    dead, whole = dump("dead", between=ending), dump("whole")
    result = compare_dumps(dead, whole)
    assert result.verdict == "inconclusive" and "the target ends after step 0" in result.summary


def test_a_golden_that_dies_just_before_the_last_step(dump):
    result = compare_dumps(dump("whole"), dump("dead", between="assert step < 1"))
    assert result.verdict == "inconclusive" and "the golden ends after step 1" in result.summary


@pytest.mark.parametrize("ending", ["assert step < 2", "assert step < 2 or loss.neg() > 0"])
def test_a_run_that_dies_after_its_last_step(dump, ending):
    dead, whole = dump("dead", between=ending), dump("whole")
    for result in (compare_dumps(dead, whole), compare_dumps(dead, dead)):
        assert result.verdict == "inconclusive"
    assert "the golden ends after step 2 with an error" in compare_dumps(whole, dead).summary
    assert compare_dumps(dead, whole, step="0-2").verdict in ("identical", "agrees")
    assert compare_dumps(dump("told", "--step", "0-2", between=ending), whole).verdict == "identical"


def test_a_script_with_its_own_debugger_that_dies_between_steps(tmp_path):
    def script(fails):
        with PrecisionDebugger(dump_path="out", overwrite=True).record():
            torch.ones(3).neg()
        assert not fails

    for fails, verdict in ((True, "inconclusive"), (False, "identical")):
        run_forked(functools.partial(script, fails), tmp_path)
        assert compare_dumps(tmp_path / "out", tmp_path / "out").verdict == verdict


def test_a_run_that_was_told_to_stop_or_a_step_that_was_picked(dump):
    whole = dump("whole")
    for target in (dump("short", "--step", "0-1"), whole / "step0", whole / "step1/rank0.h5"):
        assert compare_dumps(target, whole).verdict == "agrees"
    assert compare_dumps(dump("dead", "--step", "0-1", between="raise RuntimeError"), whole).verdict == "inconclusive"


def test_runs_that_die_alike_within_a_step(dump):
    first, second = (dump(name, "--task", "tensor", within="assert step < 1") for name in ("first", "second"))
    for result in (compare_dumps(first, second), check_dump(first), check_overflow(first)):
        assert result.verdict == "inconclusive" and "incomplete" in result.summary
    assert compare_dumps(first / "step0", second / "step0").verdict == "identical"


@pytest.mark.parametrize("ending", ["os._exit(0)", "os.kill(os.getpid(), 9)"])
def test_runs_that_both_vanish_just_after_the_first_call_of_a_step(dump, ending):
    first, second = (dump(name, between=f"model(torch.ones(8)); {ending}") for name in ("first", "second"))
    result = compare_dumps(first, second)
    assert result.verdict == "inconclusive" and "step 1 of the target is incomplete" in result.summary


def nan_loss(model, x):
    loss = model(x).sqrt().mean()
    if not loss.isnan():
        loss.backward()


def nan_output(model, x):
    x.numpy()[0, 0, 0] = float("nan")
    model(x)


def nan_weights(model, x):
    (model(x) * 0).sqrt().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


@pytest.mark.parametrize("run", [nan_loss, nan_output, nan_weights])
def test_a_step_that_ends_in_nan(record, run):
    target, golden = record(run, task="tensor"), record(run, task="tensor")
    for result in (compare_dumps(target, golden), compare_dumps(target, golden, bitwise=True), check_dump(target)):
        assert result.verdict == "inconclusive" and "gives NaN" in result.summary and "overflow_check" in result.summary


@pytest.mark.parametrize("level", ["mix", "L1", "L0"])
def test_a_nan_weight_in_both_runs_of_two_dtypes(record, level):
    def poison(model):
        model[0].up.weight[0, 0] = float("nan")

    target, golden = (record(edit=poison, dtype=dtype, level=level) for dtype in (torch.bfloat16, torch.float32))
    assert compare_dumps(target, golden).verdict == "inconclusive"


@pytest.mark.parametrize(
    "activation",
    [
        lambda x: x * torch.where(x > 0, x.detach().log(), 0),
        lambda x: x + x.detach()[:0].mean().nan_to_num(),
        lambda x: (torch.tensor(float("nan")), x)[1],
    ],
    ids=["a guarded where", "the mean of nothing", "a placeholder"],
)
def test_a_nan_that_the_program_removes_or_never_uses(record, activation):
    target, golden = (
        record(train, edit=lambda model: setattr(model[1], "act", Call(activation)), task="tensor") for _ in range(2)
    )
    assert (compare_dumps(target, golden).verdict, check_dump(target).verdict) == ("identical", "agrees")
