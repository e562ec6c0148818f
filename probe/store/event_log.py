"""What the recording threads leave for the writer's thread, which makes rows of it in batches.

A recording thread adds to these in a single operation of the interpreter's. So it needs no lock, and Ctrl-C cannot
leave half an entry.
"""

import collections
import itertools
import struct
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from probe.records import Array
from probe.store.schema import NONE, RECORD, TENSOR

_Key = TypeVar("_Key", bound=Hashable)
_Stored = TypeVar("_Stored")

_REMEMBERED = 1 << 15  # values of one `InternTable`; a forgotten one is merely stored again

# An event is one record: these numbers, then the bytes of its `pack_shape`, of its inputs and of its outputs.
Event = tuple[int, int, int, int, int, int, bytes, bytes, bytes]
_NUMBERS = ("call", "parent", "count", "repeat", "stem", "module")
_EVENT_ITEMS = len(_NUMBERS) + 3

_SHAPE = np.dtype([(name, "<i4") for name in ("kind", "phase", "flags", "op", "stack", "detail", "inputs", "outputs")])
pack_shape = struct.Struct("<8i").pack

# No row has a number until its batch is made. So an origin is given as an `output_key`, or as NONE.
LOGGED_TENSOR = np.dtype([("summary", "<i4"), ("blob", "<i4"), ("origin", "<i8"), ("exact_origin", "u1")])
pack_tensor = struct.Struct("<iiq?").pack


def output_key(call: int, position: int) -> int:
    """Stands for one of the output tensors of a call's forward record. `_reading.c` makes these too."""
    return call << 32 | position


class EventLog:
    """The records that have yet to be written."""

    def __init__(self) -> None:
        self.items: list[Any] = []  # those of all events in a row, since tuples would burden the garbage collector
        self._row_count = 0
        self._first_output = np.full(1024, NONE, np.int32)  # by call

    def __len__(self) -> int:
        return len(self.items) // _EVENT_ITEMS

    def take(self, count: int) -> dict[str, Array]:
        """The oldest events, as rows of `tensors` and `records`."""
        items = self.items[: count * _EVENT_ITEMS]
        del self.items[: count * _EVENT_ITEMS]
        *numbers, shapes, inputs, outputs = (items[column::_EVENT_ITEMS] for column in range(_EVENT_ITEMS))
        records, shape_columns = np.empty(count, RECORD), np.frombuffer(b"".join(shapes), _SHAPE)
        for column, values in zip(_NUMBERS, numbers, strict=True):
            records[column] = values
        for column in _SHAPE.names or ():
            records[column] = shape_columns[column]

        sides = list(itertools.chain.from_iterable(zip(inputs, outputs, strict=True)))
        bounds = self._row_count + np.cumsum([0, *map(len, sides)]) // LOGGED_TENSOR.itemsize
        records["first_input"], records["first_output"], records["end"] = bounds[:-1:2], bounds[1::2], bounds[2::2]
        self._row_count = int(bounds[-1])
        self._note_outputs(records[records["phase"] == 0])
        return {"tensors": self._tensors(np.frombuffer(b"".join(sides), LOGGED_TENSOR)), "records": records}

    def _note_outputs(self, forward: Array) -> None:
        if (needed := int(forward["call"].max(initial=0)) + 1) > len(self._first_output):
            self._first_output = np.pad(self._first_output, (0, needed), constant_values=NONE)
        self._first_output[forward["call"]] = forward["first_output"]

    def _tensors(self, logged: Array) -> Array:
        calls, positions = np.divmod(logged["origin"], 1 << 32)
        is_known = (calls >= 0) & (calls < len(self._first_output))
        first_outputs = np.where(is_known, self._first_output[np.where(is_known, calls, 0)], NONE)
        tensors = np.empty(len(logged), TENSOR)
        tensors["summary"], tensors["blob"] = logged["summary"], logged["blob"]
        tensors["origin"] = np.where(first_outputs == NONE, NONE, first_outputs + positions)
        tensors["exact_origin"] = logged["exact_origin"] & (first_outputs != NONE)
        return tensors


class RowQueue(collections.defaultdict[bytes, int]):
    """The strings or summaries that have yet to be written. Looking one up adds it, and gives its row."""

    def __init__(self) -> None:
        super().__init__(itertools.count().__next__)

    def take(self) -> list[bytes]:
        rows = list(self)
        for row in rows:
            del self[row]
        return rows


class InternTable(dict[_Key, _Stored]):
    """What stands for each value in the file. A new one is stored at its first look-up; a known one costs no call."""

    def __init__(self, store: Callable[[_Key], _Stored]) -> None:
        self._store = store

    def __missing__(self, key: _Key) -> _Stored:
        if len(self) >= _REMEMBERED:
            self.clear()
        stored = self[key] = self._store(key)
        return stored
