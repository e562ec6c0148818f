"""Pairs the items of two sequences in order, in about linear time."""

import bisect
import collections
from collections.abc import Callable, Hashable, Sequence

Pairs = list[tuple[int, int]]
Score = Callable[[int, int], float]  # of two positions with equal keys; 0 or less forbids the pair

_TABLE_CELLS = 10_000  # up to here the best alignment is found exactly
_WINDOW = 48
_RARE = 8
_SURE = 0.75  # the share of the best possible score from which a pair needs no second look


def align(left: Sequence[Hashable], right: Sequence[Hashable], score: Score, best_score: float) -> Pairs:
    """Only items with equal keys pair. Long stretches are cut at rare keys, then walked through a window."""
    pairs: Pairs = []
    todo = [(range(len(left)), range(len(right)), True)]
    while todo:
        a, b, may_anchor = todo.pop()
        if left[a.start : a.stop] == right[b.start : b.stop]:
            pairs += zip(a, b, strict=True)
        elif len(a) * len(b) <= _TABLE_CELLS:
            pairs += _exact(left, right, a, b, score)
        elif may_anchor and (anchors := _anchors(left, right, a, b, score)):
            pairs += anchors
            edges = [(a.start - 1, b.start - 1), *anchors, (a.stop, b.stop)]
            for (i, j), (next_i, next_j) in zip(edges, edges[1:], strict=False):  # noqa: RUF007
                # Anchoring again is worth it only where this round made real progress.
                todo.append((range(i + 1, next_i), range(j + 1, next_j), next_i - i < 0.8 * len(a)))
        else:
            pairs += _windowed(left, right, a, b, score, _SURE * best_score)
    return sorted(pairs)


def _exact(left: Sequence[Hashable], right: Sequence[Hashable], a: range, b: range, score: Score) -> Pairs:
    """Ties go to the later items, since warm-up calls come first."""
    totals = [[0.0] * (len(b) + 1) for _ in range(len(a) + 1)]
    gains: dict[tuple[int, int], float] = {}
    for row, i in enumerate(a, 1):
        above, here, key = totals[row - 1], totals[row], left[i]
        for column, j in enumerate(b, 1):
            best = max(above[column], here[column - 1])
            if key == right[j] and (gain := score(i, j)) > 0 and above[column - 1] + gain >= best:
                best = gains[row, column] = above[column - 1] + gain
            here[column] = best
    pairs, row, column = [], len(a), len(b)
    while row and column:
        if (row, column) in gains:
            row, column = row - 1, column - 1
            pairs.append((a[row], b[column]))
        elif totals[row - 1][column] >= totals[row][column - 1]:
            row -= 1
        else:
            column -= 1
    return pairs[::-1]


def _anchors(left: Sequence[Hashable], right: Sequence[Hashable], a: range, b: range, score: Score) -> Pairs:
    places: dict[Hashable, tuple[list[int], list[int]]] = collections.defaultdict(lambda: ([], []))
    for side, (keys, span) in enumerate(((left, a), (right, b))):
        for position in span:
            places[keys[position]][side].append(position)
    candidates = []
    for ours, theirs in places.values():
        if ours and theirs and max(len(ours), len(theirs)) <= _RARE:
            best, i, j = max((score(i, j), i, j) for i in ours for j in theirs)
            if best > 0:
                candidates.append((i, j))
    return _longest_increasing(sorted(candidates))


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


def _windowed(
    left: Sequence[Hashable], right: Sequence[Hashable], a: range, b: range, score: Score, sure: float
) -> Pairs:
    """For stretches with no rare key, such as one loop body many times over."""
    pairs: Pairs = []
    i, j = a.start, b.start
    while i < a.stop and j < b.stop:
        surplus = (a.stop - i) - (b.stop - j)
        if not surplus and left[i : a.stop : 64] == right[j : b.stop : 64] and left[i : a.stop] == right[j : b.stop]:
            return pairs + list(zip(range(i, a.stop), range(j, b.stop), strict=True))
        if left[i] == right[j] and score(i, j) >= sure:
            found = [(i, j)]
        elif skip := _skip_surplus(left, right, i, j, surplus, score, sure):
            found = [skip]
        else:
            found = _exact(left, right, range(i, min(i + _WINDOW, a.stop)), range(j, min(j + _WINDOW, b.stop)), score)
            found = found[: _WINDOW // 2]  # the far end of a window is aligned blind
        pairs += found
        if found:
            i, j = found[-1][0] + 1, found[-1][1] + 1
        else:
            i, j = i + _WINDOW // 2 * (surplus >= 0), j + _WINDOW // 2 * (surplus <= 0)
    return pairs


def _skip_surplus(
    left: Sequence[Hashable], right: Sequence[Hashable], i: int, j: int, surplus: int, score: Score, sure: float
) -> tuple[int, int] | None:
    """One long insertion, such as a warm-up pass, explains the whole difference in length."""
    i, j = i + max(surplus, 0), j + max(-surplus, 0)
    return (i, j) if abs(surplus) > _WINDOW // 2 and left[i] == right[j] and score(i, j) >= sure else None
