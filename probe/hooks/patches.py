"""Changes to torch that can be taken back, for good or for a while."""

import importlib.abc
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_ABSENT = object()
Function = Callable[..., Any]
Undo = Callable[[], None]


class Patches:
    """A set of changes that are made, lifted and undone together."""

    def __init__(self) -> None:
        self._changes: list[Callable[[], Undo]] = []
        self._undos: list[Undo] = []
        self._lifts = 0

    @property
    def is_empty(self) -> bool:
        return not self._changes

    def add(self, change: Callable[[], Undo]) -> None:
        """`change` makes a change and returns the way back. It runs again after each `lift`."""
        self._changes.append(change)
        if not self._lifts:
            self._undos.append(change())

    def wrap(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        """Replace an attribute by `make(original)`."""
        self.add(lambda: _replace(owner, name, make(getattr(owner, name))))

    def after_import(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        """Call `patch` with a module of another package: now, or as soon as the program imports it."""
        if name in sys.modules:
            patch(sys.modules[name])
        else:
            self.add(_ImportHook(name, patch).install)

    def lift(self) -> None:
        """Leave torch untouched until `lower`. The two nest."""
        self._lifts += 1
        self._undo()

    def lower(self) -> None:
        self._lifts -= 1
        if not self._lifts:
            self._undos = [change() for change in self._changes]

    def clear(self) -> None:
        self._changes.clear()
        self._undo()

    def _undo(self) -> None:
        while self._undos:
            self._undos.pop()()


def _replace(owner: Any, name: str, replacement: Any) -> Undo:
    original = vars(owner).get(name, _ABSENT)
    setattr(owner, name, replacement)

    def undo() -> None:
        if vars(owner).get(name) is not replacement:
            return  # someone patched on top of ours, which stays beneath theirs and does nothing
        if original is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, original)

    return undo


class _ImportHook(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Hands over a module as soon as it has been imported in the usual way."""

    def __init__(self, name: str, on_import: Callable[[ModuleType], None]) -> None:
        self._name, self._on_import = name, on_import

    def install(self) -> Undo:
        sys.meta_path.insert(0, self)
        return self._remove

    def _remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == self._name else None
        if spec is not None:
            spec.loader, spec.loader_state = self, spec.loader
        return spec

    def exec_module(self, module: ModuleType) -> None:
        spec = module.__spec__
        assert spec is not None
        loader = spec.loader_state
        spec.loader, spec.loader_state, module.__loader__ = loader, None, loader
        loader.exec_module(module)
        self._on_import(module)
