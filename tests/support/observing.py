"""Runs a program with and without the probe, demands equal bits, and hands back what was recorded."""

import dataclasses
import random
from collections.abc import Mapping

import h5py
import numpy as np
import torch
from torch import nn

from probe import PrecisionDebugger, open_dump
from probe.hooks.install import listen
from probe.hooks.listeners import Listener
from probe.records import TensorInfo


class Recording:
    def __init__(self, folder, result=None):
        dump = open_dump(folder) if folder.exists() else None
        self.folder, self.result = folder, result
        self.records = list(dump.records()) if dump else []
        self.notes = dump.notes if dump else []
        self.names = [record.name for record in self.records]

    def __getitem__(self, name):
        assert self.names.count(name) == 1, f"{name} is not once in {self.names}"
        return self.records[self.names.index(name)]

    def has(self, *names):
        missing = [name for name in names if name not in self.names]
        assert not missing, f"{missing} not in {self.names}"
        return True

    def where(self, **fields):
        return [record for record in self.records if all(getattr(record, k) == v for k, v in fields.items())]

    @property
    def errors(self):
        return [note for note in self.notes if "the probe failed" in note]


def record(folder, program, model=None, *, give_model=True, **settings):
    """One step under task "tensor". The program takes the model, if there is one."""
    with PrecisionDebugger(dump_path=folder, **{"task": "tensor", **settings}).record(model if give_model else None):
        result = program() if model is None else program(model)
    recording = Recording(folder, result)
    assert not recording.errors, recording.errors
    return recording


def observe(folder, program, make_model=lambda: None, **settings):
    """Compares the program's result, the model's gradients, parameters and buffers, and the random state."""
    model = _afresh(make_model)
    plain = _outcome(program() if model is None else program(model), model)
    model = _afresh(make_model)
    recording = record(folder, program, model, **settings)
    assert _outcome(recording.result, model) == plain
    recording.model = model
    return recording


def origins(recording):
    with h5py.File(next(recording.folder.rglob("*.h5"))) as file:
        return file["tensors"].fields(["origin", "exact_origin"])[:].tolist()


def everything(recording):
    """All that a recording holds, in a form that can be compared."""
    found = [origins(recording)]
    for record in recording.records:
        sides = [{slot: _content(value) for slot, value in side.items()} for side in (record.inputs, record.outputs)]
        found.append((record.name, record._flags, record.source, *(list(side.items()) for side in sides)))
    return found


def _content(value):
    if isinstance(value, TensorInfo):
        return value._layout, value._summary.tobytes(), value.numpy().tobytes()
    return value


def listen_to_collectives(function):
    """Returns the way to stop."""

    class Collectives(Listener):
        def collective_began(self, collective):
            return function(collective)

    return listen(Collectives())


def bits(value):
    """Equal only for equal bits, dtypes, shapes and structure."""
    if isinstance(value, torch.Tensor):
        return _tensor_bits(value)
    if dataclasses.is_dataclass(value):
        return [bits(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        return {key: bits(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return [bits(part) for part in value]
    return value.tobytes() if isinstance(value, np.ndarray) else repr(value)


def holds(info, tensor):
    """Whether a recorded tensor has exactly these values."""
    torch.testing.assert_close(info.load(), tensor.detach(), rtol=0, atol=0, equal_nan=True)
    return True


def _tensor_bits(tensor):
    facts = [tensor.dtype, tensor.layout, tensor.device, tensor.requires_grad, type(tensor.grad_fn).__name__]
    tensor = tensor.detach()
    if tensor.is_nested:
        return [facts, bits(tensor.unbind())]
    if tensor.is_meta:
        return [facts, tensor.shape]
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    dense = tensor.to_dense().resolve_conj().resolve_neg().cpu()
    flat = torch.empty(dense.shape, dtype=dense.dtype).copy_(dense).view(-1)
    return [facts, dense.shape, dense.stride(), flat.view(torch.uint8).numpy().tobytes()]


def _afresh(make_model):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    return make_model()


def _outcome(result, model):
    stages = [] if model is None else [model] if isinstance(model, nn.Module) else model
    state = [[*stage.buffers(), *((p, p.grad) for p in stage.parameters())] for stage in stages]
    return bits([result, state, torch.get_rng_state(), np.random.get_state()[1:3], hash(random.getstate())])
