import functools

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import mijax
from benchmarks.continuous_models import draw_correlated


@pytest.fixture
def vectors():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(60, 2))
    return x, x @ generator.normal(size=(2, 3)) + 2 * generator.normal(size=(60, 3))


def compute_half_log_det(*matrices):
    return np.linalg.slogdet(np.cov(np.hstack(matrices).T, bias=True))[1] / 2


@pytest.mark.parametrize("scale", [1, 1e6, 1e-200, 1e200])
def test_gaussian_mi_is_scale_invariant(scale):
    with jax.enable_x64(True):
        mi = mijax.gaussian_mi(np.array([1, 2, 3, 4]) * scale, [2, 1, 4, 3])
    assert float(mi) == pytest.approx(0.2231435513142, rel=1e-12)


def test_gaussian_mi_isolates_degenerate_columns():
    x = np.array([1.0, 2, 3, 4])
    columns = np.stack([0 * x + 0.1, 2 * x, [2, 1, 4, 3], np.nan * x, [1, np.inf, 2, 3]], 1)
    for estimate in (mijax.gaussian_mi, jax.jit(mijax.gaussian_mi)):
        np.testing.assert_allclose(estimate(columns, x), [0, np.inf, 0.2231435513, np.nan, np.nan], rtol=1e-5)
    np.testing.assert_allclose(mijax.gaussian_test(columns, x).pvalue, [1, 0, 0.4, np.nan, np.nan])


def test_gaussian_mi_of_vectors_matches_determinants(vectors):
    x, y = vectors
    expected = compute_half_log_det(x) + compute_half_log_det(y) - compute_half_log_det(x, y)
    assert mijax.gaussian_mi(x, y, vectors=True) == pytest.approx(expected, rel=1e-6)
    redundant = np.c_[x, x.sum(1), np.ones(60)]
    assert mijax.gaussian_mi(y, redundant, vectors=True) == pytest.approx(expected, rel=1e-6)
    assert mijax.gaussian_test(y, redundant, vectors=True).dof == 6
    entropy = stats.multivariate_normal(cov=np.cov(y.T, bias=True)).entropy()
    assert mijax.gaussian_entropy(y, vectors=True) == pytest.approx(entropy, rel=1e-6)
    np.testing.assert_allclose(mijax.gaussian_entropy(y), stats.norm(scale=y.std(0)).entropy(), rtol=1e-6)


def test_gaussian_mi_gradient_matches_finite_difference(vectors):
    x, y = vectors
    gradient = jax.jit(jax.grad(lambda x: mijax.gaussian_mi(x, y, vectors=True)))(x)
    step = np.zeros_like(x)
    step[3, 1] = 1e-5
    up, down = (compute_half_log_det(x + s) - compute_half_log_det(x + s, y) for s in (step, -step))
    assert gradient[3, 1] == pytest.approx((up - down) / 2e-5, rel=1e-3)


def test_canonical_correlations_and_gaussian_test_match_statsmodels(vectors):
    from statsmodels.multivariate.cancorr import CanCorr

    reference = CanCorr(*vectors)
    np.testing.assert_allclose(mijax.canonical_correlations(*vectors), reference.cancorr, rtol=1e-6)
    wilks = reference.corr_test().stats_mv.loc["Wilks' lambda"]
    assert mijax.gaussian_test(*vectors, vectors=True).pvalue == pytest.approx(
        wilks["Pr > F"], rel=1e-6, abs=0
    )
    asymptotic = mijax.gaussian_test(*vectors, vectors=True, method="asymptotic")
    assert asymptotic.pvalue == pytest.approx(stats.chi2.sf(-60 * np.log(wilks["Value"]), 6), rel=1e-6, abs=0)
    error = mijax.gaussian_interval(*vectors, vectors=True).standard_error
    assert error == pytest.approx(np.sqrt((reference.cancorr**2).sum() / 60))


def test_gaussian_test_matches_pearson_without_underflow():
    x, y = draw_correlated(np.random.default_rng(1), 0.3, 30)
    assert mijax.gaussian_test(x, y).pvalue == pytest.approx(stats.pearsonr(x, y).pvalue)
    strong = mijax.gaussian_test(*draw_correlated(np.random.default_rng(1), 0.9, 5000))
    assert strong.log_pvalue == pytest.approx(-strong.statistic / 2, rel=0.01)


def test_gaussian_mi_copula_uses_mean_ranks():
    x, y = draw_correlated(np.random.default_rng(2), 0.7, 200)
    x = x.round(1)
    r = np.corrcoef(stats.norm.ppf(stats.rankdata([x, y], axis=1) / 201))[0, 1]
    assert mijax.gaussian_mi(np.exp(9 * x), y**3, copula=True) == pytest.approx(
        -np.log1p(-r * r) / 2, rel=1e-6
    )


