"""Lossless compression of tensor bytes. Codec 0 is none; codec n is zlib over n byte planes."""

import zlib

import numpy as np

from probe.records import Array


def compress(data: Array, item_size: int) -> tuple[Array, int]:
    """Signs and exponents repeat where mantissas do not, so like bytes are gathered first."""
    packer = zlib.compressobj(level=1, strategy=zlib.Z_RLE)
    packed = b"".join(packer.compress(plane.tobytes()) for plane in data.reshape(-1, item_size).T) + packer.flush()
    return (np.frombuffer(packed, np.uint8), item_size) if len(packed) < data.size else (data, 0)


def decompress(data: Array, codec: int) -> Array:
    if not codec:
        return data
    return np.frombuffer(zlib.decompress(data.data), np.uint8).reshape(codec, -1).T.flatten()
