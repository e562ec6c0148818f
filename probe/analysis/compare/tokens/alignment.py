"""Aligns two runs: their tokens, their sites, and the sequence and position by which each pair of tokens is known."""

import itertools
from dataclasses import dataclass

import numpy as np

from probe.analysis import settings
from probe.analysis.compare.renames import NameMapping
from probe.analysis.compare.tokens.matching import Likeness, TokenPairs, distances, match_tokens
from probe.analysis.compare.tokens.passes import Pass, kept_integers
from probe.analysis.compare.tokens.sequences import Tokens, read_tokens
from probe.analysis.compare.tokens.site_pairs import SitePair, pair_sites
from probe.analysis.compare.tokens.sites import (
    Site,
    collect_sites,
    geometric_mean,
    median,
    read_sketches,
    relative_errors,
)
from probe.dtypes import is_narrow, roundoff
from probe.records import Array
from probe.store.schema import NONE
from probe.summary.tokens import COLUMNS, SUMS

_LIKENESS_SITES = 8
_SAMPLE = 256  # pairs of tokens, by which those sites are chosen
# Tokens are alike within this many times the distance of the nearer quarter of all pairs, and within these limits.
_ALIKE_MARGIN = 4.0
_ALIKE_IN_FLOAT32 = (1e-4, 1e-3)
_ALIKE_IN_16_BITS = (1e-2, 1e-1)


@dataclass(frozen=True, eq=False)
class TokenAlignment:
    """The arrays, like those of `pairs`, are over pairs of tokens, by sequence and then by position."""

    target: Tokens
    golden: Tokens
    pairs: TokenPairs
    sequence: Array  # counted in the order in which the golden begins them
    position: Array  # within the sequence, without padding
    sites: tuple[list[Site], list[Site]]
    site_pairs: list[SitePair]
    roundoff: float  # of the coarsest format that either run computed in

    def first(self, chosen: Array) -> int:
        """Of some pairs of tokens, the one that is computed first."""
        at = np.flatnonzero(chosen)
        passes = self.golden.pass_of[self.pairs.golden[at]], self.target.pass_of[self.pairs.target[at]]
        return int(at[np.lexsort(passes)[0]])

    def scale(self, pair: SitePair) -> float:
        """The typical token's norm. Errors are relative to at least that, since large terms may cancel in one."""
        norms = pair.golden.sketches[self.pairs.golden, SUMS]
        return median(norms[np.isfinite(norms)])

    def errors(self, pair: SitePair) -> Array:
        """In a square batch no shape says which axis is the sequence, so the better reading counts."""
        ours, theirs = (
            [site.sketches[tokens], *([] if run.transposed is None else [site.sketches[run.transposed[tokens]]])]
            for site, run, tokens in zip(pair, (self.target, self.golden), self.pairs, strict=True)
        )
        errors = [relative_errors(a, b, self.scale(pair)) for a, b in itertools.product(ours, theirs)]
        return min(errors, key=lambda found: float(geometric_mean(found))) if len(errors) > 1 else errors[0]


def tokens_of(ours: list[Pass], theirs: list[Pass]) -> tuple[Tokens, Tokens] | None:
    """None if a dump does not tell which tokens its model was given."""
    ids = _ids(ours, theirs) if ours and theirs else None
    return ids and read_tokens((ours, theirs), ids)


def match_by_ids(target: Tokens, golden: Tokens) -> TokenPairs:
    """A first alignment, which needs no values."""
    nothing = (np.zeros((len(run), 0, COLUMNS), np.float32) for run in (target, golden))
    return match_tokens(target, golden, Likeness(next(nothing), next(nothing), 0.0))


def align(target: Tokens, golden: Tokens, by_ids: TokenPairs, names: NameMapping) -> TokenAlignment:
    """Sites are paired over aligned tokens, and their values then settle what the ids left open."""
    sites = collect_sites(target.passes), collect_sites(golden.passes)
    unit = max(_coarsest(target, sites[0]), _coarsest(golden, sites[1]))
    likeness = _likeness(target, golden, pair_sites(*sites, by_ids, names), by_ids, unit)
    pairs = match_tokens(target, golden, likeness)
    sequence, position = (values[pairs.golden] for values in _numbered(target, golden, pairs))
    order = np.lexsort((pairs.target, position, sequence))
    pairs = TokenPairs(pairs.target[order], pairs.golden[order])
    site_pairs = pair_sites(*sites, pairs, names)
    return TokenAlignment(target, golden, pairs, sequence[order], position[order], sites, site_pairs, unit)


def _ids(ours: list[Pass], theirs: list[Pass]) -> tuple[Array, Array] | None:
    """If a run is given embeddings, tokens with equal embeddings get equal numbers."""
    passes = [*ours, *theirs]
    have_ids = all(one.has_ids for one in passes)
    parts = [kept_integers(one.flow, one.source) if have_ids else _embeddings(one) for one in passes]
    known = [part for part in parts if part is not None]
    if len(known) < len(parts):
        return None
    if have_ids:
        ids = np.concatenate([part.ravel() for part in known])
    else:
        unit = max(roundoff(one.source.layout.dtype) for one in passes)
        ids = _clusters(np.concatenate([part.reshape(-1, COLUMNS) for part in known]), 3 * unit + 1e-5)
    return ids[: ours[-1].first + ours[-1].size], ids[ours[-1].first + ours[-1].size :]


