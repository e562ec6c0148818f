"""The links between the records of one file, and the path from a suspect to what it spoils, as the page shows them."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from probe.analysis.dataflow import Dataflow
from probe.analysis.paths import Edges, Goal, PathFinder, edges_of
from probe.analysis.rows import RecordTable
from probe.errors import printable
from probe.records import Array
from probe.store.schema import NONE

_STOPS = 200  # of one path; a longer one keeps both its ends


class Stop(NamedTuple):
    """One record on a path."""

    record: int
    name: str
    module: str
    figure: str


class ShownPath(NamedTuple):
    """From a suspect to an outcome."""

    goal: Goal
    stops: list[Stop]
    left_out: int  # stops in the middle
    gradients: int


class Links:
    """Which records of a table read what which others made."""

    def __init__(self, table: RecordTable) -> None:
        self._table, self._edges = table, edges_of(table.target)

    def path_from(self, record: int) -> ShownPath | None:
        if (path := self._finder.path_from(record)) is None:
            return None
        left_out = max(len(path.records) - _STOPS, 0)
        records = path.records[: _STOPS // 2] + path.records[_STOPS // 2 + left_out :]
        return ShownPath(path.goal, list(map(self._stop, records)), left_out, path.gradients)

    def among(self, entries: Array) -> dict[str, Any]:
        """For the page's scripts, the links between these rows of the table's `order`, by their place among them."""
        table, labels = self._table, dict[str, int]()
        links = [_columns(table.target, self._edges, entries[:, 0], labels)]
        if table.golden is not None and (is_lone := entries[:, 0] == NONE).any():
            theirs = _columns(table.golden, edges_of(table.golden), entries[:, 1], labels)
            links.append(theirs[:, is_lone[theirs[0]] | is_lone[theirs[1]]])
        joined = np.concatenate(links, axis=1)
        reader, maker, output, label = joined[:, np.argsort(joined[0], kind="stable")]
        return {  # as differences, which compress well
            "reader": np.diff(reader, prepend=0).tolist(),
            "back": (reader - maker).tolist(),
            "output": output.tolist(),
            "label": label.tolist(),
            "labels": [printable(text) for text in labels],
        }

    @functools.cached_property
    def _finder(self) -> PathFinder:
        flow, graded = self._table.target, self._table.graded
        if graded.partners is not None:
            carries = np.append(graded.partners.row_error != 0, False)  # also what was not compared
        elif graded.command == "overflow_check":
            carries = flow.statistic("nan_count") + flow.statistic("inf_count") > 0
        else:
            carries = flow.owner != NONE
        return PathFinder(flow, self._edges, carries)

    def _stop(self, record: int) -> Stop:
        flow, graded = self._table.target, self._table.graded
        error, figure = float(graded.measure[record]), ""
        if graded.partners is not None and not math.isnan(error):  # the other commands measure no inherited error
            figure = "unlike" if math.isinf(error) else f"{error:.1e}"
        return Stop(record, flow.trace.name(record), flow.module(record), figure)


def _columns(flow: Dataflow, edges: Edges, records: Array, labels: dict[str, int]) -> Array:
    """Reader, maker, which of the maker's outputs, and the number in `labels` of the reader's slot."""
    place = np.full(len(flow.records) + 1, NONE)
    place[records] = np.arange(len(records))
    place[NONE] = NONE
    slots: dict[str, int] = {}
    slot = flow.per_row(lambda name, _: slots.setdefault(name, len(slots))).astype(int)
    label_of = np.array(
        [[labels.setdefault(f"{side} {name}", len(labels)) for side in ("input", "output")] for name in slots], int
    ).reshape(-1, 2)
    rows, sources = edges
    output = sources - flow.records["first_output"][flow.owner[sources]]
    label = label_of[slot[rows], flow.is_output[rows].astype(int)]
    columns = np.stack([place[flow.owner[rows]], place[flow.owner[sources]], output, label])
    return np.asarray(columns[:, (columns[:2] != NONE).all(axis=0)])
