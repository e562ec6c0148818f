"""Runs with different loss scales agree, and their faults are still found."""

import contextlib
import itertools
import json
import math
import subprocess
import sys

import pytest
import torch
from torch import nn

from probe import PrecisionDebugger, compare_dumps, open_dump
from probe.analysis.check import check_dump
from tests.integrations.contract import on_ranks
from tests.support.forked import msprobe
from tests.support.kernel_faults import Kernels, altered, aten, scaled
from tests.support.observing import bits


class Cube(torch.autograd.Function):
    """Its backward pass makes calls on scaled gradients and on tensors that are not."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x * x

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        return gradient * (3 * x * x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(16, 48), nn.LayerNorm(48), nn.Linear(48, 8)

    def forward(self, x):
        return self.down(self.norm(nn.functional.gelu(Cube.apply(self.up(x)))))


def plain_step(scaler, optimizer, losses):
    for loss in losses:
        scaler.scale(loss).backward()
    scaler.step(optimizer)


def clipped_step(scaler, optimizer, losses):
    for loss in losses:
        scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)
    scaler.step(optimizer)


def step_that_logs_scaled_norms(scaler, optimizer, losses):
    for loss in losses:
        (scaler.scale(loss) / 2).backward()
    sum(p.grad.square().sum() for p in optimizer.param_groups[0]["params"]).sqrt()
    scaler.step(optimizer)


def step_with_a_gradient_penalty(scaler, optimizer, losses):
    for loss in losses:
        gradients = torch.autograd.grad(scaler.scale(loss), optimizer.param_groups[0]["params"], create_graph=True)
        penalty = sum((gradient * (1 / scaler.get_scale())).square().sum() for gradient in gradients)
        scaler.scale(loss + penalty).backward()
    scaler.step(optimizer)


def step_that_clips_too_early(scaler, optimizer, losses):
    for loss in losses:
        scaler.scale(loss).backward()
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)
    scaler.step(optimizer)


def step_that_forgets_to_unscale(scaler, optimizer, losses):
    for loss in losses:
        scaler.scale(loss).backward()
    optimizer.step()
    scaler.unscale_(optimizer)


def train(scale, debugger=None, *, step=clipped_step, half=False, batches=1, steps=1, kernels=None, fused=None, **more):
    torch.manual_seed(0)
    model = Net()
    if more.get("parallel"):
        model = nn.parallel.DistributedDataParallel(model)
        torch.manual_seed(torch.distributed.get_rank())
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = more.get("kind", torch.amp.GradScaler)("cpu", scale or 1.0, growth_interval=1, enabled=bool(scale))

    def loss_of(x, y):
        with torch.autocast("cpu", torch.float16, enabled=half):
            return nn.functional.cross_entropy(model(x), y) * more.get("weight", 1)

    for _ in range(steps):
        data = [(torch.randn(32, 16), torch.randint(8, (32,))) for _ in range(batches)]
        recording = debugger.record(model) if debugger else contextlib.nullcontext()
        with Kernels(kernels) if kernels else contextlib.nullcontext(), recording:
            step(scaler, optimizer, itertools.starmap(loss_of, data))
            scaler.update()
            optimizer.zero_grad()
    return bits([list(model.parameters()), scaler.state_dict()])


@pytest.fixture
def run(tmp_path):
    numbers = itertools.count()

    def run(scale, config=None, **options):
        folder = tmp_path / f"run{next(numbers)}"
        train(scale, PrecisionDebugger(config, dump_path=folder), **options)
        return folder

    return run


def assert_agree(target, golden, **options):
    for pair in ((target, golden), (golden, target)):
        result = compare_dumps(*pair, **options)
        assert result.verdict == "agrees", (result.summary, result.suspects[:1], result.notes)


HEALTHY = {
    "clipped, while the scale grows": {"steps": 2},
    "unscaled by step": {"step": plain_step},
    "accumulated": {"batches": 3},
    "float16": {"half": True, "batches": 2},
    "fused optimizer": {"step": plain_step, "fused": True},
    "scaled norms": {"step": step_that_logs_scaled_norms, "batches": 2},
    "gradient penalty": {"step": step_with_a_gradient_penalty},
    "tensors": {"config": {"task": "tensor"}, "half": True},
    "modules only": {"config": {"level": "L0"}},
    "ops only": {"config": {"level": "L1"}, "batches": 2},
    "backward only": {"config": {"data_mode": ["backward"]}},
    "one module": {"config": {"list": ["norm"]}},
}


@pytest.mark.parametrize("options", HEALTHY.values(), ids=HEALTHY)
def test_runs_with_different_scales_agree(run, options):
    golden = run(1000.0, **options)
    assert_agree(run(64.0, **options), golden)
    assert_agree(run(None, **options), golden)


@pytest.mark.parametrize("task", ["statistics", "tensor"])
def test_scaled_float16_agrees_with_plain_float32(run, task):
    options = {"config": {"task": task}}
    target, golden = run(4096.0, half=True, **options), run(None, **options)
    assert_agree(target, golden)
    assert_agree(target, golden, baseline=run(300.0, half=True, **options))


def train_convolutions(folder, scale, *, half=True, **config):
    """Each micro-batch is a step of the dump. Whether a ReLU flips in one of them is a matter of luck."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(392, 5))
    optimizer, debugger = torch.optim.SGD(model.parameters()), PrecisionDebugger(config, dump_path=folder)
    scaler = torch.amp.GradScaler("cpu", scale or 1.0, enabled=bool(scale))
    for size in (64, 64, 1):
        x, y = torch.randn(size, 3, 16, 16), torch.randint(5, (size,))
        with debugger.record(model):
            with torch.autocast("cpu", torch.float16, enabled=half):
                loss = nn.functional.cross_entropy(model(x), y) * size / 129
            scaler.scale(loss).backward()
            if size == 1:
                scaler.step(optimizer)
    return folder


