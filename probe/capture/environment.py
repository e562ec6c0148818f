"""The settings of a run that can change its numbers, or help to explain them."""

import functools
import importlib.metadata
import os
import platform
import sys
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
_KNOWN = ("torch", "torch_npu", "probe")  # packages whose releases the header has under other keys


def numerics_settings() -> dict[str, Any]:
    return device_settings() | devices.read_settings(_READERS)


def device_settings() -> dict[str, Any]:
    with torch_internals.unobserved():
        return devices.settings()


def program_settings() -> dict[str, Any]:
    """What may explain a verdict, though none depends on it. It can change during a step."""
    return devices.read_settings({"packages": lambda: _packages(len(sys.modules)), "seed_used": _seed_is_used})


def arguments() -> dict[str, Any]:
    """They may hold secrets, so they belong in the header, which is redacted."""
    return {"arguments": [str(word) for word in getattr(sys, "argv", ())[1:]]}


def _seed_is_used() -> bool:
    """Whether anything may have been drawn since torch was seeded. Asking an accelerator could make it wait."""
    if devices.any_is_started():
        return True
    with torch_internals.unobserved():
        untouched = torch.Generator().manual_seed(torch.initial_seed())
        return not torch.equal(untouched.get_state(), torch.default_generator.get_state())


@functools.lru_cache(maxsize=1)
def _packages(_module_count: int) -> list[str]:
    """Each loaded package, as "name release". The argument renews the cache after an import."""
    names = (name for name in list(sys.modules) if "." not in name and not name.startswith("_"))
    releases = {name: _release(name) for name in names if name not in sys.stdlib_module_names and name not in _KNOWN}
    return sorted(f"{name} {release}" for name, release in releases.items() if release)


def _release(name: str) -> str | None:
    """It runs none of the package's code: a lazy module would load itself if it were asked for an attribute."""
    try:
        attributes = object.__getattribute__(sys.modules.get(name), "__dict__")
    except AttributeError:
        return None
    if isinstance(release := attributes.get("__version__"), str):
        return str(release)
    is_installed = "-packages" in str(attributes.get("__file__"))  # and not the program's own file of that name
    return _installed_release(name) if is_installed else None


@functools.cache
def _installed_release(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except (importlib.metadata.PackageNotFoundError, OSError, ValueError, KeyError):
        return None
