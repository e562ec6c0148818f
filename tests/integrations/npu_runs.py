"""Scaled training on the simulated NPU, which cannot be taken out of a process again.

Run as `python -m tests.integrations.npu_runs FOLDER`. Prints how often the probe read the scale, as JSON.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import torch
from torch import nn

from probe import PrecisionDebugger
from tests.support import fake_torch_npu


def train(folder, device, scale):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    scaler = torch.amp.GradScaler(device, init_scale=scale)
    batches = torch.randn(3, 8, 16).to(device).unbind()
    with PrecisionDebugger(dump_path=folder / device).record(model):
        for batch in batches:
            scaler.scale(model(batch).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()


def main(folder):
    fake_torch_npu.install()
    train(folder, "cpu", 64.0)
    scaler = torch.amp.GradScaler
    with mock.patch.object(scaler, "get_scale", autospec=True, side_effect=scaler.get_scale) as get_scale:
        train(folder, "npu", 1000.0)
    print(json.dumps({"reads": get_scale.call_count}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
