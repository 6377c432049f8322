"""The shifted gamma approximation to the null distribution, and the range in which it is accurate.

Every formula takes NumPy or JAX arrays. The thresholds were set with ``benchmarks/calibration.py``.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from mijax.core.arrays import AnyArray, get_array_namespace, pad_to, round_up, safe_divide, safe_log
from mijax.estimators.statistics import InformationStatistic, TableStatistic
from mijax.nulls.distribution import ShiftedGamma
from mijax.nulls.margins import find_distinct_vectors

#: p = 0.01: the limit of the gamma approximation for a statistic whose far tail is discrete.
BULK_NEG_LOG_PVALUE = 4.6
# From this expected count on, a series gives a cell's mean term to 2e-5 in a table of many cells.
_MIN_SERIES_EXPECTED_COUNT = 25
# Below it, the counts 0 to 63 hold all but 1e-10 of a cell's probability.
_SUMMED_COUNTS = np.arange(64.0)
_CELL_GROUP_COUNT = 8
_COUNTS_PER_STEP = 4
_LOG_MEAN_GRID = np.arange(-24, 6.001, 0.002)


class MarginStack(NamedTuple):
    """Floating-point margins ``(levels, tables)``, which may contain zeros, and quantities derived from them.

    With the tables on the last axis, every reduction over cells is vectorised.
    """

    rows: AnyArray
    columns: AnyArray
    total: AnyArray
    row_shares: AnyArray
    column_shares: AnyArray
    expected: AnyArray
    dof: AnyArray
    min_expected_count: AnyArray

    @classmethod
    def from_totals(cls, rows: AnyArray, columns: AnyArray) -> "MarginStack":
        """Build the stack from canonical margins ``(tables, levels)``."""
        xp = get_array_namespace(rows, columns)
        rows, columns = (margin.T.astype(float).copy() for margin in (rows, columns))
        total = rows.sum(0)
        row_shares, column_shares = rows / total[None], columns / total[None]
        dof = (((rows > 0).sum(0) - 1) * ((columns > 0).sum(0) - 1)).astype(float)
        min_row, min_column = (xp.where(margin > 0, margin, np.inf).min(0) for margin in (rows, columns))
        expected = row_shares[:, None] * columns[None]
        return cls(
            rows, columns, total, row_shares, column_shares, expected, dof, min_row / total * min_column
        )

    def take(self, mask: np.ndarray) -> "MarginStack":
        """Return the tables selected by a NumPy ``mask``."""
        return self if mask.all() else MarginStack(*(field.compress(mask, -1) for field in self))


class GammaRange(NamedTuple):
    """Where the gamma approximation applies to each table.

    ``is_continuous`` says whether the whole distribution is effectively continuous. The gamma is accurate up
    to ``-log p = max_neg_log_pvalue``, which may be 0, once ``continuity_shift`` is added to its mean.
    """

    is_continuous: AnyArray
    max_neg_log_pvalue: AnyArray
    continuity_shift: AnyArray

    def take(self, index: np.ndarray) -> "GammaRange":
        """Return the ranges at ``index``."""
        return GammaRange(*(field[index] for field in self))


class SparsityDiagnostics(NamedTuple):
    """Measures of the discreteness of a statistic. Each is additive over strata.

    ``filled_cell_count`` is roughly the number of free cells that reach a count of 3; smaller counts keep a
    statistic on a lattice. The continuous approximations treat cells as Poisson counts, so part of their
    ``variance`` is ``spurious_variance``: a row or column of total 1, for example, contributes none.
    """

    filled_cell_count: AnyArray
    variance: AnyArray
    spurious_variance: AnyArray


def find_gamma_range(
    margins: MarginStack, has_repeated_totals: AnyArray, statistic: TableStatistic
) -> GammaRange:
    """Return the range of the gamma approximation, given :func:`detect_repeated_totals` of the columns."""
    xp, dof = get_array_namespace(margins.rows), margins.dof
    filled_cell_count, variance, spurious_variance = compute_sparsity_diagnostics(margins)
    spurious_share = safe_divide(spurious_variance, variance)
    effective_cell_count = filled_cell_count / xp.where(has_repeated_totals & (dof < 300), 3.5, 1)
    if isinstance(statistic, InformationStatistic):
        is_continuous = effective_cell_count >= 5
        has_continuous_bulk = (dof >= 12) & (filled_cell_count >= 2) & (spurious_share < 0.1)
        has_lattice_bulk = (dof >= 64) & (filled_cell_count >= 0.6) & (filled_cell_count < 4)
        # The Poisson model overestimates the variance if one level holds most of the samples.
        max_share = xp.maximum(margins.row_shares.max(0), margins.column_shares.max(0))
        has_lattice_bulk &= (spurious_share < 0.16) & (max_share < 0.34)
        has_continuous_bulk &= margins.total - margins.rows.max(0) >= (margins.columns > 0).sum(0)
        has_continuous_bulk &= margins.total - margins.columns.max(0) >= (margins.rows > 0).sum(0)
        has_bulk = (has_continuous_bulk | has_lattice_bulk) & ~has_repeated_totals
        shift = (has_bulk & ~has_continuous_bulk) * (compute_lattice_span(1.0, statistic) / 4)
    else:
        is_continuous = (effective_cell_count >= 8) & has_chi2_skewness(*_compute_pearson_cumulants(margins))
        has_bulk, shift = False, xp.zeros_like(dof)
    is_continuous &= spurious_share < 0.07
    # With few degrees of freedom, the lattice is negligible only for very large counts.
    is_continuous |= margins.min_expected_count >= 20 + 3e4 / xp.maximum(dof, 1) ** 5
    limit = xp.minimum(3.3 + 1.3 * xp.sqrt(margins.min_expected_count), 600)
    return GammaRange(is_continuous, xp.where(is_continuous, limit, BULK_NEG_LOG_PVALUE * has_bulk), shift)


def has_chi2_skewness(variance: AnyArray, third_cumulant: AnyArray) -> AnyArray:
    """Return whether the cumulants' ratio is near a chi-square's 4; a rare cell can make it far greater."""
    return abs(third_cumulant - 4.2 * variance) < 2.2 * variance


def compute_lattice_span(expected: float, statistic: TableStatistic) -> float:
    """Return the change in the statistic when two samples move from separate cells into one cell."""
    return float(np.diff(statistic.compute_cell_term(np.arange(3.0), expected), 2)[0])


def detect_repeated_totals(columns: AnyArray) -> AnyArray:
    """Return whether canonical margins have so few distinct totals that the statistic has large atoms."""
    previous = get_array_namespace(columns).hstack([0 * columns[:, :1], columns[:, :-1]])
    distinct_count = (columns != previous).sum(-1)
    return (distinct_count <= 3) & (2 * distinct_count <= (columns > 0).sum(-1))


def compute_sparsity_diagnostics(margins: MarginStack) -> SparsityDiagnostics:
    """Return the diagnostics of each table."""
    xp, squares = get_array_namespace(margins.rows), margins.expected**2
    free_share = (1 - margins.row_shares)[:, None] * (1 - margins.column_shares)[None]
    filled = xp.minimum(0.3 * xp.log(1 + squares * margins.expected / 3.5), 1.3)
    variance = xp.minimum(squares, 1) * free_share
    row_variance, column_variance = variance.sum(1), variance.sum(0)
    spurious = (row_variance / xp.maximum(margins.rows, 1) ** 2).sum(0)
    spurious += (column_variance / xp.maximum(margins.columns, 1) ** 2).sum(0)
    return SparsityDiagnostics((filled * free_share).sum((0, 1)), row_variance.sum(0), spurious)


def fit_conservative_gamma(
    margins: MarginStack, gamma_range: GammaRange, statistic: TableStatistic
) -> ShiftedGamma:
    """Return :func:`fit_gamma`, shifted and widened to cover the discreteness that small cells cause."""
    mean, variance, third_cumulant = fit_gamma(margins, statistic)
    inflation = 1 + 0.4 / (1 + (margins.min_expected_count / 15) ** 2) / margins.dof
    return ShiftedGamma(
        mean + gamma_range.continuity_shift, variance * inflation, third_cumulant * inflation**1.5
    )


def fit_gamma(margins: MarginStack, statistic: TableStatistic) -> ShiftedGamma:
    """Return the gamma distribution with the null mean and close approximations to the next two cumulants."""
    if isinstance(statistic, InformationStatistic):
        cumulants = _compute_information_cumulants(margins, statistic)
    else:
        cumulants = _compute_pearson_cumulants(margins)
    return ShiftedGamma(compute_null_mean(margins, statistic), *cumulants)


def _compute_pearson_cumulants(margins: MarginStack) -> tuple[AnyArray, AnyArray]:
    """Return the exact variance and the leading terms of the third cumulant (Kazi-Aoual et al. 1995)."""
    xp = get_array_namespace(margins.rows)
    n = xp.maximum(margins.total, 4)  # Smaller tables are enumerated.

    def compute_factors(shares: AnyArray) -> AnyArray:
        rank = (shares > 0).sum(0) - 1
        leverage = safe_divide(1, shares) - 1 - rank[None]
        second, third = (shares * leverage**2).sum(0), (shares * leverage**3).sum(0)
        spherical = rank * (n - 1 - rank) / (n - 1)
        kurtosis = second - 2 * spherical * (n - 1) / (n + 1)
        return xp.stack(
            [spherical, 1 - 2 * rank / (n - 1), kurtosis, second, second + rank * (rank - 1), third]
        )

    factors = compute_factors(margins.row_shares) * compute_factors(margins.column_shares)
    spherical, asymmetry, kurtosis, second, skewness, third = factors
    spherical = spherical * (n / (n - 2)) * (n / (n + 1))
    variance = 2 * spherical + kurtosis * n / (n - 1) * (n + 1) / (n - 2) / (n - 3)
    return variance, asymmetry * (
        8 * spherical + (4 * skewness + 6 * second + 12 * kurtosis) / n
    ) + third / n**2


def _compute_information_cumulants(
    margins: MarginStack, statistic: InformationStatistic
) -> tuple[AnyArray, AnyArray]:
    """Return the variance and the third cumulant by Laplace's method.

    The cells are independent Poisson counts conditioned on their sums. Conditioning removes the additive
    part of the cell terms' slopes, then a share of every cell's variance, its leverage.
    """
    xp, p, q, e = (
        get_array_namespace(margins.rows),
        margins.row_shares,
        margins.column_shares,
        margins.expected,
    )
    is_occupied = e > 0
    slope, rr, rrr, rrx, rxx, rrxx, rxxx = _look_up_poisson_moments(xp.where(is_occupied, e, 1), statistic)
    free_share = (1 - p)[:, None] * (1 - q)[None]

    def compute_means(cells: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
        row_means = (cells * q[None]).sum(1)
        return row_means, (cells * p[:, None]).sum(0), (row_means * p).sum(0)

    def compute_additive_part(cells: AnyArray) -> AnyArray:
        row_means, column_means, mean = compute_means(cells)
        return (row_means - mean[None])[:, None] + column_means[None]

    def sum_cells(cells: AnyArray) -> AnyArray:
        return xp.where(is_occupied, cells, 0).sum((0, 1))

    d = slope - compute_additive_part(slope)
    # The relative change of each cell's variance under a tilt by the statistic, to first and second order.
    first_order = rxx + d
    second_order = rrxx + d * (2 * rxxx + d) - compute_additive_part(rrx + d * (2 * rxx + d))
    row_means, column_means, mean = compute_means(first_order)
    overlap = ((p > 0) * (1 - 2 * p) * row_means**2).sum(0) + ((q > 0) * (1 - 2 * q) * column_means**2).sum(0)
    overlap += mean**2 + 2 * (first_order**2 * e).sum((0, 1)) / margins.total

    variance = sum_cells(rr + e * d * d - (1 - free_share) * second_order / 2) + overlap / 2
    return variance, sum_cells(free_share * (rrr + e * d * (3 * rrx + d * (3 * rxx + d))))


def _look_up_poisson_moments(expected: AnyArray, statistic: InformationStatistic) -> list[AnyArray]:
    """Return a cell term's slope on ``x = count - expected``, then joint cumulants of its residual ``r``.

    The cumulants are ``rr, rrr, rrx, rxx, rrxx, rxxx``; those with an ``x`` are divided by ``expected``.
    """
    xp = get_array_namespace(expected)
    position = (xp.log(expected) - _LOG_MEAN_GRID[0]) / (_LOG_MEAN_GRID[1] - _LOG_MEAN_GRID[0])
    index = xp.clip(position + 0.5, 0, len(_LOG_MEAN_GRID) - 1).astype(np.int32)
    if xp is not np:
        index = jax.lax.optimization_barrier(index)  # XLA would recompute the logarithm in each lookup.
    moments = [xp.asarray(column).take(index, mode="clip") for column in _tabulate_poisson_moments(statistic)]
    moments[3] = moments[3] / expected
    return moments


@functools.cache
def _tabulate_poisson_moments(statistic: InformationStatistic) -> list[np.ndarray]:
    log_means, counts = _LOG_MEAN_GRID[::50], np.arange(600.0)
    e = np.exp(log_means)[:, None]
    weights = special.softmax(counts * np.log(e) - special.gammaln(counts + 1), axis=-1)

    def average(values: np.ndarray) -> np.ndarray:
        return (weights * values).sum(-1, keepdims=True)

    x, term = counts - e, statistic.compute_cell_term(counts, e)
    slope = average(term * x) / e
    r = term - average(term) - slope * x
    rx = r * x
    columns = [slope, average(r * r), average(r * r * r), average(r * rx)]
    columns += [average(rx * x) / e, average(rx * rx) / e - average(r * r), average(rx * x * x) / e]
    tables = [np.interp(_LOG_MEAN_GRID, log_means, column[:, 0]) for column in columns]
    tables[0][-1] = 0  # The last entry serves every larger mean, and the slope tends to 0.
    return tables


def compute_null_mean(margins: MarginStack, statistic: TableStatistic) -> AnyArray:
    """Return the mean of the statistic, from each cell's hypergeometric distribution."""
    if not isinstance(statistic, InformationStatistic):
        return margins.dof * margins.total / (margins.total - 1)
    means, is_small = _expand_mean_terms(margins, statistic), margins.expected < _MIN_SERIES_EXPECTED_COUNT
    phi = statistic.estimator.phi(_SUMMED_COUNTS)
    if get_array_namespace(means) is np:
        means[is_small] = _sum_mean_terms_on_host(margins, is_small, phi)
    else:
        means = jnp.where(is_small, _sum_mean_terms_on_device(margins, is_small, jnp.asarray(phi)), means)
    return means.sum((0, 1)) + statistic.compute_margin_term(margins.rows, margins.columns)


