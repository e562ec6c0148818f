"""Hears when the program captures or replays a CUDA or NPU graph. Nothing is patched unless someone listens."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

from probe import devices, torch_internals
from probe.hooks.patches import Patches, Undo

Method = Callable[..., Any]


class GraphListener(Protocol):
    def capture_begins(self) -> None:
        """The last moment at which it may wait for a device, until the capture ends."""

    def graph_replayed(self) -> None: ...


_listeners: list[GraphListener] = []
_patches = Patches()


def listen(listener: GraphListener) -> Undo:
    def undo() -> None:
        if listener in _listeners:
            _listeners.remove(listener)
            patch_classes()

    _listeners.append(listener)
    patch_classes()
    return undo


def patch_classes() -> None:
    """Afresh, since a class appears when its plugin is imported. A capture that has begun is followed to its end."""
    _patches.clear()
    for device in devices.ACCELERATORS:
        if (_listeners or device.open_captures) and (graph_class := device.graph_class()) is not None:
            _patches.wrap(graph_class, "capture_begin", functools.partial(_beginning, device))
            _patches.wrap(graph_class, "capture_end", functools.partial(_ending, device))
            _patches.wrap(graph_class, "replay", _replaying)


def _beginning(device: devices.Device, method: Method) -> Method:
    @torch_internals.hidden_from_dynamo
    def capture_begin(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        for listener in list(_listeners):
            listener.capture_begins()
        device.open_captures.add(graph)
        try:
            return method(graph, *args, **kwargs)
        except BaseException:
            device.open_captures.discard(graph)
            raise

    return functools.wraps(method)(capture_begin)


def _ending(device: devices.Device, method: Method) -> Method:
    @torch_internals.hidden_from_dynamo
    def capture_end(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(graph, *args, **kwargs)
        finally:
            device.open_captures.discard(graph)
            if not _listeners:
                patch_classes()

    return functools.wraps(method)(capture_end)


def _replaying(method: Method) -> Method:
    @torch_internals.hidden_from_dynamo
    def replay(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        for listener in list(_listeners):
            listener.graph_replayed()
        return method(graph, *args, **kwargs)

    return functools.wraps(method)(replay)
