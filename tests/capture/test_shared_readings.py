"""Where one reading serves several records, and where it must not."""

import contextlib
import ctypes

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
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


class Meddling(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return meddling(func)(*args, **(kwargs or {})) if func is F.linear else func(*args, **(kwargs or {}))


def meddling(linear):
    return lambda x, *parameters: triple_unseen(linear(triple_unseen(x), *parameters))


@pytest.mark.parametrize("way", ["hooks", "global hooks", "function", "forward", "mode", "none"])
def test_code_that_writes_between_a_layer_and_its_op(record, monkeypatch, way):
    layer, x, linear = nn.Linear(1, 1, bias=False), torch.ones(1), F.linear
    nn.init.constant_(layer.weight, 2)
    before, after = lambda _, args: (triple_unseen(args[0]),), lambda _, args, result: triple_unseen(result)
    with contextlib.ExitStack() as stack:
        if way == "hooks":
            layer.register_forward_pre_hook(before)
            layer.register_forward_hook(after)
        elif way == "global hooks":
            stack.enter_context(nn.modules.module.register_module_forward_pre_hook(before))
            stack.enter_context(nn.modules.module.register_module_forward_hook(after))
        elif way == "function":
            monkeypatch.setattr(F, "linear", meddling(linear))
        elif way == "forward":
            layer.forward = lambda x: meddling(linear)(x, layer.weight)
        elif way == "mode":
            stack.enter_context(Meddling())
        dump = record(lambda layer: layer(x), layer)
    call, op = dump["Module.Linear.forward.0"], dump["Functional.linear.0.forward"]
    seen = [side["0"].max for side in (call.inputs, op.inputs, op.outputs, call.outputs)]
    assert seen == ([1, 1, 2, 2] if way == "none" else [1, 3, 6, 18])


def test_a_layer_whose_earlier_op_changes_what_the_next_one_reads(observe):
    def program(norm):
        norm(norm.num_batches_tracked.view(torch.float64).expand(2, 1))  # the layer adds 1 to that first

    dump = observe(program, lambda: nn.BatchNorm1d(1).double())
    assert dump["Module.BatchNorm1d.forward.0"].inputs["0"].max == 0
    assert dump["Functional.batch_norm.0.forward"].inputs["0"].max > 0


@pytest.fixture
def readings(monkeypatch):
    kernel, found = host._native if host.HAS_NATIVE else host, []
    summarise = kernel.summarise
    monkeypatch.setattr(kernel, "summarise", lambda *where: found.append(where) or summarise(*where))
    return found


def test_a_layer_and_its_op_read_each_tensor_once(record, readings):
    x = torch.ones(2, 3)
    dump = record(lambda layer: layer(x), nn.Linear(3, 4))
    assert len(dump.records) == 2 and len(readings) == len(["input", "weight", "bias", "output"])


def test_views_and_gradients_on_their_way_are_read_once(tmp_path, readings):
    x = leaf(6, 4)
    with PrecisionDebugger(dump_path=tmp_path).record():
        result = x.view(24).sin().view(4, 6)
        forward = len(readings)
        result.backward(result.data)
    # Each input and the sine. Then `data`, the gradient that came in, and the sine's.
    assert (forward, len(readings) - forward) == (4, 1 + 2)
