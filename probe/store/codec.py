"""Lossless compression of tensor bytes. Codec 0 is none; codec n is zlib over n byte planes."""

import zlib

import numpy as np

from probe.records import Array


def compress(data: bytes | memoryview, item_size: int) -> tuple[bytes | memoryview, int]:
    """Signs and exponents repeat where mantissas do not, so like bytes are gathered first."""
    packer = zlib.compressobj(level=1, strategy=zlib.Z_RLE)
    planes = np.frombuffer(data, np.uint8).reshape(-1, item_size).T
    packed = b"".join(packer.compress(plane.tobytes()) for plane in planes) + packer.flush()
    return (packed, item_size) if len(packed) < len(data) else (data, 0)


def decompress(data: Array, codec: int) -> Array:
    if not codec:
        return data
    return np.frombuffer(zlib.decompress(data.data), np.uint8).reshape(codec, -1).T.flatten()
