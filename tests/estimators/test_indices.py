"""Scaled mutual information, diversity indices and divergences."""

import itertools
import math

import jax
import numpy as np
import pytest
from scipy import sparse, special, stats
from sklearn import metrics

import mijax


@pytest.mark.parametrize("average", ["arithmetic", "geometric", "min", "max"])
@pytest.mark.parametrize("n", [12, 300, 30_000])
def test_normalized_and_adjusted_mi_match_scikit_learn(average, n):
    generator = np.random.default_rng(n)
    x = generator.choice(3, n, p=[0.6, 0.3, 0.1])
    y = np.where(generator.random(n) < 0.3, x, generator.integers(4, size=n))
    table = mijax.crosstab(x, y)
    with jax.enable_x64(True):
        normalized, adjusted = (f(table, average=average) for f in (mijax.normalized_mi, mijax.adjusted_mi))
        assert normalized == pytest.approx(metrics.normalized_mutual_info_score(x, y, average_method=average))
        assert adjusted == pytest.approx(metrics.adjusted_mutual_info_score(x, y, average_method=average))


@pytest.mark.parametrize("function", [mijax.normalized_mi, mijax.adjusted_mi, mijax.joe_coefficient])
def test_association_with_constant_is_zero(function):
    assert function([[999], [1]]) == 0
    assert function([[1000]]) == 0


def test_joe_coefficient_matches_closed_form():
    expected = 1 - math.exp(-2 * 0.1308120359411)
    assert mijax.joe_coefficient([[3, 1], [1, 3]], estimator="plugin") == pytest.approx(expected)


@pytest.mark.parametrize("order", [1, 2, 5])
def test_entropic_moments_and_integer_tsallis_orders_are_unbiased(order):
    n, p = 7, np.array([0.5, 0.3, 0.2])
    samples = np.array([k for k in itertools.product(range(n + 1), repeat=3) if sum(k) == n])
    pmf = stats.multinomial.pmf(samples, n, p)
    assert pmf @ mijax.entropic_moment(samples, order) == pytest.approx((p * (1 - p) ** order).sum())
    tsallis = (1 - (p ** (order + 1)).sum()) / order
    assert pmf @ mijax.tsallis_entropy(samples, order + 1) == pytest.approx(tsallis)


def test_entropic_moment_is_nan_unless_sample_size_exceeds_order():
    assert np.isnan(mijax.entropic_moment([2, 1], 3))


@pytest.mark.parametrize("order", [0, 0.5, 2, 300])
def test_plugin_diversity_indices_match_closed_forms(order):
    p = np.array([0.5, 0.3, 0.2])
    renyi = special.logsumexp(order * np.log(p)) / (1 - order)
    counts = [50, 30, 0, 20]
    assert mijax.renyi_entropy(counts, order, estimator="plugin", base=2) == pytest.approx(
        renyi / math.log(2)
    )
    assert mijax.hill_number(counts, order, estimator="plugin") == pytest.approx(math.exp(renyi))


def test_kl_divergence_matches_formulas():
    counts, reference = np.array([[5, 0, 2, 9], [1, 1, 0, 0]]), np.array([3, 4, 0, 6])
    n = counts.sum(1, keepdims=True)
    cross = special.digamma(reference.sum() + 1) - special.digamma(reference + 1)
    own = special.digamma(n) - special.digamma(np.maximum(counts, 1))
    zhang = (counts / n * (cross - own)).sum(1)
    np.testing.assert_allclose(mijax.kl_divergence(counts, reference), zhang, rtol=1e-6)
    plugin = stats.entropy(counts, reference, axis=1)
    assert plugin[0] == np.inf
    np.testing.assert_allclose(mijax.kl_divergence(counts, reference, estimator="plugin"), plugin, rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mijax.kl_divergence([1, 2], [1, 2, 3]), "same categories"),
        (lambda: mijax.renyi_entropy([1, 2], -1), "order"),
        (lambda: mijax.entropic_moment([1, 2], 1.5), "order"),
        (lambda: mijax.normalized_mi([[1, 2]], average="median"), "average"),
        (lambda: mijax.dirichlet_prior(-1), "pseudocount"),
    ],
)
def test_indices_reject_invalid_options(call, message):
    with pytest.raises(mijax.InputError, match=message):
        call()


@pytest.mark.parametrize("average", ["arithmetic", "geometric", "min", "max"])
def test_adjusted_mi_is_one_for_matching_labellings(average):
    for table in (np.eye(2), np.pad(np.eye(7)[::-1], 1), np.diag([2] + [1] * 300), sparse.eye_array(10**5)):
        assert mijax.adjusted_mi(table, average=average) == 1
    assert mijax.adjusted_mi([[1, 1, 0], [0, 0, 1]], average=average) == 0
