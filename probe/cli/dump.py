"""The arguments of `msprobe dump`."""

import argparse
import os
from typing import Literal

from probe.cli.verdicts import Commands
from probe.errors import ProbeError


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "dump",
        help="run an unedited job under the probe",
        usage="msprobe dump [options] (SCRIPT | -m MODULE | -- COMMAND) [ARGS ...]",
        allow_abbrev=False,  # or the program's own `--s` would be refused as ambiguous
        epilog="Options beat the config file. The exit status is the program's.",
    )
    add = parser.add_argument
    add("-c", "--config", metavar="FILE", help="a config in JSON or YAML")
    add("-o", "--output", dest="dump_path", metavar="DIR", help="where to write (default: ./dump)")
    add("--task", help="statistics (default), tensor, tokens, structure, overflow_check or acc_check")
    add("--level", help="mix (default), L0 for modules only, or L1 for ops only")
    add("--step", action="append", metavar="STEPS", help="steps to record, such as 0,4-6 (default: all)")
    add("--rank", action="append", metavar="RANKS", help="ranks to record (default: all)")
    add("--list", action="append", metavar="NAME", help="record only what has this in its name; may be repeated")
    add("--seed", type=int, metavar="N", help="call seed_all(N) first")
    add("--rm-dropout", action="store_true", help="run every dropout with p = 0")
    add("--from-start", action="store_true", help="also record what runs before the first module call")
    add(
        "--step-on",
        choices=("optimizer", "forward"),
        default="optimizer",
        help="what divides the steps: the update of each iteration (default), or each call of the model",
    )
    add("--exit-after", action="store_true", help="end the program once the last wanted step is written")
    add("--overwrite", action="store_true", default=None, help="replace step files that exist")
    add("--max-bytes", metavar="SIZE", help="end recording when the dump reaches this size, such as 20GB")
    add("--compress", action="store_true", default=None, help="compress tensors, without loss")
    add("--inside-compiled", action="store_true", default=None, help="record the modules inside torch.compile code")
    add("--force-eager", action="store_true", default=None, help="run torch.compile code eagerly, without its backend")
    add("--npu-fallback", action="store_true", default=None, help="run a torch_npu script without an NPU")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    add(
        "script",
        metavar="SCRIPT",
        nargs=argparse.REMAINDER,
        help="the script, or -- and any command; then its arguments",
    )
    parser.set_defaults(run=_run, owns_stdout=False)  # the program may replace, close or detach it


def _run(arguments: argparse.Namespace) -> int:
    from probe.config.recording import KEYS, load_config
    from probe.launch import Plan, command, launched_rank

    has_dashes = arguments.script[:1] == ["--"] and not arguments.module
    words = arguments.script[1:] if has_dashes else (arguments.module or []) + arguments.script
    if not words:
        raise ProbeError("Nothing to run. Give a script, as in `msprobe dump train.py`, -m MODULE or -- COMMAND.")
    kind: Literal["script", "module", "command"] = "module" if arguments.module else "script"
    if has_dashes and not _is_script(words[0]):
        kind = "command"
    place = launched_rank()
    overrides = {key: value for key, value in vars(arguments).items() if key in KEYS}
    plan = Plan(
        program=words[0],
        kind=kind,
        arguments=words[1:],
        config=load_config(arguments.config, **overrides, auto_step=False),
        names_folder=arguments.dump_path is not None,
        rank=None if place is None else place[0],
        seed=arguments.seed,
        rm_dropout=arguments.rm_dropout,
        from_start=arguments.from_start,
        step_on=arguments.step_on,
        exit_after=arguments.exit_after,
    )
    return command.run(plan)


def _is_script(word: str) -> bool:
    """Whether this is Python's to run, although it follows `--`."""
    import shutil

    if word.endswith((".py", ".pyc", ".pyz", ".zip")):
        return os.path.exists(word) or not shutil.which(word)  # noqa: PTH110 - never raises
    return os.path.exists(word) and not shutil.which(word) and not word.endswith((".sh", ".bash"))  # noqa: PTH110
