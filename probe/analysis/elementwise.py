"""Two tensors, element by element: figures of agreement, and where the error lies. In bounded memory."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from probe.records import Array
from probe.summary.keys import extreme_limit

_BLOCK = 1 << 18
_BINS = 48
_MAP_ROWS, _MAP_COLUMNS = 64, 256
_FOR_ZERO = 2.0**-23  # mindstudio-probe's divisor for the relative error of an element whose golden value is 0
_MOST = 0.9  # of the squared error; a part of the tensor that holds this much is where the error lies


class Agreement(NamedTuple):
    """The figures that mindstudio-probe's table gives for two tensors."""

    cosine: float
    distance: float
    largest_error: float
    largest_relative_error: float
    within_one_thousandth: float  # the share of elements
    within_five_thousandths: float


IDENTICAL = Agreement(1.0, 0.0, 0.0, 0.0, 1.0, 1.0)


class Concentration(NamedTuple):
    """Most of the error lies in a narrow range of one dimension."""

    dimension: int
    first: int
    last: int
    share: float


class Histograms(NamedTuple):
    """The values of two tensors, counted in the same bins."""

    edges: Array  # of the bins, which both share
    counts: tuple[Array, Array]
    left_out: tuple[int, int]  # NaN, Inf and mask values


class ErrorMap(NamedTuple):
    """Where in a tensor its error lies."""

    shape: tuple[int, ...]
    # The tensor as a matrix whose columns are its last dimension, in tiles. Each holds its largest absolute error.
    tiles: Array
    concentrations: list[Concentration]


def agreement(target: Array, golden: Array) -> Agreement:
    """Elements that are the same NaN or Inf in both agree. Any other NaN or Inf is an infinite error."""
    products, largest, within, count = np.zeros(4), np.zeros(2), np.zeros(2), 0
    with np.errstate(all="ignore"):
        for x, y in _paired_blocks(target, golden):
            error = _error(x, y)
            relative = np.nan_to_num(error / np.where(y == 0, _FOR_ZERO, np.abs(y)), nan=np.inf, posinf=np.inf)
            relative[error == 0] = 0
            x, y = (np.where(np.isfinite(x) & np.isfinite(y), side, 0) for side in (x, y))
            products += [np.einsum("i,i->", a, b) for a, b in ((x, y), (x, x), (y, y), (error, error))]
            largest = np.maximum(largest, (error.max(), relative.max()))
            within += np.count_nonzero(relative < 1e-3), np.count_nonzero(relative < 5e-3)
            count += len(x)
        if not largest[0]:
            return IDENTICAL
        cosine = np.clip(products[0] / np.sqrt(products[1]) / np.sqrt(products[2]), -1, 1)
        cosine = np.nan if np.isinf(largest[0]) else cosine
    return Agreement(float(cosine), math.sqrt(products[3]), *largest.tolist(), *(within / count).tolist())


def first_unlike_element(target: Array, golden: Array) -> int | None:
    """The flat index of the first element that is NaN, or Inf or a mask value, in only one of two real tensors."""
    limits = extreme_limit(target.dtype.name), extreme_limit(golden.dtype.name)
    for block, (x, y) in enumerate(_paired_blocks(target, golden)):
        is_unlike = (np.isnan(x) != np.isnan(y)) | ((np.abs(x) >= limits[0]) != (np.abs(y) >= limits[1]))
        if is_unlike.any():
            return block * _BLOCK + int(is_unlike.argmax())
    return None


