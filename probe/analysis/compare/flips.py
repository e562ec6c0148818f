"""What a flip excuses: only what depends on it.

Dependence through tensors is read from the dataflow. A choice can also pass through Python, where no record follows
it. It then explains other integers, and only as far as it was itself off.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from probe.analysis.compare.expected import Expectations
from probe.analysis.compare.state import Flip, FlipHistory
from probe.analysis.dataflow import MODULE, OP
from probe.analysis.tolerances import MARGIN, UNRELATED
from probe.records import Array
from probe.store.schema import NONE


class Flips:
    """The flips of one step, and the records that they reach. It grows as the step is walked."""

    def __init__(self, expect: Expectations, before: FlipHistory) -> None:
        self._target, self._distances, self._before = expect.target, expect.distances, before
        target = self._target
        self.reached = np.zeros(len(target.records) + 1, bool)  # for each record
        self._in_flipped_call = self.reached.copy()  # the rest of the model's call in which a flip occurred
        self._choices = self.reached.copy()
        self._has_trained = False
        self._sees_all_ops = bool((target.records["kind"] == OP).any()) and not target.trace.header.leaves_out_ops
        if before.digests.size:
            self._spread(target.owner[np.isin(target.digests, before.digests) & ~target.is_output].tolist())

    def reaches(self, record: int) -> bool:
        return bool(self._before.is_everywhere or self.reached[record])

    def is_in_flipped_call(self, record: int) -> bool:
        return bool(self._in_flipped_call[record])

    def add(self, record: int, *, is_choice: bool) -> None:
        """`is_choice` is false for a record that only shows the effect of one."""
        target, outermost = self._target, record
        self._choices[record] |= is_choice
        while target.parent[outermost] != NONE:
            outermost = int(target.parent[outermost])
        end = max(record, outermost) + 1 if self._sees_all_ops else len(target.records)
        self._in_flipped_call[record + 1 : end] = True
        self._spread([record, *(record + np.flatnonzero(~self.reached[record:end])).tolist()])

    def explain_data(self, row: int) -> Flip | None:
        """For a tensor that comes from Python, and differs."""
        d, size = self._distances, self._size_before(row)
        is_as_small = d.error[row] <= MARGIN * size or not d.same_shape[row]
        if size == math.inf or (size and not d.roundoff[row] and is_as_small):
            return Flip(is_reported=False, is_choice=False)
        if self._choice_left_before(row):
            name = self._target.trace.name(self._target.owner[row])
            doubt = f"{name} is given other data, which may or may not follow from a flip"
            return Flip(is_reported=False, doubt=doubt, is_choice=False)
        return None

    def explains_arguments(self, row: int, arguments: Mapping[str, tuple[Any, Any]]) -> bool:
        """Sizes and positions may follow from a choice. A factor or a switch does not."""
        if any(isinstance(value, float | bool | str) for pair in arguments.values() for value in pair):
            return False
        return self.is_in_flipped_call(int(self._target.owner[row])) or self._size_before(row) > 0

    def has_changed_inputs(self) -> bool:
        """Whether a model is given another token or action. Its results then have no reason to be alike."""
        target = self._target
        is_model = target.is_model_call
        is_given = is_model[target.owner] & ~target.is_output & ~target.is_backward[target.owner]
        follows = self.reached[target.owner[target.producer]] | (target.producer == NONE)
        is_other = (self._distances.relative > UNRELATED) | self._differing_integers
        return self._before.has_changed_inputs or bool((is_given & follows & is_other).any())

    def history(self) -> FlipHistory:
        """For the next step."""
        target, end = self._target, len(self._target.owner)
        if not self.reached.any():
            return self._before
        return FlipHistory(
            is_everywhere=self._before.is_everywhere or self._has_trained or not self._sees_all_ops,
            digests=np.unique(target.digests[self.reached[target.owner] & (self._distances.relative > 0)]),
            size=self._size_before(end),
            has_changed_inputs=self.has_changed_inputs(),
            choice_left=self._choice_left_before(end),
        )

    def _spread(self, todo: list[int]) -> None:
        target, (makers, readers) = self._target, self._edges
        while todo:
            record = todo.pop()
            if self.reached[record]:
                continue
            self.reached[record] = True
            todo += readers[makers.searchsorted(record) : makers.searchsorted(record + 1)].tolist()
            # Gradients have no edges, so the whole backward pass counts, and all that is done with the new weights.
            if (backward := target.backward_of(record)) != NONE and not self.reached[backward]:
                start = record + int(target.is_backward[record:].argmax())
                self.reached[start:-1] = self._has_trained = True

    @functools.cached_property
    def _edges(self) -> tuple[Array, Array]:
        """The record that made a tensor and the one that has it, sorted by the former."""
        target = self._target
        rows = np.flatnonzero(target.producer != NONE)
        makers = target.owner[target.producer[rows]].astype(np.int64)
        order = np.argsort(makers, kind="stable")
        return makers[order], target.owner[rows][order]

    @functools.cached_property
    def _differing_integers(self) -> Array:
        d = self._distances
        return np.asarray((d.roundoff == 0) & (d.error > 0) & np.isfinite(d.error))

    def _size_before(self, row: int) -> float:
        """The norm of the differences in the integers that Python may have been handed so far."""
        if not self.reached.any():
            return self._before.size
        target = self._target
        is_of_model = target.of_kind(MODULE)[target.owner] | (not self._sees_all_ops)
        is_seen = self._differing_integers & self.reached[target.owner] & (target.is_unread | is_of_model)
        return math.hypot(self._before.size, float(np.linalg.norm(self._distances.error[:row][is_seen[:row]])))

    def _choice_left_before(self, row: int) -> bool:
        """Whether a flipped choice went to Python as it was, as an agent's action does."""
        if not self.reached.any():
            return self._before.choice_left
        target = self._target
        shows = self._choices | (self.reached & np.append(target.ops_with("view", "cast", "index"), False))
        left = self._differing_integers & target.is_unread & (shows & (target.parent == NONE))[target.owner]
        return self._before.choice_left or bool(left[:row].any())
