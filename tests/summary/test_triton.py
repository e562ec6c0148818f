"""The Triton kernel without a GPU: run in Triton's interpreter against the format's definition, and compiled."""

import functools
import importlib.metadata
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

import probe.summary
from probe import devices
from probe.summary.device import DeviceSummariser, has_triton
from probe.summary.keys import TILE
from tests.summary import triton_runs
from tests.summary.test_summaries import (
    FLOATS,
    OTHERS,
    assert_is_summary_of,
    assert_monitors_figures,
    decoded,
    samples,
)
from tests.support.forked import run_forked

triton = pytest.importorskip("triton", reason="Triton is not installed")
needs_interpreter = pytest.mark.skipif(
    tuple(map(int, importlib.metadata.version("triton").split(".")[:2])) < (3, 7),
    reason="before Triton 3.7, its interpreter does not work with today's NumPy",
)


@pytest.fixture(scope="module", autouse=True)
def _interpreter_ends():
    yield
    triton_runs.interpreter().shutdown()
    triton_runs.interpreter.cache_clear()


def interpreted(make_tensors, **options):
    return triton_runs.interpreter().submit(triton_runs.summarise, make_tensors, **options).result()


@needs_interpreter
@pytest.mark.parametrize(
    "dtype", [*FLOATS, *(pytest.param(d, marks=pytest.mark.slow) for d in [*OTHERS, torch.float8_e4m3fn])], ids=str
)
def test_the_kernel_gives_the_summary_of_every_sample(dtype):
    make = functools.partial(samples, dtype)
    results, notes, taken = interpreted(make)
    assert (notes, taken) == ([], len(results))
    for result, tensor in zip(results, make(), strict=True):
        assert_is_summary_of(result, tensor)


def documented_samples():
    values = torch.randn(2 * TILE + 77, generator=torch.Generator().manual_seed(1))
    values[[3, TILE + 1]] = torch.tensor([math.nan, -1e30])
    return [values, values.half(), values.double(), values.nan_to_num(0).clamp(-9, 9).mul(2**40).long()]


@needs_interpreter
def test_the_kernel_follows_the_definition_in_the_manual():
    blocks = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/format.md").read_text(), re.S)
    definition = {}
    exec(next(block for block in blocks if "def digest" in block), definition)
    for result, tensor in zip(interpreted(documented_samples)[0], documented_samples(), strict=True):
        summary = decoded(result.summary)
        assert summary["digest"] == definition["digest"](tensor.numpy())
        assert summary["sketch"] == pytest.approx(
            definition["sketch"](tensor.numpy()), abs=1e-6 * summary["sketched_norm"]
        )


def layouts():
    generator = torch.Generator().manual_seed(2)
    heads = torch.randn(2, 37, 4, 32, generator=generator).bfloat16()
    block = torch.randn(3, 4, 5, 3, 4, 5, 2, generator=generator)
    long = torch.randn(150 * TILE + 11, generator=generator)
    long[70 * TILE] = math.inf  # one chunk is not ordinary, among several that each program takes
    return [
        heads.transpose(1, 2),
        heads[..., :16],
        heads[..., 3:19],
        heads[..., :12],
        heads[:, :, :1].expand(-1, -1, 5, -1),
        heads.view(-1)[1:],
        heads.view(-1)[::3],
        block[..., 0].permute(5, 4, 3, 2, 1, 0),
        torch.view_as_complex(block).transpose(0, 3),
        long,
        block.permute(6, 5, 4, 3, 2, 1, 0),  # more axes than the kernel has
    ]


@needs_interpreter
def test_the_kernel_reads_any_strides_where_they_lie():
    results, notes, taken = interpreted(layouts, programs=2)
    assert (notes, taken) == ([], len(results) - 1)
    for result, tensor in zip(results, layouts(), strict=True):
        assert_is_summary_of(result, tensor)


@needs_interpreter
@pytest.mark.parametrize(("dtype", "eps"), [(torch.bfloat16, 9.0), (torch.float16, 9 + 1e-9), (torch.float64, 1e-300)])
def test_the_kernel_gives_a_monitors_figures(dtype, eps):
    make = functools.partial(samples, dtype)
    results, notes, taken = interpreted(make, eps=eps)
    assert (notes, taken) == ([], len(results))
    for result, tensor in zip(results, make(), strict=True):
        assert_monitors_figures(result, tensor, eps)


class Uncompilable:
    def __init__(self, kernel):
        pass

    def __getitem__(self, grid):
        return self.launch

    def launch(self, *args, **kwargs):
        raise RuntimeError(f"the C compiler failed on {tempfile.mktemp()}")  # each attempt has other words


