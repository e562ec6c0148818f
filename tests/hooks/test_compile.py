"""Compiled code keeps running compiled, and is recorded at its boundary."""

import contextlib
import cProfile
import os
import sys

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from probe import PrecisionDebugger
from tests.capture.models import Mlp, leaf, train
from tests.support.observing import Recording, holds

BACKENDS = os.environ.get("PROBE_COMPILE_BACKENDS", "eager aot_eager").split()


class Broken(Mlp):
    def forward(self, x):
        x = self.fc1(x)
        torch._dynamo.graph_break()
        return self.fc2(self.act(x))


@pytest.fixture(autouse=True)
def forget_compilations():
    yield
    torch.compiler.reset()


def new_compiler(backend="eager"):
    torch.compiler.reset()
    return CompileCounterWithBackend(backend)


def graphs(compiler):
    return [graph.code for graph in compiler.graphs]


def assert_boundary(dump, stem, result):
    forward, backward = dump[f"{stem}.forward.0"], dump[f"{stem}.backward.0"]
    assert forward.opaque and holds(forward.outputs["0"], result[0]) and holds(backward.outputs["0"], result[1])
    assert any(stem in note and "compiled" in note for note in dump.notes)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("given", ["compiled", "inner", "nothing"])
def test_a_compiled_model(observe, backend, given):
    def make():
        compilers.append(new_compiler(backend))
        inner = Mlp()
        compiled[:] = [torch.compile(inner, backend=compilers[-1], fullgraph=True)]
        return inner if given == "inner" else compiled[0]

    compilers, compiled = [], []
    dump = observe(lambda _: train(compiled[0]), make, give_model=given != "nothing")
    assert graphs(compilers[1]) == graphs(compilers[0]) and compilers[1].frame_count == 1
    assert_boundary(dump, "Module.Mlp", dump.result)
    assert len(dump.where(kind="module")) == 2 and not dump.where(op="Functional.gelu")
    assert len(dump.where(kind="parameter_grad")) == 2


@pytest.mark.parametrize("model_class", [Mlp, Broken, lambda: nn.Sequential(nn.Linear(4, 4), nn.Dropout())])
def test_starting_and_stopping_cause_no_compilation(tmp_path, model_class):
    compiler = new_compiler()
    train(torch.compile(model_class(), backend=compiler))
    expected, compiler = graphs(compiler), new_compiler()
    model = torch.compile(model_class(), backend=compiler)
    debugger = PrecisionDebugger(dump_path=tmp_path, step=[0, 2])
    for _ in range(4):
        with debugger.record(model):
            train(model)
    assert graphs(compiler) == expected
    dump = Recording(tmp_path)
    assert [record.step for record in dump.where(kind="module", phase="forward")] == [0, 2] and not dump.errors


@pytest.mark.parametrize("level", ["L0", "L1"])
def test_a_region_is_noted_at_levels_that_do_not_record_it(record, level):
    model = Mlp()
    compiled = torch.compile(model if level == "L1" else lambda x: model(x), backend="eager")
    dump = record(lambda: train(compiled), level=level)
    assert "compiled" in dump.notes[0] and not dump.where(opaque=True)


def wrap(model):
    model[1] = torch.compile(model[1], backend="aot_eager")


def replace_forward(model):
    model[1].forward = torch.compile(model[1].forward, backend="aot_eager")


@pytest.mark.parametrize("compile_part", [wrap, replace_forward, lambda model: model[1].compile(backend="aot_eager")])
@pytest.mark.parametrize("while_recording", [False, True], ids=["before", "while recording"])
def test_a_compiled_part_of_an_eager_model(observe, compile_part, while_recording):
    def make():
        torch.compiler.reset()
        model = nn.Sequential(nn.Identity(), Mlp(), nn.Identity())
        while_recording or compile_part(model)
        return model

    dump = observe(lambda model: (while_recording and compile_part(model)) or train(model), make)
    assert_boundary(dump, "Module.1.Mlp", dump.result)
    assert not dump["Module.2.Identity.forward.0"].opaque and not dump.where(op="Functional.gelu")
    assert dump.has("Tensor.square.0.forward")


