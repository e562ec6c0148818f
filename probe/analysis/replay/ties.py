"""An op that picks elements may pick any of several equal ones. This restates its results so that ties do not show."""

from collections.abc import Mapping
from typing import Any

import torch

from probe.analysis.replay import facts
from probe.analysis.replay.invocation import Invocation, Tensors


def without_ties(op: str, call: Invocation, found: Tensors, exact: Tensors) -> Tensors | None:
    """`found`, with every choice among equals changed to the one in `exact`. None if the op makes no such choice."""
    rule, source = facts.entry(op, facts.section("selections")), call.values.get("0")
    if rule is None or call.values.get("stable") is True or not isinstance(source, torch.Tensor) or not source.dim():
        return None
    if any(found[slot].shape != exact[slot].shape for slot in found):
        return None
    if call.gradients is not None:
        return found | {"0": _regrouped(source, found["0"], exact["0"])} if "0" in found else None
    source, dim = _candidates(rule, call.values, source)
    if call.values.get(rule.get("sorted_slot", ""), True) is False:
        found = _in_order_of(exact, found, dim)
    return found | {
        slot: exact[slot]
        for slot, indices in found.items()
        if indices.dtype is torch.int64
        and (slot != "0" or len(found) == 1)
        and _pick_equals(rule, source, dim, indices, exact[slot])
    }


def _candidates(rule: Mapping[str, Any], values: Mapping[str, Any], source: torch.Tensor) -> tuple[torch.Tensor, int]:
    """The tensor that the indices point into, and along which axis."""
    if "pooled" in rule:
        return source.flatten(-rule["pooled"]), -1
    dim = values.get("dim", values.get(rule["slot"], rule["default"]))
    return (source, dim) if isinstance(dim, int) else (source.flatten(), 0)


def _pick_equals(
    rule: Mapping[str, Any], source: torch.Tensor, dim: int, found: torch.Tensor, exact: torch.Tensor
) -> bool:
    shape = list(source.shape)
    shape[dim] = -1
    if not found.numel() or found.min() < 0 or found.max() >= source.size(dim):
        return False
    found, exact = found.reshape(shape), exact.reshape(shape)
    if rule.get("distinct") and (found.sort(dim).values.diff(dim=dim) == 0).any():
        return False
    picked, expected = source.gather(dim, found), source.gather(dim, exact)
    return bool(((picked == expected) | (picked.isnan() & expected.isnan())).all())


def _in_order_of(exact: Tensors, found: Tensors, dim: int) -> Tensors:
    """For a top-k that was not asked to sort."""
    rank = exact["0"].argsort(dim=dim, stable=True).argsort(dim)
    order = found["0"].argsort(dim=dim, stable=True).gather(dim, rank)
    return {slot: tensor.gather(dim, order) for slot, tensor in found.items()}


def _regrouped(source: torch.Tensor, found: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """Wherever a gradient went among equal elements, their total is the same. What remains is the totals' error."""
    distinct, group, counts = source.flatten().unique(return_inverse=True, return_counts=True)

    def totals(values: torch.Tensor) -> torch.Tensor:
        return torch.zeros(len(distinct), dtype=torch.float64).index_add_(0, group, values.flatten().double())

    # Shared out so that its norm is kept, over the elements that have a gradient and so an allowance for rounding.
    energy = totals(exact.square())
    share = (exact.flatten().abs() / energy[group].sqrt()).where(energy[group] > 0, counts[group].double().rsqrt())
    return (exact + (totals(found.double() - exact)[group] * share).view_as(exact)).to(found.dtype)
