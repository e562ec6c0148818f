"""Which elements of a whole tensor a rank holds."""

import math
from collections.abc import Iterator, Sequence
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

    def indices(self, whole: int) -> Array:
        starts, counts = self._spans(whole)
        found: Array = np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
        return found

    def length(self, whole: int) -> int:
        return int(self._spans(whole)[1].sum())

    def _spans(self, whole: int) -> tuple[Array, Array]:
        """Where this part begins in each block, and how long it is."""
        if self.sizes:
            return np.array([sum(self.sizes[: self.part])]), np.array([self.sizes[self.part]])
        if isinstance(self.blocks, int):
            blocks = np.diff(np.minimum(np.arange(self.blocks + 1) * -(-whole // self.blocks), whole))
        else:
            blocks = np.array(self.blocks)
        step = -(-blocks // self.parts)
        begin, end = (np.minimum(step * part, blocks) for part in (self.part, self.part + 1))
        return blocks.cumsum() - blocks + begin, end - begin


Cuts = tuple[Cut, ...]  # applied in order


def take(values: Array, cuts: Cuts) -> Array:
    for cut in cuts:
        values = values.take(cut.indices(values.shape[cut.dim]), cut.dim)
    return values


def shape_after(shape: Sequence[int], cuts: Cuts) -> tuple[int, ...]:
    left = list(shape)
    for cut in cuts:
        left[cut.dim] = cut.length(left[cut.dim])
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


def possible_splits(dim: int, length: int, held: dict[int, int], ranks: int, fused: list[Blocks]) -> Iterator[Split]:
    """The ways in which ranks may have come to hold so much of a dimension each, the most usual first.

    `fused` are layouts of blocks that are known to occur in this model.
    """
    patterns = [blocks for blocks in fused if isinstance(blocks, tuple) and sum(blocks) == length]
    grids = [(parts, stride) for parts in divisors(ranks)[1:] for stride in divisors(ranks // parts)]
    most, is_uneven = max(*held.values(), 1), len(set(held.values())) > 1
    if not is_uneven and len(held) == ranks:
        grids = [(parts, stride) for parts, stride in grids if parts * most == length]
    # As many blocks as a rank has elements is every n-th element, which is how a DistributedSampler deals.
    candidates: list[Blocks] = [1, *patterns, most, *divisors(most)]
    for blocks in dict.fromkeys(candidates):
        for parts, stride in grids:
            split = Split(dim, parts, stride, blocks)
            if blocks == 1 and is_uneven and len(held) == ranks:
                split = split._replace(sizes=tuple(held[part * stride] for part in range(parts)))
            is_whole = sum(split.sizes or [length]) == length
            if is_whole and all(split.cut(rank).length(length) == size for rank, size in held.items()):
                yield split


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
