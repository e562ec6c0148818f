"""Summaries of tensors on an accelerator, without making the program wait for it.

The program's thread only copies each tensor into a small staging buffer on its own stream: one launch, no sync.
A worker thread reduces full buffers on the device and fetches the results. Tensors whose values are wanted, or
whose dtype float32 cannot hold, cross through the same kind of buffer and are summarised on the host.
"""

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from probe import torch_internals
from probe.records import SUMMARY, Array
from probe.summary import host, portable
from probe.summary.keys import TILE
from probe.summary.tiles import REDUCIBLE, add_tiles, tile_count
from probe.summary.totals import Totals

_BUFFER_ELEMENTS = 512 * TILE
_WAITING_BUFFERS = 2
_IDLE_SECONDS = 0.3


@dataclass
class _Job:
    count: int
    deliver: Callable[[bytes, Array | None], None]
    totals: Totals = field(default_factory=Totals)
    values: Array | None = None


@dataclass(frozen=True)
class _Lane:
    """Tensors that can share a buffer."""

    device: torch.device
    stream: Any
    dtype: torch.dtype
    reduced: bool  # on the device; otherwise the elements cross

    @property
    def capacity(self) -> int:
        return _BUFFER_ELEMENTS * 4 // max(self.dtype.itemsize, 4)

    def room_for(self, count: int) -> int:
        return tile_count(count) * TILE if self.reduced else count


@dataclass
class _Batch:
    lane: _Lane
    buffer: torch.Tensor
    used: int = 0
    parts: list[tuple[_Job, int, int]] = field(default_factory=list)  # job, start in the buffer, count


class DeviceSummariser:
    def __init__(self, on_error: Callable[[Exception], None], on_distrust: Callable[[str], None]) -> None:
        self._on_error, self._on_distrust = on_error, on_distrust
        self._filling: dict[_Lane, _Batch] = {}
        self._full: queue.Queue[_Batch | threading.Event | None] = queue.Queue(_WAITING_BUFFERS)
        self._lock = threading.RLock()
        self._trusted: dict[tuple[torch.device, torch.dtype], bool] = {}
        self._last_submission = time.monotonic()
        threading.Thread(target=self._work, name="probe-device", daemon=True).start()

    def submit(self, tensor: torch.Tensor, with_values: bool, deliver: Callable[[bytes, Array | None], None]) -> None:
        """`deliver` gets the summary and the flat values later, on another thread. The tensor is not empty."""
        backend = getattr(torch, tensor.device.type, None)
        stream = backend.current_stream(tensor.device) if backend and hasattr(backend, "current_stream") else None
        lane = _Lane(tensor.device, stream, tensor.dtype, not with_values and tensor.dtype in REDUCIBLE)
        job = _Job(tensor.numel(), deliver)
        with self._lock, torch_internals.unobserved():
            self._last_submission = time.monotonic()
            source = tensor.detach()
            for start in range(0, job.count, lane.capacity):
                count = min(lane.capacity, job.count - start)
                batch = self._batch_with_room(lane, count)
                _copy_range(batch.buffer[batch.used : batch.used + count], source, start)
                batch.parts.append((job, batch.used, count))
                batch.used += lane.room_for(count)

    def drain(self, timeout: float | None = None) -> None:
        """Wait until all has been delivered. With a timeout, give up on a stuck device."""
        if not self._lock.acquire(timeout=timeout or -1):
            return
        done = threading.Event()
        try:
            while self._filling:
                self._full.put(self._filling.popitem()[1], timeout=timeout)
            self._full.put(done, timeout=timeout)
        except queue.Full:
            return
        finally:
            self._lock.release()
        done.wait(timeout)

    def close(self) -> None:
        with contextlib.suppress(queue.Full):
            self._full.put_nowait(None)

    def _batch_with_room(self, lane: _Lane, count: int) -> _Batch:
        batch = self._filling.get(lane)
        if batch is not None and batch.used + lane.room_for(count) <= lane.capacity:
            return batch
        if batch is not None:
            self._full.put(self._filling.pop(lane))
        batch = self._filling[lane] = _Batch(lane, torch.empty(lane.capacity, dtype=lane.dtype, device=lane.device))
        return batch

    def _work(self) -> None:
        while True:
            try:
                item = self._full.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                for batch in self._take_idle_batches():
                    self._process(batch)
                continue
            if item is None:
                return
            if isinstance(item, threading.Event):
                item.set()
            else:
                self._process(item)

    def _take_idle_batches(self) -> list[_Batch]:
        """A program that hangs or idles fills no more buffers, yet what it did so far must reach the file."""
        if time.monotonic() - self._last_submission < _IDLE_SECONDS or not self._lock.acquire(blocking=False):
            return []
        try:  # an earlier part of the same tensor may have been queued just now
            return [self._filling.popitem()[1] for _ in range(len(self._filling))] if self._full.empty() else []
        finally:
            self._lock.release()

    def _process(self, batch: _Batch) -> None:
        lane = batch.lane
        on_stream = (
            contextlib.nullcontext() if lane.stream is None else getattr(torch, lane.device.type).stream(lane.stream)
        )
        try:
            with on_stream, torch_internals.unobserved(), np.errstate(all="ignore"):
                if lane.reduced:
                    self._reduce(batch)
                else:
                    _fetch(batch)
        except Exception as error:
            self._on_error(error)

    def _reduce(self, batch: _Batch) -> None:
        if self._trusts(batch.lane):
            add_tiles(batch.buffer, [(job.totals, count) for job, _, count in batch.parts])
        else:
            copy = batch.buffer[: batch.used].cpu()
            for job, start, count in batch.parts:
                geometry = _geometry(copy.dtype, count)
                portable.add(job.totals, geometry.view(copy[start:].data_ptr()), geometry.dtype)
        for job, _, _ in batch.parts:
            if job.totals.count == job.count:
                job.deliver(job.totals.summary(), None)

    def _trusts(self, lane: _Lane) -> bool:
        """The device under suspicion may be wrong in the very ops that the summary needs, so test it first."""
        key = (lane.device, lane.dtype)
        if key not in self._trusted:
            self._trusted[key] = _reduces_correctly(*key)
            if not self._trusted[key]:
                self._on_distrust(
                    f"{lane.device} got the summary of a known {lane.dtype} tensor wrong, so such tensors were "
                    "summarised on the host. One of its elementwise ops or sums is faulty or missing"
                )
        return self._trusted[key]


