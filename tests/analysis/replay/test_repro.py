"""`msprobe export --repro`."""

import ast
import contextlib
import dataclasses
import runpy
import sys

import pytest
import torch
import torch.nn.functional as F

from probe.analysis.replay.reproducer import _reproducer
from probe.cli import main
from tests.support.kernel_faults import Kernels, aten, backward, randn, record, replays, scaled, tanh_gelu


def program():
    x, weight = randn(6, 8, grad=True), randn(8, 8, grad=True)
    with torch.autocast("cpu"):
        hidden = F.linear(F.gelu(x.T[:, None, 1:5].flatten(1).T, approximate="none"), weight=weight)
    backward(torch.cat([hidden, hidden.exp()], dim=-1).to("cpu", torch.float32).clamp(max=float("inf")))
    F.batch_norm(x, torch.zeros(8), torch.ones(8), training=True)


def run(folder, monkeypatch, kernels=None):
    monkeypatch.setattr(sys, "argv", ["repro.py"])
    with pytest.raises(SystemExit) as ending, Kernels(kernels) if kernels else contextlib.nullcontext():
        runpy.run_path(str(folder / "repro.py"), run_name="__main__")
    return ending.value.code


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("Functional.gelu.0.forward", {aten.gelu: tanh_gelu}),
        ("Functional.linear.0.backward", {aten.mm: scaled(1.02)}),
    ],
)
def test_the_script_shows_the_error_where_the_kernel_is_faulty(tmp_path, monkeypatch, capsys, name, kernels):
    record(tmp_path / "dump", program, kernels)
    assert main(["export", str(tmp_path / "dump"), name, "--repro", str(tmp_path)]) == 0
    assert run(tmp_path, monkeypatch, kernels) == 1
    assert "Reproduced." in capsys.readouterr().out
    assert run(tmp_path, monkeypatch) == 0
    assert "Not reproduced" in capsys.readouterr().out
    tree = ast.parse((tmp_path / "repro.py").read_text())
    imported = {getattr(node, "module", node.names[0].name) for node in tree.body if hasattr(node, "names")}
    assert imported == {"sys", "pathlib", "torch"}


def test_the_script_of_every_op_computes_what_was_recorded(tmp_path, monkeypatch, capsys):
    names = [name for name in replays(record(tmp_path / "dump", program)) if "randn" not in name]
    assert len(names) > 20
    for name in names:
        assert main(["export", str(tmp_path / "dump"), name, "--repro", str(tmp_path), "--overwrite"]) == 0
        assert run(tmp_path, monkeypatch) == 0
        lines = capsys.readouterr().out.splitlines()
        recorded = [line.removesuffix(" in the recorded run") for line in lines if "in the recorded run" in line]
        assert recorded
        assert recorded == [line.removesuffix(" here, on cpu") for line in lines if "here, on" in line], name


def test_text_from_the_dump_stays_text(tmp_path):
    text = "'''\"\"\"\nraise SystemExit('ran') # $call\\"
    einsum, _ = replays(record(tmp_path, lambda: torch.einsum("i->", randn(3))))["Torch.einsum.0.forward"]
    script, _ = _reproducer(dataclasses.replace(einsum, name=text), None, [{text: text, "matmul_precision": text}])
    constants = {"__name__": "repro"}
    exec(script, constants)
    assert constants["RECORD"].startswith(text)
    assert not any(isinstance(node, ast.Raise) for node in ast.walk(ast.parse(script)))


def test_refusals_name_the_remedy(tmp_path, capsys):
    def export(dump, name):
        return main(["export", str(tmp_path / dump), name, "--repro", str(tmp_path / "out")]), capsys.readouterr().err

    record(tmp_path / "statistics", program, task="statistics")
    record(tmp_path / "tensor", program)
    for dump, name, words in [("statistics", "gelu", "--task tensor"), ("tensor", "randn.0", "random")]:
        status, message = export(dump, name)
        assert (status, words in message) == (2, True)
    assert not (tmp_path / "out").exists()
    assert export("tensor", "gelu") == (0, "")
    assert "--overwrite" in export("tensor", "gelu")[1]
