"""`rank_<R>/monitor.h5`, which stays readable whenever its writer dies.

Like a dump, it is a few tables that are made up front and only appended to, in SWMR mode. `state` says how much of
each is whole, and is written last.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from probe.errors import ProbeError
from probe.monitor.config import Settings
from probe.monitor.outputs import Writer
from probe.monitor.table import STATISTICS, ZEROS, Metric, Table
from probe.records import Array
from probe.store.append_file import append_rows, disown_descriptor, reserve

FILE_NAME, FORMAT, VERSION = "monitor.h5", "precision-probe monitor", 1

_ROW = np.dtype([("step", "<i8"), ("metric", "<i4"), ("micro_step", "<i4"), *((name, "<f8") for name in STATISTICS)])
_TABLES = {"metrics": np.dtype("u1"), "rows": _ROW}  # the first holds a line of JSON for each metric
_STATE = np.dtype([(name, "<i8") for name in _TABLES])
_CHUNK_BYTES = {"metrics": 4096, "rows": 65536}
_BLOCK_ROWS = 1 << 17
_DAMAGE = (OSError, KeyError, ValueError, TypeError, IndexError, RuntimeError)


class Hdf5Writer(Writer):
    def __init__(self, settings: Settings, rank: int, ops: Mapping[str, tuple[str, ...]]) -> None:
        super().__init__(settings, rank, ops)
        path = self.folder / FILE_NAME
        self._file = _reopen(path, rank)
        self._state = self._file["state"][:]
        self._numbers = {metric: number for number, metric in enumerate(_metrics(self._file))}
        self._datasets = {name: self._file[name].id for name in ("state", *_TABLES)}
        self._file.swmr_mode = True
        self._descriptor = os.open(path, os.O_RDWR)
        self._library_descriptor = self._file.id.get_vfd_handle()
        self._metrics: list[Metric] | None = None

    def write(self, table: Table) -> None:
        room = len(table.metrics) * _ROW.itemsize + 2 * _CHUNK_BYTES["rows"]
        if table.metrics != self._metrics:  # most steps are like the one before
            self._introduce(table.metrics, room)
        reserve(self._descriptor, self._file.id.get_filesize(), room)
        rows = self._rows
        rows["step"], rows["micro_step"] = table.step, table.micro_steps
        values = _values(rows)
        values[:] = table.values
        values[self._lacks_zeros, ZEROS] = np.nan
        self._append("rows", rows)
        self._file.flush()
        self._datasets["state"].write(h5py.h5s.ALL, h5py.h5s.ALL, self._state, self._datasets["state"].get_type())
        self._datasets["state"].flush()

    def _introduce(self, metrics: list[Metric], room: int) -> None:
        new = [metric for metric in dict.fromkeys(metrics) if metric not in self._numbers]
        if text := "".join(f"{json.dumps(metric._asdict())}\n" for metric in new).encode():
            reserve(self._descriptor, self._file.id.get_filesize(), room + 2 * len(text))
            self._append("metrics", np.frombuffer(text, np.uint8))
        self._numbers |= {metric: number for number, metric in enumerate(new, len(self._numbers))}
        self._metrics, self._rows = metrics, np.zeros(len(metrics), _ROW)
        self._rows["metric"] = [self._numbers[metric] for metric in metrics]
        self._lacks_zeros = np.array(["zeros" not in self.ops[metric.monitor] for metric in metrics])

    def _append(self, name: str, rows: Array) -> None:
        append_rows(self._datasets[name], int(self._state[name][0]), rows)
        self._state[name] += len(rows)

    def close(self) -> None:
        try:
            size = self._file.id.get_filesize()
            self._file.close()
            os.ftruncate(self._descriptor, size)
        finally:
            os.close(self._descriptor)

    def disown(self) -> None:
        disown_descriptor(self._library_descriptor)

    def last_own_step(self) -> int | None:
        return _last_step(self._file)

    @staticmethod
    def last_step(folder: Path) -> int | None:
        with _open(folder / FILE_NAME) as file:
            return _last_step(file)


WRITER = Hdf5Writer


def _last_step(file: h5py.File) -> int | None:
    count = int(file["state"]["rows"][0])
    return int(file["rows"][count - 1]["step"]) if count else None


def _values(rows: Array) -> Array:
    return rows.view(np.float64).reshape(len(rows), -1)[:, -len(STATISTICS) :]


def _reopen(path: Path, rank: int) -> h5py.File:
    """HDF5 never lets a killed writer's file be written again, so what is whole in it moves to a new one."""
    # No lock: a forked child would inherit it, and some NFS mounts grant none.
    options: dict[str, Any] = {"libver": ("v110", "v110"), "locking": False, "rdcc_nbytes": 0}
    with contextlib.ExitStack() as stack:
        if path.exists():
            _open(path).close()
            with contextlib.suppress(OSError):
                return h5py.File(path, "r+", **options)
        earlier = stack.enter_context(_open(path)) if path.exists() else None
        draft = path.with_name(f".{path.name}.tmp")
        stack.callback(draft.unlink, missing_ok=True)
        with h5py.File(draft, "w", **options) as file:
            file.attrs.update(format=np.bytes_(FORMAT), version=VERSION, rank=rank)
            # First, so that it lies within one page: a kill can cut a write in two only between pages.
            state = file.create_dataset("state", data=np.zeros(1, _STATE) if earlier is None else earlier["state"][:])
            for name, dtype in _TABLES.items():
                length, chunk = int(state[name][0]), _CHUNK_BYTES[name] // dtype.itemsize
                table = file.create_dataset(name, (length,), dtype, maxshape=(None,), chunks=(chunk,))
                for block in _blocks(length) if earlier is not None else ():
                    table[block] = earlier[name][block]  # type: ignore[index]
        draft.replace(path)
    return h5py.File(path, "r+", **options)


