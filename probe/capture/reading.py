"""Reads a tensor as it is now: its layout, its summary and, if wanted, its values."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from probe import devices, extensions, torch_internals
from probe.capture import slicing
from probe.capture.provenance import Memories
from probe.capture.read_cache import CachedRead, ReadCache, TensorRead
from probe.capture.slicing import Slicer
from probe.devices.errors import device_call
from probe.forms import encode_layout
from probe.hooks import device_graphs
from probe.hooks.guard import Guard, Notes
from probe.hooks.install import listen
from probe.hooks.listeners import Listener
from probe.records import Layout
from probe.store.heap import Data
from probe.store.schema import NONE
from probe.store.writer import StepWriter
from probe.summary import host
from probe.summary.device import DeviceSummariser
from probe.summary.host import HAS_NATIVE
from probe.summary.keys import WIDTH
from probe.summary.results import DeviceResult
from probe.summary.tensors import (
    EXCHANGES,
    FREED,
    PLAIN_TYPES,
    MemoryLayout,
    densify,
    dtype_name,
    find_on_host,
    lies_in_memory,
    memory_layout_of,
)

if IS_BUILT := HAS_NATIVE and extensions.is_usable("probe.capture._reading"):
    from probe.summary import _native

_described: dict[bytes, Any] = {}  # C's own cache of `_describe`
# A summary stays on the device, where a kill would lose it, for up to twice this long while the program calls ops.
_SEND_SECONDS = 0.5


class TensorReader(Listener):
    """Reads the tensors of one step into its file. Call it with torch functions disabled."""

    holds_values = False

    def __init__(self, writer: StepWriter, notes: Notes, *, summarise: bool, slicer: Slicer | None = None) -> None:
        self._slicer = slicer
        self._writer, self._notes, self._summarise = writer, notes, summarise
        self.summariser: DeviceSummariser | None = None  # once a device is in use
        self.read_in_flight: Callable[[torch.Tensor, Layout, bool], TensorRead | None] = lambda *_: None
        self._takes_shortcuts = summarise and not self.holds_values and slicer is None
        self._exchanges = dict(EXCHANGES) if self._takes_shortcuts else {}  # while it is empty, C reads no tensor
        self._stop_listening = listen(self)
        if summarise and devices.any_is_started():
            self._started_summariser()

    def shortcut(self, memories: Memories, *, is_for_gradients: bool) -> "Shortcut":
        """For `_reading.c`, in place of `read` or `read_gradient`."""
        writer, otherwise = self._writer, self.read_gradient if is_for_gradients else self.read
        host_parts = self._exchanges, _described, _describe, _native.summarise
        stores = writer.summaries, writer.raw_blob
        return Shortcut(*host_parts, *stores, otherwise, is_for_gradients, memories, memories.pop)

    def read(self, tensor: torch.Tensor, with_values: bool, cache: ReadCache) -> TensorRead:
        if self._takes_shortcuts and (found := find_on_host(tensor)):
            memory, address, offset = found
            storage, key = tensor.untyped_storage(), (address, memory.geometry.order, with_values)
            if numbers := self._try_host(memory.geometry, key, cache):
                return memory.text, *numbers, storage, memory.place(offset)
        return self._read_any(tensor, with_values, cache)

    def read_gradient(self, tensor: torch.Tensor, with_values: bool, cache: ReadCache) -> TensorRead:
        """It has no storage, and its place is its key in `cache`, or None.

        Holding a gradient's storage would keep it alive, and asking for it keeps autograd from adding in place.
        """
        if self._takes_shortcuts and (found := find_on_host(tensor)):
            memory, address, _ = found
            key = (address, memory.geometry.order, with_values)
            if numbers := self._try_host(memory.geometry, key, cache):
                return memory.text, *numbers, None, key
        text, summary, blob, _, _ = self._read_any(tensor, with_values, cache)
        return text, summary, blob, None, None

    def _try_host(
        self, geometry: host.Geometry, key: tuple[int, str, bool], cache: ReadCache
    ) -> tuple[int, int] | None:
        address, _, with_values = key
        try:
            return cache.get(key) or cache.setdefault(key, self._read_host(address, geometry, with_values))
        except Exception:  # `_read_any` will meet it again, and say so in the record
            return None

    def _read_any(self, tensor: torch.Tensor, with_values: bool, cache: ReadCache) -> TensorRead:
        try:
            if (
                type(tensor) in PLAIN_TYPES
                and tensor.layout is torch.strided
                and not (tensor.is_nested or tensor.is_neg() or torch_internals.is_transformed(tensor))
                and not (memory := memory_layout_of(tensor)).needs_care
                and not torch_internals.lacks_storage(tensor)
            ):
                return self._read_plain(tensor, memory, memory.layout, memory.text, with_values, cache)
            dense, layout = densify(tensor)
            if dense is None:
                promised = self.read_in_flight(tensor, layout, with_values)
                return promised or (encode_layout(layout), NONE, NONE, None, None)
            return self._read_plain(dense, memory_layout_of(dense), layout, encode_layout(layout), with_values, {})
        except Exception as error:
            self._notes.note_error(error)
            return _unread(Layout(dtype_name(tensor.dtype), (), str(tensor.device)), f"reading it failed: {error}")

    def readable(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """A plain tensor with the same elements, on which ops can be launched now. None if there is none."""
        dense = densify(tensor)[0] if self._summarise and self._slicer is None else None
        if dense is None or not lies_in_memory(dense, memory_layout_of(dense)):
            return None
        if dense.is_cpu and self.summariser is None:
            return dense
        return None if self._started_summariser().prepare(dense) else dense

    def keep_values(self, tensor: torch.Tensor) -> int:
        """Stores a tensor of the probe's own. Returns its blob, or a ticket for that."""
        geometry = memory_layout_of(tensor).geometry
        if tensor.is_cpu or not geometry.span:
            return self._writer.blob(geometry.view(tensor.data_ptr()))
        ticket = self._writer.ticket()
        self._started_summariser().submit(tensor, functools.partial(self._deliver_values, ticket), with_values=True)
        return ticket

    def copy_began(self, card: torch.device) -> None:
        """The program has started a `non_blocking` copy from this card to the host."""
        if self._summarise:
            self._started_summariser().copy_began(card)

    def capture_begins(self) -> None:
        with Guard(self._notes.note_error):
            if self.summariser is not None:
                self.summariser.release()

    def close(self) -> None:
        host.forget()
        self._stop_listening()
        if self.summariser is not None:
            self.summariser.close()

    def _started_summariser(self) -> DeviceSummariser:
        if self.summariser is None:
            note = functools.partial(self._notes.note, "device")
            self.summariser = DeviceSummariser(self._notes.note_error, note, _SEND_SECONDS)
            # From now on a copy may be filling any tensor of the host's, which the shortcuts would not ask about.
            self._takes_shortcuts = False
            self._exchanges.clear()
            device_graphs.patch_classes()
        return self.summariser

    def _read_plain(
        self, tensor: torch.Tensor, memory: MemoryLayout, layout: Layout, text: str, with_values: bool, cache: ReadCache
    ) -> TensorRead:
        storage, offset = tensor.untyped_storage(), int(tensor.storage_offset())
        if not self._summarise:
            return _unread(layout, 'the task is "structure"')
        if not lies_in_memory(tensor, memory):
            return _unread(layout, FREED)
        if not (memory.on_host and self.summariser is None) and (
            obstacle := self._started_summariser().prepare(tensor)
        ):
            self._notes.note("opaque", f"some tensors have no statistics, since {obstacle}")
            return _unread(layout, obstacle)
        place = memory.place(offset)  # of the whole, by which a slice is linked to its producer too
        if self._slicer is not None and (part := self._slicer.part_of(tensor)) is not tensor:
            self._notes.note("slice", slicing.NOTE)
            tensor, memory = part, memory_layout_of(part)
            layout = dataclasses.replace(
                layout, shape=tuple(part.shape), stride=None, dense_shape=None, storage="slice"
            )
            text = encode_layout(layout)
        key = (tensor.data_ptr(), memory.geometry.order + layout.device, with_values)
        if self.holds_values or not key[0] or key not in cache:
            cache[key] = self._read_elements(tensor, memory, layout, with_values)
        return text, *cache[key], storage, place

    def _read_host(self, address: int, geometry: host.Geometry, with_values: bool) -> tuple[int, int]:
        summary = self._store_summary(host.summarise(address, geometry), address, geometry)
        return summary, self._writer.blob(geometry.view(address)) if with_values else NONE

    def _store_summary(self, summary: bytes, address: int, geometry: host.Geometry) -> int:
        number = self._writer.summaries[summary]
        if geometry.has_second_sketch:
            self._writer.link_transposed(number, self._writer.summaries[host.summarise_transposed(address, geometry)])
        return number

    def _read_elements(
        self, tensor: torch.Tensor, memory: MemoryLayout, layout: Layout, with_values: bool
    ) -> tuple[int, int]:
        """Returns the summary and the blob, or tickets for them."""
        if memory.on_host or not memory.geometry.span:
            return self._read_host(tensor.data_ptr(), memory.geometry, with_values)
        tickets = self._writer.ticket(), self._writer.ticket() if with_values else NONE
        self._started_summariser().submit(tensor, functools.partial(self._deliver, *tickets), with_values=with_values)
        if memory.geometry.has_second_sketch:
            self._writer.link_transposed(tickets[0], self._submit_transposed(tensor))
        return tickets

    def _submit_transposed(self, tensor: torch.Tensor) -> int:
        with torch_internals.unobserved():
            transposed = device_call(lambda: tensor.detach().reshape(-1, WIDTH).t())
        ticket = self._writer.ticket()
        self._started_summariser().submit(transposed, functools.partial(self._deliver, ticket, NONE))
        return ticket

    def _deliver_values(self, ticket: int, result: DeviceResult) -> None:
        if result.values is not None:
            self._writer.redeem(ticket, self._writer.blob(result.values))

    def _deliver(self, summary_ticket: int, blob_ticket: int, result: DeviceResult) -> None:
        self._writer.redeem(summary_ticket, self._writer.summaries[result.summary])
        if blob_ticket != NONE:
            self._deliver_values(blob_ticket, result)


def _unread(layout: Layout, reason: str) -> TensorRead:
    return _unread_text(layout, reason), NONE, NONE, None, None


@functools.lru_cache(maxsize=1024)
def _unread_text(layout: Any, reason: str) -> str:
    return encode_layout(dataclasses.replace(layout, unreadable=reason))


class Shortcut(NamedTuple):
    """What `_reading.c` needs to read an ordinary host tensor. It knows the items by position."""

    exchanges: dict[type, Any]
    described: dict[bytes, Any]  # what `describe` said, by dtype, shape and stride
    describe: Callable[[torch.Tensor], tuple[Any, ...] | None]
    summarise: Callable[..., bytes | None]
    number: dict[bytes, int]
    keep: Callable[[Data, int], int]
    otherwise: CachedRead
    is_for_gradients: bool
    memories: Memories
    forget: Callable[[Any], object]


def _describe(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    _, text, geometry, _, _, needs_care = memory_layout_of(tensor)
    if needs_care or geometry.has_second_sketch:
        return None
    return text, geometry.name, geometry.order, geometry.span, geometry.native_code, geometry.shape, geometry.stride
