"""`msprobe show`."""

import argparse

from probe.cli.verdicts import Commands
from probe.errors import printable

PATTERN_HELP = "a record's name, a part of it, a module's path, or a glob such as '*.gelu.*.forward'"


def register(commands: Commands) -> None:
    parser = commands.add_parser("show", help="print a dump's module tree, or the records that match a pattern")
    add_dump_arguments(parser)
    # With nargs="?", Python before 3.12 would refuse an option between the dump and the pattern.
    parser.add_argument("pattern", metavar="[PATTERN]", help=PATTERN_HELP).required = False
    parser.set_defaults(run=_run)


def add_dump_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dump", metavar="DUMP", help="a dump folder, one step's folder or one file")
    add_place_options(parser)


def add_place_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--step", type=int, metavar="N", help="only this step")
    parser.add_argument("--rank", type=int, metavar="R", help="only this rank")


def _run(arguments: argparse.Namespace) -> int:
    from probe.report import show
    from probe.store.dump import as_dump, find

    dump = as_dump(arguments.dump)
    if arguments.pattern is None:
        dump.require(arguments.step, arguments.rank)
        lines = show.overview(dump, next(dump.traces(arguments.step, arguments.rank)))
    else:
        lines = show.listing(find(dump, arguments.pattern, arguments.step, arguments.rank))
    try:
        for line in lines:
            print(printable(line))
    finally:  # a note may well say why nothing matched
        for note in dump.notes:
            print(printable(f"Note: {note}"))
    return 0
