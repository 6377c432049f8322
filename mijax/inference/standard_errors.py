"""Sampling distributions of entropy, mutual information and diversity indices, from unchecked float counts.

An estimate is close to the mean of one *pointwise* value per sample. The variance of that value over ``n`` is
the first-order variance of Proposition 1 and Theorem 1 of Zhang (2019). It vanishes at independence, where
the chi-square limit leaves ``dof / (2 n**2)``, so the default standard error adds the next order.
"""

from collections.abc import Callable
from typing import NamedTuple

from mijax.core.arrays import AnyArray, get_array_namespace, materialize, safe_divide, safe_log, take
from mijax.core.batching import Tables, arrange_table_axes, attach_margins, attach_unrolled_margins
from mijax.estimators.definitions import ESTIMATORS, Estimator
from mijax.estimators.shannon import compute_entropy, compute_mi


def compute_mi_standard_error(counts: AnyArray) -> AnyArray:
    """Return the standard error in nats that ``mi_interval`` reports, for ``(..., rows, columns)``."""
    return compute_table_standard_error(attach_margins(counts))


def compute_conditional_mi_standard_error(counts: AnyArray) -> AnyArray:
    """Return the standard error of conditional mutual information, from ``(rows, columns, strata, ...)``."""
    return compute_table_standard_error(
        attach_unrolled_margins(counts), lambda values: values.sum(0, keepdims=True)
    )[0]


def compute_table_standard_error(
    tables: Tables,
    sum_strata: Callable[[AnyArray], AnyArray] = lambda values: values,
    logarithms: AnyArray | None = None,
) -> AnyArray:
    """Return the standard error of MI, or of conditional MI if ``sum_strata`` sums over an axis of strata.

    For whole counts, ``logarithms`` may hold ``safe_log(0 ... n)``, which spares computing them.
    """
    xp, counts, axes = get_array_namespace(tables.counts), tables.counts, tables.axes

    def sum_cells(cells: AnyArray) -> AnyArray:
        return tables.sum_cells(cells).squeeze(axes)

    rows, columns = (
        level_count.squeeze(axes).astype(counts.dtype) for level_count in tables.count_occupied()
    )
    dof, n = xp.maximum(rows - 1, 0) * (columns - 1), sum_strata(tables.n.squeeze(axes))
    deviation = (
        _compute_pointwise_mi(tables) if logarithms is None else _look_up_pointwise_mi(tables, logarithms)
    )
    deviation -= xp.expand_dims(safe_divide(sum_strata(sum_cells(counts * deviation)), n), axes)
    sum_of_squares = _sum_corrected_squares(counts, deviation, sum_cells, safe_divide(dof, rows * columns))
    return _convert_to_standard_error(sum_strata(sum_of_squares), sum_strata(dof), n)


def _compute_entropy_standard_error(counts: AnyArray) -> AnyArray:
    """Return the standard error in nats that ``entropy_interval`` reports, for ``(..., categories)``."""
    counts, axis = arrange_table_axes(counts, 1)
    dof = (counts > 0).sum(axis, dtype=counts.dtype) - 1
    deviation = _subtract_mean(counts, safe_log(counts), (axis,))
    sum_of_squares = _sum_corrected_squares(
        counts, deviation, lambda cells: cells.sum(axis), safe_divide(dof, dof + 1)
    )
    return _convert_to_standard_error(sum_of_squares, dof, counts.sum(axis))


def compute_normal_standard_error(counts: AnyArray, table_ndim: int) -> AnyArray:
    """Return the first-order error of entropy (``table_ndim`` 1) or of MI (Brillinger 2004, 3.11)."""
    sum_of_squares, n = _sum_pointwise_squares(counts, table_ndim, get_array_namespace(counts).zeros_like)
    return get_array_namespace(counts).sqrt(sum_of_squares) / n


def compute_jackknife_standard_error(counts: AnyArray, table_ndim: int, estimator: Estimator) -> AnyArray:
    """Return the jackknife standard error in closed form: all samples in a cell have the same effect."""
    xp = get_array_namespace(counts)

    def compute_effect(k: AnyArray) -> AnyArray:
        """Return ``phi(k) - phi(k - 1) - log k``."""
        previous = xp.maximum(k - 1, 0)
        return (
            previous * xp.log1p(safe_divide(1, previous))
            + estimator.correction(k)
            - estimator.correction(previous)
        )

    sum_of_squares, n = _sum_pointwise_squares(counts, table_ndim, compute_effect)
    return xp.where(
        n > max(estimator.min_samples, 1), xp.sqrt(safe_divide(sum_of_squares, n * (n - 1))), xp.nan
    )


def _sum_pointwise_squares(
    counts: AnyArray, table_ndim: int, effect: Callable[[AnyArray], AnyArray]
) -> tuple[AnyArray, AnyArray]:
    """Return the sum of squared pointwise deviations, with ``effect`` added to each log, and ``n``."""
    axes: tuple[int, ...]
    if table_ndim == 1:
        counts, axis = arrange_table_axes(counts, 1)
        axes, values = (axis,), safe_log(counts) + effect(counts)
    else:
        tables = attach_margins(counts)
        counts, axes = tables.counts, tables.axes
        values = _compute_pointwise_mi(tables) + effect(counts) - effect(tables.rows) - effect(tables.columns)
    return (counts * _subtract_mean(counts, values, axes) ** 2).sum(axes), counts.sum(axes)


