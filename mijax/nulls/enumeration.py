"""The null distribution by enumerating tables, one cell at a time.

Given the cells before it, a cell is hypergeometric. While the partial tables fit in a budget, all are kept
and the result is exact. Beyond it they are resampled without bias, so that every order of magnitude of the
upper tail keeps a share of the budget (stratified multilevel splitting). No exponential tilt is applied, so
a tail that one rare cell dominates is sampled as well as one that many cells share.

The result must be the same on every CPU, although NumPy's ``exp``, ``log`` and ``sort`` are not. So the
sort keys are distinct integers, and no comparison is made between floats that are mathematically equal.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from mijax.core.errors import InputError
from mijax.estimators.statistics import PearsonStatistic, TableStatistic
from mijax.nulls.distribution import mark_distinct_values
from mijax.nulls.margins import count_dof, expand_ragged_range, find_distinct_vectors

#: Enumeration takes one step per degree of freedom.
MAX_ENUMERATED_DOF = 40_000

_GOLDEN_RATIO = (5**0.5 - 1) / 2
_MIN_CHILDREN = 6
_MIN_MERGED_SINGLETONS = 32
# Importance scores are fixed-point numbers, so their sums are exact.
_IMPORTANCE_SCALE = 1 << 12
_INDEX_BITS = 18
# A cell splits the unfilled rows, and the unfilled columns, into its own, the later ones, and both.
_OWN, _LATER, _BOTH = range(3)


class EnumerationConfig(NamedTuple):
    """The number of partial tables kept, the ``-log p`` that they cover, and the ``-log p`` reported."""

    budget: int
    target_neg_log_pvalue: float
    max_neg_log_pvalue: float


class Enumeration(NamedTuple):
    """Values of a statistic with their log probabilities, and whether every table was included."""

    values: np.ndarray
    log_weights: np.ndarray
    is_exact: bool


class _CellDistribution(NamedTuple):
    """The hypergeometric distribution of each partial table's next cell."""

    row: np.ndarray  # the remaining total of the cell's row
    column: np.ndarray  # the remaining total of its column
    total: np.ndarray  # the remaining total of its row and all later rows

    def take(self, index: np.ndarray) -> "_CellDistribution":
        return _CellDistribution(self.row[index], self.column[index], self.total[index])

    def get_support(self) -> tuple[np.ndarray, np.ndarray]:
        return np.maximum(self.row + self.column - self.total, 0), np.minimum(self.row, self.column)


def enumerate_tables(
    rows: np.ndarray, columns: np.ndarray, statistic: TableStatistic, config: EnumerationConfig
) -> Enumeration:
    """Return the distribution of the statistic over the tables with these ascending, positive margins.

    Small totals are filled first, so the large ones, which have the widest support, follow by subtraction.
    """
    generator = np.random.default_rng([config.budget, *rows, *columns])
    margin_term = statistic.compute_margin_term(rows.astype(float), columns.astype(float))
    columns, multiplicities = _merge_singletons(rows, columns)
    expected = np.outer(rows / rows.sum(), columns / multiplicities)
    importance_function = _ImportanceFunction(rows, columns, multiplicities, statistic)

    def compute_cell_term(counts: np.ndarray, i: int, j: int) -> np.ndarray:
        cell_term = functools.partial(statistic.compute_cell_term, expected=expected[i, j])
        if multiplicities[j] == 1:
            return _evaluate_by_lookup(cell_term, counts)
        empty_term, filled_term = cell_term(np.arange(2.0))
        return counts * filled_term + (multiplicities[j] - counts) * empty_term

    remaining = rows[None, :].astype(np.min_scalar_type(rows[-1]))
    values, importances, log_weights, is_exact = np.zeros(1), np.zeros(1), np.zeros(1), True
    for j in range(len(columns) - 1):
        column, total = np.full(len(values), columns[j]), np.full(len(values), columns[j:].sum())
        for i in range(len(rows) - 1):
            cell = _CellDistribution(remaining[:, i].astype(np.int64), column, total)
            low, high = cell.get_support()
            support_sizes = high - low + 1
            if support_sizes.sum() <= config.budget:
                parents, offsets = expand_ragged_range(support_sizes)
                counts, log_weights = low[parents] + offsets, log_weights[parents]
            else:
                parents, counts, log_weights = _sample_children(
                    cell, support_sizes, importances, log_weights, config, generator
                )
                is_exact = False
            cell = cell.take(parents)
            increments = _sum_over_split(cell, counts, functools.partial(importance_function.evaluate, i, j))
            log_weights += increments.real
            importances = importances[parents] + increments.imag
            values = values[parents] + compute_cell_term(counts, i, j)
            remaining = remaining.take(parents, axis=0)
            remaining[:, i] = cell.row - counts
            column, total = cell.column - counts, cell.total - cell.row
        values += compute_cell_term(column, -1, j)
        remaining[:, -1] = total - column
        if j < len(columns) - 2:
            kept, log_weights = _merge_equivalent_tables(rows, remaining, values, log_weights)
            remaining, values, importances = remaining.take(kept, axis=0), values[kept], importances[kept]
    for i in range(len(rows)):
        values += compute_cell_term(remaining[:, i].astype(np.int64), i, -1)
    return Enumeration(values + margin_term, log_weights - special.logsumexp(log_weights), is_exact)


