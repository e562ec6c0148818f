"""GPUs that torch calls "cuda"."""

import functools
import os
import re
from typing import TYPE_CHECKING, Any

from probe.devices.base import Device, OperandFormats, Settings, read_settings

if TYPE_CHECKING:
    import torch

# These come from a kernel that ran earlier, and every later call gets them too.
_KERNEL_ERRORS = re.compile(
    "device-side assert|illegal (memory access|instruction)|misaligned address|unspecified launch failure"
    "|launch timed out|hardware stack error|invalid program counter|uncorrectable (ECC|NVLink) error"
)


class Cuda(Device):
    """NVIDIA's GPUs, and AMD's under ROCm."""

    numerics_variables = (
        "CUBLAS_WORKSPACE_CONFIG",
        "NCCL_ALGO",
        "NCCL_PROTO",
        "NVIDIA_TF32_OVERRIDE",
        "NVTE_ALLOW_NONDETERMINISTIC_ALGO",
        "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    )

    def __init__(self) -> None:
        super().__init__("cuda")

    def settings(self) -> dict[str, Any]:
        import torch

        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        found = read_settings(
            {
                "tf32_matmul": lambda: _allows_tf32(matmul, matmul),
                "tf32_cudnn": lambda: _allows_tf32(getattr(cudnn, "conv", None), cudnn),
                "tf32_cudnn_rnn": lambda: _allows_tf32(getattr(cudnn, "rnn", None), cudnn),
                "reduced_precision_fp16": lambda: matmul.allow_fp16_reduced_precision_reduction,
                "reduced_precision_bf16": lambda: matmul.allow_bf16_reduced_precision_reduction,
                "cudnn_deterministic": lambda: cudnn.deterministic,
                "cudnn_benchmark": lambda: cudnn.benchmark,
            }
        )
        if found.get("tf32_cudnn_rnn") == found.get("tf32_cudnn"):  # most programs set the two together
            found.pop("tf32_cudnn_rnn", None)
        if self.is_started():
            found |= read_settings({"gpu": torch.cuda.get_device_name, "cuda": _toolkit})
        return found

    def operand_formats(self, settings: Settings) -> OperandFormats:
        if settings.get("NVIDIA_TF32_OVERRIDE") == "0":
            return {}
        formats: OperandFormats = {}
        precision = settings.get("matmul_precision")
        if settings.get("tf32_matmul", precision in ("high", "medium")):
            formats["matmuls"] = "bfloat16" if precision == "medium" else "tf32"
        if settings.get("tf32_cudnn", True):
            formats["convolutions"] = "tf32"
        if settings.get("tf32_cudnn_rnn", "convolutions" in formats):
            formats["recurrent"] = "tf32"
        return formats

    def precision_statements(self, settings: Settings) -> list[str]:
        formats = self.operand_formats(settings)
        precision = {"tf32": "high", "bfloat16": "medium"}.get(formats.get("matmuls", ""), "highest")
        return [
            f"torch.set_float32_matmul_precision({precision!r})",
            f"torch.backends.cudnn.allow_tf32 = {'convolutions' in formats or 'recurrent' in formats}",
        ]

    def make_repeatable(self, *, deterministic: bool) -> None:
        import torch

        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # read when cuBLAS starts
            torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False

    def graph_class(self) -> type | None:
        import torch

        return torch.cuda.CUDAGraph if torch.backends.cuda.is_built() else None

    def is_deferred_error(self, error: Exception) -> bool:
        return _KERNEL_ERRORS.search(str(error)) is not None

    @functools.cache  # noqa: B019 - there is one instance
    def triton_programs(self, device: "torch.device") -> int:
        import torch

        return int(torch.cuda.get_device_properties(device).multi_processor_count)  # one takes all its registers


def _allows_tf32(new_switch: Any, old_switch: Any) -> bool:
    """Once a program sets `fp32_precision`, which follows both kinds of switch, reading `allow_tf32` raises."""
    precision = getattr(new_switch, "fp32_precision", None)
    return bool(old_switch.allow_tf32 if precision is None else precision == "tf32")


def _toolkit() -> str | None:
    import torch

    return f"ROCm {torch.version.hip}" if torch.version.hip else torch.version.cuda
