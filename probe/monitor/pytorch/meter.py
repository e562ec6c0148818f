"""Reads the figures of a torch tensor: at once on the host, and in batches on a device."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch

from probe import devices, torch_internals
from probe.capture.dense import EXCHANGES, densify
from probe.capture.layouts import find_on_host, kind_of
from probe.errors import warn
from probe.monitor import figures
from probe.monitor.figures import UNREAD, Figures
from probe.records import SUMMARY, Array
from probe.summary.device import DeviceSummariser
from probe.summary.host import HAS_NATIVE

if HAS_NATIVE:
    from probe.summary._native import measure_tensor


class Meter:
    """Call it with torch functions disabled."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error = on_error
        self._devices: DeviceSummariser | None = None
        # A summary counts no zeros, and does not tell Inf from -Inf. These stay on the device until the step ends.
        self._zeros: list[tuple[bytearray, torch.Tensor]] = []
        self._extremes: list[tuple[bytearray, tuple[torch.Tensor, torch.Tensor]]] = []

    def fastest_measure(self) -> Callable[[torch.Tensor, float, bool], Figures]:
        """`measure`, with C in front of it where there is any."""
        return functools.partial(measure_tensor, EXCHANGES, self.measure) if HAS_NATIVE else self.measure

    def measure(self, tensor: torch.Tensor, eps: float, count_zeros: bool) -> Figures:
        if found := find_on_host(tensor):
            kind, address, offset = found
            is_readable = kind.geometry.span and kind.fits(tensor.untyped_storage(), offset)
            return figures.measure(address, kind.geometry, tensor.numel(), eps) if is_readable else UNREAD
        dense, _ = densify(tensor)
        if dense is None or not dense.numel() or (dense.is_cuda and torch.cuda.is_current_stream_capturing()):
            return UNREAD
        with torch_internals.unobserved():
            if devices.named(dense.device.type).has_private_format(dense):
                dense = dense.cpu()  # the one op that is sure to work on it
            dense = torch.view_as_real(dense) if dense.is_complex() else dense
            kind = kind_of(dense)
            if not kind.fits(dense.untyped_storage(), int(dense.storage_offset())):
                return UNREAD
            if dense.is_cpu:
                return figures.measure(dense.data_ptr(), kind.geometry, dense.numel(), eps)
            return self._submit(dense, eps, count_zeros)

    def _submit(self, tensor: torch.Tensor, eps: float, count_zeros: bool) -> Figures:
        if self._devices is None:
            self._devices = DeviceSummariser(self._on_error, warn)
        if tensor.is_floating_point() and tensor.itemsize == 1:  # few ops take float8
            tensor = tensor.float()
        values = bytearray(UNREAD)
        self._devices.submit(tensor, False, functools.partial(_deliver, values, tensor.numel()))
        if tensor.is_floating_point():
            self._extremes.append((values, torch.aminmax(tensor)))
        if count_zeros:
            wide = tensor if tensor.dtype is torch.float64 else tensor.float()  # eps is 0 in float16
            self._zeros.append((values, (wide.abs() < eps).sum()))
        return values

    def settle(self) -> None:
        if self._devices is None:
            return
        zeros, extremes, self._zeros, self._extremes = self._zeros, self._extremes, [], []
        self._devices.drain()
        with torch_internals.unobserved():
            for values, (low, high) in extremes:
                *_, norm, _, _, count = figures.unpack(values)
                if math.isinf(norm):
                    values[:] = figures.not_finite(low.item(), high.item(), 0, math.nan, count)
            for device in {count.device for _, count in zeros}:
                own = [(values, count) for values, count in zeros if count.device == device]
                for (values, _), small in zip(own, torch.stack([c for _, c in own]).cpu().tolist(), strict=True):
                    *others, _, count = figures.unpack(values)
                    values[:] = figures.pack(*others, small / max(count, 1), count)

    def close(self) -> None:
        if self._devices is not None:
            self._devices.close()
        self._devices, self._zeros, self._extremes = None, [], []


def _deliver(values: bytearray, count: int, summary: bytes, _: Array | None) -> None:
    high, low, mean, norm, _sketched, nans, infs, *_rest = np.frombuffer(summary, SUMMARY)[0].item()
    if nans or infs:
        values[:] = figures.not_finite(low, high, nans, math.nan, count)
    else:
        values[:] = figures.pack(low, high, mean, norm, 0, math.nan, count)
