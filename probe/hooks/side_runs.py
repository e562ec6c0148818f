"""Runs another version of a compiled graph beside it, on copies of its inputs, so that the program sees nothing."""

import collections
import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn

from probe import devices, torch_internals
from probe.hooks.patches import Function

Tensors = dict[int, torch.Tensor]  # by position among a graph's inputs, or among its outputs followed by its inputs


def obstacle_in(module: fx.GraphModule) -> str | None:
    """Why running a graph once more would disturb the program. None if it would not."""
    for part in module.modules():
        if not isinstance(part, fx.GraphModule):
            return "it holds modules of its own"
        for node in part.graph.nodes:
            if node.op == "get_attr" and isinstance(operator.attrgetter(node.target)(part), torch.Tensor):
                return "it holds tensors of its own"
            if isinstance(node.target, torch_internals.OP_TYPES):
                home = torch_internals.qualified_name(node.target)[0]
            else:
                home = getattr(node.target, "__module__", None) or ""
            if home in torch_internals.COLLECTIVE_NAMESPACES or home.startswith("torch.distributed"):
                return "it communicates with other ranks"
    return None


def obstacle_among(inputs: Sequence[Any]) -> str | None:
    """The same for the inputs of one call."""
    if torch_internals.transforms_active() or devices.is_capturing():
        return "it ran under a torch.func transform, or while a device's graph was captured"
    for value in inputs:
        is_plain = type(value) in (torch.Tensor, nn.Parameter, nn.Buffer) and value.layout is torch.strided
        if not isinstance(value, int | float) and (not is_plain or value.is_nested or value.is_quantized):
            return f"it is given a {type(value).__name__} that cannot be copied"
    return None


def copies_of(inputs: Sequence[Any]) -> list[Any]:
    """With the same strides, and overlapping as the originals do, since compiled code relies on both."""
    users = collections.Counter(_memory(value) for value in inputs if isinstance(value, torch.Tensor))
    shared: dict[object, Any] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        tensor, memory = tensor.detach(), _memory(tensor)
        if not tensor.numel():
            return tensor
        if users[memory] == 1:
            extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            return tensor.as_strided([extent], [1]).clone().as_strided(tensor.shape, tensor.stride()).detach()
        if memory not in shared:
            shared[memory] = tensor.untyped_storage().clone()
        return tensor.new_empty(0).set_(shared[memory], tensor.storage_offset(), tensor.shape, tensor.stride())

    return [copy(value) if isinstance(value, torch.Tensor) else value for value in inputs]


def _memory(tensor: torch.Tensor) -> object:
    return tensor.device, tensor.untyped_storage().data_ptr()


class SideRun:
    """One call, and the backward passes through it."""

    def __init__(self, function: Function, inputs: Sequence[Any], differentiable: Sequence[bool]) -> None:
        """`inputs` are copies, which it may change."""
        self._gradients: Tensors = {}
        self._cards = {value.device for value in inputs if isinstance(value, torch.Tensor) and not value.is_cpu}
        self._anchor = torch.zeros((), device="cpu", requires_grad=True)
        with _unnoticed(self._cards):
            with torch.enable_grad():
                inputs = [
                    _with_history(self._anchor, value, position, self._gradients) if differentiable[position] else value
                    for position, value in enumerate(inputs)
                ]
            self.results = [*function(*inputs), *inputs]

    def backward(self, totals: Mapping[int, torch.Tensor], *, keep_graph: bool = False) -> Tensors:
        """The gradients of the inputs. `totals` are those of the results, and include what the graph itself adds."""
        results = [self.results[position] for position in totals]
        gradients = [total.detach().clone() for total in totals.values()]
        handles = [
            result.register_hook(lambda _, gradient=gradient: gradient)
            for result, gradient in zip(results, gradients, strict=True)
        ]
        with _unnoticed(self._cards), torch.autograd.set_multithreading_enabled(False):
            torch.autograd.grad(results, [self._anchor], gradients, retain_graph=keep_graph, allow_unused=True)
        for handle in handles:
            handle.remove()
        found = dict(self._gradients)
        self._gradients.clear()
        return found


def _with_history(anchor: torch.Tensor, tensor: torch.Tensor, position: int, gradients: Tensors) -> Any:
    return _Input.apply(anchor, (tensor, position, gradients))  # type: ignore[no-untyped-call]


class _Input(torch.autograd.Function):
    """Gives a copy a history, so that the graph may change it in place, and collects its gradient."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, held: tuple[torch.Tensor, int, Tensors]) -> torch.Tensor:
        tensor, ctx.position, ctx.gradients = held
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[None, None]:
        if gradients[0] is not None:
            ctx.gradients[ctx.position] = gradients[0]
        return None, None


@contextlib.contextmanager
def _unnoticed(cards: set[torch.device]) -> Iterator[None]:
    """Leaves the random state and the grad mode as they were, and keeps saved tensors from a checkpoint's hooks."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for card in cards:
            backend: Any = getattr(torch, card.type, None)
            if hasattr(backend, "get_rng_state"):
                stack.callback(backend.set_rng_state, backend.get_rng_state(card), card)
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        if torch_internals.has_saved_tensor_hooks():
            keep: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.detach
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(keep, keep))
        yield
