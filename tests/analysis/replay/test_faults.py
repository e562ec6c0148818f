"""Each planted fault fails its own op and no other, and its healthy twin passes."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F

from tests.support.kernel_faults import altered, aten, backward, having, outcomes, randn, record, scaled, tanh_gelu

BF16, FP16 = torch.bfloat16, torch.float16


def mlp(dtype=torch.float32, std=1.0, autocast=False):
    x, first, second = (randn(*shape, dtype=dtype, grad=True) for shape in ((2, 16, 256), (96, 256), (32, 96)))
    bias = randn(96, dtype=dtype, grad=True)
    with torch.autocast("cpu", BF16, enabled=autocast):
        hidden = F.gelu(F.linear(F.layer_norm(x, (256,)), first * (std / 16), bias * (std / 4)))
        output = F.linear(hidden, second).softmax(-1)
    backward(output)


def attention(dtype):
    query, key, value = (randn(2, 4, 32, 16, dtype=dtype, grad=True) for _ in range(3))
    backward(F.scaled_dot_product_attention(query, key, value, is_causal=True))


def masked_scores():
    scores = randn(4, 32, 32, dtype=BF16)
    return scores + torch.full((32, 32), -1e9, dtype=BF16).triu(1)


def convolution(dtype):
    backward(F.conv2d(randn(2, 8, 12, 12, dtype=dtype, grad=True), randn(16, 8, 3, 3, dtype=dtype, grad=True)))


def accumulating_in(dtype):
    def mm(_, left, right):
        total = torch.zeros(len(left), right.size(1), dtype=dtype)
        for part, other in zip(left.split(4, 1), right.split(4), strict=True):
            total += (part.float() @ other.float()).to(dtype)
        return total.to(left.dtype)

    return mm


def with_elements(change):
    def corrupt(result):
        flat = result.flatten().clone()
        flat[[5, 1000, -1]] = change(flat[[5, 1000, -1]])
        return flat.view_as(result)

    return altered(corrupt)


def product(dtype, size=256):
    return randn(size, 256, dtype=dtype) @ randn(256, size, dtype=dtype)


def lost_when_strided(kernel, tensor, *args, **kwargs):
    kernel(tensor.contiguous(), *args, **kwargs)
    return tensor


def truncating(kernel, tensor, **kwargs):
    if kwargs.get("dtype") is BF16:
        tensor = (tensor.view(torch.int32) & -(1 << 16)).view(torch.float32)
    return kernel(tensor, **kwargs)


def stale_statistics(kernel, x, weight, bias, mean, variance, *rest):
    return kernel(x, weight, bias, mean.clone(), variance, *rest)


def second_best(kernel, tensor, *args):
    return kernel(tensor, *args)[0], tensor.topk(2).indices[..., 1]


def coarse(dtype):
    return torch.randint(4, (2, 3, 16, 16)).to(dtype).requires_grad_()


of = functools.partial
shifted = altered(lambda result: result.roll(1, -1))
flash = aten._scaled_dot_product_flash_attention_for_cpu
flash_backward = aten._scaled_dot_product_flash_attention_for_cpu_backward

FAULTS = {
    "2% in a bfloat16 matmul": (of(product, BF16), aten.mm, scaled(1.02), "Tensor.matmul.0.forward"),
    "0.5% in a bfloat16 linear": (of(mlp, BF16), aten.addmm, scaled(1.005), "Functional.linear.0.forward"),
    "0.5% in a bfloat16 gelu": (of(mlp, BF16), aten.gelu, scaled(1.005), "Functional.gelu.0.forward"),
    "0.5% under autocast": (of(mlp, autocast=True), aten.addmm, scaled(1.005), "Functional.linear.0.forward"),
    "0.5% in layer norm": (of(mlp, BF16), aten.native_layer_norm, scaled(1.005), "Functional.layer_norm.0.forward"),
    "tanh for erf": (mlp, aten.gelu, tanh_gelu, "Functional.gelu.0.forward"),
    "tanh for erf on small inputs": (of(mlp, std=0.15), aten.gelu, tanh_gelu, "Functional.gelu.0.forward"),
    "float32 summed in float16": (
        of(product, torch.float32),
        aten.mm,
        accumulating_in(FP16),
        "Tensor.matmul.0.forward",
    ),
    "bfloat16 summed in bfloat16": (of(product, BF16), aten.mm, accumulating_in(BF16), "Tensor.matmul.0.forward"),
    "float16 summed in float16": (of(product, FP16), aten.mm, accumulating_in(FP16), "Tensor.matmul.0.forward"),
    "three elements": (of(product, BF16, 512), aten.mm, with_elements(lambda x: x + 3), "Tensor.matmul.0.forward"),
    "NaN": (of(product, FP16), aten.mm, with_elements(lambda x: x * math.nan), "Tensor.matmul.0.forward"),
    "Inf": (of(product, FP16), aten.mm, with_elements(lambda x: x * math.inf), "Tensor.matmul.0.forward"),
    "saturation": (
        lambda: (randn(64, dtype=FP16).abs() + 1) * 6e4,
        aten.mul,
        altered(lambda result: result.nan_to_num()),
        "Tensor.mul.0.forward",
    ),
    "beside a mask": (masked_scores, aten.add, altered(lambda x: x.where(x < -99, x * 1.02)), "Tensor.add.0.forward"),
    "lost update": (lambda: randn(8, 8).t().add_(1.0), aten.add_, lost_when_strided, "Tensor.add_.0.forward"),
    "lost running mean": (
        lambda: F.batch_norm(randn(8, 4) + 1, torch.zeros(4), torch.ones(4), training=True),
        aten.native_batch_norm,
        stale_statistics,
        "Functional.batch_norm.0.forward",
    ),
    "shifted gradient": (of(mlp, BF16), aten.gelu_backward, shifted, "Functional.gelu.0.backward"),
    "softmax gradient": (of(mlp, BF16), aten._softmax_backward_data, scaled(1.02), "Tensor.softmax.0.backward"),
    "convolution gradient": (
        of(convolution, BF16),
        aten.convolution_backward,
        scaled(1.02),
        "Functional.conv2d.0.backward",
    ),
    "attention": (of(attention, BF16), flash, scaled(1.02), "Functional.scaled_dot_product_attention.0.forward"),
    "attention gradient": (
        of(attention, BF16),
        flash_backward,
        scaled(1.02),
        "Functional.scaled_dot_product_attention.0.backward",
    ),
    "pooling gradient among ties": (
        lambda: backward(F.max_pool2d(coarse(BF16), 2)),
        aten.max_pool2d_with_indices_backward,
        shifted,
        "Functional.max_pool2d.0.backward",
    ),
    "truncating cast": (lambda: randn(64).bfloat16(), aten._to_copy, truncating, "Tensor.bfloat16.0.forward"),
    "wrong copy": (lambda: randn(8, 8).t().contiguous(), aten.clone, shifted, "Tensor.contiguous.0.forward"),
    "wrong shape": (lambda: randn(8).exp(), aten.exp, altered(lambda x: x[1:]), "Tensor.exp.0.forward"),
    "integers": (lambda: torch.arange(9).cumsum(0), aten.cumsum, altered(lambda x: x | 1), "Tensor.cumsum.0.forward"),
    "wrong index": (lambda: randn(4, 9).max(-1), aten.max, second_best, "Tensor.max.0.forward"),
    "dropout's scale": (
        lambda: F.dropout(randn(999), 0.1),
        aten.div_,
        lambda _, x, *__: x,
        "Functional.dropout.0.forward",
    ),
    "dropout's rate": (
        lambda: F.dropout(randn(4000), 0.1),
        aten.bernoulli_,
        lambda kernel, mask, _: kernel(mask, 0.7),
        "Functional.dropout.0.forward",
    ),
}


@pytest.mark.parametrize(("program", "kernel", "fault", "culprit"), FAULTS.values(), ids=FAULTS)
def test_a_fault_fails_its_own_op(tmp_path, program, kernel, fault, culprit):
    healthy = outcomes(record(tmp_path / "healthy", program))
    assert healthy[culprit].status == "passed"
    assert having("failed", healthy) == []
    failed = having("failed", outcomes(record(tmp_path / "faulty", program, {kernel: fault})))
    assert failed[:1] == [culprit]
    # A backward kernel that reads the faulty output may fail too.
    assert set(failed) <= {culprit, culprit.replace("forward", "backward")}


def test_the_figures_are_those_of_the_fault(tmp_path):
    outcome = outcomes(record(tmp_path, of(product, BF16), {aten.mm: scaled(1.02)}))["Tensor.matmul.0.forward"]
    rounding = (exact := torch.randn(10**5, dtype=torch.float64)).bfloat16().sub(exact).norm() / exact.norm()
    assert outcome.slot == "0"
    assert outcome.error == pytest.approx(0.02, rel=0.05)
    assert outcome.explained == pytest.approx(float(rounding), rel=0.1)
    assert "2.0e-02, 12x what bfloat16 rounding explains" in outcome.reason


def test_tf32_is_a_fault_only_where_the_run_did_not_ask_for_it(tmp_path):
    def tf32(kernel, *operands):
        return kernel(*((part.view(torch.int32) & -(1 << 13)).view(torch.float32) for part in operands))

    dump = record(tmp_path, of(product, torch.float32), {aten.mm: tf32})
    assert having("failed", outcomes(dump, settings=[{"matmul_precision": "highest"}])) == ["Tensor.matmul.0.forward"]
    assert having("failed", outcomes(dump, settings=[{"matmul_precision": "high"}])) == []
