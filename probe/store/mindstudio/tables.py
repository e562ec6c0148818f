"""Lays mindstudio-probe's records out as the tables of one of our step files."""

import dataclasses
import json
import math
import pickle
import warnings
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import xxhash

from probe.errors import ProbeError
from probe.forms import encode_form, encode_layout, encode_plain
from probe.progress import progress
from probe.records import KINDS, SUMMARY, Array, Layout, TensorInfo, numpy_dtype
from probe.store.mindstudio.calls import JsonRecord, Slots, Tensor
from probe.store.schema import BLOB, NONE, RECORD, TABLES, TENSOR
from probe.summary import host
from probe.summary.keys import extreme_limit


class TensorFile(NamedTuple):
    """The `.pt` file that holds one tensor."""

    name: str
    layout: Layout
    is_transposed: bool

    def load(self, folder: Path) -> Array:
        return load_bytes(folder, self.name, self.layout, is_transposed=self.is_transposed)


class Tables:
    """The tables of one process and step. Making them loads every kept tensor once, to summarise it."""

    def __init__(self, folder: Path, entries: list[JsonRecord]) -> None:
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

    def _record(self, entry: JsonRecord) -> tuple[int, ...]:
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

    def _side(self, entry: JsonRecord, slots: Slots, *, is_output: bool) -> int:
        """Adds its rows, and returns its form."""
        encoded: list[str] = []
        for slot, value in slots.items():
            if not isinstance(value, Tensor):
                encoded += slot, encode_plain(value)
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
            encoded += slot, encode_layout(layout)
        return self._string(encode_form(tuple(encoded)))

    def _read(self, tensor: Tensor) -> tuple[bytes | None, int]:
        layout, name, blob = tensor.layout, tensor.facts.get("data_name"), NONE
        if isinstance(name, str) and name != "-1":  # which marks a tensor that was not kept
            file = TensorFile(name, layout, tensor.is_transposed)
            try:
                summary = full_summary(file.load(self._folder), layout)
            except ProbeError as error:
                self.failures.append(str(error))
                blob = len(self.files)  # so that whoever asks for its values learns why there are none
                self.files.append(file)
            else:
                key = (int(np.frombuffer(summary, SUMMARY)["digest"][0]), layout.dtype, layout.size)
                blob = self._blobs.setdefault(key, len(self.files))
                if blob == len(self.files):
                    self.files.append(file)
                return summary, blob
        if not layout.size:
            return full_summary(np.zeros(0, np.uint8), layout), NONE
        self.coarse += 1
        if crc_of(tensor.facts) is not None:
            self.with_crc += 1
        return coarse_summary(tensor.facts, layout), blob

    def _origin(self, entry: JsonRecord, summary: np.void, size: int, *, is_result: bool) -> tuple[int, bool]:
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


# ---- one tensor: its values, or else what its four statistics can fill of a summary ----

_STATISTICS = ("Max", "Min", "Mean", "Norm")


def load_bytes(folder: Path, name: str, layout: Layout, *, is_transposed: bool) -> Array:
    """Runs no code from the file, and reads nothing outside `folder`, whatever `dump_data_dir` says."""
    path = folder / "dump_tensor_data" / name
    try:
        file = path.resolve()
        if not file.is_relative_to(folder.resolve()):
            raise ProbeError(f"{path} leads out of the dump, so it was not read. Put the file itself there.")
        if not file.is_file():
            raise ProbeError(f"{path} is missing. Copy the dump again, with its dump_tensor_data.")
    except (OSError, RuntimeError, ValueError) as error:  # a loop of links, or no name at all
        raise ProbeError(f"Cannot read {path} ({error}). Copy the dump again.") from error
    import torch

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tensor = torch.load(file, map_location="cpu", weights_only=True)
        tensor = tensor.detach().to_dense().resolve_conj().resolve_neg()
        tensor = tensor.T if is_transposed else tensor
        if (str(tensor.dtype), tuple(tensor.shape)) != (f"torch.{layout.dtype}", layout.shape):
            raise ValueError("it is not the tensor that dump.json describes")
        packed = torch.empty(layout.size, dtype=tensor.dtype, device="cpu").copy_(tensor.reshape(-1))
        return packed.view(torch.uint8).numpy()
    except pickle.UnpicklingError as error:
        raise ProbeError(
            f"{path} is damaged or holds more than a tensor, so it was not loaded. Copy it again."
        ) from error
    except Exception as error:  # a damaged archive raises almost anything
        reason = str(error).partition("\n")[0]
        raise ProbeError(f"{path} is truncated or damaged ({reason:.80}). Copy it again.") from error


def full_summary(data: Array, layout: Layout) -> bytes:
    item_size = data.size // layout.size if layout.size else getattr(numpy_dtype(layout.dtype), "itemsize", 1)
    return host.summarise(data.ctypes.data, host.Geometry.of(layout.dtype, item_size, (layout.size,), (1,)))


def crc_of(facts: Mapping[str, Any]) -> str | None:
    """Under the same key, summary_mode "xor" writes a longer checksum, to which order makes no difference."""
    checksum = facts.get("md5")
    return checksum if isinstance(checksum, str) and len(checksum) == 8 else None


def coarse_summary(facts: Mapping[str, Any], layout: Layout) -> bytes | None:
    """NaN stands for whatever is not known, the sketch above all. Counts say only whether there are any.

    The statistics were taken over all elements, so one infinity hides an extreme, the mean and the norm.
    """
    given = high, low, mean, norm = [_number(facts.get(key)) for key in _STATISTICS]
    if facts.get("Max") is None and not crc_of(facts):
        return None
    if layout.dtype.startswith("complex"):  # those are of magnitudes
        high, low, mean = (value if not math.isfinite(value) else math.nan for value in (high, low, mean))
    row = np.zeros(1, SUMMARY)
    row["sketch"] = math.nan
    row["nan_count"] = facts.get("Max") is not None and math.isnan(given[0])
    row["inf_count"] = math.isinf(high) or math.isinf(low)
    sizes, limit = [abs(value) for value in (high, low)], extreme_limit(layout.dtype)
    row["extreme_count"] = any(limit <= size < math.inf for size in sizes)
    for name, value in zip(("max", "min", "mean", "norm"), (high, low, mean, abs(norm)), strict=True):
        row[name] = value if math.isfinite(value) else math.nan
    # Errors are measured against this, so there has to be one: take the largest ordinary value for three deviations.
    guess = max((size for size in sizes if size < limit), default=0.0) * max(1.0, math.sqrt(layout.size) / 3)
    row["sketched_norm"] = abs(norm) if math.isfinite(norm) and not row["extreme_count"][0] else guess
    row["digest"] = _digest(layout, crc_of(facts) or given)
    return row.tobytes()


def matches_checksum(info: TensorInfo, digest: int, *, is_gradient: bool) -> bool:
    """summary_mode "md5" is really the CRC-32 of a tensor's bytes. A weight's gradient may be seen transposed."""
    orders: tuple[Literal["C", "F"], ...] = ("C", "F") if is_gradient and len(info.shape) == 2 else ("C",)
    return any(_digest(info._layout, f"{zlib.crc32(info.numpy().tobytes(order)):08x}") == digest for order in orders)


def _digest(layout: Layout, content: object) -> int:
    return xxhash.xxh3_64_intdigest(f"{layout.dtype}{layout.size}{content}".encode())


def _number(value: Any) -> float:
    return math.nan if value is None else float(value)
