"""What is asked of a device about one tensor, and what comes back."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch

from probe.records import Array
from probe.summary import host, numpy_kernel


class DeviceResult(NamedTuple):
    """What is found out about one tensor."""

    summary: bytes  # a row of `records.SUMMARY`. For a monitor, its sketch and digest mean nothing.
    values: Array | None = None  # flat, if they crossed to the host
    small_count: int = 0  # for a monitor: the elements whose magnitude is under its eps
    negative_inf_count: int = 0  # for a monitor


Deliver = Callable[[DeviceResult], None]


class Reducer(Protocol):
    """One way to summarise the tensors of one stream. `eps` is None for a dump, and a number for a monitor."""

    def add(self, tensor: torch.Tensor, eps: float | None, deliver: Deliver) -> None:
        """Launches on the current stream and does not wait. Later launches may change the tensor."""

    def flush(self) -> None:
        """Put the results of all that was added into the outbox."""

    def flush_on_schedule(self) -> None:
        """The same, at regular times. It may be left out once if flushing is dear and has just been done."""


def result_on_host(values: Array, dtype: torch.dtype, eps: float | None) -> DeviceResult:
    """From a tensor's flat values."""
    geometry = flat_geometry(dtype, values.size)
    summary = host.summarise(values.ctypes.data, geometry)
    if eps is None:
        return DeviceResult(summary, values)
    small_count = numpy_kernel.count_small(values, geometry.dtype, eps) if eps else 0
    return DeviceResult(summary, values, small_count, int(np.count_nonzero(values == -np.inf)))


def result_by_waiting(tensor: torch.Tensor, eps: float | None) -> DeviceResult:
    """Through `.cpu()`: the one op that works on every tensor, and needs no buffer of ours on the device."""
    copy = tensor.detach().cpu().contiguous()
    return result_on_host(flat_geometry(copy.dtype, copy.numel()).view(copy.data_ptr()).copy(), copy.dtype, eps)


def flat_geometry(dtype: torch.dtype, count: int) -> host.Geometry:
    return host.Geometry.of(str(dtype).removeprefix("torch."), dtype.itemsize, (count,), (1,))


@functools.lru_cache(maxsize=64)
def float32_threshold(eps: float) -> np.float32:
    """The float32 values under this number are exactly those under `eps`."""
    with np.errstate(over="ignore"):
        nearest = np.float32(eps)
    return nearest if float(nearest) >= eps else np.nextafter(nearest, np.float32(np.inf))
