import functools

import pytest
import torch

from benchmarks.faults.kernels import Kernel
from tests.analysis.compare.shards.jobs import Job
from tests.report.runs import HOSTILE, one_nan, record, spoil_channels
from tests.support.ranks import launch

aten = torch.ops.aten
_BACKWARD = Kernel((aten.gelu_backward,), spoil_channels, phase="backward")
_DEEP = [f"a_rather_long_name_of_layer_{n}" for n in range(12)]
_RUNS = {
    "golden": {"task": "tensor"},
    "target": {"task": "tensor", "faulty": [(0, 0)]},
    "golden statistics": {},
    "target statistics": {"faulty": [(0, 0)]},
    "bfloat16": {"dtype": torch.bfloat16},
    "scaled": {"task": "tensor", "scale": 1000.0},
    "doubled": {"tail": lambda y: y * 2},
    "overflow": {"task": "tensor", "dtype": torch.float16, "tail": lambda y: y * 3e4},
    "golden of many": {"steps": 3, "ranks": 2, "tail": lambda y: y.clone()},
    "target of many": {"steps": 3, "ranks": 2, "faulty": [(1, 1), (2, 1)], "tail": lambda y: y.contiguous()},
    "trained": {"task": "tensor", "steps": 2, "lr": 0.1},
    "trained after a fault": {"task": "tensor", "steps": 2, "lr": 0.1, "faulty": [(0, 0)]},
    "trained statistics": {"steps": 2, "lr": 0.1},
    "nan": {"task": "tensor", "steps": 2, "lr": 0.1, "faulty": [(1, 0)], "kernel": Kernel((aten.gelu,), one_nan)},
    "backward": {"steps": 2, "lr": 0.1, "faulty": [(0, 0)], "kernel": _BACKWARD},
    "modules golden": {"level": "L0"},
    "modules target": {"level": "L0", "faulty": [(0, 0)]},
    "deep golden": {"names": _DEEP},
    "deep target": {"names": _DEEP, "faulty": [(0, 0)]},
    "hostile golden": {"task": "tensor", "names": HOSTILE},
    "=hostile target<img src=x>\x1b[2J": {"task": "tensor", "names": HOSTILE, "faulty": [(0, 0)]},
}


@pytest.fixture(scope="session")
def dump(tmp_path_factory):
    """The path of one of the runs above, by the start of its name. Each is recorded once."""
    folder = tmp_path_factory.mktemp("dumps")

    @functools.cache
    def dump(wanted):
        name = wanted if wanted in _RUNS else next(name for name in _RUNS if name.startswith(wanted))
        return str(record(folder / name, **_RUNS[name]))

    return dump


@pytest.fixture(scope="session")
def sharded(tmp_path_factory):
    """Two ranks of tensor parallelism, healthy or with a bad GELU on rank 1, and the same model in one process."""
    jobs = {fault or "healthy": Job("by_hand", fault, task="tensor", steps=1) for fault in (None, "gelu")}
    runs = launch(tmp_path_factory, 2, jobs, forked=True)
    Job(task="tensor", steps=1)(single := tmp_path_factory.mktemp("single"))
    return {name: str(runs[name].folder) for name in jobs} | {"single": str(single)}
