"""Task `acc_check`, and what it shares with `check`: which records are replayed, and how they fared."""

import collections
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from probe import op_facts
from probe.analysis.check import regions
from probe.analysis.replay import facts, replay
from probe.analysis.replay.outcome import Outcome
from probe.errors import warn
from probe.records import Flag, Record, tensors_of

NOTE_KIND = "acc_check"  # of the note in which the live task leaves its counts


@dataclass(frozen=True)
class OpFilter:
    """The white and black lists. A name is an op ("Functional.gelu" or "gelu"), a call or a module's path."""

    white: Sequence[str] = ()
    black: Sequence[str] = ()

    def admit(self, record: Record) -> bool:
        is_white = not self.white or any(_is_named(record, name) for name in self.white)
        return is_white and not any(_is_named(record, name) for name in self.black)


@dataclass
class ReplayCounts:
    """How the replayed records fared. Task `acc_check` stores these fields in the dump, under these names."""

    checked: int = 0
    failed: int = 0
    computing: int = 0  # records whose result is arithmetic on their inputs: no views, random numbers or collectives
    computing_checked: int = 0
    not_checked: collections.Counter[str] = field(default_factory=collections.Counter)  # by reason
    remarks: collections.Counter[str] = field(default_factory=collections.Counter)

    def count(self, record: Record, outcome: Outcome) -> None:
        is_checked = outcome.status != "not_checked"
        computes = not facts.only_moves_data(record.op) and outcome.reason not in facts.NOTHING_TO_RECOMPUTE
        if computes:
            self.computing += 1
        if computes and is_checked:
            self.computing_checked += 1
        if outcome.status == "failed":
            self.failed += 1
        if is_checked:
            self.checked += 1
        else:
            self.not_checked[outcome.reason] += 1
        if outcome.remark:
            self.remarks[outcome.remark] += 1

    def add(self, other: Mapping[str, Any]) -> None:
        """Adds other counts, given as their `vars`."""
        for name, total in vars(self).items():
            setattr(self, name, total + type(total)(other[name]))


def is_for_replay(record: Record) -> bool:
    """Whether a record counts as an op to replay. Modules and optimizers are checked through the ops inside them."""
    if record.opaque:
        return True
    if record.kind != "op" or not (record.error or record._flags & Flag.NO_OUTPUTS or any(tensors_of(record.outputs))):
        return False
    return not (record.op.startswith("Optimizer.") or "composite" in op_facts.traits(record.op))


def _is_named(record: Record, name: str) -> bool:
    name = op_facts.respell_operators(name).strip(".")
    if name in (op_facts.base_name(record.op), record.op.partition(".")[2]):
        return True
    return any(f"{whole}.".startswith(f"{name}.") for whole in (record.name, record.module))


class AccuracyCheck:
    """Task `acc_check`: replays each op as the program runs, and keeps the tensors of those that fail."""

    needs_forward = True

    def __init__(self, op_filter: OpFilter, read_settings: Callable[[], Mapping[str, Any]]) -> None:
        self._op_filter, self._read_settings = op_filter, read_settings
        self._settings: list[Mapping[str, Any]] = []
        self._counts = ReplayCounts()
        self._judged_regions: set[str] = set()  # by the names of their records
        self._region_failures: list[tuple[Any, ...]] = []
        self._announced: set[tuple[str, str]] = set()

    def begin_step(self, step: int, rank: int) -> bool:
        self._counts, self._settings = ReplayCounts(), [self._read_settings()]
        self._judged_regions, self._region_failures = set(), []
        return True

    def inspect(self, record: Record, forward: Record | None) -> str | None:
        if not is_for_replay(record) or not self._op_filter.admit(record):
            return None
        if "compiled" in record._detail and (record.phase == "backward" or record.name in self._judged_regions):
            return None  # its graphs are counted instead
        outcome = replay(record, forward, settings=self._settings)
        if outcome.status == "failed" and (now := self._read_settings()) not in self._settings:
            self._settings.append(now)  # a switch was set, or a device first used, since the step began
            outcome = replay(record, forward, settings=self._settings)
        self._counts.count(record, outcome)
        if outcome.status != "failed":
            return None
        self._announce(record, outcome)
        return outcome.reason

    def wants_region(self, region: Record) -> bool:
        return self._op_filter.admit(region)

    def inspect_region(
        self, region: Record, call: int, found: regions.Results, evaluate: regions.Evaluate | str
    ) -> None:
        self._judged_regions.add(region.name)
        if isinstance(evaluate, str):
            outcome = Outcome("not_checked", f"it was compiled, and {evaluate}")
        else:
            outcome = regions.judge_graph(found, evaluate)
        self._counts.count(region, outcome)
        if outcome.status == "failed":
            self._announce(region, outcome)
            self._region_failures.append(
                (regions.NOTE_KIND, "", {"call": call, "phase": region.phase, **vars(outcome)})
            )

    def _announce(self, record: Record, outcome: Outcome) -> None:
        if (record.op, record.phase) not in self._announced:
            self._announced.add((record.op, record.phase))
            warn(f"{record.name}, step {record.step}: {outcome.reason}. Run `msprobe check` on the dump for all.")

    def end_step(self) -> list[tuple[Any, ...]]:
        counts = self._counts
        message = f"replayed {counts.checked:,} ops as they ran, of which {counts.failed:,} failed"
        return [(NOTE_KIND, message, vars(counts)), *self._region_failures]
