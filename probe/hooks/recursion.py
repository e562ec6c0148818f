"""Keeps the probe's frames from counting against the program's recursion limit.

The limit is raised by as much as those frames need, and no further: runaway recursion must still end in a
RecursionError before it overflows the C stack.
"""

import contextlib
import sys
import threading

from probe.hooks.patches import Patches, Undo

_FOR_OWN_WORK = 151  # beneath the innermost call. It is odd, so that a raised limit is no number that a program picks.
_FOR_EACH_CALL = 8  # the wrappers of one module or function, some of which Python counts twice
_HIGHEST = 2**31 - 1


class _Nesting(threading.local):
    """How many wrapped calls one thread is inside."""

    calls = 0


class _Room:
    """The limit that is in force, and the one that the program has chosen."""

    def __init__(self) -> None:
        self.is_wanted = False
        self.calls = 0  # the deepest nesting that there is room for
        self.raised = self._programs_own = 0
        self._earlier: dict[int, int] = {}  # a program may restore a limit that it has read while that was raised

    def widen(self, calls: int) -> None:
        if not self.is_wanted:
            return
        if (limit := sys.getrecursionlimit()) != self.raised:
            self._programs_own = self._earlier.get(limit, limit)
        self.calls = max(self.calls, calls)
        self.raised = min(self._programs_own + _FOR_OWN_WORK + _FOR_EACH_CALL * self.calls, _HIGHEST)
        self._earlier[self.raised] = self._programs_own
        sys.setrecursionlimit(self.raised)

    def open(self) -> Undo:
        self.is_wanted = True
        self.widen(0)
        return self._close

    def _close(self) -> None:
        self.is_wanted, self.calls = False, 0
        if sys.getrecursionlimit() == self.raised:
            with contextlib.suppress(RecursionError):  # the probe's frames are still on a deep stack
                sys.setrecursionlimit(self._programs_own)


_nesting, _room = _Nesting(), _Room()


def make_room(patches: Patches) -> None:
    patches.add(_room.open)


class _Nested:
    """For a wrapper whose frames stay on the stack while the program's code runs."""

    def __enter__(self) -> None:
        calls = _nesting.calls = _nesting.calls + 1
        if calls > _room.calls or sys.getrecursionlimit() != _room.raised:
            _room.widen(calls)

    def __exit__(self, *_: object) -> None:
        _nesting.calls -= 1


NESTED = _Nested()
