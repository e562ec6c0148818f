"""Finds a faulty NPU kernel on a simulated device, with a golden run and without one.

python examples/npu_faulty_kernel/run.py [--kernel npu_rms_norm | --healthy] [-o DIR]
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
KERNELS = ("npu_swiglu", "npu_rms_norm", "npu_rotary_mul", "npu_fusion_attention")


def msprobe(*arguments, folder, **variables):
    """Runs a command, and ends the example if it does anything but give a verdict."""
    print(f"\n$ msprobe {shlex.join(arguments)}", flush=True)
    ending = subprocess.run([sys.executable, "-m", "probe", *arguments], cwd=folder, env=os.environ | variables)
    if ending.returncode not in ((0,) if arguments[0] == "dump" else (0, 1)):
        sys.exit(ending.returncode)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kernel", choices=KERNELS, default=KERNELS[0], help="the kernel to break")
    parser.add_argument("--healthy", action="store_true", help="break none")
    parser.add_argument("-o", "--output", type=Path, help="where to keep the dumps (default: nowhere)")
    options = parser.parse_args()
    on_npu = {
        "PYTHONPATH": os.pathsep.join([str(HERE / "simulated"), str(HERE.parents[1])]),
        "FAULTY_KERNEL": "" if options.healthy else options.kernel,
    }
    script = str(HERE / "train.py")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.output or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        msprobe("dump", "--task", "tensor", "-o", "target", script, folder=folder, **on_npu)
        msprobe("dump", "--task", "tensor", "--npu-fallback", "-o", "golden", script, folder=folder)
        msprobe("compare", "target", "golden", folder=folder)
        msprobe("check", "target", folder=folder)


if __name__ == "__main__":
    main()
