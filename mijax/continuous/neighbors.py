"""Nearest-neighbour estimates of mutual information and entropy, with deterministic handling of ties."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from mijax.continuous.neighbor_search import find_nearest_distances, find_nearest_in_groups, make_boxes
from mijax.continuous.samples import (
    accumulate_maximum,
    compute_range,
    compute_rank_bounds,
    convert_measurements,
    convert_to_jax,
    map_pairs,
    map_sequentially,
    move_samples_last,
    prepare_vectors,
    standardize,
)
from mijax.core.arrays import AnyArray, get_array_namespace, get_nats_per_unit, get_special_functions
from mijax.core.errors import check_integer

__all__ = ["knn_entropy", "knn_mi"]

DEFAULT_NEIGHBORS = 3
_MAX_NEIGHBORS = 256


def knn_mi(
    x: ArrayLike,
    y: ArrayLike,
    *,
    given: ArrayLike | None = None,
    vectors: bool = False,
    discrete_y: bool = False,
    neighbors: int = DEFAULT_NEIGHBORS,
    clip: bool = True,
    base: float | None = None,
) -> Float[Array, "*batch"]:
    """Estimate mutual information, optionally conditional or multivariate, from nearest neighbours.

    The estimate is ``psi(k) - mean(psi(n_xz) + psi(n_yz) - psi(n_z))``, where ``z`` is ``given``. Each count
    is of the samples closer than the ``k``-th neighbour in that subspace, under the maximum norm and with
    every coordinate divided by its standard deviation. Without ``given``, ``n_z`` is the sample count and
    this is the estimator of Kraskov, Stögbauer and Grassberger; with it, that of Frenzel and Pompe. Samples
    tied with the ``k``-th neighbour count fractionally, so the result is deterministic and independent of row
    order.

    Parameters
    ----------
    x, y
        Samples along the first axis, batched and with missing values as in :func:`gaussian_mi`.
    given
        Conditioning variables, of shape ``(samples,)`` or ``(samples, coordinates)``, shared by all pairs.
    vectors
        Whether the columns of ``x``, and those of ``y``, are the coordinates of one vector.
    discrete_y
        Whether ``y`` contains labels. Neighbours are then searched within each class (Ross's estimator), and
        classes with one sample are excluded.
    neighbors
        ``k``, up to 256. More neighbours lower the variance and raise the bias.
    clip
        Whether to report a negative estimate as 0, as scikit-learn does. Disable it to average estimates.
    base
        Base of the logarithm; nats by default.

    Returns
    -------
    Array
        One value per pair: 0 against a constant, and NaN for a pair with an infinite value or at most
        ``neighbors`` complete samples. The estimate is piecewise constant in the data, so its gradient is 0.

    References
    ----------
    Runge, J. (2018). Conditional independence testing based on a nearest-neighbor estimator of conditional
    mutual information. arXiv:1709.01447.

    Examples
    --------
    >>> z, x_noise, y_noise = np.random.default_rng(0).normal(size=(3, 2000))
    >>> round(float(knn_mi(z, z > 0, discrete_y=True)), 2)
    0.69
    >>> x, y = 2 * z + x_noise, 2 * z + y_noise  # Dependent only through z.
    >>> round(float(knn_mi(x, y)), 1), round(float(knn_mi(x, y, given=z)), 1)
    (0.5, 0.0)
    """
    unit = get_nats_per_unit(base)
    check_integer("neighbors", neighbors, 1, _MAX_NEIGHBORS)
    arrays = prepare_vectors(x, y, given, vectors=vectors, min_samples=neighbors + 1, discrete_y=discrete_y)
    mi = _map_estimator(functools.partial(_estimate_mi, k=neighbors, discrete_y=discrete_y), *arrays)
    return convert_to_jax((get_array_namespace(mi).maximum(mi, 0) if clip else mi) / unit)


def knn_entropy(
    x: ArrayLike, *, neighbors: int = DEFAULT_NEIGHBORS, base: float | None = None
) -> Float[Array, "*batch"]:
    """Estimate the differential entropy ``psi(n) - psi(k) + mean(log(2 r))`` of each variable.

    ``r`` is the distance to a sample's ``k``-th nearest distinct value (Kozachenko and Leonenko's
    estimator). Ties are treated as rounding: the number of samples within ``r`` replaces ``k``.

    Parameters
    ----------
    x
        Samples along the first axis. NaN is missing.
    neighbors
        ``k``, up to 256.
    base
        Base of the logarithm; nats by default.

    Returns
    -------
    Array
        One value per variable, possibly negative: minus infinity for a constant, and NaN for a variable
        with an infinite value or at most ``neighbors`` distinct values.

    Examples
    --------
    >>> round(float(knn_entropy(np.random.default_rng(0).normal(size=5000))), 1)
    1.4
    """
    unit = get_nats_per_unit(base)
    check_integer("neighbors", neighbors, 1, _MAX_NEIGHBORS)
    (values,) = move_samples_last(convert_measurements(x, "x"), min_samples=neighbors + 1)
    entropy = _map_estimator(functools.partial(_estimate_entropy, k=neighbors), values[..., None, :])
    return convert_to_jax(entropy / unit)


def _map_estimator(estimate: Callable[..., AnyArray], *arrays: AnyArray) -> AnyArray:
    """Apply a function of coordinates × samples matrices over the batch axes, with a gradient of 0."""
    if get_array_namespace(*arrays) is not np:
        arrays = jax.lax.stop_gradient(arrays)
    return map_pairs(functools.partial(map_sequentially, estimate, core_ndim=2), *arrays, core_ndim=2)


def _estimate_mi(x: AnyArray, y: AnyArray, given: AnyArray, k: int, discrete_y: bool) -> AnyArray:
    xp, digamma = get_array_namespace(x), get_special_functions(x).digamma
    values = xp.concatenate([x, y, given])
    is_used = ~xp.isnan(values).any(0)
    is_defined = (is_used.sum() > k) & ~(xp.isinf(values).any(0) & is_used).any()
    orders = xp.full(is_used.shape, k)
    if discrete_y:
        class_start, class_stop = compute_rank_bounds(xp.where(is_used, y[0], xp.nan))
        orders, is_used = xp.clip(class_stop - class_start - 1, 1, k), class_stop - class_start > 1
        is_defined &= is_used.any()
        values = xp.concatenate([x, class_start[None].astype(x.dtype), given])
    if xp is not np:
        values = xp.where(is_used[None] & is_defined, values, xp.nan)
    elif not is_defined:
        return np.nan
    elif not is_used.all():
        values, orders, is_used = values[:, is_used], orders[is_used], is_used[is_used]

    deviations = standardize(values).deviation
    points, errors, epsilon = _scale_coordinates(values, deviations)
    x_rows, y_rows, given_rows = (
        rows.tolist() for rows in np.split(range(len(values)), [len(x), len(x) + len(y)])
    )
    if discrete_y:
        # Scaled coordinates span less than 2 sqrt(n), so no box contains two classes.
        is_label = (np.arange(len(values)) == len(x))[:, None]
        points = xp.where(is_label, values * 4 * len(orders) ** 0.5, points)
        errors = xp.where(is_label, 0, errors)
    if discrete_y and len(points) == 2:
        distances = find_nearest_in_groups(points[0], points[1], k)
    else:
        distances = find_nearest_distances(points, k)
    radii = distances[xp.arange(len(orders)), orders - 1]
    tolerances = _compute_tolerances(errors.max(0), radii, epsilon)
    subspaces = x_rows + given_rows, y_rows + given_rows, given_rows
    terms = digamma(orders) - _compute_log_mass(points, subspaces, distances, orders, radii, tolerances)
    mi = xp.where(is_used, terms, 0).sum() / is_used.sum()
    is_constant = ~deviations[: len(x)].any() | ~deviations[len(x) : len(x) + len(y)].any()
    return xp.where(is_defined, xp.where(is_constant, 0, mi), xp.nan)


def _scale_coordinates(values: AnyArray, scales: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Divide each row by its scale; also return each value's rounding error bound, and the largest epsilon.

    Rows are not centred, which would merge the small values of a heavy-tailed variable. Rounding errors
    follow from the values, not their dtype, so that float32 data has the same ties in eager and traced calls.
    """
    xp = get_array_namespace(values)
    float32_epsilon, working_epsilon = float(np.finfo(np.float32).eps), float(np.finfo(values.dtype).eps)
    is_missing, scales = xp.isnan(values), xp.where(scales > 0, scales, 1)[:, None]
    is_integer = ((values == xp.round(values)) | is_missing).all(1, keepdims=True)
    is_float32 = ((values == values.astype(np.float32)) | is_missing).all(1, keepdims=True)
    input_epsilon = xp.where(is_integer, 0, xp.where(is_float32, float32_epsilon, working_epsilon))
    points = (values - xp.clip(0, *compute_range(values))) / scales
    errors = 2 * input_epsilon * abs(values) / scales + 3 * working_epsilon * abs(points)
    return points, errors, xp.maximum(input_epsilon.max(), working_epsilon)


