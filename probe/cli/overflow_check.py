"""`msprobe overflow_check`."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from probe.cli import dump_paths, verdicts

if TYPE_CHECKING:
    from probe.cli.verdicts import Commands


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "overflow_check", help="find where the first NaN or Inf was made", epilog=verdicts.EPILOG
    )
    dump_paths.add_single(parser)
    text = "share the ranks among N processes; 0 for all cores"
    parser.add_argument("-j", "--jobs", type=int, default=1, metavar="N", help=text)
    verdicts.add_output_options(parser)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from probe.analysis.overflow import check_overflow
    from probe.analysis.ranks.workers import run_command

    dump, itemise = dump_paths.get(arguments, "dump"), verdicts.wants_report(arguments)
    return run_command(
        lambda workers: verdicts.deliver(check_overflow(dump, jobs=workers, _itemise=itemise), arguments),
        arguments.jobs,
    )
