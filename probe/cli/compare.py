"""`msprobe compare`."""

import argparse
import functools

from probe.cli import dump_paths, verdicts
from probe.cli.verdicts import Commands
from probe.errors import ProbeError


def register(commands: Commands) -> None:
    parser = commands.add_parser("compare", help="find where two dumps part", epilog=verdicts.EPILOG)
    add = parser.add_argument
    dump_paths.add(parser, "target", "the dump of the run under test", "-tp", "--target_path")
    dump_paths.add(parser, "golden", "the dump of the trusted run", "-gp", "--golden_path")
    add("--step", metavar="STEPS", help="only these steps of the target, such as 0,4-6")
    add("--rank", metavar="RANKS", help="only these ranks")
    add("--bitwise", action="store_true", help="find the first bit that differs, to chase nondeterminism")
    add("--baseline", metavar="DUMP", help="a known-good run in the target's precision, as the measure of noise")
    add("-cm", "--module-mapping", "--cell_mapping", metavar="FILE", help="YAML of `target: golden` for modules")
    add("-dm", "--tensor-mapping", "--data_mapping", metavar="FILE", help="the same for records or single tensors")
    add("--shard-mapping", metavar="FILE", help="YAML of `tensor: placement`, against a golden of one process")
    add("--no-replay", dest="replay", action="store_false", help="do not recompute ops from tensor dumps")
    add("-fm", "--fuzzy_match", action="store_true", help="always on: calls are paired whatever their counts")
    add("-da", "--diff_analyze", action="store_true", help="always on: the first cause comes first")
    add("-m", "--mode", default="auto", help="auto, which is mindstudio-probe's mode for dumps of PyTorch")
    verdicts.add_options(parser)
    add("--skip-equal", action="store_true", help="leave the rows that are plainly equal out of the CSV and the xlsx")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from probe.analysis.compare import compare_runs

    if arguments.mode != "auto":
        raise ProbeError(
            f"mindstudio-probe's mode {arguments.mode!r:.60} is not offered: record the PyTorch model in eager mode "
            "with `msprobe dump`, and compare without --mode."
        )
    names = ("bitwise", "baseline", "module_mapping", "tensor_mapping", "shard_mapping", "replay", "step", "rank")
    options = {name: getattr(arguments, name) for name in names}
    target, golden = dump_paths.get(arguments, "target"), dump_paths.get(arguments, "golden")
    return verdicts.run(functools.partial(compare_runs, target, golden, **options), arguments)
