"""`msprobe dump` follows a whole job. The quick tests fork; those in which a new interpreter imports torch are slow."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import textwrap
import venv
from pathlib import Path

import pytest

import probe.launch.steps
from probe import compare_dumps, open_dump
from probe.cli import main
from tests.support.forked import msprobe, run_forked
from tests.support.ranks import environment, torchrun_command

STARTUP = Path(probe.launch.steps.__file__).parent / "startup"
HEAD = """
import multiprocessing, os, random, subprocess, sys, torch
import torch.distributed as dist
from torch import nn
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
FAULTY = sys.argv[-1]
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.GELU())
def train(who, net=model):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in range(2):
        (net(torch.full((2, 4), who + 1.0)).sum() * (100 if FAULTY == str(who) else 1)).backward()
        optimizer.step()
def as_rank(rank, store):
    dist.init_process_group("gloo", init_method="file://" + store, rank=rank, world_size=2)
    train(rank, nn.parallel.DistributedDataParallel(model))
def new_store():
    new_store.count = getattr(new_store, "count", 0) + 1
    return os.path.abspath(f"store-{os.getpid()}-{new_store.count}")
def workers(method, target, *arguments):
    children = [multiprocessing.get_context(method).Process(target=target, args=(one,)) for one in arguments]
    for child in children: child.start()
    for child in children: child.join()
