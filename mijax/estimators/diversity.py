"""Measures of count vectors other than Shannon entropy: diversity indices and the KL divergence."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mijax.core.arrays import (
    AnyArray,
    compute_stirling_series,
    deviance,
    get_array_namespace,
    get_nats_per_unit,
    get_special_functions,
    safe_divide,
    safe_log,
)
from mijax.core.batching import stays_on_device
from mijax.core.counts import BINNING_REMEDY, PLUGIN_REMEDY, Formula, evaluate, prepare_counts
from mijax.core.errors import InputError, check_choice, check_integer
from mijax.estimators.definitions import ESTIMATORS, Estimator
from mijax.estimators.shannon import compute_entropy

if TYPE_CHECKING:  # Slow to import, and the scan command needs this module.
    from jaxtyping import Array, Float

__all__ = ["entropic_moment", "hill_number", "kl_divergence", "renyi_entropy", "tsallis_entropy"]

DiversityIndex = Literal["renyi", "tsallis", "hill", "moment"]
DiversityEstimatorName = Literal["zhang", "plugin"]

INDICES = ("renyi", "tsallis", "hill", "moment")


class _DiversityEstimator(NamedTuple):
    """The parts in which the estimators differ."""

    #: The Shannon entropy estimator, which is the limit at order 1.
    shannon: Estimator
    #: Estimates ``p**order`` from a count and a total, as a sign and a log magnitude.
    estimate_power: Callable[[AnyArray, AnyArray, float], tuple[AnyArray, AnyArray]]
    #: How many samples an observed one removes from the total: 1 for sampling without replacement.
    held_out_count: int
    estimate_divergence: Formula


def entropic_moment(
    counts: ArrayLike, order: int, *, estimator: DiversityEstimatorName = "zhang"
) -> Float[Array, "*batch"]:
    """Estimate ``sum p (1 - p)**order``: the probability that a sample differs from ``order`` others.

    Parameters
    ----------
    counts
        Shape ``(..., categories)``.
    order
        A non-negative integer. Order 1 is the Gini-Simpson index.
    estimator
        ``"zhang"``, which is unbiased, or ``"plugin"``.

    Returns
    -------
    jax.Array
        Shape ``(...)``. Zhang's estimate is NaN unless ``order < n``. :func:`~mijax.diversity_interval`
        gives standard errors.

    References
    ----------
    Zhang, J. (2019). *Non-parametric estimation of information-theoretic quantities in entropic
    perspective*. Doctoral thesis, University of North Carolina at Charlotte. Equation 3.3.2.

    Examples
    --------
    >>> round(float(entropic_moment([25, 25, 25, 25], 1)), 4)
    0.7576
    """
    return _estimate_index(counts, "moment", order, estimator)


def renyi_entropy(
    counts: ArrayLike, order: float, *, estimator: DiversityEstimatorName = "zhang", base: float | None = None
) -> Float[Array, "*batch"]:
    """Estimate ``log(sum p**order) / (1 - order)``; order 1 is Shannon entropy.

    Parameters
    ----------
    counts
        Shape ``(..., categories)``.
    order
        A finite, non-negative number.
    estimator
        ``"zhang"`` expands ``sum p**order`` in entropic moments (Zhang and Grabchak 2016), which is
        unbiased for integer orders; or ``"plugin"``.
    base
        Base of the logarithm; nats by default.

    Returns
    -------
    jax.Array
        Shape ``(...)``. Zhang's estimate is NaN if ``order > n``, and may be infinite or NaN if no count
        reaches ``order``. :func:`~mijax.diversity_interval` gives standard errors.

    Examples
    --------
    >>> round(float(renyi_entropy([25, 25, 25, 25], 2)), 4)
    1.4171
    """
    return _estimate_index(counts, "renyi", order, estimator, base)


def tsallis_entropy(
    counts: ArrayLike, order: float, *, estimator: DiversityEstimatorName = "zhang"
) -> Float[Array, "*batch"]:
    """Estimate ``(sum p**order - 1) / (1 - order)``; order 1 is Shannon entropy.

    Parameters
    ----------
    counts, order, estimator
        As in :func:`renyi_entropy`.

    Returns
    -------
    jax.Array
        One value per vector. Zhang's estimate is unbiased for integer orders from 2 to ``n``.

    Examples
    --------
    >>> round(float(tsallis_entropy([25, 25, 25, 25], 0.5)), 4)
    2.015
    """
    return _estimate_index(counts, "tsallis", order, estimator)


def hill_number(
    counts: ArrayLike, order: float, *, estimator: DiversityEstimatorName = "zhang"
) -> Float[Array, "*batch"]:
    """Estimate the effective number of categories: the exponential of :func:`renyi_entropy`.

    Parameters
    ----------
    counts, order, estimator
        As in :func:`renyi_entropy`.

    Returns
    -------
    jax.Array
        One value per vector.

    Examples
    --------
    >>> float(hill_number([25, 25, 25, 25], 2))
    4.125
    """
    return _estimate_index(counts, "hill", order, estimator)


def kl_divergence(
    counts: ArrayLike,
    reference: ArrayLike,
    *,
    estimator: DiversityEstimatorName = "zhang",
    base: float | None = None,
) -> Float[Array, "*batch"]:
    """Estimate ``sum p log(p / q)`` from a sample of ``p`` and a sample of ``q``.

    Parameters
    ----------
    counts, reference
        Counts of the same categories, with shapes ``(..., categories)`` that broadcast. Their totals
        ``n`` and ``m`` may differ.
    estimator
        ``"zhang"`` is ``sum(p * (digamma(m + 1) - digamma(reference + 1))) - H_z`` (Zhang and Grabchak
        2014): always finite, and possibly negative. ``"plugin"`` also takes weights or probabilities,
        and is infinite if ``counts`` has a category that ``reference`` lacks.
    base
        Base of the logarithm; nats by default.

    Returns
    -------
    jax.Array
        Shape ``(...)``; NaN if either sample is empty. To compare a sample with known probabilities, see
        :func:`~mijax.goodness_of_fit_test`.

    Examples
    --------
    >>> round(float(kl_divergence([10, 20, 30, 40], [25, 25, 25, 25])), 4)
    0.0764
    """
    check_choice("estimator", estimator, _DIVERSITY_ESTIMATORS)
    method, unit = _DIVERSITY_ESTIMATORS[estimator], get_nats_per_unit(base)
    integers = method.shannon.needs_integers
    pair = stack_pair(counts, reference, "reference", integers=integers, fraction_remedy=PLUGIN_REMEDY)
    return evaluate(
        method.estimate_divergence, pair, axes=2, integers=integers, estimator=method.shannon, unit=unit
    )


def _estimate_index(
    counts: ArrayLike, index: DiversityIndex, order: float, estimator: str, base: float | None = None
) -> Array:
    options = validate_index_options(index, order, estimator, base)
    return evaluate(compute_diversity_index, counts, axes=1, fraction_remedy=PLUGIN_REMEDY, **options)


def validate_index_options(index: str, order: float, estimator: str, base: float | None) -> dict[str, Any]:
    """Validate the options; return the arguments of ``evaluate`` for :func:`compute_diversity_index`."""
    check_choice("index", index, INDICES)
    check_choice("estimator", estimator, _DIVERSITY_ESTIMATORS)
    if index == "moment":
        check_integer("order", order, 0)
    if not isinstance(order, numbers.Real) or not 0 <= order < math.inf:
        raise InputError(f"order must be one finite, non-negative Python number, not {order!r}.")
    if base is not None and index != "renyi":
        raise InputError(f'base applies only to index="renyi", not to {index!r}.')
    options = {"index": index, "order": float(order), "estimator": estimator, "unit": get_nats_per_unit(base)}
    return {"integers": _DIVERSITY_ESTIMATORS[estimator].shannon.needs_integers, **options}


def compute_diversity_index(
    counts: AnyArray, index: str, order: float, estimator: str, unit: float = 1.0
) -> AnyArray:
    """Compute a diversity index of unchecked floating-point counts."""
    xp, method = get_array_namespace(counts), _DIVERSITY_ESTIMATORS[estimator]
    n = counts.sum(-1, keepdims=True)
    if index == "moment":
        sign, log_magnitude = method.estimate_power(n - counts, n - method.held_out_count, order)
        return (safe_divide(counts, n) * xp.where(counts > 0, sign * xp.exp(log_magnitude), 0)).sum(-1)
    if order == 1:
        renyi = compute_entropy(counts, method.shannon)
        return xp.exp(renyi) if index == "hill" else renyi / unit

    # Scaling by the largest term prevents underflow at high orders.
    sign, log_magnitude = method.estimate_power(counts, n, order)
    log_magnitude = xp.where((counts > 0) & (sign != 0), log_magnitude, -1e30)
    log_scale = log_magnitude.max(-1)
    scaled = (sign * xp.exp(log_magnitude - log_scale[..., None]) * (counts > 0)).sum(-1)
    if index == "tsallis":
        return (scaled * xp.exp(log_scale) - 1) / (1 - order) + 0.0
    renyi = (xp.log(scaled) + log_scale) / (1 - order) + 0.0
    return xp.exp(renyi) if index == "hill" else renyi / unit


def _compute_power_ratio(k: AnyArray, n: AnyArray, order: float) -> tuple[AnyArray, AnyArray]:
    """Return the sign and log magnitude of ``(k / n)**order``."""
    return ((k > 0) | (order == 0)).astype(k.dtype), order * safe_log(safe_divide(k, n))


def _compute_falling_power_ratio(k: AnyArray, n: AnyArray, order: float) -> tuple[AnyArray, AnyArray]:
    """Likewise with falling powers ``gamma(k + 1) / gamma(k + 1 - order)``: the sum of Zhang's series."""
    sign, log_factor = _compute_falling_power_factor(k + 1, order)
    log_magnitude = order * safe_log(safe_divide(k + 1, n + 1)) + log_factor
    log_magnitude -= _compute_falling_power_factor(n + 1, order)[1]
    return get_array_namespace(k).where(order <= n, sign, np.nan), log_magnitude


