"""`msprobe dump` on unedited programs. Most run in a fork; those that need a fresh interpreter say so."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from probe import open_dump
from tests.support.forked import msprobe

MODEL = """
import torch
from torch import nn
model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Dropout(0.5), nn.Linear(8, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x = torch.linspace(-1, 1, 12).view(3, 4)
"""
LOOP = """
for step in range(3):
    optimizer.zero_grad()
    loss = nn.MSELoss()(model(x), torch.ones(3, 2))
    loss.backward()
    optimizer.step()
    print("step", step, loss.item().hex())
"""
IDENTITY = """
import atexit, json, sys
def report(file=__file__):
    main = sys.modules["__main__"]
    spec = main.__spec__ and main.__spec__.name
    print(json.dumps([sys.argv, sys.path[0], __name__, file, __package__, spec, main.report is report]))
atexit.register(report)
"""


@pytest.fixture
def dump(tmp_path):
    def run(source, *options):
        (tmp_path / "train.py").write_text(source)
        return msprobe("dump", *options, "train.py", cwd=tmp_path)

    return run


def python(*arguments, cwd):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, timeout=240)


def names(folder, step=None):
    return [record.name for record in open_dump(folder).records(step)]


def test_each_optimizer_step_ends_a_step(dump, tmp_path):
    ending = dump(MODEL + LOOP)
    recorded = open_dump(tmp_path / "dump")
    assert (ending.status, recorded.steps, recorded.complete, recorded.notes) == (0, [0, 1, 2], True, [])
    assert "wrote 3 steps" in ending.err
    for step in recorded.steps:
        assert names(tmp_path / "dump", step)[-1] == "Optimizer.SGD.step.0.forward"
    gelu = next(record for record in recorded.records() if record.op == "Functional.gelu")
    assert (gelu.module, gelu.source) == ("1", "train.py:10")


def test_recording_starts_at_the_first_module_call_unless_from_start(dump, tmp_path):
    dump(MODEL + LOOP, "-o", "late")
    dump(MODEL + LOOP, "-o", "early", "--from-start")
    assert names(tmp_path / "late")[0] == "Functional.linear.0.forward"
    assert "Torch.linspace.0.forward" in set(names(tmp_path / "early")) - set(names(tmp_path / "late"))


def test_a_loop_without_an_optimizer_is_one_step_and_says_so(dump, tmp_path):
    source = MODEL + "for _ in range(3):\n    nn.MSELoss()(model(x), torch.ones(3, 2)).backward()"
    assert "--step-on forward" in dump(source, "-o", "one").err
    assert open_dump(tmp_path / "one").steps == [0]
    assert "--step-on forward" not in dump(source, "-o", "three", "--step-on", "forward").err
    assert open_dump(tmp_path / "three").steps == [0, 1, 2]
    for step in range(3):
        kept_together = {"Module.Sequential.forward.0", "Module.MSELoss.forward.0", "Functional.gelu.0.backward"}
        assert kept_together <= set(names(tmp_path / "three", step))


@pytest.mark.parametrize("step_on", ["optimizer", "forward"])
def test_exit_after_ends_the_program_with_its_last_step_whole(dump, tmp_path, step_on):
    ending = dump(MODEL + LOOP, "--step", "1", "--exit-after", "--step-on", step_on)
    recorded = open_dump(tmp_path / "dump")
    assert (ending.status, recorded.steps, recorded.complete) == (0, [1], True)
    assert "step 0" in ending.out and "step 2" not in ending.out


def test_seed_makes_runs_repeat_and_the_probe_changes_no_loss(dump, tmp_path):
    first, again, other = (dump(MODEL + LOOP, "--overwrite", "--seed", seed).out for seed in (1, 1, 2))
    unrecorded = dump(MODEL + LOOP, "--seed", 1, "--rank", 5).out
    assert first == again == unrecorded != other


def test_rm_dropout(dump, tmp_path):
    dump(MODEL + LOOP, "--rm-dropout")
    dropout = next(record for record in open_dump(tmp_path / "dump").records() if record.op == "Dropout")
    assert dropout.inputs["0"].norm == dropout.outputs["0"].norm


def test_options_beat_the_config_file(dump, tmp_path):
    (tmp_path / "c.json").write_text(json.dumps({"task": "tensor", "level": "L0", "dump_path": "no", "step": 0}))
    dump(MODEL + LOOP, "-c", "c.json", "-o", "输出 a", "--level", "L1", "--list", "gelu", "--step", "1", "--step", "2")
    recorded = open_dump(tmp_path / "输出 a")
    assert recorded.steps == [1, 2] and not (tmp_path / "no").exists()
    assert {(record.op, record.outputs["0"].has_values) for record in recorded.records()} == {("Functional.gelu", True)}


def test_the_dump_stays_where_it_was_asked_for_when_the_program_changes_folder(dump, tmp_path):
    dump("import os; os.mkdir('work'); os.chdir('work')" + MODEL + LOOP)
    assert open_dump(tmp_path / "dump").steps == [0, 1, 2]


@pytest.mark.parametrize(("last_line", "status"), [("raise SystemExit(7)", 7), ("raise SystemExit", 0), ("1 / 0", 1)])
def test_exit_status_is_the_programs(dump, tmp_path, last_line, status):
    ending = dump(f"{MODEL}model(x)\n{last_line}")
    assert ending.status == status
    assert "Module.Sequential.forward.0" in names(tmp_path / "dump")
    assert open_dump(tmp_path / "dump").complete == (status != 1)


@pytest.mark.parametrize("source", ["def fail():\n    1 / 0\nfail()", "def ("])
def test_tracebacks_are_pythons_own(dump, tmp_path, source):
    ending, plain = dump(source), python("train.py", cwd=tmp_path)
    assert ending.status == plain.returncode
    assert ending.err.startswith(plain.stderr)


def test_ctrl_c_ends_the_process_as_it_does_under_python(tmp_path):
    (tmp_path / "train.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)")
    ending, plain = python("-m", "probe", "dump", "train.py", cwd=tmp_path), python("train.py", cwd=tmp_path)
    assert ending.returncode == plain.returncode == -signal.SIGINT
    assert ending.stderr.startswith(plain.stderr) and "never imported torch" in ending.stderr


@pytest.mark.parametrize("program", [["pkg/tool.py"], ["-m", "pkg.tool"], ["-m", "pkg"], ["pkg"]])
def test_the_program_sees_what_python_would_show_it(tmp_path, program):
    (tmp_path / "pkg").mkdir()
    (tmp_path / "pkg/__init__.py").touch()
    for name in ("tool", "__main__"):
        (tmp_path / f"pkg/{name}.py").write_text(IDENTITY)
    words = [*program, "-o", "x", "--s", "--step=3", "-m", "--help", "--", "a b", ""]
    assert msprobe("dump", *words, cwd=tmp_path).out == python(*words, cwd=tmp_path).stdout != ""


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "Nothing to run"),
        (["absent.py"], "does not exist"),
        (["python", "train.py"], "Leave out `python`"),
        (["."], "no __main__.py"),
        (["-m", "absent.tool"], "no module named absent.tool"),
        (["-m", "json.absent"], "no module named json.absent"),
        (["-m", "train.py"], "Leave out -m"),
        (["-m", "email"], "no __main__.py"),
        (["--exit-after", "train.py"], "Add --step"),
        (["--task", "tensr", "train.py"], "Did you mean 'tensor'"),
        (["--seed", "-1", "train.py"], "The seed must be"),
        (["-c", "absent.json", "train.py"], "absent.json does not exist"),
        (["-o", "train.py/dump", "train.py"], "not a writable folder"),
    ],
)
def test_bad_usage(tmp_path, words, cause):
    (tmp_path / "train.py").write_text(MODEL + "if __name__ == '__main__': model(x)")
    ending = msprobe("dump", *words, cwd=tmp_path)
    assert ending.status == 2 and cause in ending.err
    assert "Traceback" not in ending.err and "nothing was recorded" not in ending.err


@pytest.mark.parametrize("options", [[], ["-o", "dump"]])
def test_an_existing_dump_is_refused_even_if_the_program_catches_errors(dump, tmp_path, options):
    source = f"{MODEL}try:\n    model(x)\nexcept Exception:\n    print('caught')"
    assert dump(source, *options).status == 0
    before = (tmp_path / "dump/step0/rank0.h5").read_bytes()
    ending = dump(source, *options)
    assert (ending.status, ending.out) == (2, "") and "--overwrite" in ending.err
    assert (tmp_path / "dump/step0/rank0.h5").read_bytes() == before
    assert dump(source, "--overwrite", *options).status == 0


@pytest.mark.parametrize("folder", ["dump", "own"])
def test_the_runner_steps_aside_for_the_programs_own_debugger(dump, tmp_path, folder):
    own = f"""
        model(x)  # a warm-up
        from probe import PrecisionDebugger
        with PrecisionDebugger(dump_path="{folder}", level="L0").record(model):
            model(x)
    """
    ending = dump(MODEL + textwrap.dedent(own) + LOOP)
    assert ending.status == 0 and "its own PrecisionDebugger" in ending.err
    assert list(tmp_path.glob("*/*/*.h5")) == [tmp_path / folder / "step0/rank0.h5"]
    assert {record.kind for record in open_dump(tmp_path / folder).records()} == {"module"}


def test_a_fresh_interpreter_imports_torch_only_when_the_program_does(tmp_path):
    """Here through the probe itself, which is then half imported."""
    head = "import sys\nassert 'torch' not in sys.modules\nfrom probe import PrecisionDebugger, seed_all\nseed_all()"
    (tmp_path / "train.py").write_text(head + MODEL + LOOP)
    ending = python("-m", "probe", "dump", "train.py", cwd=tmp_path)
    assert ending.returncode == 0, ending.stderr
    assert open_dump(tmp_path / "dump").steps == [0, 1, 2]


def test_a_refusal_while_torch_is_imported_is_the_only_message(tmp_path):
    (tmp_path / "out/step0").mkdir(parents=True)
    (tmp_path / "out/step0/rank0.h5").touch()
    (tmp_path / "train.py").write_text("import torch")
    ending = python("-m", "probe", "dump", "-o", "out", "train.py", cwd=tmp_path)
    assert ending.returncode == 2 and "--overwrite" in ending.stderr and "never imported" not in ending.stderr


def test_a_module_with_its_own_debugger_is_named_as_a_module(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/__main__.py").write_text(
        f"{MODEL}from probe import PrecisionDebugger\nwith PrecisionDebugger().record(): model(x)"
    )
    assert msprobe("dump", "-m", "job", cwd=tmp_path).status == 0
    assert "--step 0 -m job  #" in msprobe("check", "dump", cwd=tmp_path).out


def test_a_program_that_calls_no_module_is_told_about_from_start(dump):
    assert "--from-start" in dump("import torch; torch.ones(3).sin()").err


def test_a_compiled_model_stays_compiled_and_its_steps_are_told_apart(dump, tmp_path):
    compiling = """
        runs = []
        def backend(graph, _):
            return lambda *arguments: (runs.append(1), graph(*arguments))[1]
        model = torch.compile(model, backend=backend)
    """
    ending = dump(MODEL + textwrap.dedent(compiling) + LOOP + "print('compiled runs', len(runs))")
    recorded = open_dump(tmp_path / "dump")
    assert "compiled runs 3" in ending.out and recorded.steps == [0, 1, 2]
    assert all(any(record.opaque for record in recorded.records(step)) for step in recorded.steps)


def test_data_loader_workers_record_nothing_and_harm_nothing(dump, tmp_path):
    loading = """
        class Data(torch.utils.data.Dataset):
            def __len__(self): return 2
            def __getitem__(self, index): return nn.Tanh()(x[index])
        for epoch in range(2):
            for batch in torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork"):
                model(batch).sum().backward()
                optimizer.step()
    """
    ending = dump(MODEL + textwrap.dedent(loading))
    recorded = open_dump(tmp_path / "dump")
    assert ending.status == 0 and recorded.complete and recorded.notes == []
    assert [record.step for record in recorded.records() if record.op == "Functional.gelu"] == [0, 0, 1, 1, 2, 2, 3, 3]
    assert not any("Tanh" in name for name in names(tmp_path / "dump"))


@pytest.mark.parametrize("task", ["statistics", "tensor"])
def test_a_transformer_trains_and_generates(dump, tmp_path, task):
    import benchmarks.workloads  # noqa: F401 - once, for both children

    source = f"""
        import sys, torch
        sys.path.append({os.fspath(Path(__file__).parents[2])!r})
        from benchmarks.workloads import llama
        model, train = llama(layers=1)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            train()
            optimizer.step()
        model.eval().generate(torch.tensor([[1, 2, 3]]), max_new_tokens=2, min_new_tokens=2, use_cache=True)
    """
    assert dump(textwrap.dedent(source), "--task", task).status == 0
    recorded = open_dump(tmp_path / "dump")
    assert (recorded.steps, recorded.notes) == ([0, 1, 2], [])
    assert "Module.model.layers.0.mlp.LlamaMLP.backward.0" in names(tmp_path / "dump", 1)
    logits = [r.outputs["0"] for r in recorded.records(2) if r.name.startswith("Module.lm_head.Linear.forward")]
    assert [(info.shape, info.has_values) for info in logits] == [((1, 1, 1000), task == "tensor")] * 2
