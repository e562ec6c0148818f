"""Records one training run, as a short description asks for."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import torch

from benchmarks.faults import models
from benchmarks.faults.kernels import Kernel, Swapped
from probe import PrecisionDebugger


@dataclass(frozen=True)
class Run:
    model: str
    dtype: torch.dtype = torch.float32
    autocast: torch.dtype | None = None
    attention: str = "eager"
    optimizer: Callable | None = None
    steps: int = 1
    kernel: Kernel | None = None
    edit: Callable | None = None  # changes the model before the run
    warm_up: bool = False


def record(run, path, *, task="statistics", level="mix", seed=0):
    model, draw = models.build(run.model, run.attention, seed)
    model.to(run.dtype)
    if run.edit:
        with torch.no_grad():
            run.edit(model)
    optimizer = run.optimizer(model.parameters()) if run.optimizer else None
    kernels = Swapped(run.kernel, model) if run.kernel else contextlib.nullcontext()
    debugger, data = PrecisionDebugger(dump_path=path, task=task, level=level), torch.Generator().manual_seed(seed)
    for _ in range(run.steps):
        batch = {name: t.to(run.dtype) if t.is_floating_point() else t for name, t in draw(data).items()}
        model.zero_grad()
        with debugger.record(model), kernels:
            with torch.autocast("cpu", run.autocast, enabled=run.autocast is not None):
                if run.warm_up:
                    with torch.no_grad():
                        model(**{name: tensor.flip(0) for name, tensor in batch.items()})
                loss = model(**batch).loss
            loss.backward()
            if optimizer:
                optimizer.step()
    if run.kernel and not kernels.hits:
        raise AssertionError(f"the kernel never ran: {run.kernel}")
    return path
