"""Summaries on a GPU are those of the host: from the Triton kernel, and from torch ops."""

import functools
import math
from unittest import mock

import pytest
import torch

from probe import compare_dumps
from probe.summary import device
from tests.capture.models import Mlp
from tests.devices.runs import TASKS, assert_same_summaries, summarise_on, train_on
from tests.monitor.outputs import OPS, monitor, rows, statistics
from tests.summary.test_summaries import FLOATS, OTHERS, assert_is_summary_of, assert_monitors_figures, samples
from tests.support.observing import record


@pytest.fixture(params=["Triton", "torch ops"])
def reducer(request):
    if request.param == "Triton":
        pytest.importorskip("triton", reason="Triton is not installed")
    with mock.patch.object(device, "has_triton", lambda: request.param == "Triton"):
        yield


def on_gpu(tensor):
    """With its strides, which `cuda()` would not keep for a view that has gaps or repeats."""
    memory = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()).cuda()
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@pytest.mark.parametrize("eps", [None, 9.0], ids=["dump", "monitor"])
@pytest.mark.parametrize("dtype", FLOATS + OTHERS, ids=str)
def test_every_sample(reducer, dtype, eps):
    tensors, results, notes = samples(dtype), {}, []
    summariser = device.DeviceSummariser(notes.append, notes.append)
    for index, tensor in enumerate(tensors):
        summariser.submit(on_gpu(tensor), functools.partial(results.__setitem__, index), eps=eps)
    summariser.drain()
    summariser.close()
    assert not notes
    for index, tensor in enumerate(tensors):
        if eps is None:
            assert_is_summary_of(results[index], tensor)
        else:
            assert_monitors_figures(results[index], tensor, eps)


@pytest.mark.parametrize("task", TASKS)
def test_a_recording_holds_the_hosts_summaries(reducer, tmp_path, task):
    on_device = summarise_on(tmp_path / "cuda", "cuda", task)
    assert_same_summaries(on_device, summarise_on(tmp_path / "cpu", "cpu", task))
    assert not on_device.notes


def test_a_run_is_unchanged_and_agrees_with_a_cpu_run(reducer, tmp_path):
    on_device, on_host = (train_on(tmp_path / where, where, task="statistics") for where in ("cuda", "cpu"))
    assert on_device.names == on_host.names
    assert compare_dumps(on_device.folder, on_host.folder).verdict == "agrees"


def test_a_tensor_of_over_two_billion_elements(reducer, tmp_path):
    count = 2**31 + 5
    if torch.cuda.mem_get_info()[0] < 3 * count:
        pytest.skip("needs 6 GB of the GPU's memory")
    tensor = torch.ones(count, dtype=torch.bfloat16, device="cuda")
    tensor[-2:] = torch.tensor([-4.0, math.nan])
    on_host = tensor.cpu()
    dumps = [record(tmp_path / one.device.type, one.flatten, task="statistics") for one in (tensor, on_host)]
    assert_same_summaries(*dumps)
    info = dumps[0].records[0].outputs["0"]
    assert (info.min, info.nan_count, info.norm) == (-4, 1, pytest.approx(math.sqrt(count + 14)))


def test_the_monitor_gives_each_gradients_true_figures(reducer, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.ReLU(), torch.nn.Linear(512, 4), Mlp()).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with monitor(tmp_path, "weight_grad").start(model, optimizer):
        model(torch.randn(64, 512, device="cuda")).square().mean().backward()
        optimizer.step()
    for name, parameter in model.named_parameters():
        found = rows(tmp_path, "weight_grad", module_name=name)
        assert found
        for row in found:
            figures = {op: float(row[op]) for op in OPS}
            assert figures == pytest.approx(statistics(parameter.grad), rel=1e-4, abs=1e-8)
