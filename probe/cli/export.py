"""`msprobe export`."""

import argparse
from pathlib import Path

from probe.cli import show
from probe.cli.verdicts import Commands
from probe.errors import counted, printable


def register(commands: Commands) -> None:
    parser = commands.add_parser("export", help="write the tensors of matching records to files")
    show.add_dump_arguments(parser)
    add = parser.add_argument
    add("pattern", metavar="PATTERN", help=f"{show.PATTERN_HELP}; or one tensor's name")
    add("-o", "--output", metavar="DIR", type=Path, default=Path("export"), help="where to write (default: ./export)")
    add("--format", type=str.lower, choices=("pt", "npy"), default="pt", help="for torch.load (default) or numpy.load")
    add("--repro", metavar="DIR", type=Path, help="instead, write one op as a script that shows its error")
    add("--overwrite", action="store_true", help="replace files that exist")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from probe.report.export import export
    from probe.store.dump import find, open_dump
    from probe.store.tensor_names import TensorName

    name = TensorName.parse(arguments.pattern.removesuffix(".pt"))
    pattern = arguments.pattern if name.slot is None else name.record
    matches = find(open_dump(arguments.dump), pattern, arguments.step, arguments.rank)
    if arguments.repro is not None:
        from probe.analysis.replay.reproducer import write_repro

        print(printable(write_repro(matches, arguments.repro, overwrite=arguments.overwrite)))
        return 0
    result = export(matches, arguments.output, arguments.format, only=name, overwrite=arguments.overwrite)
    for path in result.written:
        print(printable(str(path)))
    if result.without_values:
        print(f"Note: left out {counted(result.without_values, 'tensor')} whose values were not recorded")
    return 0
