"""The faults, each with the place where it was planted, and the healthy pairs."""

# ruff: noqa: E501  (a table, one fault to a line)

import dataclasses
import functools
from dataclasses import dataclass

import torch

from benchmarks.faults import kernels as k
from benchmarks.faults.kernels import MATMULS, SOFT_OPS, Kernel, aten
from benchmarks.faults.runs import Run

BF16, F16 = torch.bfloat16, torch.float16
ADAMW = functools.partial(torch.optim.AdamW, lr=1e-3)
SGD = functools.partial(torch.optim.SGD, lr=0.02, momentum=0.9)
EXACT = Kernel((*MATMULS, *SOFT_OPS, aten.convolution, aten.convolution_backward), k.computed_in(torch.float64))
SPLIT = Kernel(MATMULS, k.accumulated_in(torch.float32, 8))


@dataclass(frozen=True)
class Pair:
    name: str
    target: Run
    golden: Run
    module: str | None = None  # None for a healthy pair
    phase: str = "forward"
    op: str = ""  # a part of the op's name

    @property
    def is_kernel_fault(self):
        return self.module is not None and self.target.kernel is not None and self.target.kernel not in (EXACT, SPLIT)

    def is_blamed_by(self, suspect):
        return (suspect.module, suspect.phase) == (self.module, self.phase) and self.op in suspect.op


def kernel_fault(name, run, kernel, op, golden=None):
    target = dataclasses.replace(run, kernel=kernel)
    return Pair(name, target, golden or run, kernel.module or "", kernel.phase, op)


def healthy(name, model, golden=None, **target):
    shared = {key: target[key] for key in ("optimizer", "steps") if key in target}
    return Pair(name, Run(model, **target), Run(model, **shared | (golden or {})))


def _setting(path, name, value):
    return lambda model: setattr(model.get_submodule(path), name, value)


def _transpose_storage(model):
    weight = model.get_submodule("model.layers.1.mlp.up_proj").weight
    weight.data = weight.data.t().contiguous().t()


def _extra_calls(model):
    model.get_input_embeddings().register_forward_hook(lambda _, args, out: (out * 1.0).double().to(out.dtype) + 0)


def _scribble(model):
    def overwrite(_, args):
        args[0].detach().numpy()[0, 3, :8] = 0

    model.get_submodule("model.layers.1.mlp.down_proj").register_forward_pre_hook(overwrite)


def _round_angles(model):
    rotary = model.model.rotary_emb

    def forward(x, position_ids):
        angles = (position_ids[..., None].float() * rotary.inv_freq).bfloat16().float().repeat(1, 1, 2)
        return angles.cos(), angles.sin()

    rotary.forward = forward


def _checkpointing(reentrant):
    return lambda model: model.gradient_checkpointing_enable({"use_reentrant": reentrant})


llama, gpt2, bert, t5, vit = (Run(name) for name in ("llama", "gpt2", "bert", "t5", "vit"))
resnet, convnext = Run("resnet"), Run("convnext")
_BLOCK = "resnet.encoder.stages.1.layers.0.layer.1"