def _blocks(length: int) -> Iterator[slice]:
    return (slice(start, min(start + _BLOCK_ROWS, length)) for start in range(0, length, _BLOCK_ROWS))


def _open(path: Path) -> h5py.File:
    """Whether its writer is done, at work or dead."""
    with contextlib.ExitStack() as on_failure:
        try:
            file = on_failure.enter_context(h5py.File(path, "r", swmr=True, locking=False))
            if file.attrs["format"] != FORMAT.encode():
                raise ValueError("it has another format")
            if (version := file.attrs["version"]) > VERSION:
                raise ProbeError(f"{path} has format version {version}. Upgrade precision-probe to read it.")
            _metrics(file)
        except _DAMAGE as error:
            raise ProbeError(f"{path} is damaged, or no monitor's file: {error!s:.200}. Move it away.") from None
        on_failure.pop_all()
    return file


def _metrics(file: h5py.File, length: int | None = None) -> list[Metric]:
    text = file["metrics"][: int(file["state"]["metrics"][0]) if length is None else length].tobytes()
    return [Metric(**json.loads(line)) for line in text.splitlines()]


def read_tables(folder: Path, rank: int, on_damage: Callable[[Path, str], None]) -> Iterator[Table]:
    path = folder / FILE_NAME
    try:
        with _open(path) as file:
            state = file["state"][0]
            metrics, rest = _metrics(file, int(state["metrics"])), np.zeros(0, _ROW)
            for block in _blocks(int(state["rows"])):
                rows = np.concatenate([rest, file["rows"][block]])
                *steps, rest = np.split(rows, np.flatnonzero(np.diff(rows["step"])) + 1)
                yield from (_table(rank, step, metrics) for step in steps)
            if len(rest):
                yield _table(rank, rest, metrics)
    except ProbeError as error:
        on_damage(path, str(error).removeprefix(f"{path} ").removesuffix("."))
    except _DAMAGE as error:
        on_damage(path, f"is damaged: {error!s:.200}")


def _table(rank: int, rows: Array, metrics: list[Metric]) -> Table:
    values = _values(rows)
    known = np.ones(values.shape, bool)
    known[:, ZEROS] = ~np.isnan(values[:, ZEROS])
    own = [metrics[number] for number in rows["metric"].tolist()]
    return Table(rank, int(rows["step"][0]), own, rows["micro_step"].tolist(), values, known)
