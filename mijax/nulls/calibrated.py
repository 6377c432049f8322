"""Calibrated p-values: ``P(statistic >= value)`` over the tables that share the observed margins.

A tail is built outwards, and each method starts where the previous one stops being accurate: a shifted
gamma, a saddlepoint, a coarse enumeration, a fine one. The boundaries depend on the margins alone, so
stopping as soon as a value is covered does not change its p-value.
"""

import functools
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from mijax.estimators.statistics import InformationStatistic, StatisticName, TableStatistic, resolve_statistic
from mijax.nulls.distribution import NullDistribution, ShiftedGamma, tabulate_log_tails
from mijax.nulls.enumeration import MAX_ENUMERATED_DOF, EnumerationConfig, enumerate_tables
from mijax.nulls.margins import (
    batch_by_shape,
    canonicalize_margins,
    count_dof,
    expand_ragged_range,
    find_distinct_margins,
)
from mijax.nulls.moments import (
    GammaRange,
    MarginStack,
    compute_table_mean,
    detect_repeated_totals,
    find_gamma_range,
    fit_conservative_gamma,
)
from mijax.nulls.saddlepoint import compute_saddlepoint_tails, compute_wide_table_tails

type Totals = tuple[int, ...]

# The documented accuracy holds down to p = 1e-10.
_MAX_CALIBRATED_NEG_LOG_PVALUE = 23.5
FINE_ENUMERATION = EnumerationConfig(budget=24576, target_neg_log_pvalue=30, max_neg_log_pvalue=40)
# Added to a saddlepoint's log p, because a continuous tail passes below the top of each discrete step.
_SADDLEPOINT_OFFSET = 0.08
BATCH_CELLS = 1 << 16
_SADDLEPOINT_BATCH_CELLS = 1 << 14
# With no degrees of freedom every value is below this knot, so p = 1.
_DEGENERATE_NULL = NullDistribution(np.array([1e30]), np.zeros(1), 0)


def build_null_distribution(
    rows: ArrayLike, columns: ArrayLike, statistic: StatisticName | TableStatistic = "g"
) -> NullDistribution:
    """Return the whole null distribution for one pair of margins, in any order; zeros are ignored."""
    margins = canonicalize_margins(np.asarray(rows)[None], np.asarray(columns)[None])
    row_totals, column_totals = (tuple(margin[margin > 0].tolist()) for margin in margins)
    return _build_cached_null(row_totals, column_totals, resolve_statistic(statistic))


@functools.lru_cache(maxsize=1024)
def _build_cached_null(
    row_totals: Totals, column_totals: Totals, statistic: TableStatistic
) -> NullDistribution:
    if len(row_totals) < 2:
        return _DEGENERATE_NULL
    rows, columns = np.array([row_totals]), np.array([column_totals])
    margins = MarginStack.from_totals(rows, columns)
    gamma_range = find_gamma_range(margins, detect_repeated_totals(columns), statistic)
    if not gamma_range.max_neg_log_pvalue[0]:
        return _extend_tail(None, rows[0], columns[0], np.inf, statistic)
    gamma = fit_conservative_gamma(margins, gamma_range, statistic)
    return next(_extend_gammas(rows, columns, gamma, gamma_range, np.array([np.inf]), statistic))


def compute_log_pvalues(
    rows: np.ndarray, columns: np.ndarray, values: np.ndarray, statistic: TableStatistic
) -> np.ndarray:
    """Return the log p-values of ``values`` for margins ``(..., rows)`` and ``(..., columns)``.

    Each equals what :func:`build_null_distribution` gives. A NaN value gives NaN.
    """
    log_pvalues = np.where(np.isnan(values), np.nan, 0).ravel()
    tested = np.flatnonzero(log_pvalues == 0)
    rows, columns = (margin.reshape(-1, margin.shape[-1]) for margin in (rows, columns))
    representatives, groups = find_distinct_margins(rows, columns, tested)
    distinct = canonicalize_margins(rows[tested[representatives]], columns[tested[representatives]])
    tested, group_sizes = tested[np.argsort(groups)], np.bincount(groups, minlength=len(representatives))
    group_starts = np.cumsum(group_sizes) - group_sizes
    for batch, rows, columns in batch_by_shape(*distinct, BATCH_CELLS):
        margin_indices, offsets = expand_ragged_range(group_sizes[batch])
        members = tested[group_starts[batch][margin_indices] + offsets]
        log_pvalues[members] = _calibrate_batch(
            rows, columns, margin_indices, np.take(values, members), statistic
        )
    return log_pvalues.reshape(np.shape(values))


