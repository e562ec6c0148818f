"""The figures of the outcomes, against the same figures worked out from the tensors, and what a flip leaves of them."""

import contextlib
import re

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.faults.kernels import Kernel, Swapped, aten
from benchmarks.faults.programs import Program, known
from probe import compare_dumps
from tests.analysis.conftest import Call


def compared(run, folder, **config):
    program = Program(run, ())
    return compare_dumps(*(program.record(variant, folder / variant, **config) for variant in ("twin", "golden")))


def test_the_figures_are_those_of_the_tensors(tmp_path):
    kept = {}

    def run(variant):
        model, x = known.mlp(), torch.randn(64, 32)
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        before = nn.utils.parameters_to_vector(model.parameters()).detach().numpy().copy()
        yield
        with known.lowered(variant):
            output = model(x)
        loss = output.float().square().mean()
        loss.backward()
        optimizer.step()
        kept[variant] = model, output, loss, before

    result, tensors = compared(run, tmp_path), []
    for model, output, _, before in kept.values():
        gradients = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
        update = nn.utils.parameters_to_vector(model.parameters()) - torch.from_numpy(before)
        tensors.append({"output": output.float(), "gradients": gradients, "update": update})
    outcomes = result.details["outcomes"]
    for kind, theirs in tensors[1].items():
        error = ((tensors[0][kind] - theirs).norm() / theirs.norm()).item()
        assert outcomes[kind]["error"] == pytest.approx(error, rel=0.3)
    assert [outcomes["loss"][run] for run in ("target", "golden")] == [loss.item() for _, _, loss, _ in kept.values()]
    assert result.verdict == "agrees" and "\nOutcomes: output off by " in str(result)


@pytest.mark.parametrize(("excess", "is_resolved"), [(1e-5, False), (0.01, True)])
def test_an_update_too_small_for_the_sketches_gets_a_bound_and_no_figure(tmp_path, excess, is_resolved):
    updates = {}

    def run(variant):
        model, x = nn.Linear(64, 64), torch.randn(8, 64)
        optimizer, before = torch.optim.SGD(model.parameters(), 1e-3), model.weight.detach().double()
        yield
        (model(x).square().mean() * (1 + excess * (variant == "twin"))).backward()
        optimizer.step()
        updates[variant] = model.weight.detach().numpy() - before.numpy()

    under, figure = re.search(r"update off by (under )?(\S+)", str(compared(run, tmp_path))).groups()
    ours, theirs = updates.values()
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    assert (under is None) == is_resolved
    assert float(figure) == pytest.approx(error, rel=0.4) if is_resolved else 0 < error < float(figure)


def test_modules_are_ranked_by_the_error_that_they_add(tmp_path):
    def run(variant):
        errors = (0.01, 0.2, 0.0, 0.05) if variant == "twin" else (0.0,) * 4
        model = nn.Sequential(*(Call(lambda x, e=e: x + e * torch.randn(64, 64)) for e in errors))
        x = torch.randn(64, 64)
        yield
        model(x)

    modules = compared(run, tmp_path, task="tensor").details["modules"]
    assert [entry["module"] for entry in modules][:3] == ["1", "3", "0"]
    assert modules[0]["added_error"] == pytest.approx(0.2, rel=0.1)


def test_the_first_other_token_is_named(tmp_path):
    def run(variant):
        logits = torch.tensor([0.0, 1.0, 1.001, -1.0]).to(torch.bfloat16 if variant == "twin" else torch.float32)
        yield
        logits.argmax()

    result = compared(run, tmp_path)
    assert result.verdict == "agrees" and "(step 0, 1 against 2, margin 0.001)" in str(result)


@pytest.mark.parametrize(("gain", "verdict"), [(1.0, "agrees"), (1e4, "inconclusive")])
def test_a_flip_inside_a_model_does_not_excuse_any_ending(tmp_path, gain, verdict):
    def run(variant):
        x, values = torch.randn(256, 4), torch.tensor([1.0, gain, 1.0, 1.0])
        x[:, 1], x[0] = -9, torch.tensor([2.999, 3.0, 0.0, 0.0])
        model, x = Call(lambda x: values[x.argmax(-1)]), x.bfloat16() if variant == "twin" else x
        yield
        model(x)

    assert compared(run, tmp_path).verdict == verdict


def test_data_that_may_follow_from_a_choice_leaves_a_doubt(tmp_path):
    def run(variant):
        scores = torch.tensor([0.0, 1.0, 1.001, -1.0]).to(torch.bfloat16 if variant == "twin" else torch.float32)
        observations = torch.randn(4, 32).numpy()
        yield
        torch.from_numpy(observations[scores.argmax().item()]).tanh()

    result = compared(run, tmp_path)
    assert result.verdict == "inconclusive" and "may or may not follow from a flip" in result.summary


