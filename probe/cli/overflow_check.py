"""`msprobe overflow_check`."""

import argparse
import functools

from probe.cli import dump_paths, verdicts
from probe.cli.verdicts import Commands


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "overflow_check", help="find where the first NaN or Inf was made", epilog=verdicts.EPILOG
    )
    dump_paths.add_single(parser)
    verdicts.add_options(parser)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from probe.analysis.overflow import check_overflow

    return verdicts.run(functools.partial(check_overflow, dump_paths.get(arguments, "dump")), arguments)
