"""What a run itself says about its sequences: masks, positions and boundaries, and which call goes on from which.

These are hints. Any of them may be missing, or be the very fault, so `matching` has the last word.
"""

import collections
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from probe.analysis.compare.tokens.passes import Pass, counts_up, is_integer, kept_integers
from probe.records import Array
from probe.store.schema import NONE

_Integers = dict[tuple[str, str], Array]  # what the modules of a pass were given, by module and slot


@dataclass(frozen=True, eq=False)
class Tokens:
    """The tokens of one run. The arrays are over all of them, padding included."""

    passes: list[Pass]
    grids: list[Array]  # for each pass, its tokens by row of the batch and column
    ids: Array
    pass_of: Array
    stated: Array  # the position that the model was given, or NONE
    is_masked: Array
    may_be_padding: Array  # it has the id of padding and lies at an end of a row, in a batch with no known mask
    pieces: list[Array]  # the stretches of a row that belong to one sequence, in the order of execution
    previous: Array  # the token before it in its sequence, or NONE
    is_first: Array  # it is known to begin a sequence

    def __len__(self) -> int:
        return len(self.ids)

    def place(self, token: int) -> tuple[int, int]:
        """Its row of the batch and its column."""
        row, column = np.argwhere(self.grids[self.pass_of[token]] == token)[0].tolist()
        return row, column

    @functools.cached_property
    def transposed(self) -> Array | None:
        """For each token, the one across the diagonal if its grid is square, or itself. None if no grid is square."""
        squares = [grid for grid in self.grids if grid.shape[0] == grid.shape[1] > 1]
        tokens = np.arange(len(self))
        for grid in squares:
            tokens[grid] = grid.T
        return tokens if squares else None

    @functools.cached_property
    def from_cache(self) -> Array:
        """The tokens of the pieces that go on from an earlier pass."""
        found = np.zeros(len(self), bool)
        for piece in self.pieces:
            found[piece] = self.previous[piece[0]] != NONE
        return found

    def chains(self) -> list[Array]:
        """The sequences, as the run itself links them. What may be padding before one is a chain of its own."""
        chains: list[list[Array]] = []
        ending_at: dict[int, list[Array]] = {}
        for piece in self.pieces:
            chain = ending_at.pop(int(self.previous[piece[0]]), None)
            if chain is None:
                chains.append(chain := [])
            chain.append(piece)
            ending_at[int(piece[-1])] = chain
        return [np.concatenate(chain) for chain in chains]


def read_tokens(passes: tuple[list[Pass], list[Pass]], ids: tuple[Array, Array]) -> tuple[Tokens, Tokens]:
    """Of both runs, since one may show which axis of the other is the sequence, and which id is padding."""
    given = [_integers(one) for one in passes[0]], [_integers(one) for one in passes[1]]
    grids = _oriented(passes, ids, [_readings(*run) for run in zip(passes, given, strict=True)])
    hints = [_Hints(*run) for run in zip(passes, grids, ids, given, strict=True)]
    padding = hints[0].padding_ids() | hints[1].padding_ids()
    return _linked(hints[0], padding), _linked(hints[1], padding)


def _readings(passes: list[Pass], given: list[_Integers]) -> list[bool]:
    """Whether a run's grids may be batch first (False) and sequence first (True), going by the run alone."""
    for one, integers in zip(passes, given, strict=True):
        for (_, slot), values in integers.items():
            if "pos" in slot and values.shape == one.grid and values.ndim == 2 and min(values.shape) > 1:
                down, across = ((np.diff(values, axis=axis) == 1).mean() for axis in (0, 1))
                if down != across:
                    return [bool(down > across)]
    shapes = {one.grid for one in passes}
    decodes_rows = any(
        len(shape) == 2 and shape[1] > 1 and shape[0] > 1 and (shape[0], 1) in shapes for shape in shapes
    )
    return [False] if decodes_rows else [False, True]


def _oriented(
    passes: tuple[list[Pass], list[Pass]], ids: tuple[Array, Array], readings: list[list[bool]]
) -> tuple[list[Array], list[Array]]:
    """Batch first, unless the runs share more pairs of neighbouring ids if one or both are read sequence first."""

    def grids(side: int, is_transposed: bool) -> list[Array]:
        raw = (np.arange(one.first, one.first + one.size).reshape(one.grid) for one in passes[side])
        return [np.atleast_2d(grid.T if is_transposed else grid) for grid in raw]

    def neighbours(side: int, is_transposed: bool) -> set[int]:
        values = (ids[side][grid] for grid in grids(side, is_transposed))
        return {pair for rows in values for pair in (rows[:, :-1] << 32 | rows[:, 1:]).ravel().tolist()}

    found = {(side, choice): neighbours(side, choice) for side in (0, 1) for choice in readings[side]}
    choices = itertools.product(*readings)
    best = max(choices, key=lambda c: len(found[0, c[0]] & found[1, c[1]]) / (1 + 0.25 * sum(c)))
    return grids(0, best[0]), grids(1, best[1])


