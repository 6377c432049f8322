"""Saddlepoint approximations to the null distribution, for ascending margins without zeros.

Given its margins, a null table is a set of independent Poisson cells conditioned on their sums, or of
independent multinomial columns conditioned on the row totals. A Laplace step over those sums gives the
cumulant generating function ``K(t)``, and Barndorff-Nielsen's r* formula turns that into a tail (Butler 2007,
sections 4.2 and 10.3). Poisson cells need large row and column totals; multinomial columns only large rows.
"""

import functools
import math

import numpy as np
from scipy import special

from mijax.estimators.statistics import InformationStatistic, TableStatistic
from mijax.nulls.margins import count_dof, expand_ragged_range
from mijax.nulls.moments import compute_lattice_span, compute_table_mean

# Tilts are evenly spaced in u = -log(1 - t), in which a chi-square's K is a linear function.
_TILT_STEP = 0.25
_MAX_TILT_INDEX = 14
_MAX_NEG_LOG_PVALUE = 30
_MAX_NEWTON_STEPS = 25
_NEWTON_TOLERANCE = 3e-4
# A tilted cell is tabulated against its log rate, at even steps of asinh(log rate / 2).
_GRID_START, _GRID_STEP = -7.0, 0.0125
_LOG_RATES = 2 * np.sinh(np.arange(_GRID_START, 2.6, _GRID_STEP))

_MIN_WIDE_COLUMNS = 60
_MIN_WIDE_ROW_TOTAL = 8
_MAX_OUTCOME_CELLS = 1 << 20
# With this standard deviation, in lattice spans, the continuity correction costs a factor of 1.6 at 1e-10.
_MIN_LATTICE_STEPS = 7
# Normal scores of the knots. The r* formula is singular at 0.
_WIDE_SCORES = np.arange(-4.05, 8, 0.1)


def compute_saddlepoint_tails(
    rows: np.ndarray, columns: np.ndarray, means: np.ndarray, statistic: InformationStatistic
) -> tuple[np.ndarray, np.ndarray]:
    """Return ascending values of G or Zhang's statistic and their log tails, from Poisson cells.

    Each table's curve is padded with NaN and shifted to the exact mean. K is that of half the statistic.
    """
    cgf = _compute_cgf(rows, columns, statistic)
    # Between two tilts, K is the cubic through them and their neighbours.
    cubics = np.lib.stride_tricks.sliding_window_view(cgf, 4, axis=-1) @ np.linalg.inv(
        np.vander(_TILT_STEP * np.arange(-1, 3), increasing=True).T
    )
    a, b, c, d = np.moveaxis(cubics, -1, 0)[..., None]
    segment_count = 4 + math.isqrt(count_dof(rows, columns)) // 2
    x = _TILT_STEP * (np.arange(segment_count) + 0.5) / segment_count
    jacobian = np.exp(_TILT_STEP * np.arange(a.shape[1])[:, None] + x)
    tilt, slope = 1 - 1 / jacobian, b + x * (2 * c + 3 * d * x)
    half_values, curvature = slope * jacobian, (slope + 2 * c + 6 * d * x) * jacobian**2
    cgf_values = a + x * (b + x * (c + x * d))
    log_tails = _apply_r_star(tilt, cgf_values, half_values, curvature).reshape(len(cgf), -1)
    values = means[:, None] + 2 * (half_values - b[:, :1]).reshape(len(cgf), -1)
    is_monotone = (np.diff(values, prepend=-np.inf) > 0) & (np.diff(log_tails, prepend=0) < 0)
    return values, np.where(np.logical_and.accumulate(is_monotone, axis=-1), log_tails, np.nan)


