"""Entropy and mutual information against the papers' formulas, evaluated in exact or 50-digit arithmetic."""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

import mijax

ESTIMATORS = ("plugin", "miller_madow", "jackknife", "zhang")


def compute_plugin(counts):
    return -sum(k / sum(counts) * math.log(k / sum(counts)) for k in counts if k)


def compute_miller_madow(counts):
    return compute_plugin(counts) + (np.count_nonzero(counts) - 1) / (2 * sum(counts))


def compute_jackknife(counts):
    n = sum(counts)
    leave_one_out = (
        k * compute_plugin([*counts[:i], k - 1, *counts[i + 1 :]]) for i, k in enumerate(counts) if k
    )
    return n * compute_plugin(counts) - (n - 1) / n * sum(leave_one_out)


def compute_zhang(counts):
    """The double sum (1.2.2) of the thesis."""
    n = sum(counts)
    shares = [Fraction(k, n) for k in counts]
    return sum(
        Fraction(n ** (v + 1) * math.factorial(n - v - 1), v * math.factorial(n))
        * sum(p * math.prod(1 - p - Fraction(j, n) for j in range(v)) for p in shares)
        for v in range(1, n)
    )


DEFINITIONS = {
    "plugin": compute_plugin,
    "miller_madow": compute_miller_madow,
    "jackknife": compute_jackknife,
    "zhang": compute_zhang,
}


def compute_reference_mi(table, estimator):
    h = DEFINITIONS[estimator]
    return float(h(table.sum(0).tolist()) + h(table.sum(1).tolist()) - h(table.ravel().tolist()))


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_estimators_equal_their_definitions(estimator):
    tables = np.random.default_rng(0).poisson(1.5, (6, 3, 4))
    vectors = tables.reshape(6, -1)
    entropies = [float(DEFINITIONS[estimator](vector.tolist())) for vector in vectors]
    informations = [compute_reference_mi(table, estimator) for table in tables]
    conditional = np.average(informations, weights=vectors.sum(1))
    with jax.enable_x64(True):
        for function, counts, expected in (
            (mijax.entropy, vectors, entropies),
            (mijax.mutual_information, tables, informations),
            (mijax.conditional_mutual_information, tables, conditional),
        ):
            for call in (function, jax.jit(function, static_argnames="estimator")):
                np.testing.assert_allclose(call(counts, estimator=estimator), expected, atol=1e-12)


@pytest.mark.parametrize("n", [10**3, 10**6, 10**7])
@pytest.mark.parametrize("estimator", ["plugin", "zhang"])
def test_mi_in_float32_is_accurate_at_large_n(n, estimator):
    p = np.outer([0.1, 0.3, 0.6], [0.2, 0.3, 0.5]).ravel()
    table = np.random.default_rng(1).multinomial(n, p).reshape(3, 3)
    log = {"plugin": mpmath.log, "zhang": mpmath.digamma}[estimator]

    def sum_phi(counts):
        return sum(int(k) * log(int(k)) for k in np.ravel(counts))

    with mpmath.workdps(50):
        exact = float(sum_phi(table) - sum_phi(table.sum(0)) - sum_phi(table.sum(1)) + sum_phi(n))
    traced = jax.jit(lambda counts: mijax.mutual_information(counts, estimator=estimator))(table)
    assert traced.dtype == np.float32
    assert n * float(traced) == pytest.approx(exact, abs=0.01)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    ("table", "expected", "tolerance"),
    [
        ([[60000, 20000], [20000, 60000]], 0.1308120359411, 1e-6),
        ([[35000, 0], [0, 35000]], math.log(2), 1e-6),
        ([[250100, 249900], [249900, 250100]], 8.0000002e-8, 1e-3),
        ([[3, 1], [1, 3]], 0.1308120359411, 1e-6),
        ([[2, 3], [4, 6]], 0, 0),
        ([[7, 11, 13]], 0, 0),
        ([[82, 18], [18, 82]], 0.2217536937499, 1e-6),
    ],
)
def test_mi_avoids_overflow_and_cancellation(table, expected, tolerance, traced):
    def estimate_mi(counts):
        return mijax.mutual_information(counts, estimator="plugin")

    value = float((jax.jit(estimate_mi) if traced else estimate_mi)(np.array(table, np.int32)))
    assert value >= 0
    assert value == pytest.approx(expected, rel=tolerance, abs=1e-12)


def test_mi_converts_to_bits():
    bits = mijax.mutual_information([[3, 1], [1, 3]], estimator="plugin", base=2)
    assert bits == pytest.approx(0.1887218755409)


def test_conditional_mi_removes_batch_effect():
    batches = [[[81, 9], [9, 1]], [[1, 9], [9, 81]], [[0, 0], [0, 0]]]
    assert mijax.conditional_mutual_information(batches, estimator="plugin") == pytest.approx(0, abs=1e-12)


def test_entropy_gradient_is_finite_at_an_empty_cell():
    value, gradient = jax.value_and_grad(lambda k: mijax.entropy(k, estimator="plugin"))(
        jnp.array([1.0, 3, 0])
    )
    assert value == pytest.approx(0.5623351446188)
    np.testing.assert_allclose(gradient[:2], [0.2059898041253, -0.06866326804176], rtol=1e-5)
    assert np.isfinite(gradient[2])


@pytest.mark.parametrize("table", [[[5, 1, 2], [2, 7, 3]], [[2, 3, 1], [4, 6, 2]]])
def test_mi_gradient_is_pointwise_information_minus_its_mean(table):
    table = np.array(table, float)
    n = table.sum()
    pointwise = np.log(table * n / np.outer(table.sum(1), table.sum(0)))
    gradient = jax.grad(lambda k: mijax.mutual_information(k, estimator="plugin"))(table)
    np.testing.assert_allclose(gradient, (pointwise - (table * pointwise).sum() / n) / n, atol=1e-6)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_mi_is_invariant_to_padding_order_and_transposition(estimator):
    table = np.array([[5, 0, 2], [1, 7, 3]])
    others = [np.pad(table, ((1, 2), (0, 3))), table.T, table[::-1, [2, 0, 1]]]
    expected = float(mijax.mutual_information(table, estimator=estimator))
    for other in others:
        assert mijax.mutual_information(other, estimator=estimator) == pytest.approx(expected)
    gradient = jax.jit(jax.grad(lambda k: mijax.mutual_information(k, estimator=estimator)))(others[0] * 1.0)
    assert np.isfinite(gradient).all()


def test_corrected_estimates_are_not_clipped():
    table = np.array([[2, 2], [2, 2]])
    assert mijax.mutual_information(table) == pytest.approx(compute_reference_mi(table, "zhang"))
    assert mijax.mutual_information(table) < 0


def test_mi_accepts_custom_estimator():
    custom = mijax.Estimator(lambda counts: -0.5 * (counts > 0))
    table = np.array([[5, 0, 2], [1, 7, 3]])
    expected = compute_reference_mi(table, "miller_madow")
    assert mijax.mutual_information(table, estimator=custom) == pytest.approx(expected)
