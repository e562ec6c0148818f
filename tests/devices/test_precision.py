"""TF32 and HF32 are recorded, and are allowed for in just the ops that use them."""

import json
import os
import subprocess
import sys
from unittest import mock

import h5py
import pytest
import torch
from torch import nn

from probe import PrecisionDebugger, compare_dumps, devices, seed_all
from probe.cli import main
from tests.support.fake_npu import FAULTS, aten
from tests.support.forked import run_forked
from tests.support.npu_runtime import state
from tests.support.observing import record
from tests.support.on_npu import on_npu


def settings_of(folder):
    with h5py.File(folder / "step0/rank0.h5") as file:
        return json.loads(file["header"][:].tobytes())["settings"]


def record_on(folder, device, **settings):
    torch.manual_seed(0)
    convolutions = [nn.Conv2d(3, 16, 3), nn.Tanh(), nn.Conv2d(16, 8, 3)]
    model = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(8 * 12 * 12, 64), nn.GLU()).to(device)
    image = torch.randn(4, 3, 16, 16).to(device)
    return record(folder / device, lambda model: model(image).square().sum().backward(), model, **settings).folder


def verdicts(folder, **settings):
    """The first suspect of `compare`, and the exit status of `check`."""
    target = record_on(folder, "npu", **settings)
    result = compare_dumps(target, record_on(folder, "cpu", **settings))
    return result.suspects[0].op if result.suspects else result.verdict, main(["check", str(target)])


@on_npu
def test_healthy_convolutions_in_hf32_raise_no_alarm(tmp_path):
    assert verdicts(tmp_path) == ("agrees", 0)
    assert verdicts(tmp_path / "statistics", task="statistics")[0] == "agrees"
    assert verdicts(tmp_path / "modules", level="L0")[0] == "agrees"


@on_npu
def test_a_dump_without_the_switch_gets_the_devices_default(tmp_path):
    with mock.patch.object(devices.named("npu"), "settings", dict):
        assert verdicts(tmp_path) == ("agrees", 0)
        assert "hf32_conv" not in settings_of(tmp_path / "npu")
        torch.npu.conv.allow_hf32, torch.npu.matmul.allow_hf32 = False, True
        assert verdicts(tmp_path / "matmul") == ("Functional.linear", 1)


@pytest.mark.parametrize("switch", ["allow_hf32", "cube_math_type"])
@on_npu
def test_matmuls_may_use_hf32_under_either_switch(tmp_path, switch):
    torch.npu.conv.allow_hf32 = False
    setattr(torch.npu.matmul, switch, True if switch == "allow_hf32" else torch.npu.CubeMathType.USE_HF32)
    assert verdicts(tmp_path) == ("agrees", 0)


def in_half(result):
    return result.copy_(result.half())


@pytest.mark.parametrize(
    ("kernel", "op"),
    [("convolution", "Functional.conv2d"), ("addmm", "Functional.linear"), ("glu", "Functional.glu")],
)
@on_npu
def test_what_was_not_asked_to_round_is_blamed_for_it(tmp_path, kernel, op):
    """The run's switch for convolutions is off only where they are at fault."""
    torch.npu.conv.allow_hf32 = kernel != "convolution"
    FAULTS[aten.convolution.default if kernel == "convolution" else getattr(aten, kernel).out] = in_half
    with mock.patch("tests.support.fake_npu._in_hf32", lambda x: x):  # so that the fault is the only error
        assert verdicts(tmp_path) == (op, 1)


@on_npu
def test_a_faulty_convolution_is_found_under_hf32(tmp_path):
    FAULTS[aten.convolution.default] = lambda result: result.mul_(1.02)
    assert verdicts(tmp_path) == ("Functional.conv2d", 1)


@on_npu
def test_the_header_names_the_chip_the_toolkit_and_the_switches(tmp_path):
    torch.npu.set_option({"ALLOW_INTERNAL_FORMAT": "disable"})
    expected = {
        "npu": "Ascend910B4",
        "cann": "8.5.0",
        "hf32_conv": True,
        "hf32_matmul": False,
        "fp32_as_fp16": False,
        "jit_compile": False,
        "allow_internal_format": False,
        "saturates_overflow": False,
    }
    assert settings_of(record_on(tmp_path, "npu")).items() >= expected.items()
    state.saturates = True
    assert settings_of(record_on(tmp_path / "saturating", "npu"))["saturates_overflow"] is True
    with mock.patch.object(torch.npu, "is_initialized", lambda: False):  # asking would start it, on card 0
        assert not {"npu", "saturates_overflow"} & settings_of(record_on(tmp_path, "cpu")).keys()


