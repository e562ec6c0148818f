"""A result as one page. The verdict and the suspects are plain HTML; scripts draw the rest from data."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from probe.analysis.grades import FileGrades, Grade
from probe.analysis.result import Result, Suspect, outcomes_text, place_of
from probe.analysis.rows import RecordTable
from probe.errors import counted, printable
from probe.progress import track
from probe.report.close_ups import CloseUp, close_up
from probe.report.html_records import figures, file_data, slot_rows
from probe.report.page import packed, render_page
from probe.report.stacks import shown_frames
from probe.store.reader import StepReader

# What keeps a page small enough to attach, and quick to open. Whatever they cut, the page says so.
_FILES = 2_000
_RECORDS_IN_FULL = 300_000  # go to whole files, gravest first
_RECORDS_SHARED = 200_000  # among the files that are left
_RECORDS_WITH_STATISTICS = 30_000
_SUSPECTS = 500
_CLOSE_UPS = 20

_SCRIPTS = ("grades.js", "sheet.js", "chart.js", "heat_map.js", "tree.js", "record.js", "close_up.js", "report.js")


class _Card(NamedTuple):
    """What the page adds to a suspect, from its dump."""

    file: int | None = None
    slots: Sequence[Sequence[str]] = ()
    stack: Sequence[str] = ()
    has_close_up: bool = False


def report_page(result: Result) -> str:
    graded_files, suspects = result.graded_files, result.suspects[:_SUSPECTS]
    numbers = collections.defaultdict(list)
    for number, suspect in enumerate(suspects):
        if suspect.process == suspects[0].process:  # the files are those of that one
            numbers[suspect.step, suspect.rank].append(number)
    ranked = sorted(graded_files, key=lambda s: (numbers.get(s.place, [_SUSPECTS])[0], -int(s.grade.max(initial=0))))
    shown, cards, data, files, close_ups = ranked[:_FILES], [_Card()] * len(suspects), {}, [], {}
    allowances = _allowances(shown, _RECORDS_IN_FULL, _RECORDS_SHARED)
    with_statistics = _allowances(shown, _RECORDS_WITH_STATISTICS // 2, _RECORDS_WITH_STATISTICS // 2)
    for file, graded in enumerate(track(shown, "Writing the page", "files")):
        table = RecordTable(graded)
        data[f"file{file}"] = packed(file_data(table, allowances[file], with_statistics[file]))
        files.append(_overview(table) | {"isBlamed": graded.place in numbers})
        for number in numbers.get(graded.place, ()):
            if number < _CLOSE_UPS and (view := close_up(table, suspects[number])):
                close_ups[number] = _close_up_data(view)
            cards[number] = _card(table, suspects[number], file, number in close_ups)
    command = graded_files[0].command if graded_files else ""
    data["report"] = packed({"command": command, "files": files, "closeUps": close_ups})
    return render_page(
        "report.html",
        scripts=_SCRIPTS,
        styles=["report.css"],
        data=data,
        result=result,
        command=command,
        runs=_runs(ranked[0]) if graded_files else {},
        suspects=list(zip(suspects, cards, strict=True)),
        files=len(shown),
        files_left_out=len(graded_files) - len(shown),
        counted=counted,
        place_of=place_of,
        outcomes=outcomes_text(result),
    )


def _allowances(graded_files: Sequence[FileGrades], in_full: int, shared: int) -> list[int]:
    """How many records each may show."""
    sizes = [len(graded.grade) + _golden_only(graded) for graded in graded_files]
    if sum(sizes) <= in_full + shared:
        return sizes
    whole = int(np.searchsorted(np.cumsum(sizes), in_full, "right"))
    first = sizes[:whole] or [in_full]
    return first + [shared // max(len(sizes) - len(first), 1)] * (len(sizes) - len(first))


def _golden_only(graded: FileGrades) -> int:
    if graded.partners is None:
        return 0
    partners = graded.partners
    return partners.golden.length("records") - len(np.unique(partners.record[partners.record >= 0]))


def _overview(table: RecordTable) -> dict[str, Any]:
    """A cell of the heat map."""
    graded, measured = table.graded, table.measures[table.measures > 0]
    typical = np.quantile(measured, 0.5, method="lower") if measured.size else 0.0
    (step, rank), counts = graded.place, np.bincount(table.grades, minlength=len(Grade)).tolist()
    return {"step": step, "rank": rank, "counts": counts, "typical": float(typical)}


def _runs(graded: FileGrades) -> dict[str, str]:
    if graded.partners is None:
        return {"dump": _folder(graded.target)}
    return {"target": _folder(graded.target), "golden": _folder(graded.partners.golden)}


def _folder(file: StepReader) -> str:
    return str(next((folder.parent for folder in file.path.parents if folder.name == f"step{file.step}"), file.path))


def _card(table: RecordTable, suspect: Suspect, file: int, has_close_up: bool) -> _Card:
    if suspect.index is None:
        return _Card()
    trace = table.target.trace
    stack = trace.stack(int(trace.records["stack"][suspect.index]))
    return _Card(file, slot_rows(table, table.entry(suspect.index)), shown_frames(stack.frames), has_close_up)


def _close_up_data(view: CloseUp) -> dict[str, Any]:
    data = {
        "tensor": printable(view.tensor),
        "labels": [printable(label) for label in view.labels],
        "edges": view.histograms.edges.tolist(),
        "counts": [counts.tolist() for counts in view.histograms.counts],
        "leftOut": view.histograms.left_out,
    }
    if view.errors is None:
        return data
    return data | {
        "shape": view.errors.shape,
        "grid": view.errors.tiles.shape,
        "tiles": figures(view.errors.tiles.reshape(-1)),
        "concentrations": [found._asdict() for found in view.errors.concentrations],
    }
