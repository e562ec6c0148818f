"""Finds which token of one run is which of the other.

Ids repeat, so a token is known by the ids before it. The run with fewer pieces is laid out as the *reference*, one
sequence after another. Each piece of the other run is then placed where its ids fit, and where it begins a sequence or
goes on from a token that is placed already. Values decide between places that fit equally, as when many sequences share
a prompt, and vouch for a place that nothing else does. They never rule out the place that follows from the ids, so a
fault cannot hide by being left unaligned.
"""

import collections
from typing import NamedTuple

import numpy as np

from probe.analysis.compare.tokens.sequences import Tokens
from probe.analysis.compare.tokens.sites import geometric_mean, relative_errors
from probe.analysis.dataflow import groups
from probe.records import Array
from probe.store.schema import NONE

_NO_CHANCE = 3  # ids in a row that reach from the start of a piece to an end
_MUCH_NEARER = 4.0


class TokenPairs(NamedTuple):
    """Tokens of the target, and their partners in the golden. A token may have several, as a shared prompt's do."""

    target: Array
    golden: Array


class Likeness(NamedTuple):
    """Each run's sketches at a few sites through the depth of the model, by token, and how near is alike."""

    target: Array
    golden: Array
    tolerance: float


def distances(ours: Array, theirs: Array) -> Array:
    """The mean error over the sites of a `Likeness` that both have. Inf if there is none."""
    errors = np.minimum(relative_errors(ours, theirs), 2.0)
    counts = np.count_nonzero(~np.isnan(errors), axis=-1)
    return np.where(counts > 0, np.nansum(errors, axis=-1) / np.maximum(counts, 1), np.inf)


def match_tokens(target: Tokens, golden: Tokens, likeness: Likeness) -> TokenPairs:
    if len(target.pieces) >= len(golden.pieces):
        return TokenPairs(*_Matcher(target, golden, likeness.target, likeness.golden, likeness.tolerance).pairs())
    theirs, ours = _Matcher(golden, target, likeness.golden, likeness.target, likeness.tolerance).pairs()
    return TokenPairs(ours, theirs)


class _Reference:
    """A run's sequences, end to end. The arrays are over places in that order, with a spare."""

    def __init__(self, run: Tokens) -> None:
        chains = run.chains()
        self.tokens = np.concatenate([np.zeros(0, int), *chains])
        self.ids = np.append(run.ids[self.tokens], [NONE])
        lengths = np.array([len(chain) for chain in chains], int)
        self.chain_end = np.repeat(np.cumsum(lengths), lengths)
        self.begins = np.append(run.previous[self.tokens] == NONE, True)
        # Where a call began or ended inside a chain, the run's own link may be wrong. Single tokens prove nothing.
        long = [piece for piece in run.pieces if len(piece) >= _NO_CHANCE]
        self.may_begin = self.begins | np.append(np.isin(self.tokens, [piece[0] for piece in long]), True)
        self.may_end = self.may_begin | np.append(run.may_be_padding[self.tokens], True)  # just before this place
        self.may_end[1:] |= np.isin(self.tokens, [piece[-1] for piece in long])
        self.by_id = {int(self.ids[places[0]]): places for places in groups(self.ids[:-1])}
        # Tokens with the same ids up to and including their own share a prefix, and so their values.
        prefixes: dict[tuple[int, int], int] = {}
        self.prefix, self.prefix_before, before = np.zeros(len(self.ids), int), np.zeros(len(self.ids), int), 0
        for place, (value, begins) in enumerate(zip(self.ids[:-1].tolist(), self.begins.tolist(), strict=False)):
            self.prefix_before[place] = before = 0 if begins else before
            self.prefix[place] = before = prefixes.setdefault((before, value), len(prefixes) + 1)

    def lengths(self, places: Array, ids: Array) -> Array:
        """For how many of these ids each place fits, within its chain."""
        limits, lengths = np.minimum(self.chain_end[places] - places, len(ids)), np.ones(len(places), int)
        start, alive = 1, np.flatnonzero(limits > 1)
        while alive.size:
            offsets = np.arange(start, min(start + min(start, 256), len(ids)))
            fits = self.ids.take(places[alive, None] + offsets, mode="clip") == ids[offsets]
            lengths[alive] += np.logical_and.accumulate(fits & (offsets < limits[alive, None]), axis=1).sum(1)
            start += len(offsets)
            alive = alive[(lengths[alive] == start) & (limits[alive] > start)]
        return lengths


