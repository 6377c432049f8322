import functools

import jax
import numpy as np
import pytest
from scipy import special, stats
from scipy.spatial.distance import cdist

import mijax
from benchmarks.continuous_models import CONFOUNDERS
from mijax.continuous.neighbor_search import make_boxes


def compute_direct_estimate(x, y, z, k):
    """The Frenzel-Pompe estimate from full distance matrices."""

    def compute_distances(*blocks):
        points = np.hstack([stats.zscore(block) for block in blocks if block.size] or blocks)
        return cdist(points, points, "chebyshev") if points.size else np.zeros((len(x), len(x)))

    radii = np.sort(compute_distances(x, y, z), axis=1)[:, k, None]
    counts = [(compute_distances(*blocks) < radii).sum(1) for blocks in ((x, z), (y, z), (z,))]
    return special.digamma(k) - np.dot([1, 1, -1], special.digamma(counts)).mean()


@pytest.mark.parametrize(
    ("n", "splits", "k"),
    [(1300, [1, 2, 3], 3), (300, [1, 2, 5], 1), (300, [2, 5, 5], 3), (200, [3, 5, 7], 8)],
)
def test_knn_mi_matches_direct_estimate(n, splits, k):
    generator = np.random.default_rng(n)
    values = generator.normal(size=(n, 7)) * np.arange(1, 8) + generator.normal(size=(n, 1))
    x, y, z, _ = np.hsplit(values, splits)
    estimate = mijax.knn_mi(x, y, given=z, vectors=True, neighbors=k, clip=False)
    assert estimate == pytest.approx(compute_direct_estimate(x, y, z, k), abs=1e-6)


@pytest.mark.parametrize("decimals", [0, 1, 8])
def test_box_counts_match_distance_matrix(decimals):
    generator = np.random.default_rng(decimals)
    points, radii = generator.normal(size=(3, 1500)).round(decimals), generator.random(1500)
    expected = (cdist(points.T, points.T, "chebyshev") <= radii[:, None]).sum(1)
    np.testing.assert_array_equal(make_boxes(points, radii, 0 * radii)[1].count_points([0, 1, 2]), expected)


def test_knn_mi_matches_gaussian_closed_forms():
    z, u, v, w = np.random.default_rng(0).normal(size=(4, 5000))
    x, y = z + u, 0.6 * u + 0.8 * v - z
    assert mijax.knn_mi(x, y, given=z) == pytest.approx(-np.log(0.8), abs=0.03)
    assert mijax.knn_mi(np.c_[u, z], np.c_[0.6 * u + 0.8 * v, z + w], vectors=True) == pytest.approx(
        np.log(2) / 2 - np.log(0.8), abs=0.04
    )
    assert mijax.knn_mi(x, u > 0, given=z, discrete_y=True) == pytest.approx(np.log(2), abs=0.06)


def test_knn_mi_given_matches_entropies_of_discrete_variables():
    x, z = np.random.default_rng(1).integers(2, size=(2, 30_000))
    assert mijax.knn_mi(x, x ^ z, given=z) == pytest.approx(np.log(2), abs=0.002)
    assert abs(mijax.knn_mi(x, x + 2 * z, given=x, clip=False)) < 0.002


def test_knn_mi_given_is_unbiased_for_rounded_values():
    x, y, z = np.random.default_rng(2).normal(size=(3, 500, 15))
    for decimals in (0, 1):
        estimates = mijax.knn_mi(
            x.round(decimals), y.round(decimals), given=z[:, 0].round(decimals), clip=False
        )
        assert abs(np.mean(np.asarray(estimates))) < 0.025


def test_knn_mi_given_agrees_under_jit_and_isolates_degenerate_columns():
    z, u, v = np.random.default_rng(3).normal(size=(3, 200))
    z[:5] = np.nan
    columns = np.c_[z + u, (z + u).round(1), 0 * u, np.nan * u, np.r_[u[1:], np.inf]]
    estimate = functools.partial(mijax.knn_mi, y=u + v)
    values = np.asarray(estimate(columns, given=z))
    np.testing.assert_array_equal(values[2:], [0, np.nan, np.nan])
    assert values[0] == mijax.knn_mi(columns[5:, 0], (u + v)[5:], given=z[5:])
    np.testing.assert_allclose(jax.jit(estimate)(columns, given=z), values, atol=2e-3)


@pytest.mark.parametrize("name", ["same sine", "jump"])
def test_conditional_test_holds_size_under_nonlinear_confounder(name):
    pvalues = [
        mijax.sample_mi_test(*CONFOUNDERS[name](*draws), given=draws[0], permutations=4, seed=seed).pvalue
        for seed, draws in enumerate(np.random.default_rng(4).normal(size=(40, 3, 100)))
    ]
    assert np.mean(np.array(pvalues) <= 0.2) < 0.36
    assert 0.48 < np.mean(pvalues) < 0.72


@pytest.mark.parametrize(
    "estimator", [None, "knn", "gaussian", "plugin", lambda x, y, given: abs(x @ y)], ids=lambda e: str(e)[:8]
)
def test_conditional_test_detects_dependence_hidden_by_confounder(estimator):
    z, u, v = np.random.default_rng(5).normal(size=(3, 300))
    x, y = CONFOUNDERS["sine and square"](z, u, u + v / 2)
    test = mijax.sample_mi_test(np.c_[x, 0 * x, np.nan * x], y, given=z, estimator=estimator, permutations=19)
    np.testing.assert_array_equal(test.pvalue, [0.05, 1, np.nan])


def test_conditional_test_is_exact_within_discrete_strata():
    x, strata = [0, 0, 1, 1] * 2, [0] * 4 + [1] * 4
    test = mijax.sample_mi_test(x, x, given=strata, estimator="plugin", permutations=999)
    # In each stratum, 2 of the 6 arrangements attain the observed MI.
    assert (test.statistic, test.pvalue) == pytest.approx((np.log(2), 1 / 9), abs=0.025)


def test_vector_test_detects_interaction():
    u, v, noise = np.random.default_rng(6).normal(size=(3, 200))
    assert (
        mijax.sample_mi_test(np.c_[u, v], np.sign(u * v) + noise / 2, vectors=True, permutations=19).pvalue
        == 0.05
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"given": np.ones(9)}, "same number of samples"),
        ({"given": np.ones((10, 2, 2))}, "samples × coordinates"),
        ({"given": list("abcdefghij")}, "given must contain real numbers"),
        ({"given": np.ones(10), "estimator": "kde"}, "conditional"),
        ({"given": np.ones(10), "estimator": lambda x, y: 0}, "conditional"),
        ({"estimator": functools.partial(mijax.knn_mi, given=np.ones(10))}, "must not bind"),
    ],
)
def test_conditional_test_raises_for_invalid_input(options, message):
    with pytest.raises(mijax.InputError, match=message):
        mijax.sample_mi_test(np.arange(10), np.arange(10), **options)


def test_conditional_test_never_permutes_across_matched_pairs():
    strata = np.arange(40) // 2
    y = np.random.default_rng(7).integers(2, size=20)[strata]
    test = mijax.sample_mi_test(y, y, given=strata, estimator="plugin", permutations=19)
    assert (test.pvalue, test.null_mean) == pytest.approx((1, test.statistic))


def test_conditional_test_does_not_reject_for_exact_functions_of_given():
    samples = np.random.default_rng(8).normal(size=(8, 100))
    pvalues = [mijax.sample_mi_test(z**2, np.exp(z), given=z, permutations=9).pvalue for z in samples]
    assert np.mean(pvalues) > 0.3
