"""Module records: names, containers, and the ways in which a module gets called."""

import collections
import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.capture.models import Mlp, leaf, train
from tests.support.observing import holds

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    first: torch.Tensor
    second: torch.Tensor


CONTAINERS = {
    "list": (lambda a, b: [a, b], ("0", "1")),
    "named tuple": (Pair, ("0", "1")),
    "dict": (lambda a, b: {"first": a, "second": b}, ("first", "second")),
    "user dict": (lambda a, b: collections.UserDict(first=a, second=b), ("first", "second")),
    "dataclass": (Box, ("first", "second")),
    "nested": (lambda a, b: ([a], {"x": (None, b)}), ("0.0", "1.x.1")),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_containers_as_inputs_and_outputs(observe, kind):
    pack, (first, second) = CONTAINERS[kind]
    tensors = []

    class Scale(nn.Module):
        def forward(self, packed):
            tensors[2:] = tensors[0] * 2, tensors[1] * 3
            return pack(*tensors[2:])

    def program(model):
        tensors[:] = leaf(2), leaf(2)
        result = model(pack(*tensors))
        (tensors[2] * 5 + tensors[3]).sum().backward()
        return type(result), result

    dump = observe(program, Scale)
    forward, backward = dump["Module.Scale.forward.0"], dump["Module.Scale.backward.0"]
    assert holds(forward.inputs[f"0.{second}"], tensors[1]) and holds(forward.outputs[second], tensors[3])
    assert {slot: info.mean for slot, info in backward.inputs.items()} == {first: 5, second: 1}
    assert {slot: info.mean for slot, info in backward.outputs.items()} == {f"0.{first}": 10, f"0.{second}": 3}


def test_keywords_and_parameters_go_by_name(observe):
    class Keywords(nn.Linear):
        def forward(self, *, module, self_weight=1.0, function=None):
            return super().forward(module) * self_weight

    dump = observe(lambda model: model(module=leaf(4), function="text").sum().backward(), lambda: Keywords(4, 2))
    forward = dump["Module.Keywords.forward.0"]
    assert list(forward.inputs) == ["module", "function", "weight", "bias"] and forward.inputs["function"] == "text"
    assert holds(forward.inputs["weight"], dump.model.weight) and (forward.kind, forward.op) == ("module", "Keywords")
    assert list(dump["Module.Keywords.backward.0"].outputs) == ["module"]
    assert len(dump.where(kind="module", phase="forward")) == 1


def test_arguments_that_cannot_be_looked_into_are_left_alone(observe):
    class Touchy:
        def __getattr__(self, name):
            raise AssertionError(name)

        __repr__ = __iter__ = __eq__ = __bool__ = __len__ = None

    class Consumer(nn.Module):
        def forward(self, items, *others):
            return sum(items)

    def program(model):
        loop = [torch.ones(1)]
        loop.append(loop)
        return model((torch.ones(2) for _ in range(3)), Touchy(), loop, {1, 2}, 10**50, b"\xff", "\ud800")

    assert observe(program, Consumer)["Module.Consumer.forward.0"].inputs["2.0"].max == 1


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_forward_called_directly(observe, level):
    class Direct(Mlp):
        def forward(self, x):
            return self.fc2.forward(self.act(self.fc1.forward(x)))

    dump = observe(lambda model: (train(model.forward), model.fc1.forward(torch.ones(4))), Direct, level=level)
    assert [record.module for record in dump.where(kind="module", phase="forward")] == ["fc1", "act", "fc2", "", "fc1"]
    assert holds(dump["Module.fc1.Linear.backward.0"].outputs["0"], dump.result[0][1])


def test_forward_called_through_its_class_or_bound_earlier(observe):
    class Indirect(Mlp):
        def __init__(self):
            super().__init__()
            self.first = self.fc1.forward

        def forward(self, x):
            return nn.Linear.forward(self.fc2, self.first(x))

    assert observe(train, Indirect).has("Functional.linear.0.backward", "Functional.linear.1.backward")


def test_a_forward_that_was_replaced_on_the_instance(observe):
    def make():
        model = Mlp()
        original = model.fc1.forward
        model.fc1.forward = lambda x: original(x) * 2
        return model

    assert observe(train, make)["Tensor.mul.0.forward"].module == "fc1"


def test_without_a_model_names_come_from_the_outermost_call(observe):
    named, unnamed = observe(train, Mlp), observe(train, Mlp, give_model=False)
    assert unnamed.names == named.names


def test_a_loss_outside_the_model_and_a_module_made_on_the_fly(observe):
    class Improviser(Mlp):
        def forward(self, x):
            return nn.Softmax(-1)(super().forward(x))

    dump = observe(lambda m: nn.MSELoss()(m(leaf(4)), torch.ones(4)).backward(), lambda: nn.Sequential(Improviser()))
    assert dump["Functional.softmax.0.forward"].module == "0" and dump["Functional.mse_loss.0.backward"].module == ""
    assert dump.has("Module.0.Softmax.forward.0", "Module.MSELoss.backward.0")
    assert len(set(dump.names)) == len(dump.names)


def test_a_list_of_models_is_a_pipeline(observe):
    dump = observe(lambda stages: train(lambda x: stages[1](stages[0](x))), lambda: [Mlp(), Mlp()])
    assert dump.has("Module.0.Mlp.forward.0", "Module.1.fc1.Linear.backward.0")


def test_a_module_that_calls_itself(observe):
    class Recursive(nn.Module):
        def forward(self, x, depth=2):
            return self(x.sin(), depth - 1) if depth else x

    assert len(observe(train, Recursive).where(kind="module", phase="forward")) == 3


def test_the_users_module_hooks_work_as_before(observe):
    def program(model):
        calls = []
        model.fc1.register_forward_pre_hook(lambda module, args: (args[0] * 2,))
        model.fc1.register_forward_hook(lambda module, args, output: output + 1)
        model.fc2.register_full_backward_hook(lambda module, leaving, arriving: calls.append(leaving))
        with nn.modules.module.register_module_forward_hook(lambda module, *_: calls.append(type(module))):
            return train(model), calls

    dump = observe(program, Mlp)
    assert holds(dump["Module.fc1.Linear.forward.0"].outputs["0"], dump["Functional.gelu.0.forward"].inputs["0"].load())
    assert holds(dump["Module.fc2.Linear.backward.0"].outputs["0"], dump.result[1][-1][0])


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LazyLinear(2),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)),
        lambda: nn.utils.spectral_norm(nn.Linear(4, 2)),
        lambda: nn.DataParallel(nn.Linear(4, 2)),
    ],
    ids=["lazy", "parametrised", "spectral norm", "data parallel"],
)
def test_modules_that_make_their_own_parameters(observe, make):
    dump = observe(train, make)
    assert holds(dump["Functional.linear.0.backward"].outputs["0"], dump.result[1])
    assert any("bias" in record.outputs for record in dump.where(kind="parameter_grad"))


