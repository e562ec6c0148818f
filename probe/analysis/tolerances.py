"""How much error a correct op may show, from its dtypes and from the errors of its inputs.

Each rule returns the expected norm of the difference in one output. It treats rounding inside the op as one more
small error in each operand, so a single formula covers both, and cancellation is allowed for: an error that is
small against the operands may be large against the result. support_ops/error_rules.yaml assigns ops to rules.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from probe import op_facts
from probe.dtypes import is_narrow, roundoff

# An output is suspect beyond this many times its expected error. Two sketch estimates, each within 25%, can
# overstate a ratio by 1.7; the rest is for errors that are not as independent of the data as the rules assume.
MARGIN = 4.0
# Downstream of a fault, errors are concentrated and aligned with the data, which any op may amplify further.
MARGIN_AFTER_FAULT = 40.0
# An error that only scales a tensor shows in its norm, which is exact and which noise barely moves.
SCALING_MARGIN = 2.0
# Against a baseline run the noise is measured, so only the two sketch estimates need room.
BASELINE_MARGIN = 2.0
# What a stretch of ops that could not be compared one by one may amplify by, as an attention block does.
UNSEEN_GAIN = 4.0
# A relative distance that no amount of rounding explains. Independent tensors are 1.4 apart.
UNRELATED = 0.3
# One that float32 rounding reaches only through chaos.
PARTED = 0.05
# A tensor with fewer elements than this may be near zero by chance, so that its relative error says little.
FEW_ELEMENTS = 16

_FLOAT32 = roundoff("float32")
_SCALE_SLOTS = ("scale", "scale_value", "softmax_scale", "8")  # of the scores, in the various attention ops


def rounding_noise(unit_roundoff: float) -> float:
    """The typical relative error that computing in a dtype adds.

    Rounding to nearest gives 0.42 units in the mean square, and narrow dtypes are computed in float32 and rounded
    once. In float32 and float64 themselves, library functions are off by one or two units.
    """
    return unit_roundoff * (0.5 if is_narrow(unit_roundoff) else 2.0)


@dataclass(frozen=True, slots=True)
class Operand:
    """A floating-point tensor that both runs have: its statistics, and how far the two are apart."""

    shape: tuple[int, ...]
    size: int
    norm: float
    high: float
    low: float
    mean: float
    difference: float  # the norm of the measured difference
    noise: float  # the norm of its rounding inside the op
    underflow: float  # the part of that which does not shrink with its values
    is_rounded: bool = False  # both runs hold it in the narrow dtype of the op already
    masked: int = 0  # elements that its norm and its difference leave out

    @property
    def error(self) -> float:
        return math.hypot(self.difference, self.noise)

    @property
    def relative(self) -> float:
        return self.error / self.norm if self.norm else 0.0

    @property
    def rms(self) -> float:
        return self.norm / math.sqrt(self.size)

    @property
    def rms_error(self) -> float:
        return self.error / math.sqrt(self.size)

    @property
    def peak(self) -> float:
        return min(max(self.high, -self.low), self.norm)  # the norm leaves masks out

    @property
    def unevenness(self) -> float:
        """A factor for tensors whose norm is dominated by a few elements, and so says less about the rest. Else 1."""
        return math.sqrt(max(1.0, self.peak / (4 * self.rms))) if self.norm else 1.0

    @property
    def spread(self) -> float:
        return math.sqrt(max(self.rms**2 - self.mean**2, 1e-12 * self.rms**2))

    @property
    def closeness_to_zero(self) -> float:
        """How many times smaller than typical its smallest magnitude may be."""
        nearest = max(self.low, -self.high)
        return self.rms / nearest if nearest > 0 else math.inf


@dataclass(frozen=True, slots=True)
class Case:
    """One output of one record, with all that a rule needs to know about the call."""

    slot: str
    output: Operand
    operands: Mapping[str, Operand]  # the forward inputs
    arguments: Mapping[str, Any]
    results: Mapping[str, Operand]  # the forward outputs, for a backward record
    gradient: Operand | None  # the incoming gradient; None for a forward record
    depth: int = 1  # how many ops it may stand for
    has_kinks: bool = True  # unless all of those are known to be smooth

    @property
    def first(self) -> Operand:
        return next(iter(self.operands.values()), self.output)

    @property
    def sources(self) -> list[Operand]:
        """All the tensors whose errors may reach the output."""
        return [*self.operands.values(), self.gradient] if self.gradient else list(self.operands.values())

    @property
    def result(self) -> Operand:
        return next(iter(self.results.values()), self.gradient or self.output)

    def like(self, rms: float) -> float:
        """The norm of the output, or of one with elements of this size if that is larger."""
        return max(self.output.norm, rms * math.sqrt(self.output.size))


@dataclass(frozen=True)
class Rule:
    """The tolerance of one kind of op, and the traits that the rest of `compare` asks about."""

    error: Callable[[Case], float]
    kernels: str | None = None  # "matmuls" or "convolutions", whose float32 operands a device may round, as TF32 does
    addend_slot: str | None = None  # of a matrix product's bias
    is_mild: bool = False  # it hardly amplifies an error
    has_kink: bool = False  # its gradient jumps where two values tie
    jumps: bool = False  # its value jumps, so a near tie can flip it
    is_ill_conditioned: bool = False  # no summary bounds how much it amplifies
    is_unknown: bool = False  # it may do any of these


def expected_error(op: str, case: Case) -> float:
    return math.hypot(rule_for(op).error(case), case.output.noise)


@cache
def rule_name(op: str) -> str:
    if op.startswith("Optimizer."):
        return "optimizer"
    name = op_facts.base_name(op)
    default = "linear" if op_facts.traits(op) & {"view", "cast", "collective"} else "unknown"
    return next((rule for rule, names in op_facts.table("error_rules").items() if name in names), default)


def rule_for(op: str) -> Rule:
    return RULES[rule_name(op)]


def _together(errors: Iterable[float]) -> float:
    return math.hypot(*errors)


def _passed_on(x: Operand, output: Operand, copies: float) -> float:
    """The error when each element is copied or summed this many times, or is scaled by a plain number."""
    return max(x.error * math.sqrt(max(copies, 1.0)), x.relative * output.norm)


def _linear(case: Case) -> float:
    """Views, copies and additions pass on the absolute errors of their inputs."""
    out = case.output
    if case.gradient:
        return _passed_on(case.gradient, out, case.gradient.size / out.size)
    return _together(_passed_on(x, out, out.size / x.size) for x in case.operands.values())


def _gather(case: Case) -> float:
    """Indexing copies elements, and its backward adds them up. At worst every index names the same row."""
    out, gradient = case.output, case.gradient
    if gradient is None:
        copies = (max(out.size / x.size, x.size / out.size, 4.0) for x in case.operands.values())
        return _together(_passed_on(x, out, n) for x, n in zip(case.operands.values(), copies, strict=True))
    passed_on = _passed_on(gradient, out, gradient.size / min(out.shape[-1:] or (1,)))
    return passed_on + _running_sum(gradient, 2 * gradient.size / out.size) * out.norm


def _running_sum(x: Operand, terms: float) -> float:
    """The relative error of a sum kept in its terms' own dtype, as some backward kernels of torch keep it.
    In a narrow dtype such a sum stops growing once it dwarfs its terms."""
    unit = x.noise / (x.norm or 1.0)
    return min(1.0, unit * (terms / 2 if unit > 4 * _FLOAT32 else math.sqrt(terms) / 8))


def _sum(case: Case, *, averaged: bool) -> float:
    """Sums and means. The errors of the terms are taken to share a sign, so that they add up in full."""
    if case.gradient:
        return case.gradient.relative * case.output.norm
    x, out = case.first, case.output
    terms = max(x.size / out.size, 1.0) if averaged or x.size != out.size else max(x.shape, default=1)
    is_float64 = x.noise <= 1e-10 * x.norm  # all other dtypes are summed in float32
    accumulation = 0.0 if is_float64 else _FLOAT32 * math.sqrt(terms) * out.norm / 4
    return max(x.error * math.sqrt(terms) / (terms if averaged else 1), x.relative * out.norm) + accumulation


def _product(case: Case, *, terms: Callable[[list[Operand], Operand], float], added_first: bool = False) -> float:
    """A sum of K products of independent factors is sqrt(K) times their size, and so is its error."""
    named = list(case.operands.items())
    addends: dict[str, Operand] = {}
    if added_first:
        addends = dict(named[:1])
    elif terms is not _any_contraction:  # there, every operand is a factor
        addends = dict(named[2:])
    factors = {slot: x for slot, x in named if slot not in addends}
    if not factors:
        return _linear(case)
    out, count = case.output, terms(list(factors.values()), case.result if case.gradient else case.output)
    if case.gradient and case.slot in addends:
        return _linear(case)
    if case.gradient:
        count = max(1.0, count * case.gradient.size / out.size)
        others = [x for slot, x in factors.items() if slot != case.slot or len(factors) == 1]
        involved, addends = [case.gradient, *others], {}
    else:
        involved = list(factors.values())
    has_plain_factor = len(factors) == 1
    typical = 0.0 if has_plain_factor else math.prod(x.rms for x in involved) * math.sqrt(count * out.size)
    accumulation = min(_FLOAT32, max(x.noise / (x.norm or 1.0) for x in involved)) * math.sqrt(count) / 2
    relative = _together([*(x.relative for x in involved), accumulation]) * max(x.unevenness for x in involved)
    if out.norm < typical / 8:  # the terms cancel by design, and their errors need not
        relative *= math.sqrt(count)
    elif out.size < FEW_ELEMENTS:  # trained weights lie along their input's errors, and so few results may not show it
        relative += math.sqrt(count) * _together(x.difference / x.norm for x in involved if x.norm) / 4
    added = (x.error * math.sqrt(max(out.size / x.size, 1.0)) for x in addends.values())
    return _together([relative * max(out.norm, typical), out.underflow * math.sqrt(count), *added])


def _one_term(factors: list[Operand], result: Operand) -> float:
    return 1.0


def _inner_size(factors: list[Operand], result: Operand) -> float:
    return max(factors[0].shape[-1:], default=1)


def _kernel_size(factors: list[Operand], result: Operand) -> float:
    return factors[-1].size / max(min(factors[-1].shape[:1], default=1), 1)


def _any_contraction(factors: list[Operand], result: Operand) -> float:
    return max(1.0, math.sqrt(math.prod(x.size for x in factors) / result.size))


def _smooth(case: Case) -> float:
    """Functions whose slope and curvature are at most about 1 keep the absolute error."""
    x = case.first
    if case.gradient:
        return case.gradient.error + case.gradient.norm * x.rms_error * case.gradient.unevenness
    # Large arguments are reduced exactly, so rounding inside the op does not grow with them.
    return math.hypot(x.difference, x.noise / max(x.rms, 1.0))


def _kinked(case: Case, *, kinks: Callable[[Case], float]) -> float:
    """Piecewise linear functions. `kinks` says how densely the kinks lie among the values."""
    return _linear(case) + (_crossings(case, case.gradient, kinks(case)) if case.gradient else 0.0)


def _crossings(case: Case, gradient: Operand, kinks: float = 1.0) -> float:
    """A share of the elements about as large as the inputs' error crosses a kink, and its gradient jumps."""
    errors = [0.0]
    for x in case.operands.values():
        if x.difference and x.norm:
            share = min(1.0, kinks * x.difference / math.sqrt(x.size) / x.spread)
            a_single_one = gradient.peak / 2 if share * x.size > 1e-6 else 0.0
            errors.append(math.hypot(x.unevenness * gradient.norm * math.sqrt(share), a_single_one))
    return max(errors)


