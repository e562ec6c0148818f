"""One HDF5 file that stays readable whenever its writer dies.

All tables are made up front and only ever appended to, in SWMR mode. `state` says how many rows of each
are whole, and is written last.
"""

import contextlib
import errno
import math
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import xxhash

from probe.records import Array
from probe.store.schema import CHECKED, FORMAT, STATE, TABLES, VERSION, Status, state_checksum

_CHUNK_BYTES = dict.fromkeys(TABLES, 8192) | {"heap": 131072, "summaries": 32768, "strings": 2048, "notes": 1024}
_METADATA_BYTES = 16384
_TIGHT_BYTES = 4 << 20
SMALLEST_BUDGET = 2 * _METADATA_BYTES  # holds a file with no records


class Chunking:
    """Large chunks are faster, but a file with little room must not spend it on their empty parts."""

    def __init__(self, room: float) -> None:
        shrink = 32 if room < _TIGHT_BYTES else 1
        self.rows = {name: _CHUNK_BYTES[name] // shrink // dtype.itemsize for name, dtype in TABLES.items()}
        self.sizes = {name: self.rows[name] * dtype.itemsize for name, dtype in TABLES.items()}
        self.index_share = shrink / 256  # an upper bound on the chunk index, as a share of the rows

    def payload(self, file_bytes: float) -> float:
        """How many bytes of rows are sure to fit in a file of this size."""
        return (file_bytes - _METADATA_BYTES - sum(self.sizes.values())) / (1 + self.index_share)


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


class StepFile:
    def __init__(self, path: Path, header: bytes, chunking: Chunking) -> None:
        """Raises FileExistsError rather than replace a file."""
        self._chunking = chunking
        self._hashes = {name: xxhash.xxh3_64() for name in CHECKED}
        self._hashes["header"].update(header)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(_remove_if_empty, path.parent)
            on_failure.callback(draft.unlink, missing_ok=True)
            _check_room(draft, len(header))
            # No lock: a forked child would inherit it, and some NFS mounts grant none.
            self._file = h5py.File(draft, "w", libver=("v110", "v110"), locking=False, rdcc_nbytes=0)
            on_failure.callback(self._file.close)
            self._descriptor = os.open(draft, os.O_RDWR)
            on_failure.callback(os.close, self._descriptor)
            self._create(header)
            _publish(draft, path)
            on_failure.pop_all()

    def _create(self, header: bytes) -> None:
        self._file.attrs["format"] = np.bytes_(FORMAT)
        self._file.attrs["version"] = VERSION
        self._state = np.zeros(1, STATE)
        # First, so that it lies within one page: a kill can cut a write in two only between pages.
        self._state_dataset = self._file.create_dataset("state", data=self._state).id
        self._file["header"] = np.frombuffer(header, np.uint8)
        self._tables = {
            name: self._file.create_dataset(name, (0,), dtype, maxshape=(None,), chunks=(self._chunking.rows[name],)).id
            for name, dtype in TABLES.items()
        }
        self._file.swmr_mode = True
        self._library_descriptor: int = self._file.id.get_vfd_handle()
        self.commit(Status.IN_FLIGHT)

    def length(self, table: str) -> int:
        return int(self._state[table][0])

    def append(self, table: str, rows: Array) -> None:
        """Readers see the rows after the next `commit`."""
        reserve(
            self._descriptor,
            self.size,
            int(rows.nbytes * (1 + self._chunking.index_share)) + self._chunking.sizes[table],
        )
        append_rows(self._tables[table], self.length(table), rows)
        self._state[table] += len(rows)
        if table in self._hashes:
            self._hashes[table].update(rows.view(np.uint8).data)

    def commit(self, status: Status) -> None:
        self._file.flush()
        self._state["status"] = status
        self._state["file_size"] = self.size
        self._state["checksums"] = np.array([running.intdigest() for running in self._hashes.values()], np.uint64)
        self._state["own_checksum"] = state_checksum(self._state)
        self._state_dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, self._state, self._state_dataset.get_type())
        self._state_dataset.flush()

    def close(self, status: Status) -> int:
        """Returns the file's size."""
        try:
            self.commit(status)
            size = self.size
            self._file.close()
            os.ftruncate(self._descriptor, size)
            return size
        finally:
            os.close(self._descriptor)

    def disown(self) -> None:
        disown_descriptor(self._library_descriptor)

    @property
    def size(self) -> int:
        return int(self._file.id.get_filesize())


def append_rows(dataset: h5py.h5d.DatasetID, start: int, rows: Array) -> None:
    dataset.set_extent((start + len(rows),))
    where = dataset.get_space()
    where.select_hyperslab((start,), (len(rows),))
    dataset.write(h5py.h5s.create_simple((len(rows),)), where, rows, dataset.get_type())


def reserve(descriptor: int, start: int, size: int) -> None:
    """HDF5 does not recover from a failed write, so meet a full disk here instead."""
    if not hasattr(os, "posix_fallocate"):
        return
    try:
        os.posix_fallocate(descriptor, start, size + _METADATA_BYTES)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL, errno.ENOSYS):
            raise


def disown_descriptor(descriptor: int) -> None:
    """In a forked child, whose copy of the library would write stale metadata when it exits."""
    with Path(os.devnull).open("r+b") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)


def _check_room(path: Path, size: int) -> None:
    """Leaves no file for HDF5 to truncate: ext4 would then write all of it to the disk as it is closed."""
    with path.open("wb") as file:
        reserve(file.fileno(), 0, size)
    path.unlink()


def _publish(draft: Path, path: Path) -> None:
    """A link, unlike a rename, fails if the name is taken."""
    try:
        os.link(draft, path)
    except OSError:  # some file systems have no hard links
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, "the file exists", str(path)) from None
        draft.rename(path)
    else:
        draft.unlink()


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
