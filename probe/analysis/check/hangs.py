"""Explains a hang: which rank never entered a collective, or entered it in a way that does not fit the others."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from probe.analysis.check.parts import REDUCTIONS, Part
from probe.analysis.collectives import CallKey
from probe.analysis.result import Cause, Suspect
from probe.errors import as_ranges
from probe.store.dump import Dump
from probe.store.reader import StepReader
from probe.store.schema import Status

Parts = Sequence[Part]  # those of one call, in the group's order
Channel = tuple[Any, ...]


@dataclass
class _Mismatch:
    """A call at which the ranks of a group cease to agree."""

    witness: Part  # of a rank that did what was meant
    at_fault: list[int]
    suspect: Suspect
    is_absence: bool = False


def parts_match(call: Parts) -> bool:
    """Whether all its parts are the same collective, on tensors that go together."""
    return len(_classes(call, _signature)) == 1 and _misfit_splits(call) is None


class HangFinder:
    """Is given every call once, and keeps only those that look wrong.

    A part's *site* is the place in the program that made the call, and its *signature* is what all ranks must agree on.
    """

    def __init__(self, dump: Dump) -> None:
        self._dump = dump
        self._odd: dict[Channel, dict[int, Parts]] = collections.defaultdict(dict)
        self._latest: dict[tuple[Channel, int], int] = {}  # the last number that a rank was seen to enter
        self._successors: set[tuple[Hashable, Hashable]] = set()  # of sites, as some rank went from one to the next
        self._usual: dict[Hashable, Hashable] = {}  # the signature of each site, when all ranks last agreed on it
        self._last_site: dict[int, Hashable] = {}

    def follow(self, parts: Sequence[Part]) -> None:
        """Learns from one file's parts which site follows which. Steps must come in order."""
        for part in parts:
            collective = part.collective
            key = collective.channel, part.rank
            self._latest[key] = max(collective.sequence, self._latest.get(key, 0))
            self._successors.add((self._last_site.get(part.rank), part.site))
            self._last_site[part.rank] = part.site

    def add(self, key: CallKey, call: Parts) -> None:
        is_whole = len(call) == len(call[0].collective.group)
        has_one_site = _is_message(call[0]) or len(_classes(call, _site)) == len(_classes(call, _step)) == 1
        if not (parts_match(call) and has_one_site and (is_whole or all(part.collective.is_finished for part in call))):
            self._odd[key[0]][key[1]] = call
        elif is_whole:
            self._usual[call[0].site] = _signature(call[0])

    def suspects(self) -> Iterator[tuple[int, Suspect]]:
        """The first mismatch on each channel, with its position in its step. Later calls there mean little."""
        mismatches = list(filter(None, map(self._first_mismatch, self._odd.values())))
        # A rank that is stuck in another collective is only late for this one.
        stuck = {p.rank for calls in self._odd.values() for call in calls.values() for p in call if _is_stuck(p)}
        causes = [found for found in mismatches if not (found.is_absence and stuck.issuperset(found.at_fault))]
        share = {id(found): len(found.at_fault) / len(found.witness.collective.group) for found in mismatches}
        yield from ((found.witness.collective.record, found.suspect) for found in causes)
        if not causes:  # all wait for each other, and the fewest are the likeliest to have gone astray
            mismatches.sort(key=lambda found: (share[id(found)], found.witness.collective.record))
            yield from ((mismatches[0].witness.collective.record + n, m.suspect) for n, m in enumerate(mismatches))

    def _first_mismatch(self, calls: dict[int, Parts]) -> _Mismatch | None:
        numbers = sorted(calls)
        hard = next(filter(None, (self._misfit(calls[n]) or self._absence(calls[n]) for n in numbers)), None)
        for number in numbers:
            call = calls[number]
            if hard is not None and number > hard.witness.collective.sequence:
                break
            # With a root, or no data, ranks may take turns at two places on purpose.
            is_symmetric = call[0].collective.root is None and call[0].collective.sends and not _is_message(call[0])
            found = self._shift(call, calls.get(number + 1, ())) or self._lag(call, hard)
            if found and (is_symmetric or (hard and found.at_fault == hard.at_fault)):
                return found
        return hard

    def _shift(self, call: Parts, following: Parts) -> _Mismatch | None:
        """Finds a rank that left out one call, and so makes its next one where the others make this one."""
        sites = _classes(call, _site)
        shifts = [
            (ahead, behind)
            for ahead, behind in itertools.permutations(sites[:4], 2)
            if any(part.rank == behind[0].rank and part.site == ahead[0].site for part in following)
        ]
        if not shifts or _is_message(call[0]):
            return None
        return _skipped(*min(shifts, key=lambda shift: (len(shift[0]), not _is_further(shift[0][0], shift[1][0]))))

    def _lag(self, call: Parts, hard: _Mismatch | None) -> _Mismatch | None:
        """If what it left out is the only call of its kind in a step, its next one looks the same, a step later."""
        steps = sorted(_classes(call, _step), key=lambda parts: _step(parts[0]))
        if len(steps) == 1 or _is_message(call[0]) or not (hard or call[0].site in self._usual):
            return None
        return _skipped(steps[-1], steps[0])

    def _misfit(self, call: Parts) -> _Mismatch | None:
        if (misfit := _misfit_splits(call)) is not None:
            return misfit
        classes = _classes(call, _signature)
        if len(classes) == 1:
            return None
        usual, other = classes[:2]
        if _is_message(call[0]):
            usual, other = call[:1], call[1:]
        elif _step(usual[0]) != _step(other[0]):
            return _skipped(*sorted((usual, other), key=lambda parts: -_step(parts[0])))
        elif usual[0].site != other[0].site:
            for ahead, behind in ((other, usual), (usual, other)):
                is_next = (behind[0].site, ahead[0].site) in self._successors
                is_tie = len(ahead) == len(behind) and (ahead[0].site, behind[0].site) not in self._successors
                if (is_next and (is_tie or len(ahead) < len(behind))) or (
                    len(ahead) <= len(behind) and _is_further(ahead[0], behind[0])
                ):
                    return _skipped(ahead, behind)
        elif len(usual) == len(other) and self._usual.get(other[0].site) == _signature(other[0]):
            usual, other = other, usual
        reason = f"{_ranks(other)} entered it as {_describe(other[0])}, and {_ranks(usual)} as {_describe(usual[0])}"
        return _Mismatch(usual[0], [part.rank for part in other], _blame(other[0], reason))

    def _absence(self, call: Parts) -> _Mismatch | None:
        waiting = [part for part in call if not part.collective.is_finished]
        if not waiting:
            return None
        witness, present = waiting[0], {part.rank for part in call}
        others = (rank for rank in witness.collective.group if rank not in present)
        absent = [rank for rank in others if self._never_entered(rank, witness)]
        if not absent:
            return None
        verb = "failed in it" if witness.collective.has_raised else "never saw it end"
        reason = f"rank {as_ranges(sorted(absent))} never entered this collective, so {_ranks(waiting)} {verb}"
        suspect = dataclasses.replace(_blame(witness, reason), rank=absent[0], index=None)
        last = self._dump.file(witness.collective.step, absent[0])
        if last is not None and last.status is Status.COMPLETE:
            suspect = dataclasses.replace(suspect, reason=f"{reason}; rank {absent[0]} went on to the end of the step")
        return _Mismatch(witness, absent, suspect, is_absence=True)

    def _never_entered(self, rank: int, witness: Part) -> bool:
        """Whether a rank is known not to have made a call. That needs files that would have shown it."""
        collective = witness.collective
        if self._latest.get((collective.channel, rank), -1) > collective.sequence:
            return False
        reader = self._dump.file(collective.step, rank)
        if not _is_stuck(witness):  # it may only have been left for the next step to wait for
            return reader is not None and not _is_message(witness) and _shows_all(reader, witness.reader)
        reader = reader or self._dump.file(collective.step - 1, rank)
        return reader is not None and _shows_all(reader, witness.reader)


