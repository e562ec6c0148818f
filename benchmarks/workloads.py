"""The three training steps and the generation that every speed and size figure is measured on.

Randomly initialised `transformers` models: nothing is downloaded.
"""

from collections.abc import Callable

import torch
import transformers as hf

Workload = tuple[torch.nn.Module, Callable[[], None]]


def _train_step(model: torch.nn.Module, **batch: torch.Tensor) -> Workload:
    def step() -> None:
        model.zero_grad(set_to_none=True)
        model(**batch).loss.backward()

    return model.train(), step


def llama(layers: int = 8) -> Workload:
    """Many small ops: the cost per call dominates, as it does on an accelerator."""
    torch.manual_seed(0)
    config = hf.LlamaConfig(
        vocab_size=1000,
        hidden_size=128,
        intermediate_size=352,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
    )
    tokens = torch.randint(1000, (2, 32))
    return _train_step(hf.LlamaForCausalLM(config), input_ids=tokens, labels=tokens)


def generate() -> Workload:
    """32 tokens from that Llama, with its cache: tiny ops, whose shapes change with each token."""
    model, _ = llama()
    prompt = torch.randint(1000, (1, 8))

    def step() -> None:
        model.generate(prompt, min_new_tokens=32, max_new_tokens=32, do_sample=False, use_cache=True, pad_token_id=0)

    return model.eval(), step


def gpt2() -> Workload:
    """GPT-2 small, 124M parameters: large weights and gradients."""
    torch.manual_seed(0)
    tokens = torch.randint(50257, (2, 128))
    model = hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False))
    return _train_step(model, input_ids=tokens, labels=tokens)


def resnet() -> Workload:
    """ResNet-50: large activations, in-place adds, batch-norm buffers."""
    torch.manual_seed(0)
    model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=10))
    return _train_step(model, pixel_values=torch.randn(4, 3, 160, 160), labels=torch.arange(4))


WORKLOADS: dict[str, Callable[[], Workload]] = {"llama": llama, "gpt2": gpt2, "resnet": resnet, "generate": generate}
