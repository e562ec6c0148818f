"""The contents of the stand-in's `torch.npu`: the vendor's device functions, on the GPU or else on the CPU."""

import collections
import contextlib
import enum
import functools
import os
import time
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from probe.errors import ProbeError, warn
from probe.fallbacks import devices

_ATLAS_A2 = 220  # the vendor's number for the chip whose behaviour the fallbacks follow
_KINDS = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")


def lookup(name: str) -> Any:
    """Raises KeyError for a name that the stand-in lacks."""
    if name in ON_ANY_DEVICE:
        return ON_ANY_DEVICE[name]
    if devices.actual_type() == "cuda":  # these pass a device's name through `torch.device`, which translates it
        with contextlib.suppress(AttributeError):
            return getattr(torch.cuda, _CUDA_NAMES.get(name, name))
    return ON_THE_CPU[name]


def constant(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _each(value: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), value)


def _refusing(names: str, reason: str) -> dict[str, type]:
    """Classes, so that a program can still import them, name them in annotations, and derive from them."""

    def refuse(cls: type, *args: Any, **kwargs: Any) -> NoReturn:
        raise ProbeError(f"torch.npu.{cls.__name__} cannot run under npu_fallback: {reason}.")

    return {name: type(name, (), {"__new__": refuse}) for name in names.split()}


def _setting(setter: str, getter: str, default: Any) -> dict[str, Callable[..., Any]]:
    """A switch that has no effect here, and reads back as it was set."""
    state = [default]

    def change(*args: Any, **kwargs: Any) -> None:
        state[0] = (*args, *kwargs.values())[0]

    return {setter: change, getter: lambda *args, **kwargs: state[0]}


# ---- the CPU in the place of a device ----


class _HostStream:
    """The CPU's work is done when a call returns, so there is nothing to wait for."""

    device, device_index, stream_id, npu_stream, priority = torch.device("cpu"), 0, 0, 0, 0
    __init__ = __exit__ = synchronize = wait_event = wait_stream = set_data_preprocess_stream = constant(None)
    query = constant(True)

    def __enter__(self) -> "_HostStream":
        return self

    def record_event(self, event: "_HostEvent | None" = None) -> "_HostEvent":
        event = event or _HostEvent()
        event.record()
        return event


class _HostEvent:
    """An event that keeps the time by the host's clock."""

    __init__ = synchronize = wait = reset = constant(None)
    query = constant(True)

    def record(self, stream: Any = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: "_HostEvent") -> float:
        return (end_event._seconds - self._seconds) * 1000


class _NoContext(contextlib.nullcontext[None]):
    """A context manager that takes any arguments and does nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()


class _HostPool:
    """A memory pool that does nothing."""

    id = (0, 0)
    __init__ = constant(None)


def _host_memory(device: Any = None) -> tuple[int, int]:
    """Free and total bytes. macOS tells only the total."""
    free = "SC_AVPHYS_PAGES" if "SC_AVPHYS_PAGES" in os.sysconf_names else "SC_PHYS_PAGES"
    page = os.sysconf("SC_PAGE_SIZE")
    return os.sysconf(free) * page, os.sysconf("SC_PHYS_PAGES") * page


def _capability(device: Any = None) -> tuple[int, ...] | None:
    """An NPU has none, unless this variable makes one up."""
    major, dot, minor = os.environ.get("TORCH_NPU_DEVICE_CAPABILITY", "").partition(".")
    return (int(major), int(minor)) if dot and major.isdecimal() and minor.isdecimal() else None


def _set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    if new_state.shape == torch.get_rng_state().shape:
        torch.set_rng_state(new_state)
    else:
        warn("the state of an accelerator's random generator does not fit the CPU's, and was not restored")


def _set_rng_state_all(new_states: Sequence[torch.Tensor]) -> None:
    _set_rng_state(new_states[0])


_nothing = constant(None)

# What `torch.npu` takes from `torch.cuda` where there is a GPU.
ON_THE_CPU: dict[str, Any] = {
    **_each(_HostEvent, "Event ExternalEvent"),
    "MemPool": _HostPool,
    **_each(_HostStream, "Stream ExternalStream SyncLaunchStream"),
    **_each(constant(_HostStream()), "current_stream default_stream"),
    **_each(_NoContext, "device device_of stream StreamContext use_mem_pool MemPoolContext"),
    **{f"{kind}{form}": getattr(torch, f"{kind}{form}") for kind in _KINDS for form in ("Tensor", "Storage")},
    "device_count": constant(1),
    "get_device_capability": _capability,
    "get_device_name": constant("CPU"),
    "get_device_properties": lambda *args, **kwargs: SimpleNamespace(name="CPU", total_memory=_host_memory()[1]),
    **_each(constant(True), "is_bf16_supported is_initialized"),
    **_each(constant(False), "can_device_access_peer is_current_stream_capturing"),
    **_each(constant(0), "current_device current_blas_handle utilization"),
    **_each(_nothing, "init ipc_collect set_device set_stream synchronize"),
    **_setting("set_sync_debug_mode", "get_sync_debug_mode", 0),
    # Random numbers
    "default_generators": (torch.default_generator,),
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "get_rng_state_all": lambda: [torch.get_rng_state()],
    "set_rng_state": _set_rng_state,
    "set_rng_state_all": _set_rng_state_all,
    "initial_seed": torch.initial_seed,
    # On an NPU these leave the CPU's generator alone, and the data drawn from it must be the same in both runs.
    **_each(_nothing, "manual_seed manual_seed_all seed seed_all"),
    # Memory, of which no allocator keeps count
    "mem_get_info": _host_memory,
    "get_allocator_backend": constant("native"),
    "memory_summary": constant("No device memory is in use: the CPU stands in for the NPU.\n"),
    "memory_snapshot": lambda *args, **kwargs: [],
    **_each(lambda device=None: collections.defaultdict(int), "memory_stats host_memory_stats"),
    **_each(lambda device=None: {}, "memory_stats_as_nested_dict host_memory_stats_as_nested_dict"),
    **_each(constant(0), "memory_allocated memory_cached memory_reserved"),
    **_each(constant(0), "max_memory_allocated max_memory_cached max_memory_reserved"),
    **_each(_nothing, "empty_cache reset_max_memory_allocated reset_max_memory_cached reset_peak_memory_stats"),
    **_each(_nothing, "reset_accumulated_memory_stats reset_accumulated_host_memory_stats"),
    "reset_peak_host_memory_stats": _nothing,
    **_setting("set_per_process_memory_fraction", "get_per_process_memory_fraction", 1.0),
    **_refusing("caching_allocator_alloc caching_allocator_delete", "the CPU has no such allocator"),
    # Graphs
    "graph_pool_handle": constant(_HostPool.id),
    "make_graphed_callables": lambda callables, *args, **kwargs: callables,
    **_refusing("NPUGraph graph", "the CPU cannot capture a graph. Run the model eagerly, or on a GPU"),
}

_CUDA_NAMES = {"NPUGraph": "CUDAGraph", "SyncLaunchStream": "Stream", "ExternalEvent": "Event"}


# ---- what only the vendor has ----


class _CubeMathType(enum.IntEnum):
    """The vendor's choices of precision for matmuls."""

    KEEP_DTYPE = 0
    ALLOW_FP32_DOWN_PRECISION = 1
    USE_FP16 = 2
    USE_HF32 = 3
    USE_FP32_ADD = 4
    FORCE_GRP_ACC_FOR_FP32 = 4


