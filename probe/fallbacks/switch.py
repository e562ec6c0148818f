"""Puts the setting `npu_fallback` into effect, for the whole process.

With a usable NPU, the chosen ops are swapped until another debugger wants otherwise. Without one, a stand-in for
torch_npu is installed for good, since the program then depends on it.
"""

import contextlib
import functools
import importlib
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from probe import op_facts
from probe.config.recording import Config
from probe.devices import npu_import
from probe.errors import ProbeError, suggest
from probe.fallbacks import devices, registration, stand_in
from probe.hooks.patches import Patches


@dataclass
class _State:
    """Which fallbacks the process has in use."""

    paths: dict[str, str] = field(default_factory=dict)  # of the fallbacks in use, by op
    patches: Patches = field(default_factory=Patches)
    stands_in: bool = False


_state = _State()


def prepare(config: Config) -> None:
    """As a debugger is made."""
    npu_import.stop_intercepting()
    if isinstance(config.npu_fallback, tuple) and not _state.stands_in and not _npu_is_usable():
        # A list is meant for an NPU, and the program may yet register its backend by other means.
        _chosen(config)
        npu_import.intercept(functools.partial(apply, config))
    else:
        apply(config)


def apply(config: Config) -> None:
    """As each step begins. It costs nothing if all is as wanted."""
    if not config.npu_fallback:
        if not _state.stands_in:
            _use({})
        return
    npu_import.stop_intercepting()
    chosen = _chosen(config)
    if not _state.stands_in and not _npu_is_usable():
        devices.redirect()
        stand_in.install()
        _state.stands_in = True
    if _state.stands_in:
        _use(_all_paths(config))
        return
    missing = [name for name in chosen if not registration.exists(name)]
    if missing and config.npu_fallback is not True:
        raise ProbeError(f"npu_fallback names {missing[0]!r}, which this release of torch_npu lacks. Leave it out.")
    _use({name: path for name, path in chosen.items() if name not in missing})


def settings() -> dict[str, Any]:
    """For a step's header."""
    return {"npu_fallback": _state.stands_in or sorted(_state.paths)} if _state.paths else {}


def description() -> str | None:
    """What a reader of the dump is told."""
    if not _state.paths:
        return None
    shipped = op_facts.table("fallbacks")
    own = "".join(f"; {name} ran as {path}" for name, path in _state.paths.items() if path != shipped.get(name))
    if _state.stands_in:
        return f'no NPU was used: fused NPU ops ran as fallbacks, and device "npu" meant {devices.actual_type()}{own}'
    return f"these ops ran as fallbacks, and not on their NPU kernels: {', '.join(sorted(_state.paths))}{own}"


def _all_paths(config: Config) -> dict[str, str]:
    return {**op_facts.table("fallbacks"), **dict(config.npu_fallback_map)}


def _chosen(config: Config) -> dict[str, str]:
    paths = _all_paths(config)
    if not isinstance(config.npu_fallback, tuple):
        return paths
    for name in config.npu_fallback:
        if name not in paths:
            raise ProbeError(
                f"npu_fallback names {name!r}, which has no fallback. {suggest(name, paths)} "
                "npu_fallback_map adds one of your own."
            )
    return {name: paths[name] for name in config.npu_fallback}


def _use(paths: dict[str, str]) -> None:
    if paths == _state.paths:
        return
    functions = {name: _imported(name, path) for name, path in paths.items()}
    _state.patches.clear()
    _state.paths = {}
    for name, function in functions.items():
        registration.substitute(_state.patches, name, function)
        if _state.stands_in:
            vars(sys.modules["torch_npu"]).setdefault(name, getattr(torch.ops.npu, name))
    _state.paths = paths


def _imported(name: str, path: str) -> Callable[..., Any]:
    try:
        function = pkgutil.resolve_name(path)
    except (AttributeError, ImportError, ValueError) as error:
        problem = f"was not found ({error})"
    else:
        if callable(function):
            return function  # type: ignore[no-any-return]
        problem = "is not a function"
    raise ProbeError(
        f"The fallback of {name}, {path!r}, {problem}. Give the import path of a function, such as 'my_ops.swiglu'."
    )


def _npu_is_usable() -> bool:
    """That torch_npu is installed proves nothing: without the vendor's toolkit or a card it fails in many ways."""
    if not hasattr(torch, "npu"):
        with contextlib.suppress(Exception):
            importlib.import_module("torch_npu")
    try:
        return bool(vars(torch)["npu"].is_available())
    except Exception:
        return False
