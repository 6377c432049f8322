"""Locate the zero counts in transformed values: at a floor per gene, per sample, or under residuals."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from mijax.preprocessing.columns import (
    Values,
    compute_ranks,
    count_nonzeros,
    map_columns,
    select_evenly,
    take_dense,
)
from mijax.preprocessing.design import standardize_columns

type Transform = Callable[[np.ndarray], np.ndarray]

#: Fewer genes than this cannot distinguish depth from a biological factor.
MIN_GENES = 30
_MIN_ZERO_SHARE = 0.005


def subtract_floor(
    values: Values, totals: np.ndarray | None
) -> tuple[sparse.csc_array | None, np.ndarray | None]:
    """Subtract the value of a zero count at each entry, or return None if there are no zeros.

    The second result is the basis of that value, if it depends on both the sample and the gene.
    """
    sample_count, gene_count = values.shape
    if 1 - count_nonzeros(values).sum() / (sample_count * gene_count) > 0.5:
        return sparse.csc_array(values), None
    genes = select_evenly(np.arange(gene_count), int(np.clip((1 << 24) // sample_count, 100, 1000)))
    probe = take_dense(values, genes)
    gene_floors = np.fmin.reduce(probe, axis=0)
    gene_ties = (probe == gene_floors).sum(0)
    gene_share = (gene_ties - 1).sum() / probe.size
    # The second smallest value is the floor if it is tied, so that one unrelated column has no effect.
    smallest = np.sort(probe, axis=1)[:, :3].T if len(genes) >= MIN_GENES else np.zeros((3, sample_count))
    sample_floors = np.where(smallest[1] == smallest[2], smallest[1], smallest[0])[:, None]
    sample_share = ((probe == sample_floors).sum(1) - 1).sum() / probe.size

    if sample_share > max(2 * gene_share, 4 * _MIN_ZERO_SHARE) and np.ptp(sample_floors) > 0:
        return transform_columns(values, lambda columns: np.maximum(columns - sample_floors, 0)), None
    if gene_share < 0.2 and len(genes) >= MIN_GENES:
        basis = _find_floor_basis(probe)
        if basis is None and totals is not None and has_hidden_lattice(probe):
            curves = np.column_stack([np.log1p(totals), np.sqrt(totals), totals])
            basis = np.column_stack([np.ones(sample_count), standardize_columns(curves)])
        if basis is not None:
            return transform_columns(values, lambda columns: _subtract_envelope(columns, basis)), basis
    if gene_share < _MIN_ZERO_SHARE:
        return None, None
    floors, inverse = np.unique(gene_floors, return_inverse=True)
    ties = np.bincount(inverse, gene_ties - 1)
    common_floor = floors[ties.argmax()]
    if np.isneginf(common_floor):
        return transform_columns(values, np.exp2), None
    if ties.max() > 0.8 * ties.sum():
        return transform_columns(values, lambda columns: columns - common_floor), None
    # Rounding ties a gene's second smallest value at least as often as its smallest, so subtract those ties.
    next_values = np.fmin.reduce(np.where(probe > gene_floors, probe, np.nan), axis=0)
    next_share = np.maximum((probe == next_values).sum(0) - 1, 0).sum() / probe.size
    if gene_share - next_share < _MIN_ZERO_SHARE:
        return None, None
    return transform_columns(values, lambda columns: columns - np.fmin.reduce(columns, axis=0)), None


def has_hidden_lattice(probe: np.ndarray) -> bool:
    """Return whether the most skewed genes are functions of a low count and of one per-sample value.

    Two such genes lie on a few curves, so neighbors in one are often almost exact neighbors in the other. A
    dependence with any noise makes nearly exact and merely close neighbors about equally likely.
    """
    probe = probe[select_evenly(np.arange(len(probe)), 2000)]
    standardized = standardize_columns(probe)
    skewness = np.vecdot(standardized.T**2, standardized.T)
    genes = np.argsort(-skewness, kind="stable")[:8]
    ranks = compute_ranks(probe[:, genes].T)
    if _has_correlated_cores(probe[:, genes[:4]], ranks[:4]):
        return True
    width = max(3 / len(probe), 0.005)
    if width > 0.05:  # Below 60 samples these windows span so many ranks that any correlation fills them.
        return False
    exact_counts, close_counts = np.zeros((2, len(ranks), len(ranks)))
    for gene, order in enumerate(np.argsort(ranks, axis=1, kind="stable")):
        distances = abs(np.diff(ranks[:, order], axis=1))
        distances = distances[:, distances[gene] > 0]
        exact_counts[gene] = ((distances > 0) & (distances <= width)).sum(1)
        close_counts[gene] = ((distances > 2 * width) & (distances <= 6 * width)).sum(1) / 4
    is_pair = ~np.eye(len(ranks), dtype=bool)
    return bool(np.median((exact_counts - 2.5 * close_counts)[is_pair]) > 4) if is_pair.any() else False


def _has_correlated_cores(columns: np.ndarray, ranks: np.ndarray) -> bool:
    """Return whether centered genes each have a narrow core, without ties, whose orders agree."""
    columns = np.where(np.isfinite(columns), columns, 0).clip(-1e100, 1e100)
    lower, upper = np.quantile(columns, [0.25, 0.75], axis=0)
    deviations, scores = columns.std(0), standardize_columns(ranks.T)
    is_narrow = (
        (lower < upper) & (upper - lower < 0.5 * deviations) & (abs(columns.mean(0)) < 0.1 * deviations)
    )
    correlations = abs(scores.T @ scores)[np.triu_indices(len(ranks), 1)] / len(scores)
    return bool(is_narrow.mean() > 0.5 and np.median(correlations) > 0.4)


def transform_columns(values: Values, transform: Transform) -> sparse.csc_array:
    dtype = np.float64 if values.dtype == np.float64 else np.float32
    chunks = map_columns(
        lambda genes: sparse.csc_array(transform(take_dense(values, genes)), dtype=dtype), *values.shape
    )
    return sparse.hstack(chunks, format="csc")


def _find_floor_basis(probe: np.ndarray) -> np.ndarray | None:
    """Return per-sample functions that span the zeros of residuals, or None if there are none.

    The most skewed genes are mostly zeros. In residuals they form a matrix of low rank plus sparse positive
    outliers, which alternating projection with a decreasing outlier threshold separates.
    """
    probe = standardize_columns(probe)
    skewness = np.vecdot(probe.T**2, probe.T)
    skewed = probe[:, np.argsort(-skewness, kind="stable")[: int(np.clip(len(skewness) // 4, 15, 60))]]
    if len(skewed) < 2 * skewed.shape[1]:
        return None
    fitted = np.broadcast_to(np.median(skewed, axis=0), skewed.shape)
    for step, threshold in enumerate(np.geomspace(1.5, 0.1, 24)):
        is_outlier = skewed - fitted > threshold
        is_outlier &= is_outlier.mean(1, keepdims=True) < 0.8  # Otherwise the sample's own fit is wrong.
        filled = np.where(is_outlier, fitted, skewed)
        means = filled.mean(0)
        filled -= means
        loadings = np.linalg.eigh(filled.T @ filled)[1][:, -1 - min(step // 4, 2) :]
        loadings = loadings[:, (loadings**2).max(0) < 0.4]  # A component of one gene fits its outliers.
        factors = filled @ loadings
        fitted = factors @ loadings.T + means
    residuals = skewed - fitted
    if not factors.size or residuals.std() <= 20 * np.median(abs(residuals)):
        return None
    return np.column_stack([np.ones(len(probe)), standardize_columns(factors)])


def _subtract_envelope(columns: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Subtract each gene's lower envelope in the span of ``basis``, if many values lie on it."""
    scaled = standardize_columns(columns)
    is_observed = np.isfinite(columns)
    products = (basis[:, :, None] * basis[:, None]).reshape(len(basis), -1)
    size, is_floor = basis.shape[1], is_observed
    for tolerance in (0.0, 0.0, 0.0, 0.02, 0.02, 0.02, 0.02, 0.05, 0.1, 0.1):
        gram = (is_floor.T @ products).reshape(-1, size, size) + 1e-9 * np.eye(size)
        coefficients = np.linalg.solve(gram, ((scaled * is_floor).T @ basis)[..., None])[..., 0]
        residuals = scaled - basis @ coefficients.T
        is_floor = is_observed & (residuals <= tolerance + 1e-3)
    has_floor = (abs(residuals) < 0.02).sum(0) > np.maximum(is_floor.sum(0) / 2, 3 * size)
    return np.where(has_floor & is_observed, residuals * ~is_floor, columns)
