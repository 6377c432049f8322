"""Dependence within and between time series: mutual information by lag, and transfer entropy."""

import numbers
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import numpy as np
from jax.typing import ArrayLike
from numpy.lib.stride_tricks import sliding_window_view

from mijax.continuous.gaussian import fit_gaussian
from mijax.continuous.resampling import (
    EstimatorLike,
    SampleEstimator,
    draw_in_batches,
    draw_permutations,
    drop_incomplete,
    make_sample_estimator,
)
from mijax.continuous.samples import (
    align_inputs,
    attach_variable_names,
    check_not_traced,
    convert_to_floats,
    move_samples_last,
)
from mijax.core.errors import InputError, check_choice, check_fraction, check_integer
from mijax.core.keys import Seed, as_generator
from mijax.inference.results import TabularResult
from mijax.nulls.monte_carlo import check_resample_count, compute_critical_value, compute_monte_carlo_pvalue

__all__ = ["LaggedMI", "TransferEntropy", "lagged_mi", "transfer_entropy"]

SurrogateMethod = Literal["shuffle", "segments", "shift"]
type SurrogateSampler = Callable[[np.random.Generator, np.ndarray, int], np.ndarray]

_MAX_HISTORY = 64


class _LaggedMIFields(NamedTuple):
    lags: np.ndarray
    mi: np.ndarray
    pvalue: np.ndarray
    critical: np.ndarray
    simultaneous_pvalue: np.ndarray
    simultaneous_critical: np.ndarray
    r2: np.ndarray
    n: np.ndarray


class LaggedMI(TabularResult, _LaggedMIFields):
    """The result of :func:`lagged_mi`: NumPy arrays with one value per lag, NaN for too few complete pairs.

    Parameters
    ----------
    lags, mi
        The lags, and the estimate at each in nats.
    pvalue, critical
        The p-value and the critical value of ``mi``, for one lag chosen in advance.
    simultaneous_pvalue, simultaneous_critical
        The same, adjusted for testing all the lags.
    r2
        The squared correlation.
    n
        The number of complete pairs.

    Examples
    --------
    >>> lagged_mi([0, 1] * 10, lags=2).to_frame()[["lags", "n"]]
       lags   n
    0     1  19
    1     2  18
    """


class _TransferEntropyFields(NamedTuple):
    estimate: float
    pvalue: float
    critical: float
    null_mean: float
    n: int


class TransferEntropy(TabularResult, _TransferEntropyFields):
    """The result of :func:`transfer_entropy`.

    Parameters
    ----------
    estimate
        The transfer entropy in nats. A nearest-neighbour estimate can be slightly negative.
    pvalue, critical
        The p-value, and the critical value of ``estimate`` at ``alpha``.
    null_mean
        The mean estimate over the surrogates, which is the estimator's bias.
    n
        The number of complete time points.

    Examples
    --------
    >>> x, y = np.random.default_rng(0).normal(size=(2, 100))
    >>> transfer_entropy(x, y, permutations=9).to_frame().columns.tolist()
    ['estimate', 'pvalue', 'critical', 'null_mean', 'n']
    """