def _compute_falling_power_factor(x: AnyArray, order: float) -> tuple[AnyArray, AnyArray]:
    """Return the sign and log magnitude of ``gamma(x) / (gamma(x - order) x**order)``."""
    xp, special = get_array_namespace(x), get_special_functions(x)
    min_series_argument = 8 if x.dtype.itemsize <= 4 else 40
    is_pole = (x <= order) & (order % 1 == 0)
    low = xp.where(is_pole, 1, x - order)
    direct = special.gammaln(x) - special.gammaln(low) - order * xp.log(x)
    # Two large log-gammas would cancel, so large arguments use Stirling's series.
    z = xp.maximum(low, min_series_argument)
    series = xp.log1p(order / z) / -2 - deviance(z, z + order)
    series = series + compute_stirling_series(z + order) - compute_stirling_series(z)
    sign = xp.where(low > 0, 1, 1 - 2 * (xp.floor(low) % 2))
    return xp.where(is_pole, 0, sign), xp.where(low < min_series_argument, direct, series)


def stack_pair(
    counts: ArrayLike, other: ArrayLike, name: str, *, integers: bool, fraction_remedy: str = BINNING_REMEDY
) -> AnyArray:
    """Validate two stacks of vectors and stack them to shape ``(..., 2, categories)``."""
    parts = [
        prepare_counts(part, axes=1, integers=integers, fraction_remedy=fraction_remedy)
        for part in (counts, other)
    ]
    first, second = (part.shape for part in parts)
    sizes = zip(first[::-1], second[::-1], strict=False)
    if first[-1] != second[-1] or any(a != b and 1 not in (a, b) for a, b in sizes):
        raise InputError(
            f"counts {first} and {name} {second} need the same categories, and leading axes that broadcast."
        )
    xp, rank = jnp if stays_on_device(*parts) else np, max(len(first), len(second))
    # Unlike stack, where accepts parts with different shardings.
    is_first = np.array([True, False]).reshape(*[1] * (rank - 1), 2, 1)
    return xp.where(is_first, *(part.astype(float)[..., None, :] for part in parts))