class _Hints:
    """The masks, positions and boundaries of one run, over its tokens."""

    def __init__(self, passes: list[Pass], grids: list[Array], ids: Array, given: list[_Integers]) -> None:
        self.passes, self.grids, self.ids = passes, grids, ids
        self.stated = np.full(len(ids), NONE)
        self.is_masked, self.has_mask, self.begins = np.zeros((3, len(ids)), bool)
        for key in _position_keys(given, grids):
            for one, grid, integers in zip(passes, grids, given, strict=True):
                if key in integers and (values := _fitted(integers[key], grid, one)) is not None:
                    self.stated[grid] = np.where(self.stated[grid] == NONE, values, self.stated[grid])
        for one, grid, integers in zip(passes, grids, given, strict=True):
            self._read_mask(one, grid, integers)
            self._read_boundaries(grid, integers)

    def _read_mask(self, one: Pass, grid: Array, integers: _Integers) -> None:
        for (_, slot), values in integers.items():
            if "mask" not in slot or values.ndim != 2 or len(values) != len(grid) or values.shape[1] < grid.shape[1]:
                continue
            is_zero, ids = values[:, -grid.shape[1] :] == 0, self.ids[grid]
            if "attention_mask" in slot:
                is_hidden = is_zero
            elif "key_padding_mask" in slot:
                is_hidden = ~is_zero
            elif is_zero.all() or not is_zero.any() or grid.shape[1] == 1:
                continue
            else:  # its name does not say which way round it is, or that it is of padding at all
                is_hidden = min(is_zero, ~is_zero, key=lambda chosen: len(np.unique(ids[chosen])))
                if len(np.unique(ids[is_hidden])) > 1:
                    continue
            self.is_masked[grid], self.has_mask[grid] = is_hidden, True
            return

    def _read_boundaries(self, grid: Array, integers: _Integers) -> None:
        """From the running sums of lengths that come with flattened sequences."""
        for (_, slot), values in integers.items():
            is_sums = values.ndim == 1 and values[0] == 0 and values[-1] == grid.size and (np.diff(values) >= 0).all()
            if is_sums and len(grid) == 1 and "pos" not in slot:
                self.begins[grid[0, values[values < grid.size]]] = True

    def rows(self) -> Iterator[tuple[int, int, Array]]:
        """The number of each row's pass, its own number, and its tokens that no mask hides."""
        for number, grid in enumerate(self.grids):
            for row, tokens in enumerate(grid):
                if (shown := tokens[~self.is_masked[tokens]]).size:
                    yield number, row, shown

    def may_hide_padding(self, number: int) -> bool:
        """Whether a pass has rows to make equally long, and no mask that is known."""
        return min(self.grids[number].shape) > 1 and not self.has_mask[self.passes[number].first]

    def padding_ids(self) -> set[int]:
        """The id under the masks, or else one that is repeated at the ends of rows and hardly stands inside them."""
        if len(hidden := np.unique(self.ids[self.is_masked])) == 1:
            return {int(hidden[0])}
        at_ends: collections.Counter[int] = collections.Counter()
        for tokens in (tokens for number, _, tokens in self.rows() if self.may_hide_padding(number)):
            for values in (self.ids[tokens], self.ids[tokens[::-1]]):
                if 1 < (length := _run_length(values == values[0])) < len(values):
                    at_ends[int(values[0])] += length
        return {value for value, count in at_ends.most_common(1) if 2 * count > np.count_nonzero(self.ids == value)}


def _integers(one: Pass) -> _Integers:
    """Each once, although every layer may be given it. The ids themselves are left out."""
    flow, found, seen = one.flow, _Integers(), set()
    with flow.trace.reader.opened():
        for record in one.modules:
            for slot in filter(is_integer, flow.inputs(record)):
                digest = flow.digests[slot.row]
                is_ids = digest == flow.digests[one.source.row] and "mask" not in slot.name and "pos" not in slot.name
                if (
                    is_ids
                    or (slot.name, digest) in seen
                    or len(slot.layout.shape) not in (1, 2)
                    or not slot.layout.size
                ):
                    continue
                seen.add((slot.name, digest))
                if (values := kept_integers(flow, slot)) is not None:
                    found[flow.module(record), slot.name] = values
    return found


def _position_keys(given: list[_Integers], grids: list[Array]) -> list[tuple[str, str]]:
    """The arguments that are called positions, or that count up like them. The likeliest come first."""
    keys: dict[tuple[str, str], None] = {}
    for integers, grid in zip(given, grids, strict=True):
        for key, values in integers.items():
            fits = values.size in (grid.size, grid.shape[1]) and values.size > 2
            if "mask" not in key[1] and ("pos" in key[1] or (fits and counts_up(values))):
                keys[key] = None
    return sorted(keys, key=lambda key: ("cache" in key[1], "pos" not in key[1]))


