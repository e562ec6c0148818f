"""The modules `torch_npu` and `torch.npu` for a machine without an NPU."""

import enum
import functools
import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from probe.fallbacks import accelerate_ranks, device_api, devices, dtypes, registration, training
from probe.fallbacks.device_api import constant
from probe.fallbacks.kernel import kernel

_TRANSFER = "torch_npu.contrib.transfer_to_npu"
# The vendor's modules whose names `torch.npu` has too.
_DEVICE_MODULES = ("autocast_utils", "graphs", "memory", "npu_config", "random", "streams", "utils")
_DTYPES = "*, int? customize_dtype=None, int? input_dtype=None"


class _Format(enum.IntEnum):
    """The vendor's storage formats."""

    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33


def install() -> None:
    """The fused ops are added by the caller."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "torch_npu"]:
        del sys.modules[name]  # what an unusable torch_npu left behind
    _module(
        "torch_npu",
        __version__=f"{torch.__version__.partition('+')[0]}+fallback",
        Format=_Format,
        get_npu_format=constant(_Format.ND),
        **dtypes.VENDOR_CODES,
        **_casts(),
    )
    vars(torch)["npu"] = _device_module("npu")
    for name in _DEVICE_MODULES:
        _device_module(f"npu.{name}")
    sys.modules["torch.npu.amp"] = _module(
        "torch_npu.npu.amp",
        autocast=training.Autocast,
        GradScaler=training.GradScaler,
        custom_fwd=functools.partial(torch.amp.custom_fwd, device_type="npu"),
        custom_bwd=functools.partial(torch.amp.custom_bwd, device_type="npu"),
    )
    _module(
        "torch_npu.optim",
        NpuFusedAdam=training.NpuFusedAdam,
        NpuFusedAdamW=training.NpuFusedAdamW,
        NpuFusedSGD=training.NpuFusedSGD,
    )
    has_hccl = constant(torch.distributed.is_available())
    _module("torch_npu.distributed", is_hccl_available=has_hccl)
    vars(torch.distributed)["is_hccl_available"] = has_hccl
    _module("torch_npu.contrib")
    sys.meta_path.append(_TransferFinder())
    accelerate_ranks.join_on_the_cpu()


def _casts() -> dict[str, Any]:
    """Ops, so that they make the records that they make on an NPU.

    They are not in support_ops/fallbacks.yaml, since on an NPU they must never be swapped: other kernels need their
    formats, and `Tensor.to` is itself built on the dtype cast.
    """
    return {
        "npu_dtype_cast": registration.provide(
            "npu_dtype_cast", npu_dtype_cast, default="(Tensor input, int dtype, int? input_dtype=None) -> Tensor"
        ),
        "npu_format_cast": registration.provide(
            "npu_format_cast",
            lambda input, *args, **kwargs: input,
            default=f"(Tensor input, int acl_format, {_DTYPES}) -> Tensor",
            Tensor=f"(Tensor input, Tensor dst, {_DTYPES}) -> Tensor",
        ),
        "npu_format_cast_": registration.provide(
            "npu_format_cast_",
            _format_cast_in_place,
            default=f"(Tensor(a!) input, Tensor src, {_DTYPES}) -> Tensor(a!)",
            acl_format=f"(Tensor(a!) input, int acl_format, {_DTYPES}) -> Tensor(a!)",
        ),
    }


@kernel
def npu_dtype_cast(input: torch.Tensor, dtype: int, input_dtype: int | None = None) -> torch.Tensor:
    return input.to(dtypes.dtype_of(dtype, input.dtype))


def _format_cast_in_place(input: torch.Tensor, source: torch.Tensor | int, **_: Any) -> torch.Tensor:
    """Given a tensor, it copies that one's values into its own format."""
    return input.copy_(source) if isinstance(source, torch.Tensor) else input


class _TransferFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Importing this module makes "cuda" mean the NPU."""

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == _TRANSFER else None

    def exec_module(self, module: ModuleType) -> None:
        if devices.actual_type() == "cpu":
            devices.redirect_cuda_too()
            # Torch relies on these two. Where Lightning has it ask NVML, `is_available` would count our one device.
            truths = {"is_initialized": torch.cuda.is_initialized, "is_available": constant(False)}
            shared = {name: value for name, value in device_api.ON_THE_CPU.items() if hasattr(torch.cuda, name)}
            vars(torch.cuda).update(shared | truths)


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


def _device_module(name: str) -> ModuleType:
    """It can be imported from under torch_npu or torch. Its contents depend on the device, which is chosen late."""

    def content(attribute: str) -> Any:
        if not attribute.startswith("_"):
            try:
                return device_api.lookup(attribute)
            except KeyError:
                pass
        return _missing(f"torch.{name}", attribute)

    module = sys.modules[f"torch.{name}"] = _module(f"torch_npu.{name}", __getattr__=content)
    return module


def _missing(module: str, name: str) -> Any:
    remedy = " To give an op a fallback, name a function in npu_fallback_map." if name.startswith("npu_") else ""
    raise AttributeError(f"{module}.{name} is not in the stand-in that npu_fallback gives for torch_npu.{remedy}")
