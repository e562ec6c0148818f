"""How a correct version of each ATen kernel may round."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from probe import torch_internals
from probe.analysis.replay import facts

Arguments = Mapping[str, Any]  # by their names in the kernel's schema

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
    sums_in_dtype: tuple[str | None, ...]  # by output
    absolute_error: str | None
    contraction: str | None  # "matmuls" or "convolutions"

    def terms(self, arguments: Arguments) -> int:
        """About how many terms are added up for one result."""
        tensors = _tensors(arguments)
        if self.is_pointwise or not tensors or not (first := tensors[0]).numel() or not first.dim():
            return 1
        if self.contraction == "matmuls":
            count = tensors[-2].size(-1)
        elif self.contraction:
            weight = arguments["weight"]
            positions = first.numel() // first.size(1) if "grad_output" in arguments else 1
            count = max(positions, weight.numel() // min(weight.shape[:2]))
        elif "normalized_shape" in arguments:
            count = max(math.prod(arguments["normalized_shape"]), _rows(arguments, first))
        elif (dims := arguments.get("dim")) not in (None, [], ()):
            count = math.prod(first.size(dim) for dim in ([dims] if isinstance(dims, int) else dims))
        else:
            count = first.numel()
        return min(count, _LONGEST_CHAIN)

    def terms_in_dtype(self, arguments: Arguments, position: int, output: torch.Tensor) -> int:
        """How many terms of one output are added up in the op's own dtype."""
        kind = self.sums_in_dtype[position] if position < len(self.sums_in_dtype) else None
        return min(_COUNTERS[kind](arguments, output), _LONGEST_CHAIN) if kind and output.numel() else 1


@functools.cache
def describe(function: Any) -> Kernel:
    name = torch_internals.qualified_name(function)[1]
    op, table = f"Aten.{name}", facts.section("kernels")
    arguments = torch_internals.schemas_of(function)[0].arguments
    declared = {argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write}
    is_pointwise = torch.Tag.pointwise in function.tags or facts.is_among(op, table["pointwise"])
    return Kernel(
        names=tuple(argument.name for argument in arguments),
        written=frozenset(declared | {"running_mean", "running_var"}),  # batch norm does not declare its own
        is_random=torch.Tag.nondeterministic_seeded in function.tags,
        is_exact=function.is_view or facts.only_moves_data(op) or facts.is_among(op, table["exact"]),
        is_pointwise=is_pointwise or (name.startswith("_foreach_") and name != "_foreach_norm"),
        rounds_once=facts.is_among(op, table["rounds_once"]),
        sums_in_dtype=tuple(facts.entry(op, table["sums_in_dtype"]) or ()),
        absolute_error=next((kind for kind, ops in table["absolute_error"].items() if facts.is_among(op, ops)), None),
        contraction=next((kind for kind in ("matmuls", "convolutions") if facts.is_among(op, table[kind])), None),
    )


def _tensors(arguments: Arguments) -> list[torch.Tensor]:
    return [leaf for leaf in torch_internals.leaves(list(arguments.values())) if isinstance(leaf, torch.Tensor)]


def _rows(arguments: Arguments, _: torch.Tensor) -> int:
    return int(arguments["input"].numel() // math.prod(arguments["normalized_shape"]))


def _taps(arguments: Arguments, _: torch.Tensor) -> int:
    return int(math.prod(arguments["weight"].shape[2:] if "weight" in arguments else arguments["kernel_size"]))


def _repeats(arguments: Arguments, _: torch.Tensor) -> int:
    """How often the commonest index occurs, among those that can point to the same element."""
    indices = [index for index in _tensors(arguments) if index.dtype in (torch.int32, torch.int64) and index.numel()]
    if not indices:
        return 1
    if "kernel_size" in arguments:
        return _taps(arguments, indices[0])
    count = min(int(index.unique(return_counts=True)[1].max()) for index in indices)
    return min(count, indices[0].size(int(arguments["dim"]))) if "dim" in arguments and indices[0].dim() > 1 else count


_COUNTERS: dict[str, Callable[[Arguments, torch.Tensor], int]] = {
    "batch": lambda arguments, _: len(arguments["input"]),
    "repeats": _repeats,
    "rows": _rows,
    "shrinkage": lambda arguments, output: 4 * _tensors(arguments)[0].numel() // output.numel(),  # windows overlap
    "taps": _taps,
    "transposed_taps": lambda arguments, output: _taps(arguments, output) if arguments["transposed"] else 1,
}
