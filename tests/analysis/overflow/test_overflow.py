import json

import pytest
import torch

from benchmarks.faults.kernels import MATMULS, Kernel, altered, aten
from benchmarks.faults.runs import Run
from benchmarks.faults.runs import record as record_model
from probe import open_dump
from probe.analysis.overflow import check_overflow
from probe.cli import main
from tests.analysis.conftest import Call, train

HALF = torch.float16


def with_activation(function):
    return lambda model: setattr(model[1], "act", Call(function))


def masked_softmax(fill, first_hidden=40):
    return lambda x: (x + torch.full((16, 96), fill, dtype=x.dtype).triu(first_hidden) - 30).softmax(-1)


@pytest.mark.parametrize("level", ["mix", "L1", "L0"])
@pytest.mark.parametrize(
    ("faulty", "healthy", "op", "phase"),
    [
        (lambda x: (x * 30).exp(), lambda x: x.exp(), "Tensor.exp", "forward"),
        (lambda x: x.log(), lambda x: (x.abs() + 1).log(), "Tensor.log", "forward"),
        (lambda x: x.relu().norm(dim=0).mul(0).sqrt() + x, lambda x: (x.relu() + 1).sqrt(), "Tensor.sqrt", "backward"),
        (lambda x: x * (x * 400).pow(2).mean().rsqrt(), lambda x: x * x.pow(2).mean().rsqrt(), "Tensor.pow", "forward"),
        (masked_softmax(-torch.inf, -3), masked_softmax(-torch.inf), "Tensor.softmax", "forward"),
    ],
    ids=["overflow", "log of a negative", "backward only", "absorbed without a NaN", "a wholly masked row"],
)
def test_the_maker_is_named_and_its_twin_is_quiet(record, level, faulty, healthy, op, phase):
    assert check_overflow(record(edit=with_activation(healthy), dtype=HALF, level=level)).verdict == "agrees"
    if level == "L0" and op == "Tensor.pow":
        return  # the Inf never leaves the module in the forward pass
    (suspect,) = check_overflow(record(edit=with_activation(faulty), dtype=HALF, level=level)).suspects
    assert (suspect.module, suspect.phase, suspect.op) == ("1.act", phase, "Call" if level == "L0" else op)


def test_an_inf_is_followed_to_its_harm(record):
    (suspect,) = check_overflow(record(edit=with_activation(lambda x: (x * 30).exp()), dtype=HALF, steps=2)).suspects[
        :1
    ]
    assert "becomes NaN in Functional.linear.3.forward" in suspect.reason
    assert "spoils the gradients" in suspect.reason
    assert suspect.spoils > 20


@pytest.mark.parametrize(
    "activation",
    [
        masked_softmax(-torch.inf),
        masked_softmax(torch.finfo(HALF).min),
        lambda x: x.masked_fill(x < -0.5, -torch.inf).softmax(-1),
        lambda x: (x + (x.detach() > -0.5).to(x.dtype).log()).softmax(-1),
        lambda x: (x + torch.tensor([0, -1e9]).repeat(48).half()).softmax(-1),
        lambda x: x * torch.where(x > 0, x.detach().log(), 0),
        lambda x: x.clamp(-65504, 65504),
        lambda x: x + (x.detach() * 30).exp().clamp(max=10),
    ],
    ids=[
        "-inf",
        "finfo.min",
        "masked_fill",
        "log of a mask",
        "-1e9 cast to half",
        "masked out by where",
        "clamp",
        "a bound of the model's",
    ],
)
def test_deliberate_infinities_are_no_finding(record, activation):
    assert check_overflow(record(edit=with_activation(activation), dtype=HALF)).verdict == "agrees"


def clamped_as_in_t5(x):
    limit = torch.where(x.isinf().any(), 65504 - 1000, 65504)
    return x.clamp(-limit, limit)


@pytest.mark.parametrize("clamp", [clamped_as_in_t5, lambda x: x.clamp(-6e4, 6e4), torch.nan_to_num])
def test_an_overflow_that_the_model_clamps_is_found(record, clamp):
    def checked(factor):
        edit = with_activation(lambda x: clamp(x * 300 * factor) / 6e4)
        return check_overflow(record(lambda model, x: model(x), edit=edit, dtype=HALF))

    (suspect,) = checked(300).suspects
    assert (suspect.module, suspect.op) == ("1.act", "Tensor.mul") and "is clamped to the end" in suspect.reason
    assert checked(3).verdict == "agrees"


@pytest.mark.parametrize("model", ["gpt2", "bert", "t5"])
def test_real_models_with_masks_are_quiet(tmp_path, model):
    assert check_overflow(record_model(Run(model, HALF), tmp_path)).verdict == "agrees"


@pytest.mark.parametrize("sign", [1, -1])
def test_saturation_is_found_without_any_inf(record, sign):
    def saturate(tensor):
        tensor[0, 0] = sign * 65504
        return tensor

    suspect = check_overflow(record(dtype=HALF, kernel=Kernel(MATMULS, altered(saturate), "2.down"))).suspects[0]
    assert (suspect.module, suspect.op) == ("2.down", "Functional.linear")
    assert "pinned" in suspect.reason


def test_nan_in_data_or_weights_is_called_that(record):
    def poisoned(model, x):
        x.numpy()[0, 0, 0] = float("nan")
        train(model, x)

    for options, cause, module in (
        ({"run": poisoned}, "input data", "0.norm"),
        ({"edit": lambda m: m[1].up.weight[0].fill_(torch.inf)}, "weights", "1.up"),
    ):
        (suspect,) = check_overflow(record(**options)).suspects
        assert (suspect.cause, suspect.module) == (cause, module)


def test_the_task_keeps_the_tensors_of_the_maker_alone(record):
    fault = Kernel((aten.gelu_backward,), altered(lambda t: t / 0), "1.act", "backward")
    path = record(
        task="overflow_check", kernel=fault, edit=lambda m: setattr(m[0], "act", Call(masked_softmax(-torch.inf)))
    )
    kept = {r.name: r for r in open_dump(path).records() if any(t.has_values for t in r.outputs.values())}
    assert list(kept) == ["Functional.gelu.0.forward", "Functional.gelu.0.backward"]
    assert kept["Functional.gelu.0.backward"].outputs["0"].load().isinf().any()
    assert check_overflow(path).suspects[0].name == "Functional.gelu.0.backward"


def test_the_command(record, capsys):
    for options, status in (({}, 0), ({"edit": with_activation(torch.log)}, 1), ({"task": "structure"}, 3)):
        assert main(["overflow_check", str(record(**options)), "--json"]) == status
        assert bool(json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["suspects"]) == (status == 1)
