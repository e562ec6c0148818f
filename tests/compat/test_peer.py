"""Each command, option, config key and public name of mindstudio-probe is offered, or is refused by name and listed.

peer.json is what tools/walk_peer.py found in the real one. `make test-peer` walks it again.
"""

import argparse
import importlib
import inspect
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from probe import ProbeError, cli
from probe.config.recording import load_config
from probe.monitor.config import load_monitor_config
from probe.monitor.trainer_mon import config as trainer_mon
from tests.support.forked import run_forked

ROOT = Path(__file__).parents[2]
PEER = json.loads(Path(__file__).with_name("peer.json").read_text())
NOT_OFFERED = (ROOT / "docs/migration.md").read_text().partition("## Not offered")[2].partition("\n## ")[0]


def is_listed(name):
    return re.search(rf"`(?:\w+[: ] ?)?{re.escape(name)}`", NOT_OFFERED) is not None


@pytest.mark.slow
def test_the_list_is_what_the_installed_peer_has(tmp_path):
    if not (python := os.environ.get("PROBE_PEER_PYTHON")):
        pytest.skip("needs mindstudio-probe in an environment of its own; run `make test-peer`")
    subprocess.run([python, ROOT / "tools/walk_peer.py", tmp_path / "peer.json"], check=True, cwd=tmp_path)
    assert json.loads((tmp_path / "peer.json").read_text()) == PEER


@pytest.mark.parametrize("command", PEER["commands"])
def test_commands_and_their_options(command, capsys):
    def is_refused(*words):
        status = cli.main([command, *words])
        said = re.search(
            rf"{re.escape(words[-1] if words else command)}.* is not offered: \S+", capsys.readouterr().err
        )
        return status == 2 and said is not None

    (choice,) = (action for action in cli.make_parser()._actions if isinstance(action, argparse._SubParsersAction))
    if command not in choice.choices:
        assert is_refused() and is_listed(command)
        return
    ours = {option for action in choice.choices[command]._actions for option in action.option_strings}
    for option in set(PEER["commands"][command]) - ours:
        assert is_refused(option) and is_listed(option), option


def test_an_option_that_means_something_else_here(capsys):
    assert cli.main(["acc_check", "-api_info", "dump.json", "-j"]) == cli.main(["compare", "a", "b", "-m", "atb"]) == 2
    said = capsys.readouterr().err
    assert "--jit_compile of acc_check is not offered" in said and "mode 'atb' is not offered" in said


def nested(path, value):
    first, _, rest = path.partition(".")
    return {first: nested(rest, value) if rest else value}


def complaint(load, config):
    try:
        load(config)
    except ProbeError as error:
        return str(error)
    return ""


@pytest.mark.parametrize(
    ("owner", "load"),
    [
        ("PrecisionDebugger", load_config),
        ("TrainerMon", trainer_mon.load_config),
        ("TrainerMonitorV2", load_monitor_config),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_config_keys(owner, load):
    for path in PEER["keys"][owner]:
        block, _, key = path.rpartition(".")
        task = {"task": block} if owner == "PrecisionDebugger" and block else {}
        said = complaint(load, nested(path, True) | task)
        assert "Unknown key" not in said, said
        if "not offered" in said or "only mindstudio-probe has" in said:
            assert is_listed(block or key), path


def walk_our_names():
    """In a fork, since importing `probe.compat` cannot be undone."""
    importlib.import_module("probe.compat")
    for path, theirs in PEER["signatures"].items():
        module, _, name = path.rpartition(".")
        try:
            ours = getattr(importlib.import_module(module), name)
        except ImportError as error:
            assert re.search(rf"has no {path}: \w+", str(error)) and is_listed(name), error
            continue
        assert_takes(ours, theirs["parameters"], path)
        for method, parameters in theirs["methods"].items():
            if hasattr(ours, method):
                assert_takes(getattr(ours, method), parameters, f"{path}.{method}")
            else:
                with pytest.raises(AttributeError, match=f"has no {method}. To take"):
                    getattr(ours({"wg_distribution": True}), method)
                assert is_listed(method), method
    for module in ("pytorch.monitor.csv2tb", "core.config_check", "pytorch.compile_accuracy_checker.precision_checker"):
        with pytest.raises(ImportError, match=r"has no msprobe[\w.]+: .*(msprobe \w+|tensorboard)"):
            importlib.import_module(f"msprobe.{module}")
    print("all walked")


def assert_takes(function, names, path):
    """By position and by keyword."""
    ours = inspect.signature(function).parameters
    positional = [name for name, p in ours.items() if p.kind is p.POSITIONAL_OR_KEYWORD and name != "self"]
    assert set(names) <= set(ours) and len(positional) >= len(names), path
    assert all(own == name or name not in positional for own, name in zip(positional, names, strict=False)), path


def test_public_names_and_their_signatures(tmp_path):
    ending = run_forked(walk_our_names, tmp_path)
    assert ending.out == "all walked\n", ending
