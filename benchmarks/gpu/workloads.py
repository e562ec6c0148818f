"""Steps that keep a large GPU busy. The weights are random, so nothing is downloaded."""

import torch
import transformers as hf


def _llama_1b():
    sizes = {"vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    config = hf.LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, use_cache=False)
    return hf.LlamaForCausalLM(config).bfloat16()


def _training(model, batch, *, autocast):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step():
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return model.train(), optimizer, step


def _text(rows, length):
    tokens = torch.randint(32000, (rows, length))
    return {"input_ids": tokens, "labels": tokens}


def _decoding():
    model, prompt = _llama_1b().eval(), torch.randint(32000, (1, 64))
    options = {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False, "use_cache": True}
    return model, None, lambda: model.generate(prompt, **options)


# Each gives a model, its optimizer or None, and a function that runs one step.
WORKLOADS = {
    "llama-1b": lambda: _training(_llama_1b(), _text(4, 2048), autocast=False),
    "gpt2": lambda: _training(hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False)), _text(8, 1024), autocast=True),
    "resnet": lambda: _training(
        hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=10)),
        {"pixel_values": torch.randn(128, 3, 224, 224), "labels": torch.arange(128) % 10},
        autocast=True,
    ),
    "decode": _decoding,
}
