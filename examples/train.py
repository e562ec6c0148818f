"""Trains a small transformer. It knows nothing of the probe; `--fault` swaps a kernel below the Python API."""

import argparse
import contextlib
import random

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
VOCABULARY, WIDTH = 100, 64


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, 4, batch_first=True)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        h = self.norm1(x)
        x = x + self.attention(h, h, h, need_weights=False)[0]
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(3)))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)))


def loss_on_a_batch(model):
    tokens = torch.randint(VOCABULARY, (8, 17))
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def approximate_gelu(x):
    return aten.gelu(x, approximate="tanh")


def gelu_with_a_bad_root(x):
    return aten.gelu(x) + 0 * (x + 1).sqrt()


def sum_in_any_order(gradient, indices, *rest):
    """As atomic additions do on an accelerator."""
    order = random.SystemRandom().sample(range(indices.numel()), indices.numel())
    return aten.embedding_dense_backward(gradient.flatten(0, -2)[order], indices.flatten()[order], *rest)


# The op, which of its calls goes wrong, and what runs in its place.
FAULTS = {
    "gelu": (aten.gelu.default, 1, approximate_gelu),
    "nan": (aten.gelu.default, 4, gelu_with_a_bad_root),
    "race": (aten.embedding_dense_backward.default, 0, sum_in_any_order),
}


class FaultyDevice(TorchDispatchMode):
    def __init__(self, op, call, kernel):
        super().__init__()
        self.op, self.calls_left, self.kernel = op, call, kernel

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls_left -= op is self.op
        if op is self.op and self.calls_left == -1:
            return self.kernel(*args)
        return op(*args, **(kwargs or {}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fault", choices=FAULTS)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = Transformer().to(getattr(torch, arguments.dtype))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with FaultyDevice(*FAULTS[arguments.fault]) if arguments.fault else contextlib.nullcontext():
        for step in range(2):
            optimizer.zero_grad()
            loss = loss_on_a_batch(model)
            loss.backward()
            print(f"step {step}: loss {loss.item():.6f}")
            optimizer.step()
