"""Calibrated p-values of a statistic summed over independent strata, each with its own margins.

Cumulants add over strata, so a gamma distribution covers the bulk of a whole stack at once. The tail beyond
it is the convolution of the strata's enumerated distributions.
"""

import functools
from typing import NamedTuple

import numpy as np

from mijax.core.arrays import round_up_to_bucket
from mijax.estimators.statistics import InformationStatistic, TableStatistic
from mijax.nulls.calibrated import (
    BATCH_CELLS,
    FINE_ENUMERATION,
    Totals,
    compute_log_pvalues,
    get_min_expected_count,
    get_safety_factor,
)
from mijax.nulls.distribution import DiscreteDistribution, NullDistribution, ShiftedGamma, tabulate_log_tails
from mijax.nulls.enumeration import enumerate_tables
from mijax.nulls.margins import (
    batch_by_shape,
    canonicalize_margins,
    count_dof,
    find_distinct_vectors,
    split_by_group,
)
from mijax.nulls.moments import (
    BULK_NEG_LOG_PVALUE,
    MarginStack,
    SparsityDiagnostics,
    compute_sparsity_diagnostics,
    compute_table_mean,
    detect_repeated_totals,
    find_gamma_range,
    fit_gamma,
    has_chi2_skewness,
)

_MIN_STRATUM_BUDGET = 1024
# In standard deviations; it covers the discreteness of a sum whose strata are not continuous.
_CONTINUITY_SHIFT = 0.06


class _Strata(NamedTuple):
    """Distinct margins of one shape, and the number of strata that have each."""

    rows: np.ndarray
    columns: np.ndarray
    multiplicities: np.ndarray


def compute_stratified_log_pvalues(
    rows: np.ndarray, columns: np.ndarray, values: np.ndarray, statistic: TableStatistic
) -> np.ndarray:
    """Return the log p-values of ``values`` for margins ``(..., strata, levels)``. A NaN value gives NaN."""
    shape, values, stratum_count = np.shape(values), np.ravel(values), rows.shape[-2]
    rows, columns = canonicalize_margins(
        *(margin.reshape(-1, margin.shape[-1]) for margin in (rows, columns))
    )
    representatives, groups = find_distinct_vectors(rows, columns)
    rows, columns, strata = rows[representatives], columns[representatives], groups.reshape(-1, stratum_count)

    is_informative = (np.count_nonzero(rows, axis=-1) > 1)[strata]
    is_sum = (is_informative.sum(-1) > 1) & ~np.isnan(values)
    single = strata[~is_sum, is_informative[~is_sum].argmax(-1)]
    log_pvalues = np.empty(len(values))
    log_pvalues[~is_sum] = compute_log_pvalues(rows[single], columns[single], values[~is_sum], statistic)
    if is_sum.any():
        log_pvalues[is_sum] = _calibrate_sums(
            rows, columns, np.sort(strata[is_sum]), values[is_sum], statistic
        )
    return log_pvalues.reshape(shape)


def _calibrate_sums(
    rows: np.ndarray, columns: np.ndarray, strata: np.ndarray, values: np.ndarray, statistic: TableStatistic
) -> np.ndarray:
    """Return log p-values; row ``i`` of ``strata`` indexes the distinct margins summed in ``values[i]``."""
    gamma, limits, dof, min_expected_counts = _fit_gamma_to_sums(rows, columns, strata, statistic)
    log_pvalues, has_gamma = np.full(len(values), -np.inf), limits > 0
    log_pvalues[has_gamma] = gamma.take(has_gamma).logsf(values[has_gamma])
    beyond = np.flatnonzero(log_pvalues < -limits)
    for members in split_by_group(find_distinct_vectors(strata[beyond])[1]):
        indices, i = beyond[members], beyond[members[0]]
        null = None
        if has_gamma[i]:
            log_tail = -limits[i, None]
            null = NullDistribution(
                gamma.take(i).invert_logsf(log_tail), log_tail, dof[i], min_expected_counts[i], gamma.take(i)
            )
        if null is None or limits[i] <= FINE_ENUMERATION.max_neg_log_pvalue:
            convolved = _convolve_strata(rows[strata[i]], columns[strata[i]], statistic)
            null = convolved if null is None else null.extend(convolved.values, convolved.log_tails)
        log_pvalues[indices] = null.logsf(values[indices])
    return log_pvalues