def error_map(target: Array, golden: Array | None) -> ErrorMap:
    """Without a golden, the error of an element is infinite if it is NaN or Inf, and else its magnitude."""
    shape = _as_real(target).shape or (1,)
    columns = shape[-1]
    rows = math.prod(shape) // columns
    tiles = np.zeros((min(rows, _MAP_ROWS), min(columns, _MAP_COLUMNS)))
    profiles = {d: np.zeros((2, size)) for d, size in enumerate(shape) if 1 < size <= _BLOCK}
    with np.errstate(all="ignore"):
        for block, (x, y) in enumerate(_paired_blocks(target, target if golden is None else golden)):
            error = _error(x, np.zeros(len(x)) if golden is None else y)
            if golden is not None:  # a mask's fill differs by dtype
                error[(x <= -extreme_limit(target.dtype.name)) & (y <= -extreme_limit(golden.dtype.name))] = 0
            places = block * _BLOCK + np.flatnonzero(error)
            error, (row, column) = error[error > 0], np.divmod(places, columns)
            tile = row * len(tiles) // rows * tiles.shape[1] + column * tiles.shape[1] // columns
            np.maximum.at(tiles.reshape(-1), tile, error)
            for dimension, profile in profiles.items():
                index = places // math.prod(shape[dimension + 1 :]) % shape[dimension]
                profile[0] += np.bincount(index[np.isinf(error)], minlength=shape[dimension])
                profile[1] += np.bincount(index, np.minimum(error, 1e100) ** 2, shape[dimension])
    found = (_concentration(d, infinite if infinite.any() else squares) for d, (infinite, squares) in profiles.items())
    return ErrorMap(shape, tiles, list(filter(None, found)))


def histograms(first: Array, second: Array | None) -> Histograms:
    tensors = [_as_real(first), np.zeros(0) if second is None else _as_real(second)]
    spans = [(block.min(), block.max()) for tensor in tensors for block in _ordinary(tensor) if block.size]
    low, high = (np.min(spans), np.max(spans)) if spans else (0.0, 0.0)
    spare = max(abs(low), 1.0) / 2 if high - low <= 1e-12 * abs(low) else 0.0
    edges = np.linspace(low - spare, high + spare, _BINS + 1)
    empty = np.zeros(_BINS, np.int64)
    ours, theirs = (sum((np.histogram(block, edges)[0] for block in _ordinary(t)), empty) for t in tensors)
    left_out = tensors[0].size - int(ours.sum()), tensors[1].size - int(theirs.sum())
    return Histograms(edges, (ours, theirs), left_out)


def _concentration(dimension: int, weights: Array) -> Concentration | None:
    """The shortest range that holds most of the weight, if it is no more than a quarter of the dimension (or one)."""
    totals = np.append([0.0], np.cumsum(weights))
    if not totals[-1]:
        return None
    ends = totals.searchsorted(totals + _MOST * totals[-1])
    lengths = np.where(ends < len(totals), ends - np.arange(len(totals)), len(totals))
    first = int(lengths.argmin())
    if lengths[first] > max(len(weights) // 4, 1):
        return None
    last = int(ends[first]) - 1
    # The ends of a faulty range are not to be cut off merely because the rest holds enough.
    notable = weights[first : last + 1].mean() / 20
    while first > 0 and weights[first - 1] > notable:
        first -= 1
    while last + 1 < len(weights) and weights[last + 1] > notable:
        last += 1
    if last - first + 1 > len(weights) / 2:
        return None
    return Concentration(dimension, first, last, float((totals[last + 1] - totals[first]) / totals[-1]))


def _error(x: Array, y: Array) -> Array:
    error: Array = np.abs(x - y)
    if not np.isfinite(error).all():
        error[np.isnan(error)] = np.inf
        error[(x == y) | (np.isnan(x) & np.isnan(y))] = 0
    return error


def _ordinary(tensor: Array) -> Iterator[Array]:
    return (block[np.abs(block) < extreme_limit(tensor.dtype.name)] for block in _blocks(tensor))


def _paired_blocks(first: Array, second: Array) -> Iterator[tuple[Array, Array]]:
    if (first.dtype.kind == "c") != (second.dtype.kind == "c"):
        first, second = first.astype(np.complex128), second.astype(np.complex128)
    return zip(_blocks(first), _blocks(second), strict=True)


def _blocks(tensor: Array) -> Iterator[Array]:
    flat = _as_real(tensor).reshape(-1)
    return (flat[start : start + _BLOCK].astype(np.float64) for start in range(0, len(flat), _BLOCK))


def _as_real(tensor: Array) -> Array:
    """Real and imaginary parts alternate along the last dimension."""
    return np.ascontiguousarray(tensor).view(tensor.real.dtype) if tensor.dtype.kind == "c" else tensor
