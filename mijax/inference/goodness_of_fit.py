"""Tests of a sample against known probabilities, built on the Kullback-Leibler divergence."""

import functools
from typing import TYPE_CHECKING, Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mijax.core.arrays import AnyArray, get_array_namespace, is_traced
from mijax.core.counts import evaluate, evaluate_float64, prepare_counts, validate_counts
from mijax.core.errors import InputError, check_choice, format_names
from mijax.estimators.diversity import stack_pair
from mijax.estimators.statistics import StatisticName, TableStatistic, resolve_statistic
from mijax.inference.independence import check_dof
from mijax.inference.results import Statistic, TestResult, extract_labels, is_labelled, make_result
from mijax.nulls.calibrated import compute_log_pvalues
from mijax.nulls.monte_carlo import compute_tie_tolerance
from mijax.nulls.tails import call_host, chi2_logsf, compute_per_item, decode_bytes, encode_bytes, map_shards

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["goodness_of_fit_statistic", "goodness_of_fit_test"]

GoodnessOfFitMethod = Literal["calibrated", "asymptotic"]

_MAX_TOTAL = 10**10
# The population is large enough for sampling without replacement to be multinomial, and small enough for
# float64 log factorials.
_POPULATION_PER_SAMPLE = 1e8
_MAX_POPULATION = 5e11
# The relative change of the statistic when the population is rounded to integers; it must not break ties.
_POPULATION_ROUNDING_ERROR = 10 / _POPULATION_PER_SAMPLE


def goodness_of_fit_statistic(
    counts: ArrayLike,
    probabilities: ArrayLike | None = None,
    *,
    statistic: StatisticName = "zhang",
    dof: int | None = None,
) -> Statistic:
    """Compute the statistic of :func:`goodness_of_fit_test`, without its p-value; works under jit and vmap.

    Parameters
    ----------
    counts, probabilities, statistic, dof
        As in :func:`goodness_of_fit_test`.

    Returns
    -------
    Statistic
        ``statistic`` and ``dof`` as JAX arrays of shape ``(...)``; NaN for an empty sample.

    Examples
    --------
    >>> goodness_of_fit_statistic([10, 20, 30], statistic="pearson")
    Statistic(statistic=10, dof=2)
    """
    check_dof(dof)
    options: dict[str, Any] = {"statistic": resolve_statistic(statistic), "dof": dof}
    counts, weights, labels = _validate_inputs(counts, probabilities)
    pairs = _stack_with_weights(counts, weights)
    return evaluate(_compute_statistic, pairs, axes=2, integers=False, **options).with_labels(labels)


def goodness_of_fit_test(
    counts: ArrayLike,
    probabilities: ArrayLike | None = None,
    *,
    statistic: StatisticName = "zhang",
    method: GoodnessOfFitMethod = "calibrated",
    dof: int | None = None,
) -> TestResult:
    """Test whether each vector of counts is a sample from the given probabilities; works under jit and vmap.

    To compare two samples instead, stack them as the rows of a table for :func:`independence_test`.

    Parameters
    ----------
    counts
        Integer counts of shape ``(..., categories)``.
    probabilities
        Weights that broadcast with ``counts`` and are normalised to sum to 1; uniform by default. They must
        not have been fitted to ``counts``, unless ``method="asymptotic"`` and ``dof`` is reduced for it.
        If both arguments have category labels, they are matched by label.
    statistic
        ``"zhang"`` is ``2 n KL_z + dof``, where ``KL_z = -sum(counts / n * log(probabilities)) - H_z``.
        ``"g"`` is ``2 n KL`` with the plug-in estimate, and ``"pearson"`` is ``sum((O - E)**2 / E)``.
    method
        ``"calibrated"`` computes the multinomial p-value ``P(S >= s)`` deterministically.
        ``"asymptotic"`` is the chi-square tail, which is inaccurate for small expected counts.
    dof
        Degrees of freedom, by default the number of positive probabilities minus one. Only the asymptotic
        p-value depends on them.

    Returns
    -------
    TestResult
        Fields of shape ``(...)``. A count in a category of probability 0 gives p = 0, and an empty sample
        gives NaN.

    Examples
    --------
    >>> round(float(goodness_of_fit_test([9, 1]).pvalue), 4)  # The binomial test.
    0.0215
    """
    check_dof(dof)
    check_choice("method", method, get_args(GoodnessOfFitMethod))
    resolved = resolve_statistic(statistic)
    counts, weights, labels = _validate_inputs(counts, probabilities)
    pairs = _stack_with_weights(counts, weights)
    run_formula = evaluate if is_traced(pairs) else evaluate_float64
    values, degrees = run_formula(
        _compute_statistic, pairs, axes=2, integers=False, statistic=resolved, dof=dof
    )
    if method == "asymptotic":
        log_pvalues = chi2_logsf(values, degrees)
    elif is_traced(pairs):
        log_pvalues = _calibrate_traced(counts, weights, values, resolved)
    else:
        log_pvalues = _calibrate(np.asarray(counts), weights, resolved)
    xp = get_array_namespace(values)
    return make_result(values, xp.where(xp.isfinite(values), log_pvalues, -values), degrees).with_labels(
        labels
    )


