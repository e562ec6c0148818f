"""Records the gradients that backward delivers to a module's parameters, and what the program hands to `save()`."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from probe import redaction, torch_internals
from probe.capture.calls import PLAIN, Arguments, Call, Callee
from probe.capture.final_gradients import FinalGradients
from probe.capture.modules import ModuleCallee
from probe.capture.read_cache import Readings
from probe.capture.recorder import Recorder
from probe.hooks.arguments import flatten_result, tensors_in

_UNWATCHED: tuple[tuple[int, int], Any] = ((0, 0), None)


class TensorGradients:
    """Hooks a few named tensors, and makes one record of their gradients for each backward pass."""

    def __init__(self, recorder: Recorder, begin: Callable[[], Call], *, as_inputs_too: bool = False) -> None:
        """`begin` gives the call for the record of each new pass."""
        self._recorder, self._begin, self._as_inputs_too = recorder, begin, as_inputs_too
        self._watched: dict[str, tuple[tuple[int, int], Any]] = {}  # the tensor's identity, and the hook's handle

    def watch(self, slot: str, tensor: torch.Tensor) -> None:
        """Safe to repeat."""
        identity, handle = self._watched.get(slot, _UNWATCHED)
        if identity == torch_internals.identity(tensor) and torch_internals.hooks_beside(handle) is not None:
            return
        if same_object := identity[0] == id(tensor):
            handle.remove()
        if tensor.requires_grad and not torch_internals.is_transformed(tensor):
            handle = tensor.register_hook(torch.utils.hooks.unserializable_hook(functools.partial(self._receive, slot)))
            if same_object and tensor.is_leaf:
                torch_internals.reconnect_hooks(tensor)
            self._watched[slot] = (torch_internals.identity(tensor), handle)
            self._recorder.backward.keep(handle)

    @torch_internals.hidden_from_dynamo
    def _receive(self, slot: str, gradient: torch.Tensor | None) -> None:
        if torch.compiler.is_dynamo_compiling():  # under compiled autograd
            return
        backward, backward_pass = self._recorder.backward, torch_internals.backward_pass_id()
        if gradient is None or backward_pass < 0:
            return
        with self._recorder.guard():
            record = backward.unfinished(backward_pass, self)
            if record is None:
                readings: Readings = dict.fromkeys(self._watched)
                record = backward.begin(self._begin(), readings if self._as_inputs_too else {}, readings)
                backward.finish_later(backward_pass, self, record)
            if record.is_wanted:
                record.outputs[slot] = backward.read_delivered(record.call, backward_pass, gradient)
            if all(map(record.outputs.get, self._watched)):
                backward.finish(record, backward_pass, self)


class ParameterWatch(Callee):
    """The callee of one module's `parameters_grad` records."""

    kind = "parameter_grad"

    def __init__(self, recorder: Recorder, owner: ModuleCallee, final: FinalGradients) -> None:
        super().__init__(owner.op)
        self.owner = owner
        self.last_call: Call | None = None  # of the module
        self._recorder, self._final = recorder, final
        self._gradients = TensorGradients(recorder, self._begin)

    def refresh(self, module: nn.Module) -> None:
        """Lazy modules, FSDP and other wrappers replace their parameters."""
        for name, parameter in torch_internals.used_parameters(module).items():
            if parameter is not None and not nn.parameter.is_lazy(parameter) and parameter.is_leaf:
                self._gradients.watch(name, parameter)

    def _begin(self) -> Call:
        self.name_as(self.owner.stem)
        self.module, last = self.owner.module, self.last_call
        call = self._recorder.new_call(self, last)
        call.site = last.site if last else None
        if call.choice.wanted:
            self._final.delivered_to(self.owner)
        return call


class _Saved(Callee):
    """A value that is given to `save()`."""

    kind = "saved"

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return flatten_result(args[0]), PLAIN


def save(recorder: Recorder, value: Any, name: str, with_gradient: bool) -> None:
    if type(value) is str:
        value = redaction.value(name, value)
    with torch.no_grad():
        call = recorder.enter(_Saved(name), (value,), {}, sys._getframe())
    if call is None:
        return
    recorder.leave(call, value)
    if with_gradient:
        gradients = TensorGradients(recorder, lambda: call, as_inputs_too=True)
        with recorder.guard():
            for slot, tensor in tensors_in(flatten_result(value)):
                gradients.watch(slot, tensor)
