"""A step is one iteration, for `msprobe dump` and for the monitor alike.

Each program runs three iterations, and fills the input of iteration i with i + 1. So the inputs that a step holds say
which iteration it is.
"""

import csv
import textwrap

import pytest

import probe.launch.steps
import probe.monitor.frameworks.pytorch.adapter  # noqa: F401 - both are loaded once, for all forks
from probe import open_dump
from tests.support.forked import msprobe

HEAD = """
import os, threading, torch
from torch import nn
from probe.monitor import TrainerMonitorV2
torch.manual_seed(0)
first, second = nn.Linear(2, 2), nn.Linear(2, 2)
model = nn.Sequential(first, second)
def sgd(*modules): return torch.optim.SGD([{"params": module.parameters()} for module in modules], lr=0.01)
def data(i): return torch.full((1, 2), i + 1.0)
def monitor(*optimizers):
    config = {"output_dir": "monitor", "monitors": {"module": {"enabled": True, "ops": ["max"]}}}
    TrainerMonitorV2(config).start(model, list(optimizers))
"""
PROGRAMS = {
    "two optimizers": """
        a, b = sgd(first), sgd(second)
        monitor(b, a)
        for i in range(3):
            model(data(i)).sum().backward()
            a.step(); b.step()
    """,
    "a GAN": """
        a, b = sgd(first), sgd(second)
        monitor(a, b)
        for i in range(3):
            fake = first(data(i))
            second(fake.detach()).sum().backward()
            b.step()
            second(fake).sum().backward()
            a.step()
    """,
    "a generator that sits iterations out": """
        a, b = sgd(first), sgd(second)
        monitor(b, a)
        for i in range(3):
            fake = first(data(i))
            second(fake.detach()).sum().backward()
            b.step()
            if i == 1:
                second(fake).sum().backward()
                a.step()
    """,
    "an optimizer that never steps": """
        a, b = sgd(first), sgd(second)
        monitor(a, b)
        for i in range(3):
            model(data(i)).sum().backward()
            a.step()
    """,
    "one optimizer after another, without a loop": """
        a, b = sgd(model), sgd(model)
        monitor(a, b)
        model(data(0)).sum().backward(); a.step()
        model(data(1)).sum().backward(); a.step()
        model(data(2)).sum().backward(); b.step()
    """,
    "one group at a time, as in ZeRO": """
        a = sgd(first, second)
        monitor(a)
        for i in range(3):
            model(data(i)).sum().backward()
            groups = a.param_groups
            for group in groups:
                a.param_groups = [group]
                a.step()
            a.param_groups = groups
    """,
    "a step that is repeated": """
        a = sgd(model)
        monitor(a)
        for i in range(3):
            model(data(i)).sum().backward()
            a.step()
            if i < 2: a.step()
    """,
    "micro-batches": """
        a = sgd(model)
        monitor(a)
        for i in range(3):
            for _ in range(2): model(data(i)).sum().backward()
            a.step()
    """,
    "a closure": """
        a = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=2)
        monitor(a)
        def closure():
            a.zero_grad(); loss = model(data(i)).square().sum(); loss.backward(); return loss
        for i in range(3): a.step(closure)
    """,
    "updates in the backward pass": """
        own = {p: torch.optim.SGD([p], lr=0.01) for p in model.parameters()}
        for p in own: p.register_post_accumulate_grad_hook(lambda p: own[p].step())
        monitor(*own.values())
        for i in range(3): model(data(i)).sum().backward()
    """,
    "a scaler that skips one of two optimizers": """
        a, b, scaler = sgd(first), sgd(second), torch.amp.GradScaler("cpu")
        monitor(a, b)
        for i in range(3):
            model.zero_grad()
            scaler.scale(model(data(i)).sum()).backward()
            if i == 1: second.weight.grad.fill_(float("inf"))
            scaler.step(a); scaler.step(b)
            if i < 2: scaler.update()
    """,
    "a new thread for each iteration, after a warm-up": """
        a = sgd(model)
        model(data(0))
        monitor(a)
        def train(i): model(data(i)).sum().backward(); a.step()
        for i in range(3):
            thread = threading.Thread(target=train, args=(i,)); thread.start(); thread.join()
    """,
    "an optimizer whose state is made by a step": """
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
        a = torch.optim.Adam(model.parameters())
        get_optimizer_state_dict(model, a)
        monitor(a)
        for i in range(3): model(data(i)).sum().backward(); a.step()
    """,
}