def _fit_gamma_to_sums(
    rows: np.ndarray, columns: np.ndarray, strata: np.ndarray, statistic: TableStatistic
) -> tuple[ShiftedGamma, np.ndarray, np.ndarray, np.ndarray]:
    """Return each sum's gamma, the ``-log p`` up to which it fits, its dof and its ``min_expected_count``."""
    # A stratum with no degrees of freedom keeps these neutral values.
    addends, minima = np.zeros((7, len(rows))), np.full((2, len(rows)), np.inf)
    for batch, batch_rows, batch_columns in batch_by_shape(rows, columns, BATCH_CELLS):
        margins = MarginStack.from_totals(batch_rows, batch_columns)
        gamma_range = find_gamma_range(margins, detect_repeated_totals(batch_columns), statistic)
        addends[:, batch] = (
            *fit_gamma(margins, statistic),
            *compute_sparsity_diagnostics(margins),
            margins.dof,
        )
        minima[:, batch] = (
            gamma_range.is_continuous * gamma_range.max_neg_log_pvalue,
            margins.min_expected_count,
        )
    sums, (limits, min_expected_counts) = addends[:, strata].sum(-1), minima[:, strata].min(-1)
    gamma, diagnostics, dof = ShiftedGamma(*sums[:3]), SparsityDiagnostics(*sums[3:6]), sums[6]

    # A sum can have a continuous bulk although its strata are discrete.
    has_bulk = (limits == 0) & (diagnostics.filled_cell_count >= 6)
    has_bulk &= (diagnostics.spurious_variance < 0.06 * diagnostics.variance) & (gamma.third_cumulant > 0)
    if isinstance(statistic, InformationStatistic):
        min_expected_counts = np.full(len(strata), np.inf)
    else:
        has_bulk &= has_chi2_skewness(gamma.variance, gamma.third_cumulant)
    gamma.mean[has_bulk] += _CONTINUITY_SHIFT * np.sqrt(gamma.variance[has_bulk])
    return gamma, np.where(has_bulk, BULK_NEG_LOG_PVALUE, limits), dof, min_expected_counts


def _convolve_strata(rows: np.ndarray, columns: np.ndarray, statistic: TableStatistic) -> NullDistribution:
    """Enumerate each stratum and convolve the distributions pairwise."""
    representatives, groups = find_distinct_vectors(rows, columns)
    multiplicities = np.bincount(groups)
    batches = batch_by_shape(rows[representatives], columns[representatives], BATCH_CELLS)
    strata = [_Strata(rows, columns, multiplicities[batch]) for batch, rows, columns in batches]
    stratum_count, distributions = sum(s.multiplicities.sum() for s in strata), []
    for rows, columns, multiplicity in (margins for s in strata for margins in zip(*s, strict=True)):
        # The sampling errors of different strata average out, so each needs a smaller budget.
        budget = round_up_to_bucket(int(FINE_ENUMERATION.budget * (multiplicity / stratum_count) ** 0.6))
        budget = min(max(budget, _MIN_STRATUM_BUDGET), FINE_ENUMERATION.budget)
        distributions.append(
            _enumerate_stratum(tuple(rows), tuple(columns), statistic, budget).sum_copies(multiplicity)
        )
    while len(distributions) > 1:
        pairs = (distributions[i : i + 2] for i in range(0, len(distributions), 2))
        distributions = [functools.reduce(DiscreteDistribution.convolve, pair) for pair in pairs]
    values, probabilities, is_exact = distributions[0]
    values, log_tails = tabulate_log_tails(values, np.log(probabilities))
    is_reported = log_tails > -FINE_ENUMERATION.max_neg_log_pvalue
    factor = 1 if is_exact else get_safety_factor(max(count_dof(s.rows, s.columns) for s in strata))
    dof = sum(count_dof(s.rows, s.columns) * int(s.multiplicities.sum()) for s in strata)
    min_expected_count = min(get_min_expected_count(s.rows, s.columns, statistic) for s in strata)
    return NullDistribution(values[is_reported], factor * log_tails[is_reported], dof, min_expected_count)


@functools.lru_cache(maxsize=8192)
def _enumerate_stratum(
    row_totals: Totals, column_totals: Totals, statistic: TableStatistic, budget: int
) -> DiscreteDistribution:
    rows, columns = np.array(row_totals), np.array(column_totals)
    values, log_weights, is_exact = enumerate_tables(
        rows, columns, statistic, FINE_ENUMERATION._replace(budget=budget)
    )
    weights = np.exp(log_weights)
    if not is_exact:
        # An error in the mean would accumulate over strata. Reweighting removes it and preserves ties.
        excess = values - compute_table_mean(rows, columns, statistic)
        direction = np.tanh(excess / (3 * (weights * abs(excess)).sum() + 1e-9))
        direction -= (weights * direction).sum()
        step = (weights * excess).sum() / max((weights * direction * excess).sum(), 1e-9)
        weights = weights * (1 - np.clip(step, -0.2, 0.2) * direction)
    return DiscreteDistribution.from_atoms(values, weights, is_exact).coarsen()