if __name__ == "__main__":
"""
METHODS = ["fork", *(pytest.param(method, marks=pytest.mark.slow) for method in ("spawn", "forkserver"))]


def write(folder, body, name="train.py"):
    (folder / name).write_text(HEAD + textwrap.indent(textwrap.dedent(body), "    "))


def dump(folder, *words):
    ending = msprobe("dump", *words, cwd=folder)
    assert ending.status == 0 and "Traceback" not in ending.err, ending.err
    return ending


def command(folder, *words, **options):
    """In a new interpreter, and until the last writer of its output has gone."""
    options = {"env": environment(), "capture_output": True, "text": True, "timeout": 600} | options
    return subprocess.run([sys.executable, "-m", "probe", "dump", *words], cwd=folder, **options)


def files(folder):
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*.h5"))


def first_inputs(folder):
    """Each process or rank fills its input with its own number plus one."""
    whole = open_dump(folder)
    return {
        (part.process, rank): next(r for r in part.records(rank=rank) if r.op == "Functional.linear").inputs["0"].max
        for part in (whole, *whole.others.values())
        for rank in part.ranks
    }


# ---- workers ----


@pytest.mark.parametrize("method", METHODS)
def test_spawned_ranks_are_recorded_beside_a_parent_that_called_the_model(tmp_path, method):
    body = f"""
        model(torch.full((2, 4), 9.0))
        torch.multiprocessing.start_processes(as_rank, (new_store(),), nprocs=2, start_method="{method}")
        model(torch.ones(2, 4))
    """
    write(tmp_path, body)
    for name, faulty in (("golden", "none"), ("twin", "none"), ("target", "1")):
        assert "nothing was recorded" not in dump(tmp_path, "-o", name, "train.py", faulty).err
    ranks = [f"step{step}/rank{rank}.h5" for step in (0, 1) for rank in (0, 1)]
    assert files(tmp_path / "golden") == ["processes/main/step0/rank0.h5", *ranks]
    assert first_inputs(tmp_path / "golden") == {("group-1", 0): 1, ("group-1", 1): 2, ("main", 0): 9}
    parent = open_dump(tmp_path / "golden").others["main"]
    assert parent.complete and [record.op for record in parent.records()].count("Sequential") == 2
    assert compare_dumps(tmp_path / "twin", tmp_path / "golden").verdict == "identical"
    result = compare_dumps(tmp_path / "target", tmp_path / "golden")
    suspect = result.suspects[0]
    assert (suspect.op, suspect.process, suspect.step, suspect.rank) == ("Tensor.mul", "group-1", 0, 1)
    assert result.details["processes"] == {"group-1": "diverged", "main": "identical"}


@pytest.mark.parametrize("method", METHODS)
def test_workers_outside_a_group_keep_their_names_whichever_comes_first(tmp_path, method, capsys):
    body = f"""
        context = multiprocessing.get_context("{method}")
        turns = [context.Event(), context.Event()]
        children = [context.Process(target=in_turn, args=(who, turns[who])) for who in (0, 1)]
        for child in children: child.start()
        for who in map(int, sys.argv[1]):
            turns[who].set(); children[who].join()
    """
    write(tmp_path, body)
    script = tmp_path / "train.py"
    script.write_text("def in_turn(who, turn): turn.wait(); train(who)" + script.read_text())
    for name, order, faulty in (("golden", "01", "none"), ("twin", "10", "none"), ("target", "10", "1")):
        dump(tmp_path, "-o", name, "train.py", order, faulty)
        assert first_inputs(tmp_path / name) == {("worker-1", 0): 1, ("worker-2", 0): 2}
        assert files(tmp_path / name) == files(tmp_path / "golden")
    assert compare_dumps(tmp_path / "twin", tmp_path / "golden").verdict == "identical"
    assert main(["compare", str(tmp_path / "target"), str(tmp_path / "golden"), "-o", str(tmp_path / "report")]) == 1
    assert "step 0, rank 0 of worker-2" in capsys.readouterr().out
    assert "rank 0 of worker-2" in (tmp_path / "report/report.html").read_text()

    shutil.rmtree(tmp_path / "twin/processes")
    lacking = compare_dumps(tmp_path / "twin", tmp_path / "golden")
    assert lacking.verdict == "inconclusive" and "worker-2" in lacking.summary


def test_the_other_commands_cover_every_process(tmp_path, capsys):
    write(tmp_path, 'train(0); workers("fork", lambda big: (model(torch.ones(4)).abs() * big * big).sum(), 1e30)')
    dump(tmp_path, "--task", "tensor", "train.py")
    assert main(["overflow_check", str(tmp_path / "dump"), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["processes"] == {"worker-1": "diverged", "main": "agrees"}
    main(["check", str(tmp_path / "dump"), "--json"])
    assert set(json.loads(capsys.readouterr().out)["processes"]) == {"main", "worker-1"}
    main(["show", str(tmp_path / "dump")])
    assert "other processes: worker-1" in capsys.readouterr().out


@pytest.mark.parametrize("method", METHODS)
def test_a_pool_that_ends_its_workers_leaves_whole_steps(tmp_path, method):
    write(tmp_path, f'with multiprocessing.get_context("{method}").Pool(1) as pool: pool.map(infer, [1, 2])')
    script = tmp_path / "train.py"
    script.write_text("def infer(n): return model(torch.ones(n, 4)).sum().item()" + script.read_text())
    dump(tmp_path, "train.py")
    recorded = open_dump(tmp_path / "dump")
    assert recorded.complete and [record.op for record in recorded.records()].count("Sequential") == 2


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("end", ["1 / 0", "os.kill(os.getpid(), 15); __import__('time').sleep(60)"])
def test_a_worker_that_dies_leaves_its_step_incomplete(tmp_path, method, end):
    write(tmp_path, f'workers("{method}", fail, 0)')
    script = tmp_path / "train.py"
    script.write_text(f"def fail(_): model(torch.ones(4)); {end}" + script.read_text())
    assert msprobe("dump", "train.py", cwd=tmp_path).status == 0
    assert not open_dump(tmp_path / "dump").complete


@pytest.mark.slow
def test_plain_forks_and_their_children_and_the_seed(tmp_path):
    body = """
        model(torch.ones(4))
        if not os.fork():
            workers("fork", lambda _: model(torch.full((4,), random.random())), 0)
            model(torch.full((4,), 2.0))
            os._exit(0)
        os.wait()
    """
    write(tmp_path, body)
    for name in ("golden", "twin"):
        dump(tmp_path, "-o", name, "--seed", "3", "train.py")
    assert set(first_inputs(tmp_path / "twin")) == {("main", 0), ("fork-1", 0), ("fork-1.worker-1", 0)}
    assert compare_dumps(tmp_path / "twin", tmp_path / "golden").verdict == "identical"


@pytest.mark.slow
def test_a_worker_that_becomes_a_rank_and_a_second_group(tmp_path):
    body = """
        def work(rank, store):
            if rank: model(torch.full((4,), 7.0))
            as_rank(rank, store)
        for _ in range(2): torch.multiprocessing.start_processes(work, (new_store(),), nprocs=2, start_method="fork")
    """
    write(tmp_path, body)
    dump(tmp_path, "train.py")
    ranks = {(f"group-{number}", rank): rank + 1 for number in (1, 2) for rank in (0, 1)}
    assert first_inputs(tmp_path / "dump") == ranks | {("worker-2", 0): 7, ("worker-4", 0): 7}
    assert open_dump(tmp_path / "dump").others["group-2"].steps == [0, 1]


@pytest.mark.slow
def test_a_parent_that_makes_its_own_debugger_leaves_the_files_of_its_ranks(tmp_path):
    body = """
        model(torch.ones(4))
        torch.multiprocessing.start_processes(as_rank, (new_store(),), nprocs=2, start_method="fork")
        from probe import PrecisionDebugger
        PrecisionDebugger(dump_path="own").start()
    """
    write(tmp_path, body)
    dump(tmp_path, "--step", "0", "train.py")
    assert files(tmp_path / "dump") == ["step0/rank0.h5", "step0/rank1.h5"]


@pytest.mark.slow
def test_the_child_of_a_rank_is_not_that_rank(tmp_path):
    write(tmp_path, 'workers("fork", train, 5); train(0)')

    def as_rank_one():
        os.environ.update(RANK="1", WORLD_SIZE="2")
        return main(["dump", "train.py"])

    assert run_forked(as_rank_one, tmp_path).status == 0
    assert first_inputs(tmp_path / "dump") == {("group-1", 1): 1, ("rank1.worker-1", 0): 6}


@pytest.mark.slow
def test_exit_after_does_not_leave_a_pool_waiting(tmp_path):
    write(tmp_path, 'with multiprocessing.get_context("fork").Pool(1) as pool: print(pool.map(train, [0]))')
    assert dump(tmp_path, "--step", "0", "--exit-after", "train.py").out == "[None]\n"
    assert files(tmp_path / "dump") == ["step0/rank0.h5"]


@pytest.mark.slow
def test_a_process_that_is_left_from_an_overwritten_job_is_not_taken_for_agreement(tmp_path):
    write(tmp_path, 'workers("fork", train, *range(int(sys.argv[1])))')
    dump(tmp_path, "-o", "golden", "--step", "0", "train.py", "2", "none")
    shutil.copytree(tmp_path / "golden", tmp_path / "target")
    assert msprobe("dump", "-o", "target", "train.py", "1", "none", cwd=tmp_path).status == 2
    dump(tmp_path, "-o", "target", "--step", "0", "--overwrite", "train.py", "1", "none")
    result = compare_dumps(tmp_path / "target", tmp_path / "golden")
    assert result.verdict == "inconclusive" and "another job" in result.summary


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_data_loaders_workers_do_not_load_the_probe(tmp_path, method):
    body = f"""
        loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=look, multiprocessing_context="{method}")
        print(*loader)
        workers("{method}", train, 0)
    """
    write(tmp_path, body)
    script = tmp_path / "train.py"
    script.write_text("def look(_): model(torch.ones(4)); return 'probe' in sys.modules" + script.read_text())
    assert command(tmp_path, "train.py").stdout == "False\n"
    assert first_inputs(tmp_path / "dump") == {("worker-1", 0): 1}


@pytest.mark.slow
def test_the_seed_and_the_fallbacks_reach_spawned_workers_and_subprocesses(tmp_path):
    source = """
        import multiprocessing, random, subprocess, sys, numpy, torch_npu, torch
        model = torch.nn.Linear(4, 4).npu()
        def work():
            x = model(torch.randn(2, 4).npu() * random.random() * numpy.random.rand())
            torch_npu.npu_swiglu(x)
        if __name__ == "__main__" and sys.argv[1:]:
            work()
        elif __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=work)
            child.start(); child.join()
            subprocess.run([sys.executable, __file__, "child"], check=True)
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(source))
    for name, program in (("golden", ["train.py"]), ("twin", ["--", sys.executable, "train.py"])):
        ending = command(tmp_path, "-o", name, "--seed", "1", "--npu-fallback", *program)
        assert ending.returncode == 0, ending.stderr
    result = compare_dumps(tmp_path / "twin", tmp_path / "golden")
    assert result.details["processes"] == {"train-1": "identical", "worker-1": "identical"}
    assert "NPU.npu_swiglu" in {record.op for record in open_dump(tmp_path / "twin").others["worker-1"].records()}


