"""The work of `compare` grows in step with the records. It is counted in Python calls, and not timed."""

import sys

import pytest
import torch
from torch import nn

from probe import compare_dumps
from tests.support.observing import record


def accumulating(folder, layers, foreach, *, autocast):
    torch.manual_seed(0)
    model = nn.ModuleList(nn.Linear(8, 8) for _ in range(layers))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=foreach)

    def step(model):
        for x in torch.randn(2, 8, 8):
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                for layer in model:
                    x = x + 0.01 * layer(x)
            x.float().square().mean().backward()
        optimizer.step()

    return record(folder / f"{layers}-{autocast}", step, model, task="statistics").folder


@pytest.mark.parametrize("foreach", [False, True])
def test_many_layers_of_one_shape_with_accumulated_gradients(tmp_path, foreach):
    def calls(layers):
        dumps, count = [accumulating(tmp_path, layers, foreach, autocast=on) for on in (True, False)], 0

        def note(*_):
            nonlocal count
            count += 1

        sys.setprofile(note)
        try:
            assert compare_dumps(*dumps).verdict == "agrees"
        finally:
            sys.setprofile(None)
        return count

    calls(2)  # for the imports and tables
    assert calls(160) < 5 * calls(40)
