"""Summaries in torch ops: tensors are copied into a buffer, which a fixed number of ops reduces tile by tile.

Only elementwise ops and sums in float32 and integers are used: an NPU has no float64, and a matmul would follow the
TF32 setting.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch

from probe.devices.errors import device_call, is_out_of_memory
from probe.records import Array
from probe.summary import numpy_kernel
from probe.summary.keys import POSITION_KEYS, TILE, WIDTH, extreme_limit, tile_keys
from probe.summary.numpy_kernel import EXTREME_SCALE, Totals
from probe.summary.results import Deliver, DeviceResult, flat_geometry, float32_threshold
from probe.summary.transfers import Outbox, allocate, copy_range

_Figure = TypeVar("_Figure")

# Those whose every value is exact in float32.
DTYPES = frozenset({torch.float32, torch.bfloat16, torch.float16, torch.bool, torch.uint8, torch.int8, torch.int16})
# 12.5 million elements. Reducing them takes 15 bytes for each, and a backend may need up to 8 more for a cast.
BUFFER_TILES = 3072

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_FEWEST_TILES_AT_ONCE = 16  # with less memory than that takes, the launches would cost more than the transfer
_GROUP = 32  # tiles whose columns are summed on the device; more would cost float32 precision


@dataclass(slots=True)
class _Figures(Generic[_Figure]):
    """On the device, each holds one float32 for each tile. The counts include the zeros that pad a tile."""

    nan_count: _Figure
    finite_count: _Figure
    sketched_count: _Figure
    negative_inf_count: _Figure
    small_count: _Figure
    high: _Figure
    low: _Figure
    sum: _Figure
    scale: _Figure
    squares: _Figure  # of the elements over `scale`, so that tiny ones do not underflow
    extreme_sum: _Figure  # of the elements times EXTREME_SCALE
    extreme_squares: _Figure


_FIGURE_COUNT = len(fields(_Figures))
_TILE_BYTES = 8 + 4 * _FIGURE_COUNT  # of results: its digest and its figures
_GROUP_BYTES = 4 * WIDTH


@dataclass
class _Job:
    """One tensor, which may be spread over several buffers."""

    count: int
    eps: float | None
    deliver: Deliver
    totals: Totals = field(default_factory=Totals)
    small_count: int = 0
    negative_inf_count: int = 0

    def deliver_if_whole(self) -> None:
        if self.totals.count == self.count:
            self.deliver(DeviceResult(self.totals.summary(), None, self.small_count, self.negative_inf_count))


class _Part(NamedTuple):
    """The elements of a job that lie in one buffer, from the start of a tile."""

    job: _Job
    start: int  # in its tensor
    size: int
    tiles: slice
    groups: slice


class TorchReducer:
    """A `Reducer` for one dtype, and for either a dump or a monitor. Its buffer takes at most `room` bytes."""

    def __init__(self, outbox: Outbox, card: torch.device, dtype: torch.dtype, room: int, *, for_monitor: bool) -> None:
        self._outbox, self._for_monitor = outbox, for_monitor
        with_results_that_fit = outbox.capacity // (_TILE_BYTES + _GROUP_BYTES)
        tiles = min(BUFFER_TILES, with_results_that_fit, room // (TILE * dtype.itemsize))
        self.buffer = allocate(card, dtype, max(tiles, 1) * TILE, TILE)
        self._capacity = self._tiles_at_once = len(self.buffer) // TILE
        self._parts: list[_Part] = []
        self._has_filled_up = False  # since the last scheduled flush

    def add(self, tensor: torch.Tensor, eps: float | None, deliver: Deliver) -> None:
        job, start = _Job(tensor.numel(), eps, deliver), 0
        while start < job.count:
            if self._parts and self._parts[-1].tiles.stop == self._capacity:
                self.flush()
                self._has_filled_up = True
            tile, group = (self._parts[-1].tiles.stop, self._parts[-1].groups.stop) if self._parts else (0, 0)
            count = min(job.count - start, (self._capacity - tile) * TILE)
            device_call(functools.partial(copy_range, self.buffer[tile * TILE :][:count], tensor, start))
            tiles = math.ceil(count / TILE)
            groups = math.ceil(tiles / _GROUP) if eps is None else 0
            self._parts.append(_Part(job, start, count, slice(tile, tile + tiles), slice(group, group + groups)))
            start += count

    def flush_on_schedule(self) -> None:
        if not self._has_filled_up:
            self.flush()
        self._has_filled_up = False

    def flush(self) -> None:
        parts, self._parts = self._parts, []
        if not parts:
            return None
        size = parts[-1].tiles.stop * _TILE_BYTES + parts[-1].groups.stop * _GROUP_BYTES
        while self._tiles_at_once:
            try:
                fill = functools.partial(self._reduce, self._outbox.upload(_plan(parts)), parts[-1].tiles.stop)
                return self._outbox.put(size, fill, functools.partial(_receive, parts))
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                smaller = min(self._tiles_at_once, parts[-1].tiles.stop) // 4
                self._tiles_at_once = smaller if smaller >= _FEWEST_TILES_AT_ONCE else 0
        return self._send_elements(parts)

    def _send_elements(self, parts: Sequence[_Part]) -> None:
        """For a device that has no memory to spare, since this needs none."""
        dtype = self.buffer.dtype
        most = self._outbox.capacity // dtype.itemsize // TILE * TILE
        for part in parts:
            for elements in self.buffer[part.tiles.start * TILE :][: part.size].split(most):
                receive = functools.partial(_receive_elements, part.job, dtype)
                self._outbox.put(elements.nbytes, functools.partial(_copy, elements.view(torch.uint8)), receive)

    def _reduce(self, plan: torch.Tensor, tile_count: int, results: torch.Tensor) -> None:
        tiles = self.buffer[: tile_count * TILE].view(tile_count, TILE)
        per_tile, position_keys, positions, constants = plan.split([4 * tile_count, TILE, TILE, 3])
        filled, keys, groups, thresholds = per_tile.view(4, -1)
        digests = results[: 8 * tile_count].view(torch.int64)
        figures = results[8 * tile_count : _TILE_BYTES * tile_count].view(torch.float32).view(_FIGURE_COUNT, -1)
        if not self._for_monitor:
            columns = results[_TILE_BYTES * tile_count :].view(torch.float32).view(-1, WIDTH).zero_()
        scratch = _Scratch.of(min(self._tiles_at_once, tile_count), tiles.device)
        for first in range(0, tile_count, self._tiles_at_once):
            own = slice(first, first + self._tiles_at_once)
            piece = _Piece(tiles[own], scratch, positions, filled[own])
            if not self._for_monitor:
                piece.digest(keys[own], position_keys, digests[own])
            eps = thresholds[own].view(torch.float32) if self._for_monitor else None
            sketched = piece.measure(_Figures(*figures[:, own]), constants.view(torch.float32), eps)
            if not self._for_monitor:
                columns.index_add_(0, groups[own], piece.signed_columns(sketched))


def _plan(parts: Sequence[_Part]) -> Array:
    """All that the device needs to know about a buffer, for one transfer."""
    tile_counts = [part.tiles.stop - part.tiles.start for part in parts]
    facts = [(part.tiles.start, part.groups.start, part.start, part.size) for part in parts]
    first_tile, first_group, start, size = np.repeat(facts, tile_counts, axis=0).T  # of each tile's part
    numbers = np.arange(len(size)) - first_tile
    filled, keys = np.minimum(size - TILE * numbers, TILE), tile_keys(start // TILE + numbers)
    thresholds = np.repeat([float32_threshold(part.job.eps or 0.0) for part in parts], tile_counts).view(np.int32)
    constants = np.array([-np.inf, np.inf, 0], np.float32).view(np.int32)
    per_tile = [filled, keys, first_group + numbers // _GROUP, thresholds]
    return np.concatenate([*per_tile, POSITION_KEYS, np.arange(TILE), constants]).astype(np.int32)


class _Scratch(NamedTuple):
    """All the memory that a reduction writes to, so that its need is known and an op is one launch."""

    wide: torch.Tensor
    keys: torch.Tensor
    masks: torch.Tensor

    @classmethod
    def of(cls, tile_count: int, device: torch.device) -> "_Scratch":
        size = tile_count * TILE
        wide, keys, masks = torch.empty(15 * size, dtype=torch.uint8, device=device).split(
            [8 * size, 4 * size, 3 * size]
        )
        return cls(
            wide.view(torch.int64).view(-1, TILE),
            keys.view(torch.int32).view(-1, TILE),
            masks.view(torch.bool).view(3, -1, TILE),
        )


class _Piece:
    """The tiles that are reduced at once. Call its methods in the order in which they stand."""

    def __init__(self, tiles: torch.Tensor, scratch: _Scratch, positions: torch.Tensor, filled: torch.Tensor) -> None:
        self._tiles, self._wide, self._keys = tiles, scratch.wide[: len(tiles)], scratch.keys[: len(tiles)]
        self._is_filled, self._finite, self._mask = scratch.masks[:, : len(tiles)]
        torch.lt(positions, filled[:, None], out=self._is_filled)
        self._words = tiles.view(_WORDS[tiles.itemsize]).mul_(self._is_filled)  # an NPU has no masked_fill for int16

    def digest(self, tile_keys: torch.Tensor, position_keys: torch.Tensor, out: torch.Tensor) -> None:
        torch.mul(tile_keys[:, None], position_keys, out=self._keys)
        torch.sum(self._wide.copy_(self._words).mul_(self._keys), 1, out=out)

    def measure(self, out: _Figures[torch.Tensor], constants: torch.Tensor, eps: torch.Tensor | None) -> torch.Tensor:
        """Returns the elements that belong in the sketch, and zeros for the others."""
        (minus_inf, plus_inf, zero), finite, mask = constants, self._finite, self._mask
        spare, work = self._wide.view(torch.float32).view(2, -1, TILE)
        values = self._tiles if self._tiles.dtype is torch.float32 else spare.copy_(self._tiles)

        def count(marked: torch.Tensor, out: torch.Tensor) -> None:
            torch.sum(marked, 1, dtype=torch.float32, out=out)

        count(torch.ne(values, values, out=mask), out.nan_count)
        magnitudes = torch.abs(values, out=work)
        if eps is not None:
            count(torch.eq(values, minus_inf, out=mask), out.negative_inf_count)
            count(torch.lt(magnitudes, eps[:, None], out=mask), out.small_count)
        count(torch.lt(magnitudes, plus_inf, out=finite), out.finite_count)
        limit = extreme_limit(str(self._tiles.dtype).removeprefix("torch."))
        count(sketched := torch.lt(magnitudes, limit, out=mask), out.sketched_count)

        usable = self._is_filled.logical_and_(finite)
        torch.amax(torch.where(usable, values, minus_inf, out=work), 1, out=out.high)
        torch.amin(torch.where(usable, values, plus_inf, out=work), 1, out=out.low)

        extremes = torch.where(finite.logical_xor_(sketched), values, zero, out=work).mul_(EXTREME_SCALE)
        torch.sum(extremes, 1, out=out.extreme_sum)
        torch.sum(extremes.mul_(extremes), 1, out=out.extreme_squares)

        kept = torch.where(sketched, values, zero, out=work)
        torch.sum(kept, 1, out=out.sum)
        torch.amax(torch.abs(kept, out=spare), 1, out=out.scale).clamp_(min=2.0**-126)
        torch.sum(spare.div_(out.scale[:, None]).mul_(spare), 1, out=out.squares)
        return kept

    def signed_columns(self, sketched: torch.Tensor) -> torch.Tensor:
        signed = sketched.mul_(self._keys.sign_()).view(len(sketched), -1, WIDTH)
        free_memory = self._keys.view(torch.float32).view(-1)[: len(signed) * WIDTH]
        return torch.sum(signed, 1, out=free_memory.view(-1, WIDTH))


def _receive(parts: Sequence[_Part], data: Array) -> None:
    """The tiles of all parts are added up at once, since NumPy's calls for each part would cost more than its sums."""
    tile_count, starts = parts[-1].tiles.stop, [part.tiles.start for part in parts]
    digests = np.add.reduceat(data[: 8 * tile_count].view(np.int64), starts).tolist()
    figures = data[8 * tile_count : _TILE_BYTES * tile_count].view(np.float32).reshape(_FIGURE_COUNT, -1)
    columns = data[_TILE_BYTES * tile_count :].view(np.float32).reshape(-1, WIDTH)
    for part, digest, own in zip(parts, digests, _by_part(figures, starts), strict=True):
        job, totals = part.job, part.job.totals
        padded = TILE * (part.tiles.stop - part.tiles.start)
        nans, finite = int(own.nan_count), int(own.finite_count)
        totals.count += part.size
        totals.nan_count += nans
        totals.inf_count += padded - finite - nans
        totals.extreme_count += finite - int(own.sketched_count)
        totals.max, totals.min = max(totals.max, own.high), min(totals.min, own.low)
        totals.sum += own.sum
        totals.extreme_sum += own.extreme_sum
        totals.sketched_norm = math.hypot(totals.sketched_norm, math.sqrt(own.squares))
        totals.extreme_norm = math.hypot(totals.extreme_norm, math.sqrt(own.extreme_squares) / EXTREME_SCALE)
        if job.eps is None:
            totals.digest += digest
            totals.columns += columns[part.groups].sum(axis=0, dtype=np.float64)
        else:
            job.negative_inf_count += int(own.negative_inf_count)
            job.small_count += max(int(own.small_count) - (padded - part.size), 0)  # with eps 0, none is small
        job.deliver_if_whole()


