"""Reads the tables of facts about ops in support_ops/. Does not import torch."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

FAMILIES = {
    "functional": "Functional",
    "vf": "VF",
    "torch": "Torch",
    "tensor": "Tensor",
    "distributed": "Distributed",
    "npu": "NPU",
    "aten": "Aten",
}  # file name to record prefix; a function that two families share is named by the earlier one

_INSTALLED = Path(__file__).parent / "support_ops"
_FOLDER = _INSTALLED if _INSTALLED.is_dir() else Path(__file__).parents[1] / "support_ops"


@functools.cache
def table(name: str) -> Any:
    return yaml.load((_FOLDER / f"{name}.yaml").read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


@functools.cache
def listed_ops() -> frozenset[str]:
    """Full names, such as "Functional.linear"."""
    names = {f"{prefix}.{name}" for family, prefix in FAMILIES.items() for name in table(family)}
    operators = table("operators")
    return frozenset(names | {f"Tensor.{name}" for name in (*operators["kept"], *operators["properties"])})


def is_custom(op: str) -> bool:
    """Whether it is the user's own, or compiled code, so that nothing is known about it."""
    prefix, _, name = op.partition(".")
    return prefix not in FAMILIES.values() or (prefix == "Aten" and "." in name)


@functools.cache
def base_name(op: str) -> str:
    """What an op does, however it was called: "Tensor.add_" and "Torch._foreach_add" are both "add"."""
    if is_custom(op):
        return op
    name = op.partition(".")[2].removeprefix("special.").removeprefix("special_")
    name = name.replace(".", "_").removeprefix("_foreach_")
    name = name if name.endswith("__") else name.removesuffix("_")
    return str(table("operators")["synonyms"].get(name, name))


@functools.cache
def traits(op: str) -> frozenset[str]:
    """The headings of traits.yaml under which an op stands."""
    found = {trait for trait, names in table("traits").items() if base_name(op) in names}
    return frozenset(found | {"collective"} if op.startswith("Distributed.") else found)


@functools.cache
def ignored_outputs(op: str) -> frozenset[str]:
    """The slots of a forward record's outputs that mean nothing across devices, such as a kernel's random seed."""
    prefix, _, name = op.partition(".")
    return frozenset(table("npu").get(name, {}).get("ignored_outputs", ()) if prefix == "NPU" else ())


def is_foreach(op: str) -> bool:
    """Whether it treats each position of its lists as a call of its own."""
    return "._foreach_" in op or "._amp_foreach_" in op


def is_recurrent(op: str) -> bool:
    """Whether it is a recurrent layer or cell, or one of the ops that pack their input."""
    return op.startswith("VF.") or base_name(op) in table("vf")


def _rate_of(op: str) -> Any:
    return (table("random")["builtins"] | table("random")["functions"]).get(base_name(op))


def removed_rate(op: str, arguments: Mapping[str, Any]) -> dict[str, float]:
    """A call's rate as `rm_dropout` leaves it, by slot, where its record may show the one that was asked for.

    That is so for Python functions and torch_npu's wrappers. A builtin's record shows the rate that ran.
    """
    rate = _rate_of(op)
    if rate is None or rate["keyword"] == "training" or not op.startswith(("Functional.", "NPU.")):
        return {}
    return {slot: rate["off"] for slot in (str(rate["position"]), rate["keyword"]) if slot in arguments}


def draws_random_numbers(op: str, arguments: Mapping[str, Any]) -> bool:
    """For a call with these plain arguments, by slot."""
    if (rate := _rate_of(op)) is None:
        return "random" in traits(op)
    position = rate["position"]
    if rate.get("shifts_when_packed") and type(arguments.get("4")) is bool:
        position += 1
    is_training = rate["keyword"] not in ("p", "dropout") or arguments.get(str(position + 1), True)
    given = arguments.get(str(position), arguments.get(rate["keyword"], rate["off"]))
    return bool(is_training) and given != rate["off"]


def respell_operators(text: str) -> str:
    """Accept `Tensor.__add__` for `Tensor.add` in a record name or a part of one."""
    renamed = table("operators")["renamed"]
    return re.sub(r"\.?(__[a-z]+__)\.?", lambda m: f".{renamed[m[1]]}." if m[1] in renamed else m[0], text)


def ignored_slots(op: str, outputs: bool) -> set[str]:
    """The slots on one side of a forward record whose elements mean nothing, such as a destination."""
    if outputs:
        return set(ignored_outputs(op))
    known = traits(op)
    return {"out"} | {slot for slot, trait in (("0", "ignores_first"), ("1", "ignores_second")) if trait in known}
