"""Gets a step's records to disk however the process ends."""

import atexit
import contextlib
import ctypes
import multiprocessing.util
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

_GRACE_SECONDS = 1.0
_SAVE_SECONDS = 15.0  # a disk that hangs must not make the process immortal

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
    """Saves, then lets SIGTERM kill the process as it would have. A handler of the program's is left alone.

    Python runs handlers only between bytecodes, so a main thread that hangs in a collective would ignore the
    signal. A second thread therefore hears of it too, and takes over after a short wait.
    """

    def __init__(self, save: Callable[[], None]) -> None:
        self._save = save
        self._sockets: tuple[socket.socket, socket.socket] | None = None
        self._dying = threading.Lock()
        if not _on_main_thread() or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
            return
        receiver, sender = socket.socketpair()
        sender.setblocking(False)
        if (programs_own := signal.set_wakeup_fd(sender.fileno(), warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(programs_own)
            receiver.close()
            sender.close()
            return
        self._sockets = receiver, sender
        signal.signal(signal.SIGTERM, self._handle)
        threading.Thread(target=self._stand_by, args=(receiver,), name="probe-sigterm", daemon=True).start()

    def release(self) -> None:
        if self._sockets is None or not _on_main_thread():
            return
        (_, sender), self._sockets = self._sockets, None
        if self._is_installed():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if (current := signal.set_wakeup_fd(-1)) != sender.fileno():
            signal.set_wakeup_fd(current)
        sender.close()

    def _is_installed(self) -> bool:
        return bool(signal.getsignal(signal.SIGTERM) == self._handle)

    def _handle(self, *_: Any) -> None:
        # This thread may hold a lock that saving needs, so it does not wait for long. The other is no daemon: the
        # process cannot exit in any other way meanwhile.
        finisher = threading.Thread(target=self._save_and_die, daemon=False)
        try:
            finisher.start()
        except RuntimeError:  # no threads while the interpreter exits
            self._save_and_die()
        else:
            finisher.join(_GRACE_SECONDS)

    def _stand_by(self, receiver: socket.socket) -> None:
        with receiver, contextlib.suppress(OSError):
            while received := receiver.recv(64):
                if signal.SIGTERM in received and self._is_installed():
                    time.sleep(_GRACE_SECONDS)
                    self._save_and_die()

    def _save_and_die(self) -> None:
        with self._dying:
            try:
                saver = threading.Thread(target=self._save, daemon=True)
                saver.start()
                saver.join(_SAVE_SECONDS)
            finally:
                # `signal.signal` serves only the main thread.
                ctypes.pythonapi.PyOS_setsig(int(signal.SIGTERM), ctypes.c_void_p(signal.SIG_DFL))
                os.kill(os.getpid(), signal.SIGTERM)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