def _exponent_error(x: Operand) -> float:
    """The typical absolute error of an exponent. Rounding counts up to a size of 30, as masks are larger than that."""
    error = math.hypot(x.difference, x.noise * min(1.0, 30 / (x.rms or 1.0)))
    return error * max(x.unevenness / math.sqrt(x.size), 1 / math.sqrt(max(x.size - x.masked, 1)))


def _exponential(case: Case) -> float:
    """An absolute error in the argument is a relative one in the result."""
    x, out = case.first, case.output
    shift = _exponent_error(x)
    return 2 * shift * out.norm * out.unevenness + (case.gradient.error * case.result.peak if case.gradient else 0.0)


def _power(case: Case) -> float:
    """A power of 1 or more multiplies the relative error by its exponent. A smaller one is singular at zero."""
    exponent = case.arguments.get("1")
    if not isinstance(exponent, int | float) or exponent < 1:
        return _singular(case)
    x, gradient = case.first, case.gradient
    if gradient is None:
        return exponent * x.relative * x.unevenness * case.output.norm
    size = case.like(exponent * gradient.rms * x.rms ** min(exponent - 1, 8))
    return (gradient.relative + exponent * x.relative) * max(x.unevenness, gradient.unevenness) * size


def _singular(case: Case, *, harmless: int = 0) -> float:
    """An element near zero turns a small absolute error into a large relative one. The first `harmless` operands
    are numerators and addends."""
    operands, out = list(case.operands.values()), case.output
    worst = max((x.closeness_to_zero for x in operands[harmless:]), default=1.0)
    measured = sum(x.difference / x.norm for x in case.sources if x.norm)
    relative = (worst * measured if measured else 0.0) + sum(x.noise / x.norm for x in case.sources if x.norm)
    if case.gradient:
        terms = max(case.gradient.size / out.size, 1.0)
        divided = case.gradient.rms * case.result.rms / (case.operands.get(case.slot, out).rms or 1.0)
        return 2 * relative * math.sqrt(terms) * (case.like(divided * math.sqrt(terms)) if terms > 1 else out.norm)
    may_be_logarithm = not harmless and out.low <= 0  # whose absolute error is its argument's relative one
    return relative * case.like(1.0 if may_be_logarithm else 0.0)


