"""Small arrays that are worked out from a call's tensors, on their own device, and kept beside its forward record."""

from collections.abc import Callable, Mapping

import torch

from probe import devices, torch_internals
from probe.capture.calls import Call
from probe.capture.reading import TensorReader
from probe.devices.errors import belongs_to_program, device_call, is_out_of_memory
from probe.forms import encode_layout
from probe.hooks.guard import Notes
from probe.records import Layout
from probe.store.writer import StepWriter
from probe.summary.tensors import dtype_name

_Compute = Callable[..., Mapping[str, torch.Tensor]]


class Attachments:
    """Those of one step. `Trace.attachments` reads them back."""

    def __init__(self, writer: StepWriter, reader: TensorReader, notes: Notes) -> None:
        self._writer, self._reader, self._notes = writer, reader, notes

    def add(self, call: Call, compute: _Compute, *tensors: torch.Tensor) -> None:
        """Keeps what `compute` returns, by name. It is given the plain form of each tensor, and is not observed.

        It must not wait for the device, and it may be run twice. Nothing is kept if a tensor cannot be read.
        """
        readable = [plain for tensor in tensors if (plain := self._reader.readable(tensor)) is not None]
        if len(readable) < len(tensors):
            return
        with torch_internals.unobserved():
            arrays = self._computed(compute, readable)
        for name, array in arrays.items():
            layout = encode_layout(Layout(dtype_name(array.dtype), tuple(array.shape)))
            self._writer.attach(call.number, name, layout, self._reader.keep_values(array))

    def _computed(self, compute: _Compute, tensors: list[torch.Tensor]) -> Mapping[str, torch.Tensor]:
        """On the host if the device lacks the memory or an op, or if our arithmetic could disturb the program there."""
        card = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
        if card is None:
            return compute(*tensors)
        device = devices.named(card.type)
        if device.may_compute_summaries() and not any(map(device.has_private_format, tensors)):
            try:
                return device_call(lambda: compute(*tensors))
            except RuntimeError as error:
                if belongs_to_program(error):
                    raise
                reason = "it lacked the memory" if is_out_of_memory(error) else "an op failed there"
                self._notes.note("device", f"margins or token sketches of {card} were made on the host, since {reason}")
        return compute(*(device_call(tensor.detach().cpu) for tensor in tensors))
