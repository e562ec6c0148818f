"""Which values of one run the other run has too, and what that proves about the values before them."""

import collections
import functools
import itertools
import math
import operator
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from probe import op_facts
from probe.analysis import estimates, tolerances
from probe.analysis.compare.ports import search
from probe.analysis.compare.ports.search import Nearest
from probe.analysis.compare.ports.values import Values
from probe.analysis.tolerances import FEW_ELEMENTS, MARGIN, PARTED, UNRELATED, UNSEEN_GAIN, rounding_noise
from probe.dtypes import is_narrow, roundoff
from probe.records import SKETCH_SIZE, Array
from probe.store.schema import NONE

# Other kernels sum in other orders, and that alone puts float32 results this far apart.
_LEAST_NOISE = 2e-6
# A value is paired with its nearest only if that has no other that is this much nearer.
_RIVAL = 1.5
_BY_NO_CHANCE = 1e-4
_ALIKE = 0.5  # up to this distance, the nearest value is taken to be meant as the same
_UNEVEN_DRIFT = 100
_MOST_PARTS = 8  # of a fused weight
LOST_DIRECTION = 0.9  # the most noise that a gradient may have in 16 bits


class _Candidates(NamedTuple):
    """For each value of one run, the nearest of the other."""

    in_order: Nearest  # by sketch
    in_any_order: Nearest  # by statistics


def match_runs(target: Values, golden: Values, *, is_trained: bool) -> tuple["Matches", "Matches"]:
    """`is_trained` tells whether the weights have had a chance to drift apart."""
    ours, theirs = _candidates(target, golden), _candidates(golden, target)
    sides = (
        Matches(target, golden, _Candidates(*map(_mutual, ours, theirs)), is_trained=is_trained),
        Matches(golden, target, _Candidates(*map(_mutual, theirs, ours)), is_trained=is_trained),
    )
    for side, opposite in (sides, sides[::-1]):
        side.is_accounted_for[[part for parts in opposite.parts.values() for part in parts]] = True
    return sides


def _candidates(ours: Values, theirs: Values) -> _Candidates:
    kinds, sketches, profiles, plain_kinds = [], [], [], []
    for values in (ours, theirs):
        summaries, is_integer = values.summaries, values.roundoff == 0
        takes_part = values.is_telling | is_integer
        takes_part[list(values.results)] = True
        takes_part &= np.isfinite(summaries["sketch"]).all(axis=1) & (summaries["nan_count"] == 0)
        kinds.append(np.where(takes_part, values.size << 2 | is_integer << 1 | values.is_gradient, NONE))
        is_masked = summaries["inf_count"] + summaries["extreme_count"] > 0
        plain_kinds.append(np.where(is_masked | is_integer | (values.size < FEW_ELEMENTS), NONE, kinds[-1]))
        sketches.append(summaries["sketch"])
        profiles.append(search.profiles(summaries, values.size, is_weight=values.is_weight))
    partner, distance = search.nearest(kinds[0], sketches[0], kinds[1], sketches[1])
    larger = np.maximum(ours.norm, np.append(theirs.norm, [0.0])[partner])
    relative = distance / math.sqrt(SKETCH_SIZE) / np.where(larger > 0, larger, 1.0)
    infinite = ours.summaries["inf_count"] + ours.summaries["extreme_count"]
    their_infinite = np.append(theirs.summaries["inf_count"] + theirs.summaries["extreme_count"], [0])[partner]
    relative[infinite != their_infinite] = np.inf
    by_statistics = search.nearest(plain_kinds[0], profiles[0], plain_kinds[1], profiles[1])
    return _Candidates(Nearest(partner, relative), by_statistics)


def _mutual(ours: Nearest, theirs: Nearest) -> Nearest:
    """A product before its bias is added is near the other run's sum, but that has a better match."""
    is_best = ours.distance <= _RIVAL * np.append(theirs.distance, [0.0])[ours.partner] + _LEAST_NOISE
    return Nearest(np.where(is_best, ours.partner, NONE), np.where(is_best, ours.distance, np.inf))


