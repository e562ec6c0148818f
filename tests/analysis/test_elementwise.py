import ml_dtypes
import numpy as np
import pytest

from probe.analysis import elementwise
from probe.analysis.elementwise import IDENTICAL, agreement, error_map, histograms

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def golden(monkeypatch):
    monkeypatch.setattr(elementwise, "_BLOCK", 1000)
    return np.random.default_rng(0).normal(size=(3, 8, 20, 400)).astype(np.float32)


@pytest.mark.parametrize(
    ("where", "found"),
    [
        (np.s_[:, 5], [(1, 5, 5)]),
        (np.s_[..., 100:164], [(3, 100, 163)]),
        (np.s_[2, 7, 19, 399], [(0, 2, 2), (1, 7, 7), (2, 19, 19), (3, 399, 399)]),
        (np.s_[...], []),
    ],
    ids=["a head", "channels", "the last element", "everywhere"],
)
def test_the_map_finds_where_the_error_lies(golden, where, found):
    target = golden + np.random.default_rng(1).normal(0, 1e-5, golden.shape).astype(np.float32)
    target[where] += 0.5
    errors = error_map(target, golden)
    assert [place[:3] for place in errors.concentrations] == found
    assert errors.tiles.shape == (64, 256) and errors.tiles.max() == pytest.approx(np.abs(target - golden).max())


def test_a_small_tensor_has_a_tile_for_each_element(golden):
    x, y = golden[0, :2, :5, :7], golden[1, :2, :5, :7]
    assert error_map(x, y).tiles == pytest.approx(np.abs(x - y).reshape(10, 7))


def test_histograms_share_their_bins_and_count_what_they_leave_out(golden):
    target = golden * 2
    target[0, 0, 0, :3] = np.nan, np.inf, np.finfo(np.float32).min
    edges, counts, left_out = histograms(target, golden)
    assert left_out == (3, 0)
    assert (counts[1] == np.histogram(golden.astype(np.float64), edges)[0]).all()


def test_the_same_nan_or_mask_is_no_error_and_another_is():
    golden = np.array([1.0, np.nan, -np.inf, 0.0], np.float32)
    assert agreement(golden.astype(ml_dtypes.bfloat16), golden) == IDENTICAL
    assert not error_map(np.array([1.0, np.nan, np.finfo(np.float32).min, 0.0], np.float32), golden).tiles.any()
    found = agreement(np.array([np.nan, np.nan, -np.inf, 0.0]), golden)
    assert (found.largest_error, found.within_one_thousandth) == (np.inf, 0.75)


@pytest.mark.parametrize(
    "values",
    [np.array(2.0), np.array([True, False]), np.full(3, 2**40), np.array([[1 + 2j]]), np.full(2, np.nan)],
    ids=str,
)
def test_odd_tensors_can_be_shown(values):
    zeros = np.zeros_like(values)
    assert error_map(values, zeros).tiles.max() > 0 and agreement(values, zeros).distance > 0
    edges, counts, left_out = histograms(values, values)
    assert (np.diff(edges) > 0).all() and counts[0].sum() + left_out[0] == values.size * (1 + np.iscomplexobj(values))
