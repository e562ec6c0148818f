"""Each stage of a comparison returns new values, and leaves its inputs as they were."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch

from benchmarks.faults.kernels import Kernel, aten, scaled
from probe import compare_dumps, open_dump
from probe.analysis.compare import CompareOptions, FileTask, assign_blame, compare_file, loss_scale, measure
from probe.analysis.compare.align import align_records, pair_tensors
from probe.analysis.compare.collectives import context_for_blame
from probe.analysis.compare.expected import Expectations
from probe.analysis.compare.renames import NameMapping
from probe.analysis.dataflow import Dataflow
from probe.store.trace import Trace


def arrays(thing, path=""):
    """The bytes of every array that a stage's value holds, by its path."""
    if isinstance(thing, np.ndarray):
        return {path: thing.tobytes()}
    if not (dataclasses.is_dataclass(thing) or isinstance(thing, Dataflow | Trace | Expectations)):
        return {}
    return {key: data for name, part in vars(thing).items() for key, data in arrays(part, f"{path}.{name}").items()}


def with_loss_scale(scale):
    def run(model, x):
        scaler, optimizer = torch.amp.GradScaler("cpu", init_scale=scale), torch.optim.SGD(model.parameters(), 0.1)
        scaler.scale(model(x).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()

    return run


@pytest.fixture
def task(record):
    target = record(with_loss_scale(1024.0), kernel=Kernel((aten.gelu,), scaled(1.01), "1.act"))
    files = (open_dump(path).files()[0] for path in (target, record(with_loss_scale(4.0))))
    return FileTask(CompareOptions(with_grades=True), *files)


def test_no_stage_changes_what_it_is_given(task):
    stages = [
        loss_scale.without_overflows,
        pair_tensors,
        loss_scale.divided_out,
        measure,
        Expectations,
        lambda expect: assign_blame(expect, context_for_blame(expect, [], task.history, task.from_other_ranks), task),
    ]
    value = align_records(Dataflow(Trace(task.target)), Dataflow(Trace(task.golden)), NameMapping())
    seen = []
    for stage in stages:
        seen.append((value, arrays(value)))
        value = stage(value)
    assert all(before and before.items() <= arrays(given).items() for given, before in seen)
    unscaled = seen[3][0].target
    assert (unscaled.scale == 1024).any() and (seen[0][0].target.scale == 1).all()
    assert [unscaled.module(candidate.record) for candidate in value.candidates] == ["1.act"]


def test_comparing_a_file_leaves_its_history_alone(task):
    before = pickle.dumps(task.history)
    _, result = compare_file(task)
    assert pickle.dumps(task.history) == before
    assert result.history.has_diverged and result.history.steps == 1


def test_a_result_is_plain_data(record):
    result = compare_dumps(record(kernel=Kernel((aten.gelu,), scaled(1.01), "1.act")), record())
    rows = pickle.loads(pickle.dumps(result)).rows()
    assert [row["name"] for row in rows if row["status"] == "suspect"] == [result.suspects[0].name]
