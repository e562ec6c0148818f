"""Summarises memory of the host where it lies. No torch op runs, so no mode, transform or profiler sees it."""

import ctypes
import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from probe import extensions
from probe.records import SUMMARY, Array, numpy_dtype
from probe.summary import numpy_kernel
from probe.summary.keys import WIDTH, needs_second_sketch

if HAS_NATIVE := extensions.is_usable("probe.summary._native"):
    from probe.summary import _native

# Min, max, mean and norm of the finite elements; how many are NaN, are infinite, and have a magnitude under eps.
Measures = tuple[float, float, float, float, int, int, int]

_NATIVE_CODES = {
    "float32": 0,
    "bfloat16": 1,
    "float16": 2,
    "float64": 3,
    "int64": 4,
    "int32": 5,
    "uint8": 6,
    "bool": 6,
}
_MAX_NATIVE_AXES = 63
_portable_results: dict[tuple[bytes, str], bytes] = {}


@dataclass(frozen=True, slots=True, eq=False)
class Geometry:
    """How a strided tensor lies in memory. Worked out once for all tensors that lie alike."""

    dtype: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    byte_stride: tuple[int, ...]
    element: np.dtype[Any]  # unsigned integers stand in for a dtype that NumPy lacks
    span: int  # bytes from the first element to the end of the last
    native_code: int | None
    name: str  # equal for equal geometries, and quick to hash
    order: str  # equal for geometries that visit the same memory in the same order, and so have one summary
    has_second_sketch: bool

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def of(dtype: str, item_size: int, shape: tuple[int, ...], stride: tuple[int, ...]) -> "Geometry":
        element = numpy_dtype(dtype)
        span = 0 if 0 in shape else (1 + sum((n - 1) * step for n, step in zip(shape, stride, strict=True))) * item_size
        code = _NATIVE_CODES.get(dtype) if HAS_NATIVE and len(shape) <= _MAX_NATIVE_AXES else None
        element = np.dtype(f"u{item_size}") if element is None else element
        byte_stride = tuple(step * item_size for step in stride)
        order = f"{dtype}{merged_axes(shape, stride)}"
        name, has_second_sketch = f"{dtype}{shape}{stride}", needs_second_sketch(math.prod(shape))
        return Geometry(dtype, shape, stride, byte_stride, element, span, code, name, order, has_second_sketch)

    def view(self, address: int) -> Array:
        """Valid only while the caller keeps the tensor alive."""
        if not self.span:
            return np.empty(self.shape, self.element)
        return np.ndarray(self.shape, self.element, _Bytes.from_address(address), 0, self.byte_stride)


def merged_axes(shape: tuple[int, ...], stride: tuple[int, ...]) -> list[tuple[int, int]]:
    """The size and stride of the fewest axes that visit the same memory in the same order."""
    axes: list[tuple[int, int]] = []
    for size, step in zip(shape, stride, strict=True):
        if axes and axes[-1][1] == size * step:
            axes[-1] = (axes[-1][0] * size, step)
        elif size != 1:
            axes.append((size, step))
    return axes


_Bytes: Any = ctypes.c_char * (1 << 46)  # one type for all sizes, since ctypes keeps every array type that it makes


def summarise(address: int, geometry: Geometry) -> bytes:
    """A row of `records.SUMMARY`."""
    if geometry.native_code is not None:
        row = _native.summarise(address, geometry.native_code, geometry.shape, geometry.stride)
        if row is not None:
            return row
    return _summarise_portably(np.ascontiguousarray(geometry.view(address)), geometry.dtype)


def summarise_transposed(address: int, geometry: Geometry) -> bytes:
    """The summary of the same elements in the second order. See `keys.needs_second_sketch`."""
    values = np.ascontiguousarray(geometry.view(address))
    shape, stride = (WIDTH, values.size // WIDTH), (1, WIDTH)
    return summarise(values.ctypes.data, Geometry.of(geometry.dtype, values.itemsize, shape, stride))


def measure(address: int, geometry: Geometry, eps: float) -> Measures:
    """A lighter pass, with no sketch and no digest."""
    if geometry.native_code is not None:
        measures = _native.measure(address, geometry.native_code, geometry.shape, geometry.stride, eps)
        if measures is not None:
            return measures
    values = np.ascontiguousarray(geometry.view(address))
    row = np.frombuffer(numpy_kernel.summarise(values, geometry.dtype), SUMMARY)[0]
    high, low, mean, norm, _, nan_count, inf_count, *_ = row.item()
    return low, high, mean, norm, nan_count, inf_count, numpy_kernel.count_small(values, geometry.dtype, eps)


def forget() -> None:
    """After a step, whose tensors will not come again."""
    _portable_results.clear()


def _summarise_portably(values: Array, dtype: str) -> bytes:
    """Most tensors are read more than once in a step, and hashing is far cheaper than NumPy's several passes."""
    key = (xxhash.xxh3_128_digest(values.reshape(-1).view(np.uint8).data), dtype)
    row = _portable_results.get(key)
    if row is None:
        if len(_portable_results) >= 1024:
            _portable_results.clear()
        row = _portable_results[key] = numpy_kernel.summarise(values, dtype)
    return row
