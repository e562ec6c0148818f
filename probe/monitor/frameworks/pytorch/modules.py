"""The tensors that enter and leave modules, and their gradients, from hooks that add nothing to the graph."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from probe import torch_internals
from probe.hooks.arguments import flatten, flatten_result, numbered, tensors_in
from probe.hooks.gradients import GradientWatch, InputEdges
from probe.hooks.listeners import Listener
from probe.monitor.frameworks import ModuleEvents, Named
from probe.torch_internals import backward_pass_id, no_torch_function


class ModuleWatch(Listener):
    """Tells `events` of the modules' tensors. `roots` holds each stage's model, if validation is to be left out."""

    def __init__(
        self, modules: list[Named], roots: dict[int, nn.Module], events: ModuleEvents, on_error: Callable[..., None]
    ) -> None:
        self._modules = {id(module.value): module for module in reversed(modules)}
        self._roots, self._events, self._on_error = roots, events, on_error
        self.is_on = True  # hooks die with their graph, which a program may keep for longer than the monitor runs

    def module_began(self, called: nn.Module, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
        module = self._modules.get(id(called))
        if module is None or torch_internals.is_tracing():
            return None
        has_graph = torch.is_grad_enabled()
        if not has_graph and self._roots and not self._roots[module.vpp_stage].training:
            return None
        events, is_repeat = self._events, backward_pass_id() >= 0  # by a checkpoint
        try:
            with no_torch_function():
                micro_step = events.module_recomputed(module) if is_repeat else events.module_began(module)
                if micro_step is None:
                    return None
                inputs = _tensors(args, kwargs)
                if not is_repeat:
                    for slot, tensor in inputs:
                        events.module_tensor(module, "input", slot, tensor, micro_step)
                edges = InputEdges(inputs) if has_graph else None  # type: ignore[arg-type]
        except Exception as error:
            self._on_error(error)
            return None
        return functools.partial(self._end, module, micro_step, is_repeat, edges)

    def _end(self, module: Named, micro_step: int, is_repeat: bool, edges: InputEdges | None, result: Any) -> None:
        try:
            with no_torch_function():
                outputs = flatten_result(result)
                for slot, value in outputs:
                    if not is_repeat and type(value) is not str:
                        self._events.module_tensor(module, "output", slot, value, micro_step)
                if edges is not None:
                    receive = functools.partial(self._take_gradient, module, micro_step)
                    GradientWatch(edges.find_ports(outputs, by_position=False), receive, self._on_error)
        except Exception as error:
            self._on_error(error)

    def _take_gradient(
        self, module: Named, micro_step: int, of_output: bool, slot: str, gradient: torch.Tensor
    ) -> None:
        if self.is_on:
            self._events.module_tensor(module, "grad_output" if of_output else "grad_input", slot, gradient, micro_step)


def _tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, torch.Tensor]]:
    if len(args) == 1 and not kwargs and type(args[0]) is torch.Tensor:  # most calls
        return [("0", args[0])]
    return tensors_in(flatten([*numbered(args), *kwargs.items()]))
