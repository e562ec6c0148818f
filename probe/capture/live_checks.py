"""For the tasks that keep only some tensors, and can tell which only after a call has run.

Each tensor is copied to the host as it is read. The copies of a record are stored if a live check asks for
them, and dropped otherwise.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch

from probe import torch_internals
from probe.capture.calls import Call
from probe.capture.reading import TensorReader
from probe.capture.sides import RecordSide
from probe.devices.errors import device_call
from probe.forms import decode_form, encode_form
from probe.records import PHASES, SUMMARY, Layout, Record, TensorInfo
from probe.store.writer import StepWriter
from probe.summary import host
from probe.summary.tensors import MemoryLayout, memory_layout_of


class LiveCheck(Protocol):
    """Judges records as they are made, for the whole run. It is called with autograd and all modes off."""

    needs_forward: bool  # whether it judges a backward record by its forward inputs, which are then held until then

    def begin_step(self, step: int, rank: int) -> bool:
        """Returns whether it has anything left to look for."""

    def inspect(self, record: Record, forward: Record | None) -> str | None:
        """Why this record's tensors are to be kept, or None."""

    def end_step(self) -> Sequence[tuple[Any, ...]]:
        """Notes for the dump: kind, message and, for a command that reads it back, data that JSON can hold."""


Convert = Callable[[torch.Tensor], torch.Tensor]
# Runs a graph eagerly, on what the function makes of copies of its inputs, and returns its results by name.
Evaluate = Callable[[Convert], Mapping[str, torch.Tensor]]


@runtime_checkable
class RegionCheck(Protocol):
    """A live check that also judges the graphs of compiled code. It is given their region's record without slots."""

    def wants_region(self, region: Record) -> bool: ...

    def inspect_region(
        self, region: Record, call: int, found: Mapping[str, torch.Tensor], evaluate: Evaluate | str
    ) -> None:
        """`found` are the results of one graph. In place of `evaluate`, a text says why it cannot be run again."""


class _Held(int):
    """A blob's ticket, which carries the values for as long as a reading refers to it."""

    info: TensorInfo


class HoldingReader(TensorReader):
    """A reader that also copies each tensor to the host."""

    holds_values = True

    def _read_elements(
        self, tensor: torch.Tensor, memory: MemoryLayout, layout: Layout, with_values: bool
    ) -> tuple[int, int]:
        if not memory.on_host:
            with torch_internals.unobserved():
                tensor = device_call(tensor.detach().cpu)
        geometry = memory_layout_of(tensor).geometry
        summary, values = host.summarise(tensor.data_ptr(), geometry), geometry.view(tensor.data_ptr()).copy()
        held = _Held(self._writer.ticket())
        held.info = TensorInfo(layout, np.frombuffer(summary, SUMMARY)[0], values.copy)
        if with_values:
            self._writer.redeem(held, self._writer.blob(values))
        return self._store_summary(summary, tensor.data_ptr(), geometry), held


class HeldTensors:
    """Shows each record to the live check, and stores the tensors that it asks for."""

    def __init__(self, live_check: LiveCheck, writer: StepWriter, step: int, rank: int) -> None:
        self._live_check, self._writer, self._step, self._rank = live_check, writer, step, rank
        self._region_check = live_check if isinstance(live_check, RegionCheck) else None
        self.checks_regions = self._region_check is not None

    def wants_region(self, call: Call) -> bool:
        assert self._region_check is not None
        return bool(call.choice.wanted) and self._region_check.wants_region(self._record(call, "forward", 0, {}, {}))

    def review_region(
        self, call: Call, phase: str, found: Mapping[str, torch.Tensor], evaluate: Evaluate | str
    ) -> None:
        assert self._region_check is not None
        self._region_check.inspect_region(self._record(call, phase, 0, {}, {}), call.number, found, evaluate)

    def _record(self, call: Call, phase: str, repeat: int, inputs: dict[str, Any], outputs: dict[str, Any]) -> Record:
        return Record(
            name=call.name(phase, repeat),
            kind=call.callee.kind,
            op=call.callee.op,
            module=call.module,
            phase=phase,
            step=self._step,
            rank=self._rank,
            source="",
            inputs=inputs,
            outputs=outputs,
            _flags=call.flags,
            _detail=call.detail or {},
        )

    def review(self, call: Call, phase: int, repeat: int, inputs: RecordSide, outputs: RecordSide) -> None:
        record = self._record(call, PHASES[phase], repeat, _slots(inputs), _slots(outputs))
        tickets = [*_tickets(inputs), *_tickets(outputs)]
        forward, forward_tickets = call.held if phase and call.held else (None, [])
        if not phase and self._live_check.needs_forward and call.callee.kind == "op":
            call.held = record, tickets
        with torch_internals.unobserved():
            reason = self._live_check.inspect(record, forward)
        if reason is not None:
            self._writer.note("kept", f"kept the tensors of {record.name}: {reason}")
            for ticket in [*forward_tickets, *tickets]:
                self._writer.redeem(ticket, self._writer.blob(ticket.info.numpy()))

    def close(self) -> None:
        for note in self._live_check.end_step():
            self._writer.note(*note)


def _blobs(side: RecordSide) -> Sequence[int]:
    return [blob for _, _, blob, _, _ in side[2]]


def _tickets(side: RecordSide) -> Iterator[_Held]:
    return (blob for blob in _blobs(side) if isinstance(blob, _Held))


def _slots(side: RecordSide) -> dict[str, object]:
    slots, blobs = decode_form(encode_form(side[0])), iter(_blobs(side))
    for slot, value in slots.items():
        if isinstance(value, Layout):
            blob = next(blobs)
            slots[slot] = blob.info if isinstance(blob, _Held) else TensorInfo(value, None, None)
    return slots
