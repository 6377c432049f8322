"""Mutual information and entropy of normal variables, with the test and the interval."""

import math
from statistics import NormalDist
from typing import Literal, NamedTuple, get_args

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from mijax.continuous.samples import (
    as_coordinates,
    attach_variable_names,
    compute_normal_scores,
    convert_measurements,
    convert_to_jax,
    map_pairs,
    mask_incomplete,
    move_samples_last,
    multiply_matrices,
    prepare_pair,
    prepare_vectors,
    standardize,
)
from mijax.core.arrays import AnyArray, get_array_namespace, get_nats_per_unit, is_traced, safe_divide
from mijax.core.errors import InputError, check_choice, check_fraction
from mijax.inference.results import Interval, TestResult, make_result
from mijax.nulls.tails import apply_elementwise_on_host, chi2_logsf

__all__ = ["canonical_correlations", "gaussian_entropy", "gaussian_interval", "gaussian_mi", "gaussian_test"]

LOG_2_PI_E = math.log(2 * math.pi * math.e)
GaussianTestMethod = Literal["calibrated", "asymptotic"]


class GaussianFit(NamedTuple):
    """The statistics of a pair's test and interval. A rank counts linearly independent coordinates."""

    mi: AnyArray
    squared_correlation: AnyArray
    n: AnyArray
    x_rank: AnyArray
    y_rank: AnyArray
    given_rank: AnyArray

    @property
    def bartlett_size(self) -> AnyArray:
        """The sample size with Bartlett's correction."""
        return self.n - self.given_rank - (self.x_rank + self.y_rank + 3) / 2


def gaussian_mi(
    x: ArrayLike,
    y: ArrayLike,
    *,
    given: ArrayLike | None = None,
    vectors: bool = False,
    copula: bool = False,
    base: float | None = None,
) -> Float[Array, "*batch"]:
    """Estimate ``-sum(log(1 - rho**2)) / 2`` over the canonical correlations ``rho``.

    This is the mutual information of jointly normal variables. It measures only linear dependence, or only
    monotone dependence with ``copula=True``.

    Parameters
    ----------
    x, y
        Samples along the first axis. Further axes broadcast, so a samples × variables matrix against one
        vector gives a value per variable. NaN is missing: each pair uses its complete samples. pandas
        objects are matched by index.
    given
        Conditioning variables, of shape ``(samples,)`` or ``(samples, coordinates)``, shared by all pairs.
        ``rho`` is then a partial correlation.
    vectors
        Whether the columns of ``x``, and those of ``y``, are the coordinates of one vector.
    copula
        Whether to replace each variable by the normal scores of its ranks.
    base
        Base of the logarithm; nats by default.

    Returns
    -------
    Array
        One value per pair: 0 against a constant, infinity for an exact linear relation, and NaN for a pair
        with an infinite value or no more complete samples than coordinates.

    References
    ----------
    Brillinger, D. R. (2004). Some data analyses using mutual information, equations 3.13 to 3.15.

    Examples
    --------
    >>> round(float(gaussian_mi([1, 2, 3, 4], [2, 1, 4, 3])), 4)
    0.2231
    """
    unit = get_nats_per_unit(base)
    return convert_to_jax(fit_gaussian(x, y, given=given, vectors=vectors, copula=copula).mi / unit)


def gaussian_test(
    x: ArrayLike,
    y: ArrayLike,
    *,
    given: ArrayLike | None = None,
    vectors: bool = False,
    copula: bool = False,
    method: GaussianTestMethod = "calibrated",
) -> TestResult:
    """Test the independence of normal variables with the statistic ``2 n MI``; works under jit and vmap.

    Parameters
    ----------
    x, y, given, vectors, copula
        As in :func:`gaussian_mi`. Use ``copula=True`` if both variables are skewed or heavy-tailed. Only the
        linear effect of ``given`` is removed; for any other, use :func:`sample_mi_test`.
    method
        ``"calibrated"`` is Rao's F, which is exact when ``x`` or ``y`` has at most two coordinates.
        ``"asymptotic"`` is the chi-square limit, which rejects too often in small samples.

    Returns
    -------
    TestResult
        ``dof`` is the product of the ranks of ``x`` and ``y``. A constant gives a p-value of 1.

    References
    ----------
    Brillinger, D. R. (2004). Some data analyses using mutual information, equation 3.16.

    Examples
    --------
    >>> round(float(gaussian_test([1, 2, 3, 4], [2, 1, 4, 3]).pvalue), 4)
    0.4
    """
    check_choice("method", method, get_args(GaussianTestMethod))
    fit = fit_gaussian(x, y, given=given, vectors=vectors, copula=copula)
    statistic, dof = 2 * fit.n * fit.mi, fit.x_rank * fit.y_rank
    if method == "asymptotic":
        log_pvalue = chi2_logsf(statistic, dof)
    else:
        log_pvalue = _compute_rao_logsf(fit.mi, fit.bartlett_size, fit.x_rank, fit.y_rank)
    return attach_variable_names(make_result(statistic, log_pvalue, dof), x, y)


