"""Rewrites samples.tar.xz with the real mindstudio-probe. Run it with the Python of an environment that has it."""

import os
import sys
import tarfile
import tempfile
from pathlib import Path

import runs
from msprobe.pytorch import PrecisionDebugger

HERE = Path(__file__).absolute().parent
SAMPLES = [
    *(("statistics", "mix", variant, 1) for variant in ("healthy", "bfloat16", "gelu", "gradient", "overflow")),
    *(("tensor", "mix", variant, 1) for variant in ("healthy", "bfloat16", "gelu", "gradient", "overflow")),
    *((task, level, v, 1) for task in ("statistics", "tensor") for level in ("L0", "L1") for v in ("healthy", "gelu")),
    *(("md5", "mix", variant, 1) for variant in ("healthy", "gelu")),
    *((task, "mix", "healthy", 1) for task in ("xor", "structure")),
    ("tensor", "debug", "healthy", 1),
    *(("statistics", "mix", variant, 2) for variant in ("training", "accumulating")),
]


def _anonymous(member):
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return member


def main():
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(HERE / "samples.tar.xz", "w:xz") as archive:
        for task, level, variant, steps in SAMPLES:
            folder = Path(scratch, f"{task}_{level}_{variant}")
            if not os.fork():  # it allows one debugger in a process
                runs.train(PrecisionDebugger, folder, variant, task=task, level=level, steps=steps)
                os._exit(0)
            assert os.wait()[1] == 0
            for file in folder.rglob("*.json"):
                text = file.read_text().replace(scratch, "/data").replace(sys.prefix, "/venv")
                file.write_text(text.replace(str(HERE), "/job"))
            archive.add(folder, folder.name, filter=_anonymous)


if __name__ == "__main__":
    main()
