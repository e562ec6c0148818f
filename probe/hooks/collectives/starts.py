"""Intercepts collectives in the dispatcher, where all of torch's own pass.

That includes those which C++ starts for DDP and DTensor, and those of compiled code. No function of
torch.distributed is replaced, and the backend gets the very call that it would have got. For the functions of
torch_npu that go around the dispatcher, see hccl.py.
"""

import collections
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from probe import op_facts, torch_internals
from probe.hooks import ops
from probe.hooks.collectives import hccl, waits
from probe.hooks.collectives.call import Collective, Ending, Line
from probe.hooks.collectives.waits import unseen
from probe.hooks.listeners import listeners
from probe.hooks.patches import Patches


class _ThreadState(threading.local):
    """Where one thread is."""

    is_in_vendor_call = False  # which was reported as a whole, so the kernels that it runs are not


_thread = _ThreadState()
_counts: collections.Counter[Line] = collections.Counter()
_kernels, _for_listeners = Patches(), Patches()  # never lifted, since compiled code communicates too
_lock = threading.Lock()
_is_counting = False


def update_patches() -> None:
    """After the listeners have changed. Collectives that have begun are still followed to their end."""
    if not dist.is_available():
        return
    with _lock:
        if not (listeners.to_collectives or _is_counting):
            _kernels.clear()
        elif _kernels.is_empty:
            _install()
        if not listeners.to_collectives:
            _for_listeners.clear()
        elif _for_listeners.is_empty:
            waits.watch(_for_listeners)


class SequenceNumbers:
    """Numbers the calls along each line, from the moment it is made.

    A number pairs a call across ranks only if none is missed, so from then on the process counts all of them.
    """

    def __init__(self) -> None:
        global _is_counting
        _is_counting, self._start = True, _counts.copy()
        update_patches()

    def of(self, collective: Collective) -> int | None:
        """None while a message from any rank has not arrived."""
        line = collective.line
        return None if line is None or collective.count is None else collective.count - self._start[line]


def _install() -> None:
    kernels: dict[str, Any] = {name: functools.partial(_run, name) for name in op_facts.table("c10d")}
    _kernels.add(lambda: torch_internals.intercept_kernels("c10d", kernels))
    _kernels.add(lambda: torch_internals.intercept_kernels("_c10d_functional", {"wait_tensor": waits.wait_tensor}))
    hccl.intercept(_kernels, _run_vendor_call)


def _run(kernel: str, proceed: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    if _thread.is_in_vendor_call:
        return proceed()
    return _report([(kernel, arguments)], proceed, lambda result: [torch_internals.unboxed_work(result)])


def _run_vendor_call(calls: Sequence[hccl.KernelCall], proceed: Callable[[], Any]) -> Any:
    """Runs a function of a vendor's, and reports it as the calls that torch would make for the same purpose."""

    def proceed_unreported() -> Any:
        resume_recording_ops = ops.suspend()
        _thread.is_in_vendor_call = True
        try:
            return proceed()
        finally:
            _thread.is_in_vendor_call = False
            resume_recording_ops()

    if _thread.is_in_vendor_call:
        return proceed()
    return _report(calls, proceed_unreported, lambda result: result if isinstance(result, list) else [result])


def _report(calls: Sequence[hccl.KernelCall], proceed: Callable[[], Any], works_of: Callable[[Any], list[Any]]) -> Any:
    """Counts the calls and tells the listeners of them. `proceed` starts them all, with a work each or one for all."""
    begun: list[tuple[Collective, list[Ending]]] = []
    for kernel, arguments in calls:
        with unseen():
            if _is_real(arguments):
                collective = Collective(kernel, arguments, sys._getframe())
                begun.append((collective, _begin(collective)))
    try:
        result = proceed()
    except BaseException as error:
        for _, endings in begun:
            waits.tell(endings, waits.failure(error))
        raise
    else:
        if any(endings for _, endings in begun):
            with unseen():
                works = works_of(result) or [None]
                if len(works) != len(begun):
                    works = works[-1:] * len(begun)
                for (collective, endings), work in zip(begun, works, strict=True):
                    if endings:
                        waits.follow(collective, work, endings)
        return result
    finally:
        for collective, endings in begun:
            with unseen():
                collective.let_go(is_needed=bool(endings))


def _begin(collective: Collective) -> list[Ending]:
    endings: list[Ending] = []
    _count(collective)
    if collective.line is None:
        endings.append(lambda _: _count(collective))
    for listener in listeners.to_collectives:
        with unseen():
            endings += filter(None, [listener.collective_began(collective)])
    return endings


def _count(collective: Collective) -> None:
    if (line := collective.line) is not None:
        with _lock:
            collective.count = _counts[line]
            _counts[line] += 1


def _is_real(arguments: dict[str, Any]) -> bool:
    """A compiler traces collectives with tensors that have no memory."""
    first = next(iter(arguments.values()))
    while isinstance(first, list) and first:
        first = first[0]
    return not (isinstance(first, torch.Tensor) and first.is_meta)
