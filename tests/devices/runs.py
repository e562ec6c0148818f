"""Programs that run on any device, for the tests of the simulated NPU and of a GPU."""

import math

import pytest
import torch

from probe.records import tensors_of
from tests.capture.models import Transformer
from tests.support.observing import bits, observe, record

TASKS = ["statistics", "tensor"]


def train_on(folder, where, **settings):
    def program(model):
        loss = model(torch.randint(32, (4, 40)).to(where))
        loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1, foreach=False).step()
        return loss

    def make():
        model = Transformer().to(where)
        model.head.weight = model.embed.weight
        return model

    return observe(folder, program, make, **settings)


def known_tensors():
    values = torch.randn(3, 5000, generator=torch.Generator().manual_seed(0)) * 20
    values[0, :3] = torch.tensor([math.nan, -math.inf, torch.finfo(torch.float32).min])
    floats = [values.to(dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64)]
    return [*floats, values[1:].long(), values[1:].to(torch.int16), values > 0, values[:, :0], values[1, 1]]


def summarise_on(folder, where, task="statistics", make=known_tensors):
    tensors = [tensor.to(where) for tensor in make()]
    return record(folder, lambda: [tensor.t() for tensor in tensors], task=task)


def assert_same_summaries(on_device, on_host):
    for got, expected in zip(on_device.records, on_host.records, strict=True):
        got, expected = got.outputs["0"], expected.outputs["0"]
        assert got.device != expected.device == "cpu" and got._summary["digest"] == expected._summary["digest"]
        for name in ("max", "min", "mean", "norm", "nan_count", "inf_count"):
            assert getattr(got, name) == pytest.approx(getattr(expected, name), rel=1e-5, nan_ok=True)
        sketch = expected._summary["sketch"]
        assert got._summary["sketch"] == pytest.approx(sketch, abs=1e-5 * expected._summary["sketched_norm"])
        assert not expected.has_values or bits(got.load()) == bits(expected.load())


def missing(recording):
    """Why tensors have no statistics."""
    sides = (side for record in recording.records for side in (record.inputs, record.outputs))
    return {info.missing for side in sides for _, info in tensors_of(side)} - {None}
