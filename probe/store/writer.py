"""Streams one step's records to its file from a background thread, in bounded memory.

The recording threads only append bytes to buffers. `flush` takes none of their locks, so it can run in a
signal handler, and each append is a single operation that Ctrl-C cannot cut in two.
"""

import collections
import itertools
import json
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from probe.records import Array
from probe.store import codec
from probe.store.file import StepFile, overhead
from probe.store.forms import encode_form
from probe.store.schema import BLOB, FIRST_TICKET, NONE, TABLES, Status

TensorRow = tuple[int, int, int, bool]  # the columns of schema.TENSOR

_FLUSH_SECONDS = 0.25
_WAKE_BYTES = 4 << 20
_BACKLOG_BYTES = 48 << 20  # beyond this, recording waits for the disk
_REMEMBERED = 1 << 15  # strings and summaries; a forgotten one is merely stored again
_REMEMBERED_BLOBS = 1 << 18

_pack_record = struct.Struct("<iiBBH12i").pack
_pack_tensor = struct.Struct("<iii?").pack
_pack_late = struct.Struct("<ii").pack


class StepWriter:
    """The file appears with the first record. After a failure, `on_halt` is told why and all else is dropped."""

    def __init__(
        self,
        path: Path,
        header: Mapping[str, Any],
        *,
        on_halt: Callable[[str], None],
        max_bytes: int | None = None,
        compress: bool = False,
    ) -> None:
        self.path = path
        self.record_count = 0
        self._header, self._on_halt, self._compress = header, on_halt, compress
        self._max_bytes = float("inf") if max_bytes is None else max_bytes
        self._status = self._progress = self._committed_progress = Status.IN_FLIGHT
        self._file: StepFile | None = None

        self._buffers = {name: bytearray() for name in TABLES if name not in ("heap", "blobs")}
        self._values: collections.deque[tuple[bytes, Array, int]] = collections.deque()
        self._string_ids: dict[object, int] = {}
        self._summary_ids: dict[bytes, int] = {}
        self._blob_ids: dict[bytes, int] = {}
        self._string_count = self._text_size = self._summary_count = self._blob_count = self._tensor_count = 0
        self._tickets = itertools.count(FIRST_TICKET, -1)
        self._accepted_bytes = self._flushed_bytes = self._saved_bytes = 0
        self._overhead = overhead(with_values=False)

        self._append_lock = threading.RLock()
        self._flush_lock = threading.RLock()
        self._flushing = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._keep_flushing, name="probe-writer", daemon=True)
        self._thread.start()

    @property
    def is_open(self) -> bool:
        return self._status is Status.IN_FLIGHT

    def string(self, text: str) -> int:
        found = self._string_ids.get(text)
        return self._add_string(text, text) if found is None else found

    def form(self, slots: tuple[tuple[str, str], ...]) -> int:
        found = self._string_ids.get(slots)
        return self._add_string(slots, encode_form(slots)) if found is None else found

    def summary(self, row: bytes) -> int:
        found = self._summary_ids.get(row)
        if found is not None:
            return found
        with self._append_lock:
            index = self._summary_count
            self._buffers["summaries"] += row
            self._summary_count += 1
            self._accepted_bytes += len(row)
        return _remember(self._summary_ids, row, index, _REMEMBERED)

    def blob(self, values: Array) -> int:
        """Keep an array's elements in logical order. It may be a view of memory that is about to change."""
        dense = np.ascontiguousarray(values)
        data = dense.reshape(-1).view(np.uint8)
        digest = xxhash.xxh3_128_digest(data.data)
        found = self._blob_ids.get(digest)
        if found is not None:
            return found
        self._overhead = overhead(with_values=True)
        if not self._has_room(data.size):
            return NONE
        # A large array is written before this returns, so it needs no copy.
        large = data.size >= _BACKLOG_BYTES
        entry = (digest, data if large or not values.flags.c_contiguous else data.copy(), values.itemsize)
        with self._append_lock:
            index = self._blob_count
            self._accepted_bytes += data.size + BLOB.itemsize
            self._blob_count += 1
            self._values += (entry,)
        if large:
            self.flush()
        else:
            self._apply_back_pressure()
        return _remember(self._blob_ids, digest, index, _REMEMBERED_BLOBS)

    def ticket(self) -> int:
        """Stands in for a summary or blob that `redeem` may supply later."""
        return next(self._tickets)

    def redeem(self, ticket: int, value: int) -> None:
        self._buffers["late"] += _pack_late(ticket, value)
        self._accepted_bytes += 8

    def record(self, columns: Sequence[int], inputs: Sequence[TensorRow], outputs: Sequence[TensorRow]) -> int:
        """`columns` are those of schema.RECORD up to `outputs`. Returns the row of the first output tensor."""
        if not self._has_room(0):
            return NONE
        rows = b"".join([_pack_tensor(*row) for side in (inputs, outputs) for row in side])
        with self._append_lock:
            first_output = self._tensor_count + len(inputs)
            end = first_output + len(outputs)
            record = _pack_record(*columns, self._tensor_count, first_output, end)
            size = len(rows) + len(record)
            self._buffers["tensors"] += rows
            self._buffers["records"] += record
            self._tensor_count = end
            self._accepted_bytes += size
            self.record_count += 1
        self._apply_back_pressure()
        return first_output

    def note(self, kind: str, message: str) -> None:
        """Something that a reader of this step must be told."""
        self._buffers["notes"] += struct.pack("<i", self.string(json.dumps({"kind": kind, "message": message})))

    def mark_stopped(self, stopped: bool) -> None:
        """Tell readers whether the file holds all that was to be recorded so far."""
        self._progress = Status.STOPPED if stopped else Status.IN_FLIGHT
        if stopped:
            self.flush()

    def flush(self) -> None:
        with self._flush_lock:
            if self._flushing:  # a signal handler interrupted this thread's own flush
                return
            self._flushing = True
            try:
                if self._status is not Status.WRITE_FAILED:
                    self._write_batch()
            except FileExistsError:
                self._halt(Status.WRITE_FAILED, f"{self.path} exists; set overwrite or use another dump_path")
            except Exception as error:
                self._halt(Status.WRITE_FAILED, f"cannot write {self.path} ({error}); free space or change dump_path")
            finally:
                self._flushing = False

    def close(self, status: Status = Status.COMPLETE) -> int:
        """Finish the file, and return its size."""
        if self.is_open:
            self._status = status
        self._wake.set()
        with self._flush_lock:
            self.flush()
            file, self._file = self._file, None
            status, self._status = self._status, Status.WRITE_FAILED  # nothing may follow
            self._values.clear()
            return 0 if file is None else file.close(status)

    def disown(self) -> None:
        """In a forked child: the file is the parent's."""
        self._status = Status.WRITE_FAILED
        if self._file is not None:
            self._file.disown()

    def _add_string(self, key: object, text: str) -> int:
        data = text.encode(errors="backslashreplace")
        with self._append_lock:
            index, end, size = self._string_count, self._text_size + len(data), len(data) + 8
            row = struct.pack("<q", end)
            self._buffers["text"] += data
            self._buffers["strings"] += row
            self._string_count, self._text_size = index + 1, end
            self._accepted_bytes += size
        return _remember(self._string_ids, key, index, _REMEMBERED)

    def _has_room(self, size: int) -> bool:
        if self._accepted_bytes - self._saved_bytes + size + self._overhead > self._max_bytes:
            self._halt(Status.OVER_BUDGET, "the dump reached max_bytes; raise it, or record less with step or list")
        return self._status is Status.IN_FLIGHT

    def _halt(self, status: Status, reason: str) -> None:
        was_healthy = self._status < Status.OVER_BUDGET
        self._status = max(self._status, status)
        if was_healthy:
            self._on_halt(reason)

    def _apply_back_pressure(self) -> None:
        backlog = self._accepted_bytes - self._flushed_bytes
        if backlog > _BACKLOG_BYTES:
            self.flush()
        elif backlog > _WAKE_BYTES and not self._wake.is_set():
            self._wake.set()

    def _keep_flushing(self) -> None:
        while self.is_open:
            self._wake.wait(_FLUSH_SECONDS)
            self._wake.clear()
            self.flush()

    def _write_batch(self) -> None:
        # Measured from the last table to the first, so that no row in the batch points beyond it.
        accepted, progress = self._accepted_bytes, self._progress
        sizes = {name: len(self._buffers[name]) for name in reversed(self._buffers)}
        value_count = len(self._values)
        if not value_count and not any(sizes.values()) and progress is self._committed_progress:
            return
        if self._file is None:
            if not (value_count or sizes["records"] or sizes["notes"] or self._status is Status.OVER_BUDGET):
                return
            self._file = StepFile(self.path, self._header)
        self._write_values(self._file, value_count)
        for name, buffer in self._buffers.items():
            if size := sizes[name]:
                self._file.append(name, np.frombuffer(buffer[:size], TABLES[name]))
                del buffer[:size]
        self._file.commit(progress if self.is_open else Status.IN_FLIGHT)
        self._flushed_bytes, self._committed_progress = accepted, progress

    def _write_values(self, file: StepFile, count: int) -> None:
        if not count:
            return
        rows, offset = np.zeros(count, BLOB), file.length("heap")
        pieces: list[Array] = []
        for index in range(count):
            digest, raw, item_size = self._values.popleft()
            data, used_codec = codec.compress(raw, item_size) if self._compress else (raw, 0)
            self._saved_bytes += raw.size - data.size
            rows[index] = (np.frombuffer(digest, np.uint8), offset, data.size, used_codec)
            offset += data.size
            if data.size > _WAKE_BYTES // 16:  # small ones are joined, since each write has a fixed cost
                _write_joined(file, pieces)
                file.append("heap", data)
            elif data.size:
                pieces.append(data)
        _write_joined(file, pieces)
        file.append("blobs", rows)


def _write_joined(file: StepFile, pieces: list[Array]) -> None:
    if pieces:
        file.append("heap", np.concatenate(pieces))
        pieces.clear()


def _remember(known: dict[Any, int], key: object, index: int, limit: int) -> int:
    if len(known) >= limit:
        known.clear()
    known[key] = index
    return index
