"""Small recorded runs with faults whose place is known."""

import contextlib
import csv
from dataclasses import replace

import torch
from torch import nn

from benchmarks.faults.kernels import Kernel, Swapped
from probe import PrecisionDebugger

BAD_CHANNELS = slice(40, 48)
NAN_AT = (2, 5, 70)
SUSPECT = "Functional.gelu.1.forward"
HOSTILE = (
    "</script><script>window['hacked']=1</script>",
    "<img src=x onerror=window['hacked']=1>",
    '=HYPERLINK("x","y")',
    "\x1b[2J\x1b]0;title\x07\r\n\u202e",
    "{{ 7 * 191 }}<!--模块",
)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act, self.down = nn.LayerNorm(32), nn.Linear(32, 96), nn.GELU(), nn.Linear(96, 32)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


def spoil_channels(op, *args, **kwargs):
    result = op(*args, **kwargs)
    result[..., BAD_CHANNELS] *= 1.05
    return result


def one_nan(op, *args, **kwargs):
    result = op(*args, **kwargs)
    result[NAN_AT] = torch.nan
    return result


GELU = Kernel((torch.ops.aten.gelu,), spoil_channels)


def record(
    path,
    *,
    faulty=(),
    kernel=GELU,
    lr=None,
    names=("a", "b", "c"),
    steps=1,
    ranks=1,
    dtype=torch.float32,
    tail=None,
    scale=None,
    **config,
):
    """`faulty` lists the (step, rank) in which the second block's GELU is wrong. `tail` is applied to the output.

    `kernel` is another fault there. With `lr`, the model is trained.
    """
    for rank in range(ranks):
        torch.manual_seed(0)
        model = nn.Sequential()
        for name in names:
            model.add_module(name, Block().to(dtype))
        fault = Swapped(replace(kernel, module=f"{names[1]}.act"), model)
        optimizer = lr and torch.optim.SGD(model.parameters(), lr)
        debugger = PrecisionDebugger(dump_path=path, **config)
        for step in range(steps):
            x = torch.randn(4, 16, 32).to(dtype)
            model.zero_grad()
            scaler = torch.amp.GradScaler("cpu", scale or 1.0, enabled=bool(scale))
            with debugger.record(model, rank_id=rank), fault if (step, rank) in faulty else contextlib.nullcontext():
                y = model(x)
                scaler.scale((tail(y) if tail else y).square().mean()).backward()
                if optimizer:
                    optimizer.step()
    return path


def read_table(folder):
    (path,) = folder.glob("*_result_*.csv")
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
