"""C runs the loops over a call's tensors and frames. Python alone must record the very same."""

import math
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from probe import PrecisionDebugger
from probe.capture import modules, ops, reading, sides, stacks
from probe.records import PHASES
from probe.store.writer import StepWriter
from probe.summary import host, tensors
from tests.capture.models import Arbitrary, Transformer, leaf
from tests.support.observing import Recording, everything, origins

needs_c = pytest.mark.skipif(not reading.IS_BUILT, reason="the C extensions are not built, or PROBE_PORTABLE is set")


def assert_python_agrees(observe, monkeypatch, program, make_model):
    with_c = observe(program, make_model)
    monkeypatch.setattr(reading, "IS_BUILT", False)
    monkeypatch.setattr(stacks, "_path_of", stacks._path_in_python)
    for user in (ops, modules):
        monkeypatch.setattr(user, "slots_of", sides._slots_of)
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
    monkeypatch.setattr("probe.capture.reading.find_on_host", None)
    assert observe(lambda: (leaf(3, 4).t() * 2).sum().backward()).has("Tensor.mul.0.backward")


@needs_c
def test_slots_are_named_and_spelt_alike():
    class Subclass(torch.Tensor):
        pass

    tensors = [torch.ones(1), nn.Parameter(torch.ones(1)), torch.ones(1).as_subclass(Subclass)]
    plain = [None, True, False, 0, 1, -(2**70), 1.0, -0.0, 1e-320, float("nan"), float("inf"), "1", ..., torch.half]
    values = (*tensors, *plain, (1, 2), [tensors[0], None], {"key": tensors[1]}, slice(1, None), object())
    values += (tuple(tensors[:2]), [tensors[0]], tuple(tensors), (), [], (tensors[0], 1), ((1, 2), 3), (2**70, 1))
    names = tuple(f"slot {number}" for number in range(len(values) + 1))
    assert sides.slots_of is not sides._slots_of and sides.slots_of(names, values) == sides._slots_of(names, values)


atoms = st.sampled_from(
    [None, ..., True, False, 0, 1, -1, 2**63, 0.0, -0.0, 1.0, math.nan, torch.half, torch.float, "1"]
)
items = atoms | st.builds(slice, atoms, atoms, atoms)
sizes = st.lists(st.integers(0, 1), max_size=9).map(torch.Size)


@needs_c
@given(st.lists(items | sizes | st.lists(items, max_size=9) | st.lists(items, max_size=9).map(tuple)).map(tuple))
def test_simple_values_that_c_has_seen_are_not_taken_for_others(values):
    names = ("slot",) * len(values)
    assert sides.slots_of(names, values) == sides.slots_of(names, values) == sides._slots_of(names, values)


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
