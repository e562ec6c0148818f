"""Reads the two sides of a call, and writes them to the step's file as a record."""

import functools
import json
import weakref
from collections.abc import Collection
from typing import Any

import torch

from probe import torch_internals
from probe.capture.calls import Call, FixedDetail, Read, RecordSide, Running
from probe.capture.live_checks import HeldTensors
from probe.capture.read_cache import ReadCache
from probe.capture.reading import TensorReader
from probe.capture.selection import FORWARD
from probe.capture.stacks import stored_sites
from probe.config.recording import Config
from probe.hooks.arguments import Slots
from probe.records import KINDS, Flag
from probe.store.schema import NONE
from probe.store.writer import StepWriter

_KIND_CODES = {kind: code for code, kind in enumerate(KINDS)}
_MAX_VIEWS = 256  # that are remembered of one storage
_UNKNOWN = (NONE, False)
_NO_SIDE: RecordSide = ((), ())
_Output = tuple[int, Any, Any]  # a tensor's id, its storage, and its place in that


class TableBuilder:
    """Turns calls into rows. Call it with torch functions disabled. A side that is None was left out."""

    def __init__(
        self, config: Config, writer: StepWriter, reader: TensorReader, held_tensors: HeldTensors | None
    ) -> None:
        self.writer, self._read, self._held_tensors = writer, reader.fastest(for_gradients=False), held_tensors
        self._stacks, self._provenance = stored_sites(writer), Provenance()
        self._wants_inputs, self._wants_outputs = config.includes("input", "output"), config.includes("output", "input")

    def read_inputs(self, call: Call, slots: Slots, cache: ReadCache, own_read: Read | None) -> RecordSide | None:
        return self._read_side(call, slots, cache, own_read, None) if self._wants_inputs else None

    def write_forward(
        self, call: Call, running: Running, outputs: Slots, cache: ReadCache, written: Collection[int]
    ) -> None:
        """`written` holds the ids of the outputs that the call changed in place."""
        assert running.arguments is not None
        if not self._wants_outputs:
            self._write(call, 0, 0, running.inputs, None)
            return
        memories: list[_Output] = []
        side = self._read_side(call, outputs, cache, running.arguments.read_output, memories)
        first_row = self._write(call, 0, 0, running.inputs, side)
        for row, (identity, storage, place) in enumerate(memories, first_row):
            self._provenance.produced(storage, place, row, identity in written)

    def write_backward(self, call: Call, repeat: int, inputs: RecordSide | None, outputs: RecordSide) -> None:
        self._write(call, 1, repeat, inputs if self._wants_inputs else None, outputs if self._wants_outputs else None)

    def changed_off_the_record(self, tensor: torch.Tensor) -> None:
        self._provenance.overwritten(torch_internals.storage_of(tensor))

    def close(self) -> None:
        self._provenance.clear()
        if self._held_tensors is not None and self.writer.record_count:  # notes alone would make an empty step's file
            self._held_tensors.close()

    def _read_side(
        self, call: Call, slots: Slots, cache: ReadCache, own_read: Read | None, memories: list[_Output] | None
    ) -> RecordSide:
        form = []
        rows: list[int] = []
        with_values = call.choice.keeps_values & FORWARD > 0
        for slot, value in slots:
            if isinstance(value, str):
                form.append((slot, value))
                continue
            layout, summary, blob, storage, place = (
                own_read(value, with_values) if own_read else self._read(value, with_values, cache)
            )
            origin, is_exact = self._provenance.origin(storage, place)
            form.append((slot, layout))
            rows += summary, blob, origin, is_exact
            if memories is not None:
                memories.append((id(value), storage, place))
        return tuple(form), rows

    def _write(self, call: Call, phase: int, repeat: int, inputs: RecordSide | None, outputs: RecordSide | None) -> int:
        """Returns the row of its first output."""
        writer, callee, flags = self.writer, call.callee, call.flags
        if inputs is None:
            inputs, flags = _NO_SIDE, flags | Flag.NO_INPUTS.value
        if outputs is None:
            outputs, flags = _NO_SIDE, flags | Flag.NO_OUTPUTS.value
        if call.names is None:  # the same for all of its records
            name, detail = writer.string, NONE
            if call.detail:
                detail = name(call.detail.text if isinstance(call.detail, FixedDetail) else json.dumps(call.detail))
            call.names = (name(callee.stem), name(callee.op), name(call.module), self._stacks[call.site], detail)
        head = (call.number, call.parent, _KIND_CODES[callee.kind], phase, flags, call.count, repeat)
        forms = (writer.form(inputs[0]), writer.form(outputs[0]))
        row = writer.record(head + call.names + forms, inputs[1], outputs[1])
        if self._held_tensors is not None:
            self._held_tensors.review(call, phase, repeat, inputs, outputs)
        return row


class _Memory(weakref.ref[Any]):
    """Refers to a storage, since a weak reference to a tensor would break `torch.utils.swap_tensors`."""

    __slots__ = ("last_write", "views")
    last_write: int
    views: dict[Any, int]  # those that nothing has written to since they were recorded


class Provenance:
    """Remembers which record produced the memory that a tensor shows, without keeping any tensor alive."""

    def __init__(self) -> None:
        self._memories: dict[int, _Memory] = {}

    def origin(self, storage: Any, place: Any) -> tuple[int, bool]:
        """The row of the producer's output, and whether that was this very view and should still be equal to it."""
        memory = self._memories.get(id(storage))
        if memory is None:
            return _UNKNOWN
        row = memory.views.get(place)
        return (memory.last_write, False) if row is None else (row, True)

    def produced(self, storage: Any, place: Any, row: int, wrote: bool) -> None:
        if storage is None:
            return
        memory = self._memories.get(id(storage))
        if memory is None:
            # No Python code may run in the callback: a Ctrl-C that came there would be swallowed.
            forget = functools.partial(self._memories.pop, id(storage))
            memory = self._memories[id(storage)] = _Memory(storage, forget)
            memory.last_write, memory.views = row, {place: row}
        elif wrote:
            memory.last_write, memory.views = row, {place: row}
        else:
            if len(memory.views) >= _MAX_VIEWS:
                memory.views = {}
            memory.views.setdefault(place, row)  # a call that hands its input back has not produced it

    def overwritten(self, storage: Any) -> None:
        """By a call that was not recorded."""
        self._memories.pop(id(storage), None)

    def clear(self) -> None:
        self._memories.clear()
