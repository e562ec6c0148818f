"""Float64 arithmetic for one op, exact or with the rounding errors that a correct kernel may make.

An op is a chain of kernels. With noise, each value that one kernel hands to the next is off by a rounding to the
op's dtype, and each kernel is off by the roundings of its own float32 arithmetic. How far the result then moves
is how far rounding can move it, whatever the op amplifies or cancels. This is Monte Carlo arithmetic.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from probe import torch_internals
from probe.analysis.replay import facts
from probe.analysis.replay.call import dtype_named, widened
from probe.analysis.replay.outcome import NotReplayable
from probe.dtypes import FORMATS, NEARLY_INFINITE, Format

# In roundoffs. Vendors' exp, erf and tanh are specified to within 2 to 4 units in the last place.
KERNEL_ERROR = 4.0
# The i-th of n additions rounds a partial sum of sqrt(i / n) times the result, by 0.43 roundoffs on average: in all,
# 0.3 sqrt(n) roundoffs. Evenly spread noise of this size, on the operands and the result, comes to the same.
_CHAIN_ERROR = 0.37
# In a shorter chain, even errors that all go one way stay near that estimate.
_LONG_CHAIN = 16
_EXPONENT_BITS = 0x7FF << 52


Arguments = Mapping[str, Any]  # by their names in the kernel's schema

# No kernel adds more terms than this one after the other: longer sums are split into blocks or trees.
_LONGEST_CHAIN = 2**16


@dataclass(frozen=True)
class Kernel:
    """How a correct version of one ATen kernel may round."""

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


@dataclass(frozen=True)
class Precision:
    """The formats in which an op computes."""

    dtype: str  # of the values between kernels
    operands: Mapping[str, str] = field(default_factory=dict)  # "matmuls" or "convolutions" to a format such as TF32

    @property
    def inner_roundoff(self) -> float:
        return min(FORMATS[self.dtype].roundoff, FORMATS["float32"].roundoff)


def rounding_bound(values: torch.Tensor, format: Format) -> torch.Tensor:
    """Half the gap between the numbers of a format around each float64 value: the most that one rounding adds."""
    binade = (values.view(torch.int64) & _EXPONENT_BITS).view(torch.float64).nan_to_num_(posinf=0.0)
    return binade.mul_(format.roundoff).add_(values.abs().nan_to_num_().clamp_(max=format.smallest / 2))


class Float64(torch_internals.TorchDispatchMode):
    """Keeps every kernel in float64, and refuses those that would draw random numbers."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.rounds = False  # whether any kernel did more than move elements

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kernel = describe(func)
        arguments = dict(zip(kernel.names, args, strict=False)) | (kwargs or {})
        if kernel.is_random and ("dropout_p" not in kernel.names or arguments.get("dropout_p")):
            raise NotReplayable(facts.RANDOM)
        if isinstance(arguments.get("dtype"), torch.dtype):
            arguments["dtype"] = widened(arguments["dtype"])
        is_exact = kernel.is_exact and not arguments.get("accumulate")
        self.rounds |= not is_exact
        return self._compute(kernel, functools.partial(_call, func, len(args)), arguments, is_exact)

    def _compute(self, kernel: Kernel, call: Callable[..., Any], arguments: dict[str, Any], is_exact: bool) -> Any:
        return call(arguments)


