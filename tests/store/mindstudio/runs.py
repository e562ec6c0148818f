"""Runs that either tool can record. The model has what the peer gets wrong or leaves out."""

import json

import torch
import torch.nn.functional as F
from torch import nn


class _SteeperBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(gradient.numpy() * 1.02)


class Projection(nn.Linear):
    is_faulty = False

    def forward(self, x):
        return F.linear(x, _SteeperBackward.apply(self.weight) if self.is_faulty else self.weight, self.bias)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(8, 16), nn.GELU(), Projection(16, 8)
        self.gate, self.skip, self.head = nn.Linear(8, 8), nn.Identity(), nn.Linear(8, 8)
        self.gain = 1.0

    def forward(self, x):
        x = self.skip(x) + self.down(self.act(self.up(x)))  # 3-D, so each `linear` makes several autograd nodes
        x = F.relu(self.gate(x), inplace=True) * self.gain
        scores = (x @ x.transpose(1, 2)).masked_fill(torch.ones(6, 6).triu(1).bool(), -torch.inf)
        x = F.layer_norm(F.softmax(scores.float(), dim=-1).to(x.dtype) @ x + x, (8,), eps=1e-3)
        return self.head(x.reshape(-1, 8))  # 2-D and square, so only its values show the weight's gradient transposed


def train(make_debugger, folder, variant, *, task="statistics", level="mix", steps=1):
    """`variant` is healthy, bfloat16, gelu, gradient, weights, data, overflow or accumulating."""
    torch.manual_seed(0)
    model, x, labels = Block(), torch.randn(4, 6, 8), torch.arange(24) % 8
    model.act.approximate = "tanh" if variant == "gelu" else "none"
    model.down.is_faulty = variant == "gradient"
    model.gain = 1e6 if variant == "overflow" else 1.0
    model.gate.weight.data *= 1.01 if variant == "weights" else 1.0
    dtype = {"bfloat16": torch.bfloat16, "overflow": torch.float16}.get(variant, torch.float32)
    x = (x + 0.1 * (variant == "data")).to(dtype).requires_grad_()
    optimizer = torch.optim.SGD(model.to(dtype).parameters(), lr=0.1)
    kind = "statistics" if task in ("md5", "xor") else task
    block = {"summary_mode": task} if task != kind else {}
    folder.mkdir(parents=True)
    config = folder / "config.json"
    config.write_text(json.dumps({"task": kind, "level": level, "dump_path": str(folder), kind: block}))
    debugger = make_debugger(config_path=str(config))
    for _ in range(steps):
        debugger.start(model)
        logits = model(x)
        if level == "debug":
            debugger.save({"all": logits, "count": 3}, "logits")
        F.cross_entropy(logits, labels).backward()
        if steps > 1 and variant != "accumulating":
            optimizer.step()
            optimizer.zero_grad()
        debugger.stop()
        debugger.step()
    config.unlink()
    return folder
