"""Summaries in NumPy: for every dtype, and for all tensors where the C extension could not be built."""

import functools
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from probe.records import Array
from probe.summary.keys import HIGH_WORD_FACTOR, MIXER, POSITION_KEYS, TILE, WIDTH, extreme_limit, tile_keys

_CHUNK = 16 * TILE  # its float64 temporaries stay in cache

EXTREME_SCALE = 2.0**-72  # keeps sums of extreme values in range, and their squares in float32's

_pack_head = struct.Struct("<5d3qQ").pack


@dataclass
class Totals:
    """The running sums from which a summary is made."""

    count: int = 0
    max: float = -math.inf
    min: float = math.inf
    sum: float = 0.0
    extreme_sum: float = 0.0  # times EXTREME_SCALE
    sketched_norm: float = 0.0
    extreme_norm: float = 0.0
    nan_count: int = 0
    inf_count: int = 0
    extreme_count: int = 0
    digest: int = 0
    columns: Array = field(default_factory=lambda: np.zeros(WIDTH))

    def summary(self) -> bytes:
        """A row of `records.SUMMARY`."""
        finite = self.count - self.nan_count - self.inf_count
        mean = finite and self.sum / finite + self.extreme_sum / finite / EXTREME_SCALE
        spread = (self.max + 0.0, self.min + 0.0, mean) if finite else (math.nan,) * 3
        norms = (math.hypot(self.sketched_norm, self.extreme_norm), self.sketched_norm)
        head = _pack_head(*spread, *norms, self.nan_count, self.inf_count, self.extreme_count, self.digest % 2**64)
        sketch: Array = np.einsum("c,ck->k", self.columns, MIXER)  # not BLAS, whose threads would fight torch's
        return head + sketch.astype("<f4").tobytes()


def summarise(values: Array, dtype: str) -> bytes:
    """A complex element counts as two real ones."""
    totals = Totals()
    add(totals, values, dtype)
    with np.errstate(all="ignore"):
        return totals.summary()


def add(totals: Totals, values: Array, dtype: str) -> None:
    """Continue with a tensor's next elements. All parts but the last must be whole tiles."""
    limit = extreme_limit(dtype)
    with np.errstate(all="ignore"):
        for chunk in _chunks(values, dtype):
            keys, signs = _keys(totals.count // TILE)
            totals.digest += int(np.einsum("i,i->", _words(chunk), keys[: chunk.size]))
            totals.count += chunk.size
            _add_numbers(totals, chunk.astype(np.float64), signs, limit)


def count_small(values: Array, dtype: str, eps: float) -> int:
    with np.errstate(all="ignore"):
        return sum(int(np.count_nonzero(np.abs(chunk.astype(np.float64)) < eps)) for chunk in _chunks(values, dtype))


def _chunks(values: Array, dtype: str) -> Iterator[Array]:
    if values.dtype.kind == "c":
        values = values[..., None].view(values.real.dtype)
    elif dtype == "complex32":  # NumPy lacks it
        values = values[..., None].view(np.float16)
    flat = values.reshape(-1)
    return (flat[start : start + _CHUNK] for start in range(0, values.size, _CHUNK))


@functools.lru_cache(maxsize=16)
def _keys(first_tile: int) -> tuple[Array, Array]:
    keys = (tile_keys(first_tile + np.arange(_CHUNK // TILE))[:, None] * POSITION_KEYS).reshape(-1)
    return keys.astype(np.int64), np.sign(keys).astype(np.float64)


def _words(chunk: Array) -> Array:
    if chunk.itemsize < 8:
        return chunk.view(f"i{chunk.itemsize}").astype(np.int64)
    halves = chunk.view(np.int32).astype(np.int64)
    words: Array = halves[::2] + halves[1::2] * (HIGH_WORD_FACTOR - 2**64)
    return words


def _add_numbers(totals: Totals, numbers: Array, signs: Array, limit: float) -> None:
    """`numbers` is a private copy."""
    high, low = float(numbers.max()), float(numbers.min())
    if not -limit < low <= high < limit:
        finite = np.isfinite(numbers)
        extreme = numbers[finite & (np.abs(numbers) >= limit)]
        nans = int(np.count_nonzero(np.isnan(numbers)))
        totals.nan_count += nans
        totals.inf_count += numbers.size - int(np.count_nonzero(finite)) - nans
        totals.extreme_count += extreme.size
        totals.extreme_norm = math.hypot(totals.extreme_norm, _scaled_norm(extreme))
        totals.extreme_sum += float((extreme * EXTREME_SCALE).sum())
        high = float(numbers.max(where=finite, initial=-math.inf))
        low = float(numbers.min(where=finite, initial=math.inf))
        numbers[~(np.abs(numbers) < limit)] = 0.0
    totals.max, totals.min = max(totals.max, high), min(totals.min, low)
    totals.sum += float(numbers.sum())
    squares = float(np.einsum("i,i->", numbers, numbers))
    norm = math.sqrt(squares) if squares > 1e-250 or high == low == 0 else _scaled_norm(numbers)
    totals.sketched_norm = math.hypot(totals.sketched_norm, norm)

    numbers *= signs[: numbers.size]
    whole = numbers.size - numbers.size % WIDTH
    totals.columns += numbers[:whole].reshape(-1, WIDTH).sum(axis=0)
    totals.columns[: numbers.size - whole] += numbers[whole:]


def _scaled_norm(numbers: Array) -> float:
    """For values whose squares do not fit float64."""
    scale = float(np.abs(numbers).max(initial=0.0))
    return scale and scale * math.sqrt(float(np.square(numbers / scale).sum()))
