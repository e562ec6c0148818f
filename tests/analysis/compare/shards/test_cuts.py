"""Cuts against torch's own splitting, and what totals claim against the true error."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from probe.analysis.compare.shards.fits import fit_sum, fit_totals
from probe.analysis.compare.shards.placements import Split, possible_splits
from probe.analysis.shard_cuts import Cut, take
from probe.records import SUMMARY
from probe.summary.numpy_kernel import summarise


def summaries(*tensors):
    return np.frombuffer(b"".join(summarise(np.ascontiguousarray(t), "float32") for t in tensors), SUMMARY)


@given(st.integers(1, 40), st.integers(1, 6), st.integers(1, 4))
def test_a_cut_is_torchs_chunk_of_each_block(length, parts, blocks):
    whole = torch.arange(length)
    for part in range(parts):
        chunks = [block.chunk(parts) for block in whole.chunk(blocks)]
        expected = [index for chunk in chunks if part < len(chunk) for index in chunk[part].tolist()]
        assert take(whole.numpy(), (Cut(0, parts, part, blocks),)).tolist() == expected


def test_blocks_of_different_sizes_are_tried_once_they_are_declared():
    split = Split(0, 2, 1, (8, 2, 2))
    assert split not in possible_splits(0, 12, {0: 6, 1: 6}, 2, [])
    assert split in possible_splits(0, 12, {0: 6, 1: 6}, 2, [(8, 2, 2)])
    assert split.cut(1).indices(12).tolist() == [4, 5, 6, 7, 9, 11]


def test_uneven_parts_follow_each_other():
    split = next(possible_splits(0, 7, {0: 3, 1: 2, 2: 2}, 3, []))
    assert [split.cut(rank).indices(7).tolist() for rank in range(3)] == [[0, 1, 2], [3, 4], [5, 6]]


@given(st.integers(0, 1000), st.sampled_from([0.0, 0.01]))
def test_totals_bound_the_error_and_sums_estimate_it(seed, offset):
    random = np.random.default_rng(seed)
    whole, term = random.standard_normal((2, 6, 50), np.float32)
    wrong = whole + np.float32(offset) + 0.01 * random.standard_normal(whole.shape, np.float32)
    error = np.linalg.norm(wrong - whole)
    halves = fit_totals(summaries(wrong[:, :20], wrong[:, 20:]), [120, 180], summaries(whole)[0], 300, 1.0)
    assert 0 < halves.relative * np.linalg.norm(whole) <= 1.001 * error
    assert 0.6 * error < fit_sum(summaries(term, wrong - term), summaries(whole)[0], 1.0, 2**-24).likely < 1.5 * error
