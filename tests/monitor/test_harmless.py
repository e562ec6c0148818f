"""A monitor changes no bit, leaves nothing behind, and never ends a run."""

import contextlib
import copy
import gc
import pickle
import sys
import threading
import weakref

import pytest
import torch
import transformers as hf
from torch import nn

from probe import PrecisionDebugger, compare_dumps, open_dump
from probe.monitor import Monitor, MonitorFactory
from tests.hooks.test_leaving_no_trace import hooks_on, state_of_torch
from tests.monitor.models import batch, loss_of, mlp, run, train
from tests.monitor.outputs import ALERT, ALL, RULES, anomalies, monitor, rows, steps
from tests.support.observing import bits


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=30, attention_dropout=0.1, **sizes))
    return model, lambda tokens: model(input_ids=tokens, labels=tokens).loss, torch.randint(30, (2, 6))


def resnet():
    block = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[2], layer_type="basic", num_labels=3)
    model = hf.ResNetForImageClassification(block)
    return model, lambda x: model(x, labels=torch.arange(2)).loss, torch.randn(2, 3, 16, 16)


def in_place():
    model = mlp(inplace=True)
    return model, lambda x: loss_of(model, x), batch(0)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("make", [llama, resnet, in_place])
def test_training_is_unchanged(tmp_path, make, autocast):
    outcomes = []
    for is_monitored in (False, True):
        torch.manual_seed(0)
        model, loss, x = make()
        optimizer = torch.optim.AdamW(model.parameters())
        watching = monitor(tmp_path, *ALL, alert=ALERT)
        with watching.start(model, optimizer) if is_monitored else contextlib.nullcontext():
            for _ in range(2):
                with torch.autocast("cpu", enabled=autocast):
                    value = loss(x)
                value.backward()
                optimizer.step()
        outcomes.append(bits([model.state_dict(), [p.grad for p in model.parameters()], torch.get_rng_state()]))
    assert outcomes[0] == outcomes[1]
    assert rows(tmp_path, "module", step=1, scope="backward")


def test_stop_leaves_nothing_behind(tmp_path):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())

    def state():
        return state_of_torch(model), hooks_on(model), dict(vars(torch.amp.GradScaler)), set(vars(optimizer))

    pickle.dumps(model)  # which leaves a note on each class
    before, threads = state(), threading.active_count()
    with pytest.raises(ZeroDivisionError), monitor(tmp_path, *ALL, alert=ALERT).start(model, optimizer) as watching:
        train(model, optimizer, 1)
        pickle.loads(pickle.dumps(copy.deepcopy(model)))(batch(0) * 5)
        kept = loss_of(model, batch(1))
        raise ZeroDivisionError
    kept.backward()
    train(model, optimizer, 1)
    assert state() == before and threading.active_count() <= threads
    assert [len(rows(tmp_path, "module", step=step)) for step in (0, 1, 2)] == [14, 8, 0]  # the step in flight is kept
    alive = weakref.ref(model)
    model = optimizer = kept = None
    gc.collect()
    assert alive() is None and watching is not None


@pytest.mark.parametrize("stops_first", ["monitor", "debugger"])
def test_a_monitor_and_a_debugger_at_once(tmp_path, stops_first):
    run(monitor(tmp_path / "alone", *ALL), 1)
    for name in ("dump alone", "dump"):
        model = mlp()
        optimizer, before = torch.optim.Adam(model.parameters()), state_of_torch(model)
        debugger, watching = PrecisionDebugger(dump_path=tmp_path / name).start(model), monitor(tmp_path / "both", *ALL)
        if name == "dump":
            watching.start(model, optimizer)
        train(model, optimizer, 1)
        for stop in (watching.stop, debugger.step)[:: 1 if stops_first == "monitor" else -1]:
            stop()
        assert state_of_torch(model) == before
    assert all(rows(tmp_path / "both", name) == rows(tmp_path / "alone", name) for name in ALL)
    result = compare_dumps(tmp_path / "dump", tmp_path / "dump alone")
    assert result.verdict == "identical" and result.coverage.target_only == result.coverage.golden_only == 0


def test_a_compiled_model_is_compiled_as_without_the_monitor(tmp_path):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    model = torch.compile(mlp(), backend=backend, fullgraph=True)
    optimizer = torch.optim.Adam(model.parameters())
    with monitor(tmp_path, *ALL).start(model, optimizer):
        train(model, optimizer, 2)
    train(model, optimizer, 1)
    assert len(graphs) == 1
    assert {row["module_name"] for row in rows(tmp_path, "module")} == {".input.0", ".output.0", ".grad_output.0"}
    assert len(rows(tmp_path, "weight_grad", module_name="0.weight")) == 4


def test_a_failing_monitor_and_a_vanished_folder_do_not_end_the_run(tmp_path, caplog, expects_failure):
    @MonitorFactory.register("pytorch", "broken")
    class Broken(Monitor):
        def end_step(self):
            raise RuntimeError("planted")

    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    with monitor(tmp_path, "broken", "param").start(model, optimizer):
        (tmp_path / "rank_0").rmdir()
        train(model, optimizer, 2)
        (tmp_path / "rank_0").mkdir()
        train(model, optimizer, 2)
    assert caplog.text.count("planted") == caplog.text.count("cannot write step") == 1
    assert steps(tmp_path, "param") == [2, 3]


@pytest.mark.slow
def test_memory_is_flat_over_10_000_steps(tmp_path):
    model, x = nn.Linear(2, 1, bias=False), torch.ones(2)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-6)
    blocks = []
    with monitor(tmp_path, *ALL, alert=ALERT, step_count_per_record=1000).start(model, optimizer):
        for step in range(10_000):
            optimizer.zero_grad()
            model(x * (100 if step % 500 == 499 else 1)).backward()
            optimizer.step()
            if step in (1000, 9999):
                gc.collect()
                blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 900  # a leak of one object in ten steps would show
    assert anomalies(tmp_path)[-1]["step"] == 9999


@pytest.mark.parametrize("spike_at", [12, None])
def test_a_rule_arms_the_debugger(tmp_path, spike_at):
    before = state_of_torch(model := mlp())
    run(monitor(tmp_path, "weight_grad", alert={"rules": RULES, "debugger": {"steps": 2, "level": "L1"}}), 18, spike_at)
    assert state_of_torch(model) == before
    if spike_at is None:
        assert not (tmp_path / "dump").exists()
        return
    dump = open_dump(tmp_path / "dump")
    assert {record.step for record in dump.records()} == {13, 14} and not dump.notes
    names = {record.name for record in dump.records(step=13)}
    assert {"Functional.linear.1.backward", "Optimizer.Adam.step.0.forward"} <= names


def test_the_programs_own_debugger_is_left_alone(tmp_path, caplog):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    debugger = PrecisionDebugger(dump_path=tmp_path / "own", step=[13])
    with monitor(tmp_path, "weight_grad", alert={"rules": RULES, "debugger": True}).start(model, optimizer):
        for step in range(15):
            with debugger.record(model):
                train(model, optimizer, [step], spike_at=12)
    assert "own debugger is running" in caplog.text and not (tmp_path / "dump").exists()
    assert {record.step for record in open_dump(tmp_path / "own").records()} == {13}
