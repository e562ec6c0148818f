"""Copies, threads, workers and exceptions; and that torch and the model end up as they were."""

import concurrent.futures
import copy
import gc
import io
import logging
import pickle
import sys
import threading
import types
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

from probe import PrecisionDebugger
from probe.capture import (
    catalog,
    modules,
    ops,
    optimizers,
    read_cache,
    reading,
    record_log,
    recorder,
    routes,
    selection,
)
from probe.hooks import compiled, gradients
from probe.store import writer
from probe.summary import host
from tests.capture.models import Mlp, leaf, train
from tests.support.observing import Recording, bits, holds


def state_of_torch(model):
    owners = [
        *(torch, torch.Tensor, torch.autograd, torch.overrides, torch.nn.functional, torch.distributed, torch._VF),
        *(torch.jit._script, torch.jit._trace, torch.ScriptFunction, torch.ScriptMethod, torch._dynamo.eval_frame),
        *(nn.Module, threading.Thread, *torch.autograd.Function.__mro__, *map(type, model.modules()), *model.modules()),
    ]
    attributes = {(id(owner), name): id(value) for owner in owners for name, value in vars(owner).items()}
    return attributes, torch._C._len_torch_function_stack()


def hooks_on(model, *tensors):
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    tables = [_global_optimizer_post_hooks, _global_optimizer_pre_hooks]
    for owner in (nn.modules.module, *model.modules()):
        tables += [table for name, table in vars(owner).items() if name.endswith("hooks") and isinstance(table, dict)]
    for tensor in (*model.parameters(), *tensors):
        tables += [tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}]
        for register in (tensor.grad_fn.register_hook, tensor.grad_fn.register_prehook) if tensor.grad_fn else ():
            with register(print) as handle:
                tables.append(handle.hooks_dict_ref())
    return sum(map(len, tables))


@pytest.mark.parametrize("fails", [False, True], ids=["healthy", "after an exception"])
@pytest.mark.parametrize("level", ["L0", "L1", "mix"])
def test_torch_and_the_model_end_up_as_they_were(tmp_path, record, level, fails):
    model = Mlp()
    record(train, model)  # torch imports some of its own parts on first use
    before, hook_count = state_of_torch(model), hooks_on(model)
    debugger = PrecisionDebugger(dump_path=tmp_path / "dump", level=level).start(model)
    y = model(leaf(4))
    debugger.save(y, "y")
    if fails:
        with pytest.raises(RuntimeError):
            model(leaf(5))
    assert state_of_torch(model) != before
    debugger.stop()
    assert state_of_torch(model) == before and hooks_on(model, y) > hook_count
    debugger.step()
    assert state_of_torch(model) == before and hooks_on(model, y) == hook_count


@pytest.mark.parametrize("task", ["statistics", "tensor"])
@pytest.mark.parametrize("backward", [True, False], ids=["backward", "forward only"])
def test_no_tensor_is_kept_alive_even_without_the_cycle_collector(tmp_path, task, backward):
    def use(model):
        x = leaf(2, 3, 4)
        y = model(x).add_(1)
        y[0].mul_(2)
        loss = (y * y).sum()
        if backward:
            loss.backward()
        tensors = [x, y, loss, *([x.grad] if backward else [])]
        return [weakref.ref(thing) for tensor in tensors for thing in (tensor, tensor.untyped_storage())]

    model = Mlp()
    gc.disable()
    try:
        with PrecisionDebugger(dump_path=tmp_path, task=task).record(model):
            assert not any(reference() is not None for reference in use(model))
        references = [weakref.ref(model), weakref.ref(model.fc1.weight)]
        del model
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save])
def test_copies_during_and_after_recording(observe, record, duplicate):
    def program(model):
        loss = model(leaf(4)).sum()
        twins.append(duplicate(model))
        loss.backward()
        return train(twins[-1]), b"probe" in pickle.dumps(model)

    twins = []
    dump = observe(program, Mlp)
    assert dump.has("Module.fc1.Linear.backward.0", "Module.fc1.Linear.backward.1")
    for twin in (twins[1], duplicate(dump.model)):
        assert hooks_on(twin) == hooks_on(Mlp()) and record(train, twin).names == record(train, Mlp()).names


@pytest.mark.parametrize("swap", [False, True], ids=["in place", "by swapping"])
def test_a_model_may_be_cast_and_reloaded_while_recording(observe, monkeypatch, swap):
    def program(model):
        train(model)
        model.zero_grad()
        model.double().load_state_dict(Mlp().state_dict())
        model(leaf(4, dtype=torch.float64)).sum().backward()

    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", swap)
    dump = observe(program, Mlp)
    assert holds(dump["Module.fc1.Linear.parameters_grad.1"].outputs["weight"], dump.model.fc1.weight.grad)


@pytest.mark.parametrize("started", ["before", "while recording"])
def test_threads_keep_their_own_nesting(observe, started):
    meeting = threading.Barrier(3, timeout=30)

    class Meeting(Mlp):
        def forward(self, x):
            meeting.wait()
            return super().forward(x)

    def work(model, x):
        return torch.autograd.grad(model(x).sum(), x)

    def program(model):
        with concurrent.futures.ThreadPoolExecutor(3) as new_pool:
            pool = old_pool if started == "before" else new_pool
            return list(pool.map(work, [model] * 3, [leaf(4) for _ in range(3)]))

    with concurrent.futures.ThreadPoolExecutor(3) as old_pool:
        dump = observe(program, Meeting)
    assert len(set(dump.names)) == len(dump.names)
    for phase in ("forward", "backward"):
        assert sorted(r.module for r in dump.where(op="Functional.linear", phase=phase)) == ["fc1"] * 3 + ["fc2"] * 3
    recorded = [bits(record.outputs["0"].load()) for record in dump.where(op="Meeting", phase="backward")]
    assert all(bits(gradient) in recorded for [gradient] in dump.result)
    assert started == "before" or len(dump.where(op="Tensor.sum", phase="forward")) == 3


