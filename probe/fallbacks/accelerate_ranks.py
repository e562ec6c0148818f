"""Has the ranks of a script that uses Accelerate, as Transformers' Trainer does, train together on the CPU.

Accelerate asks torch for its accelerator. Finding none, it would have each rank train alone.
"""

import functools
import importlib.abc
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

import torch

_STATE = "accelerate.state"


def join_on_the_cpu() -> None:
    """Never imports Accelerate. Counting the GPUs does not start one."""
    if "LOCAL_RANK" not in os.environ or torch.cuda.device_count():
        return
    if _STATE in sys.modules:
        _adapt(sys.modules[_STATE])
    else:
        sys.meta_path.insert(0, _Finder())


def _adapt(module: ModuleType) -> None:
    initialise = module.PartialState.__init__

    @functools.wraps(initialise)
    def on_the_cpu(state: Any, cpu: bool = False, **kwargs: Any) -> None:
        if kwargs.get("backend") in ("hccl", "nccl"):
            kwargs["backend"] = "gloo"
        initialise(state, True, **kwargs)

    module.PartialState.__init__ = on_the_cpu


class _Finder(importlib.abc.MetaPathFinder):
    """An import hook for Accelerate's state module."""

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _STATE else None
        if spec is not None and spec.origin is not None:
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    """Loads that module, and then adapts it."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _adapt(module)
