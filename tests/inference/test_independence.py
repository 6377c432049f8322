"""The statistics and their asymptotic p-values, against SciPy and the examples of Zhang (2019)."""

import jax
import mpmath
import numpy as np
import pytest
from scipy import stats

import mijax
from mijax.nulls.tails import chi2_logsf


@pytest.mark.parametrize(("statistic", "power"), [("g", 0), ("pearson", 1)])
def test_asymptotic_tests_match_scipy(statistic, power):
    tables = np.random.default_rng(0).poisson(6, (2, 5, 3, 4))
    result = mijax.independence_test(tables, statistic=statistic, method="asymptotic")
    for index in np.ndindex(2, 5):
        expected = stats.chi2_contingency(tables[index], correction=False, lambda_=power)
        assert (result.statistic[index], result.pvalue[index], result.dof[index]) == pytest.approx(
            expected[:3]
        )


def test_independence_test_reproduces_thesis_example_1(shared):
    table = np.loadtxt(shared("data/tables/tmem30a_mtch2_counts.csv"), delimiter=",")
    assert mijax.mutual_information(table, estimator="plugin") == pytest.approx(0.1459, abs=5e-5)
    assert mijax.mutual_information(table) == pytest.approx(0.0552, abs=5e-5)
    for statistic, value, pvalue in (("g", 55.7338, 0.9856), ("zhang", 102.0864, 0.0567)):
        result = mijax.independence_test(table, statistic=statistic, method="asymptotic", dof=81)
        # The thesis multiplies estimates of four decimals by 2n = 382.
        assert result.statistic == pytest.approx(value, abs=382 * 5e-5)
        assert result.pvalue == pytest.approx(pvalue, abs=2e-4)
    for dof in (None, 81):
        assert mijax.independence_test(table, statistic="zhang", dof=dof).pvalue == pytest.approx(
            0.66, abs=0.02
        )
    assert mijax.independence_test(table).dof == 63


def test_chi2_logsf_reproduces_thesis_example_2():
    statistics = np.array([2 * 191 * 0.2060, 2 * 191 * 0.1157 + 81])
    np.testing.assert_allclose(np.exp(chi2_logsf(statistics, 81)), [0.5519, 0.0012], atol=5e-5)


def test_dof_excludes_empty_rows_and_columns():
    result = mijax.independence_test([[6, 0, 2], [2, 0, 6]], statistic="pearson", method="asymptotic")
    assert (result.statistic, result.dof, result.pvalue) == pytest.approx((4, 1, 0.04550026389636))


def test_log_pvalues_do_not_underflow():
    result = mijax.independence_test([[1000, 0], [0, 1000]], statistic="pearson", method="asymptotic")
    assert (result.statistic, result.pvalue) == (2000, 0)
    assert result.log_pvalue == pytest.approx(-1004.026741959, abs=1e-8)
    for value, dof in ((1700, 81), (6000, 2401), (1e9, 4)):
        exact = mpmath.log(mpmath.gammainc(dof / 2, value / 2, regularized=True))
        assert chi2_logsf(value, dof) == pytest.approx(float(exact), rel=1e-11)


@pytest.mark.parametrize("count", [1, 20_000])
def test_statistics_are_double_precision_by_default(count):
    tables = np.tile(np.array([[1, -1], [-1, 1]]) * 10_001 + 250_000_000, (count, 1, 1))
    result = mijax.independence_test(tables, method="asymptotic")
    np.testing.assert_allclose(result.statistic, 4 * 10_001**2 / 250_000_000, rtol=1e-8)


@pytest.mark.parametrize("method", ["calibrated", "asymptotic", "permutation"])
def test_constant_tables_have_p_1_and_empty_ones_nan(method):
    key = jax.random.key(0) if method == "permutation" else None
    tables = [[[3, 4], [0, 0]], [[0, 0], [0, 0]], [[0, 1], [0, 0]]]
    np.testing.assert_array_equal(
        mijax.independence_test(tables, method=method, key=key).pvalue, [1, np.nan, 1]
    )
    assert mijax.independence_test(np.zeros((0, 2, 2)), method=method, key=key).pvalue.shape == (0,)


def test_conditional_statistic_sums_over_strata():
    strata = np.random.default_rng(1).poisson(6, (4, 2, 3))
    parts = [stats.chi2_contingency(table, correction=False, lambda_=0).statistic for table in strata]
    result = mijax.conditional_independence_test(strata, method="asymptotic")
    assert (result.statistic, result.dof) == pytest.approx((sum(parts), 8))
    assert result.pvalue == pytest.approx(stats.chi2.sf(sum(parts), 8))


@pytest.mark.parametrize(
    ("counts", "options", "message"),
    [
        ([[1.5, 2], [3, 4]], {}, "integers"),
        ([[1, 2], [3, 4]], {"statistic": "fisher"}, "statistic"),
        ([[1, 2], [3, 4]], {"method": "exact"}, "method"),
        ([[1, 2], [3, 4]], {"dof": 0}, "dof"),
        ([[1, 2], [3, 4]], {"method": "permutation"}, "key must be"),
        ([[1, 2], [3, 4]], {"method": "permutation", "key": 0, "permutations": 10**12}, "permutations"),
        ([[1, 2], [3, 4]], {"key": 0}, "deterministic"),
        ([[1e15, 2], [3, 1e15]], {}, "asymptotic"),
        ([[1e30, 2], [3, 1e30]], {}, "asymptotic"),
    ],
)
def test_invalid_input_raises(counts, options, message):
    with pytest.raises(mijax.InputError, match=message):
        mijax.independence_test(counts, **options)
