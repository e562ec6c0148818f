"""The settings of a run that can change its numbers."""

import os
import platform
from typing import Any

import torch

from probe import devices, torch_internals

_READERS = {
    "torch": lambda: str(torch.__version__),
    "python": platform.python_version,
    "PYTHONHASHSEED": lambda: os.environ.get("PYTHONHASHSEED"),
    "default_dtype": lambda: str(torch.get_default_dtype()).removeprefix("torch."),
    "deterministic": torch.are_deterministic_algorithms_enabled,
    "seed": torch.initial_seed,
}


def numerics_settings() -> dict[str, Any]:
    with torch_internals.unobserved():
        return devices.settings() | devices.read_settings(_READERS)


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