def _calibrate_batch(
    rows: np.ndarray,
    columns: np.ndarray,
    margin_indices: np.ndarray,
    values: np.ndarray,
    statistic: TableStatistic,
) -> np.ndarray:
    """Return log p-values for margins of one shape; ``margin_indices`` is ascending, one per value."""
    log_pvalues = np.empty(len(values))
    bounds = np.searchsorted(margin_indices, np.arange(len(rows) + 1))
    max_values = np.maximum.reduceat(values, bounds[:-1])

    def evaluate_null(index: np.integer, null: NullDistribution) -> None:
        members = slice(bounds[index], bounds[index + 1])
        log_pvalues[members] = null.logsf(values[members])

    margins = MarginStack.from_totals(rows, columns)
    gamma_range = find_gamma_range(margins, detect_repeated_totals(columns), statistic)
    has_gamma = gamma_range.max_neg_log_pvalue > 0
    for i in np.flatnonzero(~has_gamma):
        evaluate_null(i, _extend_tail(None, rows[i], columns[i], max_values[i], statistic))
    if not has_gamma.any():
        return log_pvalues

    gamma = fit_conservative_gamma(margins.take(has_gamma), gamma_range.take(has_gamma), statistic)
    gamma_indices = np.cumsum(has_gamma) - 1
    uses_gamma = has_gamma[margin_indices]
    log_pvalues[uses_gamma] = gamma.take(gamma_indices[margin_indices[uses_gamma]]).logsf(values[uses_gamma])
    min_log_pvalues = np.minimum.reduceat(log_pvalues, bounds[:-1])
    beyond = np.flatnonzero(has_gamma & (min_log_pvalues < -gamma_range.max_neg_log_pvalue))
    if len(beyond):
        gamma, gamma_range = gamma.take(gamma_indices[beyond]), gamma_range.take(beyond)
        nulls = _extend_gammas(
            rows[beyond], columns[beyond], gamma, gamma_range, max_values[beyond], statistic
        )
        for i, null in zip(beyond, nulls, strict=True):
            evaluate_null(i, null)
    return log_pvalues


