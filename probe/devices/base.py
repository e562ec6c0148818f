"""The `Device` interface, with defaults that suit a backend which follows the API of `torch.cuda`."""

from __future__ import annotations

import contextlib
import math
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

Settings = Mapping[str, Any]
# The shorter format, such as "tf32", to which float32 operands may be rounded, for each kind of kernel.
# They are "matmuls", "convolutions" and "recurrent" layers.
OperandFormats = dict[str, str]


class Device:
    """One kind of device. The methods that take no settings are for a process that has imported torch."""

    # Environment variables that go into a dump's header. It is an allow-list, since a dump gets sent to vendors.
    numerics_variables: tuple[str, ...] = ()

    def __init__(self, device_type: str) -> None:
        self.type = device_type
        self.open_captures: weakref.WeakSet[object] = weakref.WeakSet()  # graphs whose capture was seen to begin

    @property
    def backend(self) -> Any:
        """Its module, such as `torch.cuda`. None if there is none."""
        return getattr(sys.modules.get("torch"), self.type, None)

    def load(self) -> None:
        """Import the package that adds the device to torch, if that is installed."""

    def is_available(self) -> bool:
        return bool(self._ask("is_available"))

    def is_started(self) -> bool:
        """Whether the program uses it. Until then, most questions would start it, and on the wrong card."""
        return bool(self._ask("is_initialized"))

    def cards_in_use(self) -> list[str]:
        """Such as "cuda:1". Asking opens no context."""
        if not self.is_started():
            return []
        return [f"{self.type}:{n}" for n in range(self._ask("device_count") or 0) if self._ask("memory_reserved", n)]

    # ---- settings ----

    def settings(self) -> dict[str, Any]:
        """For a dump's header: the chip, the toolkit, and the switches that change numbers."""
        return {}

    def operand_formats(self, settings: Settings) -> OperandFormats:
        """The formats to which a run with these settings may round float32 operands.

        A setting that is absent has the device's default.
        """
        return {}

    def precision_statements(self, settings: Settings) -> list[str]:
        """Lines of Python that set the switches behind `operand_formats` as they were in that run."""
        return []

    def make_repeatable(self, *, deterministic: bool) -> None:
        """Its part of `seed_all`, beyond the seed. `deterministic` is that function's `mode`."""

    def profiler(self) -> Any:
        """A package to use in place of `torch.profiler`, or None."""
        return None

    # ---- streams and graphs ----

    def current_stream(self, device: torch.device) -> Any:
        """None if the backend has no streams. Tell streams by `stream_id`: on an NPU, a hash waits for the queue."""
        stream = self._ask("current_stream", device)
        return stream if hasattr(stream, "stream_id") else None

    @contextlib.contextmanager
    def selected(self, device: torch.device, stream: Any) -> Iterator[None]:
        """Launch on this card, and on this stream unless it is None.

        Unlike `torch.cuda.stream`, it opens no context on the card that was current before.
        """
        with self._ask("device", device) or contextlib.nullcontext():
            if stream is None or (before := self.current_stream(device)).stream_id == stream.stream_id:
                yield
                return
            self.backend.set_stream(stream)
            try:
                yield
            finally:
                self.backend.set_stream(before)

    def bind_thread(self, device: torch.device) -> None:
        """Each new thread starts on card 0, where its first call would open a context."""
        self._ask("set_device", device)

    def wait(self, stream: Any) -> None:
        """For one stream where possible. Another may hold a receive that ends only after the program's next send."""
        if hasattr(stream, "synchronize"):
            stream.synchronize()
        else:
            self._ask("synchronize")

    def graph_class(self) -> type | None:
        """The class with `capture_begin`, `capture_end` and `replay`."""
        return None

    def is_capturing(self) -> bool:
        """Whether a graph is being captured. A launch of ours would then join it, and a wait would break it."""
        return bool(self.open_captures) or (self.is_started() and bool(self._ask("is_current_stream_capturing")))

    def is_deferred_error(self, error: Exception) -> bool:
        """Whether this error says that an earlier launch failed, and not the call that raised it."""
        return False

    # ---- summaries ----

    def spare_bytes(self, device: torch.device) -> float:
        """The memory of this card that the program has never needed. Infinite if the backend cannot tell."""
        backend = self.backend
        try:
            with self.selected(device, None):
                free, _ = backend.mem_get_info(device)
                return float(free + backend.memory_reserved(device) - backend.max_memory_allocated(device))
        except AttributeError:
            return math.inf

    def has_private_format(self, tensor: torch.Tensor) -> bool:
        """Such a tensor's storage is padded and tiled: it cannot be viewed or sliced, and its size tells nothing."""
        return False

    def triton_programs(self, device: torch.device) -> int:
        """How many programs of the Triton kernel fill this card. 0 if it is not to be tried: it needs float64."""
        return 0

    def may_compute_summaries(self) -> bool:
        """False if arithmetic of ours could change what the program does. Elements then cross to the host."""
        return True

    def _ask(self, function: str, *arguments: Any) -> Any:
        """None if the backend lacks the function."""
        found = getattr(self.backend, function, None)
        return None if found is None else found(*arguments)


def read_settings(readers: Mapping[str, Callable[[], Any]]) -> dict[str, Any]:
    """Leaves out those that are None, and those that this release of torch or its plugin cannot tell."""
    found = {}
    for name, read in readers.items():
        with contextlib.suppress(AttributeError, KeyError, RuntimeError):
            if (value := read()) is not None:
                found[name] = value
    return found
