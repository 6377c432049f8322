import functools

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import optimize

import mijax

LINKS = {
    "logit": sm.families.links.Logit,
    "probit": sm.families.links.Probit,
    "cloglog": sm.families.links.CLogLog,
}


@pytest.fixture
def data():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(200, 4))
    y = x[:, 0] + generator.normal(size=200) > 0.8
    x[:, 1] = np.exp(x[:, 0])
    x[::7, 2] = np.nan
    x[:, 3] += 3 * y
    return x, y


@pytest.mark.parametrize("link", LINKS)
def test_bernoulli_mi_matches_statsmodels(data, link):
    x, y = data
    family = sm.families.Binomial(LINKS[link]())
    models = [sm.GLM(1.0 * y, sm.add_constant(v), family, missing="drop") for v in x.T]
    # Without a start near the maximum, statsmodels' reweighting diverges on the skewed column.
    starts = [optimize.fmin(lambda b, m=m: -m.loglike(b), [-1, 0], disp=False) for m in models]
    references = [
        model.fit(start_params=start, tol=1e-12) for model, start in zip(models, starts, strict=True)
    ]
    expected = np.array([[p.deviance, p.null_deviance, p.nobs, *p.params] for p in references]).T
    estimate = functools.partial(mijax.bernoulli_mi, link=link)
    for fit, rtol in ((estimate(x, y), 1e-4), (jax.jit(estimate)(x, y), 1e-3)):
        np.testing.assert_allclose(
            [fit.deviance, fit.null_deviance, fit.n, fit.intercept, fit.slope], expected, rtol
        )
        np.testing.assert_allclose(fit.mi, (expected[1] - expected[0]) / (2 * expected[2]), atol=1e-6)
        assert np.all(fit.converged)


@pytest.mark.parametrize("link", LINKS)
def test_bernoulli_mi_handles_separation_and_degenerate_columns(link):
    x = np.array([[1, 2, 3, 4], [4, 3, 2, 1], [1, 2, 2, 3], [5, 5, 5, 5], [1, np.inf, 2, 3]]).T
    fit = mijax.bernoulli_mi(x, ["no", "no", "yes", "yes"], link=link)
    np.testing.assert_allclose(fit.mi, np.log(2) * np.array([1, 1, 0.5, 0, np.nan]), rtol=1e-6)
    np.testing.assert_array_equal(fit.slope, [np.inf, -np.inf, np.inf, 0, np.nan])
    assert fit.separated.tolist() == [True, True, True, False, False]
    assert fit.converged.tolist() == [False, False, False, True, False]
    always = mijax.bernoulli_mi([1, 2, 3], [1, 1, 1], link=link)
    assert (always.mi, always.intercept) == (0, np.inf)


@pytest.mark.parametrize("link", LINKS)
def test_bernoulli_mi_is_invariant_to_offset_and_consistent_outlier(data, link):
    x, y = data[0][:, 0], data[1]
    deviance = functools.partial(lambda x, y: float(mijax.bernoulli_mi(x, y, link=link).deviance))
    assert deviance(np.r_[x, 1e6], np.r_[y, True]) == pytest.approx(deviance(x, y), rel=1e-6)
    assert deviance(x + 1e9, y) == pytest.approx(deviance(x, y), rel=1e-6)


def test_bernoulli_mi_gradient_is_residual_times_slope(data):
    x, y = data[0][:, 0], data[1]
    reference = sm.Logit(y, sm.add_constant(x)).fit(disp=0)
    gradient = jax.jit(jax.grad(lambda x: mijax.bernoulli_mi(x, y).mi))(x)
    np.testing.assert_allclose(gradient, (y - reference.predict()) * reference.params[1] / 200, atol=1e-6)


@pytest.mark.parametrize("link", LINKS)
def test_bernoulli_test_holds_size(link):
    generator = np.random.default_rng(1)
    test = mijax.bernoulli_test(generator.normal(size=(150, 4000)), np.arange(150) < 45, link=link)
    assert 0.04 < (test.pvalue <= 0.05).mean() < 0.062


def test_compare_links_efficiency_detects_misspecified_model():
    generator = np.random.default_rng(2)
    x = generator.normal(size=3000)
    table = pd.DataFrame({"linear": x, "wrapped": np.where(x < -0.5, x + 5, x), "constant": 1.0})
    result = mijax.compare_links(
        table, x + generator.normal(size=3000) > 0, links=["probit"], permutations=39
    )
    linear, wrapped, constant = result["efficiency"]
    assert linear == pytest.approx(1, abs=0.08)
    assert wrapped < 0.7
    assert np.isnan(constant)


def test_bernoulli_mi_raises_for_invalid_response_or_link():
    with pytest.raises(mijax.InputError, match="3 labels"):
        mijax.bernoulli_mi([1, 2, 3], [0, 1, 2])
    with pytest.raises(mijax.InputError, match="cloglog"):
        mijax.bernoulli_mi([1, 2, 3], [0, 1, 0], link="log")


def test_bernoulli_test_under_jit_and_vmap_matches_eager(data):
    x, y = data
    responses = np.stack([y, 2 * y - 1, y + 1, np.arange(200) % 3])
    result = np.asarray(jax.jit(jax.vmap(mijax.bernoulli_test, (None, 0)))(x, responses))
    np.testing.assert_allclose(
        result[:, :3], np.stack([mijax.bernoulli_test(x, y)] * 3, 1), rtol=1e-3, atol=1e-4
    )
    assert np.isnan(result[:3, 3]).all()