class Matches:
    """One run's values against the other's. The arrays are over this run's values.

    A value *matches* if its partner is within the noise that the run has reached. One that has a partner and does not
    match is *off*. The rest have no counterpart, as the inner steps of a fused op have none.
    """

    def __init__(self, values: Values, other: Values, candidates: _Candidates, *, is_trained: bool) -> None:
        self.values, self.other, self._candidates = values, other, candidates
        count = len(values)
        self.partner, self.error = np.full(count, NONE), np.full(count, np.nan)
        self.is_match = np.zeros(count, bool)
        self.is_reordered = np.zeros(count, bool)  # `error` is that of the statistics alone
        self.noise = np.zeros(count)  # the largest error among the matches that it was made from, or its own
        self.limit = np.zeros(count)  # the error up to which it matches
        self.growth = np.zeros(count)  # of a match: its error over that which it was made from
        self._forward_noise = 0.0
        self._follows_reordering = np.zeros(count, bool)  # all the last matches before it were by statistics
        self._is_trained = is_trained
        self._drift = self._typical_drift()
        self._match_weights()
        self.parts = self._fused_weights()  # the other run's weights that each fused one consists of
        # The weights that the other run has too: whole, in parts, or (as `match_runs` adds) as a part.
        self.is_accounted_for = self.is_match.copy()
        self.is_accounted_for[list(self.parts)] = True
        self._match_results_of_ops()

    # ---- weights ----

    def _typical_drift(self) -> float:
        """How far most weights are from their partners, if training or a round trip through 16 bits explains that."""
        in_order, in_any_order = (nearest.distance[self.values.is_weight] for nearest in self._candidates)
        distances = (
            in_order[in_order <= UNRELATED] if (in_order <= UNRELATED).any() else in_any_order[in_any_order <= PARTED]
        )
        typical = float(np.median(distances)) if distances.size else 0.0
        return typical if self._is_trained or typical <= roundoff("bfloat16") else 0.0

    def _weight_limit(self, unit: Array) -> Array:
        return np.asarray(MARGIN * (rounding_noise(float(np.max(unit, initial=0.0))) + _LEAST_NOISE + self._drift))

    def _match_weights(self) -> None:
        values, other = self.values, self.other
        for value in np.flatnonzero(values.is_weight).tolist():
            for nearest in self._candidates:
                partner, error = int(nearest.partner[value]), float(nearest.distance[value])
                if partner == NONE:
                    continue
                self.limit[value] = self._weight_limit(np.array([values.roundoff[value], other.roundoff[partner]]))
                if self._is_trained and nearest is self._candidates.in_order:  # some drift far more than others
                    self.limit[value] = max(self.limit[value], min(_UNEVEN_DRIFT * self._drift, UNRELATED))
                if error <= self.limit[value]:
                    self._pair(value, partner, error, is_reordered=nearest is self._candidates.in_any_order)
                    self.is_match[value], self.noise[value] = True, error
                    break
            else:
                nearest = self._candidates.in_order
                if nearest.distance[value] <= _ALIKE:
                    self._pair(value, int(nearest.partner[value]), float(nearest.distance[value]))
            self.noise[value] = max(self.noise[value], self._drift)

    def _fused_weights(self) -> dict[int, list[int]]:
        """Squared norms and sums add up over the parts, which the other run uses one after the other."""
        values, other, found = self.values, self.other, dict[int, list[int]]()
        wholes = np.flatnonzero(values.is_weight & values.is_telling & ~self.is_match)
        is_free = other.is_weight & other.is_telling
        is_free[self.partner[self.is_match]] = False
        free = np.flatnonzero(is_free)
        is_matrix = np.array([len(other.shape(value)) > 1 for value in free.tolist()], bool)
        limit = self._weight_limit(np.concatenate([values.roundoff[wholes], other.roundoff[free]]))
        profiles = search.profiles(values.summaries[wholes], values.size[wholes], is_weight=True)
        best = np.full(len(wholes), limit)
        for pool, length in itertools.product((free[is_matrix], free[~is_matrix]), range(2, _MOST_PARTS + 1)):
            if len(pool) < length:
                continue
            runs = np.lib.stride_tricks.sliding_window_view(pool, length)
            sizes = other.size[runs].sum(axis=1)
            together = search.profiles(search.joined(other.summaries[runs], other.size[runs]), sizes, is_weight=True)
            partner, distance = search.nearest(values.size[wholes], profiles, sizes, together)
            for at in np.flatnonzero(distance < best).tolist():
                found[int(wholes[at])], best[at] = runs[partner[at]].tolist(), distance[at]
        return found

    # ---- activations and gradients ----

    def _match_results_of_ops(self) -> None:
        """In the order of execution, since each match raises the noise that those after it may have."""
        values, gains = self.values, [1.0] * len(self.values)
        for value, upstream in enumerate(values.upstream):
            if values.is_weight[value]:
                continue
            noise = max((self.noise[at] for at in upstream), default=0.0)
            if values.is_after_backward[value]:
                noise = max(noise, self._forward_noise)
            self.noise[value] = noise
            gains[value] = max([_gain(values, value), *(gains[at] for at in upstream)])
            activations = [at for at in upstream if values.is_activation[at]]
            self._follows_reordering[value] = bool(activations) and self._follows_reordering[activations].all()
            self._match(value, gains[value])
            if self.is_match[value]:
                gains[value], self._follows_reordering[value] = 1.0, self.is_reordered[value]
                self.growth[value] = self.error[value] / self._expected(value, int(self.partner[value]))
                self.noise[value] = max(noise, self._noise_shown(value))
            if values.is_activation[value]:
                self._forward_noise = max(self._forward_noise, self.noise[value])

    def _noise_shown(self, match: int) -> float:
        """Statistics understate an error, and may agree by chance. So a match by them adds about one rounding."""
        values, error, partner = self.values, float(self.error[match]), int(self.partner[match])
        if values.size[match] < FEW_ELEMENTS or (self.is_reordered[match] and values.is_moved[match]):
            return 0.0
        if not self.is_reordered[match]:
            return error
        rounded = math.hypot(self.noise[match], rounding_noise(self._unit(match, partner)))
        return max(min(error, self._expected(match, partner)), rounded)

    def _match(self, value: int, gain: float) -> None:
        values, (in_order, in_any_order) = self.values, self._candidates
        partner, error = int(in_order.partner[value]), float(in_order.distance[value])
        if not values.roundoff[value]:
            if error <= estimates.SKETCH_RESOLUTION:
                self._pair(value, partner, 0.0)
                self.is_match[value] = True
            return
        twin, gap = int(in_any_order.partner[value]), float(in_any_order.distance[value])
        expected = self._readers_of_one_weight.get(value, NONE)
        likeliest = partner if error <= _ALIKE else next((at for at in (expected, twin) if at != NONE), NONE)
        self.limit[value] = limit = self.limit_for(value, likeliest, gain)
        is_reordered = False
        if error > limit and twin != NONE and self._is_twin(value, twin, gap, expected):
            partner, error, is_reordered = twin, gap, True
        elif error > limit and expected != NONE and self._goes_by_statistics(value, expected):
            partner, error, is_reordered = expected, self.gap([value], [expected]), True
        elif error > _ALIKE:
            if (partner := self._same_op_of_same_inputs(value) if expected == NONE else expected) == NONE:
                return
            error = self.distance(value, partner)
        self._pair(value, partner, error, is_reordered=is_reordered)
        self.is_match[value] = error <= limit

    def _same_op_of_same_inputs(self, value: int) -> int:
        """The one value that the other run makes in the same way from the partners of this one's inputs, or NONE."""
        values, upstream = self.values, self.values.upstream[value]
        if values.is_moved[value] or not values.is_activation[value] or values.maker[value] == NONE:
            return NONE
        if not all(self.is_match[at] and not self.is_reordered[at] for at in upstream):
            return NONE
        like = self._by_recipe.get(_recipe(values, value, self.other, self.partner[upstream].tolist()), [])
        return like[0] if len(like) == 1 else NONE

    @functools.cached_property
    def _by_recipe(self) -> dict[Hashable, list[int]]:
        other, found = self.other, collections.defaultdict(list)
        for value in np.flatnonzero(
            other.is_activation & ~other.is_moved & (other.maker != NONE) & (other.roundoff > 0)
        ).tolist():
            found[_recipe(other, value, other, other.upstream[value])].append(value)
        return found

    def _unit(self, value: int, partner: int) -> float:
        """The roundoff of the coarsest format that has had a part in either."""
        return float(max(self.values.coarsest[value], self.other.coarsest[partner] if partner != NONE else 0.0))

    def _expected(self, value: int, partner: int) -> float:
        """The error of a value that no op has amplified."""
        return float(self.noise[value]) + rounding_noise(self._unit(value, partner)) + _LEAST_NOISE

    def limit_for(self, value: int, partner: int, gain: float = 1.0) -> float:
        values, expected = self.values, self._expected(value, partner)
        is_lowered = is_narrow(self._unit(value, partner)) or (self._drift > _BY_NO_CHANCE and not self._is_trained)
        # In 16 bits, most of the noise comes from storing each result, and so grows smoothly. Float32 has more room,
        # because there it comes from the order in which each kernel sums.
        limit = expected * (max(MARGIN, 2 * gain) if is_lowered else MARGIN * max(gain, UNSEEN_GAIN))
        if values.size[value] < FEW_ELEMENTS:
            limit *= MARGIN
        if not values.is_after_backward[value]:
            return min(limit, UNRELATED if is_lowered else PARTED)
        if not is_lowered:
            limit *= UNSEEN_GAIN  # a backward pass subtracts at every softmax and normalisation
        if self._has_kinks:  # the forward error is the share of the elements that cross one
            crossing = self._forward_noise + rounding_noise(self._unit(value, partner))
            limit += MARGIN * (1.0 if is_lowered else UNSEEN_GAIN) * math.sqrt(crossing)
        return min(limit, LOST_DIRECTION if is_lowered else UNRELATED)

    @functools.cached_property
    def _has_kinks(self) -> bool:
        flow = self.values.flow
        return bool((flow.where_op(lambda op: tolerances.rule_for(op).has_kink) & flow.is_backward[:-1]).any())

    def _is_twin(self, value: int, twin: int, gap: float, expected: int) -> bool:
        """Whether the two have the same elements in another order.

        Statistics get less room than a sketch. They move less, they hardly notice anything beside an outlier, and
        unrelated tensors come near by chance. Unless they agree to five digits, the shapes must give a reason too.
        """
        nearest = self._candidates.in_order
        if gap <= _LEAST_NOISE and nearest.distance[value] > PARTED:
            return True
        may_be_reordered = self._may_be_reordered(value, twin)
        if not may_be_reordered and nearest.distance[value] <= _ALIKE:
            return False
        if gap <= _BY_NO_CHANCE:
            return bool(gap <= self.limit[value])
        is_close = gap <= self._expected(value, twin) * (MARGIN if value in self.values.results else _RIVAL)
        return is_close and may_be_reordered and expected in (NONE, twin)

    def _goes_by_statistics(self, value: int, expected: int) -> bool:
        """Where tokens are much alike, a sketch is near its partner in any order, and overstates the error."""
        if self._may_be_reordered(value, expected):
            return True
        return bool(self._follows_reordering[value] and self.gap([value], [expected]) > self.limit[value])

    def _may_be_reordered(self, value: int, partner: int) -> bool:
        is_fed_so = any(self.is_reordered[at] for at in self.values.upstream[value])
        is_fed_so |= self._follows_reordering[value] and self._candidates.in_order.distance[value] > _ALIKE
        return bool(is_fed_so) or not has_same_order(self.values.shape(value), self.other.shape(partner))

    def gap(self, ours: list[int], theirs: list[int]) -> float:
        """The distance between the statistics of some values of each run, taken together."""
        a, b = (
            search.profiles(search.joined(values.summaries[at], values.size[at]), values.size[at].sum())
            for values, at in ((self.values, ours), (self.other, theirs))
        )
        return float(np.linalg.norm(a - b))

    def _pair(self, value: int, partner: int, error: float, *, is_reordered: bool = False) -> None:
        self.partner[value], self.error[value], self.is_reordered[value] = partner, error, is_reordered

    def distance(self, value: int, partner: int) -> float:
        """By sketches. It is infinite if only one of the two has NaN or Inf."""
        ours, theirs = self.values.summaries[value], self.other.summaries[partner]
        if (ours["nan_count"], ours["inf_count"]) != (theirs["nan_count"], theirs["inf_count"]):
            return math.inf
        return estimates.sketch_distance(ours, theirs)

    @functools.cached_property
    def _readers_of_one_weight(self) -> dict[int, int]:
        """What the two runs compute with the same weight should match, however far apart it is."""
        (ours, theirs), pairs = self._readers, dict[int, int]()
        for weight, results in ours.items():
            is_sure = self.is_match[weight] and not (self.is_reordered[weight] and self._drift > roundoff("bfloat16"))
            if is_sure and len(others := theirs.get(int(self.partner[weight]), [])) == len(results):
                for result, other in zip(results, others, strict=True):
                    # If only one of the two ops adds a bias, the other run does so in a later op.
                    operands = len(self.values.upstream[result]), len(self.other.upstream[other])
                    if self.values.size[result] == self.other.size[other] and operands[0] == operands[1]:
                        pairs.setdefault(result, other)
        return pairs

    @functools.cached_property
    def _readers(self) -> tuple[dict[int, list[int]], dict[int, list[int]]]:
        return _readers(self.values), _readers(self.other)

    @functools.cached_property
    def matches_in_parts(self) -> set[int]:
        """The results of fused weights whose statistics are those of the other run's separate results together."""
        (ours, theirs), found = self._readers, set()
        for weight, parts in self.parts.items():
            for whole, *results in zip(ours.get(weight, []), *(theirs.get(part, []) for part in parts), strict=False):
                if self.gap([whole], results) <= _RIVAL * self._expected(whole, results[0]):
                    found.add(whole)
        return found

    # ---- what the matches prove ----

    @functools.cached_property
    def bound(self) -> Array:
        """For each value, how wrong it can be, going by the matches that were computed from it.

        A term may be as wrong as its sum is, in absolute terms. A match of a part says nothing about the whole.
        """
        values = self.values
        error = np.where(self.is_reordered, MARGIN * np.maximum(self.error, self.noise), self.error)
        own = np.where(self.is_proof, np.maximum(error, estimates.SKETCH_RESOLUTION), np.inf).tolist()
        bound, norm, size = [math.inf] * len(values), values.norm.tolist(), values.size.tolist()
        for value in reversed(range(len(values))):
            if (known := min(own[value], bound[value])) == math.inf:
                continue
            is_sum = values.maker[value] == NONE or _adds(values.op(value))
            is_reduction = _reduces(values.op(value))
            for at in values.upstream[value]:
                if values.is_moved[value] and size[at] > size[value]:
                    continue
                share = norm[at] / norm[value] if is_sum and norm[at] < norm[value] else 1.0
                if is_reduction:  # errors of both signs cancel
                    share = math.sqrt(size[value] / max(size[at], size[value]))
                if share:
                    bound[at] = min(bound[at], known / share)
        return np.array(bound)

    @functools.cached_property
    def is_proof(self) -> Array:
        """The matches that show a computation to be right. Moving elements about does not change their statistics."""
        values = self.values
        is_proof = self.is_match & values.is_telling
        for value in np.flatnonzero(is_proof & self.is_reordered & values.is_moved).tolist():
            is_proof[value] = not all(self.is_match[at] for at in values.upstream[value])
        return np.asarray(is_proof)

    def heals(self, value: int, error: float) -> bool:
        """Whether a difference of this size in a value is gone from what is computed from it.

        Any error may fade to a tenth or so, where it is averaged. So a small one must be gone more thoroughly.
        """
        margin = MARGIN if error > UNRELATED else MARGIN * UNSEEN_GAIN
        return bool(margin * self.bound[value] < min(error, 1.0))

    @functools.cached_property
    def is_off(self) -> Array:
        """The values that should match and do not."""
        return np.asarray((self.partner != NONE) & ~self.is_match)

    def is_wrong_op(self, value: int) -> bool:
        """Whether both runs make it by the same call, from inputs that match. Nothing that follows excuses that."""
        partner = int(self.partner[value])
        if partner == NONE or self._same_op_of_same_inputs(value) != partner:
            return False
        ours, theirs = (
            side.flow.arguments(int(side.maker[at])) for side, at in ((self.values, value), (self.other, partner))
        )
        has_same_shapes = all(
            self.values.shape(at) == self.other.shape(int(self.partner[at]))
            for at in [value, *self.values.upstream[value]]
        )
        return has_same_shapes and ours == theirs and not self.values.flow.is_random(int(self.values.maker[value]))