def _shows_all(reader: StepReader, witness: StepReader) -> bool:
    """Whether a file would have recorded every call that the witness's file did."""
    return reader.header.selects_like(witness.header) and reader.status < Status.OVER_BUDGET


def _is_stuck(part: Part) -> bool:
    collective = part.collective
    return not collective.is_finished and (collective.has_raised or part.reader.status is not Status.COMPLETE)


def _is_message(part: Part) -> bool:
    return part.collective.is_message


def _is_further(part: Part, other: Part) -> bool:
    """Whether it comes later in the text of the function where their stacks part."""
    ours, theirs = next(((a, b) for a, b in zip(part.stack, other.stack, strict=False) if a != b), ("", ""))
    (our_place, _, our_function), (their_place, _, their_function) = ours.rpartition(" in "), theirs.rpartition(" in ")
    (our_file, _, our_line), (their_file, _, their_line) = our_place.rpartition(":"), their_place.rpartition(":")
    is_comparable = (our_file, our_function) == (their_file, their_function) and (our_line + their_line).isdecimal()
    return is_comparable and int(our_line) > int(their_line)


def _classes(call: Parts, describe: Callable[[Part], Hashable]) -> list[Parts]:
    """Groups the parts that are described alike, the largest group first."""
    classes: dict[Hashable, list[Part]] = collections.defaultdict(list)
    for part in call:
        classes[describe(part)].append(part)
    return sorted(classes.values(), key=len, reverse=True)


