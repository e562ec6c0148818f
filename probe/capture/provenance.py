"""Remembers which record produced the memory that a tensor shows, without keeping any tensor alive."""

import weakref
from typing import Any

from probe.store.schema import NONE

_MAX_VIEWS = 256
_UNKNOWN = (NONE, False)


class _Memory(weakref.ref[Any]):
    """Refers to a storage, since a weak reference to a tensor would break `torch.utils.swap_tensors`."""

    __slots__ = ("key", "last_write", "views")
    key: int
    last_write: int
    views: dict[Any, int]  # those that nothing has written to since they were recorded


class Provenance:
    def __init__(self) -> None:
        self._memories: dict[int, _Memory] = {}

    def origin(self, storage: Any, place: Any) -> tuple[int, bool]:
        """The row of the producer's output, and whether that was this very view and should still be equal to it."""
        memory = self._memories.get(id(storage))
        if memory is None:
            return _UNKNOWN
        row = memory.views.get(place)
        return (memory.last_write, False) if row is None else (row, True)

    def produced(self, storage: Any, place: Any, row: int, wrote: bool) -> None:
        if storage is None:
            return
        memory = self._memories.get(id(storage))
        if memory is None:
            memory = self._memories[id(storage)] = _Memory(storage, self._forget)
            memory.key, memory.last_write, memory.views = id(storage), row, {place: row}
        elif wrote:
            memory.last_write, memory.views = row, {place: row}
        else:
            if len(memory.views) >= _MAX_VIEWS:
                memory.views = {}
            memory.views.setdefault(place, row)  # a call that hands its input back has not produced it

    def overwritten(self, storage: Any) -> None:
        """By a call that was not recorded."""
        self._memories.pop(id(storage), None)

    def clear(self) -> None:
        self._memories.clear()

    def _forget(self, memory: _Memory) -> None:
        self._memories.pop(memory.key, None)
