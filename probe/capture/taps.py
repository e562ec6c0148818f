"""Records of the calls inside compiled code: which get taps, and what becomes of the tensors that those report."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Protocol

import torch
from torch import fx, nn

from probe import op_facts, torch_internals
from probe.capture.calls import Arguments, Binding, Call, Callee
from probe.capture.catalog import Catalog
from probe.capture.modules import ModuleCallee
from probe.capture.read_cache import Readings, TensorRead
from probe.capture.recorder import Recorder
from probe.capture.stacks import traced_site
from probe.config.recording import Config
from probe.hooks import taps
from probe.hooks.arguments import Slots, flatten_result, tensors_in
from probe.hooks.graphs import ModuleCall, ModuleFinder, TracedGraph
from probe.hooks.listeners import Args, Kwargs
from probe.hooks.taps import TappedCall
from probe.records import PHASES


class Modules(Protocol):
    """What the step knows of the program's modules."""

    def callee_of(self, module: nn.Module) -> ModuleCallee | None: ...

    def leave_module(self, module: nn.Module, call: Call, result: Any) -> None: ...

    def named_callees(self, outermost: Sequence[nn.Module]) -> list[ModuleCallee]: ...


# ---- which calls get taps ----


def choose_taps(
    traced: TracedGraph, config: Config, catalog: Catalog, modules: Modules, caller: Call
) -> tuple[set[ModuleCall], set[fx.Node]]:
    """Every module. With `list`, only what that names, and the ops in it. `caller` is the call that runs the graph."""
    calls = [mark.call for mark in traced.marks if not mark.is_end]
    ops = [(node, op.op, call) for node, function, call in taps.ops_in(traced) if (op := catalog[function])]
    if config.level == "L0":
        ops = []
    if not config.list:
        return set(calls), {node for node, _, _ in ops if config.level == "L1"}

    parts = [op_facts.respell_operators(part) for part in config.list]
    is_listed = _listed_modules(parts, modules.named_callees([call.module for call in calls]), calls)
    owner = caller.callee.instance() if isinstance(caller.callee, ModuleCallee | _Inside) else None
    is_all_listed = bool(caller.choice.listed)
    is_owner_listed = owner is not None and is_listed(torch_internals.uncompiled(owner))
    tapped = {call for call in calls if is_all_listed or is_listed(call.module)}
    uncounted = [re.sub(r"\.\d+(\..*)?$", ".", part) for part in parts]  # all calls of an op, to count them
    chosen = [
        (node, call)
        for node, op, call in ops
        if (is_all_listed or is_owner_listed if call is None else call in tapped)
        or any(part in f"{op}." for part in uncounted)
    ]
    return tapped | {call for _, call in chosen if call is not None}, {node for node, _ in chosen}


def _listed_modules(
    parts: list[str], callees: list[ModuleCallee], calls: list[ModuleCall]
) -> Callable[[nn.Module], bool]:
    """A graph that lacks a listed module may be run for it all the same, if it is traced from one like it."""
    listed: dict[int, nn.Module] = {}
    for callee in callees:
        names = [f"{callee.stem}.{phase}." for phase in (*PHASES, "parameters_grad")]
        is_named = any(part in name or part.startswith(name) for part in parts for name in names)
        if is_named and (module := callee.instance()) is not None:
            listed |= {id(inner): inner for inner in module.modules()}
    in_graph = {id(call.module) for call in calls}
    elsewhere = {type(module) for key, module in listed.items() if key not in in_graph}
    return lambda module: id(module) in listed or type(module) in elsewhere


# ---- their records ----


class _Inside(Callee):
    """A module or an op that is called in compiled code.

    The compiler reuses memory, and writes to it unseen. So where a tensor lies says nothing of what produced it.
    """

    is_seen_anywhere = True

    def __init__(self, callee: Callee, recorder: Recorder) -> None:
        super().__init__(callee.op, callee.flags)
        self.kind, self.module = callee.kind, callee.module
        self.name_as(callee.stem)
        self.differentiable = callee.differentiable  # type: ignore[method-assign]
        self._callee, self._recorder = callee, recorder

    def instance(self) -> nn.Module | None:
        return self._callee.instance() if isinstance(self._callee, ModuleCallee) else None

    def arguments(self, args: Args, kwargs: Kwargs) -> Arguments:
        slots, binding = self._callee.arguments(args, kwargs)
        return slots, Binding((), binding.detail, self._read, self._read)

    def _read(self, tensor: torch.Tensor, with_values: bool) -> TensorRead:
        layout, summary, blob, _, _ = self._recorder.read(tensor, with_values)
        return layout, summary, blob, None, None


