"""The CPU, whose matmuls and convolutions oneDNN may run in TF32 or bfloat16."""

from typing import Any

from probe.devices.base import Device, OperandFormats, Settings, read_settings

_MATMUL_FORMATS = {"high": "tf32", "medium": "bfloat16"}
_ONEDNN_FORMATS = {"tf32": "tf32", "bf16": "bfloat16"}
_ONEDNN_SWITCHES = {"convolutions": "conv", "recurrent": "rnn"}


class Cpu(Device):
    """The host."""

    numerics_variables = (
        "ATEN_CPU_CAPABILITY",
        "DNNL_DEFAULT_FPMATH_MODE",
        "MKL_CBWR",
        "ONEDNN_DEFAULT_FPMATH_MODE",
        "ONEDNN_MAX_CPU_ISA",
    )

    def __init__(self) -> None:
        super().__init__("cpu")

    def settings(self) -> dict[str, Any]:
        import platform

        import torch

        return read_settings(
            {
                "cpu": lambda: f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
                "threads": torch.get_num_threads,
                "matmul_precision": _matmul_precision,
                "onednn_conv": lambda: _onednn_format("conv"),
                "onednn_rnn": lambda: _onednn_format("rnn"),
            }
        )

    def operand_formats(self, settings: Settings) -> OperandFormats:
        formats: OperandFormats = {}
        if matmuls := _MATMUL_FORMATS.get(settings.get("matmul_precision", "")):
            formats["matmuls"] = matmuls
        for kind, switch in _ONEDNN_SWITCHES.items():
            if lowered := _ONEDNN_FORMATS.get(settings.get(f"onednn_{switch}", "")):
                formats[kind] = lowered
        return formats

    def precision_statements(self, settings: Settings) -> list[str]:
        precision = settings.get("matmul_precision")
        lines = [f"torch.set_float32_matmul_precision({precision if precision in _MATMUL_FORMATS else 'highest'!r})"]
        for switch in _ONEDNN_SWITCHES.values():
            if (lowered := settings.get(f"onednn_{switch}")) in _ONEDNN_FORMATS:
                lines.append(f"torch.backends.mkldnn.{switch}.fp32_precision = {lowered!r}")
        return lines


def _matmul_precision() -> str:
    import torch

    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # the program uses `fp32_precision`, which has a switch for each backend
        return {"tf32": "high", "bf16": "medium", None: "highest"}[_onednn_format("matmul")]


def _onednn_format(switch: str) -> str | None:
    import torch

    precision: str = getattr(torch.backends.mkldnn, switch).fp32_precision
    return precision if precision in _ONEDNN_FORMATS else None
