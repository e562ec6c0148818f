"""Each way of laying out the same tokens agrees with one batch, and a fault in it is placed by layer and token."""

import functools
import json

import pytest
import torch

from probe import compare_dumps
from probe.analysis.result import as_json
from tests.analysis.compare.tokens import programs as p
from tests.analysis.compare.tokens.conftest import ROWS

TOKENS = sum(map(len, ROWS))


def spoiling(spoil, layer=1, dtype=torch.float32):
    model = p.Trainer().to(dtype)
    model.layers[layer].attention.spoil = spoil
    return model


def forgets_the_past(k, v, allowed):
    """The mask of a later call starts at key 0."""
    return k, v, torch.ones_like(allowed).tril() if allowed.shape[-2] < allowed.shape[-1] else allowed


def only_causal(k, v, allowed):
    return k, v, torch.ones_like(allowed).tril(allowed.shape[-1] - allowed.shape[-2])


def sees_the_future(k, v, allowed):
    return k, v, torch.ones_like(allowed)


def mixes_rows(k, v, allowed):
    return k, v.roll(1, 0), allowed


def assert_agrees(result, tokens=TOKENS):
    assert result.verdict == "agrees", str(result)
    assert result.details["tokens"]["compared"] == tokens


def assert_placed(result, module, sequence, position, op="attention"):
    assert result.verdict == "diverged", str(result)
    first = result.suspects[0]
    assert (first.module, first.evidence["sequence"], first.evidence["position"]) == (module, sequence, position), first
    assert op in first.op and f"sequence {sequence}, position {position}" in first.reason
    return first


