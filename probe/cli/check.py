"""`msprobe check`, and the two commands of mindstudio-probe that do its work."""

import argparse
import functools
import itertools
from pathlib import Path
from typing import Any

from probe.cli import dump_paths, show, verdicts
from probe.cli.verdicts import Commands
from probe.errors import ProbeError


class _Devices(argparse.Action):
    """Takes one device, or the numbers of several cards. A word after those is the dump."""

    def __call__(self, parser: argparse.ArgumentParser, given: argparse.Namespace, words: Any, _: Any = None) -> None:
        count = 1 + len(list(itertools.takewhile(str.isdecimal, words[1:]))) if words[0].isdecimal() else 1
        given.device = words[:count]
        for word in words[count:]:
            dump_paths.store(parser, given, "dump", word)


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "check", aliases=["acc_check"], help="replay each op in float64; needs no golden run", epilog=verdicts.EPILOG
    )
    _add_options(parser, splits=1)
    parser = commands.add_parser(
        "multi_acc_check", help="the same, with the ops shared among several processes", epilog=verdicts.EPILOG
    )
    _add_options(parser, splits=8)


def _add_options(parser: argparse.ArgumentParser, *, splits: int) -> None:
    dump_paths.add_single(parser, "-api_info", "--api_info_file")
    show.add_place_options(parser)
    add = parser.add_argument
    text = "run the recorded inputs on this device, such as cuda:0, and judge its results"
    text += "; or on the cards with these numbers"
    add("-d", "--device", metavar="D", action=_Devices, nargs="+", default=["cpu"], help=text)
    for colour, purpose in (("white", "check only"), ("black", "leave out")):
        text = f"{purpose} these ops or modules, such as gelu,model.layers.3; may be repeated"
        add(
            f"--{colour}-list", f"--{colour}_list", action="extend", type=_names, default=[], metavar="NAMES", help=text
        )
    add("-config", "--config_path", metavar="FILE", help="a config whose acc_check block has more of such names")
    text = f"share each file's ops among N processes, at most one for each core ({splits})"
    add("-n", "--num_splits", type=int, default=splits, metavar="N", help=text)
    verdicts.add_options(parser)
    add("--out_path", dest="output", metavar="DIR", type=Path, help="the same as -o")
    parser.set_defaults(run=_run)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _run(arguments: argparse.Namespace) -> int:
    from probe.analysis.check import check_dump
    from probe.analysis.jobs import cores
    from probe.config.recording import load_config

    if arguments.num_splits < 1:
        raise ProbeError(f"--num_splits is {arguments.num_splits}. Give a number of processes from 1.")
    if arguments.config_path is not None:
        config = load_config(arguments.config_path, task="acc_check")
        arguments.white_list += config.white_list
        arguments.black_list += config.black_list
    splits = max(min(arguments.num_splits, cores()), len(arguments.device))
    if arguments.jobs == 1:
        arguments.jobs = splits
    options = {key: getattr(arguments, key) for key in ("device", "white_list", "black_list", "step", "rank")}
    check = functools.partial(check_dump, dump_paths.get(arguments, "dump"), splits=splits, **options)
    return verdicts.run(check, arguments)
