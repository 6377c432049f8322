"""Speed of calibrated p-values beside SciPy's Monte Carlo test and the asymptotic test."""

from functools import partial

import jax
import numpy as np
from scipy import stats

import mijax
from benchmarks.harness import best_time, report, seconds


def draw_tables(weights: np.ndarray, n: int, table_count: int) -> np.ndarray:
    probabilities = weights.ravel() / weights.sum()
    return np.random.default_rng(0).multinomial(n, probabilities, table_count).reshape(-1, *weights.shape)


def time_scipy_monte_carlo(table: np.ndarray) -> float:
    method = stats.MonteCarloMethod(n_resamples=9999, rng=0)
    table = table[table.any(1)][:, table.any(0)]
    return seconds(partial(stats.chi2_contingency, table, correction=False, method=method))


def report_distinct_margins(name: str, weights: np.ndarray, n: int, table_count: int) -> None:
    tables = draw_tables(weights, n, table_count)
    baseline = min(map(time_scipy_monte_carlo, tables[:4])) * table_count
    elapsed = seconds(partial(mijax.independence_test, tables))
    report(f"{table_count:,} tables, {name}, n = {n:,}: against SciPy", baseline / elapsed, "x", at_least=20)


def report_shared_margins() -> None:
    margin = [19] * 9 + [20]
    tables = stats.random_table(margin, margin, seed=0).rvs(100_000).astype(np.int32)
    test = partial(mijax.independence_test, np.tile(tables, (10, 1, 1)))
    ratio = best_time(test, 2) / best_time(partial(test, method="asymptotic"), 2)
    report("a million 10 x 10 tables that share margins: over the asymptotic test", ratio, "x", at_most=2)


def report_single_table() -> None:
    tables = np.random.default_rng(0).poisson(5, (100, 10, 10))
    baseline = best_time(lambda: [stats.chi2_contingency(table, lambda_=0) for table in tables])
    for method, target in (("asymptotic", 1), ("calibrated", None)):
        test = partial(mijax.independence_test, method=method)
        ratio = baseline / best_time(lambda test=test: [test(table) for table in tables])
        report(f"one 10 x 10 table, {method}: against SciPy's chi-square", ratio, "x", at_least=target)


def report_jitted() -> None:
    tables = draw_tables(np.ones((10, 10)), 1000, 20_000)
    test = partial(jax.jit(mijax.independence_test), tables)
    report("20,000 tables under jit, n = 1,000: first call", seconds(test), "s")
    eager_time = best_time(partial(mijax.independence_test, tables))
    report("  warm, against the eager call", eager_time / best_time(test), "x")


def report_conditional() -> None:
    for shape, n in (((10, 2, 2), 1000), ((4, 4, 4), 1000), ((4, 5, 5), 1000)):
        tables = draw_tables(np.ones(shape), n, 1000)
        elapsed = seconds(partial(mijax.conditional_independence_test, tables))
        report(
            f"conditional test, {shape}, n = {n:,}, distinct margins", elapsed / len(tables) * 1e3, "ms/table"
        )


def main() -> None:
    uniform, trend = np.ones((10, 10)), np.linspace(-1, 1, 10)
    report_single_table()
    for n in (191, 1000, 100_000):
        report_distinct_margins("independent", uniform, n, 10_000)
    report_distinct_margins("dependent", np.exp(1.5 * np.outer(trend, trend)), 191, 10_000)
    report_distinct_margins("bell-shaped margins", np.exp(-2 * np.add.outer(trend**2, trend**2)), 191, 10_000)
    report_distinct_margins("independent", uniform, 60, 1000)
    report_distinct_margins("2 x 2,000", np.ones((2, 2000)), 6000, 1)
    report_shared_margins()
    report_jitted()
    report_conditional()


if __name__ == "__main__":
    main()
