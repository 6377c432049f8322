import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import mijax
from benchmarks.sweep import compute_numpy_rates
from mijax.simulation import models, rejections
from mijax.simulation.engine import Chunk
from mijax.simulation.rejections import CHI_SQUARE_TESTS, compute_chi_square_statistics, get_phi_lookup

JOINT = np.array([[0.4, 0.1], [0.15, 0.35]])
# One shape of chunk, so that the tests share their compilations.
OPTIONS = {"replicates": 20_000, "chunk_size": 4096}


def enumerate_tables(joint, n):
    """Every 2 x 2 table of n samples, and its probability."""
    cells = np.array(
        [(*head, n - sum(head)) for head in itertools.product(range(n + 1), repeat=3) if sum(head) <= n]
    )
    return cells.reshape(-1, 2, 2), stats.multinomial(n, joint.ravel()).pmf(cells)


def compute_g(tables):
    n = tables.sum((1, 2))
    margins = stats.entropy(tables.sum(1), axis=1) + stats.entropy(tables.sum(2), axis=1)
    return np.round(2 * n * (margins - stats.entropy(tables.reshape(-1, 4), axis=1)), 9)


def test_sweep_matches_reference_rates(shared):
    reference = pd.read_csv(shared("reference/thesis_study_rates.csv")).rename(
        columns={"study": "distribution"}
    )
    rates = mijax.sweep(mijax.thesis_distributions(), reference.n, replicates=10_000, seed=1)
    both = rates.merge(reference.melt(["distribution", "n"], var_name="test"))
    error = np.sqrt(both.value * (1 - both.value) * (1 / 10_000 + 1 / 200_000))
    assert len(both) == 60
    assert ((both.rejection_rate - both.value).abs() < 4 * error).all()


def test_sweep_matches_benchmark_baseline():
    joint = mijax.thesis_distributions()["size"]
    rates = mijax.sweep(joint, 150, replicates=10_000).set_index("test").rejection_rate
    assert compute_numpy_rates(joint, 150, 10_000, np.random.default_rng(0)) == pytest.approx(
        dict(rates), abs=0.025
    )


def test_sweep_rates_and_adjusted_power_match_enumeration():
    rates = mijax.sweep(JOINT, [8, 25], tests="g", size_adjusted=True, **OPTIONS)
    for row in rates.itertuples():
        tables, pmf = enumerate_tables(JOINT, row.n)
        null_pmf = enumerate_tables(np.outer(JOINT.sum(1), JOINT.sum(0)), row.n)[1]
        g = compute_g(tables)
        rejected = g >= stats.chi2.isf(0.05, 1)
        assert row.rejection_rate == pytest.approx(pmf[rejected].sum(), abs=4 * row.standard_error)
        assert row.size == pytest.approx(null_pmf[rejected].sum(), abs=0.008)
        # The randomised test of size exactly 0.05.
        threshold = min(value for value in set(g) if null_pmf[g > value].sum() <= 0.05)
        share = (0.05 - null_pmf[g > threshold].sum()) / null_pmf[g == threshold].sum()
        power = pmf[g > threshold].sum() + share * pmf[g == threshold].sum()
        assert row.adjusted_power == pytest.approx(power, abs=4 * row.adjusted_standard_error)


def test_sweep_adjusted_standard_error_matches_repeated_runs():
    rates = mijax.sweep(
        [JOINT] * 60,
        200,
        tests=[compute_first_cell_pvalue],
        size_adjusted=True,
        replicates=4096,
        chunk_size=4096,
        alpha=0.001,
    )
    assert rates.adjusted_power.std() / rates.adjusted_standard_error.mean() == pytest.approx(1, abs=0.4)


def compute_first_cell_pvalue(table):
    return jax.scipy.stats.norm.sf(table[0, 0] + table[0, 1] / 2.7, 72, 7)


