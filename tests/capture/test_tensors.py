"""Every kind of tensor is recorded, or says why it could not be."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from tests.capture.models import Mlp, leaf, train
from tests.support.observing import bits, holds

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|prototype|experimental|deprecated)")

DTYPES = [
    *("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"),
    *("float8_e5m2fnuz", "float8_e8m0fnu", "complex64", "complex128", "complex32", "bool"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
]
LAYOUTS = {
    "contiguous": lambda x: x,
    "permuted": lambda x: x.permute(3, 1, 0, 2),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "strided": lambda x: x[1:, ::2, :, 1::3],
    "expanded": lambda x: x[:, :1].expand(-1, 5, -1, -1),
    "overlapping": lambda x: x.unfold(3, 4, 1),
    "0-dim": lambda x: x[1, 2, 3, 4],
    "empty": lambda x: x[:, :0],
}


def assert_statistics(info, numbers):
    numbers = np.asarray(numbers, np.float64)
    finite = numbers[np.isfinite(numbers)]
    assert (info.nan_count, info.inf_count) == (np.isnan(numbers).sum(), np.isinf(numbers).sum())
    assert info.norm == pytest.approx(np.linalg.norm(finite), rel=1e-6)
    if finite.size:
        assert (info.max, info.min) == (finite.max(), finite.min())
        assert info.mean == pytest.approx(finite.mean(), abs=1e-6 * np.abs(finite).mean())
    else:
        assert math.isnan(info.max) and math.isnan(info.min) and math.isnan(info.mean)


@pytest.mark.parametrize("dtype", [name for name in DTYPES if hasattr(torch, name)])
def test_statistics_and_values_of_each_dtype_in_each_layout(observe, dtype):
    source = torch.randn(3, 4, 20, 21, dtype=torch.complex64 if "complex" in dtype else None) * 20
    source = source > 0 if dtype == "bool" else source.abs() if dtype.startswith("u") else source
    tensors = [view(source.to(getattr(torch, dtype))) for view in LAYOUTS.values()]
    dump = observe(lambda: [tensor.detach() for tensor in tensors])
    for tensor, record in zip(tensors, dump.records, strict=True):
        info = record.outputs["0"]
        assert (info.dtype, info.shape, info.device) == (dtype, tensor.shape, "cpu")
        assert bits(info.load())[-1] == bits(tensor)[-1]
        assert_statistics(info, torch.view_as_real(tensor.cdouble()) if tensor.is_complex() else tensor.double())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_statistics_leave_out_nan_and_inf_and_do_not_overflow(observe, dtype):
    largest = min(torch.finfo(dtype).max, 1e150)
    tensors = [
        torch.tensor([1, math.nan, -math.inf, 3, math.inf], dtype=dtype),
        torch.full((9,), math.nan, dtype=dtype),
        torch.full((5000,), 60000, dtype=dtype),
        torch.tensor([-largest, 2, -largest], dtype=dtype),
        torch.full((7,), max(torch.finfo(dtype).tiny / 4, 1e-150), dtype=dtype),
    ]
    for tensor, record in zip(tensors, observe(lambda: [t.clone() for t in tensors]).records, strict=True):
        assert_statistics(record.outputs["0"], tensor.double())


def test_lazily_conjugated_and_negated_views_show_their_true_values(observe):
    def program():
        x = leaf(3, dtype=torch.complex64)
        (x.conj().imag * x.abs()).sum().backward()
        return x, x.grad

    dump = observe(program)
    assert holds(dump["Tensor.conj.0.forward"].outputs["0"], dump.result[0].conj().resolve_conj())
    assert holds(dump["Tensor.imag.0.forward"].outputs["0"], -dump.result[0].imag)
    assert dump.has("Tensor.conj.0.backward", "Tensor.abs.0.backward")


def test_meta_tensors_have_shapes_and_say_why_no_more(observe):
    def program(model):
        model(leaf(2, 4, device="meta")).sum().backward()

    info = observe(program, lambda: Mlp().to("meta"))["Functional.gelu.0.backward"].outputs["0"]
    assert (info.shape, info.device, info.max) == ((2, 8), "meta", None) and "meta" in info.missing


SPARSE = {
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "bsr": lambda x: x.to_sparse_bsr((2, 2)),
    "mkldnn": torch.Tensor.to_mkldnn,
}


@pytest.mark.parametrize("layout", SPARSE)
def test_other_layouts_are_recorded_densely(observe, layout):
    dense = torch.randn(4, 6).relu()
    info = observe(lambda: SPARSE[layout](dense).clone()).records[-1].outputs["0"]
    assert holds(info, dense)
    assert_statistics(info, dense)


def test_sparse_gradients_stay_uncoalesced(observe):
    def program(model):
        (
            model(torch.tensor([1, 1, 3])).sum()
            + torch.sparse.mm(torch.eye(5).to_sparse(), model(torch.arange(5))).sum()
        ).backward()
        torch.optim.SparseAdam(model.parameters()).step()
        return model.weight.grad.is_coalesced()

    dump = observe(program, lambda: nn.Embedding(5, 2, sparse=True))
    assert holds(dump["Module.Embedding.parameters_grad.0"].outputs["weight"], dump.model.weight.grad.to_dense())
    assert dump.has("Torch.sparse.mm.0.backward", "Optimizer.SparseAdam.step.0.forward")


def test_a_sparse_tensor_too_large_to_make_dense(observe):
    def program():
        return (
            torch.sparse_coo_tensor([[0, 9], [5, 7]], [3.0, 4.0], (10**6, 10**6), check_invariants=True) * 2
        )._values()

    info = observe(program)["Tensor.mul.0.forward"].outputs["0"]
    assert (info.shape, info.max, info.norm) == ((10**6, 10**6), 8, 10)


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors(observe, layout):
    def program(model):
        parts = [leaf(2, 4), leaf(3, 4)]
        y = F.gelu(model(torch.nested.as_nested_tensor(parts, layout=layout)))
        torch.nested.to_padded_tensor(y, 0.0).sum().backward()
        return y, parts[0].grad

    dump = observe(program, lambda: nn.Linear(4, 2))
    assert_statistics(dump["Functional.gelu.0.forward"].outputs["0"], torch.cat(dump.result[0].detach().unbind()))
    assert holds(dump["Functional.linear.0.backward"].outputs["1"], dump.model.weight.grad)


def test_quantized_tensors_and_modules(observe):
    def program(model):
        return torch.quantize_per_tensor(torch.randn(4), 0.1, 0, torch.qint8), model(torch.randn(2, 4))

    dump = observe(program, lambda: torch.ao.quantization.quantize_dynamic(Mlp()))
    assert holds(dump["Torch.quantize_per_tensor.0.forward"].outputs["0"], dump.result[0].dequantize())
    assert dump["Aten.quantized.linear_dynamic.1.forward"].module == "fc2"


def test_subclasses_see_only_the_programs_calls(observe):
    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            calls.append(func.__name__)
            return super().__torch_function__(func, types, args, kwargs)

    def program(model):
        calls.clear()
        y = model(leaf(4).as_subclass(Logged))
        y.sum().backward()
        return type(y), list(calls)

    calls = []
    dump = observe(program, Mlp)
    assert dump["Functional.gelu.0.backward"].outputs["0"].norm > 0 and len(dump.where(op="Functional.gelu")) == 2


def test_a_wrapper_subclass_says_why_it_has_no_statistics(observe):
    dump = observe(lambda: (TwoTensor(torch.ones(2), torch.zeros(2)) + 1).b)
    assert "TwoTensor" in dump["Tensor.add.0.forward"].outputs["0"].missing


def test_fake_tensors(observe):
    def program():
        with torch._subclasses.FakeTensorMode():
            return train(Mlp())[0].shape

    assert observe(program)["Functional.gelu.0.forward"].outputs["0"].missing


def test_a_tensor_whose_memory_was_freed_is_not_read(observe):
    def program():
        x = torch.ones(1 << 20)
        x.untyped_storage().resize_(0)
        return x.detach().shape

    assert "freed" in observe(program)["Tensor.detach.0.forward"].inputs["0"].missing


def test_a_vast_broadcast_is_not_read(observe):
    dump = observe(lambda: torch.ones(1).expand(10**6, 10**6)[:2, :2])
    assert (
        "broadcast" in dump["Tensor.expand.0.forward"].outputs["0"].missing and dump.records[-1].outputs["0"].norm == 2
    )


def test_a_nested_tensor_of_no_parts_and_a_tensor_of_64_axes(observe):
    dump = observe(lambda: (torch.nested.nested_tensor([]).clone().size(0), torch.ones([1] * 64).item()))
    assert dump["Tensor.clone.0.forward"].outputs["0"].norm == 0 and dump["Torch.ones.0.forward"].outputs["0"].norm == 1


def test_inference_mode(observe):
    @torch.inference_mode()
    def program(model):
        return model(torch.randn(2, 4).mul_(2))

    dump = observe(program, Mlp)
    assert holds(dump["Module.Mlp.forward.0"].outputs["0"], dump.result) and not dump.where(phase="backward")
    assert dump["Tensor.mul_.0.forward"].outputs["0"].max == 2 * dump["Tensor.mul_.0.forward"].inputs["0"].max