def _compute_tolerances(errors: AnyArray, radii: AnyArray, epsilon: AnyArray) -> AnyArray:
    """Return the difference within which a distance is tied with the radius, as for steps of rounded data."""
    return errors + get_array_namespace(radii).maximum(256 * epsilon, 1e-9) * radii


def _compute_log_mass(
    points: AnyArray,
    subspaces: tuple[list[int], ...],
    distances: AnyArray,
    orders: AnyArray,
    radii: AnyArray,
    tolerances: AnyArray,
) -> AnyArray:
    """Return ``psi(n_xz) + psi(n_yz) - psi(n_z)`` for the box that extends to each sample's neighbour."""
    xp = get_array_namespace(points)
    open_boxes, closed_boxes = make_boxes(points, radii, tolerances)
    open_counts = [xp.broadcast_to(open_boxes.count_points(rows), radii.shape) for rows in subspaces]
    log_mass = _combine_counts(open_counts)
    is_atom = radii <= tolerances
    boundary_hits = (closed_boxes.stops - open_boxes.stops + open_boxes.starts - closed_boxes.starts).sum(0)
    is_tied = is_atom | (boundary_hits > 1)
    if xp is np and not is_tied.any():
        return log_mass

    tied = np.flatnonzero(is_tied) if xp is np else slice(None)
    closed_boxes = closed_boxes.select(tied)
    interior_count = (distances[tied] < (radii - tolerances)[tied][:, None]).sum(1)
    boundary_rank = orders[tied] - interior_count
    boundary_count = closed_boxes.count_points(list(range(len(points)))) - 1 - interior_count
    tied_log_mass = _average_over_tie_orders(
        [counts[tied] for counts in open_counts],
        [closed_boxes.count_points(rows) for rows in subspaces],
        boundary_rank,
        xp.maximum(boundary_count, boundary_rank),
        is_atom[tied],
    )
    if xp is not np:
        return xp.where(is_tied, tied_log_mass, log_mass)
    log_mass[tied] = tied_log_mass
    return log_mass


