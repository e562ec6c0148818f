"""Finds mindstudio-probe's `step<N>/rank<R>/` and `step<N>/proc<pid>/` folders, and opens each as a `StepReader`."""

import collections
import contextlib
import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from probe.errors import ProbeError
from probe.records import Array
from probe.store.header import MINDSTUDIO, Header
from probe.store.mindstudio.calls import DATA_FILES, read_entries, stacks_by_name
from probe.store.mindstudio.tables import Tables, TensorFile
from probe.store.reader import StepReader
from probe.store.schema import Status

_END_BYTES = 4096
_REMEDY = "Copy it again, or record the step again."


class MindstudioReader(StepReader):
    """One process's folder of one step. Opening it reads only the two ends of one file."""

    def __init__(self, path: Path, step: int, rank: int, world_size: int) -> None:
        self.path, self.step, self.rank = path, step, rank
        self._data_files = [path / name for name in DATA_FILES if (path / name).exists()]
        self._tensor_files: list[TensorFile] | None = None
        self._notes: list[dict[str, str]] = []
        if not self._data_files:
            raise ProbeError(f"{path} has no dump.json. {_REMEDY}")
        head, self.is_empty = self._read_ends(self._data_files[0])
        if head.get("framework", "pytorch") != "pytorch":
            raise ProbeError(f"{path} is a dump of {head['framework']}. Give one of a PyTorch program.")
        # The file is written empty at first, and filled when recording stops.
        self.status = Status.IN_FLIGHT if self.is_empty and head["task"] != "structure" else Status.COMPLETE
        config = {"task": head["task"], "level": head.get("level", "mix")}
        self.header = Header(step, rank, path.resolve().name, world_size, config=config, tool=MINDSTUDIO)

    def _read_ends(self, path: Path) -> tuple[dict[str, str], bool]:
        with self._explaining(path), path.open("rb") as file:
            start = file.read(_END_BYTES).decode(errors="replace")
            file.seek(max(path.stat().st_size - _END_BYTES, 0))
            if not file.read().rstrip().endswith(b"}"):
                raise ProbeError(f"{path} is truncated. {_REMEDY}")
            head = dict(re.findall(r'"(task|level|framework)"\s*:\s*"(\w+)"', start.partition('"data"')[0]))
            if "task" not in head:  # another program may have rewritten it with its keys in another order
                head = {key: value for key, value in json.loads(path.read_bytes()).items() if isinstance(value, str)}
        if "task" not in head:
            raise ProbeError(
                f"{path} is not a dump of {MINDSTUDIO.name}: it names no task. Give the folder that it wrote."
            )
        return head, re.search(r'"data"\s*:\s*\{\s*\}', start) is not None

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        yield None

    @contextlib.contextmanager
    def explaining_damage(self) -> Iterator[None]:
        with self._explaining(self._data_files[0]):
            yield

    def length(self, table: str) -> int:
        return len(self._data()) if table == "records" and self._tensor_files is None else len(self.table(table))

    def table(self, name: str) -> Array:
        tables = _convert(self)
        self._tensor_files, self._notes = tables.files, list(_notes(tables))
        return tables.by_name[name]

    @property
    def has_checksums(self) -> bool:
        return any(note["kind"] == "checksums" for note in self.notes())

    def notes(self) -> list[dict[str, str]]:
        """What is amiss with its tensors is known only once they have been read."""
        if self.status is Status.COMPLETE:
            return list(self._notes)
        message = f"incomplete: {MINDSTUDIO.name} wrote no record, and may have been killed"
        return [{"kind": "incomplete", "message": message}]

    def blob(self, row: np.void) -> Array:
        files = _convert(self).files if self._tensor_files is None else self._tensor_files
        return files[int(row["offset"])].load(self.path)

    def _data(self) -> dict[str, Any]:
        data: dict[str, Any] = {}
        for path in self._data_files:
            with self._explaining(path):
                data |= self._json(path)["data"].items()
        if self.header.task == "structure":
            data |= {name: {} for name in self._json(self.path / "construct.json")}
        return data

    def _json(self, path: Path) -> dict[str, Any]:
        """Stacks and structure may have been switched off, or left behind."""
        with self._explaining(path):
            text = path.read_bytes() if path in self._data_files or path.exists() else b""
            return dict(json.loads(text or b"{}").items())

    @contextlib.contextmanager
    def _explaining(self, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ProbeError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise ProbeError(f"{path} is truncated or damaged ({error!s:.120}). {_REMEDY}") from error


@functools.lru_cache(maxsize=4)  # not on the reader, so that a dump of many steps holds few of them in memory
def _convert(reader: MindstudioReader) -> Tables:
    with reader._explaining(reader.path / "stack.json"):
        stacks = stacks_by_name(reader._json(reader.path / "stack.json"))
    with reader.explaining_damage():
        return Tables(reader.path, read_entries(reader._data(), reader._json(reader.path / "construct.json"), stacks))


def _notes(tables: Tables) -> Iterator[dict[str, str]]:
    if tables.failures:
        more = f" Nor could {len(tables.failures) - 1:,} more be loaded." if len(tables.failures) > 1 else ""
        yield {"kind": "error", "message": f"{tables.failures[0]}{more}".removesuffix(".")}
    if tables.coarse and tables.coarse == tables.with_crc:
        kept = "only a checksum, max, min, mean and norm of a tensor"
        yield {"kind": "checksums", "message": f"{MINDSTUDIO.name} kept {kept}"}
    elif tables.coarse:
        kept = "only max, min, mean and norm of a tensor, which are weak evidence and do not count NaN or Inf"
        yield {"kind": "statistics", "message": f"{MINDSTUDIO.name} kept {kept}"}


_PROCESS = re.compile(r"rank(\d*)|proc\d+")


def mindstudio_readers(path: Path) -> list[MindstudioReader]:
    """`path` is a dump folder, one step's folder, one process's folder, or the JSON file in that."""
    if path.is_file():
        folders = [path.parent] if path.name in DATA_FILES else []
    elif any((path / name).exists() for name in DATA_FILES):
        folders = [path]
    else:
        steps = [path, *(folder for folder in path.glob("step*") if folder.is_dir())]
        folders = sorted(f for step in steps for f in step.iterdir() if _PROCESS.fullmatch(f.name) and f.is_dir())
    places = {folder: _place(folder.resolve()) for folder in folders}
    # A process that records before it joins its group leaves a `proc` folder beside the ranks.
    with_ranks = collections.Counter(step for folder, (step, _) in places.items() if folder.name.startswith("rank"))
    world_size = 1 + max((rank for _, rank in places.values()), default=0)
    readers = [MindstudioReader(folder, step, rank, world_size) for folder, (step, rank) in places.items()]
    return [r for r in readers if not (r.path.name.startswith("proc") and with_ranks[r.step] and r.is_empty)]


def _place(folder: Path) -> tuple[int, int]:
    step, process = re.match(r"step(\d+)", folder.parent.name), _PROCESS.fullmatch(folder.name)
    return int(step[1]) if step else 0, int(process[1] or 0) if process else 0
