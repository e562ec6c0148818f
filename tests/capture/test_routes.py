"""A route that is remembered must give the records that a walk through the graph gives."""

import random

import pytest
import torch
import torch.nn.functional as F

from probe.capture import routes
from tests.capture.models import Arbitrary, Transformer, leaf
from tests.support.observing import everything, holds


@pytest.fixture(autouse=True)
def _nothing_remembered(monkeypatch):
    monkeypatch.setattr(routes, "_known", {})


def assert_remembering_changes_nothing(observe, monkeypatch, program, make_model=lambda: None):
    learning, remembering = [everything(observe(program, make_model)) for _ in range(2)]
    assert routes._known
    monkeypatch.setattr(routes, "_known", {})
    monkeypatch.setattr(routes, "_remember", lambda *_: None)
    assert learning == remembering == everything(observe(program, make_model))


@pytest.mark.parametrize("seed", range(4))
def test_arbitrary_programs(observe, monkeypatch, seed):
    def program(model):
        model(leaf(4, 4), leaf(4, 4).sin()).sum().backward()

    assert_remembering_changes_nothing(observe, monkeypatch, program, lambda: Arbitrary(random.Random(seed), 2))


@pytest.mark.parametrize("autocast", [False, True])
def test_a_transformer(observe, monkeypatch, autocast):
    def program(model):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(torch.randint(32, (2, 5)))
        loss.backward()

    assert_remembering_changes_nothing(observe, monkeypatch, program, Transformer)


@pytest.mark.parametrize("order", [1, -1], ids=["forwards", "backwards"])
def test_calls_of_one_form_whose_graphs_differ(observe, monkeypatch, order):
    def program():
        weight, other, view = leaf(3, 3), leaf(3, 3), torch.randn(3, 3)[:].requires_grad_()
        made, (first, second) = other * 2, leaf(2, 3, 3).sin().unbind()
        pairs = [(made, other * 3), (made, made), (made, weight), (other, weight), (view, weight), (first, second)]
        results = [op(a, b) for a, b in pairs[::order] for op in (torch.mul, torch.Tensor.type_as)]
        results += [second.contiguous(), first.contiguous()][::order]
        with torch.autocast("cpu", torch.bfloat16):  # it casts a leaf only once
            results += [F.linear(a, b) for a, b in pairs[::order]]
        sum((result * torch.randn(3, 3)).sum() for result in results).backward()

    assert_remembering_changes_nothing(observe, monkeypatch, program)


def test_a_graph_is_walked_once_for_each_form(record, monkeypatch):
    walks, walk = [], routes._walk
    monkeypatch.setattr(routes, "_walk", lambda *given, **options: walks.append(1) or walk(*given, **options))
    x, weight = leaf(2, 3, 4).sin(), leaf(5, 4)
    dump = record(lambda: [F.linear(x, weight).backward(torch.ones(2, 3, 5), retain_graph=True) for _ in range(3)])
    assert len(walks) == 1
    assert holds(dump["Functional.linear.2.backward"].outputs["1"], torch.ones(5, 6) @ x.view(6, 4))


def test_the_route_of_a_users_op_is_never_remembered(observe):
    def either(x, y):
        return x.sin() + y.cos() if x.sum() > 0 else y.sin() + x.cos()

    def program():
        for sign in (1.0, -1.0):
            x, y = torch.full((2,), sign, requires_grad=True), torch.zeros(2, requires_grad=True)
            torch.ops.test_routes.either(x, y).sum().backward()
        return x.grad, y.grad

    with torch.library._scoped_library("test_routes", "DEF") as library:
        library.define("either(Tensor x, Tensor y) -> Tensor")
        library.impl("either", either, "CompositeImplicitAutograd")
        dump = observe(program)
    gradients = dump["Aten.test_routes.either.1.backward"].outputs
    assert holds(gradients["0"], dump.result[0]) and holds(gradients["1"], dump.result[1])


@pytest.mark.parametrize("use", [torch.Tensor.contiguous, lambda view: leaf(3).sin().type_as(view)])
def test_a_view_whose_base_has_changed_gets_its_new_node_no_earlier(observe, use):
    """The order of nodes is the order in which gradients are summed."""

    def program():
        base = leaf(3) + 0
        view = base[:]
        base.mul_(2)
        use(view)
        later = base.sin()
        return view.grad_fn._sequence_nr() > later.grad_fn._sequence_nr()

    assert observe(program).result
