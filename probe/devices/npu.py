"""Ascend NPUs. Only `load` imports torch_npu, since an installed one may well be unusable."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import sys
from typing import TYPE_CHECKING, Any

from probe.devices.base import Device, OperandFormats, Settings, read_settings

if TYPE_CHECKING:
    import torch

_PLAIN_FORMATS = (0, 1, 2, 30)  # NCHW, NHWC, ND, NCDHW
# These are read when a library starts. mindstudio-probe's `seed_all` sets them whatever its `mode`.
_DETERMINISM_VARIABLES = {
    "ATB_LLM_LCOC_ENABLE": "0",
    "CLOSE_MATMUL_K_SHIFT": "1",
    "HCCL_DETERMINISTIC": "true",
    "LCCL_DETERMINISTIC": "1",
}
# HF32 is allowed for as TF32, which has float32's range and a mantissa that is no longer.
_HF32 = "tf32"
_CUBE_MATH_FORMATS = {
    "KEEP_DTYPE": None,
    "ALLOW_FP32_DOWN_PRECISION": "float16",  # or HF32, on the chips that have it
    "USE_FP16": "float16",
    "USE_HF32": _HF32,
    "FORCE_GRP_ACC_FOR_FP32": None,
    "USE_FP32_ADD": None,
}
_FIRST_SOC_WITH_FLOAT32 = 220  # Ascend 910B1. Earlier chips multiply float32 matrices in float16.
# The task queue raises the first of these once, in whichever call comes next, and then drops every launch in silence.
# The others are a kernel that failed as it ran, and the faults of a card or its links.
_DEFERRED_ERRORS = re.compile(
    "The Inner error is reported as above|ACL stream synchronize failed|UCE ERROR|HBM MULTI BIT ECC ERROR|FORCE STOP"
    "|SUSPECT (MEM|REMOTE) ERROR|HCCS LINK ERROR|HCCL OP RETRY FAILED"
)


class Npu(Device):
    """A device of torch_npu's."""

    numerics_variables = (*_DETERMINISM_VARIABLES, "INF_NAN_MODE_ENABLE", "INF_NAN_MODE_FORCE_DISABLE")

    def __init__(self) -> None:
        super().__init__("npu")

    def load(self) -> None:
        if self.backend is None:
            with contextlib.suppress(ImportError):
                importlib.import_module("torch_npu")

    def is_started(self) -> bool:
        return self._is_real() and super().is_started()

    def settings(self) -> dict[str, Any]:
        found = read_settings({"torch_npu": lambda: str(sys.modules["torch_npu"].__version__)})
        if not self._is_real():
            return found
        npu = self.backend
        found |= read_settings(
            {
                "hf32_conv": lambda: npu.conv.allow_hf32,
                "hf32_matmul": lambda: npu.matmul.allow_hf32,
                "cube_math_type": lambda: npu.matmul.cube_math_type.name,
                "allow_internal_format": lambda: {"enable": True, "disable": False}[_option("ALLOW_INTERNAL_FORMAT")],
            }
        )
        if self.is_started():
            found |= read_settings(
                {
                    "npu": lambda: npu.get_device_name(),
                    "cann": lambda: npu.utils.get_cann_version() or None,
                    "jit_compile": lambda: not npu.is_jit_compile_false(),
                    "fp32_as_fp16": self._multiplies_in_float16,
                    "saturates_overflow": lambda: not npu.utils.is_support_inf_nan(),
                }
            )
        return found

    def operand_formats(self, settings: Settings) -> OperandFormats:
        convolutions = _HF32 if settings.get("hf32_conv", True) else None
        matmuls = _HF32 if settings.get("hf32_matmul", False) else None
        if settings.get("fp32_as_fp16"):
            convolutions = matmuls = "float16"
        matmuls = _CUBE_MATH_FORMATS.get(settings.get("cube_math_type", ""), matmuls)
        formats = {"matmuls": matmuls, "convolutions": convolutions}
        return {kind: name for kind, name in formats.items() if name is not None}

    def precision_statements(self, settings: Settings) -> list[str]:
        lines = [
            f"torch.npu.conv.allow_hf32 = {bool(settings.get('hf32_conv', True))}",
            f"torch.npu.matmul.allow_hf32 = {bool(settings.get('hf32_matmul', False))}",
        ]
        if (cube_math_type := settings.get("cube_math_type")) in _CUBE_MATH_FORMATS:
            lines.append(f"torch.npu.matmul.cube_math_type = torch.npu.CubeMathType.{cube_math_type}")
        if "fp32_as_fp16" in settings:
            mode = "allow_fp32_to_fp16" if settings["fp32_as_fp16"] else "must_keep_origin_dtype"
            lines.append(f"torch.npu.set_option({{'ACL_PRECISION_MODE': {mode!r}}})")
        return lines

    def make_repeatable(self, *, deterministic: bool) -> None:
        """A script may call `seed_all` before it imports torch_npu, so one that is installed counts."""
        is_loaded = self.backend is not None or "torch_npu" in sys.modules
        if deterministic or is_loaded or importlib.util.find_spec("torch_npu"):
            for variable, value in _DETERMINISM_VARIABLES.items():
                os.environ.setdefault(variable, value)

    def profiler(self) -> Any:
        """A program that trains on an NPU has imported torch_npu. The stand-in for it has no profiler."""
        torch_npu = sys.modules.get("torch_npu")
        npu = self.backend or getattr(torch_npu, "npu", None)
        return getattr(torch_npu, "profiler", None) if npu is None or npu.is_available() else None

    def graph_class(self) -> type | None:
        return getattr(self.backend, "NPUGraph", None) if self._is_real() else None

    def is_deferred_error(self, error: Exception) -> bool:
        return _DEFERRED_ERRORS.search(str(error)) is not None

    def has_private_format(self, tensor: torch.Tensor) -> bool:
        format_of = getattr(sys.modules.get("torch_npu"), "get_npu_format", None)
        if format_of is None:
            return False
        try:
            return int(format_of(tensor)) not in _PLAIN_FORMATS
        except (RuntimeError, TypeError, ValueError):  # it launches nothing, so this is no error of the queue's
            return True  # what suits a private format suits any

    def may_compute_summaries(self) -> bool:
        """In saturation mode a loss scaler reads a flag of the whole device, which an overflow of ours would raise."""
        mode = read_settings({"has_inf": lambda: self.backend.utils.is_support_inf_nan()})
        return bool(mode.get("has_inf", True)) and os.environ.get("FORCE_OVERFLOW_CHECK") != "1"

    def _is_real(self) -> bool:
        """False also under `npu_fallback`, where `torch.npu` stands for another device."""
        from probe import torch_internals

        return self.backend is not None and torch_internals.plugin_device_type() == self.type

    def _multiplies_in_float16(self) -> bool:
        modes = {"allow_fp32_to_fp16": True, "must_keep_origin_dtype": False}
        is_old_chip = self.backend.utils.get_soc_version() < _FIRST_SOC_WITH_FLOAT32
        return bool(modes.get(_option("ACL_PRECISION_MODE"), is_old_chip))


def _option(name: str) -> str:
    """What `torch.npu.set_option` was given, for which there is no public getter. Empty if it is not set."""
    value: bytes | None = sys.modules["torch_npu"]._C._npu_getOption(name)
    return (value or b"").decode()
