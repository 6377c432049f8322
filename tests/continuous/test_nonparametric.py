import functools
import tracemalloc

import jax
import numpy as np
import pytest
from scipy import special, stats
from sklearn.feature_selection import mutual_info_classif, mutual_info_regression

import mijax
from benchmarks.continuous_models import draw_correlated

ESTIMATORS = [mijax.kde_mi, mijax.knn_mi]


@pytest.fixture
def pair():
    return draw_correlated(np.random.default_rng(0), 0.6, 300)


def evaluate_kernels(values, width):
    return stats.norm.pdf(np.linspace(-6, 6, 300)[:, None], stats.zscore(values), width)


def compute_grid_terms(density):
    p = density / density.sum()
    return special.rel_entr(p, p.sum(0) * p.sum(1, keepdims=True) + 1e-300)


def test_kde_mi_matches_direct_sum(pair):
    x, y = pair
    estimate = functools.partial(mijax.kde_mi, ranks=False, bandwidth=0.3, grid=128)
    terms = compute_grid_terms(evaluate_kernels(x, 0.3) @ evaluate_kernels(y, 0.3).T)
    assert estimate(x, y) == pytest.approx(terms.sum(), rel=2e-3)
    weights = np.exp(-(np.linspace(-6, 6, 300)[:, None] ** 2))
    assert estimate(x, y, weight=lambda u, v: np.exp(-(u**2))) == pytest.approx(
        (terms * weights).sum(), rel=5e-3
    )
    labels = np.digitize(y, [-0.5, 1])
    mixed = compute_grid_terms(evaluate_kernels(x, 0.3) @ np.eye(3)[labels]).sum()
    assert estimate(x, np.array(["a", "b", "c"])[labels], discrete_y=True) == pytest.approx(mixed, rel=2e-3)


@pytest.mark.parametrize("discrete_y", [False, True])
@pytest.mark.parametrize("ranks", [False, True])
def test_kde_mi_is_bounded_by_entropy(discrete_y, ranks):
    mi = mijax.kde_mi([0.1, 0.2, 9.1, 9.2], [0, 0, 1, 1], discrete_y=discrete_y, ranks=ranks)
    assert 0 < mi <= np.log(2)


@pytest.mark.parametrize("neighbors", [1, 3, 10])
def test_knn_mi_matches_scikit_learn(pair, neighbors):
    x, y = pair
    expected = mutual_info_regression(x[:, None], y, n_neighbors=neighbors, random_state=0)[0]
    assert mijax.knn_mi(x, y, neighbors=neighbors) == pytest.approx(expected, rel=1e-6)
    labels = np.digitize(y, [-0.5, 0.7]) - 1
    labels[0] = 7
    expected = mutual_info_classif(x[:, None], labels, n_neighbors=neighbors, random_state=0)[0]
    assert mijax.knn_mi(x, labels, discrete_y=True, neighbors=neighbors) == pytest.approx(expected, rel=1e-6)