def _root(case: Case, *, is_logarithm: bool) -> float:
    """These stay mild near zero: only the share of elements that is within the error of it moves far."""
    x, out = case.first, case.output
    if case.gradient or not x.norm:
        return _singular(case)
    reach = math.sqrt(x.relative) * x.unevenness
    return min(_singular(case), 2 * reach * math.sqrt(out.size) + 4 if is_logarithm else reach * out.norm)


def _ill_conditioned(case: Case) -> float:
    """Solvers and the like may amplify without bound, so they are judged only on inputs that agree bit for bit."""
    differs = any(x.difference for x in case.sources)
    return math.inf if differs else 16 * _unknown(case)


def _softmax(case: Case) -> float:
    """An absolute error in the logits is a relative one in the probabilities, and an absolute one in their log."""
    x, out, gradient = case.first, case.output, case.gradient
    shift = _exponent_error(x)
    if gradient is None:
        is_logarithm = out.low < 0 or out.high > 1
        return shift * (2 * math.sqrt(out.size) if is_logarithm else out.norm) + 2 * out.noise
    y = case.result
    is_logarithm = y.low < 0 or y.high > 1
    size = max(out.norm, gradient.norm * (1.0 if is_logarithm else y.rms))
    saved_rounding = y.noise / math.sqrt(y.size) if is_logarithm else y.relative
    return _together([gradient.relative * gradient.unevenness, shift, saved_rounding]) * size


