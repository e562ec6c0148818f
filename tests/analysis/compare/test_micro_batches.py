"""Under gradient accumulation, a fault in the loss leaves every record of the model paired with its own micro-batch."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from probe import compare_dumps

OF_THE_LOSS = ("mse_loss", "flip", "tanh", "float", "Checkpointed.forward")  # the last returns it in one run


class Checkpointed(nn.Module):
    def __init__(self, blocks, reentrant):
        super().__init__()
        self.blocks, self.reentrant = blocks, reentrant

    def forward(self, mask, x, wanted=None):
        x = self.blocks[0](x * mask)
        for block in self.blocks[1:]:
            x = checkpoint(block, x, use_reentrant=self.reentrant)
        return x if wanted is None else F.mse_loss(x, wanted)


def accumulating(loss_of, same_batches):
    def run(model, x):
        for part in [x[:1]] * 4 if same_batches else x.split(1):
            loss = loss_of(model, torch.ones(1), part)
            loss.backward()
            loss.detach().isnan()
        for parameter in model.parameters():  # so many calls that they are not aligned in one table
            parameter.grad.abs().square().sum().sqrt().neg().exp()

    return run


def its_own_loss(model, mask, x):
    return model(mask, x, x.flip(1))


def with_a_cast(model, mask, x):
    return F.mse_loss(model(mask, x).float(), x.flip(1))


def the_same_outside(model, mask, x):
    return F.mse_loss(model(mask, x), x.flip(1))


def a_wrong_one_outside(model, mask, x):
    return F.mse_loss(model(mask, x).tanh(), x.flip(1))


@pytest.mark.parametrize(
    ("reentrant", "same_batches"), [(True, True), pytest.param(False, False, marks=pytest.mark.slow)]
)
def test_only_the_loss_is_left_without_a_partner(record, reentrant, same_batches):
    inside, outside, twin, faulty = (
        record(accumulating(loss, same_batches), edit=lambda blocks: Checkpointed(blocks, reentrant))
        for loss in (its_own_loss, the_same_outside, with_a_cast, a_wrong_one_outside)
    )
    for target, golden in ((twin, outside), (faulty, outside), (faulty, inside)):
        result = compare_dumps(target, golden)
        assert result.verdict == ("agrees" if target == twin else "diverged"), result
        left = [name for names in result.details["unmatched"].values() for name in names]
        assert not [name for name in left if not any(op in name for op in OF_THE_LOSS)]
