"""A result as one page. The verdict and the suspects are plain HTML; scripts draw the rest from data."""

import collections
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup, escape

from probe.analysis.grades import FileGrades, Grade, Measurement
from probe.analysis.result import Result, Suspect, command_label, place_of
from probe.analysis.rows import RecordTable
from probe.errors import counted, printable
from probe.progress import track
from probe.report.close_ups import CloseUp, close_up
from probe.report.html_outcomes import outcome_tiles
from probe.report.html_paths import Links, ShownPath
from probe.report.html_ports import ModuleRow, paired_modules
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
_CLOSE_UPS = 20  # and paths
_PAIRED_MODULES = 2_000

_SCRIPTS = (
    *("grades.js", "sheet.js", "chart.js", "heat_map.js", "tree.js", "record.js"),
    *("tile_map.js", "close_up.js", "token_map.js", "report.js"),
)


class _Card(NamedTuple):
    """What the page adds to a suspect, from its dump."""

    file: int | None = None
    slots: Sequence[Sequence[str]] = ()
    stack: Sequence[str] = ()
    has_close_up: bool = False
    is_followed: bool = False  # a path was looked for
    path: ShownPath | None = None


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
    modules: list[ModuleRow] = []
    for file, graded in enumerate(track(shown, "Writing the page", "files")):
        table, named = RecordTable(graded), set[int]()
        links = Links(table)
        for number in numbers.get(graded.place, ()):
            if (record := suspects[number].index) is None:
                continue
            card = _card(table, record, file)
            if number < _CLOSE_UPS:
                if view := close_up(table, suspects[number]):
                    close_ups[number] = _close_up_data(view)
                card = card._replace(has_close_up=view is not None, is_followed=True, path=links.path_from(record))
            cards[number] = card
            named |= {record, *(stop.record for stop in (card.path.stops if card.path else ()))}
        if file == 0 and graded.partners is not None:
            modules = _modules_of_port(table, result)
            named |= {row.target.record for row in modules[:_PAIRED_MODULES] if row.target}
        data[f"file{file}"] = packed(file_data(table, links, named, allowances[file], with_statistics[file]))
        files.append(_overview(table) | {"isBlamed": graded.place in numbers})
    command = graded_files[0].command if graded_files else ""
    first, tokens = next(iter(suspects), None), result.details.get("tokens", {})
    report = {"command": command, "files": files, "closeUps": close_ups, "faultStep": first.step if first else None}
    data["report"] = packed(report | {"tokens": _token_data(tokens, first) if tokens.get("errors") else None})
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
        prose=_prose,
        place_of=place_of,
        command_label=command_label,
        outcomes=outcome_tiles(result),
        measured_from=_measurements(graded_files),
        inheriting=_inheriting(graded_files, first.step) if first else (0, 0),
        ranking=result.details.get("modules", []),
        modules=modules[:_PAIRED_MODULES],
        modules_left_out=len(modules[_PAIRED_MODULES:]),
        has_token_map=bool(tokens.get("errors")),
    )


def _prose(text: str) -> Markup:
    """The text, escaped, in which no line breaks between a figure and its exponent."""
    return Markup(re.sub(r"\d(\.\d+)?e[-+]\d+", r'<span class="whole">\g<0></span>', str(escape(printable(text)))))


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


def _measurements(graded_files: Sequence[FileGrades]) -> set[str]:
    """What the page's errors were measured from."""
    used: set[int] = set()
    for partners in filter(None, (graded.partners for graded in graded_files)):
        used.update(np.flatnonzero(np.bincount(partners.row_measurement[np.isfinite(partners.row_error)])).tolist())
    return {Measurement(kind).name.lower() for kind in used}


def _inheriting(graded_files: Sequence[FileGrades], step: int) -> tuple[int, int]:
    """How many records inherit an error up to this step, and how many after it."""
    counts = [0, 0]
    for graded in graded_files:
        counts[graded.place[0] > step] += int(np.count_nonzero(graded.grade == Grade.INHERITS))
    return counts[0], counts[1]


def _modules_of_port(table: RecordTable, result: Result) -> list[ModuleRow]:
    """Nothing if the runs have the same modules, or if one has no records of modules."""
    rows = paired_modules(table)
    both_have_some = any(row.target for row in rows) and any(row.golden for row in rows)
    differ = result.details.get("mapping") or not all(row.target and row.golden for row in rows)
    return rows if both_have_some and differ else []


def _token_data(tokens: Mapping[str, Any], suspect: Suspect | None) -> dict[str, Any]:
    errors = np.array(tokens["errors"], float)  # None, for what was not compared, becomes NaN
    return {
        "modules": [printable(module) for module in tokens["modules"]],
        "positions": tokens["positions"],
        "width": tokens["positions_per_column"],
        "errors": figures(errors.reshape(-1)),
        "suspectRow": tokens["suspect_row"],
        "suspectPosition": suspect.evidence.get("position") if suspect else None,
    }


def _card(table: RecordTable, record: int, file: int) -> _Card:
    trace = table.target.trace
    stack = trace.stack(int(trace.records["stack"][record]))
    return _Card(file, slot_rows(table, table.entry(record)), shown_frames(stack.frames))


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
