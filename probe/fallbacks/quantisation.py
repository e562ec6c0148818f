"""Quantising to int8 or int4, and the matmul of such tensors. None of these ops has a gradient.

The vendor keeps int4 in int32 tensors, eight to an element, the first in the lowest bits.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from probe.fallbacks.dtypes import Dtype, dtype_of
from probe.fallbacks.kernel import Invalid, Unsettled, kernel, refuse_given, widened

_INT4_PER_WORD = 8
_LARGEST = {torch.int8: 127, torch.quint4x2: 7}
# How near to a half a value must be, relative to its size, for either neighbour to be right. A kernel gets there in
# at most four float32 operations, and a vendor's division may be off by four roundoffs.
_TIE_WIDTH = 16 * 2.0**-24
_EXACT_TERMS = 1024  # so many products of int8 values add up to at most 2**24, which float32 holds exactly

# The fields of an int64 scale: the top 19 bits of a float32, a signed offset of 9 bits, and a flag.
_SCALE_BITS = 0xFFFFE000
_OFFSET_SHIFT, _OFFSET_BITS, _OFFSET_LIMIT = 37, 0x1FF, 256
_SIGNED_FLAG = 1 << 46


class _Result(NamedTuple):
    """An op's first output before it is rounded to its dtype."""

    values: Tensor
    dtype: torch.dtype
    offset: Tensor | int = 0  # whole numbers, added after rounding

    def rounded(self) -> Tensor:
        if self.dtype not in _LARGEST:
            return self.values.to(self.dtype).contiguous()
        largest = _LARGEST[self.dtype]
        nearest = self.values.nan_to_num().clamp(-2 * _OFFSET_LIMIT, 2 * _OFFSET_LIMIT).round()
        # The half changes nothing, except in replay: its noise makes 2.9999 of 3, which a bare cast would take for 2.
        whole = ((nearest + 0.5).floor().int() + self.offset).clamp(-largest - 1, largest).to(torch.int8)
        return _packed(whole) if self.dtype is torch.quint4x2 else whole.contiguous()

    def open_elements(self) -> Tensor | None:
        """Those on a tie, and those of a row of zeros, which are 0 / 0."""
        if self.dtype not in _LARGEST:
            return None
        size = self.values.abs()
        is_in_range = (self.values + self.offset).abs() <= _LARGEST[self.dtype] + 1
        is_open = (is_in_range & ((size.frac() - 0.5).abs() <= size * _TIE_WIDTH)) | size.isnan()
        return is_open.unflatten(-1, (-1, _INT4_PER_WORD)).any(-1) if self.dtype is torch.quint4x2 else is_open


