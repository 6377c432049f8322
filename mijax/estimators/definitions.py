"""The entropy estimators. Each is one function, registered by name in :data:`NAMED_ESTIMATORS`.

An :class:`Estimator` is additive: ``H = (phi(n) - sum(phi(count))) / n``, with
``phi(k) = k log k + correction(k)``. The correction is bounded, so adding it to a cancellation-free plug-in
value loses no precision. A :class:`Smoother` or an :class:`EntropySum` is a function of a whole count vector.
"""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import numpy as np

from mijax.core.arrays import (
    AnyArray,
    compute_stirling_series,
    get_array_namespace,
    get_special_functions,
    safe_divide,
    safe_log,
)
from mijax.core.batching import CPU_CHUNK_CELLS
from mijax.core.errors import InputError, check_choice

__all__ = ["Estimator", "dirichlet_prior"]

_MAX_TABULATED_COUNT = 1 << 14
_NSB_NODE_COUNT = 64
_NSB_REFINEMENT_COUNT = 2
# The integral excludes values of log(beta) whose log density is this far below the maximum.
_NSB_LOG_DENSITY_RANGE = 20
_MIN_SERIES_ARGUMENT = 30


class Estimator(NamedTuple):
    """An additive entropy estimator, accepted wherever ``estimator=`` takes a name.

    Parameters
    ----------
    correction
        Computes ``phi(k) - k log k`` for a NumPy or JAX array of floating-point counts; 0 at ``k = 0``.
    needs_integers
        Whether counts must be integers.
    min_samples
        The estimate is NaN for a table with a smaller total.

    Examples
    --------
    >>> from mijax import entropy
    >>> miller_madow = Estimator(lambda counts: -0.5 * (counts > 0))
    >>> round(float(entropy([1, 1], estimator=miller_madow)), 4)
    0.9431
    """

    correction: Callable[[AnyArray], AnyArray]
    needs_integers: bool = True
    min_samples: int = 0

    @property
    def ignores_padding(self) -> bool:
        """Whether empty categories leave the estimate unchanged."""
        return True

    def phi(self, counts: AnyArray) -> AnyArray:
        """Compute each count's term in the estimator's sum."""
        return counts * safe_log(counts) + self.correction(counts)


class Smoother(NamedTuple):
    """The plug-in estimator of smoothed counts. ``smooth`` maps vectors ``(..., cells)`` to vectors."""

    smooth: Callable[[AnyArray], AnyArray]
    needs_integers: bool = False
    ignores_padding: bool = False


class EntropySum(NamedTuple):
    """An entropy estimator from which other measures follow as sums, such as ``H(X) + H(Y) - H(X, Y)``."""

    entropy: Callable[[AnyArray], AnyArray]
    needs_integers: bool = True
    ignores_padding: bool = True


AnyEstimator = Estimator | Smoother | EntropySum


def dirichlet_prior(pseudocount: float) -> Smoother:
    """Make an estimator that adds a pseudocount to every cell and then takes the plug-in value.

    The smoothed frequencies are the posterior means under a symmetric Dirichlet prior, as in
    ``entropy.Dirichlet`` and ``mi.Dirichlet`` of R's entropy package.

    Parameters
    ----------
    pseudocount
        A finite, non-negative number. Empty cells receive it too.

    Returns
    -------
    Smoother
        A value for ``estimator=``.

    Examples
    --------
    >>> from mijax import entropy
    >>> round(float(entropy([2, 0], estimator=dirichlet_prior(1))), 4)
    0.5623
    """
    if not isinstance(pseudocount, numbers.Real) or not 0 <= pseudocount < math.inf:
        raise InputError(f"pseudocount must be a finite, non-negative number, not {pseudocount!r}.")
    return _make_pseudocount_smoother(float(pseudocount))


@functools.lru_cache(maxsize=128)
def _make_pseudocount_smoother(pseudocount: float) -> Smoother:
    """Return the same object for the same prior, because it is part of the compilation cache's key."""
    return Smoother(lambda counts: counts + pseudocount)


def _compute_plugin_correction(counts: AnyArray) -> AnyArray:
    return get_array_namespace(counts).zeros_like(counts)


def _compute_miller_madow_correction(counts: AnyArray) -> AnyArray:
    return (counts > 0).astype(counts.dtype) / -2


