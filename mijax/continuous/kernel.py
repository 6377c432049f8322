"""Mutual information of a kernel density estimate on a grid.

Samples are linearly binned onto their two nearest nodes, and the counts are smoothed one axis at a time. A
pair therefore costs ``O(samples + grid**3)``; evaluating every kernel would cost ``O(samples * grid**2)``.
"""

import math
import numbers
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from mijax.continuous.samples import (
    compute_normal_scores,
    compute_range,
    convert_to_jax,
    fill_missing,
    map_pairs,
    mask_incomplete,
    multiply_matrices,
    prepare_pair,
    standardize,
)
from mijax.core.arrays import AnyArray, get_array_namespace, get_nats_per_unit, is_traced, safe_log
from mijax.core.errors import InputError, check_integer

__all__ = ["kde_mi"]

type WeightFunction = Callable[[AnyArray, AnyArray], AnyArray]

_MAX_GRID = 512
_MARGIN_BANDWIDTHS = 3


class _GridAxis(NamedTuple):
    """One variable on its grid: each sample's (node, weight) pairs, the nodes, and the smoothing matrix."""

    assignments: list[tuple[AnyArray, AnyArray]]
    nodes: AnyArray
    smoother: AnyArray | None


def kde_mi(
    x: ArrayLike,
    y: ArrayLike,
    *,
    discrete_y: bool = False,
    bandwidth: float | None = None,
    grid: int = 64,
    ranks: bool = True,
    weight: WeightFunction | None = None,
    base: float | None = None,
) -> Float[Array, "*batch"]:
    """Estimate mutual information from a product of Gaussian kernels, summed over a grid.

    Smoothing cannot add information, so the value lies between 0 and the entropy of either variable's
    distinct values. It is biased upwards near independence and downwards under strong dependence.

    Parameters
    ----------
    x, y
        Samples along the first axis, batched and with missing values as in :func:`gaussian_mi`.
    discrete_y
        Whether ``y`` contains labels, so that only ``x`` is smoothed. Traced labels with more than ``grid``
        classes give NaN.
    bandwidth
        The kernel's standard deviation, in units of the scores below; by default ``n ** -0.25``.
    grid
        Nodes along each axis, from 8 to 512.
    ranks
        Whether to smooth the normal scores of the ranks, which are invariant to monotone transforms.
        ``False`` smooths the standardized values, and has a gradient.
    weight
        The function ``k(u, v)`` of equation 3.22, which multiplies each node's term. It receives the scores
        of the nodes.
    base
        Base of the logarithm; nats by default.

    Returns
    -------
    Array
        One value per pair: 0 against a constant, and NaN with fewer than three complete samples.

    References
    ----------
    Brillinger, D. R. (2004). Some data analyses using mutual information, equations 3.3, 3.21 and 3.22.

    Examples
    --------
    >>> x = np.arange(400.0)
    >>> round(float(kde_mi(x, x % 200 < 100, discrete_y=True)), 2)
    0.31
    """
    unit = get_nats_per_unit(base)
    check_integer("grid", grid, 8, _MAX_GRID)
    if not (bandwidth is None or is_traced(bandwidth) or _is_positive(bandwidth)):
        raise InputError(f"bandwidth must be a positive number or None, not {bandwidth!r}.")
    arrays = prepare_pair(x, y, min_samples=3, discrete_y=discrete_y)
    if is_traced(bandwidth):
        arrays = [jnp.asarray(array) for array in arrays]
    mi = map_pairs(
        _estimate_mi,
        *arrays,
        discrete_y=discrete_y,
        bandwidth=bandwidth,
        grid=grid,
        ranks=ranks,
        weight=weight,
    )
    return convert_to_jax(mi / unit)


def _is_positive(value: object) -> bool:
    return isinstance(value, numbers.Real) and 0 < float(value) < math.inf


