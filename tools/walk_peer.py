"""Writes, to a JSON file, what the installed mindstudio-probe offers its PyTorch users. Run it in that environment.

It only calls the peer and watches: the help of its commands, the keys that it looks up in a config, and the signatures
of its public names. tests/compat/ holds precision-probe to the result.
"""

import contextlib
import importlib.metadata
import inspect
import io
import json
import os
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from msprobe import pytorch as peer
from msprobe.core.monitor_v2.trainer import TrainerMonitorV2
from msprobe.msprobe import main

TASKS = ("statistics", "tensor", "structure", "acc_check", "nan_check")
MONITORS = ("module", "weight_grad", "optimizer", "param", "cc")


def in_a_fork(function, *arguments):
    """The peer keeps one debugger for each process, and its commands exit."""
    result = Path("result.json")
    if not (child := os.fork()):
        try:
            result.write_text(json.dumps(function(*arguments)))
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    try:
        return json.loads(result.read_text())
    finally:
        result.unlink()


def help_of(*words):
    sys.argv, text = ["msprobe", *words, "-h"], io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.suppress(SystemExit):
        main()
    return text.getvalue()


def commands():
    listed = in_a_fork(help_of).partition("Commands:")[2].partition("\n\n")[0]
    dump = next(Path("statistics").glob("step0/*/dump.json"))  # two commands choose their options by its framework
    found = {}
    for command in re.findall(r"^  (\w+)", listed, re.M):
        text = in_a_fork(help_of, command, *(["-api_info", str(dump)] if "acc_check" in command else []))
        spellings = re.findall(r"^ +(-[\w-]+)(?:, +(--[\w-]+))?", text, re.M)
        found[command] = sorted({option for pair in spellings for option in pair} - {"", "-h", "--help"})
    return found


def keys_looked_up(config, use):
    """The keys, by their path, that `use` asks a config file for."""
    asked = set()

    class Watched(dict):
        def __init__(self, content, path=""):
            inner = {k: Watched(v, f"{path}{k}.") for k, v in content.items() if isinstance(v, dict)}
            super().__init__(content | inner)
            self.path = path

        def get(self, key, default=None):
            asked.add(f"{self.path}{key}")
            return super().get(key, default)

    def load(file, real=json.load, **options):
        content = real(file, **options)
        return Watched(content) if content == config else content

    Path("config.json").write_text(json.dumps(config))
    with mock.patch("json.load", load), contextlib.suppress(Exception):  # a task may need hardware
        use("config.json", model := torch.nn.Linear(2, 2), torch.optim.Adam(model.parameters()))
    return sorted(asked)


def record(file, model, optimizer):
    debugger = peer.PrecisionDebugger(file)
    debugger.start(model)
    model(torch.ones(2))
    debugger.stop()
    debugger.step()


def watch(file, model, optimizer):
    peer.TrainerMon(file, params_have_main_grad=False).set_monitor(model, optimizer)


def watch_v2(file, model, optimizer):
    TrainerMonitorV2(file).start(model, optimizer)


def config_keys():
    configs = [{"task": task, "dump_path": task, "level": "L1", task: {"list": []}} for task in TASKS]
    v2 = {"framework": "pytorch", "monitors": {name: {"enabled": True} for name in MONITORS}}
    return {
        "PrecisionDebugger": sorted({key for config in configs for key in in_a_fork(keys_looked_up, config, record)}),
        "TrainerMon": in_a_fork(keys_looked_up, {"wg_distribution": True, "cc_distribution": {"enable": True}}, watch),
        "TrainerMonitorV2": in_a_fork(keys_looked_up, v2, watch_v2),
    }


def parameters(function):
    """None for a name that this build lacks."""
    if not callable(function):
        return None
    listed = inspect.signature(function).parameters.values()
    return [p.name for p in listed if p.name != "self" and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]


def signatures():
    exported = {
        f"msprobe.pytorch.{name}": value
        for name, value in vars(peer).items()
        if not name.startswith("_") and (callable(value) or value is None)
    }
    exported["msprobe.core.monitor_v2.trainer.TrainerMonitorV2"] = TrainerMonitorV2
    found = {}
    for name, value in sorted(exported.items()):
        members = inspect.getmembers(value, callable) if inspect.isclass(value) else []
        methods = {method: parameters(member) for method, member in members if not method.startswith("_")}
        found[name] = {"parameters": parameters(value), "methods": methods}
    return found


if __name__ == "__main__":
    output = Path(sys.argv[1]).absolute()
    os.environ["COLUMNS"] = "200"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        surface = {"release": importlib.metadata.version("mindstudio-probe"), "keys": config_keys()}
        surface |= {"commands": commands(), "signatures": signatures()}
    output.write_text(json.dumps(surface, indent=1) + "\n")