def _add_lookup_table(correction: Callable[[AnyArray], AnyArray]) -> Callable[[AnyArray], AnyArray]:
    """Make NumPy read small integer counts from a table; the series would take dozens of passes."""
    get_table = functools.cache(lambda: correction(np.arange(_MAX_TABULATED_COUNT + 1.0)))

    @functools.wraps(correction)
    def look_up_correction(counts: AnyArray) -> AnyArray:
        if isinstance(counts, np.ndarray) and counts.dtype == np.float64:
            indices = np.fmin(abs(counts), _MAX_TABULATED_COUNT).astype(np.intp)
            if (indices == counts).all():
                return get_table().take(indices)
        return correction(counts)

    return look_up_correction


@_add_lookup_table
def _compute_jackknife_correction(counts: AnyArray) -> AnyArray:
    """``phi(k) = k (k log k - (k - 1) log(k - 1) - 1)``: the leave-one-out sum in closed form."""
    xp = get_array_namespace(counts)
    k = xp.maximum(counts, 2)
    # With v = 1 / (2k - 1), log(k / (k - 1)) = 2 atanh(v), whose leading term cancels analytically.
    v = 1 / (2 * k - 1)
    correction = k * v * (2 * (k - 1) * _compute_atanh_remainder(v) - 1)
    return xp.where(counts < 2, -counts, correction)


@_add_lookup_table
def _compute_zhang_correction(counts: AnyArray) -> AnyArray:
    """``phi(k) = k digamma(k)``: the double sum (1.2.2) of Zhang (2019) in closed form."""
    xp = get_array_namespace(counts)
    u = 1 / (xp.maximum(counts, 1) + 0.5)
    coefficients = _fit_zhang_coefficients(5 if counts.dtype.itemsize <= 4 else 16)
    return xp.where(counts > 0, _evaluate_power_series(u, coefficients) - 0.5, 0)


@functools.cache
def _fit_zhang_coefficients(degree: int) -> list[float]:
    """Interpolate ``k (digamma(k) - log k) + 1/2`` in ``1 / (k + 1/2)``: exact to rounding for k >= 1."""

    def compute_target(u: np.ndarray) -> np.ndarray:
        k = 1 / u - 0.5
        # digamma(k) - log(k) + 1 / (2k), by 300 steps of its recurrence and then its asymptotic series.
        v, z = 1 / (2 * (k[:, None] + np.arange(300)) + 1), k + 300
        steps = 2 * v * (_compute_atanh_remainder(v) - v**2 / (1 - v**2))
        return k * (steps.sum(1) - 1 / (12 * z**2) + 1 / (120 * z**4) - 1 / (252 * z**6)) / u

    fit = np.polynomial.Chebyshev.interpolate(compute_target, degree, domain=[0, 2 / 3])
    return list(map(float, fit.convert(kind=np.polynomial.Polynomial).coef))


def _compute_atanh_remainder(v: AnyArray) -> AnyArray:
    """Compute ``atanh(v) / v - 1`` to full precision for ``|v| <= 1/3``, where the direct form cancels."""
    term_count = math.ceil(math.log(np.finfo(v.dtype).eps) / math.log(1 / 9))
    return _evaluate_power_series(v * v, [1 / (2 * power + 3) for power in range(term_count)])


def _evaluate_power_series(x: AnyArray, coefficients: list[float]) -> AnyArray:
    """Compute ``c[0] x + c[1] x**2 + ...``, without temporaries in NumPy."""
    total = x * coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total += coefficient
        total *= x
    return total


def _smooth_schurmann_grassberger(counts: AnyArray) -> AnyArray:
    return counts + 1 / counts.shape[-1]


def _smooth_minimax(counts: AnyArray) -> AnyArray:
    return counts + get_array_namespace(counts).sqrt(counts.sum(-1, keepdims=True)) / counts.shape[-1]


def _shrink_counts(counts: AnyArray) -> AnyArray:
    """Apply James-Stein shrinkage towards equal counts (Hausser and Strimmer 2009)."""
    xp = get_array_namespace(counts)
    n = counts.sum(-1, keepdims=True)
    difference = n / counts.shape[-1] - counts
    variance = safe_divide((counts * (n - counts)).sum(-1, keepdims=True), n - 1)
    intensity = xp.minimum(safe_divide(variance, (difference**2).sum(-1, keepdims=True)), 1)
    return counts + xp.where(n > 1, intensity, 1) * difference


