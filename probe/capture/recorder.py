"""Follows the calls of one step, and decides on their records. No error of its own ever reaches the program."""

import collections
import functools
import itertools
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import is_grad_enabled

from probe import torch_internals
from probe.capture import effects, provenance, routes, sides
from probe.capture.attachments import Attachments
from probe.capture.backward import BackwardHooks
from probe.capture.calls import Arguments, Call, Callee, Read
from probe.capture.effects import NamedTensors
from probe.capture.live_checks import HeldTensors, HoldingReader
from probe.capture.margins import attach_margins
from probe.capture.read_cache import CallCount, LayerCaches, ReadCache, TensorRead
from probe.capture.reading import TensorReader
from probe.capture.record_log import RecordLog
from probe.capture.selection import Choice, Selection
from probe.capture.sides import RecordSide
from probe.capture.slicing import Slicer
from probe.capture.stacks import locate
from probe.capture.tokens import TokenSketches
from probe.config.recording import Config
from probe.devices.errors import belongs_to_program
from probe.hooks.arguments import Slots, flatten_result
from probe.hooks.gradients import InputEdges
from probe.hooks.guard import Guard, Notes
from probe.records import Flag, Layout
from probe.store.schema import NONE
from probe.store.writer import StepWriter
from probe.summary.device import DeviceSummariser
from probe.summary.tensors import dtype_name
from probe.torch_internals import (
    any_autocast,
    backward_pass_id,
    is_tracing,
    next_sequence_number,
    no_torch_function,
    transforms_active,
)

_CONTAINER, _OPAQUE = Flag.CONTAINER.value, Flag.OPAQUE.value  # plain ints: an enum's operators are slow


class _ThreadState(threading.local):
    """The calls that one thread is inside."""

    def __init__(self) -> None:
        self.open_calls: list[Call] = []  # containers only
        self.resumed: tuple[int, Call] | None = None  # the call whose backward code runs, and in which pass
        self.hidden_depth = 0  # above 0, calls go unrecorded
        self.region: Call | None = None  # the compiled call that is running, unless it goes unrecorded


