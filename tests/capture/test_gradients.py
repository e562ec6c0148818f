"""Backward records hold true gradients, however autograd is used."""

import copy
import functools
import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from probe.records import TensorInfo
from tests.capture.models import Mlp, Transformer, leaf, train
from tests.support.observing import holds

OWNERS = {"Functional": F, "Torch": torch, "Tensor": torch.Tensor}


def assert_true_gradients(function, forward, backward):
    """Runs the call again on its recorded inputs, and asks autograd."""
    leaves = {
        slot: info.load().requires_grad_(info.requires_grad)
        for slot, info in forward.inputs.items()
        if isinstance(info, TensorInfo) and slot.isdigit()
    }
    arguments = [leaves[s].clone() if s in leaves else value for s, value in forward.inputs.items() if s.isdigit()]
    result = function(*arguments)
    outputs = result if isinstance(result, tuple) else (result,)
    wanted = {slot: tensor for slot, tensor in leaves.items() if tensor.requires_grad}
    assert list(backward.outputs) == list(wanted), backward.name
    if wanted:
        arriving = [info.load() for info in backward.inputs.values()]
        expected = torch.autograd.grad([outputs[int(slot)] for slot in backward.inputs], [*wanted.values()], arriving)
        for slot, gradient in zip(wanted, expected, strict=True):
            torch.testing.assert_close(backward.outputs[slot].load(), gradient, msg=f"{backward.name} {slot}")


@pytest.fixture
def transformer(observe):
    return observe(lambda model: model(torch.randint(32, (2, 5))).backward(), Transformer)


def test_each_op_gradient_of_a_transformer(transformer):
    differentiable = [r for r in transformer.where(kind="op", phase="forward") if r.outputs["0"].requires_grad]
    assert len(differentiable) == len(transformer.where(kind="op", phase="backward")) > 50
    for forward in differentiable:
        prefix, name = forward.op.split(".")
        function = operator.attrgetter(name) if name == "mT" else getattr(OWNERS[prefix], name)
        assert_true_gradients(function, forward, transformer[forward.name.replace("forward", "backward")])


def test_each_module_gradient_of_a_transformer(transformer):
    modules = dict(transformer.model.named_modules())
    forwards = transformer.where(kind="module", phase="forward")
    assert {record.module for record in forwards} == modules.keys() - {"blocks"}
    for forward in forwards:
        backward = transformer[forward.name.replace("forward", "backward")]
        assert_true_gradients(copy.deepcopy(modules[forward.module]), forward, backward)


def test_each_parameter_gradient_of_a_transformer(transformer):
    recorded = {
        f"{record.module}.{slot}": info
        for record in transformer.where(kind="parameter_grad")
        for slot, info in record.outputs.items()
    }
    parameters = dict(transformer.model.named_parameters(remove_duplicate=False))
    assert recorded.keys() == parameters.keys()
    assert all(holds(recorded[name], parameter.grad) for name, parameter in parameters.items())


def test_records_come_in_execution_order(observe):
    names = [name for name in observe(train, Mlp).names if "parameters_grad" not in name]
    assert names[1:] == [
        *("Functional.linear.0.forward", "Module.fc1.Linear.forward.0"),
        *("Functional.gelu.0.forward", "Module.act.GELU.forward.0"),
        *("Functional.linear.1.forward", "Module.fc2.Linear.forward.0"),
        *("Tensor.add.0.forward", "Module.Mlp.forward.0", "Tensor.square.0.forward", "Tensor.sum.0.forward"),
        *("Tensor.sum.0.backward", "Tensor.square.0.backward", "Tensor.add.0.backward"),
        *("Functional.linear.1.backward", "Module.fc2.Linear.backward.0"),
        *("Functional.gelu.0.backward", "Module.act.GELU.backward.0"),
        *("Functional.linear.0.backward", "Module.fc1.Linear.backward.0", "Module.Mlp.backward.0"),
    ]


def test_an_input_with_other_uses_gets_only_this_calls_share(observe):
    def program():
        x = leaf(3)
        (x * 2 + x * 5 + (x - x)).sum().backward()

    dump = observe(program)
    assert [dump[f"Tensor.mul.{n}.backward"].outputs["0"].mean for n in (0, 1)] == [2, 5]
    assert [info.mean for info in dump["Tensor.sub.0.backward"].outputs.values()] == [1, -1]


