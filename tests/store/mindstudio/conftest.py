import functools
import shutil
import tarfile
from pathlib import Path

import pytest

from probe import PrecisionDebugger
from tests.store.mindstudio import runs


@pytest.fixture(scope="session")
def theirs(tmp_path_factory):
    """The real peer's dump of a run, moved from where it was made."""
    folder = tmp_path_factory.mktemp("theirs")
    with tarfile.open(Path(__file__).with_name("samples.tar.xz")) as archive:
        archive.extractall(folder, **({"filter": "data"} if hasattr(tarfile, "data_filter") else {}))
    return lambda variant, task="statistics", level="mix": folder / f"{task}_{level}_{variant}"


@pytest.fixture(scope="session")
def ours(tmp_path_factory):
    @functools.cache
    def record(variant, task="statistics", level="mix"):
        folder, steps = tmp_path_factory.mktemp("ours") / "dump", 1 + (variant in ("training", "accumulating"))
        return runs.train(PrecisionDebugger, folder, variant, task=task, level=level, steps=steps)

    return record


@pytest.fixture
def copied(theirs, tmp_path):
    """The one process's folder in a copy that a test may spoil."""
    return lambda *sample: next(shutil.copytree(theirs(*sample), tmp_path / "copy").glob("step0/proc*"))
