"""The tensors that enter and leave modules, and their gradients, from hooks that add nothing to the graph.

These run for every call, so they make few objects and spell out what `Guard` does.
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
from probe.capture.node_hooks import LastingHook
from probe.hooks.arguments import flatten, flatten_result, numbered, tensors_in
from probe.hooks.gradients import InputEdges, Tap, Window, Wiring
from probe.hooks.guard import Guard
from probe.monitor.frameworks import ModuleEvents, Named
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
                if edges is not None:
                    self._hook(module, micro_step, edges.wire(outputs, by_position=False))
        except Exception as error:
            self.on_error(error)

    def _hook(self, module: Named, micro_step: int, wiring: Wiring) -> None:
        """No hook refers to a node, which would make a cycle through C++."""
        for node, taps in wiring.arriving.items():
            for tap in taps:
                node.register_prehook(LastingHook(_take, self, module, micro_step, "grad_output", tap))
                position, slot, cut, to_leaf = tap
                if slot in wiring.handed_back:
                    returned = (position, wiring.handed_back[slot], cut, to_leaf)
                    node.register_prehook(LastingHook(_take, self, module, micro_step, "grad_input", returned))
        sums = _InputSums(self, module, micro_step, wiring.term_counts) if wiring.term_counts else None
        for node, taps in wiring.leaving.items():
            for tap in taps:
                _, slot, _, _ = tap
                if sums and slot in wiring.term_counts:
                    node.register_hook(LastingHook(sums.add, tap))
                else:
                    node.register_hook(LastingHook(_take, self, module, micro_step, "grad_input", tap))


@torch_internals.hidden_from_dynamo
def _take(
    watch: ModuleWatch, module: Named, micro_step: int, side: str, tap: Tap, gradients: Gradients, _: Gradients = ()
) -> None:
    position, slot, cut, _to_leaf = tap
    if is_dynamo_compiling() or not watch.is_on or (gradient := gradients[position]) is None:
        return
    try:
        with no_torch_function():
            if type(cut) is Window and not _shows_all(cut, gradient):  # no statistic depends on order
                gradient = apply_cut(cut, gradient)
            watch.events.module_tensor(module, side, slot, gradient, micro_step)
    except Exception as error:
        watch.on_error(error)


class _InputSums:
    """For the inputs that a call used several times."""

    __slots__ = ("_micro_step", "_module", "_sums", "_term_counts", "_watch")

    def __init__(self, watch: ModuleWatch, module: Named, micro_step: int, term_counts: dict[str, int]) -> None:
        self._watch, self._module, self._micro_step, self._term_counts = watch, module, micro_step, term_counts
        self._sums: dict[int, GradientSums] = {}  # by backward pass

    @torch_internals.hidden_from_dynamo
    def add(self, tap: Tap, gradients: Gradients, _received: Gradients) -> None:
        if is_dynamo_compiling() or not self._watch.is_on:
            return
        position, slot, cut, _ = tap
        try:
            with no_torch_function():
                if (sums := self._sums.get(backward_pass := backward_pass_id())) is None:
                    sums = self._sums[backward_pass] = GradientSums(self._term_counts)
                    torch_internals.at_end_of_backward(functools.partial(self._finish, backward_pass))
                if (term := gradients[position]) is not None and type(cut) is Window:
                    term = apply_cut(cut, term)
                if (total := sums.add(slot, term)) is not None:
                    self._watch.events.module_tensor(self._module, "grad_input", slot, total, self._micro_step)
        except Exception as error:
            self._watch.on_error(error)

    @torch_internals.hidden_from_dynamo
    def _finish(self, backward_pass: int) -> None:
        for slot, total in self._sums.pop(backward_pass).take_rest():
            with Guard(self._watch.on_error):
                self._watch.events.module_tensor(self._module, "grad_input", slot, total, self._micro_step)


def _shows_all(window: Window, gradient: torch.Tensor) -> bool:
    return window.shape.numel() == gradient.numel() and 0 not in window.stride


def _tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, torch.Tensor]]:
    if len(args) == 1 and not kwargs and type(args[0]) is torch.Tensor:  # most calls
        return [("0", args[0])]
    return tensors_in(flatten([*numbered(args), *kwargs.items()]))
