"""Counts what recording one training step of a small Llama adds on a device without Triton: the simulated NPU."""

import contextlib
import importlib
import sys
import tempfile

import torch
import transformers as hf

from probe import PrecisionDebugger
from tests.support import fake_npu
from tests.support.npu_runtime import state
from tests.support.on_npu import SIMULATED


def measure():
    """The counts of the plain step, and what recording adds to them."""
    sizes = {"vocab_size": 4000, "hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 2}
    config = hf.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=1, use_cache=False)
    model, tokens, counts = hf.LlamaForCausalLM(config).to("npu"), torch.randint(4000, (4, 256)).to("npu"), []
    with tempfile.TemporaryDirectory() as folder:
        for context in (contextlib.nullcontext, PrecisionDebugger(dump_path=folder).record):
            model.zero_grad()
            fake_npu.TRAFFIC.clear()
            state.peak_memory = state.waits = 0
            with context():
                model(input_ids=tokens, labels=tokens).loss.backward()
            counts.append(fake_npu.TRAFFIC.copy())
            counts[-1].update(waits=state.waits, megabytes=state.peak_memory // 10**6)
    return counts[0], counts[1] - counts[0]


if __name__ == "__main__":
    sys.path.insert(0, str(SIMULATED))
    importlib.import_module("torch_npu")
    plain, added = measure()
    print(f"plain step: {dict(plain)}\nrecording adds: {dict(added)}")
