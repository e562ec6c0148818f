"""Launches of Triton kernels are ops. The kernels run in Triton's interpreter, on the CPU."""

import importlib.metadata
import json
import math
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from probe import compare_dumps
from probe.analysis.overflow import check_overflow
from probe.capture.triton_access import access_of
from probe.hooks import triton_launches
from tests.support import observing
from tests.support.observing import holds

triton = pytest.importorskip("triton", reason="Triton is not installed")
tl = pytest.importorskip("triton.language")
interpreted = pytest.importorskip("triton.runtime.interpreter").InterpretedFunction
pytestmark = pytest.mark.skipif(
    tuple(map(int, importlib.metadata.version("triton").split(".")[:2])) < (3, 7),
    reason="before Triton 3.7, its interpreter does not work with today's NumPy",
)
FAULT = {"forward": 1.0, "backward": 1.0, "dropped": 0}


@interpreted
def silu_forward(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offsets, mask=offsets < n)
    tl.store(y_ptr + offsets, x / (1 + tl.exp(-x)) * FAULT["forward"], mask=offsets < n - FAULT["dropped"])


@interpreted
def silu_backward(x_ptr, grad_ptr, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, grad = tl.load(x_ptr + offsets, mask=offsets < n), tl.load(grad_ptr + offsets, mask=offsets < n)
    sigmoid = 1 / (1 + tl.exp(-x))
    tl.store(grad_ptr + offsets, grad * sigmoid * (1 + x * (1 - sigmoid)) * FAULT["backward"], mask=offsets < n)


def launch_silu(x):
    y = torch.empty_like(x)
    y.numpy()[:] = math.nan  # or it may hold the last run's result
    silu_forward[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, x.numel(), BLOCK=128)
    return y


class Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return launch_silu(x)

    @staticmethod
    def backward(ctx, grad):
        (x,), grad = ctx.saved_tensors, grad.clone()
        silu_backward[(triton.cdiv(x.numel(), 128),)](x, grad, x.numel(), BLOCK=128)
        return grad


class Net(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.up, self.down, self.activation = nn.Linear(8, 40), nn.Linear(40, 8), activation

    def forward(self, x):
        return self.down(self.activation(self.up(x)).view(-1, 40))


def train(model):
    loss = model(torch.randn(8, 8)).square().sum()
    loss.backward()
    return loss


def dump_of(folder, activation=Silu.apply, **settings):
    torch.manual_seed(0)
    return observing.record(folder, train, Net(activation), **{"task": "statistics", **settings}).folder


def test_a_launch_is_an_op_with_what_it_read_and_wrote(tmp_path):
    dump = observing.observe(tmp_path, train, lambda: Net(Silu.apply))
    forward, backward = dump["Triton.silu_forward.0.forward"], dump["Triton.silu_backward.0.forward"]
    assert list(forward.inputs) == ["x_ptr", "out.y_ptr", "n", "BLOCK", "grid"]
    assert [forward.inputs[slot] for slot in ("n", "BLOCK", "grid")] == [320, 128, (3,)]
    assert list(forward.outputs) == ["mutated.out.y_ptr"] and list(backward.outputs) == ["mutated.grad_ptr"]
    x = forward.inputs["x_ptr"].load()
    torch.testing.assert_close(forward.outputs["mutated.out.y_ptr"].load(), F.silu(x))
    exact = torch.ops.aten.silu_backward(backward.inputs["grad_ptr"].load(), x)
    torch.testing.assert_close(backward.outputs["mutated.grad_ptr"].load(), exact)
    assert backward.during_backward and "test_triton_kernels.py" in forward.source
    assert not dump.where(op="Tensor.new_empty")  # the interpreter's own


def test_autotuning_is_one_record_with_the_grid_that_was_chosen(tmp_path):
    times = iter([2.0, 1.0])

    def benchmark(run, quantiles):
        run()
        return [next(times)] * 3

    configs = [triton.Config({"BLOCK": block}) for block in (16, 64)]
    tuned = triton.autotune(configs, key=["n"], do_bench=benchmark)(silu_forward)
    x, y = torch.randn(100), torch.zeros(100)
    dump = observing.record(tmp_path, lambda: tuned[lambda meta: (triton.cdiv(100, meta["BLOCK"]),)](x, y, 100))
    (record,) = dump.records
    assert record.inputs["grid"] == (2,) and holds(record.outputs["mutated.out.y_ptr"], y) and y.any()


@pytest.mark.parametrize("golden", [Silu.apply, F.silu], ids=["the same kernel", "torch's op"])
@pytest.mark.parametrize(
    ("fault", "name"),
    [
        ({}, None),
        ({"forward": 1.001}, "Triton.silu_forward.0.forward"),
        ({"dropped": 8}, "Triton.silu_forward.0.forward"),
        ({"backward": 1.01}, "Triton.silu_backward.0.forward"),
    ],
)
def test_a_faulty_kernel_is_the_first_suspect(tmp_path, monkeypatch, golden, fault, name):
    trusted = dump_of(tmp_path / "golden", golden)
    for key, value in fault.items():
        monkeypatch.setitem(FAULT, key, value)
    result = compare_dumps(dump_of(tmp_path / "target"), trusted)
    assert [suspect.name for suspect in result.suspects[:1]] == ([name] if name else []), str(result)
    assert result.verdict in (("diverged",) if name else ("agrees", "identical"))


@pytest.mark.parametrize(("used", "verdict"), [(100, "identical"), (120, "diverged")])
def test_what_a_kernel_leaves_unwritten_counts_only_if_it_is_used(tmp_path, used, verdict):
    leftovers = iter([3.0, -7.0])

    def program():
        padded = torch.empty(128)
        padded.numpy()[:] = next(leftovers)
        silu_forward[(1,)](torch.linspace(-1, 1, 100), padded, 100, BLOCK=128)
        return padded[:used].exp()

    result = compare_dumps(*(observing.record(tmp_path / name, program, task="statistics").folder for name in "ab"))
    assert result.verdict == verdict


@pytest.mark.parametrize("task", ["statistics", "overflow_check"])
@pytest.mark.parametrize("factor", [1.0, float("inf")])
def test_overflow_check_names_a_kernel_and_not_what_its_destination_held(tmp_path, monkeypatch, task, factor):
    monkeypatch.setitem(FAULT, "forward", factor)
    result = check_overflow(dump_of(tmp_path, task=task))
    assert [suspect.name for suspect in result.suspects] == (["Triton.silu_forward.0.forward"] if factor > 1 else [])
    assert result.verdict == ("diverged" if factor > 1 else "agrees")


@interpreted
def put(pointer, value):
    tl.store(pointer, value)


@interpreted
def fetch(pointer, offset):
    return tl.load(pointer + offset)


def scatter(source, index, result, total, spare, stride, KEEP: tl.constexpr):
    row, here = fetch(index, tl.program_id(0)), source + stride
    value = tl.load(here).to(result.dtype.element_ty)
    block = tl.make_block_ptr(result + row, (1,), (1,), (0,), (1,), (0,))
    put(block, value)
    tl.atomic_add(total, value)
    if KEEP:
        tl.store(spare, value)


@pytest.mark.parametrize(("constants", "spare"), [((), True), ((("KEEP", True),), True), ((("KEEP", False),), False)])
def test_what_a_kernel_writes_is_read_from_its_source(constants, spare):
    access, pointers = access_of(scatter, constants), {"source", "index", "result", "total", "spare"}
    assert access.read & pointers == {"source", "index", "total"}
    assert access.written & pointers == {"result", "total"} | ({"spare"} if spare else set())


def test_the_probes_own_kernel_has_no_record(tmp_path):
    from probe.summary import triton_kernel

    launched = []

    class Launcher:
        run = triton_launches._noticed(lambda kernel, **_: launched.append(kernel.fn))

        def __init__(self, fn):
            self.fn = fn

    kernels = [Launcher(triton_kernel.summarise), Launcher(silu_forward)]
    dump = observing.record(tmp_path, lambda: [kernel.run(grid=(1,), warmup=False) for kernel in kernels])
    assert len(launched) == 2 and dump.names == ["Triton.silu_forward.0.forward"]


def test_triton_is_left_as_it_was(tmp_path):
    before = triton.JITFunction.run, interpreted.run, triton.runtime.Autotuner.run
    dump_of(tmp_path)
    assert (triton.JITFunction.run, interpreted.run, triton.runtime.Autotuner.run) == before


LIGER = """
import json, sys, torch
import triton.language as tl
from liger_kernel.ops import layer_norm, rms_norm
from liger_kernel.transformers import LigerCrossEntropyLoss, LigerLayerNorm, LigerRMSNorm
from torch import nn
from probe import PrecisionDebugger, compare_dumps, open_dump

def run(name, first, second, loss):
    model = nn.Sequential(nn.Linear(16, 16), first(16, eps=1e-6), nn.Linear(16, 32), second(32, eps=1e-6))
    torch.manual_seed(0)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    x, labels = torch.randn(6, 16), torch.randint(32, (6,))
    with PrecisionDebugger(dump_path=f"{sys.argv[1]}/{name}").record(model):
        loss()(model(x), labels).backward()
    return f"{sys.argv[1]}/{name}"

eager = run("eager", nn.RMSNorm, nn.LayerNorm, nn.CrossEntropyLoss)
fused = LigerRMSNorm, lambda size, eps: LigerLayerNorm(size, eps, bias=True), LigerCrossEntropyLoss
rms_norm.rsqrt = layer_norm.rsqrt = lambda x: tl.rsqrt(x)  # the interpreter has no libdevice
healthy = run("healthy", *fused)
rms_norm.rsqrt = lambda x: tl.rsqrt(x + 0.1)
faulty = run("faulty", *fused)
results = [compare_dumps(*pair) for pair in ((healthy, eager), (faulty, eager), (faulty, healthy))]
ops = {r.op: list(r.outputs) for r in open_dump(healthy).records() if r.op.startswith("Triton.")}
print(json.dumps([ops, [[r.verdict, *(s.op for s in r.suspects[:1])] for r in results], list(map(str, results))]))
"""


@pytest.mark.slow
def test_the_kernels_of_liger(tmp_path):
    if importlib.util.find_spec("liger_kernel") is None:
        pytest.skip("liger-kernel is not installed")
    (tmp_path / "liger.py").write_text(LIGER)
    command, environment = [sys.executable, tmp_path / "liger.py", tmp_path], os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    ops, verdicts, texts = json.loads(done.stdout)
    assert ops["Triton._rms_norm_forward_kernel"] == ["mutated.out.Y_ptr", "mutated.out.RSTD_ptr"] and len(ops) >= 5
    assert verdicts == [["agrees"], *[["diverged", "Triton._rms_norm_forward_kernel"]] * 2], texts