@on_npu
def test_a_switch_that_is_set_within_a_step_is_noted_once(tmp_path):
    with PrecisionDebugger(dump_path=tmp_path).record() as debugger:
        torch.npu.matmul.allow_hf32 = True
        torch.ones(1)
        debugger.stop()
    assert settings_of(tmp_path)["hf32_matmul"] is False
    with h5py.File(tmp_path / "step0/rank0.h5") as file:
        assert file["text"][:].tobytes().count(b'"kind": "settings", "message": "", "data": {"hf32_matmul": true}') == 1


@on_npu
def test_a_reproducer_sets_the_switches_of_its_run(tmp_path):
    torch.npu.conv.allow_hf32, torch.npu.matmul.cube_math_type = False, torch.npu.CubeMathType.USE_HF32
    assert main(["export", str(record_on(tmp_path, "npu")), "conv2d.0.forward", "--repro", str(tmp_path / "out")]) == 0
    torch.npu.conv.allow_hf32, torch.npu.matmul.cube_math_type = True, None
    script = {"__name__": "repro"}
    exec(next((tmp_path / "out").rglob("repro.py")).read_text(), script)
    script["set_precision"]()
    assert (torch.npu.conv.allow_hf32, torch.npu.matmul.cube_math_type.name) == (False, "USE_HF32")


@on_npu
def test_seed_all_sets_what_makes_an_npu_repeatable_in_any_mode(tmp_path):
    expected = {"HCCL_DETERMINISTIC": "true", "CLOSE_MATMUL_K_SHIFT": "1", "ATB_LLM_LCOC_ENABLE": "0"}
    with mock.patch.dict(os.environ, LCCL_DETERMINISTIC="0"):
        seed_all()
        assert os.environ.items() >= (expected | {"LCCL_DETERMINISTIC": "0"}).items()  # the user's own choice stays


def test_seed_all_sets_none_of_that_without_an_npu():
    code = "import os, probe; probe.seed_all(); assert 'HCCL_DETERMINISTIC' not in os.environ"
    subprocess.run([sys.executable, "-c", code], check=True)


TF32, ALL_KINDS = "tf32", ("matmuls", "convolutions", "recurrent")
has_new_switches = pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")


@pytest.mark.parametrize(
    ("statement", "lowered"),
    [
        ("pass", ALL_KINDS[1:]),
        ("cuda.matmul.allow_tf32 = True", ALL_KINDS),
        ("cudnn.allow_tf32 = False", ()),
        pytest.param("fp32_precision = 'tf32'", ALL_KINDS, marks=has_new_switches),
        pytest.param("cuda.matmul.fp32_precision = 'tf32'", ALL_KINDS, marks=has_new_switches),
        pytest.param("cudnn.conv.fp32_precision = 'ieee'", ("recurrent",), marks=has_new_switches),
        pytest.param("cudnn.rnn.fp32_precision = 'ieee'", ("convolutions",), marks=has_new_switches),
    ],
)
def test_tf32_is_recorded_however_it_was_set(tmp_path, statement, lowered):
    def program():
        exec(statement if statement == "pass" else f"torch.backends.{statement}")
        record(tmp_path, lambda: torch.ones(2, 2) @ torch.ones(2, 2))
        return main(["check", str(tmp_path), "--device", "cpu:0"])

    ending = run_forked(program)
    assert ending.status == 0, ending.err
    assert devices.named("cuda:0").operand_formats(settings_of(tmp_path)) == dict.fromkeys(lowered, TF32)


@pytest.mark.parametrize(
    ("device", "settings", "formats"),
    [
        ("cpu", {}, {}),
        ("cuda", {}, {"convolutions": TF32, "recurrent": TF32}),
        ("cuda", {"NVIDIA_TF32_OVERRIDE": "0", "tf32_matmul": True}, {}),
        ("npu", {"matmul_precision": "high", "tf32_matmul": True}, {"convolutions": TF32}),
        ("npu", {"hf32_matmul": True, "cube_math_type": "KEEP_DTYPE"}, {"convolutions": TF32}),
        ("npu", {"hf32_conv": False, "fp32_as_fp16": True}, {"matmuls": "float16", "convolutions": "float16"}),
        ("mps", {"tf32_cudnn": True}, {}),
    ],
)
def test_each_device_follows_only_its_own_switches(device, settings, formats):
    assert devices.named(device).operand_formats(settings) == formats