def test_a_compiled_function_has_gradients_at_its_boundary(observe):
    dump = observe(lambda model: train(torch.compile(lambda x: model(x).sin(), backend="aot_eager")), Mlp)
    assert holds(dump["Compiled.<lambda>.0.backward"].outputs["0"], dump.result[1])
    assert holds(dump["Module.fc1.Linear.parameters_grad.0"].outputs["weight"], dump.model.fc1.weight.grad)


def test_a_compiled_function_that_runs_a_whole_training_step(observe):
    def program(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step(x):
            loss = model(x).sum()
            loss.backward()
            optimizer.step()
            return loss

        compiler = new_compiler()
        return torch.compile(step, backend=compiler)(torch.randn(4)), graphs(compiler)

    dump = observe(program, Mlp)
    assert holds(dump["Compiled.step.0.forward"].outputs["0"], dump.result[0])


def test_an_exception_in_compiled_code_leaves_recording_on(observe):
    def program(model):
        with pytest.raises(IndexError):
            torch.compile(lambda x, index: x.index_select(0, index), backend="eager")(torch.ones(2), torch.tensor([5]))
        return train(model)

    dump = observe(program, Mlp)
    assert dump["Compiled.<lambda>.0.forward"].inputs["1"].max == 5 and dump.has("Functional.gelu.0.backward")


@contextlib.contextmanager
def traced():
    previous = sys.gettrace()
    sys.settrace(lambda *_: None)
    yield
    sys.settrace(previous)


@pytest.mark.parametrize("tool", [contextlib.nullcontext, cProfile.Profile, traced])
def test_a_profiler_or_debugger_keeps_its_hook_and_the_result_is_recorded(record, tool):
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    compiled(torch.ones(2))

    def program():
        with tool():
            hooks = sys.getprofile(), sys.gettrace()
            compiled(torch.ones(2))
            assert (sys.getprofile(), sys.gettrace()) == hooks

    assert record(program)["Compiled.<lambda>.0.forward"].outputs["0"].max == 2


def test_torch_ops_that_compile_behind_the_scenes(observe):
    dump = observe(lambda: torch.cond(torch.ones(()) > 0, torch.sin, torch.cos, (torch.randn(3),)) * 2)
    assert holds(dump["Tensor.mul.0.forward"].outputs["0"], dump.result)


def test_force_eager_looks_inside_and_then_lets_go(record):
    compiler = new_compiler()
    model = torch.compile(Mlp(), backend=compiler)
    dump = record(train, model, force_eager=True)
    assert dump["Functional.gelu.0.backward"].module == "act" and not dump.notes and not compiler.frame_count
    assert dump.names == record(train, Mlp()).names
    train(model)
    assert compiler.frame_count == 1


def test_a_compiled_optimizer_step_is_compiled_once(tmp_path):
    model, compiler = Mlp(), new_compiler()
    step = torch.compile(torch.optim.SGD(model.parameters(), lr=0.1).step, backend=compiler)
    train(model)
    step()
    expected, debugger = graphs(compiler), PrecisionDebugger(dump_path=tmp_path)
    for _ in range(2):
        debugger.start(model)
        train(model)
        step()
        debugger.stop()
    assert graphs(compiler) == expected
    assert [record.step for record in Recording(tmp_path).where(op="Compiled.step")] == [0, 1]


def test_compiled_autograd_is_unchanged_and_the_dump_says_what_it_lacks(observe):
    def program(model):
        compiler, x = new_compiler(), leaf(4)
        loss = model(x).sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend=compiler)):
            loss.backward()
        return x.grad

    try:
        dump = observe(program, lambda: nn.Linear(4, 2))
    finally:
        torch._dynamo.utils.counters.clear()
    assert dump.has("Functional.linear.0.forward") and "compiled autograd" in dump.notes[-1]
