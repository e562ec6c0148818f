"""The limits of `check`: how far an output may be from float64, and the trials with rounding noise that set them."""

import dataclasses
import math
from collections.abc import Callable, Mapping

import torch

from probe.analysis.replay.call import Tensors
from probe.analysis.replay.outcome import Outcome
from probe.analysis.replay.rounding import KERNEL_ERROR, rounding_bound
from probe.dtypes import FORMATS, MASK_FILL, roundoff

# A tensor's error may be this many times the explained one. One rounding of one value can reach sqrt(3) times
# the root mean square of all roundings.
NORM_LIMIT = 2.0
# With n independent errors, the limit grows by this over sqrt(n): to six standard deviations for a scalar.
SMALL_SAMPLE_MARGIN = 4.0
# One element's error may be this many times its spread. When that is estimated from TRIALS trials, a correct
# element goes beyond it with a probability of 3e-11 (Student's t).
ELEMENT_LIMIT = 16.0
TRIALS = 16
_SPOILED = "its inputs hold NaN or Inf already"


class OutputCheck:
    """One output, held against its float64 value and against the spread of the trials with rounding noise."""

    def __init__(
        self, slot: str, label: str, found: torch.Tensor, exact: torch.Tensor, *, via: str | None, spoiled: bool
    ) -> None:
        """`via`: a dtype that the output may have passed through, as a weight's gradient does under autocast.

        `spoiled`: the op was given NaN or Inf, which correct kernels spread in different ways.
        """
        self._slot, self._label, self._spoiled = slot, label, spoiled
        self._dtype = str(found.dtype).removeprefix("torch.")
        if via is not None and 0 < roundoff(self._dtype) < roundoff(via):
            self._dtype = via
        self._format, self._is_complex = FORMATS.get(self._dtype), found.is_complex()
        self._shapes = tuple(found.shape), tuple(exact.shape)
        self._found, self._exact = _flat(found, self._format is not None), _flat(exact, self._format is not None)
        self._rounded = _flat(exact.to(found.dtype), self._format is not None)
        self._squares: torch.Tensor | None = None  # of each element's deviations, summed over the trials
        self._largest = [0.0, 0.0]  # the largest squared norm of a trial's deviation: other elements, masks
        self._trials = 0

    def add_trial(self, result: torch.Tensor) -> None:
        if tuple(result.shape) != self._shapes[1]:
            return
        squares = (_flat(result, True) - self._exact).nan_to_num_(0.0, 0.0, 0.0).square_()
        is_mask = self._exact < MASK_FILL
        for index, part in enumerate((squares.masked_fill(is_mask, 0), squares[is_mask])):
            self._largest[index] = max(self._largest[index], float(part.sum()))
        self._squares = squares if self._squares is None else self._squares.add_(squares)
        self._trials += 1

    def judge(self, *, rounds: bool) -> Outcome:
        """`rounds`: whether the op does more than move elements and cast them."""
        if self._shapes[0] != self._shapes[1]:
            return self._failed(f"has shape {list(self._shapes[0])} where float64 gives {list(self._shapes[1])}")
        if torch.equal(self._found, self._rounded):
            overflows = self._format is not None and bool((self._rounded.isinf() & self._exact.isfinite()).any())
            remark = self._overflow_remark() if overflows else ""
            reason = f"{self._label} is the float64 result, correctly rounded"
            return Outcome("passed", reason, self._slot, remark=remark)
        if self._format is None or not rounds:
            return self._judge_exactly()
        return self._judge_special_values() or self._judge_numbers()

    def _judge_exactly(self) -> Outcome:
        found, rounded = self._found, self._rounded
        wrong = (found != rounded) & ~(found.isnan() & rounded.isnan())
        if self._format is not None:
            wrong &= ~self._saturated_masks()
        if self._squares is not None:
            wrong &= self._squares == 0  # the others lie on an edge that rounding can cross
        if not wrong.any():
            return Outcome("passed", f"{self._label} is exact", self._slot)
        if self._spoiled and self._format is None:  # such as the index or the integer value of a NaN
            return Outcome("not_checked", _SPOILED, self._slot)
        size = _norm(rounded.double().nan_to_num(0, 0, 0))
        error = _ratio(_norm(found[wrong].double() - rounded[wrong].double()), size)
        return self._failed(f"must be exact, but {self._describe(wrong)}", math.inf if math.isnan(error) else error)

    def _judge_special_values(self) -> Outcome | None:
        assert self._format is not None
        found, exact = self._found, self._exact
        if self._spoiled or (found.isfinite().all() and exact.isfinite().all()):
            return None
        near_limit = exact.abs() * (1 + 2 * self._format.roundoff) >= self._format.largest
        overflowed = near_limit & (found.isinf() & (found.sign() == exact.sign()) | self._rounded.isnan())
        if (made := ~found.isfinite() & ~exact.isnan() & ~overflowed).any():
            return self._failed(f"has NaN or Inf that float64 does not give: {self._describe(made)}")
        if (lost := exact.isinf() & found.isfinite() & ~self._saturated_masks()).any():
            return self._failed(f"is finite where float64 gives Inf: {self._describe(lost)}")
        return None

    def _judge_numbers(self) -> Outcome:
        usable = self._found.isfinite() & self._exact.isfinite()
        if not usable.any() and self._spoiled:
            return Outcome("not_checked", _SPOILED, self._slot)
        is_mask = self._exact < MASK_FILL  # judged apart, since the rounding of masks would drown all else
        outcome = self._judge_part(usable & ~is_mask, self._largest[0])
        if outcome.status == "passed" and is_mask.any():
            masks = self._judge_part(usable & is_mask & ~self._saturated_masks(), self._largest[1])
            outcome = masks if masks.status == "failed" else outcome
        return outcome

    def _judge_part(self, part: torch.Tensor, largest_trial: float) -> Outcome:
        assert self._format is not None
        count, exact = int(part.sum()), self._exact.where(part, 0.0)
        errors = (self._found - exact).where(part, 0.0).abs_()
        bound = rounding_bound(exact, self._format)
        inner = KERNEL_ERROR * min(self._format.roundoff, FORMATS["float32"].roundoff)
        variance = bound.square_().addcmul_(exact, exact, value=inner**2).div_(3)  # of errors spread evenly
        if self._format.smallest < FORMATS["float16"].smallest:  # devices may flush these subnormals to zero
            errors.masked_fill_(errors <= self._format.smallest / self._format.roundoff / 2, 0)
        size, error, explained = _norm(exact), _norm(errors), math.sqrt(float(variance.sum()) + largest_trial)
        if self._squares is not None:
            variance.add_(self._squares.where(part, 0.0), alpha=1 / self._trials)
        figures = _ratio(error, size), _ratio(explained, size)
        excess = _ratio(error, explained)
        if excess > NORM_LIMIT + SMALL_SAMPLE_MARGIN or (
            excess > NORM_LIMIT and excess > NORM_LIMIT + SMALL_SAMPLE_MARGIN / math.sqrt(_freedom(exact, variance))
        ):
            if not size:
                return self._failed(f"should be zero, but {self._describe(errors > 0, errors)}")
            times = f"{excess:,.0f}" if excess >= 10 else f"{excess:.1f}"
            finding = f"differs from float64 by {figures[0]:.1e}, {times}x what {self._dtype} rounding explains"
            return self._failed(finding, *figures)
        # An element near zero is held to the typical spread, as kernels may mix in its neighbours (FFT, Winograd).
        spread = variance.clamp_(min=float(variance.sum()) / max(count, 1)).sqrt_()
        if (outliers := errors > spread.mul_(ELEMENT_LIMIT)).any():
            finding = f"is beyond {self._dtype} rounding in places: {self._describe(outliers, errors)}"
            return self._failed(finding, *figures)
        overflows = count < len(exact) and bool((self._found.isinf() & self._exact.isfinite()).any())
        reason = f"{self._label} differs from float64 by {figures[0]:.1e}, which {self._dtype} rounding explains"
        return Outcome("passed", reason, self._slot, *figures, self._overflow_remark() if overflows else "")

    def _saturated_masks(self) -> torch.Tensor:
        """Some devices stop at the lowest finite value instead of reaching -Inf. That harms no mask."""
        assert self._format is not None
        return (self._found == -self._format.largest) & (self._exact < -self._format.largest)

    def _overflow_remark(self) -> str:
        return f"gave Inf for a result too large for {self._dtype}; `msprobe overflow_check` shows if that did harm"

    def _describe(self, wrong: torch.Tensor, errors: torch.Tensor | None = None) -> str:
        flat = int((wrong.byte() if errors is None else errors.where(wrong, 0.0)).argmax())
        shape = (*self._shapes[0], 2) if self._is_complex else self._shapes[0]
        index = [int(axis) for axis in torch.unravel_index(torch.tensor(flat), shape)] if shape else []
        count = int(wrong.sum())
        return (
            f"{count:,} of {len(wrong):,} elements {'is' if count == 1 else 'are'} wrong, such as "
            f"{index}: {self._found[flat].item():.8g} for {self._exact[flat].item():.8g}"
        )

    def _failed(self, finding: str, error: float = math.inf, explained: float = 0.0) -> Outcome:
        return Outcome("failed", f"{self._label} {finding}", self._slot, error, explained)


