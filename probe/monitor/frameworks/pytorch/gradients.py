"""A parameter's gradient on this rank alone, before DDP, FSDP, ZeRO or Megatron reduces it."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import register_module_forward_hook

from probe import devices, torch_internals
from probe.devices.errors import computed_on
from probe.hooks.guard import Guard
from probe.hooks.patches import Undo
from probe.monitor.frameworks import Named

Take = Callable[[torch.Tensor], None]


class LocalGradients:
    """Hooks parameters, also those that FSDP2 gathers only while their module runs."""

    def __init__(self, modules: list[Named], on_error: Callable[[Exception], None]) -> None:
        self._on_error = on_error
        self._fsdp_units = {id(module.value): module for module in modules if _is_fsdp_unit(module.value)}
        self._sharded: dict[str, tuple[Named, Take]] = {}
        self._whole: dict[int, Any] = {}  # the hook of each parameter that FSDP gathers
        self._unit_hook: Any = None
        self._seen_units: set[int] = set()
        self._earlier: dict[str, weakref.ref[torch.Tensor]] = {}  # the `.grad` of a step's previous micro-batch

    def watch(self, parameter: Named, take: Take) -> Undo:
        if not self._fsdp_units or torch_internals.local_shard(parameter.value) is None:
            return self._hook(parameter, parameter.value, take).remove  # type: ignore[no-any-return]
        # Backward reaches a shard only after the reduction. The whole parameter shows while its unit runs.
        self._sharded[parameter.name] = parameter, take
        self._seen_units.clear()
        self._unit_hook = self._unit_hook or register_module_forward_hook(self._find_whole_parameters)
        return functools.partial(self._forget, parameter.name)

    def end_step(self) -> None:
        self._earlier.clear()

    def _hook(self, parameter: Named, tensor: torch.Tensor, take: Take) -> Any:
        """It goes before the hooks that are there already, since ZeRO's reduces the gradient and takes it away."""
        handle = tensor.register_post_accumulate_grad_hook(functools.partial(self._receive, parameter, take))
        hooks = handle.hooks_dict_ref()
        for key in list(hooks)[:-1]:
            hooks[key] = hooks.pop(key)  # torch does not see `move_to_end`
        return handle

    @torch_internals.hidden_from_dynamo
    def _receive(self, parameter: Named, take: Take, tensor: torch.Tensor) -> None:
        if is_dynamo_compiling():
            return
        try:  # as `Guard` would, in less time
            with torch_internals.no_torch_function():
                gradient = self._so_far(parameter.name, tensor) if "main_grad" in vars(tensor) else tensor.grad
                if gradient is not None:
                    take(gradient)
        except Exception as error:
            self._on_error(error)

    def _so_far(self, name: str, tensor: Any) -> torch.Tensor | None:
        """Megatron moves each micro-batch's gradient to `main_grad`: before this hook, after it, or in the kernel."""
        own, main = tensor.grad, tensor.main_grad
        if main is None or own is None or getattr(tensor, "grad_added_to_main_grad", False):
            return own if main is None else main  # type: ignore[no-any-return]
        earlier, self._earlier[name] = self._earlier.get(name), weakref.ref(own)
        with torch_internals.unobserved():
            if earlier is None or earlier() is own or devices.is_capturing():
                return own  # type: ignore[no-any-return]
            return computed_on(own, lambda: main + own)  # type: ignore[no-any-return]

    @torch_internals.hidden_from_dynamo
    def _find_whole_parameters(self, module: nn.Module, *_: Any) -> None:
        if is_dynamo_compiling() or id(module) not in self._fsdp_units or id(module) in self._seen_units:
            return
        with Guard(self._on_error):
            self._seen_units.add(id(module))
            prefix = self._fsdp_units[id(module)].name
            if prefix and not prefix.endswith(":"):
                prefix += "."
            for path, tensor in module.named_parameters():
                parameter, take = self._sharded.get(prefix + path, (None, None))
                if parameter and take and tensor is not parameter.value and id(tensor) not in self._whole:
                    self._whole[id(tensor)] = self._hook(parameter, tensor, take)

    def _forget(self, name: str) -> None:
        del self._sharded[name]
        if not self._sharded:
            self._unit_hook.remove()
            self._unit_hook = None
            while self._whole:
                self._whole.popitem()[1].remove()


def _is_fsdp_unit(module: nn.Module) -> bool:
    return any(base.__name__ == "FSDPModule" for base in type(module).__mro__)
