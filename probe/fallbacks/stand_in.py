"""The modules `torch_npu` and `torch.npu` for a machine without an NPU, with what scripts commonly use of them."""

import contextlib
import functools
import importlib.abc
import os
import sys
import time
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from probe.fallbacks import devices

_PLAIN_FORMAT = 2
_TRANSFER = "torch_npu.contrib.transfer_to_npu"


def _constant(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class _HostStream:
    """The CPU's work is done when a call returns, so there is nothing to wait for."""

    __init__ = synchronize = wait_event = wait_stream = _constant(None)
    query = _constant(True)

    def record_event(self, event: "_HostEvent | None" = None) -> "_HostEvent":
        event = event or _HostEvent()
        event.record()
        return event


class _HostEvent:
    __init__ = synchronize = wait = _constant(None)
    query = _constant(True)

    def record(self, stream: Any = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end: "_HostEvent") -> float:
        return (end._seconds - self._seconds) * 1000


# What `torch.npu` takes from `torch.cuda` where there is a GPU.
_ON_THE_CPU: dict[str, Any] = {
    "Event": _HostEvent,
    "Stream": _HostStream,
    "device_count": _constant(1),
    "get_device_name": _constant("CPU"),
    "get_device_properties": lambda device=None: SimpleNamespace(name="CPU", total_memory=_host_memory()),
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "get_rng_state_all": lambda: [torch.get_rng_state()],
    "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    "set_rng_state_all": lambda states: torch.set_rng_state(states[0]),
    "initial_seed": torch.initial_seed,
    **{f"{kind}Tensor": getattr(torch, f"{kind}Tensor") for kind in ("Bool", "Byte", "Float", "Half", "Int", "Long")},
    **dict.fromkeys(("current_stream", "default_stream"), _constant(_HostStream())),
    **dict.fromkeys(("device", "stream"), _constant(contextlib.nullcontext())),
    **dict.fromkeys(("is_bf16_supported", "is_initialized"), _constant(True)),
    **dict.fromkeys(("current_device", "memory_allocated", "memory_reserved"), _constant(0)),
    **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), _constant(0)),
    **dict.fromkeys(("empty_cache", "init", "reset_peak_memory_stats", "set_device", "synchronize"), _constant(None)),
    # On an NPU these leave the CPU's generator alone, and the data drawn from it must be the same in both runs.
    **dict.fromkeys(("manual_seed", "manual_seed_all"), _constant(None)),
}


def install() -> None:
    """The ops are added by the caller."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "torch_npu"]:
        del sys.modules[name]  # what an unusable torch_npu left behind
    _module(
        "torch_npu",
        __version__=f"{torch.__version__.partition('+')[0]}+fallback",
        get_npu_format=_constant(_PLAIN_FORMAT),
        npu_format_cast=lambda tensor, *args, **kwargs: tensor,
    )
    npu = _module(
        "torch_npu.npu",
        __getattr__=_device_function,
        is_available=_constant(True),
        set_compile_mode=_constant(None),
        set_option=_constant(None),
        config=SimpleNamespace(allow_internal_format=False),
        conv=SimpleNamespace(allow_hf32=False),
        matmul=SimpleNamespace(allow_hf32=False),
    )
    _module("torch_npu.npu.utils", is_support_inf_nan=_constant(True))
    amp = _module(
        "torch_npu.npu.amp",
        autocast=_Autocast,
        GradScaler=_GradScaler,
        custom_fwd=functools.partial(torch.amp.custom_fwd, device_type="npu"),
        custom_bwd=functools.partial(torch.amp.custom_bwd, device_type="npu"),
    )
    _module("torch_npu.contrib")
    sys.meta_path.append(_TransferFinder())
    vars(torch)["npu"] = sys.modules["torch.npu"] = npu
    sys.modules["torch.npu.amp"] = amp


class _Autocast(torch.autocast):
    def __init__(self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True) -> None:
        super().__init__("npu", dtype, enabled, cache_enabled)


class _GradScaler(torch.amp.GradScaler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("npu", *args, **kwargs)


class _TransferFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Importing this module makes "cuda" mean the NPU."""

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == _TRANSFER else None

    def exec_module(self, module: ModuleType) -> None:
        if devices.actual_type() == "cpu":
            devices.redirect_cuda_too()
            # Torch relies on these two. Where Lightning has it ask NVML, `is_available` would count our one device.
            truths = {"is_initialized": torch.cuda.is_initialized, "is_available": _constant(False)}
            vars(torch.cuda).update(_ON_THE_CPU | truths)


def _module(name: str, **contents: Any) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(
        {"__getattr__": functools.partial(_missing, name), **contents},
        __spec__=ModuleSpec(name, None, is_package=True),
        __path__=[],
    )
    parent, _, attribute = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], attribute, module)
    return module


def _missing(module: str, name: str) -> Any:
    remedy = " To give an op a fallback, name a function in npu_fallback_map." * name.startswith("npu_")
    raise AttributeError(f"{module}.{name} is not in the stand-in that npu_fallback gives for torch_npu.{remedy}")


def _device_function(name: str) -> Any:
    if name.startswith("_"):
        return _missing("torch.npu", name)
    if devices.actual_type() == "cpu":
        return _ON_THE_CPU[name] if name in _ON_THE_CPU else _missing("torch.npu", name)
    return getattr(torch.cuda, name)  # these pass a device's name through `torch.device`, which translates it
