"""Switches interception on and off. With no capture, watcher or monitor, torch is as it was."""

import functools
import sys
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from probe.capture import node_hooks, rebound_ops
from probe.capture.step import StepCapture
from probe.hooks import collectives, compiled, functions, modules, ops
from probe.hooks.listeners import Arguments, ModuleListener, OptimizerListener, Watcher, board
from probe.hooks.patches import Patches, Undo

_never_lifted = Patches()
_for_collectives = Patches()  # not lifted either: compiled code communicates too


def attach(capture: StepCapture) -> None:
    _install_shared()
    _follow_modules()
    board.capture = capture
    capture.on_new_class = functools.partial(modules.watch_direct_calls, board.for_capture)
    compiled.record_script_methods(board.for_capture)
    if capture.config.force_eager:
        board.for_capture.add(_force_eager)
    if capture.collectives is not None:
        _for_collectives.add(functools.partial(collectives.listen, capture.collectives.on_collective))
    if capture.records_ops:
        ops.switch_on()
        capture.recorder.sees_every_call = True
        ops.extend_reach(board.for_capture)
        compiled.record_script_functions(board.for_capture)
        functions.record_autograd_functions(board.for_capture)
        rebound_ops.record_rebound_ops(board.for_capture, capture.catalog)
        for owner, attribute, op in capture.catalog.own_functions:
            functions.record_function(board.for_capture, owner, attribute, op)


def detach() -> None:
    if board.capture is not None:
        board.capture.on_new_class = lambda _: None
        board.capture.recorder.sees_every_call = False
    board.capture = None
    board.for_capture.clear()
    _for_collectives.clear()
    ops.switch_off()
    _remove_shared()


def set_watcher(watcher: Watcher | None) -> None:
    _install_shared()
    _follow_modules()
    board.watcher = watcher
    _remove_shared()


def listen(listener: OptimizerListener) -> Undo:
    _install_shared()
    board.optimizer_listeners += (listener,)

    def undo() -> None:
        board.optimizer_listeners = tuple(other for other in board.optimizer_listeners if other is not listener)
        _remove_shared()

    return undo


def listen_to_modules(listener: ModuleListener) -> Undo:
    _follow_modules()
    board.module_listeners += (listener,)

    def undo() -> None:
        board.module_listeners = tuple(other for other in board.module_listeners if other is not listener)
        _remove_shared()

    return undo


def _follow_modules() -> None:
    if not board.follows_modules:
        modules.watch_calls(board.for_modules)
        node_hooks.register_cheaply(board.for_modules)


def _install_shared() -> None:
    if board.is_idle:
        board.for_anyone.add(lambda: register_optimizer_step_pre_hook(_before_optimizer).remove)
        board.for_anyone.add(lambda: register_optimizer_step_post_hook(_after_optimizer).remove)
        compiled.protect_compilers(board.for_anyone)
        compiled.watch_compiled_calls(_never_lifted)


def _remove_shared() -> None:
    if not board.follows_modules:
        board.for_modules.clear()
    if board.is_idle:
        board.for_anyone.clear()
        _never_lifted.clear()


def _force_eager() -> Undo:
    stance = torch.compiler.set_stance("force_eager")  # takes effect at once
    return lambda: stance.__exit__(None, None, None)


def _before_optimizer(optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    if board.watcher is not None:
        board.watcher.optimizer_began()
    if board.capture is not None and board.capture.optimizer_steps is not None:
        args, kwargs = board.capture.optimizer_steps.enter(optimizer, sys._getframe(1), (args, kwargs))
    for listener in board.optimizer_listeners:
        args, kwargs = listener.update_began(optimizer, sys._getframe(1), (args, kwargs))
    return args, kwargs


def _after_optimizer(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if board.capture is not None and board.capture.optimizer_steps is not None:
        board.capture.optimizer_steps.leave(optimizer, sys._getframe(1))
    if board.watcher is not None:
        board.watcher.optimizer_stepped()
    for listener in board.optimizer_listeners:
        listener.update_ended(optimizer, sys._getframe(1))