def _flat(tensor: torch.Tensor, as_float: bool) -> torch.Tensor:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    tensor = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
    return tensor.double() if as_float else tensor.long()


def _freedom(exact: torch.Tensor, variance: torch.Tensor) -> float:
    """How many independent errors of equal size a tensor's errors amount to. Equal values round alike."""
    distinct, group = exact.unique(return_inverse=True)
    weights = torch.zeros_like(distinct).index_add_(0, group, variance / variance.sum())
    return 1 / float(weights.square().sum())


def _norm(values: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(values))


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.inf if part else 0.0


# ---- trials ----

# After so many trials the outputs are judged, and one that is this many times off fails without further trials.
_REVIEWS = {0: math.inf, 1: math.inf, 4: 100.0, TRIALS: 0.0}
_SEVERITY = ("not_checked", "passed", "failed")


def worst_outcome(checks: Mapping[str, OutputCheck], trial: Callable[[int], Tensors] | None) -> Outcome:
    """Adds trials with rounding noise until each output's outcome is clear, and returns the worst.

    `trial` runs the op with the noise of one seed. It is None for an op that must be exact.
    Trials can only explain more, so most outputs of a healthy op pass before the first.
    """
    outcomes: dict[str, Outcome] = {}
    undecided = dict(checks)
    for done in range(TRIALS + 1 if trial else 1):
        if trial and done:
            results = trial(done)
            for slot, check in undecided.items():
                check.add_trial(results[slot])
        if done in _REVIEWS:
            outcomes |= {slot: check.judge(rounds=trial is not None) for slot, check in undecided.items()}
            undecided = {slot: undecided[slot] for slot in undecided if outcomes[slot].status == "failed"}
            if not undecided or any(_REVIEWS[done] < _excess(outcomes[slot]) < math.inf for slot in undecided):
                break
    worst = max(outcomes.values(), key=lambda outcome: (_SEVERITY.index(outcome.status), _excess(outcome)))
    return dataclasses.replace(worst, remark=max(outcome.remark for outcome in outcomes.values()))


def _excess(outcome: Outcome) -> float:
    if not outcome.explained:
        return math.inf if outcome.error else 0.0
    return outcome.error / outcome.explained
