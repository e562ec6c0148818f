"""Counts the instructions for each element that the C kernel takes on 64-bit Arm, under QEMU.

It needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user.
"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

from probe.records import numpy_dtype
from probe.summary import host
from probe.summary.keys import TILE
from tests.summary.test_arm import EMULATOR, build_kernel

DTYPES = ("float32", "bfloat16", "float16")
PASSES = {"a summary, for a dump": -1, "the statistics of a monitor": 0.5}  # and the kernel's eps


def instructions(program, dtype, eps, count):
    """QEMU logs a line for each block that it runs, and here each block is one instruction."""
    values = np.random.default_rng(0).standard_normal(count).astype(numpy_dtype(dtype))
    command = [EMULATOR, "-singlestep", "-d", "exec,nochain", program, str(host._NATIVE_CODES[dtype]), str(eps)]
    return subprocess.run(command, input=values.tobytes(), capture_output=True, check=True).stderr.count(b"\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        program = build_kernel(Path(folder))
        for label, eps in PASSES.items():
            # The difference between two sizes leaves out the start of the program.
            counts = ([instructions(program, dtype, eps, tiles * TILE) for tiles in (8, 40)] for dtype in DTYPES)
            print(f"| {label} | {' | '.join(f'{(large - small) / (32 * TILE):.1f}' for small, large in counts)} |")
