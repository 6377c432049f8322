"""Sums of entropies, and the Grassberger and NSB estimators, against direct implementations."""

import typing

import jax
import numpy as np
import pytest
from scipy import integrate, special, stats

import mijax
from mijax.estimators.definitions import NAMED_ESTIMATORS, EstimatorName


def compute_grassberger(counts):
    k = counts[counts > 0]
    g = special.digamma(k) + (-1.0) ** k * (special.digamma((k + 1) / 2) - special.digamma(k / 2)) / 2
    return np.log(k.sum()) - k @ g / k.sum()


def compute_nsb(counts):
    """Integrate over the prior mean entropy, with the likelihood as a product of rising factorials."""
    size, n = len(counts), counts.sum()
    values, repeats = np.unique_counts(counts)
    beta = np.geomspace(1e-12, 1e9, 8000)[:, None]
    log_likelihood = sum(r * np.log(beta + np.arange(k)).sum(1) for k, r in zip(values, repeats, strict=True))
    log_likelihood -= np.log(size * beta + np.arange(n)).sum(1)
    prior_mean = (special.digamma(size * beta + 1) - special.digamma(beta + 1))[:, 0]
    cells, total = values + beta, n + size * beta
    means = (cells / total * (special.digamma(total + 1) - special.digamma(cells + 1))) @ repeats
    weights = np.exp(log_likelihood - log_likelihood.max())
    return integrate.trapezoid(weights * means, prior_mean) / integrate.trapezoid(weights, prior_mean)


def compute_zhang(counts):
    k = counts[counts > 0]
    return special.digamma(k.sum()) - k @ special.digamma(k) / k.sum()


@pytest.mark.parametrize(
    ("estimator", "compute_entropy", "pseudocount"),
    [
        ("plugin", stats.entropy, 0),
        ("zhang", compute_zhang, 0),
        ("laplace", stats.entropy, 1),
        ("grassberger", compute_grassberger, 0),
    ],
)
def test_decompositions_equal_sums_of_entropies(estimator, compute_entropy, pseudocount):
    stack = np.random.default_rng(0).poisson(2, (2, 2, 3, 4))

    def sum_entropies(stack, **coefficients):
        axes = "wxyz"[1 - stack.ndim :]
        return [
            sum(
                c * compute_entropy(np.einsum(f"{axes}->{kept}", table + pseudocount).ravel())
                for kept, c in coefficients.items()
            )
            for table in stack
        ]

    options = {"estimator": estimator}
    with jax.enable_x64(True):
        for actual, expected in [
            (mijax.entropy(stack[:, 0, 0], **options), sum_entropies(stack[:, 0, 0], z=1)),
            (mijax.conditional_entropy(stack[0], **options), sum_entropies(stack[0], yz=1, y=-1)),
            (
                mijax.conditional_entropy(stack[0], given="columns", **options),
                sum_entropies(stack[0], yz=1, z=-1),
            ),
            (mijax.total_correlation(stack, **options), sum_entropies(stack, x=1, y=1, z=1, xyz=-1)),
            (
                mijax.total_correlation(stack[None], variables=4, **options),
                sum_entropies(stack[None], w=1, x=1, y=1, z=1, wxyz=-1),
            ),
            (
                jax.jit(lambda counts: mijax.interaction_information(counts, **options))(stack),
                sum_entropies(stack, xy=1, xz=1, yz=1, x=-1, y=-1, z=-1, xyz=-1),
            ),
        ]:
            np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize(
    "counts",
    [
        [4, 2, 3, 0, 2, 4, 0, 0, 2, 1, 1],
        [1, 0],
        [9, 0, 0],
        [1] * 20 + [0] * 980,
        [300, 290, 310],
        [5, 2, 1, 1] * 80 + [0] * 5000,
    ],
    ids=len,
)
def test_nsb_matches_numerical_integration(counts):
    counts = np.array(counts)
    expected = compute_nsb(counts)
    assert mijax.entropy(counts, estimator="nsb") == pytest.approx(expected, rel=1e-5)
    if len(counts) == 1000:
        assert jax.jit(lambda k: mijax.entropy(k, estimator="nsb"))(counts) == pytest.approx(
            expected, rel=1e-4
        )


def test_nsb_converges_to_plugin_at_large_n():
    counts = np.array([5, 3, 2]) * 10**8
    assert mijax.entropy(counts, estimator="nsb") == pytest.approx(stats.entropy(counts), rel=1e-4)


def test_nsb_counts_only_given_categories_in_long_stacks():
    counts = np.tile([3, 1, 1] + [0] * 34, (1000, 1))
    np.testing.assert_allclose(mijax.entropy(counts, estimator="nsb"), compute_nsb(counts[0]), rtol=1e-4)


def test_estimator_name_type_lists_only_registered_names():
    assert set(typing.get_args(EstimatorName)) <= set(NAMED_ESTIMATORS)


def test_total_correlation_rejects_table_with_too_few_axes():
    with pytest.raises(mijax.InputError, match="variables=3"):
        mijax.total_correlation(np.ones((2, 2)))