def compute_table_mean(rows: np.ndarray, columns: np.ndarray, statistic: TableStatistic) -> float:
    """Return the null mean for one pair of margins."""
    return compute_null_mean(MarginStack.from_totals(rows[None], columns[None]), statistic)[0]


def _expand_mean_terms(margins: MarginStack, statistic: InformationStatistic) -> AnyArray:
    """Return each cell's mean term as a series in ``1 / expected``, from its first four cumulants."""
    xp = get_array_namespace(margins.rows)
    p, q, n = margins.row_shares[:, None], margins.column_shares[None], margins.total[None, None]
    e = xp.maximum(margins.expected, _MIN_SERIES_EXPECTED_COUNT)
    dispersion = (n / (n - 1) * (1 - p)) * (1 - q)
    skewness = (n / xp.maximum(n - 2, 1) * (1 - 2 * p)) * (1 - 2 * q)
    kurtosis = 1 - 6 * p * (1 - p) - 6 * q * (1 - q) * (1 - 5 * p * (1 - p))
    higher_orders = kurtosis / 6 + dispersion * (dispersion - skewness + 19 / 60 * dispersion / e)
    deviance = dispersion * (1 + (dispersion / 2 - skewness / 3 + higher_orders / e) / e)
    return deviance + statistic.approximate_mean_correction(e, dispersion)


