"""Logs a call and its two sides as a record."""

from probe.capture.calls import Call
from probe.capture.live_checks import HeldTensors
from probe.capture.sides import NO_SIDE, RecordSide
from probe.capture.stacks import Site, stored_sites
from probe.forms import Form
from probe.records import KINDS, Flag
from probe.store.event_log import InternTable, pack_shape
from probe.store.schema import NONE
from probe.store.writer import StepWriter

# What many records have in common, such as those of one line in each layer: kind, op, phase, flags, site, detail and
# the forms of both sides. It is looked up as a whole, and turned into columns only the first time.
_Shape = tuple[str, str, int, int, Site | None, str | None, Form, Form]


class RecordLog:
    """The records of one step. Call it with torch functions disabled."""

    def __init__(self, writer: StepWriter, held_tensors: HeldTensors | None) -> None:
        self.writer, self._held_tensors = writer, held_tensors
        self._stacks, self._strings = stored_sites(writer), writer.strings
        self._shapes = InternTable(self._columns_of)

    def add(self, call: Call, phase: int, repeat: int, inputs: RecordSide | None, outputs: RecordSide | None) -> None:
        """A side that is None was left out."""
        callee, flags, detail = call.callee, call.flags, call.detail.text if call.detail else None
        if inputs is None:
            inputs, flags = NO_SIDE, flags | Flag.NO_INPUTS.value
        if outputs is None:
            outputs, flags = NO_SIDE, flags | Flag.NO_OUTPUTS.value
        shape = self._shapes[callee.kind, callee.op, phase, flags, call.site, detail, inputs[0], outputs[0]]
        stem, module = self._strings[callee.stem], self._strings[call.module]
        event = call.number, call.parent, call.count, repeat, stem, module, shape, inputs[1], outputs[1]
        self.writer.record(event, len(inputs[1]) + len(outputs[1]))
        if self._held_tensors is not None:
            self._held_tensors.review(call, phase, repeat, inputs, outputs)

    def close(self) -> None:
        self._shapes.clear()
        if self._held_tensors is not None and self.writer.record_count:  # notes alone would make an empty step's file
            self._held_tensors.close()

    def _columns_of(self, shape: _Shape) -> bytes:
        kind, op, phase, flags, site, detail, inputs, outputs = shape
        strings, forms = self._strings, self.writer.forms
        named = strings[op], self._stacks[site], NONE if detail is None else strings[detail]
        return pack_shape(KINDS.index(kind), phase, flags, *named, forms[inputs], forms[outputs])
