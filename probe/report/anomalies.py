"""The result of `msprobe anomalies` as text, as JSON and as a page."""

import dataclasses
import json
import math
import re
from typing import Any

import numpy as np

from probe.errors import counted, printable
from probe.monitor.anomalies import Anomaly, as_object, tag_of
from probe.monitor.review import Review
from probe.monitor.rules import judged_rows
from probe.monitor.table import NORM, Metric, Table
from probe.records import Array

_COLUMNS = ("step", "micro", "rank", "pp", "vpp", "stage", "call", "metric", "finding")
_OPTIONAL = ("micro", "pp", "vpp")  # left out where they are 0 throughout
# mindstudio-probe's messages repeat the tag and the step.
_MINDSTUDIO_MESSAGE = re.compile(r"Rule (\w+) reports anomaly signal in \(.*, '(\w+)'\) at step \d+, (.*)\.")

_MAX_RANKS = 8  # on the page
_MAX_COLUMNS, _MIN_COLUMNS, _MAX_CELLS = 500, 50, 2_000_000
_ABSENT = -1.0  # below every norm


def headline(review: Review) -> str:
    if review.anomalies:
        first = review.anomalies[0]
        return f"First anomaly: step {first.step}, rank {first.rank}, {printable(_name(first))} ({first.stage_name})"
    if review.damaged:
        return "No anomaly in what could be read, but some files are damaged."
    chosen = f" in the chosen steps ({review.steps})" if review.steps.ranges else ""
    if not review.has_judged:
        return f"Nothing was judged{chosen}: no rule saw a reading. Check that the config enables a monitor."
    return f"No anomalies on {counted(review.rank_count, 'rank')}{chosen}."


def _cells(review: Review) -> list[list[str]]:
    """The table of anomalies, whose first row is the header."""
    rows = [
        (a.step, a.micro_step, a.rank, a.pp_stage, a.vpp_stage, a.stage_name, a.call_id, a.tag_name, _finding(a))
        for a in review.anomalies
    ]
    shown = [index for index, name in enumerate(_COLUMNS) if name not in _OPTIONAL or any(row[index] for row in rows)]
    return [[printable(str(row[index])) for index in shown] for row in (_COLUMNS, *rows)]


def remarks(review: Review) -> list[str]:
    lines = [f"Damaged: {printable(f'{path} {problem}')}." for path, problem in review.damaged.items()] + review.notes
    if any(map(_may_be_no_gradient, review.anomalies)):
        lines.append("mindstudio-probe also reports NaN for an input that has no gradient, which is no fault.")
    if review.anomalies:
        first, ranks = review.anomalies[0], counted(review.rank_count, "rank")
        steps = f"{first.step - 1}-{first.step}" if first.step > 0 else "0"
        lines += [
            f"The earliest {len(review.anomalies):,} of {review.total:,} on {ranks}, causes first.",
            f"Find the op: msprobe dump --step {steps} --rank {first.rank} SCRIPT",
        ]
    return lines


def as_text(review: Review) -> str:
    rows = _cells(review) if review.anomalies else []
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([headline(review), *lines, *remarks(review)])


def as_json(review: Review) -> str:
    damaged = [{"path": str(path), "problem": problem} for path, problem in review.damaged.items()]
    anomalies = [dataclasses.asdict(anomaly) for anomaly in review.anomalies]
    return json.dumps({"anomalies": anomalies, "total": review.total, "damaged": damaged, "notes": review.notes})


def as_analysis(review: Review) -> str:
    """The content of `anomaly_analyse.json`."""
    return json.dumps(as_object(review.anomalies), indent=1) + "\n"


def as_page(review: Review) -> str:
    from probe.report.page import packed, render_page

    data = Overview(review).as_data()
    data["anomalies"] = [
        {"step": a.step, "rank": a.rank, "name": _name(a), "kind": a.tag_name.rpartition("/")[2]}
        for a in review.anomalies
    ]
    header, *rows = _cells(review)
    return render_page(
        "anomalies.html",
        scripts=["anomalies.js"],
        styles=["anomalies.css"],
        data={"run": packed(data)},
        headline=headline(review),
        header=header,
        rows=rows,
        remarks=remarks(review),
        has_norms=bool(data["series"]),
        ranks_left_out=len(review.statistics) - len(data["ranks"]),
    )


def _name(anomaly: Anomaly) -> str:
    return re.sub(r"/rank\d+(?=/)", "", anomaly.tag_name).rpartition("/")[0] or anomaly.tag_name


def _may_be_no_gradient(anomaly: Anomaly) -> bool:
    match = _MINDSTUDIO_MESSAGE.fullmatch(anomaly.message)
    return bool(match and match[1] == "AnomalyNan" and anomaly.tag_name.endswith("/actv_grad"))


def _finding(anomaly: Anomaly) -> str:
    match = _MINDSTUDIO_MESSAGE.fullmatch(anomaly.message)
    return f"{match[1]}: {match[2]}, {match[3]}" if match else anomaly.message


class Overview:
    """A run's norms, thinned to what a page can draw. Merging keeps the largest, so that no spike or NaN is lost."""

    def __init__(self, review: Review) -> None:
        """Of many ranks, those with the earliest anomalies are kept."""
        wanted = dict.fromkeys([*(anomaly.rank for anomaly in review.anomalies), *review.statistics])
        self.ranks = sorted([rank for rank in wanted if rank in review.statistics][:_MAX_RANKS])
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
        usable = judged_rows(table)
        if table.known is not None:
            usable &= table.known[:, NORM]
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
    if norm == _ABSENT:
        return None
    return float(f"{norm:.4g}") if math.isfinite(norm) else str(norm)
