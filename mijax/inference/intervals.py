"""Confidence intervals for entropy, mutual information and diversity indices, and the test of an MI value."""

import math
from statistics import NormalDist
from typing import Any, Literal, get_args

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mijax.core.arrays import (
    AnyArray,
    get_array_namespace,
    get_nats_per_unit,
    get_special_functions,
    is_traced,
)
from mijax.core.counts import evaluate, evaluate_float64, prepare_counts
from mijax.core.errors import InputError, check_choice, check_fraction
from mijax.core.keys import Seed, as_key
from mijax.core.labels import convert_to_pandas
from mijax.estimators.definitions import (
    ESTIMATORS,
    AdditiveEstimatorName,
    AnyEstimator,
    Estimator,
    EstimatorName,
    resolve_any_estimator,
    resolve_estimator,
)
from mijax.estimators.diversity import (
    DiversityEstimatorName,
    DiversityIndex,
    compute_diversity_index,
    validate_index_options,
)
from mijax.estimators.shannon import compute_estimate
from mijax.inference.resampling import compute_bootstrap_interval
from mijax.inference.results import Interval, TestResult, extract_labels, is_labelled, make_result
from mijax.inference.standard_errors import (
    compute_jackknife_standard_error,
    compute_moment_standard_error,
    compute_normal_standard_error,
    compute_renyi_standard_error,
    fit_entropy_score_model,
    fit_mi_score_model,
)
from mijax.nulls.monte_carlo import check_resample_count

__all__ = ["diversity_interval", "entropy_interval", "mi_interval", "mi_test"]

AnalyticMethod = Literal["score", "normal", "jackknife"]
IntervalMethod = Literal[AnalyticMethod, "bootstrap"]
Alternative = Literal["two-sided", "greater", "less"]


def mi_interval(
    counts: ArrayLike,
    *,
    estimator: EstimatorName | AnyEstimator = "zhang",
    level: float = 0.95,
    method: IntervalMethod = "score",
    base: float | None = None,
    key: Seed | None = None,
    resamples: int = 999,
) -> Interval:
    """Estimate each table's mutual information, with a confidence interval; works under jit and vmap.

    Parameters
    ----------
    counts
        Integer counts of shape ``(..., rows, columns)``.
    estimator, base
        As in :func:`~mijax.mutual_information`.
    level
        The confidence level.
    method
        ``"score"`` keeps its coverage from independence to strong dependence, accounts for the bias of
        sparse tables, and never has zero width. It is based on Zhang's estimate for every ``estimator``,
        truncated at 0, and then extended to contain the estimate. ``"normal"`` uses the first-order variance
        (Zhang 2019, Proposition 1 and Theorem 1; Brillinger 2004, 3.11), which fails near independence.
        ``"jackknife"`` is a normal interval with the jackknife standard error. ``"bootstrap"`` takes
        percentiles of multinomial resamples, shifted to remove their bias.
    key
        A JAX key, an integer or a NumPy generator; required by ``method="bootstrap"``.
    resamples
        The number of bootstrap resamples, at most 10,000,000.

    Returns
    -------
    Interval
        JAX arrays of shape ``(...)``; NaN for an empty table, and for an invalid one under jit.

    References
    ----------
    Zhang, J. (2019). Non-parametric estimation of information-theoretic quantities in entropic
    perspective. Doctoral thesis, University of North Carolina at Charlotte.

    Brillinger, D. R. (2004). Some data analyses using mutual information. Brazilian Journal of Probability
    and Statistics 18, 163-182.

    Examples
    --------
    >>> [round(float(field), 3) for field in mi_interval([[30, 10], [10, 30]])]
    [0.124, 0.053, 0.036, 0.27]
    """
    return _estimate_interval(
        counts, 2, resolve_any_estimator(estimator), level, method, base, key, resamples
    )


def entropy_interval(
    counts: ArrayLike,
    *,
    estimator: EstimatorName | AnyEstimator = "zhang",
    level: float = 0.95,
    method: IntervalMethod = "score",
    base: float | None = None,
    key: Seed | None = None,
    resamples: int = 999,
) -> Interval:
    """Estimate each vector's entropy, with a confidence interval; works under jit and vmap.

    Parameters
    ----------
    counts
        Integer counts of shape ``(..., categories)``. The index of a DataFrame labels the result.
    estimator, level, method, base, key, resamples
        As in :func:`mi_interval`. ``method="normal"`` fails near the uniform distribution.

    Returns
    -------
    Interval
        JAX arrays of shape ``(...)``; NaN for a vector of zeros, and for an invalid one under jit.

    Examples
    --------
    >>> [round(float(field), 3) for field in entropy_interval([30, 10, 5])]
    [0.871, 0.098, 0.613, 1.097]
    """
    return _estimate_interval(
        counts, 1, resolve_any_estimator(estimator), level, method, base, key, resamples
    )


