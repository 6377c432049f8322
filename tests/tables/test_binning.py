import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mijax
from mijax.tables.binning import compute_frequency_edges, compute_run_edges, find_distinct_values


def count_bin_sizes(values, **options):
    return np.bincount(mijax.discretize(values, **options)).tolist()


def test_discretize_gives_dominant_zero_its_own_bin():
    values = np.r_[np.zeros(17), 2.5, 5.5, 9.5]
    codes = mijax.discretize(values, bins=3)
    assert np.array_equal(codes == 0, values == 0)
    mi = mijax.mutual_information(mijax.crosstab(codes, values != 0), estimator="plugin")
    assert mi == pytest.approx(0.422709087806, rel=1e-6)


def test_discretize_separates_two_common_values():
    assert count_bin_sizes([0, 0, 0, 0, 1, 1, 1, 1, 2, 3], bins=3) == [4, 4, 2]


@pytest.mark.parametrize(
    ("values", "bins", "expected"),
    [
        (np.r_[-np.arange(1, 3), np.full(40, 0.5), np.arange(1, 59)], 4, [2, 40, 29, 29]),
        (np.r_[np.arange(30), np.full(70, 99)], 4, [10, 10, 10, 70]),
        (np.r_[-1, np.zeros(8), 1, 2, 3], 2, [9, 3]),
        (np.r_[np.zeros(10), np.arange(1, 91)], 4, [10, 30, 30, 30]),
        (np.r_[np.zeros(2), np.arange(1, 99)], 2, [50, 50]),
        (np.r_[0, 1, np.full(97, 2), 3], 4, [1, 1, 97, 1]),
        (np.r_[np.full(6, -np.inf), 1, 2, 3, np.inf], 3, [6, 2, 2]),
        (np.array([2**60, 2**60 + 1, 2**60 + 2]), 3, [1, 1, 1]),
    ],
)
def test_discretize_cuts_around_ties(values, bins, expected):
    assert count_bin_sizes(values, bins=bins) == expected


@pytest.mark.parametrize(("samples", "bins"), [(191, 10), (60, 4), (7, 7), (1000, 33)])
def test_discretize_balances_untied_bins(samples, bins):
    counts = count_bin_sizes(np.random.default_rng(0).normal(size=samples), bins=bins)
    assert len(counts) == bins
    assert max(counts) - min(counts) <= 1


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.integers(-2, 3) | st.integers(-40, 40), min_size=1, max_size=40), st.integers(1, 8))
def test_discretize_is_monotone_and_preserves_ties(values, bins):
    values = np.sort(values)
    codes = np.asarray(mijax.discretize(values, bins=bins))
    assert codes[0] == 0
    assert codes[-1] < bins
    assert set(np.diff(codes)) <= {0, 1}
    assert not np.diff(codes)[np.diff(values) == 0].any()
    distinct = len(set(values))
    assert codes[-1] + 1 == distinct if distinct <= bins else codes[-1] >= min(bins - 1, 1)
    searched = compute_run_edges(*find_distinct_values(values[None]), bins)
    assert np.array_equal(compute_frequency_edges(values[None], bins), searched)


@pytest.mark.parametrize("method", ["frequency", "width"])
def test_discretize_agrees_under_jit_and_marks_nan(method):
    rng = np.random.default_rng(1)
    data = np.c_[rng.normal(size=(50, 5)), rng.poisson([0.2, 1, 3, 9], (50, 4)), np.ones(50)].astype("f4")
    data[rng.random(data.shape) < 0.1] = np.nan
    data[:, 0] = np.nan
    eager = mijax.discretize(pd.DataFrame(data), bins=4, method=method)
    assert np.array_equal(eager < 0, np.isnan(data))
    assert np.array_equal(eager, jax.jit(lambda x: mijax.discretize(x, bins=4, method=method))(data))


def test_discretize_by_width_matches_numpy_histogram():
    values = np.r_[np.random.default_rng(2).uniform(0, 10, 200), np.arange(11)]
    assert count_bin_sizes(values, bins=5, method="width") == np.histogram(values, 5)[0].tolist()


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [(["a", "b"], {}, "crosstab"), ([], {}, "samples"), ([1, 2], {"bins": 0}, "bins must")],
)
def test_discretize_rejects_invalid_input(data, options, message):
    with pytest.raises(mijax.InputError, match=message):
        mijax.discretize(data, **options)