def _fitted(values: Array, grid: Array, one: Pass) -> Array | None:
    """By row and column."""
    if values.size == grid.size:
        is_like_ids = values.shape == one.grid or values.ndim == 1
        return np.asarray(values.ravel()[grid - one.first] if is_like_ids else values.reshape(grid.shape))
    return np.broadcast_to(values.ravel(), grid.shape) if values.size == grid.shape[1] else None


def _run_length(holds: Array) -> int:
    """How many are true before the first that is not."""
    return len(holds) if holds.all() else int(holds.argmin())


class _End(NamedTuple):
    """The last token so far of a sequence."""

    token: int
    pass_number: int
    row: int


def _linked(hints: _Hints, padding: set[int]) -> Tokens:
    count = len(hints.ids)
    previous, is_first, may_be_padding = np.full(count, NONE), np.zeros(count, bool), np.zeros(count, bool)
    has_padding_id, pieces, linker = np.isin(hints.ids, list(padding)), [], _Linker(hints)
    for number, row, tokens in hints.rows():
        left = 0
        if hints.may_hide_padding(number):
            right = _run_length(has_padding_id[tokens[::-1]])
            left = 0 if hints.passes[number].reads_earlier_pass else _run_length(has_padding_id[tokens])
            may_be_padding[tokens[:left]] = may_be_padding[tokens[len(tokens) - right :]] = True
        row_pieces = linker.split(number, tokens, left)
        for piece in row_pieces:
            previous[piece[1:]] = piece[:-1]
            previous[piece[0]], is_first[piece[0]] = linker.link(number, row, piece, is_alone=len(row_pieces) == 1)
        pieces += row_pieces
    pass_of = np.repeat(np.arange(len(hints.passes)), [one.size for one in hints.passes])
    described = (hints.passes, hints.grids, hints.ids, pass_of, hints.stated, hints.is_masked)
    return Tokens(*described, may_be_padding, pieces, previous, is_first)


class _Linker:
    """Follows the sequences of a run from pass to pass."""

    def __init__(self, hints: _Hints) -> None:
        self._hints = hints
        stated = hints.stated[(hints.stated != NONE) & ~hints.is_masked]
        self._origin = int(stated.min()) if stated.size and stated.min() <= 2 else 0  # RoBERTa counts from 2
        self._by_position: dict[int, list[_End]] = collections.defaultdict(list)  # the next one
        self._by_row: dict[tuple[int, int], _End] = {}

    def split(self, number: int, tokens: Array, padding: int) -> list[Array]:
        """`padding` counts the tokens at the start that may be padding."""
        hints = self._hints
        stated, begins = hints.stated[tokens], hints.begins[tokens]
        if not begins.any() and stated[0] != NONE:
            is_padding = (np.diff(stated) == 0) & (np.diff(hints.ids[tokens]) == 0) & (stated[1:] <= self._origin)
            begins[1:] = (np.diff(stated) != 1) & ~is_padding
            begins[0] = True
            # Two sequences that are decoded side by side in one flat row may be one position apart.
            for at in range(1, len(tokens) if number and len(hints.grids[number]) == 1 else 0):
                if begins[at - 1] and stated[at - 1] > self._origin:
                    begins[at] |= any(end.pass_number == number - 1 for end in self._by_position[stated[at]])
        begins[1:padding] = False
        begins[padding : padding + 1] = True
        return np.split(tokens, np.flatnonzero(begins[1:]) + 1)

    def link(self, number: int, row: int, piece: Array, *, is_alone: bool) -> tuple[int, bool]:
        """The token that a piece goes on from, and whether it is known to go on from none."""
        hints, stated = self._hints, int(self._hints.stated[piece[0]])
        grid, has_past = hints.grids[number], hints.passes[number].reads_earlier_pass
        waiting = [end for end in self._by_position[stated] if end.pass_number < number]
        end = max(waiting, key=lambda end: (end.pass_number, end.row == row), default=None)
        is_first = stated == self._origin or (has_past is False and stated == NONE)
        if hints.is_masked[grid[row, 0]] and end is None:
            is_first = True
        elif end is None and not is_first and is_alone and number and len(hints.grids[number - 1]) == len(grid):
            end = self._by_row.get((number - 1, row)) if has_past or len(piece) == 1 else None
        if end is not None:
            if end in (others := self._by_position[int(hints.stated[end.token]) + 1]):
                others.remove(end)
            self._by_row.pop((end.pass_number, end.row), None)
        self._by_row[number, row] = last = _End(int(piece[-1]), number, row)
        if stated != NONE:
            self._by_position[int(hints.stated[last.token]) + 1].append(last)
        return (NONE if end is None else end.token), is_first