def test_frozen_parameters_and_modules_without_differentiable_inputs(observe):
    def program(model):
        model.fc2.requires_grad_(False)
        model(torch.ones(4)).sum().backward()

    dump = observe(program, Mlp)
    assert [record.module for record in dump.where(kind="parameter_grad")] == ["fc1"]
    assert dump["Module.fc1.Linear.backward.0"].outputs == {} and dump.has("Module.Mlp.backward.0")


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)


PADDING = torch.arange(5) >= torch.tensor([[5], [3]])


@pytest.mark.parametrize("mask", [None, PADDING], ids=["no mask", "padding mask"])
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_eval_fast_paths_stay_fast(observe, mask, context):
    @context()
    def attend(model):
        x = torch.randn(2, 5, 8)
        return model(x, x, x, key_padding_mask=mask)

    attention = observe(attend, lambda: nn.MultiheadAttention(8, 2, batch_first=True).eval())
    assert attention.has("Torch._native_multi_head_attention.0.forward", "Module.MultiheadAttention.forward.0")
    dump = observe(context()(lambda m: m(torch.randn(2, 5, 8), src_key_padding_mask=mask)), lambda: encoder().eval())
    assert dump["Torch._transformer_encoder_layer_fwd.1.forward"].module == "layers.1"
    assert dump["Module.layers.1.TransformerEncoderLayer.forward.0"].outputs["0"].norm > 0
    assert holds(dump["Module.TransformerEncoder.forward.0"].outputs["0"], dump.result)