def _normalisation(case: Case, *, per_channel: bool) -> float:
    """Dividing by the spread amplifies an error by size over spread. Backward subtracts two projections."""
    x, out, gradient = case.first, case.output, case.gradient
    others = list(case.operands.values())[1:]
    width = max((y.size for y in others), default=max(x.shape[1:2] if per_channel else x.shape[-1:], default=1))
    rows = max(x.size / width, 1.0)
    sample = rows if per_channel else width  # how many values one mean and spread are taken from
    if sample < 8 and x.difference:
        return math.inf  # so few may be arbitrarily close by chance
    relative = x.relative * x.unevenness * (x.rms / x.spread if x.norm else 1.0) * (1 + 64 / sample**2)
    relative += min(_FLOAT32, x.noise / (x.norm or 1.0)) * math.sqrt(x.size) / 64
    if gradient is None and out.shape != x.shape:  # running statistics
        return relative * case.like(max(x.rms, x.rms**2) / 4) + _together(y.error for y in others)
    if gradient is None:
        scales = (min(y.relative * out.norm, 4 * y.rms_error * math.sqrt(out.size)) for y in others)
        return _together([1.5 * relative * out.norm, *scales])
    relative = _together([2 * relative, gradient.relative * gradient.unevenness, *(y.relative for y in others[:1])])
    if out.shape == x.shape:
        return relative * case.like(gradient.rms * case.result.rms / (x.spread or 1.0))
    cancels, running_sum = out.norm < gradient.norm / 8, 0.0 if per_channel else _running_sum(gradient, rows)
    relative *= case.result.unevenness
    return (relative * (math.sqrt(rows) if cancels else 1.0) + running_sum) * max(out.norm, gradient.norm)


