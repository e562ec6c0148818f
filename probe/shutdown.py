"""Gets a step's records to disk however the process ends."""

import _signal  # type: ignore[import-not-found]
import _thread
import atexit
import contextlib
import ctypes
import functools
import multiprocessing.util
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from probe.hooks.patches import Function, Patches

_GRACE_SECONDS = 1.0  # for the main thread to come to a place where it can stop
_RETRY_SECONDS = 0.002
_SAVE_SECONDS = 15.0  # a disk that hangs must not make the process immortal
_HOLDERS_OF_LOCKS = ("h5py", "logging", "probe.summary.device")

_get_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)

_installed: list["TerminationGuard"] = []  # one at most
_registered: set[tuple[int, Callable[[], None]]] = set()  # with the process


def at_exit(callback: Callable[[], None]) -> None:
    """Call back at exit, also in a forked `multiprocessing` worker, which skips `atexit`.

    Registering a callback again in the same process does nothing. It may still run twice.
    """
    if (key := (os.getpid(), callback)) not in _registered:
        _registered.add(key)
        atexit.register(callback)
        multiprocessing.util.Finalize(None, callback, exitpriority=0)


class TerminationGuard:
    """Saves, then lets SIGTERM kill the process as it would have. The program cannot tell that it is there.

    Frameworks ask which handler is in place, and then call it from their own, or install none, or restore it later. So
    they are told that there is none, and the guard steps aside as soon as they set one.

    Python runs handlers only between bytecodes, so a main thread that hangs in a collective would ignore the signal.
    A second thread therefore hears of it through the wakeup descriptor, and does the saving.
    """

    def __init__(self, save: Callable[[], None]) -> None:
        self._save = save
        self._program_is_stopped = self._is_saving = False
        self._main_thread, self._patches = threading.get_ident(), Patches()
        # In a container's first process, a signal without a handler does nothing.
        if not _on_main_thread() or _native_handler() or os.getpid() == 1 or not hasattr(signal, "pthread_sigmask"):
            return
        self._receiver, self._sender = socket.socketpair()
        self._sender.setblocking(False)
        if (programs_own := signal.set_wakeup_fd(self._sender.fileno(), warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(programs_own)
            self._receiver.close()
            self._sender.close()
            return
        threading.Thread(target=self._stand_by, name="probe-sigterm", daemon=True).start()
        self._own_native_handler: int | None = None
        _installed.append(self)
        signal.signal(signal.SIGTERM, self._handle)
        self._own_native_handler = _native_handler()
        # `signal` looks these two up at each call, so this also reaches names that were imported from it.
        self._patches.wrap(_signal, "getsignal", self._hiding)
        self._patches.wrap(_signal, "signal", functools.partial(self._stepping_aside, signal.SIGTERM))
        self._patches.wrap(signal, "set_wakeup_fd", functools.partial(self._stepping_aside, None))

    def release(self) -> None:
        """It stays beneath a handler that native code has put on top of it, since that may pass the signal on."""
        if self in _installed and _native_handler() == self._own_native_handler:
            self._remove()

    def _remove(self) -> None:
        if self not in _installed or not _on_main_thread():
            return
        _installed.remove(self)
        self._patches.clear()
        if signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if (current := signal.set_wakeup_fd(-1)) != self._sender.fileno():
            signal.set_wakeup_fd(current)
        self._sender.close()

    def _hiding(self, getsignal: Function) -> Function:
        def hidden(number: int) -> Any:
            return _signal.SIG_DFL if (handler := getsignal(number)) == self._handle else handler

        return hidden

    def _stepping_aside(self, number: int | None, setter: Function) -> Function:
        def set_own(*args: Any, **kwargs: Any) -> Any:
            if number is None:
                self.release()
            elif args[:1] == (number,):
                self._remove()
            return setter(*args, **kwargs)

        return set_own

    def _handle(self, number: int, frame: FrameType | None) -> None:
        """Stops the program, which would be dead by now, unless it holds a lock that saving needs."""
        with contextlib.suppress(OSError):
            self._sender.send(bytes([number]))  # the wakeup descriptor may not be ours any more
        if self._is_saving or not _may_hold_lock(frame):
            self._program_is_stopped = True
            time.sleep(2 * (_GRACE_SECONDS + _SAVE_SECONDS))
            _die()

    def _stand_by(self) -> None:
        with self._receiver, contextlib.suppress(OSError):
            while received := self._receiver.recv(64):
                if signal.SIGTERM in received:
                    self._save_and_die()

    def _save_and_die(self) -> None:
        try:
            deadline = time.monotonic() + _GRACE_SECONDS
            while not (self._program_is_stopped or self._is_saving):
                time.sleep(_RETRY_SECONDS)
                self._is_saving = time.monotonic() > deadline
                if not self._program_is_stopped:
                    signal.pthread_kill(self._main_thread, signal.SIGTERM)
            # Unlike `threading`, this takes no lock that the stopped thread may hold.
            _thread.start_new_thread(_die, (_SAVE_SECONDS,))
            self._save()
        finally:
            _die()


def _die(after_seconds: float = 0) -> None:
    time.sleep(after_seconds)
    _set_native_handler(signal.SIGTERM, None)  # `signal.signal` serves only the main thread
    os.kill(os.getpid(), signal.SIGTERM)


def _native_handler() -> int | None:
    """None for the default. Unlike `signal.getsignal`, this knows of `faulthandler` and of other libraries' C code."""
    return _get_native_handler(signal.SIGTERM)  # type: ignore[no-any-return]


def _may_hold_lock(frame: FrameType | None) -> bool:
    while frame is not None and not str(frame.f_globals.get("__name__")).startswith(_HOLDERS_OF_LOCKS):
        frame = frame.f_back
    return frame is not None


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class _Fork(threading.local):
    """Holds SIGTERM back across a fork. A child that got it too early would wake its parent's guard."""

    has_blocked = False

    def before(self) -> None:
        if _installed:
            self.has_blocked = signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def in_parent(self) -> None:
        if self.has_blocked:
            self.has_blocked = False
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def in_child(self) -> None:
        for guard in list(_installed):
            guard._remove()
            guard._receiver.close()
        self.in_parent()


if hasattr(os, "register_at_fork"):
    _fork = _Fork()
    os.register_at_fork(before=_fork.before, after_in_parent=_fork.in_parent, after_in_child=_fork.in_child)