def _combine_counts(counts: list[AnyArray]) -> AnyArray:
    digamma = get_special_functions(*counts).digamma
    return digamma(counts[0]) + digamma(counts[1]) - digamma(counts[2])


def _average_over_tie_orders(
    open_counts: list[AnyArray],
    closed_counts: list[AnyArray],
    boundary_rank: AnyArray,
    boundary_count: AnyArray,
    is_atom: AnyArray,
) -> AnyArray:
    """Return the expected log mass when the samples on a box's boundary are included in random order.

    The neighbour is number ``boundary_rank`` of ``boundary_count``, so the fraction of the boundary that
    precedes it is Beta(alpha, beta). This keeps the estimate near 0 for independent rounded variables.
    """
    xp, digamma = get_array_namespace(is_atom), get_special_functions(is_atom).digamma
    alpha, beta = 1.0 * boundary_rank, boundary_count + 1.0 - boundary_rank
    log_open = _combine_counts(open_counts)
    count_pairs = list(zip(open_counts, closed_counts, strict=True))

    # A box of radius 0 is all boundary, and the expectation is exact.
    atom_log_mass = _combine_counts(closed_counts) + digamma(alpha) - digamma(alpha + beta)

    # If only one subspace has boundary samples, its count is beta-binomial and the others are fixed.
    x_extra, y_extra, given_extra = (closed - interior for interior, closed in count_pairs)
    is_one_sided = ((x_extra > 0) != (y_extra > 0)) & (given_extra == 0)
    interior = xp.where(x_extra > 0, *open_counts[:2])
    other_count = xp.maximum(x_extra + y_extra - boundary_count, 0)
    one_sided_log_mass = (
        log_open
        - digamma(interior)
        + _compute_expected_digamma(interior + alpha - 1, other_count, alpha, beta)
    )

    # Otherwise the mass is linear in the fraction, which is evaluated one standard deviation from its mean.
    # The neighbour that defines the boundary is not counted.
    log_closed = _combine_counts([xp.maximum(closed - 1, interior) for interior, closed in count_pairs])
    growth, mean = xp.expm1(log_closed - log_open), alpha / (alpha + beta)
    deviation = xp.sqrt(mean * (1 - mean) / (alpha + beta + 1))
    log_growth = (xp.log1p(growth * (mean - deviation)) + xp.log1p(growth * (mean + deviation))) / 2
    return xp.where(is_atom, atom_log_mass, xp.where(is_one_sided, one_sided_log_mass, log_open + log_growth))


