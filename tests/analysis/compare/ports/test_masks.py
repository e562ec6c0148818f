"""A finite fill in a mask is no large score, and so excuses no error in the attention weights."""

import pytest
import torch
from torch import nn

from probe import PrecisionDebugger, compare_dumps


class Attention(nn.Module):
    def __init__(self, names, scale=None, fill=None):
        super().__init__()
        torch.manual_seed(0)
        self.scale, self.fill = scale, fill
        for name in names:
            self.add_module(name, nn.Linear(32, 32))

    def forward(self, x):
        *projections, out = self.children()
        q, k, v = (projection(x) for projection in projections)
        if self.scale is None:
            return out(nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True))
        scores = (q @ k.mT * self.scale).masked_fill(torch.ones(12, 12).triu(1).bool(), self.fill)
        return out(scores.softmax(-1) @ v)


@pytest.mark.parametrize("fill", [-1e4, -1e9])
def test_a_small_fault_behind_a_finite_mask(tmp_path, fill):
    x = torch.randn(2, 12, 32, generator=torch.Generator().manual_seed(1))
    models = {"golden": Attention("qkvo"), "twin": Attention("abcd", 32**-0.5, fill)}
    for name, model in (models | {"faulty": Attention("abcd", 1.01 * 32**-0.5, fill)}).items():
        with torch.no_grad(), PrecisionDebugger(dump_path=tmp_path / name).record(model):
            model(x)
    verdicts = [compare_dumps(tmp_path / name, tmp_path / "golden").verdict for name in ("twin", "faulty")]
    assert verdicts == ["agrees", "diverged"]
