"""Which calls become op records, and under what names and slots."""

import functools
import inspect
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, relu
from torch.nn.functional import gelu

from probe import PrecisionDebugger
from tests.capture.models import Mlp, leaf, train
from tests.support.observing import Recording, holds


@torch.library.custom_op("probe_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


triple.register_autograd(lambda ctx, gradient: gradient * 3)


@torch.library.custom_op("probe_tests::add_into", mutates_args=["total"])
def add_into(x: torch.Tensor, total: torch.Tensor) -> None:
    total += x


CALLS = {
    "Tensor.add": lambda x: 1 + x,
    "Tensor.sub": lambda x: x - 1,
    "Tensor.__rsub__": lambda x: 1 - x,
    "Tensor.div": lambda x: x / 2,
    "Tensor.__rtruediv__": lambda x: 2 / x,
    "Tensor.floor_divide": lambda x: x // 2,
    "Tensor.remainder": lambda x: x % 2,
    "Tensor.pow": lambda x: x**2,
    "Tensor.__rpow__": lambda x: 2**x,
    "Tensor.neg": lambda x: -x,
    "Tensor.abs": abs,
    "Tensor.matmul": lambda x: x @ x,
    "Tensor.eq": lambda x: x == 0,
    "Tensor.bitwise_not": lambda x: ~x.bool(),
    "Tensor.__getitem__": lambda x: x[..., None, 1:],
    "Tensor.T": lambda x: x.T,
    "Tensor.view": lambda x: x.view(-1),
    "Tensor.to": lambda x: x.to(torch.bfloat16),
    "Tensor.half": lambda x: x.half(),
    "Tensor.norm": lambda x: x.norm(),
    "Torch.relu": relu,
    "Torch.einsum": lambda x: torch.einsum("ij,jk", x, x),
    "Torch.linalg.inv": torch.linalg.inv,
    "Torch.fft.rfft": torch.fft.rfft,
    "Torch.special.erfcx": torch.special.erfcx,
    "Torch.arange": lambda x: torch.arange(3),
    "Functional.gelu": gelu,
    "Functional.conv1d": lambda x: F.conv1d(x, x[..., None]),
    "Functional.max_pool1d": lambda x: F.max_pool1d(x, 2),
    "Functional.pad": lambda x: F.pad(x, (1, 1)),
    "Torch.nn.init.uniform_": nn.init.uniform_,
    "Aten.upsample_nearest1d": lambda x: torch._C._nn.upsample_nearest1d(x[None], [6]),
    "Aten.tanh": lambda x: torch.ops.aten.tanh.default(x),
    "Aten.mm": lambda x: torch.ops.aten.mm(x, x),
    "Aten.probe_tests.triple": triple,
}


@pytest.mark.parametrize("op", CALLS)
def test_names(observe, op):
    dump = observe(lambda: CALLS[op](torch.randn(3, 3)))
    assert dump.names[-1] == f"{op}.0.forward" and dump.records[-1].op == op
    assert holds(dump.records[-1].outputs["0"], dump.result)


def test_functions_keep_their_identity(observe):
    def program():
        layer = nn.TransformerEncoderLayer(4, 1, activation=gelu)
        return gelu is F.gelu, relu is torch.relu, layer.activation_relu_or_gelu, inspect.isbuiltin(torch.Tensor.add)

    assert observe(program).result[:3] == (True, True, 2)


REPLACED = {
    "Functional.softmax": (F, "softmax", lambda x: F.softmax(x, 0)),
    "Functional.layer_norm": (F, "layer_norm", lambda x: nn.LayerNorm(3)(x)),
    "Functional.gelu": (F, "gelu", lambda x: F.gelu(x)),
    "Functional.max_pool1d": (F, "max_pool1d", lambda x: F.max_pool1d(x, 2)),
    "Functional.linear": (torch._C._nn, "linear", lambda x: torch._C._nn.linear(F.linear(x, x), x)),
    "Torch.matmul": (torch, "matmul", lambda x: torch.matmul(x, x)),
    "Torch.einsum": (torch.functional, "einsum", lambda x: torch.functional.einsum("ij->i", x)),
    "Tensor.add": (torch.Tensor, "add", lambda x: (x + 1).add(1)),
    "Tensor.norm": (torch.Tensor, "norm", lambda x: x.norm()),
    "Tensor.matmul": (torch.Tensor, "__matmul__", lambda x: x @ x),
    "Tensor.__getitem__": (torch.Tensor, "__getitem__", lambda x: x[0]),
}


@pytest.mark.parametrize("op", REPLACED)
@pytest.mark.parametrize("disguised", [False, True], ids=["plain", "functools.wraps"])
def test_a_function_that_the_program_has_wrapped_runs_once(observe, monkeypatch, op, disguised):
    owner, name, call = REPLACED[op]
    original = getattr(owner, name)

    def doubled(*args, **kwargs):
        return original(*args, **kwargs) * 2

    monkeypatch.setattr(owner, name, functools.wraps(original)(doubled) if disguised else doubled)
    dump = observe(lambda: call(torch.randn(3, 3)))
    assert holds(dump.where(op=op)[-1].outputs["0"], dump.result / 2) and len(dump.where(op="Tensor.mul")) == 1


def test_custom_ops_have_gradients_and_changed_arguments(observe):
    def program():
        x, total = leaf(3), torch.ones(3)
        torch.ops.probe_tests.triple(x).sum().backward()
        add_into(x.detach(), total=total)
        return x.grad, total

    dump = observe(program)
    assert holds(dump["Aten.probe_tests.triple.0.backward"].outputs["0"], dump.result[0])
    added = dump["Aten.probe_tests.add_into.0.forward"]
    assert added.inputs["1"].max == 1 and holds(added.outputs["mutated.1"], dump.result[1])


def test_slots_do_not_depend_on_how_arguments_were_passed(record):
    x, weight, bias = torch.randn(2, 3), torch.randn(3, 3), torch.randn(3)

    def program():
        F.layer_norm(x, (3,), bias), F.layer_norm(weight=bias, normalized_shape=(3,), input=x)
        F.linear(x, weight, bias), F.linear(x, bias=bias, weight=weight)
        torch.sum(x, 1, True), torch.sum(input=x, keepdim=True, dim=1)
        x.softmax(1), x.softmax(dim=1)
        torch.cat([x, x], 1), torch.cat(tensors=[x, x], dim=1)
        torch.where(x > 0, x, bias), torch.where(condition=x > 0, other=bias, input=x)
        x.clamp(0, 1), x.clamp(max=1, min=0)
        torch.ops.aten.addmm(bias, x, weight), torch.ops.aten.addmm(bias, mat2=weight, mat1=x)
        torch.add(x, x, alpha=2)

    dump = record(program)
    for second in [record for record in dump.records if record.name.endswith(".1.forward")]:
        assert repr(second.inputs) == repr(dump[second.name.replace(".1.", ".0.")].inputs)
    assert holds(dump["Functional.layer_norm.1.forward"].inputs["2"], bias)
    assert dump["Torch.add.0.forward"].inputs["alpha"] == 2


def test_plain_arguments_and_nested_containers(observe):
    def program():
        x = torch.randn(2, 3)
        return torch.stack((x, x + 0.5), -1).to(torch.float64)[0, 1:, None].split([1, 1]), x[np.int64(1)].max(0)

    dump = observe(program)
    assert list(dump["Torch.stack.0.forward"].inputs) == ["0.0", "0.1", "1"]
    assert dump["Torch.stack.0.forward"].inputs["1"] == -1 and dump["Tensor.add.0.forward"].inputs["1"] == 0.5
    assert dump["Tensor.__getitem__.0.forward"].inputs["1"] == (0, slice(1, None), None)
    assert str(dump["Tensor.to.0.forward"].inputs["1"]) == "torch.float64"
    assert list(dump["Tensor.split.0.forward"].outputs) == list(dump["Tensor.max.0.forward"].outputs) == ["0", "1"]


def test_records_carry_their_module_source_and_stack(observe):
    dump = observe(train, Mlp)
    line = Mlp.forward.__code__.co_firstlineno + 1
    for phase in ("forward", "backward"):
        inner, outer = dump[f"Functional.linear.1.{phase}"], dump[f"Tensor.add.0.{phase}"]
        assert (inner.kind, inner.phase, inner.module, inner.source) == ("op", phase, "fc2", f"models.py:{line}")
        assert (outer.module, outer.source) == ("", f"models.py:{line}")
        assert [frame.rpartition(" in ")[2] for frame in inner.stack if "models.py" in frame] == ["train", "forward"]
    assert not any("/probe/" in frame for record in dump.records for frame in record.stack)


def test_arguments_that_torch_forgets_to_pass_to_a_mode(observe):
    observe(lambda: F.l1_loss(torch.randn(5), torch.randn(5), weight=torch.rand(5)))


@pytest.mark.parametrize("outside", [True, False], ids=["around the probe", "inside it"])
def test_the_users_modes_see_the_same_calls(tmp_path, outside):
    class Functions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    class Dispatches(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    def program():
        (leaf(2, 2).to(torch.complex64).conj().abs().to_sparse().to_dense() * 2).sum().backward()

    def watched(function):
        with Functions(), Dispatches():
            return function()

    seen = []
    watched(program)
    plain, seen = seen, []
    debugger = PrecisionDebugger(dump_path=tmp_path, task="tensor")
    if outside:
        watched(lambda: debugger.record()(program)())
    else:
        debugger.record()(watched)(program)
    assert seen == plain and Recording(tmp_path).has("Tensor.conj.0.forward", "Tensor.mul.0.backward")


def test_the_default_device_may_change_while_recording(observe, monkeypatch):
    # In torch 2.6, setting it back to None breaks `get_default_device` for good.
    monkeypatch.setattr(torch, "_GLOBAL_DEVICE_CONTEXT", threading.local())

    def program():
        with torch.device("meta"):
            inside = torch.ones(2) + 1
        torch.set_default_device("meta")
        later = torch.ones(2)
        torch.set_default_device(None)
        return inside, later, torch.ones(2) * 2

    dump = observe(program)
    assert [record.outputs["0"].device for record in dump.where(op="Torch.ones")] == ["meta", "meta", "cpu"]


def test_warnings_of_torch_come_once_and_the_probe_adds_none(observe, recwarn):
    def program():
        recwarn.clear()
        F.mse_loss(leaf(3, 1) + 0, torch.ones(3)).backward()
        return [str(warning.message) for warning in recwarn]

    warnings.simplefilter("always")
    assert len(observe(program).result) == 1
