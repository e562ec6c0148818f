"""Where the files of a dump lie. A job's further processes each have a dump of their own under `processes/`."""

import os
import re
from pathlib import Path

from probe.errors import ProbeError

PROCESSES = "processes"


def step_path(folder: Path, step: int, rank: int) -> Path:
    return folder / f"step{step}" / f"rank{rank}.h5"


def process_folder(folder: Path, name: str) -> Path:
    return folder / PROCESSES / name


def in_natural_order(name: str) -> list[int | str]:
    """A key by which worker-2 comes before worker-10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise ProbeError(
            f"{path} exists already. Use another dump_path, or set overwrite (`--overwrite` for `msprobe dump`) "
            "to replace it."
        )
