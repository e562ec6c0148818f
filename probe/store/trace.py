"""One step of one rank in memory: columns for analysis, and `Record`s made on demand."""

import collections
import functools
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from probe import op_facts, redaction
from probe.forms import decode_form, decode_value
from probe.records import FINAL_GRADIENTS, KINDS, PHASES, Array, Layout, Record, TensorInfo, numpy_dtype, record_name
from probe.store.reader import StepReader
from probe.store.schema import FIRST_TICKET, NONE, Status
from probe.store.sources import SourceNames


@dataclass(frozen=True)
class Stack:
    """The Python frames that led to a call."""

    frames: tuple[str, ...] = ()  # outermost first
    source: str = ""  # "package/file.py:183"
    code: str = ""  # the text of that line


class Trace:
    """The tables of one step file, read whole."""

    def __init__(self, reader: StepReader) -> None:
        self.reader = reader
        self.step, self.rank, self.header = reader.step, reader.rank, reader.header
        with reader.opened():
            self.records, self.tensors = reader.table("records"), reader.table("tensors")
            self.summaries, self._blobs = reader.table("summaries"), reader.table("blobs")
            self._text, self._ends = reader.table("text").tobytes(), reader.table("strings")
            self._notes, late = reader.notes(), reader.table("late")
            self._transposed, self._attachments = reader.table("transposed"), reader.table("attachments")
        self.has_checksums = reader.has_checksums
        self._strings: dict[int, str] = {}
        self._forms: dict[int, dict[str, Any]] = {}
        self._details: dict[int, dict[str, Any]] = {NONE: {}}
        self._stacks: dict[int, Stack] = {NONE: Stack()}
        with reader.explaining_damage():
            self._finals = [entry for entries in reader.note_data(FINAL_GRADIENTS) for entry in entries]
            self._final_summaries = np.array([entry[-1] for entry in self._finals], np.int32)
            self._redeem_tickets(late)
            self._check_references()

    def __len__(self) -> int:
        return len(self.records)

    def __iter__(self) -> Iterator[Record]:
        return map(self.record, range(len(self)))

    @property
    def notes(self) -> list[dict[str, str]]:
        """What the run wanted its readers to know, as `kind` and `message`."""
        return list(self._notes)

    @property
    def lost_its_end(self) -> bool:
        """Whether the step was cut short: the program died or was killed, or recording had to end."""
        return self.reader.status not in (Status.COMPLETE, Status.STOPPED)

    @property
    def lacks_records(self) -> bool:
        """Whether the probe met an error, or the program replayed a graph that no recorded call encloses."""
        return any(note["kind"] in ("error", "unseen") for note in self.notes)

    def string(self, index: int) -> str:
        text = self._strings.get(index)
        if text is None:
            start = self._ends[index - 1] if index else 0
            text = self._strings[index] = self._text[start : self._ends[index]].decode(errors="replace")
        return text

    def form(self, index: int) -> dict[str, Any]:
        """Slots to plain values and layouts. The layouts stand for consecutive rows of `tensors`."""
        if index not in self._forms:
            with self.reader.explaining_damage():
                self._forms[index] = decode_form(self.string(index))
        return self._forms[index]

    def detail(self, index: int) -> dict[str, Any]:
        if index not in self._details:
            with self.reader.explaining_damage():
                detail = self._details[index] = json.loads(self.string(index))
                if "error" in detail:  # an older file may hold secrets
                    detail["error"] = redaction.text(detail["error"])
        return self._details[index]

    def stack(self, index: int) -> Stack:
        unknown, at = [], index
        while at not in self._stacks:  # a loop, since a program's stack may be deeper than ours may grow
            unknown.append(at)
            at = outer if (outer := self.detail(at)["outer"]) < at else NONE
        stack = self._stacks[at]
        for at in reversed(unknown):
            entry = self.detail(at)
            frames = stack.frames + tuple(f"{file}:{line} in {name}" for file, line, name in entry["frames"])
            if "source" in entry:
                file, line, code = entry["source"]
                stack = Stack(frames, f"{self._source_names.name(file)}:{line}", redaction.source(code))
            else:
                stack = Stack(frames, stack.source, stack.code)
            self._stacks[at] = stack
        return stack

    def name(self, index: int) -> str:
        _, _, kind, phase, _, count, repeat, stem, *_ = self.records[index].item()
        return record_name(KINDS[kind], self.string(stem), count, PHASES[phase], repeat)

    def rows_by_name(self) -> dict[str, int]:
        """Each record under its name, with `Tensor.__add__` spelt as `Tensor.add`."""
        return {op_facts.respell_operators(self.name(index)): index for index in range(len(self))}

    def record(self, index: int) -> Record:
        row = self.records[index].item()
        _, _, kind, phase, flags, _, _, _, op, module, stack, detail, inputs, outputs, first, middle, _ = row
        return Record(
            name=self.name(index),
            kind=KINDS[kind],
            op=self.string(op),
            module=self.string(module),
            phase=PHASES[phase],
            step=self.step,
            rank=self.rank,
            source=self.stack(stack).source,
            inputs=self._side(inputs, first),
            outputs=self._side(outputs, middle),
            stack=self.stack(stack).frames,
            _flags=flags,
            _detail=self.detail(detail),
        )

    def forward_record(self, index: int) -> Record | None:
        """For a backward record, the forward record of its call, if the step has it."""
        forward = int(self.forward_of_call[self.records["call"][index]])
        return None if forward in (NONE, index) else self.record(forward)

    def tensor(self, row: int, layout: Layout) -> TensorInfo:
        summary, blob, _, _ = self.tensors[row].item()
        return TensorInfo(
            layout,
            None if summary == NONE else self.summaries[summary],
            None if blob == NONE else functools.partial(self.values, blob, layout),
        )

    def values(self, blob: int, layout: Layout) -> Array:
        data, dtype = self.reader.blob(self._blobs[blob]), numpy_dtype(layout.value_dtype)
        if dtype is None:  # NumPy lacks it: hand over the bits
            dtype = np.dtype(f"u{data.size // max(math.prod(layout.value_shape), 1) or 1}")
        with self.reader.explaining_damage():
            return data.view(dtype).reshape(layout.value_shape)

    def attachments(self, index: int) -> dict[str, Callable[[], Array]]:
        """The arrays that were worked out from a record's call, by name. Each is read when it is called."""
        found = self._attachments_by_call.get(int(self.records["call"][index]), [])
        return {self.string(name): functools.partial(self._attached, blob, layout) for name, layout, blob in found}

    @functools.cached_property
    def transposed(self) -> Array:
        """For each row of `summaries`, that of the same elements in the second order, or NONE. It has a spare."""
        rows = np.full(len(self.summaries) + 1, NONE, np.int32)
        rows[self._transposed["summary"]] = self._transposed["transposed"]
        rows[NONE] = NONE
        return rows

    @functools.cached_property
    def final_gradients(self) -> dict[tuple[str, str], tuple[int, int]]:
        """The size and summary of each `.grad` that no optimizer read, by its module's stem and its name there."""
        entries = zip(self._finals, self._final_summaries.tolist(), strict=True)
        return {(stem, name): (size, summary) for (stem, name, size, _), summary in entries}

    @functools.cached_property
    def owners(self) -> Array:
        """For each row of `tensors`, the record that holds it."""
        return np.repeat(np.arange(len(self), dtype=np.int32), self.records["end"] - self.records["first_input"])

    @functools.cached_property
    def forward_of_call(self) -> Array:
        """For each call number, its forward record or NONE. Indexing with NONE gives NONE."""
        calls = self.records["call"]
        last = max(calls.max(initial=0), self.records["parent"].max(initial=0))
        rows = np.full(last + 2, NONE, np.int32)
        forward = np.flatnonzero(self.records["phase"] == 0)
        rows[calls[forward]] = forward
        return rows

    @functools.cached_property
    def _source_names(self) -> SourceNames:
        files: dict[str, None] = {}  # in the order of their first calls, outermost first
        seen = {NONE}
        for at in dict.fromkeys(self.records["stack"].tolist()):
            entries = []
            while at not in seen:
                seen.add(at)
                entries.append(self.detail(at))
                at = outer if (outer := entries[-1]["outer"]) < at else NONE
            files.update((frame[0], None) for entry in reversed(entries) for frame in entry["frames"])
        return SourceNames(self.header.script, self.reader.settings[-1].get("packages"), files)

    @functools.cached_property
    def _attachments_by_call(self) -> dict[int, list[tuple[int, int, int]]]:
        by_call = collections.defaultdict(list)
        for call, name, layout, blob in self._attachments[self._attachments["blob"] != NONE].tolist():
            by_call[call].append((name, layout, blob))
        return by_call

    def _attached(self, blob: int, layout: int) -> Array:
        with self.reader.explaining_damage():
            return self.values(blob, decode_value(self.string(layout)))

    def _side(self, form: int, row: int) -> dict[str, Any]:
        side = dict(self.form(form))
        with self.reader.explaining_damage():
            for slot, value in side.items():
                if isinstance(value, Layout):
                    side[slot] = self.tensor(row, value)
                    row += 1
        return side

    def _redeem_tickets(self, late: Array) -> None:
        """Fills in the summaries and values that reached the file after their records, from the table `late`."""
        self.tensors = self.tensors[: self.records["end"][-1] if len(self) else 0]
        summaries = (self.tensors["summary"], self._transposed["summary"], self._transposed["transposed"])
        for column in (*summaries, self._final_summaries, self.tensors["blob"], self._attachments["blob"]):
            for _ in range(2):  # a collective's ticket may be redeemed with a device's
                if not (waiting := column <= FIRST_TICKET).any():
                    break
                values = np.full(-min(column.min(), late["ticket"].min(initial=0)) + 1, NONE, np.int32)
                values[-late["ticket"]] = late["value"]
                column[waiting] = values[-column[waiting]]

    def _check_references(self) -> None:
        strings = ("stem", "op", "module", "stack", "detail", "inputs", "outputs")
        limits = [(self.records[name], len(self._ends)) for name in strings] + [
            (self.records["kind"], len(KINDS)),
            (self.records["phase"], len(PHASES)),
            (self.records["end"], len(self.tensors) + 1),
            (self.tensors["summary"], len(self.summaries)),
            (self.tensors["blob"], len(self._blobs)),
            (self.tensors["origin"], len(self.tensors)),
            *((self._transposed[name], len(self.summaries)) for name in ("summary", "transposed")),
            *((self._attachments[name], len(self._ends)) for name in ("name", "layout")),
            (self._attachments["blob"], len(self._blobs)),
            (self._final_summaries, len(self.summaries)),
        ]
        for column, limit in limits:
            if len(column) and not NONE <= int(column.min()) <= int(column.max()) < limit:
                raise ValueError("a row points outside the file")
        if not np.array_equal(self.records["first_input"][1:], self.records["end"][:-1]):
            raise ValueError("its records and tensors do not line up")
