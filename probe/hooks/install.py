"""`listen`: installs the patches that the listeners need, and removes them. With no listener, torch is as it was."""

import functools
import threading
from collections.abc import Callable

import torch

from probe.hooks import (
    compiled,
    device_graphs,
    functions,
    loss_scalers,
    modules,
    node_hooks,
    ops,
    optimizers,
    recursion,
    triton_launches,
)
from probe.hooks.collectives import starts
from probe.hooks.listeners import Interceptor, Listener, listeners
from probe.hooks.patches import Patches, Undo

_lock = threading.RLock()
_for_compiled_calls = Patches()  # never lifted, since it also sees a compiled call end
_for_recursion = Patches()  # never lifted, since the stack may be deep


def listen(listener: Listener) -> Undo:
    """Until the returned function is called. There is at most one `Interceptor` at a time."""
    with _lock:
        _change_to((*listeners.everyone, listener))
    return functools.partial(stop_listening, listener)


def stop_listening(listener: Listener) -> None:
    """Safe to repeat."""
    with _lock:
        _change_to(tuple(other for other in listeners.everyone if other is not listener))


def _change_to(everyone: tuple[Listener, ...]) -> None:
    was_interceptor, were_scalers, were_graphs = listeners.interceptor, listeners.to_scalers, listeners.to_graphs
    listeners.replace(everyone)
    interceptor = listeners.interceptor
    if interceptor is None and was_interceptor is not None:
        listeners.for_interceptor.clear()
        ops.switch_off()
    _keep_if(bool(everyone), _for_recursion, recursion.make_room)
    follows_calls = bool(interceptor or listeners.to_progress)
    follows_updates = follows_calls or bool(listeners.to_updates)
    _keep_if(follows_updates, listeners.for_optimizers, optimizers.watch_steps, compiled.protect_compilers)
    _keep_if(follows_updates, _for_compiled_calls, compiled.watch_compiled_calls)
    follows_modules = follows_calls or bool(listeners.to_modules)
    _keep_if(follows_modules, listeners.for_modules, modules.watch_calls, node_hooks.register_cheaply)
    starts.update_patches()
    if listeners.to_scalers != were_scalers:
        loss_scalers.patch_classes()
    if listeners.to_graphs != were_graphs:
        device_graphs.patch_classes()
    if interceptor is not None and was_interceptor is None:
        _install_for(interceptor, listeners.for_interceptor)


def _keep_if(is_needed: bool, patches: Patches, *installers: Callable[[Patches], None]) -> None:
    if not is_needed:
        patches.clear()
    elif patches.is_empty:
        for install in installers:
            install(patches)


def _install_for(interceptor: Interceptor, patches: Patches) -> None:
    compiled.watch_script_methods(patches)
    if interceptor.forces_eager:
        patches.add(_force_eager)
    if interceptor.sees_ops:
        ops.switch_on()
        ops.extend_reach(patches)
        compiled.watch_script_functions(patches)
        functions.watch_autograd_functions(patches)
        functions.watch_rebound_ops(patches)
        triton_launches.watch_launches(patches)
        for owner, attribute, op in interceptor.user_functions:
            functions.watch_function(patches, owner, attribute, op)


def _force_eager() -> Undo:
    stance = torch.compiler.set_stance("force_eager")  # takes effect at once
    return lambda: stance.__exit__(None, None, None)
