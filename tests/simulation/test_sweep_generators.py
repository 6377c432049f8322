"""Sweeps of generator functions, grids, several levels and simulated thresholds."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats

import mijax

OPTIONS = {"replicates": 4096, "chunk_size": 2048}


def generate_shift(key, n, effect):
    x, noise = jax.random.normal(key, (2, n))
    return x, effect * x / jnp.linalg.norm(x) + noise


def compute_z(x, y):
    """Normal with mean ``effect`` and variance 1."""
    return x @ y / jnp.linalg.norm(x)


def generate_table(key, n, diagonal=0.25):
    return mijax.multinomial(key, n, jnp.array([diagonal, 0.5 - diagonal, 0.5 - diagonal, diagonal])).reshape(
        2, 2
    )


@pytest.fixture(scope="module")
def shift_rates():
    return mijax.sweep(
        generate_shift,
        [5, 8],
        grid={"effect": np.array([0, 1, 2.5])},
        alpha=[0.1, 0.02],
        tests={"z": lambda x, y: jax.scipy.stats.norm.sf(compute_z(x, y))},
        statistics={"scaled": lambda x, y: 1e-9 * compute_z(x, y)},
        null={"effect": 0.0},
        **OPTIONS,
    )


def test_sweep_grid_and_levels_match_closed_form_power(shift_rates):
    assert list(shift_rates)[:4] == ["effect", "n", "alpha", "test"]
    assert len(shift_rates) == 3 * 2 * 2 * 2
    critical = stats.norm.isf(shift_rates.alpha)
    expected = stats.norm.sf(critical - shift_rates.effect)
    assert ((shift_rates.rejection_rate - expected).abs() < 4 * shift_rates.standard_error).all()
    assert ((shift_rates.adjusted_power - expected).abs() < 4 * shift_rates.adjusted_standard_error).all()
    np.testing.assert_allclose(shift_rates["size"], shift_rates.alpha, atol=0.02)
    thresholds = np.where(shift_rates.test == "scaled", critical, np.nan)
    np.testing.assert_allclose(1e9 * shift_rates.threshold, thresholds, atol=0.15)


@pytest.mark.parametrize("x", ["effect", "n", "alpha"])
def test_plot_sweep_draws_one_distinct_curve_per_setting(shift_rates, x):
    rates = shift_rates.reset_index().assign(powerful=shift_rates.rejection_rate > 0.5)
    ax = mijax.plot.plot_sweep(rates, x=x, ax=Figure().subplots())
    curves = shift_rates.sort_values(x).groupby(
        [name for name in ("effect", "n", "alpha", "test") if name != x]
    )
    assert sorted(line.get_xydata().tolist() for line in ax.lines) == sorted(
        curve[[x, "rejection_rate"]].to_numpy().tolist() for _, curve in curves
    )
    assert len({line.get_label() for line in ax.lines}) == len(curves)
    assert len({(line.get_color(), line.get_linestyle(), line.get_marker()) for line in ax.lines}) == len(
        curves
    )


def test_sweep_of_generated_tables_matches_fixed_distribution():
    options = {"tests": "g", "size_adjusted": True, **OPTIONS}
    generated = mijax.sweep(generate_table, [60], grid={"diagonal": [0.32]}, **options)
    fixed = mijax.sweep([[0.32, 0.18], [0.18, 0.32]], [60], **options)
    for column in ("rejection_rate", "size", "adjusted_power"):
        np.testing.assert_allclose(generated[column], fixed[column], atol=0.06 if column != "size" else 0.02)


def test_sweep_bins_samples_and_permutes_them_for_the_null():
    def generate(key, n, shape):
        x = jax.random.normal(key, (n,))
        return x, {"parabola": x**2, "line": x}[shape]

    rates = mijax.sweep(
        generate, 60, grid={"shape": ["parabola"]}, tests="pearson", bins=3, size_adjusted=True, **OPTIONS
    )
    assert rates.rejection_rate[0] == 1
    assert rates["size"][0] == pytest.approx(0.05, abs=0.02)


def test_sweep_traces_generator_once_for_all_numeric_values():
    traced_calls = []

    def generate(key, n, effect):
        traced_calls.append(isinstance(n, jax.Array) and isinstance(effect, jax.Array))
        return jnp.full((2, 2), n * effect)

    def run_sweep(effects, **options):
        tests = {"random": lambda table, key: jax.random.uniform(key) * table[0, 0] > 5}
        return mijax.sweep(
            generate, range(5, 50, 5), grid={"effect": effects}, tests=tests, replicates=2000, **options
        )

    rates = run_sweep([1.0, 2.0, 3.0], chunk_size=2000)
    assert sum(traced_calls) <= 2
    np.testing.assert_allclose(rates.rejection_rate, 1 - 5 / (rates.n * rates.effect), atol=0.04)
    pd.testing.assert_frame_equal(run_sweep([1.0], chunk_size=300, seed=jax.random.key(0)), rates[:9])


def test_sweep_counts_invalid_generated_tables_as_undefined():
    def generate(key, n, cell):
        return jnp.array([[9, cell], [0, 9]]) * n

    rates = mijax.sweep(generate, 1, grid={"cell": [0.0, -1.0, 0.5]}, tests="g", replicates=4)
    assert rates[["rejection_rate", "undefined"]].to_numpy().tolist() == [[1, 0], [0, 4], [0, 4]]


@pytest.mark.parametrize(
    "test",
    [
        lambda table: mijax.independence_statistic(table).statistic,
        lambda table: mijax.mutual_information(table, estimator="plugin"),
        lambda table: table[0, 0],
        lambda table: (table[0, 0] * 0.5, 1),
    ],
)
def test_sweep_rejects_bare_statistic_as_test(test):
    with pytest.raises(mijax.InputError, match=r"must return a p-value.*statistics="):
        mijax.sweep([[0.4, 0.1], [0.1, 0.4]], 50, tests=test, **OPTIONS)


def test_sweep_rejects_bounded_statistic_of_samples_as_test():
    with pytest.raises(mijax.InputError, match="grow with dependence"):
        mijax.sweep(
            generate_shift,
            50,
            grid={"effect": [1]},
            tests=lambda x, y: abs(jnp.corrcoef(x, y)[0, 1]),
            replicates=8,
        )


@pytest.mark.parametrize(
    ("generate", "options", "message"),
    [
        (generate_table, {"grid": {"diagonal": []}}, "empty"),
        (generate_table, {"grid": {"diagonal": 0.1}}, "list of values"),
        (generate_table, {"grid": {"diagonal": np.eye(2)}}, "hashable"),
        (generate_table, {"grid": {"n": [1]}}, "other than key and n"),
        (lambda key, n, alpha: jnp.eye(2), {"grid": {"alpha": [1]}}, "also a column"),
        (generate_table, {"grid": {"diagnal": [0.1]}}, "must accept.*diagnal"),
        (lambda key, n: None, {}, "must return a table"),
        (lambda key, n: jnp.ones(4), {}, "Named tests need"),
        (lambda key, n: np.random.default_rng(int(jax.random.bits(key))).random((2, 2)), {}, "JAX function"),
        (lambda key, n, p: mijax.multinomial(key, n, [p, 1 - p]), {"grid": {"p": [0.5, 2]}}, "not negative"),
    ],
)
def test_sweep_rejects_invalid_generator_or_grid(generate, options, message):
    with pytest.raises(mijax.InputError, match=message):
        mijax.sweep(generate, 10, replicates=4, **options)