def _recipe(maker: Values, value: int, given: Values, inputs: list[int]) -> Hashable:
    """How a value is made: the op, the size of its result, and its inputs."""
    return op_facts.base_name(maker.op(value)), int(maker.size[value]), *map(given.uncast, inputs)


def has_same_order(ours: tuple[int, ...], theirs: tuple[int, ...]) -> bool:
    """Whether one shape is the other with some axes merged."""
    a, b = ({1, *itertools.accumulate(shape, operator.mul)} for shape in (ours, theirs))
    return a <= b or b <= a


def _readers(values: Values) -> dict[int, list[int]]:
    """For each weight, the activations that are computed with it, be it through a transposition or a cast."""
    weight_of = {weight: weight for weight in np.flatnonzero(values.is_weight & values.is_telling).tolist()}
    readers = collections.defaultdict(list)
    for value in np.flatnonzero(~values.is_after_backward & (values.maker != NONE)).tolist():
        for weight in [weight_of[at] for at in values.upstream[value] if at in weight_of]:
            if values.is_activation[value]:
                if values.is_telling[value] or values.summaries["nan_count"][value]:
                    readers[weight].append(value)
            elif values.is_moved[value] and values.size[value] == values.size[weight]:
                weight_of[value] = weight
    return readers


@functools.cache
def _adds(op: str) -> bool:
    return tolerances.rule_name(op) == "linear" or op_facts.base_name(op) in ("index_add", "scatter_add")


