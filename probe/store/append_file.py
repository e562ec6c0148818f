"""An HDF5 file that stays readable whenever its writer dies: a step of a dump, or a monitor's statistics.

All tables are made up front and only ever appended to, in SWMR mode. `state` says how many rows of each
are whole, and is written last.
"""

import contextlib
import errno
import functools
import math
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from probe.records import Array

_METADATA_BYTES = 16384
SMALLEST_BUDGET = 2 * _METADATA_BYTES  # holds a file with no records


@dataclass(frozen=True)
class FileLayout:
    """What a file is made of."""

    attributes: Mapping[str, Any]
    state: np.dtype[Any]  # has a field for the length of each table
    tables: Mapping[str, np.dtype[Any]]
    chunk_rows: Mapping[str, int]
    index_share: float = 0.0  # with `index_bytes`, a bound on how far an append grows the chunk index
    index_bytes: int = 0

    def chunk_bytes(self, table: str) -> int:
        return self.chunk_rows[table] * self.tables[table].itemsize

    def payload(self, file_bytes: float) -> float:
        """How many bytes of rows are sure to fit in a file of this size."""
        return (file_bytes - _METADATA_BYTES - sum(map(self.chunk_bytes, self.tables))) / (1 + self.index_share)


class AppendFile:
    """A file that is open for appending. `resume` continues a closed one, and raises OSError if its writer died."""

    def __init__(self, path: Path, layout: FileLayout, *, header: bytes = b"", resume: bool = False) -> None:
        self._layout = layout
        if not resume:
            _check_room(path, len(header))
        with contextlib.ExitStack() as on_failure:
            # No lock: a forked child would inherit it, and some NFS mounts grant none.
            self.hdf5 = h5py.File(path, "r+" if resume else "w", libver=("v110", "v110"), locking=False, rdcc_nbytes=0)
            on_failure.callback(self.hdf5.close)
            if not resume:
                self._create(header)
            self._state = self.hdf5["state"][:] if resume else np.zeros(1, layout.state)
            self._datasets = {name: h5py.h5d.open(self.hdf5.id, name.encode()) for name in ("state", *layout.tables)}
            self.hdf5.swmr_mode = True
            self._library_descriptor: int = self.hdf5.id.get_vfd_handle()
            self._descriptor = os.open(path, os.O_RDWR)
            on_failure.pop_all()

    def _create(self, header: bytes) -> None:
        self.hdf5.attrs.update(self._layout.attributes)
        # First, so that it lies within one page: a kill can cut a write in two only between pages.
        self._create_whole("state", np.zeros(1, self._layout.state))
        if header:
            self._create_whole("header", np.frombuffer(header, np.uint8))
        empty = h5py.h5s.create_simple((0,), (h5py.h5s.UNLIMITED,))
        for name, dtype in self._layout.tables.items():
            chunked = _properties(self._layout.chunk_rows[name])
            h5py.h5d.create(self.hdf5.id, name.encode(), _type_of(dtype), empty, chunked)

    def _create_whole(self, name: str, rows: Array) -> None:
        kind, space = _type_of(rows.dtype), h5py.h5s.create_simple(rows.shape)
        dataset = h5py.h5d.create(self.hdf5.id, name.encode(), kind, space, _properties(None))
        dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, rows, kind)

    @property
    def size(self) -> int:
        return int(self.hdf5.id.get_filesize())

    def length(self, table: str) -> int:
        return int(self._state[table][0])

    def append(self, table: str, rows: Array) -> None:
        """Readers see the rows after the next `commit`. On a full disk, it raises OSError and changes nothing."""
        layout, dataset, start = self._layout, self._datasets[table], self.length(table)
        growth = int(rows.nbytes * (1 + layout.index_share)) + layout.index_bytes + layout.chunk_bytes(table)
        _reserve(self._descriptor, self.size, growth)
        dataset.set_extent((start + len(rows),))
        where = dataset.get_space()
        where.select_hyperslab((start,), (len(rows),))
        dataset.write(h5py.h5s.create_simple((len(rows),)), where, rows, _type_of(layout.tables[table]))
        self._state[table] += len(rows)

    def commit(self) -> None:
        self.hdf5.flush()
        self._complete_state()
        dataset = self._datasets["state"]
        dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, self._state, _type_of(self._state.dtype))
        dataset.flush()

    def _complete_state(self) -> None:
        """Fill in the fields of `state` that are not lengths. The rows are on disk by now."""

    def close(self) -> int:
        """Gives back the room that was reserved, and returns the file's size."""
        try:
            size = self.size
            self.hdf5.close()
            os.ftruncate(self._descriptor, size)
            return size
        finally:
            os.close(self._descriptor)

    def disown(self) -> None:
        """In a forked child, whose copy of the library would write stale metadata when it exits."""
        with Path(os.devnull).open("r+b") as nowhere:
            os.dup2(nowhere.fileno(), self._library_descriptor)


# h5py's classes would work these out anew for each table, which is most of the cost of a small file.
@functools.cache
def _type_of(dtype: np.dtype[Any]) -> Any:
    return h5py.h5t.py_create(dtype, logical=True)


@functools.cache
def _properties(chunk_rows: int | None) -> Any:
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_obj_track_times(False)
    if chunk_rows is not None:
        properties.set_chunk((chunk_rows,))
    return properties


def free_bytes(path: Path) -> float:
    """An estimate of how large a new file could grow."""
    room = math.inf
    with contextlib.suppress(OSError, StopIteration):
        usage = shutil.disk_usage(next(folder for folder in path.parents if folder.exists()))
        room = usage.free if usage.total else room  # some network mounts report nothing
    with contextlib.suppress(ImportError):
        import resource

        limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        room = room if limit == resource.RLIM_INFINITY else min(room, limit)
    return room


def _reserve(descriptor: int, start: int, size: int) -> None:
    """HDF5 does not recover from a failed write, so meet a full disk here instead."""
    if not hasattr(os, "posix_fallocate"):
        return
    try:
        os.posix_fallocate(descriptor, start, size + _METADATA_BYTES)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL, errno.ENOSYS):
            raise


def _check_room(path: Path, size: int) -> None:
    """Leaves no file for HDF5 to truncate: ext4 would then write all of it to the disk as it is closed."""
    with path.open("wb") as file:
        _reserve(file.fileno(), 0, size)
    path.unlink()
