"""Judges the forward passes: finds the first value that should match and does not, on the way to a result."""

import collections
from collections.abc import Iterator

import numpy as np

from probe.analysis.compare.outcomes import Outcome
from probe.analysis.compare.ports.matches import Matches, has_same_order
from probe.analysis.compare.ports.stretches import Mismatch, Stretch
from probe.analysis.compare.ports.values import Result, Values
from probe.analysis.grades import Measurement
from probe.analysis.tolerances import UNRELATED, UNSEEN_GAIN
from probe.store.schema import NONE


class ForwardResults:
    """What the forward passes of two programs leave, held against each other."""

    def __init__(self, ours: Matches, theirs: Matches) -> None:
        self._ours, self._theirs = ours, theirs
        self.notes: list[str] = []
        self.doubts: list[str] = []  # each rules out "agrees"
        self.pairs: dict[int, int] = {}  # the results that match nothing, and go together by their size and order
        lone, their_lone = _unmet(ours, theirs), _unmet(theirs, ours)
        self._pair_up(lone, their_lone)
        self.pairs |= self._other_tensor_returned()
        mismatches = [*self._first_that_is_off(lone), *self._unlike_results(), *self._reordered_results()]
        if not mismatches:
            paired = set(self.pairs.values())
            mismatches += self._lone_results("target", [value for value in lone if value not in self.pairs])
            mismatches += self._lone_results("golden", [value for value in their_lone if value not in paired])
            mismatches = mismatches[:1]
        self.mismatch = min(mismatches, default=None)
        for run, side in (("target", ours), ("golden", theirs)):
            if not side.values.results:
                self.doubts.append(f"the {run} has no result to compare")

    def outcomes(self, end: int) -> Iterator[Outcome]:
        """Of the results up to a record. Those after a flip have no reason to be alike."""
        ours, values, golden = self._ours, self._ours.values, self._ours.other
        errors = {value: float(ours.error[value]) for value in values.results if ours.partner[value] != NONE}
        errors |= {value: self._distance(value, partner) for value, partner in self.pairs.items()}
        for value in self._theirs.values.results:  # the target may have it as a part of a larger one
            if self._theirs.is_match[value]:
                errors.setdefault(int(self._theirs.partner[value]), float(self._theirs.error[value]))
        errors = {value: error for value, error in errors.items() if values.record[value] <= end}
        outputs = [v for v in errors if values.size[v] > 1 and values.roundoff[v] and np.isfinite(errors[v])]
        if outputs:
            worst = max(outputs, key=errors.__getitem__)
            is_bound = bool(ours.is_reordered[worst])  # in another order, only the statistics can be compared
            if worst in self.pairs:
                is_bound = not has_same_order(values.final_shape(worst), golden.final_shape(self.pairs[worst]))
            measurement = Measurement.STATISTICS if is_bound else Measurement.SKETCH
            yield Outcome("output", errors[worst], int(values.row[worst]), None, measurement)
        if NONE not in (values.loss, golden.loss) and np.isfinite(error := ours.distance(values.loss, golden.loss)):
            losses = float(values.summaries["max"][values.loss]), float(golden.summaries["max"][golden.loss])
            yield Outcome("loss", error, int(values.row[values.loss]), losses, Measurement.TENSORS)

    def _distance(self, result: int, partner: int) -> float:
        ours = self._ours
        if has_same_order(ours.values.final_shape(result), ours.other.final_shape(partner)):
            return ours.distance(result, partner)
        return ours.gap([result], [partner])

    def _pair_up(self, lone: list[int], their_lone: list[int]) -> None:
        waiting = collections.defaultdict[tuple[int, str], collections.deque[int]](collections.deque)
        for value in their_lone:
            waiting[_kind(self._theirs.values, value)].append(value)
        for value in lone:
            if like := waiting[_kind(self._ours.values, value)]:
                self.pairs[value] = like.popleft()

    def _other_tensor_returned(self) -> dict[int, int]:
        """Both models may compute the same tensors, and yet return different ones."""
        last = []
        for side in (self._ours, self._theirs):
            values, other = side.values, side.other
            outputs = [at for at, kind in values.results.items() if kind is Result.REQUIRED and values.size[at] > 1]
            if (
                not outputs
                or not side.is_match[outputs[-1]]
                or (partner := int(side.partner[outputs[-1]])) in other.results
            ):
                return {}
            if other.flow.parent[other.record[partner]] == NONE:  # the other script goes on to it after the model
                return {}
            last.append(outputs[-1])
        ours, theirs = last
        if self._ours.values.size[ours] != self._theirs.values.size[theirs]:
            return {}
        return {ours: theirs} if self._distance(ours, theirs) > self._ours.limit[ours] else {}

    def _first_that_is_off(self, unmet: list[int]) -> Iterator[Mismatch]:
        """A difference heals if it is gone from a match downstream, unless it also has a way round all matches."""
        ours, values = self._ours, self._ours.values
        is_judged = values.is_telling | (values.summaries["nan_count"] > 0)
        is_judged[[value for value, kind in values.results.items() if kind is Result.REQUIRED]] = True
        is_judged &= values.is_activation & values.leading_to(list(values.results))
        persists = values.leading_to(unmet, ours.is_proof & ~ours.is_reordered)
        for value in np.flatnonzero(ours.is_off & is_judged).tolist():
            error = float(ours.error[value])
            is_healed = ours.heals(value, min(error, UNRELATED) / UNSEEN_GAIN if persists[value] else error)
            if not is_healed or ours.is_wrong_op(value):
                yield self._mismatch(value, int(ours.partner[value]), error)
                return

    def _unlike_results(self) -> Iterator[Mismatch]:
        return (self._mismatch(value, partner, self._distance(value, partner)) for value, partner in self.pairs.items())

    def _mismatch(self, value: int, partner: int, error: float) -> Mismatch:
        ours = self._ours
        size = f"differs by {error:.0e}" if np.isfinite(error) else "has NaN or Inf in one run only"
        if ours.values.roundoff[value] and np.isfinite(error):
            size += f", where rounding explains {ours.limit[value]:.0e}"
        return Mismatch(value, partner, error, f"{ours.values.name(value)} {size}")

    def _reordered_results(self) -> Iterator[Mismatch]:
        """A result may have its axes in another order. With the golden's shape, it must have the golden's order too."""
        ours, values, golden = self._ours, self._ours.values, self._ours.other
        for value, kind in values.results.items():
            partner = int(ours.partner[value])
            if kind is not Result.REQUIRED or not ours.is_reordered[value] or _is_vouched_for(ours, value):
                continue
            if partner not in golden.results or _is_vouched_for(self._theirs, partner):
                continue
            if self._theirs.is_match[partner] and not self._theirs.is_reordered[partner]:
                continue  # the script has put it in the golden's order afterwards
            shapes = values.final_shape(value), golden.final_shape(partner)
            if has_same_order(*shapes):
                finding = f"{values.name(value)} has the golden's elements in another order"
                self.pairs[value] = partner
                yield Mismatch(value, partner, ours.distance(value, partner), finding)
            elif not self.notes:
                self.notes.append(
                    f"the output is {list(shapes[0])} and the golden's {list(shapes[1])}, so only their norm, sum, "
                    "max and min could be compared"
                )

    def _lone_results(self, run: str, lone: list[int]) -> Iterator[Mismatch]:
        """Results without a counterpart. To go on from a result to other values of its size is a difference."""
        side = self._ours if run == "target" else self._theirs
        values, noted = side.values, False
        for value in lone:
            kind, name = values.results[value], values.name(value)
            if kind is Result.OPTIONAL and noted:
                continue
            reached = [at for at in Stretch.before(side, value, 1.0).reached if values.is_activation[at]]
            ends = [at for at in reached if int(side.partner[at]) in side.other.results]
            if kind is not Result.OPTIONAL and any(values.size[at] == values.size[value] for at in ends):
                ends = [value, NONE] if run == "target" else [NONE, value]
                yield Mismatch(ends[0], ends[1], 1.0, f"only the {run} ends with {name}")
                return
            if kind is Result.REQUIRED:
                self.doubts.append(f"{name}, {list(values.shape(value))}, has no counterpart outside the {run}")
                return
            if values.roundoff[value] and not noted:
                self.notes.append(f"only the {run} has {name}, which was not compared")
                noted = True


def _kind(values: Values, result: int) -> tuple[int, str]:
    """Two results can stand for each other if these are equal."""
    return int(values.size[result]), "" if values.roundoff[result] else values.op(result).rpartition(".")[2]


def _is_vouched_for(matches: Matches, value: int) -> bool:
    return bool(matches.bound[value] < UNRELATED)


def _unmet(matches: Matches, opposite: Matches) -> list[int]:
    """The results of which neither the whole matches, nor a part, nor what is computed from them."""
    values = matches.values
    is_met = matches.is_match | (matches.bound < UNRELATED)
    is_met[opposite.partner[opposite.is_match]] = True
    for value in np.flatnonzero(values.is_moved & values.is_activation & values.is_telling)[::-1].tolist():
        if is_met[value]:
            is_met[values.upstream[value]] = True
    return [value for value in values.results if not is_met[value]]
