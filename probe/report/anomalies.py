"""The result of `msprobe anomalies` as text, as JSON and as a page."""

import dataclasses
import itertools
import json
import math
import re
from typing import Any

import numpy as np

from probe.errors import counted, printable
from probe.monitor.anomalies import Anomaly, as_object, tag_of
from probe.monitor.labels import meaning, shown_name
from probe.monitor.review import Review
from probe.monitor.rules import judged_rows
from probe.monitor.runs import Run
from probe.monitor.table import NORM, Metric, Table
from probe.records import Array

_COLUMNS = ("step", "run", "micro-batch", "rank", "pipeline stage", "virtual stage", "phase", "name", "what", "finding")
_OPTIONAL = ("run", "micro-batch", "pipeline stage", "virtual stage")  # left out where they are 0 or empty throughout
_MAX_RUNS_NAMED = 5  # the latest
# mindstudio-probe's messages repeat the tag and the step.
_MINDSTUDIO_MESSAGE = re.compile(r"Rule (\w+) reports anomaly signal in \(.*, '(\w+)'\) at step \d+, (.*)\.")

_MAX_RANKS = 8  # on the page
_MAX_COLUMNS, _MIN_COLUMNS, _MAX_CELLS = 500, 50, 2_000_000
_ABSENT = -1.0  # below every norm


def headline(review: Review) -> str:
    if review.anomalies:
        first = review.anomalies[0]
        place = f"step {first.step}{_in_its_run(review, first)}, rank {first.rank}"
        return f"First anomaly: {place}, {printable(shown_name(first.name))} ({first.stage_name})"
    if review.damaged:
        return "No anomaly in what could be read, but some files are damaged."
    chosen = f" in the chosen steps ({review.steps})" if review.steps.ranges else ""
    if not review.has_judged:
        return f"Nothing was judged{chosen}: no rule saw a reading. Check that the config enables a monitor."
    return f"No anomalies on {counted(review.rank_count, 'rank')}{chosen}."


def _in_its_run(review: Review, anomaly: Anomaly) -> str:
    runs = review.runs_of(anomaly)
    places = (
        f"step {anomaly.step - run.offset} of run {run.number}" if run.offset else f"in run {run.number}"
        for run in runs
    )
    return f" ({' or '.join(places)})" if runs else ""


def _cells(review: Review) -> list[list[str]]:
    """The table of anomalies, whose first row is the header."""
    rows = [
        (
            *(a.step, " or ".join(str(run.number) for run in review.runs_of(a)), a.micro_step, a.rank),
            *(a.pp_stage, a.vpp_stage, a.stage_name, shown_name(a.name), meaning(a.kind), _finding(a)),
        )
        for a in review.anomalies
    ]
    shown = [index for index, name in enumerate(_COLUMNS) if name not in _OPTIONAL or any(row[index] for row in rows)]
    return [[printable(str(row[index])) for index in shown] for row in (_COLUMNS, *rows)]


def remarks(review: Review) -> list[str]:
    lines = [f"Damaged: {printable(f'{path} {problem}')}." for path, problem in review.damaged.items()] + review.notes
    lines += _remarks_on_runs(review.all_runs)
    if any(map(_may_be_no_gradient, review.anomalies)):
        lines.append("mindstudio-probe also reports NaN for an input that has no gradient, which is no fault.")
    if review.anomalies:
        ranks = counted(review.rank_count, "rank")
        lines.append(f"The earliest {len(review.anomalies):,} of {review.total:,} on {ranks}, causes first.")
    return lines


def _remarks_on_runs(runs: list[Run]) -> list[str]:
    if len(runs) < 2:
        return []
    shown = runs[1:][-_MAX_RUNS_NAMED:]
    starts = ", ".join(
        f"run {run.number} begins at step {run.first_step}"
        + (f" (its own step {run.first_step - run.offset})" if run.offset else "")
        for run in shown
    )
    lines = [f"This folder holds {len(runs):,} runs: {starts}."]
    if any(later.first_step < (run.end or 0) for run, later in itertools.pairwise(runs)):
        lines.append("A later run repeated steps, and their readings are mixed. Give each run its own output_dir.")
    return lines