class _Fits(NamedTuple):
    """Places in the reference at which a piece's ids fit. The arrays are over these."""

    places: Array
    lengths: Array  # how many ids fit there
    follows: Array  # both begin a sequence there, or go on from the same ids
    ends: Array  # the ids fit until the piece or the reference's sequence ends
    is_alike: Array  # the first token has the same values


class _Matcher:
    """Places the pieces of one run in the other."""

    def __init__(self, run: Tokens, other: Tokens, ours: Array, theirs: Array, tolerance: float) -> None:
        self._run, self._other, self._reference = run, other, _Reference(other)
        self._ours, self._theirs, self._tolerance = ours, theirs[self._reference.tokens], tolerance
        self._place = np.full(len(run) + 1, NONE)  # for each token, and a spare
        self._is_guess = np.zeros(len(run), bool)
        self._is_taken = np.zeros(len(self._reference.ids), bool)
        self._is_reached = np.zeros(len(self._reference.ids) + 1, bool)  # by prefix

    def pairs(self) -> tuple[Array, Array]:
        by_pass = collections.defaultdict(list)
        for piece in self._run.pieces:
            by_pass[self._run.pass_of[piece[0]]].append(piece)
        for pieces in by_pass.values():
            for may_guess in (False, True):  # so that a guess takes no place from a piece that is sure of it
                for piece in pieces:
                    self._place_piece(piece, may_guess=may_guess)
        tokens = np.flatnonzero(self._place != NONE)
        places = self._place[tokens]
        is_kept = ~self._is_guess[tokens] | ~np.isin(places, places[~self._is_guess[tokens]])
        tokens, places = self._with_shared_prefixes(tokens[is_kept], places[is_kept])
        tokens, places = self._under_the_same_weights(tokens, places)
        partners = self._reference.tokens[places]
        is_padding = self._run.may_be_padding[tokens] & self._other.may_be_padding[partners]
        is_padding &= self._distances(tokens, places) > self._tolerance
        return tokens[~is_padding], partners[~is_padding]

    def _distances(self, tokens: Array | int, places: Array) -> Array:
        return distances(self._ours[tokens], self._theirs[places])

    def _place_piece(self, piece: Array, *, may_guess: bool) -> None:
        at = 0
        while at < len(piece):
            fits = None if self._place[piece[at]] != NONE else self._fits(piece, at)
            best = None if fits is None else self._best(fits, piece, at, may_guess=may_guess)
            if fits is None or best is None:
                at += 1
                continue
            places = fits.places[best] + np.arange(fits.lengths[best])
            tokens = piece[at : at + len(places)]
            self._place[tokens], self._is_guess[tokens] = places, may_guess and not fits.follows[best]
            self._is_taken[places] = self._is_reached[self._reference.prefix[places]] = True
            at += len(places)

    def _fits(self, piece: Array, at: int) -> _Fits | None:
        """The places at which the ids of a piece fit, from this token on."""
        run, reference, token = self._run, self._reference, int(piece[at])
        places = reference.by_id.get(int(run.ids[token]))
        if places is None:
            return None
        is_alike, before = self._distances(token, places) <= self._tolerance, self._place[run.previous[token]]
        if before != NONE:
            follows = reference.prefix_before[places] == reference.prefix[before]
        else:
            may_be_first = run.previous[token] == NONE and (run.is_first[token] or run.stated[token] == NONE)
            follows = reference.begins[places] & may_be_first
        is_tried = is_alike | (follows & (before != NONE))
        if not run.may_be_padding[token]:
            is_tried |= reference.may_begin[places] | (at == 0 or before != NONE)
        if not is_tried.any():
            return None
        places, is_alike, follows = places[is_tried], is_alike[is_tried], follows[is_tried]
        lengths = reference.lengths(places, run.ids[piece[at:]])
        ends = np.append(run.may_be_padding[piece], True)[at + lengths] | reference.may_end[places + lengths]
        return _Fits(places, lengths, follows, ends, is_alike)

    def _best(self, fits: _Fits, piece: Array, at: int, *, may_guess: bool) -> int | None:
        """Without `may_guess`, values must vouch for the place."""
        reference, token, (places, lengths, follows, ends, is_alike) = self._reference, int(piece[at]), fits
        is_free = ~self._is_taken[places]
        ends_alike = self._distances(piece[at + lengths - 1], places + lengths - 1) <= self._tolerance
        # Sequences that begin alike and then part have the same values there only if no token sees a later one.
        is_valid = is_alike & (follows | (ends & ends_alike))
        if may_guess:
            has_footing = at == 0 or self._place[piece[at - 1]] != NONE
            resumes = self._is_reached[reference.prefix_before[places]] & has_footing
            is_whole = (lengths >= _NO_CHANCE) & ((at == 0) | reference.may_begin[places])
            is_valid |= ends & (follows | (is_free & (resumes | is_whole)))
        elif lengths[is_valid].max(initial=0) < lengths[ends & (lengths >= _NO_CHANCE)].max(initial=0):
            return None  # more of the ids fit elsewhere
        if not is_valid.any():
            return None
        # In a geometric mean, the layers before a fault still tell which place is the right one.
        errors = relative_errors(self._ours[token], self._theirs[places])
        distance = geometric_mean(np.maximum(errors, self._tolerance / _MUCH_NEARER**2))
        is_near = distance <= _MUCH_NEARER * distance[is_valid & (lengths == lengths[is_valid].max())].min()
        is_in_position = self._other.stated[reference.tokens[places]] == self._run.stated[token]
        preferences = (
            is_valid,
            lengths,
            is_free & (lengths >= _NO_CHANCE),
            is_near,
            is_free & follows,
            is_free & is_in_position,
            follows,
        )
        return int(np.lexsort((places, distance, *(-np.asarray(key, int) for key in reversed(preferences))))[0])

    def _with_shared_prefixes(self, tokens: Array, places: Array) -> tuple[Array, Array]:
        """Adds the reference's further copies of a prefix, which the other run computed only once."""
        reference, weights = self._reference, _weights(self._other)[self._reference.tokens]
        kinds = reference.prefix[:-1] * (weights.max(initial=0) + 1) + weights
        placed = dict(zip(kinds[places].tolist(), tokens.tolist(), strict=True))
        partners = np.array([placed.get(kind, NONE) for kind in kinds.tolist()], int)
        is_placed = np.isin(np.arange(len(kinds)), places)
        is_copy = (partners != NONE) & ~is_placed
        if not self._run.from_cache.any() and not self._other.from_cache.any():
            # A whole sequence has its copy's values in any model. A prefix must show that it has.
            ends_placed = (is_placed | is_copy)[reference.chain_end - 1]
            is_copy &= ends_placed | (self._distances(partners, np.arange(len(kinds))) <= self._tolerance)
        return np.append(tokens, partners[is_copy]), np.append(places, np.flatnonzero(is_copy))

    def _under_the_same_weights(self, tokens: Array, places: Array) -> tuple[Array, Array]:
        """A trainer may put the same tokens through a reference model, or again after an update. The nearest counts."""
        weights = _weights(self._run)[tokens]
        if len(np.unique(weights)) < 2:
            return tokens, places
        kinds = weights * len(self._other.passes) + _weights(self._other)[self._reference.tokens[places]]
        distance, typical = np.minimum(self._distances(tokens, places), 2.0), np.zeros(len(tokens))
        for members in groups(kinds):
            typical[members] = distance[members].mean()
        least = np.full(len(self._is_taken), np.inf)
        np.minimum.at(least, places, typical)
        return tokens[typical <= least[places]], places[typical <= least[places]]


def _weights(run: Tokens) -> Array:
    """For each token, the number of the set of weights that its pass ran with."""
    return np.asarray(np.unique([one.weights for one in run.passes], return_inverse=True)[1][run.pass_of])