def _geometry(dtype: torch.dtype, count: int) -> host.Geometry:
    return host.Geometry.of(str(dtype).removeprefix("torch."), dtype.itemsize, (count,), (1,))


def _fetch(batch: _Batch) -> None:
    copy = batch.buffer[: batch.used].cpu()
    for job, start, count in batch.parts:
        geometry = _geometry(copy.dtype, job.count)
        if job.values is None:
            job.values = np.empty(job.count, geometry.element)
        done = job.totals.count
        job.values[done : done + count] = _geometry(copy.dtype, count).view(copy[start:].data_ptr())
        job.totals.count += count
        if job.totals.count == job.count:
            job.deliver(host.summarise(job.values.ctypes.data, geometry), job.values)
            job.values = None


def _copy_range(target: torch.Tensor, source: torch.Tensor, start: int) -> None:
    """Fill a flat tensor with the source's elements from `start` on, in logical order, with no temporary."""
    count = len(target)
    if count == source.numel():
        target.view(source.shape).copy_(source)
    elif source.dim() == 1 or source.is_contiguous():
        target.copy_(source.view(-1)[start : start + count])
    else:
        row_size, done = source[0].numel(), 0
        while done < count:
            row, offset = divmod(start + done, row_size)
            whole_rows = 0 if offset else (count - done) // row_size
            size = whole_rows * row_size or min(row_size - offset, count - done)
            _copy_range(
                target[done : done + size], source[row : row + whole_rows] if whole_rows else source[row], offset
            )
            done += size


def _reduces_correctly(device: torch.device, dtype: torch.dtype) -> bool:
    count = 2 * TILE - 5
    numbers = np.sin(np.arange(2 * TILE) ** 2.0) * 40 + 50
    known = torch.from_numpy(numbers > 50 if dtype is torch.bool else numbers).to(dtype)
    if dtype.is_floating_point:
        known[:4] = torch.from_numpy(
            np.array([math.nan, -math.inf, -3.0, -65504.0 if dtype is torch.float16 else -1e30])
        )
    totals = Totals()
    try:
        add_tiles(known.to(device), [(totals, count)])
    except (RuntimeError, TypeError):
        return False
    got = np.frombuffer(totals.summary(), SUMMARY)[0]
    expected = np.frombuffer(host.summarise(known.data_ptr(), _geometry(dtype, count)), SUMMARY)[0]
    return bool(
        all(got[name] == expected[name] for name in ("digest", "max", "min", "nan_count", "inf_count"))
        and all(math.isclose(got[name], expected[name], rel_tol=1e-5) for name in ("mean", "norm", "sketched_norm"))
        and np.abs(got["sketch"] - expected["sketch"]).max() <= 2e-6 * expected["sketched_norm"]
    )