class _Marks:
    """`mstx`, which marks ranges for the vendor's profiler."""

    mark = range_end = staticmethod(_nothing)
    range_start = range_push = range_pop = staticmethod(constant(0))
    mstx_range = staticmethod(constant(lambda function: function))


def _overflows(grad: torch.Tensor | float) -> bool:
    return not torch.as_tensor(grad).float().sum().isfinite()


def _on_the_device(function: Callable[..., Any], *args: Any) -> Any:
    return function(devices.actual_type(), *args)


def _set_compile_mode(jit_compile: bool = False) -> None:
    ON_ANY_DEVICE["is_jit_compile_false"] = constant(not jit_compile)


def _set_deterministic_level(level: int) -> None:
    if torch.are_deterministic_algorithms_enabled() != (level > 0):
        torch.use_deterministic_algorithms(level > 0)


ON_ANY_DEVICE: dict[str, Any] = {
    "is_available": constant(True),
    "get_soc_version": constant(_ATLAS_A2),
    "get_cann_version": constant(""),
    "native_device": "npu",
    "mstx": _Marks,
    # Precision, with the vendor's defaults
    "CubeMathType": _CubeMathType,
    "config": SimpleNamespace(allow_internal_format=False),
    "conv": SimpleNamespace(allow_hf32=True),
    "matmul": SimpleNamespace(allow_hf32=False, cube_math_type=None),
    "set_deterministic_level": _set_deterministic_level,
    **_each(lambda tensor: tensor, "enable_deterministic_with_backward disable_deterministic_with_backward"),
    "get_amp_supported_dtype": lambda: [torch.float16, torch.bfloat16, torch.float32],
    **{
        name: functools.partial(_on_the_device, getattr(torch, name))
        for name in ("is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype")
    },
    # Overflow gives Inf, so there is no flag for it
    "is_support_inf_nan": constant(True),
    "is_force_overflow_check": constant(False),
    "npu_check_overflow": _overflows,
    "clear_npu_overflow_flag": _nothing,
    **_refusing("get_npu_overflow_flag", "overflow gives Inf here and sets no flag. Use npu_check_overflow"),
    # How kernels are chosen, launched and inspected
    "set_compile_mode": _set_compile_mode,
    "is_jit_compile_false": constant(True),
    "set_mm_bmm_format_nd": _nothing,
    "get_mm_bmm_format_nd": constant(True),
    **_setting("set_task_queue_enable", "get_task_queue_enable", 1),
    **_setting("use_compatible_impl", "are_compatible_impl_enabled", False),
    **_each(_nothing, "set_option set_aoe set_op_timeout_ms init_dump set_dump finalize_dump"),
    **_each(_nothing, "set_device_limit set_stream_limit reset_stream_limit"),
    **_each(lambda *args, **kwargs: {"cube_core_num": 1, "vector_core_num": 1}, "get_device_limit get_stream_limit"),
    **_each(_nothing, "super_kernel_scope_begin super_kernel_scope_end host_empty_cache empty_virt_addr_cache"),
    **_each(constant(0), "stress_detect check_uce_in_memory"),
    "NpuGraphOpHandler": type("NpuGraphOpHandler", (), {}),
    "register_npu_graph_handler": constant(lambda handler: handler),
    **_refusing(
        "graph_task_group_begin graph_task_group_end graph_task_update_begin graph_task_update_end",
        "only an NPU can update a captured graph. Run the model eagerly",
    ),
    **_refusing(
        "npurt stop_device restart_device NPUPluggableAllocator change_current_allocator "
        "obfuscation_initialize obfuscation_calculate obfuscation_finalize",
        "it needs the vendor's runtime. Leave the call out of the golden run",
    ),
}
