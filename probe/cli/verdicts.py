"""The options and exit statuses that the commands with a verdict share."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from probe.errors import ProbeError

if TYPE_CHECKING:
    from probe.analysis.findings import Result

    Commands = argparse._SubParsersAction[argparse.ArgumentParser]

_EXIT_STATUS = {"identical": 0, "agrees": 0, "diverged": 1, "inconclusive": 3}
EPILOG = "Exit status: 0 identical or agrees, 1 diverged, 2 bad usage or input, 3 inconclusive."


def add_output_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of text")
    parser.add_argument("-o", "--output", metavar="DIR", type=Path, help="also write the result to DIR/result.json")


def deliver(result: Result, arguments: argparse.Namespace) -> int:
    from probe.report.verdict import as_json, as_text

    print(as_json(result) if arguments.json else as_text(result))
    if arguments.output is not None:
        try:
            arguments.output.mkdir(parents=True, exist_ok=True)
            (arguments.output / "result.json").write_text(as_json(result) + "\n")
        except OSError as error:
            raise ProbeError(f"Cannot write to {arguments.output}: {error.strerror}. Give another -o.") from error
    return _EXIT_STATUS[result.verdict]
