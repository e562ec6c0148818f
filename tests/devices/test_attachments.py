"""Margins and second sketches on the simulated NPU are those of the host, and leave the program alone."""

import numpy as np
import pytest
import torch

from probe import open_dump
from tests.support.fake_npu import FAULTS, aten
from tests.support.npu_runtime import state
from tests.support.observing import record
from tests.support.on_npu import on_npu


def choose_on(folder, where):
    x = torch.randn(40, 509, generator=torch.Generator().manual_seed(0))
    x[0], x[0, 5] = torch.finfo(x.dtype).min, torch.finfo(x.dtype).max  # its margin overflows
    x = x.to(where)
    recording = record(folder / where, lambda: (x.argmax(-1), x > 0.5), task="statistics")
    (trace,) = open_dump(recording.folder).traces()
    arrays = [{name: read().tolist() for name, read in trace.attachments(at).items()} for at in range(len(trace))]
    return recording, arrays, trace.summaries[trace.transposed[trace.tensors["summary"][0]]]


def unsupported(result):
    raise RuntimeError("call aclnnTopk failed: this dtype is not supported")


@pytest.mark.parametrize("trouble", [None, "saturation", "missing op"])
@on_npu
def test_they_are_those_of_the_host(tmp_path, trouble):
    state.saturates = trouble == "saturation"
    if trouble == "missing op":
        FAULTS[aten.topk.values] = unsupported
    (recording, arrays, second), (_, expected, expected_second) = (choose_on(tmp_path, at) for at in ("npu", "cpu"))
    assert arrays == expected and all(len(of_call["margins"]) == 16 for of_call in arrays)
    assert second["digest"] == expected_second["digest"]
    np.testing.assert_allclose(second["sketch"], expected_second["sketch"], atol=1e-5 * second["sketched_norm"])
    assert not state.overflow_flag
    assert ["made on the host" in note for note in recording.notes] == ([True] if trouble == "missing op" else [])