def test_attention_in_training_is_recorded_op_by_op(observe):
    dump = observe(lambda model: model(leaf(2, 5, 8), src_key_padding_mask=PADDING).square().sum().backward(), encoder)
    assert dump["Functional.scaled_dot_product_attention.1.backward"].module == "layers.1.self_attn"
    assert dump.has("Functional.multi_head_attention_forward.0.backward")
    assert dump.has("Module.layers.0.self_attn.out_proj.NonDynamicallyQuantizableLinear.parameters_grad.0")


@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
@pytest.mark.parametrize(("layer", "op"), [(nn.LSTM, "VF.lstm"), (nn.GRU, "VF.gru"), (nn.RNN, "VF.rnn_tanh")])
def test_recurrent_layers(observe, layer, op, packed):
    def program(model):
        x = leaf(5, 2, 4)
        y, state = model(pack_padded_sequence(x, [3, 5], enforce_sorted=False) if packed else x)
        y = pad_packed_sequence(y)[0] if packed else y
        (y.square().sum() + state[0].sum()).backward()
        return y, x.grad

    dump = observe(program, lambda: layer(4, 3, num_layers=2, dropout=0.5, bidirectional=True))
    backward = dump[f"{op}.0.backward"]
    assert holds(backward.outputs["3.0" if packed else "2.0"], dump.model.weight_ih_l0.grad)
    assert packed or holds(backward.outputs["0"], dump.result[1])
    assert dump.has(f"Module.{layer.__name__}.backward.0", f"Module.{layer.__name__}.parameters_grad.0")


def test_modules_with_unusual_classes(observe):
    class Static(nn.Module):
        forward = staticmethod(torch.sin)

    class Falsy(nn.Sequential):
        __bool__ = __eq__ = None
        __hash__ = object.__hash__

    class Intercepting(nn.Tanh):
        def __call__(self, x):
            return super().__call__(x * 2)

    class Decorated(nn.Module):
        @torch.autocast("cpu", enabled=False)
        def forward(self, x):
            return x.cos()

    dump = observe(train, lambda: Falsy(Static(), Falsy(), Intercepting(), Decorated()))
    expected = ["Static", "Falsy", "Intercepting", "Decorated", "Falsy"]
    assert [record.op for record in dump.where(kind="module", phase="forward")] == expected
    assert sorted(record.op for record in dump.where(kind="module", phase="backward")) == sorted(expected)


def test_a_module_that_returns_its_input_beside_a_result(observe):
    class Residual(nn.Module):
        def forward(self, x):
            return x * 2, x

    def program(model):
        x = leaf(3)
        doubled, same = model(x + 0)
        (doubled + same * 5).sum().backward()

    assert observe(program, Residual)["Module.Residual.backward.0"].outputs["0"].mean == 7


def test_a_class_pickled_by_value_holds_its_own_forward(record):
    dump = record(lambda model: copy.copy(vars(Mlp)["forward"]), Mlp())
    assert dump.result is Mlp.forward


def test_keys_that_read_alike_get_slots_of_their_own(record):
    class Reader(nn.Module):
        def forward(self, cache):
            return sum(cache.values())

    cache = {1: torch.ones(2), "1": torch.zeros(2)}
    recording = record(lambda model: model(cache), Reader())
    assert [info.max for info in recording.records[-1].inputs.values()] == [1, 0]
