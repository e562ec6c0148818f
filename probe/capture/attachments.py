"""Small arrays that are worked out from a call's tensors, on their own device, and kept beside its forward record."""

from collections.abc import Callable, Mapping

import torch

from probe import torch_internals
from probe.capture.calls import Call
from probe.capture.reading import TensorReader
from probe.devices.errors import computed_on, is_out_of_memory
from probe.forms import encode_layout
from probe.hooks.guard import Notes
from probe.records import Layout
from probe.store.writer import StepWriter
from probe.summary.tensors import dtype_name


class Attachments:
    """Those of one step. `Trace.attachments` reads them back."""

    def __init__(self, writer: StepWriter, reader: TensorReader, notes: Notes) -> None:
        self._writer, self._reader, self._notes = writer, reader, notes

    def add(self, call: Call, compute: Callable[..., Mapping[str, torch.Tensor]], *tensors: torch.Tensor) -> None:
        """Keeps what `compute` returns, by name. It is given the plain form of each tensor, and is not observed.

        It must not wait for the device, and it may be run twice. Nothing is kept if a tensor cannot be read.
        """
        readable = [plain for tensor in tensors if (plain := self._reader.readable(tensor)) is not None]
        if len(readable) < len(tensors):
            return
        try:
            with torch_internals.unobserved():
                arrays = computed_on(readable[0], lambda: compute(*readable))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self._notes.note("device", f"{readable[0].device} had no memory left for margins or token sketches")
            return
        for name, array in arrays.items():
            layout = encode_layout(Layout(dtype_name(array.dtype), tuple(array.shape)))
            self._writer.attach(call.number, name, layout, self._reader.keep_values(array))
