"""The tables of a step file. docs/format.md explains them; a change here needs a new VERSION."""

import enum
import functools
from typing import Any

import numpy as np
import xxhash

from probe.records import SUMMARY, Array

FORMAT = "precision-probe"
VERSION = 2

NONE = -1  # in any column that refers to another table
FIRST_TICKET = -2  # and below: the value came later, and stands in `late` under this number

RECORD = np.dtype(
    [
        ("call", "<i4"),  # shared by a call's forward and backward records
        ("parent", "<i4"),  # the enclosing call
        ("kind", "u1"),
        ("phase", "u1"),
        ("flags", "<u2"),
        ("count", "<i4"),
        ("repeat", "<i4"),
        ("stem", "<i4"),  # this column and the next six are strings
        ("op", "<i4"),
        ("module", "<i4"),
        ("stack", "<i4"),
        ("detail", "<i4"),
        ("inputs", "<i4"),
        ("outputs", "<i4"),
        ("first_input", "<i4"),  # rows of `tensors`
        ("first_output", "<i4"),
        ("end", "<i4"),
    ]
)
TENSOR = np.dtype([("summary", "<i4"), ("blob", "<i4"), ("origin", "<i4"), ("exact_origin", "u1")])
BLOB = np.dtype([("hash", "u1", (16,)), ("offset", "<i8"), ("size", "<i8"), ("codec", "u1")])
LATE = np.dtype([("ticket", "<i4"), ("value", "<i4")])
TRANSPOSED = np.dtype([("summary", "<i4"), ("transposed", "<i4")])  # both are rows of `summaries`
ATTACHMENT = np.dtype([("call", "<i4"), ("name", "<i4"), ("layout", "<i4"), ("blob", "<i4")])

# A table refers only to itself and to those above it, so that they can be written in this order.
TABLES: dict[str, np.dtype[Any]] = {
    "heap": np.dtype("u1"),
    "blobs": BLOB,
    "text": np.dtype("u1"),
    "strings": np.dtype("<i8"),  # where each string ends in `text`
    "summaries": SUMMARY,
    "late": LATE,
    "transposed": TRANSPOSED,
    "attachments": ATTACHMENT,
    "tensors": TENSOR,
    "records": RECORD,
    "notes": np.dtype("<i4"),
}

_SINCE_VERSION = {"transposed": 2, "attachments": 2}


def tables_in(version: int) -> list[str]:
    return [name for name in TABLES if _SINCE_VERSION.get(name, 1) <= version]


def checked_in(version: int) -> list[str]:
    """The heap is left out, since each blob has a hash of its own."""
    return ["header", *(name for name in tables_in(version) if name != "heap")]


@functools.cache
def state_in(version: int) -> np.dtype[Any]:
    """It is rewritten in place after each batch. Rows beyond its counts do not exist for a reader."""
    return np.dtype(
        [
            ("status", "<i8"),
            ("file_size", "<i8"),
            *((name, "<i8") for name in tables_in(version)),
            ("checksums", "<u8", (len(checked_in(version)),)),  # XXH3-64
            ("own_checksum", "<u8"),  # of all the bytes above
        ]
    )


def state_checksum(state: Array) -> int:
    return xxhash.xxh3_64_intdigest(state.tobytes()[:-8])


class Status(enum.IntEnum):
    """How far a step was recorded."""

    IN_FLIGHT = 0  # being written, or killed
    STOPPED = 1
    COMPLETE = 2
    INTERRUPTED = 3
    OVER_BUDGET = 4
    WRITE_FAILED = 5

    @property
    def explanation(self) -> str:
        return {
            Status.IN_FLIGHT: "it is still being written, or the program was killed",
            Status.STOPPED: "recording was stopped, but the step has not been ended",
            Status.COMPLETE: "it is complete",
            Status.INTERRUPTED: "the program was ended by a signal or an exception",
            Status.OVER_BUDGET: "recording reached max_bytes",
            Status.WRITE_FAILED: "the disk was full or could not be written",
        }[self]
