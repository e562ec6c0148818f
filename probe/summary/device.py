"""Summaries of tensors on an accelerator, without making the program wait for it.

Every launch is made on the program's own thread and stream. A tensor goes to the first reducer that suits it and that
has got a known tensor right: the Triton kernel, then torch ops, then the host. Results arrive later, on another thread.
"""

import functools
import math
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from probe import devices, torch_internals
from probe.devices.errors import belongs_to_program, device_call, is_out_of_memory
from probe.summary import self_test, torch_reducer
from probe.summary.host_reducer import HostReducer
from probe.summary.keys import TILE
from probe.summary.results import Deliver, DeviceResult, Reducer, result_by_waiting
from probe.summary.torch_reducer import TorchReducer
from probe.summary.transfers import Outbox, Receiver

CAPTURING = "a graph was being captured"

# What the buffers of one card may hold between launches. A reduction in torch ops takes up to 290 MB more.
_RESIDENT_BYTES = 160 << 20
# On a card that is nearly full, they hold less, since the program must not run out of memory because of them.
_SHARE_OF_SPARE, _LEAST_BUDGET_BYTES = 1 / 8, 4 << 20
_OLDEST_TRITON = (3, 3)
_TRITON, _TORCH_OPS = "the Triton kernel", "torch ops"
# Why the kernel cannot be used, by card and dtype. It lasts for the process, since each attempt to compile is slow.
_triton_failures: dict[tuple[torch.device, torch.dtype], str] = {}


class _Lane:
    """The buffers of one stream."""

    def __init__(self, card: torch.device, stream: Any, receiver: Receiver, room: int) -> None:
        self.card, self.stream, self.device = card, stream, devices.named(card.type)
        self.may_compute = self.device.may_compute_summaries()
        self.outbox = Outbox(card, functools.partial(self.device.wait, stream), receiver, room)
        self.to_host = HostReducer(self.outbox)
        self.reducers: dict[object, Reducer] = {}
        self.device_bytes = self.outbox.capacity

    def send(self, *, on_schedule: bool = False) -> None:
        with self.device.selected(self.card, self.stream):
            for reducer in self.reducers.values():
                if on_schedule:
                    reducer.flush_on_schedule()
                else:
                    reducer.flush()
            self.outbox.send()


