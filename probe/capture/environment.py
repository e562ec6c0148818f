"""The settings of a run that can change its numbers."""

import os
import platform
import sys
from typing import Any

import torch

from probe.capture import npu

# An allow-list, since the environment also holds secrets and a dump gets sent to vendors.
NUMERICS_VARIABLES = (
    "ATB_LLM_LCOC_ENABLE",
    "ATEN_CPU_CAPABILITY",
    "CLOSE_MATMUL_K_SHIFT",
    "CUBLAS_WORKSPACE_CONFIG",
    "DNNL_DEFAULT_FPMATH_MODE",
    "HCCL_DETERMINISTIC",
    "INF_NAN_MODE_ENABLE",
    "INF_NAN_MODE_FORCE_DISABLE",
    "LCCL_DETERMINISTIC",
    "MKL_CBWR",
    "NCCL_ALGO",
    "NCCL_PROTO",
    "NVIDIA_TF32_OVERRIDE",
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "ONEDNN_MAX_CPU_ISA",
    "PYTHONHASHSEED",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
)

_READERS = {
    "torch": lambda: str(torch.__version__),
    "torch_npu": lambda: str(sys.modules["torch_npu"].__version__),
    "python": platform.python_version,
    "cpu": lambda: f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
    "gpu": lambda: torch.cuda.get_device_name() if torch.cuda.is_initialized() else None,
    "threads": torch.get_num_threads,
    "default_dtype": lambda: str(torch.get_default_dtype()).removeprefix("torch."),
    "matmul_precision": torch.get_float32_matmul_precision,
    "tf32_matmul": lambda: torch.backends.cuda.matmul.allow_tf32,
    "tf32_cudnn": lambda: torch.backends.cudnn.allow_tf32,
    "reduced_precision_fp16": lambda: torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction,
    "reduced_precision_bf16": lambda: torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
    "deterministic": torch.are_deterministic_algorithms_enabled,
    "cudnn_deterministic": lambda: torch.backends.cudnn.deterministic,
    "cudnn_benchmark": lambda: torch.backends.cudnn.benchmark,
    "saturates_overflow": npu.saturates_overflow,
    "seed": torch.initial_seed,
}


def numerics_settings() -> dict[str, Any]:
    settings: dict[str, Any] = {name: os.environ[name] for name in NUMERICS_VARIABLES if name in os.environ}
    for name, read in _READERS.items():
        try:
            value = read()
        except (AttributeError, KeyError, RuntimeError):  # absent, or set through an API that this one cannot read
            continue
        if value is not None:
            settings[name] = value
    return settings


def current_rank() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    return _from_launcher("RANK", 0)


def world_size() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_world_size()
    return _from_launcher("WORLD_SIZE", 1)


def _from_launcher(variable: str, default: int) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else default
