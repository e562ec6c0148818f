"""What `-o DIR` writes: the result as JSON, the page, the table, and the modules that were paired."""

import contextlib
import datetime
import os
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import IO

import yaml

from probe.analysis.grades import FileGrades
from probe.analysis.result import Result, as_json
from probe.analysis.rows import RecordTable
from probe.errors import ProbeError
from probe.progress import track
from probe.report import csv_table
from probe.report.html import report_page
from probe.report.spreadsheets import Cell, write_csv, write_xlsx
from probe.store.drafts import drafted


def refuse_unwritable(folder: Path) -> None:
    """Refuses a folder that cannot be written, before the work, which may be long."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise ProbeError(f"Cannot write to {folder}: {existing} is not a writable folder. Give another -o.")


def write_report(result: Result, folder: Path, *, xlsx: bool = False) -> Path:
    """Writes the JSON, the page and the table. Returns the page's path."""
    with _replacing(folder / "result.json") as file:
        file.write(f"{as_json(result)}\n".encode())
    if mapping := result.details.get("mapping"):
        with _replacing(folder / "mapping.yaml") as file:
            file.write(yaml.safe_dump(mapping, sort_keys=False, allow_unicode=True).encode())
    graded_files = result.graded_files
    with _replacing(page := folder / "report.html") as file:
        file.write(report_page(result).encode())
    if graded_files:
        stem = f"{graded_files[0].command}_result_{datetime.datetime.now():%Y%m%d%H%M%S}"
        writers = {"csv": write_csv, "xlsx": write_xlsx} if xlsx else {"csv": write_csv}
        for suffix, write in writers.items():
            with _replacing(folder / f"{stem}.{suffix}") as file, contextlib.closing(_table(graded_files)) as rows:
                write(file, list(map(str, next(rows, ()))), rows)
    return page


def _table(graded_files: Sequence[FileGrades]) -> Generator[Sequence[Cell], None, None]:
    """The header, then the rows. One file is in memory at a time."""
    with_tensors, has_header = csv_table.has_tensors(graded_files), graded_files[0].partners is not None
    if has_header:
        yield csv_table.header(with_tensors)
    for graded in track(graded_files, "Writing the table", "files"):
        if graded.partners is not None:
            yield from csv_table.rows(RecordTable(graded), with_tensors)
            continue
        for row in RecordTable(graded).rows():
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