def _compute_expected_digamma(
    offset: AnyArray, trials: AnyArray, alpha: AnyArray, beta: AnyArray
) -> AnyArray:
    """Return ``E psi(offset + H)`` for beta-binomial ``H``, by two-point Gaussian quadrature."""
    xp, digamma = get_array_namespace(offset), get_special_functions(offset).digamma
    total = alpha + beta
    mean = trials * alpha / total
    variance = mean * beta * (total + trials) / (total * (total + 1))
    # Half the ratio of the third to the second central moment.
    shift = (total + 2 * trials) * (beta - alpha) / (2 * total * (total + 2))
    spread = xp.sqrt(variance + shift**2)
    lower, upper = (digamma(offset + xp.maximum(mean + shift + step, 0)) for step in (-spread, spread))
    upper_weight = (1 - shift / xp.where(trials > 0, spread, 1)) / 2
    return xp.where(trials > 0, lower + upper_weight * (upper - lower), digamma(offset))


def _estimate_entropy(x: AnyArray, k: int) -> AnyArray:
    xp, digamma = get_array_namespace(x), get_special_functions(x).digamma
    values = xp.sort(x[0])
    n = (~xp.isnan(values)).sum()
    # Values that differ only by float64 rounding, such as 0.3 and 0.1 + 0.2, are merged.
    low, high = compute_range(values)
    is_distinct = xp.diff(values, prepend=-xp.inf) > xp.minimum(1e-12 * abs(values), 1e-9 * (high - low))
    values = xp.where(xp.isnan(values), xp.nan, accumulate_maximum(xp.where(is_distinct, values, -xp.inf)))
    multiplicities = xp.searchsorted(values, values, side="right") - xp.searchsorted(values, values)

    points, errors, epsilon = _scale_coordinates(values[None], xp.ones(1))
    distinct = xp.where(is_distinct, points[0], xp.nan)
    radii = find_nearest_in_groups(distinct, 0 * distinct, k)[:, -1]
    # Distinct values are never tied with each other, even at the resolution of the dtype.
    tolerances = xp.minimum(_compute_tolerances(errors[0], radii, epsilon), radii / (2 * k))
    open_count, closed_count = (boxes.count_points([0]) for boxes in make_boxes(points, radii, tolerances))
    terms = xp.log(2 * radii) - digamma(xp.maximum((open_count + closed_count - 1) / 2, 1))
    entropy = digamma(n) + xp.where(is_distinct, multiplicities * terms, 0).sum() / n
    entropy = xp.where(is_distinct.sum() > k, entropy, xp.where(is_distinct.sum() == 1, -xp.inf, xp.nan))
    return xp.where((n > k) & ~xp.isinf(x).any(), entropy, xp.nan)
