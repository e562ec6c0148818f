"""A run's norms, thinned to what a page can draw. Merging keeps the largest, so that no spike and no NaN is lost."""

import math
from typing import Any

import numpy as np

from probe.monitor.anomalies import tag_of
from probe.monitor.review import Review
from probe.monitor.rules import judged_rows
from probe.monitor.table import NORM, Metric, Table
from probe.records import Array

MAX_RANKS = 8
_MAX_COLUMNS, _MIN_COLUMNS, _MAX_CELLS = 500, 50, 2_000_000
_ABSENT = -1.0  # below every norm


class Overview:
    def __init__(self, review: Review) -> None:
        """Of many ranks, those with the earliest anomalies are kept."""
        wanted = dict.fromkeys([*(anomaly.rank for anomaly in review.anomalies), *review.statistics])
        self.ranks = sorted([rank for rank in wanted if rank in review.statistics][:MAX_RANKS])
        self.width = 1  # steps in a column
        self._rows: dict[tuple[str, str, int | None], int] = {}
        self._metrics: list[Metric] = []
        self._columns: dict[int, dict[int, Array]] = {}  # by step // width, and rank
        self._layout: tuple[list[Metric], Array] = [], np.zeros(0, int)
        for rank in self.ranks:
            for table in review.tables(rank):
                self._add(table)

    def _add(self, table: Table) -> None:
        if table.metrics != self._layout[0]:
            self._layout = table.metrics, np.array([self._row(metric, table.rank) for metric in table.metrics])
        usable = judged_rows(table) & (True if table.known is None else table.known[:, NORM])
        norms = np.full(len(self._rows), _ABSENT)
        with np.errstate(invalid="ignore"):
            np.maximum.at(norms, self._layout[1][usable], table.values[usable, NORM])
        self._merge(table.step // self.width, table.rank, norms)
        while len(self._columns) > np.clip(_MAX_CELLS // len(norms) // len(self.ranks), _MIN_COLUMNS, _MAX_COLUMNS):
            columns, self._columns, self.width = self._columns, {}, 2 * self.width
            for index, by_rank in columns.items():
                for rank, values in by_rank.items():
                    self._merge(index // 2, rank, values)

    def _row(self, metric: Metric, rank: int) -> int:
        key = (metric.name.replace(f"/rank{rank}/", "/"), metric.scope, metric.vpp_stage)  # a collective names its rank
        if key not in self._rows:
            self._rows[key] = len(self._metrics)
            self._metrics.append(metric._replace(name=key[0]))
        return self._rows[key]

    def _merge(self, index: int, rank: int, norms: Array) -> None:
        by_rank = self._columns.setdefault(index, {})
        by_rank[rank] = np.maximum(self._padded(norms), self._padded(by_rank[rank])) if rank in by_rank else norms

    def _padded(self, norms: Array) -> Array:
        return np.pad(norms, (0, len(self._rows) - len(norms)), constant_values=_ABSENT)

    def as_data(self) -> dict[str, Any]:
        """`norms` holds, for each rank, a value for each of `steps`, or None."""
        indices, nothing = sorted(self._columns), np.zeros(0)
        cells = [[self._padded(self._columns[i].get(rank, nothing)) for i in indices] for rank in self.ranks]
        by_metric: Any = np.array(cells).transpose(2, 0, 1) if indices else []
        series = [
            {
                "name": metric.name,
                "scope": metric.scope,
                "kind": tag_of(metric, 0).rpartition("/")[2],
                "norms": [[_shortened(norm) for norm in of_rank] for of_rank in norms.tolist()],
            }
            for metric, norms in zip(self._metrics, by_metric, strict=True)
            if not metric.discrete and (norms != _ABSENT).any()
        ]
        return {"ranks": self.ranks, "width": self.width, "steps": [i * self.width for i in indices], "series": series}


def _shortened(norm: float) -> float | str | None:
    return None if norm == _ABSENT else float(f"{norm:.4g}") if math.isfinite(norm) else str(norm)
