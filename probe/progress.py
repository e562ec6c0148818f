"""One line of progress on standard error, for work that turns out to be long.

It shows only on a terminal, only after a second, and is wiped at the end. It uses no escape code, so there is
nothing for NO_COLOR to turn off. Work inside other work shares the line.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import TextIO, TypeVar

_T = TypeVar("_T")

_PATIENCE = 1.0  # seconds before the line first shows
_INTERVAL = 0.2
_BAR = 10  # characters

_tasks: list["Task"] = []  # outermost first


@dataclass(eq=False)
class Task:
    """One piece of work, and how far it has come."""

    label: str
    total: int | None = None
    unit: str = ""
    done: int = 0

    def advance(self, count: int = 1) -> None:
        self.done += count

    def counting(self, items: Iterable[_T]) -> Iterator[_T]:
        """Advances by one after each item."""
        for item in items:
            yield item
            self.done += 1

    def __str__(self) -> str:
        if self.total is None and not self.done:
            return self.label
        if self.total is None:
            return f"{self.label} {self.done:,} {self.unit}".rstrip()
        bar = "#" * min(_BAR * self.done // max(self.total, 1), _BAR)
        return f"{self.label} [{bar:{_BAR}}] {self.done:,}/{self.total:,} {self.unit}".rstrip()


@contextlib.contextmanager
def progress(label: str, total: int | None = None, unit: str = "") -> Iterator[Task]:
    """Shows as "Comparing [###     ] 3/8 files". The label is never a user's text. Print nothing inside."""
    task = Task(label, total, unit)
    line = _Line(sys.stderr) if not _tasks and _is_watched(sys.stderr) else None
    _tasks.append(task)
    try:
        yield task
    finally:
        _tasks.remove(task)
        if line is not None:
            line.wipe()


def track(items: Iterable[_T], label: str, unit: str = "", total: int | None = None) -> Iterator[_T]:
    """`progress` around a loop."""
    with progress(label, len(items) if total is None and isinstance(items, Sized) else total, unit) as task:
        yield from task.counting(items)


class _Line:
    """The line on the terminal. A thread draws it, so that it also moves during one long call."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._width, self._start = stream, 0, time.monotonic()
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._keep_drawing, name="probe-progress", daemon=True)
        self._thread.start()

    def wipe(self) -> None:
        self._over.set()
        self._thread.join()
        if self._width:
            self._draw("")

    def _keep_drawing(self) -> None:
        self._over.wait(_PATIENCE)
        while not self._over.is_set():
            telling = [task for task in _tasks if task.total != 1] or _tasks
            self._draw(f"{', '.join(map(str, telling))} ({time.monotonic() - self._start:.0f} s)")
            self._over.wait(_INTERVAL)

    def _draw(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # the terminal may have gone
            text = text[: (os.get_terminal_size(self._stream.fileno()).columns or 80) - 1]
            self._stream.write(f"\r{text:{self._width}}\r")
            self._stream.flush()
            self._width = len(text)


def _is_watched(stream: TextIO) -> bool:
    """A worker process shares its parent's terminal, and leaves the line to it."""
    workers = sys.modules.get("multiprocessing.process")
    if workers is not None and workers.parent_process() is not None:
        return False
    try:
        return stream.isatty() and os.isatty(stream.fileno()) and os.environ.get("TERM") != "dumb"
    except Exception:  # it is closed or None, or a program's own object that can only write
        return False
