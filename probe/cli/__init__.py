"""The `msprobe` command. Each file here parses one command's arguments, and imports its work only to run it."""

import argparse
import os
import sys
from collections.abc import Sequence

from probe.cli import anomalies, check, compare, dump, export, overflow_check, show
from probe.errors import ProbeError
from probe.text import printable

_COMMANDS = (dump, compare, check, overflow_check, show, export, anomalies)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="msprobe", description="Two runs of a PyTorch model disagree: find the op that is to blame."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.register(commands)
    arguments = parser.parse_args(argv)
    try:
        status = int(arguments.run(arguments))
        if not sys.stdout.closed:
            sys.stdout.flush()  # so that a closed pipe is met here
        return status
    except ProbeError as error:
        print(f"msprobe: error: {printable(str(error))}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