def _compute_pointwise_mi(tables: Tables) -> AnyArray:
    """Return ``log(count / expected)`` for each cell; 0 where it is empty."""
    xp = get_array_namespace(tables.counts)
    ratio = tables.counts * safe_divide(tables.n, tables.rows)
    ratio /= xp.where(tables.columns > 0, tables.columns, 1)
    ratio += tables.counts == 0
    return xp.log(ratio)


def _look_up_pointwise_mi(tables: Tables, logarithms: AnyArray) -> AnyArray:
    cells, rows, columns, n = materialize([take(logarithms, part.astype("int32")) for part in tables[:4]])
    return materialize(get_array_namespace(cells).where(tables.counts > 0, (cells - rows) - (columns - n), 0))


def _subtract_mean(counts: AnyArray, values: AnyArray, axes: tuple[int, ...]) -> AnyArray:
    """Return each cell's value minus the mean over samples."""
    return values - safe_divide((counts * values).sum(axes, keepdims=True), counts.sum(axes, keepdims=True))


def _sum_corrected_squares(
    counts: AnyArray, deviation: AnyArray, sum_cells: Callable[[AnyArray], AnyArray], free_share: AnyArray
) -> AnyArray:
    """Return the sum of squared deviations, minus its second-order bias in the free cells."""
    # The first two terms are the expansion in large counts; the last restores the variance of small cells.
    bias = deviation + 0.5
    bias -= 1 / get_array_namespace(counts).maximum(counts, 1)
    bias *= counts > 0
    squares = deviation * deviation
    squares *= counts
    return sum_cells(squares) - free_share * sum_cells(bias)


def _convert_to_standard_error(sum_of_squares: AnyArray, dof: AnyArray, n: AnyArray) -> AnyArray:
    xp = get_array_namespace(sum_of_squares)
    return xp.sqrt(xp.maximum(sum_of_squares, xp.maximum(dof, 1) / 2)) / xp.where(n > 0, n, xp.nan)


def compute_renyi_standard_error(counts: AnyArray, order: float) -> AnyArray:
    """Return the standard error in nats of the Rényi entropy of ``(..., categories)``."""
    xp = get_array_namespace(counts)
    log_ratio = safe_log(safe_divide(counts, counts.max(-1, keepdims=True)))
    if order == 1:
        return _apply_delta_method(counts, log_ratio, xp.ones_like(counts))
    power = xp.exp((order - 1) * log_ratio)
    relative = safe_divide(power * counts.sum(-1, keepdims=True), (counts * power).sum(-1, keepdims=True))
    return _apply_delta_method(counts, order * relative / (1 - order), order * relative)


def compute_moment_standard_error(counts: AnyArray, order: float) -> AnyArray:
    """Return the standard error of the entropic moment of ``(..., categories)``."""
    p = safe_divide(counts, counts.sum(-1, keepdims=True))
    complement = get_array_namespace(counts).where(p < 1, 1 - p, 1)
    slope = complement ** (order - 1) * (1 - (order + 1) * p)
    return _apply_delta_method(counts, slope, order * p * complement ** (order - 2) * ((order + 1) * p - 2))


def _apply_delta_method(counts: AnyArray, slope: AnyArray, curvature: AnyArray) -> AnyArray:
    """Return the larger of the first- and second-order errors of ``sum f(p)``, from ``f'`` and ``p f''``."""
    xp, is_observed = get_array_namespace(counts), counts > 0
    first_order = (counts * _subtract_mean(counts, slope, (-1,)) ** 2).sum(-1)
    free_share = 1 - 1 / xp.maximum(is_observed.sum(-1, dtype=counts.dtype), 1)
    second_order = xp.where(is_observed, curvature**2, 0).sum(-1) * free_share / 2
    return xp.sqrt(xp.maximum(first_order, second_order)) / counts.sum(-1)


class ScoreModel(NamedTuple):
    """A normal distribution for the estimate, in nats, whose variance depends on the true value.

    Near independence the variance of an MI estimate is proportional to the true value, and near a bound it
    shrinks. As in Wilson's interval for a proportion, each hypothesised value is tested with the variance
    that it implies.

    ``min_estimate`` and ``max_estimate`` are Zhang's estimate, shifted down and up by the bias that
    unobserved cells could cause. ``error_below`` and ``error_above`` include the variance of such cells,
    with weights set by ``benchmarks/intervals.py``. ``slope`` is the variance's derivative in the true value.
    """

    min_estimate: AnyArray
    max_estimate: AnyArray
    standard_error: AnyArray
    error_below: AnyArray
    error_above: AnyArray
    slope: AnyArray

    def compute_limits(self, z: float) -> tuple[AnyArray, AnyArray]:
        """Return the values whose :meth:`compute_score` is ``z`` and ``-z``."""
        return (
            self.min_estimate - _solve_limit_distance(z, self.error_below, -self.slope),
            self.max_estimate + _solve_limit_distance(z, self.error_above, self.slope),
        )

    def compute_score(self, value: AnyArray) -> AnyArray:
        """Return the number of standard deviations by which the estimate exceeds a hypothesised value."""
        xp = get_array_namespace(self.slope)
        excess = xp.clip(value, self.min_estimate, self.max_estimate) - value
        error, growth = xp.where(excess > 0, self.error_below, self.error_above), -excess * self.slope
        implied_error = xp.sqrt(xp.maximum(error**2 + growth, 0))
        # Where the variance falls, the mean of the two deviations is the square-root transformation.
        return excess / xp.where(growth > 0, implied_error, (implied_error + error) / 2)


