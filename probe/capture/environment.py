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
    return device_settings() | devices.read_settings(_READERS)


def device_settings() -> dict[str, Any]:
    with torch_internals.unobserved():
        return devices.settings()
