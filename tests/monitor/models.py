import torch
from torch import nn


def mlp(inplace=False):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 10), nn.ReLU(inplace), nn.Linear(10, 3))


def batch(step, rank=0, shape=(2, 4, 6)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1000 * step + rank))


def loss_of(model, x):
    return (model(x).float() - x[..., :3].sin()).square().mean()


def train(model, optimizer, steps, spike_at=None, rank=0):
    for step in range(steps) if isinstance(steps, int) else steps:
        optimizer.zero_grad()
        loss_of(model, batch(step, rank) * (100 if step == spike_at else 1)).backward()
        optimizer.step()


def run(watching, steps, spike_at=None, **arguments):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    with watching.start(model, optimizer, **arguments):
        train(model, optimizer, steps, spike_at)


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