def test_estimators_converge_to_closed_forms_in_linear_memory():
    x, y = draw_correlated(np.random.default_rng(1), 0.6, 100_000)
    tracemalloc.start()
    values = [estimate(x, y) for estimate in (*ESTIMATORS, mijax.gaussian_mi)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(values, -np.log(0.8), atol=0.01)
    assert peak < 1e8
    for values in (x[:20_000], x[:20_000].round(2)):
        assert mijax.knn_entropy(values) == pytest.approx(stats.norm.entropy(), abs=0.03)


def test_knn_mi_is_unbiased_for_independent_tied_values():
    generator = np.random.default_rng(2)
    label = np.arange(60_000) < 30
    assert mijax.knn_mi(np.ones(60_000), label, discrete_y=True) == 0
    assert mijax.knn_mi(np.ones(60_000), label) == 0
    x, y = generator.normal(size=(2, 500, 20))
    for tied in (np.round, lambda v: v.round(1), lambda v: np.maximum(v, 1)):
        assert abs(np.mean(np.asarray(mijax.knn_mi(tied(x), tied(y), clip=False)))) < 0.025
        assert abs(np.mean(np.asarray(mijax.knn_mi(tied(x), y > 0, discrete_y=True, clip=False)))) < 0.025
    levels = generator.integers(4, size=2000)
    assert mijax.knn_mi(levels, levels) == pytest.approx(np.log(4), abs=0.01)


@pytest.mark.parametrize("estimate", ESTIMATORS)
@pytest.mark.parametrize("decimals", [1, 12])
def test_estimators_are_invariant_to_order_scale_and_incomplete_rows(pair, estimate, decimals):
    x, y = np.round(pair, decimals)
    others = [(y, x), (x[::-1], y[::-1]), (1e6 * x, 1e-6 * y), (np.r_[x, np.nan, 1], np.r_[y, 5, np.nan])]
    np.testing.assert_allclose([estimate(*other) for other in others], estimate(x, y), rtol=1e-6)


@pytest.mark.parametrize("estimate", ESTIMATORS)
@pytest.mark.parametrize("discrete_y", [False, True])
def test_estimators_isolate_degenerate_columns_eagerly_and_under_jit(pair, estimate, discrete_y):
    x, y = pair
    estimate, y = functools.partial(estimate, discrete_y=discrete_y), y.round() if discrete_y else y
    columns = np.stack([x, x.round(1), np.where(x > 1, np.nan, x), 2 * y, 0 * x, np.nan * x], 1)
    values = np.asarray(estimate(columns, y))
    np.testing.assert_array_equal(values[[0, 4, 5]], [estimate(x, y), 0, np.nan])
    assert values[3] > 1
    np.testing.assert_allclose(jax.jit(estimate)(columns, y), values, atol=2e-3)


def test_kde_mi_gradient_matches_finite_difference(pair):
    x, y = pair
    estimate, step = functools.partial(mijax.kde_mi, y=y, ranks=False), 1e-6 * y
    slope = np.asarray(jax.jit(jax.grad(estimate))(x)) @ y
    with jax.enable_x64(True):
        assert slope == pytest.approx(
            (float(estimate(x + step)) - float(estimate(x - step))) / 2e-6, rel=1e-2
        )


@pytest.mark.parametrize("estimate", ESTIMATORS)
def test_estimators_raise_for_fractional_labels(pair, estimate):
    with pytest.raises(mijax.InputError, match="discretize"):
        estimate(*pair, discrete_y=True)


@pytest.mark.parametrize(
    "estimate",
    [
        *ESTIMATORS,
        *(functools.partial(estimate, discrete_y=True) for estimate in ESTIMATORS),
        lambda x, y: mijax.knn_mi(x, y, given=x, vectors=True),
        mijax.gaussian_mi,
        functools.partial(mijax.gaussian_mi, vectors=True, copula=True),
        lambda x, y: mijax.bernoulli_mi(x, y, link="probit").mi,
    ],
)
def test_estimators_lower_for_cuda_without_host_callbacks(estimate):
    x, y = np.zeros((100, 3), np.float32), np.zeros(100, np.float32)
    module = jax.jit(estimate).trace(x, y).lower(lowering_platforms=("cuda",)).as_text()
    assert "callback" not in module
    assert "lapack" not in module


@pytest.mark.parametrize("neighbors", [1, 2, 3, 4])
@pytest.mark.parametrize("x", [np.arange(1000.0), np.linspace(-3, 7, 1000), np.arange(1000) // 2 * 0.1])
def test_knn_mi_of_labels_on_grid_is_label_entropy(x, neighbors):
    estimate = functools.partial(mijax.knn_mi, neighbors=neighbors)
    halves, quarters = np.arange(1000) // 500, np.arange(1000) // 250
    assert estimate(x, halves, discrete_y=True) == pytest.approx(np.log(2), abs=0.005)
    assert estimate(x.astype(np.float32), quarters, discrete_y=True) == pytest.approx(np.log(4), abs=0.01)
    assert estimate(x, halves) == pytest.approx(np.log(2), abs=0.005)


def test_knn_mi_of_rare_independent_labels_on_grid_is_unbiased():
    labels = np.random.default_rng(0).random((500, 60)) < 0.1
    estimates = np.asarray(mijax.knn_mi(np.arange(500), labels, discrete_y=True, clip=False))
    assert abs(estimates.mean()) < 0.01


@pytest.mark.parametrize("scale", [4, 10])
def test_knn_entropy_of_heavy_tails_follows_change_of_variables(scale):
    x = np.random.default_rng(0).normal(size=1000)
    expected = float(mijax.knn_entropy(x)) + np.log(scale) + scale * x.mean()
    for estimate in (mijax.knn_entropy, jax.jit(mijax.knn_entropy)):
        assert estimate(np.exp(scale * x).astype(np.float32)) == pytest.approx(expected, abs=0.01)


def test_knn_entropy_merges_values_that_differ_by_rounding_error():
    first, second = np.random.default_rng(0).integers(1, 30, size=(2, 1000))
    assert mijax.knn_entropy(first * 0.1 + second * 0.1) == pytest.approx(
        mijax.knn_entropy((first + second) / 10)
    )


@pytest.mark.parametrize(
    "estimate",
    [
        lambda x, y: mijax.knn_entropy(x),
        functools.partial(mijax.knn_mi, clip=False),
        lambda x, y: mijax.knn_mi(x, y > 0, discrete_y=True, clip=False),
        functools.partial(mijax.kde_mi, ranks=False),
        mijax.gaussian_mi,
        lambda x, y: mijax.bernoulli_mi(x, y > 0).mi,
    ],
)
def test_estimators_agree_between_eager_and_jit_on_extreme_inputs(pair, estimate):
    x, y = pair
    forms = [np.exp(4 * x), -np.exp(6 * x), x.round(1) + 100, x + 1e4, 1e-30 * x, 1e30 * x, np.r_[1e7, x[1:]]]
    columns, y = (
        np.stack([*forms, np.maximum(x, 0), np.argsort(np.argsort(x))], 1).astype(np.float32),
        y.astype(np.float32),
    )
    np.testing.assert_allclose(jax.jit(estimate)(columns, y), estimate(columns, y), atol=3e-3)


def test_traced_integers_keep_large_offsets_and_missing_code(pair):
    timestamps, labels = 1_700_000_000 + (20 * pair[0]).astype(int), np.where(pair[1] > 0, 10**9, 10**9 + 1)
    labels[:40] = -(2**31)

    def estimate(x, y):
        return mijax.bernoulli_mi(x, y).mi, mijax.gaussian_entropy(x)

    np.testing.assert_allclose(jax.jit(estimate)(timestamps, labels), estimate(timestamps, labels), atol=1e-4)
