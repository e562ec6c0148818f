"""Healthy training on a GPU, with its real kernels, raises no alarm."""

import pytest
import torch

from probe import PrecisionDebugger, compare_dumps, seed_all
from probe.cli import main

pytest.importorskip("transformers", reason="the models come from transformers")
from tests.gpu.models import MODELS, PRECISIONS, train


@pytest.fixture(autouse=True)
def _without_dropout():
    seed_all(rm_dropout=True)
    yield
    seed_all()
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", MODELS)
def test_a_gpu_run_agrees_with_float32_on_the_cpu_and_passes_check(tmp_path, name, precision):
    train(name, "cpu", "float32", PrecisionDebugger(dump_path=tmp_path / "golden"))
    for task in ("statistics", "tensor"):
        train(name, "cuda", precision, PrecisionDebugger(dump_path=tmp_path / task, task=task))
        result = compare_dumps(tmp_path / task, tmp_path / "golden")
        assert result.verdict in ("identical", "agrees"), result
    assert main(["check", str(tmp_path / "tensor")]) == 0
