"""The permutation null of a correlation between two vectors of scores, in NumPy or JAX.

Its skewness and kurtosis follow exactly from each vector's power sums. The tail is that of a beta
distribution fitted to them, with three safeguards that only raise a p-value: skewness counts at least as it
would in a gamma distribution, the correlation is lowered by half a lattice step, and Student's t is a floor.
"""

import math
from typing import NamedTuple

import numpy as np

from mijax.core.arrays import AnyArray, get_array_namespace, inverse_sqrt, materialize

MIN_SAMPLES = 4
# A beta distribution whose parameters have this sum is a gamma distribution to working precision.
_MAX_CONCENTRATION = 1e9


class ScoreShape(NamedTuple):
    """What the null needs of scores that have mean 0 and sum of squares 1.

    ``gap`` is the largest difference between the scores of adjacent distinct values.
    """

    cube_sum: AnyArray
    fourth_power_sum: AnyArray
    gap: AnyArray


def compute_correlation_log_pvalue(
    correlation: AnyArray, sample_count: AnyArray, left: ScoreShape, right: ScoreShape
) -> AnyArray:
    """Return the log of twice the permutation tail on the side of ``correlation``; 0 below four samples."""
    n = get_array_namespace(correlation, sample_count).maximum(sample_count, MIN_SAMPLES)
    moments = compute_shape_moments(n, left, right)
    return compute_log_pvalue_from_moments(correlation, sample_count, *moments, left.gap * right.gap / 2)


def compute_log_pvalue_from_moments(
    correlation: AnyArray, sample_count: AnyArray, skewness: AnyArray, kurtosis: AnyArray, half_step: AnyArray
) -> AnyArray:
    """The same for any statistic with null mean 0, variance ``1 / (sample_count - 1)`` and these moments."""
    xp = get_array_namespace(correlation, sample_count)
    n = xp.maximum(sample_count, MIN_SAMPLES)
    # The sparse limit is a Poisson distribution, whose kurtosis is the squared skewness. Only the kurtosis
    # that is missing from that shortens the tail, and any in excess is treated as further skewness.
    deficit = skewness**2 - kurtosis
    squared_skewness = xp.maximum(skewness * xp.sign(correlation), 0) ** 2 + xp.maximum(-deficit, 0) / 1.5
    concentration = 3 * (squared_skewness / 2 + 2) / xp.maximum(deficit, 1 / _MAX_CONCENTRATION) - 3
    concentration = xp.clip(concentration, n - 2, _MAX_CONCENTRATION)
    z = xp.maximum(abs(correlation) - half_step, 0) * xp.sqrt(n - 1)
    # In stages, because one long chain of dependent operations leaves a CPU waiting.
    log_pvalue = _compute_beta_log_pvalue(*materialize((z, squared_skewness, concentration)))
    log_pvalue = xp.maximum(log_pvalue, -materialize(bound_neg_log_pvalue(correlation, n)))
    return xp.where(sample_count < MIN_SAMPLES, 0, xp.minimum(log_pvalue, 0))


def compute_shape_moments(n: AnyArray, left: ScoreShape, right: ScoreShape) -> tuple[AnyArray, AnyArray]:
    """Return the exact skewness and excess kurtosis of the correlation when one vector is permuted."""
    a, b = left.fourth_power_sum, right.fourth_power_sum
    # The terms of the fourth moment in which one, two, and three or four distinct samples occur.
    fourth_moment = (
        a * b * (n - 1)
        + (4 * a * b + 3 * (1 - a) * (1 - b))
        + (1 - 2 * a) * (1 - 2 * b) * (6 * n - 9) / ((n - 2) * (n - 3))
    )
    skewness = left.cube_sum * right.cube_sum * n * get_array_namespace(n).sqrt(n - 1) / (n - 2)
    return skewness, fourth_moment * (n - 1) / n - 3


def bound_neg_log_pvalue(correlation: AnyArray, sample_count: AnyArray) -> AnyArray:
    """Bound ``-log p`` from above for any scores, by a close approximation to Student's two-sided t test."""
    xp = get_array_namespace(correlation, sample_count)
    dof, magnitude = xp.maximum(sample_count, MIN_SAMPLES) - 2, xp.minimum(abs(correlation), 1)
    scale = _approximate_inverse_mills(magnitude * xp.sqrt(dof)) * (1 + 0.25 / dof)
    with np.errstate(divide="ignore"):
        return xp.log(scale) - dof / 2 * xp.log1p(-(magnitude**2))


def _compute_beta_log_pvalue(z: AnyArray, squared_skewness: AnyArray, concentration: AnyArray) -> AnyArray:
    """Return the log of twice the upper tail at standard score ``z``, by the saddlepoint approximation."""
    xp = get_array_namespace(z)
    # With parameters a <= b and a + b = concentration, odds = sqrt(b / a).
    half_difference = xp.sqrt(squared_skewness / (concentration + 1)) * (concentration + 2) / 4
    odds = materialize(half_difference + xp.sqrt(half_difference**2 + 1))
    step = xp.maximum(z, 1e-3) * inverse_sqrt(concentration + 1)
    step = xp.minimum(step, odds * (1 - 1e-12))  # The end of the support.
    log_ratio = xp.log1p(step * odds) + odds**2 * xp.log1p(-step / odds)
    squared_root = materialize(xp.maximum(-2 * concentration * log_ratio / (1 + odds**2), 1e-12))
    root = xp.sqrt(squared_root)
    # The 0.5 and the last factor correct Stirling's formula, when a + b is small and when a is.
    scale = step * xp.sqrt((concentration + 0.5) * (1 + squared_skewness / 24))
    return xp.log(root / (scale * _approximate_inverse_mills(root))) - squared_root / 2


def _approximate_inverse_mills(z: AnyArray) -> AnyArray:
    """Return ``exp(-z**2 / 2) / P(|Z| > z)`` to 0.3%, by the formula of Börjesson and Sundberg."""
    return math.sqrt(math.pi / 2) * (0.661 * z + 0.339 * get_array_namespace(z).sqrt(z * z + 5.51))
