"""What is known in advance about how a tensor is spread: from a DTensor itself, or from the user's mapping."""

import ast
import fnmatch
import functools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from probe import op_facts
from probe.analysis.compare.renames import MappingSource
from probe.analysis.shard_cuts import Blocks, Cut, Cuts
from probe.config.files import read_mapping
from probe.errors import ProbeError

_USAGE = "Write shard(DIM), shard(DIM, blocks=3), shard(DIM, blocks=[64, 16, 16]), partial, partial(avg) or replicate."


class Placement(NamedTuple):
    """How a tensor lies along one axis of a mesh of ranks."""

    kind: Literal["shard", "replicate", "sum", "avg"]
    dim: int = 0
    blocks: Blocks = 1


class Location(NamedTuple):
    """Where a DTensor's local part lies in the whole."""

    cuts: Cuts
    is_partial: bool
    weight: float  # turns the sum over all ranks of the mesh that hold these elements into their value


def locate(sharding: Mapping[str, Any]) -> Location | None:
    """This rank's location. None if the parts are not simply cut or added, as with a partial maximum."""
    placements = [_parse(text) for text in sharding["placements"]]
    cuts, is_partial, weight = [], False, 1.0
    if len(sharding["coordinate"]) != len(placements):  # this rank is not in the mesh
        return None
    for placement, size, index in zip(placements, sharding["mesh_shape"], sharding["coordinate"], strict=True):
        if placement is None:
            return None
        if placement.kind == "shard":
            cuts.append(Cut(placement.dim, size, index, placement.blocks))
        is_partial |= placement.kind in ("sum", "avg") and size > 1
        weight /= size if placement.kind in ("avg", "replicate") else 1
    return Location(tuple(cuts), is_partial, weight)


class ShardMapping:
    """A shard mapping: patterns of tensor names, each with its placement. The first that matches holds."""

    def __init__(self, source: MappingSource = None) -> None:
        entries = source or {} if source is None or isinstance(source, Mapping) else read_mapping(Path(source))
        self.placements: dict[str, Placement] = {}
        for pattern, text in entries.items():
            if (placement := _parse(str(text))) is None:
                raise ProbeError(f"The shard mapping gives {pattern} the placement {text!r}. {_USAGE}")
            self.placements[op_facts.respell_operators(str(pattern))] = placement

    def pattern_for(self, names: Iterable[str]) -> str | None:
        spellings = list(names)
        return next((p for p in self.placements if any(fnmatch.fnmatchcase(name, p) for name in spellings)), None)


@functools.cache
def _parse(text: str) -> Placement | None:
    """Reads torch's own spelling too, as in `Shard(dim=0)` and `_StridedShard(dim=0, sf=2)`."""
    text = text.strip().lower()
    if re.fullmatch(r"replicate(\(\))?", text):
        return Placement("replicate")
    if match := re.fullmatch(r"partial(?:\((?:reduce_op=)?'?(sum|avg|mean)?'?\))?", text):
        return Placement("avg" if match[1] in ("avg", "mean") else "sum")
    pattern = r"(?:_strided)?shard\((?:dim=)?(-?\d+)(?:, *(?:blocks|sf)=([1-9]\d*|\[[1-9]\d*(?:, *[1-9]\d*)*\]))?\)"
    if match := re.fullmatch(pattern, text):
        blocks = ast.literal_eval(match[2] or "1")
        return Placement("shard", int(match[1]), blocks if isinstance(blocks, int) else tuple(blocks))
    return None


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
