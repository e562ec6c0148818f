"""C takes the ordinary tensors and graphs, and Python the rest. Python alone must record the very same."""

import random

import h5py
import pytest
import torch
from torch import nn

from probe import PrecisionDebugger
from probe.capture import reading
from probe.hooks import gradients, node_hooks
from probe.hooks.patches import Patches
from probe.records import PHASES, TensorInfo
from probe.store.writer import StepWriter
from probe.summary import host, tensors
from tests.capture.models import Transformer, leaf
from tests.support.observing import Recording

needs_c = pytest.mark.skipif(
    not (gradients._HAS_WALK and reading._IS_BUILT), reason="the C extensions are not built, or PROBE_PORTABLE is set"
)

OPS = [
    lambda a, b: a * b,
    lambda a, b: a * a + b,
    lambda a, b: a @ b.t(),
    lambda a, b: a.t(),
    lambda a, b: a[:1].expand(4, 4),
    lambda a, b: a.float(),
    lambda a, b: (a + 1).add_(b),
    lambda a, b: (a + 1)[:].add_(b),
    lambda a, b: torch.where(a > 0, a, b),
    lambda a, b: torch.cat([a, b, a]).chunk(3)[1],
    lambda a, b: (a.double() - b.bfloat16() + a.argmax(0)).float(),
]


class Arbitrary(nn.Module):
    def __init__(self, choose, depth):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4))
        self.inner = Arbitrary(choose, depth - 1) if depth else None
        self.plan = [(choose.choice([*OPS, *[self.inner] * depth * 2]), choose.random()) for _ in range(5)]

    def forward(self, a, b):
        values = [a, b, self.weight]
        for op, share in self.plan:
            values.append(op(values[-1], values[int(share * len(values))]))
        return values[-1] + values[-3]


def origins(recording):
    with h5py.File(next(recording.folder.rglob("*.h5"))) as file:
        return file["tensors"].fields(["origin", "exact_origin"])[:].tolist()


def everything(recording):
    sides = [(record.name, side) for record in recording.records for side in (record.inputs, record.outputs)]
    return origins(recording), [(name, slot, content(value)) for name, side in sides for slot, value in side.items()]


def content(value):
    if isinstance(value, TensorInfo):
        return value._layout, value._summary.tobytes(), value.numpy().tobytes()
    return value


def assert_python_agrees(observe, monkeypatch, program, make_model):
    with_c = observe(program, make_model)
    monkeypatch.setattr(gradients, "_HAS_WALK", False)
    monkeypatch.setattr(reading, "_IS_BUILT", False)
    assert everything(observe(program, make_model)) == everything(with_c)
    assert with_c.where(phase="backward")


@needs_c
@pytest.mark.parametrize("seed", range(6))
def test_arbitrary_programs(observe, monkeypatch, seed):
    def program(model):
        model(leaf(4, 4), leaf(4, 4).sin()).sum().backward()

    assert_python_agrees(observe, monkeypatch, program, lambda: Arbitrary(random.Random(seed), 2))


@needs_c
def test_a_transformer(observe, monkeypatch):
    assert_python_agrees(observe, monkeypatch, lambda model: model(torch.randint(32, (2, 5))).backward(), Transformer)


@needs_c
@pytest.mark.skipif(not tensors.EXCHANGES, reason="this torch has no DLPack exchange API")
def test_ordinary_calls_never_reach_python(observe, monkeypatch):
    monkeypatch.setattr(gradients.InputEdges, "_walk", None)
    monkeypatch.setattr("probe.capture.reading.find_on_host", None)
    assert observe(lambda: (leaf(3, 4).t() * 2).sum().backward()).has("Tensor.mul.0.backward")


def test_a_view_is_known_again_after_its_layout_was_forgotten(record):
    def program():
        made = torch.ones(3, 5)
        for cache in (tensors._memory_layout, host.Geometry.of):
            cache.cache_clear()
        reading._described.clear()
        made.sum()

    assert origins(record(program))[1] == (0, True)


def test_a_tensor_that_cannot_be_read_costs_no_record(tmp_path, monkeypatch):
    monkeypatch.setattr(StepWriter, "raw_blob", lambda *_: 1 / 0)
    with PrecisionDebugger(dump_path=tmp_path, task="tensor").record():
        leaf(3).sum().backward()
    dump = Recording(tmp_path)
    assert dump.errors and all("failed" in dump[f"Tensor.sum.0.{phase}"].inputs["0"].missing for phase in PHASES)


@needs_c
def test_ports_come_in_one_order(monkeypatch):
    def leaving_ports():
        a, b = leaf(2).sin(), leaf(2).sin()
        edges = gradients.InputEdges([("a", a), ("b", b)])
        ports = edges.find_ports([("0", torch.addcmul(b * a, a, a))], by_position=False)
        return list(ports.leaving.values()), ports.term_counts

    with_c = leaving_ports()
    monkeypatch.setattr(gradients, "_HAS_WALK", False)
    assert leaving_ports() == with_c and with_c[1] == {"a": 3}


def test_the_programs_own_node_hooks_keep_their_order_and_their_handles():
    patches, heard, result = Patches(), [], leaf(2).sum()
    node_hooks.register_cheaply(patches)
    try:
        handles = [
            result.grad_fn.register_hook(kind(lambda *_, number=number: heard.append(number)))
            for number, kind in enumerate([node_hooks.NodeHook, lambda hook: hook] * 3)
        ]
    finally:
        patches.clear()
    assert all(type(handle) is torch.utils.hooks.RemovableHandle for handle in handles[1::2])
    handles[2].remove()
    handles[3].remove()
    result.backward()
    assert heard == [0, 1, 4, 5]
