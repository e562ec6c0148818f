"""The calls of `PrecisionDebugger`, and where steps end."""

import gc
import types

import pytest
import torch
from torch import nn

from probe import PrecisionDebugger, ProbeError, module_dump, module_dump_end, open_dump
from tests.capture.models import Mlp, leaf, train
from tests.support.observing import Recording, holds


@pytest.fixture
def make(tmp_path):
    def make(**settings):
        made.append(PrecisionDebugger(dump_path=tmp_path, **settings))
        return made[-1]

    made = []
    yield make
    for debugger in made:
        debugger.step()


def calls_per_step(folder, op="Mlp"):
    dump = open_dump(folder)
    return {step: sum(r.op == op and r.phase == "forward" for r in dump.records(step=step)) for step in dump.steps}


def test_defaults(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with PrecisionDebugger().record():
        train(Mlp())
    dump = Recording(tmp_path / "dump" / "step0" / "rank0.h5")
    assert {record.kind for record in dump.records} == {"op", "module", "parameter_grad"}
    assert not dump.records[-1].outputs["0"].has_values


def test_keywords_beat_the_file_in_their_documented_order(tmp_path):
    (tmp_path / "config.yaml").write_text("task: statistics\nlevel: L0\nstep: [0]\ntensor: {list: [gelu]}")
    debugger = PrecisionDebugger(tmp_path / "config.yaml", "tensor", tmp_path / "out", "L1", [1, "3-4"])
    for _ in range(6):
        with debugger.record():
            train(Mlp())
    assert calls_per_step(tmp_path / "out", "Functional.gelu") == {1: 1, 3: 1, 4: 1}
    assert Recording(tmp_path / "out").records[0].outputs["0"].has_values


def test_methods_work_on_the_class_and_the_debugger_needs_no_reference(tmp_path):
    model = Mlp()
    PrecisionDebugger({"dump_path": str(tmp_path)})
    for _ in range(2):
        gc.collect()
        assert isinstance(PrecisionDebugger.start(model=model), PrecisionDebugger)
        PrecisionDebugger.save(model(leaf(4)), "y")
        PrecisionDebugger.stop()
        PrecisionDebugger.step()
    assert calls_per_step(tmp_path) == calls_per_step(tmp_path, "y") == {0: 1, 1: 1}


def test_after_stop_records_are_readable_and_backward_is_still_recorded(make, tmp_path):
    model = Mlp()
    debugger = make().start(model)
    y = model(leaf(4))
    debugger.stop()
    assert Recording(tmp_path).names[-1] == "Module.Mlp.forward.0"
    model(y).sum().backward(retain_graph=True)
    debugger.step()
    y.sum().backward()
    dump = Recording(tmp_path)
    assert dump.has("Module.Mlp.backward.0", "Functional.gelu.0.backward", "Module.fc1.Linear.parameters_grad.0")
    assert len(dump.where(op="Functional.gelu")) == 2 and not dump.where(op="Tensor.sum") and not dump.notes


def test_several_pairs_fall_in_one_step_and_go_on_counting(make, tmp_path):
    model, debugger = Mlp(), make()
    for _ in range(3):
        debugger.start(model)
        train(model)
        debugger.stop()
        train(model)
    debugger.step()
    assert calls_per_step(tmp_path) == {0: 3} and Recording(tmp_path).has("Module.Mlp.backward.2")


def test_start_and_stop_may_be_called_inside_a_module(make, tmp_path):
    class Inside(Mlp):
        def forward(self, x):
            debugger.start(self)
            x = self.fc1(x)
            debugger.stop()
            return self.fc2(x)

    model, debugger = nn.Sequential(Inside(), Inside()), make(level="L1")
    debugger.start(model)
    model(torch.ones(4))
    assert [(r.op, r.module) for r in Recording(tmp_path).where(op="Functional.linear")] == [
        ("Functional.linear", "0.fc1"),
        ("Functional.linear", "1.fc1"),
    ]
    assert not torch._C._len_torch_function_stack()


def test_a_step_may_end_inside_a_backward_pass(make, tmp_path):
    model = Mlp()
    debugger = make().start(model)
    x = leaf(4)
    x.register_hook(lambda _: debugger.step())
    model(x).sum().backward()
    assert Recording(tmp_path).has("Functional.linear.0.backward")
    assert not torch.overrides.has_torch_function((x,))  # so fast paths stay open
    debugger.start().stop()
    assert not torch._C._len_torch_function_stack()


@pytest.mark.parametrize(
    ("auto_step", "expected"), [(None, {0: 2, 1: 2}), (True, dict.fromkeys(range(4), 1)), (False, {0: 4})]
)
@pytest.mark.parametrize("optimizer_inside", [True, False], ids=["optimizer inside", "optimizer outside"])
def test_steps_without_calls_of_step(make, tmp_path, auto_step, expected, optimizer_inside):
    model, debugger = Mlp(), make(auto_step=auto_step)
    optimizer = torch.optim.SGD(model.parameters())
    for batch in range(4):
        debugger.start(model)
        train(model)
        optimizer_inside or debugger.stop()
        if batch % 2:
            optimizer.step()
        optimizer_inside and debugger.stop()
    assert calls_per_step(tmp_path) == expected


@pytest.mark.parametrize("auto_step", [None, True])
def test_calls_of_step_are_not_counted_twice(make, tmp_path, auto_step):
    model, debugger = Mlp(), make(auto_step=auto_step)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        debugger.start(model)
        train(model)
        optimizer.step()
        debugger.stop()
        debugger.step()
    assert calls_per_step(tmp_path) == {0: 1, 1: 1, 2: 1}


def test_after_the_first_call_of_step_optimizers_end_no_step(make, tmp_path):
    model, debugger = Mlp(), make()
    debugger.step()
    for _ in range(2):
        debugger.start(model)
        train(model)
        torch.optim.SGD(model.parameters()).step()
        debugger.stop()
    assert calls_per_step(tmp_path) == {1: 2}


def test_set_init_step_and_rank_id(make, tmp_path):
    debugger = make(step=["10-11"], rank=[3])
    debugger.set_init_step(9)
    for rank in (3, 3, 2):
        with debugger.record(rank_id=rank):
            torch.ones(1)
    assert [path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.h5")] == ["step10/rank3.h5"]
    assert [(record.step, record.rank) for record in Recording(tmp_path).records] == [(10, 3)]


@pytest.mark.parametrize("give_model", [True, False])
def test_token_range_keeps_some_calls_of_the_model(make, tmp_path, give_model):
    model = Mlp()
    with make().record(model if give_model else None, token_range=[1, 2]):
        for token in range(5):
            model(torch.full((4,), float(token))).argmax()
    dump = Recording(tmp_path)
    assert [record.inputs["0"].max for record in dump.where(op="Mlp")] == [1, 2]
    assert len(dump.where(op="Functional.gelu")) == 2 and dump.names[-1] == "Module.Mlp.forward.2"


@pytest.mark.parametrize("level", ["debug", "mix"])
def test_save(make, tmp_path, level):
    debugger, x = make(level=level, task="tensor"), leaf(3)
    with debugger.record():
        y = x * 2
        debugger.save({"y": y, "more": [x, 5]}, "state")
        debugger.save(y, "state", save_backward=False)
        debugger.save(0.5, "rate")
        (y * 3).sum().backward()
    dump = Recording(tmp_path)
    assert [record.name for record in dump.where(kind="saved")] == [
        *("state.0.debug", "state.1.debug", "rate.0.debug", "state_grad.0.debug")
    ]
    assert holds(dump["state.0.debug"].outputs["y"], y) and dump["rate.0.debug"].outputs["0"] == 0.5
    assert {slot: info.mean for slot, info in dump["state_grad.0.debug"].outputs.items()} == {"y": 3, "more.0": 6}
    assert (len(dump.records) == 4) == (level == "debug")


def test_save_needs_no_start(make, tmp_path):
    debugger = make(level="debug")
    for value in (1.0, 2.0):
        debugger.save(torch.tensor(value), "loss")
        debugger.step()
    assert [(record.step, record.outputs["0"].max) for record in Recording(tmp_path).records] == [(0, 1), (1, 2)]


@pytest.mark.parametrize("level", ["L0", "L1", "mix"])
def test_module_dump_records_a_module_and_nothing_inside_it(observe, level):
    def program(model):
        x = leaf(4)
        module_dump(model[0], "first")
        hidden = model[0](x)
        module_dump_end()
        model[1](hidden).sum().backward()
        return x.grad

    dump = observe(program, lambda: nn.Sequential(Mlp(), Mlp()), level=level)
    assert [r.name for r in dump.records if r.module.startswith("0") and r.kind != "parameter_grad"] == [
        *("Module.first.Mlp.forward.0", "Module.first.Mlp.backward.0")
    ]
    assert holds(dump["Module.first.Mlp.backward.0"].outputs["0"], dump.result) and dump.where(module="1.act")


def test_register_and_restore_custom_api(observe, record):
    kernels = types.ModuleType("kernels")
    kernels.scale = original = lambda x, factor=2: x * factor

    def program():
        x = leaf(3)
        kernels.scale(x, factor=5).sum().backward()
        return x.grad

    PrecisionDebugger.register_custom_api(kernels, "scale")
    dump = observe(program)
    assert dump["kernels.scale.0.forward"].inputs["1"] == 5 and dump["kernels.scale.0.backward"].outputs["0"].mean == 5
    PrecisionDebugger.register_custom_api(module=kernels, api="scale", api_prefix="Mine")
    assert [name for name in record(program).names if "scale" in name] == [
        "Mine.scale.0.forward",
        "Mine.scale.0.backward",
    ]
    PrecisionDebugger.restore_custom_api(kernels, "scale")
    assert kernels.scale is original and not record(program).where(op="Mine.scale")


@pytest.mark.parametrize("kind", [staticmethod, classmethod, lambda function: function])
def test_a_method_as_a_custom_api(observe, kind):
    class Kernels:
        run = stored = kind(lambda *args: args[-1].exp())

    PrecisionDebugger.register_custom_api(Kernels, "run")
    dump = observe(lambda: Kernels().run(torch.ones(2)))
    PrecisionDebugger.restore_custom_api(Kernels, "run")
    assert holds(dump["Kernels.run.0.forward"].outputs["0"], dump.result)
    assert vars(Kernels)["run"] is vars(Kernels)["stored"]


def test_a_new_debugger_ends_the_step_of_the_old_one(tmp_path):
    PrecisionDebugger(dump_path=tmp_path / "first").start()
    torch.ones(1)
    with PrecisionDebugger(dump_path=tmp_path / "second").record():
        torch.zeros(1)
    assert Recording(tmp_path / "first").names == ["Torch.ones.0.forward"] and open_dump(tmp_path / "first").complete
    assert Recording(tmp_path / "second").names == ["Torch.zeros.0.forward"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda debugger: debugger.start("model"), "torch.nn.Module"),
        (lambda debugger: debugger.start(token_range=[2, 1]), "token_range"),
        (lambda debugger: debugger.start(rank_id=-1), "rank_id"),
        (lambda debugger: debugger.save("name", torch.ones(1)), "variable first"),
        (lambda debugger: debugger.set_init_step("3"), "whole number"),
        (lambda debugger: debugger.start().set_init_step(3), "before start"),
        (lambda debugger: debugger.register_custom_api(torch, "nonesuch"), "no function"),
        (lambda debugger: debugger.restore_custom_api(torch, "add"), "not registered"),
        (lambda debugger: module_dump("name", Mlp()), "Module and then a name"),
    ],
)
def test_bad_arguments_are_refused(make, call, message):
    with pytest.raises(ProbeError, match=message):
        call(make())