def _attention(case: Case) -> float:
    """The absolute error of the scores becomes a relative one in the weights, and adds to that of the values."""
    if len(case.operands) < 3:
        return _unknown(case)
    (q, k, v), bias = list(case.operands.values())[:3], list(case.operands.values())[3:]
    width = max(q.shape[-1:], default=1)
    given = [value for slot, value in case.arguments.items() if slot in _SCALE_SLOTS and value]
    factor = float(given[0]) if given and isinstance(given[0], int | float) else 1 / math.sqrt(width)
    scale, gradient = math.sqrt(width) * factor, case.gradient
    # A fused kernel keeps its scores in float32, so operands that it need not round add nothing to them.
    errors = (x.difference / x.norm if x.is_rounded and x.norm and gradient is None else x.relative for x in (q, k))
    shift = _together(errors) * q.rms * k.rms * scale * q.unevenness
    shift += sum(x.difference / math.sqrt(x.size) for x in bias)
    relative = _together([shift, v.relative * v.unevenness, 2 * case.output.noise / (case.output.norm or 1.0)])
    if gradient is None:
        return relative * case.like(v.rms / 2)
    other = {"0": k.rms, "1": q.rms}.get(case.slot, 1.0)
    size = gradient.rms / 2 if case.slot == "2" else gradient.rms * v.rms * other * scale / 2
    return _together([relative, gradient.relative * gradient.unevenness]) * case.like(size)


def _loss(case: Case) -> float:
    """A loss subtracts its target, so it is as uncertain as the prediction, however small it has become."""
    shift = _together(x.rms_error * x.unevenness for x in case.operands.values())
    relative = _together(x.relative for x in case.operands.values())
    out = case.output
    if case.gradient is None:
        return 2 * shift * math.sqrt(out.size * max(1.0, out.rms)) + 2 * relative * out.norm
    smallness = 1 / min(max(case.result.rms, 1e-12), 1.0)
    rounding = out.noise / (out.norm or 1.0) * max(smallness, math.log(out.size))
    return _together([case.gradient.relative, 2 * shift * math.sqrt(smallness), relative, rounding]) * out.norm


