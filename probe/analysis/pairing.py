"""Which step and rank of the golden goes with which of the target."""

import math
from typing import NamedTuple

from probe.analysis import sketches
from probe.store.dump import Dump
from probe.store.reader import StepReader

_FINGERPRINT_ROWS = 8


class Pairing(NamedTuple):
    files: list[tuple[StepReader, StepReader]]
    target_only: list[StepReader]
    golden_only: list[StepReader]


def world_size(dump: Dump) -> int:
    return max(int(reader.header.get("world_size", 1)) for reader in dump._readers.values())


def is_sharded(job: Dump, whole: Dump) -> bool:
    """Whether one run had several ranks and the other was a single process."""
    has_sketches = not any(reader.header.get("tool") for dump in (job, whole) for reader in dump._readers.values())
    return has_sketches and world_size(job) > 1 and world_size(whole) == len(whole.ranks) == 1


def pair_files(target: Dump, golden: Dump, *, one_for_all: bool = False) -> Pairing:
    ranks = {rank: rank for rank in target.ranks}
    if one_for_all or len(target.ranks) == len(golden.ranks) == 1:
        ranks = dict.fromkeys(ranks, golden.ranks[0])
    steps = _pair_steps(target, golden)
    pairing = Pairing([], [], [])
    for (step, rank), reader in target._readers.items():
        if (partner := golden._readers.get((steps.get(step, -1), ranks[rank]))) is None:
            pairing.target_only.append(reader)
        else:
            pairing.files.append((reader, partner))
    paired = {id(partner) for _, partner in pairing.files}
    pairing.golden_only.extend(reader for reader in golden._readers.values() if id(reader) not in paired)
    return pairing


def _pair_steps(target: Dump, golden: Dump) -> dict[int, int]:
    """By number, unless the numbers differ and the steps begin more alike when taken in order."""
    in_order, shared = dict(zip(target.steps, golden.steps, strict=False)), sorted({*target.steps} & {*golden.steps})
    if not shared:
        return in_order
    by_number = {step: step for step in shared}
    if target.steps[0] == golden.steps[0]:
        return by_number
    shifted = _distance(_first(target, target.steps[0]), _first(golden, golden.steps[0]))
    return in_order if shifted < _distance(_first(target, shared[0]), _first(golden, shared[0])) / 10 else by_number


def _first(dump: Dump, step: int) -> StepReader:
    return next(reader for (number, _), reader in dump._readers.items() if number == step)


def _distance(ours: StepReader, theirs: StepReader) -> float:
    """Between the first tensors that two steps read, which are their data and weights."""
    a, b = (reader.table("summaries")[:_FINGERPRINT_ROWS] for reader in (ours, theirs))
    if len(a) != len(b):
        return math.inf
    return sum(map(sketches.distance, a, b))
