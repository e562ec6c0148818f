import gc
import os
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import dropout, nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.checkpoint import checkpoint

from probe import ProbeError, seed_all
from tests.support import torchscript
from tests.support.observing import bits


@pytest.fixture(autouse=True)
def restore(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    yield
    seed_all()
    torch.use_deterministic_algorithms(False)
    torch.backends.cudnn.deterministic = False


def draw():
    return bits(
        [random.random(), np.random.rand(2), torch.randn(2), torch.empty(2).uniform_(), F.dropout(torch.ones(64))]
    )


def test_equal_seeds_give_equal_draws():
    runs = [seed_all(seed) or [draw(), draw()] for seed in (1234, 1234, 5)]
    assert runs[0] == runs[1] != runs[2] and runs[0][0] != runs[0][1]


def test_mode_turns_on_deterministic_algorithms():
    seed_all()
    assert not torch.are_deterministic_algorithms_enabled()
    seed_all(mode=True)
    assert torch.are_deterministic_algorithms_enabled() and "CUBLAS_WORKSPACE_CONFIG" in os.environ


def test_is_enhanced_restarts_each_draw(record):
    seed_all(7, is_enhanced=True)
    dump = record(draw)
    assert dump.result == draw() == draw() and dump.has("Torch.randn.0.forward", "Tensor.uniform_.0.forward")
    seed_all(7)
    assert draw() != draw()


DROPOUTS = {
    "module": lambda: nn.Dropout(0.5),
    "in place": lambda: lambda x: F.dropout(x.clone(), p=0.5, inplace=True),
    "imported earlier": lambda: lambda x: dropout(x, 0.5, True),
    "channels": lambda: nn.Dropout1d(0.5),
    "alpha": lambda: nn.AlphaDropout(0.5),
    "checkpointed": lambda: lambda x: checkpoint(F.dropout, x, use_reentrant=False),
    "attention": lambda: lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    "transformer": lambda: nn.TransformerEncoderLayer(8, 2, 8, dropout=0.5),
    "attention weights": lambda: lambda x, layer=nn.MultiheadAttention(8, 2, 0.5): layer(x, x, x),  # noqa: B008
    "lstm": lambda: nn.LSTM(8, 8, 2, dropout=0.5),
    "packed gru": lambda: lambda x, layer=nn.GRU(8, 8, 2, dropout=0.5): layer(pack_sequence(list(x))),  # noqa: B008
}


@pytest.mark.parametrize("name", DROPOUTS)
def test_rm_dropout(record, name):
    layer, x = DROPOUTS[name](), torch.randn(4, 8, 8)
    seed_all(rm_dropout=True)
    state = torch.get_rng_state()
    assert bits(layer(x)) == bits(layer(x)) == bits(record(lambda: layer(x)).result)
    assert torch.equal(torch.get_rng_state(), state)
    seed_all()
    assert bits(layer(x)) != bits(layer(x))


def test_records_show_the_rate_that_was_used_and_keep_their_names(record):
    def program():
        x = F.dropout(torch.ones(1, 4, 4), 0.5)
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5), dropout(x, 0.5, True), nn.LSTM(4, 4)(x)

    names = record(program).names
    seed_all(rm_dropout=True)
    dump = record(program)
    assert dump.names == names
    assert dump["Functional.scaled_dot_product_attention.0.forward"].inputs["4"] == 0
    assert dump["Torch.dropout.0.forward"].inputs["1"] == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_rm_dropout_does_not_break_compilers():
    seed_all(rm_dropout=True)
    model, x = nn.Sequential(nn.Dropout(0.5)), torch.ones(64)
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(x), x)
    assert torch.equal(torchscript.script(model).eval()(x), x)


@pytest.mark.parametrize("arguments", [{"seed": -1}, {"seed": "1"}, {"seed": 2**32}, {"mode": "yes"}], ids=str)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ProbeError, match="must be"):
        seed_all(**arguments)


def test_torchscript_takes_no_later_function_for_a_discarded_wrapper():
    seed_all(rm_dropout=True, is_enhanced=True)
    seed_all()
    gc.collect()
    functions = [lambda: None for _ in range(5000)]
    assert not any(map(torch.jit._builtins._find_builtin, functions))