def open_elements(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    """Where correct kernels may differ in the integers of a call's first output. None for any other op."""
    if name == "npu_dynamic_quant":
        return _dynamic_quant(*args, **kwargs)[0].open_elements()
    if name == "npu_quant_matmul":
        return _quant_matmul(*args, **kwargs).open_elements()
    return None


# ---- quantising ----


@kernel
def npu_dynamic_quant(
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: Dtype | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Returns `round(input / scale)` and the scale, which takes each row's largest magnitude to the dtype's."""
    result, scale = _dynamic_quant(input, smooth_scales, group_index, dst_type, quant_mode, dst_type_max)
    return result.rounded(), scale


@torch.no_grad()
def _dynamic_quant(
    input: Tensor,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: Dtype | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> tuple[_Result, Tensor]:
    if (dtype := dtype_of(dst_type, torch.int8)) not in _LARGEST:
        raise Unsettled("a dst_type other than int8 and quint4x2")
    if dst_type_max:
        raise Unsettled("dst_type_max")
    if quant_mode not in ("pertoken", "perchannel", "pertensor"):
        raise Unsettled(f"quant_mode {quant_mode!r}")
    if input.dim() < 2:
        raise Invalid(f"the input must have at least 2 axes, not {input.dim()}")
    if dtype is torch.quint4x2 and input.shape[-1] % _INT4_PER_WORD:
        raise Invalid(f"for int4 the size of the last axis must be a multiple of 8, not {input.shape[-1]}")
    x = widened(input)
    if quant_mode != "pertoken":
        refuse_given(f"groups in quant_mode {quant_mode!r}", group_index=group_index)
    if smooth_scales is not None:
        x = x * _smoothing(widened(smooth_scales), group_index, x.shape, quant_mode)
    if quant_mode == "pertensor":
        scale = x.abs().amax().reshape(1) / _LARGEST[dtype]
        return _Result(x / scale, dtype), scale
    axis = -1 if quant_mode == "pertoken" else -2
    scale = x.abs().amax(axis) / _LARGEST[dtype]
    return _Result(x / scale.unsqueeze(axis), dtype), scale


def _smoothing(scales: Tensor, group_index: Tensor | None, shape: torch.Size, quant_mode: str) -> Tensor:
    """The factors, in a shape that broadcasts to the input's."""
    if quant_mode == "perchannel":
        _require_shape("smooth_scales", scales, (shape[-2],), (shape[-2], 1))
        return scales.reshape(-1, 1)
    if group_index is None:
        _require_shape("smooth_scales", scales, (shape[-1],))
        return scales
    _require_shape("smooth_scales", scales, (len(group_index), shape[-1]))
    ends, row_count = group_index.tolist(), shape[:-1].numel()
    sizes = [end - start for start, end in itertools.pairwise([0, *ends])]
    if sum(sizes) != row_count or min(sizes, default=0) < 0:
        raise Invalid(f"group_index must hold the rising ends of groups that cover all {row_count} rows, not {ends}")
    return torch.cat([row.expand(size, -1) for row, size in zip(scales, sizes, strict=True)]).view(shape)


# ---- multiplying ----


@kernel
def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: Dtype | None = None,
    x1_dtype: int | None = None,
    x2_dtype: int | None = None,
    pertoken_scale_dtype: int | None = None,
    scale_dtype: int | None = None,
    group_sizes: Sequence[int] | None = None,
    y_scale: Tensor | None = None,
) -> Tensor:
    """`x1 @ x2 * scale * pertoken_scale + offset`. An int32 bias is added before the scales, and a float one after."""
    refuse_given(
        "a dtype that torch lacks",
        x1_dtype=x1_dtype,
        x2_dtype=x2_dtype,
        pertoken_scale_dtype=pertoken_scale_dtype,
        scale_dtype=scale_dtype,
    )
    refuse_given("scales for blocks", group_sizes=group_sizes if any(group_sizes or ()) else None, y_scale=y_scale)
    return _quant_matmul(x1, x2, scale, offset, pertoken_scale, bias, output_dtype).rounded()


@torch.no_grad()
def _quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: Dtype | None = None,
    **_refused: Any,
) -> _Result:
    dtype = dtype_of(output_dtype, torch.int8)
    if not dtype.is_floating_point and dtype not in (torch.int8, torch.int32):
        raise Unsettled(f"output_dtype {dtype}")
    if scale.dim() > 1:
        raise Unsettled("scales for blocks (a scale of several axes)")
    if dtype is not torch.int8:
        refuse_given("an offset to an output other than int8", offset=offset)
    sums = _integer_product(*_operands(x1, x2))
    row_count, column_count = sums.shape[-2:]
    _require_shape("scale", scale, (1,), (column_count,))
    if bias is not None:
        _require_shape("bias", bias, (column_count,), (len(sums), 1, column_count))
        if not bias.is_floating_point():
            sums, bias = sums + bias, None
    if not dtype.is_floating_point:
        refuse_given("an integer output with a float argument", pertoken_scale=pertoken_scale, bias=bias)
    if dtype is torch.int32:
        return _Result(sums, dtype)  # the scale is not applied

    # Replay asks for float64 in place of either 16-bit dtype. What 19 bits drop lies well within bfloat16's rounding.
    if scale.dtype is torch.int64 or (pertoken_scale is None and dtype is not torch.bfloat16):
        scale, whole_offset = _as_the_chip_reads(scale, offset)
        if dtype is torch.int8:
            return _Result(sums.to(scale.dtype) * scale, dtype, whole_offset)
        if whole_offset.any():
            raise Unsettled("an offset to an output other than int8 (within the int64 scale)")
    scale = widened(scale)
    values = sums.to(scale.dtype) * scale
    if pertoken_scale is not None:
        _require_shape("pertoken_scale", pertoken_scale, (row_count,))
        values = values * widened(pertoken_scale).unsqueeze(-1)
    return _Result(values if bias is None else values + widened(bias), dtype)


