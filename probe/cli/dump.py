"""The arguments of `msprobe dump`."""

import argparse

from probe.cli.verdicts import Commands
from probe.errors import ProbeError


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "dump",
        help="run an unedited program under the probe",
        usage="msprobe dump [options] (SCRIPT | -m MODULE) [ARGS ...]",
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
        help="what divides the steps: optimizer.step() (default), or each call of the model",
    )
    add("--exit-after", action="store_true", help="end the program once the last wanted step is written")
    add("--overwrite", action="store_true", default=None, help="replace step files that exist")
    add("--max-bytes", metavar="SIZE", help="end recording when the dump reaches this size, such as 20GB")
    add("--compress", action="store_true", default=None, help="compress tensors, without loss")
    add("--force-eager", action="store_true", default=None, help="run torch.compile code eagerly, to see inside it")
    add("--npu-fallback", action="store_true", default=None, help="run a torch_npu script without an NPU")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    add("script", metavar="SCRIPT", nargs=argparse.REMAINDER, help="the script, and its arguments")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from probe.config.recording import KEYS, load_config
    from probe.launch import Plan, command

    script = arguments.script[1:] if arguments.script[:1] == ["--"] and not arguments.module else arguments.script
    words = (arguments.module or []) + script
    if not words:
        raise ProbeError("Nothing to run. Give a script, as in `msprobe dump train.py`, or -m MODULE.")
    overrides = {key: value for key, value in vars(arguments).items() if key in KEYS}
    plan = Plan(
        program=words[0],
        is_module=bool(arguments.module),
        arguments=words[1:],
        config=load_config(arguments.config, **overrides, auto_step=False),
        names_folder=arguments.dump_path is not None,
        seed=arguments.seed,
        rm_dropout=arguments.rm_dropout,
        from_start=arguments.from_start,
        step_on=arguments.step_on,
        exit_after=arguments.exit_after,
    )
    return command.run(plan)
