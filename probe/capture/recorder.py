"""Follows the calls of one step, and decides on their records. No error of its own ever reaches the program."""

import collections
import functools
import itertools
import sys
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from types import FrameType
from typing import Any

import torch

from probe import redaction, torch_internals
from probe.capture.attachments import Attachments
from probe.capture.backward import BackwardHooks
from probe.capture.calls import Call, Callee, Running
from probe.capture.live_checks import HeldTensors, HoldingReader
from probe.capture.margins import attach_margins
from probe.capture.read_cache import GradientCache, LayerCaches, ReadCache, TensorRead
from probe.capture.reading import TensorReader
from probe.capture.selection import BACKWARD, FORWARD, Choice, Selection
from probe.capture.slicing import Slicer
from probe.capture.stacks import locate
from probe.capture.tables import TableBuilder
from probe.capture.tokens import TokenSketches
from probe.config.recording import Config
from probe.devices.errors import belongs_to_program
from probe.hooks.arguments import Slots, flatten_result, tensors_in
from probe.hooks.gradients import InputEdges
from probe.hooks.guard import Guard, Notes
from probe.records import Flag, Layout
from probe.store.schema import NONE
from probe.store.writer import StepWriter
from probe.summary.device import DeviceSummariser
from probe.torch_internals import backward_pass_id, no_torch_function

NamedTensors = Sequence[tuple[str, torch.Tensor]]

_CONTAINER, _OPAQUE = Flag.CONTAINER.value, Flag.OPAQUE.value  # plain ints: an enum's operators are slow


class _ThreadState(threading.local):
    """The calls that one thread is inside."""

    def __init__(self) -> None:
        self.open_calls: list[Call] = []  # containers only
        self.resumed: tuple[int, Call] | None = None  # the call whose backward code runs, and in which pass
        self.hidden_depth = 0  # above 0, calls go unrecorded
        self.region: Call | None = None  # the compiled call that is running, unless it goes unrecorded


