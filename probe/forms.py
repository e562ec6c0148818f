"""A form is one side of a record as JSON: its slots, with plain values and tensor layouts but no elements.

Calls that differ only in their tensors' elements share a form, so it is stored and analysed once.
"""

import dataclasses
import json
import math
import re
from json.encoder import encode_basestring_ascii
from typing import Any

from probe import redaction
from probe.records import Layout

Form = tuple[str, ...]  # a slot, its value as JSON, the next slot, and so on: flat, which is quick to make and to hash

_WITHOUT_TEXT = ('{"tensor"', '{"torch"', '{"device"', '{"slice"')
_ONLY_NUMBERS = re.compile(r'(?:\{"(?:tuple|slice|ellipsis)":|null|[-\d.,\[\]}])*')  # as in a shape or an index


class Symbol(str):
    """An argument known by name alone, such as "torch.float32". Two runs are not compared by one.

    `kind` is "torch", "device", "object", or "secret" for a value of which some or all was redacted.
    """

    kind: str

    def __new__(cls, text: str, kind: str = "object") -> "Symbol":
        symbol = super().__new__(cls, text)
        symbol.kind = kind
        return symbol

    def __repr__(self) -> str:
        return str(self)


def encode_form(form: Form) -> str:
    """Secrets are redacted here, which costs nothing for a call whose form is known."""
    slots, members = list(form[::2]), []
    for name, slot, value in zip(_redacted_names(slots), slots, form[1::2], strict=True):
        if '"' in value and not value.startswith(_WITHOUT_TEXT) and not _ONLY_NUMBERS.fullmatch(value):
            value = encode_plain(_redacted(slot, decode_value(value)))
        members.append(f"{encode_basestring_ascii(name)}:{value}")
    return "{" + ",".join(members) + "}"


def encode_layout(layout: Layout) -> str:
    fields = {f.name: value for f in dataclasses.fields(layout) if (value := getattr(layout, f.name)) != f.default}
    return json.dumps({"tensor": fields}, separators=(",", ":"))


def encode_plain(value: Any) -> str:
    return json.dumps(_tagged(value), separators=(",", ":"))


def decode_form(text: str) -> dict[str, Any]:
    """Slots to plain values and `Layout`s. An older file may hold secrets, so they are redacted again."""
    stored = json.loads(text)
    values = [_redacted(slot, _untagged(value)) for slot, value in stored.items()]
    return dict(zip(_redacted_names(list(stored)), values, strict=True))


def decode_value(text: str) -> Any:
    return _untagged(json.loads(text))


def _redacted(slot: str, value: Any) -> Any:
    if not _holds_text(value):
        return value
    shown = redaction.value(slot, value)
    return Symbol(str(shown), "secret") if redaction.MARK in str(shown) else value


def _holds_text(value: Any) -> bool:
    return type(value) is str or (isinstance(value, list | tuple) and any(map(_holds_text, value)))


def _redacted_names(slots: list[str]) -> list[str]:
    """The key of a dict, such as a signed URL, becomes part of a slot's name. Slots must stay apart."""
    joined = "\n".join(slots)
    if redaction.label(joined) == joined:
        return slots
    names = [redaction.label(slot) for slot in slots]
    return [f"{name}#{names[:at].count(name)}" if name in names[:at] else name for at, name in enumerate(names)]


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
