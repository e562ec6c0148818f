"""Pairs the items of two sequences in order, in about linear time."""

import bisect
import collections
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

Pairs = list[tuple[int, int]]

_TABLE_CELLS = 10_000  # up to here the best alignment is found exactly
_WINDOW = 48
_RARE = 8


@dataclass(frozen=True)
class Aligner:
    """Aligns two sequences, in which only items with equal keys may pair.

    A short stretch is aligned exactly. A long one is first cut at anchors, which are pairs that are sure to be right.
    If it has none, it is aligned a window at a time.
    """

    keys: tuple[Sequence[Hashable], Sequence[Hashable]]
    score: Callable[[int, int], float]  # of two positions with equal keys; 0 or less forbids the pair
    fingerprint: Callable[[int, int], Hashable]  # of a side and a position; mostly equal for true partners

    def pairs(self) -> Pairs:
        left, right = self.keys
        pairs: Pairs = []
        todo = [(range(len(left)), range(len(right)), True)]
        while todo:
            a, b, may_anchor = todo.pop()
            if left[a.start : a.stop] == right[b.start : b.stop]:
                pairs += zip(a, b, strict=True)
            elif len(a) * len(b) <= _TABLE_CELLS:
                pairs += self._exact(a, b)
            elif may_anchor and (anchors := max(self._rare_keys(a, b), self._same_content(a, b), key=len)):
                pairs += anchors
                for (i, j), (k, m) in itertools.pairwise([(a.start - 1, b.start - 1), *anchors, (a.stop, b.stop)]):
                    if k > i + 1 and m > j + 1:  # anchoring again is worth it only after real progress
                        todo.append((range(i + 1, k), range(j + 1, m), k - i < 0.8 * len(a)))
            else:
                pairs += self._windowed(a, b)
        return sorted(pairs)

    def _exact(self, a: Sequence[int], b: Sequence[int]) -> Pairs:
        """The alignment with the best total score. Ties go to the later items, since warm-up calls come first."""
        left, right = self.keys
        totals = [[0.0] * (len(b) + 1) for _ in range(len(a) + 1)]
        paired: set[tuple[int, int]] = set()
        for row, i in enumerate(a, 1):
            above, here = totals[row - 1], totals[row]
            for column, j in enumerate(b, 1):
                here[column] = max(above[column], here[column - 1])
                gain = self.score(i, j) if left[i] == right[j] else 0.0
                if gain > 0 and above[column - 1] + gain >= here[column]:
                    here[column] = above[column - 1] + gain
                    paired.add((row, column))
        pairs, row, column = [], len(a), len(b)
        while row and column:
            if (row, column) in paired:
                row, column = row - 1, column - 1
                pairs.append((a[row], b[column]))
            elif totals[row - 1][column] >= totals[row][column - 1]:
                row -= 1
            else:
                column -= 1
        return pairs[::-1]

    def _rare_keys(self, a: range, b: range) -> Pairs:
        """A key's occurrences are aligned together, since the two that look most alike may be of two micro-batches."""
        anchors = []
        for ours, theirs in self._places(a, b, lambda side, at: self.keys[side][at]):
            if max(len(ours), len(theirs)) <= _RARE and (pairs := self._exact(ours, theirs)):
                is_whole = len(pairs) == len(ours) == len(theirs)
                anchors += pairs if is_whole else [max(pairs, key=lambda pair: (self.score(*pair), pair))]
        return _longest_increasing(sorted(anchors))

    def _same_content(self, a: range, b: range) -> Pairs:
        places = self._places(a, b, lambda side, at: (self.keys[side][at], self.fingerprint(side, at)))
        return _longest_increasing(sorted((i[0], j[0]) for i, j in places if len(i) == len(j) == 1))

    @staticmethod
    def _places(a: range, b: range, name: Callable[[int, int], Hashable]) -> list[tuple[list[int], list[int]]]:
        """For each name that both sides have, its positions in each."""
        found: tuple[dict[Hashable, list[int]], ...] = collections.defaultdict(list), collections.defaultdict(list)
        for side, span in enumerate((a, b)):
            for position in span:
                found[side][name(side, position)].append(position)
        return [(ours, found[1][key]) for key, ours in found[0].items() if key in found[1]]

    def _windowed(self, a: range, b: range) -> Pairs:
        """For a stretch without anchors, such as one loop body many times over, on values that have parted."""
        (left, right), pairs = self.keys, []
        i, j = a.start, b.start
        while i < a.stop and j < b.stop:
            ours, theirs = range(i, min(i + _WINDOW, a.stop)), range(j, min(j + _WINDOW, b.stop))
            alike = left[ours.start : ours.stop] == right[theirs.start : theirs.stop]
            # The far end of a window is aligned blind, so it is left for the next.
            found = (list(zip(ours, theirs, strict=True)) if alike else self._exact(ours, theirs))[: _WINDOW // 2]
            pairs += found
            if found:
                i, j = found[-1][0] + 1, found[-1][1] + 1
            elif a.stop - i >= b.stop - j:
                i += _WINDOW // 2
            else:
                j += _WINDOW // 2
        return pairs


def _longest_increasing(pairs: Pairs) -> Pairs:
    ends: list[int] = []
    last: list[int] = []
    previous = []
    for index, (_, j) in enumerate(pairs):
        length = bisect.bisect_left(ends, j)
        previous.append(last[length - 1] if length else -1)
        ends[length : length + 1], last[length : length + 1] = [j], [index]
    chain, index = [], last[-1] if last else -1
    while index >= 0:
        chain.append(pairs[index])
        index = previous[index]
    return chain[::-1]
