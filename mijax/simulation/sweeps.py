"""Sweeps over sample sizes: the size and power of tests, and the bias and coverage of estimators."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array

from mijax.core.arrays import get_nats_per_unit
from mijax.core.errors import InputError, check_choice, check_fraction, check_integer
from mijax.core.execution import show_progress
from mijax.core.keys import Seed
from mijax.estimators.definitions import ESTIMATORS, AnyEstimator, EstimatorName, resolve_any_estimator
from mijax.estimators.shannon import compute_estimate
from mijax.inference import entropy_interval, mi_interval
from mijax.simulation.engine import (
    Chunk,
    Measurement,
    SampleSizes,
    build_frame,
    compute_proportion_error,
    label_methods,
    make_config,
    map_replicates,
    simulate_model,
    validate_sizes,
)
from mijax.simulation.models import (
    Distributions,
    Generator,
    Model,
    make_generated_models,
    make_multinomial_models,
)
from mijax.simulation.rejections import (
    CALIBRATED_TESTS,
    CHI_SQUARE_TESTS,
    RejectionCounter,
    Test,
    check_pvalue_direction,
)

__all__ = ["sweep", "sweep_estimators"]

type Function = Callable[..., Any]
#: A name, an estimator object, or a JAX function from one table to an estimate or an interval.
type EstimationMethod = EstimatorName | AnyEstimator | Function

THESIS_TESTS: tuple[Test, ...] = ("pearson_pooled", "g", "g_pooled", "zhang", "zhang_pooled")

_RESULT_COLUMNS = (
    *("alpha", "test", "rejection_rate", "standard_error", "replicates", "undefined"),
    *("size", "adjusted_power", "adjusted_standard_error", "threshold"),
)
_DEFAULT_ESTIMATORS: tuple[EstimatorName, ...] = ("zhang", "plugin", "miller_madow", "jackknife")
_MAX_STORED_VALUES = 1 << 25
_TABLE_AXES = {"mi": 2, "entropy": 1}
# Real numbers are summed as integer multiples of these, so that the sums do not depend on the order.
_FIXED_POINT_UNITS = 2.0 ** np.array([0, -30, -60, -90])


def sweep(
    probabilities: Distributions | Generator,
    sample_sizes: SampleSizes,
    *,
    grid: Mapping[str, Iterable[Hashable]] | None = None,
    replicates: int = 10_000,
    tests: Test | Iterable[Test] | Mapping[str, Test] | None = None,
    statistics: Function | Iterable[Function] | Mapping[str, Function] | None = None,
    alpha: float | Sequence[float] = 0.05,
    seed: Seed = 0,
    size_adjusted: bool = False,
    null: Mapping[str, Hashable] | None = None,
    bins: int | None = None,
    chunk_size: int | None = None,
    progress: bool | None = None,
) -> pd.DataFrame:
    """Simulate how often tests of independence reject at each sample size, on every local device.

    Parameters
    ----------
    probabilities
        A joint distribution of shape ``(rows, columns)``, a stack of them, or a dict of them by name. Their
        tables grow from one size to the next, so the Monte Carlo errors of neighbouring sizes are correlated.
        Or a JAX function ``generate(key, n, **grid_point)`` that returns a table, or samples ``(x, y)``.
    sample_sizes
        Integers from 1 to ``2**31 - 1``; they are sorted, and duplicates are removed.
    grid
        The values of each keyword argument of ``generate``. Every combination is simulated.
    replicates
        The number of data sets for each model and size. Every test receives the same ones.
    tests
        Names, functions, or a dict from labels to either; by default the five tests of Zhang (2019), unless
        ``statistics`` is given. ``"pearson"``, ``"g"`` and ``"zhang"`` are chi-square tests; with
        ``"_pooled"`` appended they first apply :func:`~mijax.pool_table`. ``"calibrated"``,
        ``"calibrated_pearson"`` and ``"calibrated_zhang"`` are :func:`~mijax.independence_test`. A JAX
        function takes a table, or ``x, y``, and a ``key`` if it requires one. It returns a p-value, a boolean
        (True rejects), a result with a ``pvalue``, or a :class:`~mijax.Statistic` for a chi-square test.
    statistics
        JAX functions, given like ``tests``, whose large values reject. Their thresholds are simulated under
        the null model, so they imply ``size_adjusted``. At most ``2**25`` values are stored per model.
    alpha
        One level or several. A test rejects when its p-value is at most the level.
    seed
        An integer, a JAX key or a NumPy generator. The result does not depend on the chunk size, the numbers
        of cores and devices, the other tests, or the other grid points.
    size_adjusted
        Whether to simulate the null model too: the product of a distribution's margins, or generated data
        with one variable permuted.
    null
        Arguments that replace those of the grid point to make ``generate`` the null model, such as
        ``{"effect": 0}``. Use it where permutation is invalid, as for time series. Implies ``size_adjusted``.
    bins
        The number of equal-frequency bins with which named tests tabulate generated samples; by default
        :func:`~mijax.default_bins`.
    chunk_size
        The number of replicates that each thread holds in memory. The default depends on the device.
    progress
        Whether to show a progress bar; by default, only in a terminal or a notebook.

    Returns
    -------
    pandas.DataFrame
        Columns ``n test rejection_rate standard_error replicates undefined``, after ``distribution`` (name or
        flat index) for a dict or stack, or one column per grid name. A sequence of levels adds ``alpha``.
        ``undefined`` counts NaN results, which never reject. Size adjustment adds ``size``, and
        ``adjusted_power`` and ``adjusted_standard_error`` at the threshold that makes the size equal
        ``alpha``. For ``statistics``, ``rejection_rate`` is that power, and ``threshold`` that threshold.

    References
    ----------
    Zhang, J. (2019). *Non-parametric estimation of information-theoretic quantities in entropic
    perspective*. Doctoral thesis, University of North Carolina at Charlotte. Chapter 4.

    Examples
    --------
    >>> rates = sweep([[0.4, 0.1], [0.1, 0.4]], [10, 200], replicates=1000, tests="g", seed=1)
    >>> rates.rejection_rate.round(1).tolist()
    [0.6, 1.0]
    """
    sizes = validate_sizes(sample_sizes)
    models: Sequence[Model]
    if callable(probabilities):
        models = make_generated_models(probabilities, grid, null, sizes[-1])
    elif grid is None and null is None and bins is None:
        models = make_multinomial_models(probabilities, 2)
    else:
        raise InputError("grid, null and bins need a function generate(key, n, ...) as the first argument.")
    if reserved := [name for name in models[0].labels if name in _RESULT_COLUMNS]:
        raise InputError(
            f"The grid name {reserved[0]!r} is also a column of the result. Rename that parameter."
        )
    config = make_config(sizes, models, replicates, seed, chunk_size)
    size_adjusted = bool(size_adjusted) or statistics is not None or null is not None
    named_tests, named_statistics = _validate_tests(tests, statistics)
    if len(named_statistics) * len(sizes) * config.replicates > _MAX_STORED_VALUES:
        raise InputError(
            f"statistics × sample_sizes × replicates exceeds {_MAX_STORED_VALUES:,}. Reduce one."
        )
    if bins is not None:
        check_integer("bins", bins, 2, 2048)
    alphas = _validate_alphas(alpha)

    results = []
    total = len(models) * len(sizes) * config.replicates * (1 + size_adjusted)
    with show_progress("Simulating", total, progress) as advance:
        for model in models:
            counter = RejectionCounter(named_tests, named_statistics, alphas, size_adjusted, bins, model.dof)

            def measure(
                chunk: Chunk, model: Model = model, counter: RejectionCounter = counter
            ) -> Measurement:
                if model is models[0] and chunk.start == 0 and chunk.n == sizes[-1]:
                    for label, test in named_tests.items():
                        if callable(test):
                            check_pvalue_direction(label, test, chunk)
                return counter(chunk)

            observed = simulate_model(config, model, measure, advance)
            under_null = (
                simulate_model(config, model.make_null_model(), counter, advance) if size_adjusted else None
            )
            results.append(_summarize_rejections(observed, under_null, alphas, config.replicates))
    frame = build_frame(
        models, {"n": sizes, "alpha": alphas.tolist(), "test": [*named_tests, *named_statistics]}, results
    )
    return frame if np.ndim(alpha) else frame.drop(columns="alpha")


def _validate_tests(tests: object, statistics: object) -> tuple[dict[str, Test], dict[str, Function]]:
    named_statistics = {} if statistics is None else label_methods("statistics", statistics)
    named_tests = (
        {}
        if tests is None and named_statistics
        else label_methods("tests", THESIS_TESTS if tests is None else tests)
    )
    for test in named_tests.values():
        if not callable(test):
            check_choice("test", test, [*CHI_SQUARE_TESTS, *CALIBRATED_TESTS])
    for label, statistic in named_statistics.items():
        if not callable(statistic) or label in named_tests:
            raise InputError(
                f"statistics must be functions, named differently from the tests; {label!r} is not."
            )
    return named_tests, named_statistics


def _validate_alphas(alpha: float | Sequence[float]) -> np.ndarray:
    levels = np.ravel(alpha).tolist()
    for level in levels or [alpha]:
        check_fraction("alpha", level)
    return np.array(list(dict.fromkeys(levels)), float)


def _summarize_rejections(
    observed: Measurement, null: Measurement | None, alphas: np.ndarray, replicates: int
) -> dict[str, Any]:
    """Compute one model's columns, each of which broadcasts to ``(sizes, alphas, tests)``."""
    level_count = len(alphas)
    rows: list[dict[str, Any]] = []
    for size_index, test_sums in enumerate(observed.sums):
        for test_index, sums in enumerate(test_sums):
            rate = sums[:level_count] / replicates
            row = {"rejection_rate": rate, "standard_error": compute_proportion_error(rate, replicates)}
            row |= {"replicates": replicates, "undefined": sums[level_count]}
            if null is not None:
                null_sums = null.sums[size_index, test_index]
                power, error = _compute_adjusted_power(
                    sums[level_count + 2 :], null_sums[level_count + 2 :], alphas
                )
                size = null_sums[:level_count] / replicates
                row |= {"size": size, "adjusted_power": power, "adjusted_standard_error": error}
            rows.append(row)
        if null is not None and null.values is not None:
            for values, null_values in zip(observed.values[size_index], null.values[size_index], strict=True):
                rows.append(_summarize_statistic(values, null_values, alphas))
    columns = {
        name: np.array([np.broadcast_to(row.get(name, np.nan), level_count) for row in rows])
        for name in rows[-1]
    }
    return {
        name: column.reshape(len(observed.sums), -1, level_count).swapaxes(1, 2)
        for name, column in columns.items()
    }


