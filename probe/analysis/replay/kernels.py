"""How a correct version of each ATen kernel may round."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from probe import op_facts, torch_internals
from probe.analysis.replay import facts

# No kernel adds more terms than this one after the other: longer sums are split into blocks or trees.
_LONGEST_CHAIN = 2**16


@dataclass(frozen=True)
class Kernel:
    names: tuple[str, ...]  # of its arguments
    written: frozenset[str]
    is_random: bool
    is_exact: bool
    is_pointwise: bool
    rounds_once: bool
    summed_in_dtype: tuple[int, ...]  # which outputs
    can_accumulate: bool
    absolute_error: str | None
    contraction: str | None  # "matmuls" or "convolutions"

    def terms(self, arguments: Mapping[str, Any]) -> int:
        """About how many terms are added up for one result."""
        tensors = [leaf for leaf in torch_internals.leaves(list(arguments.values())) if isinstance(leaf, torch.Tensor)]
        if self.is_pointwise or not tensors or not (first := tensors[0]).numel() or not first.dim():
            return 1
        indices = [tensor for tensor in tensors if tensor.dtype in (torch.int32, torch.int64) and tensor.numel()]
        if self.contraction == "matmuls":
            count = tensors[-2].size(-1)
        elif self.contraction:
            weight = arguments["weight"]
            positions = first.numel() // first.size(1) if "grad_output" in arguments else 1
            count = max(positions, weight.numel() // min(weight.shape[:2]))
        elif indices and (self.summed_in_dtype or self.can_accumulate):
            count = min(int(index.unique(return_counts=True)[1].max()) for index in indices)
        elif "normalized_shape" in arguments:
            width = math.prod(arguments["normalized_shape"])
            count = first.numel() // width if self.summed_in_dtype else width
        elif (dims := arguments.get("dim")) not in (None, [], ()):
            count = math.prod(first.size(dim) for dim in ([dims] if isinstance(dims, int) else dims))
        else:
            count = first.numel()
        return max(1, min(count, _LONGEST_CHAIN))


@functools.cache
def describe(function: Any) -> Kernel:
    op, table = f"Aten.{torch_internals.qualified_name(function)[1]}", facts.section("kernels")
    arguments = torch_internals.schemas_of(function)[0].arguments
    names = tuple(argument.name for argument in arguments)
    declared = {argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write}
    pointwise = function.overloadpacket.__name__.startswith("_foreach_") and op_facts.base_name(op) != "norm"
    return Kernel(
        names=names,
        written=frozenset(declared | {"running_mean", "running_var"}),  # batch norm does not declare its own
        is_random=torch.Tag.nondeterministic_seeded in function.tags,
        is_exact=function.is_view or facts.only_moves_data(op) or facts.is_among(op, table["exact"]),
        is_pointwise=pointwise or torch.Tag.pointwise in function.tags or facts.is_among(op, table["pointwise"]),
        rounds_once=facts.is_among(op, table["rounds_once"]),
        summed_in_dtype=tuple(facts.entry(op, table["sums_in_dtype"]) or ()),
        can_accumulate=facts.is_among(op, table["accumulates"]),
        absolute_error=next((k for k, ops in table["absolute_error"].items() if facts.is_among(op, ops)), None),
        contraction=next((kind for kind in ("matmuls", "convolutions") if facts.is_among(op, table[kind])), None),
    )
