"""Which elements of a whole tensor a rank holds."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from probe.records import Array

Blocks = int | tuple[int, ...]  # a number of equal blocks, or their sizes


class Cut(NamedTuple):
    """One part of a dimension. Where the dimension is made of blocks, as a fused QKV is, that part of each block."""

    dim: int
    parts: int
    part: int
    blocks: Blocks = 1
    sizes: tuple[int, ...] = ()  # of all the parts, where they are not those of `torch.chunk`

    def indices(self, length: int) -> Array:
        sizes = _chunk_sizes(length, self.blocks) if isinstance(self.blocks, int) else self.blocks
        spans = []
        for start, size in zip(itertools.accumulate([0, *sizes]), sizes, strict=False):
            parts = self.sizes or _chunk_sizes(size, self.parts)
            spans.append(start + sum(parts[: self.part]) + np.arange(parts[self.part]))
        return np.concatenate(spans)


Cuts = tuple[Cut, ...]  # applied in order


def take(values: Array, cuts: Cuts) -> Array:
    for cut in cuts:
        values = values.take(cut.indices(values.shape[cut.dim]), cut.dim)
    return values


def shape_after(shape: Sequence[int], cuts: Cuts) -> tuple[int, ...]:
    left = list(shape)
    for cut in cuts:
        left[cut.dim] = len(cut.indices(left[cut.dim]))
    return tuple(left)


class Split(NamedTuple):
    """How one dimension is dealt to the ranks."""

    dim: int
    parts: int
    stride: int = 1  # how many neighbouring ranks hold the same part
    blocks: Blocks = 1
    sizes: tuple[int, ...] = ()

    def cut(self, rank: int) -> Cut:
        return Cut(self.dim, self.parts, rank // self.stride % self.parts, self.blocks, self.sizes)


def possible_splits(
    dim: int, length: int, held: dict[int, int], ranks: int, fused: Iterable[Blocks]
) -> Iterator[Split]:
    """The ways in which ranks may have come to hold so much of a dimension each, the most usual first.

    `fused` are layouts of blocks that are known to occur in this model.
    """
    patterns = [blocks for blocks in fused if isinstance(blocks, tuple) and sum(blocks) == length]
    grids = [(parts, stride) for parts in divisors(ranks)[1:] for stride in divisors(ranks // parts)]
    even = length // max(*held.values(), 1)
    # As many blocks as a rank has elements is every n-th element, which is how a DistributedSampler deals.
    for blocks in dict.fromkeys([1, *patterns, length // even if even else 1, *divisors(max(held.values()))]):
        for parts, stride in grids:
            if len(set(held.values())) == 1 and parts * max(held.values()) != length and len(held) == ranks:
                continue
            split = Split(dim, parts, stride, blocks)
            if blocks == 1 and len(held) == ranks and len(set(held.values())) > 1:
                split = split._replace(sizes=tuple(held[part * stride] for part in range(parts)))
            if sum(split.sizes or [length]) == length and _deals(split, length, held):
                yield split


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _deals(split: Split, length: int, held: dict[int, int]) -> bool:
    return bool(split.blocks) and all(len(split.cut(rank).indices(length)) == size for rank, size in held.items())


def _chunk_sizes(length: int, parts: int) -> list[int]:
    step = -(-length // parts)
    return [max(min(step, length - part * step), 0) for part in range(parts)]