def _by_part(figures: Array, starts: list[int]) -> list[_Figures[float]]:
    """From those of each tile. Their `squares` are scaled no longer, and their `scale` means nothing."""
    wide = figures.astype(np.float64)
    tiles: _Figures[Array] = _Figures(*wide)  # views of its rows, so that writing to one changes it
    tiles.squares *= tiles.scale**2
    sums = np.add.reduceat(wide, starts, axis=1)
    parts: _Figures[Array] = _Figures(*sums)
    parts.high[:], parts.low[:] = np.maximum.reduceat(tiles.high, starts), np.minimum.reduceat(tiles.low, starts)
    return [_Figures(*row) for row in sums.T.tolist()]


def _copy(source: torch.Tensor, target: torch.Tensor) -> None:
    target.copy_(source)


def _receive_elements(job: _Job, dtype: torch.dtype, data: Array) -> None:
    geometry = flat_geometry(dtype, len(data) // dtype.itemsize)
    values = data.view(geometry.element)
    numpy_kernel.add(job.totals, values, geometry.dtype)
    if job.eps is not None:
        job.small_count += numpy_kernel.count_small(values, geometry.dtype, job.eps)
        job.negative_inf_count += int(np.count_nonzero(values == -np.inf))
    job.deliver_if_whole()
