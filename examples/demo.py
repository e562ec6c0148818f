"""Records a small transformer twice, once with a faulty GELU kernel, and asks which op is to blame."""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from probe import PrecisionDebugger, seed_all


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, 4, batch_first=True)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        h = self.norm1(x)
        x = x + self.attention(h, h, h, need_weights=False)[0]
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self, vocabulary=100, width=64):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(4)))
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)))


class Device(TorchDispatchMode):
    """Stands for a device on which one call of GELU silently takes the tanh approximation."""

    def __init__(self, faulty_call):
        super().__init__()
        self.calls_left = faulty_call

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.gelu.default:
            self.calls_left -= 1
            if self.calls_left == -1:
                return op(*args, approximate="tanh")
        return op(*args, **(kwargs or {}))


def train_one_step(dump_path, device):
    seed_all(0)
    model, tokens = Transformer(), torch.randint(100, (2, 17))
    with PrecisionDebugger(dump_path=dump_path).record(model), device:
        F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train_one_step(Path(folder, "golden"), Device(faulty_call=-1))
        train_one_step(Path(folder, "target"), Device(faulty_call=2))
        print("$ msprobe compare target golden", flush=True)
        status = subprocess.run([sys.executable, "-m", "probe", "compare", "target", "golden"], cwd=folder).returncode
    sys.exit(status != 1)  # 1 means "diverged", which is the right answer here