def gaussian_interval(
    x: ArrayLike,
    y: ArrayLike,
    *,
    given: ArrayLike | None = None,
    vectors: bool = False,
    copula: bool = False,
    level: float = 0.95,
) -> Interval:
    """Estimate Gaussian mutual information with a confidence interval; works under jit and vmap.

    The standard error is ``sqrt(sum(rho**2) / n)``. The interval is formed on the scale of ``sqrt(MI)``,
    where the estimate is nearly normal even close to independence, and subtracts the bias ``dof / (2 n)``.

    Parameters
    ----------
    x, y, given, vectors, copula
        As in :func:`gaussian_mi`. Unless the margins are normal, pass ``copula=True``.
    level
        The confidence level.

    Returns
    -------
    Interval
        One estimate in nats, standard error and pair of limits per pair of variables.

    References
    ----------
    Brillinger, D. R. (2004). Some data analyses using mutual information, section 3.2.2.

    Examples
    --------
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 1000))
    >>> interval = gaussian_interval(x, 0.6 * x + 0.8 * noise)
    >>> bool(interval.low < 0.2231 < interval.high)
    True
    """
    check_fraction("level", level)
    fit = fit_gaussian(x, y, given=given, vectors=vectors, copula=copula)
    xp = get_array_namespace(fit.mi)
    with np.errstate(all="ignore"):
        # 2 n MI / scale has the mean and the variance of a noncentral chi-square variable.
        scale = xp.where(fit.mi > 0, safe_divide(fit.squared_correlation, 2 * fit.mi), 1)
        margin = NormalDist().inv_cdf((1 + level) / 2) * xp.sqrt(scale / (2 * fit.bartlett_size))
        bias = xp.maximum(fit.x_rank * fit.y_rank - scale, 0) / (2 * fit.bartlett_size)
        low, high = (xp.maximum(xp.sqrt(fit.mi) + shift, 0) ** 2 - bias for shift in (-margin, margin))
        standard_error = xp.sqrt(fit.squared_correlation / fit.n)
    fields = fit.mi, standard_error, xp.maximum(low, 0), xp.maximum(high, fit.mi)
    return attach_variable_names(Interval(*(xp.asarray(field)[()] for field in fields)), x, y)


def canonical_correlations(x: ArrayLike, y: ArrayLike, *, copula: bool = False) -> Float[Array, " pairs"]:
    """Compute the canonical correlations of two vectors.

    Parameters
    ----------
    x, y
        Samples × coordinates matrices. Rows with a NaN are excluded.
    copula
        As in :func:`gaussian_mi`.

    Returns
    -------
    Array
        One correlation per column of the narrower matrix, in descending order. Constant and linearly
        dependent columns contribute zeros.

    Examples
    --------
    >>> round(float(canonical_correlations([1, 2, 3, 4], [2, 1, 4, 3])[0]), 4)
    0.6
    """
    with np.errstate(all="ignore"):
        return convert_to_jax(_fit_vectors(*_prepare_coordinates(x, y, None, True), copula=copula)[1])


def gaussian_entropy(
    x: ArrayLike, *, vectors: bool = False, base: float | None = None
) -> Float[Array, "*batch"]:
    """Estimate the differential entropy ``log(det(2 pi e S)) / 2``, with the maximum-likelihood covariance S.

    Parameters
    ----------
    x, vectors, base
        As in :func:`gaussian_mi`.

    Returns
    -------
    Array
        One value per variable, possibly negative; minus infinity for a constant or for linearly dependent
        coordinates.

    References
    ----------
    Brillinger, D. R. (2004). Some data analyses using mutual information, equation 3.12.

    Examples
    --------
    >>> round(float(gaussian_entropy([-1, 1])), 4)
    1.4189
    """
    unit = get_nats_per_unit(base)
    (values,) = move_samples_last(convert_measurements(x, "x"), min_samples=2)
    if not vectors:
        return convert_to_jax(map_pairs(_compute_scalar_entropy, values) / unit)
    values = as_coordinates(values, "x")
    _check_sample_count(values)
    with np.errstate(all="ignore"):
        return convert_to_jax(_compute_vector_entropy(values) / unit)


