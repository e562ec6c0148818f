"""Says which arguments a call changes. The facts are in support_ops/inplace.yaml."""

from collections.abc import Collection, Mapping
from typing import Any

from probe import op_facts


class InplaceOpChecker:
    """For one op, such as "Tensor.add_"."""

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
