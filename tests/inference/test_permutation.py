import functools

import jax
import numpy as np
import pytest
from scipy import stats

import mijax

permutation_test = functools.partial(mijax.independence_test, method="permutation")


@pytest.mark.parametrize(
    ("n", "row", "column"), [(20, 7, 12), (1500, 700, 300), (10**9, 3 * 10**8, 6 * 10**8)]
)
def test_random_tables_cell_is_hypergeometric(n, row, column):
    tables = np.asarray(
        mijax.random_tables(jax.random.key(0), [row, n - row], [column, n - column], shape=20_000)
    )
    assert (tables.sum(2) == [row, n - row]).all()
    assert (tables.sum(1) == [column, n - column]).all()
    mean = row * column / n
    deviation = (mean * (1 - row / n) * (n - column) / (n - 1)) ** 0.5
    cuts = np.unique(np.floor(mean + deviation * np.linspace(-2.5, 2.5, 11)))
    distribution = stats.hypergeom(n, row, column) if n < 10**6 else stats.norm(mean, deviation)
    observed = np.bincount(np.searchsorted(cuts, tables[:, 0, 0]), minlength=len(cuts) + 1)
    assert stats.chisquare(observed, len(tables) * np.diff(np.r_[0, distribution.cdf(cuts), 1])).pvalue > 1e-3


def test_random_tables_have_their_exact_probabilities():
    rows, columns = [3, 2, 3], [2, 2, 4]
    tables = mijax.random_tables(jax.random.key(1), rows, columns, shape=20_000)
    distinct, observed = np.unique(np.asarray(tables), axis=0, return_counts=True)
    assert (
        stats.chisquare(observed, len(tables) * stats.random_table(rows, columns).pmf(distinct)).pvalue > 1e-3
    )


def test_random_tables_with_unequal_totals_raise_or_give_nan_under_jit():
    arguments = jax.random.key(0), np.array([[3, 4], [3, 5]]), np.array([2, 5])
    with pytest.raises(mijax.InputError, match="same sum"):
        mijax.random_tables(*arguments)
    draw = jax.jit(mijax.random_tables)
    assert np.isnan(mijax.mutual_information(np.maximum(draw(*arguments), 0))).tolist() == [False, True]


def test_permutation_pvalue_includes_the_observed_table():
    assert permutation_test([[50, 0], [0, 50]], key=jax.random.key(0), permutations=99).pvalue == 0.01


def test_permutation_pvalue_counts_ties_and_depends_on_the_key():
    tables = [[[3, 0], [0, 3]], [[998, 1], [0, 1]], [[2, 1], [1, 2]]]
    first, again, other = (permutation_test(tables, key=jax.random.key(seed)).pvalue for seed in (0, 0, 1))
    np.testing.assert_array_less(abs(first - [0.1, 0.002, 1]), [0.01, 0.0015, 1e-12])
    assert first.tolist() == again.tolist() != other.tolist()


def test_permutation_pvalue_depends_only_on_the_key_and_the_table():
    tables = np.random.default_rng(0).poisson(20, (3, 2, 2))
    expected = permutation_test(tables, key=jax.random.key(5)).pvalue
    assert [permutation_test(table, key=5).pvalue for table in tables] == expected.tolist()
    by_generator = [permutation_test(tables, key=np.random.default_rng(1)).pvalue.tolist() for _ in range(2)]
    assert by_generator[0] == by_generator[1] != expected.tolist()


@pytest.mark.parametrize("table", [[[9, 1], [499_999_991, 499_999_999]], [[5003, 4997], [4997, 5003]]])
def test_permutation_pvalue_counts_ties_of_large_counts_in_float32(table):
    expected = mijax.independence_test(table).pvalue
    assert permutation_test(table, key=0).pvalue == pytest.approx(expected, abs=4 * (expected / 9999) ** 0.5)


def test_stratified_permutation_agrees_with_calibration():
    strata = np.random.default_rng(0).poisson([[4, 2], [2, 3]], (5, 3, 2, 2))
    test = functools.partial(mijax.conditional_independence_test, strata, statistic="pearson")
    np.testing.assert_allclose(
        test(method="permutation", key=jax.random.key(0)).pvalue, test().pvalue, atol=0.02
    )
