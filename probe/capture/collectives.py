"""Makes a record of each collective.

The record reaches the disk before the call, so that a hang or an abort leaves it behind. Its outputs are tickets,
which are redeemed when the program waits for the result.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from probe import torch_internals
from probe.capture.calls import Arguments, Binding, Call, Callee, Detail
from probe.capture.catalog import Catalog
from probe.capture.modules import ModuleNames
from probe.capture.read_cache import TensorRead
from probe.capture.recorder import Recorder
from probe.forms import encode_layout
from probe.hooks.arguments import flatten
from probe.hooks.collectives import waits
from probe.hooks.collectives.call import Collective, Ending
from probe.hooks.collectives.starts import SequenceNumbers
from probe.hooks.listeners import Listener
from probe.rank_lists import packed
from probe.records import Layout
from probe.store.schema import NONE
from probe.summary.tensors import densify, memory_layout_of

_AVERAGING = "reduce_gradients"
_NEVER_AWAITED = "the program had not waited for it when the step ended"


class _CollectiveCallee(Callee):
    """One call of a collective, whose arguments are known beforehand."""

    is_seen_anywhere = True

    def __init__(self, op: str, arguments: Arguments) -> None:
        super().__init__(op)
        self._arguments: Arguments | None = arguments

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        arguments, self._arguments = self._arguments, None  # the call outlives its tensors
        assert arguments is not None
        return arguments


class CollectiveRecords(Listener):
    """Records the collectives of one step."""

    def __init__(self, recorder: Recorder, catalog: Catalog, names: ModuleNames, numbers: SequenceNumbers) -> None:
        self._recorder, self._catalog, self._names, self._numbers = recorder, catalog, names, numbers
        self._averagings: dict[int, GradientAveraging] = {}
        self._awaited: dict[Ending, None] = {}
        recorder.read_in_flight_with(self._read_in_flight)
        recorder.on_close.append(self._close)

    def adopt(self, module: nn.Module) -> None:
        if isinstance(module, nn.parallel.DistributedDataParallel) and id(module) not in self._averagings:
            self._averagings[id(module)] = GradientAveraging(module, self._recorder, self._names, self._write)

    def collective_began(self, collective: Collective) -> Ending | None:
        with self._recorder.guard():
            detail = self._detail(collective)
            if any(averaging.claims(collective, detail) for averaging in self._averagings.values()):
                detail["bucket"] = True
            deliveries: list[Callable[[], None]] = []
            promise = functools.partial(self._promise, deliveries)
            named, changed, result = _as_called(collective)
            arguments = flatten(named.items()), Binding(changed, Detail(detail), read_output=promise)
            call = self._write(collective.op, arguments, result)
            if call is not None:
                if self._recorder.summariser is not None:
                    self._recorder.summariser.send()  # since the call may hang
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
        if not self._catalog.admits(op) or any(call.callee.hides_contents for call in recorder.thread.open_calls):
            return None
        count, resumed = recorder.writer.record_count, recorder.thread.resumed
        if name == _AVERAGING or "bucket" in (arguments[1].detail or ()):
            recorder.thread.resumed = None  # they serve many modules, not the one whose backward pass came last
        with torch.no_grad():
            call = recorder.observe_at_once(_CollectiveCallee(op, arguments), result)
        recorder.thread.resumed = resumed
        return call if recorder.writer.record_count > count else None

    def _detail(self, collective: Collective) -> dict[str, Any]:
        detail = {
            "group": packed(collective.group),
            "channel": collective.channel,
            "sequence": self._numbers.of(collective),
            "root": collective.root,
            "peer": collective.peer,
            "tag": collective.tag or None,
            "reduce": collective.reduce,
            "functional": collective.is_functional or None,
        }
        return {key: value for key, value in detail.items() if value is not None}

    def _await(self, action: Ending) -> Ending:
        def ending(problem: str | None) -> None:
            if self._awaited.pop(ending, False) is None and self._recorder.writer.is_open:
                with self._recorder.guard():
                    action(problem)

        self._awaited[ending] = None
        return ending

    def _end(
        self, collective: Collective, call: Call, deliveries: list[Callable[[], None]], problem: str | None
    ) -> None:
        note, name = self._recorder.writer.note, call.name("forward")
        _deliver(deliveries, problem)
        data: dict[str, Any]
        if problem is not None:
            data = {"call": call.number, "raised": problem is not _NEVER_AWAITED}
            note("unfinished collective", f"{name} has no result: {problem}", data)
        elif call.detail and "sequence" not in call.detail:
            data = {"call": call.number, "peer": collective.peer, "sequence": self._numbers.of(collective)}
            note("sender", f"{name} was open to any rank, and heard from rank {collective.peer}", data)

    def _promise(self, deliveries: list[Callable[[], None]], tensor: torch.Tensor, with_values: bool) -> TensorRead:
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
        memory = memory_layout_of(tensor)
        return memory.text, *tickets, tensor.untyped_storage(), memory.place(int(tensor.storage_offset()))

    def _read_in_flight(self, tensor: torch.Tensor, layout: Layout, with_values: bool) -> TensorRead | None:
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


class GradientAveraging:
    """Records what DDP does to each gradient, which the flat buckets that it all-reduces do not show.

    It makes one `Distributed.reduce_gradients` for each backward pass that DDP communicates in.
    """

    def __init__(
        self,
        model: nn.parallel.DistributedDataParallel,
        recorder: Recorder,
        names: ModuleNames,
        write: Callable[[str, Arguments, Any], object],
    ) -> None:
        self._model, self._recorder, self._names, self._write = weakref.ref(model), recorder, names, write
        self._before: dict[int, TensorRead] = {}  # by the parameter's id
        self._detail: dict[str, Any] | None = None  # once its first bucket has left
        self._passes: set[int] = set()
        self._choice = recorder.selection.choose(Callee(f"Distributed.{_AVERAGING}"), 0, recorder.selection.outermost)
        parameters = torch_internals.reduced_parameters(model) if self._choice.forward else []
        self._count = len(parameters)
        for parameter in parameters:
            hook = torch.utils.hooks.unserializable_hook(functools.partial(self._accumulated))
            recorder.backward.keep(parameter.register_post_accumulate_grad_hook(hook))

    def claims(self, collective: Collective, detail: dict[str, Any]) -> bool:
        """Whether this is one of its buckets, sent by DDP itself or by a communication hook."""
        model = self._model()
        is_bucket = bool(self._before and model and collective.process_group is model.process_group)
        if not (is_bucket and torch_internals.in_gradient_hooks()):
            return False
        if self._detail is None:
            first = {"group": detail["group"], "sequence": detail["sequence"]}
            self._detail = first | {"channel": f"{collective.channel}/ddp", "reduce": "avg"}
        return True

    @torch_internals.hidden_from_dynamo
    def _accumulated(self, parameter: torch.Tensor) -> None:
        """Runs just before DDP's own hook, when the gradient is what DDP will take."""
        if torch.compiler.is_dynamo_compiling():
            return
        with self._recorder.guard():
            model, backward_pass = self._model(), torch_internals.backward_pass_id()
            if model is None or parameter.grad is None or not model.require_forward_param_sync:  # under no_sync
                return
            layout, summary, blob, _, _ = self._recorder.read(parameter.grad, self._choice.forward_values)
            self._before[id(parameter)] = layout, summary, blob, None, None
            if backward_pass not in self._passes:
                self._passes.add(backward_pass)
                waits.after_backward(self._pass_ended)

    @torch_internals.hidden_from_dynamo
    def _pass_ended(self) -> None:
        with self._recorder.guard():
            if torch_internals.is_nested_backward() and len(self._before) < self._count:
                return
            before, detail, model = self._before, self._detail, self._model()
            self._before, self._detail, self._passes = {}, None, set()
            if detail is None or model is None:
                return
            waits.ddp_has_waited()
            names = self._names.parameter_names()
            after, local, readings = {}, {}, {}
            for index, parameter in enumerate(torch_internals.reduced_parameters(model)):
                if (gradient := parameter.grad) is not None:
                    after[slot := f"grad.{names.get(id(parameter), index)}"] = gradient
                    if id(parameter) in before:  # else this rank did not use it
                        local[slot], readings[id(gradient)] = gradient, before[id(parameter)]
            binding = Binding({"grad"}, Detail(detail), read_input=lambda gradient, _: readings[id(gradient)])
            self._write(_AVERAGING, (flatten(local.items()), binding), after)