def diversity_interval(
    counts: ArrayLike,
    order: float,
    *,
    index: DiversityIndex = "hill",
    estimator: DiversityEstimatorName = "zhang",
    level: float = 0.95,
    base: float | None = None,
) -> Interval:
    """Estimate a diversity index, with its standard error and a normal interval; works under jit and vmap.

    Parameters
    ----------
    counts, order, estimator, base
        As in :func:`~mijax.renyi_entropy`, but the counts must be integers.
    index
        ``"hill"``, ``"renyi"``, ``"tsallis"`` or ``"moment"``.
    level
        The confidence level.

    Returns
    -------
    Interval
        The standard error is the delta method's, or the second-order term where that is larger, as it is
        near the uniform distribution. Hill's limits are the exponentials of Rényi's. There is no correction
        for unobserved categories, which matter at orders below 1.

    Examples
    --------
    >>> [round(float(field), 2) for field in diversity_interval([30, 10, 5], 2)]
    [2.02, 0.27, 1.55, 2.63]
    """
    options = validate_index_options(index, order, estimator, base)
    options["integers"] = True
    counts, labels = extract_labels(counts, 1)
    z = _compute_normal_quantile(level)
    return evaluate(_compute_diversity_interval, counts, axes=1, z=z, **options).with_labels(labels)


