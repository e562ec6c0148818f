"""Lines up the steps of two runs. Their numbers hold unless their contents show a better way.

Only two things may shift a run. It may begin later, from weights that the other run reaches by training. And it may
have extra steps that leave no trace in the weights: a warm-up, an evaluation, an empty step. Any other step keeps the
partner that its number gives it, so that a skipped batch is compared with the wrong one, and is found.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from probe.analysis.compare.step_contents import Step, Work

# How much nearer the weights of another step must be, as a ratio of distances. A distance between sketches is off by
# about a tenth, but most of that error is shared by the steps that are compared with one step.
_NEARER = 0.9  # if its data is the same too
_MUCH_NEARER = 0.5  # if not
_FAR_NEARER = 0.1  # if numbers and data already agree, and the runs have had time to drift

Run = Sequence[Step]
_Place = tuple[int, int]  # a position in the target, and one in the golden


class StepOrder(NamedTuple):
    """The steps that go together, in order."""

    pairs: list[tuple[Step, Step]]
    passed_over: frozenset[Step] = frozenset()  # the target's that have no partner for a good reason
    may_have_drifted: bool = False  # one run was resumed, from weights that it may have trained with other rounding
    may_have_skipped: int | None = None  # the side that begins on later data, if nothing shows why


def line_up(target: Run, golden: Run) -> StepOrder:
    runs = _Runs(target, golden)
    if len(target) == len(golden) == 1:
        return StepOrder([(target[0], golden[0])])
    numbered = runs.first_by_number()
    usual = runs.after_warm_ups(numbered)
    best = runs.best_start(usual)
    if best != usual and runs.is_better_start(best, usual):
        return runs.walk(runs.after_warm_ups(best), 0)._replace(may_have_drifted=runs.may_have_drifted(best, usual))
    side = runs.side_with_leading_steps(best, usual)
    if side is None:
        return runs.walk(usual, numbered[0])
    # To have done more than the golden, and without training, is a warm-up. To have done less may be a fault.
    is_warm_up = side == 0 and target[usual[0]].has_weights_of(target[best[0]])
    return runs.walk(best, numbered[0])._replace(may_have_skipped=None if is_warm_up else 1 - side)


def is_aside(step: Step, other: Step) -> bool:
    """Whether a step does less than another, and has no part in training."""
    return step.is_complete and step.work < other.work and step.work <= Work.FORWARD


class _Runs:
    """The steps of the target, which is side 0, and of the golden."""

    def __init__(self, target: Run, golden: Run) -> None:
        self._sides = target, golden

    def _at(self, place: _Place) -> tuple[Step, Step]:
        return self._sides[0][place[0]], self._sides[1][place[1]]

    def _has(self, place: _Place) -> bool:
        return all(position < len(run) for position, run in zip(place, self._sides, strict=True))

    def _fit(self, place: _Place) -> tuple[bool, bool]:
        ours, theirs = self._at(place)
        return ours.has_data_of(theirs), ours.work == theirs.work

    def _distance(self, place: _Place) -> float:
        return Step.weight_distance(*self._at(place))

    def _has_steps_to_spare(self, side: int, place: _Place) -> bool:
        """Whether a run has as many calls of the model left from here as the other."""
        left = [sum(step.work > Work.NOTHING for step in run[at:]) for run, at in zip(self._sides, place, strict=True)]
        return left[side] >= left[1 - side]

    # ---- where the runs meet ----

    def first_by_number(self) -> _Place:
        """The first steps with one number, unless the runs count from other numbers and begin on the same batch."""
        numbered = self.by_number((0, 0), 0) or (0, 0)
        return (0, 0) if numbered != (0, 0) and self._fit((0, 0))[0] and not self._fit(numbered)[0] else numbered

    def best_start(self, usual: _Place) -> _Place:
        """The pair, of one run's first step and any of the other's, with the nearest weights and at best one batch."""
        if all(self._fit(usual)) and Step.is_as_trained_as(*self._at(usual)):
            return usual
        target, golden = self._sides
        ours, theirs = _first_of_work(target), _first_of_work(golden)
        places = [usual, *((ours, j) for j in range(len(golden))), *((i, theirs) for i in range(len(target)))]
        distances = {place: self._distance(place) for place in places}
        limit = min(distances.values()) / _MUCH_NEARER
        likely = [place for place, distance in distances.items() if distance <= limit or self._is_proven(place)]
        return max(likely, key=lambda place: (self._is_proven(place), self._fit(place), -distances[place]))

    def _is_proven(self, place: _Place) -> bool:
        """Whether both the batch and the optimizer's count of steps are the same, whatever the weights are."""
        return Step.has_update_count_of(*self._at(place)) and self._fit(place)[0]

    def is_better_start(self, best: _Place, usual: _Place) -> bool:
        if all(step.work <= Work.FORWARD for run in self._sides for step in run):
            return False
        if self._is_proven(best) and not self._is_proven(usual):
            return True
        has_data, usual_has_data = self._fit(best)[0], self._fit(usual)[0]
        ratio = _NEARER if has_data else _MUCH_NEARER
        if usual_has_data and all(step.number for step in self._at(usual)):
            ratio = _FAR_NEARER
        return self._distance(best) < ratio * self._distance(usual)

    def may_have_drifted(self, best: _Place, usual: _Place) -> bool:
        is_later = any(position > _first_of_work(run) for position, run in zip(best, self._sides, strict=True))
        is_near = self._distance(best) < _MUCH_NEARER * self._distance(usual)
        return is_later and is_near and not Step.rounds_like(*self._at(best))

    def side_with_leading_steps(self, best: _Place, usual: _Place) -> int | None:
        """The run that comes to the other's first batch later, and is longer by that much. The weights cannot tell."""
        if not self._fit(best)[0] or self._fit(usual)[0] or self._distance(usual) < _NEARER * self._distance(best):
            return None
        for side in (0, 1):
            if best[side] > usual[side] and best[1 - side] == usual[1 - side] and self._has_steps_to_spare(side, best):
                return side
        return None

    def after_warm_ups(self, first: _Place) -> _Place:
        place = self._best_of(first, self._after_extra_steps(first, self._is_warm_up)) or first
        # A run may also warm up on its first batch. It must then go on to another, or it may simply be the longer one.
        repeats = [_count_repeats(run, at) for run, at in zip(self._sides, place, strict=True)]
        if not self._has((place[0] + repeats[0] + 1, place[1] + repeats[1] + 1)):
            return place
        later = place[0] + repeats[0] - min(repeats), place[1] + repeats[1] - min(repeats)
        return later if self._has_steps_to_spare(int(repeats[1] > repeats[0]), later) else place

    def _is_warm_up(self, side: int, place: _Place) -> bool:
        """Whether the step before `place` made no update, or ran on dummy data, and left the weights as they were."""
        step, following = self._sides[side][place[side] - 1 : place[side] + 1]
        other = self._at(place)[1 - side]
        if is_aside(step, other):
            return True
        if not (step.is_complete and step.has_weights_of(following)):
            return False
        if step.has_data_of(other):  # as a step would have whose update was left out by mistake
            return step.work < other.work and self._has_steps_to_spare(side, place)
        return step.work < other.work or step.has_dummy_data

    # ---- from there on ----

    def walk(self, start: _Place, first_passed: int) -> StepOrder:
        """The target's steps from `first_passed` up to the start have been accounted for."""
        target, places = self._sides[0], [start]
        passed_over = set(target[first_passed : start[0]])
        while place := self._next_pair(places[-1]):
            between = target[places[-1][0] + 1 : place[0]]
            passed_over.update(step for step in between if is_aside(step, target[place[0]]))
            places.append(place)
        return StepOrder([self._at(place) for place in places], frozenset(passed_over))

    def by_number(self, first: _Place, offset: int) -> _Place | None:
        """The first place from here at which the target's number is the golden's plus `offset`."""
        i, j = first
        while self._has((i, j)):
            ours, theirs = self._at((i, j))
            if ours.number == theirs.number + offset:
                return i, j
            i, j = (i + 1, j) if ours.number < theirs.number + offset else (i, j + 1)
        return None

    def _next_pair(self, previous: _Place) -> _Place | None:
        first, (ours, theirs) = (previous[0] + 1, previous[1] + 1), self._at(previous)
        if not self._has(first):
            return None
        numbered = self.by_number(first, ours.number - theirs.number)
        if numbered == first and len({step.file.length("records") for step in self._at(first)}) == 1:
            return first  # they make the same calls, and need not be read
        # A step in which nothing ran has a number, but no file.
        return self._best_of(numbered, [first, *self._after_extra_steps(first, self._is_aside)])

    def _is_aside(self, side: int, place: _Place) -> bool:
        return is_aside(self._sides[side][place[side] - 1], self._at(place)[1 - side])

    def _after_extra_steps(self, first: _Place, is_extra: Callable[[int, _Place], bool]) -> Iterator[_Place]:
        """The places that one run reaches by passing over steps. `is_extra` judges its step just before a place."""
        for side, run in enumerate(self._sides):
            for position in range(first[side] + 1, len(run)):
                place = (position, first[1]) if side == 0 else (first[0], position)
                if not is_extra(side, place):
                    break
                if run[position].work > Work.FORWARD or run[position].work == self._at(first)[1 - side].work:
                    yield place

    def _best_of(self, chosen: _Place | None, others: Iterable[_Place]) -> _Place | None:
        """`chosen` stays unless another place is clearly better."""
        for place in others:
            if place != chosen and self._is_better(place, chosen):
                chosen = place
        return chosen

    def _is_better(self, place: _Place, other: _Place | None) -> bool:
        fit = self._fit(place)
        if other is None:
            return fit[0]
        if fit != self._fit(other):
            return fit > self._fit(other)
        return fit[0] and self._distance(place) < _FAR_NEARER * self._distance(other)


def _count_repeats(run: Run, first: int) -> int:
    """How many steps in a row do just what one step did."""
    later = itertools.islice(run, first + 1, None)
    return sum(1 for _ in itertools.takewhile(lambda step: step.is_complete and step.repeats(run[first]), later))


def _first_of_work(run: Run) -> int:
    """The first step that trains, or else the first that calls the model."""
    for work in (Work.BACKWARD, Work.FORWARD):
        for position, step in enumerate(run):
            if step.work >= work:
                return position
    return 0
