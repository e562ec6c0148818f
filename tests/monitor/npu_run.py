"""Monitors one model on the host and on a simulated NPU, and prints the transfers of a step. A process of its own."""

import math
import sys
from pathlib import Path

import torch

from tests.monitor.models import batch, loss_of, mlp
from tests.monitor.outputs import ALL, monitor
from tests.support import fake_npu

if __name__ == "__main__":
    fake_npu.install()
    for device in ("cpu", "npu"):
        model, batches = mlp().to(device), [batch(step).to(device) for step in range(2)]
        optimizer = torch.optim.Adam(model.parameters(), foreach=False)
        with monitor(Path(sys.argv[1]) / device, *ALL, options={"eps": 0.01}).start(model, optimizer):
            for x in batches:
                fake_npu.TRAFFIC.clear()
                loss_of(model, x).backward()
                optimizer.step()
            transfers = fake_npu.TRAFFIC["to host"]
            for odd in (math.inf, -math.inf, math.nan):
                model[1](torch.tensor([odd, 0, 2]).to(device))
            optimizer.step()
    print(transfers)