class Miscompiled:
    """It leaves out the last element."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return lambda *args, **kwargs: self.kernel[grid](*args[:7], args[7] - 1, *args[8:], **kwargs)


@needs_interpreter
@pytest.mark.parametrize(("kernel", "reason"), [(Uncompilable, "C compiler"), (Miscompiled, "known tensor wrong")])
def test_a_kernel_that_fails_gives_way_to_the_other_reducers_with_a_note(kernel, reason):
    results, notes, taken = interpreted(documented_samples, kernel=kernel)
    assert taken == 0 and len(notes) == 4 and all(reason in note for note in notes)
    assert "with torch ops" in notes[0] and "on the host" in notes[2]
    for result, tensor in zip(results, documented_samples(), strict=True):
        assert_is_summary_of(result, tensor)


def compiled(dtype, shape, stride, capability, for_monitor=False):
    """The kernel that the reducer's own launch would run on such a GPU."""
    if not has_triton():
        pytest.skip("the kernel is not used with this Triton, whose compiler aborts on it")
    from triton.backends.compiler import GPUTarget

    from probe.summary import triton_kernel, triton_reducer

    driver = mock.Mock(get_current_device=lambda: capability, get_current_stream=lambda _: 0)
    driver.get_current_target = lambda: GPUTarget("cuda", capability, 32)
    outbox, device = mock.Mock(capacity=1 << 20, upload=torch.from_numpy), mock.MagicMock(triton_programs=lambda _: 132)
    kernel, run = [], triton_kernel.summarise.run

    def compile_only(*args, **kwargs):
        kernel.append(run(*args, **kwargs | {"warmup": True}))

    with (
        mock.patch("triton.runtime.jit.driver", mock.Mock(active=driver)),
        mock.patch.object(triton_kernel.summarise, "run", compile_only),
    ):
        tensor = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
        reducer = triton_reducer.TritonReducer(outbox, torch.device("cpu"), device)
        reducer.add(tensor, 1e-8 if for_monitor else None, print)
    return kernel[0]


def resources(kernel, folder):
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    usage = subprocess.check_output([tool, "-res-usage", folder / "kernel.cubin"], text=True)
    return {name: int(number) for name, number in re.findall(r"(REG|STACK):(\d+)", usage)}


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("dtype", "shape", "stride", "for_monitor"),
    [
        (torch.bfloat16, (4096, 4096), (4096, 1), False),
        (torch.float32, (4096, 4096), (4096, 1), True),
        (torch.float16, (4, 32, 2048, 64), (2**22, 64, 2048, 1), False),
    ],
    ids=["contiguous", "monitor", "attention heads"],
)
def test_the_common_cases_compile_to_wide_loads_and_stay_in_registers(
    tmp_path, capability, dtype, shape, stride, for_monitor
):
    kernel = compiled(dtype, shape, stride, capability, for_monitor)
    assert re.search(r"cp\.async\S* .*, 0x10|ld\.global\S*\.v4\.b32", kernel.asm["ptx"])
    assert resources(kernel, tmp_path)["STACK"] <= 64  # bytes of spilt registers for each thread


@pytest.mark.parametrize(
    ("capability", "dtype", "shape", "stride"),
    [
        (80, torch.float8_e4m3fn, (4096, 4096), (1, 4096)),
        (90, torch.bool, (4096, 4096), (4096, 1)),
        (90, torch.bfloat16, (8, 64, 56, 56), (200704, 1, 3584, 64)),
        (90, torch.float64, (2**33,), (1,)),
        (80, torch.int64, (2,) * 6, (1, 2, 4, 8, 16, 32)),
    ],
    ids=["transposed float8", "mask", "channels last", "huge float64", "six axes of int64"],
)
def test_the_rare_cases_compile(capability, dtype, shape, stride):
    assert f".target sm_{capability}" in compiled(dtype, shape, stride, capability).asm["ptx"]


@pytest.mark.parametrize(
    ("release", "is_used"), [("3.2.0", False), ("2.10.0", False), ("3.3.1", True), ("3.10+git", True)]
)
def test_a_triton_whose_compiler_would_abort_is_not_used(monkeypatch, release, is_used):
    monkeypatch.setattr(triton, "__version__", release)
    assert has_triton.__wrapped__() == is_used


@pytest.mark.parametrize("is_installed", [True, False], ids=["broken", "absent"])
def test_a_triton_that_cannot_be_imported_gets_a_note_if_it_is_installed(tmp_path, is_installed):
    def program():
        (tmp_path / "triton.py").write_text("import its_missing_library")
        sys.path.insert(0, str(tmp_path))
        for name in [name for name in sys.modules if "triton" in name and name.startswith(("triton", "probe"))]:
            del sys.modules[name]
            vars(probe.summary).pop(name.rpartition(".")[2], None)
        if not is_installed:
            sys.modules["triton"] = None
        has_triton.cache_clear()
        devices.named("cpu").triton_programs = lambda card: 3
        notes, results, tensor = [], [], torch.randn(10_000)
        summariser = DeviceSummariser(notes.append, notes.append)
        summariser.submit(tensor, results.append)
        summariser.drain()
        assert_is_summary_of(results[0], tensor)
        assert ["its_missing_library" in note for note in notes] == [True] * is_installed

    ending = run_forked(program)
    assert ending.status == 0, ending.err
