"""Mutual information on a scale from 0 to 1: normalised, adjusted for chance, and Joe's coefficient."""

from collections.abc import Callable
from typing import Literal

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from mijax.core.arrays import AnyArray, deviance, get_array_namespace, safe_divide
from mijax.core.counts import evaluate
from mijax.core.errors import check_choice
from mijax.estimators.definitions import (
    ESTIMATORS,
    AdditiveEstimatorName,
    AnyEstimator,
    Estimator,
    EstimatorName,
    resolve_estimator,
)
from mijax.estimators.shannon import compute_entropy, compute_estimate, evaluate_estimator
from mijax.random.tables import compute_hypergeometric_moments, find_modal_table

__all__ = ["adjusted_mi", "joe_coefficient", "normalized_mi"]

Average = Literal["arithmetic", "geometric", "min", "max"]

_AVERAGES: dict[str, Callable[[AnyArray, AnyArray], AnyArray]] = {
    "arithmetic": lambda x, y: (x + y) / 2,
    "geometric": lambda x, y: get_array_namespace(x).sqrt(get_array_namespace(x).where(x * y > 0, x * y, 1)),
    "min": lambda x, y: get_array_namespace(x).minimum(x, y),
    "max": lambda x, y: get_array_namespace(x).maximum(x, y),
}


def normalized_mi(
    counts: ArrayLike,
    *,
    average: Average = "arithmetic",
    estimator: AdditiveEstimatorName | Estimator = "plugin",
) -> Float[Array, "*batch"]:
    """Divide each table's mutual information by an average of its two marginal entropies.

    Parameters
    ----------
    counts
        Shape ``(..., rows, columns)``.
    average
        ``"arithmetic"``, ``"geometric"``, ``"min"`` or ``"max"``.
    estimator
        ``"plugin"``, as in scikit-learn, or ``"zhang"``, ``"miller_madow"`` or ``"jackknife"``.

    Returns
    -------
    jax.Array
        Shape ``(...)``; 0 if either variable is constant. (Scikit-learn gives 1 for two constants.)

    Examples
    --------
    >>> round(float(normalized_mi([[3, 1], [1, 3]])), 4)
    0.1887
    """
    check_choice("average", average, _AVERAGES)
    return evaluate_estimator(
        _compute_normalized_mi, counts, 2, resolve_estimator(estimator), average=average
    )


def adjusted_mi(counts: ArrayLike, *, average: Average = "arithmetic") -> Float[Array, "*batch"]:
    """Compute ``(MI - E) / (average entropy - E)``, where ``E`` is the mean plug-in MI over permutations.

    This is the adjusted mutual information of Vinh, Epps and Bailey (2010), as in scikit-learn. Its cost does
    not grow with the sample size.

    Parameters
    ----------
    counts
        Integer counts of shape ``(..., rows, columns)``.
    average
        As in :func:`normalized_mi`.

    Returns
    -------
    jax.Array
        Shape ``(...)``: 0 on average for independent variables, and 1 for two labellings with the same
        groups, even if every group has one member. It is 0 if either variable is constant, or if the
        labellings differ and every permutation gives the same MI.

    Examples
    --------
    >>> round(float(adjusted_mi([[3, 1], [1, 3]])), 4)
    0.0835
    """
    check_choice("average", average, _AVERAGES)
    return evaluate(_compute_adjusted_mi, counts, axes=2, integers=True, accepts_sparse=True, average=average)


def joe_coefficient(
    counts: ArrayLike, *, estimator: EstimatorName | AnyEstimator = "zhang"
) -> Float[Array, "*batch"]:
    """Estimate ``1 - exp(-2 MI)``, which for a bivariate normal pair is the squared correlation.

    Parameters
    ----------
    counts, estimator
        As in :func:`~mijax.mutual_information`.

    Returns
    -------
    jax.Array
        One value per table; negative if the estimate of MI is.

    References
    ----------
    Brillinger, D. R. (2004). Some data analyses using mutual information. *Brazilian Journal of
    Probability and Statistics* 18, 163-182. Equation 3.5.

    Examples
    --------
    >>> float(joe_coefficient([[5, 0], [0, 5]], estimator="plugin"))
    0.75
    """
    return evaluate_estimator(_compute_joe_coefficient, counts, 2, estimator)


def _compute_joe_coefficient(counts: AnyArray, estimator: AnyEstimator) -> AnyArray:
    return 0.0 - get_array_namespace(counts).expm1(-2 * compute_estimate(counts, 2, estimator))


