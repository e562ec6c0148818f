"""The options, output and exit statuses that the commands with a verdict share."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from probe.text import printable

if TYPE_CHECKING:
    from probe.analysis.findings import Result

    Commands = argparse._SubParsersAction[argparse.ArgumentParser]

_EXIT_STATUS = {"identical": 0, "agrees": 0, "diverged": 1, "inconclusive": 3}
EPILOG = "Exit status: 0 identical or agrees, 1 diverged, 2 bad usage or input, 3 inconclusive."


def add_output_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON object instead of text")
    add(
        "-o", "--output", "--output_path", metavar="DIR", type=Path, help="also write a page, a CSV and the JSON to DIR"
    )
    add("--xlsx", action="store_true", help="also write the table for Excel; without -o, to ./output")


def wants_report(arguments: argparse.Namespace) -> bool:
    """Ask before the work, which may be long: a folder that cannot be written is refused."""
    if (folder := _folder(arguments)) is not None:
        from probe.report.files import refuse_unwritable

        refuse_unwritable(folder)
    return folder is not None


def deliver(result: Result, arguments: argparse.Namespace) -> int:
    from probe.report.verdict import as_json, as_text

    try:
        say(as_json(result) if arguments.json else as_text(result, sys.stdout))
    finally:  # a reader who has seen enough, as `head` has, still gets the files
        if (folder := _folder(arguments)) is not None:
            from probe.report.files import write_report

            page = write_report(result, folder, xlsx=arguments.xlsx)
    if folder is not None and not arguments.json:
        say(f"Report: {printable(str(page))}")
    return _EXIT_STATUS[result.verdict]


def _folder(arguments: argparse.Namespace) -> Path | None:
    return arguments.output or (Path("output") if arguments.xlsx else None)


def say(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