@pytest.mark.parametrize("task", ["statistics", "tensor"])
def test_a_wrong_argmax_is_no_flip(record, task):
    def run(model, x):
        model(x)[0, :8].argmax(-1)

    def one_ulp_more(model):
        model[0].up.weight.mul_(1 + 2**-23)

    argmin = Kernel((aten.argmax,), lambda op, x, *rest: aten.argmin(x, *rest))
    golden = record(run, task=task)
    assert compare_dumps(record(run, edit=one_ulp_more, task=task), golden).verdict == "agrees"
    assert compare_dumps(record(run, edit=one_ulp_more, kernel=argmin, task=task), golden).verdict == "diverged"


def test_an_argument_that_does_no_harm_is_mentioned(tmp_path):
    def run(variant):
        x = torch.randn(64)
        yield
        x.clamp(max=50.0 if variant == "twin" else 60.0)

    assert "Tensor.clamp.0.forward has a different argument: max is 50.0" in str(compared(run, tmp_path))


@pytest.mark.parametrize(("factor", "verdict"), [(1.002, "agrees"), (1.05, "diverged")])
def test_attention_on_equal_inputs_gets_no_allowance_for_large_scores(tmp_path, factor, verdict):
    def run(variant):
        query, key, value = (torch.randn(3, 2, 2, 12, 64) * 3).bfloat16()
        kernel = Kernel((aten._scaled_dot_product_flash_attention_for_cpu,), off_at_random(factor - 1))
        yield
        with Swapped(kernel, nn.Module()) if variant == "twin" else contextlib.nullcontext():
            nn.functional.scaled_dot_product_attention(query, key, value)

    assert compared(run, tmp_path).verdict == verdict


def off_at_random(size):
    def kernel(op, *args, **kwargs):
        output, *rest = op(*args, **kwargs)
        return (output * (1 + size * torch.randn(output.shape))).to(output.dtype), *rest

    return kernel


def test_a_softmax_over_the_few_logits_that_a_mask_leaves(tmp_path):
    def run(variant):
        logits = torch.cat([torch.randn(50) + 30, torch.full((50000,), -torch.inf)])
        logits = logits.half().float() if variant == "twin" else logits
        yield
        logits.softmax(-1)

    assert compared(run, tmp_path).verdict == "agrees"


def test_the_largest_logits_may_be_the_smallest_in_size(tmp_path):
    def run(variant):
        logits = torch.randn(20000) * 8 - 30
        logits = logits + 0.02 * torch.randn(20000) * (variant == "twin")
        logits = logits.bfloat16() if variant == "twin" else logits
        yield
        logits.float().topk(50)

    assert compared(run, tmp_path).verdict == "agrees"


def test_two_logits_near_a_tie_are_no_far_ending(tmp_path):
    def run(variant):
        head, features = nn.Linear(768, 2, bias=False), torch.randn(1, 768)
        direction = nn.functional.normalize(torch.randn(768), dim=0)
        head.weight.data = torch.stack([direction, -direction])
        features += direction * (0.1 - features @ direction)
        if variant == "twin":  # an error like that of one rounding, but all in the direction that the head reads
            head, features = head.bfloat16(), (features + 0.1 * direction).bfloat16()
        yield
        head(features.clone())

    result = compared(run, tmp_path)
    assert result.verdict == "agrees" and result.details["outcomes"]["output"]["error"] > 0.3, result


def test_another_argument_is_mentioned_even_if_noise_hides_its_effect(tmp_path):
    def run(variant):
        model, x = (
            nn.Sequential(nn.Linear(32, 32), nn.GELU("tanh" if variant == "twin" else "none")),
            torch.randn(64, 32),
        )
        yield
        with known.lowered(variant):
            model(x)

    result = compared(run, tmp_path)
    assert result.verdict == "agrees" and "approximate is 'tanh', and in the golden 'none'" in str(result)


@pytest.mark.parametrize(
    ("extra", "verdict"), [(lambda y: y.detach().to("cpu"), "agrees"), (torch.sum, "inconclusive")]
)
def test_calls_that_change_no_value_do_not_count_against_coverage(tmp_path, extra, verdict):
    def run(variant):
        model, x = nn.Linear(8, 8), torch.randn(4, 8)
        yield
        y = model(x)
        for _ in range(10 if variant == "twin" else 0):
            extra(y)

    assert compared(run, tmp_path).verdict == verdict


def test_a_coarse_layer_is_ranked_by_what_it_does_to_the_residual_stream(tmp_path):
    """Both layers round to a grid. The second is only 1% off, but of a result that dwarfs the stream."""

    class Layer(nn.Module):
        def __init__(self, gain, step):
            super().__init__()
            self.gain, self.step = gain, step

        def forward(self, x):
            y = x.roll(1, -1) * self.gain
            return (y / self.step).round() * self.step if self.step else y

    def run(variant):
        steps = (0.05, 4.0) if variant == "twin" else (0, 0)
        model, x = nn.Sequential(Layer(0.1, steps[0]), Layer(100.0, steps[1])), torch.randn(64, 64)
        model.forward = lambda x: (x := x + model[0](x)) + model[1](x)
        yield
        model(x)

    assert [entry["module"] for entry in compared(run, tmp_path).details["modules"]] == ["1", "0"]
