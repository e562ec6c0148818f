"""Applies rules to one rank's tables, step after step."""

from collections.abc import Callable, Sequence

from probe.monitor.anomalies import Anomaly, tag_of
from probe.monitor.readings import Metric, Table
from probe.monitor.rules import Rule, judged_rows

_MAX_STREAK = 10  # a run that has turned to NaN for good would otherwise fill the disk with the news


class Detector:
    def __init__(
        self,
        rules: Sequence[Rule],
        on_error: Callable[[Exception], None],
        pp_stage: int = 0,
        group_mates: list[int] | None = None,
    ) -> None:
        self._rules, self._on_error, self._pp_stage, self._group_mates = rules, on_error, pp_stage, group_mates
        self._streaks: dict[Metric, int] = {}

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
        self._streaks = {metric: self._streaks.get(metric, 0) + 1 for metric in first_rows}
        anomalies = [
            Anomaly(
                rank=table.rank,
                step=table.step,
                micro_step=table.micro_steps[row],
                pp_stage=self._pp_stage,
                vpp_stage=max(metric.vpp_stage or 0, 0),
                call_id=row,
                tag_name=tag_of(metric, table.rank),
                message="; ".join(complaints[row]),
                group_mates=self._group_mates or [table.rank],
            )
            for metric, row in first_rows.items()
            if self._streaks[metric] <= _MAX_STREAK
        ]
        return sorted(anomalies, key=Anomaly.position)
