"""What rules out agreement, what does not, and which comparison answers."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from probe import compare_dumps
from probe.report.files import write_report
from tests.analysis.compare.tokens import programs as p
from tests.analysis.compare.tokens.conftest import ROWS
from tests.analysis.compare.tokens.test_layouts import assert_agrees, assert_placed, forgets_the_past, spoiling

OTHERS = p.sequences(8, 6, seed=5)


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (OTHERS, "each run has tokens that the other lacks"),
        (ROWS[:2] + OTHERS, "each run has tokens that the other lacks"),
        ([row[:5] for row in ROWS], "only the golden has 4 tokens after position 4 of sequence 0"),
    ],
    ids=["other sequences", "some other sequences", "ends early"],
)
def test_tokens_without_a_partner_are_no_agreement(record, golden, rows, words):
    result = compare_dumps(record(p.left_padded, rows=rows), golden)
    assert result.verdict == "inconclusive" and words in result.summary


def test_a_last_token_and_a_further_sequence_may_go_without(record, golden):
    assert_agrees(compare_dumps(record(p.left_padded, rows=[row[:-1] for row in ROWS]), golden), 23)
    result = compare_dumps(record(p.left_padded, rows=ROWS + OTHERS[:1]), golden)
    assert result.verdict == "agrees" and "1 sequence of" in result.notes[0] and "only the target" in result.notes[0]
    assert result.summary.endswith("That is enough: each of the others is in a sequence that the golden does not have.")
    longer = compare_dumps(golden, record(p.left_padded, rows=[row[:-1] for row in ROWS]))
    assert "each of the others is the last of a sequence" in longer.summary


@pytest.mark.slow
def test_a_run_that_stops_half_way_through_the_model_is_no_agreement(record, golden):
    model = p.Trainer()
    model.layers, model.head = model.layers[:1], nn.Identity()
    result = compare_dumps(record(p.packed, model), golden)
    assert result.verdict in ("inconclusive", "diverged")


def test_a_text_that_was_tokenised_again(record, golden):
    rows = [ROWS[0], [*ROWS[1][:3], 38, 39, *ROWS[1][4:]], ROWS[2]]
    first = compare_dumps(record(p.left_padded, rows=rows), golden).suspects[0]
    assert (first.cause, first.evidence["position"], first.evidence["target_token"]["id"]) == ("input data", 3, 38)


@pytest.mark.slow
def test_a_missing_first_token(record, golden):
    first = compare_dumps(record(p.left_padded, rows=[row[1:] for row in ROWS]), golden).suspects[0]
    assert first.cause == "input data" and "the golden has 1 token of id 1 before it" in first.reason


@pytest.mark.slow
def test_stale_weights_and_another_scale(record, golden):
    stale, scaled = p.Trainer(), p.Trainer()
    stale.layers[2].attention.v.weight.data.add_(1e-3 * torch.randn(p.WIDTH, p.WIDTH))
    first = assert_placed(compare_dumps(record(p.packed, stale), golden), "layers.2.attention.v", 0, 0, "linear")
    assert first.cause == "weights"
    scaled.layers[1].attention.scale = 0.2
    first = assert_placed(compare_dumps(record(p.packed, scaled), golden), "layers.1.attention", 0, 1)
    assert first.cause == "argument" and "scale is 0.2" in first.reason


@pytest.mark.slow
def test_nan_in_one_token(record, golden):
    def spoil(module, inputs, output):
        output[0, 12] = torch.nan

    model = p.Trainer()
    model.layers[1].mlp[1].register_forward_hook(spoil)
    first = compare_dumps(record(p.packed, model), golden).suspects[0]
    assert (first.module, first.cause, first.evidence["position"]) == ("layers.1.mlp.1", "overflow", 3)


@pytest.mark.slow
def test_rotary_positions_may_count_the_padding(record, golden):
    def feed(model, rows):
        ids = p.padded(rows, "left")
        yield model(ids, attention_mask=ids != p.PAD)

    result = compare_dumps(record(feed), golden)
    assert_agrees(result)
    assert "what is made from them agrees" in result.notes[0]
    first = compare_dumps(record(functools.partial(p.decoded, shift=1)), golden).suspects[0]
    assert first.module == "layers.0.attention" and "the position 7, and the golden 6" in first.reason


@pytest.mark.slow
def test_sequences_that_only_begin_alike_differ_in_an_encoder(record):
    def encoder():
        model = p.Trainer()
        model.is_causal = False
        return model

    golden = record(p.one_batch, encoder())
    rows = [[*ROWS[0][:4], 5, 6], *ROWS]
    assert_agrees(compare_dumps(record(p.left_padded, encoder(), rows), golden))


@pytest.mark.slow
def test_a_reference_model_in_the_trainer_is_not_taken_for_the_policy(record):
    def feed(model, rows):
        reference = p.Trainer()
        reference.embed.weight.data.mul_(1.1)
        yield from p.one_batch(reference, rows)
        yield from p.one_batch(model, rows)

    assert_agrees(compare_dumps(record(p.packed), record(feed)))


@pytest.mark.slow
def test_log_probabilities_at_another_temperature(record):
    def trainer(model, rows):
        for logits in p.one_batch(model, rows):
            yield logits[:, :-1].log_softmax(-1)

    def sampler(model, rows, temperature=1.0):
        for logits in p.decoded(model, rows):
            yield (logits / temperature).log_softmax(-1)

    golden = record(trainer)
    assert_agrees(compare_dumps(record(sampler), golden))
    first = compare_dumps(record(functools.partial(sampler, temperature=0.7)), golden).suspects[0]
    assert "log_softmax" in first.op


def accumulate(model, rows, size, per_token=True):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for start in range(0, len(rows), size):
        (logits,), ids = p.one_batch(model, rows[start : start + size]), p.padded(rows[start : start + size], "right")
        loss = F.cross_entropy(logits[:, :-1].transpose(1, 2), ids[:, 1:], ignore_index=p.PAD, reduction="sum")
        count = sum(len(row) - 1 for row in rows) if per_token else (ids[:, 1:] != p.PAD).sum() * len(rows) / size
        (loss / count).backward()
    yield optimizer.step()


def test_micro_batches_must_add_up_to_the_same_gradients(record):
    golden = record(functools.partial(accumulate, size=3), grad=True)
    assert_agrees(compare_dumps(record(functools.partial(accumulate, size=1), grad=True), golden))
    means = record(functools.partial(accumulate, size=1, per_token=False), grad=True)
    first = compare_dumps(means, golden).suspects[0]
    assert first.op.startswith("Optimizer") and "every token agrees, yet the gradients differ" in first.reason
    assert "only the golden has a backward pass" in compare_dumps(record(p.packed), golden).notes[0]


class Experts(nn.Module):
    def __init__(self, spoil):
        super().__init__()
        self.router, self.experts = nn.Linear(p.WIDTH, 8), nn.ModuleList(nn.Linear(p.WIDTH, p.WIDTH) for _ in range(8))
        self.router.bias.data.fill_(20.0)  # so that bfloat16 has near ties
        self.spoil = spoil

    def forward(self, x):
        flat = x.flatten(0, 1)
        chosen, mixed = self.router(flat).topk(1).indices[:, 0], torch.zeros_like(flat)
        for number, expert in enumerate(self.experts):
            tokens = (chosen == number).nonzero()[:, 0]
            mixed[tokens] = expert(flat[tokens]) * (-1 if number == self.spoil else 1)
        return mixed.view_as(x)


def with_experts(spoil=None):
    model = p.Trainer()
    model.layers[1].mlp = Experts(spoil)
    return model


@pytest.mark.slow
def test_a_near_tie_between_experts_is_no_fault(record):
    rows = p.sequences(40, 30, 40)
    golden = record(p.one_batch, with_experts(), rows)
    result = compare_dumps(record(p.packed, with_experts().bfloat16(), rows), golden)
    assert_agrees(result, 110)
    assert "a near tie" in result.notes[0]
    assert (
        compare_dumps(record(p.packed, with_experts(0).bfloat16(), rows), golden).suspects[0].module == "layers.1.mlp"
    )


@pytest.mark.slow
def test_the_same_calls_are_compared_by_records_and_by_tokens(record, golden):
    assert compare_dumps(record(p.one_batch), golden).verdict == "identical"
    result = compare_dumps(record(p.decoded, spoiling(forgets_the_past)), record(p.decoded))
    assert result.verdict == "diverged" and "first at sequence 0, position 6" in result.notes[0]


@pytest.mark.slow
def test_tensors_narrow_several_ops_down_to_one(record):
    class Gated(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        def forward(self, x):
            return torch.sigmoid(x * self.factor) * x

    def run(feed, factor, **config):
        model = p.Trainer()
        model.layers[1].mlp[1] = Gated(factor)
        return record(feed, model, **config)

    first = compare_dumps(run(p.packed, 1.6), run(p.one_batch, 1.702)).suspects[0]
    assert first.op == "Gated" and "--task tensor --list Module.embed. --list Module.layers.1.mlp.1." in first.command
    kept = {"task": "tensor", "list": ["Module.embed.", "Module.layers.1.mlp.1."]}
    first = compare_dumps(run(p.packed, 1.6, **kept), run(p.one_batch, 1.702, **kept)).suspects[0]
    assert (first.op, first.cause) == ("Tensor.mul", "argument")


@pytest.mark.parametrize("feed", [p.decoded, p.reordered])
def test_statistics_offer_the_task(record, feed):
    result = compare_dumps(record(feed, task="statistics"), record(p.one_batch, task="statistics"))
    assert result.verdict in ("diverged", "inconclusive") and "--task tokens" in result.notes[0]
    assert all("--task tokens" in first.command for first in result.suspects[:1])


@pytest.mark.slow
def test_a_report_can_be_written(record, golden, tmp_path):
    page = write_report(compare_dumps(record(p.packed, spoiling(lambda k, v, a: (k, -v, a))), golden), tmp_path)
    assert "first at sequence 0, position 0" in page.read_text()
