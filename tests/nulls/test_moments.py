"""The null moments against SciPy's hypergeometric distribution and random tables."""

import jax
import numpy as np
import pytest
from scipy import special, stats

import mijax
from mijax.estimators.statistics import STATISTICS
from mijax.nulls.moments import MarginStack, compute_null_mean


def compute_exact_mean(row_total, column_total, row_count, statistic):
    """The null mean for equal row totals and equal column totals."""
    total = row_total * row_count
    column_count = total // column_total
    counts = np.arange(min(row_total, column_total) + 1)

    def phi(k):
        return special.xlogy(k, k) if statistic == "g" else k * special.digamma(np.maximum(k, 1))

    cells = (
        row_count * column_count * stats.hypergeom.pmf(counts, total, row_total, column_total) @ phi(counts)
    )
    mean = 2 * (cells - row_count * phi(row_total) - column_count * phi(column_total) + phi(total))
    return mean + (row_count - 1) * (column_count - 1) * (statistic == "zhang")


@pytest.mark.parametrize("statistic", ["g", "zhang"])
@pytest.mark.parametrize(("row_count", "column_count"), [(50, 50), (2, 400), (3, 3)])
def test_null_mean_matches_hypergeometric_sum(row_count, column_count, statistic):
    for expected_count in (1, 2, 3, 4, 5, 6, 7, 10, 17, 24, 25, 26, 60):
        row_total, column_total = expected_count * column_count, expected_count * row_count
        rows, columns = np.full((1, row_count), row_total), np.full((1, column_count), column_total)
        assert compute_null_mean(MarginStack.from_totals(rows, columns), STATISTICS[statistic])[
            0
        ] == pytest.approx(
            compute_exact_mean(row_total, column_total, row_count, statistic),
            abs=row_count * column_count * (1e-8 if expected_count < 25 else 2e-5),
        )


@pytest.mark.parametrize("total", [220, 250])
def test_independence_test_holds_its_size_at_five_counts_per_cell(total):
    tables = stats.random_table([total] * 50, [total] * 50, seed=0).rvs(3000)
    assert 0.038 < np.mean(mijax.independence_test(tables).pvalue <= 0.05) < 0.062


@pytest.mark.parametrize("statistic", ["g", "zhang"])
def test_null_mean_on_the_device_equals_the_host(statistic):
    rows = np.array([[0, 3, 97], [20, 30, 50], [100, 400, 4500], [1, 1, 1]])
    columns = np.array([[0, 10, 90], [1, 9, 90], [240, 1200, 3560], [0, 1, 2]])

    def compute_mean(rows, columns):
        return compute_null_mean(MarginStack.from_totals(rows, columns), STATISTICS[statistic])

    with jax.enable_x64(True):
        np.testing.assert_allclose(
            jax.jit(compute_mean)(rows, columns), compute_mean(rows, columns), atol=1e-9
        )
