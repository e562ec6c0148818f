import functools

import pytest
import torch

from tests.analysis.compare.shards.jobs import Job
from tests.report.runs import HOSTILE, record
from tests.support.ranks import launch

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
