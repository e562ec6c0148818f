"""`msprobe compare`."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from probe.cli import verdicts

if TYPE_CHECKING:
    from probe.cli.verdicts import Commands


def register(commands: Commands) -> None:
    parser = commands.add_parser("compare", help="find where two dumps part", epilog=verdicts.EPILOG)
    add = parser.add_argument
    add("target", metavar="TARGET", help="the dump of the run under test")
    add("golden", metavar="GOLDEN", help="the dump of the trusted run")
    add("--bitwise", action="store_true", help="find the first bit that differs, to chase nondeterminism")
    add("--baseline", metavar="DUMP", help="a known-good run in the target's precision, as the measure of noise")
    add("-cm", "--module-mapping", metavar="FILE", help="YAML of `target: golden` for renamed modules")
    add("-dm", "--tensor-mapping", metavar="FILE", help="YAML of `target: golden` for records or single tensors")
    add("--no-replay", dest="replay", action="store_false", help="do not recompute ops from tensor dumps")
    verdicts.add_output_options(parser)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from probe.analysis.compare import compare_dumps

    options = {
        key: getattr(arguments, key) for key in ("bitwise", "baseline", "module_mapping", "tensor_mapping", "replay")
    }
    return verdicts.deliver(compare_dumps(arguments.target, arguments.golden, **options), arguments)
