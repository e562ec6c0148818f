"""Makes device "npu" mean the GPU, or else the CPU.

A function mode translates the device arguments of torch's functions, as the one behind `torch.set_default_device`
supplies them. Whatever takes a device and is no such function is wrapped.
"""

import contextlib
import functools
import inspect
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function_unary

from probe import torch_internals
from probe.hooks.ops import original_call
from probe.hooks.patches import Function, Patches

Arguments = dict[str, Any]

_DEVICE_POSITIONS = {torch.device: 0, torch.Tensor.to: 1, torch_internals.PARSE_TO: 0}
_LOADING_PRIORITY = 19  # ahead of torch's own accelerators, which begin at 20
_aliases = {"npu"}
_patches = Patches()


def actual_type() -> str:
    """Asked as late as can be: the program may still have to set CUDA_VISIBLE_DEVICES."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def translated(device: Any) -> Any:
    """Anything that does not name an NPU is returned as it is. A bare index names one."""
    if type(device) is int:
        return _actual(device)
    if isinstance(device, torch.device):
        return _actual(device.index) if device.type in _aliases else device
    if isinstance(device, str):
        kind, colon, index = device.partition(":")
        if kind in _aliases and (index.isdecimal() or not colon):
            return _actual(int(index) if colon else None)
    return device


def _actual(index: int | None) -> str:
    return actual_type() if index is None or actual_type() == "cpu" else f"cuda:{index}"


class _DeviceMode(TorchFunctionMode):
    """A function mode that puts the actual device in the place of an NPU."""

    stays_beneath = True  # the probe's own mode, so that records show a call as it was written

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Arguments | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_dynamo_compiling() and type(func) not in torch_internals.NATIVE_TYPES:
            func, kwargs = original_call(func, args, kwargs, sys._getframe().f_back)
        if "device" in kwargs:
            kwargs = {**kwargs, "device": translated(kwargs["device"])}
        if (func is torch.Tensor.pin_memory or kwargs.get("pin_memory")) and actual_type() == "cpu":
            if func is torch.Tensor.pin_memory:  # without an accelerator, torch has no pinned memory
                return args[0].clone()
            kwargs = {**kwargs, "pin_memory": False}
        if func is torch.device and (len(args) > 1 or "type" in kwargs or "index" in kwargs):
            parts = dict(zip(("type", "index"), args, strict=False)) | kwargs
            if parts["type"] in _aliases:
                return func(_actual(parts.get("index")))
        elif (position := _DEVICE_POSITIONS.get(func)) is not None and position < len(args):
            args = (*args[:position], translated(args[position]), *args[position + 1 :])
        return func(*args, **kwargs)


_MODE = _DeviceMode()


def redirect() -> None:
    """For good: in this thread, in backward passes, and in the threads that start from now on."""
    torch_internals.insert_mode(_MODE)
    _patches.wrap(*torch_internals.ENGINE_RUN, _with_the_mode)
    _patches.wrap(threading.Thread, "start", _passing_the_mode_on)
    _patches.wrap(torch.overrides, "has_torch_function", functools.partial(torch_internals.blind_to, _MODE))
    torch.Tensor.npu, torch.nn.Module.npu = _tensor_to_npu, _module_to_npu  # type: ignore[attr-defined]
    torch.Tensor.is_npu = property(lambda tensor: tensor.device.type == actual_type())  # type: ignore[attr-defined]
    # Optimizers then take the path that they take on an accelerator, and so make the same records.
    _patches.wrap(*torch_internals.FOREACH_DEVICES, lambda supported: lambda: [*supported(), "cpu"])
    _patches.wrap(torch.Tensor, "record_stream", _unless_on_the_cpu)
    _patches.wrap(torch, "get_device_module", _with_torch_npu)
    _patches.wrap(torch, "Generator", _translating_generator)
    torch.serialization.register_package(_LOADING_PRIORITY, lambda _: None, _load_storage)
    _adapt(torch.autocast, "__init__", _autocast)
    _adapt(torch.amp.GradScaler, "__init__", _device_named("device"))
    _adapt(torch.random, "fork_rng", _forked_generators)
    for query in ("is_autocast_enabled", "get_autocast_dtype"):
        _patches.wrap(torch, query, _translating_query)
    for decorator in ("custom_fwd", "custom_bwd"):
        _adapt(torch.amp, decorator, _device_named("device_type"))
    if dist.is_available():
        _adapt(dist, "init_process_group", _process_group)
        _adapt(dist, "new_group", _process_group)
        _adapt(dist.device_mesh, "init_device_mesh", _device_named("device_type"))
        _adapt(torch.nn.parallel.DistributedDataParallel, "__init__", _data_parallel)


def redirect_cuda_too() -> None:
    """For a CUDA script that reaches the NPU through `transfer_to_npu`, on a machine with neither."""
    _aliases.add("cuda")
    _patches.wrap(torch.Tensor, "cuda", lambda _: _tensor_to_npu)


def _tensor_to_npu(self: torch.Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
    if has_torch_function_unary(self):  # so that it is one record, `Tensor.npu`, as with a real backend
        return handle_torch_function(_tensor_to_npu, (self,), self, device=device, non_blocking=non_blocking, **kwargs)
    return self.to(translated("npu" if device is None else device), non_blocking=non_blocking, **kwargs)


def _module_to_npu(self: torch.nn.Module, device: Any = None) -> torch.nn.Module:
    return self.to("npu" if device is None else device)


# ---- the mode's reach, and its side effect ----


@contextlib.contextmanager
def _switched_on() -> Iterator[None]:
    was_off = torch_internals.insert_mode(_MODE)
    try:
        yield
    finally:
        if was_off:
            torch_internals.remove_mode(_MODE)


def _with_the_mode(function: Function) -> Function:
    return _switched_on()(function)


def _passing_the_mode_on(start: Function) -> Function:
    @functools.wraps(start)
    def start_thread(thread: threading.Thread) -> None:
        vars(thread)["run"] = functools.partial(_run_thread, thread, thread.run)
        start(thread)

    return start_thread


def _run_thread(thread: threading.Thread, run: Function) -> None:
    try:
        with _switched_on():
            run()
    finally:
        vars(thread).pop("run", None)


# ---- what the mode does not see ----


def _adapt(owner: Any, name: str, change: Callable[[Arguments], None]) -> None:
    """`change` edits the arguments that a call was given, by name."""

    def adapted(function: Function) -> Function:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            change(bound.arguments)
            return function(*bound.args, **bound.kwargs)

        return call

    _patches.wrap(owner, name, adapted)


def _device_named(name: str) -> Callable[[Arguments], None]:
    return lambda arguments: arguments.update({name: translated(arguments[name])} if name in arguments else {})


def _autocast(arguments: Arguments) -> None:
    if arguments["device_type"] in _aliases:
        arguments["device_type"] = actual_type()
        arguments["dtype"] = arguments.get("dtype") or torch.float16  # an accelerator's default, but not the CPU's


def _translating_query(query: Function) -> Function:
    @functools.wraps(query)
    def ask(*args: Any, **kwargs: Any) -> Any:
        return query(*map(translated, args), **{name: translated(value) for name, value in kwargs.items()})

    torch_internals.script_as(ask, query)
    return ask


def _unless_on_the_cpu(method: Function) -> Function:
    @functools.wraps(method)
    def call(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return None if tensor.is_cpu else method(tensor, *args, **kwargs)

    return call


def _with_torch_npu(get_device_module: Function) -> Function:
    @functools.wraps(get_device_module)
    def get(device: Any = None) -> Any:
        is_npu = isinstance(device, str) and device.partition(":")[0] == "npu"
        return vars(torch)["npu"] if is_npu else get_device_module(device)

    return get


def _forked_generators(arguments: Arguments) -> None:
    if arguments.get("device_type") in _aliases and actual_type() == "cpu":
        arguments["devices"] = []  # the CPU's generator is always forked
    _device_named("device_type")(arguments)


def _process_group(arguments: Arguments) -> None:
    if isinstance(backend := arguments.get("backend"), str):
        if actual_type() == "cuda":
            arguments["backend"] = backend.lower().replace("hccl", "nccl").replace("npu:", "cuda:")
        elif re.search("hccl|nccl" if "cuda" in _aliases else "hccl", backend.lower()):
            arguments["backend"] = "gloo"
    if actual_type() == "cpu":
        arguments.pop("device_id", None)


def _data_parallel(arguments: Arguments) -> None:
    if actual_type() == "cpu":
        arguments.update(device_ids=None, output_device=None)


def _load_storage(storage: Any, location: str) -> Any:
    actual = translated(location)
    return None if actual == location else torch.serialization.default_restore_location(storage, actual)


def _translating_generator(original: Any) -> type:
    class Lookalike(type(original)):  # type: ignore[misc]
        """A metaclass that keeps `isinstance` working for the class that is replaced."""

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, original)

        def __call__(cls, device: Any = "cpu") -> Any:
            return original(translated(device))

    return Lookalike("Generator", (original,), {"__module__": "torch"})