def test_ops_that_return_their_input(observe):
    def program():
        x = leaf(3)
        (x.contiguous() * 2 + F.dropout(x.exp(), 0.5, training=False).float() * 3).sum().backward()

    dump = observe(program)
    assert (
        dump["Functional.dropout.0.backward"].outputs["0"].mean == dump["Tensor.float.0.backward"].inputs["0"].mean == 3
    )
    assert dump["Tensor.contiguous.0.forward"].outputs["0"].requires_grad


def test_unused_outputs_and_pruned_inputs(observe):
    def program():
        x, weight = leaf(2, 4), leaf(4, 4)
        first, _ = F.linear(x, weight).chunk(2)
        return torch.autograd.grad(first.sum(), weight)

    dump = observe(program)
    assert list(dump["Tensor.chunk.0.backward"].inputs) == ["0"]
    linear = dump["Functional.linear.0.backward"]
    assert list(linear.outputs) == ["1"] and holds(linear.outputs["1"], dump.result[0])


def test_the_users_tensor_hooks_run_once_and_their_changes_are_seen(observe):
    def program():
        x, calls = leaf(3), []
        y = x * 2
        y.register_hook(lambda gradient: calls.append(1) or gradient * 10)
        y.retain_grad()
        y.sum().backward()
        return x.grad, y.grad, calls

    backward = observe(program)["Tensor.mul.0.backward"]
    assert (backward.inputs["0"].mean, backward.outputs["0"].mean) == (10, 20)


def save_matmuls(ctx, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.addmm.default else CheckpointPolicy.PREFER_RECOMPUTE


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": functools.partial(create_selective_checkpoint_contexts, save_matmuls),
    },
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("nested", [False, True], ids=["flat", "nested"])
def test_checkpoints(observe, kind, nested):
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = nn.Sequential(Mlp(), nn.Dropout(0.5), nn.Tanh())

        def forward(self, x):
            run = functools.partial(checkpoint, self.block, use_reentrant=kind == "reentrant") if nested else self.block
            return checkpoint(lambda x: run(x).sin(), x, **CHECKPOINTS[kind])

    dump = observe(train, Checkpointed)
    first, *again = dump.where(op="Functional.gelu", phase="forward")
    assert not first.recomputed and not first.during_backward and again
    for record in again:
        assert record.recomputed and record.during_backward and record.module == "block.0.act"
        assert holds(record.outputs["0"], first.outputs["0"].load())
    assert all(record.recomputed for record in dump.where(op="Tensor.sin", phase="forward")[1:])
    assert not any(record.error for record in dump.records)
    [linear] = dump.where(op="Functional.linear", phase="backward", module="block.0.fc1")
    assert holds(linear.outputs["1"], dump.model.block[0].fc1.weight.grad)
    assert holds(dump["Module.Checkpointed.backward.0"].outputs["0"], dump.result[1])
    assert dump.has("Module.block.0.fc1.Linear.parameters_grad.0")


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.square(*ctx.saved_tensors) * 3


cube = Cube.apply  # bound before recording starts


class Cubing(nn.Module):
    def forward(self, x):
        return cube(x)


def test_a_custom_function_and_the_ops_in_its_backward(observe):
    dump = observe(train, lambda: nn.Sequential(Cubing(), nn.Tanh()))
    assert not dump["Tensor.pow.0.forward"].during_backward
    inner = dump["Torch.square.0.forward"]
    assert inner.during_backward and not inner.recomputed and inner.module == "0"
    assert holds(dump["Function.Cube.0.backward"].outputs["0"], dump.result[1])
    assert holds(dump["Module.0.Cubing.backward.0"].outputs["0"], dump.result[1])


def test_an_apply_that_was_bound_before_is_left_as_it_was(record):
    before = cube
    record(lambda: cube(leaf(2)))
    assert cube is before


def test_a_custom_function_that_changes_its_input_and_has_several_outputs(observe):
    class Shift(torch.autograd.Function):
        @staticmethod
        def forward(x, amount):
            return x.add_(amount), x > 0, "text"

        @staticmethod
        def setup_context(ctx, inputs, outputs):
            ctx.mark_dirty(inputs[0])

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, gradient, *_):
            return gradient.flip(0), None

    def program():
        x = leaf(3)
        Shift.apply(x * 1, 2)[0].square().sum().backward()
        return x.grad

    dump = observe(program)
    assert dump["Tensor.flip.0.forward"].during_backward
    assert holds(dump["Function.Shift.0.backward"].outputs["0"], dump.result)