class Noisy(Float64):
    """One trial with rounding noise. The last rounding of a result is left out, since its size is known."""

    def __init__(self, precision: Precision, seed: int) -> None:
        super().__init__()
        self._precision, self._format = precision, FORMATS[precision.dtype]
        self._generator = np.random.default_rng(seed)  # `seed_all` can make any draw of torch's reseed the program
        self._salt = int(self._generator.integers(2**62)) * 2 + 1
        self._computed: dict[int, Any] = {}  # storages by address; held, so that no address is used twice

    def _compute(self, kernel: Kernel, call: Callable[..., Any], arguments: dict[str, Any], is_exact: bool) -> Any:
        if is_exact:
            result = call(arguments)
            if any(map(self._is_computed, _floats(list(arguments.values())))):
                self._mark(result)
            return result
        arguments = {name: self._handed_over(value, name in kernel.written) for name, value in arguments.items()}
        before = _each(torch.clone, arguments) if kernel.sums_in_dtype else {}
        size = self._error_size(kernel, arguments)
        result = self._disturbed(kernel, call, arguments, size)
        for position, output in enumerate(torch_internals.leaves(result)):
            if before and _is_float(output) and (terms := kernel.terms_in_dtype(before, position, output)) > 1:
                long_sum = math.hypot(size, _CHAIN_ERROR * math.sqrt(terms) * self._format.roundoff)
                rough = torch_internals.leaves(self._disturbed(kernel, call, _each(torch.clone, before), long_sum))
                underflow = self._noise(output, math.sqrt(terms) * self._format.smallest / 2)
                underflow = underflow.where(output != 0, 0.0)
                output.copy_(rough[position] + underflow + self._absorbed(call, before, position, terms))
        self._mark([result, [arguments.get(name) for name in kernel.written]])
        return result

    def _error_size(self, kernel: Kernel, arguments: dict[str, Any]) -> float:
        """The largest relative disturbance of a kernel's operands and results."""
        # A chain of n additions is off by less than sqrt(n) roundings, unless its terms are equal and round alike.
        terms = kernel.terms(arguments)
        chain = terms / 4 if terms > _LONG_CHAIN and _has_equal_terms(kernel, arguments) else math.sqrt(terms)
        inner = max(KERNEL_ERROR, chain) * self._precision.inner_roundoff
        if (operands := self._precision.operands.get(kernel.contraction or "")) is not None:
            return math.hypot(inner, 2 * FORMATS[operands].roundoff)  # it may truncate rather than round
        rounds_once = kernel.rounds_once and not arguments.get("rounding_mode")
        return inner if rounds_once else math.hypot(inner, self._format.roundoff)

    def _absorbed(self, call: Callable[..., Any], arguments: dict[str, Any], position: int, terms: int) -> Any:
        """A long sum loses its small terms outright, which is no random error. Only a real sum shows how much.

        That kernel is not trusted: it excuses no more than one rounding for each term, the most any sum can lose.
        """
        if terms < _LONG_CHAIN:
            return 0.0
        dtype = dtype_named(self._precision.dtype)
        exact = torch_internals.leaves(call(_each(torch.clone, arguments)))[position]
        coarse = torch_internals.leaves(call(_each(lambda tensor: tensor.to(dtype), arguments)))[position]
        lost = (coarse - exact).nan_to_num_(0.0, 0.0, 0.0)
        limit = terms * (self._format.roundoff * exact.abs() + self._format.smallest / 2).norm()
        return lost * (limit / lost.norm()).nan_to_num_(0.0).clamp_(max=1.0)

    def _disturbed(self, kernel: Kernel, call: Callable[..., Any], arguments: dict[str, Any], size: float) -> Any:
        """Disturbed operands show what cancels; a disturbed result covers what merely adds up."""
        operands = {name: x if name in kernel.written else _each(torch.clone, x) for name, x in arguments.items()}
        for tensor in _floats(operands):
            self._shake(tensor, size)
        result = call(operands)
        changed = _floats([result, [operands.get(name) for name in kernel.written]])
        for tensor in {id(tensor): tensor for tensor in changed}.values():
            self._shake(tensor, size)
        if kernel.absolute_error and changed:
            scale = 1.0 if kernel.absolute_error == "one" else _floats(operands)[0].abs()
            changed[0].add_(self._noise(changed[0], size).mul_(scale))
        return result

    def _handed_over(self, value: Any, in_place: bool) -> Any:
        def rounded(tensor: torch.Tensor) -> torch.Tensor:
            if not self._is_computed(tensor):
                return tensor
            tensor = tensor if in_place else tensor.clone()
            parts = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            # As with real rounding, equal values get equal errors, which add up instead of averaging out.
            bits = parts.view(torch.int64)
            share = (bits ^ (bits >> 32)).mul_(self._salt).double().mul_(2.0**-63)
            parts.add_(share.mul_(rounding_bound(parts, self._format)).masked_fill_(parts.abs() > NEARLY_INFINITE, 0))
            return tensor

        return _each(rounded, value)

    def _shake(self, tensor: torch.Tensor, size: float) -> None:
        tensor.mul_(self._noise(tensor, size).masked_fill_(tensor.abs() > NEARLY_INFINITE, 0).add_(1))

    def _noise(self, like: torch.Tensor, size: float) -> torch.Tensor:
        return torch.from_numpy(self._generator.uniform(-size, size, like.numel())).view(like.shape)

    def _is_computed(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._computed

    def _mark(self, values: Any) -> None:
        for tensor in _floats(values):
            self._computed[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()


def _call(function: Any, positional: int, arguments: Mapping[str, Any]) -> Any:
    items = list(arguments.items())
    args, kwargs = [value for _, value in items[:positional]], dict(items[positional:])
    result = function(*args, **kwargs)
    if not isinstance(result, torch.Tensor) or result.dtype == widened(result.dtype) or function.is_view:
        return result
    # A factory, or arithmetic on integers, chose the default dtype.
    if "dtype" in describe(function).names[positional:]:
        return function(*args, **kwargs | {"dtype": widened(result.dtype)})
    return result.to(widened(result.dtype))


def _has_equal_terms(kernel: Kernel, arguments: Mapping[str, Any]) -> bool:
    """Whether a sum's terms are all equal, as in the gradient of a mean. In a product, both factors' must be."""

    def is_uniform(tensor: torch.Tensor) -> bool:
        magnitudes = tensor.abs()
        return bool(tensor.numel() and ((magnitudes == magnitudes.max()) | (magnitudes == 0)).all())

    tensors = _floats(list(arguments.values()))
    return all(map(is_uniform, tensors[-2:] if kernel.contraction == "matmuls" else tensors[:1]))


def _is_float(value: Any) -> bool:
    is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return is_dense and value.dtype in (torch.float64, torch.complex128)


def _floats(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in torch_internals.leaves(values) if _is_float(leaf)]


def _each(change: Callable[[torch.Tensor], torch.Tensor], values: Any) -> Any:
    return torch_internals.map_leaves(lambda leaf: change(leaf) if _is_float(leaf) else leaf, values)
