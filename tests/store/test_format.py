"""docs/format.md is true, and files of format version 1 stay readable."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

from probe import PrecisionDebugger, open_dump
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
