"""One step's view of the program: which modules it calls, and under what names they are recorded."""

import itertools
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from torch import nn

from probe import torch_internals
from probe.capture.calls import Call
from probe.capture.catalog import Catalog
from probe.capture.collectives import CollectiveRecords
from probe.capture.live_checks import Keeper
from probe.capture.modules import ModuleNames, ModuleSubject
from probe.capture.optimizers import OptimizerSteps
from probe.capture.recorder import Recorder
from probe.capture.tensor_gradients import ParameterWatch
from probe.config.recording import Config
from probe.store.writer import StepWriter


class StepCapture:
    def __init__(self, config: Config, catalog: Catalog, writer: StepWriter, keeper: Keeper | None) -> None:
        self.config, self.catalog = config, catalog
        self.recorder = Recorder(config, writer, keeper)
        self.records_ops = "op" in self.recorder.selection.scope.kinds
        self.on_new_class: Callable[[type], None] = lambda _: None
        self.renamed: dict[int, str] = {}  # by module_dump
        self._names = ModuleNames()
        self.optimizer_steps = OptimizerSteps(self.recorder, catalog, self._names) if self.records_ops else None
        self.collectives = CollectiveRecords(self.recorder, catalog, self._names) if self.records_ops else None
        self._watches_parameters = "parameter_grad" in self.recorder.selection.scope.kinds and config.includes(
            "backward", "forward"
        )
        self._token_range: Sequence[int] | None = None
        self._model_calls = itertools.count()
        self._roots: set[int] = set()
        self._last_token: int | None = None  # the model's id, while it makes the last call of token_range

    def begin(self, models: Sequence[tuple[str, nn.Module]], token_range: Sequence[int] | None) -> None:
        """For each `start`. `models` are pairs of a path prefix and a module."""
        self._token_range, self._model_calls = token_range, itertools.count()
        self.recorder.muted = token_range is not None
        self._roots = {id(torch_internals.uncompiled(model)) for _, model in models}
        with self.recorder.guard():
            for module_class in {type(module) for module in self.known_modules()}:
                self.on_new_class(module_class)
            for prefix, model in models:
                self._adopt(model, prefix, given=True)

    def call_module(
        self, module: nn.Module, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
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

    def enter_module(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType
    ) -> Call | None:
        recorder = self.recorder
        if recorder.thread.blindness:
            return None
        subject = self._names.get(module)
        if subject is None or self.renamed or self._token_range is not None or self.config.force_eager:
            with recorder.guard():
                subject = self._prepare(module, subject)
        return recorder.enter(subject, args, kwargs, frame) if subject else None

    def leave_module(self, module: nn.Module, call: Call, result: Any, error: BaseException | None = None) -> None:
        self.recorder.leave(call, result, error)
        subject = self._names.get(module)
        if subject is not None and subject.gradients is not None:
            with self.recorder.guard():
                subject.gradients.last_call = call
                subject.gradients.refresh(module)
        if self._last_token == id(module):
            self.recorder.muted, self._last_token = True, None

    def known_modules(self) -> list[nn.Module]:
        return [module for subject in self._names.subjects() if (module := subject.instance()) is not None]

    def is_running(self, module: nn.Module) -> bool:
        """Whether the innermost open call is this module's."""
        return self.innermost_module() is module

    def innermost_module(self) -> nn.Module | None:
        calls = self.recorder.thread.open_calls
        subject = calls[-1].subject if calls else None
        return subject.instance() if isinstance(subject, ModuleSubject) else None

    def _prepare(self, module: nn.Module, subject: ModuleSubject | None) -> ModuleSubject | None:
        if self.config.force_eager and torch_internals.compiled_module_inside(module) is not None:
            return None  # the module inside is about to be called
        calls = self.recorder.thread.open_calls
        is_nested = any(call.subject.kind == "module" for call in calls)
        in_backward = torch_internals.backward_pass_id() >= 0
        if subject is None and (is_nested or in_backward) and not self._names.behind_wrapper(module):
            # It was made on the fly, or is held in a plain list.
            subject = ModuleSubject(module, calls[-1].module if calls else "")
        elif subject is None:
            self._adopt(module, "", given=False)
            subject = self._names.get(module)
        is_model = id(torch_internals.uncompiled(module)) in self._roots if self._roots else True
        if self._token_range is not None and is_model and not is_nested and not in_backward:
            number, (first, last) = next(self._model_calls), self._token_range
            self.recorder.muted = not first <= number <= last
            self._last_token = id(module) if number == last else None
        if subject is not None and id(module) in self.renamed:
            return ModuleSubject(module, subject.module or "", name=self.renamed[id(module)])
        return subject

    def _adopt(self, root: nn.Module, prefix: str, *, given: bool) -> None:
        for module, subject in self._names.adopt(root, prefix, given=given):
            self.on_new_class(type(module))
            if self.collectives is not None:
                self.collectives.adopt(module)
            if self._watches_parameters and any(p is not None for p in torch_internals.own_parameters(module).values()):
                subject.gradients = subject.gradients or ParameterWatch(self.recorder, subject)
                subject.gradients.owner = subject
                subject.gradients.refresh(module)
