"""transformers' Llama, as its users feed it."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from probe import compare_dumps
from tests.analysis.compare.tokens.test_layouts import assert_agrees, assert_placed


def llama(layers=2):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(
        LlamaConfig(vocab_size=200, num_hidden_layers=layers, initializer_range=0.1, **sizes)
    ).eval()


def random_ids(*shape):
    return torch.randint(1, 200, shape, generator=torch.Generator().manual_seed(2))


def one_pass(model, ids):
    yield model(ids)


def decoding(prompt, shift=0, spoil=lambda cache, position: None):
    def feed(model, ids):
        cache = next(value for value in model(ids[:, :prompt]).values() if hasattr(value, "get_seq_length"))
        for at in range(prompt, ids.shape[1]):
            spoil(cache, at)
            yield model(ids[:, at : at + 1], past_key_values=cache, position_ids=torch.tensor([[at + shift]]))

    return feed


pytestmark = pytest.mark.filterwarnings("ignore:.*past_key_values.* is deprecated")


@pytest.fixture(scope="module")
def alone(record):
    return record(one_pass, llama(), random_ids(1, 8))


def test_decoding_against_one_pass(record, alone):
    assert_agrees(compare_dumps(record(decoding(6), llama(), random_ids(1, 8)), alone), 8)
    result = compare_dumps(record(decoding(6, shift=1), llama(), random_ids(1, 8)), alone)
    assert "the position 7, and the golden 6" in assert_placed(result, "model.rotary_emb", 0, 6, "Rotary").reason


def test_a_padded_row_of_a_batch_against_that_sequence_alone(record, alone):
    def batch(model, is_masked):
        ids = random_ids(3, 11)[1:]
        ids[1, :3], ids[1, 3:] = 0, random_ids(1, 8)
        positions = ((ids != 0).cumsum(1) - 1).clamp(min=0)
        yield model(
            ids, attention_mask=(ids != 0).long() if is_masked else torch.ones_like(ids), position_ids=positions
        )

    assert_agrees(compare_dumps(record(batch, llama(), True), alone), 8)
    first = assert_placed(compare_dumps(record(batch, llama(), False), alone), "model.layers.0.self_attn", 0, 0)
    assert "3 tokens of id 0" in first.reason and "no mask" in first.reason


@pytest.mark.slow
def test_8000_tokens_through_32_layers_stay_under_100_mb(record):
    """The size does not depend on the width of the model."""
    dump = record(one_pass, llama(32), random_ids(16, 500))
    assert 50e6 < sum(file.stat().st_size for file in dump.rglob("*.h5")) < 100e6


@pytest.mark.slow
def test_generate_of_a_pretrained_model_in_bfloat16(record):
    name, sampled = "HuggingFaceTB/SmolLM2-135M-Instruct", []
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).eval()
    prompt = AutoTokenizer.from_pretrained(name)("The printing press was invented around 1440 by", return_tensors="pt")
    length = prompt.input_ids.shape[1]

    def generate(model, prompt):
        sampled.append(model.generate(**prompt, max_new_tokens=8, min_new_tokens=8, do_sample=False))
        yield

    def loses_values(cache, position):
        if position == length + 3:
            cache.layers[15].values[:, :, -4:] = 0

    server, trainer = record(generate, model, prompt), record(one_pass, model, sampled[0])
    assert_agrees(compare_dumps(server, trainer), length + 7)
    faulty = record(decoding(length, spoil=loses_values), model, sampled[0])
    assert_placed(compare_dumps(faulty, trainer), "model.layers.15.self_attn", 0, length + 3)
