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
from probe.analysis.precision import FORMATS, Format
from probe.analysis.replay import facts
from probe.analysis.replay.functions import dtype_named, widened
from probe.analysis.replay.kernels import Kernel, describe
from probe.analysis.replay.outcome import NotReplayable

# In roundoffs. Vendors' exp, erf and tanh are specified to within 2 to 4 units in the last place.
KERNEL_ERROR = 4.0
# The i-th of n additions rounds a partial sum of sqrt(i / n) times the result, by 0.43 roundoffs on average: in all,
# 0.3 sqrt(n) roundoffs. Evenly spread noise of this size, on the operands and the result, comes to the same.
_CHAIN_ERROR = 0.37
# In a shorter chain, even errors that all go one way stay near that estimate.
_LONG_CHAIN = 16
# A value this large stands for infinity, and absorbs what is added to it in any precision.
_MASK_MAGNITUDE = 1e30
_EXPONENT_BITS = 0x7FF << 52


@dataclass(frozen=True)
class Precision:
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
    """One trial. The last rounding of each result is left out, since its size is known."""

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
        for position, output in enumerate(torch_internals.leaves(result) if before else ()):
            if _is_float(output) and (terms := kernel.terms_in_dtype(before, position, output)) > 1:
                long_sum = math.hypot(size, _CHAIN_ERROR * math.sqrt(terms) * self._format.roundoff)
                rough = torch_internals.leaves(self._disturbed(kernel, call, _each(torch.clone, before), long_sum))
                underflow = self._noise(output, math.sqrt(terms) * self._format.smallest / 2) * (output != 0)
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
        exact, coarse = (
            torch_internals.leaves(call(_each(change, arguments)))[position]
            for change in (torch.clone, lambda tensor: tensor.to(dtype))
        )
        lost = (coarse - exact).nan_to_num_(0.0, 0.0, 0.0)
        limit = terms * (self._format.roundoff * exact.abs() + self._format.smallest / 2).norm()
        return lost * (limit / lost.norm()).nan_to_num_(0.0).clamp_(max=1.0)

    def _disturbed(self, kernel: Kernel, call: Callable[..., Any], arguments: dict[str, Any], size: float) -> Any:
        """Disturbed operands show what cancels; a disturbed result covers what merely adds up."""
        operands = {
            name: value if name in kernel.written else _each(torch.clone, value) for name, value in arguments.items()
        }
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
            parts.add_(share.mul_(rounding_bound(parts, self._format)).masked_fill_(parts.abs() > _MASK_MAGNITUDE, 0))
            return tensor

        return _each(rounded, value)

    def _shake(self, tensor: torch.Tensor, size: float) -> None:
        tensor.mul_(self._noise(tensor, size).masked_fill_(tensor.abs() > _MASK_MAGNITUDE, 0).add_(1))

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
    """As in the gradient of a mean. A product's terms are equal only if both factors' are."""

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
