"""Task `tokens` changes nothing, and what it keeps of each token is what the tensors themselves give."""

import numpy as np
import pytest
import torch

from probe import open_dump
from probe.summary import tokens
from tests.capture.models import Transformer
from tests.support.npu_runtime import state
from tests.support.observing import observe, record
from tests.support.on_npu import on_npu


def attachments(folder):
    (trace,) = open_dump(folder).traces()
    forward = np.flatnonzero(trace.records["phase"] == 0)
    return {(trace.name(at), name): read() for at in forward for name, read in trace.attachments(at).items()}


def train(model, where="cpu"):
    ids = torch.randint(32, (3, 7), generator=torch.Generator().manual_seed(1))
    model(ids.to(where)).backward()
    return ids


def test_training_is_unchanged_and_no_tensor_is_kept(tmp_path):
    recording = observe(tmp_path, train, Transformer, task="tokens")
    kept = attachments(tmp_path)
    assert np.array_equal(kept["Module.Transformer.forward.0", "tokens.input.0"], recording.result)
    assert kept["Module.head.Linear.forward.0", "tokens.output.0"].shape == (3, 7, tokens.COLUMNS)
    assert not any("weight" in name for _, name in kept)
    assert not recording["Module.head.Linear.forward.0"].outputs["0"].has_values


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("width", [64, 7])
def test_a_sketch_is_that_of_the_values(tmp_path, dtype, width):
    x = (torch.randn(3, 5, width, generator=torch.Generator().manual_seed(0)) * 300).to(dtype)
    with torch.autocast("cpu"):
        record(tmp_path, lambda model: model(x), torch.nn.Identity(), task="tokens")
    sketches = attachments(tmp_path)["Module.Identity.forward.0", "tokens.output.0"]
    np.testing.assert_allclose(sketches, tokens.sketch_tokens(x.double().numpy(), (0, 1)), atol=2e-3)
    np.testing.assert_allclose(sketches[..., -1], x.double().norm(dim=-1), rtol=1e-6)


@pytest.mark.parametrize("kind", ["noise", "shift", "channel"])
def test_the_distance_of_sketches_estimates_that_of_tokens(kind):
    ratios = []
    for width in range(256, 8192, 61):
        noise = np.random.default_rng(width).normal(size=width)
        gap = {"noise": noise, "shift": np.ones(width), "channel": np.arange(width) == 77}[kind]
        ratios.append(np.linalg.norm(tokens.sketch_tokens(gap[None], (0,))[0, : tokens.SUMS]) / np.linalg.norm(gap))
    assert 0.5 < np.median(ratios) < 1.5 and max(ratios) < 3


@pytest.mark.parametrize(
    ("shape", "stride", "grid", "axes"),
    [
        ((2, 9, 64), None, (2, 9), (0, 1)),
        ((18, 64), None, (2, 9), (0,)),
        ((2, 1, 64), None, (2, 9), (0, 1)),
        ((2, 4, 9, 16), None, (2, 9), (0, 2)),
        ((2, 9, 4, 16), None, (2, 9), (0, 1)),
        ((4, 4, 1, 16), None, (4, 1), (0, 2)),
        ((18, 4, 16), None, (18,), (0,)),
        ((2, 4, 4, 16), (256, 16, 64, 1), (2, 4), (0, 2)),
        ((2, 4, 4, 16), (256, 64, 16, 1), (2, 4), None),
        ((2, 4, 30, 16), None, (2, 9), None),
        ((64,), None, (2, 9), None),
    ],
)
def test_the_axes_that_count_tokens(shape, stride, grid, axes):
    assert tokens.token_axes(shape, stride, grid) == axes


@on_npu
def test_a_device_gives_what_the_host_gives(tmp_path):
    for where in ("cpu", "npu"):
        observe(
            tmp_path / where, lambda model, w=where: train(model, w), lambda w=where: Transformer().to(w), task="tokens"
        )
    on_host, on_device = attachments(tmp_path / "cpu"), attachments(tmp_path / "npu")
    modules = [key for key in on_host if key[0].startswith("Module.")]
    assert len(modules) > 10
    for key in modules:
        np.testing.assert_allclose(on_device[key], on_host[key], atol=1e-3)


@on_npu
def test_the_program_waits_no_more_than_for_statistics(tmp_path):
    model, ids, waits = Transformer().to("npu"), torch.randint(32, (3, 7)).to("npu"), {}

    def program(model):
        before = state.waits
        model(ids)
        return state.waits - before

    for run, task in enumerate(("statistics", "statistics", "tokens")):  # the first tries the device's kernels
        waits[task] = record(tmp_path / str(run), program, model, task=task).result
    assert waits["tokens"] <= waits["statistics"]