def _compute_normalized_mi(counts: AnyArray, estimator: Estimator, average: Average) -> AnyArray:
    normalizer = _compute_average_entropy(counts, estimator, average)
    return get_array_namespace(counts).minimum(
        safe_divide(compute_estimate(counts, 2, estimator), normalizer), 1
    )


def _compute_adjusted_mi(counts: AnyArray, average: Average) -> AnyArray:
    xp, plugin = get_array_namespace(counts), ESTIMATORS["plugin"]
    expected_mi, normalizer = _compute_expected_mi(counts), _compute_average_entropy(counts, plugin, average)
    denominator = normalizer - expected_mi
    is_defined = (expected_mi > 0) & (denominator > 30 * np.finfo(counts.dtype).eps * normalizer)
    ratio = safe_divide(
        compute_estimate(counts, 2, plugin) - expected_mi, xp.where(is_defined, denominator, 0)
    )

    # If a variable's labels are all distinct, MI equals its mean, and only rounding would decide the ratio.
    row_count, column_count = ((counts.sum(axis) > 0).sum(-1) for axis in (-1, -2))
    is_constant_mi = xp.maximum(row_count, column_count) == counts.sum((-2, -1))
    cell_count = (counts > 0).sum((-2, -1))
    is_bijection = (cell_count == row_count) & (cell_count == column_count) & (cell_count > 1)
    return xp.where(is_bijection, 1, xp.where(is_constant_mi, 0, xp.minimum(ratio, 1)))


def _compute_average_entropy(counts: AnyArray, estimator: Estimator, average: Average) -> AnyArray:
    return _AVERAGES[average](*(compute_entropy(counts.sum(axis), estimator) for axis in (-1, -2)))


def _compute_expected_mi(counts: AnyArray) -> AnyArray:
    """Compute the mean plug-in MI over the tables with these margins: a sum over hypergeometric cells."""
    rows, columns = counts.sum(-1), counts.sum(-2)
    multiplicity: AnyArray = 1
    n = rows.sum(-1)
    if counts.ndim == 2 and get_array_namespace(counts) is np:
        # Cells with equal totals have equal terms, and a margin has under sqrt(2 n) + 1 distinct totals.
        (rows, row_repeats), (columns, column_repeats) = np.unique_counts(rows), np.unique_counts(columns)
        multiplicity = np.outer(row_repeats, column_repeats)
    cells = _compute_mean_deviance(n[..., None, None], rows[..., :, None], columns[..., None, :])
    return safe_divide((cells * multiplicity).sum((-2, -1)), n)


def _compute_mean_deviance(n: AnyArray, rows: AnyArray, columns: AnyArray) -> AnyArray:
    """Compute the mean deviance of each cell given its row total, its column total and ``n``."""
    xp = get_array_namespace(rows)
    expected = safe_divide(rows * columns, n)
    corner_margins = n, xp.minimum(rows, n - rows), xp.minimum(columns, n - columns)
    corner_mean, variance = compute_hypergeometric_moments(*corner_margins)
    # Above this variance, a series in the first four moments is as accurate as the sum.
    max_variance = 30 if rows.dtype.itemsize <= 4 else 1000
    skewness = safe_divide((n - 2 * rows) * (n - 2 * columns), n * (n - 2))
    dispersion, inverse = safe_divide(variance, expected), 1 / xp.maximum(expected, 1)
    series = dispersion * (1 / 2 - inverse * (skewness / 6 - dispersion / 4))

    # A cell moves with or against the smallest corner of its 2 x 2 table.
    direction = xp.where((rows > n - rows) == (columns > n - columns), 1, -1).astype(rows.dtype)
    mode = find_modal_table(*corner_margins)[1]
    modal_count = xp.round(expected + direction * (mode.a - corner_mean))

    def add_step(step: AnyArray, state: tuple[AnyArray, ...]) -> tuple[AnyArray, ...]:
        up, down = mode.advance_weights(step, *state[:2])
        above, below = (deviance(xp.maximum(modal_count + s * direction, 0), expected) for s in (step, -step))
        return up, down, state[2] + up + down, state[3] + up * above + down * below

    weight, step_count = (variance <= max_variance).astype(rows.dtype), int(7 * max_variance**0.5)
    state: tuple[AnyArray, ...] = weight, weight, weight, deviance(modal_count, expected)
    if xp is np:
        for step in range(1, step_count):
            state = add_step(step, state)
            if not (state[0] + state[1] > 1e-16).any():
                break
    else:
        state = jax.lax.fori_loop(1, step_count, add_step, state)
    return xp.where(
        variance > 0, xp.where(variance <= max_variance, safe_divide(state[3], state[2]), series), 0
    )
