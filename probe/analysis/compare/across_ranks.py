"""Follows the errors of one step from rank to rank.

Each rank has been judged by itself, taking what it received as given. Here each collective is judged by the inputs of
all its ranks. Then every error is followed through the collectives after it, to find where it reaches other ranks.
Whatever a rank does from there on is downstream of a fault.
"""

import collections
import heapq
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace

from probe.analysis.compare.collectives import CollectiveErrors, wrong_result
from probe.analysis.compare.file_result import FileResult
from probe.analysis.compare.state import FromOtherRanks, History, WrongResult
from probe.analysis.result import Suspect
from probe.analysis.tolerances import MARGIN_AFTER_FAULT


def reached_by_flips(results: Mapping[int, FileResult]) -> Iterator[int]:
    """The ranks whose suspects may only follow from a flip on another rank, as when tokens are routed to experts."""
    if not any(result.flips for result in results.values()):
        return
    for rank, result in results.items():
        jumps = (c.used_at for c in result.collective_errors if c.received and c.received.is_discontinuous)
        first_jump = min(jumps, default=result.length)
        if not result.flips and result.suspects and min(at for at, _ in result.suspects) >= first_jump:
            yield rank


def next_histories(results: Mapping[int, FileResult], *, after_fault: bool) -> dict[int, History]:
    """By the next step, the weights of a job have carried to every rank whatever happened on one."""
    histories = {rank: result.history for rank, result in results.items()}
    if not next(iter(results.values())).file.header.is_multi_rank:
        return histories
    noise = max(history.noise for history in histories.values())
    flips = max((history.flips for history in histories.values()), key=lambda one: (one.is_everywhere, one.size))
    diverged = after_fault or any(history.has_diverged for history in histories.values())
    return {
        rank: replace(h, noise=noise, flips=replace(flips, digests=h.flips.digests), has_diverged=diverged)
        for rank, h in histories.items()
    }


class ErrorPaths:
    """The collectives of one step that give a wrong result, and the record at which an error reaches each rank."""

    def __init__(self, results: Mapping[int, FileResult], *, bitwise: bool, after_fault: bool) -> None:
        self._results = results
        self._calls: dict[Hashable, list[CollectiveErrors]] = collections.defaultdict(list)
        for result in results.values():
            for errors in result.collective_errors:
                self._calls[errors.collective.key].append(errors)
        self.reached: dict[int, int] = {}  # for each rank that an error arrives at, the record
        self._reached_from: dict[int, int] = {}
        self._spoiled: set[Hashable] = set()  # the calls that were given an error
        # For each rank with an error of its own making, the first record that has it.
        self._onsets = {rank: min(at for at, _ in one.suspects) for rank, one in results.items() if one.suspects}

        wrong_calls = {key: one for key, parts in self._calls.items() if (one := wrong_result(parts, bitwise=bitwise))}
        wrong_calls = {key: one for key, one in wrong_calls.items() if not after_fault or _is_grave(one)}
        for key, wrong in wrong_calls.items():
            self._begin_at(key, wrong)
        self._spread_by_collectives()
        self._followed = dict(self.reached)  # where collectives show it to arrive, and not just the time
        if self._onsets and any(result.has_unseen_links for result in results.values()):
            self._spread_by_time()
        self._wrong_results: dict[int, list[WrongResult]] = collections.defaultdict(list)
        for key, wrong in wrong_calls.items():
            if key not in self._spoiled or _is_grave(wrong):
                self._wrong_results[wrong.ranks[0]].append(wrong)

    def news(self) -> dict[int, FromOtherRanks]:
        """What to tell the ranks whose findings it may change. In a healthy job there are none."""
        found = {}
        for rank, result in self._results.items():
            reached, wrong_results = self.reached.get(rank), tuple(self._wrong_results.get(rank, ()))
            is_new = reached is not None and not result.had_diverged
            if wrong_results or (is_new and any(at >= self.reached[rank] for at, _ in result.suspects)):
                found[rank] = FromOtherRanks(reached, wrong_results)
        return found

    def suspects_in_order(self, results: Mapping[int, FileResult]) -> Iterator[Suspect]:
        """The suspects of all ranks by time, beginning with those that no error from another rank came before.

        What an error spoils on other ranks is counted for the first suspect of the rank where it began.
        """
        spoils: collections.Counter[int] = collections.Counter()
        for rank, record in self._followed.items():
            spoils[self._source(rank)] += results[rank].count_unblamed(record)
        timed = [
            ((at >= self.reached.get(rank, result.length), result.time(at)), suspect)
            for rank, result in results.items()
            for at, suspect in result.suspects
        ]
        for _, alike in itertools.groupby(sorted(timed, key=lambda entry: entry[0]), lambda entry: entry[0]):
            suspects = [suspect for _, suspect in alike]
            # An error in what the ranks were measured by together shows on all, unless a replay tells them apart.
            first, *rest = [suspect for suspect in suspects if not suspect.evidence.get("pooled")] or suspects
            spoiled = sum(spoils.pop(s.rank, 0) + (s.spoils or 0) for s in suspects) - sum(s.spoils or 0 for s in rest)
            yield replace(first, spoils=spoiled)
            yield from rest

    def _source(self, rank: int) -> int:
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
            rank: [c for c in r.collective_errors if c.sent and c.sent.error] for rank, r in self._results.items()
        }
        starts = [*self._onsets.items(), *self.reached.items()]
        todo = sorted((self._results[rank].time(record), rank, record) for rank, record in starts)
        while todo:
            _, rank, start = heapq.heappop(todo)
            while unsent[rank] and unsent[rank][-1].collective.record >= start:
                if (key := unsent[rank].pop().collective.key) in self._spoiled:
                    continue
                self._spoiled.add(key)
                for part in self._calls[key]:
                    other = part.collective.rank
                    if part.received and part.received.error and self._reach(other, part.used_at, rank):
                        heapq.heappush(todo, (self._results[other].time(part.used_at), other, part.used_at))

    def _spread_by_time(self) -> None:
        """Without records of collectives, or where ranks are measured together, only time tells what came first."""
        time, first = min((self._results[rank].time(at), rank) for rank, at in self._onsets.items())
        for rank, result in self._results.items():
            if rank != first or result.clock is not None:
                self._reach(rank, result.record_after(time), first)

    def _reach(self, rank: int, record: int, sender: int) -> bool:
        precedes_its_cause = self._origin(sender) == rank and record <= self._onsets.get(rank, -1)
        if precedes_its_cause or record >= self.reached.get(rank, math.inf):
            return False
        self.reached[rank], self._reached_from[rank] = record, sender
        return True


def _is_grave(wrong: WrongResult) -> bool:
    """Whether it is wrong enough to be a second cause."""
    return wrong.excess > MARGIN_AFTER_FAULT and not wrong.uncompared
