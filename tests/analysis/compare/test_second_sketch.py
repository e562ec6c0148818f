"""A fault in one channel is found in a tensor whose axis is a multiple of the sketch's width, as in any other."""

import numpy as np
import pytest
import torch
from torch import nn

from probe import PrecisionDebugger, compare_dumps, open_dump
from tests.support.kernel_faults import Kernels, altered, aten


def record(folder, width, dtype, channel=None):
    def negate(result):
        if channel is not None:
            result[:, channel] *= -1
        return result

    torch.manual_seed(0)
    model, x = nn.Linear(32, width).to(dtype), torch.randn(64, 32).to(dtype)
    with Kernels({aten.addmm: altered(negate)}), PrecisionDebugger(dump_path=folder).record(model), torch.no_grad():
        model(x)
    return folder


@pytest.mark.parametrize("width", [509, 512])
def test_each_wrong_channel_is_found(tmp_path, width):
    golden = record(tmp_path / "golden", width, torch.float32)
    assert compare_dumps(record(tmp_path / "twin", width, torch.bfloat16), golden).verdict == "agrees"
    faulty = (record(tmp_path / str(channel), width, torch.bfloat16, channel) for channel in range(12))
    assert {compare_dumps(target, golden).verdict for target in faulty} == {"diverged"}


@pytest.mark.parametrize("task", ["statistics", "overflow_check"])
def test_the_second_summary_is_that_of_the_transposed_elements(tmp_path, task):
    x = torch.randn(2 * 509, 3, 4).permute(1, 2, 0).requires_grad_()
    gradient = torch.randn(x.shape)
    transposed = [torch.from_numpy(np.reshape(t.detach().numpy(), (-1, 509)).T.copy()) for t in (x, gradient)]
    with PrecisionDebugger(dump_path=tmp_path, task=task).record():
        x.clone().backward(gradient)
        torch.stack(transposed)
    (trace,) = open_dump(tmp_path).traces()
    first, digests = trace.tensors["summary"][trace.records["first_input"]], trace.summaries["digest"]
    assert digests[trace.transposed[first[:2]]].tolist() == digests[trace.tensors["summary"][-3:-1]].tolist()
