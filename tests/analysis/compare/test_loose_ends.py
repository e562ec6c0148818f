"""An op that only one run has, and whose result nothing reads, cannot be judged. The verdict must say so."""

import pytest
import torch

from probe import PrecisionDebugger, compare_dumps


def record(folder, program):
    torch.manual_seed(0)
    model, x = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(4))), torch.randn(2, 4)
    with PrecisionDebugger(dump_path=folder).record(model):
        program(model, x)
    return folder


@pytest.mark.parametrize(
    ("program", "op"),
    [
        (lambda model, x: model(x) * 2, "Tensor.mul"),
        (lambda model, x: model(x).flatten().double().neg_(), "Tensor.neg_"),
        (lambda model, x: model(x).detach().flatten(), None),
        (lambda model, x: model(x) * 1, None),
    ],
    ids=["scaled", "past a view and a cast", "only viewed", "unchanged"],
)
def test_a_last_op_that_changes_the_result_is_named(tmp_path, program, op):
    longer, shorter = record(tmp_path / "a", program), record(tmp_path / "b", lambda model, x: model(x))
    for run, result in (("target", compare_dumps(longer, shorter)), ("golden", compare_dumps(shorter, longer))):
        assert result.verdict == "agrees" and ("goes on to" in result.summary) == bool(op)
        assert not op or f"only the {run} goes on to {op}.0.forward at test_loose_ends.py" in result.summary


def test_a_figure_that_is_taken_on_the_way_is_no_result(tmp_path):
    logging = record(tmp_path / "a", lambda model, x: ((y := model(x)).norm(), y.relu()))
    result = compare_dumps(logging, record(tmp_path / "b", lambda model, x: model(x).relu()))
    assert result.verdict == "agrees" and "goes on to" not in result.summary