# fmt: off
FAULTS = [
    kernel_fault("matmul accumulates in bfloat16", llama, Kernel(MATMULS, k.accumulated_in(BF16, 16), "model.layers.1.mlp.down_proj"), "linear"),
    kernel_fault("matmul accumulates in float16", gpt2, Kernel(MATMULS, k.accumulated_in(F16, 32), "transformer.h.2.attn.c_proj"), "addmm"),
    kernel_fault("convolution in float16", resnet, Kernel((aten.convolution,), k.computed_in(F16), f"{_BLOCK}.convolution"), "conv2d"),
    kernel_fault("rotary angles in bfloat16", llama, Kernel((aten.cos, aten.sin), k.computed_in(BF16), "model.rotary_emb"), "cos"),
    kernel_fault("tanh GELU for erf", bert, Kernel((aten.gelu,), k.with_arguments(approximate="tanh"), "bert.encoder.layer.1.intermediate.intermediate_act_fn"), "gelu"),
    kernel_fault("sigmoid GELU for erf", convnext, Kernel((aten.gelu,), lambda op, x: x * torch.sigmoid(1.702 * x), "convnext.encoder.stages.1.layers.0.act"), "gelu"),
    kernel_fault("softmax in bfloat16", gpt2, Kernel((aten._softmax,), k.computed_in(BF16), "transformer.h.1.attn"), "softmax"),
    kernel_fault("layer norm with another epsilon", gpt2, Kernel((aten.native_layer_norm,), k.with_last_argument(1e-6), "transformer.h.1.ln_2"), "layer_norm"),
    kernel_fault("batch norm off by 0.1%", resnet, Kernel((aten.native_batch_norm,), k.scaled(1.001), f"{_BLOCK}.normalization"), "batch_norm"),
    kernel_fault("approximate rsqrt", t5, Kernel((aten.rsqrt,), k.computed_in(F16), "decoder.block.1.layer.1.layer_norm"), "rsqrt"),
    kernel_fault("three corrupt elements", bert, Kernel(MATMULS, k.corrupted(3), "bert.encoder.layer.2.output.dense"), "linear"),
    kernel_fault("one corrupt element", convnext, Kernel((aten.convolution,), k.corrupted(1), "convnext.encoder.stages.0.layers.1.dwconv"), "conv2d"),
    kernel_fault("heads out of order", llama, Kernel((aten.bmm,), k.shifted(), "model.layers.2.self_attn"), "matmul"),
    kernel_fault("float16 overflow", Run("llama", F16), Kernel(MATMULS, k.altered(lambda t: t * 3e5 / 3e5), "model.layers.1.mlp.gate_proj"), "linear"),
    kernel_fault("fused attention off by 1%", Run("llama", attention="sdpa"), Kernel((aten._scaled_dot_product_flash_attention_for_cpu,), k.scaled(1.01), "model.layers.1.self_attn"), "attention", llama),
    kernel_fault("after extra calls", Run("llama", edit=_extra_calls), Kernel((aten.silu,), k.scaled(1.002), "model.layers.2.mlp.act_fn"), "silu", llama),
    kernel_fault("after a warm-up pass", Run("gpt2", warm_up=True), Kernel((aten.tanh,), k.computed_in(BF16), "transformer.h.1.mlp.act"), "tanh", gpt2),
    kernel_fault("10% under bfloat16 noise", Run("llama", BF16), Kernel(MATMULS, k.scaled(1.1), "model.layers.1.self_attn.v_proj"), "linear", llama),
    kernel_fault("2% under bfloat16 noise", Run("bert", BF16), Kernel(MATMULS, k.scaled(1.02), "bert.encoder.layer.2.intermediate.dense"), "linear", bert),
    kernel_fault("corruption under autocast", Run("gpt2", autocast=BF16), Kernel(MATMULS, k.corrupted(40), "transformer.h.1.mlp.c_fc"), "addmm", gpt2),
    kernel_fault("3% with both in bfloat16", Run("vit", BF16), Kernel((aten.convolution,), k.scaled(1.03), "vit.embeddings.patch_embeddings.projection"), "conv2d"),
    kernel_fault("against another device", t5, Kernel((aten.relu,), k.altered(lambda t: t + 1e-3), "encoder.block.1.layer.1.DenseReluDense.act"), "relu", Run("t5", kernel=EXACT)),
    kernel_fault("shifted gradient of equal norm", llama, Kernel((aten.silu_backward,), k.shifted(), "model.layers.1.mlp.act_fn", "backward"), "silu"),
    kernel_fault("tanh GELU's gradient", convnext, Kernel((aten.gelu_backward,), k.with_arguments(approximate="tanh"), "convnext.encoder.stages.0.layers.1.act", "backward"), "gelu"),
    kernel_fault("layer norm's weight gradient", bert, Kernel((aten.native_layer_norm_backward,), k.scaled(1.01, 1), "bert.encoder.layer.1.output.LayerNorm", "backward"), "layer_norm"),
    kernel_fault("convolution's weight gradient shifted", resnet, Kernel((aten.convolution_backward,), k.shifted(1), f"{_BLOCK}.convolution", "backward"), "conv2d"),
    kernel_fault("softmax's gradient in bfloat16", t5, Kernel((aten._softmax_backward_data,), k.altered(lambda t: t.bfloat16()), "decoder.block.0.layer.0.SelfAttention", "backward"), "softmax"),
    kernel_fault("backward matmul accumulates in bfloat16", gpt2, Kernel(MATMULS, k.accumulated_in(BF16, 16), "transformer.h.0.mlp.c_proj", "backward"), "addmm"),
    kernel_fault("embedding's gradient loses a row", llama, Kernel((aten.embedding_dense_backward,), k.altered(lambda t: t.index_fill(0, t.norm(dim=1).argmax(), 0)), "model.embed_tokens", "backward"), "embedding"),
    kernel_fault("shifted gradient under bfloat16 noise", Run("bert", BF16), Kernel((aten.gelu_backward,), k.shifted(), "bert.encoder.layer.0.intermediate.intermediate_act_fn", "backward"), "gelu", bert),
    kernel_fault("gradient under checkpointing", Run("llama", edit=_checkpointing(False)), Kernel(MATMULS, k.scaled(1.005), "model.layers.1.mlp.up_proj", "backward"), "linear", llama),
    kernel_fault("update lost on a non-contiguous weight", Run("llama", optimizer=ADAMW, edit=_transpose_storage), Kernel((aten.addcdiv_,), k.lost_if_strided), "addcdiv"),
    Pair("one weight differs", Run("gpt2", edit=lambda m: m.transformer.h[1].mlp.c_fc.weight.mul_(1.001)), gpt2, "transformer.h.1.mlp.c_fc"),
    Pair("another epsilon", Run("llama", edit=_setting("model.layers.1.input_layernorm", "variance_epsilon", 1e-5)), llama, "model.layers.1.input_layernorm", op="add"),
    Pair("another activation", Run("llama", edit=_setting("model.layers.1.mlp", "act_fn", torch.nn.GELU())), llama, "model.layers.1.mlp.act_fn"),
    Pair("activation overwritten through NumPy", Run("llama", edit=_scribble), llama, "model.layers.1.mlp.down_proj"),
    Pair("rotary angles cast to bfloat16", Run("llama", edit=_round_angles), llama, "model.rotary_emb"),
]
# fmt: on

