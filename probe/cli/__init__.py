"""The `msprobe` command. Each file here parses one command's arguments, and imports its work only to run it."""

import argparse
import os
import sys
from collections.abc import Sequence

from probe.cli import anomalies, check, compare, dump, export, graph_visualize, overflow_check, refusals, show
from probe.errors import ProbeError, printable

_COMMANDS = (dump, compare, check, overflow_check, show, export, anomalies, graph_visualize)


class _Version(argparse.Action):
    """`--version`. It looks the release up only when asked, since that is slow."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        from probe.release import VERSION

        print(f"precision-probe {VERSION}")
        parser.exit()


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="msprobe",
        description="Two runs of a PyTorch model disagree: find the op that is to blame.",
        epilog="Start with `msprobe dump -o DIR SCRIPT` for each run, then `msprobe compare TARGET GOLDEN`.",
    )
    parser.add_argument("-V", "--version", action=_Version, nargs=0, help="print the release")
    parser.set_defaults(owns_stdout=True)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    try:
        refusals.refuse_what_is_lacking(sys.argv[1:] if argv is None else argv)
        arguments = make_parser().parse_args(argv)
        status = int(arguments.run(arguments))
        if arguments.owns_stdout:
            sys.stdout.flush()  # so that a closed pipe is met here
        return status
    except ProbeError as error:
        print(f"msprobe: error: {printable(str(error))}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
