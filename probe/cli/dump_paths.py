"""A dump's path as an argument: by position, or after one of mindstudio-probe's flags."""

import argparse
from typing import Any

from probe.errors import ProbeError


class _Once(argparse.Action):
    """Stores a path, and refuses a second one for the same dump."""

    def __call__(self, parser: argparse.ArgumentParser, given: argparse.Namespace, value: Any, _: Any = None) -> None:
        store(parser, given, self.dest, value)


def store(parser: argparse.ArgumentParser, given: argparse.Namespace, name: str, path: str) -> None:
    if getattr(given, name) is not None:
        parser.error(f"{name.upper()} is given twice. Give the dumps either all by position or all by flag.")
    setattr(given, name, path)


def add(parser: argparse.ArgumentParser, name: str, text: str, *flags: str) -> None:
    # With nargs="?", Python before 3.12 would refuse an option between two paths.
    parser.add_argument(name, metavar=name.upper(), action=_Once, help=text).required = False
    parser.add_argument(*flags, dest=name, metavar=name.upper(), action=_Once, help=f"{name.upper()}, by name")


def add_single(parser: argparse.ArgumentParser, *more_flags: str) -> None:
    add(parser, "dump", "a dump folder, one step's folder or one file", "-i", "--input_path", *more_flags)


def get(arguments: argparse.Namespace, name: str) -> str:
    if (path := getattr(arguments, name)) is None:
        raise ProbeError(f"The argument {name.upper()} is required. Give the path of a dump.")
    return str(path)
