"""The arguments of `msprobe anomalies`, and the files that it writes."""

import argparse
from pathlib import Path
from typing import Any

from probe.cli.verdicts import Commands, say
from probe.config.schema import as_numbers, parse_value
from probe.errors import ProbeError, printable, warn


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "anomalies",
        help="list a monitored run's earliest anomalies, over all ranks",
        epilog="Exit status: 0 done, 2 bad usage or input, 3 none found, but nothing was judged or a file is damaged.",
    )
    add = parser.add_argument
    add("folder", nargs="?", metavar="DIR", type=Path, help="the monitor's output_dir")
    add("-d", "--data_path", metavar="DIR", type=Path, help="the same")
    add("-o", "--out_path", "--output", metavar="DIR", type=Path, help="for anomaly_analyse.json; by default, DIR")
    add("-k", "--topk", type=int, default=8, metavar="K", help="how many to list (8)")
    add("-s", "--step", default="", metavar="STEPS", help='only these steps: "[1, 2]" or 100-200')
    add(
        "--rule",
        action="append",
        default=[],
        metavar="NAME[:ARG=VALUE,...]",
        help="judge the recorded statistics by this rule, such as AnomalyTurbulence:threshold=5; may be repeated",
    )
    add("-c", "--config", type=Path, help="judge them by the rules of this monitor config")
    add("--html", nargs="?", const=True, metavar="FILE", help="also draw the norms, by default in anomalies.html")
    add("--json", action="store_true", help="print one JSON object instead of text")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from probe.monitor.review import review_run
    from probe.report import anomalies

    if (arguments.folder is None) == (arguments.data_path is None):
        raise ProbeError("Give the monitor's output_dir once, as in: msprobe anomalies -d ./out")
    if arguments.topk < 1:
        raise ProbeError(f"--topk must be at least 1, not {arguments.topk}.")
    path = arguments.folder or arguments.data_path
    steps = parse_value("--step", as_numbers, arguments.step.strip().removeprefix("[").removesuffix("]"))
    review = review_run(path, top=arguments.topk, steps=steps, rules=_rules(arguments))
    page = anomalies.as_page(review) if arguments.html else None  # first, since it may find more damage
    folder = arguments.out_path or review.folder
    try:
        say(anomalies.as_json(review) if arguments.json else anomalies.as_text(review))
    finally:  # a reader who has seen enough, as `head` has, still gets the files
        _write(folder / "anomaly_analyse.json", anomalies.as_analysis(review), is_optional=arguments.out_path is None)
        page_path = Path(arguments.html) if isinstance(arguments.html, str) else folder / "anomalies.html"
        if page is not None:
            _write(page_path, page)
    if page is not None and not arguments.json:
        say(f"Page: {printable(str(page_path))}")
    return 3 if not review.anomalies and (review.damaged or not review.has_judged) else 0


def _rules(arguments: argparse.Namespace) -> list[Any]:
    from probe.monitor.config import load_monitor_config

    rules = [] if arguments.config is None else list(load_monitor_config(arguments.config).alert.rules)
    if arguments.config is not None and not rules:
        raise ProbeError(f"{arguments.config} has no rules. Add them under 'alert', or use --rule.")
    for text in arguments.rule:
        name, _, rest = text.partition(":")
        pairs = [pair.partition("=") for pair in rest.split(",") if pair.strip()]
        if not all(sign for _, sign, _ in pairs):
            raise ProbeError(f"--rule {text!r} must be written like AnomalyTurbulence:threshold=5,warmup=10.")
        rules.append({"rule_name": name.strip(), "args": {key.strip(): value for key, _, value in pairs}})
    return rules


def _write(path: Path, text: str, *, is_optional: bool = False) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        message = f"Cannot write {path}: {error.strerror}. Give another folder with -o."
        if not is_optional:
            raise ProbeError(message) from None
        warn(printable(message))
