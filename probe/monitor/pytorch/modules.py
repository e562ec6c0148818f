"""The tensors that enter and leave modules, and their gradients, from hooks that add nothing to the graph.

These run for every call, so they spell out what `Guard` does.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from probe import torch_internals
from probe.capture.gradient_readings import Gradients, apply_cut
from probe.capture.gradient_sums import GradientSums
from probe.capture.graph import InputEdges, Tap, Window, Wiring
from probe.capture.node_hooks import NodeHook
from probe.capture.notes import Guard
from probe.capture.slots import flatten, flatten_result, numbered, tensors_in
from probe.monitor.adapter import ModuleEvents, Named
from probe.torch_internals import backward_pass_id, no_torch_function


class ModuleWatch:
    """`roots` holds each stage's model, if validation is to be left out."""

    def __init__(
        self, modules: list[Named], roots: dict[int, nn.Module], events: ModuleEvents, on_error: Callable[..., None]
    ) -> None:
        self._modules = {id(module.value): module for module in reversed(modules)}
        self._roots, self.events, self.on_error = roots, events, on_error
        self.is_on = True  # hooks die with their graph, which a program may keep for longer than the monitor runs

    def begin(self, called: nn.Module, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
        """A `switchboard.ModuleListener`."""
        module = self._modules.get(id(called))
        if module is None or torch_internals.is_tracing():
            return None
        has_graph = torch.is_grad_enabled()
        if not has_graph and self._roots and not self._roots[module.vpp_stage].training:
            return None
        events, is_repeat = self.events, backward_pass_id() >= 0  # by a checkpoint
        try:
            with no_torch_function():
                micro_step = events.module_recomputed(module) if is_repeat else events.module_began(module)
                if micro_step is None:
                    return None
                inputs = _tensors(args, kwargs)
                for slot, tensor in () if is_repeat else inputs:
                    events.module_tensor(module, "input", slot, tensor, micro_step)
                edges = InputEdges(inputs) if has_graph else None  # type: ignore[arg-type]
        except Exception as error:
            self.on_error(error)
            return None
        return functools.partial(self._end, module, micro_step, is_repeat, edges)

    def _end(self, module: Named, micro_step: int, is_repeat: bool, edges: InputEdges | None, result: Any) -> None:
        try:
            with no_torch_function():
                outputs = flatten_result(result)
                for slot, value in () if is_repeat else outputs:
                    if type(value) is not str:
                        self.events.module_tensor(module, "output", slot, value, micro_step)
                if edges is not None and (wiring := edges.wire(outputs, by_position=False)).arriving:
                    _CallGradients(self, module, micro_step, wiring)
        except Exception as error:
            self.on_error(error)


class _CallGradients:
    """Lives in the hooks of one call's nodes. It refers to no node, which would make a cycle through C++."""

    __slots__ = ("_handed_back", "_micro_step", "_module", "_sums", "_term_counts", "_watch")

    def __init__(self, watch: ModuleWatch, module: Named, micro_step: int, wiring: Wiring) -> None:
        self._watch, self._module, self._micro_step, self._handed_back = watch, module, micro_step, wiring.handed_back
        self._term_counts = wiring.term_counts
        self._sums: dict[int, GradientSums] = {}  # by backward pass
        for node, taps in wiring.arriving.items():
            node.register_prehook(NodeHook(self._take, "grad_output", taps))
        for node, taps in wiring.leaving.items():
            node.register_hook(NodeHook(self._take, "grad_input", taps))

    @torch_internals.hidden_from_dynamo
    def _take(self, side: str, taps: list[Tap], gradients: Gradients, _received: Gradients = ()) -> None:
        if is_dynamo_compiling() or not self._watch.is_on:
            return
        try:
            with no_torch_function():
                for position, slot, cut, _ in taps:
                    gradient = gradients[position]
                    is_term = slot in self._term_counts and side == "grad_input"
                    if gradient is not None and type(cut) is Window:
                        gradient = _cut(cut, gradient, is_term=is_term)
                    if is_term:
                        gradient = self._sums_of_this_pass().add(slot, gradient)
                    if gradient is not None:
                        self._watch.events.module_tensor(self._module, side, slot, gradient, self._micro_step)
                        if slot in self._handed_back and side == "grad_output":
                            self._report_input(self._handed_back[slot], gradient)
        except Exception as error:
            self._watch.on_error(error)

    def _sums_of_this_pass(self) -> GradientSums:
        if (backward_pass := backward_pass_id()) not in self._sums:
            self._sums[backward_pass] = GradientSums(self._term_counts)
            torch_internals.at_end_of_backward(functools.partial(self._finish, backward_pass))
        return self._sums[backward_pass]

    @torch_internals.hidden_from_dynamo
    def _finish(self, backward_pass: int) -> None:
        for slot, total in self._sums.pop(backward_pass).take_rest():
            with Guard(self._watch.on_error):
                self._report_input(slot, total)

    def _report_input(self, slot: str, gradient: torch.Tensor) -> None:
        self._watch.events.module_tensor(self._module, "grad_input", slot, gradient, self._micro_step)


def _cut(window: Window, gradient: torch.Tensor, *, is_term: bool) -> torch.Tensor:
    """No statistic depends on order, so a view of all of its base need not be cut out, unless it is to be added."""
    is_whole = window.shape.numel() == gradient.numel() and 0 not in window.stride
    return gradient if is_whole and not is_term else apply_cut(window, gradient)


def _tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, torch.Tensor]]:
    if len(args) == 1 and not kwargs and type(args[0]) is torch.Tensor:  # most calls
        return [("0", args[0])]
    return tensors_in(flatten([*numbered(args), *kwargs.items()]))
