"""What recording must know of torch_npu. It never imports it, since an installed one may well be unusable."""

import sys

import torch

_PLAIN_FORMATS = (0, 1, 2, 30)  # NCHW, NHWC, ND, NCDHW


def has_private_format(tensor: torch.Tensor) -> bool:
    """Such a tensor's storage is padded and tiled: it cannot be viewed or sliced, and its size tells nothing."""
    format_of = getattr(sys.modules.get("torch_npu"), "get_npu_format", None)
    if format_of is None or tensor.device.type != "npu":
        return False
    try:
        return int(format_of(tensor)) not in _PLAIN_FORMATS
    except (RuntimeError, TypeError, ValueError):
        return True  # what suits a private format suits any


def in_plain_format(tensor: torch.Tensor) -> torch.Tensor:
    """On the same device."""
    return tensor.detach().cpu().to(tensor.device) if has_private_format(tensor) else tensor


def saturates_overflow() -> bool | None:
    """Whether overflow gives the largest finite value, and NaN zero. None if there is no NPU in use to ask."""
    try:
        npu = sys.modules["torch_npu"].npu
        if hasattr(npu, "is_initialized") and not npu.is_initialized():
            return None  # asking could start the device before the program has chosen one
        return not npu.utils.is_support_inf_nan()
    except Exception:
        return None
