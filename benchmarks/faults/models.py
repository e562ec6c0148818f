"""Small, randomly initialised `transformers` models, each with a way to draw a batch."""

import torch
import transformers as hf

VOCABULARY = 211
_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "use_cache": False,
}
_ENCODER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}


def _text(generator):
    tokens = torch.randint(3, VOCABULARY, (2, 48), generator=generator)
    return {"input_ids": tokens, "labels": tokens}


def _padded_text(generator):
    mask = torch.ones(2, 48, dtype=torch.long)
    mask[1, 37:] = 0
    return _text(generator) | {"attention_mask": mask}


def _images(generator):
    return {"pixel_values": torch.randn(4, 3, 48, 48, generator=generator), "labels": torch.arange(4)}


_MODELS = {
    "llama": (hf.LlamaForCausalLM, lambda: hf.LlamaConfig(**_DECODER), _text),
    "mixtral": (hf.MixtralForCausalLM, lambda: hf.MixtralConfig(**_DECODER, num_local_experts=4), _text),
    "gpt2": (
        hf.GPT2LMHeadModel,
        lambda: hf.GPT2Config(vocab_size=VOCABULARY, n_embd=64, n_layer=3, n_head=4, use_cache=False),
        _padded_text,
    ),
    "bert": (hf.BertForMaskedLM, lambda: hf.BertConfig(vocab_size=VOCABULARY, **_ENCODER), _padded_text),
    "t5": (
        hf.T5ForConditionalGeneration,
        lambda: hf.T5Config(
            vocab_size=VOCABULARY, d_model=64, d_kv=16, d_ff=128, num_layers=2, num_heads=4, decoder_start_token_id=0
        ),
        _padded_text,
    ),
    "vit": (
        hf.ViTForImageClassification,
        lambda: hf.ViTConfig(image_size=48, patch_size=8, num_labels=5, **_ENCODER),
        _images,
    ),
    "resnet": (
        hf.ResNetForImageClassification,
        lambda: hf.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64, 96], depths=[1, 2, 1], num_labels=5),
        _images,
    ),
    "convnext": (
        hf.ConvNextForImageClassification,
        lambda: hf.ConvNextConfig(
            hidden_sizes=[16, 32], depths=[2, 2], num_stages=2, num_labels=5, layer_scale_init_value=0.5
        ),
        _images,
    ),
}
NAMES = tuple(_MODELS)


def build(name, attention, seed):
    """The model, without dropout, and a function that draws a batch from a generator."""
    model_class, make_config, draw = _MODELS[name]
    config = make_config()
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    if model_class._supports_sdpa:
        config._attn_implementation = attention
    torch.manual_seed(seed)
    return model_class(config).train(), draw
