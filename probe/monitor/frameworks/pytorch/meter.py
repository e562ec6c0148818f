"""Reads the figures of a torch tensor: at once on the host, and in batches on a device."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch

from probe import devices, torch_internals
from probe.errors import warn
from probe.hooks.guard import Guard
from probe.hooks.install import listen
from probe.hooks.listeners import Listener
from probe.monitor import table
from probe.monitor.table import UNREAD, Figures
from probe.records import SUMMARY
from probe.summary.device import DeviceSummariser
from probe.summary.host import HAS_NATIVE
from probe.summary.results import DeviceResult
from probe.summary.tensors import EXCHANGES, densify, find_on_host, lies_in_memory, memory_layout_of

if HAS_NATIVE:
    from probe.summary._native import measure_tensor


class Meter(Listener):
    """Measures tensors. Call it with torch functions disabled."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error = on_error
        self._devices: DeviceSummariser | None = None
        self._exchanges = dict(EXCHANGES)  # emptied to take C out again
        self._stop_listening: Callable[[], None] = lambda: None
        self._warn_once = functools.cache(warn)
        if devices.any_is_started():
            self._summariser()

    def fastest_measure(self) -> Callable[[torch.Tensor, float, bool], Figures]:
        """`measure`, with C in front of it where there is any."""
        return functools.partial(measure_tensor, self._exchanges, self.measure) if HAS_NATIVE else self.measure

    def measure(self, tensor: torch.Tensor, eps: float, count_zeros: bool) -> Figures:
        if found := find_on_host(tensor):
            memory = found[0]
        else:
            dense, _ = densify(tensor)
            if dense is None:
                return UNREAD
            with torch_internals.unobserved():
                tensor = torch.view_as_real(dense) if dense.is_complex() else dense
            memory = memory_layout_of(tensor)
        if not (memory.geometry.span and lies_in_memory(tensor, memory)):
            return UNREAD
        if not (memory.on_host and self._devices is None) and (obstacle := self._summariser().prepare(tensor)):
            self._warn_once(f"the monitor has no readings of the tensors that it met while {obstacle}.")
            return UNREAD
        if memory.on_host:
            return table.measure(tensor.data_ptr(), memory.geometry, tensor.numel(), eps)
        filled_later = bytearray(UNREAD)
        deliver = functools.partial(_deliver, filled_later, tensor.numel(), count_zeros)
        self._summariser().submit(tensor, deliver, eps=eps if count_zeros else 0.0)
        return filled_later

    def capture_begins(self) -> None:
        with Guard(self._on_error):
            self._summariser().release()

    def graph_replayed(self) -> None:
        self._warn_once("a captured graph was replayed, and the monitor's hooks do not run inside it.")

    def settle(self) -> None:
        if self._devices is not None:
            self._devices.drain()

    def close(self) -> None:
        self._stop_listening()
        if self._devices is not None:
            self._devices.close()
        self._devices = None

    def _summariser(self) -> DeviceSummariser:
        if self._devices is None:
            self._devices = DeviceSummariser(self._on_error, self._warn_once)
            self._exchanges.clear()  # from now on a copy may be filling any tensor of the host's
            self._stop_listening = listen(self)
        return self._devices


def _deliver(target: bytearray, count: int, count_zeros: bool, result: DeviceResult) -> None:
    high, low, mean, norm, _sketched_norm, nans, infs, *_ = np.frombuffer(result.summary, SUMMARY)[0].item()
    zeros = result.small_count / count if count_zeros else math.nan
    if nans or infs:
        has_negative, has_positive = result.negative_inf_count > 0, result.negative_inf_count < infs
        if infs == count:  # there is no finite element to give the other end
            low, high = math.inf, -math.inf
        low, high = -math.inf if has_negative else low, math.inf if has_positive else high
        target[:] = table.not_finite(low, high, nans, zeros, count)
    else:
        target[:] = table.pack(low, high, mean, norm, 0, zeros, count)
