"""Small models that several test files share."""

import torch
import torch.nn.functional as F
from torch import nn


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.act, self.fc2 = nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4)

    def forward(self, x):
        return self.fc2(self.act(self.fc1(x))) + x


class Block(nn.Module):
    def __init__(self, width=16, heads=2):
        super().__init__()
        self.heads = heads
        self.norm1, self.qkv, self.proj = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(inplace=True), nn.Linear(2 * width, width))

    def forward(self, x):
        q, k, v = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.qkv(self.norm1(x)).chunk(3, -1)
        )
        scores = q @ k.mT / q.shape[-1] ** 0.5
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=x.device).triu(1)
        mixed = F.softmax(scores.masked_fill(future, -torch.inf), dim=-1) @ v
        x = x + self.proj(mixed.transpose(1, 2).flatten(2))
        hidden = self.mlp(self.norm2(x))
        hidden += x * x
        return hidden


class Transformer(nn.Module):
    def __init__(self, layers=2):
        super().__init__()
        self.embed, self.head = nn.Embedding(32, 16), nn.Linear(16, 32, bias=False)
        self.blocks = nn.ModuleList(Block() for _ in range(layers))
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten())


def leaf(*shape, **options):
    return torch.randn(*shape, requires_grad=True, **options)


def train(model):
    """Forward and backward, for a model of width 4."""
    x = leaf(2, 3, 4)
    y = model(x)
    y.square().sum().backward()
    return y, x.grad


_OPS = [
    lambda a, b: a * b,
    lambda a, b: a * a + b,
    lambda a, b: a @ b.t(),
    lambda a, b: a.t(),
    lambda a, b: a[:1].expand(4, 4),
    lambda a, b: a.float(),
    lambda a, b: (a + 1).add_(b),
    lambda a, b: (a + 1)[:].add_(b),
    lambda a, b: torch.where(a > 0, a, b),
    lambda a, b: torch.cat([a, b, a]).chunk(3)[1],
    lambda a, b: (a.double() - b.bfloat16() + a.argmax(0)).float(),
]


class Arbitrary(nn.Module):
    def __init__(self, choose, depth):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4))
        self.inner = Arbitrary(choose, depth - 1) if depth else None
        self.plan = [(choose.choice([*_OPS, *[self.inner] * depth * 2]), choose.random()) for _ in range(5)]

    def forward(self, a, b):
        values = [a, b, self.weight]
        for op, share in self.plan:
            values.append(op(values[-1], values[int(share * len(values))]))
        return values[-1] + values[-3]
