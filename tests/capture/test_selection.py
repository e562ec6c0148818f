"""The settings that choose what is recorded."""

import sys

import pytest
import torch
from torch import nn

from probe import PrecisionDebugger, ProbeError
from probe.records import tensors_of
from tests.capture.models import Mlp, Transformer, leaf, train
from tests.support.observing import holds


def nested():
    return nn.Sequential(Mlp(), Mlp())


def with_values(dump):
    return [r.name for r in dump.records if any(info.has_values for _, info in tensors_of(r.inputs | r.outputs))]


@pytest.fixture
def everything(record):
    return record(train, nested())


@pytest.mark.parametrize(
    ("level", "kinds"),
    [("L0", {"module", "parameter_grad"}), ("L1", {"op"}), ("debug", set())],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_levels(observe, everything, level, kinds):
    dump = observe(train, nested, level=level)
    assert [(r.name, r.module, r.source) for r in dump.records] == [
        (r.name, r.module, r.source) for r in everything.records if r.kind in kinds
    ]


def test_tasks(observe, everything):
    statistics, structure = observe(train, nested, task="statistics"), observe(train, nested, task="structure")
    assert statistics.names == structure.names == with_values(everything) and not with_values(statistics)
    assert all(record.source for record in structure.records)
    assert statistics.records[0].outputs["0"].max == statistics["Module.Sequential.forward.0"].inputs["0"].max
    assert (structure.records[0].outputs["0"].shape, structure.records[0].outputs["0"].max) == ((2, 3, 4), None)
    with pytest.raises(ProbeError, match='task "tensor"'):
        statistics.records[0].outputs["0"].load()


@pytest.mark.parametrize(
    ("level", "first", "last"),
    [
        ("L1", "Functional.gelu.0.forward", "Functional.linear.2.forward"),
        ("L1", "Functional.linear.3.backward", "Functional.gelu.0.backward"),
        ("L1", "Functional.gelu.1.forward", "Functional.gelu.1.backward"),
        ("L1", "Functional.gelu.1.forward", "Functional.gelu.1.forward"),
        ("L0", "Module.0.fc1.Linear.forward.0", "Module.1.Mlp.forward.0"),
        ("mix", "Functional.linear.0.forward", "Module.0.Mlp.forward.0"),
        ("mix", "Functional.gelu.1.backward", "Functional.gelu.0.backward"),
    ],
)
def test_a_scope_is_an_inclusive_range(observe, level, first, last):
    names = observe(train, nested, level=level).names
    dump = observe(train, nested, level=level, scope=[first, last])
    assert dump.names == names[names.index(first) : names.index(last) + 1]


def test_a_module_inside_which_a_scope_begins_has_only_outputs(record):
    dump = record(train, Mlp(), scope=["Functional.gelu.0.forward", "Module.Mlp.forward.0"])
    assert dump["Module.Mlp.forward.0"].inputs == {} and holds(
        dump["Module.Mlp.forward.0"].outputs["0"], dump.result[0]
    )


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_scope_that_begins_with_a_module_holds_its_contents(observe, phase):
    name = f"Module.1.Mlp.{phase}.0"
    dump = observe(train, nested, scope=[name, name])
    assert dump.names[-1] == name and len(dump.where(kind="op", phase=phase)) == len(dump.where(kind="op")) == 4
    assert all(record.module.startswith("1") for record in dump.records)


def test_a_scope_of_modules_works_at_the_level_of_ops(observe):
    dump = observe(train, nested, level="L1", scope=["Module.1.act.GELU.forward.0", "Module.1.fc2.Linear.forward.0"])
    assert dump.names == ["Functional.gelu.1.forward", "Functional.linear.3.forward"]


def test_a_scope_whose_end_never_comes_says_so(record):
    dump = record(train, Mlp(), scope=["Tensor.sum.0.forward", "Tensor.cos.0.forward"])
    assert dump.has("Module.Mlp.backward.0") and "Tensor.cos.0.forward, never came" in dump.notes[0]


def test_list_matches_parts_of_names(observe, everything):
    assert observe(train, nested, list=["gelu", "linear.0.back"]).names == [
        name for name in everything.names if "gelu" in name or name == "Functional.linear.0.backward"
    ]


@pytest.mark.parametrize("level", ["L1", "mix"])
def test_a_listed_module_brings_all_that_runs_inside_it(observe, everything, level):
    inside = [r.name for r in everything.records if r.module.startswith("1") and (level == "mix" or r.kind == "op")]
    assert observe(train, nested, level=level, list=["Module.1.Mlp"]).names == inside


def test_list_takes_a_modules_path(observe):
    dump = observe(lambda model: model(torch.arange(4)[None]).backward(), Transformer, list=["blocks.1.mlp"])
    assert {record.module for record in dump.records} == {"blocks.1.mlp", *(f"blocks.1.mlp.{n}" for n in range(3))}


def test_operators_may_be_spelt_as_special_methods(record):
    def program():
        x = torch.ones(2) + 1
        x += 1
        return x.addcmul(x, x)

    assert record(program, list=["Tensor.__add__"]).names == ["Tensor.add.0.forward"]
    assert record(program, list=["__iadd__"]).names == ["Tensor.add_.0.forward"]
    assert len(record(program, scope=["Tensor.__add__.0.forward", "Tensor.__iadd__.0.forward"]).names) == 2


def test_list_and_scope_both_apply(record):
    dump = record(train, nested(), list=["linear"], scope=["Functional.gelu.0.forward", "Functional.gelu.1.forward"])
    assert dump.names == ["Functional.linear.1.forward", "Functional.linear.2.forward"]


def test_tensor_list_keeps_some_values_under_statistics(observe, everything):
    dump = observe(train, nested, task="statistics", tensor_list=["linear.0", "Module.1.act"])
    assert dump.names == everything.names
    assert with_values(dump) == [r.name for r in everything.records if "linear.0" in r.name or r.module == "1.act"]
    assert holds(dump["Functional.linear.0.backward"].outputs["1"], dump.model[0].fc1.weight.grad)


@pytest.mark.parametrize(
    ("mode", "phases", "sides"),
    [
        (["forward"], {"forward"}, (True, True)),
        (["backward"], {"backward"}, (True, True)),
        (["input"], {"forward", "backward"}, (True, False)),
        (["backward", "output"], {"backward"}, (False, True)),
        (["forward", "backward", "input", "output"], {"forward", "backward"}, (True, True)),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_data_mode(observe, everything, mode, phases, sides):
    dump = observe(train, nested, data_mode=mode)
    assert dump.names == [record.name for record in everything.records if record.phase in phases]
    assert (any(r.inputs for r in dump.records), any(r.outputs for r in dump.records)) == sides


def test_risk_levels(record):
    def ops(**settings):
        dump = record(lambda: (leaf(2, 2).t()[:1].double() @ torch.eye(2).double()).tanh(), **settings)
        return [record.op.partition(".")[2] for record in dump.records]

    assert ops() == ops(risk_level="ALL") and {"t", "__getitem__", "double"} < set(ops())
    assert ops(risk_level="FOCUS") == ["randn", "eye", "matmul", "tanh"]
    assert ops(risk_level="CORE") == ["matmul"]


def fused_scale(x, factor=2):
    return x.abs() * factor


def test_add_ops_and_drop_ops(observe):
    def program():
        x = leaf(3)
        (sys.modules[__name__].fused_scale(x, factor=3) + 1).sum().backward()
        return x.grad, x.tolist()

    original = fused_scale
    dump = observe(
        program, add_ops=["Tensor.tolist", f"{__name__}.fused_scale"], drop_ops=["Tensor.__add__", "Tensor.abs"]
    )
    assert dump[f"{__name__}.fused_scale.0.forward"].inputs["1"] == 3 and fused_scale is original
    assert holds(dump[f"{__name__}.fused_scale.0.backward"].outputs["0"], dump.result[0])
    assert dump["Tensor.tolist.0.forward"].outputs["0"] == dump.result[1]
    assert dump.has("Tensor.mul.0.forward") and not dump.where(op="Tensor.add") + dump.where(op="Tensor.abs")


def test_without_extra_info_no_stack_is_kept(record, everything):
    dump = record(train, nested(), extra_info=False)
    assert dump.names == everything.names and not any(record.stack for record in dump.records)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scope": ["fc1", "fc2"]}, "whole record names"),
        ({"scope": ["Torch.add.0.forward"], "level": "L0"}, "records no ops"),
        ({"add_ops": ["Torch.nonesuch"]}, "not found"),
        ({"add_ops": ["nonesuch.kernel"]}, "not found"),
        ({"add_ops": ["kernel"]}, "not found"),
        ({"drop_ops": ["Functional.linaer"]}, "Did you mean 'Functional.linear'"),
    ],
)
def test_bad_names_are_refused(tmp_path, settings, message):
    with pytest.raises(ProbeError, match=message):
        PrecisionDebugger(dump_path=tmp_path, **settings)
