import functools

import jax
import numpy as np
import pytest

import mijax
from benchmarks.continuous_models import draw_correlated


@pytest.mark.parametrize(
    "estimator", ["kde", "knn", "copula", "zhang", lambda x, y: abs(x @ y)], ids=lambda e: str(e)[:6]
)
def test_sample_mi_test_pvalue_counts_observed_statistic(estimator):
    x = np.linspace(-1, 1, 50)
    test = mijax.sample_mi_test(x, x, estimator=estimator, permutations=99)
    assert test.pvalue == 0.01
    assert test.null_mean < test.critical < test.statistic


@pytest.mark.parametrize("estimator", ["plugin", "kde", "gaussian"])
def test_sample_mi_test_counts_ties_with_observed_statistic(estimator):
    x = [0, 0, 0, 1, 1, 1]
    estimator = functools.partial(mijax.kde_mi, grid=8) if estimator == "kde" else estimator
    assert mijax.sample_mi_test(x, x, estimator=estimator, permutations=3999).pvalue == pytest.approx(
        0.1, abs=0.015
    )


@pytest.mark.parametrize(("estimator", "discrete_y"), [("kde", True), ("knn", False), ("plugin", False)])
def test_sample_mi_test_holds_size_and_agrees_with_critical_value(estimator, discrete_y):
    x, y = np.random.default_rng(0).normal(size=(2, 40, 200)).round(1)
    options = {"estimator": estimator, "discrete_y": discrete_y, "permutations": 4, "alpha": 0.2}
    tests = [
        mijax.sample_mi_test(x[:, i], y[:, i] > 0 if discrete_y else y[:, i], seed=i, **options)
        for i in range(200)
    ]
    rejected = [test.pvalue <= 0.2 for test in tests]
    assert 0.11 < np.mean(rejected) < 0.28
    assert rejected == [test.statistic > test.critical + 1e-8 for test in tests]


def test_sample_mi_test_and_interval_isolate_degenerate_columns():
    x, y = draw_correlated(np.random.default_rng(1), 0.5, 60)
    columns = np.stack([0 * x, x, np.nan * x], 1)
    test = functools.partial(mijax.sample_mi_test, y=y, permutations=19)
    np.testing.assert_array_equal(test(columns).pvalue, [1, test(x).pvalue, np.nan])
    interval = functools.partial(mijax.sample_mi_interval, y=y, resamples=10)
    np.testing.assert_array_equal(interval(columns).high, [0, interval(x).high, np.nan])


@pytest.mark.parametrize("method", ["jackknife", "bootstrap"])
def test_sample_mi_interval_standard_error_matches_gaussian_formula(method):
    x, y = draw_correlated(np.random.default_rng(2), 0.6, 3000)
    interval = mijax.sample_mi_interval(x, y, estimator="gaussian", method=method, resamples=400)
    assert interval.standard_error == pytest.approx(0.6 / np.sqrt(3000), rel=0.12)


@pytest.mark.parametrize(("estimator", "rho"), [("knn", 0.9), ("kde", 0), ("kde", 0.6), ("kde", 0.9)])
def test_sample_mi_interval_covers_despite_bias(estimator, rho):
    x, y = draw_correlated(np.random.default_rng(3), rho, (200, 20))
    interval = mijax.sample_mi_interval(x, y, estimator=estimator, resamples=20)
    expected = -np.log1p(-(rho**2)) / 2
    assert ((interval.low <= expected) & (expected <= interval.high)).sum() >= 17
    assert np.median(interval.high - interval.low) < 0.5


def test_resampling_raises_for_invalid_options():
    x = np.arange(9.0)
    with pytest.raises(mijax.InputError, match="jackknife"):
        mijax.sample_mi_interval(x, x, method="bootstrap")
    with pytest.raises(mijax.InputError, match="at least 8 samples"):
        mijax.sample_mi_interval(x[:5], x[:5])
    with pytest.raises(mijax.InputError, match="bins applies only"):
        mijax.sample_mi_test(x, x, bins=3)
    with pytest.raises(mijax.InputError, match="outside jit"):
        jax.jit(mijax.sample_mi_test)(x, x)


@pytest.mark.parametrize("estimator", ["knn", "kde", "copula", "plugin"])
def test_sample_mi_interval_is_invariant_to_monotone_transforms(estimator):
    x, y = draw_correlated(np.random.default_rng(4), 0.8, 300)
    compute_interval = functools.partial(mijax.sample_mi_interval, estimator=estimator, resamples=10)
    np.testing.assert_allclose(compute_interval(np.exp(3 * x), y**3), compute_interval(x, y))


def test_sample_mi_interval_scales_subsample_error_to_large_sample():
    x, y = draw_correlated(np.random.default_rng(5), 0.6, 12_000)
    interval = mijax.sample_mi_interval(x, y, resamples=60)
    # The standard deviation of knn_mi at this correlation is 0.023 at n = 2,000.
    assert interval.standard_error == pytest.approx(0.023 / np.sqrt(6), rel=0.3)
    assert interval.low < -np.log(0.8) < interval.high < interval.low + 0.1