@functools.cache
def _reduces(op: str) -> bool:
    """Whether its result may hardly notice an error, as a mean, a maximum or a norm does."""
    return tolerances.rule_name(op) in ("sum", "mean", "kinked", "ranking", "unknown") and "." in op


def _gain(values: Values, value: int) -> float:
    """By how much the op that made a value amplifies a relative error."""
    upstream, op = values.upstream[value], values.op(value)
    if not upstream or not op or values.is_moved[value] or not values.norm[value]:
        return 1.0
    rule = tolerances.rule_name(op)
    if rule == "linear":  # a difference of like terms
        return float(max(values.norm[at] for at in upstream) / values.norm[value])
    if values.is_gradient[value]:
        return 1.0
    if rule in ("softmax", "exponential"):  # the absolute error of a score becomes a relative one
        highest = abs(float(values.summaries["max"][upstream[0]]))
        return min(values.rms(upstream[0]), max(2 * highest, 1.0))  # a mask's fill gets no weight
    if rule == "attention" and len(upstream) > 1:
        return values.rms(upstream[0]) * values.rms(upstream[1])
    if rule in ("normalisation", "channel_normalisation"):
        mean, rms = float(values.summaries["mean"][upstream[0]]), values.rms(upstream[0])
        return rms / math.sqrt(max(rms**2 - mean**2, 1e-6 * rms**2, 1e-60))
    return UNSEEN_GAIN if rule == "unknown" else 1.0
