"""Tells whether tokens differ only because a router, on a near tie, sent them to other experts."""

import functools
import math
from typing import NamedTuple

import numpy as np

from probe import op_facts
from probe.analysis.compare.tokens.alignment import TokenAlignment
from probe.analysis.compare.tokens.passes import Pass
from probe.analysis.compare.tokens.site_pairs import SitePair
from probe.records import Array
from probe.store.schema import NONE
from probe.summary.tokens import CHOICES, choice_codes

_NEAR_TIE = 4.0  # times the noise of the scores that are chosen from
_MOST_FLIPPED = 0.5  # of many tokens, at one site. More is a router that chooses in another way.
_MANY = 16


class _Choices(NamedTuple):
    """What one top-k chose. The arrays are over the tokens of its pass."""

    codes: Array
    margins: Array  # at least so far the choice was from going otherwise, relative to the largest score


def are_flips(aligned: TokenAlignment, pair: SitePair, tokens: Array, noise: Array) -> bool:
    """Whether the last top-k before this site, in its layer, chose differently for each of these pairs of tokens."""
    if len(tokens) >= _MANY and tokens.mean() > _MOST_FLIPPED:
        return False
    choices = functools.cache(_choices_before)
    for token in np.flatnonzero(tokens).tolist():
        codes = set()
        for run, site, numbers in zip((aligned.target, aligned.golden), pair, aligned.pairs, strict=True):
            number = int(run.pass_of[numbers[token]])
            found, place = choices(run.passes[number], site.rows[number]), numbers[token] - run.passes[number].first
            if found is None or not 0 <= found.margins[place] <= _NEAR_TIE * noise[token]:
                return False
            codes.add(int(found.codes[place]))
        if len(codes) == 1:
            return False
    return True


def _choices_before(one: Pass, row: int) -> _Choices | None:
    flow = one.flow
    layer = end = int(flow.owner[row])
    while flow.parent[layer] != NONE and not flow.module(layer).rpartition(".")[2].isdigit():
        layer = int(flow.parent[layer])
    is_topk = flow.where_op(lambda op: op_facts.base_name(op) == "topk")
    records = one.records[(one.records <= end) & is_topk[one.records]]
    if not records.size or not flow.is_inside(record := int(records[-1]), layer):
        return None
    scores, indices, kept = flow.inputs(record)[0], flow.outputs(record)[-1], flow.trace.attachments(record)
    summary = flow.summary(scores.row)
    if "margins" not in kept or summary is None or math.prod(scores.layout.shape[:-1]) != one.size:
        return None
    if CHOICES not in kept and not flow.has_values[indices.row]:
        return None
    codes = kept[CHOICES]() if CHOICES in kept else choice_codes(flow.values(indices.row)).astype(np.int32)
    closest = kept["margins"]()
    margins = np.full(one.size, closest.max())  # those that were not kept are no closer
    margins[kept["places"]() if "places" in kept else slice(None)] = closest
    return _Choices(codes.ravel(), margins / (max(summary["max"], -summary["min"]) or 1.0))
