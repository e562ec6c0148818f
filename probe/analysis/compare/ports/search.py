"""Finds the nearest tensor of the other run, by sketch or by statistics, in time that is about linear."""

from typing import NamedTuple

import numpy as np

from probe.analysis.dataflow import groups
from probe.records import SUMMARY, Array
from probe.store.schema import NONE

_BLOCK = 512
_WINDOW = 1024  # how far to look on each side; among fewer tensors of one size, the search is exact


class Nearest(NamedTuple):
    """For each tensor of one run, the nearest of the other."""

    partner: Array  # NONE if the other run has no tensor of its kind
    distance: Array


def nearest(kinds: Array, points: Array, other_kinds: Array, other_points: Array) -> Nearest:
    """By Euclidean distance, among points of the same kind. A negative kind takes no part.

    Points that are near each other are near in the sum of their coordinates. So both sides are sorted by that, and
    each block of one is held against a window of the other.
    """
    found = Nearest(np.full(len(kinds), NONE), np.full(len(kinds), np.inf))
    others = {int(other_kinds[members[0]]): members for members in groups(other_kinds)}
    for members in groups(kinds):
        if kinds[members[0]] < 0 or int(kinds[members[0]]) not in others:
            continue
        ours, our_keys = _sorted(members, points)
        theirs, their_keys = _sorted(others[int(kinds[members[0]])], other_points)
        places = their_keys.searchsorted(our_keys)
        blocks = np.arange(len(ours)) // _BLOCK + places // _BLOCK
        for block in groups(blocks):
            window = theirs[max(places[block[0]] - _WINDOW, 0) : places[block[-1]] + _WINDOW]
            a, b = points[ours[block]].astype(np.float64), other_points[window].astype(np.float64)
            best = (np.einsum("ij,ij->i", b, b) - 2 * a @ b.T).argmin(axis=1)
            found.partner[ours[block]] = window[best]
            found.distance[ours[block]] = np.linalg.norm(a - b[best], axis=1)
    return found


def _sorted(members: Array, points: Array) -> tuple[Array, Array]:
    keys = points[members].sum(axis=1, dtype=np.float64)
    order = np.argsort(keys, kind="stable")
    return members[order], keys[order]


def profiles(summaries: Array, sizes: Array, *, is_weight: Array | bool = False) -> Array:
    """Four numbers for each tensor that do not depend on the order of its elements.

    They are scaled so that two profiles are about as far apart as their tensors are in relative terms. That is one
    draw of a random figure and no bound, since unrelated tensors can have like statistics. The sum of an activation
    gets more room, because the rounding of a weight shifts every token alike.
    """
    norm, total = summaries["norm"], summaries["mean"] * sizes
    extent = np.maximum(summaries["max"], 0) - np.minimum(summaries["min"], 0)
    with np.errstate(all="ignore"):
        middle = (summaries["max"] + summaries["min"]) / extent
        columns = (
            np.log(norm),
            total / (norm * np.where(is_weight, 1.0, sizes**0.25) + np.abs(total)),
            np.log(extent),
            middle / 2,
        )
    return np.asarray(np.nan_to_num(np.stack(columns, axis=-1), nan=0.0, posinf=1e3, neginf=-1e3))


def joined(summaries: Array, sizes: Array) -> Array:
    """The statistics of the tensors along the last axis, as if they were one."""
    whole = np.zeros(summaries.shape[:-1], SUMMARY)
    whole["max"], whole["min"] = summaries["max"].max(axis=-1), summaries["min"].min(axis=-1)
    whole["mean"] = (summaries["mean"] * sizes).sum(axis=-1) / sizes.sum(axis=-1)
    whole["norm"] = np.linalg.norm(summaries["norm"], axis=-1)
    return whole
