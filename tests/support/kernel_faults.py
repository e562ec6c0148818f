"""Plants faults below the Python API, as a bad kernel would make them, and records and replays small programs."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from probe import PrecisionDebugger, open_dump
from probe.analysis.replay import replay

aten = torch.ops.aten


class Kernels(TorchDispatchMode):
    """`replacements` maps an ATen op, with all its overloads, to `function(kernel, *args, **kwargs)`."""

    def __init__(self, replacements):
        super().__init__()
        self.replacements = replacements

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if (replacement := self.replacements.get(func.overloadpacket)) is None:
            return func(*args, **kwargs or {})
        return replacement(func, *args, **kwargs or {})


def altered(change):
    """The kernel's result, or the first of its results, passes through `change`."""

    def run(kernel, *args, **kwargs):
        result = kernel(*args, **kwargs)
        return change(result) if isinstance(result, torch.Tensor) else (change(result[0]), *result[1:])

    return run


def scaled(factor):
    return altered(lambda result: (result.double() * factor).to(result.dtype))


def tanh_gelu(kernel, tensor, **_):
    return kernel(tensor, approximate="tanh")


def record(folder, program, kernels=None, *, model=None, steps=1, **config):
    debugger = PrecisionDebugger({"task": "tensor", "dump_path": folder, **config})
    torch.manual_seed(0)
    for _ in range(steps):
        with Kernels(kernels) if kernels else contextlib.nullcontext(), debugger.record(model):
            program()
    return folder


def replays(folder):
    """Each op record with its forward record, by name."""
    (trace,) = open_dump(folder).traces()
    return {r.name: (r, trace.forward_record(row)) for row, r in enumerate(trace) if r.kind == "op"}


def outcomes(folder, **options):
    return {name: replay(*pair, **options) for name, pair in replays(folder).items()}


def having(status, outcomes):
    return [name for name, outcome in outcomes.items() if outcome.status == status]


def randn(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape).to(dtype).requires_grad_(grad)


def backward(output):
    output.backward(torch.randn_like(output))
