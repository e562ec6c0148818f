"""One training step of a small model: eagerly, or through a backend that miscompiles one SiLU."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn


class Mlp(nn.Module):
    """A gated feed-forward block."""

    def __init__(self) -> None:
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(32, 64), nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x: torch.Tensor) -> Any:
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


def rough_silu(x: torch.Tensor) -> torch.Tensor:
    return x * torch.sigmoid(1.02 * x)


def faulty_backend(graph: fx.GraphModule, inputs: list[torch.Tensor]) -> Callable[..., Any]:
    graph.graph.find_nodes(op="call_function", target=F.silu)[-1].target = rough_silu
    graph.recompile()
    return graph.forward


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--compile", action="store_true")
torch.manual_seed(0)
model = nn.Sequential(Mlp(), Mlp())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
run = torch.compile(model, backend=faulty_backend) if parser.parse_args().compile else model
run(torch.randn(16, 32)).square().mean().backward()
optimizer.step()
