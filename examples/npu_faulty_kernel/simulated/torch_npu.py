"""A simulated torch_npu: an "npu" device in host memory, and four fused ops with forward and backward kernels.

The kernels share no code with the probe's fallbacks. The one named in FAULTY_KERNEL has a bug: it reads its
first input with only 16 bits of precision.
"""

import functools
import inspect
import math
import os
import sys

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from probe import op_facts
from tests.support import fake_torch_npu

fake_torch_npu.install(sys.modules[__name__])
faulty_kernel = os.environ.get("FAULTY_KERNEL")
_library = torch.library.Library("npu", "FRAGMENT")


def _op(formula):
    name = formula.__name__
    _library.define(name + op_facts.table("npu")[name]["overloads"]["default"])
    _library.impl(name, functools.partial(_forward, formula), "PrivateUse1")
    torch.library.register_autograd(f"npu::{name}", functools.partial(_backward, formula), setup_context=_keep_inputs)
    return getattr(torch.ops.npu, name)


def _forward(formula, *inputs):
    with torch._C.DisableTorchFunction():
        first, *others = tree_map_only(torch.Tensor, torch.Tensor.cpu, inputs)
        results = formula(first.half().to(first.dtype) if formula.__name__ == faulty_kernel else first, *others)
        return tree_map_only(torch.Tensor, lambda result: result.contiguous().to("npu"), results)


def _keep_inputs(ctx, inputs, output):
    ctx.inputs = inputs
    if isinstance(output, tuple):
        ctx.mark_non_differentiable(*[result for result in output[1:] if isinstance(result, torch.Tensor)])


def _backward(formula, ctx, gradient, *_):
    with torch._C.DisableTorchFunction(), torch.enable_grad():  # a vendor's backward kernel is called from C++
        inputs = tree_map_only(torch.Tensor, lambda t: t.detach().cpu().requires_grad_(t.requires_grad), ctx.inputs)
        results = formula(*inputs[: len(inspect.signature(formula).parameters)])
        (results[0] if isinstance(results, tuple) else results).backward(gradient.cpu())
        inputs = inputs[: len(ctx.needs_input_grad)]
        return tuple(
            x.grad.to("npu") if needed else None for x, needed in zip(inputs, ctx.needs_input_grad, strict=True)
        )


@_op
def npu_rms_norm(x, gamma, epsilon=1e-6):
    root = (x.pow(2).sum(-1, keepdim=True) / x.shape[-1] + epsilon).sqrt()
    return x / root * gamma, 1 / root


@_op
def npu_swiglu(x, dim=-1):
    a, b = x.chunk(2, dim)
    return a * b / (1 + (-a).exp())


@_op
def npu_rotary_mul(x, cos, sin):
    signs = torch.tensor([-1.0, 1.0]).repeat_interleave(x.shape[-1] // 2)
    return x * cos + x.roll(x.shape[-1] // 2, -1) * signs * sin


@_op
def npu_fusion_attention(q, k, v, heads, layout, pse=None, padding_mask=None, mask=None, scale=1.0):
    """Layout BSND only. What the vendor leaves undefined is arbitrary here, as on a real device."""
    scores = torch.einsum("bind,bjnd->bnij", q * scale, k)
    if mask is not None:
        scores = scores.masked_fill(mask, -40000.0)  # so a wholly hidden row is an average, not the fallback's zeros
    scratch = torch.full((*scores.shape[:3], 8), math.pi)
    out = torch.einsum("bnij,bjnd->bind", F.softmax(scores, -1), v)
    return out, scratch, scratch.clone(), torch.empty(0), 20260101, 4096, scores.numel()
