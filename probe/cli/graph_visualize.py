"""`msprobe graph_visualize`: mindstudio-probe's command for the page."""

import argparse
import functools
from pathlib import Path

from probe.cli import dump_paths, verdicts
from probe.cli.verdicts import Commands


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "graph_visualize",
        help="write the page of one dump, or of a comparison",
        epilog=f"{verdicts.EPILOG} One dump without -oc is only drawn, and gives 0.",
    )
    add = parser.add_argument
    dump_paths.add(parser, "target", "the dump to draw", "-tp", "--target_path")
    dump_paths.add(parser, "golden", "a trusted dump to compare it with, if any", "-gp", "--golden_path")
    add("-o", "--output", "--output_path", metavar="DIR", type=Path, required=True, help="where to write the page")
    add("-oc", "--overflow_check", action="store_true", help="also find where the first NaN or Inf was made")
    add("-fm", "--fuzzy_match", action="store_true", help="always on: calls are paired whatever their counts")
    parser.set_defaults(run=_run, jobs=1, json=False, xlsx=False, skip_equal=False)


def _run(arguments: argparse.Namespace) -> int:
    from probe.analysis.compare import compare_runs
    from probe.analysis.overflow import check_overflow
    from probe.errors import printable
    from probe.report.files import refuse_unwritable, write_page, write_tables

    target = dump_paths.get(arguments, "target")
    if arguments.golden is None and not arguments.overflow_check:
        refuse_unwritable(arguments.output)
        result = check_overflow(target, with_grades=True)
        page = write_page(result, arguments.output)
        for table in write_tables(result, arguments.output):
            verdicts.say(verdicts.table_line(table))
        verdicts.say(f"Report: {printable(str(page))}")
        return 0
    statuses = []
    if arguments.golden is not None:
        statuses.append(verdicts.run(functools.partial(compare_runs, target, arguments.golden), arguments))
        arguments.output /= "overflow"
    if arguments.overflow_check:
        statuses.append(verdicts.run(functools.partial(check_overflow, target), arguments))
    return min(filter(None, statuses), default=0)  # a finding comes before a doubt