def compute_wide_table_tails(
    rows: np.ndarray, columns: np.ndarray, statistic: TableStatistic
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the whole distribution as values and log tails, for a table of many small columns; else None."""
    totals, multiplicities = np.unique(columns, return_counts=True)
    outcome_count = special.comb(totals + len(rows) - 1, len(rows) - 1).sum()
    if (
        len(columns) < _MIN_WIDE_COLUMNS
        or rows[0] < _MIN_WIDE_ROW_TOTAL
        or outcome_count * len(rows) > _MAX_OUTCOME_CELLS
    ):
        return None
    model = _MultinomialColumns(rows, totals, multiplicities, statistic)
    span = compute_lattice_span(2 * rows[0] / rows.sum(), statistic)
    deviation = model.estimate_standard_deviation()
    if deviation < _MIN_LATTICE_STEPS * span:
        return None

    def compute_cgf(scores: np.ndarray) -> np.ndarray:
        return np.array([model.compute_cgf(score / deviation) for score in scores])

    # K is interpolated against the tilt times the standard deviation, which is about the normal score.
    cgf = np.polynomial.Chebyshev.interpolate(compute_cgf, 11, domain=_WIDE_SCORES[[0, -1]])
    slope, curvature = cgf.deriv(1), cgf.deriv(2)
    log_tails = _apply_r_star(
        _WIDE_SCORES, cgf(_WIDE_SCORES) - cgf(0), slope(_WIDE_SCORES), curvature(_WIDE_SCORES)
    )
    if not (np.diff(log_tails) < 0).all():
        return None
    # The continuity correction is half the span. Two rows with columns of total 2 have a parity constraint.
    has_parity = len(rows) == 2 and multiplicities[totals == 2].sum() > 0.7 * multiplicities[totals > 1].sum()
    center = compute_table_mean(rows, columns, statistic) + (span if has_parity else span / 2)
    return center + deviation * (slope(_WIDE_SCORES) - slope(0)), log_tails


class _MultinomialColumns:
    """Every outcome of a multinomial column, for each distinct column total."""

    def __init__(
        self, rows: np.ndarray, totals: np.ndarray, multiplicities: np.ndarray, statistic: TableStatistic
    ) -> None:
        groups, remaining, counts = np.arange(len(totals)), totals, np.zeros((len(totals), 0))
        for _ in rows[1:]:
            parents, cell = expand_ragged_range(remaining + 1)
            groups, remaining, counts = (
                groups[parents],
                remaining[parents] - cell,
                np.c_[counts[parents], cell],
            )
        counts = np.c_[counts, remaining]
        shares = rows / rows.sum()
        expected = np.outer(totals[groups], shares)
        self.groups, self.multiplicities = groups, multiplicities
        self.starts = np.searchsorted(groups, np.arange(len(totals)))
        self.log_probabilities = counts @ np.log(shares) - special.gammaln(counts + 1).sum(1)
        self.log_probabilities += special.gammaln(totals + 1)[groups]
        terms = statistic.compute_cell_term(counts, expected).sum(1)
        terms -= np.add.reduceat(np.exp(self.log_probabilities) * terms, self.starts)[groups]
        # The column's term in the statistic, then the deviations of its free cells; all have mean 0.
        self.features = np.vstack([terms, (counts - expected).T[:-1]])

    def estimate_standard_deviation(self) -> float:
        """Return the standard deviation of the statistic, after regression on the row totals."""
        covariance = self._compute_moments(np.zeros(len(self.features)))[2]
        explained = covariance[0, 1:] @ np.linalg.solve(covariance[1:, 1:], covariance[0, 1:])
        return math.sqrt(max(covariance[0, 0] - explained, 0))

    def compute_cgf(self, tilt: float) -> float:
        """Return K up to a linear function, with row effects from Newton's method; NaN if it diverges."""
        parameters = np.r_[tilt, np.zeros(len(self.features) - 1)]
        for _ in range(_MAX_NEWTON_STEPS):
            log_normalizer, mean, covariance = self._compute_moments(parameters)
            step = np.linalg.lstsq(covariance[1:, 1:], mean[1:])[0]
            if abs(step).max() < 1e-9:
                return log_normalizer - np.linalg.slogdet(covariance[1:, 1:])[1] / 2
            parameters[1:] -= step / max(abs(step).max(), 1)
        return np.nan

    def _compute_moments(self, parameters: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the log normaliser, mean and covariance of the summed features under an exponential tilt."""
        logits = self.log_probabilities + parameters @ self.features
        maxima = np.maximum.reduceat(logits, self.starts)
        weights = np.exp(logits - maxima[self.groups])
        normalizers = np.add.reduceat(weights, self.starts)
        weighted = self.features * (weights * (self.multiplicities / normalizers)[self.groups])
        sums = np.add.reduceat(weighted, self.starts, axis=1)
        covariance = weighted @ self.features.T - sums / self.multiplicities @ sums.T
        return self.multiplicities @ (maxima + np.log(normalizers)), sums.sum(1), covariance


def _apply_r_star(tilt: np.ndarray, cgf: np.ndarray, slope: np.ndarray, curvature: np.ndarray) -> np.ndarray:
    """Return the log upper tail at ``K'(tilt)``, from K and its two derivatives; NaN if K is not convex."""
    with np.errstate(invalid="ignore", divide="ignore"):
        w = np.sign(tilt) * np.sqrt(2 * (tilt * slope - cgf))
        return special.log_ndtr(-w - np.log(tilt * np.sqrt(curvature) / w) / w)


def _compute_cgf(rows: np.ndarray, columns: np.ndarray, statistic: InformationStatistic) -> np.ndarray:
    """Return K at tilt indices -1, 0, 1, ..., for each table until ``-log p`` reaches the maximum."""
    expected = (rows / rows.sum(-1, keepdims=True))[:, :, None] * columns[:, None, :]
    cgf = np.full((len(rows), _MAX_TILT_INDEX + 2), np.nan)
    shifts = previous = np.zeros_like(expected)
    cgf[:, 0] = _apply_laplace_method(expected, shifts, -1, statistic)[0]
    cgf[:, 1] = _apply_laplace_method(expected, shifts, 0, statistic)[0]
    active = np.arange(len(rows))
    for tilt_index in range(1, _MAX_TILT_INDEX + 1):
        initial_shifts = shifts + (shifts - previous) * math.exp(-_TILT_STEP)
        cgf[active, tilt_index + 1], solved = _apply_laplace_method(
            expected[active], initial_shifts, tilt_index, statistic
        )
        # The Legendre transform at the previous tilt, by a central difference.
        before, at, after = (cgf[active, tilt_index - 1 : tilt_index + 2] - cgf[active, 1:2]).T
        is_active = (
            math.expm1(_TILT_STEP * (tilt_index - 1)) * (after - before) / (2 * _TILT_STEP) - at
            < _MAX_NEG_LOG_PVALUE
        )
        active, previous, shifts = active[is_active], shifts[is_active], solved[is_active]
        if not len(active):
            break
    return cgf[:, : max(tilt_index + 2, 4)] - cgf[:, 1:2]


def _apply_laplace_method(
    expected: np.ndarray, shifts: np.ndarray, tilt_index: int, statistic: InformationStatistic
) -> tuple[np.ndarray, np.ndarray]:
    """Return K up to a constant, and the additive shifts that restore the margins, by Newton's method."""
    complement = math.exp(-_TILT_STEP * tilt_index)  # 1 - t
    cgf, shifts, active = np.full(len(expected), np.nan), shifts.copy(), np.arange(len(expected))
    for _ in range(_MAX_NEWTON_STEPS):
        e, log_ratio = expected[active], shifts[active] / complement
        log_norm, mean, variance = _look_up_tilted_cells(np.log(e) + log_ratio, tilt_index, statistic)
        excess = mean - e
        step, log_determinant = _solve_additive_effects(variance, excess)
        change = step * variance
        step_size = abs(change / mean).max((1, 2))
        shifts[active] -= step / np.maximum(step_size, 1)[:, None, None]
        value = (log_norm + complement * e * (np.expm1(log_ratio) - log_ratio) - change * step / 2).sum(
            (1, 2)
        )
        has_converged = step_size < _NEWTON_TOLERANCE
        cgf[active[has_converged]] = (value - log_determinant / 2)[has_converged]
        active = active[~has_converged]
        if not len(active):
            break
    return cgf, shifts


def _solve_additive_effects(weights: np.ndarray, excess: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return row plus column effects with the weighted margins of ``excess``, and the log determinant."""
    # The column effects are eliminated analytically, and the last row's effect is 0.
    column_weights, column_excess = np.einsum("trc->tc", weights), np.einsum("trc->tc", excess)
    upper = weights[:, :-1]
    shares = upper / column_weights[:, None, :]
    system = -shares @ upper.mT
    np.einsum("trr->tr", system)[...] += np.einsum("trc->tr", upper)
    target = np.einsum("trc->tr", excess[:, :-1])[..., None] - shares @ column_excess[..., None]
    by_row = np.linalg.solve(system, target)
    effects = np.repeat(
        (column_excess / column_weights)[:, None, :] - by_row.mT @ shares, weights.shape[1], 1
    )
    effects[:, :-1] += by_row
    return effects, np.linalg.slogdet(system)[1] + np.log(column_weights).sum(-1)


def _look_up_tilted_cells(
    log_rates: np.ndarray, tilt_index: int, statistic: InformationStatistic
) -> tuple[np.ndarray, ...]:
    """Return the log normaliser, mean and variance of a Poisson count tilted by half its cell term."""
    position = (np.arcsinh(log_rates / 2) - _GRID_START) / _GRID_STEP
    index = np.clip(position, 0, len(_LOG_RATES) - 2).astype(np.intp)
    log_norm, log_mean, log_variance = (
        intercepts.take(index) + slopes.take(index) * log_rates
        for intercepts, slopes in _tabulate_tilted_cells(tilt_index, statistic)
    )
    return log_norm, np.exp(log_mean), np.exp(log_variance)


@functools.cache
def _tabulate_tilted_cells(
    tilt_index: int, statistic: InformationStatistic
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return linear segments of each tilted moment: by summation or, at high rates, the normal limit."""
    complement = math.exp(-_TILT_STEP * tilt_index)
    tilt, rates = 1 - complement, np.exp(_LOG_RATES)
    summed_count = np.searchsorted(rates, 35 / complement)
    k = np.arange(100 / complement)
    base = tilt * (special.xlogy(k, k) - k + statistic.estimator.correction(k)) - special.gammaln(k + 1)
    weights = np.exp(np.maximum(base + complement * np.outer(_LOG_RATES[:summed_count], k), -200))
    total, first, second = (np.einsum("gk,k->g", weights, power) for power in (k**0, k, k * k))
    mean = first / total

    limit = _TILT_STEP * tilt_index / 2 + tilt * statistic.estimator.correction(np.array(1e18))
    log_norm = np.log(total) - complement * rates[:summed_count]
    log_norm = np.r_[
        log_norm, limit + (log_norm[-1] - limit) * rates[summed_count - 1] / rates[summed_count:]
    ]
    log_norm[-2:] = limit
    log_mean = np.r_[np.log(mean), _LOG_RATES[summed_count:]]
    log_variance = np.r_[
        np.log(second / total - mean**2), _LOG_RATES[summed_count:] + _TILT_STEP * tilt_index
    ]
    curves = (log_norm, log_mean, log_variance)
    slopes = [np.diff(curve) / np.diff(_LOG_RATES) for curve in curves]
    return [
        (curve[:-1] - slope * _LOG_RATES[:-1], slope) for curve, slope in zip(curves, slopes, strict=True)
    ]