def enter_module(
    recorder: Recorder, modules: Modules, module: nn.Module, args: Args, kwargs: Kwargs, frame: FrameType
) -> Call | None:
    """Begins the record of a module in compiled code, unless it is the compiled one, which has its record already."""
    running = recorder.thread.open_calls[-1].callee
    owner = running.instance() if isinstance(running, ModuleCallee | _Inside) else None
    if owner is not None and torch_internals.uncompiled(owner) is torch_internals.uncompiled(module):
        return None
    callee = modules.callee_of(module)
    call = None if callee is None else recorder.enter(_Inside(callee, recorder), args, kwargs, frame)
    if call is not None and not call.choice.wanted:
        call.number = call.parent  # it gets no record, and what it calls must still lie in the region, which has one
    return call


@dataclass
class _Seen:
    """One tapped call that has begun."""

    call: Call
    module: nn.Module | None
    inputs: dict[int, str]  # slots, by position in the tap
    outputs: dict[int, str] = field(default_factory=dict)


class TapRecords:
    """Listens to the taps in one run of a graph, and in the backward passes through it."""

    def __init__(
        self,
        recorder: Recorder,
        catalog: Catalog,
        modules: Modules,
        calls: Sequence[TappedCall],
        scopes: dict[str, Mapping[str, Any]],
    ) -> None:
        self._recorder, self._catalog, self._modules, self._calls = recorder, catalog, modules, calls
        self._caller = recorder.thread.open_calls[-1]
        self._instances = [c.callee.find(scopes) if isinstance(c.callee, ModuleFinder) else None for c in calls]
        self._seen: dict[int, _Seen] = {}
        self.has_heard = False

    def began(self, number: int, tensors: list[torch.Tensor], autocast: str) -> None:
        recorder, tapped, module = self._recorder, self._calls[number], self._instances[number]
        self.has_heard = True
        with recorder.guard(), torch.no_grad():
            assert self._caller.frame is not None
            (args, kwargs), positions = taps.filled(tapped.arguments, tensors)
            call, frame = None, self._caller.frame
            if module is not None:
                call = enter_module(recorder, self._modules, module, args, kwargs, frame)
            elif not isinstance(tapped.callee, ModuleFinder) and (op := self._catalog[tapped.callee]) is not None:
                call = recorder.enter(_Inside(op, recorder), args, kwargs, frame)
            if call is None or call.arguments is None:
                return
            self._seen[number] = _Seen(call, module, _slots_by_position(call.arguments[0], positions))
            call.versions = None
            if call.site is not None:
                call.site = traced_site(self._caller.site, tuple(tapped.frames))
            if autocast:
                call.add_detail("autocast", autocast)

    def ended(self, number: int, tensors: list[torch.Tensor]) -> None:
        if (seen := self._seen.get(number)) is None:
            return
        with self._recorder.guard():
            result, positions = taps.filled(self._calls[number].result, tensors)
            seen.outputs = _slots_by_position(flatten_result(result), positions)
            if seen.module is None:
                self._recorder.leave(seen.call, result)
            else:
                self._modules.leave_module(seen.module, seen.call, result)

    def differentiated(self, number: int, arrived: dict[int, torch.Tensor], left: dict[int, torch.Tensor]) -> None:
        if (seen := self._seen.get(number)) is None:
            return
        backward = self._recorder.backward

        def readings(gradients: dict[int, torch.Tensor], slots: dict[int, str]) -> Readings:
            return {slot: backward.read_anew(seen.call, gradients[at]) for at, slot in slots.items() if at in gradients}

        with self._recorder.guard():
            record = backward.begin(seen.call, {}, {})
            if record.is_wanted:
                record.inputs, record.outputs = readings(arrived, seen.outputs), readings(left, seen.inputs)
                backward.finish(record)

    def abandon(self) -> None:
        """Ends the records that a failed run has left open."""
        for seen in reversed(self._seen.values()):
            if seen.call.frame is not None:
                self._recorder.abandon(seen.call)


def _slots_by_position(slots: Slots, positions: Mapping[int, int]) -> dict[int, str]:
    return {positions[id(tensor)]: slot for slot, tensor in tensors_in(slots) if id(tensor) in positions}
