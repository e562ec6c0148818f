"""Carries bytes from a device to the host in batches, without making the program wait.

The program's thread starts each copy, into pinned memory, and behind it on the same stream a second copy of a serial
number. Our thread only watches the host's memory for that number. It makes no device call, so it can neither disturb
a graph capture nor open a context on another card.
"""

import collections
import itertools
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from probe.devices.errors import belongs_to_program, device_call, is_out_of_memory
from probe.records import Array

OUTBOX_BYTES = 16 << 20
_SMALLEST_OUTBOX_BYTES = 64 << 10
_PINNED_BYTES = 128 << 20  # under way at once; beyond this, the program waits
_ALIGNMENT = 64
_POLL_SECONDS = 0.002

Receive = Callable[[Array], None]  # given bytes that are valid only during the call


@dataclass(eq=False)
class _Transfer:
    """One batch on its way to the host."""

    serial: int
    memory: Array | None  # on the host: the serial number, and from _ALIGNMENT on the data. None once it is received.
    parts: list[tuple[int, int, Receive]]  # start, end, and who gets those bytes
    is_overdue: threading.Event = field(default_factory=threading.Event)  # if it has not landed now, it never will
    is_done: threading.Event = field(default_factory=threading.Event)

    def has_landed(self) -> bool:
        memory = self.memory
        return memory is None or bool(memory[:4].view(np.int32)[0] == self.serial)


class Receiver:
    """The thread that hands out what has landed, in the order in which it was sent."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error = on_error
        self._transfers: queue.SimpleQueue[_Transfer | None] = queue.SimpleQueue()
        self.expect = self._transfers.put
        threading.Thread(target=self._work, name="probe-device", daemon=True).start()

    def close(self) -> None:
        self._transfers.put(None)

    def _work(self) -> None:
        while (transfer := self._transfers.get()) is not None:
            while not (transfer.has_landed() or transfer.is_overdue.wait(_POLL_SECONDS)):
                pass
            if transfer.has_landed():  # an NPU whose queue has failed drops launches in silence
                self._hand_out(transfer)
            # Its outbox must be the last to hold the memory, since freeing pinned memory is a device call.
            transfer.memory, transfer.parts = None, []
            transfer.is_done.set()

    def _hand_out(self, transfer: _Transfer) -> None:
        assert transfer.memory is not None
        for start, end, receive in transfer.parts:
            try:
                with np.errstate(all="ignore"):
                    receive(transfer.memory[_ALIGNMENT:][start:end])
            except Exception as error:
                self._on_error(error)


class Outbox:
    """A buffer on the device that gathers what one stream has for the host. Use it with that stream current."""

    def __init__(
        self, device: torch.device, wait_for_stream: Callable[[], None], receiver: Receiver, room: int
    ) -> None:
        self._device, self._wait_for_stream, self._receiver = device, wait_for_stream, receiver
        size = min(OUTBOX_BYTES, max(1 << room.bit_length() - 1, _SMALLEST_OUTBOX_BYTES))  # a power of two
        self._buffer = allocate(device, torch.uint8, size, _SMALLEST_OUTBOX_BYTES)
        self.capacity = len(self._buffer) - _ALIGNMENT
        self._serial_on_device = self._buffer[self.capacity :][:4].view(torch.int32)
        self._serials = itertools.count(1)
        self._used = 0
        self._parts: list[tuple[int, int, Receive]] = []
        self._under_way: collections.deque[tuple[_Transfer, torch.Tensor]] = collections.deque()
        self._spare: dict[int, list[torch.Tensor]] = collections.defaultdict(list)  # host buffers, by size
        self._can_pin = True

    def put(self, size: int, fill: Callable[[torch.Tensor], object], receive: Receive) -> None:
        """`fill` writes `size` bytes, at most `capacity`. `receive` gets them later, on the receiver's thread."""
        if self._used + size > self.capacity:
            self.send()
        start, end = self._used, self._used + size
        device_call(lambda: fill(self._buffer[start:end]))
        self._parts.append((start, end, receive))
        self._used = -(-end // _ALIGNMENT) * _ALIGNMENT

    def upload(self, array: Array) -> torch.Tensor:
        """The other way, also without a wait."""
        source = self._pinned(torch.from_numpy(array))
        return device_call(lambda: source.to(self._device, non_blocking=self._can_pin))

    def send(self) -> None:
        if not self._parts:
            return
        size, serial, parts = self._used, next(self._serials), self._parts
        self._used, self._parts = 0, []
        on_host = self._host_buffer(size + _ALIGNMENT)
        on_host[:4].zero_()
        transfer = _Transfer(serial, on_host.numpy(), parts)

        def start_copies() -> None:
            on_host[_ALIGNMENT:][:size].copy_(self._buffer[:size], non_blocking=self._can_pin)
            self._serial_on_device.fill_(serial)
            on_host[:4].view(torch.int32).copy_(self._serial_on_device, non_blocking=self._can_pin)

        device_call(start_copies)
        self._under_way.append((transfer, on_host))
        self._receiver.expect(transfer)

    def wait_until_landed(self) -> None:
        """Afterwards the receiver waits for none of its transfers, even if the device has failed."""
        try:
            if not all(transfer.has_landed() for transfer, _ in self._under_way):
                device_call(self._wait_for_stream)
        finally:
            self.give_up()

    def give_up(self) -> None:
        for transfer, _ in self._under_way:
            transfer.is_overdue.set()

    def wait_until_received(self, timeout: float | None = None) -> None:
        if self._under_way:
            self._under_way[-1][0].is_done.wait(timeout)

    def _host_buffer(self, least: int) -> torch.Tensor:
        size = min(1 << (least - 1).bit_length(), len(self._buffer))
        while self._under_way:
            oldest, buffer = self._under_way[0]
            if not oldest.is_done.is_set():
                if sum(len(held) for _, held in self._under_way) + size <= _PINNED_BYTES:
                    break
                if not oldest.has_landed():
                    self.wait_until_landed()
                oldest.is_done.wait()
            self._under_way.popleft()
            self._spare[len(buffer)].append(buffer)
        if self._spare[size]:
            return self._spare[size].pop()
        return self._pinned(torch.empty(size, dtype=torch.uint8, device="cpu"))

    def _pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        """Where memory cannot be pinned, copies block instead."""
        try:
            if self._can_pin and self._device.type != "cpu":
                return device_call(tensor.pin_memory)
        except RuntimeError as error:
            if belongs_to_program(error):
                raise
        self._can_pin = False
        return tensor


def allocate(device: torch.device, dtype: torch.dtype, count: int, least: int) -> torch.Tensor:
    """A flat buffer of `count` elements. If the device lacks the memory, a smaller one of at least `least`."""
    while True:
        try:
            return device_call(lambda: torch.empty(count, dtype=dtype, device=device))  # noqa: B023 - called at once
        except RuntimeError as error:
            if count <= least or not is_out_of_memory(error):
                raise
            count = max(count // 4, least)


def copy_range(target: torch.Tensor, source: torch.Tensor, start: int) -> None:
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
            copy_range(
                target[done : done + size], source[row : row + whole_rows] if whole_rows else source[row], offset
            )
            done += size