@pytest.mark.parametrize("daemon", [False, True], ids=["thread", "daemon"])
def test_ops_outside_modules_are_recorded_in_all_new_threads_but_daemons(observe, daemon):
    def program():
        thread = threading.Thread(target=lambda: torch.ones(2).cos(), daemon=daemon)
        thread.start()
        thread.join()

    assert observe(program).names == ([] if daemon else ["Torch.ones.0.forward", "Tensor.cos.0.forward"])


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return Mlp()(torch.randn(4)).detach().erf()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_data_loader_workers_leave_the_dump_alone(observe, workers):
    def program(model):
        loader = torch.utils.data.DataLoader(Noisy(), batch_size=2, shuffle=True, num_workers=workers)
        return [model(batch).sum().backward() for batch in loader]

    dump = observe(program, lambda: nn.Linear(4, 1))
    assert dump.has("Module.Linear.backward.1") and len(dump.where(op="Tensor.erf")) == (0 if workers else 4)
    assert [path.name for path in dump.folder.rglob("*.*")] == ["rank0.h5"] and not dump.notes


def test_an_op_that_raises_is_recorded_with_its_inputs(observe):
    def program(model):
        with pytest.raises(RuntimeError) as caught:
            model(torch.full((2, 5), 7.0))
        return str(caught.value), train(model)

    dump = observe(program, Mlp)
    failed = dump["Functional.linear.0.forward"]
    assert (failed.inputs["0"].shape, failed.inputs["0"].max, failed.outputs) == ((2, 5), 7, {})
    assert failed.error == dump["Module.Mlp.forward.0"].error == f"RuntimeError: {dump.result[0]}"
    assert dump["Tensor.square.0.forward"].module == "" and dump["Functional.linear.1.backward"].module == "fc1"
    assert dump["Functional.linear.1.forward"].error is None


def test_an_exception_in_backward_or_in_an_optimizer(observe):
    def program(model):
        x = leaf(4) + 0
        x.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model(x).sum().backward()
        optimizer = torch.optim.SGD(model.parameters())
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)  # before the update, which therefore has no record
        with pytest.raises(TypeError), mock.patch.dict(optimizer.param_groups[0], lr=None):
            optimizer.step()
        train(model)
        optimizer.step()

    dump = observe(program, Mlp)
    assert dump.has("Functional.linear.0.backward", "Module.Mlp.backward.1", "Optimizer.SGD.step.0.forward")
    assert dump["Optimizer.SGD.step.1.forward"].outputs and dump["Functional.gelu.1.forward"].module == "act"


def test_a_wrong_operand_still_falls_back_to_its_reflected_operator(observe):
    class Reflecting:
        def __radd__(self, other):
            return "reflected"

        __rpow__ = __rmatmul__ = __rfloordiv__ = __radd__

    def program():
        x, other = torch.ones(2), Reflecting()
        return x + other, x**other, x @ other, x // other, x == other, x != "text"

    assert observe(program).result == ("reflected",) * 4 + (False, True)


PARTS = [
    (host, "summarise"),
    (reading.TensorReader, "read"),
    (catalog, "_name_of"),
    (ops.HOOKModule, "arguments"),
    (modules.ModuleCallee, "arguments"),
    (modules.ModuleNames, "adopt"),
    (optimizers.OptimizerCallee, "state"),
    (compiled, "module_behind"),
    (gradients.InputEdges, "find_ports"),
    (gradients.Window, "cut"),
    (record_log.RecordLog, "add"),
    (routes, "find"),
    (read_cache.GradientCache, "at_node"),
    (recorder.Recorder, "new_call"),
    (recorder, "locate"),
    (selection.Selection, "choose"),
    (writer.StepWriter, "record"),
]


@pytest.mark.parametrize(("owner", "name"), PARTS, ids=[name for _, name in PARTS])
def test_an_error_inside_the_probe_never_reaches_the_program(tmp_path, monkeypatch, caplog, owner, name):
    def run():
        torch.manual_seed(0)
        model = Mlp()
        result = train(model), torch.compile(torch.sin, disable=name != "module_behind", backend="eager")(leaf(2))
        torch.einsum("ij,jk->ik", leaf(2, 2), leaf(2, 2)).sum().backward()  # its result is a view
        torch.optim.SGD(model.parameters()).step()
        return bits([result, list(model.parameters())])

    expected = run()
    monkeypatch.setattr(owner, name, eval(compile("lambda *_, **__: 1 / 0", f"{owner.__name__}.{name}", "eval")))
    filters = {"tensor_list": ["Linear"]} if name == "choose" else {}  # without one, there is no choice to make
    with caplog.at_level(logging.WARNING, "probe"), PrecisionDebugger(dump_path=tmp_path, **filters).record():
        assert run() == expected
    [error] = Recording(tmp_path).errors
    assert "ZeroDivisionError" in error and caplog.text.count("ZeroDivisionError") == 1


def test_an_older_triton_whose_interpreter_has_no_run_method(record, monkeypatch):
    interpreter = types.ModuleType("triton.runtime.interpreter")
    interpreter.InterpretedFunction = type("InterpretedFunction", (), {})  # up to 3.2, each instance makes its own
    monkeypatch.setitem(sys.modules, interpreter.__name__, interpreter)
    assert record(lambda: torch.ones(1)).has("Torch.ones.0.forward")
