"""Calls that change their arguments."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.capture.models import leaf, train
from tests.support.observing import holds

CHANGES = {
    "Tensor.add_": lambda x: x.add_(1),
    "Tensor.mul_": lambda x: x.__imul__(3),
    "Tensor.pow_": lambda x: x.__ipow__(2),
    "Tensor.masked_fill_": lambda x: x.masked_fill_(x > 0, 7),
    "Tensor.copy_": lambda x: x.copy_(torch.ones(5)),
    "Tensor.normal_": lambda x: x.normal_(),
    "Tensor.t_": lambda x: x.t_(),
    "Tensor.unsqueeze_": lambda x: x.unsqueeze_(0),
    "Functional.relu": lambda x: F.relu(x, inplace=True),
    "Functional.silu": lambda x: F.silu(x, True),
    "Functional.dropout": lambda x: F.dropout(x, 0.5, True, True),
    "Torch.clamp_": lambda x: torch.clamp_(x, min=0),
    "Aten.add_": lambda x: torch.ops.aten.add_.Scalar(x, 2),
}


@pytest.mark.parametrize("op", CHANGES)
def test_inputs_are_from_before_the_call_and_outputs_from_after(observe, op):
    def program():
        x = torch.randn(3, 5)
        return x.clone(), CHANGES[op](x)

    dump = observe(program)
    before, after = dump.result
    changed = dump[f"{op}.0.forward"]
    assert holds(changed.inputs["0"], before) and holds(changed.outputs["0"], after)
    assert list(changed.outputs) == ["0"]


def test_a_changed_argument_that_is_not_returned_is_a_mutated_output(observe):
    def program():
        x, parts = torch.zeros(4), [torch.zeros(2), torch.ones(2)]
        x[1:3] = 5
        torch._foreach_add_(parts, 2)
        return x, parts

    dump = observe(program)
    x, _ = dump.result
    assigned, added = dump["Tensor.__setitem__.0.forward"], dump["Torch._foreach_add_.0.forward"]
    assert assigned.inputs["0"].max == 0 and holds(assigned.outputs["mutated.0"], x)
    assert added.inputs["0.1"].max == 1 and [info.max for info in added.outputs.values()] == [2, 3]


def test_out_arguments(observe):
    def program():
        x, total, pair = torch.randn(3, 4), torch.zeros(3, 4), (torch.empty(0), torch.empty(0, dtype=torch.long))
        torch.add(x, 1, out=total)
        torch.max(x, 1, out=pair)
        return total, pair

    dump = observe(program)
    total, (values, indices) = dump.result
    added, largest = dump["Torch.add.0.forward"], dump["Torch.max.0.forward"]
    assert added.inputs["out"].max == 0 and holds(added.outputs["0"], total)
    assert holds(largest.outputs["0"], values) and holds(largest.outputs["1"], indices)


@pytest.mark.parametrize("training", [True, False])
def test_running_statistics_change_only_in_training(observe, training):
    dump = observe(train, lambda: nn.BatchNorm1d(3).train(training))
    norm = dump["Functional.batch_norm.0.forward"]
    assert norm.inputs["1"].norm == 0
    assert list(norm.outputs) == ["0", "mutated.1", "mutated.2"][: 3 if training else 1]
    assert not training or holds(norm.outputs["mutated.1"], dump.model.running_mean)


def test_embedding_with_max_norm_changes_its_weight(observe):
    dump = observe(lambda model: model(torch.arange(3)), lambda: nn.Embedding(3, 9, max_norm=1.0))
    assert holds(dump["Functional.embedding.0.forward"].outputs["mutated.1"], dump.model.weight)


@pytest.mark.parametrize("shape", [(3, 4), (2, 3, 4)], ids=["2-D", "3-D, whose output is a view"])
def test_inplace_relu_after_linear_has_the_gradients_of_plain_relu(observe, shape):
    def program(model):
        model(leaf(*shape)).square().sum().backward()

    def make(inplace):
        return lambda: nn.Sequential(nn.Linear(4, 5), nn.ReLU(inplace), nn.Linear(5, 2))

    changed, plain = observe(program, make(True)), observe(program, make(False))
    assert sorted(changed.names) == sorted(plain.names)
    for expected in plain.where(phase="backward"):
        got = changed[expected.name]
        for got_side, expected_side in ((got.inputs, expected.inputs), (got.outputs, expected.outputs)):
            assert list(got_side) == list(expected_side), expected.name
            assert all(holds(got_side[slot], info.load()) for slot, info in expected_side.items())


VIEWS = {
    "slice": lambda x: x[:, 1:3],
    "row": lambda x: x[1],
    "transpose": lambda x: x.t(),
    "flat": lambda x: x.view(-1),
    "view of a view": lambda x: x.t()[1:][:, ::2],
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_changed_in_place_has_its_own_gradients(observe, view):
    weights = torch.randn(3, 4)

    def program():
        x, scale = leaf(3, 4), leaf(())
        base = x.exp() + 1
        VIEWS[view](base).mul_(3).add_(scale)
        (base * weights).sum().backward()
        return x.grad, scale.grad

    dump = observe(program)
    arriving = VIEWS[view](weights)
    added, scaled = dump["Tensor.add_.0.backward"], dump["Tensor.mul_.0.backward"]
    assert holds(added.inputs["0"], arriving) and holds(added.outputs["1"], dump.result[1])
    assert holds(scaled.inputs["0"], arriving) and holds(scaled.outputs["0"], 3 * arriving)
    assert holds(dump["Tensor.exp.0.backward"].outputs["0"], dump.result[0])


def test_item_assignment_passes_gradients_to_both_sides(observe):
    weights = torch.randn(4)

    def program():
        base = leaf(4) + 0
        base[1:3] = leaf(2)
        (base * weights).sum().backward()

    backward = observe(program)["Tensor.__setitem__.0.backward"]
    assert holds(backward.inputs["mutated.0"], weights) and holds(backward.outputs["2"], weights[1:3])
    assert holds(backward.outputs["0"], weights * torch.tensor([1, 0, 0, 1]))


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_a_module_that_changes_its_input(observe, level):
    class Doubler(nn.Module):
        def forward(self, x):
            x *= 2
            return x.sum()

    def program(model):
        x = leaf(3)
        model(x + 0).backward()
        return x, x.grad

    dump = observe(program, Doubler, level=level)
    x, gradient = dump.result
    forward = dump["Module.Doubler.forward.0"]
    assert holds(forward.inputs["0"], x) and holds(forward.outputs["mutated.0"], 2 * x)
    assert holds(dump["Module.Doubler.backward.0"].outputs["0"], gradient)


def test_writes_that_move_no_version_counter_are_never_stale(observe):
    def program():
        x = torch.ones(4)
        x.sum()
        x.data.mul_(2)
        x.sum()
        x.numpy()[:] = 3
        x.sum()

    assert [record.inputs["0"].max for record in observe(program).where(op="Tensor.sum")] == [1, 2, 3]


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_an_optimizers_step_holds_parameters_before_and_after(observe, optimizer, options):
    def program(model):
        train(model)
        before = model.weight.detach().clone()
        optimizer(model.parameters(), lr=0.1, **options).step()
        return before

    dump = observe(program, lambda: nn.Linear(4, 2))
    step = dump[f"Optimizer.{optimizer.__name__}.step.0.forward"]
    assert (step.kind, step.op) == ("op", f"Optimizer.{optimizer.__name__}.step")
    assert holds(step.inputs["param.weight"], dump.result) and holds(step.inputs["grad.weight"], dump.model.weight.grad)
    assert holds(step.outputs["param.weight"], dump.model.weight) and step.inputs["group0.lr"] == 0.1
    for fused in [record for record in dump.records if "_fused_" in record.op]:
        assert holds(fused.outputs["mutated.0.0"], dump.model.weight)


def test_an_optimizer_with_a_closure(observe):
    def program(model):
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)
        return optimizer.step(lambda: optimizer.zero_grad() or train(model)[0].square().sum().detach())

    dump = observe(program, lambda: nn.Linear(4, 2))
    assert dump.has("Optimizer.LBFGS.step.0.forward", "Module.Linear.backward.1")
