"""Runs a `Plan`, and sets the probe up at the program's `import torch`."""

import atexit
import contextlib
import functools
import importlib.abc
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from probe.devices import npu_import
from probe.errors import ProbeError, warn
from probe.launch import Plan, script


def run(plan: Plan) -> int:
    """Returns the program's exit status, unless it exits by itself."""
    if plan.exit_after and not plan.config.step.ranges:
        raise ProbeError("--exit-after needs to know the last step. Add --step, such as --step 0-2.")

    importlib.import_module("probe.compat")
    if_never_run = contextlib.ExitStack()  # a missing script needs no warning that nothing was recorded

    def begin() -> None:
        from probe.launch.steps import StepFinder

        atexit.unregister(_warn_without_torch)  # a refusal here would undo the import of torch
        if_never_run.callback(StepFinder(plan).cancel)

    if plan.config.npu_fallback and "torch" not in sys.modules:
        npu_import.before_torch()
    # The program may set variables such as OMP_NUM_THREADS, which torch reads only as it is imported.
    if plan.seed is not None or plan.rm_dropout or "torch" in sys.modules:
        script.search_beside(plan.program, is_module=plan.is_module)  # the config may name functions that are there
        begin()
    else:
        sys.meta_path.insert(0, _AfterTorch(begin))
    if_never_run.callback(atexit.unregister, atexit.register(_warn_without_torch))
    try:
        return script.run(plan.program, plan.arguments, is_module=plan.is_module)
    except ProbeError:
        if_never_run.close()
        raise


def _warn_without_torch() -> None:
    if "torch" not in sys.modules:
        warn("nothing was recorded: the program never imported torch in this process.")


class _AfterTorch(importlib.abc.MetaPathFinder):
    """An import hook that calls back once torch is imported, and no module of the probe's is half imported."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._loading = 0

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch" and not name.startswith("probe."):
            return None
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:  # it may only be looked up, and imported later
            vars(spec.loader)["exec_module"] = functools.partial(self._load, spec.loader.exec_module)
        return spec

    def _load(self, load: Callable[[ModuleType], None], module: ModuleType) -> None:
        self._loading += 1
        try:
            load(module)
        finally:
            self._loading -= 1
        if not self._loading and "torch" in sys.modules and self in sys.meta_path:
            sys.meta_path.remove(self)
            self._callback()