def test_double_backward(observe):
    def program(model):
        x = leaf(2, 4)
        [slope] = torch.autograd.grad(cube(model(x)).sum(), x, create_graph=True)
        slope.square().sum().backward()
        return slope, x.grad

    dump = observe(program, Mlp)
    assert holds(dump["Module.Mlp.backward.0"].outputs["0"], dump.result[0])
    assert dump.has("Functional.gelu.0.backward", "Functional.gelu.0.backward.1", "Torch.square.0.backward")


def test_each_backward_pass_keeps_its_records(observe):
    def program(model):
        y = model(leaf(2, 4))
        for scale in (1, 2, 4):
            y.backward(torch.full_like(y, scale), retain_graph=True)

    dump = observe(program, Mlp)
    for suffix, scale in (("", 1), (".1", 2), (".2", 4)):
        assert dump[f"Functional.linear.1.backward{suffix}"].inputs["0"].mean == scale
        assert dump[f"Module.Mlp.backward.0{suffix}"].inputs["0"].mean == scale
    assert [r.outputs["bias"].mean for r in dump.where(kind="parameter_grad", module="fc2")] == [2, 4, 8]


def test_each_backward_pass_recomputes_a_checkpoint(observe):
    def program(model):
        loss = checkpoint(model, leaf(4), use_reentrant=False).sum()
        loss.backward(retain_graph=True)
        loss.backward()

    dump = observe(program, Mlp)
    assert [record.recomputed for record in dump.where(op="Functional.gelu", phase="forward")] == [False, True, True]
    assert dump.has("Functional.gelu.0.backward", "Functional.gelu.0.backward.1")


def test_accumulated_gradients_are_recorded_pass_by_pass(observe):
    dump = observe(lambda model: [train(model) for _ in range(3)], Mlp)
    parts = [dump[f"Module.fc1.Linear.parameters_grad.{n}"].outputs["weight"].load() for n in range(3)]
    assert torch.equal(sum(parts), dump.model.fc1.weight.grad)


def test_a_module_called_twice_and_shared_weights(observe):
    def make():
        first, second = nn.Linear(4, 4), nn.Linear(4, 4)
        second.weight = first.weight
        return nn.Sequential(first, second, first)

    dump = observe(train, make)
    assert holds(dump["Module.0.Linear.backward.0"].outputs["0"], dump.result[1])
    assert dump.has("Module.0.Linear.forward.1", "Module.0.Linear.backward.1")
    shares = [dump[f"Functional.linear.{n}.backward"].outputs["1"].load() for n in range(3)]
    torch.testing.assert_close(sum(shares), dump.model[0].weight.grad)
    assert holds(dump["Module.1.Linear.parameters_grad.0"].outputs["weight"], dump.model[0].weight.grad)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_cached_weight(observe, dtype):
    def program(model):
        x = leaf(2, 3, 4)
        with torch.autocast("cpu", dtype):
            y = model(model(x).float())
        y.float().square().sum().backward()
        return y, x.grad

    dump = observe(program, lambda: nn.Linear(4, 4))
    forward = dump["Functional.linear.0.forward"]
    assert forward.inputs["1"].dtype == "float32" and forward.outputs["0"].load().dtype == dtype
    shares = [dump[f"Functional.linear.{n}.backward"].outputs["1"].load() for n in range(2)]
    assert torch.equal((shares[0].to(dtype) + shares[1].to(dtype)).float(), dump.model.weight.grad)
    assert holds(dump["Functional.linear.0.backward"].outputs["0"], dump.result[1])


def test_saved_tensor_hooks_and_anomaly_mode(observe):
    def program(model):
        with torch.autograd.graph.save_on_cpu(), torch.autograd.set_detect_anomaly(True):
            return train(model)

    assert observe(program, Mlp).has("Functional.gelu.0.backward")


def test_an_optimizer_that_steps_during_backward(observe):
    def program(model):
        optimizers = {p: torch.optim.SGD([p], lr=0.1) for p in model.parameters()}
        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(lambda p: optimizers[p].step())
        return train(model)

    assert [r.during_backward for r in observe(program, Mlp).where(op="Optimizer.SGD.step")] == [True] * 4


def test_a_call_in_backward_does_not_belong_to_an_op_that_handed_its_input_back(observe):
    class Hooked(nn.Module):
        def forward(self, x):
            y = x.exp()
            y.grad_fn.register_hook(lambda _, received: received[0].cos() is None or None)
            return y

    dump = observe(lambda model: model[0](leaf(3)).float().sum().backward(), lambda: nn.Sequential(Hooked()))
    assert dump["Tensor.cos.0.forward"].module == "0" and dump["Tensor.float.0.forward"].module == ""
