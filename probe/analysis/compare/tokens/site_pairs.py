"""Pairs the sites of two runs: by name where the programs share names, and else by their tokens' values."""

import collections
import re
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from probe.analysis.compare.renames import NameMapping, without_wrappers
from probe.analysis.compare.tokens.matching import TokenPairs
from probe.analysis.compare.tokens.sites import Site, SiteName, geometric_mean, relative_errors

_SAMPLE = 48  # pairs of tokens
_RELATED = 0.25  # a typical error; that of unrelated tensors is above 1
_LAYER = re.compile(r"(?<![^.])\d+(?![^.])")


class SitePair(NamedTuple):
    """One site of each run."""

    target: Site
    golden: Site


def pair_sites(ours: list[Site], theirs: list[Site], tokens: TokenPairs, names: NameMapping) -> list[SitePair]:
    """In the target's order. Of the pairs that hold the same values under several names, only the first is kept."""
    if not tokens.target.size:
        return []
    partners: dict[Site, Site] = {}
    paths = {site: names.golden_path(site.name.module) for site in ours}
    paths |= {site: without_wrappers(site.name.module) for site in theirs}

    def pair_by(describe: Callable[[Site], Hashable]) -> None:
        taken = set(partners.values())
        left = _unique([site for site in ours if site not in partners], describe)
        right = _unique([site for site in theirs if site not in taken], describe)
        partners.update((site, right[key]) for key, site in left.items() if key in right)

    pair_by(lambda site: site.name._replace(module=paths[site]))
    pair_by(lambda site: site.name._replace(module=paths[site], callee="") if not site.name.is_op else site)
    by_content = dict(_pair_by_content(ours, theirs, partners, tokens))
    partners |= by_content
    partners |= dict(_pair_by_analogy(ours, theirs, by_content)) | partners
    partners |= dict(_pair_ends(ours, theirs, partners))
    distinct: dict[tuple[int, int], SitePair] = {}
    for site in ours:
        if site in partners:
            distinct.setdefault((id(site.sketches), id(partners[site].sketches)), SitePair(site, partners[site]))
    return list(distinct.values())


def _unique(sites: list[Site], describe: Callable[[Site], Hashable]) -> dict[Hashable, Site]:
    counts = collections.Counter(map(describe, sites))
    return {describe(site): site for site in sites if counts[describe(site)] == 1}


def distinct_sites(sites: list[Site]) -> list[Site]:
    """Each set of values, under the name that it has first."""
    first: dict[int, Site] = {}
    for site in sites:
        first.setdefault(id(site.sketches), site)
    return list(first.values())


def _pair_by_content(
    ours: list[Site], theirs: list[Site], known: dict[Site, Site], tokens: TokenPairs
) -> Iterator[tuple[Site, Site]]:
    """The sites that are each other's nearest, and have no partner by name.

    The typical error is a geometric mean, so a few tokens that agree are enough where a fault has spoilt the rest.
    """
    sample = np.unique(np.linspace(0, len(tokens.target) - 1, _SAMPLE).astype(int))
    taken = {id(site.sketches) for pair in known.items() for site in pair}
    left, right = distinct_sites(ours), distinct_sites(theirs)
    for width in {site.name.width for site in left if id(site.sketches) not in taken}:
        a, b = ([site for site in sites if site.name.width == width] for sites in (left, right))
        if not b:
            continue
        sampled, typical = np.stack([site.sketches[tokens.golden[sample]] for site in b]), np.zeros((len(a), len(b)))
        for at, site in enumerate(a):
            typical[at] = geometric_mean(relative_errors(site.sketches[tokens.target[sample]], sampled))
        for at, nearest in enumerate(typical.argmin(1).tolist()):
            is_mutual = typical[:, nearest].argmin() == at and typical[at, nearest] < _RELATED
            if is_mutual and taken.isdisjoint((id(a[at].sketches), id(b[nearest].sketches))):
                yield a[at], b[nearest]


def _in_layer(name: SiteName) -> tuple[SiteName, int] | None:
    """The name without the number of its layer, and that number."""
    found = _LAYER.search(name.module)
    return found and (name._replace(module=_LAYER.sub("#", name.module, 1)), int(found[0]))


def _pair_by_analogy(ours: list[Site], theirs: list[Site], known: dict[Site, Site]) -> Iterator[tuple[Site, Site]]:
    """What goes together in some layers does so in all, also where a fault has made the values unlike."""
    votes: dict[SiteName, collections.Counter[tuple[SiteName, int]]] = collections.defaultdict(collections.Counter)
    for site, partner in known.items():
        if (a := _in_layer(site.name)) and (b := _in_layer(partner.name)):
            votes[a[0]][b[0], b[1] - a[1]] += 1
    by_name = {_in_layer(site.name): site for site in theirs}
    taken = set(known.values())
    for site in ours:
        if (a := _in_layer(site.name)) and a[0] in votes:
            (name, shift), _ = votes[a[0]].most_common(1)[0]
            if (other := by_name.get((name, a[1] + shift))) is not None and other not in taken:
                yield site, other


def layer_outputs(sites: list[Site]) -> list[Site]:
    """The first output of each module whose path ends in its first number, such as `model.layers.3`."""
    first: dict[str, Site] = {}
    for site in sites:
        found = _LAYER.search(site.name.module)
        if found and found.end() == len(site.name.module) and site.name.is_output and not site.name.is_op:
            first.setdefault(site.name.module, site)
    return list(first.values())


def _pair_ends(ours: list[Site], theirs: list[Site], known: dict[Site, Site]) -> Iterator[tuple[Site, Site]]:
    """The outputs of the layers, in order, and of the models. They must agree even if nothing near them does."""
    taken = {id(site.sketches) for pair in known.items() for site in pair}
    layers = layer_outputs(ours), layer_outputs(theirs)
    ends = list(zip(*layers, strict=True)) if len(layers[0]) == len(layers[1]) else []
    results = [[site for site in distinct_sites(sites) if not site.name.is_op] for sites in (ours, theirs)]
    ends += list(zip(results[0][-1:], results[1][-1:], strict=False))
    for site, other in ends:
        if site.name.width == other.name.width and taken.isdisjoint((id(site.sketches), id(other.sketches))):
            yield site, other
