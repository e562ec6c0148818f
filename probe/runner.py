"""`msprobe dump`: runs an unedited program under the probe."""

import importlib.abc
import importlib.util
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from probe.config import load_config
from probe.errors import ProbeError, warn


@dataclass(frozen=True)
class Plan:
    program: str
    is_module: bool
    arguments: Sequence[str]
    config_path: str | None
    settings: dict[str, Any]
    seed: int | None = None
    rm_dropout: bool = False
    from_start: bool = False
    step_on: str = "optimizer"
    exit_after: bool = False

    @property
    def command(self) -> list[str]:
        """What to add to `msprobe dump` to run this again."""
        options = ["--seed", str(self.seed)] * (self.seed is not None) + ["--rm-dropout"] * self.rm_dropout
        options += ["--from-start"] * self.from_start + ["--step-on", self.step_on] * (self.step_on != "optimizer")
        return [*options, *["-m"] * self.is_module, self.program, *self.arguments]


def run(plan: Plan) -> int:
    """Returns the program's exit status, unless it exits by itself."""
    config = load_config(plan.config_path, **plan.settings)
    if plan.exit_after and not config.step.ranges:
        raise ProbeError("--exit-after needs to know the last step. Add --step, such as --step 0-2.")
    sys.argv[:] = [plan.program, *plan.arguments]
    sys.path[0] = str(Path.cwd() if plan.is_module else Path(plan.program).resolve().parent)
    _check_program(plan)

    def begin() -> None:
        from probe.autopilot import Autopilot

        Autopilot(plan)

    # The program may set variables such as OMP_NUM_THREADS, which torch reads only as it is imported.
    if plan.seed is not None or plan.rm_dropout or "torch" in sys.modules:
        begin()
    else:
        sys.meta_path.insert(0, _AfterImport("torch", begin))
    try:
        if plan.is_module:
            runpy.run_module(plan.program, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(plan.program, run_name="__main__")
    except Exception as error:
        sys.last_value = error.with_traceback(_without_our_frames(error.__traceback__))
        sys.excepthook(type(error), error, error.__traceback__)
        return 1
    finally:
        if "torch" not in sys.modules:
            warn("nothing was recorded: the program never imported torch.")
    return 0


def _check_program(plan: Plan) -> None:
    if not plan.is_module and not os.path.lexists(plan.program):
        hint = " Leave out `python`." if Path(plan.program).name.startswith("python") else " For a module, use -m."
        raise ProbeError(f"The script {plan.program} does not exist.{hint}")
    if plan.is_module and not importlib.util.find_spec(plan.program.partition(".")[0] or "?"):
        raise ProbeError(f"There is no module named {plan.program}. Check its name, and that it is installed.")


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    while traceback is not None and traceback.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        traceback = traceback.tb_next
    return traceback


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name, self._callback = name, callback

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        if spec is not None and spec.loader is not None:  # it may only be looked up, and imported later
            load = spec.loader.exec_module

            def load_and_tell(module: ModuleType) -> None:
                load(module)
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                    self._callback()

            vars(spec.loader)["exec_module"] = load_and_tell
        return spec
