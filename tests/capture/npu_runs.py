"""Makes the dumps of test_devices.py on the simulated NPU, which cannot be taken out of a process again.

Run as `python -m tests.capture.npu_runs FOLDER`. Prints what the probe added to the device's traffic, as JSON.
"""

import json
import math
import sys
from pathlib import Path
from unittest import mock

import torch

from probe.summary import device
from tests.capture.models import Transformer
from tests.support import fake_npu
from tests.support.observing import observe, record

aten = torch.ops.aten


def train_on(folder, where, **settings):
    def program(model):
        loss = model(torch.randint(32, (2, 5)).to(where))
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


def summarise_on(folder, where, task="statistics"):
    tensors = [tensor.to(where) for tensor in known_tensors()]
    return record(folder, lambda: [tensor.t() for tensor in tensors], task=task)


def added_traffic(folder, calls, elements):
    """Each call has one input and one output."""

    def program():
        for _ in range(calls):
            x.neg()

    x = torch.ones(elements).to("npu")
    fake_npu.TRAFFIC.clear()
    program()
    plain = fake_npu.TRAFFIC.copy()
    fake_npu.TRAFFIC.clear()
    with mock.patch.object(device, "_IDLE_SECONDS", 600):  # a busy machine must not look like an idle program
        record(folder, program, task="statistics")
    return fake_npu.TRAFFIC - plain


def main(folder):
    fake_npu.install()
    for task in ("statistics", "tensor"):
        for where in ("cpu", "npu"):
            train_on(folder / f"{where}-{task}", where, task=task)
            summarise_on(folder / f"known-{where}-{task}", where, task)
    with mock.patch.dict(fake_npu.FAULTS, {aten._softmax.out: lambda result: result.mul_(1.02)}):
        train_on(folder / "faulty-softmax", "npu", task="statistics")
    for name, op, factor in (("sum", aten.sum.IntList_out, 2), ("amax", aten.amax.out, 0), ("mul", aten.mul.out, 3)):
        with mock.patch.dict(fake_npu.FAULTS, {op: lambda result, factor=factor: result.mul_(factor)}):
            summarise_on(folder / f"known-faulty-{name}", "npu")
    sizes = [(10, 100), (250, 100), (500, 100), (10, 400_000)]
    print(json.dumps({f"{n}x{size}": added_traffic(folder / f"traffic-{n}-{size}", n, size) for n, size in sizes}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
