"""Takes nested arguments and results apart into slots such as "0", "1.2" and "weight"."""

import dataclasses
import enum
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from probe.forms import Symbol, encode_plain

# Each value is a tensor, or the JSON text of a plain value.
Slots = list[tuple[str, "torch.Tensor | str"]]

_TENSOR, _PARAMETER = torch.Tensor, torch.nn.Parameter
_MAX_DEPTH = 8
_MAX_PLAIN_ITEMS = 256
_MAX_TEXT = 1000
POSITIONS = tuple(map(str, range(256)))
_CONSTANTS = {None: "null", True: "true", False: "false"}
_ATOMS = {int, float, bool, str, type(None), type(...), torch.dtype, torch.device}
_SHAPES = (tuple, list, torch.Size)
_HOLDERS = (torch.Tensor, Mapping)
_simple_texts: dict[tuple[type, str], str] = {}


def numbered(values: tuple[Any, ...] | list[Any]) -> Iterable[tuple[str, Any]]:
    positions = POSITIONS if len(values) <= len(POSITIONS) else map(str, itertools.count())
    return zip(positions, values)  # noqa: B905 - the keyword would double the cost


def flatten(named: Iterable[tuple[str, Any]], into: Slots | None = None, within: tuple[int, ...] = ()) -> Slots:
    """A sequence that holds no tensor stays whole, as one plain value."""
    slots = [] if into is None else into
    for slot, value in named:
        kind = type(value)
        if kind is _TENSOR or kind is _PARAMETER:
            slots.append((slot, value))
        elif kind is int or (kind is float and math.isfinite(value)):
            slots.append((slot, repr(value)))
        elif value is None or kind is bool:
            slots.append((slot, _CONSTANTS[value]))
        elif kind in _ATOMS or (kind in _SHAPES and len(value) < _MAX_DEPTH and all(map(_is_atom, value))):
            slots.append((slot, _encode_simple(value)))
        elif isinstance(value, torch.Tensor):
            slots.append((slot, value))
        elif (parts := _parts(value)) is not None and len(within) < _MAX_DEPTH and id(value) not in within:
            flatten([(f"{slot}.{name}", part) for name, part in parts], slots, (*within, id(value)))
        else:
            slots.append((slot, encode_plain(_plain(value, _MAX_DEPTH))))
    return slots


def flatten_result(result: Any) -> Slots:
    """The parts of a tuple, dict or dataclass are slots of their own; any other result is slot "0"."""
    if isinstance(result, _TENSOR):
        return [("0", result)]
    return [] if result is None else flatten(_parts(result) or [("0", result)])


def tensors_in(slots: Slots) -> list[tuple[str, torch.Tensor]]:
    return [(slot, value) for slot, value in slots if not isinstance(value, str)]


def _parts(value: Any) -> Iterable[tuple[str, Any]] | None:
    if isinstance(value, tuple | list):
        return list(numbered(value)) if _holds_tensor(value, 4) else None
    if isinstance(value, dict) or (isinstance(value, Mapping) and len(value) <= _MAX_PLAIN_ITEMS):
        return list(zip(_distinct_names(value), value.values(), strict=True)) or None
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
        return parts if _holds_tensor([part for _, part in parts], 4) else None
    return None


def _distinct_names(keys: Iterable[Any]) -> list[str]:
    """Different keys may read alike, as 1 and "1" or two modules of one class do."""
    names = list(map(str, keys))
    return names if len(set(names)) == len(names) else [f"{name}#{number}" for number, name in enumerate(names)]


def _holds_tensor(items: Iterable[Any], depth: int) -> bool:
    for item in items:
        if type(item) in _ATOMS or type(item) is slice:
            continue
        if isinstance(item, _HOLDERS) or dataclasses.is_dataclass(item):
            return True
        if depth and isinstance(item, tuple | list) and _holds_tensor(item, depth - 1):
            return True
    return False


def _is_atom(value: Any) -> bool:
    if type(value) is slice:
        return type(value.start) in _ATOMS and type(value.stop) in _ATOMS and type(value.step) in _ATOMS
    return type(value) in _ATOMS


def _encode_simple(value: Any) -> str:
    """Remembered by `repr`, which unlike a hash tells 0.0 from -0.0 and 1 from True."""
    key = (type(value), repr(value))
    text = _simple_texts.get(key)
    if text is None:
        if len(_simple_texts) >= 4096:
            _simple_texts.clear()
        text = _simple_texts[key] = encode_plain(_plain(value, _MAX_DEPTH))
    return text


def _plain(value: Any, depth: int) -> Any:
    """A stand-in that JSON can hold and that is the same in every run. No `repr` of the user's is called."""
    match value:
        case enum.Enum():
            return Symbol(f"{type(value).__name__}.{value.name}")
        case np.generic() if value.dtype.kind in "biufc":
            return value.item()
        case None | bool() | int() | float() | complex():
            return value
        case str():
            return str(value)[:_MAX_TEXT]
        case torch.dtype() | torch.layout() | torch.memory_format():
            return Symbol(str(value), "torch")
        case torch.device():
            return Symbol(str(value), "device")
        case slice():
            return slice(*(_plain(bound, 0) for bound in (value.start, value.stop, value.step)))
        case tuple() | list() if depth and len(value) <= _MAX_PLAIN_ITEMS:
            items = [_plain(item, depth // 2) for item in value]
            return items if isinstance(value, list) else tuple(items)
        case np.ndarray() if not value.dtype.hasobject:
            return Symbol(f"<ndarray {value.dtype}{list(value.shape)} {xxhash.xxh3_64_hexdigest(value.tobytes())}>")
        case tuple() | list():
            return Symbol(f"<{len(value)} items>")
        case _:
            return value if value is ... else Symbol(f"<{type(value).__name__}>")
