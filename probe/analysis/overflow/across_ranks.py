"""Follows NaN and Inf back through collectives, to the rank that made them."""

import collections
import dataclasses
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from probe.analysis.collectives import CallKey, CollectiveRecord
from probe.analysis.result import Suspect
from probe.errors import as_ranges


@dataclass(eq=False)
class Onset:
    """Where NaN or Inf begins as far as one file shows."""

    suspect: Suspect
    record: int
    position: float  # in its step, from 0 to 1
    reached: list[int]
    harm: list[str]  # such as "spoils the gradients in ..."
    is_handled: bool
    arrival: CollectiveRecord | None  # the collective that brought it
    may_be_mask: bool

    @property
    def place(self) -> tuple[int, int]:
        return self.suspect.step, self.suspect.rank


@dataclass
class FileOnsets:
    """The onsets of one file, and the collectives through which they may have left it."""

    rank: int
    onsets: list[Onset]
    sent: dict[CallKey, Onset | None]  # for each collective that was given NaN or Inf; None for a mask's
    contributed: list[CallKey]  # all the collectives to which it gave data

    def has_arrival_among(self, keys: Collection[CallKey]) -> bool:
        return any(onset.arrival and onset.arrival.key in keys for onset in self.onsets)


class OnsetChains:
    """Links each onset that a collective brought to the one on another rank that caused it."""

    def __init__(self, files: Sequence[FileOnsets]) -> None:
        self._onsets = sorted((o for file in files for o in file.onsets), key=lambda o: (o.place[0], o.position))
        self._sent: dict[CallKey, list[Onset | None]] = collections.defaultdict(list)
        self._first_arrival: dict[CallKey, Onset] = {}
        for onset in sorted(self._onsets, key=lambda onset: onset.place):
            if onset.arrival is not None:
                self._first_arrival.setdefault(onset.arrival.key, onset)
        self._seen: dict[CallKey, set[int]] = {key: set() for key in self._first_arrival}
        for file in files:
            for key, cause in file.sent.items():
                self._sent[key].append(cause)
            for key in self._seen.keys() & file.contributed:
                self._seen[key].add(file.rank)

    def shared_masks(self) -> set[CallKey]:
        """The collectives that only passed on a mask's infinities, perhaps through several ranks."""
        masks: set[CallKey] = set()
        while more := {key for key, at in self._first_arrival.items() if key not in masks and self._is_mask(at, masks)}:
            masks |= more
        return masks

    def chains(self) -> Iterator[tuple[list[Onset], Suspect]]:
        """Each true beginning and then its arrivals on other ranks, with the suspect that tells of them all."""
        arrivals: dict[Onset, list[Onset]] = collections.defaultdict(list)
        causes = {key: self._causes(arrival) for key, arrival in self._first_arrival.items()}
        for onset in self._onsets:
            if onset.arrival is not None:
                arrivals[self._root(onset, causes)].append(onset)
        for onset in self._onsets:
            if onset.arrival is None or onset in arrivals:
                others = [arrival for arrival in arrivals.get(onset, ()) if arrival is not onset]
                yield [onset, *others], self._describe(onset, others)

    def _is_mask(self, onset: Onset, masks: Collection[CallKey]) -> bool:
        assert onset.arrival is not None
        sent = self._sent.get(onset.arrival.key)
        if not onset.may_be_mask:
            return False
        if sent:
            return all(cause is None or (cause.arrival and cause.arrival.key in masks) for cause in sent)
        # As with any Inf from outside.
        return onset.arrival.reduce not in ("sum", "avg") and bool(self._unseen(onset.arrival))

    def _causes(self, onset: Onset) -> list[Onset]:
        assert onset.arrival is not None
        sent = filter(None, self._sent.get(onset.arrival.key, ()))
        return sorted(sent, key=lambda cause: (cause.is_handled, cause.place[0], cause.position))

    def _root(self, onset: Onset, causes: dict[CallKey, list[Onset]]) -> Onset:
        passed: set[CallKey] = set()
        while onset.arrival is not None and (key := onset.arrival.key) not in passed:
            passed.add(key)
            onset = next(iter(causes[key]), self._first_arrival[key])
        return onset

    def _unseen(self, collective: CollectiveRecord) -> list[int]:
        return sorted(set(collective.senders) - self._seen[collective.key])

    def _describe(self, onset: Onset, arrivals: list[Onset]) -> Suspect:
        reason, harm = onset.suspect.reason, onset.harm or next((a.harm for a in arrivals if a.harm), [])
        if onset.arrival is not None:
            reason += self._blame_collective(onset.arrival)
        elif ranks := sorted({arrival.suspect.rank for arrival in arrivals} - {onset.suspect.rank}):
            harm = [*harm, f"spreads to rank {as_ranges(ranks)} through {arrivals[0].suspect.name}"]
        reason += f"; it {', and '.join(harm)}" if harm else ""
        spoils = len(onset.reached) + sum(1 + len(arrival.reached) for arrival in arrivals)
        return dataclasses.replace(onset.suspect, reason=reason, spoils=spoils)

    def _blame_collective(self, collective: CollectiveRecord) -> str:
        if unseen := self._unseen(collective):
            return f", which may have come from rank {as_ranges(unseen)}, whose part in it was not recorded"
        if self._sent.get(collective.key):
            return ", and no recorded op made the NaN or Inf that it was given"
        return ", though what every rank gave it is finite"
