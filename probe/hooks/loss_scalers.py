"""Notices what loss scalers do: `torch.amp.GradScaler`, and its subclasses in torch_npu and FSDP.

Their classes are patched only while someone listens.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from probe import devices
from probe.devices.errors import device_call
from probe.hooks import ops
from probe.hooks.listeners import listeners
from probe.hooks.patches import Function, Patches


class _Running(threading.local):
    """The scaler's methods that one thread is inside."""

    def __init__(self) -> None:
        self.methods: set[str] = set()


_scales: weakref.WeakKeyDictionary[GradScaler, float] = weakref.WeakKeyDictionary()
_patches, _running = Patches(), _Running()


def patch_classes() -> None:
    """Afresh, since subclasses appear as their packages are imported."""
    _patches.clear()
    _scales.clear()
    if not listeners.to_scalers:
        return
    for owner in set(_family(GradScaler)):
        for name in _AROUND.keys() & vars(owner).keys():
            _patches.wrap(owner, name, functools.partial(_noticed, name))


def _family(base: type[GradScaler]) -> Iterator[type[GradScaler]]:
    yield base
    for subclass in base.__subclasses__():
        yield from _family(subclass)


def _noticed(name: str, method: Function) -> Function:
    @functools.wraps(method)
    def call(scaler: GradScaler, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or name in _running.methods or not scaler.is_enabled():
            return method(scaler, *args, **kwargs)
        _running.methods.add(name)  # an override may call `super()`
        try:
            first = args[0] if args else kwargs.get("optimizer")
            return _AROUND[name](scaler, functools.partial(method, scaler, *args, **kwargs), first)
        finally:
            _running.methods.discard(name)

    return call


def _unrecorded(run: Callable[[], Any]) -> Any:
    """Ops on the scale alone would make records that no run with another scale could agree with."""
    resume = ops.suspend()
    try:
        return run()
    finally:
        resume()


def _read_scale(scaler: GradScaler) -> float:
    if scaler not in _scales:
        if devices.is_capturing():
            return 1.0  # nothing can be read now, and no tensor is summarised either
        _scales[scaler] = float(device_call(scaler.get_scale))
    return _scales[scaler]


def found_overflow(optimizer: Optimizer) -> bool:
    """For a fused optimizer, which a scaler always calls, and tells of an overflow. It waits for the device."""
    found = getattr(optimizer, "found_inf", None)
    return found is not None and not devices.is_capturing() and device_call(lambda: bool(found))


def _scale(scaler: GradScaler, run: Callable[[], Any], _: Any) -> Any:
    losses = _unrecorded(run)
    for listener in listeners.to_scalers:
        listener.scaled(losses, functools.partial(_read_scale, scaler))
    return losses


def _unscale(scaler: GradScaler, run: Callable[[], Any], optimizer: Optimizer) -> Any:
    for listener in listeners.to_scalers:
        listener.unscaling(functools.partial(_read_scale, scaler))
    result = run()
    for listener in listeners.to_scalers:
        listener.unscaled(optimizer)
    return result


def _step(scaler: GradScaler, run: Callable[[], Any], optimizer: Optimizer) -> Any:
    told, was_called = listeners.to_scalers, False  # the optimizer may end a step, and bring other listeners

    def before_optimizer(called: Optimizer, *_: Any) -> None:
        nonlocal was_called
        was_called = True
        for listener in told:
            listener.optimizer_called(called)

    for listener in told:
        listener.scaler_stepping(functools.partial(_read_scale, scaler))
    with register_optimizer_step_pre_hook(before_optimizer):
        result = run()
    for listener in told:
        if not was_called:
            listener.optimizer_skipped()
        listener.scaler_stepped(optimizer)
    return result


def _update(scaler: GradScaler, run: Callable[[], Any], _: Any) -> Any:
    _scales.pop(scaler, None)
    return _unrecorded(run)


_AROUND = {"scale": _scale, "unscale_": _unscale, "step": _step, "update": _update}