def mi_test(
    counts: ArrayLike,
    value: ArrayLike,
    *,
    alternative: Alternative = "two-sided",
    method: AnalyticMethod = "score",
    estimator: AdditiveEstimatorName | Estimator = "zhang",
    base: float | None = None,
) -> TestResult:
    """Test whether each table's mutual information equals a positive ``value``; works under jit and vmap.

    Parameters
    ----------
    counts
        Integer counts of shape ``(..., rows, columns)``.
    value
        The null hypothesis; an array broadcasts with the stack. For 0, use :func:`~mijax.independence_test`.
    alternative
        ``"two-sided"``, ``"greater"`` or ``"less"``: where the true value may lie relative to ``value``.
    method, estimator
        ``"score"``, ``"normal"`` or ``"jackknife"``, as in :func:`mi_interval`. The score test rejects the
        values outside that interval, and does not depend on ``estimator``.
    base
        The base of the logarithm in ``value``; nats by default.

    Returns
    -------
    TestResult
        ``statistic`` is a standard normal score, and ``dof`` is infinite.

    References
    ----------
    Zhang, J. (2019). Non-parametric estimation of information-theoretic quantities in entropic
    perspective. Doctoral thesis, University of North Carolina at Charlotte. Section 2.1.

    Examples
    --------
    >>> round(float(mi_test([[30, 10], [10, 30]], 0.05, alternative="greater").pvalue), 2)
    0.06
    """
    check_choice("alternative", alternative, get_args(Alternative))
    check_choice("method", method, get_args(AnalyticMethod))
    options: dict[str, Any] = {"table_ndim": 2, "estimator": resolve_estimator(estimator), "method": method}
    (counts, labels), value = extract_labels(counts, 2), convert_to_pandas(value)
    if is_labelled(value):
        labels = value.index  # type: ignore[union-attr]
    nats = _validate_null_value(value) * get_nats_per_unit(base)
    run_formula = evaluate if is_traced(counts) else evaluate_float64
    if method == "score":
        model = run_formula(fit_mi_score_model, counts, axes=2, integers=True)
    else:
        model = run_formula(_compute_interval, counts, axes=2, integers=True, **options)
    try:
        shape = np.broadcast_shapes(nats.shape, model.standard_error.shape)
    except ValueError as error:
        raise InputError(f"value must be a scalar or one number for each table, not {nats.shape}.") from error
    xp = get_array_namespace(nats, *model)
    nats, model = (
        xp.broadcast_to(nats, shape),
        type(model)(*(xp.broadcast_to(field, shape) for field in model)),
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        z = model.compute_score(nats) if method == "score" else (model.estimate - nats) / model.standard_error
    if alternative == "two-sided":
        log_pvalues = xp.minimum(get_special_functions(z).log_ndtr(-abs(z)) + math.log(2), 0)
    else:
        log_pvalues = get_special_functions(z).log_ndtr(-z if alternative == "greater" else z)
    return make_result(z, log_pvalues, np.inf).with_labels(labels)


def _validate_null_value(value: ArrayLike) -> AnyArray:
    """Return ``value`` as an array. A value that is not positive raises, or becomes NaN if traced."""
    if is_traced(value):
        values = jnp.asarray(value)
        return jnp.where((values > 0) & (values < np.inf), values, np.nan)
    array = np.asarray(value)
    if array.dtype.kind not in "iuf" or not ((array > 0) & (array < np.inf)).all():
        raise InputError(f"value must be positive, not {value!r}. To test 0, use mijax.independence_test.")
    return array


def _compute_normal_quantile(level: float) -> float:
    """Return the half-width of a central normal interval, in standard deviations."""
    check_fraction("level", level)
    return -NormalDist().inv_cdf((1 - level) / 2)


def _estimate_interval(
    counts: ArrayLike,
    axes: int,
    estimator: AnyEstimator,
    level: float,
    method: IntervalMethod,
    base: float | None,
    key: Seed | None,
    resamples: int,
) -> Interval:
    check_choice("method", method, get_args(IntervalMethod))
    check_resample_count("resamples", resamples, 2)
    if method == "jackknife" and not isinstance(estimator, Estimator):
        raise InputError(
            f'method="jackknife" needs one of the estimators {", ".join(ESTIMATORS)}. '
            'For other estimators use method="bootstrap".'
        )
    z, unit = _compute_normal_quantile(level), get_nats_per_unit(base)
    counts, labels = extract_labels(counts, axes)
    if method == "bootstrap":
        tables, key = prepare_counts(counts, axes=axes, integers=True), as_key(key)  # type: ignore[arg-type]
        return compute_bootstrap_interval(key, tables, axes, estimator, level, resamples, unit).with_labels(
            labels
        )
    if key is not None:
        raise InputError(f'method="{method}" is deterministic. Omit key=, or pass method="bootstrap".')
    options: dict[str, Any] = {
        "table_ndim": axes,
        "estimator": estimator,
        "z": z,
        "method": method,
        "unit": unit,
    }
    return evaluate(
        _compute_interval, counts, axes=axes, integers=True, pad=estimator.ignores_padding, **options
    ).with_labels(labels)


def _compute_interval(
    counts: AnyArray,
    table_ndim: int,
    estimator: AnyEstimator,
    method: AnalyticMethod,
    z: float = 0,
    unit: float = 1,
) -> Interval:
    xp, estimate = get_array_namespace(counts), compute_estimate(counts, table_ndim, estimator)
    if method == "score":
        model = fit_entropy_score_model(counts) if table_ndim == 1 else fit_mi_score_model(counts)
        error, (low, high) = model.standard_error, model.compute_limits(z)
        low, high = xp.minimum(xp.maximum(low, 0), estimate), xp.maximum(high, estimate)
    else:
        if method == "jackknife" and isinstance(estimator, Estimator):
            error = compute_jackknife_standard_error(counts, table_ndim, estimator)
        else:
            error = compute_normal_standard_error(counts, table_ndim)
        low, high = estimate - z * error, estimate + z * error
    return Interval(estimate / unit, error / unit, low / unit, high / unit)


def _compute_diversity_interval(
    counts: AnyArray,
    index: DiversityIndex,
    order: float,
    estimator: DiversityEstimatorName,
    unit: float,
    z: float,
) -> Interval:
    xp, estimate = get_array_namespace(counts), compute_diversity_index(counts, index, order, estimator, unit)
    if index == "moment":
        error = compute_moment_standard_error(counts, order)
    else:
        error = compute_renyi_standard_error(counts, order) / unit
    if index == "hill":
        return Interval(
            estimate, estimate * error, estimate * xp.exp(-z * error), estimate * xp.exp(z * error)
        )
    if index == "tsallis":
        error *= xp.exp((1 - order) * compute_diversity_index(counts, "renyi", order, "plugin"))
    return Interval(estimate, error, estimate - z * error, estimate + z * error)