def test_save_before_start_leaves_automatic_steps_alone(make, tmp_path):
    model, debugger = Mlp(), make()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        debugger.save(1.0, "rate")
        debugger.start(model)
        train(model)
        optimizer.step()
        debugger.stop()
    assert calls_per_step(tmp_path) == {0: 1, 1: 1, 2: 1}


def test_save_between_stop_and_step_adds_no_step(make, tmp_path):
    model, debugger = Mlp(), make(auto_step=True, step=[0, 1, 2])
    for _ in range(3):
        debugger.start(model)
        train(model)
        debugger.stop()
        debugger.save(1.0, "loss")
        debugger.step()
    assert calls_per_step(tmp_path) == {0: 1, 1: 1, 2: 1}


def test_recording_may_begin_inside_a_device_block(make, tmp_path):
    debugger = make()
    with torch.device("meta"):
        debugger.start()
    outside = torch.ones(2)
    debugger.stop()
    assert outside.is_cpu
    assert torch.ones(2).is_cpu
    assert Recording(tmp_path).names == ["Torch.ones.0.forward"]


@pytest.mark.parametrize("stops_first", [False, True])
def test_a_gradient_that_a_node_hook_changes_through_numpy_is_read_again(make, tmp_path, stops_first):
    def double(gradients):
        gradients[0].numpy()[...] *= 2

    model, debugger = nn.Linear(3, 2), make(task="tensor")
    debugger.start(model)
    output = model(torch.ones(4, 3, requires_grad=True))
    output.grad_fn.register_prehook(double)
    loss = (output * torch.full((4, 2), 3.0)).sum()
    if stops_first:
        debugger.stop()
    loss.backward()
    debugger.step()
    assert holds(Recording(tmp_path)["Functional.linear.0.backward"].inputs["0"], torch.full((4, 2), 6.0))


def test_a_live_check_writes_no_file_for_a_step_without_records(make, tmp_path):
    model, debugger = Mlp(), make(task="acc_check")
    with debugger.record(model):
        train(model)
    with debugger.record(model):
        pass
    assert open_dump(tmp_path).steps == [0]
