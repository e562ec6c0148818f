"""Rows to CSV and xlsx, a row at a time. Text stays text: no cell is a formula."""

import collections
import io
import itertools
import math
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO
from xml.sax.saxutils import escape

from probe.errors import inert

Cell = str | float | bool | None

_SHEET_ROWS = 500_000  # Excel takes twice as many, but a sheet must also stay under 2 GB of XML
_CELL_CHARACTERS = 32_767  # Excel's limit

# Most cells repeat one of the rows just above, and spelling them is most of the work. The csv module spells each anew.
_REMEMBERED_CHARACTERS = 2_000_000

_SCHEMAS = "http://schemas.openxmlformats.org"
_MAIN, _RELATIONS = f"{_SCHEMAS}/spreadsheetml/2006/main", f"{_SCHEMAS}/officeDocument/2006/relationships"


def write_csv(file: IO[bytes], header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    text = io.TextIOWrapper(file, encoding="utf-8", newline="")
    text.writelines(f"{','.join(row)}\n" for row in _spelt(itertools.chain([header], rows), _csv_cell))
    text.detach()


def write_xlsx(file: IO[bytes], header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """Rows that do not fit go on in another sheet.

    A workbook of plain values takes four small parts, which is not worth a dependency in a training environment.
    """
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as book:
        rows, sheets = iter(rows), 0
        while (first := list(itertools.islice(rows, 1))) or not sheets:
            sheets += 1
            part = book.open(f"xl/worksheets/sheet{sheets}.xml", "w")
            with io.TextIOWrapper(part, encoding="utf-8") as text:
                text.writelines(_sheet(itertools.chain([header], first, itertools.islice(rows, _SHEET_ROWS - 2))))
        for name, content in _bindings(range(1, sheets + 1)).items():
            book.writestr(name, content)


class _Spellings(dict[Cell, str]):
    """The text of recent cells of one type. Its limit is in characters, since one stack can fill pages."""

    def __init__(self, spell: Callable[[Cell], str]) -> None:
        self._spell, self._characters = spell, 0

    def __missing__(self, cell: Cell) -> str:
        if self._characters > _REMEMBERED_CHARACTERS:
            self.clear()
            self._characters = 0
        text = self[cell] = self._spell(cell)
        self._characters += len(text) + 100  # and what the entry itself takes
        return text


def _spelt(rows: Iterable[Sequence[Cell]], spell: Callable[[Cell], str]) -> Iterator[list[str]]:
    # By type, since 1, 1.0 and True are one key.
    spellings: dict[type, _Spellings] = collections.defaultdict(lambda: _Spellings(spell))
    return ([spellings[type(cell)][cell] for cell in row] for row in rows)


def _csv_cell(value: Cell) -> str:
    if not isinstance(value, str):
        return "" if value is None else str(value)
    text = inert(value)  # has no line break
    return '"' + text.replace('"', '""') + '"' if "," in text or '"' in text else text


def _sheet(rows: Iterable[Sequence[Cell]]) -> Iterator[str]:
    yield (
        f'<worksheet xmlns="{_MAIN}"><sheetViews><sheetView workbookViewId="0">'
        '<pane ySplit="1" topLeftCell="A2" activePane="bottomLeft" state="frozen"/></sheetView></sheetViews>'
        '<cols><col min="1" max="2" width="52" customWidth="1"/>'
        '<col min="3" max="64" width="16" customWidth="1"/></cols><sheetData>'
    )
    for row in _spelt(rows, _xlsx_cell):
        yield f"<row>{''.join(row)}</row>"
    yield "</sheetData></worksheet>"


def _xlsx_cell(value: Cell) -> str:
    if value is None:
        return "<c/>"
    if isinstance(value, bool):
        return f'<c t="b"><v>{value:d}</v></c>'
    if isinstance(value, str) or not math.isfinite(value):
        return _text_cell(str(value))
    return f"<c><v>{value}</v></c>"


def _text_cell(text: str) -> str:
    """Typed as text, and inert too, since editing the cell or saving as CSV would lose the type."""
    return f'<c t="inlineStr"><is><t xml:space="preserve">{escape(inert(text)[:_CELL_CHARACTERS])}</t></is></c>'


def _bindings(sheets: range) -> dict[str, str]:
    def relations(kind: str, targets: list[str]) -> str:
        entries = (
            f'<Relationship Id="rId{number}" Type="{_RELATIONS}/{kind}" Target="{target}"/>'
            for number, target in enumerate(targets, 1)
        )
        return f'<Relationships xmlns="{_SCHEMAS}/package/2006/relationships">{"".join(entries)}</Relationships>'

    paths = [f"worksheets/sheet{number}.xml" for number in sheets]
    types = "".join(
        f'<Override PartName="/xl/{path}" '
        f'ContentType="application/vnd.openxmlformats-officedocument.spreadsheetml.{kind}+xml"/>'
        for path, kind in {"workbook.xml": "sheet.main", **dict.fromkeys(paths, "worksheet")}.items()
    )
    tabs = "".join(f'<sheet name="Sheet{number}" sheetId="{number}" r:id="rId{number}"/>' for number in sheets)
    return {
        "[Content_Types].xml": f'<Types xmlns="{_SCHEMAS}/package/2006/content-types">'
        '<Default Extension="rels" ContentType="application/vnd.openxmlformats-package.relationships+xml"/>'
        f"{types}</Types>",
        "_rels/.rels": relations("officeDocument", ["xl/workbook.xml"]),
        "xl/workbook.xml": f'<workbook xmlns="{_MAIN}" xmlns:r="{_RELATIONS}"><sheets>{tabs}</sheets></workbook>',
        "xl/_rels/workbook.xml.rels": relations("worksheet", paths),
    }