# The way of feeding, a fault of layer 1, its first sequence and position, and words of the reason.
LAYOUTS = {
    "decode": (p.decoded, forgets_the_past, 0, 6, "earlier call's cache"),
    "chunks": (p.chunked, forgets_the_past, 0, 4, "earlier call's cache"),
    "left padding": (p.left_padded, only_causal, 0, 0, "tokens differ"),
    "right padding": (p.unmasked, sees_the_future, 0, 0, "tokens differ"),
    "packed": (p.packed, only_causal, 1, 0, "packs it behind 9 tokens"),
    "batch order": (p.reordered, mixes_rows, 0, 1, "tokens differ"),
    "micro-batches": (p.micro_batches, mixes_rows, 1, 1, "tokens differ"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_agrees_and_its_fault_is_placed(record, golden, layout):
    feed, spoil, sequence, position, words = LAYOUTS[layout]
    assert_agrees(compare_dumps(record(feed), golden))
    result = compare_dumps(record(feed, spoiling(spoil)), golden)
    assert words in assert_placed(result, "layers.1.attention", sequence, position).reason


@pytest.mark.parametrize("config", [{"steps": True}, {"task": "tensor"}, {"level": "L0"}], ids=str)
@pytest.mark.parametrize("layout", ["decode", "chunks"])
@pytest.mark.slow
def test_other_ways_of_recording(record, layout, config):
    feed, spoil, sequence, position, _ = LAYOUTS[layout]
    golden = record(p.one_batch, **config)
    assert_agrees(compare_dumps(record(feed, **config), golden))
    result = compare_dumps(record(feed, spoiling(spoil), **config), golden)
    assert_placed(result, "layers.1.attention", sequence, position, "Attention" if "level" in config else "attention")


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_may_be_the_golden(record, golden, layout):
    assert_agrees(compare_dumps(golden, record(LAYOUTS[layout][0])))


@pytest.mark.slow
def test_two_runs_that_both_use_a_cache(record):
    golden = record(p.decoded)
    assert_agrees(compare_dumps(record(p.chunked), golden))
    assert_placed(compare_dumps(record(p.chunked, spoiling(forgets_the_past)), golden), "layers.1.attention", 0, 4)


@pytest.mark.slow
def test_bfloat16_is_no_fault_and_hides_none(record, golden):
    assert_agrees(compare_dumps(record(p.decoded, p.Trainer().bfloat16()), golden))
    result = compare_dumps(record(p.decoded, spoiling(forgets_the_past, dtype=torch.bfloat16)), golden)
    assert_placed(result, "layers.1.attention", 0, 6)


@pytest.mark.parametrize("lengths", [(9, 9, 9), (5, 5, 5, 5, 5)], ids=["oblong", "square"])
@pytest.mark.parametrize("ids_too", [True, False])
@pytest.mark.slow
def test_sequence_first(record, ids_too, lengths):
    def feed(model, rows):
        ids = torch.tensor(rows[::-1])
        yield model(ids.T if ids_too else ids)

    rows = p.sequences(*lengths)
    golden = record(p.one_batch, rows=rows)
    assert_agrees(
        compare_dumps(record(feed, p.SequenceFirst(p.Trainer(), ids_too=ids_too), rows), golden), sum(lengths)
    )
    faulty = record(feed, p.SequenceFirst(spoiling(mixes_rows), ids_too=ids_too), rows)
    assert compare_dumps(faulty, golden).suspects[0].module == "layers.1.attention"


def server(spoil=None, layer=1):
    model = p.Server(p.Trainer())
    model.blocks[layer].spoil = spoil
    return model


def loses_a_page(request, pages):
    return pages[1:] if request == 1 and len(pages) > 2 else pages


def test_a_server_with_other_names_and_continuous_batching(record, golden):
    healthy = record(p.served, server())
    assert_agrees(compare_dumps(healthy, golden))
    assert_agrees(compare_dumps(golden, healthy))
    assert_agrees(compare_dumps(record(functools.partial(p.served, prompt=6, budget=5), server()), healthy))
    result = compare_dumps(record(p.served, server(loses_a_page)), golden)
    first = assert_placed(result, "blocks.1", 1, 4, "Block")
    assert "--task tensor" in first.command and "Module.blocks.1." in first.command


@pytest.mark.parametrize("layer", [0, 2])
@pytest.mark.slow
def test_a_fault_of_another_program_that_spoils_every_token(record, golden, layer):
    model = server()
    model.blocks[layer].down.weight.data.neg_()
    assert compare_dumps(record(p.served, model), golden).suspects[0].module.startswith(f"blocks.{layer}")


@pytest.mark.slow
def test_samples_of_one_prompt_are_told_apart(record):
    """They have one length and few ids, so neither position nor id tells which is which."""
    draws = torch.randint(2, 4, (6, 5), generator=torch.Generator().manual_seed(0)).tolist()
    rows = [[p.BOS, 7, 8, 9, *drawn] for drawn in draws]
    feed, golden = functools.partial(p.served, budget=24), record(p.one_batch, rows=rows)
    assert_agrees(compare_dumps(record(feed, server(), rows), golden), 54)
    first = compare_dumps(record(feed, server(loses_a_page), rows), golden).suspects[0]
    assert (first.module, first.evidence["position"]) == ("blocks.1", 5)


@pytest.mark.slow
def test_a_prompt_that_is_computed_once_for_several_samples(record):
    def feed(model, rows):
        yield model(torch.tensor(rows[0][:4]), torch.arange(4), [(0, 4)])
        for block in model.blocks:
            block.pages[1] = list(block.pages[0])
        for at in (4, 5, 6):
            yield model(torch.tensor([row[at] for row in rows]), torch.tensor([at, at]), [(0, 1), (1, 1)])

    rows = [[p.BOS, 7, 8, 9, 10, 11, 12], [p.BOS, 7, 8, 9, 13, 11, 12]]
    golden = record(p.one_batch, rows=rows)
    result = compare_dumps(record(feed, server(), rows), golden)
    assert_agrees(result, 10)
    assert result.details["tokens"]["golden_only"] == 0
    assert_placed(compare_dumps(record(feed, server(loses_a_page), rows), golden), "blocks.1", 1, 5, "Block")


@pytest.mark.slow
def test_a_model_that_is_given_embeddings(record, golden):
    def feed(model, rows):
        for row in rows:
            yield model(embeddings=model.embed.weight[row][None])

    assert_agrees(compare_dumps(record(feed), golden))
    assert_placed(compare_dumps(record(feed, spoiling(sees_the_future)), golden), "layers.1.attention", 0, 0)


@pytest.mark.slow
def test_a_wide_batch_with_short_prompts_is_not_read_as_sequence_first(record):
    def decoded(model, rows):
        model.cache = {}
        for part in torch.tensor(rows).split([2, 1, 1, 1], 1):
            yield model(part)

    rows = p.sequences(*[5] * 8)
    result = compare_dumps(record(decoded, spoiling(forgets_the_past), rows), record(p.unmasked, rows=rows))
    assert_placed(result, "layers.1.attention", 0, 2)
    assert "in 8 sequences" in result.summary


def test_the_json_has_the_errors_by_layer_and_position(record, golden):
    result = compare_dumps(record(p.chunked, spoiling(forgets_the_past)), golden)
    table = json.loads(as_json(result))["tokens"]
    errors = dict(zip(table["modules"], table["errors"], strict=True))
    assert table["positions"] == list(range(10)) and {"embed", "layers.0", "layers.2", "head"} < set(errors)
    assert max(errors["layers.0"] + errors["layers.1"][:4]) < 1e-5 and min(errors["layers.1"][4:]) > 1e-2
