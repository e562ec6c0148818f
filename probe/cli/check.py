"""`msprobe check`."""

import argparse
import functools

from probe.cli import dump_paths, show, verdicts
from probe.cli.verdicts import Commands


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "check", aliases=["acc_check"], help="replay each op in float64; needs no golden run", epilog=verdicts.EPILOG
    )
    dump_paths.add_single(parser, "-api_info", "--api_info_file")
    show.add_place_options(parser)
    add = parser.add_argument
    add("--device", default="cpu", help="run the recorded inputs on this device, such as cuda:0, and judge its results")
    for colour, purpose in (("white", "check only"), ("black", "leave out")):
        text = f"{purpose} these ops or modules, such as gelu,model.layers.3; may be repeated"
        add(
            f"--{colour}-list", f"--{colour}_list", action="extend", type=_names, default=[], metavar="NAMES", help=text
        )
    verdicts.add_options(parser)
    parser.set_defaults(run=_run)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _run(arguments: argparse.Namespace) -> int:
    from probe.analysis.check import check_dump

    options = {key: getattr(arguments, key) for key in ("device", "white_list", "black_list", "step", "rank")}
    return verdicts.run(functools.partial(check_dump, dump_paths.get(arguments, "dump"), **options), arguments)