def test_gaussian_test_and_interval_hold_size_and_coverage():
    generator = np.random.default_rng(3)
    x, y = generator.standard_cauchy((2, 20, 5000))
    assert 0.04 < (mijax.gaussian_test(x, y, copula=True).pvalue <= 0.05).mean() < 0.06
    for rho in (0, 0.2, 0.9):
        interval, expected = (
            mijax.gaussian_interval(*draw_correlated(generator, rho, (100, 4000))),
            -np.log1p(-(rho**2)) / 2,
        )
        assert 0.93 < ((interval.low <= expected) & (expected <= interval.high)).mean() < 0.98


def test_prediction_bound_is_the_residual_variance_of_normal_samples():
    x, y = draw_correlated(np.random.default_rng(4), 0.6, 100)
    mi = mijax.gaussian_mi(x, 3 * y)
    bound = mijax.prediction_bound(entropy=mijax.gaussian_entropy(3 * y), mi=mi)
    assert bound == pytest.approx(np.polyfit(x, 3 * y, 1, full=True)[1][0] / 100, rel=1e-5)
    assert mijax.information_r2(mi) == pytest.approx(np.corrcoef(x, y)[0, 1] ** 2, rel=1e-5)


def test_gaussian_mi_accepts_nullable_and_masked_arrays():
    for x in (pd.Series([1, 2, None, 3, 4], dtype="Int64"), np.ma.masked_equal([1, 2, 9, 3, 4], 9)):
        assert mijax.gaussian_mi(x, [2, 1, 7, 4, 3], base=2) == pytest.approx(0.2231435513 / np.log(2))


@pytest.mark.parametrize("estimate", [mijax.gaussian_mi, mijax.kde_mi, mijax.knn_mi, mijax.bernoulli_mi])
@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ([1, 2, 3, 4, 5], [0, 1, 0, 1], "same number of samples"),
        ([1, 2], [0, 1], "at least"),
        (list("abcd"), [0, 1, 0, 1], "real numbers"),
        ([[1, 2], [3], [4], [5]], [0, 1, 0, 1], "rectangular"),
        (np.ones((5, 2)), np.ones((5, 3)), "do not broadcast"),
        (np.ones((5, 0)), np.ones(5), "no variables"),
    ],
)
def test_estimators_raise_for_invalid_input(estimate, x, y, message):
    with pytest.raises(mijax.InputError, match=message):
        estimate(x, y)


def test_gaussian_mi_given_matches_determinants(vectors):
    x, y = vectors
    z = np.random.default_rng(5).normal(size=(60, 2)) + x[:, :1]

    def compute_expected(x, y, z):
        return (
            compute_half_log_det(x, z)
            + compute_half_log_det(y, z)
            - compute_half_log_det(x, y, z)
            - compute_half_log_det(z)
        )

    estimate = functools.partial(mijax.gaussian_mi, given=np.c_[z, z.sum(1), np.ones(60)])
    assert estimate(x, y, vectors=True) == pytest.approx(compute_expected(x, y, z), rel=1e-6)
    assert estimate(z[:, 0], y[:, 0]) == 0
    columns = np.c_[y[:, 0], np.r_[np.nan, y[1:, 1]]]
    expected = [compute_expected(x[i:, :1], y[i:, i : i + 1], z[i:]) for i in range(2)]
    np.testing.assert_allclose(estimate(columns, x[:, 0]), expected, rtol=1e-6)


def test_gaussian_test_given_matches_regression_f_test(vectors):
    import statsmodels.api as sm

    x, y = vectors
    expected = sm.OLS(y[:, 0], sm.add_constant(np.c_[x, y[:, 1:]])).fit().f_test(np.eye(5)[1:3]).pvalue
    test = mijax.gaussian_test(x, y[:, 0], given=y[:, 1:], vectors=True)
    assert (test.pvalue, test.dof) == pytest.approx((expected, 2), rel=1e-8, abs=0)


@pytest.mark.parametrize("function", [mijax.gaussian_test, mijax.gaussian_interval])
@pytest.mark.parametrize("is_conditional", [False, True])
def test_gaussian_inference_under_jit_and_vmap_matches_eager(function, is_conditional):
    x, noise, z = np.random.default_rng(6).normal(size=(3, 4, 50, 2))
    y = x + np.array([5, 1, 1e-3, 1])[:, None, None] * noise
    x[3] = np.nan

    def analyze(x, y, z):
        return function(x, y, given=z, vectors=True) if is_conditional else function(x, y)

    expected = np.stack([analyze(*arrays) for arrays in zip(x, y, z, strict=True)], 1)
    np.testing.assert_allclose(jax.jit(jax.vmap(analyze))(x, y, z), expected, rtol=1e-3, atol=1e-6)
