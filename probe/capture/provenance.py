"""Remembers which call produced the memory that a tensor shows, without keeping any tensor alive."""

import weakref
from typing import Any

from probe.store.schema import NONE

_MAX_VIEWS = 256  # that are remembered of one storage

# For each storage: the output that last wrote to it, and the output of each view that nothing has written to since.
# The key refers to the storage, since a weak reference to a tensor would break `torch.utils.swap_tensors`.
Memories = dict[weakref.ref[Any], tuple[int, dict[Any, int]]]


def origin_of(memories: Memories, storage: Any, place: Any) -> tuple[int, bool]:
    """The key of the producer's output, and whether that was this very view and should still be equal to it."""
    if storage is None or (memory := memories.get(weakref.ref(storage))) is None:
        return NONE, False
    last_write, views = memory
    return (views[place], True) if place in views else (last_write, False)


def note_output(memories: Memories, storage: Any, place: Any, output: int, is_written: bool) -> None:
    """`is_written`: the call has changed the tensor in place."""
    # The callback is no Python code: a Ctrl-C that came there would be swallowed.
    key = weakref.ref(storage, memories.pop)
    if is_written or (memory := memories.get(key)) is None:
        memories[key] = output, {place: output}
        return
    _, views = memory
    if len(views) >= _MAX_VIEWS:
        views.clear()
    views.setdefault(place, output)  # a call that hands its input back has not produced it


def forget(memories: Memories, storage: Any) -> None:
    """For a storage that an unrecorded call has changed."""
    if storage is not None:
        memories.pop(weakref.ref(storage), None)
