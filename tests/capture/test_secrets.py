"""No secret reaches a dump or a report, and none is blamed. All secrets here are made up."""

import base64
import json
import os
import re
import subprocess
import zlib

import pytest

from probe import cli, open_dump, redaction
from tests.support.forked import msprobe, run_forked

PROGRAM = """
import os, sys, torch
from torch import nn
from tests.support.kernel_faults import Kernels, aten, scaled
own = "MADEUP" + os.environ["RUN"]

class Net(nn.Module):
    def forward(self, x, anything, api_key=None, **rest):
        if "fails" in rest:
            raise ValueError(f"no access to https://me:{own}@example.invalid with {anything}")
        return nn.functional.gelu(x), f"token={own}"

net, x = Net(), torch.linspace(-1, 1, 8)
with Kernels({aten.gelu: scaled(1.1)} if os.environ["RUN"] == "faulty" else {}):
    net(x, sys.argv[2], api_key="MADEUP-literal", max_new_tokens=8, mode="greedy")
    net(x, os.environ["ACME_API_KEY"], own, headers={"Cookie": own}, urls=[sys.argv[3]])
    net(x, {f"https://example.invalid/?sig={own}{n}": x + n for n in range(2)})
    try:
        net(x, sys.argv[2], fails=True)
    except ValueError:
        pass
"""


def record(folder, run, *, redacts=True):
    def dump():
        os.environ.update(RUN=run, ACME_API_KEY=f"MADEUP-variable-{run}" if redacts else "plain")
        if not redacts:  # as 0.1.0 wrote it
            redaction.is_secret = lambda *_: False
            redaction._marked = lambda content, _: content
        arguments = ["--hf-token", f"MADEUP-option-{run}", f"https://me:MADEUP{run}@example.invalid", "--max-tokens=8"]
        return cli.main(["dump", "-o", run, "train.py", *arguments])

    program = PROGRAM if redacts else PROGRAM.replace(", own, headers", ", api_key=own, headers")
    (folder / "train.py").write_text(program)
    assert run_forked(dump, folder).status == 0
    return folder / run


def unpacked(path):
    """A page may hold its data compressed."""
    data = path.read_bytes()
    if path.suffix == ".html":
        packed = re.findall(rb"[A-Za-z0-9+/=]{300,}", data)
        data += b"".join(zlib.decompress(base64.b64decode(blob), 47) for blob in packed)
        assert b"greedy" in data
    return data


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secrets")
    for run in ("golden", "healthy", "faulty"):
        record(folder, run)
    return folder


def test_a_dump_holds_no_secret_and_all_else(runs):
    assert b"MADEUP" not in (runs / "golden/step0/rank0.h5").read_bytes()
    dump = open_dump(runs / "golden")
    first, _, by_url, failed = (record for record in dump.records() if record.kind == "module")
    assert [first.inputs[slot] for slot in ("api_key", "max_new_tokens", "mode")] == [redaction.MARK, 8, "greedy"]
    assert [info.mean for slot, info in by_url.inputs.items() if "sig" in slot] == pytest.approx([0, 1], abs=1e-6)
    assert failed.error == "ValueError: no access to https://me:<redacted>@example.invalid with <redacted>"
    assert dump.notes == []


def test_runs_that_differ_in_their_secrets_alone_are_identical(runs):
    assert json.loads(msprobe("compare", "healthy", "golden", "--json", cwd=runs).out)["verdict"] == "identical"


def test_the_next_command_takes_its_secrets_from_variables(runs):
    suspect, *_ = json.loads(msprobe("compare", "faulty", "golden", "--json", cwd=runs).out)["suspects"]
    assert (suspect["op"], suspect["cause"]) == ("Functional.gelu", "computation")
    assert suspect["command"].endswith("# first set HF_TOKEN and SECRET")
    script = 'msprobe() { printf "%s\\n" "$@"; }; ' + suspect["command"]
    ran = subprocess.run(["/bin/sh", "-c", script], env={"HF_TOKEN": "a b", "SECRET": "c"}, capture_output=True)
    assert b"\ntrain.py\n--hf-token\na b\nhttps://me:c@example.invalid\n--max-tokens=8\n" in ran.stdout


def test_nothing_that_is_made_from_an_older_dump_holds_its_secrets(runs, tmp_path):
    older = record(tmp_path, "faulty", redacts=False)
    assert (older / "step0/rank0.h5").read_bytes().count(b"MADEUP") > 8
    compared = msprobe("compare", older, runs / "golden", "-o", "report", cwd=tmp_path)
    shown = msprobe("show", older, "*", cwd=tmp_path)
    assert (compared.status, shown.status) == (1, 0) and "First suspect: Functional.gelu" in compared.out
    assert "greedy" in shown.out and "MADEUP" not in compared.out + shown.out
    files = list((tmp_path / "report").iterdir())
    assert len(files) >= 3 and [file.name for file in files if b"MADEUP" in unpacked(file)] == []


def test_a_registered_function_and_save_keep_no_secret(tmp_path):
    def program():
        import types

        import torch

        from probe import PrecisionDebugger

        hub, secret = types.SimpleNamespace(fetch=lambda x, password: x + 1), "MADEUP".ljust(9, "x")
        PrecisionDebugger.register_custom_api(hub, "fetch", "Hub")
        with PrecisionDebugger(dump_path=tmp_path).record() as debugger:
            hub.fetch(torch.ones(2), secret), hub.fetch(torch.ones(2), password=secret)
            debugger.save(secret, "api_key")

    assert run_forked(program).status == 0
    assert sum(redaction.MARK in map(str, record.inputs.values()) for record in open_dump(tmp_path).records()) == 3
    assert b"MADEUPxxx" not in (tmp_path / "step0/rank0.h5").read_bytes()