# ---- commands ----


@pytest.mark.slow
def test_a_shell_script_with_a_launcher_and_programs_at_once(tmp_path):
    ranks = """
        dist.init_process_group("gloo")
        train(dist.get_rank(), nn.parallel.DistributedDataParallel(model))
        dist.destroy_process_group()
    """
    write(tmp_path, ranks)
    write(tmp_path, "train(int(sys.argv[1]))", "evaluate.py")
    python, launch = shlex.quote(sys.executable), shlex.join(torchrun_command(2, "train.py"))
    (tmp_path / "job.sh").write_text(f"{python} evaluate.py 5 $1 & {python} evaluate.py 6 $1 & wait\n{launch} $1\n")
    for name, faulty in (("golden", "none"), ("target", "6")):
        ending = command(tmp_path, "-o", name, "--step", "0-1", "--", "sh", "job.sh", faulty)
        assert ending.returncode == 0 and "nothing was recorded" not in ending.stderr, ending.stderr
    expected = {("group-1", 0): 1, ("group-1", 1): 2, ("evaluate-1", 0): 6, ("evaluate-2", 0): 7}
    assert first_inputs(tmp_path / "target") == expected
    verdicts = compare_dumps(tmp_path / "target", tmp_path / "golden").details["processes"]
    assert verdicts == {"evaluate-2": "diverged", "group-1": "identical", "evaluate-1": "identical"}
    advice = msprobe("check", "golden", cwd=tmp_path).out
    assert "-- sh job.sh none" in advice and "torchrun" not in advice


