"""A monitored run in which one weight is corrupted at step 20, as by a bad bit of memory."""

import torch
from train import Transformer, loss_on_a_batch

from probe.monitor import TrainerMonitorV2

torch.manual_seed(0)
model = Transformer()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
config = {
    "output_dir": "monitored",
    "monitors": {"module": {"targets": ["blocks"]}, "weight_grad": {"enabled": True}},
    "alert": {"rules": [{"rule_name": "AnomalyNan"}, {"rule_name": "AnomalyTurbulence", "args": {"threshold": 10}}]},
}
with TrainerMonitorV2(config).start(model, optimizer):
    for step in range(22):
        if step == 20:
            model.blocks[1].up.weight.data[3, 5] *= 2**16
        optimizer.zero_grad()
        loss_on_a_batch(model).backward()
        optimizer.step()
