"""Applies rules to one rank's tables, step after step."""

from collections.abc import Callable, Sequence

from probe.monitor.anomalies import Anomaly, tag_of
from probe.monitor.rules import Rule, judged_rows
from probe.monitor.table import Metric, Table

# A repeat is an anomaly of a metric that had one in the step before. A run that has turned to NaN for good would fill
# the disk with them, so past this many a step keeps only its earliest anomaly and the new ones.
_MAX_REPEATS = 10_000


class Detector:
    def __init__(
        self,
        rules: Sequence[Rule],
        on_error: Callable[[Exception], None],
        pp_stage: int = 0,
        group_mates: list[int] | None = None,
    ) -> None:
        self._rules, self._on_error, self._pp_stage, self._group_mates = rules, on_error, pp_stage, group_mates
        self._firing: set[Metric] = set()
        self._repeats = 0

    def detect(self, table: Table) -> list[Anomaly]:
        """One anomaly for each metric, however many rules fire on however many of its readings."""
        judged = judged_rows(table)
        complaints: dict[int, list[str]] = {}
        for rule in self._rules:
            try:
                for row, complaint in rule._scan(table, judged):
                    complaints.setdefault(row, []).append(f"{type(rule).__name__}: {complaint}")
            except Exception as error:  # a user's rule must not silence the others
                self._on_error(error)
        first_rows = {table.metrics[row]: row for row in sorted(complaints, reverse=True)}
        repeated, self._firing = self._firing & first_rows.keys(), set(first_rows)
        self._repeats += len(repeated)
        found = [self._anomaly(table, row, complaints[row]) for row in first_rows.values()]
        found.sort(key=Anomaly.position)
        if self._repeats <= _MAX_REPEATS:
            return found
        return found[:1] + [anomaly for anomaly in found[1:] if table.metrics[anomaly.call_id] not in repeated]

    def _anomaly(self, table: Table, row: int, complaints: list[str]) -> Anomaly:
        metric = table.metrics[row]
        return Anomaly(
            rank=table.rank,
            step=table.step,
            micro_step=table.micro_steps[row],
            pp_stage=self._pp_stage,
            vpp_stage=max(metric.vpp_stage or 0, 0),
            call_id=row,
            tag_name=tag_of(metric, table.rank),
            message="; ".join(complaints),
            group_mates=self._group_mates or [table.rank],
        )
