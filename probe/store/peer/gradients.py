"""Gives the gradients of a backward record the slots of their forward tensors, where that can be done.

support_ops/peer_gradients.yaml says for which ops it can.
"""

import dataclasses
from typing import Any

from probe import op_facts
from probe.store.peer.arguments import Slots, Tensor, flatten, numbered, tensors_in


def as_listed(gradients: Any) -> Slots:
    return dict(tensors_in(flatten(numbered(gradients))))


def by_shape(gradients: Any, forward: Slots) -> Slots:
    """By position where that fits. A dict's or a nested tuple's tensors are listed flat, so otherwise in order."""
    free = {slot: tensor.layout for slot, tensor in tensors_in(forward).items()}
    slots = {}
    for position, gradient in as_listed(gradients).items():
        fitting = [slot for slot, layout in free.items() if layout.shape == gradient.layout.shape]
        fitting.sort(key=lambda slot: (slot != position, not free[slot].requires_grad))
        slot = fitting[0] if fitting and fitting[0] not in slots else position
        free.pop(slot, None)
        slots[slot] = gradient
    return slots


def of_op(op: str, arriving: Any, leaving: Any, inputs: Slots, outputs: Slots) -> tuple[Slots, Slots] | None:
    """Both sides of an op's backward record, or None if its node may not be the whole op."""
    given, made = tensors_in(inputs), tensors_in(outputs)
    incoming, outgoing = as_listed(arriving), as_listed(leaving)
    if set(incoming) != {"0"} or "0" not in made or incoming["0"].layout.shape != made["0"].layout.shape:
        return None
    if _shows_another_node(op, inputs):
        return None
    order = dict(numbered(_slots_of_node(op, given, len(leaving))))
    slots = {}
    for position, gradient in outgoing.items():
        slot = order.get(position, "")
        if slot.endswith("T"):
            slot, gradient = slot[:-1], _transposed(gradient)
        layout = given[slot].layout if slot in given else None
        if layout is None or layout.shape != gradient.layout.shape or not layout.requires_grad:
            return None
        slots[slot] = gradient
    return incoming, {slot: slots[slot] for slot in given if slot in slots}


def _slots_of_node(op: str, given: dict[str, Tensor], count: int) -> list[str]:
    table, name = op_facts.table("peer_gradients"), op_facts.base_name(op)
    if op_facts.is_foreach(op):
        return []
    if name in table["for_matrices"] and all(len(given[s].layout.shape) == 2 for s in "01" if s in given):
        return next((list(slots) for slots in table["for_matrices"][name] if len(slots) == count), [])
    return list(table["by_slot"].get(op) or (given if name in table["in_order"] else ()))


def _shows_another_node(op: str, inputs: Slots) -> bool:
    """A change in place may move a view's history to its base, and a dropout that is off makes no node at all."""
    flag = next((str(n) for n, name in enumerate(op_facts.table("signatures").get(op, ())) if name == "inplace"), "")
    is_idle = op_facts.base_name(op) == "dropout" and not op_facts.draws_random_numbers(op, inputs, {})
    return op.endswith("_") or inputs.get(flag) is True or is_idle


def _transposed(gradient: Tensor) -> Tensor:
    layout = dataclasses.replace(gradient.layout, shape=gradient.layout.shape[::-1])
    return Tensor(layout, gradient.facts, is_transposed=True)
