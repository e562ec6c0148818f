"""Follows the errors of one step from rank to rank.

Each rank has been judged by itself, taking what it received as given. Here each collective is judged by the inputs of
all its ranks. Then every error is followed through the collectives after it, to find where it reaches other ranks.
Whatever a rank does from there on is downstream of a fault.
"""

import collections
import dataclasses
import heapq
import math
from collections.abc import Iterator, Mapping
from typing import Any

from probe.analysis.file_comparison import Judgement
from probe.analysis.leads import Accusation, Tidings
from probe.analysis.ranks.passages import Passage, accusations, unheard_senders
from probe.analysis.tolerances import MARGIN, MARGIN_AFTER_FAULT


class Contagion:
    def __init__(self, judgements: Mapping[int, Judgement], *, bitwise: bool, after_fault: bool) -> None:
        self._judgements = judgements
        self._calls: dict[Any, list[Passage]] = collections.defaultdict(list)
        for judgement in judgements.values():
            for passage in judgement.passages:
                self._calls[passage.exchange.key].append(passage)
        self.reached: dict[int, int] = {}  # for each rank that an error arrives at, the record
        self._reached_from: dict[int, int] = {}
        self._spoiled: set[Any] = set()  # the calls that were given an error
        accused = list(self._accuse(bitwise))
        self._onsets = {
            rank: min(at for at, _ in found.suspects) for rank, found in judgements.items() if found.suspects
        }
        accused = [entry for entry in accused if not after_fault or entry[2].excess > MARGIN_AFTER_FAULT]
        for _, rank, accusation in accused:
            self._onsets[rank] = min(self._onsets.get(rank, accusation.record + 1), accusation.record + 1)
        for key, rank, accusation in accused:
            wrong = set(accusation.ranks[1:])
            for part in self._calls[key]:
                if part.exchange.rank in wrong:
                    self._reach(part.exchange.rank, part.used_at, rank)
        self._spread()
        self._accusations: dict[int, list[Accusation]] = collections.defaultdict(list)
        for key, rank, accusation in accused:
            if key not in self._spoiled or (accusation.excess > MARGIN_AFTER_FAULT and not accusation.unheard):
                self._accusations[rank].append(accusation)

    def tidings(self, rank: int) -> Tidings:
        return Tidings(self.reached.get(rank), tuple(self._accusations.get(rank, ())))

    def origin(self, rank: int) -> int:
        """The rank on which the first error that this one shows began."""
        seen = set()
        while rank not in seen and rank in self.reached and self.reached[rank] <= self._onsets.get(rank, math.inf):
            seen.add(rank)
            rank = self._reached_from[rank]
        return rank

    def source(self, rank: int) -> int:
        """The rank on which the first error that this one received began."""
        return self.origin(self._reached_from[rank])

    def _accuse(self, bitwise: bool) -> Iterator[tuple[Any, int, Accusation]]:
        """One of the ranks with a wrong result speaks for all."""
        for key, parts in self._calls.items():
            found = accusations(parts)
            if bitwise:
                found = {
                    rank: dataclasses.replace(one, excess=math.inf)
                    for rank, one in found.items()
                    if not one.input_error
                }
            if ranks := tuple(sorted(rank for rank, one in found.items() if one.excess > MARGIN)):
                yield key, ranks[0], dataclasses.replace(found[ranks[0]], ranks=ranks, unheard=unheard_senders(parts))

    def _spread(self) -> None:
        waiting = {rank: [p for p in found.passages if p.sent] for rank, found in self._judgements.items()}
        starts = [*self._onsets.items(), *self.reached.items()]
        todo = sorted((self._judgements[rank].time(record), rank, record) for rank, record in starts)
        while todo:
            _, rank, start = heapq.heappop(todo)
            while waiting[rank] and waiting[rank][-1].exchange.record >= start:
                passage = waiting[rank].pop()
                if passage.sent and passage.sent.error != 0 and passage.exchange.key not in self._spoiled:
                    self._spoiled.add(passage.exchange.key)
                    for part in self._calls[passage.exchange.key]:
                        other = part.exchange.rank
                        if part.received and part.received.error != 0 and self._reach(other, part.used_at, rank):
                            heapq.heappush(todo, (self._judgements[other].time(part.used_at), other, part.used_at))
        # Without records of collectives, or where ranks are measured together, only time tells what came first.
        if self._onsets and any(found.is_entangled for found in self._judgements.values()):
            time, first = min((self._judgements[rank].time(at), rank) for rank, at in self._onsets.items())
            for rank, found in self._judgements.items():
                self._reach(rank, found.record_after(time), first)

    def _reach(self, rank: int, record: int, sender: int) -> bool:
        is_earlier = record < self.reached.get(rank, math.inf)
        precedes_its_cause = self.origin(sender) == rank and record < self._onsets.get(rank, 0)
        if is_earlier and not precedes_its_cause:
            self.reached[rank], self._reached_from[rank] = record, sender
        return is_earlier and not precedes_its_cause
