"""Recording and swapping fused ops on the example's simulated NPU, which lives in a process of its own."""

from unittest import mock

import pytest
import torch

from probe import PrecisionDebugger, ProbeError, fallbacks
from probe.analysis.replay import replay
from tests.devices.test_precision import settings_of
from tests.support import fake_npu
from tests.support.observing import record
from tests.support.on_npu import on_npu


def leaves():
    return torch.randn(3, 8).npu().requires_grad_(), torch.randn(8).npu().requires_grad_()


def slots(recording):
    return [(r.name, list(r.inputs), list(r.outputs)) for r in recording.records]


@on_npu
def test_an_op_is_one_record_under_any_of_its_names(tmp_path):
    import torch_npu

    x, gamma = leaves()
    op = torch.ops.npu.npu_rms_norm

    def run(name, owner):
        return record(tmp_path / name, lambda: owner.npu_rms_norm(x, epsilon=0.1, gamma=gamma)[0].sum().backward())

    expected = slots(run("torch_npu", torch_npu))
    assert expected[0] == ("NPU.npu_rms_norm.0.forward", ["0", "1", "2"], ["0", "1"])
    assert expected[-1] == ("NPU.npu_rms_norm.0.backward", ["0"], ["0", "1"])
    assert slots(run("ops", torch.ops.npu)) == expected
    for name, function in {
        "calls the op": lambda *args, **kwargs: op(*args, **kwargs),
        "does not": lambda *args, **kwargs: fallbacks.npu_rms_norm(*args, **kwargs),
    }.items():
        torch_npu.npu_rms_norm = function
        assert slots(run(name, torch_npu)) == expected
        assert torch_npu.npu_rms_norm is function


@on_npu
def test_a_list_swaps_just_those_ops_until_another_debugger_is_made(tmp_path):
    import torch_npu

    x, gamma = leaves()
    swiglu = torch_npu.npu_swiglu  # bound before the swap

    def run(name, **settings):
        def program():
            torch_npu.npu_rms_norm(swiglu(x), gamma[:4])[0].sum().backward()

        recording = record(tmp_path / name, program, **settings)
        return recording, recording["NPU.npu_swiglu.0.forward"].outputs["0"].load()

    healthy, right = run("healthy")
    torch_npu.faulty_kernel = "npu_swiglu"
    for name, setting, is_cured in [
        ("suspect", ["npu_swiglu"], True),
        ("innocent", ["npu_rms_norm"], False),
        ("all", True, True),
        ("none", False, False),
    ]:
        recording, got = run(name, npu_fallback=setting)
        assert torch.allclose(got, right, rtol=1e-5, atol=0) == is_cured, name
        assert slots(recording) == slots(healthy)
        assert recording["NPU.npu_swiglu.0.backward"].outputs["0"].device == "npu:0"
        assert any("ran as fallbacks" in note for note in recording.notes) == bool(setting)
    assert settings_of(tmp_path / "suspect")["npu_fallback"] == ["npu_swiglu"]
    assert "npu_fallback" not in settings_of(tmp_path / "none")
    with pytest.raises(ProbeError, match="'npu_geglu', which this release of torch_npu lacks"):
        PrecisionDebugger(npu_fallback=["npu_geglu"])


@on_npu
def test_nothing_is_float64_on_the_device(tmp_path):
    import torch_npu

    made, to_npu = set(), fake_npu._to_npu
    x = torch.randn(2, 3, 2, 4).half().npu()
    with mock.patch.object(fake_npu, "_to_npu", lambda host, card: made.add(host.dtype) or to_npu(host, card)):
        for task in ("statistics", "tensor"):
            record(
                tmp_path / task,
                lambda: torch_npu.npu_fusion_attention(x, x, x, 2, "BSND", sink=torch.ones(2).npu()),
                task=task,
                npu_fallback=True,
            )
    assert torch.float32 in made and torch.float64 not in made


@on_npu
def test_replay_leaves_out_rows_that_see_no_key_and_nothing_else(tmp_path):
    import torch_npu

    q, k, v = (torch.randn(1, 4, 2, 8).npu().requires_grad_() for _ in range(3))
    mask = torch.ones(4, 4, dtype=torch.bool).triu().npu()  # hides all of row 0

    def statuses(name, rows):
        def program():
            torch_npu.npu_fusion_attention(q, k, v, 2, "BSND", atten_mask=mask)[0][:, rows].sum().backward()

        forward, backward = record(tmp_path / name, program).where(op="NPU.npu_fusion_attention")
        assert forward.outputs["0"].load()[0, 0].all()
        return replay(forward).status, replay(backward, forward).status

    assert statuses("unused", slice(1, None)) == ("passed", "passed")
    assert statuses("used", slice(None)) == ("passed", "not_checked")
    torch_npu.faulty_kernel = "npu_fusion_attention"
    assert statuses("faulty", slice(1, None))[0] == "failed"
