import functools
import itertools

import jax
import numpy as np
import pytest
from scipy import special, stats

import mijax
from mijax.inference.standard_errors import compute_conditional_mi_standard_error, compute_mi_standard_error

TABLE = np.array([[30, 10, 4], [9, 25, 12]])


def draw_tables(p, n, count=2000):
    return np.random.default_rng(0).multinomial(n, p.ravel(), count).reshape(-1, *p.shape)


def compute_true_mi(p):
    return max(special.rel_entr(p, np.outer(p.sum(1), p.sum(0))).sum(), 0)


def compute_coverage(interval, truth):
    return np.mean((np.asarray(interval.low) <= truth + 1e-9) & (truth <= np.asarray(interval.high)))


@pytest.mark.parametrize("strength", [0, 0.3, 1, 3])
@pytest.mark.parametrize("size", [2, 4])
def test_score_interval_covers_from_independence_to_strong_dependence(size, strength):
    p = special.softmax(strength * np.eye(size))
    tables = draw_tables(p, int(np.ceil(5 / p.min())))
    default = mijax.mi_interval(tables)
    assert compute_coverage(default, compute_true_mi(p)) >= 0.92
    assert (
        compute_coverage(mijax.entropy_interval(tables.reshape(len(tables), -1)), special.entr(p).sum())
        >= 0.92
    )
    if strength >= 1:
        normal = mijax.mi_interval(tables, method="normal")
        assert np.median(default.high - default.low) <= 1.3 * np.median(normal.high - normal.low)


@pytest.mark.parametrize("estimator", ["zhang", "plugin", "miller_madow"])
def test_score_interval_has_positive_width_for_tiny_tables(estimator):
    tables = np.array(list(itertools.product(range(4), repeat=4))[1:])
    for interval in (
        mijax.mi_interval(tables.reshape(-1, 2, 2), estimator=estimator),
        mijax.entropy_interval(tables, estimator=estimator),
    ):
        estimate, error, low, high = jax.device_get(interval)
        assert ((low <= estimate) & (estimate <= high) & (high - low > 0.01) & (error > 0)).all()


@pytest.mark.parametrize("strength", [0, 1])
def test_standard_error_matches_the_standard_deviation_of_the_estimate(strength):
    interval = mijax.mi_interval(draw_tables(special.softmax(strength * np.eye(5)), 500))
    assert np.median(interval.standard_error) == pytest.approx(np.std(interval.estimate), rel=0.25)


def test_conditional_standard_error_reduces_to_that_of_mi_interval():
    error = compute_mi_standard_error(TABLE * 1.0)
    assert mijax.mi_interval(TABLE).standard_error == pytest.approx(error)
    assert compute_conditional_mi_standard_error(np.dstack([TABLE, 0.0 * TABLE, TABLE])) == pytest.approx(
        error / 2**0.5
    )


def test_normal_interval_uses_the_first_order_variance():
    p = TABLE / TABLE.sum()
    pointwise = np.log(p / np.outer(p.sum(1), p.sum(0)))
    error = np.sqrt(((p * pointwise**2).sum() - compute_true_mi(p) ** 2) / TABLE.sum())
    interval = mijax.mi_interval(TABLE, estimator="plugin", method="normal", level=0.9, base=2)
    expected = [compute_true_mi(p), error, *stats.norm.interval(0.9, compute_true_mi(p), error)]
    np.testing.assert_allclose(interval, np.array(expected) / np.log(2), rtol=1e-6)


@pytest.mark.parametrize("estimator", ["plugin", "zhang"])
def test_jackknife_matches_explicit_leave_one_out(estimator):
    reduced_tables = TABLE - np.repeat(np.eye(6), TABLE.ravel(), axis=0).reshape(-1, 2, 3)
    values = np.asarray(mijax.mutual_information(reduced_tables, estimator=estimator))
    error = mijax.mi_interval(TABLE, estimator=estimator, method="jackknife").standard_error
    assert error == pytest.approx(values.std() * (TABLE.sum() - 1) ** 0.5, rel=1e-4)


def test_bootstrap_approaches_the_normal_interval():
    normal = mijax.mi_interval(50 * TABLE, method="normal")
    bootstrap = mijax.mi_interval(50 * TABLE, method="bootstrap", key=0)
    np.testing.assert_allclose(bootstrap, normal, atol=0.25 * normal.standard_error)
    assert bootstrap.standard_error == pytest.approx(float(normal.standard_error), rel=0.1)


@pytest.mark.parametrize("method", ["score", "normal", "jackknife"])
def test_mi_test_inverts_mi_interval(method):
    interval = mijax.mi_interval(TABLE, method=method, base=2)
    test = functools.partial(mijax.mi_test, TABLE, [interval.low, interval.high], method=method, base=2)
    np.testing.assert_allclose(test().pvalue, 0.05, rtol=1e-4)
    np.testing.assert_allclose(test(alternative="greater").pvalue, [0.025, 0.975], rtol=1e-4)
    np.testing.assert_allclose(test(alternative="less").pvalue, [0.975, 0.025], rtol=1e-4)


def test_hill_interval_has_nominal_coverage():
    p = special.softmax(-np.log(np.arange(1, 21)))
    assert 0.93 < compute_coverage(mijax.diversity_interval(draw_tables(p, 1000), 2), 1 / (p**2).sum()) < 0.97


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mijax.mi_interval(TABLE, level=95), "level"),
        (lambda: mijax.mi_interval(TABLE, method="bootstrap"), "key must be"),
        (lambda: mijax.mi_interval(TABLE, key=jax.random.key(0)), "bootstrap"),
        (lambda: mijax.mi_interval(TABLE, method="bootstrap", key=0, resamples=10**9), "resamples"),
        (lambda: mijax.mi_interval(TABLE / 7), "integers"),
        (lambda: mijax.mi_test(TABLE, 0), "independence_test"),
        (lambda: mijax.mi_test([TABLE, TABLE], [1, 2, 3]), "each table"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(mijax.InputError, match=message):
        call()
