"""Runs a function as a whole program would run, in a fork of this process, which has torch loaded already."""

import atexit
import faulthandler
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import traceback
from dataclasses import dataclass

import probe.debugger  # noqa: F401 - loaded once, for all children

_PATIENCE_SECONDS = 120


@dataclass
class Ending:
    status: int  # negative: the signal that killed it
    out: str
    err: str


class Child:
    """`function` gets a `tell` to call, which `wait_until_told` waits for."""

    def __init__(self, function, cwd=None):
        self._out, self._err = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self._inbox, outbox = multiprocessing.Pipe(duplex=False)
        self.pid = os.fork()
        if not self.pid:
            self._live(lambda: function(outbox.send), cwd)
        outbox.close()

    def wait_until_told(self):
        try:
            return self._inbox.recv()
        except EOFError:
            raise AssertionError(f"the child ended early: {self.wait()}") from None

    def all_told(self):
        """After its end."""
        messages = []
        try:
            while True:
                messages.append(self._inbox.recv())
        except (EOFError, OSError):
            return messages

    def kill(self, number=signal.SIGKILL):
        os.kill(self.pid, number)
        return self.wait()

    def wait(self):
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        with self._out, self._err:
            self._out.seek(0), self._err.seek(0)
            return Ending(status, self._out.read().decode(), self._err.read().decode())

    def _live(self, function, cwd):
        status = 1
        try:
            self._become_a_program(cwd)
            try:
                status = function() or 0
            except SystemExit as stop:
                status = stop.code or 0
            except BaseException as error:
                sys.last_value = error
                traceback.print_exc()
            threading._shutdown()
            atexit._run_exitfuncs()
            sys.stdout.flush()
        finally:
            os._exit(status if isinstance(status, int) else 1)

    def _become_a_program(self, cwd):
        os.dup2(self._out.fileno(), 1), os.dup2(self._err.fileno(), 2)
        sys.stdout, sys.stderr = (open(number, "w", buffering=1, closefd=False) for number in (1, 2))  # noqa: SIM115
        sys.last_value, sys.excepthook = None, sys.__excepthook__  # a process group leaves its own hook behind
        logging.root.handlers.clear()
        atexit._clear()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        faulthandler.register(signal.SIGALRM, sys.stderr, chain=True)
        signal.alarm(_PATIENCE_SECONDS)
        if cwd is not None:
            os.chdir(cwd)


def run_forked(function, cwd=None):
    return Child(lambda _: function(), cwd).wait()


def msprobe(*arguments, cwd):
    from probe.cli import main

    return run_forked(lambda: main([str(argument) for argument in arguments]), cwd)
