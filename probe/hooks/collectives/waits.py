"""Notices when the program has waited for a collective, in whichever way, since only then can its result be read."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from probe import torch_internals
from probe.errors import warn
from probe.hooks.collectives.call import Collective, Ending
from probe.hooks.guard import Guard
from probe.hooks.patches import Function, Patches, Undo


@dataclass(eq=False)
class _InFlight:
    """A collective that has begun, and that the program has not been seen to wait for."""

    collective: Collective
    work: Any  # None inside a batch, until the batch has one
    endings: list[Ending]
    memories: list[Any]  # the storages that it writes
    thread: int
    is_batched: bool = False
    is_reducers: bool = False  # DDP started it, and will wait for it, in C++


class _Batches:
    """Follows coalescing. A backend launches the calls of a batch at its end, and gives one work for all of them."""

    def __init__(self) -> None:
        self.open: weakref.WeakSet[Any] = weakref.WeakSet()  # process groups
        self._patches = Patches()
        self._is_wanted = False

    def watch(self) -> Undo:
        """A batch that is open when the watch is undone is still followed to its end."""
        with _lock:
            if not (self._is_wanted or self.open):
                self._patches.clear()
                self._patches.wrap(*torch_internals.batch_start(), self._noticing_start)
                self._patches.wrap(*torch_internals.batch_end(), self._noticing_end)
            self._is_wanted = True
        return self._stop

    def _stop(self) -> None:
        self._is_wanted = False
        self._unpatch_if_idle()

    def _unpatch_if_idle(self) -> None:
        with _lock:
            if not (self._is_wanted or self.open):
                self._patches.clear()

    def _noticing_start(self, function: Function) -> Function:
        @torch_internals.hidden_from_dynamo
        def start_batch(group: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = function(group, *args, **kwargs)
            if self._is_wanted:
                self.open.add(group)
            return result

        return start_batch

    def _noticing_end(self, function: Function) -> Function:
        @torch_internals.hidden_from_dynamo
        def end_batch(group: Any, /, *args: Any, **kwargs: Any) -> Any:
            batch = [f for f in list(_flights) if f.is_batched and f.collective.process_group is group]
            try:
                work = function(group, *args, **kwargs)
            except Exception as error:
                _end(batch.__contains__, failure(error))
                raise
            finally:
                self.open.discard(group)
                self._unpatch_if_idle()
            for flight in batch:
                flight.work, flight.is_batched = work, False
            if work is None:
                _end(batch.__contains__)
            return work

        return end_batch


_flights: list[_InFlight] = []
_batches = _Batches()
_while_in_flight = Patches()
_lock = threading.RLock()


@functools.cache
def _warn_once(message: str) -> None:
    warn(f"the probe failed in a collective, so records may be missing: {message}. Your program is not affected.")


def unseen() -> Guard:
    return Guard(lambda error: _warn_once(f"{type(error).__name__}: {error!s:.300}"))


def failure(error: BaseException) -> str:
    first_line = str(error).partition("\n")[0]
    return f"it raised {type(error).__name__}: {first_line:.300}"


def tell(endings: Iterable[Ending], problem: str | None) -> None:
    for ending in endings:
        with unseen():
            ending(problem)


def follow(collective: Collective, work: Any, endings: list[Ending]) -> None:
    is_batched = collective.process_group in _batches.open
    if work is None and not is_batched and not collective.is_asynchronous:
        tell(endings, None)  # NCCL has put it on the current stream
        return
    memories = [torch_internals.storage_of(tensor) for tensor in collective.received]
    flight = _InFlight(collective, work, endings, memories, threading.get_ident(), is_batched or work is None)
    with _lock:
        if not _flights:
            _watch_works()
        _flights.append(flight)
    if torch_internals.is_reducers_call(collective.frame):
        flight.is_reducers = True
        after_backward(_backward_ended)


def ddp_has_waited() -> None:
    _end(lambda flight: flight.is_reducers)


def join(storage: Any, ending: Ending) -> bool:
    """Also call `ending` when the collective that is writing this memory ends. False if none is."""
    with _lock:
        flight = next((flight for flight in _flights if _writes(flight, storage)), None)
        if flight is not None:
            flight.endings.append(ending)
        return flight is not None


def give_up(ending: Ending) -> None:
    """Do not call it after all. Otherwise a collective that nobody waits for would keep its tensors for good."""
    with _lock:
        for flight in _flights:
            flight.endings = [other for other in flight.endings if other is not ending]
        _take(lambda flight: not flight.endings)


def after_backward(callback: Callable[[], None]) -> None:
    """After the callbacks that the pass has yet to queue, one of which is where DDP waits."""
    torch_internals.at_end_of_backward(lambda: torch_internals.at_end_of_backward(callback))


def wait_tensor(proceed: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    """The kernel by which functional collectives are waited for."""
    storage = None
    if _flights:
        with unseen():
            storage = torch_internals.storage_of(arguments["tensor"])
    with _waiting_for(lambda flight: storage is not None and _writes(flight, storage)):
        return proceed()


def watch(patches: Patches) -> None:
    """Watches batches, and the functions that start collectives and wait for them without returning to Python."""
    patches.add(_batches.watch)
    for owner, name in torch_internals.native_waiters():
        patches.wrap(owner, name, _ending_its_own)


def _ending_its_own(function: Function) -> Function:
    @torch_internals.hidden_from_dynamo
    def call(*args: Any, **kwargs: Any) -> Any:
        earlier, thread = list(_flights), threading.get_ident()
        with _waiting_for(lambda flight: flight.thread == thread and flight not in earlier):
            return function(*args, **kwargs)

    return call


def _watch_works() -> None:
    work = torch.distributed.Work
    _while_in_flight.wrap(work, "wait", _noticing_wait)
    _while_in_flight.wrap(work, "is_completed", _noticing_poll)
    _while_in_flight.wrap(work, "get_future", _noticing_future)


def _noticing_wait(function: Function) -> Function:
    @torch_internals.hidden_from_dynamo
    def wait(work: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _waiting_for(lambda flight: flight.work is work):
            return function(work, *args, **kwargs)

    return wait


def _noticing_poll(function: Function) -> Function:
    @torch_internals.hidden_from_dynamo
    def is_completed(work: Any, /) -> Any:
        answer = function(work)
        if answer:
            # Some works copy their result into place only in `wait`.
            _end(lambda flight: flight.work is work and not torch_internals.ends_in_wait(flight.collective.op))
        return answer

    return is_completed


def _noticing_future(function: Function) -> Function:
    @torch_internals.hidden_from_dynamo
    def get_future(work: Any, /) -> Any:
        def pass_on(done: Any) -> Any:
            with _waiting_for(lambda flight: flight.work is work):
                return done.value()

        # The program gets a later future, so that nothing which waits for it can overtake the reading.
        future = function(work)
        return future.then(pass_on) if any(flight.work is work for flight in list(_flights)) else future

    return get_future


@torch_internals.hidden_from_dynamo
def _backward_ended() -> None:
    """DDP has waited by the end of the outermost pass. One inside a reentrant checkpoint may end sooner."""
    with unseen():
        if torch_internals.is_nested_backward():
            _end(lambda flight: flight.is_reducers and flight.work.is_completed())
        else:
            ddp_has_waited()


@contextlib.contextmanager
def _waiting_for(is_awaited: Callable[[_InFlight], bool]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _end(is_awaited, failure(error))
        raise
    _end(is_awaited)


def _end(is_over: Callable[[_InFlight], bool], problem: str | None = None) -> None:
    for flight in _take(is_over):
        collective = flight.collective
        if collective.line is None and problem is None:
            with unseen():
                collective.peer = collective.group[torch_internals.sender_of(flight.work)]
        tell(flight.endings, problem)


def _take(is_over: Callable[[_InFlight], bool]) -> list[_InFlight]:
    with _lock:
        over = list(filter(is_over, _flights.copy()))
        _flights[:] = [flight for flight in _flights if flight not in over]
        if over and not _flights:
            _while_in_flight.clear()
    return over


def _writes(flight: _InFlight, storage: Any) -> bool:
    return any(memory is storage for memory in flight.memories)
