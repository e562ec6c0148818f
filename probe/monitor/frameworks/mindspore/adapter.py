"""The adapter for MindSpore in PyNative mode. Tensors are read on the host, through `asnumpy`."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import mindspore
import numpy as np
from mindspore import communication, nn, ops
from mindspore.mint.distributed import distributed as mint_distributed

from probe.errors import ProbeError, warn
from probe.hooks.patches import Patches, Undo
from probe.monitor import table
from probe.monitor.frameworks import (
    Adapter,
    Collective,
    CollectiveListener,
    ModuleEvents,
    Named,
    Progress,
    Tensor,
)
from probe.monitor.frameworks.mindspore.graph import CallGradients, widened
from probe.records import Array
from probe.summary.host import Geometry

_MOMENTS = {"exp_avg": ("moment1", "moments1", "exp_avg"), "exp_avg_sq": ("moment2", "moments2", "exp_avg_sq")}
# These return their result.
_PRIMITIVES = {
    "AllGather": "all_gather",
    "AllReduce": "all_reduce",
    "AlltoAll": "all_to_all",
    "Broadcast": "broadcast",
    "ReduceScatter": "reduce_scatter",
}
# Those of `mint.distributed` write to their first argument. By name: the position of what they send.
_IN_PLACE = {
    "all_gather": 1,
    "all_gather_into_tensor": 1,
    "all_reduce": 0,
    "broadcast": None,  # only the root's buffer holds anything
    "reduce_scatter": 1,
    "reduce_scatter_tensor": 1,
}


class MindSporeAdapter(Adapter):
    """Finds tensors through the hooks of cells and parameters, and by wrapping the collectives."""

    library_folder = f"{Path(mindspore.__file__).parent}{os.sep}"

    def __init__(self, model: Any, optimizer: Any, on_error: Callable[[Exception], None]) -> None:
        super().__init__(model, optimizer, on_error)
        if mindspore.get_context("mode") != mindspore.PYNATIVE_MODE:
            raise ProbeError("A graph cannot be monitored. Call mindspore.set_context(mode=mindspore.PYNATIVE_MODE).")
        self.adopt(nn.Cell, lambda cell: cell.cells_and_names(), lambda cell: cell.parameters_and_names())
        if optimizer is not None:
            self.optimizers = [*optimizer] if isinstance(optimizer, list | tuple) else [optimizer]
        if not all(isinstance(own, nn.Cell) and hasattr(own, "parameters") for own in self.optimizers):
            raise ProbeError("optimizer must be one of MindSpore's, such as nn.Adam. Check the config's 'framework'.")
        self._gradients: dict[int, Tensor] = {}  # as given to the optimizer that is running, by the parameter's id
        self._sums: dict[str, Array] = {}  # of this step's backward passes, which MindSpore does not keep
        self._calls: list[CallGradients] = []

    def rank(self) -> int:
        return int(communication.get_rank()) if communication.GlobalComm.INITED else super().rank()

    def settle(self) -> None:
        while self._calls:
            self._calls.pop().finish()

    def end_step(self) -> None:
        self._sums.clear()

    def measure(self, tensor: Tensor, eps: float, count_zeros: bool) -> table.Figures:
        values = np.ascontiguousarray(_array(tensor)).reshape(-1)
        if not values.size:
            return table.UNREAD
        geometry = Geometry.of(values.dtype.name, values.itemsize, values.shape, (1,))
        return table.measure(values.ctypes.data, geometry, values.size, eps)

    def is_discrete(self, tensor: Tensor) -> bool:
        return any(word in str(tensor.dtype).lower() for word in ("int", "bool"))

    def trained_by(self, optimizer: int | None) -> list[Named]:
        own = None if optimizer is None else set(map(id, self.optimizers[optimizer].parameters))
        return [p for p in self.parameters if p.value.requires_grad and (own is None or id(p.value) in own)]

    def gradient(self, parameter: Named) -> Tensor | None:
        return self._gradients.get(id(parameter.value))

    def moments(self, optimizer: int) -> Iterator[tuple[Named, str, Tensor]]:
        own, names = self.optimizers[optimizer], {id(parameter.value): parameter for parameter in self.parameters}
        for index, tensor in enumerate(own.parameters):
            for scope, attributes in _MOMENTS.items():
                if found := [getattr(own, name) for name in attributes if hasattr(own, name)]:
                    yield names.get(id(tensor)) or Named(-1, tensor.name, tensor), scope, found[0][index]

    def watch_progress(self, progress: Progress) -> Undo:
        def before(index: int, optimizer: Any, arguments: Any, keywords: Any) -> None:
            gradients = (*arguments, *keywords.values())[0]
            self._gradients = dict(zip(map(id, optimizer.parameters), gradients, strict=False))
            progress.update_began(index)
            self._gradients = {}

        def after(index: int, *_: Any) -> None:
            progress.update_ended(index, skipped=False)

        hooks = contextlib.ExitStack()
        for index, optimizer in enumerate(self.optimizers):
            hooks.callback(optimizer.register_forward_pre_hook(self._hook(before, index), with_kwargs=True).remove)
            hooks.callback(optimizer.register_forward_hook(self._hook(after, index)).remove)
        return hooks.close

    def watch_modules(self, modules: list[Named], events: ModuleEvents) -> Undo:
        open_calls: dict[str, tuple[int, CallGradients]] = {}

        def report(module: Named, micro_step: int, side: str, slot: str, tensor: Tensor) -> None:
            events.module_tensor(module, side, slot, tensor, micro_step)

        def before(module: Named, _: Any, arguments: Any, keywords: Any) -> None:
            if (micro_step := events.module_began(module)) is not None:
                inputs = list(_slots(dict(enumerate(arguments)) | keywords))
                for slot, tensor in inputs:
                    report(module, micro_step, "input", slot, tensor)
                gradients = CallGradients(inputs, functools.partial(report, module, micro_step))
                open_calls[module.name] = micro_step, gradients

        def after(module: Named, _: Any, __: Any, result: Any) -> None:
            if module.name in open_calls:
                (micro_step, gradients), outputs = open_calls.pop(module.name), list(_slots(result))
                for slot, tensor in outputs:
                    report(module, micro_step, "output", slot, tensor)
                gradients.attach(outputs, self._hook)
                self._calls.append(gradients)

        hooks = contextlib.ExitStack()
        for module in modules:
            hooks.callback(module.value.register_forward_pre_hook(self._hook(before, module), with_kwargs=True).remove)
            hooks.callback(module.value.register_forward_hook(self._hook(after, module)).remove)
        return hooks.close

    def watch_gradient(self, parameter: Named, take: Callable[[Tensor], None]) -> Undo:
        def receive(gradient: Tensor) -> None:
            values = widened(gradient)
            with np.errstate(all="ignore"):
                values += self._sums.get(parameter.name, 0)
            self._sums[parameter.name] = values
            take(values)

        return parameter.value.register_hook(self._hook(receive)).remove  # type: ignore[no-any-return]

    def watch_collectives(self, listener: CollectiveListener) -> Undo:
        patches = Patches()
        for name, op in _PRIMITIVES.items():
            patches.wrap(getattr(ops, name), "__call__", functools.partial(self._wrap_collective, listener, op, False))
        for op in _IN_PLACE:  # beneath the public functions, which a program may have imported by name
            patches.wrap(
                mint_distributed, f"dist_comm_{op}_op", functools.partial(self._wrap_collective, listener, op, True)
            )
        return patches.clear

    def _wrap_collective(self, listener: CollectiveListener, op: str, in_place: bool, call: Callable[..., Any]) -> Any:
        def run(*arguments: Any) -> Any:
            position, take = _IN_PLACE[op] if in_place else 0, None
            with self.guard():
                sent = [] if position is None else _leaves(position, arguments[position if in_place else 1])
                take = listener(Collective(op, sent))
            result = call(*arguments)
            if take is not None and in_place and arguments[-1] is True:
                _say_asynchronous(op)
            elif take is not None:
                with self.guard():
                    take(Collective(op, _leaves(0, arguments[0] if in_place else result) + (sent if position else [])))
            return result

        return run

    def _hook(self, function: Callable[..., None], *bound: Any) -> Callable[..., None]:
        def hook(*arguments: Any) -> None:
            with self.guard():
                function(*bound, *arguments)

        return hook


ADAPTER = MindSporeAdapter


def _array(tensor: Tensor) -> Array:
    return np.asarray(tensor.asnumpy() if isinstance(tensor, mindspore.Tensor) else tensor)


def _slots(value: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, mindspore.Tensor):
        yield prefix or "0", value
    elif isinstance(value, Mapping | tuple | list):
        parts = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, part in parts:
            yield from _slots(part, f"{prefix}.{key}" if prefix else str(key))


def _leaves(position: int, value: Any) -> list[tuple[str, Tensor]]:
    return [(str(position), tensor) for _, tensor in _slots(value)]


@functools.cache
def _say_asynchronous(op: str) -> None:
    warn(f"the results of asynchronous calls of {op} are not monitored, since reading them would mean waiting.")
