"""The record of a compiled call: its inputs and outputs, and the weights of the modules inside it."""

import functools
from collections.abc import Iterable
from types import FrameType
from typing import Any, Protocol

from torch import nn

from probe import torch_internals
from probe.capture import taps
from probe.capture.calls import Boundary, Call
from probe.capture.modules import ModuleCallee
from probe.capture.recorder import Recorder
from probe.config.recording import Config
from probe.hooks import compiled, reachable
from probe.hooks.arguments import tensors_in
from probe.hooks.listeners import Args, Kwargs, TakeResult
from probe.hooks.patches import Function
from probe.records import Flag


class Modules(taps.Modules, Protocol):
    """What the step knows of the program's modules."""

    def innermost_module(self) -> nn.Module | None: ...

    def known_callee(self, module: nn.Module) -> ModuleCallee | None: ...

    def enter_module(self, module: nn.Module, args: Args, kwargs: Kwargs, frame: FrameType) -> Call | None: ...


class CompiledRegions:
    """Those of one step."""

    def __init__(self, config: Config, recorder: Recorder, modules: Modules) -> None:
        self._config, self._recorder, self._modules = config, recorder, modules

    def begin(self, function: Function, args: Args, kwargs: Kwargs, frame: FrameType) -> TakeResult:
        recorder, module, own_call = self._recorder, None, None
        call: Call | None
        running = self._modules.innermost_module()
        with recorder.guard():
            module = compiled.module_behind(function)
        if running is not None and (running is module or torch_internals.compiled_module_inside(running) is not None):
            module, call = running, recorder.thread.open_calls[-1]
        elif module is not None:
            call = own_call = self._modules.enter_module(module, args, kwargs, frame)
        else:
            name = getattr(function, "__name__", type(function).__name__)
            call = own_call = recorder.enter(Boundary(f"Compiled.{name}"), args, kwargs, frame)
        if call is not None:
            call.flags |= Flag.OPAQUE.value
            call.add_detail("compiled", "tapped" if self._config.inside_compiled else "whole")
            with recorder.guard():
                self._add_weights(call, self._modules_of(function, args, kwargs) if module is None else [module])
                if self._config.inside_compiled:  # what the taps see is held against its results
                    recorder.record_anyway(call, args, kwargs)
        recorder.thread.region = call
        recorder.thread.hidden_depth += 1
        return functools.partial(self._end, module, own_call)

    def _end(self, module: nn.Module | None, call: Call | None, result: Any) -> None:
        recorder = self._recorder
        recorder.thread.region = None
        recorder.thread.hidden_depth -= 1
        if call is None:
            return
        if result is ...:
            recorder.abandon(call)
        elif module is None:
            recorder.leave(call, result)
        else:
            self._modules.leave_module(module, call, result)

    def _modules_of(self, function: Function, args: Args, kwargs: Kwargs) -> list[nn.Module]:
        if self._config.inside_compiled:
            return []  # each gets its name when it is called, as in an eager run
        modules = reachable.modules_used_by(function, args, kwargs)
        self._modules.named_callees(modules)  # so that their gradients are watched
        return modules

    def _add_weights(self, call: Call, modules: Iterable[nn.Module]) -> None:
        """No call inside will record them. A module's have their names in it, and a function's their whole paths."""
        if call.arguments is None:
            return
        given, _ = call.arguments
        known, slots = {id(tensor) for _, tensor in tensors_in(given)}, dict(given)
        for module in modules:
            callee = None if call.callee.kind == "module" else self._modules.known_callee(module)
            for path, weight in module.named_parameters(prefix=(callee and callee.module) or ""):
                name = torch_internals.without_compile_wrappers(path)
                if id(weight) not in known and name not in slots and not nn.parameter.is_lazy(weight):
                    slots[name] = weight
        self._recorder.add_inputs(call, list(slots.items())[len(given) :])
