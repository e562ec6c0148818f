"""Notices when the program captures or replays a CUDA or NPU graph. Nothing is patched unless someone listens."""

import functools
from typing import Any

from probe import devices, torch_internals
from probe.hooks.listeners import listeners
from probe.hooks.patches import Function, Patches

_patches = Patches()


def patch_classes() -> None:
    """Afresh, since a class appears when its plugin is imported. A capture that has begun is followed to its end."""
    _patches.clear()
    for device in devices.ACCELERATORS:
        if (listeners.to_graphs or device.open_captures) and (graph_class := device.graph_class()) is not None:
            _patches.wrap(graph_class, "capture_begin", functools.partial(_beginning, device))
            _patches.wrap(graph_class, "capture_end", functools.partial(_ending, device))
            _patches.wrap(graph_class, "replay", _replaying)


def _beginning(device: devices.Device, method: Function) -> Function:
    @torch_internals.hidden_from_dynamo
    def capture_begin(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        for listener in listeners.to_graphs:
            listener.capture_begins()
        device.open_captures.add(graph)
        try:
            return method(graph, *args, **kwargs)
        except BaseException:
            device.open_captures.discard(graph)
            raise

    return functools.wraps(method)(capture_begin)


def _ending(device: devices.Device, method: Function) -> Function:
    @torch_internals.hidden_from_dynamo
    def capture_end(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(graph, *args, **kwargs)
        finally:
            device.open_captures.discard(graph)
            if not listeners.to_graphs:
                patch_classes()

    return functools.wraps(method)(capture_end)


def _replaying(method: Function) -> Function:
    @torch_internals.hidden_from_dynamo
    def replay(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        for listener in listeners.to_graphs:
            listener.graph_replayed()
        return method(graph, *args, **kwargs)

    return functools.wraps(method)(replay)
