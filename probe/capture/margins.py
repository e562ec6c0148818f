"""Records how close the choices of an argmax, a top-k, a sort or a comparison were.

A *decision* is one slice along the op's axis, or one element of a comparison. Only the closest few of a call are kept,
so a dump of statistics still holds no bulk data. docs/format.md defines the arrays.
"""

import functools
import json
import math
from collections.abc import Callable
from typing import Any

import torch

from probe import op_facts
from probe.capture.attachments import Attachments
from probe.capture.calls import Call
from probe.hooks.arguments import Slots, tensors_in
from probe.records import DECISIONS_KEPT
from probe.summary.tensors import PLAIN_TYPES

_MAX_COPIED = 1 << 24  # elements; the margins of a sort or a comparison need temporaries of the result's size
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

_Arrays = dict[str, torch.Tensor]


def attach_margins(attachments: Attachments, call: Call, inputs: Slots, outputs: Slots) -> None:
    """For an op with the trait `chooses` or `compares`, that has left its inputs as they were."""
    given, made = [t for _, t in tensors_in(inputs)], [t for _, t in tensors_in(outputs)]
    if not given or not made or not all(map(_is_ordinary, given + made)) or made[-1].numel() > _MAX_COPIED:
        return
    values, result = given[0], made[-1]
    if values.dtype not in _FLOATS:
        return
    arguments = {slot: json.loads(text) for slot, text in inputs if isinstance(text, str)}
    if "compares" in op_facts.traits(call.callee.op):
        if len(given) == 2:
            attachments.add(call, _of_comparison, *given)
        elif isinstance(bound := arguments.get("1"), int | float):
            attachments.add(call, lambda x: _of_comparison(x, bound), values)
    elif result.dtype is torch.int64 and (compute := _method(op_facts.base_name(call.callee.op), arguments)):
        attachments.add(call, compute, values, result)


def _is_ordinary(tensor: torch.Tensor) -> bool:
    """The indices of a DTensor, for one, do not refer to this rank's elements."""
    return (
        type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and not tensor.is_nested and tensor.numel() > 0
    )


def _method(name: str, arguments: dict[str, Any]) -> Callable[..., _Arrays] | None:
    def argument(*slots: str, default: Any) -> Any:
        return next((arguments[slot] for slot in slots if slot in arguments), default)

    if name == "multinomial":
        return _of_draw
    if name == "topk":
        dim, largest = argument("2", "dim", "axis", default=-1), argument("3", "largest", default=True)
        is_sorted = argument("4", "sorted", default=True)
    elif name in ("sort", "argsort"):
        dim, largest = argument("1", "dim", "axis", default=-1), argument("2", "descending", default=False)
        is_sorted = True
    else:
        dim, largest, is_sorted = argument("1", "dim", "axis", default=None), name.endswith("max"), True
    if dim is not None and type(dim) is not int:
        return None
    return functools.partial(_of_ranking, dim=dim, largest=bool(largest), is_sorted=bool(is_sorted))


def _of_ranking(
    values: torch.Tensor, indices: torch.Tensor, *, dim: int | None, largest: bool, is_sorted: bool
) -> _Arrays:
    """The smallest lead of a chosen element over the next one. It is negative if a better one was passed over."""
    if dim is None or not values.dim():
        values, indices, dim = values.reshape(-1), indices.reshape(-1), 0
    if indices.dim() < values.dim():
        indices = indices.unsqueeze(dim)
    values, indices = values.movedim(dim, -1), indices.movedim(dim, -1)
    count, size, sign = indices.shape[-1], values.shape[-1], 1 if largest else -1
    if size < 2:
        return {}
    # A wrong index must not make our own kernel fail.
    chosen = sign * _widened(values.gather(-1, indices.clamp(0, size - 1)))
    leads = []
    if is_sorted and count > 1:
        is_repeated = indices[..., :-1] == indices[..., 1:]
        leads.append((chosen[..., :-1] - chosen[..., 1:]).masked_fill_(is_repeated, -math.inf))
    if count < size:
        best = sign * _widened(values.topk(count + 1, largest=largest).values)
        weakest, least_right, first_left = chosen.amin(-1, keepdim=True), best[..., -2:-1], best[..., -1:]
        leads.append(weakest - torch.where(weakest < least_right, least_right, first_left))
    if not is_sorted:  # the order is the kernel's own affair, and any near tie may change it
        leads.append(torch.zeros_like(chosen[..., :1]))
    return _closest(torch.cat(leads, -1).nan_to_num(0.0).amin(-1), indices[..., 0])


def _of_comparison(left: torch.Tensor, right: torch.Tensor | float) -> _Arrays:
    return _closest((_widened(left) - right).abs_().nan_to_num_(0.0), None)


def _of_draw(_: torch.Tensor, indices: torch.Tensor) -> _Arrays:
    """A draw has no margin that its arguments show, so the first decisions are kept."""
    return {"chosen": (indices[..., 0] if indices.dim() else indices).reshape(-1)[:DECISIONS_KEPT]}


def _closest(margins: torch.Tensor, chosen: torch.Tensor | None) -> _Arrays:
    arrays = {"margins": margins.reshape(-1)} | ({} if chosen is None else {"chosen": chosen.reshape(-1)})
    if margins.numel() > DECISIONS_KEPT:
        places = arrays["margins"].topk(DECISIONS_KEPT, largest=False).indices
        arrays = {name: array.gather(0, places) for name, array in arrays.items()} | {"places": places}
    return arrays


def _widened(values: torch.Tensor) -> torch.Tensor:
    return values if values.dtype is torch.float64 else values.float()
