"""Follows the errors of one step from rank to rank.

Each rank has been judged by itself, taking what it received as given. Here each collective is judged by the inputs of
all its ranks. Then every error is followed through the collectives after it, to find where it reaches other ranks.
Whatever a rank does from there on is downstream of a fault.
"""

import collections
import dataclasses
import heapq
import math
from collections.abc import Hashable, Mapping

from probe.analysis.compare.collectives import CollectiveErrors, accusations, out_of_step, unheard_senders
from probe.analysis.compare.state import Tidings, WrongResult
from probe.analysis.compare.step import Judgement
from probe.analysis.tolerances import MARGIN, MARGIN_AFTER_FAULT


class Contagion:
    def __init__(self, judgements: Mapping[int, Judgement], *, bitwise: bool, after_fault: bool) -> None:
        self._judgements = judgements
        self._calls: dict[Hashable, list[CollectiveErrors]] = collections.defaultdict(list)
        for judgement in judgements.values():
            for errors in judgement.collective_errors:
                self._calls[errors.collective.key].append(errors)
        self.reached: dict[int, int] = {}  # for each rank that an error arrives at, the record
        self._reached_from: dict[int, int] = {}
        self._spoiled: set[Hashable] = set()  # the calls that were given an error
        # For each rank with an error of its own making, the first record that has it.
        self._onsets = {rank: min(at for at, _ in one.suspects) for rank, one in judgements.items() if one.suspects}

        accused = {key: one for key, parts in self._calls.items() if (one := _accuse(parts, bitwise))}
        accused = {key: one for key, one in accused.items() if not after_fault or _is_grave(one)}
        for key, wrong in accused.items():
            self._begin_at(key, wrong)
        self._spread_by_collectives()
        self.followed = dict(self.reached)  # where it is seen to arrive, and not only taken to
        if self._onsets and any(judgement.is_entangled for judgement in judgements.values()):
            self._spread_by_time()
        self._accusations: dict[int, list[WrongResult]] = collections.defaultdict(list)
        for key, wrong in accused.items():
            if key not in self._spoiled or _is_grave(wrong):
                self._accusations[wrong.ranks[0]].append(wrong)

    def tidings(self, rank: int) -> Tidings:
        return Tidings(self.reached.get(rank), tuple(self._accusations.get(rank, ())))

    def source(self, rank: int) -> int:
        """The rank on which the first error that this one received began."""
        return self._origin(self._reached_from[rank])

    def _origin(self, rank: int) -> int:
        """The rank on which the first error that this one shows began."""
        seen = set()
        while rank not in seen and rank in self.reached and self.reached[rank] <= self._onsets.get(rank, math.inf):
            seen.add(rank)
            rank = self._reached_from[rank]
        return rank

    def _begin_at(self, key: Hashable, wrong: WrongResult) -> None:
        first, others, after = wrong.ranks[0], set(wrong.ranks[1:]), wrong.record + 1
        self._onsets[first] = min(self._onsets.get(first, after), after)
        for part in self._calls[key]:
            if part.collective.rank in others:
                self._reach(part.collective.rank, part.used_at, first)

    def _spread_by_collectives(self) -> None:
        """Each call is spoiled at most once, so this takes time in proportion to their number."""
        unsent = {
            rank: [p for p in one.collective_errors if p.sent and p.sent.error]
            for rank, one in self._judgements.items()
        }
        starts = [*self._onsets.items(), *self.reached.items()]
        todo = sorted((self._judgements[rank].time(record), rank, record) for rank, record in starts)
        while todo:
            _, rank, start = heapq.heappop(todo)
            while unsent[rank] and unsent[rank][-1].collective.record >= start:
                if (key := unsent[rank].pop().collective.key) in self._spoiled:
                    continue
                self._spoiled.add(key)
                for part in self._calls[key]:
                    other = part.collective.rank
                    if part.received and part.received.error and self._reach(other, part.used_at, rank):
                        heapq.heappush(todo, (self._judgements[other].time(part.used_at), other, part.used_at))

    def _spread_by_time(self) -> None:
        """Without records of collectives, or where ranks are measured together, only time tells what came first."""
        time, first = min((self._judgements[rank].time(at), rank) for rank, at in self._onsets.items())
        for rank, judgement in self._judgements.items():
            if rank != first or judgement.clock is not None:
                self._reach(rank, judgement.record_after(time), first)

    def _reach(self, rank: int, record: int, sender: int) -> bool:
        precedes_its_cause = self._origin(sender) == rank and record <= self._onsets.get(rank, -1)
        if precedes_its_cause or record >= self.reached.get(rank, math.inf):
            return False
        self.reached[rank], self._reached_from[rank] = record, sender
        return True


def _accuse(parts: list[CollectiveErrors], bitwise: bool) -> WrongResult | None:
    """The first of the ranks with a wrong result speaks for all."""
    found = accusations(parts)
    ranks = sorted(rank for rank, one in found.items() if (not one.input_error if bitwise else one.excess > MARGIN))
    if not ranks:
        return None
    ahead = out_of_step(parts)
    ranks.sort(key=lambda rank: rank not in ahead)
    first = dataclasses.replace(found[ranks[0]], ranks=tuple(ranks), ahead=ahead.get(ranks[0], 0))
    return dataclasses.replace(first, excess=math.inf if bitwise else first.excess, unheard=unheard_senders(parts))


def _is_grave(wrong: WrongResult) -> bool:
    """Enough to be a second cause."""
    return wrong.excess > MARGIN_AFTER_FAULT and not wrong.unheard
