"""Finds the position of an argument that was passed by keyword, so that its slot does not depend on the caller."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from probe import torch_internals

# What torch's Python bindings accept for a schema's argument names.
_SCHEMA_NAMES = {
    "input": "self",
    "x": "self",
    "a": "self",
    "x1": "self",
    "x2": "other",
    "axis": "dim",
    "keepdims": "keepdim",
}


@dataclass(frozen=True)
class Overload:
    positional: tuple[str, ...]
    keyword_only: frozenset[str] = frozenset()
    required: frozenset[str] = frozenset()
    written: frozenset[str] = frozenset()  # the slots that a schema says are changed

    def slot(self, keyword: str) -> str | None:
        for name in (keyword, _SCHEMA_NAMES.get(keyword)):
            if name in self.positional:
                return str(self.positional.index(name))
        return keyword if keyword in self.keyword_only else None

    def misfit(self, positional_count: int, keywords: Sequence[str]) -> int:
        """How many arguments speak against a call being to this overload."""
        given = {str(index) for index in range(positional_count)}
        slots = [self.slot(keyword) for keyword in keywords]
        surplus = positional_count > len(self.positional)
        return surplus + sum(slot is None or slot in given for slot in slots) + len(self.required - given - set(slots))


def best_overload(overloads: Sequence[Overload], positional_count: int, keywords: Sequence[str]) -> Overload:
    return min(overloads, key=lambda overload: overload.misfit(positional_count, keywords), default=Overload(()))


def overloads_of(function: Callable[..., Any], *, is_method: bool = False) -> list[Overload]:
    if isinstance(function, torch_internals.OP_TYPES):
        return [_from_schema(schema, is_method) for schema in torch_internals.schemas_of(function)]
    # Pooling functions hide their signature behind a dispatcher, which keeps the real ones in its closure.
    inner = inspect.getclosurevars(function).nonlocals.get("if_true") if isinstance(function, FunctionType) else None
    if isinstance(inspect.unwrap(inner or function), FunctionType):
        return [_from_signature(inspect.signature(inner or function))]
    schemas = torch_internals.schemas_named(f"aten::{getattr(function, '__name__', '')}")
    return [_from_schema(schema, is_method) for schema in schemas]


def _from_signature(signature: inspect.Signature) -> Overload:
    parameters = signature.parameters.values()
    return Overload(
        tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)),
        frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY),
    )


def _from_schema(schema: torch_internals.Schema, is_method: bool) -> Overload:
    positional = [argument for argument in schema.arguments if not argument.kwarg_only]
    if is_method:  # `where(condition, self, other)` is `self.where(condition, other)`
        positional.sort(key=lambda argument: argument.name != "self")
    slots = {argument.name: str(index) for index, argument in enumerate(positional)}
    arguments = [(slots.get(argument.name, argument.name), argument) for argument in schema.arguments]
    return Overload(
        tuple(slots),
        frozenset(argument.name for argument in schema.arguments if argument.kwarg_only),
        frozenset(slot for slot, argument in arguments if not argument.has_default_value()),
        frozenset(slot for slot, argument in arguments if argument.alias_info and argument.alias_info.is_write),
    )
