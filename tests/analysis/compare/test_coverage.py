"""A verdict of "agrees" says why the records that were not compared do not matter."""

import re

import pytest
import torch
from torch import nn

from probe import PrecisionDebugger, compare_dumps, open_dump
from tests.analysis.compare.test_alignment import warm_up_first
from tests.analysis.conftest import train


def reason(target, golden, **options):
    result = compare_dumps(target, golden, **options)
    assert result.verdict == "agrees", result
    sentence = result.summary.partition("records compared.")[2].strip()
    counts = [int(number) for number in re.findall(r"\b(\d+) (?!of )", sentence)]
    left = result.coverage.target_only or result.coverage.golden_only
    assert counts == ([left] if left else []) or counts[0] == sum(counts[1:]) == left
    return sentence.removeprefix("That is enough: ")


def count(dump, kind):
    return sum(one.kind == kind and bool(one.module) for one in open_dump(dump).records())


def test_nothing_is_said_if_all_was_compared(record):
    assert reason(record(dtype=torch.float64), record()) == ""


def test_other_levels(record):
    def run(model, x):
        model(x).backward(x)

    mix, modules = record(run), record(run, level="L0")
    inside = f"other {count(mix, 'op')} lie inside calls whose results were compared."
    assert (reason(mix, modules), reason(modules, mix)) == (f"the {inside}", f"the golden's {inside}")


def test_modules_around_compared_ops(record):
    def run(model, x):
        with torch.no_grad():
            for _ in range(40):
                x = x.sin()
            model(x)

    mix, ops = record(run), record(run, level="L1")
    modules = "other 16 are of modules, whose ops the other run recorded instead."
    assert (reason(mix, ops), reason(ops, mix, bitwise=True)) == (f"the {modules}", f"the golden's {modules}")


def test_a_call_that_only_one_run_has_around_compared_ops(record):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.sin()

    wrapped, bare = (
        record(lambda model, x, sine=sine: model(sine(x))) for sine in (lambda x: Sine.apply(x), torch.sin)
    )
    assert reason(wrapped, bare) == "the other 1 is a call whose inner ops were compared."


class Actor(nn.Module):
    def forward(self, x):
        return x.sin().cos()


class Critic(nn.Module):
    def forward(self, x):
        return x.exp().log1p().tanh()


@pytest.mark.parametrize("level", ["mix", "L0"])
@pytest.mark.parametrize("is_wrapped", [False, True], ids=["bare", "each in a Sequential"])
@pytest.mark.parametrize(("second", "verdict"), [(Critic, "inconclusive"), (Actor, "agrees")])
def test_a_second_model_is_no_repeat_of_the_first(tmp_path, level, is_wrapped, second, verdict):
    def run(kind):
        (nn.Sequential(kind(), kind()) if is_wrapped else kind())(torch.arange(8.0))

    for name, extra_calls in (("target", 5), ("golden", 0)):
        with PrecisionDebugger(dump_path=tmp_path / name, level=level).record():
            for kind in [Actor] + [second] * extra_calls:
                run(kind)
    result = compare_dumps(tmp_path / "target", tmp_path / "golden")
    assert result.verdict == verdict, result


def test_extra_calls_are_told_apart(record):
    def with_a_view(model, x):
        x.view(-1)
        train(model, x)

    def with_a_log(model, x):
        x.view(-1), x.amax(), x.amin()
        train(model, x)

    golden = record()
    assert "repeat calls that were compared" in reason(record(warm_up_first), golden)
    assert reason(record(with_a_view), golden) == "the other 1 only views or casts a tensor."
    assert reason(record(with_a_log), golden) == (
        "of the other 3 records, 1 only views or casts a tensor, "
        "and 2 went unchecked, which is allowed while 60% of each run is covered."
    )


def test_a_step_that_one_run_lacks(record):
    longer, shorter = record(steps=3), record(steps=2, step=[0, 1])
    lone = len(list(open_dump(longer).records(step=2)))
    assert reason(longer, shorter).startswith(f"the other {lone} are in steps that the other run lacks")


def test_eager_against_compiled(record):
    def run(model, x):
        with torch.no_grad():
            model(x)

    try:
        compiled = record(run, edit=lambda model: torch.compile(model, backend="eager"))
    finally:
        torch.compiler.reset()
    assert reason(record(run), compiled).endswith("lie inside calls whose results were compared.")


class Flat(nn.Module):
    """The same model, as another author would write it."""

    def __init__(self, model):
        super().__init__()
        self.weights = nn.ParameterList(model.parameters())

    def forward(self, x):
        for first in range(0, len(self.weights), 6):
            scale, shift, up, up_bias, down, down_bias = (self.weights[first + at] for at in range(6))
            hidden = nn.functional.layer_norm(x, (32,), scale, shift) @ up.T + up_bias
            x = x + (nn.functional.gelu(hidden) @ down.T + down_bias)
        return x


@pytest.mark.parametrize("is_port_the_target", [True, False])
def test_a_port(record, is_port_the_target):
    def run(model, x):
        with torch.no_grad():
            model(x)

    runs = [record(run), record(run, edit=Flat)]
    sentence = reason(*(runs[::-1] if is_port_the_target else runs))
    assert sentence.endswith("have no counterpart, so the results that they lead to were compared instead.")
