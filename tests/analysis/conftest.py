import contextlib
import itertools

import pytest
import torch
from torch import nn

from benchmarks.faults.kernels import Swapped
from probe import PrecisionDebugger


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act, self.down = nn.LayerNorm(32), nn.Linear(32, 96), nn.GELU(), nn.Linear(96, 32)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def train(model, x):
    model(x).float().square().mean().backward()


@pytest.fixture
def record(tmp_path):
    """Records `run(model, x)` on three blocks. `edit` may return a wrapper to run instead."""
    numbers = itertools.count()

    def record(run=train, *, edit=None, kernel=None, dtype=torch.float32, steps=1, first_step=0, **config):
        torch.manual_seed(0)
        model, path = nn.Sequential(Block(), Block(), Block()).to(dtype), tmp_path / f"run{next(numbers)}"
        with torch.no_grad():
            wrapper = edit(model) if edit else None
        model = wrapper if isinstance(wrapper, nn.Module) else model
        kernels = Swapped(kernel, model) if kernel else contextlib.nullcontext()
        debugger = PrecisionDebugger(dump_path=path, **config)
        debugger.set_init_step(first_step)
        for step in range(steps):
            x = torch.randn(4, 16, 32, generator=torch.Generator().manual_seed(step)).to(dtype)
            with debugger.record(model), kernels:
                run(model, x)
        assert not kernel or kernels.hits
        return path

    return record