def _optimizer(case: Case) -> float:
    """Adam divides a gradient by its own size, so an element that is all noise moves by a full step either way."""
    kind, _, name = case.slot.partition(".")
    own = [x for slot, x in case.operands.items() if slot.partition(".")[2] == name]
    before, out = case.operands.get(case.slot), case.output
    if kind != "param" or before is None:
        return 2 * _together(
            max(x.relative * x.unevenness * out.norm, x.error if x is before else 0.0) for x in own
        ) + _unknown_state(case, name)
    rate = max((v for slot, v in case.arguments.items() if slot.endswith(".lr") and isinstance(v, float)), default=1e-2)
    drift = max((x.difference / x.norm for x in own if x is not before and x.norm), default=0.0)
    full_step = rate * max(math.sqrt(out.size), *(x.norm for x in own if x is not before), 1.0)
    rounding = full_step * out.noise / (out.norm or 1.0) * 4
    return before.error + rounding + (full_step * min(1.0, 2 * math.sqrt(drift)) + rate if drift else 0.0)


def _unknown_state(case: Case, name: str) -> float:
    gradient = case.operands.get(f"grad.{name}")
    return gradient.error if gradient else 0.0


def _unknown(case: Case) -> float:
    """Any mix of the above, as a custom op, a compiled region or a module without recorded ops may be."""
    relative = max((x.relative * x.unevenness for x in case.sources), default=0.0)
    relative = max(relative, case.output.noise / (case.output.norm or 1.0))
    reference = case.gradient or case.first
    size = min(case.like(reference.rms), 64 * case.output.norm or math.inf)
    error = UNSEEN_GAIN * math.sqrt(case.depth) * relative * size
    return error + (_crossings(case, case.output) if case.gradient and case.has_kinks else 0.0)


RULES = {
    "linear": Rule(_linear, is_mild=True),
    "gather": Rule(_gather),
    "sum": Rule(partial(_sum, averaged=False)),
    "mean": Rule(partial(_sum, averaged=True)),
    "elementwise_product": Rule(partial(_product, terms=_one_term)),
    "elementwise_product_added": Rule(partial(_product, terms=_one_term, added_first=True)),
    "matrix_product": Rule(partial(_product, terms=_inner_size), "matmuls", addend_slot="2"),
    "matrix_product_added": Rule(partial(_product, terms=_inner_size, added_first=True), "matmuls", addend_slot="0"),
    "convolution": Rule(partial(_product, terms=_kernel_size), "convolutions"),
    "contraction": Rule(partial(_product, terms=_any_contraction), "matmuls"),
    "smooth": Rule(_smooth, is_mild=True),
    # The share of elements that changes sign is the relative error over pi.
    "rectifier": Rule(partial(_kinked, kinks=lambda _: 0.25), is_mild=True, has_kink=True),
    "kinked": Rule(partial(_kinked, kinks=lambda _: 1.0), is_mild=True, has_kink=True),
    "ranking": Rule(partial(_kinked, kinks=lambda case: max(case.first.shape, default=1) / 4 + 1), has_kink=True),
    "stepped": Rule(_linear, jumps=True),  # compare/op_outputs.py tells a jump on a near tie from a fault
    "exponential": Rule(_exponential),
    "power": Rule(_power),
    "quotient": Rule(partial(_singular, harmless=1)),
    "quotient_added": Rule(partial(_singular, harmless=2)),
    "singular": Rule(_singular),
    "root": Rule(partial(_root, is_logarithm=False)),
    "logarithm": Rule(partial(_root, is_logarithm=True)),
    "ill_conditioned": Rule(_ill_conditioned, is_ill_conditioned=True),
    "softmax": Rule(_softmax),
    "normalisation": Rule(partial(_normalisation, per_channel=False)),
    "channel_normalisation": Rule(partial(_normalisation, per_channel=True)),
    "attention": Rule(_attention, "matmuls"),
    "loss": Rule(_loss),
    "optimizer": Rule(_optimizer),
    "unknown": Rule(_unknown, "matmuls", is_unknown=True),
}
