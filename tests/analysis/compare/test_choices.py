"""The margins of choices, against NumPy; and what they prove about a choice that differs."""

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.faults.programs import Program
from probe import PrecisionDebugger, compare_dumps, open_dump
from probe.analysis.compare.choices import decisions
from probe.analysis.dataflow import Dataflow
from tests.analysis.conftest import Call
from tests.support.kernel_faults import Kernels, aten


def recorded_decisions(folder, call):
    with PrecisionDebugger(dump_path=folder).record():
        call()
    (trace,) = open_dump(folder).traces()
    return decisions(Dataflow(trace), 0)


def compared(run, folder, **config):
    program = Program(run, ())
    return compare_dumps(*(program.record(variant, folder / variant, **config) for variant in ("twin", "golden")))


# Each call, the array whose rows it ranks from the largest down, and how many of a row's leads matter.
RANKINGS = {
    "argmax": (lambda x: x.argmax(-1), lambda a: a, 1),
    "argmax of all": (torch.argmax, lambda a: a.reshape(1, -1), 1),
    "argmin": (lambda x: torch.argmin(x, dim=0, keepdim=True), lambda a: -a.T, 1),
    "max": (lambda x: x.max(dim=1), lambda a: a, 1),
    "min": (lambda x: torch.min(x, 0), lambda a: -a.T, 1),
    "topk": (lambda x: x.topk(3), lambda a: a, 3),
    "smallest k": (lambda x: torch.topk(x, k=2, dim=0, largest=False), lambda a: -a.T, 2),
    "sort": (lambda x: x.sort(), lambda a: -a, None),
    "stable sort": (lambda x: torch.sort(x, stable=True, dim=0, descending=True), lambda a: a.T, None),
    "argsort": (lambda x: x.argsort(1, True), lambda a: a, None),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", RANKINGS)
def test_the_closest_decisions_are_kept(tmp_path, name, dtype):
    call, as_rows, leads = RANKINGS[name]
    x = torch.randn(40, 9, generator=torch.Generator().manual_seed(0)).to(dtype)
    rows = as_rows(x.float().numpy())
    margins = np.diff(np.sort(-rows), axis=1)[:, :leads].min(axis=1)
    kept = recorded_decisions(tmp_path, lambda: call(x))
    assert sorted(one.margin for one in kept.values()) == sorted(margins)[:16]
    for place, (margin, chosen) in kept.items():
        assert (margin, rows[place, chosen]) == (margins[place], rows[place].max())


@pytest.mark.parametrize("bound", [0.25, torch.linspace(-1, 1, 9)])
def test_the_closest_elements_of_a_comparison_are_kept(tmp_path, bound):
    x = torch.randn(40, 9, generator=torch.Generator().manual_seed(0))
    margins = np.abs(x.numpy() - np.asarray(bound, np.float32)).ravel()
    kept = recorded_decisions(tmp_path, lambda: x <= bound)
    assert {place: one.margin for place, one in kept.items()} == {at: margins[at] for at in margins.argsort()[:16]}


def test_margins_are_no_bulk_data_and_draw_no_random_numbers(tmp_path):
    x = torch.randn(2000, 50)
    x[:, :10] = -torch.inf
    state = torch.get_rng_state()
    with PrecisionDebugger(dump_path=tmp_path).record():
        x.sort(), x.argmax(0), x > 0, x.max(), x.long().argmax(), torch.max(x, x), x[:0].sort(), x[0, 0].argmax()
    (trace,) = open_dump(tmp_path).traces()
    assert 0 < trace.reader.length("heap") < 1000 and not trace.notes and torch.equal(state, torch.get_rng_state())


def runner_up_in_one_row(kernel, x, dim, *_):
    result = kernel(x, dim)
    result[5] = x[5].topk(2).indices[1]
    return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_faulty", [True, False])
def test_one_wrong_choice_among_many_is_no_flip(tmp_path, dtype, is_faulty):
    def run(variant):
        x, kernels = torch.randn(4000, 30), {aten.argmax: runner_up_in_one_row} if is_faulty else {}
        x = (x * (1 + 2e-7 * torch.randn(x.shape))).to(dtype) if variant == "twin" else x
        yield
        with Kernels(kernels if variant == "twin" else {}):
            x.argmax(-1)

    result = compared(run, tmp_path)
    if is_faulty:
        assert (result.suspects[0].op, result.suspects[0].cause) == ("Tensor.argmax", "computation")
        assert "in slice 5 it passes over" in result.suspects[0].reason
    else:
        assert result.verdict == "agrees"


@pytest.mark.parametrize(("lead", "verdict"), [(0.004, "agrees"), (1.0, "diverged")])
def test_a_flip_needs_a_margin_within_the_noise(tmp_path, lead, verdict):
    """One logit of 500,000 is raised, which the norm of the difference does not show."""

    def run(variant):
        logits = torch.randn(1, 500_000).clamp(max=3.0)
        logits[0, 7], logits[0, 9] = 4.0, 4.0 - lead
        if variant == "twin":
            logits[0, 9] = 4.0 + max(lead, 0.03)
        logits = logits.bfloat16() if variant == "twin" else logits
        yield
        logits.argmax(-1)

    result = compared(run, tmp_path)
    assert result.verdict == verdict
    assert ("not on a near tie: the margin is 1," if result.suspects else "9 against 7, margin 0.031") in str(result)


@pytest.mark.parametrize(("extra_draws", "verdict"), [(0, "agrees"), (1, "inconclusive")])
def test_another_draw_from_all_but_equal_odds_is_not_passed(tmp_path, extra_draws, verdict):
    def run(variant):
        odds = torch.rand(1, 1000)
        if variant == "twin":
            odds = odds * (1 + 2e-7)
            torch.rand(extra_draws)
        yield
        torch.multinomial(odds, 1)

    assert compared(run, tmp_path).verdict == verdict


def test_the_outcomes_name_the_first_other_token_and_its_margin(tmp_path):
    """The third sequence comes to a near tie with its second new token."""

    def run(variant):
        table = torch.eye(8).roll(1, 1)
        table[5, 0], table[5, 6] = 1.0, 1.001
        embedding = nn.Embedding.from_pretrained(table.bfloat16() if variant == "twin" else table)
        model, tokens = nn.Sequential(embedding, Call(lambda x: x * 2)), torch.tensor([[0], [1], [4]])
        yield
        for _ in range(3):
            tokens = model(tokens)[:, -1].argmax(-1, keepdim=True)

    result = compared(run, tmp_path)
    token = result.details["outcomes"]["token"]
    assert result.verdict == "agrees" and token["margin"] == pytest.approx(0.002, rel=1e-3)
    assert [token[key] for key in ("index", "sequence", "target", "golden")] == [1, 2, 0, 6]
    assert "new token 1 is the first that differs (sequence 2: 0 against 6, margin 0.002)" in str(result)


@pytest.mark.parametrize("is_faulty", [True, False])
def test_a_ranking_among_masked_scores(tmp_path, is_faulty):
    """As in beam search, where scores of -1e9 hide the noise of the others. The faulty kernel repeats an index."""

    def repeating(kernel, *args, **kwargs):
        values, indices = kernel(*args, **kwargs)
        return values, indices[:, :1].expand_as(indices).clone()

    def run(variant):
        scores = torch.randn(8, 3000) * 0.01 - 7
        scores = scores + 0.002 * torch.randn(scores.shape) if variant == "twin" else scores
        scores[:, 1000:] = -1e9
        yield
        with Kernels({aten.topk: repeating} if is_faulty and variant == "twin" else {}):
            scores.topk(6)

    result = compared(run, tmp_path)
    assert "repeats an index" in result.suspects[0].reason if is_faulty else result.verdict == "agrees"
