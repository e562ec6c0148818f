"""What `check` needs to know of one rank's part in a collective. It holds no tensor, so all of them fit at once."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from probe.analysis.collectives import CollectiveRecord
from probe.analysis.result import Cause, Suspect, suspect_at
from probe.records import Array, Layout, numpy_dtype
from probe.store.reader import StepReader
from probe.store.schema import NONE
from probe.store.trace import Trace

REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter")
_BY_PARAMETER = "reduce_gradients"  # its buckets are verified, and its results are compared as replicas
_SPLIT_SLOTS = {"sent": ("3", "2"), "received": ("2", "1")}  # of all_to_all_single, and of its functional form


class Payload(NamedTuple):
    """The tensors that a rank sent, or received."""

    layouts: Sequence[Layout]
    summaries: Array | None  # None if any is missing
    blobs: Array | None  # rows of that table, if all values were kept

    def values(self, reader: StepReader, index: int) -> Array:
        """The elements of one of the tensors, flattened."""
        assert self.blobs is not None
        data, layout = reader.blob(self.blobs[index]), self.layouts[index]
        with reader.explaining_damage():
            return data.view(numpy_dtype(layout.value_dtype) or f"u{data.size // max(layout.size, 1) or 1}")


@dataclass(frozen=True, slots=True)
class Part:
    """One rank's part in one collective, with the summaries of what it sent and received."""

    collective: CollectiveRecord
    reader: StepReader
    place: Suspect  # with no reason yet
    stack: tuple[str, ...]
    sent: Payload
    received: Payload
    # For a collective that only moves data: the sizes of the pieces that leave and arrive, and a digest for each.
    sizes: tuple[Sequence[int], Sequence[int]]
    digests: tuple[Array, Array] | None

    @property
    def rank(self) -> int:
        return self.collective.rank

    @property
    def site(self) -> tuple[Any, ...]:
        """Equal on the ranks that made the call from the same place in the program."""
        return self.collective.op, self.place.module, self.stack


def parts_of(trace: Trace, collectives: Sequence[CollectiveRecord]) -> list[Part]:
    with trace.reader.opened(), trace.reader.explaining_damage():
        return [_part(trace, collective) for collective in collectives if collective.op != _BY_PARAMETER]


def _part(trace: Trace, collective: CollectiveRecord) -> Part:
    record = trace.records[collective.record]
    inputs, outputs = trace.form(int(record["inputs"])), trace.form(int(record["outputs"]))
    layouts = [value for form in (inputs, outputs) for value in form.values() if isinstance(value, Layout)]
    sent, received = (
        _payload(trace, layouts, int(record["first_input"]), rows) for rows in (collective.sends, collective.receives)
    )
    is_functional = trace.detail(int(record["detail"])).get("functional")
    splits = {role: inputs.get(slots[1] if is_functional else slots[0]) for role, slots in _SPLIT_SLOTS.items()}
    sent_sizes = _sizes(collective, sent, splits["sent"], is_sent=True)
    sizes = sent_sizes, _sizes(collective, received, splits["received"], is_sent=False)
    place = suspect_at(trace, collective.record, "", Cause.COMPUTATION)
    stack = tuple(map(sys.intern, trace.stack(int(record["stack"])).frames))
    digests = None if collective.pattern in REDUCTIONS else _digests(trace.reader, collective, (sent, received), sizes)
    return Part(collective, trace.reader, place, stack, sent, received, sizes, digests)


def _payload(trace: Trace, layouts: list[Layout], first_row: int, rows: Sequence[int]) -> Payload:
    summaries, blobs = (trace.tensors[column][list(rows)] for column in ("summary", "blob"))
    return Payload(
        [layouts[row - first_row] for row in rows],
        None if (summaries == NONE).any() else trace.summaries[summaries],
        None if (blobs == NONE).any() else trace._blobs[blobs],
    )


def is_flat(collective: CollectiveRecord) -> bool:
    """Whether it keeps the pieces for all ranks in one tensor."""
    return collective.op.endswith(("_tensor", "_single"))


def _sizes(collective: CollectiveRecord, side: Payload, splits: Any, *, is_sent: bool) -> list[int]:
    """The number of elements in each piece that is sent or received, by tensor and then by rank."""
    count, is_one_piece = len(collective.group), is_sent and collective.pattern in ("all_gather", "gather")
    if not is_flat(collective) or collective.pattern in REDUCTIONS or is_one_piece:
        return [layout.size for layout in side.layouts]
    if collective.pattern == "all_to_all" and splits and side.layouts:
        if not isinstance(splits, list | tuple):  # too many to have been written down
            return []
        return [side.layouts[0].size // max(sum(splits), 1) * rows for rows in splits]
    return [layout.size // count for layout in side.layouts for _ in range(count)]


def _digests(
    reader: StepReader, collective: CollectiveRecord, sides: tuple[Payload, Payload], sizes: tuple[list[int], list[int]]
) -> tuple[Array, Array] | None:
    sent, received = sides
    if sent.summaries is None or received.summaries is None:
        return None
    if not is_flat(collective):
        return sent.summaries["digest"].copy(), received.summaries["digest"].copy()
    if sent.blobs is None or received.blobs is None or not sizes[0] or (received.layouts and not sizes[1]):
        return None
    return _hashed_pieces(reader, sent, sizes[0]), _hashed_pieces(reader, received, sizes[1])


def _hashed_pieces(reader: StepReader, side: Payload, sizes: list[int]) -> Array:
    digests, per_tensor = [], len(sizes) // max(len(side.layouts), 1)
    for index in range(len(side.layouts)):
        cuts = np.cumsum(sizes[index * per_tensor : (index + 1) * per_tensor - 1], dtype=np.int64)
        pieces = np.split(side.values(reader, index), cuts)
        digests += [xxhash.xxh3_64_intdigest(piece.view(np.uint8).data) for piece in pieces]
    return np.array(digests, np.uint64)
