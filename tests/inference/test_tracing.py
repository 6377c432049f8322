"""Tests and intervals under jit and vmap, and on sharded stacks, against the eager call."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import mijax
from mijax.inference import independence
from mijax.nulls.calibrated import build_null_distribution

GENERATOR = np.random.default_rng(0)
TABLES = GENERATOR.poisson(np.array([0.8, 3, 20, 300])[:, None, None] * (1 + 0.3 * np.eye(2, 3)))
STRATA = GENERATOR.poisson(4, (3, 2, 2, 3))
CASES = {
    "calibrated": (mijax.independence_test, TABLES, {"statistic": "zhang", "dof": 5}),
    "asymptotic": (mijax.independence_test, TABLES, {"method": "asymptotic"}),
    "permutation": (
        mijax.independence_test,
        TABLES,
        {"method": "permutation", "key": 3, "permutations": 1500},
    ),
    "conditional": (mijax.conditional_independence_test, STRATA, {"statistic": "pearson"}),
    "goodness_of_fit": (mijax.goodness_of_fit_test, TABLES[:, 0], {"probabilities": [0.4, 0.3, 0.3]}),
    "mi_value": (mijax.mi_test, TABLES, {"value": 0.02}),
    "bootstrap": (mijax.entropy_interval, TABLES[:, 0], {"method": "bootstrap", "key": 3, "resamples": 99}),
}


@pytest.mark.parametrize("case", CASES)
def test_traced_result_equals_eager_result_and_is_nan_for_invalid_tables(case):
    function, counts, options = CASES[case]
    function = functools.partial(function, **options)
    with_invalid = np.concatenate([counts, -counts[-1:], counts[-1:] + 0.5, 0 * counts[-1:]])
    traced = np.array(jax.jit(jax.vmap(function))(with_invalid))
    np.testing.assert_allclose(traced[:, :-3], function(counts), rtol=5e-5, atol=2e-6)
    assert np.isnan(traced[:3, -3:]).all()


def test_calibrated_test_supports_nested_transformations():
    stack = np.stack([TABLES, TABLES[::-1]])
    expected = mijax.independence_test(stack).pvalue
    jitted = jax.jit(mijax.independence_test)
    for function in (jax.vmap(jax.vmap(jitted)), functools.partial(jax.lax.map, jitted), jitted):
        np.testing.assert_allclose(function(stack).pvalue, expected, rtol=1e-6)
    assert jitted(np.zeros((0, 2, 2))).pvalue.shape == (0,)


@pytest.mark.parametrize(("statistic", "x64"), [("zhang", False), ("g", True), ("pearson", True)])
def test_calibrated_test_on_the_device_equals_the_host(statistic, x64, monkeypatch):
    generator = np.random.default_rng(1)
    means = generator.choice([25, 60, 300], (1100, 1, 1)) * np.linspace(0.8, 1.2, 6)
    tables = generator.poisson(np.broadcast_to(means, (1100, 5, 6)))
    tables[::3, 1], tables[::4, :, 2] = 0, 0
    tables[:5] = generator.poisson(3 + 3 * np.eye(5, 6), (5, 5, 6))
    tables[5], tables[6, 1:], tables[7] = 0, 0, np.eye(5, 6)
    expected = mijax.independence_test(tables, statistic=statistic).log_pvalue
    host_counts, calibrate = [], independence._calibrate

    def record_host_call(tables, *arguments, **options):
        host_counts.append(len(tables))
        return calibrate(tables, *arguments, **options)

    monkeypatch.setattr(independence, "_calibrate", record_host_call)
    with jax.enable_x64(x64):
        actual = jax.jit(functools.partial(mijax.independence_test, statistic=statistic))(tables).log_pvalue
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-10 if x64 else 2e-4)
    assert 2 <= sum(host_counts) <= 10


def test_table_beyond_the_calibration_limit_gives_nan_under_jit():
    tables = np.array([[[3, 0], [0, 3]], [[1e15, 2], [3, 1e15]]])
    np.testing.assert_allclose(jax.jit(mijax.independence_test)(tables).pvalue, [0.1, np.nan], rtol=1e-6)


def test_mi_test_accepts_a_traced_value():
    pvalues = jax.jit(lambda value: mijax.mi_test(TABLES[2], value).pvalue)(np.array([0.05, 0]))
    np.testing.assert_allclose(pvalues, [mijax.mi_test(TABLES[2], 0.05).pvalue, np.nan], rtol=1e-5)


def test_permutation_test_lowers_for_cuda_without_a_callback():
    test = jax.jit(lambda key: mijax.independence_test(TABLES, method="permutation", key=key).pvalue)
    module = jax.export.export(test, platforms=["cuda"])(jax.random.key(0)).mlir_module()
    assert "stablehlo.while" in module
    assert "python_gpu_callback" not in module


@pytest.mark.parametrize(("totals", "statistic"), [([4, 4, 4], "pearson"), ([300] * 5, "g")])
def test_null_distribution_is_a_pytree_with_a_traceable_logsf(totals, statistic):
    null = build_null_distribution(totals, totals, statistic)
    values = np.r_[0, null.values[:20], 5.5, 1e4]
    actual = jax.jit(lambda null, values: null.logsf(values))(null, values)
    np.testing.assert_allclose(actual, null.logsf(values), rtol=1e-5, atol=1e-5)


def test_sharded_stacks_give_the_same_results_without_gathering():
    script = Path(__file__).with_name("check_sharding.py")
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    process = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