def _summarize_statistic(values: np.ndarray, null_values: np.ndarray, alphas: np.ndarray) -> dict[str, Any]:
    both = np.stack([values, null_values])
    both[np.isnan(both)] = -np.inf
    distinct, ranks = np.unique(both, return_inverse=True)
    histogram, null_histogram = (np.bincount(part, minlength=len(distinct)) for part in ranks)
    power, error = _compute_adjusted_power(histogram, null_histogram, alphas)
    # Undefined values never reject, even as ties at the threshold.
    power, size = (
        np.minimum(power, np.mean(both[0] > -np.inf)),
        np.minimum(alphas, np.mean(both[1] > -np.inf)),
    )
    return {
        "rejection_rate": power,
        "standard_error": error,
        "replicates": len(values),
        "undefined": np.isnan(values).sum(),
        "size": size,
        "adjusted_power": power,
        "adjusted_standard_error": error,
        "threshold": np.quantile(both[1], 1 - alphas, method="inverted_cdf"),
    }


def _compute_adjusted_power(
    histogram: np.ndarray, null_histogram: np.ndarray, alphas: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Interpolate the ROC curve at ``alphas``, which breaks ties at random; also return standard errors."""
    replicates = histogram.sum()
    powers, sizes = (np.r_[0, counts[::-1].cumsum()] / replicates for counts in (histogram, null_histogram))
    step = np.minimum(alphas, 1 - alphas) / 3
    below, power, above = np.interp([alphas - step, alphas, alphas + step], sizes, powers)
    # The threshold is estimated too: its error in size enters the power through the curve's slope.
    threshold_error = (above - below) / (2 * step) * compute_proportion_error(alphas, replicates)
    return power, np.hypot(compute_proportion_error(power, replicates), threshold_error)


def sweep_estimators(
    probabilities: Distributions,
    sample_sizes: SampleSizes,
    *,
    quantity: Literal["mi", "entropy"] = "mi",
    estimators: EstimationMethod
    | Iterable[EstimationMethod]
    | Mapping[str, EstimationMethod] = _DEFAULT_ESTIMATORS,
    replicates: int = 10_000,
    level: float | None = 0.95,
    base: float | None = None,
    seed: Seed = 0,
    chunk_size: int | None = None,
    progress: bool | None = None,
) -> pd.DataFrame:
    """Simulate the bias, variance and interval coverage of estimators at each sample size.

    Parameters
    ----------
    probabilities
        A distribution, a stack of them, or a dict of them by name.
    sample_sizes, replicates, seed, chunk_size, progress
        As in :func:`sweep`.
    quantity
        ``"mi"`` for distributions of shape ``(rows, columns)``; ``"entropy"`` for ``(categories,)``.
    estimators
        Names, :class:`~mijax.Estimator` objects, functions, or a dict from labels to any of them. A JAX
        function takes one table and returns, in nats, an estimate or a named tuple with ``estimate``,
        ``low`` and ``high``.
    level
        The confidence level of the named estimators' default intervals. None skips them, which is faster.
    base
        Base of the logarithm of the results; nats by default.

    Returns
    -------
    pandas.DataFrame
        Columns ``n estimator truth bias standard_error variance rmse coverage coverage_standard_error width
        replicates undefined``. ``standard_error`` is the Monte Carlo error of ``bias``, and ``width`` is the
        intervals' mean width. The ``undefined`` tables, whose result is not finite, are excluded.

    Examples
    --------
    >>> errors = sweep_estimators([0.25] * 4, 30, quantity="entropy", estimators="plugin", level=None)
    >>> errors.bias.round(2).tolist()  # -(K - 1) / 2n
    [-0.05]
    """
    check_choice("quantity", quantity, _TABLE_AXES)
    axes, unit = _TABLE_AXES[quantity], get_nats_per_unit(base)
    models = make_multinomial_models(probabilities, axes)
    config = make_config(validate_sizes(sample_sizes), models, replicates, seed, chunk_size)
    if level is not None:
        check_fraction("level", level)
    named = label_methods("estimators", estimators)
    methods = tuple(
        method if callable(method) else resolve_any_estimator(method) for method in named.values()
    )

    results = []
    with show_progress(
        "Simulating", len(models) * len(config.sizes) * config.replicates, progress
    ) as advance:
        for model in models:
            truth = float(compute_estimate(model.probabilities, axes, ESTIMATORS["plugin"]))
            measure = functools.partial(_measure_errors, truth=truth, methods=methods, level=level)
            sums = simulate_model(config, model, measure, advance).sums @ _FIXED_POINT_UNITS
            results.append(_summarize_errors(sums, truth, unit, config.replicates))
    return build_frame(models, {"n": config.sizes, "estimator": list(named)}, results)


@jax.jit(static_argnames=("methods", "level"))
def _measure_errors(
    chunk: Chunk, truth: float, methods: tuple[AnyEstimator | Function, ...], level: float | None
) -> Measurement:
    (tables,), outcomes = chunk.data, []
    for method in methods:
        if callable(method):
            outcomes.append(map_replicates(method, chunk, lambda result: result))
        elif level is None:
            outcomes.append(compute_estimate(tables.astype(float), tables.ndim - 1, method))
        else:
            outcomes.append(
                (mi_interval if tables.ndim == 3 else entropy_interval)(tables, estimator=method, level=level)
            )
    return Measurement(jnp.stack([_sum_errors(outcome, truth, chunk.get_mask()) for outcome in outcomes]))


def _sum_errors(outcome: Any, truth: float, mask: Array) -> Array:
    """Compute the fixed-point sums that :func:`_summarize_errors` reads."""
    is_interval = all(hasattr(outcome, field) for field in ("estimate", "low", "high"))
    if not is_interval and not isinstance(outcome, jax.Array):
        raise InputError("An estimator must return one number, or a named tuple with estimate, low and high.")
    estimate, low, high = (outcome.estimate, outcome.low, outcome.high) if is_interval else (outcome,) * 3
    error, width = estimate.astype(float) - truth, high - low
    # The true value has a rounding error, such as 1e-33 under independence.
    is_covered = (low <= truth * (1 + 1e-12) + 1e-20) & (truth * (1 - 1e-12) - 1e-20 <= high)
    terms = jnp.stack(jnp.broadcast_arrays(1.0, error, error**2, is_interval, is_covered, width))
    remainder = jnp.where((mask & jnp.isfinite(error + width))[None], terms, 0)
    sums = []
    for unit in _FIXED_POINT_UNITS:
        multiples = jnp.round(remainder / unit)
        remainder -= multiples * unit
        sums.append(multiples.astype(int).sum(-1))
    return jnp.stack(sums, -1)


def _summarize_errors(sums: np.ndarray, truth: float, unit: float, replicates: int) -> dict[str, Any]:
    count, error_sum, square_sum, interval_count, covered_count, width_sum = np.moveaxis(sums, -1, 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        bias = error_sum / count
        variance = np.where(count > 1, np.maximum(square_sum - error_sum * bias, 0) / (count - 1), np.nan)
        coverage = np.where(interval_count > 0, covered_count / interval_count, np.nan)
        return {
            "truth": truth / unit,
            "bias": bias / unit,
            "standard_error": np.sqrt(variance / count) / abs(unit),
            "variance": variance / unit**2,
            "rmse": np.sqrt(square_sum / count) / abs(unit),
            "coverage": coverage,
            "coverage_standard_error": compute_proportion_error(coverage, interval_count),
            "width": width_sum / interval_count / abs(unit),
            "replicates": replicates,
            "undefined": replicates - count.astype(int),
        }
