"""The tokens that have no partner, and whether the runs can agree without them.

They can without padding, without the last token of a sequence, which a server samples and never reads, and without
whole sequences that only one run has, provided that all of the other run's were found.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from probe.analysis.compare.tokens.alignment import TokenAlignment
from probe.analysis.compare.tokens.sequences import Tokens
from probe.errors import counted
from probe.records import Array
from probe.store.schema import NONE

_LEAST_PADDING = 2  # equal ids after a last token


class Stretch(NamedTuple):
    """Tokens in a row that have no partner."""

    kind: Literal["sequence", "beginning", "middle", "end", "last token"]  # a sequence may share its prompt
    tokens: Array
    chain: Array  # all of its sequence
    beside: int  # the pair of tokens before it, or else after it, or NONE


class Parting(NamedTuple):
    """Two sequences that are mostly alike, and the first token of each at which their ids differ."""

    target: int
    golden: int
    position: int


class Leftovers:
    """Those of both runs."""

    def __init__(self, aligned: TokenAlignment) -> None:
        self._aligned = aligned
        target, golden, pairs = aligned.target, aligned.golden, aligned.pairs
        self.stretches = {
            "target": list(_stretches(target, pairs.target, golden, pairs.golden)),
            "golden": list(_stretches(golden, pairs.golden, target, pairs.target)),
        }

    def count(self, run: str) -> int:
        return sum(len(stretch.tokens) for stretch in self.stretches[run])

    @property
    def are_only_last_tokens(self) -> bool:
        return all(stretch.kind == "last token" for stretches in self.stretches.values() for stretch in stretches)

    def notes(self) -> Iterator[str]:
        for run in self.stretches:
            if lone := self._of_kind(run, "sequence"):
                tokens = counted(sum(len(stretch.tokens) for stretch in lone), "token")
                yield f"not compared: {counted(len(lone), 'sequence')} of {tokens} that only the {run} has"

    def doubts(self) -> Iterator[str]:
        if (parting := self.parting()) is not None:
            ours, theirs = self._aligned.target.ids[parting.target], self._aligned.golden.ids[parting.golden]
            yield f"a sequence has the id {ours} at position {parting.position}, and in the golden {theirs}"
        if self._of_kind("target", "sequence") and self._of_kind("golden", "sequence"):
            counts = f"{self.count('target'):,} of the target and {self.count('golden'):,} of the golden"
            yield f"each run has tokens that the other lacks ({counts})"
        for run in self.stretches:
            for stretch in self._of_kind(run, "beginning", "middle", "end")[:1]:
                sequence, position = self._aligned.sequence[stretch.beside], self._aligned.position[stretch.beside]
                where = f"{'before' if stretch.kind == 'beginning' else 'after'} position {position}"
                yield f"only the {run} has {counted(len(stretch.tokens), 'token')} {where} of sequence {sequence}"

    def parting(self) -> Parting | None:
        ids = self._aligned.target.ids, self._aligned.golden.ids
        candidates = [self._of_kind(run, "sequence", "middle")[:64] for run in ("target", "golden")]
        for ours in candidates[0]:
            for theirs in candidates[1]:
                a, b = ids[0][ours.chain], ids[1][theirs.chain]
                length = min(len(a), len(b))
                alike = [
                    int(np.append(x[:length] == y[:length], False).argmin()) for x, y in ((a, b), (a[::-1], b[::-1]))
                ]
                is_continued = ours.beside != NONE and ours.beside == theirs.beside and alike[0] > 2
                if alike[0] < length and (2 * sum(alike) >= length or is_continued):
                    return Parting(int(ours.chain[alike[0]]), int(theirs.chain[alike[0]]), alike[0])
        return None

    def _of_kind(self, run: str, *kinds: str) -> list[Stretch]:
        return [stretch for stretch in self.stretches[run] if stretch.kind in kinds]


def _stretches(run: Tokens, ours: Array, other: Tokens, theirs: Array) -> Iterator[Stretch]:
    pair_of = np.full(len(run) + 1, NONE)
    pair_of[ours] = np.arange(len(ours))
    is_content = ~other.may_be_padding
    other_goes_on = np.isin(theirs, other.previous[is_content & ~other.is_masked])
    for chain in run.chains():
        chain = chain[~run.may_be_padding[chain] | (pair_of[chain] != NONE)]
        edges = np.flatnonzero(np.diff(pair_of[chain] == NONE, prepend=False, append=False))
        for start, stop in edges.reshape(-1, 2).tolist():
            tokens, ids = chain[start:stop], run.ids[chain[start:stop]]
            before = int(pair_of[chain[start - 1]]) if start else NONE
            is_one_id = (ids == ids[0]).all()
            if not start and is_one_id and len(ids) > 1:
                continue  # padding, or a warm-up
            if stop < len(chain):
                yield Stretch(
                    "middle" if start else "beginning", tokens, chain, before if start else pair_of[chain[stop]]
                )
            elif not start:
                yield Stretch("sequence", tokens, chain, NONE)
            elif other_goes_on[before]:
                yield Stretch("sequence", tokens, chain, before)
            elif is_one_id or (len(ids) > _LEAST_PADDING and (ids[1:] == ids[1]).all()):
                yield Stretch("last token", tokens[:1], chain, before)
            else:
                yield Stretch("end", tokens, chain, before)
