"""The fixed pseudo-random numbers behind the sketch and the digest. They are part of the file format.

Element i, in logical order, has the odd 32-bit key `position_key[i % TILE] * tile_key[i // TILE]`. The product
wraps, so its sign does not factor into a row sign and a column sign. The digest is the sum of bits times keys.
For the sketch, elements take their key's sign and are summed into WIDTH columns, which 64 fixed sign patterns
then mix. WIDTH is prime, so that one channel of a tensor spreads over all columns.
"""

import numpy as np

from probe.records import SKETCH_SIZE, Array

WIDTH = 509
TILE = 8 * WIDTH
HIGH_WORD_FACTOR = 0x9E3779B97F4A7C15  # folds the upper half of a 64-bit element into its word


def _splitmix64(start: int, numbers: Array) -> Array:
    state = (numbers.astype(np.uint64) + np.uint64(start + 1)) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed: Array = state ^ (state >> np.uint64(31))
    return mixed


def _odd_keys(start: int, numbers: Array) -> Array:
    keys: Array = ((_splitmix64(start, numbers) >> np.uint64(32)) | np.uint64(1)).astype(np.uint32).view(np.int32)
    return keys


def tile_keys(tile_numbers: Array) -> Array:
    return _odd_keys(1 << 32, tile_numbers)


def needs_second_sketch(size: int) -> bool:
    """Whether a tensor has an axis that is a multiple of WIDTH, so that a whole channel can fall into one column.

    Errors may cancel there. Such a tensor is also summarised in a second order: `reshape(-1, WIDTH).T`.
    """
    return size > WIDTH and size % WIDTH == 0


def extreme_limit(dtype: str) -> float:
    """From this magnitude on a value stands for infinity, and stays out of the sketch.

    Below 2**56, squares sum safely in float32. float16's limit leaves room for a score added to its minimum.
    """
    return 61440.0 if dtype == "float16" else 2.0**56


POSITION_KEYS = _odd_keys(0, np.arange(TILE))
# Bit k of a column's number says whether sum k subtracts that column.
MIXER_BITS = _splitmix64(1 << 31, np.arange(WIDTH))
MIXER = 1.0 - 2.0 * ((MIXER_BITS[:, None] >> np.arange(SKETCH_SIZE, dtype=np.uint64)) & np.uint64(1))
