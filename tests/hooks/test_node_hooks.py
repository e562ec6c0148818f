"""The probe has one hook on each side of a node, unless one of the program's lies between."""

import collections

import pytest
import torch
from torch import nn

from probe.capture.backward import BackwardHooks
from probe.hooks import node_hooks
from probe.hooks.node_hooks import NodeHook
from probe.hooks.patches import Patches
from tests.capture.models import Transformer, leaf


@pytest.fixture
def cheap_registration():
    node_hooks.register_cheaply(patches := Patches())
    yield
    patches.clear()


@pytest.mark.usefixtures("cheap_registration")
def test_the_programs_own_hooks_keep_their_order_and_their_handles():
    heard, result = [], leaf(2).sum()

    def ours(number):
        return NodeHook(lambda work, *_: heard.append(work), [number])

    def theirs(number):
        return lambda *_: heard.append(number)

    kinds = [ours, ours, theirs, ours, theirs, ours, theirs]
    handles = [result.grad_fn.register_hook(kind(number)) for number, kind in enumerate(kinds)]
    assert all(type(handle) is torch.utils.hooks.RemovableHandle for handle in handles[2::2])
    handles[3].remove()
    handles[4].remove()
    result.backward()
    assert heard == [[0, 1], 2, [5], 6]


def test_a_node_that_several_calls_need_is_hooked_once(record, monkeypatch):
    visits, at_node = collections.Counter(), BackwardHooks._at_node

    def counted(hooks, node, work, *gradients):
        visits[node, len(gradients)] += 1
        visits["shared"] |= len(work) > 1
        at_node(hooks, node, work, *gradients)

    monkeypatch.setattr(BackwardHooks, "_at_node", counted)
    record(lambda model: model(torch.randint(32, (2, 5))).backward(), Transformer())
    assert visits.pop("shared") and set(visits.values()) == {1}


@pytest.mark.parametrize("factor", [1, 3])
def test_a_module_sees_what_its_own_hook_made_of_its_ops_gradient(record, factor):
    class Doubling(nn.Module):
        def forward(self, x):
            result = x * 2
            if factor != 1:
                result.grad_fn.register_hook(lambda computed, _: (computed[0] * factor, None))
            return result

    x = leaf(2)
    dump = record(lambda model: model(x).sum().backward(), Doubling())
    assert dump["Tensor.mul.0.backward"].outputs["0"].max == 2
    assert dump["Module.Doubling.backward.0"].outputs["0"].max == x.grad.max() == 2 * factor
