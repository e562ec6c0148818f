"""The template through which every call of one op runs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from probe import op_facts, torch_internals
from probe.capture.calls import Arguments, FixedDetail, Subject
from probe.capture.inplace import InplaceOpChecker
from probe.capture.signatures import Overload, best_overload, overloads_of
from probe.hooks.arguments import flatten, numbered
from probe.records import Flag


class _Plan(NamedTuple):
    """What holds for all calls that pass their arguments in the same way."""

    keyword_slots: tuple[tuple[str, str], ...]  # keyword and slot, in the signature's order
    detail: dict[str, Any] | None
    declared_changes: frozenset[str]
    may_change: bool


class HOOKModule(Subject):
    """Made once for each op, so that a call needs only look-ups.

    It is no `nn.Module`: the user's global module hooks would see it.
    """

    def __init__(self, op: str, function: Callable[..., Any], *, is_container: bool = False) -> None:
        self.is_composite = "composite" in op_facts.traits(op)
        self.writes_nothing = (
            bool(op_facts.traits(op) & {"view", "cast"})
            and type(function) in torch_internals.NATIVE_TYPES
            and not is_container
        )
        self.may_copy_to_host = op_facts.base_name(op) in ("_to_copy", "copy", "to", "type")
        super().__init__(op, Flag.CONTAINER if is_container or self.is_composite else 0)
        self._function = function
        self._checker = InplaceOpChecker(op)
        self._plans: dict[tuple[Any, ...], _Plan] = {}

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        key = (len(args), *kwargs)
        plan = self._plans.get(key) or self._plans.setdefault(key, self._plan(len(args), tuple(kwargs)))
        named = numbered(args)
        if kwargs:
            named = [*named, *[(slot, kwargs[keyword]) for keyword, slot in plan.keyword_slots]]
        if not plan.may_change:
            return Arguments(flatten(named), (), plan.detail)
        by_slot = dict(named)
        changed = self._checker.changed_slots(by_slot, kwargs) | plan.declared_changes
        return Arguments(flatten(by_slot.items()), changed, plan.detail)

    @functools.cached_property
    def _overloads(self) -> list[Overload]:
        return overloads_of(self._function, is_method=self.op.startswith("Tensor."))

    def _plan(self, positional_count: int, keywords: tuple[str, ...]) -> _Plan:
        has_schema = isinstance(self._function, torch_internals.OP_TYPES)
        overload = best_overload(self._overloads if keywords or has_schema else [], positional_count, keywords)
        slots = {keyword: overload.slot(keyword) or keyword for keyword in keywords}
        ordered = sorted(
            slots.items(), key=lambda item: (int(item[1]), "") if item[1].isdigit() else (1 << 30, item[1])
        )
        detail = FixedDetail(keywords={slot: keyword for keyword, slot in ordered if slot != keyword})
        declared = overload.written if has_schema else frozenset()
        may_change = bool(declared) or self._checker.may_change(keywords)
        return _Plan(tuple(ordered), detail if detail["keywords"] else None, declared, may_change)
