"""What is known in advance about how a tensor is spread: from a DTensor itself, or from the user's mapping."""

import ast
import fnmatch
import functools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from probe import op_facts
from probe.analysis.mapping import MappingSource
from probe.analysis.shards.cuts import Blocks, Cut, Cuts
from probe.config_file import read_mapping
from probe.errors import ProbeError

_USAGE = "Write shard(DIM), shard(DIM, blocks=3), shard(DIM, blocks=[64, 16, 16]), partial, partial(avg) or replicate."


class Placement(NamedTuple):
    kind: Literal["shard", "replicate", "sum", "avg"]
    dim: int = 0
    blocks: Blocks = 1


class Location(NamedTuple):
    """Of a DTensor's local part."""

    cuts: Cuts
    is_partial: bool
    weight: float  # turns the sum over all ranks of the mesh that hold these elements into their value


def locate(sharding: Mapping[str, Any]) -> Location | None:
    """None for placements whose parts are not simply cut or added, such as a partial maximum or a masked sum."""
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


class Declarations:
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