QUICK = (
    "two optimizers",
    "a GAN",
    "a generator that sits iterations out",
    "one group at a time, as in ZeRO",
    "updates in the backward pass",
    "a new thread for each iteration, after a warm-up",
)


def dump(folder, program, *options):
    (folder / "train.py").write_text(HEAD + textwrap.dedent(program))
    ending = msprobe("dump", *options, "train.py", cwd=folder)
    assert ending.status == 0, ending.err
    return ending


def iterations_by_step(folder):
    found = {}
    for record in open_dump(folder / "dump").records():
        if record.op == "Linear" and record.phase == "forward":
            given = record.inputs["0"]
            if given.max == given.min:
                found.setdefault(record.step, set()).add(given.max - 1)
    return found


def monitored_iterations(folder):
    found = {}
    for file in folder.glob("monitor/rank_0/module_*.csv"):
        for row in csv.DictReader(file.read_text().splitlines()):
            if row["module_name"].startswith("0.input"):
                found.setdefault(int(row["step"]), set()).add(float(row["max"]) - 1)
    return found


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in PROGRAMS]
)
def test_dump_and_the_monitor_give_each_iteration_one_step(tmp_path, name):
    dump(tmp_path, PROGRAMS[name])
    assert iterations_by_step(tmp_path) == monitored_iterations(tmp_path) == {0: {0}, 1: {1}, 2: {2}}
    assert open_dump(tmp_path / "dump").complete


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a GAN", "one group at a time, as in ZeRO"])
def test_a_chosen_step_holds_its_whole_update(tmp_path, name):
    dump(tmp_path, PROGRAMS[name], "--step", "1")
    assert iterations_by_step(tmp_path) == {1: {1}}
    ops = [record.op for record in open_dump(tmp_path / "dump").records()]
    assert ops.count("Optimizer.SGD.step") == 2 and ops[-1] == "Optimizer.SGD.step"


def test_a_new_optimizer_does_not_wait_for_that_of_the_last_phase(tmp_path):
    program = """
        a = sgd(first)
        model(data(0)).sum().backward(); a.step()
        b = sgd(second)
        model(data(1)).sum().backward(); b.step()
        model(data(2)).sum().backward(); b.step()
    """
    dump(tmp_path, program)
    assert iterations_by_step(tmp_path) == {0: {0}, 1: {1}, 2: {2}}


@pytest.mark.parametrize("gradient", ["(w * w).sum().backward()", "w.grad = 2 * w.detach()"])
def test_a_program_without_modules_has_a_step_for_each_update(tmp_path, gradient):
    program = (
        f"w = torch.ones(2, requires_grad=True); a = torch.optim.SGD([w])\nfor i in range(3): {gradient}; a.step()"
    )
    dump(tmp_path, program)
    assert open_dump(tmp_path / "dump").steps == [0, 1, 2]


def test_each_request_of_a_threaded_server_is_a_step_and_exit_after_ends_it(tmp_path):
    program = """
        for i in range(4):
            thread = threading.Thread(target=lambda: model(data(i))); thread.start(); thread.join()
            print("served", i)
    """
    ending = dump(tmp_path, program, "--step-on", "forward", "--step", "0-1", "--exit-after")
    assert iterations_by_step(tmp_path) == {0: {0}, 1: {1}}
    assert ending.out == "served 0\nserved 1\n" and open_dump(tmp_path / "dump").complete


@pytest.mark.slow
def test_calls_on_other_threads_within_a_call_of_the_model_begin_no_step(tmp_path):
    program = """
        class Parallel(nn.Sequential):
            def forward(self, x):
                for replica in self:
                    thread = threading.Thread(target=replica, args=(x,)); thread.start(); thread.join()
        for i in range(2): Parallel(first, second)(data(i))
    """
    dump(tmp_path, program, "--step-on", "forward")
    assert iterations_by_step(tmp_path) == {0: {0}, 1: {1}}
