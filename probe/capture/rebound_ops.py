"""Records an op of torch_npu whose name was bound to a plain function, as `import torch_npu.onnx` does to many.

The function may or may not go on to call the op. Either way a call is one record, with the op's name and slots.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from probe import op_facts, torch_internals
from probe.capture.catalog import Catalog
from probe.capture.ops import HOOKModule
from probe.capture.recorder import Recorder
from probe.hooks.listeners import board
from probe.hooks.patches import Patches

Function = Callable[..., Any]


def record_rebound_ops(patches: Patches, catalog: Catalog) -> None:
    for owner in (sys.modules.get("torch_npu"), vars(torch.ops).get("npu")):
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            # A wrapper that says which op it wraps, as `seed_all`'s do, leaves the recording to that op.
            if not isinstance(value, FunctionType) or isinstance(inspect.unwrap(value), torch_internals.OP_TYPES):
                continue
            op = torch_internals.op_named(f"npu::{name}")
            if (op is not None or name in op_facts.table("npu")) and catalog.admits(f"NPU.{name}"):
                patches.wrap(owner, name, functools.partial(_recording, HOOKModule(f"NPU.{name}", op or value)))


def _recording(template: HOOKModule, function: Function) -> Function:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or board.capture is None or not board.capture.records_ops:
            return function(*args, **kwargs)
        if torch_internals.is_own_call():  # the reader asks `get_npu_format` about every tensor
            return function(*args, **kwargs)
        recorder = board.capture.recorder
        return recorder.observe(template, functools.partial(_unrecorded, recorder, function), args, kwargs)

    return call


def _unrecorded(recorder: Recorder, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    recorder.thread.blindness += 1
    try:
        return function(*args, **kwargs)
    finally:
        recorder.thread.blindness -= 1
