"""Follows NaN and Inf back through collectives, to the rank that made them."""

import collections
import dataclasses
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from probe.analysis.collectives import Exchange, Key
from probe.analysis.result import Suspect
from probe.store.dump import as_ranges


@dataclass(eq=False)
class Outbreak:
    """Where NaN or Inf begins as far as one file shows."""

    suspect: Suspect
    record: int
    position: float  # in its step, from 0 to 1
    reached: list[int]
    harm: list[str]  # such as "spoils the gradients in ..."
    is_handled: bool
    arrival: Exchange | None  # the collective that brought it
    may_be_mask: bool

    @property
    def place(self) -> tuple[int, int]:
        return self.suspect.step, self.suspect.rank


@dataclass
class Traffic:
    """Of one file."""

    rank: int
    outbreaks: list[Outbreak]
    sent: dict[Key, Outbreak | None]  # for each collective that was given NaN or Inf; None for a mask's
    contributed: list[Key]

    def has_arrival_among(self, keys: Collection[Key]) -> bool:
        return any(outbreak.arrival and outbreak.arrival.key in keys for outbreak in self.outbreaks)


class Spread:
    def __init__(self, files: Sequence[Traffic]) -> None:
        self._outbreaks = sorted((o for file in files for o in file.outbreaks), key=lambda o: (o.place[0], o.position))
        self._sent: dict[Key, list[Outbreak | None]] = collections.defaultdict(list)
        self._first_arrival: dict[Key, Outbreak] = {}
        for outbreak in sorted(self._outbreaks, key=lambda outbreak: outbreak.place):
            if outbreak.arrival is not None:
                self._first_arrival.setdefault(outbreak.arrival.key, outbreak)
        self._seen: dict[Key, set[int]] = {key: set() for key in self._first_arrival}
        for file in files:
            for key, cause in file.sent.items():
                self._sent[key].append(cause)
            for key in self._seen.keys() & file.contributed:
                self._seen[key].add(file.rank)

    def shared_masks(self) -> set[Key]:
        """The collectives that only passed on a mask's infinities, perhaps through several ranks."""
        masks: set[Key] = set()
        while more := {key for key, at in self._first_arrival.items() if key not in masks and self._is_mask(at, masks)}:
            masks |= more
        return masks

    def chains(self) -> Iterator[tuple[list[Outbreak], Suspect]]:
        """Each true beginning and then its arrivals on other ranks, with the suspect that tells of them all."""
        arrivals: dict[Outbreak, list[Outbreak]] = collections.defaultdict(list)
        causes = {key: self._causes(arrival) for key, arrival in self._first_arrival.items()}
        for outbreak in self._outbreaks:
            if outbreak.arrival is not None:
                arrivals[self._root(outbreak, causes)].append(outbreak)
        for outbreak in self._outbreaks:
            if outbreak.arrival is None or outbreak in arrivals:
                others = [arrival for arrival in arrivals.get(outbreak, ()) if arrival is not outbreak]
                yield [outbreak, *others], self._describe(outbreak, others)

    def _is_mask(self, outbreak: Outbreak, masks: Collection[Key]) -> bool:
        assert outbreak.arrival is not None
        sent = self._sent.get(outbreak.arrival.key)
        if not outbreak.may_be_mask:
            return False
        if sent:
            return all(cause is None or (cause.arrival and cause.arrival.key in masks) for cause in sent)
        # As with any Inf from outside.
        return outbreak.arrival.reduce not in ("sum", "avg") and bool(self._unseen(outbreak.arrival))

    def _causes(self, outbreak: Outbreak) -> list[Outbreak]:
        assert outbreak.arrival is not None
        sent = filter(None, self._sent.get(outbreak.arrival.key, ()))
        return sorted(sent, key=lambda cause: (cause.is_handled, cause.place[0], cause.position))

    def _root(self, outbreak: Outbreak, causes: dict[Key, list[Outbreak]]) -> Outbreak:
        passed: set[Key] = set()
        while outbreak.arrival is not None and (key := outbreak.arrival.key) not in passed:
            passed.add(key)
            outbreak = next(iter(causes[key]), self._first_arrival[key])
        return outbreak

    def _unseen(self, exchange: Exchange) -> list[int]:
        return sorted(set(exchange.senders) - self._seen[exchange.key])

    def _describe(self, outbreak: Outbreak, arrivals: list[Outbreak]) -> Suspect:
        reason, harm = outbreak.suspect.reason, outbreak.harm or next((a.harm for a in arrivals if a.harm), [])
        if outbreak.arrival is not None:
            reason += self._blame_collective(outbreak.arrival)
        elif ranks := sorted({arrival.suspect.rank for arrival in arrivals} - {outbreak.suspect.rank}):
            harm = [*harm, f"spreads to rank {as_ranges(ranks)} through {arrivals[0].suspect.name}"]
        reason += f"; it {', and '.join(harm)}" if harm else ""
        spoils = len(outbreak.reached) + sum(1 + len(arrival.reached) for arrival in arrivals)
        return dataclasses.replace(outbreak.suspect, reason=reason, spoils=spoils)

    def _blame_collective(self, exchange: Exchange) -> str:
        if unseen := self._unseen(exchange):
            return f", which may have come from rank {as_ranges(unseen)}, whose part in it was not recorded"
        if self._sent.get(exchange.key):
            return ", and no recorded op made the NaN or Inf that it was given"
        return ", though what every rank gave it is finite"
