"""Task `acc_check`: replays each op as the program runs, and keeps the tensors of those that fail."""

from collections.abc import Callable, Mapping
from typing import Any

from probe.analysis.replay.replaying import replay
from probe.analysis.replay.tally import NOTE_KIND, Lists, Tally, is_candidate
from probe.errors import warn
from probe.records import Record


class AccuracyInspector:
    needs_forward = True

    def __init__(self, lists: Lists, read_settings: Callable[[], Mapping[str, Any]]) -> None:
        self._lists, self._read_settings = lists, read_settings
        self._settings: Mapping[str, Any] = {}
        self._tally = Tally()
        self._announced: set[tuple[str, str]] = set()

    def begin_step(self, step: int, rank: int) -> bool:
        self._tally, self._settings = Tally(), self._read_settings()
        return True

    def inspect(self, record: Record, forward: Record | None) -> str | None:
        if not is_candidate(record) or not self._lists.admit(record):
            return None
        outcome = replay(record, forward, settings=self._settings)
        self._tally.count(record, outcome)
        if outcome.status != "failed":
            return None
        if (record.op, record.phase) not in self._announced:
            self._announced.add((record.op, record.phase))
            warn(f"{record.name}, step {record.step}: {outcome.reason}. Run `msprobe check` on the dump for all.")
        return outcome.reason

    def end_step(self) -> list[tuple[Any, ...]]:
        tally = self._tally
        message = f"replayed {tally.checked:,} ops as they ran, of which {tally.failed:,} failed"
        return [(NOTE_KIND, message, vars(tally))]