HEALTHY = [
    healthy("the same run again", "llama"),
    *(healthy("bfloat16", model, dtype=BF16) for model in ("llama", "gpt2", "bert", "t5", "resnet", "mixtral")),
    *(healthy("float16", model, dtype=F16) for model in ("llama", "bert", "convnext")),
    *(healthy("bfloat16 autocast", model, autocast=BF16) for model in ("gpt2", "vit", "resnet")),
    healthy("float16 autocast", "t5", autocast=F16),
    *(healthy("fused attention", model, attention="sdpa") for model in ("llama", "bert")),
    healthy("eager attention against fused, in bfloat16", "gpt2", {"attention": "sdpa"}, dtype=BF16),
    *(healthy("exactly rounded kernels", model, kernel=EXACT) for model in ("llama", "resnet", "convnext")),
    healthy("matmuls summed in another order", "t5", kernel=SPLIT),
    healthy("both in bfloat16, with other kernels", "vit", {"dtype": BF16}, dtype=BF16, kernel=EXACT),
    healthy("four AdamW steps", "bert", kernel=SPLIT, optimizer=ADAMW, steps=4),
    healthy("three AdamW steps under autocast", "llama", autocast=BF16, optimizer=ADAMW, steps=3),
    healthy("three SGD steps", "resnet", kernel=EXACT, optimizer=SGD, steps=3),
    healthy(
        "foreach AdamW against the loop",
        "gpt2",
        {"optimizer": ADAMW},
        kernel=EXACT,
        optimizer=functools.partial(ADAMW, foreach=True),
        steps=2,
    ),
    healthy("checkpointing", "llama", edit=_checkpointing(False), kernel=EXACT),
    healthy("reentrant checkpointing", "gpt2", edit=_checkpointing(True), dtype=BF16),
    healthy("a warm-up pass", "bert", warm_up=True, kernel=EXACT),
    healthy("extra calls and casts", "llama", edit=_extra_calls, dtype=BF16),
]
