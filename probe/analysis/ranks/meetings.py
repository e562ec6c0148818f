"""The half of `check` that needs all ranks: pairs their collectives, a step at a time, and compares their replicas."""

import collections
import dataclasses
import shlex
from collections.abc import Iterator, Sequence

from probe.analysis.findings import Suspect
from probe.analysis.ranks import results
from probe.analysis.ranks.attendance import Attendance, fits
from probe.analysis.ranks.exchanges import Key
from probe.analysis.ranks.parts import Part
from probe.analysis.ranks.replicas import Holdings, Replicas
from probe.analysis.ranks.workers import Workers
from probe.analysis.replay.outcome import Outcome
from probe.store.dump import Dump, as_ranges

_LISTED_PER_OP = 50
_MISFIT = Outcome("not_checked", "it is a collective that the ranks entered in different ways")


class Meetings:
    def __init__(self, dump: Dump, workers: Workers) -> None:
        self.suspects: list[tuple[int, Suspect]] = []  # each with its position in its step
        self.replicas = Replicas()
        self.paired = self.failed = 0  # calls
        self._dump, self._workers = dump, workers
        self._attendance = Attendance(dump)
        self._open: dict[Key, list[Part]] = collections.defaultdict(list)
        self._holdings: list[Holdings] = []
        self._failures: collections.Counter[str] = collections.Counter()

    def add(self, parts: Sequence[Part], holdings: Holdings | None) -> None:
        self._attendance.follow(parts)
        self._holdings += filter(None, [holdings])
        for part in parts:
            self._open[part.exchange.key].append(part)

    def end_step(self, step: int, *, is_last: bool) -> Iterator[tuple[Part, Outcome]]:
        """A call that lacks a rank stays open for one more step, in which that rank may have made it."""
        calls = []
        for key, parts in list(self._open.items()):
            group = parts[0].exchange.group
            if is_last or len(parts) >= len(group) or parts[0].exchange.step < step:
                del self._open[key]
                calls.append(call := sorted(parts, key=lambda part: group.index(part.rank)))
                self._attendance.add(key, call)
                self.paired += len(call) > 1
        yield from self._verify(calls)
        self.suspects += self.replicas.suspects(self._holdings)
        self._holdings = []
        if is_last:
            self.suspects += self._attendance.suspects()

    def _verify(self, calls: list[list[Part]]) -> Iterator[tuple[Part, Outcome]]:
        light, heavy = list[list[Part]](), list[list[Part]]()
        for call in calls:
            if fits(call) and len({part.rank for part in call}) == len(call):
                (heavy if results.reads_values(call) else light).append(call)
            else:
                yield from ((part, _MISFIT) for part in call if part.exchange.receives)
        verified = [*map(results.verify, light), *self._workers.map(results.verify, heavy, "Verifying")]
        for call, outcomes in zip(light + heavy, verified, strict=True):
            judged = [(part, outcomes[part.rank]) for part in call if part.rank in outcomes]
            if failures := [(part, outcome) for part, outcome in judged if outcome.status == "failed"]:
                self._report(failures)
            yield from judged

    def _report(self, failures: list[tuple[Part, Outcome]]) -> None:
        """Once for the call, on the rank that fared worst."""
        part, outcome = max(failures, key=lambda failure: failure[1].error)
        self.failed += 1
        self._failures[part.exchange.op] += 1
        if self._failures[part.exchange.op] > _LISTED_PER_OP:
            return
        ranks = sorted(failed.rank for failed, _ in failures)
        reason = outcome.reason + f" (on rank {as_ranges(ranks)})" * (len(ranks) > 1)
        command = shlex.join(["msprobe", "show", str(self._dump.path), part.place.name, "--step", str(part.place.step)])
        evidence = {"method": "collective", "ranks": ranks, "error": outcome.error, "explained": outcome.explained}
        suspect = dataclasses.replace(part.place, reason=reason, command=command, evidence=evidence)
        self.suspects.append((part.exchange.record, suspect))
