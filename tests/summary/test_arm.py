"""The C kernel, built for 64-bit Arm and run under QEMU, computes what NumPy does."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from probe.records import SKETCH_SIZE, SUMMARY, numpy_dtype
from probe.summary import host, numpy_kernel
from probe.summary.keys import TILE, WIDTH

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
SIZES = [1, 7, 8, WIDTH, WIDTH + 1, 3 * WIDTH + 130, TILE - 1, TILE, TILE + 9, 37 * TILE + 5]
OUTPUT = np.dtype(
    [(name, "<f8") for name in ("max", "min", "sum", "squares", "extreme_squares")]
    + [(name, "<i8") for name in ("nan_count", "inf_count", "extreme_count", "small_count")]
    + [("digest", "<u8"), ("sketch", "<f4", SKETCH_SIZE)]
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which(COMPILER) and shutil.which(EMULATOR)),
        reason="needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user",
    ),
]


def build_kernel(folder):
    program, source = folder / "kernel", Path(__file__).with_name("kernel_main.c")
    options = ["-O3", "-fopenmp-simd", "-static", f"-I{Path(host.__file__).parent}"]
    subprocess.run([COMPILER, *options, source, "-o", program, "-lm"], check=True)
    return program


@pytest.fixture(scope="module")
def on_arm(tmp_path_factory):
    program = build_kernel(tmp_path_factory.mktemp("arm"))

    def run(values, dtype, eps=-1):
        command = [EMULATOR, program, str(host._NATIVE_CODES[dtype]), str(eps)]
        output = subprocess.run(command, input=values.tobytes(), capture_output=True, check=True).stdout
        return np.frombuffer(output, OUTPUT)[0]

    return run


def samples(dtype):
    random = np.random.default_rng(0)
    for size in SIZES:
        yield (random.standard_normal(size) * 30 + 3).astype(numpy_dtype(dtype))
    if "float" in dtype:
        special = random.standard_normal(3 * TILE)
        special[[5, TILE + 508, TILE + 509]] = np.nan, -np.inf, -65504
        yield special.astype(numpy_dtype(dtype))
        yield (random.standard_normal(TILE) * 1e-6).astype(numpy_dtype(dtype))  # subnormal in float16


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64", "int64", "int32"])
def test_the_summaries_are_numpys(on_arm, dtype):
    for values in samples(dtype):
        expected = np.frombuffer(numpy_kernel.summarise(values, dtype), SUMMARY)[0]
        whole, light = on_arm(values, dtype), on_arm(values, dtype, 0.5)
        norm, finite = expected["sketched_norm"], values.size - expected["nan_count"] - expected["inf_count"]
        assert whole["digest"] == expected["digest"]
        np.testing.assert_allclose(whole["sketch"], expected["sketch"], rtol=0, atol=1e-5 * norm)
        assert light["small_count"] == np.count_nonzero(np.abs(values.astype(np.float64)) < 0.5)
        for got in (whole, light):
            for name in ("max", "min", "nan_count", "inf_count", "extreme_count"):
                assert got[name] == expected[name]
            assert np.sqrt(got["squares"]) == pytest.approx(norm, rel=1e-6)
            assert got["sum"] / finite == pytest.approx(expected["mean"], abs=1e-6 * expected["norm"] / finite**0.5)