@pytest.mark.parametrize("sizes", [[3, 40, 41, 77], [500, 520, 10**6]])
def test_multinomial_model_is_multinomial_at_every_size(sizes):
    with jax.enable_x64(True):
        keys = jax.random.split(jax.random.key(0), 4096)
        for n, (tables,) in zip(sizes, models.MultinomialModel(JOINT, {}, 0).draw(keys, sizes), strict=True):
            counts = np.array(tables).reshape(-1, 4)
            assert (counts.sum(1) == n).all()
            # The randomised probability transform of a binomial count is uniform.
            for count, p in [*zip(counts.T, JOINT.flat, strict=True), (counts[:, 1] + counts[:, 3], 0.45)]:
                distribution = stats.binom(n, p)
                uniform = distribution.cdf(count) - np.random.default_rng(0).random(4096) * distribution.pmf(
                    count
                )
                assert stats.kstest(uniform, "uniform").pvalue > 1e-4


@pytest.mark.parametrize("cells", [1, 2, 5, 64, 150])
def test_alias_table_represents_probabilities_to_32_bits(cells):
    rng = np.random.default_rng(cells)
    p = rng.random(cells) ** 8 * (np.arange(cells) % 3 != 1)
    p /= p.sum()
    entries = models.build_alias_table(p).astype(np.int64)
    share, alias = np.divmod(entries, len(entries))
    units = share + np.bincount(alias, 2**32 // len(entries) - share, len(entries))
    np.testing.assert_allclose(units[:cells], p * 2**32, atol=1, rtol=0)
    assert units[:cells][p > 0].sum() == 2**32


@pytest.mark.parametrize("n", [3, 40, 2 * 10**9])
def test_chi_square_kernel_matches_independence_test(n):
    joint = np.outer([0.7, 0.25, 0.05], [0.6, 0.3, 0.08, 0.02])
    tables = np.random.default_rng(0).multinomial(n, joint.ravel(), 50).reshape(-1, 3, 4).astype(np.int32)
    with jax.enable_x64(True):
        keys = jax.random.split(jax.random.key(0), 50)
        lookup = get_phi_lookup(keys.device) if n < 100 else None
        result = compute_statistics(
            (*CHI_SQUARE_TESTS.values(),), Chunk((tables,), keys, n, 0, 50), 6, lookup
        )
        pooled = pool_each(tables, models.fold_in_each(keys, n))
    for test, statistic, dof in zip(CHI_SQUARE_TESTS, *jax.device_get(result), strict=True):
        name, _, is_pooled = test.partition("_")
        counts, declared = (pooled, None) if is_pooled else (tables, 6)
        expected = mijax.independence_test(counts, statistic=name, method="asymptotic", dof=declared)
        np.testing.assert_allclose(statistic, expected.statistic, atol=1e-12 + n * 1e-13)
        np.testing.assert_array_equal(dof[~np.isnan(statistic)], expected.dof[~np.isnan(statistic)])


compute_statistics = jax.jit(compute_chi_square_statistics, static_argnums=0)
pool_each = jax.jit(jax.vmap(lambda table, key: mijax.pool_table(table, key=key)))


def test_sweep_is_independent_of_chunk_size_and_other_tests():
    def run_sweep(**options):
        return mijax.sweep(JOINT, [12, 30, 400], replicates=5000, size_adjusted=True, **options)

    first = run_sweep(tests="g", seed=3, chunk_size=4096)
    other = (
        run_sweep(tests=["g_pooled", "g"], seed=3, chunk_size=333).query("test == 'g'").reset_index(drop=True)
    )
    pd.testing.assert_frame_equal(first, other, check_exact=True)
    assert not first.equals(run_sweep(tests="g", seed=4, chunk_size=4096))


def test_sweep_does_not_recompile_for_new_sample_sizes():
    kernels = models.add_samples, models.add_multinomial, rejections.count_chi_square
    mijax.sweep(JOINT, [5, 500], tests="g", **OPTIONS)
    before = [kernel.jitted._cache_size() for kernel in kernels]
    mijax.sweep(
        [JOINT, JOINT.T],
        np.arange(1, 40) ** 2,
        tests="g",
        alpha=0.01,
        seed=9,
        replicates=5000,
        chunk_size=4096,
    )
    assert [kernel.jitted._cache_size() for kernel in kernels] == before
    assert jnp.ones(1).dtype == np.float32


def test_sweep_accepts_pvalues_decisions_results_and_chi_square_statistics():
    def compute_statistic(table):
        return mijax.independence_statistic(table, dof=1)

    tests = {
        "named": "g",
        "statistic": compute_statistic,
        "result": lambda table: mijax.independence_test(table, method="asymptotic"),
        "pvalue": lambda table: jax.scipy.stats.chi2.sf(*compute_statistic(table)),
        "decision": lambda table: compute_statistic(table).statistic > 3.841459,
        "undefined": lambda table: table[0, 0] * jnp.nan,
    }
    rates = mijax.sweep(JOINT, 20, tests=tests, **OPTIONS).set_index("test")
    assert rates.rejection_rate.iloc[:5].nunique() == 1
    assert rates.undefined.tolist() == [0, 0, 0, 0, 0, 20_000]
    assert rates.rejection_rate["undefined"] == 0


def test_sweep_calibrated_test_has_nominal_size():
    (row,) = mijax.sweep(
        mijax.thesis_distributions()["size"], 100, tests="calibrated", replicates=1000
    ).itertuples()
    assert row.rejection_rate == pytest.approx(0.05, abs=0.025)


def test_sweep_never_rejects_constant_or_emptied_tables():
    constant = mijax.sweep([[0.5, 0.5], [0, 0]], [1, 50], tests="g", **OPTIONS)
    assert constant.rejection_rate.tolist() == [0, 0]
    tiny = mijax.sweep(JOINT, 4, tests="g_pooled", **OPTIONS)
    assert (tiny.rejection_rate[0], tiny.undefined[0]) == (0, 20_000)


def test_sweep_indexes_stacks_and_sorts_sizes():
    rates = mijax.sweep([np.full((2, 2), 0.25), JOINT], [200, 100.0, 200], tests="g", **OPTIONS)
    assert rates[["distribution", "n"]].to_numpy().tolist() == [[0, 100], [0, 200], [1, 100], [1, 200]]
    assert rates.rejection_rate.round(1).tolist() == [0.1, 0.1, 1, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"probabilities": [[0.6, -0.1], [0.25, 0.25]]}, r"not negative, but -0.1 is at \(0, 1\)"),
        ({"probabilities": [[1, 2], [3, 4]]}, "sum to one, not 10"),
        ({"probabilities": [0.5, 0.5]}, "rows, columns"),
        ({"probabilities": {"stack": [JOINT]}}, "single distribution"),
        ({"sample_sizes": [10, 0]}, "from 1 to .* not 0"),
        ({"sample_sizes": [2.5]}, "integers"),
        ({"sample_sizes": []}, "one or more"),
        ({"replicates": 0}, "replicates"),
        ({"alpha": 5}, "alpha"),
        ({"alpha": []}, "alpha"),
        ({"alpha": [0.05, 1]}, "alpha"),
        ({"grid": {"effect": [1]}}, "generate"),
        ({"statistics": "g"}, "must be functions"),
        ({"statistics": jnp.sum, "replicates": 2**26}, "exceeds"),
        ({"tests": [lambda table: stats.chi2_contingency(table).pvalue]}, "traceable"),
        ({"seed": -1}, "seed"),
        ({"tests": ["gee"]}, "Unknown test 'gee'"),
        ({"tests": ["g", "g"]}, "same name"),
        ({"tests": [lambda table: table / 2]}, "single numbers"),
    ],
)
def test_sweep_rejects_invalid_settings(change, message):
    with pytest.raises(mijax.InputError, match=message):
        mijax.sweep(**{"probabilities": JOINT, "sample_sizes": [10], **OPTIONS, **change})


def test_sweep_kernels_lower_for_cuda():
    with jax.enable_x64(True):
        tables, keys = np.zeros((64, 3, 4), np.int32), jax.random.split(jax.random.key(0), 64)
        p = np.full(12, 1 / 12)
        chunk = Chunk((tables,), keys, 100, 0, 60)
        calls = {
            models.add_samples: (tables, keys, 0, 100, models.build_alias_table(p)),
            models.add_multinomial: (tables, keys, 0, 100, p),
            rejections.count_chi_square: (
                chunk,
                6,
                np.ones((12, 1)),
                get_phi_lookup(keys.device),
                (*CHI_SQUARE_TESTS.values(),),
                True,
            ),
        }
        for kernel, arguments in calls.items():
            assert jax.export.export(kernel.jitted, platforms=["cuda"])(*arguments).platforms == ("cuda",)
