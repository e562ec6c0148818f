"""The Triton kernel that adds one tensor's summary into a zeroed row. `triton_reducer` launches it.

A program takes chunks of a few tiles. Each of its lanes keeps the same positions in every tile, so their keys and
columns never change, and loads are 16 bytes wide although the sketch's width is prime. A quick pass in float32 assumes
ordinary numbers. A careful pass in float64 takes the last, partial tile, and any chunk that was not ordinary.
"""

import triton
import triton.language as tl

from probe.records import SKETCH_SIZE
from probe.summary import keys

# The 8-byte cells of a row. HIGH and LOW hold ranks (see `_rank`), and those from SUM on hold float64.
DIGEST, NANS, INFS, NEGATIVE_INFS, EXTREMES, SMALL, HIGH, LOW = map(tl.constexpr, range(8))
SUM, SQUARES, TINY_SQUARES, EXTREME_SUM, EXTREME_SQUARES, SKETCH = map(tl.constexpr, range(8, 14))
ROW_CELLS = tl.constexpr(SKETCH.value + SKETCH_SIZE)
# Squares of float64 would overflow or underflow, so extreme and tiny values are scaled first.
EXTREME_SCALE, TINY_SCALE, TINY = tl.constexpr(2.0**-540), tl.constexpr(2.0**600), tl.constexpr(2.0**-300)
# The tile, padded to a power of two. Each program has this many cells of scratch memory.
BLOCK = tl.constexpr(4096)

_TILE, _WIDTH, _SKETCH_SIZE = tl.constexpr(keys.TILE), tl.constexpr(keys.WIDTH), tl.constexpr(SKETCH_SIZE)
_HIGH_WORD_FACTOR = tl.constexpr(keys.HIGH_WORD_FACTOR - 2**64)
_INF = tl.constexpr(float("inf"))
_SMALLEST_ORDINARY = tl.constexpr(1e-12)  # if a chunk has nothing larger, its squares may underflow in float32

_NUMBERS = ["row", "count", "chunk_tiles", "eps_bits", *(f"size{n}" for n in range(1, 6))]


