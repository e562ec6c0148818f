"""Sends a device tensor's elements to the host, and summarises them there."""

import functools

import numpy as np
import torch

from probe.records import Array
from probe.summary.results import Deliver, flat_geometry, result_on_host
from probe.summary.transfers import Outbox, copy_range


class HostReducer:
    """A `Reducer` for any dtype. It does no arithmetic on the device, and its results come with the values."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox

    def add(self, tensor: torch.Tensor, eps: float | None, deliver: Deliver) -> None:
        count, piece = tensor.numel(), self._outbox.capacity // tensor.itemsize
        assembly = _Assembly(tensor.dtype, count, eps, deliver)
        for start in range(0, count, piece):
            size = min(piece, count - start) * tensor.itemsize
            self._outbox.put(size, functools.partial(_fill, tensor, start), assembly.receive)

    def flush(self) -> None:
        """It holds nothing back."""

    flush_on_schedule = flush


def _fill(tensor: torch.Tensor, start: int, target: torch.Tensor) -> None:
    copy_range(target.view(tensor.dtype), tensor, start)


class _Assembly:
    """One tensor's elements, as its pieces arrive. If a piece is lost, nothing is delivered."""

    def __init__(self, dtype: torch.dtype, count: int, eps: float | None, deliver: Deliver) -> None:
        self._dtype, self._count, self._eps, self._deliver = dtype, count, eps, deliver
        self._values: Array | None = None
        self._received = 0

    def receive(self, data: Array) -> None:
        if self._values is None:
            self._values = np.empty(self._count, flat_geometry(self._dtype, self._count).element)
        self._values.view(np.uint8)[self._received : self._received + len(data)] = data
        self._received += len(data)
        if self._received == self._values.nbytes:
            values, self._values = self._values, None
            self._deliver(result_on_host(values, self._dtype, self._eps))