def _estimate_mi(
    x: AnyArray,
    y: AnyArray,
    discrete_y: bool,
    bandwidth: float | None,
    grid: int,
    ranks: bool,
    weight: WeightFunction | None,
) -> AnyArray:
    xp = get_array_namespace(x, y)
    x, y, n = mask_incomplete(x, y)
    rows = _make_smoothed_axis(x, bandwidth, grid, ranks)
    columns = _make_label_axis(y, grid) if discrete_y else _make_smoothed_axis(y, bandwidth, grid, ranks)
    density = multiply_matrices(rows.smoother, _accumulate_weights(rows, columns, n.shape))
    if columns.smoother is not None:
        density = multiply_matrices(density, columns.smoother.mT)
    density = density / xp.maximum(n, 1)[..., None, None]

    log_margins = safe_log(density.sum(-1, keepdims=True)) + safe_log(density.sum(-2, keepdims=True))
    terms = density * (safe_log(density) - log_margins)
    if weight is None:
        mi = xp.maximum(terms.sum((-2, -1)), 0)
    else:
        mi = (terms * weight(rows.nodes[..., :, None], columns.nodes[..., None, :])).sum((-2, -1))
    is_constant = (xp.equal(*compute_range(x)) | xp.equal(*compute_range(y)))[..., 0]
    return xp.where(n >= 3, xp.where(is_constant, 0, mi), xp.nan)


def _make_smoothed_axis(x: AnyArray, bandwidth: AnyArray, grid: int, ranks: bool) -> _GridAxis:
    xp = get_array_namespace(x)
    is_present = ~xp.isnan(x)
    scores = fill_missing(compute_normal_scores(x)) if ranks else standardize(x).scores
    if bandwidth is None:
        bandwidth = xp.maximum(is_present.sum(-1, keepdims=True), 1) ** -0.25
    low = scores.min(-1, keepdims=True) - _MARGIN_BANDWIDTHS * bandwidth
    spacing = (scores.max(-1, keepdims=True) + _MARGIN_BANDWIDTHS * bandwidth - low) / (grid - 1)
    position = (scores - low) / spacing
    node = xp.clip(position.astype(int), 0, grid - 2)
    upper_weight = (position - node) * is_present

    # Linear binning has already added a variance of 1/6 squared spacings.
    variance = xp.maximum((bandwidth / spacing) ** 2 - 1 / 6, 1e-3)
    offsets = np.arange(grid)
    steps = np.array(offsets, ndmin=x.ndim)
    exponent = steps**2 / (2 * variance)
    # The far tail is truncated, because arithmetic on subnormal numbers is slow.
    smoother = xp.where(exponent > 18, 0, xp.exp(-exponent))[..., abs(offsets[:, None] - offsets)]
    smoother = smoother / smoother.sum(-2, keepdims=True)
    assignments = [(node, is_present - upper_weight), (node + 1, upper_weight)]
    return _GridAxis(assignments, low + spacing * steps, smoother)


def _make_label_axis(y: AnyArray, grid: int) -> _GridAxis:
    is_present = ~get_array_namespace(y).isnan(y)
    if isinstance(y, np.ndarray):
        codes = fill_missing(y).astype(int)
        return _GridAxis([(codes, is_present)], np.array(range(codes.max() + 1), ndmin=y.ndim), None)
    labels = jnp.unique(y, size=grid, fill_value=jnp.nan)
    codes = jnp.minimum(jnp.searchsorted(labels, y, method="compare_all"), grid - 1)
    weights = jnp.where(is_present & (labels[codes] != y), jnp.nan, is_present)
    return _GridAxis([(codes, weights)], jnp.array(np.arange(grid), ndmin=y.ndim), None)


def _accumulate_weights(rows: _GridAxis, columns: _GridAxis, batch_shape: tuple[int, ...]) -> AnyArray:
    xp = get_array_namespace(rows.nodes)
    height, width = rows.nodes.shape[-1], columns.nodes.shape[-1]
    cell_count = math.prod(batch_shape) * height * width
    first_cell = xp.arange(0, cell_count, height * width).reshape(*batch_shape, 1)
    totals = xp.zeros(cell_count)
    for row, row_weight in rows.assignments:
        row_start = first_cell + row * width
        for column, column_weight in columns.assignments:
            cells, weights = (row_start + column).ravel(), (row_weight * column_weight).ravel()
            totals = (
                totals + np.bincount(cells, weights, cell_count)
                if xp is np
                else totals.at[cells].add(weights)
            )
    return totals.reshape(*batch_shape, height, width)