class Recorder:
    """Start here: a call begins (`enter`) and ends (`leave`). Its gradients arrive later, in `backward`.

    Each time, `sides` reads the tensors and `RecordLog` logs an event. The writer's thread makes rows of those.
    """

    def __init__(self, config: Config, writer: StepWriter, held_tensors: HeldTensors | None) -> None:
        self.writer = writer
        self.selection = Selection(config)
        self.thread = _ThreadState()
        notes = Notes(writer.note)
        self.note, self.note_error = notes.note, notes.note_error
        self.guard = functools.partial(Guard, self.note_error)
        self.on_close: list[Callable[[], None]] = []
        self.muted = False  # calls are counted, but not recorded
        self.calls = CallCount()
        self.slicer = Slicer(config.slice) if config.slice or config.request_id else None
        self._reader = (HoldingReader if held_tensors else TensorReader)(
            writer, notes, summarise=config.task != "structure", slicer=self.slicer
        )
        self._memories: provenance.Memories = {}
        self._read_side = sides.side_reader(self._reader, self._memories)
        self._log = RecordLog(writer, held_tensors)
        self.attachments = Attachments(writer, self._reader, notes)
        self._tokens = TokenSketches(self.attachments) if config.task == "tokens" else None
        self.backward = BackwardHooks(
            self.selection,
            self._log,
            self._reader,
            # Held values must belong to the one record that keeps or drops them, so their readings are not shared.
            calls=CallCount() if held_tensors else self.calls,
            resume=self._resume,
            note_error=self.note_error,
        )
        self._takes_stacks = config.extra_info
        self._numbers = itertools.count()
        self._counts: dict[str, itertools.count[int]] = collections.defaultdict(itertools.count)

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
        _, _, (reading,), _ = self._read_side([("", tensor)], with_values, {}, NONE, ())
        return reading

    def read_in_flight_with(self, read: Callable[[torch.Tensor, Layout, bool], TensorRead | None]) -> None:
        """`read` is offered each tensor that cannot be read now."""
        self._reader.read_in_flight = read

    def enter(self, callee: Callee, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType) -> Call | None:
        """`frame` stays on the stack until `leave`. Returns None for a call that must go unrecorded."""
        thread, backward_pass = self.thread, backward_pass_id()
        is_hidden = thread.hidden_depth or (backward_pass >= 0 and torch_internals.in_backward_kernel())
        if (is_hidden and not callee.is_seen_anywhere) or not self.writer.is_open or is_tracing():
            return None
        call, open_calls = None, thread.open_calls
        try:  # a guard, without its cost
            with no_torch_function():
                enclosing = open_calls[-1] if open_calls else None
                call = self.new_call(callee, enclosing or self._resumed_in(backward_pass), frame)
                if callee.flags & _CONTAINER:
                    self._open(call, frame, enclosing)
                elif self._takes_stacks and call.choice.wanted:
                    site = call.site = locate(frame, enclosing)
                    if enclosing and enclosing.layer_caches and site.is_torchs_own:  # the op that does a layer's work
                        call.layer_caches = enclosing.layer_caches
                        call.cache = enclosing.layer_caches.op_begins(self.calls.seen)
                if backward_pass >= 0:
                    recomputed = Flag.RECOMPUTED if call.site and call.site.in_recomputation else 0
                    call.flags |= int(Flag.DURING_BACKWARD | recomputed)
                self._before(call, args, kwargs)
        except Exception as error:
            if call is not None and belongs_to_program(error) and backward_pass < 0:
                self._pop(call)  # the program gets the error in place of the call
            self.note_error(error)
        return call

    def leave(self, call: Call, result: Any, error: BaseException | None = None) -> None:
        if call.frame is None:
            return
        call.frame = None
        try:
            with no_torch_function():
                if call.flags & _CONTAINER:
                    self._pop(call)
                if error is not None:
                    effects.mark_failed(call, error)
                    result = ...
                if call.arguments is not None:
                    self._after(call, call.arguments, result)
        except Exception as own_error:
            self.note_error(own_error)
        finally:
            call.arguments = call.inputs = call.edges = call.versions = None

    def add_inputs(self, call: Call, slots: Slots) -> None:
        """Those that become known only after `enter`. They get no gradients."""
        if call.inputs is not None:
            form, rows, readings, tensors = call.inputs
            more = self._read_side(slots, call.choice.forward_values, {}, NONE, ())
            call.inputs = form + more[0], rows + more[1], readings + more[2], tensors + more[3]

    def record_anyway(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """For a call that has just begun, and that the level or `list` would leave out."""
        if call.frame is not None and not call.choice.wanted and not self.muted:
            detail, call.choice = call.detail, call.choice.wanting(self.selection.phases)
            self._before(call, args, kwargs)
            call.detail = detail

    def new_call(self, callee: Callee, outer: Call | None, frame: FrameType | None = None) -> Call:
        count, choice = next(self._counts[callee.counted_as]), self.selection.by_kind.get(callee.kind)
        if choice is None:
            choice = self.selection.choose(callee, count, outer.choice if outer else self.selection.outermost)
        return Call(callee, next(self._numbers), count, outer, choice.wanting(0) if self.muted else choice, frame)

    def _open(self, call: Call, frame: FrameType, enclosing: Call | None) -> None:
        """For a call that has others inside it."""
        if self._takes_stacks:
            call.site = locate(frame, enclosing)
            if call.callee.runs_only_torch():
                call.layer_caches = LayerCaches(self.calls.seen, call.cache)
        self.thread.open_calls.append(call)
        if call.callee.hides_contents:
            self.thread.hidden_depth += 1

    def _before(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        selection, choice = self.selection, call.choice
        is_recorded, needs_gradients = choice.forward, choice.backward
        if selection.has_range:  # it may begin with the backward pass of a call that is not wanted
            is_recorded &= selection.scope.begin(call.name("forward"))
            needs_gradients = not selection.scope.ended
        slots, binding = call.arguments = call.callee.arguments(args, kwargs)
        call.detail = binding.detail
        if (any_autocast() or transforms_active()) and (is_recorded or choice.backward):
            _note_context(call, slots)
        if is_recorded and selection.wants_inputs:
            readable = _read_with(binding.read_input, slots, choice) if binding.read_input else slots
            call.inputs = self._read_side(readable, choice.forward_values, call.cache, NONE, ())
        if self._tokens is not None:
            self._tokens.call_began(call, slots, is_recorded=is_recorded)
        is_container = call.flags & _CONTAINER
        if is_container and is_recorded:
            call.versions = effects.versions_of(slots)
        if needs_gradients and is_grad_enabled():
            if is_container or binding.changed:
                call.edges = InputEdges(call.callee.differentiable(slots), writes=bool(binding.changed))
            else:
                call.edges = next_sequence_number()  # all that `routes` needs from before the call

    def _after(self, call: Call, arguments: Arguments, result: Any) -> None:
        """`result` is `...` if the call did not return."""
        (slots, binding), selection = arguments, self.selection
        outputs: Slots = []
        changed: NamedTensors = []
        if result is not ...:
            outputs = flatten_result(result)
            if call.callee.may_copy_to_host and outputs:
                for card in effects.cards_copied_from(slots, outputs):
                    self._reader.copy_began(card)
            if (binding.changed or call.versions) and (changed := effects.changed_inputs(call)):
                outputs = effects.with_changed(outputs, changed)
        if call.flags & _OPAQUE:
            self._note_opaque(call)

        side = None
        if (not selection.has_range or selection.scope.end(call.name("forward"))) and call.choice.forward:
            side = self._record_forward(call, arguments, outputs, changed)
        else:
            for _, tensor in changed:
                provenance.forget(self._memories, torch_internals.storage_of(tensor))
        if call.edges is not None and (stops := routes.find(call, slots, outputs, side)):
            self.backward.attach(call, stops)

    def _record_forward(
        self, call: Call, arguments: Arguments, outputs: Slots, changed: NamedTensors
    ) -> RecordSide | None:
        """Returns the side of its outputs, if those are wanted."""
        (slots, binding), callee, side = arguments, call.callee, None
        cache = self._cache_after(call) if call.layer_caches or callee.writes_nothing else {}
        if self.selection.wants_outputs:
            readable = _read_with(binding.read_output, outputs, call.choice) if binding.read_output else outputs
            written = effects.positions_among(outputs, changed) if changed and self._is_the_writer(call) else ()
            side = self._read_side(readable, call.choice.forward_values, cache, call.number, written)
        self._log.add(call, 0, 0, call.inputs, side)
        if callee.has_margins and not changed and not call.flags & Flag.TRANSFORMED:
            attach_margins(self.attachments, call, slots, outputs)
        if self._tokens is not None:
            self._tokens.call_ended(call, outputs)
        return side

    def _note_opaque(self, call: Call) -> None:
        """Even if the call is not wanted, since its contents may be."""
        if not self.muted and not (call.detail and call.detail.get("compiled") == "tapped"):
            seen = "only its inputs and outputs are" if call.choice.wanted else "no call inside it is"
            self.note("opaque", f"{call.callee.stem} was compiled or scripted, so {seen} recorded")

    def _cache_after(self, call: Call) -> ReadCache:
        """The readings that hold as the call returns, to which those of its outputs will be added."""
        if call.layer_caches and call.flags & _CONTAINER:
            return call.layer_caches.layer_ends(self.calls.seen)
        cache = call.cache if call.callee.writes_nothing and not torch_internals.dispatch_mode_count() else {}
        if call.layer_caches:
            call.layer_caches.op_ends(self.calls.seen, cache)
        return cache

    def _is_the_writer(self, call: Call) -> bool:
        """A container's changes were made by the calls inside it, unless those went unseen."""
        return not call.flags & _CONTAINER or call.flags & _OPAQUE > 0 or "op" not in self.selection.scope.kinds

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

    def _resumed_in(self, backward_pass: int) -> Call | None:
        resumed = self.thread.resumed
        return resumed[1] if resumed and resumed[0] == backward_pass else None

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
        self._memories.clear()
        self._log.close()
        self._tokens = None  # its tensors are on the device
        try:
            if self.summariser is not None:
                self.summariser.drain(timeout)
        finally:
            self._reader.close()


def _read_with(read: Read, slots: Slots, choice: Choice) -> sides.ReadableSlots:
    return [(slot, value if isinstance(value, str) else read(value, choice.forward_values)) for slot, value in slots]


def _note_context(call: Call, slots: Slots) -> None:
    if transforms_active():
        call.flags |= Flag.TRANSFORMED.value
    for device_type in {value.device.type for _, value in slots if not isinstance(value, str)}:
        if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
            call.add_detail("autocast", dtype_name(torch.get_autocast_dtype(device_type)))
