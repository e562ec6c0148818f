"""A storage can be shrunk beneath its tensors. A read past its end would crash, so each case runs in a fork."""

import pytest
import torch
from torch import nn

from probe import PrecisionDebugger, open_dump
from probe.monitor.frameworks.pytorch.meter import Meter
from probe.monitor.table import unpack
from tests.monitor.outputs import monitor, rows
from tests.support.forked import run_forked

SIZE = 1 << 24  # far past anything that is mapped behind 16 bytes


def shrunk(tensor, part=lambda tensor: tensor):
    part(tensor).untyped_storage().resize_(16)
    return tensor


def sparse():
    indices = torch.zeros(1, 1, dtype=torch.int64)
    return torch.sparse_coo_tensor(indices, torch.empty(1, SIZE), (1, SIZE), check_invariants=True)


TENSORS = {
    "plain": lambda: shrunk(torch.empty(SIZE)),
    "view": lambda: shrunk(torch.empty(SIZE)[SIZE // 2 :: 1000]),
    "int8": lambda: shrunk(torch.empty(SIZE, dtype=torch.int8)),
    "conjugate": lambda: shrunk(torch.empty(SIZE, dtype=torch.complex64).conj()),
    "negative": lambda: shrunk(torch.empty(SIZE, dtype=torch.complex64).conj().imag),
    "sparse": lambda: shrunk(sparse(), lambda tensor: tensor._values()),
}


class Ignoring(nn.Module):
    def forward(self, x, ignored):
        return x + 1


@pytest.mark.parametrize("kind", TENSORS)
def test_in_an_argument(tmp_path, kind):
    def program():
        model, tensor = Ignoring(), TENSORS[kind]()
        debugger = PrecisionDebugger(dump_path=tmp_path / "dump", task="tensor")
        with monitor(tmp_path, "module").start(model) as watching, debugger.record():
            model(torch.ones(2), tensor)
            watching.step()

    ending = run_forked(program)
    assert ending.status == 0 and "failed" not in ending.err
    *_, module = open_dump(tmp_path / "dump").records()
    assert module.inputs["1"].missing == "its memory had been freed"
    assert [row["module_name"] for row in rows(tmp_path, "module")] == [".input.0", ".output.0"]


class Freeing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.new_zeros(())

    @staticmethod
    def backward(ctx, _):
        return shrunk(torch.empty(SIZE))


class Stopping(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.expand(SIZE)

    @staticmethod
    def backward(ctx, _):
        return torch.ones(1)


def test_in_a_gradient(tmp_path):
    class Last(nn.Module):
        def forward(self, x):
            return Freeing.apply(x)

    def program():
        model, x = Last(), Stopping.apply(torch.ones(1, requires_grad=True))
        with monitor(tmp_path, "module").start(model) as watching, PrecisionDebugger(dump_path=tmp_path / "d").record():
            model(x).backward()
            watching.step()

    assert run_forked(program).status == 0
    (backward,) = (r for r in open_dump(tmp_path / "d").records() if (r.kind, r.phase) == ("module", "backward"))
    assert backward.outputs["0"].missing == "its memory had been freed"
    assert [row["module_name"] for row in rows(tmp_path, "module", scope="backward")] == [".grad_output.0"]


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.t(), lambda x: x[1:, 2::2], lambda x: x[3].expand(9, 5)[:2]])
def test_one_missing_byte_is_noticed_and_none_is_needed_beyond(view):
    meter = Meter(pytest.fail)
    for measure in (meter.measure, meter.fastest_measure()):
        tensor = view(torch.arange(20.0).view(4, 5).clone())
        tensor.untyped_storage().resize_(80)
        assert unpack(measure(tensor, 0, False))[1] == 19
        tensor.untyped_storage().resize_(79)
        assert unpack(measure(tensor, 0, False))[-1] == 0


def test_checking_a_gradient_leaves_autograd_its_sum_in_place(tmp_path):
    def adds_in_place():
        terms, sums = [], []
        y = torch.ones(100, requires_grad=True) * 1
        a, b = model(y), model(y)
        for result in (a, b):
            result.grad_fn.register_hook(lambda inputs, _: terms.append(inputs[0].data_ptr()))
        y.register_hook(lambda gradient: sums.append(gradient.data_ptr()))
        (a.sum() + b.sum()).backward()
        return sums[0] in terms

    model = nn.Tanh()
    plain = adds_in_place()
    with monitor(tmp_path, "module").start(model), PrecisionDebugger(dump_path=tmp_path / "dump").record():
        assert adds_in_place() == plain
