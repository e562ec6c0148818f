"""Importing this makes mindstudio-probe's imports give our classes, here and in the processes started from here.

No package named `msprobe` is installed for that, so the real one can stay installed beside us. Does not import torch.
"""

import functools
import importlib
import importlib.abc
import multiprocessing.spawn
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from probe.errors import warn

__all__: list[str] = []

# Each module that we answer for, with its names and the modules of ours that have them.
_MODULES: dict[str, dict[str, str]] = {
    "msprobe": {},
    "msprobe.pytorch": dict.fromkeys(("PrecisionDebugger", "module_dump", "module_dump_end", "seed_all"), "probe")
    | {"TrainerMon": "probe.monitor"},
    "msprobe.pytorch.monitor": {},
    "msprobe.pytorch.monitor.module_hook": {"TrainerMon": "probe.monitor"},
    "msprobe.core": {},
    "msprobe.core.monitor_v2": {},
    "msprobe.core.monitor_v2.trainer": {"TrainerMonitorV2": "probe.monitor"},
}
_OFFERED = "; ".join(f"{', '.join(names)} from {module}" for module, names in _MODULES.items() if names)
_IN_EAGER_MODE = "run the model in eager mode (in vLLM, with enforce_eager), and record it with PrecisionDebugger"
# What to use in place of the names and modules that its manual describes, and we lack.
_INSTEAD = {
    "msprobe.pytorch.AclGraphDumper": _IN_EAGER_MODE,
    "msprobe.pytorch.acl_save": "run the model in eager mode, and call PrecisionDebugger.save()",
    "msprobe.pytorch.set_fx_dump_config": _IN_EAGER_MODE,
    "msprobe.pytorch.set_ge_dump_config": _IN_EAGER_MODE,
    "msprobe.pytorch.random_save": "every dump has the random ops, and `msprobe compare` names the first that differs",
    "msprobe.pytorch.compile_accuracy_checker": "give a compiled and an eager run to `msprobe compare`",
    "msprobe.pytorch.monitor.csv2tb": "set the monitor's format to tensorboard, or run `msprobe anomalies --html`",
    "msprobe.core.config_check": "`msprobe compare` shows the settings, arguments, releases and weights that differ",
    "msprobe.core.monitor": "`msprobe anomalies` puts a run's anomalies in order",
    "msprobe.mindspore": "on MindSpore, only TrainerMonitorV2 works, with the framework mindspore",
}
_FOR_CHILDREN = str(Path(__file__).absolute().parent / "for_children")


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """The importer of `msprobe` and its modules."""

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "msprobe":
            return None
        if name not in _MODULES:
            raise _refusal(name)
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        homes = _MODULES[module.__name__]
        ours = {name: getattr(importlib.import_module(home), name) for name, home in homes.items()}
        vars(module).update(ours, __all__=list(ours))
        vars(module)["__getattr__"] = functools.partial(_missing_attribute, module.__name__)


def _missing_attribute(module: str, name: str) -> Any:
    """`from ... import` would replace the message of an AttributeError, which all other look-ups need."""
    if f"{module}.{name}" in _INSTEAD:
        raise _refusal(f"{module}.{name}")
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def _refusal(name: str) -> ModuleNotFoundError:
    instead = f": {_INSTEAD[name]}." if name in _INSTEAD else f". It has {_OFFERED}."
    return ModuleNotFoundError(
        f"precision-probe stands in for mindstudio-probe in this process, and has no {name}{instead} "
        "To use the real one, run the script with plain `python` and without `import probe.compat`.",
        name=name,
    )


def _take_over() -> None:
    if loaded := [name for name in sys.modules if name.partition(".")[0] == "msprobe"]:
        warn("mindstudio-probe was imported before probe.compat, so the names taken from it so far are not ours.")
    for name in loaded:
        del sys.modules[name]
    sys.meta_path.insert(0, _Finder())


def _pass_on_to_children() -> None:
    """A new interpreter reads PYTHONPATH, but multiprocessing then hands it the `sys.path` of its parent."""
    known = os.environ.get("PYTHONPATH", "")
    if _FOR_CHILDREN not in known.split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (_FOR_CHILDREN, known)))
    prepare = multiprocessing.spawn.get_preparation_data

    @functools.wraps(prepare)
    def with_our_folder(name: str) -> dict[str, Any]:
        data = prepare(name)
        data["sys_path"].insert(1, _FOR_CHILDREN)
        return data

    multiprocessing.spawn.get_preparation_data = with_our_folder


_take_over()
_pass_on_to_children()
