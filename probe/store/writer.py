"""Streams one step's records to its file from a background thread, in bounded memory.

The recording threads only add to a log and to queues, each time in a single operation that Ctrl-C cannot cut in two.
The file is touched by the background thread alone, which no signal interrupts and which takes none of their locks.
"""

import contextlib
import itertools
import json
import math
import queue
import struct
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Final

import numpy as np
import xxhash

from probe import redaction
from probe.forms import Form, encode_form
from probe.records import SUMMARY, Array
from probe.store.append_file import AppendFile, FileLayout, free_bytes
from probe.store.drafts import drafted
from probe.store.event_log import Event, EventLog, InternTable, RowQueue
from probe.store.heap import Data, HeapQueue
from probe.store.schema import (
    BLOB,
    FIRST_TICKET,
    FORMAT,
    LATE,
    NONE,
    TABLES,
    VERSION,
    Status,
    checked_in,
    state_checksum,
    state_in,
)

OVER_BUDGET = "the dump reached max_bytes; raise it, or record less with step or list"

_FLUSH_SECONDS = 0.25
_WAKE_BYTES = 16 << 20
_VALUE_BYTES = 2 << 20  # values are written while they are still in the cache, ahead of their records
_VALUES_ONLY: Final = None  # the request for that
_BACKLOG_BYTES = 48 << 20  # beyond this, recording waits for the disk
_TICKET_BYTES = SUMMARY.itemsize + LATE.itemsize
_REMEMBERED_BLOBS = 1 << 18

_CHUNK_BYTES = dict.fromkeys(TABLES, 8192) | {"heap": 131072, "summaries": 32768, "strings": 2048}
_CHUNK_BYTES |= dict.fromkeys(("notes", "transposed", "attachments"), 1024)
_TIGHT_BYTES = 4 << 20

_RECORD_BYTES = TABLES["records"].itemsize
_SUMMARY_BYTES = SUMMARY.itemsize
_pack_pair = struct.Struct("<ii").pack
_pack_attachment = struct.Struct("<4i").pack


