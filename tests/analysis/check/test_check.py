"""`msprobe check`, on tensor dumps and on those of the live task."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from probe import open_dump
from probe.cli import main
from probe.records import tensors_of
from tests.support import torchscript
from tests.support.forked import msprobe
from tests.support.kernel_faults import altered, aten, backward, randn, record, scaled, tanh_gelu

ROOT = Path(__file__).parents[3]
WRONG_GELU = {aten.gelu: tanh_gelu}


def train(folder, kernels=None, **config):
    """Returns the model, after its steps."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.1), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 2))
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        model(torch.randn(12, 8)).square().mean().backward()
        optimizer.step()

    record(folder, step, kernels, model=model, **config)
    return model


@pytest.fixture
def check(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main(["check", *map(str, arguments), "--json"])
        return status, json.loads(capsys.readouterr().out)

    return run


def names(result):
    return [suspect["name"] for suspect in result["suspects"]]


def test_a_healthy_run_agrees_and_every_op_is_accounted_for(tmp_path, check):
    train(tmp_path)
    status, result = check(tmp_path)
    ops = [r for r in open_dump(tmp_path).records() if r.kind == "op" and not r.op.startswith("Optimizer.")]
    assert (status, result["verdict"], result["suspects"]) == (0, "agrees", [])
    assert result["not_checked"] == {"it draws random numbers": 1}
    assert result["coverage"] == {"compared": len(ops) - 1, "target_only": 1, "golden_only": 0}


def test_suspects_come_earliest_first_with_a_command_that_works(tmp_path, check, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train("my dump", WRONG_GELU, steps=2)
    status, result = check("my dump", "-o", "out")
    assert (status, result["verdict"]) == (1, "diverged")
    assert [(s["step"], s["module"], s["op"]) for s in result["suspects"]] == [
        (step, module, "Functional.gelu") for step in (0, 1) for module in "14"
    ]
    assert json.loads((tmp_path / "out/result.json").read_text()) == result
    assert main(shlex.split(result["suspects"][0]["command"])[1:]) == 0
    assert (tmp_path / "repro/repro.py").exists()
    assert main(["acc_check", "my dump"]) == 1
    text = capsys.readouterr().out
    assert "First suspect: Functional.gelu.0.forward" in text
    assert "Functional.gelu failed in 4 forward calls" in text


def test_lists_choose_the_ops(tmp_path, check):
    train(tmp_path, WRONG_GELU)
    assert check(tmp_path, "--black-list", "gelu")[0] == 0
    assert check(tmp_path, "--white-list", "linear,mean")[1]["coverage"]["compared"] == 8
    assert names(check(tmp_path, "--white_list", "Functional.gelu", "--black-list", "1")[1]) == [
        "Functional.gelu.1.forward"
    ]
    status, result = check(tmp_path, "--white-list", "gel")
    assert (status, "leave no op" in result["summary"]) == (3, True)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"task": "statistics"}, "--task tensor"),
        ({"task": "statistics", "tensor_list": ["mean"]}, "--task tensor"),
        ({"level": "L0"}, "holds no op"),
        ({"data_mode": ["output"]}, "data_mode"),
    ],
)
def test_too_little_to_check_is_inconclusive(tmp_path, check, config, words):
    train(tmp_path, WRONG_GELU, **config)
    status, result = check(tmp_path)
    assert (status, result["verdict"]) == (3, "inconclusive")
    assert words in " ".join([result["summary"], *result["notes"]])


def test_the_dumps_notes_are_shown(tmp_path, check):
    scripted = torchscript.script(nn.Tanh())
    record(tmp_path, lambda: scripted(randn(4).exp()))
    _, result = check(tmp_path)
    assert result["not_checked"]["it was compiled or scripted"] == 1
    assert any("only its inputs and outputs are recorded" in note for note in result["notes"])


