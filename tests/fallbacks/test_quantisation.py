"""The quantising ops, against the vendor's worked examples and arithmetic in Python numbers."""

import itertools
import struct
from unittest import mock

import pytest
import torch

from probe import fallbacks as ops


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def int8(*shape, limit=128):
    return torch.randint(-limit, limit, shape, dtype=torch.int8)


def as_int4(values):
    words = [sum((v & 15) << 4 * i for i, v in enumerate(eight)) for eight in values.reshape(-1, 8).tolist()]
    return torch.tensor([word - (word >> 31 << 32) for word in words], dtype=torch.int32).view(*values.shape[:-1], -1)


def top_19_bits(scale):
    bits = [struct.unpack("I", struct.pack("f", value))[0] >> 13 << 13 for value in scale.tolist()]
    return torch.tensor([struct.unpack("f", struct.pack("I", word))[0] for word in bits], dtype=torch.float64)


def test_the_vendors_examples_of_quantising():
    x = torch.tensor([[0.7261, 0.3726, 0.9126], [0.9023, 0.9990, 0.1279], [0.8628, 0.6240, 0.9028]]).half()
    y, scale = ops.npu_dynamic_quant(x)
    assert (y.tolist(), y.dtype) == ([[101, 52, 127], [115, 127, 16], [121, 88, 127]], torch.int8)
    torch.testing.assert_close(scale, torch.tensor([0.0072, 0.0079, 0.0071]), atol=5e-5, rtol=0)
    x = torch.tensor([[0.6680, 0.9492, 0.0845], [0.1924, 0.5278, 0.1484], [0.6631, 0.9497, 0.0957]]).half()
    y, scale = ops.npu_dynamic_quant(x, smooth_scales=torch.tensor([0.8042, 0.0884, 0.8901]).half())
    assert y.tolist() == [[127, 20, 18], [127, 38, 108], [127, 20, 20]]
    torch.testing.assert_close(scale, torch.tensor([0.0042, 0.0012, 0.0042]), atol=5e-5, rtol=0)


@pytest.mark.parametrize(("dst_type", "largest"), [(None, 127), (1, 127), (torch.quint4x2, 7), (16, 7)])
def test_quantising_groups_of_rows(dst_type, largest):
    x, smooth = torch.randn(2, 3, 16, dtype=torch.float64, requires_grad=True), torch.randn(3, 16, dtype=torch.float64)
    y, scale = ops.npu_dynamic_quant(x, smooth_scales=smooth, group_index=torch.tensor([2, 2, 6]), dst_type=dst_type)
    rows = [(row * smooth[0 if index < 2 else 2]).tolist() for index, row in enumerate(x.flatten(0, 1))]
    scales = [max(map(abs, row)) / largest for row in rows]
    whole = torch.tensor([[round(v / s) for v in row] for row, s in zip(rows, scales, strict=True)]).view(x.shape)
    assert torch.equal(y, whole.char() if largest == 127 else as_int4(whole))
    assert (scale.flatten().tolist(), scale.shape, scale.requires_grad) == (pytest.approx(scales), (2, 3), False)


def test_other_modes_and_a_row_of_zeros():
    x = torch.tensor([[254.0, -10], [0, 0], [-20, 127]])
    for mode, y, scale in [
        ("pertoken", [[127, -5], [0, 0], [-20, 127]], [2, 0, 1]),
        ("perchannel", [[127, -10], [0, 0], [-10, 127]], [2, 1]),
        ("pertensor", [[127, -5], [0, 0], [-10, 64]], [2]),
    ]:
        assert [result.tolist() for result in ops.npu_dynamic_quant(x, quant_mode=mode)] == [y, scale]


@pytest.mark.parametrize("has_tokens", [False, True])
@pytest.mark.parametrize("bias_dtype", [None, torch.int32, torch.float32])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_product_in_floats(has_tokens, bias_dtype, dtype):
    x1, x2, scale, tokens = int8(1, 5, 64), int8(3, 64, 40), torch.rand(40) / 100, torch.rand(5)
    bias = None if bias_dtype is None else (torch.randn(3, 1, 40) * 50).to(bias_dtype)
    found = ops.npu_quant_matmul(
        x1, x2, scale, pertoken_scale=tokens if has_tokens else None, bias=bias, output_dtype=dtype
    )
    wanted = (x1.long() @ x2.long() + (bias if bias_dtype is torch.int32 else 0)).double()
    wanted *= top_19_bits(scale) if dtype is torch.float16 and not has_tokens else scale
    wanted = wanted * (tokens[:, None] if has_tokens else 1) + (bias if bias_dtype is torch.float32 else 0)
    assert found.dtype == dtype and (found != wanted.to(dtype)).sum() <= 2  # rounding twice moves a rare element
    torch.testing.assert_close(found, wanted.to(dtype))


def test_a_product_in_int8_from_either_form_of_the_scale():
    x1, x2, bias = int8(6, 32, limit=9), int8(32, 4, limit=9), int8(4).int()
    scale, offset = torch.tensor([0.3, -0.11, 1.7, 0.05]), torch.tensor([3.4, -20.6, 0, -300])
    wanted = ((x1.long() @ x2.long() + bias) * top_19_bits(scale)).round() + torch.tensor([3, -21, 0, -256])
    assert wanted.max() > 127 and wanted.min() < -128
    packed = ops.npu_trans_quant_param(scale, offset)
    for given, extra in [(scale, offset), (packed, None), (packed, offset)]:
        assert torch.equal(ops.npu_quant_matmul(x1, x2, given, offset=extra, bias=bias), wanted.clamp(-128, 127).char())


def test_the_bits_of_an_int64_scale():
    one = torch.tensor([1 + 2.0**-10 + 2.0**-11])
    assert ops.npu_trans_quant_param(one).tolist() == [0x3F802000 | 1 << 46]
    assert ops.npu_trans_quant_param(one, torch.tensor([-1.0, 2])).tolist() == [
        0x3F802000 | 1 << 46 | offset << 37 for offset in (0x1FF, 2)
    ]


@pytest.mark.parametrize("on_the_host", [True, False])
def test_sums_are_exact_beyond_float32(on_the_host):
    x1, x2 = int8(3, 5000).clamp(min=120), int8(5000, 7).clamp(min=120)
    with mock.patch.object(torch.Tensor, "is_cpu", on_the_host):
        found = ops.npu_quant_matmul(x1, x2, torch.rand(1), output_dtype=torch.int32)
    assert found.min() > 2**26 and torch.equal(found, x1.int() @ x2.int())


def test_int4_operands_packed_along_either_axis():
    for rows, columns in itertools.product((1, 3), (8, 16)):
        x1, x2 = int8(rows, 16, limit=8), int8(16, columns, limit=8)
        for packed in (as_int4(x2), as_int4(x2.T).T):
            found = ops.npu_quant_matmul(as_int4(x1), packed, torch.tensor([0.5]), output_dtype=torch.float16)
            assert torch.equal(found, (x1.int() @ x2.int()).half() / 2)
