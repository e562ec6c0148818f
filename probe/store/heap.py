"""The heap of a step's file: tensors' bytes on their way to it, and their lossless compression.

Codec 0 is none; codec n is zlib over n byte planes.
"""

import collections
import struct
import zlib

import numpy as np

from probe.records import Array
from probe.store.append_file import AppendFile
from probe.store.schema import BLOB

Data = bytes | memoryview

_SMALL_BYTES = 256 << 10  # these are joined, since each write has a fixed cost
_pack_blob = struct.Struct("<16sqqB").pack


class HeapQueue:
    """Values that wait for the disk. Recording threads add to `pending`, and the writer's thread takes from it."""

    def __init__(self, *, compress: bool) -> None:
        self.pending: collections.deque[tuple[bytes, Data, int]] = collections.deque()  # hash, bytes, item size
        self.saved_bytes = 0  # by compression
        self._compress = compress

    def write(self, file: AppendFile, count: int) -> None:
        if not count:
            return
        rows, offset = bytearray(), file.length("heap")
        pieces: list[Data] = []
        for _ in range(count):
            digest, raw, item_size = self.pending.popleft()
            data, used_codec = compress(raw, item_size) if self._compress else (raw, 0)
            self.saved_bytes += len(raw) - len(data)
            rows += _pack_blob(digest, offset, len(data), used_codec)
            offset += len(data)
            if len(data) > _SMALL_BYTES:
                _write_joined(file, pieces)
                file.append("heap", np.frombuffer(data, np.uint8))
            else:
                pieces.append(data)
        _write_joined(file, pieces)
        file.append("blobs", np.frombuffer(rows, BLOB))


def _write_joined(file: AppendFile, pieces: list[Data]) -> None:
    if joined := b"".join(pieces):
        file.append("heap", np.frombuffer(joined, np.uint8))
    pieces.clear()


def compress(data: Data, item_size: int) -> tuple[Data, int]:
    """Returns the bytes and their codec. Signs and exponents repeat, so like bytes are gathered first."""
    packer = zlib.compressobj(level=1, strategy=zlib.Z_RLE)
    planes = np.frombuffer(data, np.uint8).reshape(-1, item_size).T
    packed = b"".join(packer.compress(plane.tobytes()) for plane in planes) + packer.flush()
    return (packed, item_size) if len(packed) < len(data) else (data, 0)


def decompress(data: Array, codec: int) -> Array:
    if not codec:
        return data
    return np.frombuffer(zlib.decompress(data.data), np.uint8).reshape(codec, -1).T.flatten()
