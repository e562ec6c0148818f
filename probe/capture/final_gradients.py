"""Summarises each `.grad` that a step leaves behind without an optimizer having read it."""

import functools
import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from probe import torch_internals
from probe.capture.modules import ModuleCallee
from probe.capture.recorder import Recorder
from probe.records import FINAL_GRADIENTS


class _Unread(NamedTuple):
    """A module whose parameters have been given gradients."""

    callee: ModuleCallee
    parameters: Mapping[str, Any]  # the module's own table, held no longer than the module lives
    watcher: weakref.ref[torch.nn.Module]


class FinalGradients:
    """What backward delivers is not yet `.grad`: an older gradient, a hook or clipping may still change that."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._thread = recorder, threading.get_ident()
        self._unread: dict[int, _Unread] = {}
        recorder.on_close.append(self.read)

    def delivered_to(self, callee: ModuleCallee) -> None:
        if (module := callee.instance()) is not None and (key := id(module)) not in self._unread:
            watcher = weakref.ref(module, functools.partial(self._module_dies, key))
            self._unread[key] = _Unread(callee, torch_internals.own_parameters(module), watcher)

    def taken_by(self, optimizer: torch.optim.Optimizer) -> None:
        """Its step may use the gradients as scratch memory, and has a record of them as they were."""
        taken = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for key, unread in list(self._unread.items()):
            if any(id(parameter) in taken for _, parameter in unread.callee.parameters()):
                self._unread.pop(key, None)

    def read(self) -> None:
        """When recording stops, and when the step ends."""
        callees, self._unread = [unread.callee for unread in self._unread.values()], {}
        self._note((callee.stem, *entry) for callee in callees for entry in callee.parameters())

    def _module_dies(self, key: int, _: object) -> None:
        """As when the program's `main` returns. The garbage collector may call this anywhere, so no device is called,
        and nothing is read on another thread or in the middle of the probe's own work."""
        unread = self._unread.pop(key, None)
        is_safe = threading.get_ident() == self._thread and torch_internals.has_torch_functions()
        if unread is not None and is_safe and self._recorder.summariser is None:
            self._note((unread.callee.stem, name, p) for name, p in unread.parameters.items() if p is not None)

    def _note(self, parameters: Iterable[tuple[str, str, torch.Tensor]]) -> None:
        entries = []
        with self._recorder.guard():
            for stem, name, parameter in parameters:
                if parameter.is_leaf and (gradient := parameter.grad) is not None:
                    _, summary, *_ = self._recorder.read(gradient, False)
                    entries.append((stem, name, gradient.numel(), summary))
        if entries and self._recorder.writer.is_open:
            self._recorder.writer.note(FINAL_GRADIENTS, "", entries)
