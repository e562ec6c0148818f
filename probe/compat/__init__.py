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

# Each module that we answer for, with the module of ours that has its names.
_MODULES: dict[str, tuple[str, list[str]]] = {
    "msprobe": ("probe", []),
    "msprobe.pytorch": ("probe", ["PrecisionDebugger", "module_dump", "module_dump_end", "seed_all"]),
    "msprobe.core": ("probe", []),
    "msprobe.core.monitor_v2": ("probe", []),
    "msprobe.core.monitor_v2.trainer": ("probe.monitor", ["TrainerMonitorV2"]),
}
_OFFERED = "; ".join(f"{', '.join(names)} from {module}" for module, (_, names) in _MODULES.items() if names)
_LACKING = {"AclGraphDumper", "TrainerMon", "acl_save", "random_save", "set_fx_dump_config", "set_ge_dump_config"}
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
        home, names = _MODULES[module.__name__]
        ours = importlib.import_module(home)
        vars(module).update({name: getattr(ours, name) for name in names}, __all__=names)
        vars(module)["__getattr__"] = functools.partial(_missing_attribute, module.__name__)


def _missing_attribute(module: str, name: str) -> Any:
    """`from ... import` would replace the message of an AttributeError, which all other look-ups need."""
    if name in _LACKING:
        raise _refusal(f"{module}.{name}")
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def _refusal(name: str) -> ModuleNotFoundError:
    return ModuleNotFoundError(
        f"precision-probe stands in for mindstudio-probe in this process, and has no {name}. It has {_OFFERED}. "
        "For anything else, run the script with plain `python` and without `import probe.compat`.",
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
