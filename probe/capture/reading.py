"""Reads a tensor as it is now: its layout, its summary and, if wanted, its values.

Nothing is remembered about elements beyond one `Moment`. Writes through `.data`, NumPy, fused optimizers and
collectives leave no trace on a tensor, so only reading it again is never stale.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from probe import torch_internals
from probe.capture import shortcuts
from probe.capture.calls import Reading
from probe.capture.relay import Moment
from probe.forms import encode_layout
from probe.hooks import device_graphs
from probe.hooks.guard import Guard, Notes
from probe.records import Layout
from probe.store.schema import NONE
from probe.store.writer import StepWriter
from probe.summary import host
from probe.summary.device import DeviceSummariser
from probe.summary.results import Result
from probe.summary.tensors import (
    EXCHANGES,
    PLAIN_TYPES,
    Kind,
    densify,
    dtype_name,
    find_on_host,
    kind_of,
    lies_in_memory,
)

# A summary stays on the device, where a kill would lose it, for up to twice this long while the program calls ops.
_SEND_SECONDS = 0.5


class TensorReader:
    """Call it with torch functions disabled."""

    holds_values = False

    def __init__(self, writer: StepWriter, notes: Notes, *, summarise: bool) -> None:
        self._writer, self._notes, self._summarise = writer, notes, summarise
        self._devices: DeviceSummariser | None = None
        self.read_in_flight: Callable[[torch.Tensor, Layout, bool], Reading | None] = lambda *_: None
        self._takes_shortcuts = summarise and not self.holds_values
        self._exchanges = dict(EXCHANGES)  # emptied to take C out again
        self._stop_listening = device_graphs.listen(self)

    def fastest(self, *, for_gradients: bool) -> shortcuts.ReadAtMoment:
        """`read` or `read_gradient`, with C in front of it where that can help."""
        read = self.read_gradient if for_gradients else self.read
        if not self._takes_shortcuts:
            return read
        return shortcuts.shortened(read, self._writer, self._exchanges, for_gradients=for_gradients)

    def read(self, tensor: torch.Tensor, with_values: bool, moment: Moment) -> Reading:
        if self._takes_shortcuts and (found := find_on_host(tensor)):
            kind, address, offset = found
            storage, key = tensor.untyped_storage(), (address, kind.geometry.order, with_values)
            if kind.fits(storage, offset) and (numbers := self._try_host(kind.geometry, key, moment)):
                return kind.text, *numbers, storage, kind.place(offset)
        return self._read_any(tensor, with_values, moment)

    def read_gradient(self, tensor: torch.Tensor, with_values: bool, moment: Moment) -> Reading:
        """It has no storage, and its place is its key in `moment`, or None.

        Holding a gradient's storage would keep it alive, and asking for it keeps autograd from adding in place.
        """
        if self._takes_shortcuts and (found := find_on_host(tensor)):
            kind, address, _ = found
            key = (address, kind.geometry.order, with_values)
            if numbers := self._try_host(kind.geometry, key, moment):
                return kind.text, *numbers, None, key
        text, summary, blob, _, _ = self._read_any(tensor, with_values, moment)
        return text, summary, blob, None, None

    def _try_host(self, geometry: host.Geometry, key: tuple[int, str, bool], moment: Moment) -> tuple[int, int] | None:
        address, _, with_values = key
        try:
            return moment.get(key) or moment.setdefault(key, self._read_host(address, geometry, with_values))
        except Exception:  # `_read_any` will meet it again, and say so in the record
            return None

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
            self._notes.note_error(error)
            return _unread(Layout(dtype_name(tensor.dtype), (), str(tensor.device)), f"reading it failed: {error}")

    def copy_began(self, card: torch.device) -> None:
        """The program has started a `non_blocking` copy from this card to the host."""
        if self._summarise:
            self._summariser().copy_began(card)

    def capture_begins(self) -> None:
        with Guard(self._notes.note_error):
            if self._devices is not None:
                self._devices.release()

    def graph_replayed(self) -> None:
        self._notes.note("opaque", "a captured graph was replayed, and the ops inside it have no records")

    def send(self) -> None:
        if self._devices is not None:
            self._devices.send()

    def drain(self, timeout: float | None = None) -> None:
        if self._devices is not None:
            self._devices.drain(timeout)

    def drain_before_dying(self, timeout: float) -> None:
        if self._devices is not None:
            self._devices.drain_before_dying(timeout)

    def close(self) -> None:
        host.forget()
        self._stop_listening()
        if self._devices is not None:
            self._devices.close()

    def _summariser(self) -> DeviceSummariser:
        if self._devices is None:
            note = functools.partial(self._notes.note, "device")
            self._devices = DeviceSummariser(self._notes.note_error, note, _SEND_SECONDS)
            # From now on a copy may be filling any tensor of the host's, which the shortcuts would not ask about.
            self._takes_shortcuts = False
            self._exchanges.clear()
            device_graphs.patch_classes()
        return self._devices

    def _read_plain(
        self, tensor: torch.Tensor, kind: Kind, layout: Layout, text: str, with_values: bool, moment: Moment
    ) -> Reading:
        storage, offset, geometry = tensor.untyped_storage(), int(tensor.storage_offset()), kind.geometry
        if not self._summarise:
            return _unread(layout, 'the task is "structure"')
        if not lies_in_memory(tensor, kind):
            return _unread(layout, "its memory had been freed")
        if not (kind.on_host and self._devices is None) and (obstacle := self._summariser().prepare(tensor)):
            self._notes.note("opaque", f"some tensors have no statistics, since {obstacle}")
            return _unread(layout, obstacle)
        key = (tensor.data_ptr(), geometry.order + layout.device, with_values)
        if self.holds_values or not key[0] or key not in moment:
            moment[key] = self._read_elements(tensor, kind, layout, with_values)
        return text, *moment[key], storage, kind.place(offset)

    def _read_host(self, address: int, geometry: host.Geometry, with_values: bool) -> tuple[int, int]:
        summary = self._writer.summary(host.summarise(address, geometry))
        return summary, self._writer.blob(geometry.view(address)) if with_values else NONE

    def _read_elements(self, tensor: torch.Tensor, kind: Kind, layout: Layout, with_values: bool) -> tuple[int, int]:
        """Returns the summary and the blob, or tickets for them."""
        if kind.on_host or not kind.geometry.span:
            return self._read_host(tensor.data_ptr(), kind.geometry, with_values)
        tickets = self._writer.ticket(), self._writer.ticket() if with_values else NONE
        self._summariser().submit(tensor, functools.partial(self._deliver, *tickets), with_values=with_values)
        return tickets

    def _deliver(self, summary_ticket: int, blob_ticket: int, result: Result) -> None:
        self._writer.redeem(summary_ticket, self._writer.summary(result.summary))
        if result.values is not None and blob_ticket != NONE:
            self._writer.redeem(blob_ticket, self._writer.blob(result.values))


def _unread(layout: Layout, reason: str) -> Reading:
    return _unread_text(layout, reason), NONE, NONE, None, None


@functools.lru_cache(maxsize=1024)
def _unread_text(layout: Any, reason: str) -> str:
    return encode_layout(dataclasses.replace(layout, unreadable=reason))
