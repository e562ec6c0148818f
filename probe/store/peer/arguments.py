"""Turns the nested JSON of a call's arguments and results into slots."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from probe import op_facts
from probe.records import Layout
from probe.store.forms import Symbol

UNRECORDED = Symbol("<not recorded>")


@dataclass(frozen=True)
class Tensor:
    layout: Layout
    facts: Mapping[str, Any]  # its JSON: statistics, checksum and file name
    is_transposed: bool = False  # against its file


Slots = dict[str, Any]  # each value is a `Tensor` or a plain value


def tensors_in(slots: Slots) -> dict[str, Tensor]:
    return {slot: value for slot, value in slots.items() if isinstance(value, Tensor)}


def numbered(values: Any) -> Iterable[tuple[str, Any]]:
    return ((str(index), value) for index, value in enumerate(values if isinstance(values, list) else [values]))


def flatten(named: Iterable[tuple[str, Any]]) -> Slots:
    """As in our own dumps, a sequence that holds no tensor stays whole."""
    slots: Slots = {}
    for slot, value in named:
        if _is_tensor(value):
            slots[slot] = Tensor(_layout(value), value)
        elif _holds_tensor(value):
            parts = value.items() if isinstance(value, dict) else numbered(value)
            slots |= flatten((f"{slot}.{name}", part) for name, part in parts)
        else:
            slots[slot] = _plain(value)
    return slots


def flatten_result(values: Any) -> Slots:
    """The JSON wraps a single result in a list, be it a dict."""
    only = values[0] if isinstance(values, list) and len(values) == 1 else values
    if only is None:
        return {}
    return flatten(only.items() if isinstance(only, dict) and not _is_leaf(only) else numbered(values))


def op_arguments(op: str, positional: Any, keywords: Mapping[str, Any]) -> tuple[Slots, dict[str, str]]:
    """The slots, and the keyword of each numbered one that was passed by name."""
    parameters = ["input" if name == "self" else name for name in op_facts.table("signatures").get(op, ())]
    named = dict(numbered(positional))
    by_position = {str(parameters.index(name)): name for name in keywords if name in parameters}
    by_position = {slot: by_position[slot] for slot in sorted(by_position, key=int) if slot not in named}
    named |= {slot: keywords[name] for slot, name in by_position.items()}
    named |= {name: value for name, value in sorted(keywords.items()) if name not in by_position.values()}
    slots = flatten(named.items())
    if op in ("Tensor.__getitem__", "Tensor.__setitem__") and isinstance(index := slots.get("1"), list):
        # JSON writes x[0, 1] and x[[0, 1]] alike.
        slots["1"] = Symbol(str(index)) if all(isinstance(item, int | list) for item in index) else tuple(index)
    return slots, by_position


def _is_leaf(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("type"), str)


def _is_tensor(value: Any) -> bool:
    return _is_leaf(value) and value["type"].startswith("torch.") and "shape" in value and "dtype" in value


def _holds_tensor(value: Any) -> bool:
    if _is_leaf(value) or not isinstance(value, dict | list):
        return _is_tensor(value)
    return any(map(_holds_tensor, value.values() if isinstance(value, dict) else value))


def _layout(facts: Mapping[str, Any]) -> Layout:
    shape = tuple(facts["shape"])
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"{shape!r:.60} is not a shape")
    dtype, device = facts["dtype"].removeprefix("torch."), str(facts.get("device", "unknown"))
    return Layout(dtype, shape, device, requires_grad=bool(facts.get("requires_grad")))


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if not isinstance(value, dict):
        return value
    kind, content = value.get("type"), value.get("value")
    match kind, content:
        case "slice", [_, _, _] if all(bound is None or isinstance(bound, int) for bound in content):
            return slice(*content)
        case "ellipsis", _:
            return ...
        case "torch.Size", list():
            return tuple(map(_plain, content))
        case "torch.dtype" | "torch.layout" | "torch.memory_format", str():
            return Symbol(content, "torch")
        case "torch.device", str():
            return Symbol(content, "device")
        case ("str", str()) | (_, bool() | int() | float()):
            return content
        case str(), _:
            return Symbol(content if isinstance(content, str) else f"<{kind.rpartition('.')[2]}>")
        case _:
            return UNRECORDED
