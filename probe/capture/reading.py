"""Reads a tensor as it is now: its layout, its summary and, if wanted, its values.

Nothing is remembered about elements beyond one `Moment`. Writes through `.data`, NumPy, fused optimizers and
collectives leave no trace on a tensor, so only reading it again is never stale.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from probe import torch_internals
from probe.capture import npu
from probe.capture.calls import Moment, Reading
from probe.capture.dense import MAX_BROADCAST_ELEMENTS, PLAIN_TYPES, densify, dtype_name
from probe.records import Array, Layout
from probe.store.forms import encode_layout
from probe.store.schema import NONE
from probe.store.writer import StepWriter
from probe.summary import host
from probe.summary.device import DeviceSummariser

_HOST = torch.device("cpu")


class Kind(NamedTuple):
    """What all tensors of one dtype, shape, stride and device have in common."""

    layout: Layout
    text: str
    geometry: host.Geometry
    item_size: int
    on_host: bool
    needs_care: bool  # its memory may not be what it shows


@functools.lru_cache(maxsize=4096)
def _kind(dtype: torch.dtype, shape: torch.Size, stride: tuple[int, ...], device: torch.device, grad: bool) -> Kind:
    name = dtype_name(dtype)
    layout = Layout(name, tuple(shape), str(device), stride, grad)
    needs_care = (
        device.type == "meta" or dtype.is_complex or name.startswith("q") or layout.size > MAX_BROADCAST_ELEMENTS
    )
    geometry = host.Geometry.of(name, dtype.itemsize, tuple(shape), stride)
    return Kind(layout, encode_layout(layout), geometry, dtype.itemsize, device.type == "cpu", needs_care)


@functools.lru_cache(maxsize=4096)
def _host_kind(
    dtype: torch.dtype, shape: torch.Size, stride: tuple[int, ...], grad: bool
) -> tuple[str, host.Geometry | None, int]:
    """The layout as JSON, the geometry unless it needs care, and the item size."""
    kind = _kind(dtype, shape, stride, _HOST, grad)
    return kind.text, None if kind.needs_care else kind.geometry, kind.item_size


def kind_of(tensor: torch.Tensor) -> Kind:
    return _kind(tensor.dtype, tensor.shape, tensor.stride(), tensor.device, tensor.requires_grad)


class TensorReader:
    """Call it with torch functions disabled."""

    holds_values = False

    def __init__(self, writer: StepWriter, on_error: Callable[[Exception], None], *, summarise: bool) -> None:
        self._writer, self._on_error, self._summarise = writer, on_error, summarise
        self._devices: DeviceSummariser | None = None
        self.read_in_flight: Callable[[torch.Tensor, Layout, bool], Reading | None] = lambda *_: None
        self._shortcut_types = PLAIN_TYPES if summarise and not self.holds_values else frozenset()

    def read(self, tensor: torch.Tensor, with_values: bool, moment: Moment) -> Reading:
        """The shortcut, for an ordinary tensor on the host, asks it as few questions as it can."""
        if type(tensor) in self._shortcut_types and tensor.is_cpu:
            try:
                text, geometry, width = _host_kind(tensor.dtype, tensor.shape, tensor.stride(), tensor.requires_grad)
                storage, offset = tensor.untyped_storage(), int(tensor.storage_offset())
                base, start = storage.data_ptr(), offset * width
                if geometry and base and start + geometry.span <= storage.nbytes() and not tensor.is_neg():
                    key = (base + start, geometry.order, with_values)
                    summary, blob = moment.get(key) or self._read_host(key, geometry, moment)
                    return text, summary, blob, storage, (offset, geometry)
            except Exception:  # sparse, nested and transformed tensors refuse some of the questions
                pass
        return self._read_any(tensor, with_values, moment)

    def read_gradient(self, tensor: torch.Tensor, with_values: bool, moment: Moment) -> Reading:
        """It has no storage, and its place is its key in `moment`, or None.

        Holding a gradient's storage would keep it alive, and asking for it keeps autograd from adding in place.
        """
        if type(tensor) in self._shortcut_types and tensor.is_cpu:
            try:
                text, geometry, width = _host_kind(tensor.dtype, tensor.shape, tensor.stride(), tensor.requires_grad)
                address = tensor.data_ptr()
                if geometry and address > tensor.storage_offset() * width and not tensor.is_neg():
                    key = (address, geometry.order, with_values)
                    summary, blob = moment.get(key) or self._read_host(key, geometry, moment)
                    return text, summary, blob, None, key
            except Exception:
                pass
        text, summary, blob, _, _ = self._read_any(tensor, with_values, moment)
        return text, summary, blob, None, None

    def _read_any(self, tensor: torch.Tensor, with_values: bool, moment: Moment) -> Reading:
        try:
            if (
                type(tensor) in PLAIN_TYPES
                and tensor.layout is torch.strided
                and not (tensor.is_nested or tensor.is_neg() or torch_internals.is_transformed(tensor))
                and not (kind := kind_of(tensor)).needs_care
                and not torch_internals.lacks_storage(tensor)
            ):
                return self._read_plain(tensor, kind, kind.layout, kind.text, with_values, moment)
            dense, layout = densify(tensor)
            if dense is None:
                promised = self.read_in_flight(tensor, layout, with_values)
                return promised or (encode_layout(layout), NONE, NONE, None, None)
            return self._read_plain(dense, kind_of(dense), layout, encode_layout(layout), with_values, {})
        except Exception as error:
            self._on_error(error)
            return _unread(Layout(dtype_name(tensor.dtype), (), str(tensor.device)), f"reading it failed: {error}")

    def drain(self, timeout: float | None = None) -> None:
        if self._devices is not None:
            self._devices.drain(timeout)

    def close(self) -> None:
        host.forget()
        if self._devices is not None:
            self._devices.close()

    def _read_plain(
        self, tensor: torch.Tensor, kind: Kind, layout: Layout, text: str, with_values: bool, moment: Moment
    ) -> Reading:
        storage, offset, geometry = tensor.untyped_storage(), tensor.storage_offset(), kind.geometry
        if not self._summarise:
            return _unread(layout, 'the task is "structure"')
        if not kind.on_host and npu.has_private_format(tensor):
            with torch_internals.unobserved():
                copy = tensor.detach().cpu()  # the one op that is sure to work on it
            summary, blob = self._read_elements(copy, kind_of(copy), layout, with_values)
            return text, summary, blob, storage, (offset, geometry)
        if geometry.span and storage.nbytes() < offset * kind.item_size + geometry.span:
            return _unread(layout, "its memory had been freed")
        if not kind.on_host and tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            return _unread(layout, "a CUDA graph was being captured")
        key = (tensor.data_ptr(), geometry.order + layout.device, with_values)
        if self.holds_values or not key[0] or key not in moment:
            moment[key] = self._read_elements(tensor, kind, layout, with_values)
        return text, *moment[key], storage, (offset, geometry)

    def _read_host(self, key: tuple[int, str, bool], geometry: host.Geometry, moment: Moment) -> tuple[int, int]:
        address, _, with_values = key
        summary = self._writer.summary(host.summarise(address, geometry))
        found = moment[key] = summary, self._writer.blob(geometry.view(address)) if with_values else NONE
        return found

    def _read_elements(self, tensor: torch.Tensor, kind: Kind, layout: Layout, with_values: bool) -> tuple[int, int]:
        """Returns the summary and the blob, or tickets for them."""
        if kind.on_host or not kind.geometry.span:
            return self._read_host((tensor.data_ptr(), "", with_values), kind.geometry, {})
        if self._devices is None:
            self._devices = DeviceSummariser(self._on_error, functools.partial(self._writer.note, "device"))
        tickets = self._writer.ticket(), self._writer.ticket() if with_values else NONE
        self._devices.submit(tensor, with_values, functools.partial(self._deliver, *tickets))
        return tickets

    def _deliver(self, summary_ticket: int, blob_ticket: int, summary: bytes, values: Array | None) -> None:
        self._writer.redeem(summary_ticket, self._writer.summary(summary))
        if values is not None and blob_ticket != NONE:
            self._writer.redeem(blob_ticket, self._writer.blob(values))


def _unread(layout: Layout, reason: str) -> Reading:
    return _unread_text(layout, reason), NONE, NONE, None, None


@functools.lru_cache(maxsize=1024)
def _unread_text(layout: Any, reason: str) -> str:
    return encode_layout(dataclasses.replace(layout, unreadable=reason))