def _merge_singletons(rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the column totals with those equal to 1 merged into one, and the columns that each represents.

    No statistic depends on which of the merged columns a sample is in.
    """
    singleton_count, others = np.count_nonzero(columns == 1), columns[columns > 1]
    merged, multiplicities = columns, np.ones_like(columns)
    if singleton_count >= _MIN_MERGED_SINGLETONS:
        merged, multiplicities = np.r_[singleton_count, others], np.r_[singleton_count, np.ones_like(others)]
    if count_dof(rows, merged) > MAX_ENUMERATED_DOF:
        raise InputError(
            f"A sparse {len(rows)} x {len(columns)} table is too large to calibrate: the limit is "
            f"{MAX_ENUMERATED_DOF:,} degrees of freedom. Merge rare levels with mijax.pool_table, "
            'or use method="permutation".'
        )
    return merged, multiplicities


def _merge_equivalent_tables(
    rows: np.ndarray, remaining: np.ndarray, values: np.ndarray, log_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Merge partial tables with tied statistics and equal remaining totals; return indices and weights."""
    # Rows with equal totals are interchangeable.
    states = remaining + np.searchsorted(rows, rows) * (rows[-1] + 1)
    if (np.diff(rows) == 0).any():
        states.sort()
    order = np.argsort(values)
    value_ranks = np.empty(len(values), np.int64)
    value_ranks[order] = np.cumsum(mark_distinct_values(values[order]))
    kept, groups = find_distinct_vectors(states, value_ranks[:, None])
    maxima = np.full(len(kept), -np.inf)
    np.maximum.at(maxima, groups, log_weights)
    merged = maxima + np.log(np.bincount(groups, np.exp(log_weights - maxima[groups])))
    kept = np.sort(kept)
    return kept, merged[groups[kept]]


def _sum_over_split(
    cell: _CellDistribution, counts: np.ndarray, function: Callable[[int, int, np.ndarray], np.ndarray]
) -> np.ndarray:
    """Return cells minus margins plus total of ``function``, on the 2 x 2 table that a cell splits off."""
    row, column, total = cell

    def evaluate(totals: np.ndarray, row_part: int, column_part: int) -> np.ndarray:
        return _evaluate_by_lookup(functools.partial(function, row_part, column_part), totals)

    cells = evaluate(counts, _OWN, _OWN) + evaluate(row - counts, _OWN, _LATER)
    cells += evaluate(column - counts, _LATER, _OWN) + evaluate(total - row - column + counts, _LATER, _LATER)
    margins = evaluate(row, _OWN, _BOTH) + evaluate(total - row, _LATER, _BOTH)
    margins += evaluate(column, _BOTH, _OWN) + evaluate(total - column, _BOTH, _LATER)
    return cells - margins + evaluate(total, _BOTH, _BOTH)


class _ImportanceFunction:
    """An estimate of what a block of cells adds to the statistic, given only its total.

    Summed over the splits, it predicts a partial table's final statistic. It only allocates the budget, so
    its error adds variance and no bias.
    """

    def __init__(
        self, rows: np.ndarray, columns: np.ndarray, multiplicities: np.ndarray, statistic: TableStatistic
    ) -> None:
        self.is_pearson = isinstance(statistic, PearsonStatistic)
        self.total, self.is_merged = int(rows.sum()), multiplicities > 1
        self.row_splits = self._summarize_splits(rows, np.ones_like(rows))
        self.column_splits = self._summarize_splits(columns, multiplicities)

    @staticmethod
    def _summarize_splits(margin: np.ndarray, multiplicities: np.ndarray) -> list[list[list[float]]]:
        """For each level and each part of its split: the total, the levels, and their effective number."""
        sums = np.stack([margin, multiplicities, margin.astype(float) ** 2 / multiplicities], axis=-1)
        suffix_sums = np.cumsum(sums[::-1], axis=0)[::-1]
        splits = np.stack([sums[:-1], suffix_sums[1:], suffix_sums[:-1]], axis=1)
        splits[..., 2] = splits[..., 0] ** 2 / splits[..., 2]
        return splits.tolist()

    def evaluate(self, i: int, j: int, row_part: int, column_part: int, totals: np.ndarray) -> np.ndarray:
        """Return ``-log(totals!) + 1j * importance``, so that one lookup serves both sums."""
        margin_product, cell_count, effective_cell_count = (
            a * b
            for a, b in zip(self.row_splits[i][row_part], self.column_splits[j][column_part], strict=True)
        )
        # No two samples share a cell in columns of total 1.
        others = 0 if column_part == _OWN and self.is_merged[j] else np.maximum(totals - 1, 0)
        if self.is_pearson:
            importance = totals * (others + cell_count) * (self.total / margin_product)
        else:
            # SciPy's log1p, unlike NumPy's, does not depend on the CPU's vector instructions.
            importance = 2 * totals * special.log1p(others / effective_cell_count)
        return 1j * np.rint(importance * _IMPORTANCE_SCALE) - special.gammaln(totals + 1)


def _sample_children(
    cell: _CellDistribution,
    support_sizes: np.ndarray,
    importances: np.ndarray,
    log_weights: np.ndarray,
    config: EnumerationConfig,
    generator: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return parents, next counts, and log weights divided by each child's inclusion probability."""
    keys = np.clip(-importances, -(2.0**44), 2.0**44).astype(np.int64) << _INDEX_BITS
    order = np.sort(keys | np.arange(len(keys))) & ((1 << _INDEX_BITS) - 1)
    support_sizes = support_sizes[order]
    quotas = config.budget * _allocate_budget(log_weights[order], config.target_neg_log_pvalue)
    usable_share = np.minimum(support_sizes / _MIN_CHILDREN, 1)
    for _ in range(3):
        # Redistribute the quota that parents with a small support cannot use.
        quotas *= config.budget / np.minimum(quotas * usable_share, support_sizes).sum()
    survival = np.minimum(quotas / _MIN_CHILDREN, 1)
    survivor_counts = np.floor(np.cumsum(survival) + generator.random())
    kept = np.flatnonzero(survivor_counts > np.r_[0, survivor_counts[:-1]])
    parents, support_sizes = order[kept], support_sizes[kept]
    # The offset keeps a quota that is an integer, up to rounding error, from being rounded down.
    child_counts = np.maximum(quotas[kept] + 1e-6, _MIN_CHILDREN).astype(np.int64)
    log_weights = log_weights[parents] - np.log(survival[kept])

    is_exhaustive = child_counts >= support_sizes
    exhaustive, sampled = np.flatnonzero(is_exhaustive), np.flatnonzero(~is_exhaustive)
    segments, offsets = expand_ragged_range(support_sizes[exhaustive])
    indices, counts = (
        exhaustive[segments],
        cell.take(parents[exhaustive]).get_support()[0][segments] + offsets,
    )
    phase = generator.random()
    if not len(sampled):
        return parents[indices], counts, log_weights[indices]
    segments, sampled_counts, probabilities = _sample_counts(
        cell.take(parents[sampled]), child_counts[sampled], phase
    )
    indices = np.concatenate([indices, sampled[segments]])
    log_weights = log_weights[indices]
    log_weights[len(counts) :] -= np.log(probabilities)
    return parents[indices], np.concatenate([counts, sampled_counts]), log_weights


def _allocate_budget(log_weights: np.ndarray, target_neg_log_pvalue: float) -> np.ndarray:
    """Return each partial table's share of the budget; they are in descending order of importance."""
    weights = np.exp(np.maximum(log_weights, -600))
    tails = np.cumsum(weights)
    excess = np.square(np.log(tails) / target_neg_log_pvalue)
    shares = weights / tails * (1 + 3 * np.sqrt(tails)) / (1 + excess * excess * excess)
    return shares / shares.sum()


def _sample_counts(
    cell: _CellDistribution, child_counts: np.ndarray, phase: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return parents, distinct counts at even quantiles of a wide Student t(2), and their probabilities."""
    low, high = cell.get_support()
    total = np.maximum(cell.total, 1)
    mean = cell.row / total * cell.column
    scale = 1.8 * np.sqrt(mean * (1 - cell.row / total) * (1 - cell.column / total)) + 0.3
    start = _compute_t2_cdf((low - 0.5 - mean) / scale)
    spacing = (_compute_t2_cdf((high + 0.5 - mean) / scale) - start) / child_counts
    # Parents of similar importance get distant offsets, so that their errors cancel.
    start += spacing * ((phase + _GOLDEN_RATIO * np.arange(len(child_counts))) % 1)

    parents, ranks = expand_ragged_range(child_counts)
    quantiles = start[parents] + spacing[parents] * ranks
    counts = np.rint(mean[parents] + scale[parents] * quantiles * np.sqrt(2 / (1 - quantiles * quantiles)))
    distinct = np.flatnonzero((ranks == 0) | (counts != np.r_[-1, counts[:-1]]))
    parents = parents[distinct]
    counts = np.clip(counts[distinct].astype(np.int64), low[parents], high[parents])
    excess, scale = counts - mean[parents], scale[parents]
    widths = _compute_t2_cdf((excess + 0.5) / scale) - _compute_t2_cdf((excess - 0.5) / scale)
    return parents, counts, np.minimum(widths / spacing[parents], 1)


def _compute_t2_cdf(z: np.ndarray) -> np.ndarray:
    """Return the distribution function of Student's t(2), rescaled to the range from -1 to 1."""
    return z / np.sqrt(2 + z * z)


def _evaluate_by_lookup(function: Callable[[np.ndarray], np.ndarray], integers: np.ndarray) -> np.ndarray:
    """Return ``function(integers)``, through a lookup table if their range is small."""
    low, high = integers.min(), integers.max()
    if high - low >= len(integers):
        return function(integers.astype(float))
    return function(np.arange(low, high + 1.0)).take(integers - low if low else integers, mode="clip")
