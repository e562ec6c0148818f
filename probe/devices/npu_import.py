"""Lets `npu_fallback` be set up at a program's `import torch_npu`. Does not import torch."""

import importlib
import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_NAME = "torch_npu"


class _Interceptor(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An import hook for torch_npu."""

    def __init__(self, prepare: Callable[[], object]) -> None:
        self._prepare = prepare

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name == _NAME else None

    def exec_module(self, module: ModuleType) -> None:
        """An import gives whatever `sys.modules` holds after this."""
        stop_intercepting()
        del sys.modules[_NAME]
        self._prepare()
        importlib.import_module(_NAME)


def intercept(prepare: Callable[[], object]) -> None:
    """Call `prepare` when torch_npu is first imported, before it is looked for."""
    stop_intercepting()
    sys.meta_path.insert(0, _Interceptor(prepare))


def stop_intercepting() -> None:
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _Interceptor)]


def before_torch() -> None:
    """For a process that has yet to import torch, and will make a debugger as soon as it does."""
    if _NAME not in sys.modules and importlib.util.find_spec(_NAME):
        # Without the vendor's toolkit, loading it makes `import torch` fail. The debugger tries it by itself.
        os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    intercept(lambda: importlib.import_module("torch"))
