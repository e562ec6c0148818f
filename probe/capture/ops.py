"""What is worked out once for each op: the slots of its arguments, and which of them it changes."""

import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

from probe import op_facts, redaction, torch_internals
from probe.capture.calls import Arguments, Binding, Callee, Detail
from probe.capture.sides import slots_of
from probe.hooks.arguments import flatten
from probe.records import Flag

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


class _Plan(NamedTuple):
    """What holds for all calls that pass their arguments in the same way."""

    slots: tuple[str, ...]  # of the positional arguments, and then of the keywords
    keywords: tuple[str, ...]  # in the signature's order
    binding: Binding  # with the changes that the op's schema declares
    is_ordinary: bool  # it changes no argument, and none is a secret


class HOOKModule(Callee):
    """An op. It is made once, so that a call needs only look-ups.

    It is no `nn.Module`: the user's global module hooks would see it.
    """

    def __init__(self, op: str, function: Callable[..., Any], *, is_container: bool = False) -> None:
        self.is_composite = "composite" in op_facts.traits(op)
        self.writes_nothing = (
            bool(op_facts.traits(op) & {"view", "cast"})
            and type(function) in torch_internals.NATIVE_TYPES
            and not is_container
        )
        self.is_torchs_own = not (op_facts.is_custom(op) or op.startswith("NPU."))
        self.has_margins = bool(op_facts.traits(op) & {"chooses", "compares"}) and not op_facts.is_foreach(op)
        self.may_copy_to_host = op_facts.base_name(op) in ("_to_copy", "copy", "to", "type")
        super().__init__(op, Flag.CONTAINER if is_container or self.is_composite else 0)
        self._function = function
        self._secret_slots = redaction.secret_slots(function) if is_container else {}
        self._checker = InplaceOpChecker(op)
        self._plans: dict[Hashable, _Plan] = {}

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        key = (len(args), *kwargs) if kwargs else len(args)
        plan = self._plans.get(key) or self._plans.setdefault(key, self._plan(len(args), tuple(kwargs)))
        slots, keywords, binding, is_ordinary = plan
        values = (*args, *map(kwargs.__getitem__, keywords)) if keywords else args
        if is_ordinary:
            return slots_of(slots, values), binding
        by_slot = dict(redaction.in_slots(zip(slots, values, strict=True), self._secret_slots))
        changed = self._checker.changed_slots(by_slot, kwargs).union(binding.changed)
        return flatten(by_slot.items()), Binding(changed, binding.detail)

    @functools.cached_property
    def _overloads(self) -> "list[Overload]":
        return overloads_of(self._function, is_method=self.op.startswith("Tensor."))

    def _plan(self, positional_count: int, keywords: tuple[str, ...]) -> _Plan:
        has_schema = isinstance(self._function, torch_internals.OP_TYPES)
        overload = best_overload(self._overloads if keywords or has_schema else [], positional_count, keywords)
        slots = {keyword: overload.slot(keyword) or keyword for keyword in keywords}
        ordered = sorted(
            slots.items(), key=lambda item: (int(item[1]), "") if item[1].isdigit() else (1 << 30, item[1])
        )
        detail = Detail({"keywords": {slot: keyword for keyword, slot in ordered if slot != keyword}})
        declared = overload.written if has_schema else frozenset()
        may_change = bool(declared) or self._checker.may_change(keywords)
        binding = Binding(declared, detail if detail["keywords"] else None)
        names = (*map(str, range(positional_count)), *(slot for _, slot in ordered))
        return _Plan(names, tuple(dict(ordered)), binding, not (may_change or self._secret_slots))


class InplaceOpChecker:
    """Says which arguments a call of one op changes. The facts are in support_ops/inplace.yaml."""

    def __init__(self, op: str) -> None:
        facts, name = op_facts.table("inplace"), op.rpartition(".")[2]
        rule = facts["ops"].get(op) or facts["ops"].get(name) or {}
        self._first, self._flag, self._destination = facts["underscore"], facts["flag"], facts["destination"]
        self._always = {self._first} if name.endswith("_") and not name.endswith("__") else set()
        self._conditional: list[str] = rule.get("slots", [])
        self._condition: str | None = rule.get("when")
        self._default: bool = rule.get("default", False)

    def may_change(self, keywords: Collection[str]) -> bool:
        """False for nearly all calls, which then need no closer look."""
        return bool(self._always or self._conditional) or self._flag in keywords or self._destination in keywords

    def changed_slots(self, arguments: Mapping[str, Any], keywords: Mapping[str, Any]) -> set[str]:
        """`arguments` is keyed by slot; `keywords` holds those that were passed by name."""
        changed = set(self._always)
        if self._condition is None or arguments.get(self._condition, self._default) not in (None, False):
            changed.update(self._conditional)
        if keywords.get(self._flag):
            changed.add(self._first)
        if keywords.get(self._destination) is not None:
            changed.update(slot for slot, value in arguments.items() if value is keywords[self._destination])
        return changed


@dataclass(frozen=True)
class Overload:
    """One signature of an op. It gives a keyword's position, so that a slot does not depend on the caller."""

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
