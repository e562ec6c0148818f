"""Small models, and the ways in which they are spread over ranks."""

import contextlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from probe import PrecisionDebugger


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(8, 24), nn.LayerNorm(8), nn.Linear(24, 8)

    def forward(self, x):
        return self.norm(self.down(F.gelu(self.up(x))) + x)


def batch(step, rank):
    return torch.randn(6, 8, generator=torch.Generator().manual_seed(100 * step + rank))


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def ddp(model, **options):
    return DistributedDataParallel(model, **options)


def fsdp(model):
    fully_shard(model.up, mesh=(whole := mesh()))
    return fully_shard(model, mesh=whole)


def tensor_parallel(model):
    return parallelize_module(model, mesh(), {"up": ColwiseParallel(), "down": RowwiseParallel()})


def train(model, folder=None, *, steps=2, same_data=False, backward=None, **config):
    """Returns the bits of every loss and of this rank's parameters. Without a folder, nothing is recorded."""
    debugger = folder and PrecisionDebugger(dump_path=folder, **config)
    optimizer, numbers = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False), []
    for step in range(steps):
        x = batch(step, 0 if same_data else dist.get_rank())
        with debugger.record(model) if debugger else contextlib.nullcontext():
            optimizer.zero_grad()
            loss = backward(model, x) if backward else plain_backward(model, x)
            optimizer.step()
        numbers.append(loss)
    numbers += [p.to_local() if hasattr(p, "to_local") else p for p in model.parameters()]
    return [number.detach().numpy().tobytes() for number in numbers]


def plain_backward(model, x):
    loss = (model(x) - x.flip(1)).square().mean()
    loss.backward()
    return loss
