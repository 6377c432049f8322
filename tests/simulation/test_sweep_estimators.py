from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import mijax

JOINT = np.array([[0.4, 0.1], [0.15, 0.35]])
OPTIONS = {"replicates": 20_000, "chunk_size": 4096}


class Bounds(NamedTuple):
    estimate: float
    low: float
    high: float


def test_sweep_estimators_matches_exact_bias_and_variance():
    n, p = 12, 0.2
    k = np.arange(n + 1)
    pmf, truth = stats.binom(n, p).pmf(k), stats.entropy([p, 1 - p], base=2)
    zhang = sum(c / n * (special.digamma(n) - special.digamma(np.maximum(c, 1))) for c in (k, n - k))
    exact = {"plugin": stats.entropy([k, n - k], base=2), "zhang": zhang / np.log(2)}
    errors = mijax.sweep_estimators(
        [p, 1 - p], n, quantity="entropy", estimators=list(exact), level=None, base=2, **OPTIONS
    )
    for row, values in zip(errors.itertuples(), exact.values(), strict=True):
        assert row.truth == pytest.approx(truth)
        assert row.bias == pytest.approx(pmf @ values - truth, abs=4 * row.standard_error)
        assert row.variance == pytest.approx(pmf @ values**2 - (pmf @ values) ** 2, rel=0.05)
        assert row.rmse**2 == pytest.approx(pmf @ (values - truth) ** 2, rel=0.05)
        assert np.isnan(row.coverage)


def test_sweep_estimators_measures_custom_coverage_and_excludes_undefined_tables():
    truth = stats.entropy(JOINT.sum(0)) + stats.entropy(JOINT.sum(1)) - stats.entropy(JOINT.ravel())

    def compute_first_cell_interval(table):
        centre = jnp.where(table[0, 0] == 0, jnp.nan, truth + table[0, 0] - 2)
        return Bounds(centre, centre - 1.5, centre + 1.5)

    (row,) = mijax.sweep_estimators(JOINT, 5, estimators=compute_first_cell_interval, **OPTIONS).itertuples()
    distribution = stats.binom(5, 0.4)
    assert row.estimator == "compute_first_cell_interval"
    assert row.undefined / 20_000 == pytest.approx(distribution.pmf(0), abs=0.01)
    assert row.coverage == pytest.approx(
        distribution.pmf([1, 2, 3]).sum() / distribution.sf(0), abs=4 * row.coverage_standard_error
    )
    assert row.width == pytest.approx(3)


def test_sweep_estimators_default_coverage_is_nominal_for_any_chunk_size():
    def run_sweep(chunk_size):
        return mijax.sweep_estimators(
            JOINT, [500, 520], estimators="zhang", replicates=5000, chunk_size=chunk_size
        )

    errors = run_sweep(4096)
    assert errors.coverage.between(0.93, 0.98).all()
    pd.testing.assert_frame_equal(errors, run_sweep(333), check_exact=True)


def test_sweep_estimators_keeps_precision_of_tiny_errors():
    # Under independence 2 n MI is chi-square with one degree of freedom.
    n = 10**9
    (row,) = mijax.sweep_estimators(
        np.full((2, 2), 0.25), n, estimators="plugin", level=None, **OPTIONS
    ).itertuples()
    assert 2 * n * row.bias == pytest.approx(1, abs=0.04)
    assert 4 * n**2 * row.variance == pytest.approx(2, abs=0.2)
