"""Runs a script or a module in this process, as `python` would have."""

import builtins
import importlib.util
import io
import os
import pkgutil
import shutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader, SourcelessFileLoader
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from probe.errors import ProbeError


class _NotFound(ProbeError):
    """There is no such program. Kept apart from the errors that the program itself may get from the probe."""


def run(name: str, arguments: Sequence[str], *, is_module: bool) -> int:
    """Returns the exit status, unless the program exits by itself.

    Unlike under `runpy`, the program stays `__main__` afterwards, for its threads and exit handlers.
    """
    sys.argv[:] = [name, *arguments]
    try:
        spec = _find_module(name) if is_module else _find_script(name)
        main = _install_main(spec, keep_spec=is_module or spec.name == "__main__")
        if is_module:
            sys.argv[0] = spec.origin or name
        exec(_code_of(spec), vars(main))
    except _NotFound:
        raise
    except (Exception, KeyboardInterrupt) as error:
        traceback = _without_our_frames(error.__traceback__)
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error.with_traceback(traceback), traceback
        sys.excepthook(type(error), error, traceback)
        if isinstance(error, KeyboardInterrupt):
            sys.excepthook = lambda *_: None
            raise  # only the interpreter can run the exit handlers and then die by SIGINT
        return 1
    return 0


def search_beside(name: str, *, is_module: bool) -> None:
    """Make the program's own modules importable ahead of `run`."""
    _search_first(Path.cwd() if is_module else Path(os.path.realpath(name)).parent)


def _find_script(name: str) -> ModuleSpec:
    path = Path(name).absolute()
    if not os.path.exists(path):  # noqa: PTH110 - `Path.exists` raises on a name that is too long
        hint = f"For a command, write `-- {name}`." if shutil.which(name) else "For a module, use -m."
        if path.name.startswith("python"):
            hint = "Leave out `python`, or put -- before it."
        raise _NotFound(f"The script {name} does not exist. {hint}")
    if path.suffix in (".sh", ".bash"):
        raise _NotFound(f"{name} is a shell script. Run it as a command: `msprobe dump -- bash {name}`.")
    if not os.access(path, os.R_OK):
        raise _NotFound(f"Cannot read {name}. Change its permissions.")
    if (folder := pkgutil.get_importer(str(path))) is not None:  # or a zip file
        _search_first(path)
        if (spec := folder.find_spec("__main__")) is None:
            raise _NotFound(f"{name} holds no __main__.py. Give a script.")
        return spec
    _search_first(path.resolve().parent)
    loader = SourcelessFileLoader if path.suffix == ".pyc" else SourceFileLoader
    return ModuleSpec("", loader("__main__", str(path)), origin=str(path))


def _find_module(name: str) -> ModuleSpec:
    _search_first(Path.cwd())
    spec = None
    if all(name.split(".")):
        try:
            spec = importlib.util.find_spec(name)  # runs the packages above it
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
    if spec is None:
        hint = "Leave out -m for a script." if name.endswith(".py") else "Check its name, and that it is installed."
        raise _NotFound(f"There is no module named {name}. {hint}")
    if spec.submodule_search_locations is not None and not (spec := importlib.util.find_spec(f"{name}.__main__")):
        raise _NotFound(f"The package {name} has no __main__.py. Name one of its modules.")
    return spec


def _search_first(folder: Path) -> None:
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = str(folder)


def _install_main(spec: ModuleSpec, *, keep_spec: bool) -> ModuleType:
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__file__=spec.origin, __cached__=None, __loader__=spec.loader, __builtins__=builtins)
    if keep_spec:
        vars(main).update(__spec__=spec, __package__=spec.parent, __cached__=spec.cached)
    return main


def _code_of(spec: ModuleSpec) -> Any:
    if not spec.name and isinstance(spec.loader, SourceFileLoader):  # a script leaves no __pycache__
        with io.open_code(spec.loader.path) as file:
            return compile(file.read(), spec.loader.path, "exec", dont_inherit=True)
    if (code := getattr(spec.loader, "get_code", lambda _: None)(spec.name or "__main__")) is None:
        raise _NotFound(f"The module {spec.name} has no Python code to run. Name another.")
    return code


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    while traceback is not None and traceback.tb_frame.f_globals is globals():
        traceback = traceback.tb_next
    return traceback