def step_layout(room: float = math.inf) -> FileLayout:
    """Large chunks are faster, but a file with little room must not spend it on their empty parts."""
    shrink = 32 if room < _TIGHT_BYTES else 1
    chunk_rows = {name: _CHUNK_BYTES[name] // shrink // dtype.itemsize for name, dtype in TABLES.items()}
    attributes = {"format": np.bytes_(FORMAT), "version": VERSION}
    return FileLayout(attributes, state_in(VERSION), TABLES, chunk_rows, shrink / 256)


class StepFile(AppendFile):
    """A step's file, whose state adds a status and checksums. Without `overwrite`, it raises FileExistsError."""

    def __init__(self, path: Path, header: bytes, layout: FileLayout, *, overwrite: bool = False) -> None:
        self._hashes = {name: xxhash.xxh3_64() for name in checked_in(VERSION)}
        self._hashes["header"].update(header)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(_remove_if_empty, path.parent)
            with drafted(path, overwrite=overwrite) as draft:
                super().__init__(draft, layout, header=header)
                on_failure.callback(self.close)
                self.commit_as(Status.IN_FLIGHT)
            on_failure.pop_all()

    def append(self, table: str, rows: Array) -> None:
        super().append(table, rows)
        if table in self._hashes:
            self._hashes[table].update(rows.view(np.uint8).data)

    def commit_as(self, status: Status) -> None:
        self._state["status"] = status
        self.commit()

    def finish(self, status: Status) -> int:
        """Commits and closes. Returns the file's size."""
        try:
            self.commit_as(status)
        finally:
            size = self.close()
        return size

    def _complete_state(self) -> None:
        self._state["file_size"] = self.size
        self._state["checksums"] = np.array([running.intdigest() for running in self._hashes.values()], np.uint64)
        self._state["own_checksum"] = state_checksum(self._state)


class _Done:
    """An event without the lock of `threading.Event`, which a thread that a signal interrupts may be left holding."""

    def __init__(self) -> None:
        self.is_set = False
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()

    def set(self) -> None:
        self.is_set = True
        self._wake.put(None)

    def wait(self, seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._wake.get(timeout=seconds)


class StepWriter:
    """Takes one step's records. The file appears with the first of them.

    After a failure, `on_halt` is told why and all else is dropped.
    """

    def __init__(
        self,
        path: Path,
        header: Mapping[str, Any],
        *,
        on_halt: Callable[[str], None],
        max_bytes: int | None = None,
        compress: bool = False,
        overwrite: bool = False,
        placing: Callable[[], contextlib.AbstractContextManager[Path]] | None = None,
    ) -> None:
        """`placing` has the last word on the path, and is held while the file is made."""
        self.path = path
        self._placing = placing or (lambda: contextlib.nullcontext(path))
        self.record_count = 0
        self.is_open = True
        self._header = json.dumps(header, allow_nan=False).encode()
        self._on_halt, self._compress, self._overwrite = on_halt, compress, overwrite
        budget, self._free_bytes = math.inf if max_bytes is None else max_bytes, free_bytes(path)
        self._layout = step_layout(min(budget, self._free_bytes))
        self._max_payload = self._layout.payload(budget - len(self._header))
        self._has_no_budget = max_bytes is None
        self._status = self._progress = self._committed_status = Status.IN_FLIGHT
        self._file: StepFile | None = None

        self._events, self._new_strings, self._new_summaries = EventLog(), RowQueue(), RowQueue()
        self._buffers = {name: bytearray() for name in ("late", "transposed", "attachments", "notes")}
        self._values = HeapQueue(compress=compress)
        self.strings, self.summaries = InternTable(self._store_string), InternTable(self._store_summary)
        self.forms = InternTable[Form, int](lambda form: self._store_string(encode_form(form)))
        self._blob_ids: dict[bytes, int] = {}
        self._blob_count = 0
        self._tickets = itertools.count(FIRST_TICKET, -1)
        self._accepted_bytes = self._flushed_bytes = self._promised_bytes = self._final_size = 0
        self._value_bytes_since_wake = 0
        self._max_backlog = _backlog_for(self._free_bytes)
        self._wake_backlog = self._wake_at = 0.0  # so that the first record is written at once

        self._blob_lock = threading.RLock()
        self._requests: queue.SimpleQueue[_Done | None] = queue.SimpleQueue()
        self._closing = self._broken = self._finished = False
        self._thread = threading.Thread(target=self._work, name="probe-writer", daemon=True)
        self._thread.start()

    def blob(self, values: Array) -> int:
        """Keep an array's elements in logical order. It may be a view of memory that is about to change."""
        return self.raw_blob(values.ravel().view(np.uint8).data, values.itemsize)

    def raw_blob(self, data: Data, item_size: int) -> int:
        digest, size = xxhash.xxh3_128_digest(data), len(data)
        found = self._blob_ids.get(digest)
        if found is not None:
            return found
        if not self._fits(size + BLOB.itemsize + self._promised_bytes):
            return NONE
        # A large array is written before this returns, so it needs no copy.
        large = size >= _BACKLOG_BYTES
        entry = (digest, data if large else bytes(data), item_size)
        with self._blob_lock:
            index = self._blob_count
            self._accepted_bytes += size + BLOB.itemsize
            self._value_bytes_since_wake += size
            self._blob_count += 1
            self._values.pending += (entry,)
        if large:
            self.flush()
        else:
            self._apply_back_pressure()
        if len(self._blob_ids) >= _REMEMBERED_BLOBS:
            self._blob_ids.clear()
        self._blob_ids[digest] = index
        return index

    def ticket(self) -> int:
        """Stands in for a summary or blob that `redeem` may supply later."""
        self._promised_bytes += _TICKET_BYTES
        return next(self._tickets)

    def redeem(self, ticket: int, value: int) -> None:
        self._buffers["late"] += _pack_pair(ticket, value)
        self._accepted_bytes += LATE.itemsize
        self._promised_bytes -= _TICKET_BYTES

    def link_transposed(self, summary: int, transposed: int) -> None:
        """Either may be a ticket."""
        self._add_row("transposed", _pack_pair(summary, transposed))

    def attach(self, call: int, name: str, layout: str, blob: int) -> None:
        """An array that belongs to a call. `layout` is JSON, and `blob` may be a ticket."""
        self._add_row("attachments", _pack_attachment(call, self.strings[name], self.strings[layout], blob))

    def record(self, event: Event, logged_bytes: int) -> None:
        """`logged_bytes` is the length of its inputs and outputs, which take a little less in the file."""
        size = _RECORD_BYTES + logged_bytes
        if self.is_open and (self._has_no_budget or self._fits(size + self._promised_bytes)):
            self._events.items += event
            self._accepted_bytes += size
            self.record_count += 1
            if self._accepted_bytes > self._wake_at:
                self._apply_back_pressure()

    def note(self, kind: str, message: str, data: object = None) -> None:
        """Something that a reader of this step must be told. `data` says the same to a program."""
        note: dict[str, object] = {"kind": kind, "message": redaction.text(message)}
        if data is not None:
            note["data"] = data
        row = struct.pack("<i", self._add_string(json.dumps(note)))
        self._buffers["notes"] += row

    def mark_stopped(self, stopped: bool) -> None:
        """Tell readers whether the file holds all that was to be recorded so far."""
        self._progress = Status.STOPPED if stopped else Status.IN_FLIGHT
        if stopped:
            self.flush()

    def flush(self) -> None:
        """Wait until all that was accepted is readable. Ctrl-C waits too, since a blob may be a borrowed view."""
        done = _Done()
        self._requests.put(done)
        try:
            self._wait_for(done)
        except BaseException:
            self._wait_for(done)
            raise

    def close(self, status: Status = Status.COMPLETE) -> int:
        """Finish the file, and return its size: 0 if there is none."""
        if self.is_open:
            self._status, self.is_open = status, False
        self._closing = True
        self.flush()
        # They refer back to the writer, and would wait for the garbage collector.
        for table in (self.strings, self.forms, self.summaries):
            table.clear()
        return self._final_size

    def disown(self) -> None:
        """In a forked child: the file is the parent's."""
        self._status, self.is_open, self._broken, self._finished = Status.WRITE_FAILED, False, True, True
        if self._file is not None:
            self._file.disown()

    def _add_row(self, table: str, row: bytes) -> None:
        if self.is_open and self._fits(len(row) + self._promised_bytes):
            self._buffers[table] += row
            self._accepted_bytes += len(row)

    def _store_string(self, text: str) -> int:
        return self._add_string(text) if self._has_no_budget or self._fits(len(text)) else NONE

    def _store_summary(self, row: bytes) -> int:
        if not (self._has_no_budget or self._fits(_SUMMARY_BYTES)):
            return NONE
        self._accepted_bytes += _SUMMARY_BYTES
        return self._new_summaries[row]

    def _add_string(self, text: str) -> int:
        data = text.encode("utf-8", "backslashreplace")
        size = len(data) + 8
        self._accepted_bytes += size
        return self._new_strings[data]

    def _fits(self, size: int, has_flushed: bool = False) -> bool:
        """Once this says no, no more records are accepted, so none refers to what was refused."""
        if self._broken or self._accepted_bytes - self._values.saved_bytes + size <= self._max_payload:
            return not self._broken
        if self._compress and self.is_open and not has_flushed:
            self.flush()  # which tells how much compression has saved
            return self._fits(size, has_flushed=True)
        self._halt(Status.OVER_BUDGET, OVER_BUDGET)
        return False

    def _halt(self, status: Status, reason: str) -> None:
        was_healthy = self._status < Status.OVER_BUDGET
        self._status, self.is_open = max(self._status, status), False
        if was_healthy:
            self._on_halt(reason)

    def _apply_back_pressure(self) -> None:
        backlog = self._accepted_bytes - self._flushed_bytes
        if not self._wake_backlog:  # once the file exists, even a sudden death leaves the step marked incomplete
            self._wake_backlog = min(_WAKE_BYTES, self._max_backlog)
            self.flush()
        elif backlog > self._max_backlog:
            self.flush()
        elif backlog > self._wake_backlog and self._requests.empty():
            self._requests.put(_Done())
        elif self._value_bytes_since_wake > _VALUE_BYTES and self._requests.empty():
            self._value_bytes_since_wake = 0
            self._requests.put(_VALUES_ONLY)

    def _wait_for(self, done: _Done) -> None:
        while not (self._finished or done.is_set):
            done.wait(0.1)

    # ---- the background thread ----

    def _work(self) -> None:
        closing, due = False, time.monotonic() + _FLUSH_SECONDS
        while not closing:
            try:
                done = self._requests.get(timeout=max(due - time.monotonic(), 0))
            except queue.Empty:
                done = _Done()
            if done is _VALUES_ONLY and time.monotonic() < due:
                if not self._broken:
                    self._attempt(self._write_values)
                continue
            closing = self._closing
            if not self._broken:
                self._attempt(self._write_batch)
            if closing:
                self._attempt(self._finish)
                self._finished = True
            if done is not _VALUES_ONLY:
                done.set()
            due = time.monotonic() + _FLUSH_SECONDS

    def _attempt(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            self._broken = True
            self._values.pending.clear()
            if isinstance(error, FileExistsError) and self.path.exists():
                reason = f"{self.path} exists already; set overwrite to replace it, or use another dump_path"
            else:
                cause = getattr(error, "strerror", None) or error
                reason = f"cannot write {self.path} ({cause}); free some disk space, or change dump_path"
            self._halt(Status.WRITE_FAILED, reason)
            if self._file is not None:
                with contextlib.suppress(Exception):
                    self._file.commit_as(Status.WRITE_FAILED)

    def _finish(self) -> None:
        file, self._file, self._broken = self._file, None, True
        if file is not None:
            self._final_size = file.finish(self._status)

    def _write_batch(self) -> None:
        # A step counts as complete only once its file is closed.
        status = self._status if self._status is Status.OVER_BUDGET else self._progress
        accepted = self._accepted_bytes
        has_content = self._values.pending or self._events or self._buffers["notes"] or status is Status.OVER_BUDGET
        if self._file is None and not has_content:
            return
        tables = self._take_rows()
        value_count = len(self._values.pending)
        if accepted == self._flushed_bytes and not tables and status is self._committed_status:
            return
        if self._file is None:
            with self._placing() as self.path:
                self._file = StepFile(self.path, self._header, self._layout, overwrite=self._overwrite)
        self._values.write(self._file, value_count)
        for name in TABLES:
            if name in tables:
                self._file.append(name, tables[name])
        self._file.commit_as(status)
        self._flushed_bytes, self._committed_status = accepted, status
        self._max_backlog = _backlog_for(self._free_bytes - self._file.size)
        self._wake_backlog = min(self._wake_backlog, self._max_backlog)
        self._wake_at = accepted + self._wake_backlog if self._wake_backlog else 0

    def _take_rows(self) -> dict[str, Array]:
        """Rows are taken before those that they refer to, so that none points beyond the batch."""
        tables = {}
        for name, buffer in self._buffers.items():
            if size := len(buffer):
                tables[name] = np.frombuffer(buffer[:size], TABLES[name])
                del buffer[:size]
        if count := len(self._events):
            tables |= self._events.take(count)
        tables["summaries"] = np.frombuffer(b"".join(self._new_summaries.take()), SUMMARY)
        strings, text_size = self._new_strings.take(), 0 if self._file is None else self._file.length("text")
        tables["text"] = np.frombuffer(b"".join(strings), np.uint8)
        tables["strings"] = text_size + np.cumsum(list(map(len, strings)), dtype=TABLES["strings"])
        return {name: rows for name, rows in tables.items() if len(rows)}

    def _write_values(self) -> None:
        if self._file is not None:
            self._values.write(self._file, len(self._values.pending))


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _backlog_for(free: float) -> float:
    """A batch that does not fit is lost whole, so batches shrink as the disk fills."""
    return min(_BACKLOG_BYTES, free / 8) if free > 0 else _WAKE_BYTES  # else the estimate was wrong
