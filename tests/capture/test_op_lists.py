"""support_ops/ covers the installed torch."""

import inspect
from fnmatch import fnmatchcase

import pytest
import torch

from probe import op_facts
from probe.capture import catalog
from probe.capture.catalog import Catalog
from probe.config.recording import load_config
from tools.derive_op_lists import NAMESPACES, derive, schema_makes_tensor


def is_excluded(family, name):
    return any(fnmatchcase(name, p) for patterns in op_facts.table("excluded")[family].values() for p in patterns)


def may_return_a_tensor(function):
    """Only a schema can prove that it does not."""
    name = function.__name__
    has_schema = not inspect.isfunction(function) and torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    return not has_schema or schema_makes_tensor(name)


def unaccounted(family, listed):
    for prefix, namespace in NAMESPACES[family].items():
        for name in dir(namespace):
            function = getattr(namespace, name, None)
            if name.startswith("_") or not inspect.isroutine(function) or not may_return_a_tensor(function):
                continue
            if prefix + name not in listed and not is_excluded(family, prefix + name):
                yield prefix + name


@pytest.mark.parametrize("family", NAMESPACES)
def test_each_public_op_is_listed_or_excluded_with_a_reason(family):
    listed = set(op_facts.table(family))
    assert list(unaccounted(family, listed)) == []
    assert list(unaccounted(family, listed - {"softmax"})) == ["softmax"]


@pytest.mark.parametrize("family", [*NAMESPACES, "aten"])
def test_the_lists_hold_all_that_is_derived_from_torch(family):
    listed = set(op_facts.table(family))
    assert {name for name in derive(family) if not is_excluded(family, name)} <= listed
    assert not [name for name in listed if is_excluded(family, name)]


def test_each_operator_is_listed():
    operators = op_facts.table("operators")
    arithmetic = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
    present = {name for op in arithmetic for kind in ("", "r", "i") if hasattr(torch.Tensor, name := f"__{kind}{op}__")}
    assert present <= {*operators["renamed"], *operators["kept"]}


def test_a_name_missing_from_the_installed_torch_is_skipped(monkeypatch):
    monkeypatch.delattr(torch, "cumsum")
    found = {op for _, op in catalog._listed()}
    assert "Torch.cumsum" in op_facts.listed_ops() - found and "Torch.cumprod" in found


@pytest.mark.parametrize("op", ["Functional.softmax", "Functional.gelu", "Torch.matmul", "Tensor.add", "Tensor.norm"])
def test_a_function_that_was_replaced_before_the_probe_was_imported_keeps_its_name(monkeypatch, op):
    [function] = {function for function, name in catalog._listed() if name == op and "__" not in function.__name__}
    monkeypatch.setattr(catalog, "_LISTED_FUNCTIONS", {})
    assert Catalog(load_config())[function].op == op


def test_an_op_has_one_template_for_all_runs():
    first, second = Catalog(load_config()), Catalog(load_config(task="tensor"))
    assert first[torch.add] is second[torch.add] and first[torch.add].op == "Torch.add"
    assert first[torch.Tensor.size] is None


def test_the_table_of_changed_arguments_names_listed_ops():
    listed = op_facts.listed_ops()
    assert set(op_facts.table("inplace")["ops"]) <= listed | {op.rpartition(".")[2] for op in listed}
