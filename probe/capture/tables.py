"""Reads the two sides of a call, and writes them to the step's file as a record."""

import json
from collections.abc import Collection
from typing import Any

import torch

from probe import torch_internals
from probe.capture.calls import Call, FixedDetail, Read, Running, Side
from probe.capture.live_checks import Keeper
from probe.capture.provenance import Provenance
from probe.capture.reading import TensorReader
from probe.capture.relay import Moment
from probe.capture.selection import FORWARD
from probe.capture.stacks import stored_sites
from probe.config.recording import Config
from probe.hooks.arguments import Slots
from probe.records import KINDS, Flag
from probe.store.schema import NONE
from probe.store.writer import StepWriter

_KIND_CODES = {kind: code for code, kind in enumerate(KINDS)}
_NO_SIDE: Side = ((), ())
_Memory = tuple[int, Any, Any]  # a tensor's id, its storage, and its place in that


class Scribe:
    """Call it with torch functions disabled. A side that is None was left out."""

    def __init__(self, config: Config, writer: StepWriter, reader: TensorReader, keeper: Keeper | None) -> None:
        self._writer, self._read, self._keeper = writer, reader.fastest(for_gradients=False), keeper
        self._stacks, self._provenance = stored_sites(writer), Provenance()
        self._wants_inputs, self._wants_outputs = config.includes("input", "output"), config.includes("output", "input")

    def read_inputs(self, call: Call, slots: Slots, moment: Moment, own_read: Read | None) -> Side | None:
        return self._read_side(call, slots, moment, own_read, None) if self._wants_inputs else None

    def write_forward(
        self, call: Call, running: Running, outputs: Slots, moment: Moment, written: Collection[int]
    ) -> None:
        """`written` holds the ids of the outputs that the call changed in place."""
        assert running.arguments is not None
        if not self._wants_outputs:
            self._write(call, 0, 0, running.inputs, None)
            return
        memories: list[_Memory] = []
        side = self._read_side(call, outputs, moment, running.arguments.read_output, memories)
        first_row = self._write(call, 0, 0, running.inputs, side)
        for row, (identity, storage, place) in enumerate(memories, first_row):
            self._provenance.produced(storage, place, row, identity in written)

    def write_backward(self, call: Call, repeat: int, inputs: Side | None, outputs: Side) -> None:
        self._write(call, 1, repeat, inputs if self._wants_inputs else None, outputs if self._wants_outputs else None)

    def changed_off_the_record(self, tensor: torch.Tensor) -> None:
        self._provenance.overwritten(torch_internals.storage_of(tensor))

    def close(self) -> None:
        self._provenance.clear()
        if self._keeper is not None and self._writer.record_count:  # notes alone would make an empty step's file
            self._keeper.close()

    def _read_side(
        self, call: Call, slots: Slots, moment: Moment, own_read: Read | None, memories: list[_Memory] | None
    ) -> Side:
        form = []
        rows: list[int] = []
        with_values = call.choice.keeps_values & FORWARD > 0
        for slot, value in slots:
            if isinstance(value, str):
                form.append((slot, value))
                continue
            layout, summary, blob, storage, place = (
                own_read(value, with_values) if own_read else self._read(value, with_values, moment)
            )
            origin, is_exact = self._provenance.origin(storage, place)
            form.append((slot, layout))
            rows += summary, blob, origin, is_exact
            if memories is not None:
                memories.append((id(value), storage, place))
        return tuple(form), rows

    def _write(self, call: Call, phase: int, repeat: int, inputs: Side | None, outputs: Side | None) -> int:
        """Returns the row of its first output."""
        writer, subject, flags = self._writer, call.subject, call.flags
        if inputs is None:
            inputs, flags = _NO_SIDE, flags | Flag.NO_INPUTS.value
        if outputs is None:
            outputs, flags = _NO_SIDE, flags | Flag.NO_OUTPUTS.value
        if call.names is None:  # the same for all of its records
            name, detail = writer.string, NONE
            if call.detail:
                detail = name(call.detail.text if isinstance(call.detail, FixedDetail) else json.dumps(call.detail))
            call.names = (name(subject.stem), name(subject.op), name(call.module), self._stacks[call.site], detail)
        head = (call.number, call.parent, _KIND_CODES[subject.kind], phase, flags, call.count, repeat)
        forms = (writer.form(inputs[0]), writer.form(outputs[0]))
        row = writer.record(head + call.names + forms, inputs[1], outputs[1])
        if self._keeper is not None:
            self._keeper.review(call, phase, repeat, inputs, outputs)
        return row