def _sum_mean_terms_on_host(margins: MarginStack, is_small: np.ndarray, phi: np.ndarray) -> np.ndarray:
    """Return the mean term of each small cell, once for each distinct distribution.

    The sum includes every count: a stride would alias the singularity of ``k log k`` at 0.
    """
    i, j, table = np.nonzero(is_small)
    parameters = np.stack([margins.rows[i, table], margins.columns[j, table], margins.total[table]])
    representatives, groups = find_distinct_vectors(parameters.T)
    row, column, total = parameters[:, representatives]
    numerators, denominators = _compute_probability_ratio(_SUMMED_COUNTS[:, None] - 1, row, column, total)
    min_count = np.maximum(row + column - total, 0)
    ratios = np.divide(
        numerators, denominators, np.ones_like(numerators), where=_SUMMED_COUNTS[:, None] > min_count
    )
    weights = np.cumprod(ratios, 0) * (_SUMMED_COUNTS[:, None] >= min_count)
    return _center_mean_term(phi @ weights / weights.sum(0), row / total * column)[groups]


def _sum_mean_terms_on_device(margins: MarginStack, is_small: jax.Array, phi: jax.Array) -> jax.Array:
    """Return the same sums for every cell, valid where ``is_small``.

    Cells are grouped by the number of counts that they need, so that large cells cost almost nothing.
    """
    row_count, column_count, table_count = margins.expected.shape
    max_counts = jnp.where(is_small, margins.expected + 6.5 * jnp.sqrt(margins.expected) + 8, 0).max(-1)
    step_counts = jnp.ceil(jnp.minimum(max_counts, len(phi)) / _COUNTS_PER_STEP).astype(int).ravel()
    order = pad_to(jnp.argsort(-step_counts), round_up(len(step_counts), _CELL_GROUP_COUNT))

    def sum_group(cells: jax.Array) -> jax.Array:
        row, column = margins.rows[cells // column_count], margins.columns[cells % column_count]

        # Horner's rule from the highest count down, for the sums of the weights and of weights times phi.
        # They form one complex number, so that XLA computes both in one loop, with one division per step.
        def add_counts(step: jax.Array, sums: jax.Array) -> jax.Array:
            weight_sum, phi_sum, scale = sums.real, sums.imag, jnp.ones_like(row)
            for offset in range(1, _COUNTS_PER_STEP + 1):
                k = (step_count - step) * _COUNTS_PER_STEP - offset
                numerator, denominator = _compute_probability_ratio(k.astype(float), row, column, total)
                is_supported = denominator > 0
                scale = jnp.where(is_supported, scale * denominator, scale)
                weight_sum = jnp.where(is_supported, scale + numerator * weight_sum, weight_sum)
                phi_sum = jnp.where(is_supported, scale * phi[k] + numerator * phi_sum, phi_sum)
            reciprocal = 1 / scale
            return jax.lax.complex(weight_sum * reciprocal, phi_sum * reciprocal)

        total, step_count = margins.total[None], step_counts[cells[0]]
        sums = jax.lax.fori_loop(0, step_count, add_counts, 0j * row)
        return sums.imag / sums.real

    means = jax.lax.map(sum_group, order.reshape(_CELL_GROUP_COUNT, -1)).reshape(-1, table_count)
    means = means[jnp.argsort(order[: len(step_counts)])].reshape(row_count, column_count, table_count)
    return _center_mean_term(means, margins.expected)


def _compute_probability_ratio(
    k: AnyArray, row: AnyArray, column: AnyArray, total: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """Return ``P(k + 1) / P(k)`` as a fraction, whose denominator is not positive below the support."""
    return (row - k) * (column - k) * (1 / get_array_namespace(k).maximum(k + 1, 1)), k + 1 + (
        total - row - column
    )


def _center_mean_term(mean_phi: AnyArray, expected: AnyArray) -> AnyArray:
    return 2 * (mean_phi - expected * safe_log(expected))