def _site(part: Part) -> Hashable:
    return part.site


def _step(part: Part) -> int:
    return part.collective.step


def _signature(part: Part) -> Hashable:
    """What must be the same on all ranks."""
    collective, (sent, received) = part.collective, part.sizes
    layouts = part.sent.layouts or part.received.layouts
    dtypes = frozenset(layout.dtype for layout in layouts)
    sizes: Sequence[Any]
    match collective.pattern:
        case pattern if pattern in REDUCTIONS:
            sizes = [layout.shape for layout in layouts]
        case "gather":
            sizes = sent
        case "all_to_all":
            sizes = ()
        case _:
            sizes = received or sent
    kind = "message" if _is_message(part) else collective.op if collective.pattern == "objects" else collective.pattern
    return kind, collective.root, collective.reduce, dtypes, tuple(sizes)


def _misfit_splits(call: Parts) -> _Mismatch | None:
    """In an all-to-all, each rank must expect as much as it is sent."""
    group = call[0].collective.group
    if not all(p.collective.pattern == "all_to_all" and {*map(len, p.sizes)} == {len(group)} for p in call):
        return None
    positions = [group.index(part.rank) for part in call]
    for (sender, source), (receiver, target) in itertools.product(zip(call, positions, strict=True), repeat=2):
        if (sent := sender.sizes[0][target]) != (expected := receiver.sizes[1][source]):
            expects = f"rank {receiver.rank} expects {expected:,} elements from rank {sender.rank}"
            reason = f"{expects}, which sends it {sent:,}"
            return _Mismatch(sender, [receiver.rank], _blame(receiver, reason))
    return None


def _skipped(ahead: Parts, behind: Parts) -> _Mismatch:
    went_to = ahead[0].place
    where = f" of step {went_to.step}" if went_to.step != _step(behind[0]) else ""
    if went_to.source:
        where += f" at {went_to.source}"
    reason = (
        f"{_ranks(ahead)} skipped this collective: {_ranks(behind)} entered it as {_describe(behind[0])}, and was "
        f"paired with {went_to.name}{where}, {_describe(ahead[0])}"
    )
    suspect = dataclasses.replace(_blame(behind[0], reason), rank=ahead[0].rank, index=None)
    return _Mismatch(behind[0], [part.rank for part in ahead], suspect)


def _blame(part: Part, reason: str) -> Suspect:
    evidence = {"method": "pairing", "sequence": part.collective.sequence}
    return dataclasses.replace(part.place, reason=reason, cause=Cause.ARGUMENT, evidence=evidence)


def _ranks(parts: Parts) -> str:
    return f"rank {as_ranges(sorted(part.rank for part in parts))}"


def _describe(part: Part) -> str:
    collective, layouts = part.collective, part.sent.layouts or part.received.layouts
    tensors = [f"{layout.dtype}{list(layout.shape)}" for layout in layouts[:3]]
    if len(layouts) > 3:
        tensors.append("...")
    details = [*tensors, collective.reduce, None if collective.root is None else f"root {collective.root}"]
    return f"{collective.op}({', '.join(filter(None, details))})"
