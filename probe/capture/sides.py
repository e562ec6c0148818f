"""The loops over a call's arguments, its results, and its gradients at a node.

Nearly all of a record's work lies here, so `_reading.c` and `slots.h` have the same loops, for where C is built.
"""

import functools
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch

from probe import torch_internals
from probe.capture import provenance, reading
from probe.capture.provenance import Memories
from probe.capture.read_cache import CachedRead, KnownGradients, ReadCache, TensorRead
from probe.forms import Form
from probe.hooks.arguments import Slots, flatten
from probe.hooks.gradients import GradientPort, Gradients
from probe.store.event_log import output_key, pack_tensor
from probe.store.schema import NONE
from probe.summary.tensors import PLAIN_TYPES

if reading.IS_BUILT:
    from probe.capture import _reading

# A record's inputs or outputs, ready to be logged: its form and its rows, then each tensor's reading and the tensor.
# Several are made for each call, so it is a plain tuple.
RecordSide = tuple[Form, bytes, list[TensorRead], list[Any]]
NO_SIDE: RecordSide = ((), b"", [], [])
# Each value is a tensor, a reading of one, the text of a plain value, or None for a slot that is to be left out.
ReadableSlots = Iterable[tuple[str, "torch.Tensor | TensorRead | str | None"]]

ReadSide = Callable[[ReadableSlots, bool, ReadCache, int, Collection[int]], RecordSide]
ReadPorts = list[tuple[str, TensorRead]]  # slots, and the readings of their gradients
ReadGradients = Callable[..., tuple[ReadPorts, ReadPorts]]


class _Spelling(NamedTuple):
    """What `slots.h` needs. It knows the items by position."""

    plain_types: tuple[type, ...]
    size_type: type
    dtype_type: type
    flatten: Callable[..., Slots]
    texts: dict[bytes, str]  # what `flatten` made of simple values


def _slots_of(names: tuple[str, ...], values: tuple[Any, ...]) -> Slots:
    """There may be more names than values."""
    return flatten(zip(names, values, strict=False))


slots_of: Callable[[tuple[str, ...], tuple[Any, ...]], Slots] = _slots_of
if reading.IS_BUILT:
    slots_of = _reading.bind_slots_of(_Spelling(tuple(PLAIN_TYPES), torch.Size, torch.dtype, flatten, {}))


def side_reader(reader: reading.TensorReader, memories: Memories) -> ReadSide:
    """`_read_side`, without its first two arguments."""
    if reading.IS_BUILT:
        return _reading.bind_reader(reader.shortcut(memories, is_for_gradients=False))
    return functools.partial(_read_side, reader.read, memories)


def gradient_reader(reader: reading.TensorReader) -> ReadGradients:
    """`_read_gradients`, without its first argument."""
    if reading.IS_BUILT:
        return _reading.bind_reader(reader.shortcut({}, is_for_gradients=True))
    return functools.partial(_read_gradients, reader.read_gradient)


def _read_side(
    read: CachedRead,
    memories: Memories,
    slots: ReadableSlots,
    with_values: bool,
    cache: ReadCache,
    producer: int,
    written: Collection[int],
) -> RecordSide:
    """For outputs, `producer` is their call's number, and `written` has the positions of those changed in place."""
    form: list[str] = []
    rows, readings, tensors = [], [], []
    for slot, value in slots:
        if isinstance(value, str):
            form += slot, value
        elif value is not None:
            found = value if isinstance(value, tuple) else read(value, with_values, cache)
            layout, summary, blob, storage, place = found
            form += slot, layout
            rows.append(pack_tensor(summary, blob, *provenance.origin_of(memories, storage, place)))
            readings.append(found)
            tensors.append(value)
    if producer != NONE:
        for position, (_, _, _, storage, place) in enumerate(readings):
            if storage is not None:
                provenance.note_output(memories, storage, place, output_key(producer, position), position in written)
    return tuple(form), b"".join(rows), readings, tensors


def _read_gradients(
    read: CachedRead,
    with_values: bool,
    known: KnownGradients,
    has_run: bool,
    arriving: tuple[GradientPort, ...],
    received: Gradients,
    leaving: tuple[GradientPort, ...],
    computed: Gradients,
) -> tuple[ReadPorts, ReadPorts]:
    """What has arrived at one node and what has left it, through ports without a cut.

    If the node `has_run`, then what it received is spent: whoever else gets that gradient must read it again.
    """
    cache: ReadCache = {}
    arrived: ReadPorts = []
    left: ReadPorts = []
    for ports, gradients, into, is_spent in (arriving, received, arrived, has_run), (leaving, computed, left, False):
        for position, slot, _, to_leaf in ports:
            if (gradient := gradients[position]) is None:
                continue
            version = torch_internals.version(gradient)
            entry = known.pop(id(gradient), None) if is_spent else known.get(id(gradient))
            if entry and entry[0]() is gradient and entry[1:3] == (version, with_values):
                _, summary, blob, _, place = found = entry[4]
                if place is not None:  # views of it need no reading of their own
                    cache[place] = summary, blob
            else:
                found = read(gradient, with_values, cache)
                if not is_spent:
                    known[id(gradient)] = weakref.ref(gradient), version, with_values, to_leaf, found
            into.append((slot, found))
    return arrived, left