def dump_command(review: Review) -> str:
    """Records the step of the first anomaly and the one before, as the program counts them. Empty without one."""
    if not review.anomalies:
        return ""
    first, remark = review.anomalies[0], ""
    step = first.step
    for run in review.runs_of(first)[-1:]:
        step -= run.offset
        if run.first_step and not run.offset:
            own = _with_the_step_before(first.step - run.first_step)
            remark = f"  # if it resumes at step {run.first_step}, give --step {own}"
    return f"msprobe dump --step {_with_the_step_before(step)} --rank {first.rank} SCRIPT{remark}"


def _with_the_step_before(step: int) -> str:
    return f"{step - 1}-{step}" if step > 0 else "0"


def as_text(review: Review) -> str:
    rows = _cells(review) if review.anomalies else []
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [headline(review), *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
    lines += remarks(review)
    if command := dump_command(review):
        lines.append(f"Find the op: {command}")
    return "\n".join(lines)


def as_json(review: Review) -> str:
    content = {
        "anomalies": [dataclasses.asdict(anomaly) for anomaly in review.anomalies],
        "total": review.total,
        "damaged": [{"path": str(path), "problem": problem} for path, problem in review.damaged.items()],
        "notes": [*review.notes, *_remarks_on_runs(review.all_runs)],
    }
    return json.dumps(content)


def as_analysis(review: Review) -> str:
    """The content of `anomaly_analyse.json`."""
    return json.dumps(as_object(review.anomalies), indent=1) + "\n"


def as_page(review: Review) -> str:
    from probe.report.page import packed, render_page

    data = Overview(review).as_data()
    data["anomalies"] = [{"step": a.step, "rank": a.rank, "name": a.name, "kind": a.kind} for a in review.anomalies]
    data["runs"] = [dataclasses.asdict(run) for run in review.all_runs]
    header, *rows = _cells(review)
    return render_page(
        "anomalies.html",
        scripts=["anomalies_map.js", "anomalies_chart.js", "anomalies.js"],
        styles=["anomalies.css"],
        data={"run": packed(data)},
        headline=headline(review),
        header=header,
        rows=rows,
        remarks=remarks(review),
        command=dump_command(review),
        has_norms=bool(data["series"]),
        has_runs=bool(data["runs"]),
        ranks_left_out=len(review.statistics) - len(data["ranks"]),
    )


def _may_be_no_gradient(anomaly: Anomaly) -> bool:
    match = _MINDSTUDIO_MESSAGE.fullmatch(anomaly.message)
    return bool(match and match[1] == "AnomalyNan" and anomaly.kind == "actv_grad")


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
        self._steps: set[int] = set()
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
        self._steps.add(table.step)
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
        """`norms` holds, for each rank, a value or None for each column. `spans` has their first and last steps."""
        indices, nothing = sorted(self._columns), np.zeros(0)
        cells = [[self._padded(self._columns[i].get(rank, nothing)) for i in indices] for rank in self.ranks]
        by_metric: Any = np.array(cells).transpose(2, 0, 1) if indices else []
        series = [
            {
                "name": metric.name,
                "label": shown_name(metric.name),
                "scope": metric.scope,
                "kind": _kind(metric),
                "norms": [[_shortened(norm) for norm in of_rank] for of_rank in norms.tolist()],
            }
            for metric, norms in zip(self._metrics, by_metric, strict=True)
            if not metric.discrete and (norms != _ABSENT).any()
        ]
        columns = (list(steps) for _, steps in itertools.groupby(sorted(self._steps), lambda step: step // self.width))
        return {
            "ranks": self.ranks,
            "spans": [(steps[0], steps[-1]) for steps in columns],
            "series": series,
            "meanings": {metric.scope: meaning(_kind(metric)) for metric in self._metrics},
        }


def _kind(metric: Metric) -> str:
    return tag_of(metric, 0).rpartition("/")[2]


def _shortened(norm: float) -> float | str | None:
    if norm == _ABSENT:
        return None
    return float(f"{norm:.4g}") if math.isfinite(norm) else str(norm)
