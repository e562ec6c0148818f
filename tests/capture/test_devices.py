"""Recording on an accelerator: a simulated NPU, and CUDA where there is a GPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from probe import compare_dumps
from probe.records import tensors_of
from tests.capture.models import Mlp, leaf
from tests.capture.npu_runs import summarise_on, train_on
from tests.support.observing import Recording, bits

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU, and there is none")
TASKS = ["statistics", "tensor"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("npu")
    command = [sys.executable, "-m", "tests.capture.npu_runs", folder]
    (folder / "traffic.json").write_bytes(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    return folder


def assert_same_summaries(on_device, on_host):
    for got, expected in zip(on_device.records, on_host.records, strict=True):
        got, expected = got.outputs["0"], expected.outputs["0"]
        assert got.device != expected.device == "cpu" and got._summary["digest"] == expected._summary["digest"]
        for name in ("max", "min", "mean", "norm", "nan_count", "inf_count"):
            assert getattr(got, name) == pytest.approx(getattr(expected, name), rel=1e-5, nan_ok=True)
        sketch = expected._summary["sketch"]
        assert got._summary["sketch"] == pytest.approx(sketch, abs=1e-5 * expected._summary["sketched_norm"])
        assert not expected.has_values or bits(got.load()) == bits(expected.load())


@pytest.mark.parametrize("task", TASKS)
def test_an_npu_run_agrees_with_a_cpu_run(runs, task):
    dump = Recording(runs / f"npu-{task}")
    assert not dump.notes and dump["Functional.softmax.1.backward"].outputs["0"].device == "npu:0"
    assert not any(info.missing for record in dump.records for _, info in tensors_of(record.inputs | record.outputs))
    assert dump.names == Recording(runs / f"cpu-{task}").names
    assert compare_dumps(runs / f"npu-{task}", runs / f"cpu-{task}").verdict in ("identical", "agrees")


def test_a_faulty_npu_kernel_is_blamed(runs):
    result = compare_dumps(runs / "faulty-softmax", runs / "cpu-statistics")
    assert result.verdict == "diverged" and result.suspects[0].name == "Functional.softmax.0.forward"


@pytest.mark.parametrize("task", TASKS)
def test_summaries_on_an_npu_are_those_of_the_host(runs, task):
    on_device = Recording(runs / f"known-npu-{task}")
    assert_same_summaries(on_device, Recording(runs / f"known-cpu-{task}"))
    assert not on_device.notes


@pytest.mark.parametrize("op", ["sum", "amax", "mul"])
def test_a_faulty_device_op_does_not_corrupt_summaries(runs, op):
    on_device = Recording(runs / f"known-faulty-{op}")
    assert_same_summaries(on_device, Recording(runs / "known-cpu-statistics"))
    assert "summarised on the host" in on_device.notes[0]


def test_transfers_grow_with_batches_and_not_with_ops(runs):
    traffic = json.loads((runs / "traffic.json").read_text())
    few, one_batch, two_batches = (traffic[f"{calls}x100"] for calls in (10, 250, 500))
    assert (one_batch["to host"], one_batch["to device"]) == (few["to host"], few["to device"])
    assert one_batch["launches"] - few["launches"] == 2 * (250 - 10)  # one for each tensor
    assert (two_batches["to host"] - few["to host"], two_batches["to device"] - few["to device"]) == (2, 1)


@needs_cuda
@pytest.mark.parametrize("task", TASKS)
def test_summaries_on_cuda_are_those_of_the_host(tmp_path, task):
    on_device = summarise_on(tmp_path / "cuda", "cuda", task)
    assert_same_summaries(on_device, summarise_on(tmp_path / "cpu", "cpu", task))
    assert not on_device.notes


@needs_cuda
def test_a_cuda_run_is_unchanged_and_agrees_with_a_cpu_run(tmp_path):
    on_device, on_host = train_on(tmp_path / "cuda", "cuda"), train_on(tmp_path / "cpu", "cpu")
    assert on_device.names == on_host.names
    assert compare_dumps(on_device.folder, on_host.folder).verdict == "agrees"


@needs_cuda
def test_side_streams_autocast_and_random_state_on_cuda(observe):
    def program(model):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()), torch.autocast("cuda"):
            y = torch.nn.functional.dropout(model(leaf(64, 4, device="cuda")))
            y.sum().backward()
        torch.cuda.synchronize()
        return y, torch.cuda.get_rng_state()

    dump = observe(program, lambda: Mlp().cuda(), task="statistics")
    assert dump["Functional.dropout.0.forward"].outputs["0"].max == dump.result[0].max().item()
    assert dump.has("Functional.gelu.0.backward")
