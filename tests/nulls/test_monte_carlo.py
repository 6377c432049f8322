"""Monte Carlo p-values, critical values and chi-square tails, eagerly and under jit."""

import jax
import numpy as np
import pytest
from scipy import special, stats

import mijax
from mijax.nulls.monte_carlo import check_resample_count, compute_critical_value, compute_monte_carlo_pvalue
from mijax.nulls.tails import chi2_logsf, chi2_logsf_on_device


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit])
def test_monte_carlo_pvalue_counts_ties_and_nan_resamples(transform):
    resampled = np.tile([[0.1], [0.3], [np.nan], [np.inf]], 4)
    pvalues = transform(compute_monte_carlo_pvalue)(np.array([0.1 + 0.2, 0.4, np.inf, np.nan]), resampled)
    np.testing.assert_allclose(pvalues, [4 / 5, 3 / 5, 3 / 5, np.nan], rtol=1e-6)


def test_critical_value_is_infinite_with_too_few_resamples():
    assert compute_critical_value(np.arange(99.0), 0.05) == 94
    assert compute_critical_value(np.arange(18.0), 0.05) == np.inf


def test_resample_count_above_the_limit_raises():
    with pytest.raises(mijax.InputError, match="permutations must be"):
        check_resample_count("permutations", 10**12)


@pytest.mark.parametrize("function", [chi2_logsf, chi2_logsf_on_device])
def test_chi2_logsf_matches_scipy_under_jit_and_vmap(function):
    statistic, dof = np.array([[3.0, 90, 4000, np.nan, 0]] * 2), np.array([2.0, 70, 1, 3, 0])
    expected = [-1.5, stats.chi2.logsf(90, 70), np.log(2) + special.log_ndtr(-(4000**0.5)), np.nan, 0]
    with jax.enable_x64(True):
        actual = jax.jit(jax.vmap(function, (0, None)))(statistic, dof)
    np.testing.assert_allclose(actual, [expected] * 2, rtol=1e-11)
