"""Finds the first site at which some tokens are further apart than the noise that has reached it explains.

No rule for an op applies here, since a site sees only a module's ends. The noise is measured instead: it is what the
sites just before show, for the same token or for the typical one, and at least one rounding.
"""

import collections
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from probe.analysis.compare.tokens.alignment import TokenAlignment
from probe.analysis.compare.tokens.passes import Pass
from probe.analysis.compare.tokens.routing import are_flips
from probe.analysis.compare.tokens.site_pairs import SitePair
from probe.analysis.compare.tokens.sites import Site, median
from probe.records import Array
from probe.store.schema import NONE

# Four sums overstate one token's error by up to 3 times in a large dump, and a module may amplify it by as much again.
# The median of many tokens is known well, so the margin falls from the first figure towards the second.
_MARGIN_OF_ONE, _MARGIN_OF_MANY = 12.0, 4.0
# Among more tokens than this, an odd one is amplified further, as where an attention sink forms. The margin of a token
# then grows with the fourth root of their number, unless its neighbour differs too.
_FEW_TOKENS = 64
_FLOAT32_NOISE = 4e-6  # what long sums in another order give, in the model and in the sketch
_WINDOW = 12  # sites, or most of a layer
_ELEVATED = 3.0  # times the noise: enough to count a token as affected, once a fault is certain
_ABRUPT = 4.0  # a fall of the error from one site to the next that no weighting explains


class Fault(NamedTuple):
    """Where the runs part."""

    at: int  # among the pairs of sites
    errors: Array  # over the pairs of tokens
    noise: Array
    affected: Array  # the pairs of tokens that differ there


@dataclass
class TokenBlame:
    """What the walk through the sites found."""

    fault: Fault | None = None
    rewritten: list[SitePair] = field(default_factory=list)  # they differ, and what is made from them does not
    flipped: int = 0  # pairs of tokens for which a near tie came out differently


def blame_tokens(aligned: TokenAlignment) -> TokenBlame:
    found, noise = TokenBlame(), _Noise(aligned)
    earlier: collections.deque[Fault] = collections.deque(maxlen=2 * _WINDOW)
    for at, pair in enumerate(aligned.site_pairs):
        errors, level = aligned.errors(pair), noise.level()
        beyond = noise.beyond(errors, level)
        if beyond.any() and _vanishes(aligned, at, beyond, noise):
            found.rewritten.append(pair)
            continue
        if beyond.any() and not are_flips(aligned, pair, beyond, level):
            found.fault = _earliest(aligned, [*earlier, Fault(at, errors, level, beyond)])
            break
        earlier.append(Fault(at, errors, level, beyond))
        noise.add(errors, flipped=beyond)
    found.flipped = int(noise.has_flipped.sum())
    return found


def _margin(tokens: int) -> float:
    return _MARGIN_OF_MANY + (_MARGIN_OF_ONE - _MARGIN_OF_MANY) / math.sqrt(tokens)


class _Noise:
    """The error that rounding has given each pair of tokens so far."""

    def __init__(self, aligned: TokenAlignment) -> None:
        self._sequence, self._floor = aligned.sequence, max(aligned.roundoff, _FLOAT32_NOISE)
        self._recent: collections.deque[Array] = collections.deque(maxlen=_WINDOW)
        self._margin_alone = _MARGIN_OF_ONE * max(len(aligned.sequence) / _FEW_TOKENS, 1.0) ** 0.25
        self.has_flipped = np.zeros(len(aligned.sequence), bool)
        # A fault that is too small to show in one token may show in all those that have something in common.
        pairs = aligned.pairs
        from_cache = aligned.target.from_cache[pairs.target] | aligned.golden.from_cache[pairs.golden]
        self._groups = [np.arange(len(from_cache)), np.flatnonzero(from_cache)]

    def add(self, errors: Array, flipped: Array) -> None:
        self.has_flipped |= flipped
        if (errors > 0).any():  # equal tables of angles say nothing on the noise
            self._recent.append(np.minimum(errors, 2.0))

    def level(self) -> Array:
        if not self._recent:
            return np.full(len(self._sequence), self._floor)
        squares = np.square(self._recent)
        own = np.sqrt(np.nansum(squares, axis=0) / np.maximum(np.count_nonzero(~np.isnan(squares), axis=0), 1))
        level = np.maximum(own, max(median(own), self._floor))
        if self.has_flipped.any():  # later tokens attend to one that has flipped
            offsets = 4.0 * self._sequence
            inherited = np.maximum.accumulate(np.where(self.has_flipped, own, 0.0) + offsets) - offsets
            level = np.maximum(level, inherited / 2)
        return np.asarray(level)

    def beyond(self, errors: Array, level: Array) -> Array:
        ratios = errors / level
        beyond = ratios > _MARGIN_OF_ONE
        is_one_of_two = beyond[1:] & beyond[:-1] & (self._sequence[1:] == self._sequence[:-1])
        beyond = np.append(is_one_of_two, False) | np.append(False, is_one_of_two) | (ratios > self._margin_alone)
        for group in self._groups:
            if (count := int(np.count_nonzero(~np.isnan(ratios[group])))) and median(ratios[group]) > _margin(count):
                beyond[group] |= ratios[group] > _ELEVATED
        return np.asarray(beyond)


