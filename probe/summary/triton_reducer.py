"""Summaries in one Triton launch for each tensor, read where it lies. Importing this module needs Triton."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl

from probe.devices import Device
from probe.devices.errors import device_call
from probe.records import SUMMARY, Array, numpy_dtype
from probe.summary import triton_kernel as kernel
from probe.summary.host import merged_axes
from probe.summary.keys import MIXER_BITS, POSITION_KEYS, TILE, extreme_limit
from probe.summary.results import Deliver, DeviceResult, flat_geometry, float32_threshold
from probe.summary.transfers import Outbox

OPTIONS = {"num_warps": 16, "enable_fp_fusion": True}
_MOST_AXES = 6  # that cannot be merged
_MOST_CHUNK_TILES = 32  # that a lane sums in float32; more would cost precision
_TABLE_ROWS = 4096
_ROW_BYTES = 8 * kernel.ROW_CELLS.value
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_INTEGERS = ("int16", "int32", "int64")
_FLOATS = ("float32", "bfloat16", "float16", "float64")


class Launch(NamedTuple):
    """What the kernel is told about all tensors of one dtype, shape and stride."""

    size: int
    axes: tuple[int, ...]  # `size1` to `stride5`
    constants: dict[str, Any]


@functools.lru_cache(maxsize=4096)
def launch_for(dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...]) -> Launch | None:
    """None for a tensor that the kernel cannot read."""
    if dtype.is_complex:
        return launch_for(dtype.to_real(), (*shape, 2), (*(2 * step for step in stride), 1))
    name, axes = str(dtype).removeprefix("torch."), merged_axes(shape, stride) or [(1, 1)]
    is_byte = dtype.itemsize == 1 and numpy_dtype(name) is not None
    if len(axes) > _MOST_AXES or not (is_byte or name in _INTEGERS or name in _FLOATS):
        return None
    sizes, steps = zip(*axes, strict=True)
    count, vector, unused = math.prod(sizes), min(16 // dtype.itemsize, 8), [1] * (_MOST_AXES - len(axes))
    are_rows_aligned = len(axes) == 1 or not any(number % vector for number in (sizes[-1], *steps[:-1]))
    last_offset = sum((size - 1) * step for size, step in axes)
    constants = {
        "ENCODING": "byte" if is_byte else "integer" if name in _INTEGERS else name,
        "LIMIT": extreme_limit(name),
        "REAL": tl.float64 if name in ("float64", "int32", "int64") else tl.float32,
        "INDEX": tl.int32 if max(count, last_offset) < 2**30 else tl.int64,  # division is far quicker in 32 bits
        "AXES": len(axes),
        "VECTOR": vector,
        "IS_VECTOR_ADJACENT": steps[-1] == 1 and are_rows_aligned,
    }
    return Launch(count, (*sizes[1:], *unused, *steps, *unused), constants)


class TritonReducer:
    """A `Reducer`. Each launch fills a row of a table on the device, and the rows cross to the host together."""

    def __init__(self, outbox: Outbox, card: torch.device, device: Device) -> None:
        self._outbox, self._card, self._device = outbox, card, device
        self._programs = programs = device.triton_programs(card)
        rows = min(_TABLE_ROWS, outbox.capacity // _ROW_BYTES)
        self._table = device_call(lambda: torch.zeros(rows, _ROW_BYTES // 8, dtype=torch.int64, device=card))
        self._scratch = device_call(lambda: self._table.new_empty(programs * kernel.BLOCK.value))
        self._keys = outbox.upload(POSITION_KEYS.copy()), outbox.upload(MIXER_BITS.view(np.int64).copy())
        self._byte_values: dict[torch.dtype, torch.Tensor] = {}
        self._rows: list[tuple[int, Deliver | None]] = []  # the count of elements, and who gets the result
        self.device_bytes = self._table.nbytes + self._scratch.nbytes

    def add(self, tensor: torch.Tensor, eps: float | None, deliver: Deliver) -> None:
        """The tensor has a `launch_for`."""
        launch = launch_for(tensor.dtype, tensor.shape, tensor.stride())
        assert launch is not None
        if len(self._rows) == len(self._table):
            self.flush()
        elements = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        tiles = math.ceil(launch.size / TILE)
        chunk_tiles = min(math.ceil(tiles / self._programs), _MOST_CHUNK_TILES)
        threshold = eps or 0.0
        if eps and launch.constants["REAL"] == tl.float32:
            threshold = float(float32_threshold(eps))
        row, (eps_bits,) = len(self._rows), struct.unpack("<q", struct.pack("<d", threshold))
        memory = (elements.view(_WORDS[elements.itemsize]), self._table, *self._keys, self._values_of(elements.dtype))
        arguments = (*memory, self._scratch, row, launch.size, chunk_tiles, eps_bits, *launch.axes)
        run = kernel.summarise[(min(math.ceil(tiles / chunk_tiles), self._programs),)]
        self._rows.append((launch.size, None))  # a launch that fails may have written to its row
        with self._device.selected(self._card, None):  # Triton launches on the current card
            run(*arguments, **launch.constants, FOR_MONITOR=eps is not None, **OPTIONS)
        self._rows[row] = (launch.size, deliver)

    def flush(self) -> None:
        if not self._rows:
            return
        rows, used = self._rows, self._table[: len(self._rows)]
        self._rows = [(1, None)] * len(rows)  # they are not free until they are zero again
        self._outbox.put(
            used.nbytes, lambda target: target.view(torch.int64).copy_(used.view(-1)), functools.partial(_receive, rows)
        )
        device_call(used.zero_)
        self._rows = []

    flush_on_schedule = flush

    def _values_of(self, dtype: torch.dtype) -> torch.Tensor:
        if dtype.itemsize > 1:
            return self._scratch  # the kernel does not look at it
        if dtype not in self._byte_values:
            numbers = np.arange(256, dtype=np.uint8).view(flat_geometry(dtype, 1).element)
            self._byte_values[dtype] = self._outbox.upload(numbers.astype(np.float32).view(np.int32))
        return self._byte_values[dtype]


def _receive(rows: Sequence[tuple[int, Deliver | None]], data: Array) -> None:
    cells = data.view(np.int64).reshape(len(rows), -1)
    summaries = _summaries(cells, np.array([count for count, _ in rows]))
    counts = cells[:, [kernel.SMALL.value, kernel.NEGATIVE_INFS.value]].tolist()
    for (_, deliver), summary, (small, negative_infs) in zip(rows, summaries, counts, strict=True):
        if deliver is not None:
            deliver(DeviceResult(summary.tobytes(), None, small, negative_infs))


def _summaries(cells: Array, counts: Array) -> Array:
    """The kernel's rows as rows of `records.SUMMARY`."""

    def whole(cell: Any) -> Array:
        return cells[:, cell.value]

    def real(cell: Any) -> Array:
        return whole(cell).view(np.float64)

    def unranked(cell: Any) -> Array:
        bits: Array = whole(cell) ^ (~whole(cell) >> 63 | np.int64(-(2**63)))
        return np.where(finite > 0, bits.view(np.float64), np.nan)

    finite = counts - whole(kernel.NANS) - whole(kernel.INFS)
    divisor, extreme_scale = np.where(finite > 0, finite, np.nan), kernel.EXTREME_SCALE.value
    rows = np.zeros(len(cells), SUMMARY)
    rows["max"], rows["min"] = unranked(kernel.HIGH) + 0.0, 0.0 - unranked(kernel.LOW)  # neither gives -0.0
    rows["mean"] = real(kernel.SUM) / divisor + real(kernel.EXTREME_SUM) / divisor / extreme_scale
    tiny_norm = np.sqrt(real(kernel.TINY_SQUARES)) / kernel.TINY_SCALE.value
    rows["sketched_norm"] = np.hypot(np.sqrt(real(kernel.SQUARES)), tiny_norm)
    rows["norm"] = np.hypot(rows["sketched_norm"], np.sqrt(real(kernel.EXTREME_SQUARES)) / extreme_scale)
    rows["nan_count"], rows["inf_count"] = whole(kernel.NANS), whole(kernel.INFS)
    rows["extreme_count"], rows["digest"] = whole(kernel.EXTREMES), whole(kernel.DIGEST).view(np.uint64)
    rows["sketch"] = cells[:, kernel.SKETCH.value :].view(np.float64)
    return rows
