"""Makes a record of each collective.

The record reaches the disk before the call, so that a hang or an abort leaves it behind. Its outputs are tickets,
which are redeemed when the program waits for the result.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from probe import torch_internals
from probe.capture.calls import Arguments, Call, Reading, Subject
from probe.capture.catalog import Catalog
from probe.capture.ddp import GradientAveraging
from probe.capture.modules import ModuleNames
from probe.capture.recorder import Recorder
from probe.forms import encode_layout
from probe.hooks.arguments import flatten
from probe.hooks.collectives import waits
from probe.hooks.collectives.call import Collective
from probe.rank_lists import packed
from probe.records import Layout, record_name
from probe.store.schema import NONE
from probe.summary.tensors import densify, kind_of

_NEVER_AWAITED = "the program had not waited for it when the step ended"


class _Subject(Subject):
    is_seen_anywhere = True

    def __init__(self, op: str, arguments: Arguments) -> None:
        super().__init__(op)
        self._arguments: Arguments | None = arguments

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        arguments, self._arguments = self._arguments, None  # the call outlives its tensors
        assert arguments is not None
        return arguments


class CollectiveRecords:
    """For one step. `on_collective` is a `Listener`."""

    def __init__(self, recorder: Recorder, catalog: Catalog, names: ModuleNames) -> None:
        self._recorder, self._catalog, self._names = recorder, catalog, names
        self._averagings: dict[int, GradientAveraging] = {}
        self._awaited: dict[waits.Ending, None] = {}
        recorder.read_in_flight_with(self._read_in_flight)
        recorder.on_close.append(self._close)

    def adopt(self, module: nn.Module) -> None:
        if isinstance(module, nn.parallel.DistributedDataParallel) and id(module) not in self._averagings:
            self._averagings[id(module)] = GradientAveraging(module, self._recorder, self._names, self._write)

    def on_collective(self, collective: Collective) -> waits.Ending | None:
        with self._recorder.guard():
            detail = self._detail(collective)
            if any(averaging.claims(collective, detail) for averaging in self._averagings.values()):
                detail["bucket"] = True
            deliveries: list[Callable[[], None]] = []
            promise = functools.partial(self._promise, deliveries)
            named, changed, result = _as_called(collective)
            call = self._write(collective.op, Arguments(flatten(named.items()), changed, detail, None, promise), result)
            if call is not None:
                self._recorder.send()
                self._recorder.writer.flush()
                return self._await(functools.partial(self._end, collective, call, deliveries))
        return None

    def _close(self) -> None:
        for ending in list(self._awaited):
            waits.give_up(ending)
            ending(_NEVER_AWAITED)
        self._averagings.clear()

    def _write(self, name: str, arguments: Arguments, result: Any) -> Call | None:
        """Returns None unless it made a record."""
        recorder, op = self._recorder, f"Distributed.{name}"
        if not self._catalog.admits(op) or any(call.subject.hides_contents for call in recorder.thread.open_calls):
            return None
        count, resumed = recorder.writer.record_count, recorder.thread.resumed
        if name == "reduce_gradients" or "bucket" in (arguments.detail or ()):
            recorder.thread.resumed = None  # they serve many modules, not the one whose backward pass came last
        with torch.no_grad():
            call = recorder.observe_at_once(_Subject(op, arguments), result)
        recorder.thread.resumed = resumed
        return call if recorder.writer.record_count > count else None

    def _detail(self, collective: Collective) -> dict[str, Any]:
        detail = {
            "group": packed(collective.group),
            "channel": collective.channel,
            "sequence": self._catalog.numbering.of(collective),
            "root": collective.root,
            "peer": collective.peer,
            "tag": collective.tag or None,
            "reduce": collective.reduce,
            "functional": collective.is_functional or None,
        }
        return {key: value for key, value in detail.items() if value is not None}

    def _await(self, action: waits.Ending) -> waits.Ending:
        def ending(problem: str | None) -> None:
            if self._awaited.pop(ending, False) is None and self._recorder.writer.is_open:
                with self._recorder.guard():
                    action(problem)

        self._awaited[ending] = None
        return ending

    def _end(
        self, collective: Collective, call: Call, deliveries: list[Callable[[], None]], problem: str | None
    ) -> None:
        note, name = self._recorder.writer.note, record_name("op", call.subject.stem, call.count, "forward")
        _deliver(deliveries, problem)
        data: dict[str, Any]
        if problem is not None:
            data = {"call": call.number, "raised": problem is not _NEVER_AWAITED}
            note("unfinished collective", f"{name} has no result: {problem}", data)
        elif call.detail and "sequence" not in call.detail:
            data = {"call": call.number, "peer": collective.peer, "sequence": self._catalog.numbering.of(collective)}
            note("sender", f"{name} was open to any rank, and heard from rank {collective.peer}", data)

    def _promise(self, deliveries: list[Callable[[], None]], tensor: torch.Tensor, with_values: bool) -> Reading:
        """A reading whose summary and values are taken only when `deliveries` are made."""
        writer = self._recorder.writer
        tickets = writer.ticket(), writer.ticket() if with_values else NONE

        def deliver() -> None:
            _, summary, blob, _, _ = self._recorder.read(tensor, with_values)
            writer.redeem(tickets[0], summary)
            if with_values:
                writer.redeem(tickets[1], blob)

        deliveries.append(deliver)
        if tensor.layout is not torch.strided or tensor.is_complex():
            return encode_layout(densify(torch.zeros_like(tensor))[1]), *tickets, None, None
        kind = kind_of(tensor)
        return kind.text, *tickets, tensor.untyped_storage(), kind.place(int(tensor.storage_offset()))

    def _read_in_flight(self, tensor: torch.Tensor, layout: Layout, with_values: bool) -> Reading | None:
        """A functional collective's result is passed around before it is there. The op that needs it waits."""
        inner = torch_internals.awaited_tensor(tensor)
        if inner is None:
            return None
        deliveries: list[Callable[[], None]] = []
        ending = self._await(functools.partial(_deliver, deliveries))
        _, summary, blob, storage, place = self._promise(deliveries, inner, with_values)
        if not waits.join(inner.untyped_storage(), ending):
            ending(None if torch_internals.is_settled(inner) else _NEVER_AWAITED)
        return encode_layout(dataclasses.replace(layout, unreadable=None)), summary, blob, storage, place


def _deliver(deliveries: list[Callable[[], None]], problem: str | None) -> None:
    while deliveries:
        deliver = deliveries.pop()
        if problem is None:
            deliver()


def _as_called(collective: Collective) -> tuple[dict[str, Any], set[str], Any]:
    """Its arguments by slot, the slots that it writes to, and what it returns."""
    named, sends, receives = collective.arguments, collective.slot("sends"), collective.slot("receives")
    if not (collective.is_functional and sends and receives):
        return named, {receives} if receives else set(), None
    plain = [value for slot, value in named.items() if slot not in (sends, receives)]
    named_again = {str(position): value for position, value in enumerate([named[sends], *plain])}
    return named_again, {"0"} if sends == receives else set(), named[receives]