def fit_gaussian(
    x: ArrayLike, y: ArrayLike, *, given: ArrayLike | None = None, vectors: bool = False, copula: bool = False
) -> GaussianFit:
    """Validate the samples and fit each pair; the fields are float64 NumPy arrays unless traced."""
    if given is None and not vectors:
        return map_pairs(_fit_scalars, *prepare_pair(x, y, min_samples=3), copula=copula)
    arrays = _prepare_coordinates(x, y, given, vectors)
    return map_pairs(lambda *batch: _fit_vectors(*batch, copula=copula)[0], *arrays, core_ndim=2)


def _prepare_coordinates(
    x: ArrayLike, y: ArrayLike, given: ArrayLike | None, vectors: bool
) -> list[AnyArray]:
    arrays = prepare_vectors(x, y, given, vectors=vectors, min_samples=3)
    _check_sample_count(*arrays)
    return arrays


def _check_sample_count(*matrices: AnyArray) -> None:
    coordinate_count, n = sum(matrix.shape[-2] for matrix in matrices), matrices[0].shape[-1]
    if n <= coordinate_count:
        raise InputError(
            f"{coordinate_count} coordinates need at least {coordinate_count + 1} samples; got {n}."
        )


def _fit_scalars(x: AnyArray, y: AnyArray, copula: bool) -> GaussianFit:
    xp = get_array_namespace(x, y)
    x, y, n = mask_incomplete(x, y)
    u, v = (standardize(compute_normal_scores(values) if copula else values) for values in (x, y))
    r = xp.where(n >= 3, safe_divide(xp.vecdot(u.scores, v.scores), n), xp.nan)
    # The residuals give 1 - r**2 without cancellation; log1p is more accurate for weak correlations.
    residuals = v.scores - r[..., None] * u.scores
    unexplained = xp.vecdot(residuals, residuals) / xp.maximum(n, 1)
    is_weak = r**2 < 0.5
    mi = -xp.where(is_weak, xp.log1p(-xp.where(is_weak, r**2, 0)), _compute_log_variance(unexplained)) / 2
    return GaussianFit(
        *xp.broadcast_arrays(mi, r**2, n, 1.0 * (u.deviation > 0), 1.0 * (v.deviation > 0), 0.0)
    )


def _get_variance_tolerance(values: AnyArray) -> float:
    """Return the fraction of a variance that rounding in the arithmetic or in float32 input can explain."""
    return max(float(100 * np.finfo(values.dtype).eps) ** 2, 1e-13)


def _compute_log_variance(fraction: AnyArray) -> AnyArray:
    """Return ``log(fraction)``, or minus infinity if the fraction is only rounding error."""
    xp, is_zero = get_array_namespace(fraction), fraction < _get_variance_tolerance(fraction)
    return xp.where(is_zero, -xp.inf, xp.log(xp.where(is_zero, 1, fraction)))


def _compute_basis(x: AnyArray, excluded: AnyArray | None = None) -> tuple[AnyArray, AnyArray]:
    """Return orthonormal rows spanning the centred ``x`` orthogonally to ``excluded``, and singular values.

    Both are zero for each linearly dependent coordinate.
    """
    xp = get_array_namespace(x)
    if x.shape[-2] == 0:
        return x, x[..., 0]
    scores = xp.nan_to_num(standardize(x).scores)
    min_square = _get_variance_tolerance(x) * (scores**2).sum((-2, -1))[..., None]
    if excluded is not None:
        scores = scores - multiply_matrices(multiply_matrices(scores, excluded.mT), excluded)
    _, singular_values, rows = xp.linalg.svd(scores, full_matrices=False)
    is_retained = singular_values**2 > min_square
    return rows * is_retained[..., None], singular_values * is_retained


