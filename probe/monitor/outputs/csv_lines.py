"""Reads one CSV file of statistics: as the monitor or mindstudio-probe wrote it, or as a spreadsheet saved it again."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from probe.errors import counted
from probe.monitor.table import NANS, STATISTICS, Metric

Line = tuple[int, Metric, list[float | None]]  # with the step; a statistic that has no column is None
_Row = tuple[int, list[str]]  # with the number of its line

_NEEDED = ("step", "module_name", "scope")
_KNOWN = ("vpp_stage", *_NEEDED, *STATISTICS)
_SPREAD = STATISTICS[:NANS]
_DELIMITERS = ",;\t|"
_SPELLINGS = str.maketrans({"\N{MINUS SIGN}": "-", "∞": "inf"} | dict.fromkeys(" \xa0\u202f'\u2019"))
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # a fraction, or thousands
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}


class _Unreadable(Exception):
    """Its text names the cause."""


def read_lines(path: Path, monitor: str, on_damage: Callable[[Path, str], None]) -> list[Line]:
    """All that can be read. `on_damage` is told why the first of the others cannot."""
    try:
        text = path.read_text(encoding="utf-8-sig", errors="backslashreplace")
        if not text:  # as a kill may leave it
            return []
        header, rows = _split(text)
    except OSError as error:
        on_damage(path, f"cannot be read ({error.strerror})")
        return []
    except (_Unreadable, csv.Error) as error:
        on_damage(path, f"cannot be read: {error}")
        return []
    parser, lines, problems = _Parser(header, rows, monitor), [], []
    if rows and not text.endswith("\n") and not rows[-1][1][-1] and header[-1]:
        rows[-1][1].pop()  # a line that was cut just after a delimiter must not pass for one with a NaN
    for number, cells in rows:
        try:
            lines.append(parser.parse(cells))
        except _Unreadable as error:
            problems.append(f"line {number} {error}")
    if problems:
        on_damage(path, f"has {counted(len(problems), 'line')} that cannot be read: {problems[0]}")
    return lines


def _split(text: str) -> tuple[list[str], list[_Row]]:
    """The header may stand below a title. Empty rows and repeats of the header are left out."""
    if "\0" in text[:1000]:
        raise _Unreadable("it is a workbook, or text in UTF-16. Save it as CSV in UTF-8")
    for above, line in enumerate(io.StringIO(text)):
        for delimiter in _DELIMITERS:
            spelt = next(_cells([line], delimiter), (0, []))[1]
            header = ["_".join(name.lower().split()) for name in spelt]
            if all(name in header for name in _NEEDED):
                _check(header)
                rows = _cells(io.StringIO(text).readlines()[above + 1 :], delimiter)
                return header, [(above + 1 + at, cells) for at, cells in rows if any(cells) and cells != spelt]
    raise _Unreadable(f"no line names the columns {', '.join(_NEEDED)}. Restore its header")


def _cells(lines: list[str], delimiter: str) -> Iterator[_Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return ((reader.line_num, list(map(str.strip, cells))) for cells in reader)


def _check(header: list[str]) -> None:
    if not any(name in header for name in STATISTICS):
        raise _Unreadable(f"it has none of the columns {', '.join(STATISTICS)}. Restore its header")
    if twice := [name for name in _KNOWN if header.count(name) > 1]:
        raise _Unreadable(f"it has two columns named {twice[0]}. Remove one")


class _Parser:
    """Turns the cells of one file's rows into values."""

    def __init__(self, header: list[str], rows: list[_Row], monitor: str) -> None:
        self._monitor, self._width = monitor, len(header)
        self._columns = {name: header.index(name) for name in _KNOWN if name in header}
        numeric = [self._columns[name] for name in STATISTICS if name in self._columns]
        numbers = [cells[at] for _, cells in rows for at in numeric if at < len(cells)]
        self._mark = _decimal_mark(numbers) if any("," in number for number in numbers) else "."

    def parse(self, cells: list[str]) -> Line:
        if len(cells) <= max(self._columns.values()) or any(cells[self._width :]):
            raise _Unreadable(f"has {counted(len(cells), 'cell')}, and the header has {self._width}")
        row = {name: cells[at] for name, at in self._columns.items()}
        if not row["scope"]:
            raise _Unreadable("has no scope")
        stage = self._whole(row, "vpp_stage") if row.get("vpp_stage") else None
        values = [self._number(row, name) if name in row else None for name in STATISTICS]
        filled = [value for name, value in zip(_SPREAD, values, strict=False) if value is not None and row[name]]
        if filled and all(map(math.isfinite, filled)):  # a NaN would have spread, so an empty cell was cleared
            values = [value if row.get(name) else None for name, value in zip(STATISTICS, values, strict=True)]
        return self._whole(row, "step"), Metric(self._monitor, row["module_name"], row["scope"], stage), values

    def _whole(self, row: dict[str, str], column: str) -> int:
        if _EITHER_WAY.fullmatch(row[column]) and not row[column].endswith("000"):  # so it is no fraction
            return int(re.sub("[.,]", "", row[column]))
        if not (number := self._number(row, column)).is_integer():
            raise _Unreadable(f"has {row[column]!r:.40} for {column}, which is no whole number")
        return int(number)

    def _number(self, row: dict[str, str], column: str) -> float:
        """pandas, which mindstudio-probe writes with, leaves the cell of a NaN empty."""
        cell = row[column]
        if self._mark == ".":
            try:
                return float(cell or math.nan)
            except ValueError:
                pass
        plain, found = cell.translate(_SPELLINGS), f"has {cell!r:.40} for {column}"
        if self._mark is None and _EITHER_WAY.fullmatch(plain):
            raise _Unreadable(f"{found}, which may be a fraction or thousands. Save it without thousands separators")
        if self._mark is not None and _GROUPED[self._mark].fullmatch(plain):
            plain = plain.replace("." if self._mark == "," else ",", "")
        try:
            return float(plain.replace(",", ".") or math.nan)
        except ValueError:
            hint = ". A spreadsheet makes that of -inf" if cell.startswith("#NAME") else ""
            raise _Unreadable(f"{found}, which is no number{hint}") from None


def _decimal_mark(numbers: list[str]) -> str | None:
    """A point or a comma. None if no number shows which it is, or some show each."""
    shown = set()
    for number in numbers:
        marks = re.findall("[.,]", number)
        if marks and marks.count(marks[-1]) == 1 and not _EITHER_WAY.fullmatch(number.translate(_SPELLINGS)):
            shown.add(marks[-1])
    return shown.pop() if len(shown) == 1 else None
