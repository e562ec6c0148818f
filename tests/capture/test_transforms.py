"""torch.func, TorchScript, torch.fx and torch.export."""

import io

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad

from tests.capture.models import Mlp, leaf, train
from tests.support import torchscript
from tests.support.observing import holds

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def per_sample_gradients(model, x):
    def loss(parameters, sample):
        return func.functional_call(model, parameters, sample).sum()

    return func.vmap(func.grad(loss), in_dims=(None, 0))(dict(model.named_parameters()), x)


def ensemble(model, x):
    parameters, _ = func.stack_module_state([model, model])
    return func.vmap(lambda own: func.functional_call(model, own, x))(parameters)


def dual_numbers(model, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, torch.ones_like(x)))))


TRANSFORMS = {
    "vmap": lambda model, x: func.vmap(model)(x),
    "vmap then backward": lambda model, x: func.vmap(model)(x).sum().backward(),
    "vmap with dropout": lambda model, x: func.vmap(nn.Sequential(model, nn.Dropout()), randomness="different")(x),
    "grad": lambda model, x: func.grad(lambda x: model(x).sum())(x),
    "vjp": lambda model, x: func.vjp(model, x)[1](torch.ones_like(x)),
    "jvp": lambda model, x: func.jvp(model, (x,), (x,)),
    "jacrev": lambda model, x: func.jacrev(model)(x),
    "jacfwd": lambda model, x: func.jacfwd(model)(x),
    "hessian": lambda model, x: func.hessian(lambda x: model(x).sum())(x),
    "functionalize": lambda model, x: func.functionalize(lambda x: model(x.clone().mul_(2)))(x),
    "per-sample gradients": per_sample_gradients,
    "ensemble": ensemble,
    "dual numbers": dual_numbers,
    "vectorised jacobian": lambda model, x: torch.autograd.functional.jacobian(model, x, vectorize=True),
    "gradcheck": lambda model, x: torch.autograd.gradcheck(model.double(), x[0].double().requires_grad_()),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_function_transforms(observe, name):
    dump = observe(lambda model: TRANSFORMS[name](model, torch.randn(3, 4)), Mlp)
    gelu = dump["Functional.gelu.0.forward"]
    assert gelu.module == "act" and dump.has("Module.Mlp.forward.0")
    torch.testing.assert_close(gelu.outputs["0"].load(), nn.functional.gelu(gelu.inputs["0"].load()))


def test_batch_axes_come_first(observe):
    x = torch.randn(2, 3, 4)
    dump = observe(lambda: func.vmap(func.vmap(torch.sin, in_dims=1), in_dims=2)(x))
    assert holds(dump["Torch.sin.0.forward"].inputs["0"], x.permute(2, 1, 0))


def test_gradients_under_grad(observe):
    dump = observe(lambda: func.grad(lambda x: x.sin().sum())(torch.randn(3)))
    assert holds(dump["Tensor.sin.0.backward"].outputs["0"], dump.result)


def test_functionalized_views_are_not_stale(observe):
    def change(x):
        y = x.clone()
        y[0].add_(1)
        return y.sum()

    dump = observe(lambda: func.functionalize(change)(torch.zeros(2, 2)))
    info = dump["Tensor.sum.0.forward"].inputs["0"]
    assert info.max == 1


SCRIPTERS = {"script": torchscript.script, "trace": lambda target: torchscript.trace(target, torch.ones(2, 3, 4))}


def swish(x):
    return x * torch.sigmoid(nn.functional.relu(x))


@pytest.mark.parametrize("scripter", SCRIPTERS)
@pytest.mark.parametrize("while_recording", [False, True], ids=["before", "while recording"])
@torch.jit.optimized_execution(False)  # or else the second of two runs is the optimised one
def test_torchscript_is_recorded_at_its_boundary(observe, scripter, while_recording):
    convert = SCRIPTERS[scripter]
    if while_recording:
        dump = observe(lambda model: train(convert(model)), Mlp)
    else:
        dump = observe(train, lambda: convert(Mlp()))
    forward = dump["Module.Mlp.forward.0"]
    assert forward.opaque and holds(forward.outputs["0"], dump.result[0])
    assert holds(dump["Module.Mlp.backward.0"].outputs["0"], dump.result[1])
    assert any("Module.Mlp" in note and "scripted" in note for note in dump.notes)

    dump = observe(lambda: train(convert(swish)))
    assert dump["Script.swish.0.forward"].opaque and holds(dump["Script.swish.0.backward"].outputs["0"], dump.result[1])


def test_a_scripted_part_of_an_eager_model_and_a_loaded_script(observe):
    def make():
        file = io.BytesIO()
        torchscript.save(torchscript.script(Mlp()), file)
        file.seek(0)
        return nn.Sequential(nn.Linear(4, 4), torchscript.load(file))

    dump = observe(lambda model: [train(model) for _ in range(3)] + [model[1].forward(leaf(4))], make)
    assert not dump["Module.0.Linear.forward.2"].opaque and dump["Module.1.Mlp.backward.2"].outputs["0"].norm > 0
    assert dump["Module.1.Mlp.forward.3"].opaque


def test_fx_tracing_while_recording(observe):
    def program(model):
        traced = torch.fx.symbolic_trace(model)
        return traced.code, train(traced)

    assert observe(program, Mlp).where(op="Functional.gelu", phase="backward")


def test_make_fx_and_export_while_recording(observe):
    def program(model):
        x = torch.randn(2, 4)
        exported = torch.export.export(model, (x,)).module()
        return torch.fx.experimental.proxy_tensor.make_fx(model)(x).code, exported.code, exported(x)

    dump = observe(program, Mlp)
    assert holds(dump.where(op="Aten.add")[-1].outputs["0"], dump.result[2])


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_tracing_methods_while_recording(observe):
    def program(model):
        traced = torchscript.trace_module(model, {"forward": torch.ones(2, 4)})
        return [node.kind() for node in traced.inlined_graph.nodes()], traced(torch.randn(3, 4))

    dump = observe(program, Mlp)
    assert holds(dump.records[-1].outputs["0"], dump.result[1])
