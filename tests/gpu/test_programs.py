"""Programs that use what only a GPU has. `observe` runs each with and without the probe, and demands equal bits."""

import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from tests.capture.models import Mlp, leaf
from tests.devices.runs import missing
from tests.support import observing

CAPTURED = {"a graph was being captured"}


@pytest.fixture
def observe(tmp_path):
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield lambda program, make=lambda: None: observing.observe(tmp_path / "dump", program, make, task="statistics")
    torch.use_deterministic_algorithms(False)
    torch.compiler.reset()


def gpu_mlp():
    return Mlp().cuda()


def batch():
    return torch.randn(2048, 4).cuda()


def test_training_with_a_fused_optimizer_and_a_loss_scaler(observe):
    def program(model):
        optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler("cuda")
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = F.dropout(model(batch())).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return loss, torch.cuda.get_rng_state()

    assert not missing(observe(program, gpu_mlp))


def test_a_capture_that_lasts_a_second_after_a_recorded_warm_up(observe):
    def program(model):
        x, graph, side = batch(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            model(x).sum().backward()
        torch.cuda.current_stream().wait_stream(side)
        model.zero_grad()
        with torch.cuda.graph(graph):
            time.sleep(1)
            y = model(x)
            y.sum().backward()
        x.mul_(2)
        graph.replay()
        return y.clone()

    dump = observe(program, gpu_mlp)
    assert missing(dump) == CAPTURED and any("was replayed" in note for note in dump.notes)
    assert dump["Tensor.clone.0.forward"].outputs["0"].max == dump.result.max().item()


def test_make_graphed_callables(observe):
    def program(model):
        x = batch().requires_grad_()
        y = torch.cuda.make_graphed_callables(model, (batch().requires_grad_(),))(x)
        y.square().sum().backward()
        return y.clone(), x.grad

    assert missing(observe(program, gpu_mlp)) == CAPTURED


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_training(observe, mode):
    def program(model):
        compiled = torch.compile(model, mode=mode)
        for _ in range(4):
            model.zero_grad()
            loss = compiled(batch()).square().mean()
            loss.backward()
        return loss.detach().clone()

    assert any(record.opaque for record in observe(program, gpu_mlp).records)


def test_flex_attention(observe):
    from torch.nn.attention.flex_attention import flex_attention

    def program():
        query, key, value = (leaf(2, 4, 128, 64, device="cuda") for _ in range(3))
        output = torch.compile(flex_attention)(query, key, value, score_mod=lambda score, b, h, i, j: score + i - j)
        output.square().sum().backward()
        return output, value.grad

    assert not missing(observe(program))


def test_a_side_stream(observe):
    def program(model):
        x = batch()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)  # a summary that was launched on another stream would read too early
            y = model(x).tanh()
            y.sum().backward()
        torch.cuda.synchronize()
        return y

    dump = observe(program, gpu_mlp)
    assert dump["Tensor.tanh.0.forward"].outputs["0"].max == dump.result.max().item()
    assert not missing(dump)


def test_a_non_blocking_copy_to_the_host(observe):
    def program():
        x = torch.full((2**22,), 7.0, device="cuda")
        torch.cuda._sleep(10**8)
        copy = x.to("cpu", non_blocking=True)
        torch.cuda.synchronize()
        return copy

    assert observe(program)["Tensor.to.0.forward"].outputs["0"].min == 7


def test_a_float8_matmul(observe):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no float8")

    def program():
        left, right = (torch.randn(256, 256).cuda().to(torch.float8_e4m3fn) for _ in range(2))
        one = torch.ones((), device="cuda")
        return torch._scaled_mm(left, right.t(), one, one, out_dtype=torch.bfloat16)

    dump = observe(program)
    assert not missing(dump) and dump.records[-1].inputs["0"].dtype == "float8_e4m3fn"


def test_generate_with_a_static_cache(observe):
    pytest.importorskip("transformers", reason="the model comes from transformers")
    from tests.gpu.models import llama

    def program(model):
        options = {"max_new_tokens": 6, "do_sample": False, "use_cache": True, "cache_implementation": "static"}
        return model.generate(torch.randint(3, 512, (1, 8)).cuda(), **options)

    assert observe(program, lambda: llama().cuda().eval()).records


@pytest.fixture
def nccl(tmp_path):
    """One rank, which goes through all of NCCL's streams and works."""
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1, device_id=torch.device("cuda:0"))
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_data_parallel_training(observe, nccl, wrapper):
    from torch.distributed.fsdp import fully_shard

    def program():
        model = nn.parallel.DistributedDataParallel(gpu_mlp()) if wrapper == "DDP" else fully_shard(gpu_mlp())
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(2):
            loss = model(batch()).square().mean()
            loss.backward()
            optimizer.step()
        return loss

    dump = observe(program)
    assert wrapper != "DDP" or dump.where(op="Distributed.all_reduce")[-1].outputs["mutated.0"].missing is None


def test_a_collective_inside_compiled_graphs(observe, nccl):
    from torch.distributed._functional_collectives import all_reduce

    def program():
        step = torch.compile(lambda x: all_reduce(x.sin(), "sum", dist.group.WORLD).cos(), mode="reduce-overhead")
        return [step(batch()).clone() for _ in range(4)]

    assert observe(program).records


@pytest.mark.parametrize("device", [None, "cuda:0"])
def test_coalesced_collectives(observe, nccl, device):
    def program():
        tensors = [batch(), batch()]
        with dist._coalescing_manager(device=device and torch.device(device), async_ops=True) as manager:
            for tensor in tensors:
                dist.all_reduce(tensor)
        manager.wait()
        return tensors

    dump = observe(program)
    assert any(record.op.startswith("Distributed.all_reduce") for record in dump.records) and not missing(dump)


def test_a_device_side_assert_reaches_the_program(tmp_path):
    script = """
import sys, torch
from probe import PrecisionDebugger
with PrecisionDebugger(dump_path=sys.argv[1]).record():
    table = torch.ones(5000, device="cuda")
    table[torch.tensor([9999], device="cuda")].sum().item()
"""
    ending = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True, cwd=Path(__file__).parents[2]
    )
    assert ending.returncode and "device-side assert" in ending.stderr
    assert observing.Recording(tmp_path).has("Torch.ones.0.forward")
