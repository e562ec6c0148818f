"""What `-o DIR` writes: the result as JSON, the page, the table, and the modules that were paired."""

import contextlib
import datetime
import os
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import yaml

from probe.analysis.grades import FileGrades
from probe.analysis.result import Result, as_json
from probe.analysis.rows import RecordTable
from probe.errors import ProbeError
from probe.progress import progress, track
from probe.report import csv_table
from probe.report.html import report_page
from probe.report.spreadsheets import Cell, write_csv, write_xlsx
from probe.store.drafts import drafted


class TableFile(NamedTuple):
    """A table that has been written."""

    path: Path
    rows: int  # without the header
    size: int  # in bytes


def refuse_unwritable(folder: Path) -> None:
    """Refuses a folder that cannot be written, before the work, which may be long."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise ProbeError(f"Cannot write to {folder}: {existing} is not a writable folder. Give another -o.")


def write_report(result: Result, folder: Path, *, xlsx: bool = False, skip_equal: bool = False) -> Path:
    """Writes the JSON, the page and the table. Returns the page's path."""
    page = write_page(result, folder)
    write_tables(result, folder, xlsx=xlsx, skip_equal=skip_equal)
    return page


def write_page(result: Result, folder: Path) -> Path:
    """With the JSON and the mapping. Returns the page's path."""
    with _replacing(folder / "result.json") as file:
        file.write(f"{as_json(result)}\n".encode())
    if mapping := result.details.get("mapping"):
        with _replacing(folder / "mapping.yaml") as file:
            file.write(yaml.safe_dump(mapping, sort_keys=False, allow_unicode=True).encode())
    with _replacing(page := folder / "report.html") as file:
        file.write(report_page(result).encode())
    return page


def write_tables(result: Result, folder: Path, *, xlsx: bool = False, skip_equal: bool = False) -> list[TableFile]:
    """The CSV, and the workbook if it is wanted. A comparison by tokens has neither."""
    graded_files, written = result.graded_files, []
    if not graded_files:
        return []
    stem = f"{graded_files[0].command}_result_{datetime.datetime.now():%Y%m%d%H%M%S}"
    writers = {"csv": write_csv, "xlsx": write_xlsx} if xlsx else {"csv": write_csv}
    for suffix, write in writers.items():
        path = folder / f"{stem}.{suffix}"
        with (
            progress(f"Writing the {suffix}:", unit="rows") as task,
            _replacing(path) as file,
            contextlib.closing(_table(graded_files, skip_equal)) as rows,
        ):
            write(file, list(map(str, next(rows, ()))), task.counting(rows))
        written.append(TableFile(path, task.done, path.stat().st_size))
    return written


def _table(graded_files: Sequence[FileGrades], skip_equal: bool) -> Generator[Sequence[Cell], None, None]:
    """The header, then the rows. One step of one rank is in memory at a time, and one row of the table."""
    with_tensors, has_header = csv_table.has_tensors(graded_files), graded_files[0].partners is not None
    if has_header:
        yield csv_table.header(with_tensors)
    for graded in track(graded_files, "files"):
        if graded.partners is not None:
            yield from csv_table.rows(RecordTable(graded), with_tensors, skip_equal)
            continue
        for row in track(RecordTable(graded).rows(), "records", total=len(graded.grade)):
            if not has_header:
                has_header = True
                yield list(row)
            yield list(row.values())


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    try:
        with drafted(path) as draft, draft.open("wb") as file:
            yield file
    except OSError as error:
        raise ProbeError(f"Cannot write {path}: {error.strerror}. Free space, or give another -o.") from error