def lagged_mi(
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    lags: int | Iterable[int],
    estimator: EstimatorLike = "plugin",
    bins: int | None = None,
    method: SurrogateMethod | None = None,
    permutations: int = 999,
    alpha: float = 0.05,
    seed: Seed = 0,
) -> LaggedMI:
    """Estimate and test the mutual information, in nats, of ``x[t]`` and ``y[t + h]`` at each lag ``h``.

    Parameters
    ----------
    x, y
        Stationary series with equal time steps; NaN is missing. Without ``y``, ``x`` is paired with itself.
    lags
        Integers of either sign. A single ``h`` means 1 to ``h`` for one series, and ``-h`` to ``h`` for two.
    estimator, bins
        As in :func:`sample_mi_test`. A table estimator bins each whole series once.
    method
        How surrogates of ``y`` are drawn. ``"shuffle"``, the default for one series, tests for white noise.
        ``"segments"``, the default for two, reorders three long segments, which preserves the
        autocorrelation. ``"shift"`` rotates the series, and cannot give simultaneous p-values below about
        ``len(lags) / len(x)``.
    permutations
        The number of surrogates, up to 10**7, which all lags share.
    alpha
        The significance level of the critical values.
    seed
        An integer, a JAX key or a NumPy generator.

    Returns
    -------
    LaggedMI
        Estimates, p-values and critical values by lag.

    References
    ----------
    Brillinger, D. R. (2004). Some data analyses using mutual information, section 4.2.

    Examples
    --------
    >>> x = np.random.default_rng(0).normal(size=200)
    >>> result = lagged_mi(x, np.roll(x, 2), lags=5)
    >>> result.lags[result.simultaneous_pvalue < 0.01].tolist()
    [2]
    """
    is_single = y is None
    check_resample_count("permutations", permutations)
    check_fraction("alpha", alpha)
    draw_surrogates, generator = _get_surrogate_sampler(method, is_single), as_generator(seed)
    sample_estimator = make_sample_estimator(estimator, bins)
    first, second = _prepare_series(sample_estimator.min_samples, x=x, y=x if y is None else y)
    lag_values = _expand_lags(lags, is_single, len(first) - sample_estimator.min_samples)
    r2 = np.array([_compute_r2(*_apply_lag(first, second, lag)) for lag in lag_values])
    first, second = sample_estimator.encode_values(first), sample_estimator.encode_values(second)

    def draw_null(count: int) -> np.ndarray:
        surrogates = draw_surrogates(generator, second, count)
        mi, n = _estimate_by_lag(surrogates if is_single else first, surrogates, lag_values, sample_estimator)
        return mi * n

    # The null distribution of n * MI is nearly the same at every lag, whatever its number of pairs.
    mi, n = _estimate_by_lag(first, second, lag_values, sample_estimator)
    null = draw_in_batches(draw_null, permutations, len(first))
    # A series against itself at lag 0 is not a test, and would dominate the maximum.
    is_tested = ~np.isnan(mi) & ((lag_values != 0) | (not is_single))
    null_maximum = np.fmax.reduce(null, 1, where=is_tested, initial=-np.inf, keepdims=True)

    def test_lags(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        critical = np.where(np.isnan(mi), np.nan, compute_critical_value(draws, alpha) / np.maximum(n, 1))
        return compute_monte_carlo_pvalue(mi * n, draws), critical

    return LaggedMI(
        lag_values, mi, *test_lags(null), *test_lags(np.where(is_tested, null_maximum, null)), r2, n
    )


def transfer_entropy(
    source: ArrayLike,
    target: ArrayLike,
    *,
    history: int = 1,
    lag: int = 1,
    estimator: EstimatorLike = "knn",
    bins: int | None = None,
    method: SurrogateMethod = "segments",
    permutations: int = 999,
    alpha: float = 0.05,
    seed: Seed = 0,
) -> TransferEntropy:
    """Estimate and test ``I(source[t - lag]; target[t] | target[t - 1], ..., target[t - history])``, in nats.

    Parameters
    ----------
    source, target
        Stationary series with equal time steps; NaN is missing.
    history
        The number of past values of ``target`` to condition on, up to 64. It should cover the target's own
        memory: otherwise any series that the target drives appears to inform about it.
    lag
        The delay from ``source`` to ``target``, at least 1.
    estimator, bins
        ``"knn"``; ``"gaussian"``, which is half of Granger's log variance ratio; ``"copula"``; a table
        estimator such as ``"plugin"`` for discrete series; or a function ``f(x, y, given=)``.
    method
        How surrogates of ``source`` are drawn, as in :func:`lagged_mi`. The null hypothesis is that the two
        series are independent.
    permutations, alpha, seed
        As in :func:`lagged_mi`.

    Returns
    -------
    TransferEntropy
        The estimate and its test. They are NaN if there are too few complete time points.

    Examples
    --------
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 500))
    >>> y = np.roll(x, 1) + noise
    >>> transfer_entropy(x, y, permutations=99).pvalue
    0.01
    >>> transfer_entropy(y, x, permutations=99).pvalue > 0.05
    True
    """
    check_integer("history", history, 1, _MAX_HISTORY)
    check_integer("lag", lag)
    check_resample_count("permutations", permutations)
    check_fraction("alpha", alpha)
    draw_surrogates, generator = _get_surrogate_sampler(method, is_single=False), as_generator(seed)
    sample_estimator = make_sample_estimator(estimator, bins).disable_clipping()
    sample_estimator.check_vector_support(is_conditional=True)
    start = max(history, lag)
    series = _prepare_series(
        start + max(sample_estimator.min_samples, history + 3), source=source, target=target
    )
    source_values, target_values = map(sample_estimator.encode_values, series)
    windows = sliding_window_view(target_values, history + 1)[start - history :].T
    past, present = windows[:-1], windows[-1:]

    def delay_source(values: np.ndarray) -> np.ndarray:
        return values[..., None, start - lag : -lag]

    def draw_null(count: int) -> np.ndarray:
        surrogates = delay_source(draw_surrogates(generator, source_values, count))
        return sample_estimator.estimate_vector_mi(present, surrogates, past)

    estimate = sample_estimator.estimate_vector_mi(present, delay_source(source_values), past)
    n = drop_incomplete(delay_source(source_values), windows)[0].shape[1]
    null = (
        estimate[None] if np.isnan(estimate) else draw_in_batches(draw_null, permutations, len(source_values))
    )
    critical = np.nan if np.isnan(estimate) else compute_critical_value(null, alpha)
    fields = estimate, compute_monte_carlo_pvalue(estimate, null), critical, null.mean()
    return attach_variable_names(TransferEntropy._make([*map(float, fields), n]), source, target)


def _prepare_series(min_samples: int, **series: ArrayLike) -> list[np.ndarray]:
    check_not_traced(*series.values(), alternative="mijax.knn_mi or gaussian_mi on slices of the series")
    arrays = [
        convert_to_floats(values, name) for name, values in zip(series, align_inputs(**series), strict=True)
    ]
    for name, array in zip(series, arrays, strict=True):
        if array.ndim != 1:
            raise InputError(
                f"{name} must be one-dimensional, not of shape {array.shape}. Pass one column a call."
            )
    return move_samples_last(*arrays, min_samples=min_samples)


def _expand_lags(lags: int | Iterable[int], is_single: bool, max_lag: int) -> np.ndarray:
    if isinstance(lags, numbers.Integral):
        check_integer("lags", lags, int(is_single), max_lag)
        return np.arange(1 if is_single else -int(lags), int(lags) + 1)
    values = np.asarray(list(lags) if isinstance(lags, Iterable) and not hasattr(lags, "shape") else lags)
    if values.ndim != 1 or values.size == 0 or values.dtype.kind not in "iu":
        raise InputError(f"lags must be one or more integers, such as range(1, 21), not {lags!r}.")
    if abs(values).min() > max_lag:
        raise InputError(
            f"Every value of lags leaves too few pairs. This series allows lags up to {max_lag}."
        )
    return values.astype(int)


def _apply_lag(x: np.ndarray, y: np.ndarray, lag: int) -> tuple[np.ndarray, np.ndarray]:
    pair_count, x_start, y_start = max(x.shape[-1] - abs(lag), 0), max(-lag, 0), max(lag, 0)
    return x[..., x_start : x_start + pair_count], y[..., y_start : y_start + pair_count]


def _estimate_by_lag(
    x: np.ndarray, y: np.ndarray, lags: np.ndarray, estimator: SampleEstimator
) -> tuple[np.ndarray, np.ndarray]:
    """Return estimates and complete pair counts, with lags on the last axis."""
    x_present, y_present = ~np.isnan(x), ~np.isnan(y)
    mi = [estimator.estimate_mi(*_apply_lag(x, y, lag)) for lag in lags]
    n = [np.logical_and(*_apply_lag(x_present, y_present, lag)).sum(-1) for lag in lags]
    return np.stack(mi, -1), np.stack(n, -1)


def _compute_r2(x: np.ndarray, y: np.ndarray) -> float:
    return float(fit_gaussian(x, y).squared_correlation) if len(x) > 2 else np.nan


def _draw_shuffled(generator: np.random.Generator, series: np.ndarray, count: int) -> np.ndarray:
    """Permute the observed values; missing values keep their indices."""
    is_present = ~np.isnan(series)
    surrogates = np.full((count, len(series)), np.nan)
    surrogates[:, is_present] = draw_permutations(generator, series[is_present], count)
    return surrogates


def _draw_shifted(generator: np.random.Generator, series: np.ndarray, count: int) -> np.ndarray:
    return np.stack([np.roll(series, shift) for shift in generator.integers(len(series), size=count)])


def _draw_reordered_segments(generator: np.random.Generator, series: np.ndarray, count: int) -> np.ndarray:
    """Rotate, then reorder three segments. A rotation alone can move a peak to another tested lag."""
    cuts = np.sort(generator.integers(len(series), size=(count, 2)))
    rows = _draw_shifted(generator, series, count)
    return np.stack(
        [np.concatenate([row[b:], row[a:b], row[:a]]) for row, (a, b) in zip(rows, cuts, strict=True)]
    )


_SURROGATE_SAMPLERS: dict[SurrogateMethod, SurrogateSampler] = {
    "shuffle": _draw_shuffled,
    "segments": _draw_reordered_segments,
    "shift": _draw_shifted,
}


def _get_surrogate_sampler(method: SurrogateMethod | None, is_single: bool) -> SurrogateSampler:
    if method is None:
        method = "shuffle" if is_single else "segments"
    check_choice("method", method, _SURROGATE_SAMPLERS)
    if is_single and method != "shuffle":
        raise InputError(
            f'method="{method}" preserves the autocorrelation that one series is tested for. Omit it.'
        )
    return _SURROGATE_SAMPLERS[method]
