"""Where one reading serves several records, and where it must not."""

import ctypes

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from probe import PrecisionDebugger
from probe.summary import host
from tests.capture.models import leaf
from tests.support.observing import holds


def triple_unseen(tensor):
    """As a kernel of another library would: no call reaches a mode, and the version stays."""
    with torch._C.DisableTorchFunction():
        memory = (ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())
        memory[:] = [3 * value for value in memory]
    return tensor


class TriplesInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 3

    @staticmethod
    def backward(ctx, gradient):
        return triple_unseen(gradient)


@pytest.mark.parametrize("dropped", [[], ["Function.TriplesInPlace"]], ids=["recorded", "not recorded"])
def test_a_custom_node_that_hands_on_the_tensor_that_it_changed(observe, dropped):
    weights = torch.randn(4)

    def program():
        (TriplesInPlace.apply(leaf(4).exp()) * weights).sum().backward()

    dump = observe(program, drop_ops=dropped)
    assert holds(dump["Tensor.mul.1.backward"].outputs["0"], weights)
    assert holds(dump["Tensor.exp.0.backward"].inputs["0"], 3 * weights)
    assert dropped or holds(dump["Function.TriplesInPlace.0.backward"].outputs["0"], 3 * weights)


def test_an_unrecorded_node_before_a_parameter(observe):
    class Scaled(nn.Linear):
        def forward(self, x):
            return TriplesInPlace.apply(self.weight) * x

    dump = observe(
        lambda model: model(leaf(1, 4)).sum().backward(), lambda: Scaled(4, 1), drop_ops=["Function.TriplesInPlace"]
    )
    assert holds(dump["Module.Scaled.parameters_grad.0"].outputs["weight"], dump.model.weight.grad)


def test_a_hook_that_writes_through_data(observe):
    def program():
        middle = leaf(4).exp()
        middle.register_hook(lambda gradient: gradient.data.add_(1) is None or None)
        (middle * 2).sum().backward()

    dump = observe(program)
    assert dump["Tensor.mul.0.backward"].outputs["0"].max == 2 and dump["Tensor.exp.0.backward"].inputs["0"].max == 3


def test_a_gradient_that_autograd_adds_to(observe):
    def program():
        middle = leaf(4).exp()
        (middle * 2 + middle * 5).sum().backward()

    assert observe(program)["Tensor.exp.0.backward"].inputs["0"].max == 7


def test_a_view_op_that_a_dispatch_mode_makes_write(observe):
    class Scribbling(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return triple_unseen(result) if func is torch.ops.aten.view.default else result

    def program():
        x = torch.ones(4)
        with Scribbling():
            x.view(2, 2)

    view = observe(program)["Tensor.view.0.forward"]
    assert (view.inputs["0"].max, view.outputs["0"].max) == (1, 3)


def test_views_and_gradients_on_their_way_are_read_once(tmp_path, monkeypatch):
    kernel = host._native if host.HAS_NATIVE else host
    x, readings, summarise = leaf(6, 4), [], kernel.summarise
    monkeypatch.setattr(kernel, "summarise", lambda *where: readings.append(where) or summarise(*where))
    with PrecisionDebugger(dump_path=tmp_path).record():
        result = x.view(24).sin().view(4, 6)
        forward = len(readings)
        result.backward(result.data)
    # Each input and the sine. Then `data`, the gradient that came in, and the sine's.
    assert (forward, len(readings) - forward) == (4, 1 + 2)
