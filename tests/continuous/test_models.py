import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

import mijax
from benchmarks.continuous_models import (
    draw_correlated,
    make_multinomial_model,
    make_normal_model,
    make_shared_parameter_model,
)
from mijax.continuous.fitting import compute_weighted_chi2_logsf

# One object each, so that the tests share their compiled derivatives.
NORMAL, TABLE, SHARED = make_normal_model(), make_multinomial_model(2, 3), make_shared_parameter_model()


def fit_table(counts):
    x, y = np.repeat(np.indices((2, 3)).reshape(2, -1), np.ravel(counts), axis=1)
    return mijax.fit_model(TABLE, x, y, start=np.zeros((2, 3)))


def test_fit_model_matches_normal_closed_forms():
    x, y = draw_correlated(np.random.default_rng(0), 0.6, 200)
    r = np.corrcoef(x, y)[0, 1]
    mi = -np.log1p(-r * r) / 2
    fit = mijax.fit_model(NORMAL, np.r_[x, np.nan], np.r_[y, 0], start=np.zeros(5))
    assert fit.converged
    np.testing.assert_allclose([fit.mi, fit.sample_mi, fit.likelihood_ratio_mi], mi, rtol=1e-6)
    assert fit.standard_error == pytest.approx(r / np.sqrt(200), rel=1e-5)
    for test in (fit.test, fit.likelihood_ratio_test):
        assert (test.dof, test.log_pvalue) == pytest.approx((1, stats.chi2.logsf(400 * mi, 1)), rel=1e-5)


def test_fit_model_matches_g_test_for_multinomial():
    counts = np.array([[30, 12, 9], [14, 25, 20]])
    fit, reference = fit_table(counts), stats.chi2_contingency(counts, lambda_="log-likelihood")
    p, log_ratio = counts / 110, np.log(counts / reference.expected_freq)
    mi = (p * log_ratio).sum()
    np.testing.assert_allclose([fit.mi, fit.sample_mi, fit.likelihood_ratio_mi], mi, rtol=1e-5)
    assert fit.standard_error == pytest.approx(np.sqrt(((p * log_ratio**2).sum() - mi**2) / 110), rel=1e-5)
    np.testing.assert_allclose(fit.weights, [1, 1], rtol=1e-5)
    np.testing.assert_allclose(
        [fit.test.pvalue, fit.likelihood_ratio_test.pvalue], reference.pvalue, rtol=1e-3
    )


def test_fit_model_warns_without_convergence():
    with pytest.warns(UserWarning, match="did not converge"):
        fit = fit_table([[30, 0, 9], [14, 25, 20]])
    assert not fit.converged
    assert np.isnan([fit.standard_error, fit.test.pvalue]).all()
    with pytest.warns(UserWarning, match="not finite at the starting values"):
        mijax.fit_model(NORMAL, [1, 2, 3], [2, 1, 3], start=[0, 0, -1000, 0, 0])


def test_fit_model_holds_size_when_weight_is_not_one():
    generator = np.random.default_rng(1)
    fits = [mijax.fit_model(SHARED, *draw_correlated(generator, 0, 100), start=0.1) for _ in range(120)]
    np.testing.assert_allclose([fit.weights for fit in fits], 0.5, rtol=0.01)
    for pvalues in ([f.test.pvalue for f in fits], [f.likelihood_ratio_test.pvalue for f in fits]):
        assert stats.kstest(pvalues, "uniform").pvalue > 0.01


def test_fit_model_shares_compilation_across_sample_sizes():
    traces = []
    model = dataclasses.replace(SHARED, log_x=lambda *args: traces.append(1) or SHARED.log_x(*args))
    counts = []
    for n in (20, 33, 150):
        mijax.fit_model(model, *draw_correlated(np.random.default_rng(n), 0, n), start=0.1)
        counts.append(len(traces))
    assert len(set(counts)) == 1


def test_model_mi_and_gradient_match_closed_form():
    def sample(theta, key):
        x, noise = jax.random.normal(key, (2,))
        return theta + x, theta * x + noise

    drawn = dataclasses.replace(SHARED, x_support=None, y_support=None, sample=sample)
    for model, tolerance in ((SHARED, 1e-4), (drawn, 0.015)):
        both = jax.jit(jax.value_and_grad(mijax.model_mi, 1), static_argnums=0)
        value, slope = both(model, jnp.array(1.0), key=0)
        assert (value, slope) == pytest.approx((np.log(2) / 2, 0.5), abs=tolerance)


def test_fit_model_raises_for_invalid_model_or_samples():
    x, y = draw_correlated(np.random.default_rng(2), 0.5, 50)
    with pytest.raises(mijax.InputError, match="widen the supports"):
        mijax.fit_model(NORMAL, x + 7, y, start=np.zeros(5))
    with pytest.raises(mijax.InputError, match="not in y_support"):
        mijax.fit_model(TABLE, [0, 1], [0, 3], start=np.zeros((2, 3)))
    with pytest.raises(mijax.InputError, match="infinite"):
        mijax.fit_model(NORMAL, [0, np.inf], [0, 3], start=np.zeros(5))
    with pytest.raises(mijax.InputError, match="x_support and y_support, or sample"):
        mijax.Model(NORMAL.log_joint, NORMAL.log_x, NORMAL.log_y)


@pytest.mark.parametrize("q", [0.01, 2, 30, 3000])
def test_weighted_chi2_logsf_matches_closed_form(q):
    exact = np.log(2 - np.exp(-q / 2)) - q / 2
    assert compute_weighted_chi2_logsf(q, np.array([1, 1, 0.5, 0.5])) == pytest.approx(exact, abs=1e-6)


def test_weighted_chi2_logsf_matches_convolution():
    exact = integrate.quad(lambda z: stats.norm.pdf(z) * stats.chi2.sf(6 - 0.1 * z * z, 1), -12, 12)[0]
    assert np.exp(compute_weighted_chi2_logsf(6, np.array([1, 0.1]))) == pytest.approx(exact, rel=1e-5)


@pytest.mark.parametrize(("nodes", "limit"), [(64, 8), (128, 8), (128, 2)])
def test_model_mi_is_accurate_or_reports_quadrature_error(nodes, limit):
    support = mijax.Continuum(-limit, limit, nodes)
    model = dataclasses.replace(NORMAL, x_support=support, y_support=support)
    rho = np.r_[np.linspace(0, 0.98, 30), 0.99]
    theta = np.c_[np.zeros((len(rho), 4)), np.arctanh(rho)]
    values = np.asarray(jax.jit(jax.vmap(functools.partial(mijax.model_mi, model)))(theta))
    is_defined = ~np.isnan(values)
    np.testing.assert_allclose(values[is_defined], -np.log1p(-(rho[is_defined] ** 2)) / 2, atol=0.01)
    assert is_defined[-1] == ((nodes, limit) == (128, 8))


def test_model_mi_raises_or_has_nan_gradient_for_too_few_nodes():
    theta = np.r_[np.zeros(4), np.arctanh(0.99)]
    with pytest.raises(mijax.InputError, match="nodes"):
        mijax.model_mi(NORMAL, theta)
    assert np.isnan(jax.jit(jax.grad(functools.partial(mijax.model_mi, NORMAL)))(theta)[4])


def test_model_fit_converts_to_frame():
    fit = fit_table([[30, 12, 9], [14, 25, 20]])
    assert fit.to_frame().loc[0, ["mi", "pvalue", "dof"]].tolist() == [fit.mi, fit.test.pvalue, 2]
    assert "likelihood_ratio_pvalue" in fit._repr_html_()
