"""Under `rm_dropout`, an op is replayed with the rate that ran, and not the one that the program asked for."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from probe import PrecisionDebugger, compare_dumps, op_facts, seed_all, seeding
from probe.analysis.check import check_dump
from probe.analysis.check.live import AccuracyCheck, OpFilter
from probe.analysis.replay import replay
from probe.cli import main
from tests.analysis.replay.test_repro import run
from tests.support.forked import msprobe
from tests.support.kernel_faults import aten, backward, having, outcomes, randn, record, replays, scaled

REMOVED = [{"rm_dropout": True}]


@pytest.fixture(autouse=True)
def without_dropout():
    seed_all(rm_dropout=True)
    yield
    seed_all()


def program():
    x, heads = randn(4, 8, 16, grad=True), randn(2, 2, 8, 16, grad=True)
    for dropout in (F.dropout, F.dropout1d, F.alpha_dropout, F.feature_alpha_dropout, torch.dropout):
        backward(dropout(x, 0.3, True))
    backward(F.dropout(x * 2, inplace=True))
    backward(F.scaled_dot_product_attention(heads, heads * 2, heads * 3, dropout_p=0.2))
    backward(nn.LSTM(16, 16, 2, dropout=0.3)(x)[0])
    backward(nn.MultiheadAttention(16, 2, dropout=0.2)(x, x, x)[0])


def test_every_op_that_it_reaches_is_checked_and_passes(tmp_path):
    assert check_dump(record(tmp_path, program)).verdict == "agrees"
    found = outcomes(tmp_path, settings=REMOVED)
    reached = {name: found[name] for name in found if any(w in name for w in ("dropout", "product_attention", "lstm"))}
    assert len(reached) >= 13 and having("passed", reached) == list(reached)


def test_a_faulty_attention_is_found(tmp_path):
    record(tmp_path, program, {aten._scaled_dot_product_flash_attention_for_cpu: scaled(1.02)})
    assert check_dump(tmp_path).suspects[0].op == "Functional.scaled_dot_product_attention"


def test_the_ops_that_it_does_not_reach_stay_random(tmp_path):
    record(tmp_path, lambda: (aten.dropout(randn(64, 64), 0.5, True), F.rrelu(randn(64), training=True)))
    assert check_dump(tmp_path).suspects == []
    for name in ("Aten.dropout.0.forward", "Functional.rrelu.0.forward"):
        call, _ = replays(tmp_path)[name]
        assert op_facts.draws_random_numbers(call.op, call.inputs | op_facts.removed_rate(call.op, call.inputs))


def test_a_dropout_that_drops_nothing_is_still_a_fault_without_it(tmp_path):
    record(tmp_path, lambda: F.dropout(randn(64, 64)))
    assert having("failed", outcomes(tmp_path)) == ["Functional.dropout.0.forward"]


def test_it_may_be_set_in_the_middle_of_a_step(tmp_path):
    def late():
        seed_all()
        backward(F.dropout(randn(64, 64, grad=True)))
        seed_all(rm_dropout=True)
        backward(F.dropout(randn(64, 64, grad=True)))

    found = outcomes(record(tmp_path, late), settings=[{}, *REMOVED])
    assert [outcome.status for name, outcome in found.items() if "dropout" in name] == ["passed"] * 3


@pytest.mark.parametrize("task", ["tensor", "acc_check"])
@pytest.mark.parametrize("is_late", [False, True])
def test_the_recorder_tells_the_check_of_it(tmp_path, task, is_late):
    seed_all(rm_dropout=not is_late)
    with PrecisionDebugger(dump_path=tmp_path, task=task).record():
        seed_all(rm_dropout=True)
        program()
    assert check_dump(tmp_path).verdict == "agrees"


def test_compare_does_not_blame_it_under_noise(tmp_path):
    def in_dtype(dtype):
        def run():  # the gradient is drawn in float32 too, since older releases draw other numbers in bfloat16
            F.dropout(randn(64, 64, dtype=dtype, grad=True), 0.1).backward(randn(64, 64, dtype=dtype))

        return record(tmp_path / str(dtype), run)

    assert compare_dumps(in_dtype(torch.bfloat16), in_dtype(torch.float32)).verdict == "agrees"


def test_the_live_task_asks_again_before_it_blames(tmp_path):
    call, _ = replays(record(tmp_path, program))["Functional.dropout.0.forward"]
    for later, fails in (({}, True), (seeding.settings(), False)):
        live_check = AccuracyCheck(OpFilter(), iter([{}, later]).__next__)
        live_check.begin_step(0, 0)
        assert bool(live_check.inspect(call, None)) == fails


def test_a_reproducer_runs_with_the_rate_off(tmp_path, monkeypatch, capsys):
    record(tmp_path / "dump", program)
    assert main(["export", str(tmp_path / "dump"), "Functional.dropout.0.forward", "--repro", str(tmp_path)]) == 0
    seed_all()
    assert run(tmp_path, monkeypatch) == 0
    assert "0.000e+00 here" in capsys.readouterr().out


NPU_SCRIPT = """
import torch, torch_npu
q = torch.randn(2, 2, 8, 16)
for op in (torch_npu.npu_fusion_attention, torch_npu.npu_fusion_attention_v2):
    op(q, q, q, 2, "BNSD", keep_prob=0.8)
"""


@pytest.mark.parametrize("is_removed", [False, True])
def test_the_npu_attentions_with_a_rate_by_position_and_by_keyword(tmp_path, is_removed):
    seed_all()
    (tmp_path / "run.py").write_text(NPU_SCRIPT)
    options = ["--npu-fallback", "--task", "tensor", "--from-start", *(["--rm-dropout"] if is_removed else [])]
    assert msprobe("dump", *options, "run.py", cwd=tmp_path).status == 0
    calls = [call for call, _ in replays(tmp_path / "dump").values() if call.op.startswith("NPU.")]
    assert [op_facts.draws_random_numbers(call.op, call.inputs) for call in calls] == [not is_removed] * 2
    for call, slot in zip(calls, ("9", "keep_prob"), strict=True):
        call.inputs[slot] = 0.8  # as it is recorded where torch_npu has bound the name to a plain function
        status = replay(call, settings=[{"rm_dropout": is_removed}]).status
        assert status == ("passed" if is_removed else "not_checked")
