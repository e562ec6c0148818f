"""What cannot be replayed is never called, and never looks like a pass."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from probe.analysis.replay import replay
from probe.forms import Symbol
from tests.support.kernel_faults import Kernels, aten, backward, outcomes, randn, record, replays, scaled


@pytest.fixture
def exp(tmp_path):
    return replays(record(tmp_path / "dump", lambda: randn(4).exp()))["Tensor.exp.0.forward"][0]


def test_each_refusal_has_its_reason_and_leaves_the_random_state_alone(tmp_path):
    def program():
        x = randn(1, 2, 4, 8)
        F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
        F.rrelu(x, training=True)
        torch.empty(3)
        x.as_strided((2,), (1,), 5)
        x.clone().apply_(abs)
        torch.eye(3).to_sparse().sum()
        torch.tensor(list(range(1000)))
        torch.vmap(torch.sin)(x)
        with pytest.raises(RuntimeError):
            x.view(7)

    dump = record(tmp_path, program)
    before = torch.get_rng_state()
    found = outcomes(dump)
    assert torch.equal(torch.get_rng_state(), before)
    for name, words in {
        "Torch.randn": "random",
        "Functional.scaled_dot_product_attention": "random",
        "Functional.rrelu": "random",
        "Torch.empty": "uninitialised",
        "Tensor.as_strided": "memory outside",
        "Tensor.apply_": "runs code",
        "Tensor.sum": "sparse",
        "Torch.tensor": "cannot hold",
        "Torch.sin": "transform",
        "Tensor.view": "did not return",
    }.items():
        outcome = found[f"{name}.0.forward"]
        assert (outcome.status, words in outcome.reason) == ("not_checked", True), (name, outcome)


@pytest.mark.parametrize("op", ["Torch.save", "Torch.from_file", "Aten.from_file", "Torch.os.mkdir", "os.mkdir"])
def test_a_name_in_a_dump_is_not_code(tmp_path, exp, op):
    path = str(tmp_path / "made")
    for inputs in ({"0": path}, {"0": exp.inputs["0"], "1": path}, {"0": path, "1": True, "2": 4}):
        outcome = replay(dataclasses.replace(exp, op=op, inputs=inputs))
        assert outcome.status == "not_checked"
        assert "unknown" in outcome.reason or "touches files" in outcome.reason
    assert not (tmp_path / "made").exists()


def test_a_symbol_names_nothing_but_a_dtype_or_layout(exp):
    def with_dtype(name):
        return dataclasses.replace(exp, op="Tensor.sum", inputs={**exp.inputs, "dtype": Symbol(name, "torch")})

    assert "cannot hold" in replay(with_dtype("torch.load")).reason
    assert "has shape" in replay(with_dtype("torch.float32")).reason


def test_collectives_and_bad_arguments_are_not_checked(exp):
    assert "collective" in replay(dataclasses.replace(exp, op="Distributed.all_reduce")).reason
    outcome = replay(dataclasses.replace(exp, inputs={**exp.inputs, "1": 3}))
    assert (outcome.status, "TypeError" in outcome.reason) == ("not_checked", True)


def test_the_callers_modes_do_not_reach_a_replay(tmp_path):
    pairs = replays(record(tmp_path, lambda: backward(randn(8, 8, grad=True) @ randn(8, 8))))
    record_, forward = pairs["Tensor.matmul.0.backward"]
    assert "forward call" in replay(record_).reason
    with Kernels({aten.mm: scaled(2)}), torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert replay(record_, forward).status == "passed"