class Recorder:
    """Start here: a call begins (`enter`) and ends (`leave`). Its gradients arrive later, in `backward`."""

    def __init__(self, config: Config, writer: StepWriter, held_tensors: HeldTensors | None) -> None:
        self.writer = writer
        self.selection = Selection(config)
        self.thread = _ThreadState()
        notes = Notes(writer.note)
        self.note, self.note_error = notes.note, notes.note_error
        self.guard = functools.partial(Guard, self.note_error)
        self.on_close: list[Callable[[], None]] = []
        self.muted = False  # calls are counted, but not recorded
        self.calls_seen = 0  # by the function mode, listed or not
        self.sees_every_call = False  # whether that mode is on
        self._held_tensors = held_tensors
        self.slicer = Slicer(config.slice) if config.slice or config.request_id else None
        self._reader = (HoldingReader if held_tensors else TensorReader)(
            writer, notes, summarise=config.task != "structure", slicer=self.slicer
        )
        self._tables = TableBuilder(config, writer, self._reader, held_tensors)
        self.attachments = Attachments(writer, self._reader, notes)
        self._tokens = TokenSketches(self.attachments) if config.task == "tokens" else None
        gradients = GradientCache(self._reader.fastest(for_gradients=True))
        self.backward = BackwardHooks(
            self.selection,
            self._tables,
            gradients,
            cache_token=self._cache_token,
            resume=self._resume,
            note_error=self.note_error,
        )
        self._takes_stacks = config.extra_info
        self._numbers = itertools.count()
        self._counts: dict[tuple[str, str], itertools.count[int]] = collections.defaultdict(itertools.count)

    # ---- forward ----

    def observe(
        self, callee: Callee, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Run a call and record it."""
        call = self.enter(callee, args, kwargs, sys._getframe(1))
        if call is None:
            return function(*args, **kwargs)
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            self.leave(call, None, error)
            raise
        self.leave(call, result)
        return result

    def run_unrecorded(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.thread.hidden_depth += 1
        try:
            return function(*args, **kwargs)
        finally:
            self.thread.hidden_depth -= 1

    def observe_at_once(self, callee: Callee, result: Any) -> Call | None:
        """Record a call that runs at another time."""
        call = self.enter(callee, (), {}, sys._getframe())
        if call is not None:
            self.leave(call, result)
        return call

    def read(self, tensor: torch.Tensor, with_values: bool) -> TensorRead:
        return self._reader.read(tensor, with_values, {})

    def read_in_flight_with(self, read: Callable[[torch.Tensor, Layout, bool], TensorRead | None]) -> None:
        """`read` is offered each tensor that cannot be read now."""
        self._reader.read_in_flight = read

    def enter(self, callee: Callee, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType) -> Call | None:
        """`frame` stays on the stack until `leave`. Returns None for a call that must go unrecorded."""
        thread, backward_pass = self.thread, backward_pass_id()
        is_hidden = thread.hidden_depth or (backward_pass >= 0 and torch_internals.in_backward_kernel())
        if (is_hidden and not callee.is_seen_anywhere) or not self.writer.is_open or torch_internals.is_tracing():
            return None
        call, open_calls = None, thread.open_calls
        try:  # a guard, without its cost
            with no_torch_function():
                enclosing = outer = open_calls[-1] if open_calls else None
                if outer is None and thread.resumed and thread.resumed[0] == backward_pass:
                    outer = thread.resumed[1]
                call = self.new_call(callee, outer, outer.choice if outer else self.selection.outermost)
                call.running = running = Running(frame, {})
                if self._takes_stacks and (call.choice.wanted or call.flags & _CONTAINER):
                    self._place(call, running, enclosing)
                if backward_pass >= 0:
                    recomputed = Flag.RECOMPUTED if call.site and call.site.in_recomputation else 0
                    call.flags |= int(Flag.DURING_BACKWARD | recomputed)
                if call.flags & _CONTAINER:
                    open_calls.append(call)
                    if callee.hides_contents:
                        thread.hidden_depth += 1
                self._before(call, running, args, kwargs)
        except Exception as error:
            if call is not None and belongs_to_program(error) and backward_pass < 0:
                self._pop(call)  # the program gets the error in place of the call
            self.note_error(error)
        return call

    def leave(self, call: Call, result: Any, error: BaseException | None = None) -> None:
        running, call.running = call.running, None
        if running is None:
            return
        try:
            with no_torch_function():
                if call.flags & _CONTAINER:
                    self._pop(call)
                if error is not None:
                    _mark_failed(call, error)
                self._after(call, running, flatten_result(result) if error is None and result is not ... else None)
        except Exception as own_error:
            self.note_error(own_error)

    def add_inputs(self, call: Call, slots: Slots) -> None:
        """Those that become known only after `enter`. They get no gradients."""
        if (running := call.running) is not None and running.inputs is not None:
            more = self._tables.read_inputs(call, slots, {}, None) or ((), ())
            running.inputs = running.inputs[0] + more[0], [*running.inputs[1], *more[1]]

    def record_anyway(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """For a call that has just begun, and that the level or `list` would leave out."""
        if call.running is not None and not call.choice.wanted and not self.muted:
            detail, call.choice = call.detail, call.choice._replace(wanted=self.selection.phases)
            self._before(call, call.running, args, kwargs)
            call.detail = detail

    def new_call(self, callee: Callee, outer: Call | None, outer_choice: Choice) -> Call:
        kind, stem, module = callee.kind, callee.stem, callee.module
        count = next(self._counts[kind, stem])
        choice = self.selection.choose(kind, stem, count, outer_choice, callee.hides_contents or kind == "saved")
        if self.muted:
            choice = choice._replace(wanted=0)
        if module is None:
            module = outer.module if outer else ""
        return Call(callee, next(self._numbers), count, outer.number if outer else NONE, module, callee.flags, choice)

    def _place(self, call: Call, running: Running, enclosing: Call | None) -> None:
        """Finds where a call comes from, and with that, whose readings it may share."""
        outer = enclosing and enclosing.running
        call.site = locate(running.frame, outer.frame, enclosing.site) if enclosing and outer else locate(running.frame)
        if call.flags & _CONTAINER:
            running.layer_caches = (
                LayerCaches(self.calls_seen, running.cache) if call.callee.runs_only_torch() else None
            )
        elif outer and outer.layer_caches and call.site.is_torchs_own:
            running.layer_caches, running.cache = outer.layer_caches, outer.layer_caches.op_begins(self.calls_seen)

    def _before(self, call: Call, running: Running, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        selection, wanted = self.selection, call.choice.wanted
        if selection.has_range and not selection.scope.begin(call.name("forward")):
            wanted &= ~FORWARD
        arguments = running.arguments = call.callee.arguments(args, kwargs)
        slots, call.detail = arguments.slots, arguments.detail
        if wanted and (torch_internals.any_autocast() or torch_internals.transforms_active()):
            _note_context(call, slots)
        if wanted & FORWARD:
            running.inputs = self._tables.read_inputs(call, slots, running.cache, arguments.read_input)
            if call.flags & _CONTAINER:  # no list says what these change
                running.versions = [(slot, t, torch_internals.version(t)) for slot, t in tensors_in(slots)]
        if self._tokens is not None:
            self._tokens.call_began(call, slots, is_recorded=bool(wanted & FORWARD))
        if (wanted & BACKWARD or selection.has_range) and torch.is_grad_enabled() and not selection.scope.ended:
            running.edges = InputEdges(call.callee.differentiable(slots), bool(arguments.changed))

    def _after(self, call: Call, running: Running, result: Slots | None) -> None:
        """`result` is None if the call did not return."""
        if running.arguments is None:
            return
        # Even if the call is not wanted, since its contents may be.
        if call.flags & _OPAQUE and not self.muted and (call.detail or {}).get("compiled") != "tapped":
            seen = "only its inputs and outputs are" if call.choice.wanted else "no call inside it is"
            self.note("opaque", f"{call.callee.stem} was compiled or scripted, so {seen} recorded")
        if call.callee.may_copy_to_host and result:
            for card in _cards_copied_from(running.arguments.slots, result):
                self._reader.copy_began(card)
        in_range = not self.selection.has_range or self.selection.scope.end(call.name("forward"))
        may_have_changed = result is not None and (running.arguments.changed or running.versions)
        outputs, changed = result or [], _changed_inputs(running) if may_have_changed else ()
        if changed:
            returned_ids = {id(value) for _, value in outputs}
            outputs += [(f"mutated.{slot}", tensor) for slot, tensor in changed if id(tensor) not in returned_ids]
        if call.choice.wanted & FORWARD and in_range:
            written = self._written_by(call, changed) if changed else ()
            self._tables.write_forward(call, running, outputs, self._cache_after(call, running), written)
            if call.callee.has_margins and not changed and not call.flags & Flag.TRANSFORMED:
                attach_margins(self.attachments, call, running.arguments.slots, outputs)
            if self._tokens is not None:
                self._tokens.call_ended(call, outputs)
        else:
            for _, tensor in changed:
                self._tables.changed_off_the_record(tensor)
        if running.edges is not None:
            call_ports = running.edges.find_ports(outputs, by_position=not call.flags & _CONTAINER)
            if call_ports.arriving:
                self.backward.attach(call, call_ports, running.edges.order, outputs)

    def _cache_after(self, call: Call, running: Running) -> ReadCache:
        """The readings that hold as the call returns, to which those of its outputs will be added."""
        if running.layer_caches and call.flags & _CONTAINER:
            return running.layer_caches.layer_ends(self.calls_seen)
        cache = running.cache if call.callee.writes_nothing and not torch_internals.dispatch_mode_count() else {}
        if running.layer_caches:
            running.layer_caches.op_ends(self.calls_seen, cache)
        return cache

    def _written_by(self, call: Call, changed: NamedTensors) -> Collection[int]:
        """A container's changes were made by the calls inside it, unless those went unseen."""
        is_writer = not call.flags & _CONTAINER or call.flags & _OPAQUE or "op" not in self.selection.scope.kinds
        return {id(tensor) for _, tensor in changed} if is_writer else ()

    def _pop(self, call: Call) -> None:
        open_calls = self.thread.open_calls
        if call in open_calls:
            while open_calls[-1] is not call:  # an exception skipped the hook that ends an optimizer's step
                self.abandon(open_calls[-1])
            open_calls.pop()
            if call.callee.hides_contents:
                self.thread.hidden_depth -= 1

    def abandon(self, call: Call) -> None:
        """Record a call whose end will not be seen."""
        call.flags |= Flag.UNFINISHED.value
        self.leave(call, ...)

    # ---- backward ----

    def _cache_token(self) -> object:
        """Changes with the backward pass and with each call of the program's. None if readings cannot be shared:
        calls go unseen, or values are held, which must belong to the one record that keeps or drops them."""
        if self.sees_every_call and self._held_tensors is None:
            return backward_pass_id(), self.calls_seen, threading.get_ident()
        return None

    def _resume(self, call: Call) -> None:
        """Calls made from now on in this backward pass, outside any module, belong to `call`."""
        self.thread.resumed = (backward_pass_id(), call)

    # ---- the end of the step ----

    @property
    def summariser(self) -> DeviceSummariser | None:
        """It has the summaries that are still on a device."""
        return self._reader.summariser

    def close(self, timeout: float | None = None) -> None:
        while self.thread.open_calls:
            call = self.thread.open_calls[-1]
            self.abandon(call)
            self._pop(call)
        self.backward.close()
        while self.on_close:
            self.on_close.pop()()
        if self.writer.record_count and torch_internals.has_compiled_autograd():
            self.note("opaque", "the program uses compiled autograd, whose backward passes have no records")
        self._tables.close()
        self._tokens = None  # its tensors are on the device
        try:
            if self.summariser is not None:
                self.summariser.drain(timeout)
        finally:
            self._reader.close()


def _changed_inputs(running: Running) -> list[tuple[str, torch.Tensor]]:
    assert running.arguments is not None
    slots, changed = running.arguments.slots, running.arguments.changed
    if changed:
        return [(slot, tensor) for slot, tensor in tensors_in(slots) if slot.partition(".")[0] in changed]
    return [(slot, tensor) for slot, tensor, version in running.versions if torch_internals.version(tensor) != version]


def _cards_copied_from(inputs: Slots, outputs: Slots) -> set[torch.device]:
    """For a cast or a copy: those from which it may still be writing to the host's memory."""
    if not any(value == "true" for _, value in inputs if isinstance(value, str)):  # no `non_blocking`
        return set()
    tensors = [tensor for _, tensor in tensors_in([*inputs, *outputs])]
    cards = {tensor.device for tensor in tensors if not (tensor.is_cpu or tensor.is_meta)}
    is_upload = all(not tensor.is_cpu for _, tensor in tensors_in(outputs)) and bool(tensors_in(outputs))
    return cards if any(tensor.is_cpu for tensor in tensors) and not is_upload else set()


def _add_detail(call: Call, extra: Mapping[str, Any]) -> None:
    call.detail = {**(call.detail or {}), **extra}


def _note_context(call: Call, slots: Slots) -> None:
    if torch_internals.transforms_active():
        call.flags |= Flag.TRANSFORMED.value
    for device_type in {tensor.device.type for _, tensor in tensors_in(slots)}:
        if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
            _add_detail(call, {"autocast": str(torch.get_autocast_dtype(device_type)).removeprefix("torch.")})


def _mark_failed(call: Call, error: BaseException) -> None:
    if torch_internals.ends_recomputation(error):
        call.flags |= Flag.UNFINISHED.value
    else:
        call.flags |= Flag.RAISED.value
        _add_detail(call, {"error": f"{type(error).__name__}: {redaction.text(str(error)[:2000]):.500}"})
