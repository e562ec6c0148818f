"""Runs a replay where nothing of the caller's can reach it.

Modes, autocast, inference mode, checkpoint hooks and a running backward pass all belong to a thread. A thread of
our own has none of them, including a dispatch mode that stands for a faulty kernel.
"""

import functools
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from probe import torch_internals

T = TypeVar("T")
_Jobs = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]]


def isolated(work: Callable[[], T]) -> T:
    future: Future[T] = Future()
    _jobs_of(os.getpid()).put((work, future))
    return future.result()


@functools.cache
def _jobs_of(process: int) -> _Jobs:
    """One lasting thread, as each new one would start a pool of its own. A forked child needs another."""
    jobs: _Jobs = queue.SimpleQueue()
    threading.Thread(target=_serve, args=(jobs,), name=f"probe-replay-{process}", daemon=True).start()
    return jobs


def _serve(jobs: _Jobs) -> None:
    while True:
        _run(*jobs.get())


def _run(work: Callable[[], Any], future: Future[Any]) -> None:
    try:
        with torch_internals.no_torch_function():
            result = work()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)
