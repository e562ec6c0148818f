"""One step's view of the program: what each call is a call of, and under what name it is recorded."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Sequence
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from probe import torch_internals
from probe.capture import triton_kernels
from probe.capture.calls import Boundary, Call, Callee
from probe.capture.catalog import Catalog
from probe.capture.collectives import CollectiveRecords
from probe.capture.final_gradients import FinalGradients
from probe.capture.graphs import RegionGraphs
from probe.capture.live_checks import HeldTensors
from probe.capture.modules import ModuleCallee, ModuleNames
from probe.capture.ops import HOOKModule
from probe.capture.optimizers import OptimizerSteps
from probe.capture.recorder import Recorder
from probe.capture.regions import CompiledRegions
from probe.capture.tensor_gradients import ParameterWatch
from probe.config.recording import Config
from probe.hooks import ops
from probe.hooks.collectives.starts import SequenceNumbers
from probe.hooks.install import listen, stop_listening
from probe.hooks.listeners import Args, Interceptor, Kwargs, TakeResult
from probe.hooks.modules import watch_direct_calls
from probe.hooks.patches import Function
from probe.records import Flag
from probe.store.writer import StepWriter

_AS_IT_IS = contextlib.nullcontext()


class StepCapture(Interceptor):
    """Takes each call that the hooks notice, finds its callee, and hands it to the recorder."""

    def __init__(
        self,
        config: Config,
        catalog: Catalog,
        numbers: SequenceNumbers,
        writer: StepWriter,
        held_tensors: HeldTensors | None,
    ) -> None:
        self.config, self._catalog = config, catalog
        self.recorder = Recorder(config, writer, held_tensors)
        self._calls = self.recorder.calls
        self.sees_ops = "op" in self.recorder.selection.scope.kinds
        self.forces_eager, self.user_functions = config.force_eager, catalog.user_functions
        self.renamed: dict[int, str] = {}  # by module_dump
        self.final_gradients = FinalGradients(self.recorder)
        self._names = ModuleNames()
        self._functions: dict[tuple[str, int], HOOKModule] = {}  # that the function mode cannot see, by name and id
        self._optimizer_steps = OptimizerSteps(self.recorder, catalog, self._names)
        self._collectives = CollectiveRecords(self.recorder, catalog, self._names, numbers) if self.sees_ops else None
        self._watches_parameters = "parameter_grad" in self.recorder.selection.scope.kinds and config.includes(
            "backward", "forward"
        )
        self._regions = CompiledRegions(config, self.recorder, self)
        checks = held_tensors if held_tensors is not None and held_tensors.checks_regions else None
        if config.inside_compiled or checks is not None:
            self.graph_watcher = RegionGraphs(config, catalog, self.recorder, self, checks)
        self._token_range: Sequence[int] | None = None
        self._model_calls = itertools.count()
        self._roots: set[int] = set()
        self._last_token: int | None = None  # the model's id, while it makes the last call of token_range

    def start(self, models: Sequence[tuple[str, nn.Module]], token_range: Sequence[int] | None) -> None:
        """Begin to intercept calls. `models` are pairs of a path prefix and a module."""
        self._token_range, self._model_calls = token_range, itertools.count()
        self.recorder.muted = token_range is not None
        self._roots = {id(torch_internals.uncompiled(model)) for _, model in models}
        with self.recorder.guard():
            listen(self)
            self._calls.is_whole = self.sees_ops
            if self._collectives is not None:
                listen(self._collectives)
        with self.recorder.guard():
            for module_class in {type(module) for module in self._known_modules()}:
                watch_direct_calls(module_class)
            for prefix, model in models:
                self._adopt(model, prefix, given=True)

    def stop(self) -> None:
        """Safe to repeat."""
        self._calls.is_whole = False
        stop_listening(self)
        if self._collectives is not None:
            stop_listening(self._collectives)

    # ---- ops and functions ----

    def call_op(self, function: Function, args: Args, kwargs: Kwargs, types: Sequence[type]) -> Any:
        self._calls.seen += 1
        try:
            op = self._catalog[function]
        except Exception as error:
            self.recorder.note_error(error)
            op = None
        if op is None:
            return function(*args, **kwargs)
        if op.is_composite and set(types) <= {torch.Tensor}:
            function = functools.partial(ops.run_inside, function)
        return self.recorder.observe(op, function, args, kwargs)

    def call_user_function(self, op: str, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """The ops that it calls are recorded as well."""
        return self.recorder.observe(self._function(op, function, is_container=True), function, args, kwargs)

    def call_autograd_function(self, op: str, function: Function, args: Args, kwargs: Kwargs) -> Any:
        if not self._catalog.admits(op):
            return function(*args, **kwargs)
        return self.recorder.observe(Callee(op, Flag.CONTAINER), function, args, kwargs)

    def call_rebound_op(self, op: str, original: Function, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """One record, with the op's name and slots."""
        if not self._catalog.admits(op):
            return function(*args, **kwargs)
        run = functools.partial(self.recorder.run_unrecorded, function)
        return self.recorder.observe(self._function(op, original, is_container=False), run, args, kwargs)

    def call_kernel(self, source: FunctionType, function: Function, args: Args, kwargs: Kwargs) -> Any:
        self._calls.seen += 1
        kernel = None
        with self.recorder.guard():
            kernel = triton_kernels.kernel_of(source)
        if kernel is None or not self._catalog.admits(kernel.op):
            return self.recorder.run_unrecorded(function, *args, **kwargs)
        return triton_kernels.launch(self.recorder, kernel, function, args, kwargs)

    def update_began(self, optimizer: Optimizer, frame: FrameType) -> None:
        with self.recorder.guard():
            self.final_gradients.taken_by(optimizer)
        if self.sees_ops:
            self._optimizer_steps.enter(optimizer, frame)

    def update_ended(self, optimizer: Optimizer, frame: FrameType) -> None:
        self._optimizer_steps.leave(optimizer, frame)

    def _function(self, op: str, function: Function, *, is_container: bool) -> HOOKModule:
        if (op, id(function)) not in self._functions:
            self._functions[op, id(function)] = HOOKModule(op, function, is_container=is_container)
        return self._functions[op, id(function)]

    # ---- compiled and scripted code ----

    def call_script(self, script: Any, function: Function, args: Args, kwargs: Kwargs) -> Any:
        if isinstance(script, torch.ScriptMethod):
            if isinstance(self.innermost_module(), torch.jit.ScriptModule):
                return function(*args, **kwargs)
            for module in self._known_modules():
                if script.name == "forward" and torch_internals.owns_script_method(module, script):
                    return self.call_module(module, lambda _, /, *a, **k: function(*a, **k), args, kwargs)
        return self.recorder.observe(Boundary(f"Script.{script.name}"), function, args, kwargs)

    def compiled_call_began(self, function: Function, args: Args, kwargs: Kwargs, frame: FrameType) -> TakeResult:
        return self._regions.begin(function, args, kwargs, frame)

    def graph_replayed(self) -> None:
        if self.recorder.muted:
            return
        if self.recorder.thread.open_calls or torch_internals.backward_pass_id() >= 0:
            self.recorder.note("opaque", "a captured graph was replayed inside a call, and its ops have no records")
        else:
            self.recorder.note("unseen", "a captured graph was replayed, and nothing that it computed has a record")

    # ---- modules ----

    def call_module(self, module: nn.Module, function: Function, args: Args, kwargs: Kwargs) -> Any:
        may_lack_mode = self.sees_ops and not self.recorder.thread.open_calls  # this may be a new thread
        with ops.switched_on() if may_lack_mode else _AS_IT_IS:
            call = self.enter_module(module, args, kwargs, sys._getframe(1))
            if call is None:
                return function(module, *args, **kwargs)
            try:
                result = function(module, *args, **kwargs)
            except BaseException as error:
                self.leave_module(module, call, None, error)
                raise
            self.leave_module(module, call, result)
            return result

    def enter_module(self, module: nn.Module, args: Args, kwargs: Kwargs, frame: FrameType) -> Call | None:
        callee = None if self.recorder.thread.hidden_depth else self.callee_of(module)
        return self.recorder.enter(callee, args, kwargs, frame) if callee else None

    def callee_of(self, module: nn.Module) -> ModuleCallee | None:
        """For a call that is about to begin."""
        callee = self._names.get(module)
        if callee is None or self.renamed or self._token_range is not None or self.config.force_eager:
            with self.recorder.guard():
                callee = self._prepare(module, callee)
        return callee

    def known_callee(self, module: nn.Module) -> ModuleCallee | None:
        return self._names.get(module)

    def named_callees(self, modules: Sequence[nn.Module]) -> list[ModuleCallee]:
        """All that are known, once these modules have been named as if they were called in this order."""
        if not any(call.callee.kind == "module" for call in self.recorder.thread.open_calls):
            for module in modules:
                if self._names.get(module) is None:
                    self._adopt(module, "", given=False)
        return self._names.callees()

    def leave_module(self, module: nn.Module, call: Call, result: Any, error: BaseException | None = None) -> None:
        self.recorder.leave(call, result, error)
        callee = self._names.get(module)
        if callee is not None and callee.gradients is not None:
            with self.recorder.guard():
                callee.gradients.last_call = call
                callee.gradients.refresh(module)
        if self._last_token == id(module):
            self.recorder.muted, self._last_token = True, None

    def _known_modules(self) -> list[nn.Module]:
        return [module for callee in self._names.callees() if (module := callee.instance()) is not None]

    def is_running(self, module: nn.Module) -> bool:
        return self.innermost_module() is module

    def innermost_module(self) -> nn.Module | None:
        calls = self.recorder.thread.open_calls
        callee = calls[-1].callee if calls else None
        return callee.instance() if isinstance(callee, ModuleCallee) else None

    def _prepare(self, module: nn.Module, callee: ModuleCallee | None) -> ModuleCallee | None:
        if self.config.force_eager and torch_internals.compiled_module_inside(module) is not None:
            return None  # the module inside is about to be called
        calls = self.recorder.thread.open_calls
        is_nested = any(call.callee.kind == "module" for call in calls)
        in_backward = torch_internals.backward_pass_id() >= 0
        if callee is None and (is_nested or in_backward) and not self._names.behind_wrapper(module):
            # It was made on the fly, or is held in a plain list.
            callee = ModuleCallee(module, calls[-1].module if calls else "")
        elif callee is None:
            self._adopt(module, "", given=False)
            callee = self._names.get(module)
        is_model = id(torch_internals.uncompiled(module)) in self._roots if self._roots else True
        if self._token_range is not None and is_model and not is_nested and not in_backward:
            number, (first, last) = next(self._model_calls), self._token_range
            self.recorder.muted = not first <= number <= last
            self._last_token = id(module) if number == last else None
        if callee is not None and id(module) in self.renamed:
            return ModuleCallee(module, callee.module or "", name=self.renamed[id(module)])
        return callee

    def _adopt(self, root: nn.Module, prefix: str, *, given: bool) -> None:
        for module, callee in self._names.adopt(root, prefix, given=given):
            watch_direct_calls(type(module))
            if self._collectives is not None:
                self._collectives.adopt(module)
            if self._watches_parameters and any(p is not None for p in torch_internals.own_parameters(module).values()):
                callee.gradients = callee.gradients or ParameterWatch(self.recorder, callee, self.final_gradients)
                callee.gradients.owner = callee
                callee.gradients.refresh(module)
