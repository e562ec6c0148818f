"""The format `hdf5`: `rank_<R>/monitor.h5`, an `AppendFile` that holds all monitors and steps."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import h5py
import numpy as np

from probe.errors import ProbeError
from probe.monitor.config import MonitorConfig
from probe.monitor.outputs import Writer
from probe.monitor.table import STATISTICS, ZEROS, Metric, Table
from probe.records import Array
from probe.store.append_file import AppendFile, FileLayout
from probe.store.drafts import drafted

FILE_NAME, FORMAT, VERSION = "monitor.h5", "precision-probe monitor", 1

_ROW = np.dtype([("step", "<i8"), ("metric", "<i4"), ("micro_step", "<i4"), *((name, "<f8") for name in STATISTICS)])
_TABLES = {"metrics": np.dtype("u1"), "rows": _ROW}  # the first holds a line of JSON for each metric
_STATE = np.dtype([(name, "<i8") for name in _TABLES])
_CHUNK_ROWS = {"metrics": 4096, "rows": 65536 // _ROW.itemsize}
_INDEX_BYTES = 65536  # a long run's chunk index grows in large blocks
_BLOCK_ROWS = 1 << 17
_DAMAGE = (OSError, KeyError, ValueError, TypeError, IndexError, RuntimeError)


class Hdf5Writer(Writer):
    """Appends each table as rows, after a line of JSON for each metric that is new."""

    def __init__(self, config: MonitorConfig, rank: int, ops: Mapping[str, tuple[str, ...]]) -> None:
        super().__init__(config, rank, ops)
        attributes = {"format": np.bytes_(FORMAT), "version": VERSION, "rank": rank}
        layout = FileLayout(attributes, _STATE, _TABLES, _CHUNK_ROWS, index_bytes=_INDEX_BYTES)
        self._file = _open_to_append(self.folder / FILE_NAME, layout)
        known = _metrics(self._file.hdf5, self._file.length("metrics"))
        self._numbers = {metric: number for number, metric in enumerate(known)}
        self._metrics: list[Metric] | None = None

    def write(self, table: Table) -> None:
        if table.metrics != self._metrics:  # most steps are like the one before
            self._lay_out(table.metrics)
        rows = self._rows
        rows["step"], rows["micro_step"] = table.step, table.micro_steps
        values = _values(rows)
        values[:] = table.values
        values[self._lacks_zeros, ZEROS] = np.nan
        self._file.append("rows", rows)
        self._file.commit()

    def _lay_out(self, metrics: list[Metric]) -> None:
        new = [metric for metric in dict.fromkeys(metrics) if metric not in self._numbers]
        if text := "".join(f"{json.dumps(metric._asdict())}\n" for metric in new).encode():
            self._file.append("metrics", np.frombuffer(text, np.uint8))
        self._numbers |= {metric: number for number, metric in enumerate(new, len(self._numbers))}
        self._metrics, self._rows = metrics, np.zeros(len(metrics), _ROW)
        self._rows["metric"] = [self._numbers[metric] for metric in metrics]
        self._lacks_zeros = np.array(["zeros" not in self.ops[metric.monitor] for metric in metrics])

    def close(self) -> None:
        self._file.close()

    def disown(self) -> None:
        self._file.disown()

    def last_own_step(self) -> int | None:
        return _last_step(self._file.hdf5)

    @staticmethod
    def last_step(folder: Path) -> int | None:
        with _open(folder / FILE_NAME) as file:
            return _last_step(file)


def _last_step(file: h5py.File) -> int | None:
    count = int(file["state"]["rows"][0])
    return int(file["rows"][count - 1]["step"]) if count else None


def _values(rows: Array) -> Array:
    return rows.view(np.float64).reshape(len(rows), -1)[:, -len(STATISTICS) :]


def _open_to_append(path: Path, layout: FileLayout) -> AppendFile:
    """HDF5 never lets a killed writer's file be written again, so what is whole in it moves to a new one."""
    if path.exists():
        _open(path).close()
        with contextlib.suppress(OSError):
            return AppendFile(path, layout, resume=True)
    with drafted(path, sole_writer=True) as draft, contextlib.closing(AppendFile(draft, layout)) as file:
        if path.exists():
            with _open(path) as earlier:
                for name in _TABLES:
                    for block in _blocks(int(earlier["state"][name][0])):
                        file.append(name, earlier[name][block])
            file.commit()
    return AppendFile(path, layout, resume=True)


def _blocks(length: int) -> Iterator[slice]:
    return (slice(start, min(start + _BLOCK_ROWS, length)) for start in range(0, length, _BLOCK_ROWS))


def _open(path: Path) -> h5py.File:
    """Opens a file to read, whether its writer is done, at work or dead."""
    with contextlib.ExitStack() as on_failure:
        try:
            file = on_failure.enter_context(h5py.File(path, "r", swmr=True, locking=False))
            if file.attrs["format"] != FORMAT.encode():
                raise ValueError("it has another format")
            if (version := file.attrs["version"]) > VERSION:
                raise ProbeError(f"{path} has format version {version}. Upgrade precision-probe to read it.")
            _metrics(file, int(file["state"]["metrics"][0]))
        except _DAMAGE as error:
            raise ProbeError(f"{path} is damaged, or no monitor's file: {error!s:.200}. Move it away.") from None
        on_failure.pop_all()
    return file


def _metrics(file: h5py.File, length: int) -> list[Metric]:
    text = file["metrics"][:length].tobytes()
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
