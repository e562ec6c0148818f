"""Which elements of a whole tensor a rank holds."""

from collections.abc import Sequence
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
        return np.asarray(np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum()))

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


class GoldenPart(NamedTuple):
    """The part of a whole tensor that one rank's shard is compared with."""

    cuts: Cuts
    factor: float  # the shard times this is on the scale of the whole

    def of(self, whole: Array) -> Array:
        values = take(whole, self.cuts)
        return values if self.factor == 1 else values.astype(np.result_type(values, float)) / self.factor


def shape_after(shape: Sequence[int], cuts: Cuts) -> tuple[int, ...]:
    left = list(shape)
    for cut in cuts:
        left[cut.dim] = cut.length(left[cut.dim])
    return tuple(left)