@pytest.mark.parametrize(("line", "status"), [("exit 0", 0), ("exit 7", 7), ("kill -TERM $$", -signal.SIGTERM)])
def test_a_command_keeps_its_input_output_and_status(tmp_path, line, status):
    ending = command(tmp_path, "--", "sh", "-c", f'cat; echo "$1"; {line}', "sh", "a -- b", input="in\n")
    assert (ending.returncode, ending.stdout) == (status, "in\na -- b\n")
    assert ending.stderr.count("nothing was recorded") == (sys.platform == "linux")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_command_is_the_process_that_was_started_and_has_its_signals(tmp_path):
    """So each signal reaches it once, SIGKILL too."""
    words = ["sh", "-c", "echo $$; grep -E '^Sig(Ign|Blk)' /proc/self/status"]
    launcher = [sys.executable, "-m", "probe", "dump", "--"]
    with subprocess.Popen([*launcher, *words], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        pid, *masks = process.stdout.read().splitlines()
    assert int(pid) == process.pid
    assert masks == subprocess.run(words, capture_output=True, text=True).stdout.splitlines()[1:]


@pytest.mark.parametrize("own", ["import sys; sys.own = 'ran'", "import absent", None])
def test_a_process_without_torch_is_as_it_would_be_and_runs_its_own_sitecustomize(tmp_path, own):
    (tmp_path / "site").mkdir()
    if own is not None:
        (tmp_path / "site/sitecustomize.py").write_text(own)
    look = "import sys; print(getattr(sys, 'own', None), *sorted(sys.modules))"
    options = {"env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}, "capture_output": True, "text": True}
    plain = subprocess.run([sys.executable, "-c", look], **options)
    ending = command(tmp_path, "--", "sh", "-c", f'{shlex.quote(sys.executable)} -c "{look}"; true', **options)
    assert ending.stdout.split()[0] == plain.stdout.split()[0]
    added = set(ending.stdout.split()) - set(plain.stdout.split())
    assert {name for name in added if name.partition(".")[0] not in sys.stdlib_module_names} <= {
        "probe.launch.startup.process",
        "sitecustomize",
    }
    assert ending.stderr.count("No module named 'absent'") == 2 * (own == "import absent")  # msprobe's own start too


def test_a_script_that_replaces_pythonpath_is_followed_and_a_missing_probe_is_named(tmp_path):
    venv.create(tmp_path / "env")
    site = next(tmp_path.glob("env/lib/*/site-packages"))
    shutil.copy(STARTUP / "precision_probe.pth", site)
    (site / "torch.py").write_text("print('imported')")
    ending = command(tmp_path, "--", "sh", "-c", "PYTHONPATH=elsewhere env/bin/python -c 'import torch'; true")
    assert (ending.returncode, ending.stdout) == (0, "imported\n")
    assert "is not recorded" in ending.stderr and "env/bin/python" in ending.stderr
    alone = subprocess.run([tmp_path / "env/bin/python", "-c", "import torch"], capture_output=True, text=True)
    assert (alone.stdout, alone.stderr) == ("imported\n", "")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--", "no-such-launcher"], "no command named no-such-launcher"),
        (["--", "job.sh"], "-- bash job.sh"),
        (["job.sh"], "-- bash job.sh"),
        (["sh", "job.sh"], "`-- sh`"),
        (["-o", "old", "--", "sh", "job.sh"], "--overwrite"),
    ],
)
def test_a_bad_command_is_refused_before_it_starts(tmp_path, words, cause):
    (tmp_path / "job.sh").write_text("echo started")
    (tmp_path / "old/processes").mkdir(parents=True)
    ending = msprobe("dump", *words, cwd=tmp_path)
    assert (ending.status, ending.out) == (2, "") and cause in ending.err and "nothing was recorded" not in ending.err


def test_a_python_script_after_the_dashes_still_runs_and_leaves_no_ledger(tmp_path):
    write(tmp_path, "train(0); print(os.environ['PRECISION_PROBE_JOB'].split(':', 4)[4], end='')")
    ledger = Path(dump(tmp_path, "--", "train.py").out)
    assert open_dump(tmp_path / "dump").steps == [0, 1] and ledger.parent.is_dir() and not ledger.exists()