def _validate_inputs(counts: Any, probabilities: Any) -> "tuple[AnyArray, AnyArray, pd.Index | None]":
    """Return the counts and the probabilities as arrays, and the labels for the result."""
    (counts, labels), (probabilities, _) = extract_labels(counts, 1), extract_labels(probabilities, 1)
    if is_labelled(counts) and is_labelled(probabilities):
        probabilities = _align_probabilities(probabilities, counts)
    sample = prepare_counts(counts, axes=1, integers=True)
    if probabilities is None:
        return sample, np.ones(sample.shape[-1]), labels
    weights = (
        jnp.asarray(probabilities) if is_traced(probabilities) else _validate_probabilities(probabilities)
    )
    return sample, weights, labels


def _stack_with_weights(counts: AnyArray, weights: AnyArray) -> AnyArray:
    """Return ``(..., 2, categories)``, with NaN for a traced count that is not an integer."""
    if is_traced(counts):
        counts = jnp.where(counts % 1 == 0, counts, np.nan)
    return stack_pair(counts, weights, "probabilities", integers=False)


def _align_probabilities(probabilities: Any, counts: Any) -> Any:
    """Reorder the categories of ``probabilities``, and the rows of a DataFrame, as in ``counts``."""
    from mijax.core.alignment import align_rows, matches_by_position

    categories, other_categories = counts.axes[-1], probabilities.axes[-1]
    if not matches_by_position(categories, other_categories):
        # A category that is absent from the counts would otherwise be dropped from the null hypothesis.
        unmatched = categories.astype(str).symmetric_difference(other_categories.astype(str))
        if len(unmatched):
            raise InputError(
                f"counts and probabilities must have the same category labels, but only one has "
                f"{format_names(unmatched)}. Add zero counts, or pass arrays to match by position."
            )
        probabilities = align_rows(probabilities.T, categories, "probabilities", reference_name="counts").T
    if counts.ndim == probabilities.ndim == 2 and len(probabilities) > 1:
        return align_rows(probabilities, counts, "probabilities", reference_name="counts")
    return probabilities


def _validate_probabilities(probabilities: ArrayLike) -> np.ndarray:
    message = "probabilities must have shape (..., categories), and be finite, non-negative and not all zero."
    try:
        weights = validate_counts(probabilities, axes=1, integers=False)
    except InputError as error:
        raise InputError(message) from error
    if not weights.any(-1).all():
        raise InputError(message)
    return weights


def _compute_statistic(pairs: AnyArray, statistic: TableStatistic, dof: int | None = None) -> Statistic:
    xp, counts, weights = get_array_namespace(pairs), pairs[..., 0, :], pairs[..., 1, :]
    degrees = (weights > 0).sum(-1, dtype=pairs.dtype) - 1
    if dof is not None:
        degrees = xp.full_like(degrees, dof)
    fields = statistic.compute_goodness_of_fit(counts, weights, degrees), degrees
    return Statistic(*(xp.where(counts.any(-1) & weights.any(-1), field, np.nan) for field in fields))


def _calibrate_traced(
    counts: AnyArray, weights: AnyArray, values: jax.Array, statistic: TableStatistic
) -> jax.Array:
    dtypes = counts.dtype, weights.dtype

    def calibrate_finite(values: np.ndarray, *encoded: np.ndarray) -> np.ndarray:
        log_pvalues, is_finite = np.full(len(values), np.nan), np.isfinite(values)
        arrays = (decode_bytes(data[is_finite], dtype) for data, dtype in zip(encoded, dtypes, strict=True))
        log_pvalues[is_finite] = compute_per_item(functools.partial(_calibrate, statistic=statistic), *arrays)
        return log_pvalues

    # As bytes, concrete float64 probabilities keep their precision in a float32 trace.
    encoded = (
        jnp.broadcast_to(data, values.shape + data.shape[-2:])
        for data in map(encode_bytes, (counts, weights))
    )
    return map_shards(
        functools.partial(call_host, calibrate_finite), values, *encoded, batch_ndim=values.ndim
    )


def _calibrate(counts: np.ndarray, weights: np.ndarray, statistic: TableStatistic) -> np.ndarray:
    """Return multinomial log p-values from two-row tables: the sample, and the rest of a large population.

    The second row adds a negligible term to each statistic, so the calibration of tables applies.
    """
    # Probabilities that were rounded to float32 also separate statistics that would be tied.
    tolerance = max(float(compute_tie_tolerance(np.zeros((), weights.dtype))), _POPULATION_ROUNDING_ERROR)
    counts, weights = np.broadcast_arrays(counts.astype(float), weights.astype(float))
    total = counts.sum(-1, keepdims=True)
    if total.max(initial=0) > _MAX_TOTAL:
        raise InputError(f'Calibration needs totals of at most {_MAX_TOTAL:,}. Use method="asymptotic".')
    population_size = np.minimum(total * _POPULATION_PER_SAMPLE, _MAX_POPULATION)
    population = np.ceil(weights / weights.sum(-1, keepdims=True) * population_size)
    rows = np.concatenate([total, population.sum(-1, keepdims=True) - total], -1)
    values = _compute_statistic(np.stack([counts, population], -2), statistic).statistic
    values = np.where(np.isfinite(values), values, np.nan)
    values -= tolerance * (1 + abs(values))
    return compute_log_pvalues(rows.astype(np.int64), population.astype(np.int64), values, statistic)
