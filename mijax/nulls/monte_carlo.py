"""Monte Carlo p-values and critical values, for NumPy arrays, JAX arrays and tracers."""

import math

import numpy as np

from mijax.core.arrays import AnyArray, get_array_namespace
from mijax.core.errors import check_integer

#: The upper limit of every ``permutations=`` and ``resamples=`` argument.
MAX_RESAMPLES = 10**7
#: Two float64 statistics within ``TIE_TOLERANCE * (1 + abs(statistic))`` differ by rounding error only.
TIE_TOLERANCE = 1e-10
_FLOAT32_TIE_TOLERANCE = 4e-6


def check_resample_count(name: str, resample_count: int, minimum: int = 1) -> None:
    """Raise ``InputError`` unless the argument ``name`` is an integer in ``[minimum, MAX_RESAMPLES]``."""
    check_integer(name, resample_count, minimum, MAX_RESAMPLES)


def compute_tie_tolerance(statistic: AnyArray) -> AnyArray:
    """Return the absolute difference below which a value is tied with ``statistic``, given its dtype."""
    is_float32 = getattr(statistic, "dtype", None) == np.float32
    return (_FLOAT32_TIE_TOLERANCE if is_float32 else TIE_TOLERANCE) * (1 + abs(statistic))


def compute_tie_threshold(observed: AnyArray) -> AnyArray:
    """Return the smallest value that counts as at least as large as ``observed``."""
    xp = get_array_namespace(observed)
    return observed - compute_tie_tolerance(xp.where(xp.isinf(observed), 0, observed))


def count_exceedances(observed: AnyArray, resampled: AnyArray) -> AnyArray:
    """Count the ``resampled`` statistics, along axis 0, that are at least ``observed``.

    Ties and NaN resamples are counted, which is conservative.
    """
    xp = get_array_namespace(observed, resampled)
    threshold = xp.broadcast_to(compute_tie_threshold(observed), (1, *resampled.shape[1:]))
    return len(resampled) - (resampled < threshold).sum(0)


def compute_pvalue_from_count(
    observed: AnyArray, exceedance_count: AnyArray, resample_count: int
) -> AnyArray:
    """Return ``(1 + exceedance_count) / (1 + resample_count)``, or NaN where ``observed`` is NaN."""
    xp = get_array_namespace(observed, exceedance_count)
    return xp.where(xp.isnan(observed), xp.nan, (1 + exceedance_count) / (1 + resample_count))


def compute_monte_carlo_pvalue(observed: AnyArray, resampled: AnyArray) -> AnyArray:
    """Return the upper-tail p-value of ``observed`` among ``resampled``, which has one more leading axis."""
    return compute_pvalue_from_count(observed, count_exceedances(observed, resampled), len(resampled))


def compute_critical_value(resampled: AnyArray, alpha: float) -> AnyArray:
    """Return the value to exceed for a p-value of at most ``alpha``; infinite with too few resamples."""
    xp = get_array_namespace(resampled)
    rank = math.floor(alpha * (len(resampled) + 1) * (1 + TIE_TOLERANCE))
    if rank == 0:
        return xp.full(resampled.shape[1:], np.inf)
    return xp.sort(resampled, axis=0)[-min(rank, len(resampled))]
