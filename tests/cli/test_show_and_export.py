"""`msprobe show` and `msprobe export`."""

import subprocess
import sys
from collections import OrderedDict

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

from probe import PrecisionDebugger
from probe.cli import main
from tests.support.step_files import new_writer, write_op


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    """Two steps. In the second, the input holds a NaN."""
    folder = tmp_path_factory.mktemp("cli") / "转储 1"
    model = nn.Sequential(OrderedDict(fc=nn.Linear(4, 8), mlp=nn.Sequential(nn.GELU(), nn.Linear(8, 2))))
    debugger = PrecisionDebugger(dump_path=folder, task="tensor")
    for x in (torch.ones(3, 4), torch.full((3, 4), torch.nan)):
        with debugger.record(model):
            (model(x) + 1).sum().backward()
    return folder


@pytest.fixture
def run(capsys):
    def command(*words, status=0):
        assert main([str(word) for word in words]) == status
        printed = capsys.readouterr()
        return printed.out + printed.err

    return command


def headings(text):
    return [line.split()[0] for line in text.splitlines() if not line.startswith(" ")]


def test_the_tree_follows_the_model(dump, run):
    lines = run("show", dump).splitlines()
    assert lines[0] == f"{dump}: task tensor, level mix, step 0-1, rank 0"
    assert lines[2:] == [
        "module               calls      ops",
        "Sequential               1        5",
        "  fc (Linear)            1        1",
        "  mlp (Sequential)       1        2",
        "    0 (GELU)             1        1",
        "    1 (Linear)           1        1",
    ]
    assert "NaN in" in run("show", dump, "--step", 1)


def test_an_option_may_stand_between_the_dump_and_the_pattern(dump, run):
    assert run("show", dump, "--step", 1, "gelu") == run("show", dump, "gelu", "--step", 1) != run("show", dump, "gelu")


def test_records_are_shown_with_their_slots(dump, run):
    assert run("show", dump, "Functional.linear.0.forward", "--step", 0).splitlines()[2].split() == [
        *("input.0", "float32[3,", "4]", "cpu"),
        *("max=1", "min=1", "mean=1", f"norm={12**0.5:.6g}"),
    ]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("gelu", ["Functional.gelu.0.forward", "Functional.gelu.0.backward"]),
        ("*.linear.?.forward", ["Functional.linear.0.forward", "Functional.linear.1.forward"]),
        ("Tensor.__add__.0.forward", ["Tensor.add.0.forward"]),
    ],
)
def test_patterns(dump, run, pattern, expected):
    assert headings(run("show", dump / "step1", pattern)) == expected


def test_a_modules_path_brings_what_ran_inside_it(dump, run):
    found = headings(run("show", dump, "mlp", "--step", 0))
    assert "Functional.linear.1.forward" in found and "Functional.linear.0.forward" not in found


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--step", 5], "has no step 5. It has step 0-1"),
        (["--rank", 1], "has no rank 1"),
        (["Functional.gelo.0.forward"], "Did you mean 'Functional.gelu.0.forward'"),
        (["conv["], "No record"),
    ],
)
def test_what_is_absent_is_refused(dump, run, words, message):
    assert message in run("show", dump, *words, status=2)


def test_notes_are_always_shown_and_users_text_stays_text(tmp_path, run):
    for step, run_name in enumerate("aab"):
        writer = new_writer(tmp_path, step, run=run_name)
        write_op(writer, 0, {"0": "x"}, {}, op="Evil\x1b[2J\nNote: forged")
        writer.note("error", "the probe failed")
        writer.flush() if step == 2 else writer.close()
    for words, status in (([], 0), (["Evil"], 0), (["absent"], 2)):
        text = run("show", tmp_path, *words, status=status)
        notes = [line for line in text.splitlines() if line.startswith("Note:")]
        assert "\x1b" not in text and len(notes) == 3
        assert "several runs" in notes[0] and notes[1] == "Note: step 0-2, rank 0: the probe failed"
        assert notes[2].startswith("Note: step 2, rank 0: incomplete")
    writer.close()


def test_help_show_and_npy_export_need_no_torch(dump, tmp_path):
    code = f"""
import contextlib, sys
from probe.cli import main
with contextlib.suppress(SystemExit):
    main(["--help"])
dump = {str(dump)!r}
assert main(["show", dump]) == main(["show", dump, "*"]) == main(["export", dump, "gelu", "--format", "npy"]) == 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, stdout=subprocess.DEVNULL)


def test_a_closed_pipe_is_no_error_to_report(dump):
    command = [sys.executable, "-m", "probe", "show", dump]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64", "int64"])
def test_exported_tensors_are_bit_exact(tmp_path, run, name):
    bits = torch.arange(256, dtype=torch.uint8)
    with PrecisionDebugger(dump_path=tmp_path / "dump", task="tensor", level="debug").record() as debugger:
        debugger.save(bits.view(getattr(torch, name)).view(2, -1), "x")
    pt, npy = (
        run("export", tmp_path / "dump", "x.0.debug", "-o", tmp_path, "--format", suffix).splitlines()[-1]
        for suffix in ("pt", "npy")
    )
    tensor, array = torch.load(pt, weights_only=True), np.load(npy)
    assert tensor.dtype is getattr(torch, name) and torch.equal(tensor.view(torch.uint8).flatten(), bits)
    assert array.shape == tensor.shape and array.tobytes() == bytes(range(256))
    assert npy.endswith(f".{name}.npy") if hasattr(ml_dtypes, name) else array.dtype == name


def test_export_never_overwrites_silently(dump, tmp_path, run):
    clash = tmp_path / "step1/rank0/Functional.gelu.0.forward.output.0.pt"
    clash.parent.mkdir(parents=True)
    clash.write_text("mine")
    assert "--overwrite" in run("export", dump, "gelu", "-o", tmp_path, status=2)
    assert list(tmp_path.rglob("*.pt")) == [clash] and clash.read_text() == "mine"
    run("export", dump, "gelu", "-o", tmp_path, "--overwrite")
    assert torch.load(clash).isnan().all() and len(list(tmp_path.rglob("*.pt"))) == 8
    assert "Cannot write" in run("export", dump, "gelu", "-o", clash, status=2)


def test_any_name_gets_a_file_of_its_own_inside_the_folder(tmp_path, run):
    writer, ops = new_writer(tmp_path / "dump"), ["../../up", "a/b", "a:b", "a_b", "长" * 300, "长" * 301]
    for number, op in enumerate(ops):
        write_op(writer, 0, {}, {"0": np.full(1, number)}, op)
    writer.close()
    run("export", tmp_path / "dump", "*", "-o", tmp_path / "out", "--format", "npy")
    assert sorted(np.load(file).item() for file in (tmp_path / "out/step0/rank0").iterdir()) == list(range(len(ops)))


def test_export_says_what_has_no_values(tmp_path, run):
    x = torch.ones(2)
    with PrecisionDebugger(dump_path=tmp_path, tensor_list="sin").record():
        x.sin().cos()
    assert "--task tensor" in run("export", tmp_path, "cos", "-o", tmp_path / "out", status=2)
    assert "left out 2 tensors" in run("export", tmp_path, "*", "-o", tmp_path / "out")