def test_a_missing_device_is_refused(tmp_path, capsys):
    train(tmp_path)
    assert main(["check", str(tmp_path), "--device", "cuda:99"]) == 2
    assert "leave out --device" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kernels", "culprits"),
    [
        (None, []),
        (WRONG_GELU, ["Functional.gelu.0.forward", "Functional.gelu.1.forward"]),
        ({aten.gelu_backward: scaled(1.001)}, ["Functional.gelu.1.backward", "Functional.gelu.0.backward"]),
    ],
)
def test_the_live_task_gives_the_same_answer_from_few_tensors(tmp_path, check, kernels, culprits):
    recorded = train(tmp_path / "tensor", kernels, steps=2)
    state = torch.get_rng_state()
    live = train(tmp_path / "live", kernels, steps=2, task="acc_check")
    assert torch.equal(torch.get_rng_state(), state)
    assert all(map(torch.equal, live.parameters(), recorded.parameters()))

    (status, result), (expected_status, expected) = check(tmp_path / "live"), check(tmp_path / "tensor")
    assert (status, names(result)) == (expected_status, culprits * 2)
    assert all(result[key] == expected[key] for key in ("verdict", "coverage", "not_checked", "notes", "summary"))
    dump = open_dump(tmp_path / "live")
    kept = {r.name for r in dump.records() if any(info.has_values for _, info in tensors_of(r.outputs))}
    assert kept == {*culprits, *(name.replace("backward", "forward") for name in culprits)}
    assert [r.name for r in dump.records()] == [r.name for r in open_dump(tmp_path / "tensor").records()]


def test_the_live_task_leaves_no_record_of_its_own_work(tmp_path, check):
    def program():
        x = randn(1, 2, 16, 8, dtype=torch.bfloat16, grad=True)
        backward(checkpoint(F.scaled_dot_product_attention, x * 2, x + 1, x, use_reentrant=False))
        with torch.inference_mode():
            F.scaled_dot_product_attention(x, x, x)

    tensor, live = (record(tmp_path / task, program, task=task) for task in ("tensor", "acc_check"))
    assert [r.name for r in open_dump(live).records()] == [r.name for r in open_dump(tensor).records()]
    assert check(live) == check(tensor)
    assert check(live)[0] == 0


def test_the_live_task_keeps_to_its_lists(tmp_path, check):
    train(tmp_path, WRONG_GELU, task="acc_check", acc_check={"white_list": ["linear", "gelu"], "black_list": ["gelu"]})
    status, result = check(tmp_path)
    assert (status, result["coverage"]["compared"]) == (0, 6)


@pytest.mark.parametrize(("factor", "culprits"), [(1.0, []), (1.03, ["NPU.npu_swiglu.0.forward"])])
def test_fused_npu_ops_are_checked_live_in_an_unedited_script(tmp_path, check, factor, culprits):
    (tmp_path / "train.py").write_text(f"""
import torch, torch_npu
from tests.support.kernel_faults import Kernels, aten, backward, randn, scaled

x, gamma = randn(2, 16, 64, dtype=torch.bfloat16, grad=True), randn(64, dtype=torch.bfloat16, grad=True)
normed = torch_npu.npu_rms_norm(x, gamma)[0]
mask = torch.ones(16, 16, dtype=torch.bool).triu(1)
attended = torch_npu.npu_fusion_attention(normed, normed * 2, x, 4, "BSH", atten_mask=mask, scale=0.25)[0]
with Kernels({{aten.silu: scaled({factor}), aten.sigmoid: scaled({factor})}}):
    gated = torch_npu.npu_swiglu(attended)
backward(gated)
""")
    ending = msprobe("dump", "--task", "acc_check", "--npu-fallback", "--from-start", "train.py", cwd=tmp_path)
    assert ending.status == 0, ending.err
    assert ("NPU.npu_swiglu.0.forward, step 0: output 0 differs" in ending.err) == bool(culprits)
    _, result = check(tmp_path / "dump")
    assert names(result)[:1] == culprits
    assert set(result["not_checked"]) == {"it draws random numbers"}


def test_another_device_is_judged_on_the_recorded_inputs(tmp_path):
    def program():
        backward(F.gelu(randn(8, 8, grad=True).t().bfloat16() @ randn(8, 8, dtype=torch.bfloat16)).softmax(-1))

    record(tmp_path, program, {aten.gelu: altered(torch.neg)})  # the recorded outputs are not on trial
    # A process of its own: the device must exist before the first backward pass, and cannot be removed.
    script = """
import sys, torch
from probe.cli import main
from tests.support import fake_npu, fake_torch_npu
fake_torch_npu.install()
assert main(["check", sys.argv[1], "--device", "npu"]) == 0
fake_npu.FAULTS[torch.ops.aten._softmax.out] = lambda result: result.mul_(1.02)
sys.exit(main(["check", sys.argv[1], "--device", "npu"]))
"""
    ending = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, cwd=ROOT)
    assert ending.returncode == 1, ending.stderr
    assert "First suspect: Tensor.softmax.0.forward" in ending.stdout, ending.stderr
    assert "not checked: replaying" not in ending.stdout
