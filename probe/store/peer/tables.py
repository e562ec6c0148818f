"""Lays entries out as the tables of a step file."""

import dataclasses
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from probe.errors import ProbeError
from probe.progress import progress
from probe.records import KINDS, SUMMARY, Array, Layout
from probe.store.forms import encode_form, encode_layout, encode_plain
from probe.store.peer import tensors
from probe.store.peer.arguments import Slots, Tensor
from probe.store.peer.entries import Entry
from probe.store.schema import BLOB, NONE, RECORD, TABLES, TENSOR


class TensorFile(NamedTuple):
    name: str
    layout: Layout
    is_transposed: bool

    def load(self, folder: Path) -> Array:
        return tensors.load_bytes(folder, self.name, self.layout, is_transposed=self.is_transposed)


class Tables:
    def __init__(self, folder: Path, entries: list[Entry]) -> None:
        self._folder = folder
        self.files: list[TensorFile] = []  # a blob's offset is an index into these
        self.failures: list[str] = []  # of the files that could not be loaded
        self.coarse = self.with_crc = 0  # how many tensors have no values, and how many of those a checksum
        self._strings: dict[str, int] = {}
        self._summaries: dict[bytes, int] = {}
        self._blobs: dict[tuple[int, str, int], int] = {}
        self._rows: list[tuple[int, int, int, bool]] = []
        self._made: dict[tuple[int, int], int] = {}  # the latest result with this digest and size
        self._shown: dict[tuple[int, float, float], int] = {}  # ... and with this size and range
        records = []
        with progress("Reading", len(entries), "records") as task:
            for entry in entries:
                records.append(self._record(entry))
                task.advance()
        texts = [text.encode(errors="replace") for text in self._strings]
        blobs = np.zeros(len(self.files), BLOB)
        blobs["offset"] = np.arange(len(blobs))
        self.by_name: dict[str, Array] = {name: np.zeros(0, dtype) for name, dtype in TABLES.items()} | {
            "records": np.array(records, RECORD),
            "tensors": np.array(self._rows, TENSOR),
            "summaries": np.frombuffer(b"".join(self._summaries), SUMMARY),
            "blobs": blobs,
            "text": np.frombuffer(b"".join(texts), np.uint8),
            "strings": np.cumsum([len(text) for text in texts], dtype=np.int64),
        }

    def _record(self, entry: Entry) -> tuple[int, ...]:
        first = len(self._rows)
        inputs = self._side(entry, entry.inputs, is_output=False)
        middle = len(self._rows)
        outputs = self._side(entry, entry.outputs, is_output=True)
        identity = entry.call, entry.parent, KINDS.index(entry.kind), entry.is_backward, entry.flags, entry.count, 0
        names = map(self._string, (entry.stem, entry.op, entry.module))
        stack = self._string(entry.stack.as_stored) if entry.stack else NONE
        detail = self._string(json.dumps(entry.detail)) if entry.detail else NONE
        return *identity, *names, stack, detail, inputs, outputs, first, middle, len(self._rows)

    def _string(self, text: str) -> int:
        return self._strings.setdefault(text, len(self._strings))

    def _side(self, entry: Entry, slots: Slots, *, is_output: bool) -> int:
        """Adds its rows, and returns its form."""
        encoded = []
        for slot, value in slots.items():
            if not isinstance(value, Tensor):
                encoded.append((slot, encode_plain(value)))
                continue
            summary, blob = self._read(value)
            layout, origin = value.layout, (NONE, False)
            if summary is None:
                layout = dataclasses.replace(layout, unreadable="mindstudio-probe took no statistics of it")
            elif not entry.is_backward:
                is_result = is_output and entry.kind != "saved"
                origin = self._origin(entry, np.frombuffer(summary, SUMMARY)[0], layout.size, is_result=is_result)
            index = NONE if summary is None else self._summaries.setdefault(summary, len(self._summaries))
            self._rows.append((index, blob, *origin))
            encoded.append((slot, encode_layout(layout)))
        return self._string(encode_form(tuple(encoded)))

    def _read(self, tensor: Tensor) -> tuple[bytes | None, int]:
        layout, name, blob = tensor.layout, tensor.facts.get("data_name"), NONE
        if isinstance(name, str) and name != "-1":  # which marks a tensor that was not kept
            file = TensorFile(name, layout, tensor.is_transposed)
            try:
                summary = tensors.full_summary(file.load(self._folder), layout)
            except ProbeError as error:
                self.failures.append(str(error))
                blob = len(self.files)  # so that whoever asks for its values learns why there are none
                self.files.append(file)
            else:
                key = (int(np.frombuffer(summary, SUMMARY)["digest"][0]), layout.dtype, layout.size)
                blob = self._blobs.setdefault(key, len(self.files))
                self.files += [file] * (blob == len(self.files))
                return summary, blob
        if not layout.size:
            return tensors.full_summary(np.zeros(0, np.uint8), layout), NONE
        self.coarse += 1
        self.with_crc += tensors.crc_of(tensor.facts) is not None
        return tensors.coarse_summary(tensor.facts, layout), blob

    def _origin(self, entry: Entry, summary: np.void, size: int, *, is_result: bool) -> tuple[int, bool]:
        """The dump does not follow memory, so go by content. A view that it left out keeps a tensor's range."""
        content, span = (int(summary["digest"]), size), (size, float(summary["max"]), float(summary["min"]))
        if span[1] == span[2] and size > 1:
            return NONE, False  # any constant looks like any other
        known = self._made.get(content, NONE)
        if not is_result:
            return (known, True) if known != NONE else (self._shown.get(span, NONE), False)
        if known != NONE and entry.kind == "module":
            return known, True
        self._made[content] = self._shown[span] = len(self._rows)
        return NONE, False