def compute_scaled_divergence(counts: AnyArray, weights: AnyArray, estimator: Estimator) -> AnyArray:
    """Compute ``n`` times the divergence of unchecked counts from known, unnormalised probabilities."""
    xp = get_array_namespace(counts, weights)
    n, total = counts.sum(-1, keepdims=True), weights.sum(-1, keepdims=True)
    cells = deviance(counts, safe_divide(n * weights, total)) + estimator.correction(counts)
    value = xp.where((counts > 0) & (weights == 0), xp.inf, cells).sum(-1) - estimator.correction(n[..., 0])
    return xp.where((n > 0) & (total > 0), value[..., None], xp.nan)[..., 0]


def _compute_plugin_divergence(pair: AnyArray, estimator: Estimator, unit: float) -> AnyArray:
    counts, reference = pair[..., 0, :], pair[..., 1, :]
    return compute_scaled_divergence(counts, reference, estimator) / (counts.sum(-1) * unit)


def _compute_zhang_divergence(pair: AnyArray, estimator: Estimator, unit: float) -> AnyArray:
    """Compute the divergence from ``reference + 1``, plus bounded terms for ``digamma - log``."""
    xp = get_array_namespace(pair)
    counts, reference = pair[..., 0, :], pair[..., 1, :]
    n, m = counts.sum(-1), reference.sum(-1)
    is_observed = counts > 0
    incremented = xp.where(is_observed, reference + 1, reference)
    corrections = (counts * estimator.correction(reference + 1) / (reference + 1)).sum(-1)
    rescaling = xp.log1p((is_observed.sum(-1, dtype=pair.dtype) - 1) / (m + 1))
    value = (compute_scaled_divergence(counts, incremented, estimator) - corrections) / n
    return xp.where(m > 0, value + estimator.correction(m + 1) / (m + 1) - rescaling, xp.nan) / unit


_DIVERSITY_ESTIMATORS = {
    "zhang": _DiversityEstimator(
        ESTIMATORS["zhang"], _compute_falling_power_ratio, 1, _compute_zhang_divergence
    ),
    "plugin": _DiversityEstimator(ESTIMATORS["plugin"], _compute_power_ratio, 0, _compute_plugin_divergence),
}
