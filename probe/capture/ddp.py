"""Records what DDP does to each gradient, which the flat buckets that it all-reduces do not show."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from probe import torch_internals
from probe.capture.calls import Arguments, Reading
from probe.capture.modules import ModuleNames
from probe.capture.recorder import Recorder
from probe.capture.selection import FORWARD
from probe.hooks.arguments import flatten
from probe.hooks.collectives import waits
from probe.hooks.collectives.call import Collective

_OP = "reduce_gradients"


class GradientAveraging:
    """Makes one `Distributed.reduce_gradients` for each backward pass that DDP communicates in."""

    def __init__(
        self,
        model: nn.parallel.DistributedDataParallel,
        recorder: Recorder,
        names: ModuleNames,
        write: Callable[[str, Arguments, Any], object],
    ) -> None:
        self._model, self._recorder, self._names, self._write = weakref.ref(model), recorder, names, write
        self._before: dict[int, Reading] = {}  # by the parameter's id
        self._detail: dict[str, Any] | None = None  # once its first bucket has left
        self._passes: set[int] = set()
        self._choice = recorder.selection.choose("op", f"Distributed.{_OP}", 0, recorder.selection.outermost)
        parameters = torch_internals.reduced_parameters(model) if self._choice.wanted & FORWARD else []
        self._count = len(parameters)
        for parameter in parameters:
            hook = torch.utils.hooks.unserializable_hook(functools.partial(self._accumulated))
            recorder.hooks.keep(parameter.register_post_accumulate_grad_hook(hook))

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
            layout, summary, blob, _, _ = self._recorder.read(parameter.grad, bool(self._choice.keeps_values & FORWARD))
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
            arguments = Arguments(flatten(local.items()), {"grad"}, detail, lambda gradient, _: readings[id(gradient)])
            self._write(_OP, arguments, after)