def _extend_gammas(
    rows: np.ndarray,
    columns: np.ndarray,
    gamma: ShiftedGamma,
    gamma_range: GammaRange,
    max_values: np.ndarray,
    statistic: TableStatistic,
) -> Iterator[NullDistribution]:
    """Yield null distributions that start with a gamma, each complete up to its item of ``max_values``."""
    dof, (is_continuous, limits, _) = count_dof(rows, columns), gamma_range
    first_knots = gamma.invert_logsf(-limits)
    needs_saddlepoint = is_continuous & (limits < _MAX_CALIBRATED_NEG_LOG_PVALUE)
    batch_size = max(_SADDLEPOINT_BATCH_CELLS // (rows.shape[1] * columns.shape[1]), 1)
    for start in range(0, len(rows), batch_size):
        batch = np.arange(start, min(start + batch_size, len(rows)))
        tilted, tails = batch[needs_saddlepoint[batch]], {}
        if len(tilted) and isinstance(statistic, InformationStatistic):
            values, log_tails = compute_saddlepoint_tails(
                rows[tilted], columns[tilted], gamma.mean[tilted], statistic
            )
            tails = dict(zip(tilted, zip(values, log_tails + _SADDLEPOINT_OFFSET, strict=True), strict=True))
        for i in batch:
            min_expected_count = get_min_expected_count(rows[i], columns[i], statistic)
            null = NullDistribution(
                first_knots[i, None], -limits[i, None], dof, min_expected_count, gamma.take(i)
            )
            if i in tails:
                null = null.extend(*tails[i])
            if not (is_continuous[i] and dof > MAX_ENUMERATED_DOF):
                null = _extend_tail(null, rows[i], columns[i], max_values[i], statistic)
            yield null


def _extend_tail(
    null: NullDistribution | None,
    rows: np.ndarray,
    columns: np.ndarray,
    max_value: float,
    statistic: TableStatistic,
) -> NullDistribution:
    """Start or extend a null distribution until it covers ``max_value``, by the most economical method."""
    totals = tuple(rows.tolist()), tuple(columns.tolist())
    is_complete = null is not None and null.log_tails[-1] < -_MAX_CALIBRATED_NEG_LOG_PVALUE
    if not is_complete and (wide := _approximate_wide_null(*totals, statistic)) is not None:
        return wide if null is None else null.extend(wide.values, wide.log_tails)
    # The sampling error is proportional to sqrt(steps / budget).
    budget = round(4096 * min(max((count_dof(rows, columns) / 300) ** 0.5, 1), 3))
    coarse = EnumerationConfig(budget, target_neg_log_pvalue=10, max_neg_log_pvalue=8)
    for config, required in ((coarse, 6), (FINE_ENUMERATION, _MAX_CALIBRATED_NEG_LOG_PVALUE)):
        if null is not None and (max_value <= null.values[-1] or null.log_tails[-1] < -required):
            continue
        enumerated, is_exact = _enumerate_null(*totals, statistic, config)
        null = enumerated if null is None else null.extend(enumerated.values, enumerated.log_tails)
        if is_exact:
            break
    assert null is not None
    return null


@functools.lru_cache(maxsize=512)
def _approximate_wide_null(
    row_totals: Totals, column_totals: Totals, statistic: TableStatistic
) -> NullDistribution | None:
    rows, columns = np.array(row_totals), np.array(column_totals)
    tails = compute_wide_table_tails(rows, columns, statistic)
    if tails is None or tails[1][-1] > -_MAX_CALIBRATED_NEG_LOG_PVALUE:
        return None
    return NullDistribution(
        *tails, count_dof(rows, columns), get_min_expected_count(rows, columns, statistic)
    )


@functools.lru_cache(maxsize=512)
def _enumerate_null(
    row_totals: Totals, column_totals: Totals, statistic: TableStatistic, config: EnumerationConfig
) -> tuple[NullDistribution, bool]:
    rows, columns = np.array(row_totals), np.array(column_totals)
    dof, enumeration = count_dof(rows, columns), enumerate_tables(rows, columns, statistic, config)
    values, log_tails = tabulate_log_tails(enumeration.values, enumeration.log_weights)
    if not enumeration.is_exact:
        # Resampling shifts the whole distribution. A downward shift is anti-conservative, so it is removed.
        shift = np.exp(enumeration.log_weights) @ enumeration.values - compute_table_mean(
            rows, columns, statistic
        )
        is_reported = log_tails > -config.max_neg_log_pvalue
        values, log_tails = (
            values[is_reported] - min(shift, 0),
            get_safety_factor(dof) * log_tails[is_reported],
        )
    null = NullDistribution(values, log_tails, dof, get_min_expected_count(rows, columns, statistic))
    return null, enumeration.is_exact


def get_safety_factor(dof: int) -> float:
    """Return the factor on a sampled log p-value, whose error grows with ``-log p`` and with ``dof``."""
    return 1 - min(max(0.0022 * dof**0.4, 0.008), 0.025)


def get_min_expected_count(rows: np.ndarray, columns: np.ndarray, statistic: TableStatistic) -> float:
    """Return ``NullDistribution.min_expected_count`` for ascending margins."""
    if isinstance(statistic, InformationStatistic):
        return np.inf
    return float((rows[..., 0] / rows.sum(-1) * columns[..., 0]).min())