def _embeddings(one: Pass) -> Array | None:
    slots = one.flow.outputs(int(one.flow.owner[one.source.row]))[:1] if one.has_ids else [one.source]
    sketches = read_sketches(one.flow, slots[0], one.grid) if slots else None
    return sketches if sketches is not None and sketches.size == one.size * COLUMNS else None


def _clusters(sketches: Array, tolerance: float) -> Array:
    rows, inverse = np.unique(sketches, axis=0, return_inverse=True)  # sorted by their first sum
    numbers = np.arange(len(rows))
    ends = np.searchsorted(rows[:, 0], rows[:, 0] + 2 * tolerance * rows[:, SUMS], side="right")
    for start in np.flatnonzero(ends > numbers + 1).tolist():
        window = slice(start, ends[start])
        numbers[window][relative_errors(rows[start], rows[window]) <= tolerance] = numbers[start]
    return numbers[inverse.ravel()]


def _coarsest(run: Tokens, sites: list[Site]) -> float:
    """Sketches are float32, so nothing counts as finer."""
    formats: set[str | None] = {"float32"}
    for one in {id(one.flow): one for one in run.passes}.values():
        trace = one.flow.trace
        formats |= {trace.detail(detail).get("autocast") for detail in np.unique(trace.records["detail"]).tolist()}
        lowered = settings.operand_formats(one.source.layout.device, trace.reader.settings)
        formats.add(lowered.get("matmuls", "float32"))
    return max([roundoff(name) for name in formats if name] + [site.roundoff for site in sites])


def _likeness(target: Tokens, golden: Tokens, site_pairs: list[SitePair], pairs: TokenPairs, unit: float) -> Likeness:
    """Takes sites that most tokens come by, and that hold the same thing in both runs."""
    step = max(len(pairs.target) // _SAMPLE, 1)
    ours, theirs, usable = pairs.target[::step], pairs.golden[::step], []
    for pair in site_pairs:
        errors = relative_errors(pair.target.sketches[ours], pair.golden.sketches[theirs])
        if np.isnan(errors).mean() < 0.5 and (errors < _ALIKE_IN_16_BITS[1]).any():
            usable.append(pair)
    chosen = usable[:: -max(len(usable) // _LIKENESS_SITES, 1)]
    sketches = [np.zeros((len(run), len(chosen), COLUMNS), np.float32) for run in (target, golden)]
    for at, pair in enumerate(chosen):
        sketches[0][:, at], sketches[1][:, at] = pair.target.sketches, pair.golden.sketches
    if not chosen:
        return Likeness(sketches[0], sketches[1], 0.0)
    typical = np.quantile(distances(sketches[0][ours], sketches[1][theirs]), 0.25, method="lower")
    limits = _ALIKE_IN_16_BITS if is_narrow(unit) else _ALIKE_IN_FLOAT32
    return Likeness(sketches[0], sketches[1], float(np.clip(_ALIKE_MARGIN * typical, *limits)))


def _numbered(target: Tokens, golden: Tokens, pairs: TokenPairs) -> tuple[Array, Array]:
    """The sequence and the position of each token of the golden. Where it does not say, the target may."""
    previous, partner = golden.previous.copy(), np.full(len(target) + 1, NONE)
    partner[pairs.target] = pairs.golden
    before, ours = partner[target.previous[pairs.target]], pairs.target
    is_unstated, is_shared = golden.stated[pairs.golden] == NONE, np.bincount(ours)[ours] > 1
    # Within one call the target's order is certain, and the golden's link between two calls is not.
    in_one_call = target.pass_of[target.previous[ours]] == target.pass_of[ours]
    between_calls = (previous[pairs.golden] == NONE) | (
        golden.pass_of[previous[pairs.golden]] != golden.pass_of[pairs.golden]
    )
    joins = (before != NONE) & between_calls & ~golden.is_first[pairs.golden]
    joins &= golden.pass_of[before] < golden.pass_of[pairs.golden]
    joins &= (in_one_call & ~is_shared) | (previous[pairs.golden] == NONE)
    previous[pairs.golden[joins]] = before[joins]
    cuts = is_unstated & target.is_first[ours] & np.isin(previous[pairs.golden], pairs.golden)
    previous[pairs.golden[cuts]] = NONE

    is_real = ~golden.may_be_padding
    is_real[pairs.golden] = True
    sequence, position = np.full((2, len(golden) + 1), NONE)
    has_next, count = np.zeros(len(golden) + 1, bool), 0
    for token in np.concatenate([np.zeros(0, int), *golden.pieces]).tolist():
        if not is_real[token]:
            continue
        before_it = previous[token]
        if sequence[before_it] == NONE or has_next[before_it]:
            sequence[token], count = count, count + 1
        else:
            sequence[token] = sequence[before_it]
        if sequence[before_it] != NONE:
            position[token], has_next[before_it] = position[before_it] + 1, True
        else:  # its beginning may not have been recorded
            position[token] = 0 if golden.is_first[token] else max(golden.stated[token], 0)
    return sequence, position