def test_gradients_that_accumulate_over_several_steps_bring_their_noise_along(tmp_path):
    assert_agree(train_convolutions(tmp_path / "a", 4096.0), train_convolutions(tmp_path / "b", None, half=False))


def test_without_op_records_a_weight_s_gradient_may_be_as_noisy_as_its_module_s(tmp_path):
    assert_agree(*(train_convolutions(tmp_path / str(scale), scale, level="L0") for scale in (4096.0, 1000.0)))


def test_ranks_that_reduce_scaled_gradients_agree_until_one_kernel_is_wrong(tmp_path):
    def program():
        faults = {aten.gelu_backward: scaled(1.01)} if torch.distributed.get_rank() == 1 else None
        for name, scale, kernels in (("a", 64.0, None), ("b", 1000.0, None), ("c", None, None), ("d", 64.0, faults)):
            train(scale, PrecisionDebugger(dump_path=tmp_path / name), kernels=kernels, parallel=True)
        for name, scale in (("high", 2.0**14), ("low", 1.0)):  # one rank overflows, and both skip
            debugger = PrecisionDebugger(dump_path=tmp_path / name)
            train(scale, debugger, half=True, parallel=True, weight=100 if faults else 1)

    assert [ending.status for ending in on_ranks(2, program, tmp_path)] == [0, 0]
    assert_agree(tmp_path / "a", tmp_path / "b")
    assert_agree(tmp_path / "a", tmp_path / "c")
    suspects = compare_dumps(tmp_path / "d", tmp_path / "b").suspects
    assert [(suspect.name, suspect.rank) for suspect in suspects] == [("Functional.gelu.0.backward", 1)]
    for pair in (("high", "low"), ("low", "high")):
        result = compare_dumps(*(tmp_path / name for name in pair))
        assert result.verdict == "inconclusive" and "skipped step 0" in result.summary, result


def test_equal_scales_stay_identical_and_different_ones_are_named(run):
    golden = run(1000.0)
    assert compare_dumps(run(1000.0), golden).verdict == "identical"
    assert compare_dumps(run(64.0), golden).notes == ["settings differ: loss_scale 64 against 1000"]


def test_the_dump_holds_each_step_s_scale_and_the_gradients_as_they_were(run):
    dump = open_dump(run(1000.0, steps=2))
    assert [note.rpartition(" ")[2] for note in dump.notes] == ["1000", "2000"]
    losses = [r for r in dump.records() if r.name == "Functional.cross_entropy.0.backward"]
    assert [record.inputs["0"].max for record in losses] == [1000, 2000]


@pytest.mark.parametrize("options", [{"half": True}, {"step": plain_step, "fused": True}], ids=["float16", "fused"])
def test_recording_changes_no_bit_and_leaves_the_scaler_s_class_alone(tmp_path, options):
    methods = dict(vars(torch.amp.GradScaler))
    assert train(1000.0, PrecisionDebugger(dump_path=tmp_path), steps=2, **options) == train(1000.0, steps=2, **options)
    assert dict(vars(torch.amp.GradScaler)) == methods


def test_a_backward_pass_after_stop_is_divided_too(run):
    def step(scaler, optimizer, losses):
        (loss,) = losses
        PrecisionDebugger.stop()
        plain_step(scaler, optimizer, [loss])

    assert_agree(run(64.0, step=step), run(1000.0, step=step))


def test_a_subclass_with_its_own_scale_method_is_heard_as_torch_npu_s_must_be(run):
    class Vendors(torch.amp.GradScaler):
        def scale(self, outputs):
            if self._scale is None:
                self._lazy_init_scale_growth_tracker(outputs.device)
            return outputs * self._scale

        def unscale_(self, optimizer):
            super().unscale_(optimizer)

    assert_agree(run(64.0, kind=Vendors), run(1000.0))


