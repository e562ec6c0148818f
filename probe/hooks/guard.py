"""Keeps the probe's own errors from the program, and says each once."""

from collections.abc import Callable
from types import TracebackType

from probe import torch_internals
from probe.devices.errors import belongs_to_program, pass_on
from probe.errors import describe_failure, warn

_logged_errors: set[str] = set()


class Guard:
    """For the probe's own code: its calls on tensors are not intercepted, and its own errors are only noted."""

    __slots__ = ("_on_error", "_unseen")

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error, self._unseen = on_error, torch_internals.no_torch_function()

    def __enter__(self) -> None:
        self._unseen.__enter__()

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> bool:
        self._unseen.__exit__(None, None, None)
        if not isinstance(error, Exception):
            return False
        report(self._on_error, error)
        return True


def report(on_error: Callable[[Exception], None], error: Exception) -> None:
    """For an error that the probe's own code has met. One that belongs to the program is raised there."""
    if belongs_to_program(error):
        pass_on(error)
    else:
        on_error(error)


class Notes:
    """What a step's readers must be told. A note is stored once in a step, and an error logged once in a process."""

    def __init__(self, store: Callable[[str, str], None]) -> None:
        """`store` takes a note's kind and message."""
        self._store = store
        self._noted: set[str] = set()

    def note(self, kind: str, message: str) -> None:
        if message not in self._noted:
            self._noted.add(message)
            self._store(kind, message)

    def note_error(self, error: Exception) -> None:
        if belongs_to_program(error):
            first_line = str(error).partition("\n")[0]
            self.note("error", f"a launch failed on the device, so summaries may be missing: {first_line:.200}")
        report(self._note_own_error, error)

    def _note_own_error(self, error: Exception) -> None:
        """Once for each line that fails."""
        place, text = describe_failure(error)
        message = f"the probe failed at {place}, so records may be missing: {text}"
        if place not in self._noted:
            self._noted.add(place)
            self._store("error", message)
        if place not in _logged_errors:
            _logged_errors.add(place)
            warn(f"{message}. Your program is not affected.")
