"""A job for torchrun that hangs in its second step, where rank 1 waits for data that never comes."""

import time

import torch
import torch.distributed as dist
from train import Transformer, loss_on_a_batch

dist.init_process_group("gloo")
torch.manual_seed(0)
model = Transformer()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(2):
    if step == 1 and dist.get_rank() == 1:
        time.sleep(3600)
    optimizer.zero_grad()
    loss = loss_on_a_batch(model)
    loss.backward()
    dist.all_reduce(loss.detach())
    optimizer.step()
