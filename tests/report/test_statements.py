"""What the page, the terminal and the rows say about a comparison is true."""

import math
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.faults.kernels import Kernel, Swapped
from probe import PrecisionDebugger, compare_dumps, open_dump
from probe.report.html_outcomes import outcome_tiles
from tests.report.runs import NAN_AT, SUSPECT, record


def test_a_nan_is_the_worst_element_and_no_outcome_is_called_equal(dump):
    result = compare_dumps(dump("nan"), dump("trained"))
    (suspect,) = result.suspects
    assert suspect.evidence["worst_index"] == list(NAN_AT) and math.isnan(suspect.evidence["target_value"])
    assert "cosine" not in suspect.reason and "worst element nan against" in suspect.reason
    assert str(result).startswith("Diverged. Outcomes: NaN or Inf in one run's output, loss, gradients, update\n")
    assert {outcome["step"] for outcome in result.details["outcomes"].values()} == {1}
    assert "NaN" not in str(compare_dumps(dump("trained statistics"), dump("trained")))


def exact_errors(target, golden):
    """Of the gradients and the update of step 0, from the tensors themselves."""
    sides = []
    for path in (target, golden):
        (step,) = (one for one in open_dump(path).records(step=0) if one.op.startswith("Optimizer."))
        gradients = [info.numpy() for slot, info in step.inputs.items() if slot.startswith("grad.")]
        slots = [slot for slot in step.outputs if slot.startswith("param.")]
        updates = [step.outputs[slot].numpy().astype(float) - step.inputs[slot].numpy() for slot in slots]
        sides.append([np.concatenate([part.ravel() for part in parts]) for parts in (gradients, updates)])
    return [np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) for ours, theirs in zip(*sides, strict=True)]


def test_an_estimate_is_as_good_as_its_tile_says(dump, tmp_path):
    result = compare_dumps(dump("trained after a fault"), dump("trained statistics"), step=0)
    exact = exact_errors(dump("trained after a fault"), dump("trained"))
    for tile, error in zip(outcome_tiles(result)[2:], exact, strict=True):
        assert "within 30%" in tile.lines[0] and float(tile.figure.removeprefix("≈")) == pytest.approx(error, rel=0.3)

    slight = record(tmp_path / "slight", task="tensor", lr=0.1, tail=lambda y: y * (1 + 2e-7))
    update = outcome_tiles(compare_dumps(slight, dump("trained statistics"), step=0))[3]
    assert update.figure.startswith("<") and exact_errors(slight, dump("trained"))[1] < float(update.figure[1:])


def test_what_rounding_explains_is_the_limit_that_the_comparison_applies(tmp_path):
    """A sum that cancels has a far larger error than its input, and its rule allows for that."""

    def run(name, noise, fault=0.0):
        torch.manual_seed(0)
        x = torch.randn(64, 512)
        x -= x.mean(1, keepdim=True) - 1e-3
        x *= 1 + noise * torch.randn(64, 512)
        kernel = Swapped(Kernel((torch.ops.aten.sum,), lambda op, *args: op(*args) * (1 + fault)), None)
        with PrecisionDebugger(dump_path=tmp_path / name).record(nn.Identity()), kernel:
            x.sum(1)
        return tmp_path / name

    golden = run("golden", 0.0)
    (row,) = compare_dumps(run("healthy", 1e-7), golden).rows()
    assert row["status"] == "agrees" and row["error"] > 20 * row["input_error"]
    verdicts = [compare_dumps(run(f"{n}", 1e-7, n * row["explained"]), golden).verdict for n in (0.8, 1.25)]
    assert verdicts == ["agrees", "diverged"]


def test_a_page_of_statistics_is_written_without_torch(dump, tmp_path):
    code = "import sys; from probe.cli import main; main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    arguments = ["compare", dump("backward"), dump("trained statistics"), "-o", str(tmp_path)]
    assert subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, check=False).returncode == 0
    assert "Path to the update" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_missing_step_counts_the_same_either_way_round(dump, tmp_path):
    whole, half = Path(dump("trained statistics")), Path(dump("trained")) / "step0"
    records = len(list(open_dump(half).records()))
    for runs in ((whole, half), (half, whole)):
        assert f"{records} of {2 * records} records compared" in compare_dumps(*runs).summary


def test_a_dump_that_is_compared_with_itself_gets_a_note(dump, tmp_path):
    golden = dump("golden statistics")
    for target in (golden, shutil.copytree(golden, tmp_path / "copy")):
        result = compare_dumps(target, golden)
        assert result.verdict == "identical" and "the same recording" in result.notes[0]
    assert compare_dumps(record(tmp_path / "again"), golden).notes == []


def test_only_a_suspect_that_no_replay_has_confirmed_asks_for_that(dump):
    assert "Confirm it:" in str(compare_dumps(dump("target statistics"), dump("golden statistics")))
    text = str(compare_dumps(dump("target"), dump("golden")))
    assert SUSPECT in text and "replay confirms it" in text and "Confirm it" not in text and "Next: msprobe" in text


class Outer(nn.Module):
    def __init__(self, approximate):
        super().__init__()
        self.inner, self.approximate = nn.Linear(32, 32), approximate

    def forward(self, x):
        return self.inner(F.gelu(x, approximate=self.approximate))


def test_a_module_around_others_is_ranked_by_its_own_ops(tmp_path):
    for approximate in ("tanh", "none"):
        torch.manual_seed(0)
        model, x = nn.Sequential(Outer("none"), Outer(approximate)), torch.randn(16, 32)
        with PrecisionDebugger(dump_path=tmp_path / approximate, task="tensor").record(model):
            model(x)
    given = model[0](x).detach()
    exact = (F.gelu(given, approximate="tanh") - F.gelu(given)).norm() / F.gelu(given).norm()
    first = compare_dumps(tmp_path / "tanh", tmp_path / "none").details["modules"][0]
    assert first == {"module": "1", "added_error": pytest.approx(float(exact), rel=0.01)}