def wrong_unscaling(kernel, gradients, found, inverse):
    return kernel(gradients, found, inverse * 1.01)


FAULTS = {
    "backward": ({aten.gelu_backward: scaled(1.001)}, "Functional.gelu.0.backward"),
    "backward by the ratio of the scales": ({aten.gelu_backward: scaled(1000 / 64)}, "Functional.gelu.0.backward"),
    "NaN": ({aten.gelu_backward: altered(lambda result: result * math.nan)}, "Functional.gelu.0.backward"),
    "unscaling": (
        {aten._amp_foreach_non_finite_check_and_unscale_: wrong_unscaling},
        "Torch._amp_foreach_non_finite_check_and_unscale_.0.forward",
    ),
    "optimizer": ({aten.sqrt: scaled(1.01)}, "Tensor.sqrt.0.forward"),
}


@pytest.mark.parametrize("task", ["statistics", "tensor"])
@pytest.mark.parametrize(("kernels", "name"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_found_under_different_scales(run, task, kernels, name):
    options = {"config": {"task": task}}
    result = compare_dumps(run(64.0, kernels=kernels, **options), run(1000.0, **options))
    assert [suspect.name for suspect in result.suspects[:1]] == [name]


@pytest.mark.parametrize("factor", [1.05, math.nan])
def test_a_fault_is_found_in_scaled_float16_against_plain_float32(run, factor):
    target = run(4096.0, half=True, kernels={aten.gelu_backward: scaled(factor)})
    assert compare_dumps(target, run(None)).suspects[0].name == "Functional.gelu.0.backward"


def test_replay_confirms_a_fault_under_a_scale_and_passes_the_rest(run):
    options = {"config": {"task": "tensor"}, "half": True}
    healthy, faulty = run(1000.0, **options), run(64.0, kernels={aten.gelu_backward: scaled(1.003)}, **options)
    suspect = compare_dumps(faulty, healthy).suspects[0]
    assert (suspect.name, suspect.evidence["method"]) == ("Functional.gelu.0.backward", "replay")
    assert check_dump(healthy).verdict == "agrees"


def test_check_finds_a_wrong_unscaling_with_no_golden_run(run):
    kernels, name = FAULTS["unscaling"]
    dump = run(1000.0, {"task": "tensor", "list": ["unscale"]}, steps=1, kernels=kernels)
    assert [suspect.name for suspect in check_dump(dump).suspects] == [name]


@pytest.mark.parametrize("step", [step_that_clips_too_early, step_that_forgets_to_unscale])
def test_a_program_that_uses_scaled_gradients_as_if_they_were_not_diverges(run, step):
    result = compare_dumps(run(1000.0, step=step), run(None, step=step))
    assert result.verdict == "diverged"
    assert result.suspects[0].phase == "forward" and result.suspects[0].module == ""


@pytest.mark.parametrize(
    "options",
    [{}, {"config": {"task": "tensor"}}, {"config": {"level": "L0"}}, {"step": plain_step, "fused": True}],
    ids=["statistics", "tensors", "modules only", "fused optimizer"],
)
def test_a_step_that_one_run_skips_is_no_fault_and_no_agreement(run, options):
    runs = run(2.0**21, half=True, steps=3, **options), run(64.0, half=True, steps=3, **options)
    for name, pair in (("target", runs), ("golden", runs[::-1])):
        result = compare_dumps(*pair)
        assert result.verdict == "inconclusive", result.suspects[:1]
        assert f"only the {name} skipped step 0" in result.summary
        assert any(f"the {name}'s loss scale of 2097152 is too large" in note for note in result.notes)


def test_a_step_that_both_runs_skip_is_only_a_note(run):
    golden = run(2.0**22, half=True)
    assert compare_dumps(run(2.0**22, half=True), golden).verdict == "identical"
    result = compare_dumps(run(2.0**23, half=True), golden)
    assert not result.suspects and result.coverage.target_only > 0
    assert sum("is too large" in note for note in result.notes) == 2


SCRIPT = """
import sys
from tests.integrations.test_loss_scale import train
train(float(sys.argv[1]), half=True, steps=3)
"""


def test_msprobe_dump_stores_the_scale_and_counts_a_skipped_step(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    for scale in (0, 1000, 2**30):
        assert msprobe("dump", "-o", scale, "train.py", scale, cwd=tmp_path).status == 0
    assert_agree(tmp_path / "1000", tmp_path / "0")
    calls = [r.step for r in open_dump(tmp_path / str(2**30)).records() if (r.op, r.phase) == ("Net", "forward")]
    assert calls == [0, 1, 2]


def test_on_a_device_the_scale_is_read_once_for_each_update(tmp_path):
    command = [sys.executable, "-m", "tests.integrations.npu_runs", tmp_path]
    report = json.loads(subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout)
    assert report["reads"] == 1
    assert_agree(tmp_path / "npu", tmp_path / "cpu")
