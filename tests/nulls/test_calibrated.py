"""Calibrated p-values against complete enumeration, closed forms and SciPy's random tables."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

import mijax
from mijax.nulls.calibrated import build_null_distribution

STATISTICS = ("g", "zhang", "pearson")


def enumerate_tables(rows, columns):
    if len(columns) == 1:
        return [np.array(rows)[:, None]]
    first_columns = itertools.product(*(range(min(total, columns[0]) + 1) for total in rows))
    return [
        np.column_stack([first, rest])
        for first in first_columns
        if sum(first) == columns[0]
        for rest in enumerate_tables(np.subtract(rows, first), columns[1:])
    ]


def compute_probabilities(tables):
    return special.softmax(-special.gammaln(tables + 1).reshape(len(tables), -1).sum(1))


def compute_ranking_statistic(tables, statistic):
    """Return an increasing function of the statistic, among tables with the same margins."""
    if statistic == "pearson":
        terms = tables**2 / tables.sum(-1, keepdims=True) / tables.sum(-2, keepdims=True)
    else:
        terms = tables * (np.log if statistic == "g" else special.digamma)(np.maximum(tables, 1))
    return terms.reshape(len(tables), -1).sum(1)


def compute_upper_tails(values, weights):
    order = np.argsort(-values)
    return np.cumsum(weights[order])[np.searchsorted(-values[order], -values + 1e-11 * (1 + abs(values))) - 1]


@pytest.mark.parametrize("statistic", STATISTICS)
@pytest.mark.parametrize(
    ("rows", "columns"),
    [
        ([30, 70], [45, 55]),
        ([12, 12], [6, 6, 6, 6]),
        ([3, 3, 3], [3, 3, 3]),
        ([3, 7, 9990], [5, 4, 9991]),
        ([3, 4, 5], [1, 1, 1, 1, 3, 5]),
        ([1, 1, 7], [1, 1, 1, 2, 4]),
    ],
)
def test_independence_test_is_exact_for_small_margins(rows, columns, statistic):
    tables = np.array(enumerate_tables(rows, columns))
    expected = compute_upper_tails(
        compute_ranking_statistic(tables, statistic), compute_probabilities(tables)
    )
    np.testing.assert_allclose(
        mijax.independence_test(tables, statistic=statistic).pvalue, expected, rtol=1e-6
    )


@pytest.mark.parametrize("statistic", STATISTICS)
@pytest.mark.parametrize(
    ("rows", "columns"), [([500, 1500], [200, 300, 1500]), ([40, 50], [12, 15, 18, 20, 25])]
)
def test_independence_test_is_within_tolerance_down_to_1e_10(rows, columns, statistic):
    cells = np.indices([total + 1 for total in columns[:-1]]).reshape(len(columns) - 1, -1).T
    first = np.column_stack([cells, rows[0] - cells.sum(1)])
    tables = np.stack([first, columns - first], axis=1)
    tables = tables[(tables >= 0).all((1, 2))]
    expected = compute_upper_tails(
        compute_ranking_statistic(tables, statistic), compute_probabilities(tables)
    )
    tables, expected = tables[expected > 1e-10], expected[expected > 1e-10]
    ratios = mijax.independence_test(tables, statistic=statistic).pvalue / expected
    assert ratios.min() >= 0.8
    assert np.quantile(ratios, 0.9) <= 1.6


@pytest.mark.parametrize("statistic", STATISTICS)
@pytest.mark.parametrize(
    ("rows", "columns"),
    [
        ([27, 27], [6] * 9),
        ([19] * 9 + [20], [19] * 9 + [20]),
        ([1950, 35, 10, 5], [1900, 70, 20, 10]),
        ([40, 40], [2] * 40),
        ([4, 5, 5, 5, 6, 6, 7, 7, 7, 8], [4, 4, 5, 6, 6, 6, 7, 7, 7, 8]),
        ([150, 200, 250], [1] * 100 + [2] * 70 + [3] * 80 + [6] * 20),
        ([50] * 4, [1] * 80 + [30, 40, 50]),
    ],
)
def test_independence_test_matches_monte_carlo_for_sparse_margins(rows, columns, statistic):
    tables = stats.random_table(rows, columns, seed=0).rvs(20_000 if len(columns) < 100 else 8000).astype(int)
    expected = compute_upper_tails(
        compute_ranking_statistic(tables, statistic), np.full(len(tables), 1 / len(tables))
    )
    selected = np.flatnonzero(expected > 0.01)[:1000]
    ratios = mijax.independence_test(tables[selected], statistic=statistic).pvalue / expected[selected]
    assert 0.8 <= ratios.min() <= ratios.max() <= 1.6


@pytest.mark.parametrize(("table", "pvalue"), [([[998, 1], [0, 1]], 0.002), ([[3, 0], [0, 3]], 0.1)])
@pytest.mark.parametrize("statistic", STATISTICS)
def test_independence_test_counts_the_observed_table_and_its_ties(table, pvalue, statistic):
    assert mijax.independence_test(table, statistic=statistic).pvalue == pytest.approx(pvalue)


@pytest.mark.parametrize("statistic", STATISTICS)
def test_pvalue_is_1_when_every_sample_has_a_unique_label(statistic):
    table = np.eye(6, dtype=int)[np.random.default_rng(0).integers(6, size=20_000)]
    assert mijax.independence_test(table, statistic=statistic).pvalue == 1
    assert mijax.independence_test(np.eye(300), statistic=statistic).pvalue == 1
    assert mijax.conditional_independence_test([table, table[::-1]], statistic=statistic).pvalue == 1


def test_table_above_the_dof_limit_raises_with_remedies():
    with pytest.raises(mijax.InputError, match=r"pool_table.*permutation"):
        mijax.independence_test(np.eye(300) + np.roll(np.eye(300), 1, 0))


@pytest.mark.parametrize("statistic", STATISTICS)
@pytest.mark.parametrize(("row_total", "column_count"), [(300, 300), (2000, 2000), (45_000, 50_000)])
def test_wide_table_matches_the_closed_form_for_columns_of_total_2(row_total, column_count, statistic):
    # The statistic increases with the number of columns that have both samples in the first row.
    first = np.arange(row_total // 2 + 1)
    column_kinds = np.stack([first, row_total - 2 * first, column_count - row_total + first])
    weights = special.softmax(column_kinds[1] * np.log(2) - special.gammaln(column_kinds + 1).sum(0))
    tails = np.cumsum(weights[::-1])[::-1]
    for index in np.searchsorted(-tails, [-0.9, -0.05, -1e-4, -1e-10]):
        table = np.repeat([[2, 1, 0], [0, 1, 2]], column_kinds[:, index], axis=1)
        assert 0.98 < mijax.independence_test(table, statistic=statistic).pvalue / tails[index] < 1.2


@pytest.mark.parametrize("shift", [10_000, 30_000, 50_000])
def test_independence_test_matches_normal_limit_at_a_billion_samples(shift):
    table = 250_000_000 + shift * np.array([[1, -1], [-1, 1]])
    normal = 2 * stats.norm.sf(shift / (1e9 / 16) ** 0.5)
    assert mijax.independence_test(table).pvalue == pytest.approx(normal, rel=0.2)


def test_independence_test_matches_binomial_test_for_a_rare_level():
    table = [[9, 1], [499_999_991, 499_999_999]]
    assert mijax.independence_test(table).pvalue == pytest.approx(stats.binomtest(9, 10).pvalue, rel=1e-3)


@pytest.mark.parametrize("statistic", STATISTICS)
def test_log_pvalue_is_finite_and_monotone_under_strong_association(statistic):
    tables = [(200 - k) * np.ones((5, 5), int) + 5 * k * np.eye(5, dtype=int) for k in range(0, 201, 20)]
    log_p = mijax.independence_test(tables, statistic=statistic).log_pvalue
    assert np.isfinite(log_p).all()
    assert (np.diff(log_p) < 0).all()
    assert log_p[-1] < -1000


def test_pvalue_does_not_depend_on_the_stack_or_the_layout():
    generator = np.random.default_rng(1)
    tables = generator.poisson(generator.uniform(0.3, 12, (12, 1, 1)) * (1 + 2 * np.eye(4, 5)))
    result = mijax.independence_test(tables)
    for table, value, log_p in zip(tables, result.statistic, result.log_pvalue, strict=True):
        assert mijax.independence_test(np.pad(table[::-1].T, 1)).log_pvalue == pytest.approx(log_p, abs=1e-8)
        assert build_null_distribution(table.sum(1), table.sum(0)).logsf(value) == pytest.approx(
            log_p, abs=1e-8
        )


@pytest.mark.parametrize("statistic", ["g", "zhang"])
def test_conditional_test_is_exact_for_small_strata(statistic):
    margins = [([5, 5], [5, 5]), ([3, 8], [4, 7]), ([2, 6], [4, 4]), ([4, 0], [1, 3])]
    stacks = np.array(list(itertools.product(*(enumerate_tables(*pair) for pair in margins))))
    expected = compute_upper_tails(
        compute_ranking_statistic(stacks, statistic), compute_probabilities(stacks)
    )
    np.testing.assert_allclose(
        mijax.conditional_independence_test(stacks, statistic=statistic).pvalue, expected
    )


@pytest.mark.parametrize("statistic", STATISTICS)
@pytest.mark.parametrize("margin", [[25, 4, 1], [300, 400, 500]])
def test_conditional_test_holds_its_size(margin, statistic):
    stacks = stats.random_table(margin, margin, seed=0).rvs((4000, 10))
    pvalues = mijax.conditional_independence_test(stacks, statistic=statistic).pvalue
    assert 0.035 < (pvalues <= 0.05).mean() < 0.062


@pytest.mark.parametrize("statistic", STATISTICS)
def test_conditional_test_matches_monte_carlo_for_many_discrete_strata(statistic):
    generator = np.random.default_rng(0)
    margins = [([20 + k, 25], [15, 30 + k]) for k in range(12)]
    stacks = np.stack([stats.random_table(*pair, seed=generator).rvs(20_000) for pair in margins], 1)
    values = mijax.conditional_independence_test(stacks, statistic=statistic, method="asymptotic").statistic
    expected = compute_upper_tails(values, np.full(len(stacks), 1 / len(stacks)))
    is_resolved = expected > 0.008
    ratios = mijax.conditional_independence_test(stacks, statistic=statistic).pvalue / expected
    assert 0.8 <= ratios[is_resolved].min() <= ratios[is_resolved].max() <= 1.6


def test_conditional_pvalue_does_not_depend_on_the_stack_or_on_empty_strata():
    generator = np.random.default_rng(2)
    stacks = generator.poisson(
        np.geomspace(0.5, 40, 6)[:, None, None, None] * (1 + np.eye(3) / 2), (6, 3, 3, 3)
    )
    stacks[0], stacks[1, 1:], stacks[2, :, 1:] = 0, 0, 0
    separate = [mijax.conditional_independence_test(np.pad(stack[::-1], 1)).log_pvalue for stack in stacks]
    np.testing.assert_allclose(mijax.conditional_independence_test(stacks).log_pvalue, separate, atol=1e-9)
    assert np.isnan(separate[0]) and separate[2] == 0
    assert separate[1] == pytest.approx(mijax.independence_test(stacks[1, 0]).log_pvalue)


def test_conditional_test_adjusts_for_a_batch_effect():
    batches = np.array([[[81, 9], [9, 1]], [[1, 9], [9, 81]]])
    assert mijax.conditional_independence_test(batches).pvalue == pytest.approx(1)
    assert mijax.independence_test(batches.sum(0)).pvalue < 1e-15