def _compute_chao_shen_entropy(counts: AnyArray) -> AnyArray:
    """Scale frequencies by Turing's coverage; divide terms by inclusion probabilities (Chao, Shen 2003)."""
    xp = get_array_namespace(counts)
    n = counts.sum(-1, keepdims=True)
    singleton_count = xp.minimum((counts == 1).sum(-1, keepdims=True, dtype=counts.dtype), n - 1)
    p = safe_divide(counts * (n - singleton_count), n * n)
    inclusion_probability = -xp.expm1(n * xp.log1p(-xp.where(p < 1, p, 0.5)))
    return safe_divide(-p * safe_log(p), inclusion_probability).sum(-1) + 0.0


def _compute_grassberger_entropy(counts: AnyArray) -> AnyArray:
    """Compute ``log n - sum(k G(k)) / n`` (Grassberger 2003).

    ``G(k) = digamma(k) + (-1)**k (digamma((k + 1) / 2) - digamma(k / 2)) / 2``, which by the duplication
    formula is ``digamma(floor(k / 2) + 1/2) + log 2``.
    """
    n = counts.sum(-1, keepdims=True)
    digamma = get_special_functions(counts).digamma(counts // 2 + 0.5)
    return (safe_divide(counts, n) * (safe_log(n / 2) - digamma)).sum(-1)


def _compute_nsb_entropy(counts: AnyArray) -> AnyArray:
    """Compute the NSB estimate (Nemenman, Shafee and Bialek 2002) by a quadrature of fixed size.

    It is the posterior mean entropy under a mixture of symmetric Dirichlet priors, whose concentration
    ``beta`` is weighted so that the prior mean entropy is uniform on ``[0, log K]`` for ``K`` categories.
    """
    xp, category_count = get_array_namespace(counts), counts.shape[-1]
    n = counts.sum(-1)
    if category_count == 1:
        return xp.zeros_like(n)
    if xp is np:
        # Empty categories enter in closed form, so a large alphabet costs only this sort.
        counts = np.sort(counts)[..., -np.count_nonzero(counts, axis=-1).max(initial=1) :]
    excluded_count = category_count - counts.shape[-1]
    digamma = get_special_functions(counts).digamma

    def compute_log_density(log_beta: AnyArray) -> AnyArray:
        beta = xp.exp(log_beta)
        cells = _compute_log_rising_ratio(beta[..., None], counts[None]).sum(-1)
        log_likelihood = cells - _compute_log_rising_ratio(category_count * beta, n[None])
        return log_likelihood + xp.log(_compute_prior_density(beta, category_count))

    def compute_mean_entropy(log_beta: AnyArray) -> AnyArray:
        beta = xp.exp(log_beta)
        cells, total = counts[None] + beta[..., None], n[None] + category_count * beta
        terms = (cells * digamma(cells + 1)).sum(-1) + excluded_count * beta * digamma(beta + 1)
        return digamma(total + 1) - terms / total

    # Beyond these limits the density of log(beta) decays at least exponentially.
    low = xp.full_like(n, -math.log(category_count) - _NSB_LOG_DENSITY_RANGE)
    high = xp.log(n + 1) + _NSB_LOG_DENSITY_RANGE
    for _ in range(_NSB_REFINEMENT_COUNT + 1):
        nodes = xp.linspace(low, high, _NSB_NODE_COUNT)
        log_density = _map_nodes(compute_log_density, nodes, counts.size)
        log_density -= log_density.max(0, keepdims=True)
        is_significant, step = log_density > -_NSB_LOG_DENSITY_RANGE, nodes[1] - nodes[0]
        low = xp.where(is_significant, nodes, high[None]).min(0) - step
        high = xp.where(is_significant, nodes, low[None]).max(0) + step
    weights = xp.exp(log_density)
    return (weights * _map_nodes(compute_mean_entropy, nodes, counts.size)).sum(0) / weights.sum(0)


def _map_nodes(function: Callable[[AnyArray], AnyArray], nodes: AnyArray, cell_count: int) -> AnyArray:
    """Apply ``function`` to slices of the first axis of ``nodes``, to bound its temporaries."""
    if get_array_namespace(nodes) is np:
        slice_count = min(len(nodes) * cell_count // CPU_CHUNK_CELLS + 1, len(nodes))
        return np.concatenate([function(part) for part in np.array_split(nodes, slice_count)])
    return jax.lax.map(lambda node: function(node[None])[0], nodes)


def _compute_log_rising_ratio(z: AnyArray, k: AnyArray) -> AnyArray:
    """Compute ``log(gamma(z + k) / (gamma(z) z**k))``, without cancellation at large ``z``."""
    xp, gammaln = get_array_namespace(z, k), get_special_functions(z, k).gammaln
    small, large = xp.minimum(z, _MIN_SERIES_ARGUMENT), xp.maximum(z, _MIN_SERIES_ARGUMENT)
    direct = gammaln(small + k) - gammaln(small) - k * xp.log(small)
    remainder = compute_stirling_series(large + k) - compute_stirling_series(large)
    series = (large + k - 0.5) * xp.log1p(k / large) - k + remainder
    return xp.where(k == 0, 0, xp.where(z < _MIN_SERIES_ARGUMENT, direct, series))


def _compute_prior_density(beta: AnyArray, category_count: int) -> AnyArray:
    """Compute the derivative of the prior mean entropy with respect to ``log(beta)``."""
    xp, zeta = get_array_namespace(beta), get_special_functions(beta).zeta
    arguments = xp.stack([category_count * beta, beta])
    direct = arguments * zeta(2.0, arguments + 1)
    # x trigamma(x + 1) tends to 1, so the difference at large beta comes from its asymptotic series.
    inverse = 1 / xp.maximum(arguments, _MIN_SERIES_ARGUMENT)
    series = inverse * (inverse * (1 / 6 - inverse**2 / 30) - 1 / 2)
    return xp.where(beta < _MIN_SERIES_ARGUMENT, direct[0] - direct[1], series[0] - series[1])


#: For type checkers only; at run time, names are validated against the registry.
AdditiveEstimatorName = Literal["zhang", "plugin", "miller_madow", "jackknife"]
EstimatorName = Literal[
    AdditiveEstimatorName,
    "chao_shen",
    "grassberger",
    "nsb",
    "shrinkage",
    "jeffreys",
    "laplace",
    "schurmann_grassberger",
    "minimax",
]

#: The registry of estimators.
NAMED_ESTIMATORS: dict[str, AnyEstimator] = {
    "zhang": Estimator(_compute_zhang_correction),
    "plugin": Estimator(_compute_plugin_correction, needs_integers=False),
    "miller_madow": Estimator(_compute_miller_madow_correction),
    "jackknife": Estimator(_compute_jackknife_correction, min_samples=2),
    "chao_shen": EntropySum(_compute_chao_shen_entropy),
    "grassberger": EntropySum(_compute_grassberger_entropy),
    "nsb": EntropySum(_compute_nsb_entropy, ignores_padding=False),
    "shrinkage": Smoother(_shrink_counts, needs_integers=True),
    "jeffreys": _make_pseudocount_smoother(0.5),
    "laplace": _make_pseudocount_smoother(1.0),
    "schurmann_grassberger": Smoother(_smooth_schurmann_grassberger),
    "minimax": Smoother(_smooth_minimax),
}

#: The additive estimators, which scans also accept.
ESTIMATORS = {name: entry for name, entry in NAMED_ESTIMATORS.items() if isinstance(entry, Estimator)}


def resolve_estimator(estimator: str | Estimator) -> Estimator:
    """Look up an additive estimator by name; return an :class:`Estimator` unchanged."""
    if isinstance(estimator, Estimator):
        return estimator
    check_choice("estimator", estimator, ESTIMATORS)
    return ESTIMATORS[estimator]


def resolve_any_estimator(estimator: str | AnyEstimator) -> AnyEstimator:
    """Look up any estimator by name; return an estimator object unchanged."""
    if isinstance(estimator, AnyEstimator):
        return estimator
    check_choice("estimator", estimator, NAMED_ESTIMATORS)
    return NAMED_ESTIMATORS[estimator]