def _operands(x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
    """As int8."""
    if x1.dtype != x2.dtype or x1.dtype not in (torch.int8, torch.int32):
        raise Unsettled(f"operands of {x1.dtype} and {x2.dtype}")
    shapes = f"{list(x1.shape)} and {list(x2.shape)}"
    if min(x1.dim(), x2.dim()) < 2:
        raise Invalid(f"x1 and x2 must have at least 2 axes, but have the shapes {shapes}")
    if x1.dtype is torch.int32:
        is_packed_along_k = x2.shape[-2] == x1.shape[-1]  # the transpose of a packed [N, K]
        x1, x2 = _unpacked(x1), _unpacked(x2.mT).mT if is_packed_along_k else _unpacked(x2)
    if x1.shape[-1] != x2.shape[-2]:
        raise Invalid(f"x1 and x2 of shapes {shapes} cannot be multiplied")
    return x1, x2


def _integer_product(left: Tensor, right: Tensor) -> Tensor:
    """Exact, as int32. Torch's integer matmul is slow on the CPU, and absent elsewhere."""
    if left.is_cpu:  # in NumPy, where replay adds no rounding noise to what a kernel cannot round
        return torch.from_numpy((left.numpy().astype(np.float64) @ right.numpy().astype(np.float64)).astype(np.int32))
    pieces = zip(torch.split(left, _EXACT_TERMS, -1), torch.split(right, _EXACT_TERMS, -2), strict=True)
    return functools.reduce(torch.add, ((a.float() @ b.float()).int() for a, b in pieces))


# ---- the int64 form of a scale and an offset ----


@kernel
def npu_trans_quant_param(scale: Tensor, offset: Tensor | None = None, round_mode: int | None = 0) -> Tensor:
    if round_mode:
        raise Unsettled(f"round_mode {round_mode}")
    return torch.from_numpy(_encoded(scale, offset)).to(scale.device)


def _encoded(scale: Tensor, offset: Tensor | None) -> NDArray[np.int64]:
    """In NumPy, since replay would widen a float32 tensor and so move its bits."""
    floats = widened(scale).numpy(force=True).astype(np.float32)
    words: NDArray[np.int64] = (floats.view(np.uint32).astype(np.int64) & _SCALE_BITS) | _SIGNED_FLAG
    if offset is None:
        return words
    if 1 not in (scale.numel(), offset.numel()) and scale.shape != offset.shape:
        raise Invalid(f"an offset of shape {list(offset.shape)} does not fit a scale of shape {list(scale.shape)}")
    return words | ((_whole_offsets(offset) & _OFFSET_BITS) << _OFFSET_SHIFT)


def _whole_offsets(offset: Tensor) -> NDArray[np.int64]:
    return widened(offset).numpy(force=True).round().clip(-_OFFSET_LIMIT, _OFFSET_LIMIT - 1).astype(np.int64)


def _as_the_chip_reads(scale: Tensor, offset: Tensor | None) -> tuple[Tensor, Tensor]:
    """The scale cut to 19 bits, and the offset as whole numbers. A float scale is first put in the int64 form."""
    words = scale.numpy(force=True) if scale.dtype is torch.int64 else _encoded(scale, offset)
    offsets = (((words >> _OFFSET_SHIFT) & _OFFSET_BITS) ^ _OFFSET_LIMIT) - _OFFSET_LIMIT
    if offset is not None and (offsets != _whole_offsets(offset)).any():
        raise Unsettled("an offset other than the one within the int64 scale")
    scales = torch.from_numpy((words & _SCALE_BITS).astype(np.uint32).view(np.float32))
    dtype = torch.float64 if scale.dtype is torch.float64 else torch.float32
    return scales.to(scale.device, dtype), torch.from_numpy(offsets.astype(np.int32)).to(scale.device)


# ---- int4 ----


def _packed(values: Tensor) -> Tensor:
    low, high = values[..., ::2], values[..., 1::2]
    pairs = torch.where(low < 0, low + 16, low) + high * 16
    return pairs.contiguous().view(torch.int32)


def _unpacked(words: Tensor) -> Tensor:
    pairs = words.flatten().contiguous().view(torch.int8)
    high = pairs.div(16, rounding_mode="floor")
    low = pairs - high * 16
    return torch.stack((torch.where(low > 7, low - 16, low), high), -1).view(*words.shape[:-1], -1)


def _require_shape(name: str, tensor: Tensor, *shapes: tuple[int, ...]) -> None:
    if tuple(tensor.shape) not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise Invalid(f"{name} must have the shape {wanted}, not {list(tensor.shape)}")
