"""The options, output and exit statuses that the commands with a verdict share."""

from __future__ import annotations

import argparse
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from probe.errors import ProbeError, counted, printable

if TYPE_CHECKING:
    from probe.analysis.result import Result
    from probe.report.files import TableFile

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

_EXIT_STATUS = {"identical": 0, "agrees": 0, "diverged": 1, "inconclusive": 3}
_LARGE_TABLE = 20_000_000  # bytes
EPILOG = "Exit status: 0 identical or agrees, 1 diverged, 2 bad usage or input, 3 inconclusive."


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-j", "--jobs", type=int, default=1, metavar="N", help="share the ranks among N processes; 0 for all cores")
    add("--json", action="store_true", help="print one JSON object instead of text")
    add(
        "-o", "--output", "--output_path", metavar="DIR", type=Path, help="also write a page, a CSV and the JSON to DIR"
    )
    add("--xlsx", action="store_true", help="also write the table for Excel; without -o, to ./output")
    parser.set_defaults(skip_equal=False)


def run(analyse: Callable[..., Result], arguments: argparse.Namespace) -> int:
    """`analyse` takes the keywords `jobs` and `with_grades`. Returns the exit status."""
    from probe.analysis.jobs import run_command

    folder = arguments.output or (Path("output") if arguments.xlsx else None)
    if arguments.skip_equal and folder is None:
        raise ProbeError("--skip-equal shortens the table, which is written only with -o. Add -o DIR.")
    if folder is not None:
        from probe.report.files import refuse_unwritable

        refuse_unwritable(folder)
    analyse = functools.partial(analyse, with_grades=folder is not None)
    return run_command(lambda workers: _deliver(analyse(jobs=workers), folder, arguments), arguments.jobs)


def _deliver(result: Result, folder: Path | None, arguments: argparse.Namespace) -> int:
    from probe.analysis.result import as_json, as_text

    try:
        say(as_json(result) if arguments.json else as_text(result, sys.stdout))
    finally:  # a reader who has seen enough, as `head` has, still gets the files
        if folder is not None:
            from probe.report.files import write_page, write_tables

            page = write_page(result, folder)
            tables = write_tables(result, folder, xlsx=arguments.xlsx, skip_equal=arguments.skip_equal)
    if folder is not None and not arguments.json:
        for table in tables:
            say(
                table_line(table, skip_equal=arguments.skip_equal, can_skip=result.graded_files[0].command == "compare")
            )
        say(f"Report: {printable(str(page))}")
    return _EXIT_STATUS[result.verdict]


def table_line(table: TableFile, *, skip_equal: bool = False, can_skip: bool = False) -> str:
    line = f"Table: {printable(str(table.path))} ({counted(table.rows, 'row')}, {_size_text(table.size)}"
    if skip_equal:
        return f"{line}, without equal rows)"
    if can_skip and table.size > _LARGE_TABLE:
        return f"{line}; compare --skip-equal leaves out equal rows)"
    return f"{line})"


def _size_text(size: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{max(size / 1e3, 1):.0f} kB"


def say(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