def _fit_vectors(x: AnyArray, y: AnyArray, given: AnyArray, *, copula: bool) -> tuple[GaussianFit, AnyArray]:
    """Return the fit and the canonical correlations of arrays of shape ``(..., coordinates, samples)``."""
    xp, arrays = get_array_namespace(x, y, given), [x, y, given]
    is_missing = xp.isnan(x).any(-2) | xp.isnan(y).any(-2) | xp.isnan(given).any(-2)
    if xp is not np or is_missing.any():
        arrays = [xp.where(is_missing[..., None, :], xp.nan, array) for array in arrays]
    x, y, given = map(compute_normal_scores, arrays) if copula else arrays
    given_basis, given_values = _compute_basis(given)
    (x_basis, x_values), (y_basis, y_values) = _compute_basis(x, given_basis), _compute_basis(y, given_basis)
    overlaps = multiply_matrices(y_basis, x_basis.mT)
    correlations = xp.minimum(xp.linalg.svd(overlaps, compute_uv=False), 1)

    # The residuals' singular values are the sines of the canonical angles, free of cancellation.
    identity = xp.eye(y.shape[-2]).reshape((1,) * (y.ndim - 2) + (y.shape[-2],) * 2)
    residuals = y_basis - multiply_matrices(overlaps, x_basis)
    padding = xp.broadcast_to(identity * (y_values == 0)[..., None], (*residuals.shape[:-1], y.shape[-2]))
    sines = xp.linalg.svd(xp.concatenate([residuals, padding], -1), compute_uv=False)
    is_weak = correlations[..., :1] ** 2 < 0.5
    weak_log_sum = xp.log1p(-xp.where(is_weak, correlations**2, 0)).sum(-1)
    mi = abs(xp.where(is_weak[..., 0], weak_log_sum, _compute_log_variance(sines**2).sum(-1))) / 2

    n = (~is_missing).sum(-1)
    has_infinity = xp.isinf(x).any((-2, -1)) | xp.isinf(y).any((-2, -1)) | xp.isinf(given).any((-2, -1))
    is_defined = (n > sum(array.shape[-2] for array in arrays)) & ~has_infinity
    correlations = xp.where(is_defined[..., None], correlations, xp.nan)
    ranks = ((values > 0).sum(-1) for values in (x_values, y_values, given_values))
    fields = xp.where(is_defined, mi, xp.nan), (correlations**2).sum(-1), n, *ranks
    return GaussianFit(*xp.broadcast_arrays(*fields)), correlations


def _compute_rao_logsf(mi: AnyArray, size: AnyArray, x_rank: AnyArray, y_rank: AnyArray) -> AnyArray:
    """Return the log p-value from Rao's beta approximation of Wilks' lambda, ``exp(-2 mi)``."""
    if is_traced(mi):
        return apply_elementwise_on_host(_compute_rao_logsf, mi, size, x_rank, y_rank)
    from scipy import special

    with np.errstate(all="ignore"):
        dof = x_rank * y_rank
        power = np.where(dof > 2, np.sqrt((dof**2 - 4) / (x_rank**2 + y_rank**2 - 5)), 1)
        a, b, log_x = (size * power + 1 - dof / 2) / 2, dof / 2, -2 * mi / power
        x = np.exp(log_x)
        tail = special.betainc(a, b, x)
        # Where the tail underflows, the first term of the continued fraction (DLMF 8.17.22) suffices.
        far_tail = a * log_x + b * np.log1p(-x) - special.betaln(a, b) - np.log(a - a * x * (a + b) / (a + 1))
        return np.where(dof > 0, np.where(tail < 1e-280, far_tail, np.log(tail)), 0 * mi)


def _compute_scalar_entropy(x: AnyArray) -> AnyArray:
    xp = get_array_namespace(x)
    is_defined = ((~xp.isnan(x)).sum(-1) > 1) & ~xp.isinf(x).any(-1)
    return xp.where(is_defined, LOG_2_PI_E / 2 + xp.log(standardize(x).deviation), xp.nan)


def _compute_vector_entropy(x: AnyArray) -> AnyArray:
    xp = get_array_namespace(x)
    is_missing = xp.isnan(x).any(0, keepdims=True)
    x, n = xp.where(is_missing, xp.nan, x), (~is_missing).sum()
    log_scales = xp.log(standardize(x).deviation) + xp.log(_compute_basis(x)[1] / xp.sqrt(n))
    return xp.where((n > len(x)) & ~xp.isinf(x).any(), (LOG_2_PI_E / 2 + log_scales).sum(), xp.nan)
