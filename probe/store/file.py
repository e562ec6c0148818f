"""One HDF5 file that stays readable whenever its writer dies.

All tables are made up front and only ever appended to, in SWMR mode. `state` says how many rows of each
are whole, and is written last.
"""

import contextlib
import errno
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from probe.records import Array
from probe.store.schema import FORMAT, STATE, TABLES, VERSION, Status

_CHUNK_BYTES = dict.fromkeys(TABLES, 8192) | {"heap": 131072, "summaries": 32768, "strings": 2048, "notes": 256}
_METADATA_BYTES = 32768


def overhead(with_values: bool) -> int:
    """The most that a file's metadata and part-filled chunks add to its rows."""
    return _METADATA_BYTES + sum(size for name, size in _CHUNK_BYTES.items() if with_values or name != "heap")


class StepFile:
    def __init__(self, path: Path, header: Mapping[str, Any]) -> None:
        """Raises FileExistsError rather than replace a file."""
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
        self._descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o666)
        try:
            text = json.dumps(header, allow_nan=False).encode()
            self._reserve(len(text))
            self._create(draft, text)
            _publish(draft, path)
        except BaseException:
            os.close(self._descriptor)
            raise
        finally:
            draft.unlink(missing_ok=True)

    def _create(self, path: Path, header: bytes) -> None:
        # No lock: a forked child would inherit it, and some NFS mounts grant none.
        self._file = h5py.File(path, "w", libver=("v110", "v110"), locking=False, rdcc_nbytes=0)
        self._file.attrs["format"] = np.bytes_(FORMAT)
        self._file.attrs["version"] = VERSION
        self._file["header"] = np.frombuffer(header, np.uint8)
        self._tables = {
            name: self._file.create_dataset(
                name, (0,), dtype, maxshape=(None,), chunks=(_CHUNK_BYTES[name] // dtype.itemsize,)
            ).id
            for name, dtype in TABLES.items()
        }
        self._state = np.zeros(1, STATE)
        self._state_dataset = self._file.create_dataset("state", data=self._state).id
        self._file.swmr_mode = True
        self._library_descriptor: int = self._file.id.get_vfd_handle()

    def length(self, table: str) -> int:
        return int(self._state[table][0])

    def append(self, table: str, rows: Array) -> None:
        """Readers see the rows after the next `commit`."""
        self._reserve(rows.nbytes + rows.nbytes // 256)
        dataset, start = self._tables[table], self.length(table)
        dataset.set_extent((start + len(rows),))
        where = dataset.get_space()
        where.select_hyperslab((start,), (len(rows),))
        dataset.write(h5py.h5s.create_simple((len(rows),)), where, rows, dataset.get_type())
        self._state[table] += len(rows)

    def commit(self, status: Status) -> None:
        self._file.flush()
        self._state["status"] = status
        self._state["file_size"] = self._used_bytes()
        self._state_dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, self._state, self._state_dataset.get_type())
        self._state_dataset.flush()

    def close(self, status: Status) -> int:
        """Returns the file's size."""
        try:
            self.commit(status)
            size = self._used_bytes()
            self._file.close()
            os.ftruncate(self._descriptor, size)
            return size
        finally:
            os.close(self._descriptor)

    def disown(self) -> None:
        """In a forked child, whose copy of the library would write stale metadata when it exits."""
        with Path(os.devnull).open("r+b") as nowhere:
            os.dup2(nowhere.fileno(), self._library_descriptor)

    def _used_bytes(self) -> int:
        return int(self._file.id.get_filesize())

    def _reserve(self, size: int) -> None:
        """HDF5 does not recover from a failed write, so meet a full disk here instead."""
        if not hasattr(os, "posix_fallocate"):
            return
        start = self._used_bytes() if hasattr(self, "_file") else 0
        try:
            os.posix_fallocate(self._descriptor, start, size + overhead(with_values=True))
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL, errno.ENOSYS):
                raise


def _publish(draft: Path, path: Path) -> None:
    with contextlib.suppress(OSError):  # some file systems have no hard links
        os.link(draft, path)
        return
    if path.exists():
        raise FileExistsError(errno.EEXIST, "the file exists", str(path))
    draft.rename(path)
