import itertools

import numpy as np
import pytest
from scipy import special, stats

import mijax


def test_zhang_statistic_matches_its_digamma_formula():
    counts, p = np.array([7, 0, 2, 11]), np.array([0.4, 0.1, 0.2, 0.3])
    divergence = (
        counts / 20 * (special.digamma(np.maximum(counts, 1)) - special.digamma(20) - np.log(p))
    ).sum()
    assert mijax.goodness_of_fit_test(counts, p).statistic == pytest.approx(2 * 20 * divergence + 3)


@pytest.mark.parametrize(("statistic", "power"), [("g", 0), ("pearson", 1)])
def test_asymptotic_tests_match_scipy(statistic, power):
    counts, weights = np.array([[315, 108, 101, 32], [300, 120, 96, 40]]), np.array([9, 3, 3, 1])
    result = mijax.goodness_of_fit_test(counts, weights, statistic=statistic, method="asymptotic")
    expected = stats.power_divergence(counts, 556 * weights / 16, axis=1, lambda_=power)
    np.testing.assert_allclose((result.statistic, result.pvalue), expected)


@pytest.mark.parametrize("statistic", ["zhang", "g", "pearson"])
@pytest.mark.parametrize(("n", "p"), [(10, [0.5, 0.5]), (14, [1 / 3] * 3), (12, [0.9, 0.05, 0.03, 0.02])])
def test_calibrated_pvalues_are_multinomial_tails(n, p, statistic):
    samples = np.array([k for k in itertools.product(range(n + 1), repeat=len(p)) if sum(k) == n])
    result = mijax.goodness_of_fit_test(samples, p, statistic=statistic)
    expected = (result.statistic >= result.statistic[:, None] - 1e-9) @ stats.multinomial.pmf(samples, n, p)
    np.testing.assert_allclose(result.pvalue, expected, rtol=0.01)


def test_pvalue_is_0_1_and_nan_for_impossible_certain_and_empty_samples():
    result = mijax.goodness_of_fit_test([[5, 1], [5, 0], [0, 0]], [1, 0])
    np.testing.assert_array_equal(result.pvalue, [0, 1, np.nan])


@pytest.mark.parametrize("probabilities", [[0.5, -0.5], [0, 0], [0.2, 0.3, 0.5]])
def test_invalid_probabilities_raise(probabilities):
    with pytest.raises(mijax.InputError, match="probabilities"):
        mijax.goodness_of_fit_test([3, 4], probabilities)
