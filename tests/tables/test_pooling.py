import jax
import numpy as np
import pytest

import mijax

# Tables 4.1 to 4.3 of Zhang (2019).
ORIGINAL = np.array([[4, 0, 6, 0], [1, 1, 3, 1], [2, 2, 0, 0], [0, 0, 0, 0], [3, 0, 1, 1]])
ROWS_POOLED = [[4, 0, 6, 0], [1, 1, 3, 1], [5, 2, 1, 1]]
POOLED = [[4, 6], [3, 3], [8, 1]]


def remove_empty_categories(table):
    table = np.asarray(table)
    return table[table.any(1)][:, table.any(0)].tolist()


def test_pool_table_matches_thesis_example():
    assert remove_empty_categories(mijax.pool_table(ORIGINAL)) == POOLED
    assert remove_empty_categories(mijax.pool_table(ROWS_POOLED)) == POOLED


def test_pool_table_chooses_tied_targets_uniformly():
    pooled = np.asarray(mijax.pool_table(np.tile(ORIGINAL, (2000, 1, 1)), key=jax.random.key(0)))
    assert set(map(tuple, pooled.sum(1).tolist())) == {(15, 0, 10, 0), (10, 0, 15, 0)}
    assert (pooled.sum(1)[:, 0] == 15).mean() == pytest.approx(0.5, abs=0.04)


def test_pool_table_matches_loop_implementation():
    def pool_rows(table):
        totals, pooled = table.sum(1), table.copy()
        is_rare = totals < 5
        pooled[is_rare] = 0
        if not is_rare.all():
            pooled[np.where(is_rare, np.inf, totals).argmin()] += table[is_rare].sum(0)
        return pooled

    tables = np.random.default_rng(0).poisson(0.9, (200, 4, 5))
    expected = [pool_rows(pool_rows(table).T).T for table in tables]
    np.testing.assert_array_equal(mijax.pool_table(tables), expected)
    np.testing.assert_array_equal(jax.jit(jax.vmap(mijax.pool_table))(tables), expected)


def test_pool_table_empties_table_without_large_total():
    pooled = mijax.pool_table([[2, 2], [2, 2]])
    assert np.isnan(mijax.independence_test(pooled, method="asymptotic").pvalue)


def test_pool_table_lowers_for_cuda():
    pool = jax.jit(lambda counts, key: mijax.pool_table(counts, key=key))
    assert jax.export.export(pool, platforms=["cuda"])(ORIGINAL, jax.random.key(0)).platforms == ("cuda",)
