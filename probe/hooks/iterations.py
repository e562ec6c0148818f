"""Tells where one iteration of training ends. `msprobe dump` and the monitor both count their steps by this.

An iteration ends with the update that completes it: when every optimizer has updated its parameters. An optimizer may
also sit an iteration out. Then the end shows only later, when the loop comes round: the program calls a model from a
place where it has called it before in this iteration, or updates the same parameters again.
"""

import sys
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from torch import nn

from probe import torch_internals
from probe.hooks.listeners import Listener
from probe.hooks.optimizers import torch_optimizers


class Iterations(Listener):
    """Listens to the calls of modules on all threads. Its owner tells it of the updates that count.

    `optimizers` gives those that may take part in an iteration. `on_call` hears of each outermost call first.
    """

    def __init__(
        self,
        optimizers: Callable[[], Iterable[Any]],
        on_end: Callable[[], None],
        on_call: Callable[[nn.Module | None], None] = lambda _: None,
    ) -> None:
        self._optimizers, self._on_end, self._on_call = optimizers, on_end, on_call
        self._lock = threading.RLock()
        self._depths: dict[int, int] = {}  # for each thread that is inside a module, how many calls deep
        self._previous: set[int] = set()  # the parameters that the last iteration updated
        self._idle: set[int] = set()  # those that were waited for in vain
        self._previous_used_autograd = False
        self._begin()

    def _begin(self) -> None:
        self._expected: set[int] | None = None
        self._updated: set[int] = set()
        self._unfinished: set[int] = set()  # updated where no iteration can end: in another update, or in backward
        self._places: set[int] = set()
        self._has_called = False
        self._first_position = _autograd_position()

    @property
    def is_in_call(self) -> bool:
        return bool(self._depths)

    def call_began(self, module: nn.Module | None) -> None:
        # While another thread is inside a call, this one may be part of it, as a replica of DataParallel is.
        if not self._depths and torch_internals.backward_pass_id() < 0:
            with self._lock:
                self._on_call(module)
                if is_model(module):
                    self._model_called(_place_of_call(module))
        self._has_called = True
        thread = threading.get_ident()
        self._depths[thread] = self._depths.get(thread, 0) + 1

    def call_ended(self) -> None:
        thread = threading.get_ident()
        if self._depths[thread] == 1:
            del self._depths[thread]
        else:
            self._depths[thread] -= 1

    def graph_replayed(self) -> None:
        self._has_called = True

    def optimizers_changed(self) -> None:
        self._previous, self._expected = set(), None

    def updated(self, optimizer: Any, *, is_nested: bool = False) -> None:
        """An update that a loss scaler skipped counts too. `is_nested` marks one that is part of another."""
        parameters = _parameters_of(optimizer)
        with self._lock:
            self._idle -= parameters
            if is_nested or torch_internals.backward_pass_id() >= 0:
                self._unfinished |= parameters
                return
            parameters, self._unfinished = parameters | self._unfinished, set()
            if self._previous_used_autograd and not self._has_called and not self._has_used_autograd():
                self._previous |= parameters  # nothing was computed since the last update, so this is the rest of it
                return
            is_repeat = not parameters.isdisjoint(self._updated)
            self._updated |= parameters
            awaited = self._awaited()
            if is_repeat:
                self._idle |= awaited
            if is_repeat or not awaited:
                self._end()

    def _model_called(self, place: int) -> None:
        self._updated, self._unfinished = self._updated | self._unfinished, set()
        if self._updated and (place in self._places or not self._awaited()):
            self._end()
        self._places.add(place)
        self._awaited()  # now, since ZeRO shows its optimizer only one group of parameters during an update

    def _awaited(self) -> set[int]:
        """The parameters that have yet to be updated in this iteration."""
        if self._expected is None:
            self._expected = self._previous.union(*map(_parameters_of, self._optimizers()))
        return self._expected - self._updated - self._idle

    def _has_used_autograd(self) -> bool:
        return _autograd_position() != self._first_position

    def _end(self) -> None:
        self._previous, self._previous_used_autograd = self._updated, self._has_used_autograd()
        self._begin()
        self._on_end()


def is_model(module: nn.Module | None) -> bool:
    """A loss or a metric is a module too, but has no parameters. None stands for a compiled function."""
    return module is None or next(module.parameters(), None) is not None


def _parameters_of(optimizer: Any) -> set[int]:
    """Their ids. An optimizer that is not torch's, and holds none of those, stands for its parameters itself."""
    inner = torch_optimizers(optimizer)
    if not inner:
        return {id(optimizer)}
    groups = (group for own in inner for group in getattr(own, "param_groups", ()))
    return {id(parameter) for group in groups for parameter in group["params"]}


def _autograd_position() -> tuple[int, int]:
    """Changes with every op that autograd follows on this thread."""
    return threading.get_ident(), torch_internals.next_sequence_number()


def _place_of_call(module: nn.Module | None) -> int:
    """A hash of the module and of the program's stack."""
    stack = [id(module)]
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not str(frame.f_globals.get("__name__")).startswith("probe."):  # these depend on what is being recorded
            stack += (id(frame.f_code), frame.f_lineno)
        frame = frame.f_back
    return hash(tuple(stack))
