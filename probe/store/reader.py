"""Opens one step file, finished or not, and says clearly what is wrong with one that cannot be read."""

import contextlib
import ctypes
import functools
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xxhash

from probe import redaction
from probe.errors import ProbeError
from probe.records import Array
from probe.store import heap
from probe.store.header import Header
from probe.store.schema import FORMAT, TABLES, VERSION, Status, checked_in, state_checksum, state_in, tables_in

_SIGNATURE_BYTES = 8
_READ_ATTEMPTS = 27  # 0.13 s in all


class StepReader:
    """One step file, as it was when this object was made. The file is held open only inside `opened`."""

    version = VERSION  # of its format

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: h5py.File | None = None
        self._heap: h5py.Dataset | None = None
        for last_try in (False, False, True):
            before = _fingerprint(path)
            try:
                self._read_state()
                break
            except ProbeError:
                if last_try or _fingerprint(path) == before:  # else its writer was in the middle of a change
                    raise

    def _read_state(self) -> None:
        with self.opened() as file, self.explaining_damage():
            self.version = self._version_of(file)
            state = file["state"][:]
            if state.dtype != state_in(self.version) or state_checksum(state) != state["own_checksum"][0]:
                raise ValueError("its state does not match its checksum")
            self._state = state[0]
            self.status = Status(self._state["status"])
            if self.path.stat().st_size < self._state["file_size"]:
                raise OSError("truncated file")
            self.header = Header.from_json(json.loads(self._checked("header", file["header"][:]).tobytes()))
            self.step, self.rank = self.header.step, self.header.rank

    @contextlib.contextmanager
    def opened(self) -> Iterator[h5py.File]:
        """Keep the file open across many reads."""
        if self._file is not None:
            yield self._file
            return
        with self.explaining_damage():
            self._file = _open(self.path)
        try:
            yield self._file
        finally:
            self._file.close()
            self._file = self._heap = None

    @contextlib.contextmanager
    def explaining_damage(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise ProbeError(f"{self.path} does not exist any more. Open the dump again.") from error
        except PermissionError as error:
            raise ProbeError(f"Cannot read {self.path}: permission denied. Change its permissions.") from error
        except (OSError, LookupError, ValueError, TypeError, RuntimeError, zlib.error) as error:
            if "signature not found" in str(error) and self.path.stat().st_size >= _SIGNATURE_BYTES:
                raise self._foreign() from error
            if "truncated" in str(error) or "signature" in str(error):
                cause = "truncated"
            elif isinstance(error, OSError | KeyError):  # HDF5 reads zeros past the end, so it cannot tell which
                cause = f"truncated or damaged ({error})"
            else:
                cause = f"damaged ({error})"
            raise ProbeError(f"{self.path} is {cause}. Copy it again, or record the step again.") from error

    def length(self, table: str) -> int:
        return int(self._state[table]) if table in tables_in(self.version) else 0

    def table(self, name: str) -> Array:
        """Empty if the file is older than the table."""
        if name not in tables_in(self.version):
            return np.zeros(0, TABLES[name])
        with self.opened() as file, self.explaining_damage():
            rows: Array = file[name][: self.length(name)]
            if len(rows) != self.length(name) or rows.dtype != TABLES[name]:
                raise ValueError(f"table {name} is not as its state says")
            return rows if name == "heap" else self._checked(name, rows)

    @property
    def has_checksums(self) -> bool:
        """Whether each tensor without a sketch has a CRC-32 for its digest, and not just a hash of its statistics."""
        return False

    def notes(self) -> list[dict[str, str]]:
        """What the run wanted its readers to know, as `kind` and `message`."""
        notes = [note | {"message": redaction.text(note["message"])} for note in self._stored_notes if note["message"]]
        if fallbacks := self.header.fallbacks:
            notes.append({"kind": "fallback", "message": str(fallbacks)})
        if self.status is not Status.COMPLETE:
            notes.append({"kind": "incomplete", "message": f"incomplete: {self.status.explanation}"})
        return notes

    def note_data(self, kind: str) -> list[Any]:
        """The `data` of each note of one kind. This includes the notes that have no message for a person."""
        return [note["data"] for note in self._stored_notes if note["kind"] == kind]

    @functools.cached_property
    def settings(self) -> list[dict[str, Any]]:
        """Each state in which the step's settings were seen: the header's, and then any that a note has changed."""
        with self.explaining_damage():
            states = [dict(self.header.settings)]
            for changes in self.note_data("settings"):
                states.append(states[-1] | changes)
        return [{name: value for name, value in state.items() if value is not None} for state in states]

    @functools.cached_property
    def _stored_notes(self) -> list[dict[str, Any]]:
        if not self.length("notes"):
            return []
        with self.opened(), self.explaining_damage():
            text, ends = self.table("text").tobytes(), [0, *self.table("strings").tolist()]
            return [json.loads(text[ends[index] : ends[index + 1]]) for index in self.table("notes")]

    def blob(self, row: np.void) -> Array:
        """The bytes that a row of `blobs` points to."""
        with self.opened() as file, self.explaining_damage():
            if self._heap is None:
                self._heap = file["heap"]
            start = int(row["offset"])
            data = heap.decompress(self._heap[start : start + int(row["size"])], int(row["codec"]))
            if xxhash.xxh3_128_digest(data.data) != row["hash"].tobytes():
                raise ValueError("a tensor does not match its hash")
            return data

    def _checked(self, name: str, rows: Array) -> Array:
        checksum = int(self._state["checksums"][checked_in(self.version).index(name)])
        if xxhash.xxh3_64_intdigest(rows.view(np.uint8).data) != checksum:
            raise ValueError(f"table {name} does not match its checksum, or was replaced after it was opened")
        return rows

    def _version_of(self, file: h5py.File) -> int:
        name = file.attrs.get("format")
        if not isinstance(name, bytes) or name != FORMAT.encode():
            raise self._foreign()
        if (version := int(file.attrs["version"])) > VERSION:
            raise ProbeError(
                f"{self.path} has format version {version}, newer than this release reads ({VERSION}). "
                "Upgrade precision-probe."
            )
        return version

    def _foreign(self) -> ProbeError:
        return ProbeError(f"{self.path} is not a precision-probe dump. Give the folder that `msprobe dump` wrote.")


def _fingerprint(path: Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns
    return None


def _open(path: Path) -> h5py.File:
    """Plainly if possible: HDF5 wants all handles on a file in one process to be opened alike."""
    with contextlib.suppress(OSError):
        return h5py.File(path, "r", rdcc_nbytes=0)
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_file_locking(False, False)
    access.set_cache(0, 1, 0, 0.0)
    _limit_retries(access)
    return h5py.File(h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDONLY | h5py.h5f.ACC_SWMR_READ, access))


def _limit_retries(access: Any) -> None:
    """A SWMR reader blames a bad checksum on its writer, and tries again 100 times, doubling its wait from 1 ns.

    On a damaged file that is for ever. h5py does not wrap the setting, so ask the library that it has loaded.
    """
    with contextlib.suppress(OSError, AttributeError), h5py._objects.phil:
        ctypes.PyDLL(h5py.h5p.__file__).H5Pset_metadata_read_attempts(ctypes.c_int64(access.id), _READ_ATTEMPTS)