class DeviceSummariser:
    """`note` is told why a slower way is taken. While tensors come, results are sent every `send_seconds`."""

    def __init__(
        self, on_error: Callable[[Exception], None], note: Callable[[str], None], send_seconds: float = math.inf
    ) -> None:
        self._note, self._send_seconds = note, send_seconds
        self._receiver = Receiver(on_error)
        self._lock = threading.RLock()  # autograd has a thread for each card
        self._cards: set[torch.device] = set()
        self._lanes: dict[tuple[torch.device, int | None], _Lane] = {}
        self._budgets: dict[torch.device, int] = {}
        self._is_trusted: dict[tuple[str, torch.device, torch.dtype, bool], bool] = {}
        self._copying: dict[tuple[torch.device, int | None], Any] = {}  # streams with copies to the host under way
        self._next_send = time.monotonic() + send_seconds

    # ---- whether a tensor can be read ----

    def prepare(self, tensor: torch.Tensor) -> str | None:
        """Returns why a tensor, on a device or on the host, cannot be read now. Waits if a copy may be filling it."""
        with torch_internals.unobserved():
            if not tensor.is_cpu:
                self._cards.add(tensor.device)
                return CAPTURING if devices.named(tensor.device.type).is_capturing() else None
            if not (self._copying or tensor.is_pinned()):
                return None
            if not self._cards:
                self._cards = {torch.device(card) for one in devices.ACCELERATORS for card in one.cards_in_use()}
            if self._is_capturing():
                return CAPTURING
            for card in list(self._cards):  # for the copies that were not seen
                self.copy_began(card)
            with self._lock:
                while self._copying:
                    (card, _), stream = self._copying.popitem()
                    device_call(functools.partial(devices.named(card.type).wait, stream))
            return None

    def copy_began(self, card: torch.device) -> None:
        """The program has started a `non_blocking` copy to the host, on this card's current stream."""
        with self._lock, torch_internals.unobserved():
            stream = devices.named(card.type).current_stream(card)
            self._cards.add(card)
            self._copying[card, getattr(stream, "stream_id", None)] = stream

    # ---- reading ----

    def submit(
        self, tensor: torch.Tensor, deliver: Deliver, *, with_values: bool = False, eps: float | None = None
    ) -> None:
        """After `prepare`. The tensor is not empty. With `eps`, the result is a monitor's."""
        with self._lock, torch_internals.unobserved():
            device = devices.named(tensor.device.type)
            if device.open_captures:  # another thread has begun one just now
                return
            began = time.monotonic()
            if device.has_private_format(tensor) or not self._enqueue(tensor, deliver, with_values, eps):
                deliver(device_call(lambda: result_by_waiting(tensor, eps)))
            if began >= self._next_send:
                self.send(on_schedule=True)
            else:  # only the program's time counts, or a device that is slow to launch on would get more launches
                self._next_send += time.monotonic() - began

    def send(self, *, on_schedule: bool = False) -> None:
        """Start all results on their way. They arrive even if the program then hangs."""
        with self._lock, torch_internals.unobserved():
            if not self._is_capturing():
                for lane in self._lanes.values():
                    lane.send(on_schedule=on_schedule)
                self._next_send = time.monotonic() + self._send_seconds

    def drain(self, timeout: float | None = None) -> None:
        """Wait until all results have been delivered. With a timeout, give up on a stuck device."""
        with self._lock, torch_internals.unobserved():
            if self._is_capturing():
                return
            self.send()
            if timeout is None:
                self._wait()
                return
            deadline = time.monotonic() + timeout
            for lane in self._lanes.values():
                lane.outbox.wait_until_received(max(deadline - time.monotonic(), 0))

    def drain_before_dying(self, timeout: float) -> None:
        """`drain`, from a thread that is not the program's, while that may be stuck in any call."""

        def drain() -> None:
            with self._lock, torch_internals.unobserved():
                for lane in list(self._lanes.values()):
                    if not lane.device.open_captures:
                        lane.device.bind_thread(lane.card)
                        lane.send()
                        lane.outbox.wait_until_received()

        thread = threading.Thread(target=drain, name="probe-last-drain", daemon=True)
        thread.start()
        thread.join(timeout)

    def release(self) -> None:
        """Deliver all results, and give the buffers back. Nothing is then under way that a capture could meet."""
        with self._lock:
            self.drain()
            if not self._is_capturing():
                self._lanes.clear()

    def close(self) -> None:
        with self._lock:
            for lane in self._lanes.values():
                lane.outbox.give_up()
            self._receiver.close()
            self._lanes.clear()

    def _wait(self) -> None:
        for lane in self._lanes.values():
            lane.outbox.wait_until_landed()
        for lane in self._lanes.values():
            lane.outbox.wait_until_received()

    def _is_capturing(self) -> bool:
        return any(devices.named(card.type).is_capturing() for card in list(self._cards))

    # ---- choosing a reducer ----

    def _lane_for(self, card: torch.device) -> _Lane | None:
        """None where we must not allocate."""
        stream = devices.named(card.type).current_stream(card)
        key = (card, getattr(stream, "stream_id", None))
        if key not in self._lanes:
            if torch_internals.in_cudagraph_trees():
                return None
            self._lanes[key] = _Lane(card, stream, self._receiver, self._room_on(card, keeping=None))
        return self._lanes[key]

    def _room_on(self, card: torch.device, *, keeping: _Lane | None) -> int:
        """The bytes that a new buffer may take: a third of what is left. When that is little, the old ones go."""
        if card not in self._budgets:
            spare = device_call(lambda: devices.named(card.type).spare_bytes(card))
            self._budgets[card] = int(min(_RESIDENT_BYTES, max(spare * _SHARE_OF_SPARE, _LEAST_BUDGET_BYTES)))
        lanes = {key: lane for key, lane in self._lanes.items() if lane.card == card}
        left = self._budgets[card] - sum(lane.device_bytes for lane in lanes.values())
        if left >= self._budgets[card] // 50:
            return left // 3
        self.send()
        self._wait()
        for key, lane in lanes.items():
            lane.reducers.clear()
            lane.device_bytes = lane.outbox.capacity
            if lane is not keeping:
                del self._lanes[key]
        return self._budgets[card] // 4

    def _enqueue(self, tensor: torch.Tensor, deliver: Deliver, with_values: bool, eps: float | None) -> bool:
        """Returns False if there is no way but to wait for the tensor."""
        try:
            if (lane := self._lane_for(tensor.device)) is None:
                return False
            if lane.may_compute and not with_values:
                for method in self._methods_for(lane, tensor):
                    if self._try(method, lane, tensor, eps, deliver):
                        return True
            lane.to_host.add(tensor, eps, deliver)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self._note(f"{tensor.device} had no memory left for summaries, so the program waited for each tensor")
            return False
        return True

    def _methods_for(self, lane: _Lane, tensor: torch.Tensor) -> Iterator[str]:
        if lane.device.triton_programs(lane.card) and has_triton():
            yield _TRITON
        if tensor.dtype in torch_reducer.DTYPES and tensor.numel() > TILE:  # a smaller one is about its result's size
            yield _TORCH_OPS

    def _try(self, method: str, lane: _Lane, tensor: torch.Tensor, eps: float | None, deliver: Deliver) -> bool:
        """Returns whether this method took the tensor."""
        dtype, key = tensor.dtype, (method, lane.card, tensor.dtype, eps is None)
        if not self._is_trusted.get(key, True):
            return False
        problem = _triton_failures.get((lane.card, dtype)) if method == _TRITON else None
        try:
            if problem is None and (reducer := self._reducer(method, lane, tensor, eps)) is not None:
                if key in self._is_trusted or self._passes_self_test(reducer, lane, dtype, eps):
                    self._is_trusted[key] = True
                    reducer.add(tensor, eps, deliver)
                    return True
                problem = "got a known tensor wrong, so one of the device's elementwise ops or sums may be faulty"
        except Exception as error:
            if belongs_to_program(error) or is_out_of_memory(error):
                raise
            problem = f"failed with {type(error).__name__}: {' '.join(str(error).split()):.200}"
            if method == _TRITON:
                _triton_failures[lane.card, dtype] = problem
        if problem is not None:
            self._is_trusted[key] = False
            instead = "with torch ops" if method == _TRITON and dtype in torch_reducer.DTYPES else "on the host"
            self._note(f"{dtype} tensors of {lane.card} were summarised {instead}, since {method} {problem}")
        return False

    def _reducer(self, method: str, lane: _Lane, tensor: torch.Tensor, eps: float | None) -> Reducer | None:
        """None if the method cannot read this tensor."""
        if method == _TRITON:
            from probe.summary import triton_reducer

            if triton_reducer.launch_for(tensor.dtype, tensor.shape, tensor.stride()) is None:
                return None
            if method not in lane.reducers:
                with_triton = triton_reducer.TritonReducer(lane.outbox, lane.card, lane.device)
                lane.reducers[method] = with_triton
                lane.device_bytes += with_triton.device_bytes
            return lane.reducers[method]
        key = (tensor.dtype, eps is None)
        if key not in lane.reducers:
            room = self._room_on(lane.card, keeping=lane)
            with_torch = TorchReducer(lane.outbox, lane.card, tensor.dtype, room, for_monitor=eps is not None)
            lane.reducers[key] = with_torch
            lane.device_bytes += with_torch.buffer.nbytes
        return lane.reducers[key]

    def _passes_self_test(self, reducer: Reducer, lane: _Lane, dtype: torch.dtype, eps: float | None) -> bool:
        """The program waits for this, once for each card and dtype."""
        results: list[DeviceResult] = []
        reducer.add(device_call(lambda: self_test.known_tensor(dtype).to(lane.card)), eps, results.append)
        reducer.flush()
        lane.outbox.send()
        self._wait()
        return bool(results) and self_test.is_right(results[0], dtype, eps)


@functools.cache
def has_triton() -> bool:
    """One that can compile the kernel. The compiler of Triton 3.2 aborts the whole process on it."""
    try:
        import triton
    except Exception as error:  # a broken one counts, so that the attempt to use it tells the user what is wrong
        return not (isinstance(error, ModuleNotFoundError) and error.name == "triton")
    return tuple(map(int, re.findall(r"\d+", getattr(triton, "__version__", "0"))[:2])) >= _OLDEST_TRITON
