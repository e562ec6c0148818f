"""Which step and rank of the golden goes with which of the target."""

import math
from typing import NamedTuple

from probe.analysis import estimates
from probe.store.dump import Dump
from probe.store.reader import StepReader

_FINGERPRINT_ROWS = 8  # how many of a step's first tensors tell which step it is


class FilePairs(NamedTuple):
    """Which step and rank of the golden goes with which of the target."""

    files: list[tuple[StepReader, StepReader]]
    target_only: list[StepReader]
    golden_only: list[StepReader]


def is_sharded(job: Dump, whole: Dump) -> bool:
    """Whether one run had several ranks and the other was a single process."""
    has_sketches = all(file.header.tool.always_sketches for dump in (job, whole) for file in dump.files())
    return has_sketches and job.world_size > 1 and whole.world_size == len(whole.ranks) == 1


def pair_files(target: Dump, golden: Dump, *, one_for_all: bool = False) -> FilePairs:
    """With `one_for_all`, the golden's only rank goes with every rank of the target."""
    ranks = {rank: rank for rank in target.ranks}
    if one_for_all or len(target.ranks) == len(golden.ranks) == 1:
        ranks = dict.fromkeys(ranks, golden.ranks[0])
    steps = _pair_steps(target, golden)
    pairing = FilePairs([], [], [])
    for reader in target.files():
        if (partner := golden.file(steps.get(reader.step, -1), ranks[reader.rank])) is None:
            pairing.target_only.append(reader)
        else:
            pairing.files.append((reader, partner))
    paired = {id(partner) for _, partner in pairing.files}
    pairing.golden_only.extend(reader for reader in golden.files() if id(reader) not in paired)
    return pairing


def _pair_steps(target: Dump, golden: Dump) -> dict[int, int]:
    """By number, unless the numbers differ and the steps begin more alike when taken in order."""
    in_order, shared = dict(zip(target.steps, golden.steps, strict=False)), sorted({*target.steps} & {*golden.steps})
    if not shared:
        return in_order
    by_number = {step: step for step in shared}
    if target.steps[0] == golden.steps[0]:
        return by_number
    shifted = _step_distance(target.files(target.steps[0])[0], golden.files(golden.steps[0])[0])
    unshifted = _step_distance(target.files(shared[0])[0], golden.files(shared[0])[0])
    return in_order if shifted < unshifted / 10 else by_number


def _step_distance(ours: StepReader, theirs: StepReader) -> float:
    """The distance between the first tensors that two steps read, which are their data and weights."""
    a, b = (reader.table("summaries")[:_FINGERPRINT_ROWS] for reader in (ours, theirs))
    if len(a) != len(b):
        return math.inf
    return sum(map(estimates.sketch_distance, a, b))
