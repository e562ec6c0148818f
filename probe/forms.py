"""A form is one side of a record as JSON: its slots, with plain values and tensor layouts but no elements.

Calls that differ only in their tensors' elements share a form, so it is stored and analysed once.
"""

import dataclasses
import json
import math
from json.encoder import encode_basestring_ascii
from typing import Any

from probe.records import Layout

Form = tuple[tuple[str, str], ...]  # slots, and their values as JSON


class Symbol(str):
    """An argument known by name alone, such as "torch.float32". `kind` is "torch", "device" or "object"."""

    kind: str

    def __new__(cls, text: str, kind: str = "object") -> "Symbol":
        symbol = super().__new__(cls, text)
        symbol.kind = kind
        return symbol

    def __repr__(self) -> str:
        return str(self)


def encode_form(slots: Form) -> str:
    return "{" + ",".join([f"{encode_basestring_ascii(slot)}:{value}" for slot, value in slots]) + "}"


def encode_layout(layout: Layout) -> str:
    fields = {f.name: value for f in dataclasses.fields(layout) if (value := getattr(layout, f.name)) != f.default}
    return json.dumps({"tensor": fields}, separators=(",", ":"))


def encode_plain(value: Any) -> str:
    return json.dumps(_tagged(value), separators=(",", ":"))


def decode_form(text: str) -> dict[str, Any]:
    """Slots to plain values and `Layout`s."""
    return {slot: _untagged(value) for slot, value in json.loads(text).items()}


def decode_value(text: str) -> Any:
    return _untagged(json.loads(text))


def _tagged(value: Any) -> Any:
    if isinstance(value, Symbol):
        return {value.kind: str(value)}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, list):
        return [_tagged(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _tagged(list(value))}
    if isinstance(value, slice):
        return {"slice": _tagged([value.start, value.stop, value.step])}
    if isinstance(value, complex):
        return {"complex": _tagged([value.real, value.imag])}
    return {"ellipsis": None} if value is ... else value


def _untagged(value: Any) -> Any:
    if isinstance(value, list):
        return [_untagged(item) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    match tag:
        case "tensor":
            fields: Any = {key: tuple(item) if isinstance(item, list) else item for key, item in content.items()}
            return Layout(**fields)
        case "float":
            return float(content)
        case "tuple":
            return tuple(_untagged(content))
        case "slice":
            return slice(*_untagged(content))
        case "complex":
            return complex(*_untagged(content))
        case "ellipsis":
            return ...
        case _:
            return Symbol(content, tag)
