"""The search for the nearest tensor, against one that looks at every pair."""

import numpy as np

from probe.analysis.compare.ports import search
from probe.store.schema import NONE


def test_it_finds_what_a_look_at_every_pair_finds():
    rng = np.random.default_rng(0)
    ours, theirs = rng.normal(size=(200, 64)), rng.normal(size=(300, 64))
    kinds, other_kinds = rng.integers(-1, 4, 200), rng.integers(-1, 3, 300)
    distances = np.linalg.norm(ours[:, None] - theirs, axis=-1)
    distances[(kinds[:, None] != other_kinds) | (kinds[:, None] < 0)] = np.inf
    found = search.nearest(kinds, ours, other_kinds, theirs)
    assert np.array_equal(found.partner, np.where(distances.min(1) < np.inf, distances.argmin(1), NONE))
    assert np.allclose(found.distance, distances.min(1))


def test_among_many_of_one_size_each_noisy_copy_is_found_in_a_window_of_fixed_size(monkeypatch):
    rng, count, windows, einsum = np.random.default_rng(0), 12_000, [], np.einsum
    theirs, order, kinds = rng.normal(size=(count, 64)), rng.permutation(count), np.zeros(count, int)
    ours = theirs[order] + 0.03 * rng.normal(size=theirs.shape)
    monkeypatch.setattr(np, "einsum", lambda formula, a, b: windows.append(len(a)) or einsum(formula, a, b))
    assert np.array_equal(search.nearest(kinds, ours, kinds, theirs).partner, order)
    assert max(windows) < count / 4