def _solve_limit_distance(z: float, error: AnyArray, growth: AnyArray) -> AnyArray:
    xp, normal, drift = get_array_namespace(growth), z * error, z**2 * growth / 2
    return xp.where(growth > 0, drift + xp.hypot(normal, drift), xp.maximum(normal + drift / 2, normal / 2))


def fit_mi_score_model(counts: AnyArray) -> ScoreModel:
    """Return the model for unchecked floating-point tables."""
    xp, tables = get_array_namespace(counts), attach_margins(counts)
    cells, axes, expected = tables.counts, tables.axes, tables.compute_expected()
    estimate, error, n = (
        compute_mi(counts, ESTIMATORS["zhang"]),
        compute_mi_standard_error(counts),
        cells.sum(axes),
    )
    (singletons, bias), (row_singletons, row_bias), (column_singletons, column_bias) = (
        _estimate_unobserved_bias(part, axes) for part in (cells, tables.rows, tables.columns)
    )
    # An empty cell's unobserved variance grows with its expected count under independence.
    unobserved_variance = 1 + singletons / 2 + 2 * xp.log(xp.where(cells > 0, 1, 1 + expected)).sum(axes)
    # A pseudocount of up to 0.5 includes the empty cells in the slope of the variance.
    growth = _compute_variance_growth(attach_margins(cells + xp.minimum(expected, 0.5), axes))
    return ScoreModel(
        min_estimate=estimate - bias / n,
        max_estimate=xp.maximum(estimate + (row_bias + column_bias) / n, 0),
        standard_error=error,
        error_below=xp.sqrt(error**2 + unobserved_variance / n**2),
        error_above=xp.sqrt(error**2 + (row_singletons + column_singletons) / n**2),
        slope=_compute_slope(growth, xp.minimum(*tables.count_occupied()).squeeze(axes) > 1, n),
    )


def _compute_variance_growth(tables: Tables) -> AnyArray:
    """Return the derivative of the pointwise variance in mutual information, along its gradient."""
    deviation = _subtract_mean(tables.counts, _compute_pointwise_mi(tables), tables.axes)
    weighted = attach_margins(tables.counts * deviation, tables.axes)
    margins = tables.sum_cells(safe_divide(weighted.rows**2, tables.rows))
    margins += tables.sum_cells(safe_divide(weighted.columns**2, tables.columns))
    squares = weighted.counts * deviation
    skew = tables.sum_cells(squares * deviation) - 2 * margins
    return 2 + safe_divide(skew, tables.sum_cells(squares)).squeeze(tables.axes)


def fit_entropy_score_model(counts: AnyArray) -> ScoreModel:
    """Return the model for unchecked floating-point vectors."""
    estimate, error = compute_entropy(counts, ESTIMATORS["zhang"]), _compute_entropy_standard_error(counts)
    counts, axis = arrange_table_axes(counts, 1)
    n, (singletons, bias) = counts.sum(axis), _estimate_unobserved_bias(counts, (axis,))
    deviation = _subtract_mean(counts, -safe_log(counts), (axis,))
    squares = counts * deviation**2
    growth = safe_divide((squares * deviation).sum(axis), squares.sum(axis)) - 2
    # No sample excludes another rare category, which would add about log(n) / n.
    unobserved_variance = 4 * singletons + safe_log(n) ** 2
    return ScoreModel(
        min_estimate=estimate,
        max_estimate=estimate + bias / n,
        standard_error=error,
        error_below=error,
        error_above=get_array_namespace(n).sqrt(error**2 + unobserved_variance / n**2),
        slope=_compute_slope(growth, (counts > 0).sum(axis) > 1, n),
    )


def _compute_slope(growth: AnyArray, is_variable: AnyArray, n: AnyArray) -> AnyArray:
    """Return ``growth / n``; for a constant variable, the slope of a second category observed once."""
    return get_array_namespace(n).where(is_variable, growth, 1 + safe_log(n)) / n


def _estimate_unobserved_bias(counts: AnyArray, axes: tuple[int, ...]) -> tuple[AnyArray, AnyArray]:
    """Return the number of counts of 1, and ``n`` times the geometric remainder of Zhang's series."""
    singletons, doubletons = ((counts == k).sum(axes, dtype=counts.dtype) for k in (1, 2))
    return singletons, singletons * get_array_namespace(counts).log1p(singletons / (2 * doubletons + 2))