@triton.jit(do_not_specialize=[*_NUMBERS, *(f"stride{n}" for n in range(6))])
def summarise(
    words: tl.tensor,  # the elements, as signed integers of their size
    table: tl.tensor,
    position_keys: tl.tensor,
    mixers: tl.tensor,
    byte_values: tl.tensor,  # for a dtype of one byte, the bits of the float32 that each of the 256 words stands for
    scratch: tl.tensor,
    row: tl.tensor,
    count: tl.tensor,
    chunk_tiles: tl.tensor,
    eps_bits: tl.tensor,  # of a float64
    size1: tl.tensor,
    size2: tl.tensor,
    size3: tl.tensor,
    size4: tl.tensor,
    size5: tl.tensor,
    stride0: tl.tensor,
    stride1: tl.tensor,
    stride2: tl.tensor,
    stride3: tl.tensor,
    stride4: tl.tensor,
    stride5: tl.tensor,
    ENCODING: tl.constexpr,  # "float32", "bfloat16", "float16", "float64", "integer" or "byte"
    LIMIT: tl.constexpr,  # of the extreme values
    REAL: tl.constexpr,  # the narrowest float that holds every value
    INDEX: tl.constexpr,
    AXES: tl.constexpr,
    VECTOR: tl.constexpr,  # elements that a lane takes at once
    IS_VECTOR_ADJACENT: tl.constexpr,  # whether those lie side by side, at a multiple of VECTOR
    FOR_MONITOR: tl.constexpr,
) -> None:
    starts = tl.arange(0, BLOCK // VECTOR) * VECTOR
    positions = starts[:, None] + tl.arange(0, VECTOR)[None, :]
    is_lane_used = starts < _TILE
    in_tile = tl.broadcast_to(is_lane_used[:, None], positions.shape)
    own_keys = tl.load(position_keys + positions, in_tile, 0)
    cells = table + row * ROW_CELLS
    reals = cells.to(tl.pointer_type(tl.float64))
    eps = eps_bits.to(tl.int64).to(tl.float64, bitcast=True).to(REAL)
    tile_count, whole_tile_count = ((count - 1) // _TILE + 1).to(tl.int32), (count // _TILE).to(tl.int32)

    signed, digests = tl.zeros(positions.shape, REAL), tl.zeros(starts.shape, tl.int64)
    sums, squares = tl.zeros(starts.shape, tl.float64), tl.zeros(starts.shape, tl.float64)
    tiny_squares, small = tl.zeros(starts.shape, tl.float64), tl.zeros(starts.shape, tl.int32)
    highs, lows = tl.full(starts.shape, -_INF, REAL), tl.full(starts.shape, _INF, REAL)

    for first in range(tl.program_id(0) * chunk_tiles, tile_count, tl.num_programs(0) * chunk_tiles):
        end = tl.minimum(first + chunk_tiles, tile_count)
        careful_from = first
        if REAL == tl.float32:  # noqa: SIM300 - it is a parameter
            quick_end = tl.minimum(end, whole_tile_count)
            quick_signed, quick_digests = tl.zeros(positions.shape, REAL), tl.zeros(starts.shape, tl.int64)
            quick_sums, quick_squares = tl.zeros(starts.shape, REAL), tl.zeros(starts.shape, REAL)
            quick_highs, quick_lows = tl.full(starts.shape, -_INF, REAL), tl.full(starts.shape, _INF, REAL)
            quick_small = tl.zeros(starts.shape, tl.int32)
            for tile in tl.range(first, quick_end, num_stages=4):
                offsets = _offsets(
                    tile, starts, size1, size2, size3, size4, size5, stride0, stride1, stride2, stride3, stride4,
                    stride5, INDEX, AXES, VECTOR, IS_VECTOR_ADJACENT,
                )  # fmt: skip
                loaded = tl.load(words + offsets, in_tile, 0)
                values = _decoded(loaded, byte_values, in_tile, ENCODING, REAL)
                quick_sums += tl.sum(values, 1)
                quick_squares += tl.sum(values * values, 1)
                quick_highs = tl.maximum(quick_highs, tl.max(values, 1))
                quick_lows = tl.minimum(quick_lows, tl.min(values, 1))
                if FOR_MONITOR:
                    quick_small += tl.sum((tl.abs(values) < eps).to(tl.int32), 1)
                else:
                    element_keys = own_keys * _tile_key(tile)
                    quick_digests += tl.sum(loaded.to(tl.int64) * element_keys.to(tl.int64), 1)
                    sign_bits = element_keys & -0x80000000
                    quick_signed += (values.to(tl.int32, bitcast=True) ^ sign_bits).to(tl.float32, bitcast=True)
            # A NaN shows in the squares, and counts as infinite here.
            largest = tl.max(tl.where(quick_squares < _INF, tl.maximum(quick_highs, -quick_lows), _INF))
            if (largest < LIMIT) & ((largest > _SMALLEST_ORDINARY) | (largest == 0)):
                careful_from = quick_end
                signed, digests = signed + quick_signed, digests + quick_digests
                sums, squares = sums + quick_sums.to(tl.float64), squares + quick_squares.to(tl.float64)
                small += tl.where(is_lane_used, quick_small, 0)
                highs = tl.maximum(highs, tl.where(is_lane_used, quick_highs, -_INF))
                lows = tl.minimum(lows, tl.where(is_lane_used, quick_lows, _INF))

        for tile in range(careful_from, end):
            offsets = _offsets(
                tile, starts, size1, size2, size3, size4, size5, stride0, stride1, stride2, stride3, stride4,
                stride5, INDEX, AXES, VECTOR, IS_VECTOR_ADJACENT,
            )  # fmt: skip
            exists = in_tile & (_first_index(tile, INDEX) + positions < count)
            loaded = tl.load(words + offsets, exists, 0)
            values = _decoded(loaded, byte_values, exists, ENCODING, REAL)
            is_finite, is_sketched = tl.abs(values) < _INF, tl.abs(values) < LIMIT
            highs = tl.maximum(highs, tl.max(tl.where(exists & is_finite, values, -_INF), 1))
            lows = tl.minimum(lows, tl.min(tl.where(exists & is_finite, values, _INF), 1))
            kept = tl.where(is_sketched, values, 0.0)
            exact = kept.to(tl.float64)
            sums += tl.sum(exact, 1)
            if ENCODING == "float64":
                is_tiny = tl.abs(exact) < tl.full((), TINY, tl.float64)
                tiny = tl.where(is_tiny, exact, 0.0) * tl.full((), TINY_SCALE, tl.float64)
                tiny_squares += tl.sum(tiny * tiny, 1)
                exact = tl.where(is_tiny, 0.0, exact)
            squares += tl.sum(exact * exact, 1)
            if FOR_MONITOR:
                small += tl.sum((exists & (tl.abs(values) < eps)).to(tl.int32), 1)
            else:
                element_keys = own_keys * _tile_key(tile)
                digests += tl.sum(_digest_words(loaded) * element_keys.to(tl.int64), 1)
                signed += tl.where(element_keys < 0, -kept, kept)
            if tl.min(is_sketched.to(tl.int32)) == 0:
                _add_unsketched(cells, reals, values, is_finite & ~is_sketched)

    tl.atomic_max(cells.to(tl.pointer_type(tl.uint64)) + HIGH, _rank(tl.max(highs)), sem="relaxed")
    tl.atomic_max(cells.to(tl.pointer_type(tl.uint64)) + LOW, _rank(-tl.min(lows)), sem="relaxed")
    tl.atomic_add(reals + SUM, tl.sum(sums), sem="relaxed")
    tl.atomic_add(reals + SQUARES, tl.sum(squares), sem="relaxed")
    if ENCODING == "float64":
        tl.atomic_add(reals + TINY_SQUARES, tl.sum(tiny_squares), sem="relaxed")
    if FOR_MONITOR:
        tl.atomic_add(cells + SMALL, tl.sum(small.to(tl.int64)), sem="relaxed")
    else:
        tl.atomic_add(cells + DIGEST, tl.sum(digests), sem="relaxed")
        own_scratch = (scratch + tl.program_id(0) * BLOCK).to(tl.pointer_type(REAL))
        _add_sketch(reals + SKETCH, signed, positions, own_scratch, mixers)


@triton.jit
def _first_index(tile: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    return (tl.zeros((), INDEX) + tile) * _TILE


@triton.jit
def _offsets(
    tile: tl.tensor,
    starts: tl.tensor,
    size1: tl.tensor,
    size2: tl.tensor,
    size3: tl.tensor,
    size4: tl.tensor,
    size5: tl.tensor,
    stride0: tl.tensor,
    stride1: tl.tensor,
    stride2: tl.tensor,
    stride3: tl.tensor,
    stride4: tl.tensor,
    stride5: tl.tensor,
    INDEX: tl.constexpr,
    AXES: tl.constexpr,
    VECTOR: tl.constexpr,
    IS_VECTOR_ADJACENT: tl.constexpr,
) -> tl.tensor:
    """Where a tile's elements lie. The divisions are done once for a whole vector, if that is possible."""
    index = _first_index(tile, INDEX) + starts
    if not IS_VECTOR_ADJACENT:
        index = index[:, None] + tl.arange(0, VECTOR)[None, :]
    offsets = tl.zeros(index.shape, INDEX)
    if AXES > 5:
        offsets, index = offsets + index % size5 * stride5, index // size5
    if AXES > 4:
        offsets, index = offsets + index % size4 * stride4, index // size4
    if AXES > 3:
        offsets, index = offsets + index % size3 * stride3, index // size3
    if AXES > 2:
        offsets, index = offsets + index % size2 * stride2, index // size2
    if AXES > 1:
        offsets, index = offsets + index % size1 * stride1, index // size1
    offsets += index * stride0
    if IS_VECTOR_ADJACENT:
        offsets = tl.multiple_of(offsets, VECTOR)[:, None] + tl.arange(0, VECTOR)[None, :]
    return offsets


@triton.jit
def _decoded(
    words: tl.tensor, byte_values: tl.tensor, exists: tl.tensor, ENCODING: tl.constexpr, REAL: tl.constexpr
) -> tl.tensor:
    if ENCODING == "byte":  # a table serves every float8, also on a GPU that cannot convert it
        # It holds bits, since Triton up to 3.6 fails to compile a sum that is taken straight from such a load.
        values = tl.load(byte_values + (words.to(tl.int32) & 0xFF), exists, 0).to(tl.float32, bitcast=True)
    elif ENCODING == "bfloat16":
        values = (words.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif ENCODING == "float16":
        values = words.to(tl.float16, bitcast=True).to(tl.float32)
    elif ENCODING == "integer":
        values = words.to(REAL)
    else:
        values = words.to(REAL, bitcast=True)
    return values


@triton.jit
def _tile_key(tile: tl.tensor) -> tl.tensor:
    """As `keys.tile_keys`."""
    state = (tl.full((), 0x100000001, tl.int64) + tile).to(tl.uint64) * tl.full((), 0x9E3779B97F4A7C15, tl.uint64)
    state = (state ^ (state >> 30)) * tl.full((), 0xBF58476D1CE4E5B9, tl.uint64)
    state = (state ^ (state >> 27)) * tl.full((), 0x94D049BB133111EB, tl.uint64)
    return ((state ^ (state >> 31)) >> 32).to(tl.int32) | 1


@triton.jit
def _digest_words(words: tl.tensor) -> tl.tensor:
    if words.dtype == tl.int64:
        widened = words.to(tl.int32).to(tl.int64) + (words >> 32) * tl.full((), _HIGH_WORD_FACTOR, tl.int64)
    else:
        widened = words.to(tl.int64)
    return widened


@triton.jit
def _rank(value: tl.tensor) -> tl.tensor:
    """A positive integer that sorts as the float does, so that a zeroed cell loses every atomic_max."""
    bits = value.to(tl.float64).to(tl.int64, bitcast=True)
    return (bits ^ ((bits >> 63) | tl.full((), -(2**63), tl.int64))).to(tl.uint64, bitcast=True)


@triton.jit
def _add_unsketched(cells: tl.tensor, reals: tl.tensor, values: tl.tensor, is_extreme: tl.tensor) -> None:
    tl.atomic_add(cells + NANS, tl.sum((values != values).to(tl.int32)).to(tl.int64), sem="relaxed")
    tl.atomic_add(cells + INFS, tl.sum((tl.abs(values) == _INF).to(tl.int32)).to(tl.int64), sem="relaxed")
    tl.atomic_add(cells + NEGATIVE_INFS, tl.sum((values == -_INF).to(tl.int32)).to(tl.int64), sem="relaxed")
    tl.atomic_add(cells + EXTREMES, tl.sum(is_extreme.to(tl.int32)).to(tl.int64), sem="relaxed")
    scaled = tl.where(is_extreme, values, 0.0).to(tl.float64) * tl.full((), EXTREME_SCALE, tl.float64)
    tl.atomic_add(reals + EXTREME_SUM, tl.sum(scaled), sem="relaxed")
    tl.atomic_add(reals + EXTREME_SQUARES, tl.sum(scaled * scaled), sem="relaxed")


@triton.jit
def _add_sketch(
    sketch: tl.tensor, signed: tl.tensor, positions: tl.tensor, scratch: tl.tensor, mixers: tl.tensor
) -> None:
    """Folds the tile's positions into its columns, through memory, and mixes 64 at a time, to spare registers."""
    tl.store(scratch + positions, signed)
    tl.debug_barrier()
    rows, bits = tl.arange(0, _TILE // _WIDTH), tl.arange(0, _SKETCH_SIZE)
    mixed = tl.zeros((64, _SKETCH_SIZE), signed.dtype)
    for first in range(0, _WIDTH, 64):
        columns = first + tl.arange(0, 64)
        folded = tl.load(scratch + rows[:, None] * _WIDTH + columns[None, :], columns[None, :] < _WIDTH, 0.0)
        sums = tl.sum(folded, 0)[:, None]
        flips = (tl.load(mixers + columns, columns < _WIDTH, 0)[:, None] >> bits[None, :].to(tl.int64)) & 1
        mixed += tl.where(flips == 1, -sums, sums)
    tl.atomic_add(sketch + bits, tl.sum(mixed, 0).to(tl.float64), sem="relaxed")
