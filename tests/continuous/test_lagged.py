import functools

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import mutual_info_score

import mijax
from benchmarks.continuous_models import draw_autoregressive, draw_coupled_series


def test_lagged_mi_is_nan_only_at_lags_without_complete_pairs():
    result = mijax.lagged_mi([0, np.nan, 1, np.nan], lags=[0, 1, 9])
    np.testing.assert_allclose(result.mi, [np.log(2), np.nan, np.nan])
    assert result.n.tolist() == [2, 0, 0]
    assert np.isnan(result.pvalue[1:]).all()


def test_lagged_mi_pairs_x_with_later_y():
    x, y = np.random.default_rng(0).integers(4, size=(2, 100))
    result = mijax.lagged_mi(x, y, lags=[3, -2], permutations=9)
    pairs = [(x[:-3], y[3:]), (x[2:], y[:-2])]
    np.testing.assert_allclose(result.mi, [mutual_info_score(*pair) for pair in pairs])
    np.testing.assert_allclose(result.r2, [np.corrcoef(*pair)[0, 1] ** 2 for pair in pairs])


@pytest.mark.parametrize("estimator", ["plugin", "zhang", "kde", "knn"])
def test_lagged_mi_detects_lag_without_correlation(estimator):
    x, noise = np.random.default_rng(1).normal(size=(2, 300))
    result = mijax.lagged_mi(x, np.roll(x, 2) ** 2 + noise / 3, lags=2, estimator=estimator, permutations=39)
    assert result.lags[result.simultaneous_pvalue <= 0.05].tolist() == [2]
    assert result.lags[result.mi > result.simultaneous_critical].tolist() == [2]
    assert (result.simultaneous_critical >= result.critical).all()
    assert result.r2[-1] < 0.1


@pytest.mark.parametrize(
    ("phi", "count", "method", "low", "high"),
    [
        (0, 1, None, 0.04, 0.16),
        (0.9, 2, None, 0.04, 0.16),
        (0.9, 2, "shift", 0.04, 0.16),
        (0.9, 2, "shuffle", 0.4, 1),
    ],
)
def test_lagged_mi_rejection_rate_matches_surrogate_method(phi, count, method, low, high):
    generator, rejected = np.random.default_rng(2), []
    for seed in range(200):
        series = [draw_autoregressive(generator, phi, 200) for _ in range(count)]
        result = mijax.lagged_mi(*series, lags=[1, 2], method=method, permutations=9, seed=seed)
        rejected.append([result.pvalue[0] <= 0.1, result.simultaneous_pvalue.min() <= 0.1])
    assert all(low < rate < high for rate in np.mean(rejected, 0))


def test_lagged_mi_excludes_lag_zero_from_simultaneous_test():
    result = mijax.lagged_mi(
        draw_autoregressive(np.random.default_rng(3), 0.7, 300), lags=range(3), permutations=99
    )
    assert result.simultaneous_pvalue[:2].tolist() == [1, 0.01]


@pytest.mark.parametrize("estimator", ["plugin", "gaussian", "kde", "knn"])
def test_lagged_mi_of_constant_is_zero_without_compilation(estimator, caplog):
    mijax.lagged_mi(np.arange(30), lags=1, estimator=estimator, permutations=3)
    with jax.log_compiles():
        result = mijax.lagged_mi(np.ones(41), lags=20, estimator=estimator, permutations=3)
    assert "Compiling" not in caplog.text
    assert (result.mi == 0).all()
    assert (result.pvalue == 1).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lags": 50}, "from 1 to 8"),
        ({"lags": [1.5]}, "integers"),
        ({"lags": 2, "method": "shift"}, "Omit it"),
        ({"lags": 2, "y": np.arange(9)}, "same number"),
        ({"lags": 2, "y": np.ones((10, 2))}, "one-dimensional"),
    ],
)
def test_lagged_mi_raises_for_invalid_input(options, message):
    with pytest.raises(mijax.InputError, match=message):
        mijax.lagged_mi(np.arange(10), **options)


def test_transfer_entropy_matches_closed_form():
    source, target = draw_coupled_series(np.random.default_rng(4), 0.8, 5000, source_phi=0, lag=3)
    for estimator, tolerance in (("gaussian", 0.02), ("knn", 0.04)):
        estimate = functools.partial(mijax.transfer_entropy, estimator=estimator, permutations=1)
        assert estimate(source, target, lag=3, history=2).estimate == pytest.approx(
            np.log(1.64) / 2, abs=tolerance
        )
        assert abs(estimate(source, target, lag=2).estimate) < tolerance


def test_transfer_entropy_of_discrete_series_matches_entropies():
    source, noise = np.random.default_rng(5).integers(2, size=(2, 400))
    target = np.roll(source, 1) + noise
    rows = pd.DataFrame({"x": source[1:-1], "y": target[2:], "a": target[1:-1], "b": target[:-2]})
    terms = [stats.entropy(rows.value_counts([*columns])) for columns in ("xab", "yab", "xyab", "ab")]
    result = mijax.transfer_entropy(source, target, history=2, estimator="plugin", permutations=19)
    assert (result.estimate, result.pvalue, result.n) == pytest.approx(
        (np.dot(terms, [1, 1, -1, -1]), 0.05, 398)
    )


@pytest.mark.parametrize("estimator", ["knn", "gaussian"])
def test_transfer_entropy_finds_direction_despite_missing_values(estimator):
    source, target = draw_coupled_series(np.random.default_rng(6), 0.5, 600)
    source[10] = target[100] = np.nan
    test = functools.partial(mijax.transfer_entropy, estimator=estimator, permutations=39)
    forward = test(source, target)
    assert (forward.pvalue, forward.n) == (0.025, 596)
    assert forward.estimate > forward.critical > forward.null_mean
    assert test(target, source).pvalue > 0.05


def test_transfer_entropy_holds_size_for_uncoupled_series():
    generator = np.random.default_rng(7)
    pvalues = [
        mijax.transfer_entropy(*draw_coupled_series(generator, 0, 150, 0.8), permutations=4, seed=seed).pvalue
        for seed in range(150)
    ]
    assert 0.11 < np.mean(np.array(pvalues) <= 0.2) < 0.29


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"history": 0}, "history"),
        ({"lag": 0}, "lag"),
        ({"lag": 9}, "at least 13"),
        ({"estimator": "kde"}, "knn"),
    ],
)
def test_transfer_entropy_raises_for_invalid_options(options, message):
    with pytest.raises(mijax.InputError, match=message):
        mijax.transfer_entropy(np.arange(10), np.arange(10), **options)
