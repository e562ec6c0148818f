"""docs/format.md is true, and files of every format version stay readable."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

from probe import PrecisionDebugger, compare_dumps, open_dump
from probe.records import tensors_of
from tests.support.step_files import read_whole

SAMPLES = Path(__file__).parent / "version1"


@pytest.fixture(scope="module")
def page():
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/format.md").read_text(), re.S):
        exec(code, names)
    return names


@pytest.mark.parametrize("sample", ["statistics", "tensor"])
def test_the_pages_reader_agrees_with_ours(page, sample):
    theirs = [
        (op, phase, slot, tuple(layout["shape"]), summary["norm"], data)
        for op, phase, slot, layout, summary, data in page["read_outputs"](SAMPLES / f"{sample}.h5")
    ]
    assert theirs == [
        (record.op, record.phase, slot, info.shape, info.norm, info.numpy().tobytes() if info.has_values else None)
        for record in open_dump(SAMPLES / f"{sample}.h5").records()
        for slot, info in tensors_of(record.outputs)
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.float8_e5m2])
def test_the_pages_digest_and_sketch_are_those_recorded(page, tmp_path, dtype):
    x = torch.randn(50, 100, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    x[0, :3] = torch.tensor([torch.nan, -torch.inf, torch.finfo(dtype).min], dtype=torch.float64)
    x = x.to(dtype)
    with PrecisionDebugger(dump_path=tmp_path, task="tensor", compress=True).record():
        x.t()
    ((_, _, _, layout, summary, data),) = page["read_outputs"](tmp_path / "step0/rank0.h5")
    flat = np.frombuffer(data, layout["dtype"])
    assert data == x.t().contiguous().view(torch.uint8).numpy().tobytes()
    assert int(summary["digest"]) == page["digest"](flat)
    np.testing.assert_allclose(summary["sketch"], page["sketch"](flat), rtol=0, atol=1e-5 * summary["sketched_norm"])


@pytest.mark.parametrize("sample", ["statistics", "tensor"])
def test_a_file_of_version_1_opens_whole(page, sample):
    """Each holds `relu(linear(x)).sum().backward()` in bfloat16, with x = [[0, 1, ..., 63]] and weights of 1/4."""
    dump = open_dump(SAMPLES / f"{sample}.h5")
    records = {record.name: record for record in dump.records()}
    assert dump.complete and dump.notes == [] and len(read_whole(dump)) == 1 + 2 * len(records) == 27
    linear, gradient = records["Functional.linear.0.forward"], records["Functional.linear.0.backward"].outputs["1"]
    assert (linear.module, linear.source, linear.inputs["0"].mean) == ("0", "train.py:9", 31.5)
    assert (linear.outputs["0"].dtype, linear.outputs["0"].shape, linear.outputs["0"].max) == ("bfloat16", (1, 2), 504)
    expected = np.tile(np.arange(64), 2).astype(ml_dtypes.bfloat16)
    assert int(gradient._summary["digest"]) == page["digest"](expected)
    assert gradient.numpy().tobytes() == expected.tobytes() if sample == "tensor" else not gradient.has_values


@pytest.mark.parametrize("sample", ["statistics", "tensor", "tokens"])
def test_a_file_of_version_2_opens_whole(page, sample):
    """Each holds `y = embedding([[0, 1]]); y.argmax(-1); y.sum().backward()`, with the weights 0, 1, 4, 9 and so on."""
    file = SAMPLES.with_name("version2") / f"{sample}.h5"
    dump = open_dump(file)
    (trace,) = dump.traces()
    rows, y = trace.rows_by_name(), np.square(np.arange(2 * 509, dtype=np.float32))
    assert dump.complete and dump.notes == [] and len(read_whole(dump)) == 1 + 2 * len(rows)
    assert len(list(page["read_outputs"](file))) == sum(1 for record in trace for _ in tensors_of(record.outputs))
    choice = {name: read().tolist() for name, read in trace.attachments(rows["Tensor.argmax.0.forward"]).items()}
    assert choice == {"margins": [508**2 - 507**2, 1017**2 - 1016**2], "chosen": [508, 508]}
    summary = trace.tensors["summary"][trace.records["first_input"][rows["Tensor.argmax.0.forward"]]]
    assert int(trace.summaries["digest"][trace.transposed[summary]]) == page["digest"](y.reshape(2, 509).T.ravel())
    ((size, gradient),) = trace.final_gradients.values()
    assert (size, trace.summaries["mean"][gradient]) == (4 * 509, 0.5)
    assert bool(trace.attachments(rows["Module.0.Embedding.forward.0"])) == (sample == "tokens")


def test_version_1_compares_with_version_2_and_says_what_it_cannot_show(tmp_path):
    """The sample holds the argmax of the same values in float32."""
    results = []
    for dtype in (torch.float32, torch.bfloat16):
        x = torch.linspace(0, 1, 2 * 509).to(dtype)
        with PrecisionDebugger(dump_path=tmp_path / str(dtype)).record():
            x.argmax()
        results.append(compare_dumps(tmp_path / str(dtype), SAMPLES / "choice.h5"))
    assert [result.verdict for result in results] == ["identical", "agrees"]
    assert "format 1" not in str(results[0])
    assert "format 1 has no margins" in str(results[1]) and "a multiple of 509" in str(results[1])