def _earliest(aligned: TokenAlignment, sites: list[Fault]) -> Fault:
    """The last of these sites has tokens that surely differ. Taken together, they may show it at an earlier one."""
    certain = sites[-1].affected
    margin = _margin(int(certain.sum()))
    shown = (site for site in sites if not site.affected.any() and median((site.errors / site.noise)[certain]) > margin)
    first = next((site for site in shown if _leads_to(aligned, site.at, sites[-1].at, certain)), sites[-1])
    ratios = first.errors / first.noise
    if first is not sites[-1]:
        certain = certain & (ratios > _ELEVATED)
    # The first token that differs may do so only a little. It counts if all from there to a certain one stand out.
    affected, is_elevated = certain.copy(), ratios > _ELEVATED
    follows = np.append(aligned.sequence[1:] == aligned.sequence[:-1], False)
    for order in (range(len(affected) - 2, -1, -1), range(len(affected) - 1)):
        for at in order:
            if follows[at] and is_elevated[at] and is_elevated[at + 1]:
                affected[at] = affected[at + 1] = affected[at] or affected[at + 1]
    return first._replace(affected=affected)


def _leads_to(aligned: TokenAlignment, start: int, end: int, tokens: Array) -> bool:
    return end in _descendants(aligned, start, tokens)


def _vanishes(aligned: TokenAlignment, at: int, tokens: Array, noise: _Noise) -> bool:
    """Whether a difference is gone all at once in what is made from it, so that the programs only spell things apart.

    Rotary positions with another offset are such a case, and so is a sum that one program has yet to complete. An error
    that is merely small beside a residual stream keeps its absolute size, and does not vanish.
    """
    level, before = noise.level(), aligned.site_pairs[at]
    for later in _descendants(aligned, at, tokens):
        pair = aligned.site_pairs[later]
        errors, errors_before = aligned.errors(pair), aligned.errors(before)
        if np.isnan(errors[tokens]).all():
            continue
        if noise.beyond(errors, level).any():
            before = pair
            continue
        if median((errors / level)[tokens]) > _ELEVATED:
            return False
        if pair.target.name.width == before.target.name.width:
            errors, errors_before = errors * aligned.scale(pair), errors_before * aligned.scale(before)
        return _ABRUPT * median(errors[tokens]) < median(errors_before[tokens])
    return False


def pass_of_site(aligned: TokenAlignment, site: Site, token: int) -> tuple[Pass, int]:
    """The target's pass that has this pair of tokens, and the site's row in it."""
    number = int(aligned.target.pass_of[aligned.pairs.target[token]])
    return aligned.target.passes[number], site.rows[number]


def _descendants(aligned: TokenAlignment, at: int, tokens: Array) -> Iterator[int]:
    """The later pairs of sites whose tensors are made from this one's, in the pass of the first of these tokens."""
    token = int(tokens.argmax())
    one, row = pass_of_site(aligned, aligned.site_pairs[at].target, token)
    flow, number, has_ops = one.flow, int(aligned.target.pass_of[aligned.pairs.target[token]]), one.has_ops
    made = {row, int(flow.origin[row])} - {NONE}
    around, record = set(), int(flow.owner[row])
    while record != NONE and flow.parent[record] != NONE:  # a kernel that goes unseen breaks the chain of origins
        if record != flow.owner[row] or not flow.is_output[row]:
            around.add(record)
        record = int(flow.parent[record])
    pending = collections.deque(one.records[one.records >= flow.owner[min(made)]].tolist())
    for later in range(at + 1, len(aligned.site_pairs)):
        if (wanted := aligned.site_pairs[later].target.rows.get(number)) is None:
            continue
        while pending and pending[0] <= flow.owner[wanted]:
            _, middle, end = rows = flow.records[pending[0]][["first_input", "first_output", "end"]].item()
            if pending.popleft() in around or not made.isdisjoint(flow.origin[rows[0] : middle].tolist()):
                made.update(range(middle, end))
        origin = int(flow.origin[wanted])
        if wanted in made or origin in made or (origin == NONE and not has_ops and not flow.is_output[wanted]):
            yield later
