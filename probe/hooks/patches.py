"""Changes to torch that can be taken back, for good or for a while."""

from collections.abc import Callable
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
